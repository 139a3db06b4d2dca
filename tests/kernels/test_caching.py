"""The disk cache of compiled loops, in a copy of the package."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from snn_torch.kernels.cpu.caching import SOURCE_PATTERNS

PACKAGE = Path(__file__).parents[2] / "snn_torch"
LOOP_SOURCE = """
from snn_torch.kernels.cpu.compilation import compile_loop
from snn_torch.shapes import PROBE_CONSTANT

@compile_loop
def get_constant():
    return PROBE_CONSTANT
"""
FILE_SIZE_LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000));"


@pytest.fixture
def run_loop(tmp_path):
    """Runs a loop that imports a constant. Returns its result and its number of cache hits."""
    package = shutil.copytree(PACKAGE, tmp_path / "snn_torch", ignore=shutil.ignore_patterns("__pycache__"))
    for path in package.rglob("__init__.py"):
        path.write_text("")  # so that torch is not imported
    (package / "kernels/cpu/probe.py").write_text(LOOP_SOURCE)

    def run_in_subprocess(constant, prelude=""):
        (package / "shapes.py").write_text(f"PROBE_CONSTANT = {constant}")
        code = "from snn_torch.kernels.cpu.probe import get_constant as f; print(f(), f.stats.cache_hits.total())"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        output = subprocess.check_output([sys.executable, "-Bc", prelude + code], cwd=tmp_path, env=environment)
        return tuple(map(int, output.split()))

    return run_in_subprocess


def test_a_changed_constant_recompiles_the_loop_and_evicts_the_stale_files(run_loop, tmp_path):
    assert [run_loop(1), run_loop(1), run_loop(2)] == [(1, 0), (1, 1), (2, 0)]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_full_disk_runs_uncached_and_leaves_no_index_to_stale_code(run_loop):
    assert [run_loop(1), run_loop(2, FILE_SIZE_LIMIT), run_loop(2)] == [(1, 0), (2, 0), (2, 0)]


def test_the_cache_key_covers_every_module_that_a_loop_can_import():
    covered = {path for pattern in SOURCE_PATTERNS for path in PACKAGE.glob(pattern)}
    required = {
        path for path in PACKAGE.rglob("*.py") if re.search(r"import .*\bcompile_loop\b", path.read_text("utf-8"))
    }
    assert len(required) > 10
    for path in covered:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("snn_torch"):
                module = PACKAGE.parent.joinpath(*node.module.split("."))
                required.add(module / "__init__.py" if module.is_dir() else module.with_suffix(".py"))
    assert required <= covered

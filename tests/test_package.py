"""The package as a whole: what it imports, and what an installed copy can do."""

import ast
import os
import pkgutil
import re
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder
from jaxtyping import TypeCheckError

from snn_torch.functional.firing import first_crossing

ROOT = Path(__file__).parents[1]
# The first column of the layout table on the development page.
LAYERS = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/development.md").read_text("utf-8").split("## The model")[0], re.M)


def run_python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, encoding="utf-8", **options)


def find_imports():
    """For each module, the modules of the package that it imports, also inside functions."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "snn_torch").rglob("*.py")
    }
    imports = {}
    for module, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        names = [(f"{node.module}.{alias.name}", node.module) for node in nodes for alias in node.names]
        imports[module] = {submodule if submodule in paths else parent for submodule, parent in names} & paths.keys()
    return imports


def test_each_layer_imports_only_from_earlier_layers():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in re.findall(r"\w+", layer)}
    for module, imported_modules in find_imports().items():
        for imported in imported_modules:
            source, target = (f"{name}.__init__".split(".")[1] for name in (module, imported))
            assert source == target or depth[target] < depth[source], f"{module} imports {imported}"


def test_no_modules_import_each_other_in_a_cycle():
    imports = find_imports()
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_only_the_kernels_import_a_back_end():
    for module, imported_modules in find_imports().items():
        back_ends = {name for name in imported_modules if re.match(r"snn_torch\.kernels\.(cpu|cuda)", name)}
        assert module.startswith("snn_torch.kernels") or not back_ends, module


def test_segment_loads_no_slow_library_that_it_does_not_need():
    code = "import sys, snn_torch; snn_torch.segment([[0, 1], [2, 3]], 2); print(*sys.modules)"
    loaded = run_python(code, cwd=ROOT, check=True).stdout.split()
    assert "torch" in loaded
    assert not {"lightning", "pytorch_lightning", "hydra", "omegaconf", "sklearn", "pandas"} & set(loaded)


def test_the_docs_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    examples = [
        code for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]
    assert len(examples) >= 3
    for code in examples:
        if "export_nir" not in code or find_spec("nir"):
            exec(code, {})


def test_the_equations_page_names_real_functions():
    names = re.findall(r"`((?:functional|nn|seeding|kernels)\.[\w.]+)`", (ROOT / "docs/network.md").read_text("utf-8"))
    assert len(names) > 15
    assert all(callable(pkgutil.resolve_name(f"snn_torch.{name}")) for name in names)


def test_both_commands_run_from_a_wheel_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    (work_directory := tmp_path / "work").mkdir()
    (work_directory / "t.csv").write_text("a,b\n0,0\n1,1\n9,9\n10,10\n")
    code = (
        "import sys, snn_torch; from importlib.metadata import entry_points;"
        f"assert snn_torch.__file__.startswith({str(site)!r});"
        "entry_points(group='console_scripts')[sys.argv.pop(1)].load()()"
    )
    options = {"cwd": work_directory, "env": os.environ | {"PYTHONPATH": str(site)}}
    trained = run_python(code, "snn-train", "t.csv", "clusters=2", "output=run", **options)
    assert trained.returncode == 0, trained.stderr
    labelled = run_python(code, "snn-cluster", "t.csv", "missing.csv", **options)
    assert (labelled.returncode, labelled.stderr) == (1, "error: missing.csv: no such file or directory\n")
    run_python(code, "snn-cluster", "t.csv", "model=run/model.pt", "output=.", check=True, **options)
    assert [line.split(",")[2] for line in (work_directory / "t.labels.csv").read_text().split()] == [
        "cluster",
        *"1122",
    ]


def test_the_shapes_in_signatures_are_checked():
    with pytest.raises(TypeCheckError):
        first_crossing(torch.zeros(3, dtype=torch.int64))

"""The Triton back end. Triton fixes its mode on import, so each mode runs in a separate process."""

import json
import os
import re
import subprocess
import sys
import warnings
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from snn_torch.kernels import dispatch
from snn_torch.kernels.torch_backend import Kernel

TEST_DIRECTORY, CUDA = Path(__file__).parent, torch.device("cuda:0")
FILES = [str(TEST_DIRECTORY / name) for name in ("triton_cases.py", "test_batch_kernels.py", "../test_devices.py")]
# The fake CUDA device also uses the interpreter, if enabled. These are its fast tests of the host code.
CASES = "triton or fake and (not_wait and options0 or stream and dtype0-False or late_chunk)"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def run_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(TEST_DIRECTORY.parents[1]), "TRITON_INTERPRET": "0"} | variables
    process = subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8", env=environment)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@needs_triton
@pytest.mark.parametrize(
    "interpret", [pytest.param("1", id="interpreter"), pytest.param("0", id="gpu", marks=needs_gpu)]
)
def test_the_kernels_agree_with_the_reference(interpret):
    if interpret == "1" and Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("this Triton's interpreter cannot run a loop under this NumPy")
    output = run_python("-m", "pytest", "-q", "--tb=short", *FILES, "-k", CASES, TRITON_INTERPRET=interpret)
    assert int(re.search(r"(\d+) passed", output)[1]) > 30


@needs_triton
def test_the_kernels_compile_well_for_an_h100(tmp_path):
    kernels = [
        json.loads(line)
        for line in run_python(TEST_DIRECTORY / "compile_sm90.py", TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    ]
    assert len(kernels) > 15
    for kernel in kernels:
        assert kernel["target"].startswith("sm_90"), kernel
        # Triton 3.6 spills two registers of one wide kernel.
        assert kernel["stack"] <= (8 if kernel["features"] > 3 else 0), f"registers spill: {kernel}"
        assert kernel["fused_float64"] == 0, f"levels would round differently from a CPU: {kernel}"
        assert kernel["shared_bytes"] <= 99 << 10, f"only data-centre GPUs have that much shared memory: {kernel}"
        if kernel["name"] in ("competition", "neighbourhood", "filter"):
            assert kernel["tensor_core_products"], kernel
        elif kernel["name"] not in ("lab", "quantise", "diffusion", "colours"):
            assert kernel["exact_divisions"] and (kernel["vector_loads"] or kernel["neurons"] == 1), kernel


def test_a_cpu_run_loads_no_triton_and_starts_no_cuda():
    code = (
        "import sys, torch, snn_torch; snn_torch.segment([[0, 1], [2, 3]], 2).memberships;"
        "print('triton' in sys.modules, torch.cuda.is_initialized())"
    )
    assert run_python("-c", code).split() == ["False", "False"]


@pytest.fixture
def uncached_dispatch(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name in ("_choose_gpu_backend", "find_triton_obstacle"):
        monkeypatch.setattr(dispatch, name, cache(getattr(dispatch, name).__wrapped__))


def test_without_triton_auto_warns_once_and_triton_is_rejected(uncached_dispatch, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("snn_torch.kernels.cuda", "triton."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(dispatch.SlowKernelWarning, match="Triton is not installed"):
        assert dispatch.choose_kernel(CUDA) is Kernel
    with warnings.catch_warnings(action="error"):
        assert dispatch.choose_kernel(CUDA) is Kernel
    with pytest.raises(ValueError, match="cannot run on cuda:0: Triton is not installed"):
        dispatch.choose_kernel(CUDA, "triton")
    with pytest.raises(ValueError, match="needs a CUDA device"):
        dispatch.choose_kernel(torch.device("cpu"), "triton")


@needs_triton
def test_failed_trial_launch_is_reported(uncached_dispatch, monkeypatch):
    def raise_missing_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(
        "snn_torch.kernels.cuda.threshold_crossing.crossings_kernel", {(1, 1, 1): raise_missing_compiler}
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # permits the trial launch on a CPU
    with pytest.raises(ValueError, match="launch failed with RuntimeError: Failed to find C compiler"):
        dispatch.choose_kernel(torch.device("cpu"), "triton")


@needs_triton
@needs_gpu
def test_gpu_selects_triton():
    assert dispatch.find_triton_obstacle(CUDA) is None
    assert dispatch.choose_kernel(CUDA).__name__ == "TritonKernel"


def test_gpu_benchmark_reports_a_missing_device():
    with pytest.raises(AssertionError, match=r"no GPU: torch \S+ finds no CUDA device"):
        run_python(TEST_DIRECTORY.parents[1] / "benchmarks/gpu.py", CUDA_VISIBLE_DEVICES="")

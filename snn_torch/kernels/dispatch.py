"""The choice of a back end for a device, and of a device for a job."""

import math
import os
import sys
import warnings
from contextlib import suppress
from functools import cache

import torch

from snn_torch.kernels.batch_backend import BatchKernel
from snn_torch.kernels.interface import SlowKernelWarning
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.settings.checks import check_choice

_CPU = torch.device("cpu")
_MAX_ONE_OFF_LOOKUPS = 1 << 25

# Estimates, by which "auto" compares a GPU with the CPU.
_LOOKUP_SECONDS = 0.5e-9  # one value for eight neurons, on one CPU thread
_FIT_SECONDS = 5e-3  # one image for eight neurons, likewise
_BYTE_SECONDS = 0.1e-9  # copied to the GPU
_START_SECONDS = 3.0  # CUDA, Triton and a first compilation
_WARM_START_SECONDS = 0.05  # once the process has used them


def choose_kernel(device: torch.device, backend: str = "auto") -> type[Kernel]:
    """Numba on a CPU, Triton on CUDA, and plain torch elsewhere. A named back end runs, or raises the reason."""
    check_choice("backend", backend, ("auto", "numba", "torch", "triton"))
    if backend == "auto":
        backend = "numba" if device.type == "cpu" else _choose_gpu_backend(device)
    if backend == "torch":
        return Kernel
    if backend == "triton":
        if obstacle := find_triton_obstacle(device):
            raise ValueError(f"the triton back end cannot run on {device}: {obstacle}")
        from snn_torch.kernels.cuda import TritonKernel

        return TritonKernel
    if device.type != "cpu":
        raise ValueError(f"the numba back end runs on the CPU, not on {device}")
    from snn_torch.kernels.cpu import NumbaKernel  # Numba is slow to import

    return NumbaKernel


def choose_batch_kernel(device: torch.device) -> type[BatchKernel]:
    """The back end of `choose_kernel`, for a batch of images."""
    return _import_batch_kernel("numba" if device.type == "cpu" else _choose_gpu_backend(device))


def _import_batch_kernel(backend: str) -> type[BatchKernel]:
    if backend == "torch":
        return BatchKernel
    if backend == "numba":
        from snn_torch.kernels.cpu.batch import NumbaBatchKernel

        return NumbaBatchKernel
    from snn_torch.kernels.cuda.batch import TritonBatchKernel

    return TritonBatchKernel


def choose_one_off_backend(lookup_count: int) -> str:
    """For a process that reads only `lookup_count` table entries: importing Numba can take longer than torch would."""
    return "torch" if "numba" not in sys.modules and lookup_count <= _MAX_ONE_OFF_LOOKUPS else "auto"


@cache
def _choose_gpu_backend(device: torch.device) -> str:
    """Cached, so that it warns once."""
    if device.type != "cuda":
        return "torch"
    if obstacle := find_triton_obstacle(device):
        message = f"{device} runs the slower torch back end: {obstacle}"
        warnings.warn(message, SlowKernelWarning, stacklevel=3)
    return "torch" if obstacle else "triton"


@cache
def find_triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run there, if so. A launch needs a C compiler, headers and a recent GPU, so this tries one."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a CUDA device, or TRITON_INTERPRET=1"
    try:
        from snn_torch.kernels.cuda import TritonKernel

        margins = torch.tensor([-1.0, 3.0], dtype=torch.float32, device=device).view(1, 1, 2, 1)
        crossing = TritonKernel(margins).launch_crossings(margins.new_zeros(1, 1, dtype=torch.uint8)).item()
    except Exception as error:  # Triton, its compilers and the driver each raise other types
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed (pip install triton)"
        return str(error) or repr(error)
    return None if crossing == 0.25 else f"a trial launch gave {crossing} for 0.25"


def estimate_lookup_seconds(value_count: int, neuron_count: int) -> float:
    """The time that one CPU thread takes to label `value_count` values with a single-step table."""
    return value_count * math.ceil(neuron_count / 8) * _LOOKUP_SECONDS


def estimate_image_seconds(fit_count: int, value_count: int, cluster_count: int) -> float:
    return fit_count * math.ceil(cluster_count / 8) * _FIT_SECONDS + estimate_lookup_seconds(value_count, cluster_count)


def choose_device(
    name: str | torch.device, data_device: torch.device = _CPU, cpu_seconds: float = 0.0, byte_count: int = 0
) -> torch.device:
    """The named device. "auto" is the GPU that holds the data, a GPU that is faster with its start-up, or the CPU.

    The work takes `cpu_seconds` on one CPU thread, and `byte_count` bytes would be transferred.
    """
    if name == "auto":
        if data_device.type == "cuda":
            return data_device
        start_seconds = (
            _WARM_START_SECONDS if torch.cuda.is_initialized() and "triton" in sys.modules else _START_SECONDS
        )
        if cpu_seconds / torch.get_num_threads() > start_seconds + byte_count * _BYTE_SECONDS:
            with suppress(ValueError):
                return choose_device("cuda")
        return _CPU
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {name!r}") from None
    if device.type == "cuda" and (device.index or 0) >= (device_count := torch.cuda.device_count()):
        raise ValueError(f"device {name} is not available: torch {torch.__version__} finds {device_count} CUDA devices")
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError):
        raise ValueError(f"device {name} is not available, or lacks the float64 that ranges need") from None

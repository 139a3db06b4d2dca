"""The CPU back end: Numba loops with explicit vectors."""

from snn_torch.kernels.cpu.kernel import NumbaKernel

__all__ = ["NumbaKernel"]

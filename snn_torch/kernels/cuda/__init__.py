"""The Triton back end. Importing it loads Triton, so only `dispatch` imports it, on demand."""

from snn_torch.kernels.cuda.kernel import TritonKernel

__all__ = ["TritonKernel"]

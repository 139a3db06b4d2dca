"""Numba compilation options. Every compiled loop releases the GIL and checks no bounds."""

import ctypes
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit, typeof
from numpy.typing import NDArray

from snn_torch.kernels.cpu.caching import SourceKeyedCache

Array = NDArray[Any]

CACHE_LINE_BYTES = 64

# Helpers are never called from Python, and generating their wrappers would double their compilation time.
INLINE_OPTIONS = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
inline_helper = njit(error_model="numpy", **INLINE_OPTIONS)


def compile_loop(
    function: Callable[..., Any], *variant: int, allocates: bool = False, reassociates: bool = False
) -> Callable[..., Any]:
    """Only a loop that `allocates` can create arrays. `reassociates` permits reordering sums, to vectorise them."""
    # Numba names symbols and cache files after the function, so each variant needs a distinct name.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant)])
    # Without Numba's runtime there is no reference counting in a loop, but it cannot allocate.
    loop = njit(
        nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=allocates, fastmath=reassociates and {"reassoc"}
    )(function)
    with suppress(RuntimeError):  # no directory is writable: compile in each process
        loop._cache = SourceKeyedCache(function)
    return loop


def specialise_loop(loop: Any, *examples: object) -> Callable[..., Any]:
    """The loop for exactly the types and layouts of `examples`. Type dispatch costs more than labelling 300 pixels."""
    return loop.compile(tuple(map(typeof, examples)))


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """An empty array aligned to a cache line. NumPy allocates it, because it requests huge pages for large tables."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(
        shape, dtype, buffer, -ctypes.addressof(ctypes.c_char.from_buffer(buffer.data)) % CACHE_LINE_BYTES
    )

"""The loop that reads each row's label from a grid over its levels."""

from collections.abc import Callable
from functools import cache

import numpy as np

from snn_torch.kernels.cpu.compilation import Array, compile_loop
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import load_byte


@cache
def compile_lookup_loop(feature_count: int, bit_count: int) -> Callable[..., None]:
    """A cell's index joins the highest `bit_count` bits of each level, with those of the first feature highest."""

    def lookup_loop(span: Span, levels: Array, cell_labels: Array, out: Array) -> None:
        start, stop = fork_range(span)
        rows, labels = levels[start:stop], out[start:stop]
        for row in range(len(labels)):
            cell = 0
            for feature in range(feature_count):
                cell = (cell << bit_count) | (load_byte(rows, row * feature_count + feature) >> (8 - bit_count))
            labels[row] = cell_labels[np.uint64(cell)]

    return compile_loop(lookup_loop, feature_count, bit_count)

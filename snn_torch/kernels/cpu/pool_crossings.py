"""Crossings of elliptical neurons, each of which reads only its own pools. A vector holds many rows."""

from functools import partial
from typing import Any

import numpy as np

from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import broadcast_scalar, load_byte, load_vector, multiply_add, store_vector
from snn_torch.shapes import LEVELS

ROW_LANES = 64
TILE_ROWS = 4 * ROW_LANES  # a tile is stored as float32 [columns, TILE_ROWS]


@inline_helper
def add_products(total: Any, tile: Array, row: int, axis: Array, start: int, stop: int) -> Any:
    """`total` plus the products of a vector of rows with `axis`, in the columns from `start` to `stop`."""
    for column in range(start, stop):
        values = load_vector(tile, column * TILE_ROWS + row, ROW_LANES)
        total = multiply_add(values, broadcast_scalar(axis[np.uint64(column)], total), total)
    return total


@inline_helper
def write_pool_crossings(tile: Array, pools: Any, neuron: int, buffers: Any, out: Array) -> None:
    """One neuron's crossings for the first `len(out)` rows. `buffers` hold a float, a byte and two floats per row."""
    (axes, centres, gains, margins), (products, levels, sums) = pools, buffers
    for index in range(len(sums)):
        sums[index] = 0
    for component in range(axes.shape[1]):
        for row in range(0, len(out), ROW_LANES):
            zero = broadcast_scalar(0, load_vector(tile, 0, ROW_LANES))
            store_vector(products, row, add_products(zero, tile, row, axes[neuron, component], np.int64(0), len(tile)))
        centre, gain = centres[neuron, component], gains[neuron, component]
        for row in range(len(out)):  # the same operations as in `EllipticalSpace` and in quantisation
            z = (products[row] - centre) * gain
            feature = np.float64(z / np.sqrt(z * z + np.float32(1)))
            levels[row] = np.int32(0.5 + (feature + 1) * ((LEVELS - 1) / 2))
        table = margins[neuron % len(margins), component]
        for row in range(len(out)):
            entry = load_vector(table, 2 * load_byte(levels, row), 2)
            store_vector(sums, 2 * row, load_vector(sums, 2 * row, 2) + entry)
    for row in range(len(out)):
        out[row] = sums[2 * row] / (sums[2 * row] - sums[2 * row + 1])


@partial(compile_loop, allocates=True)
def pool_crossings_loop(span: Span, points: Array, pools: Any, out: Array) -> None:
    (start, stop), tile = fork_range(span), np.zeros((points.shape[1], TILE_ROWS), np.float32)
    buffers = np.empty(TILE_ROWS, np.float32), np.empty(TILE_ROWS, np.uint8), np.empty(2 * TILE_ROWS, np.float32)
    for first in range(start, stop, TILE_ROWS):
        rows = points[first : min(first + TILE_ROWS, stop)]
        for row in range(len(rows)):
            for column in range(len(tile)):
                tile[column, row] = rows[row, column]
        for neuron in range(len(out)):
            write_pool_crossings(tile, pools, neuron, buffers, out[neuron, first : first + len(rows)])

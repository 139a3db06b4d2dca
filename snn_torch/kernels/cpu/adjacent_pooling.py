"""Pooling over adjacent cells only, as used for noisy scenes and stacks, fused to stay in the cache.

A window of cells goes from levels to gates to pooled levels, with one plane per channel. The neighbours along the
longest link are far apart in memory, so a plane holds three windows: the preceding neighbours, the cells themselves,
and the following neighbours.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from snn_torch.kernels.cpu.compilation import CACHE_LINE_BYTES, Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.context_loops import compute_gates, round_level, sum_neighbours
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.planar_layout import RUN_LENGTH, load_interleaved, store_planar
from snn_torch.kernels.cpu.simd import broadcast_scalar, count_lanes, load_like, load_vector, store_vector
from snn_torch.kernels.cpu.threads import run_parallel

_WINDOW_VALUES = 2048


def pool_cells(
    levels: Array, valid: Array, offsets: list[int], axis_lengths: list[int], extra_weight: float, scale: float
) -> Array:
    """Links have flat `offsets`, largest first, along axes of `axis_lengths`. An empty `valid` means all cells."""
    cell_count, channel_count = levels.shape
    halo = -(-sum(offsets[1:]) // RUN_LENGTH) * RUN_LENGTH
    out = np.empty_like(levels)
    size = min(max(_WINDOW_VALUES // channel_count, 6 * halo), cell_count + RUN_LENGTH) // RUN_LENGTH * RUN_LENGTH
    links = np.array(offsets), np.array(axis_lengths), np.float32(extra_weight), np.float32(scale)
    window_cost = size * len(offsets) * (2 + channel_count) // 8
    loop, window_count = _compile_pooling_loop(channel_count), -(-cell_count // size)
    run_parallel(loop, window_count, window_cost, size, halo, levels, valid, links, out)
    return out


@inline_helper
def _load_window(levels: Array, like: Any, first: int, count: int, planes: Array, index: int) -> None:
    """Copy `count` cells to `index` in the planes. Cells outside the image keep any finite value: their gates are 0."""
    low = max(first, 0)
    high = min(first + count, len(levels))
    channel_count = count_lanes(like) // RUN_LENGTH
    for cell in range(low, high - RUN_LENGTH + 1, RUN_LENGTH):
        store_planar(load_like(levels, cell * channel_count, like), planes, index + cell - first, planes.shape[1])
    for cell in range(max(low, high - (high - low) % RUN_LENGTH), high):
        for channel in range(levels.shape[1]):
            planes[channel, index + cell - first] = levels[cell, channel]


@inline_helper
def _store_window(planes: Array, index: int, like: Any, out: Array) -> None:
    for cell in range(0, len(out) - RUN_LENGTH + 1, RUN_LENGTH):
        levels = load_interleaved(like, planes, index + cell, planes.shape[1])
        store_vector(out, cell * (count_lanes(like) // RUN_LENGTH), levels)
    for cell in range(len(out) & -RUN_LENGTH, len(out)):
        for channel in range(out.shape[1]):
            out[cell, channel] = round_level(planes[channel, index + cell])


@inline_helper
def _write_gates(
    planes: Array, channel_count: int, start: int, stop: int, offset: int, factors: Any, gates: Array
) -> None:
    """The gate from each cell to the cell at `offset` from it. `factors` are the extra weight and the gate scale."""
    for index in range(start, stop, RUN_LENGTH):
        difference = load_vector(planes, index + offset, RUN_LENGTH) - load_vector(planes, index, RUN_LENGTH)
        first_square = squares = difference * difference
        for channel in range(1, channel_count):
            flat_index = channel * planes.shape[1] + index
            difference = load_like(planes, flat_index + offset, difference) - load_like(planes, flat_index, difference)
            squares = squares + difference * difference
        squares = squares + broadcast_scalar(factors[0], difference) * first_square
        store_vector(gates, index, compute_gates(squares * broadcast_scalar(factors[1], difference)))


@inline_helper
def _close_gates(valid: Array, first: int, stride: int, axis_length: int, gates: Array) -> None:
    """From cell `first`, zero the gates that leave the end of the axis or touch an invalid cell."""
    for end in range(stride * axis_length - first % (stride * axis_length), len(gates) + stride, stride * axis_length):
        for cell in range(max(end - stride, 0), min(end, len(gates))):
            gates[np.uint64(cell)] = 0
    low = max(first, 0)
    is_valid, is_neighbour_valid, target = valid[low:], valid[low + stride :], gates[low - first :]
    for cell in range(min(len(target), len(is_neighbour_valid))):
        target[cell] = target[cell] if is_valid[cell] & is_neighbour_valid[cell] else 0


@inline_helper
def _diffuse_planes(
    source: Array, channel_count: int, start: int, stop: int, offset: int, gates: Array, target: Array
) -> None:
    for index in range(start, stop, RUN_LENGTH):
        next_gates = load_vector(gates, index, RUN_LENGTH)
        previous_gates = load_vector(gates, index - offset, RUN_LENGTH)
        weight = broadcast_scalar(1, next_gates) + next_gates + previous_gates
        for channel in range(channel_count):
            flat_index = channel * source.shape[1] + index
            sums = sum_neighbours(source, flat_index, offset, next_gates, previous_gates)
            store_vector(target, flat_index, sums / weight)


@inline_helper
def _pool_window(
    levels: Array, like: Any, valid: Array, links: Any, first: int, size: int, buffers: Array, gates: Array
) -> int:
    """Returns the index of the buffer that holds the result. The margin that is computed shrinks with each link."""
    offsets, axis_lengths = links[0], links[1]
    channel_count = count_lanes(like) // RUN_LENGTH
    margin = 0
    planes, source, target = buffers[0], buffers[0], buffers[1]
    for window in range(3):
        _load_window(levels, like, first + (window - 1) * offsets[0], size, planes, window * size)
    for link, stride in enumerate(offsets):
        offset, margin = (stride, margin + stride) if link else (size, margin)
        low, high = (size + margin) & -RUN_LENGTH, 2 * size - margin
        _write_gates(planes, channel_count, (low - offset) & -RUN_LENGTH, high, offset, links[2:], gates)
        _close_gates(valid, first, stride, axis_lengths[link], gates[size:high])
        if not link:
            _close_gates(valid, first - stride, stride, axis_lengths[link], gates[:size])
        _diffuse_planes(source, channel_count, low, high, offset, gates, target)
        source, target = target, buffers[2 - link % 2]
    return 2 - len(offsets) % 2


@cache
def _compile_pooling_loop(channel_count: int) -> Callable[..., None]:
    lane_count = channel_count * RUN_LENGTH

    def pooling_loop(span: Span, size: int, halo: int, levels: Array, valid: Array, links: Any, out: Array) -> None:
        start, stop = fork_range(span)
        length = 3 * (size + 2 * halo) + RUN_LENGTH
        like = broadcast_scalar(0, load_vector(levels, 0, lane_count))
        buffer = np.zeros((3 * channel_count + 1) * length + RUN_LENGTH, np.float32)
        # A vector that straddles two cache lines takes twice as long to load.
        alignment = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // 4
        gates, remainder = buffer[alignment : alignment + length], buffer[alignment + length :]
        buffers = remainder[: 3 * channel_count * length].reshape(3, channel_count, length)
        for first in range(start * size, stop * size, size):
            last = _pool_window(levels, like, valid, links, first - halo, size + 2 * halo, buffers, gates)
            _store_window(buffers[last], size + 3 * halo, like, out[first : first + size])

    return compile_loop(pooling_loop, channel_count, allocates=True)

"""Loops that compute threshold crossings and winners for a range of rows.

A packed table is [features, levels, blocks, steps, LANES]. A block holds eight neurons, so one lookup of a two-step
block reads one cache line. The nonzero sizes of a `static_shape` are compile-time constants, which unrolls their loops.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    get_lane_indices,
    load_byte,
    load_entry,
    load_vector,
    pack_mask,
    reduce_min,
    select_lanes,
    store_entry,
    take_high_half,
    take_low_half,
)

LANES = 8
MAX_STATIC_FEATURES = 4  # enough for colour pixels
_TWO_STEPS = 2 * LANES

TableShape = tuple[int, int, int]  # features, blocks, steps


def get_row_cost(table: Array) -> int:
    """The number of table lookups per row."""
    feature_count, _, block_count, step_count, _ = table.shape
    return int(feature_count * block_count * (step_count - 1))


def get_static_shape(table: Array) -> TableShape:
    """Each variant of a loop costs a compilation, so only tables of few features, one block and one step get one."""
    is_small = len(table) <= MAX_STATIC_FEATURES and get_row_cost(table) == len(table)
    return (len(table), 1, 2) if is_small else (0, 0, 0)


@inline_helper
def resolve_shape(static_shape: TableShape, table: Array) -> TableShape:
    return static_shape[0] or table.shape[0], static_shape[1] or table.shape[2], static_shape[2] or table.shape[3]


@inline_helper
def _look_up_feature(levels: Array, row: int, feature: int, table: Array, shape: TableShape, start: int) -> Any:
    """One feature's term in a block's margins, at a step and at the next."""
    feature_count, block_count, step_count = shape
    stride = block_count * step_count * LANES
    feature_offset = feature * table.shape[1] * stride + start * LANES  # the same for all rows
    return load_vector(table, feature_offset + load_byte(levels, row * feature_count + feature) * stride, _TWO_STEPS)


@inline_helper
def _sum_margins(levels: Array, row: int, table: Array, shape: TableShape, start: int) -> Any:
    margins = _look_up_feature(levels, row, np.int64(0), table, shape, start)
    for feature in range(1, shape[0]):
        margins = margins + _look_up_feature(levels, row, feature, table, shape, start)
    return margins


@inline_helper
def _interpolate_crossings(margins: Any) -> Any:
    """The crossings within one step."""
    before, after = take_low_half(margins), take_high_half(margins)
    fires = broadcast_scalar(0, after) <= after
    return select_lanes(fires, before / (before - after), broadcast_scalar(np.inf, after))


@inline_helper
def compute_block_crossings(levels: Array, row: int, table: Array, shape: TableShape, block: int) -> Any:
    """`first_crossing` for a block of neurons."""
    time = _interpolate_crossings(_sum_margins(levels, row, table, shape, block * shape[2]))
    for step in range(1, shape[2] - 1):
        margins = _sum_margins(levels, row, table, shape, block * shape[2] + step)
        later = broadcast_scalar(step, time) + _interpolate_crossings(margins)
        time = select_lanes(time < broadcast_scalar(np.inf, time), time, later)
    return time


@inline_helper
def write_crossings(levels: Array, table: Array, shape: TableShape, out: Array) -> None:
    """The crossings of every row and block. Four rows are interleaved, to hide the latency of dependent additions."""
    feature_count, block_count, step_count = shape
    unrolled_count = len(levels) & -4 if feature_count > MAX_STATIC_FEATURES and step_count == 2 else 0
    for row in range(0, unrolled_count, 4):
        for block in range(block_count):
            a = b = c = d = broadcast_scalar(0, load_vector(table, 0, _TWO_STEPS))
            for feature in range(feature_count):
                arguments = feature, table, (feature_count, block_count, 2), 2 * block
                a, b = a + _look_up_feature(levels, row, *arguments), b + _look_up_feature(levels, row + 1, *arguments)
                c = c + _look_up_feature(levels, row + 2, *arguments)
                d = d + _look_up_feature(levels, row + 3, *arguments)
            for offset, margins in enumerate((a, b, c, d)):
                store_entry(out, (row + offset) * block_count + block, _interpolate_crossings(margins))
    for row in range(unrolled_count, len(levels)):
        for block in range(block_count):
            store_entry(out, row * block_count + block, compute_block_crossings(levels, row, table, shape, block))


@inline_helper
def interpolate_delays(delays: Any, block: int) -> Any:
    """A block's delays, at a `fraction` of the distance from one cell centre to the next."""
    line, cell, fraction = delays
    left = load_vector(line, cell * line.shape[1] + block * LANES, LANES)
    right = load_vector(line, (cell + 1) * line.shape[1] + block * LANES, LANES)
    return left + broadcast_scalar(fraction, left) * (right - left)


@inline_helper
def _merge_earliest(best: Any, neuron: Any, time: Any, block: int) -> tuple[Any, Any]:
    """Update each lane's earliest time and its neuron with the crossings of another block."""
    block_neurons = get_lane_indices(best) + broadcast_scalar(block * LANES, best)
    return select_lanes(time < best, time, best), select_lanes(time < best, block_neurons, neuron)


@inline_helper
def _reduce_earliest(best: Any, neuron: Any, block_count: int) -> tuple[Any, Any]:
    """The earliest crossing over all lanes, and its neuron: the lowest index of a tie, or -1."""
    first = reduce_min(best)
    is_tied = best <= broadcast_scalar(first, best)
    if block_count == 1:
        winner = trailing_zeros(pack_mask(is_tied))
    else:
        winner = np.int32(reduce_min(select_lanes(is_tied, neuron, broadcast_scalar(1e9, best))))
    return first, winner if first < np.inf else -1


@inline_helper
def find_winner(times: Array, row: int, block_count: int) -> tuple[Any, Any]:
    """The earliest crossing in a row of `write_crossings`, and its neuron."""
    best = load_vector(times, row * block_count * LANES, LANES)
    neuron = get_lane_indices(best)
    for block in range(1, block_count):
        best, neuron = _merge_earliest(best, neuron, load_entry(times, row * block_count + block, best), block)
    return _reduce_earliest(best, neuron, block_count)


@inline_helper
def find_delayed_winner(levels: Array, row: int, table: Array, shape: TableShape, delays: Any) -> int:
    block: Any = np.int64(0)  # with a literal 0, the helpers would be compiled twice
    best = compute_block_crossings(levels, row, table, shape, block) + interpolate_delays(delays, block)
    neuron = get_lane_indices(best)
    for block in range(1, shape[1]):
        time = compute_block_crossings(levels, row, table, shape, block) + interpolate_delays(delays, block)
        best, neuron = _merge_earliest(best, neuron, time, block)
    return _reduce_earliest(best, neuron, shape[1])[1]


@inline_helper
def get_tile_rows(shape: TableShape) -> int:
    """The number of rows whose crossings are buffered at once."""
    return 4 * (1 + 64 // shape[1])


@cache
def compile_winners_loop(static_shape: TableShape) -> Callable[..., None]:
    def winners_loop(span: Span, levels: Array, table: Array, out: Array) -> None:
        (start, stop), shape = fork_range(span), resolve_shape(static_shape, table)
        times = np.empty((get_tile_rows(shape), shape[1] * LANES), np.float32)
        for first in range(start, stop, len(times)):
            tile = levels[first : min(first + len(times), stop)]
            write_crossings(tile, table, shape, times)
            for row in range(len(tile)):
                out[np.uint64(first + row)] = find_winner(times, row, shape[1])[1]

    return compile_loop(winners_loop, *static_shape, allocates=True)


@cache
def compile_crossings_loop(static_shape: TableShape) -> Callable[..., None]:
    def crossings_loop(span: Span, levels: Array, table: Array, out: Array) -> None:
        start, stop = fork_range(span)
        write_crossings(levels[start:stop], table, resolve_shape(static_shape, table), out[start:stop])

    return compile_loop(crossings_loop, *static_shape)

"""Loops from crossings to memberships. Each row of neurons is padded to whole blocks with +inf."""

from functools import partial
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.functional.firing import RESOLUTION
from snn_torch.functional.limits import MAX_EXCESS_LATENESS
from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.quantisation import TILE_SIZE
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    load_entry,
    load_vector,
    pack_mask,
    reduce_min,
    reduce_sum,
    select_lanes,
    store_entry,
    store_vector,
)
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.shapes import LEVELS

_RUN_LENGTH = 64  # flags per vector comparison


@inline_helper
def _compute_excess_distance(value: float, level: int, knots: Array, slope: float, limits: Array) -> float:
    overshoot = abs(value - min(max(value, knots[0]), knots[-1]))
    return (overshoot * slope + max(limits[0] - level, level - limits[1], 0)) / (LEVELS - 1)


@partial(compile_loop, allocates=True)
def excess_lateness_loop(
    span: Span, x: Array, levels: Array, knots: Array, slopes: Array, limits: Array, curvature: float, out: Array
) -> None:
    """`limits.compute_excess_lateness`. Only values at or beyond a limit contribute, and they are rare."""
    (start, stop), feature_count = fork_range(span), x.shape[1]
    tile_rows = 1 + TILE_SIZE // feature_count
    lows, widths = np.empty(tile_rows * feature_count, np.uint8), np.empty(tile_rows * feature_count, np.uint8)
    for i in range(tile_rows * feature_count):  # the levels between the limits; constant features are ignored
        low, high = np.int64(limits[i % feature_count, 0]), np.int64(limits[i % feature_count, 1])
        is_varying = slopes[i % feature_count, 0] > 0
        lows[i] = low + 1 if is_varying else 0
        widths[i] = max(high - low - 1, 0) if is_varying else LEVELS - 1
    flags, squares = np.zeros(tile_rows * feature_count + _RUN_LENGTH, np.uint8), np.empty(tile_rows)
    for first in range(start, stop, tile_rows):
        tile_levels = levels[first : min(first + tile_rows, stop)].reshape(-1)
        squares[:] = 0
        for i in range(len(tile_levels)):
            flags[i] = np.uint8(tile_levels[i] - lows[i]) >= widths[i]
        flags[len(tile_levels) :] = 0
        for run in range(0, len(tile_levels), _RUN_LENGTH):
            run_flags = load_vector(flags, run, _RUN_LENGTH)
            mask = pack_mask(broadcast_scalar(0, run_flags) < run_flags)
            while mask:
                row, feature = divmod(run + trailing_zeros(mask), feature_count)
                value, level = np.float64(x[first + row, feature]), np.int64(levels[first + row, feature])
                distance = _compute_excess_distance(value, level, knots[feature], slopes[feature, 0], limits[feature])
                squares[row] += distance**2
                mask &= mask - 1
        excess = out[first : min(first + tile_rows, stop)]
        for row in range(len(excess)):
            excess[row] = min(curvature * squares[row], MAX_EXCESS_LATENESS)


@compile_loop
def lateness_loop(span: Span, times: Array, earliest: Array, excess: Array) -> None:
    """Convert crossings to `firing.lateness` in place, and add `excess` unless it is empty."""
    start, stop = fork_range(span)
    block_count = times.shape[1] // LANES
    zero = broadcast_scalar(0, load_vector(times, 0, LANES))
    for row in range(start, stop):
        reference = broadcast_scalar(earliest[np.uint64(row)], zero)
        row_excess = broadcast_scalar(excess[np.uint64(row)] if len(excess) else 0, zero)
        for index in range(row * block_count, (row + 1) * block_count):
            lateness = load_entry(times, index, zero) - reference
            lateness = select_lanes(lateness <= broadcast_scalar(RESOLUTION, zero), zero, lateness)
            store_entry(times, index, lateness + row_excess)


@inline_helper
def _compute_similarity(lateness: Any, min_lateness: Any) -> Any:
    ratio = select_lanes(lateness <= min_lateness, broadcast_scalar(1, lateness), min_lateness / lateness)
    return select_lanes(lateness < broadcast_scalar(np.inf, lateness), ratio, broadcast_scalar(0, lateness))


@partial(compile_loop, allocates=True)
def fuzzy_loop(span: Span, lateness: Array, out: Array) -> None:
    """`membership.fuzzy` with a fuzzifier of 2. The next row overwrites the padding lanes."""
    start, stop = fork_range(span)
    neuron_count = out.shape[1]
    block_count = lateness.shape[1] // LANES
    tile_rows, zero = 1 + TILE_SIZE // neuron_count, broadcast_scalar(0, load_vector(lateness, 0, LANES))
    memberships, sums = np.empty(tile_rows * neuron_count + LANES, np.float32), np.empty(tile_rows, np.float32)
    for first in range(start, stop, tile_rows):
        row_count = min(tile_rows, stop - first)
        for row in range(row_count):
            index = (first + row) * block_count
            min_lateness, row_sum = load_entry(lateness, index, zero), zero
            for block in range(1, block_count):
                other = load_entry(lateness, index + block, zero)
                min_lateness = select_lanes(other < min_lateness, other, min_lateness)
            min_lateness = broadcast_scalar(reduce_min(min_lateness), zero)
            for block in range(block_count):
                similarity = _compute_similarity(load_entry(lateness, index + block, zero), min_lateness)
                row_sum = row_sum + store_entry(lateness, index + block, similarity)
            sums[row] = max(reduce_sum(row_sum), np.float32(1))
        for row in range(row_count):
            for block in range(block_count):
                similarity = load_entry(lateness, (first + row) * block_count + block, zero)
                normalised = similarity / broadcast_scalar(sums[row], zero)
                store_vector(memberships, row * neuron_count + block * LANES, normalised)
        flat = out[first : first + row_count].reshape(-1)
        for i in range(len(flat)):
            flat[i] = memberships[i]

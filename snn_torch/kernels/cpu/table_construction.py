"""Loops that build packed tables. A histogram is sparse, so the loops over histograms skip its zeros."""

from functools import partial
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    get_lane_indices,
    load_entry,
    load_vector,
    multiply_add,
    pack_mask,
    reduce_sum,
    select_lanes,
    store_entry,
    store_vector,
)
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.shapes import LEVELS, MIN_LEVELS

_PANEL_WIDTH = MIN_LEVELS  # columns that four neurons accumulate in registers


@inline_helper
def _find_nonzero_levels(
    histograms: Array, restart: int, first: int, feature: int, nonzero_levels: Array
) -> tuple[int, int, int, int, int]:
    """List the levels at which any of four neurons is nonzero. Returns their count and the four histograms' offsets.

    Neurons are processed in groups of four, to reuse each load. An incomplete group repeats the last neuron.
    """
    _, neuron_count, feature_count, level_count = histograms.shape
    count = 0
    zero = broadcast_scalar(0, load_vector(histograms, 0, 32))
    a = ((restart * neuron_count + first) * feature_count + feature) * level_count
    last, stride = a + (neuron_count - 1 - first) * feature_count * level_count, feature_count * level_count
    b, c, d = min(a + stride, last), min(a + 2 * stride, last), min(a + 3 * stride, last)
    for level in range(0, level_count, 32):
        mask = 0
        for start in (a, b, c, d):
            weights = load_vector(histograms, start + level, 32)
            mask |= pack_mask(zero < weights) | pack_mask(weights < zero)
        while mask:
            nonzero_levels[np.uint64(count)] = level + trailing_zeros(mask)
            count, mask = count + 1, mask & (mask - 1)
    return count, a, b, c, d


@inline_helper
def _accumulate_group(sums: Any, weights: Array, starts: Any, level: int, vector: Any) -> Any:
    """Add `vector` to the sums of four neurons, weighted by their histograms at `level`."""
    return (
        multiply_add(broadcast_scalar(weights[np.uint64(starts[0] + level)], vector), vector, sums[0]),
        multiply_add(broadcast_scalar(weights[np.uint64(starts[1] + level)], vector), vector, sums[1]),
        multiply_add(broadcast_scalar(weights[np.uint64(starts[2] + level)], vector), vector, sums[2]),
        multiply_add(broadcast_scalar(weights[np.uint64(starts[3] + level)], vector), vector, sums[3]),
    )


@inline_helper
def _transpose_lanes(lanes: Array, transposed: Array, level_count: int) -> None:
    """[LANES, LEVELS] to [LEVELS, LANES], up to `level_count`. With constant sizes, LLVM transposes in registers."""
    for first in range(0, level_count, _PANEL_WIDTH):
        source, out = lanes.reshape(-1)[first:], transposed[first * LANES :]
        for level in range(_PANEL_WIDTH):
            for lane in range(LANES):
                out[level * LANES + lane] = source[lane * LEVELS + level]


@partial(compile_loop, allocates=True)
def pack_loop(span: Span, margins: Array, tables: Array) -> None:
    """Pack a range of features of [neurons, features, steps, levels] for each restart. Padding lanes never fire."""
    start, stop = fork_range(span)
    restart_count, _, _, block_count, step_count, _ = tables.shape
    neuron_count, level_count = len(margins) // restart_count, margins.shape[3]
    lanes, transposed = np.empty((LANES, LEVELS), np.float32), np.empty(LEVELS * LANES, np.float32)
    for feature in range(start, stop):
        for job in range(restart_count * block_count * step_count):
            restart = job // (block_count * step_count)
            block = job // step_count % block_count
            step = job % step_count
            for lane in range(LANES):
                neuron = block * LANES + lane
                source = margins[restart * neuron_count + min(neuron, neuron_count - 1), feature, step]
                for level in range(level_count):
                    lanes[lane, level] = source[level] if neuron < neuron_count else -1
            _transpose_lanes(lanes, transposed, level_count)
            first = (restart * tables.shape[1] + feature) * level_count * block_count + block
            for level in range(level_count):
                level_margins = load_vector(transposed, level * LANES, LANES)
                store_entry(tables, (first + level * block_count) * step_count + step, level_margins)


@compile_loop
def unpack_loop(span: Span, tables: Array, margins: Array) -> None:
    """The inverse of `pack_loop`."""
    start, stop = fork_range(span)
    neuron_count, step_count = len(margins) // len(tables), tables.shape[4]
    for feature in range(start, stop):
        for neuron in range(len(margins)):
            table, index = tables[neuron // neuron_count, feature], neuron % neuron_count
            for step in range(step_count):
                source, target = table[:, index // LANES, step, index % LANES], margins[neuron, feature, step]
                for level in range(len(target)):
                    target[level] = source[level]


@partial(compile_loop, allocates=True)
def learnt_margins_loop(
    span: Span, histograms: Array, drives: Array, gain: Array, baseline: Array, tables: Array
) -> None:
    """`table.compute_learnt_margins`, packed, for a range of (restart, feature) pairs."""
    start, stop = fork_range(span)
    _, neuron_count, feature_count, level_count = histograms.shape
    block_count = tables.shape[3]
    weights = histograms.reshape(-1)
    lanes, transposed = np.zeros((2, LANES, LEVELS), np.float32), np.empty(LEVELS * LANES, np.float32)
    nonzero_levels = np.empty(LEVELS, np.uint8)
    offsets = np.empty((2, LANES), np.float32)
    zero = broadcast_scalar(0, load_vector(drives, 0, _PANEL_WIDTH))
    for job in range(start * block_count, stop * block_count):
        restart = job // block_count // feature_count
        feature = job // block_count % feature_count
        block = job % block_count
        feature_drives, lane_count = drives[min(feature, len(drives) - 1)], min(LANES, neuron_count - block * LANES)
        for lane in range(0, lane_count, 4):
            group = _find_nonzero_levels(histograms, restart, block * LANES + lane, feature, nonzero_levels)
            for column in range(0, 2 * level_count, _PANEL_WIDTH):
                sums = zero, zero, zero, zero
                for level in nonzero_levels[: group[0]]:
                    panel = load_vector(feature_drives, 2 * level_count * level + column, _PANEL_WIDTH)
                    sums = _accumulate_group(sums, weights, group[1:], level, panel)
                index = lane * LEVELS + column + (column >= level_count) * (LANES * LEVELS - level_count)
                store_vector(lanes, index, sums[0]), store_vector(lanes, index + LEVELS, sums[1])
                store_vector(lanes, index + 2 * LEVELS, sums[2]), store_vector(lanes, index + 3 * LEVELS, sums[3])
        for lane in range(lane_count, LANES):
            offsets[0, lane] = offsets[1, lane] = -1
        for lane in range(lane_count):
            histogram, mean = histograms[restart, block * LANES + lane, feature], zero
            for level in range(0, level_count, _PANEL_WIDTH):
                before = load_vector(lanes[0, lane], level, _PANEL_WIDTH)
                after = load_vector(lanes[1, lane], level, _PANEL_WIDTH)
                mean = multiply_add(load_vector(histogram, level, _PANEL_WIDTH), before + after, mean)
            for step in range(2):
                offsets[step, lane] = baseline[feature, step] - gain[feature] * reduce_sum(mean) / 4
        for step in range(2):
            _transpose_lanes(lanes[step], transposed, level_count)
            offset = load_vector(offsets, step * LANES, LANES)
            first = job // block_count * level_count * block_count + block
            is_neuron = get_lane_indices(offset) < broadcast_scalar(lane_count, offset)
            scale = select_lanes(is_neuron, broadcast_scalar(gain[feature], offset), broadcast_scalar(0, offset))
            for level in range(level_count):
                margins = load_entry(transposed, level, offset) * scale + offset
                store_entry(tables, 2 * (first + level * block_count) + step, margins)


@partial(compile_loop, allocates=True)
def mean_margins_loop(span: Span, histograms: Array, tables: Array, out: Array) -> None:
    """Add `table.compute_mean_margins` to [restarts, groups, 4, padded neurons]. A job is one group of a restart."""
    start, stop = fork_range(span)
    feature_count = histograms.shape[2]
    group_count = out.shape[1]
    block_count = tables.shape[3]
    weights = histograms.reshape(-1)
    nonzero_levels, zero = np.empty(LEVELS, np.uint8), broadcast_scalar(0, load_vector(out, 0, LANES))
    for feature in range(feature_count):
        for job in range(start, stop):
            restart, first = job // group_count, 4 * (job % group_count)
            group = _find_nonzero_levels(histograms, restart, first, feature, nonzero_levels)
            table = tables[restart, feature]
            for block in range(block_count):
                sums = zero, zero, zero, zero
                for level in nonzero_levels[: group[0]]:
                    cell = 2 * (level * block_count + block)
                    step_sum = load_entry(table, cell, zero) + load_entry(table, cell + 1, zero)
                    sums = _accumulate_group(sums, weights, group[1:], level, step_sum)
                for neuron, neuron_sums in enumerate(sums):
                    index = (4 * job + neuron) * block_count + block
                    total = multiply_add(broadcast_scalar(0.5, zero), neuron_sums, load_entry(out, index, zero))
                    store_entry(out, index, total)

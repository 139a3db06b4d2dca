"""The loop of `Kernel.select_seeds`."""

from functools import partial
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.functional.firing import RESOLUTION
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
)
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.kernels.cpu.threshold_crossing import LANES

_HALF_LANES = LANES // 2  # one lane per candidate, so two restarts with this many trials use the same lookups


def select_seeds(levels: Array, pair_lateness: Array, gain: Array, winner_lateness: Array, draws: Array) -> Array:
    """Returns the seeds' rows, and lowers `winner_lateness` in place. `draws` has at most `LANES` trials per seed."""
    seeds = np.full(draws.shape[:2], -1)
    group_size = 2 if draws.shape[2] <= _HALF_LANES else 1
    job_count, job_cost = -(-len(seeds) // group_size), draws.shape[1] * levels.size
    arguments = group_size, levels, pair_lateness, gain, winner_lateness, draws, seeds
    run_parallel(_select_seeds_loop, job_count, job_cost, *arguments)
    return seeds


@inline_helper
def _sample_row(cumulative_weights: Array, draw: float) -> int:
    """The first row whose cumulative weight exceeds `draw` times the total. `np.searchsorted` is slow to compile."""
    low, high = 0, len(cumulative_weights) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if cumulative_weights[middle] > draw * cumulative_weights[-1] else (middle + 1, high)
    return low


@inline_helper
def _compute_options(levels: Array, table: Array, options: Array) -> None:
    """Each candidate's lateness for each row. Four rows are interleaved, to hide the latency of dependent additions."""
    (row_count, feature_count), zero = levels.shape, broadcast_scalar(0, load_vector(table, 0, LANES))
    for row in range(0, row_count, 4):
        rows = row, min(row + 1, row_count - 1), min(row + 2, row_count - 1), min(row + 3, row_count - 1)
        a = b = c = d = zero
        for feature in range(feature_count):
            terms = table[feature]
            a = a + load_entry(terms, load_byte(levels, rows[0] * feature_count + feature), zero)
            b = b + load_entry(terms, load_byte(levels, rows[1] * feature_count + feature), zero)
            c = c + load_entry(terms, load_byte(levels, rows[2] * feature_count + feature), zero)
            d = d + load_entry(terms, load_byte(levels, rows[3] * feature_count + feature), zero)
        store_entry(options, rows[0], a), store_entry(options, rows[1], b)
        store_entry(options, rows[2], c), store_entry(options, rows[3], d)


@inline_helper
def _sum_costs(options: Array, left: Array, right: Array) -> Any:
    """Cap each option at the previous lateness, `left` or `right` by its lane, and return the sums of squares."""
    cost = zero = broadcast_scalar(0, load_vector(options, 0, LANES))
    is_left = get_lane_indices(zero) < broadcast_scalar(_HALF_LANES, zero)
    for row in range(len(left)):
        option = load_entry(options, row, zero)
        previous = select_lanes(is_left, broadcast_scalar(left[row], zero), broadcast_scalar(right[row], zero))
        lowered = select_lanes(option < previous, option, previous)
        option = select_lanes(option < broadcast_scalar(RESOLUTION, zero), zero, lowered)
        cost = cost + store_entry(options, row, option) * option
    return cost


@inline_helper
def _find_min_lane(costs: Any, lane: int, count: int) -> int:
    """The lane with the lowest cost, among the `count` lanes from `lane`."""
    indices, infinity = get_lane_indices(costs), broadcast_scalar(np.inf, costs)
    masked = select_lanes(indices < broadcast_scalar(lane + count, costs), costs, infinity)
    masked = select_lanes(indices < broadcast_scalar(lane, costs), infinity, masked)
    return int(trailing_zeros(pack_mask(masked <= broadcast_scalar(reduce_min(masked), masked))))


@partial(compile_loop, allocates=True)
def _select_seeds_loop(
    span: Span,
    group_size: int,
    levels: Array,
    pair_lateness: Array,
    gain: Array,
    winner_lateness: Array,
    draws: Array,
    seeds: Array,
) -> None:
    start, stop = fork_range(span)
    row_count, feature_count = levels.shape
    trial_count, level_count = draws.shape[2], pair_lateness.shape[1]
    table, options = np.zeros((feature_count, level_count, LANES), np.float32), np.empty((row_count, LANES), np.float32)
    cumulative_weights, candidates = np.empty(row_count), np.empty(LANES, np.int64)
    for first in range(start * group_size, stop * group_size, group_size):
        last = min(first + group_size, len(winner_lateness)) - 1
        for seed in range(draws.shape[1]):
            for restart in range(first, last + 1):
                lateness, total = winner_lateness[restart], 0.0
                for row in range(row_count):
                    total += lateness[row] * lateness[row]
                    cumulative_weights[row] = total
                for trial in range(trial_count):
                    lane = (restart - first) * _HALF_LANES + trial
                    row = _sample_row(cumulative_weights, draws[restart, seed, trial])
                    candidates[lane] = row if total else -1
                    for feature in range(feature_count):
                        terms = pair_lateness[min(feature, len(pair_lateness) - 1), levels[row, feature]]
                        for level in range(level_count):
                            table[feature, level, lane] = gain[feature] * terms[level]
            if max(candidates[0], candidates[(last - first) * _HALF_LANES]) < 0:
                break
            _compute_options(levels, table, options)
            costs = _sum_costs(options, winner_lateness[first], winner_lateness[last])
            for restart in range(first, last + 1):
                lateness = winner_lateness[restart]
                best = _find_min_lane(costs, (restart - first) * _HALF_LANES, trial_count)
                seeds[restart, seed] = candidates[best]
                for row in range(row_count):
                    lateness[row] = options[row, best]

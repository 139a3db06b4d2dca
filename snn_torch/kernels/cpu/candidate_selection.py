"""Selects labels from deficit sums. The lowest sum wins; sums within the error bound need exact crossings."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload

from snn_torch.kernels.cpu import simd
from snn_torch.kernels.cpu.compilation import INLINE_OPTIONS, Array, inline_helper
from snn_torch.kernels.cpu.simd import broadcast_scalar, load_vector, pack_mask, reduce_min, select_lanes, store_vector
from snn_torch.kernels.cpu.threshold_crossing import LANES, compute_block_crossings

MAX_SUM = 65_535
ROW_GROUP = 32  # rows per comparison; it divides the tile size
SUMS_PER_VECTOR = 8 * ROW_GROUP  # ranked at once, in registers

Ranking = tuple[Any, Any, Any]  # per lane: the lowest sum, the second lowest, and the neuron of the lowest


@inline_helper
def compute_candidate_bound(lowest: Any, candidate_filter: Any) -> Any:
    """The highest sum whose neuron can still fire before the neuron with the `lowest` sum."""
    max_margin = np.float32(candidate_filter[1])
    slope_ratio = np.float32(candidate_filter[2])
    error_bound = np.float32(candidate_filter[3])
    value = np.float32(lowest)
    return np.uint16(np.int32(min(value + error_bound + slope_ratio * abs(max_margin - value), np.float32(MAX_SUM))))


@inline_helper
def _merge_rankings(left: Ranking, right: Ranking) -> Ranking:
    is_right_lower = right[0] < left[0]
    higher = select_lanes(is_right_lower, left[0], right[0])
    lower_second = select_lanes(right[1] < left[1], right[1], left[1])
    second = select_lanes(higher < lower_second, higher, lower_second)
    return select_lanes(is_right_lower, right[0], left[0]), second, select_lanes(is_right_lower, right[2], left[2])


def _fold_ranking(ranking: Ranking, like: Any) -> Any:
    """Merge adjacent lanes until as many remain as `like` has."""


@overload(_fold_ranking, jit_options=INLINE_OPTIONS)
def _overload_fold_ranking(ranking, like):  # type: ignore[no-untyped-def]  # Numba compares the signatures
    def halve_ranking(ranking, like):  # type: ignore[no-untyped-def]
        lowest, second, neuron = ranking
        evens = simd.take_even_lanes(lowest), simd.take_even_lanes(second), simd.take_even_lanes(neuron)
        odds = simd.take_odd_lanes(lowest), simd.take_odd_lanes(second), simd.take_odd_lanes(neuron)
        return _fold_ranking(_merge_rankings(evens, odds), like)

    return (lambda ranking, like: ranking) if ranking[0] == like else halve_ranking


@inline_helper
def rank_rows(sums: Array, row: int, block_count: int, lane_count: int, like: Any, rankings: Any) -> None:
    """Store the `Ranking` of as many rows as `like` has lanes."""
    block_sums = load_vector(sums, row * lane_count, SUMS_PER_VECTOR)
    max_sums = broadcast_scalar(MAX_SUM, block_sums)
    neurons = simd.get_lane_indices(block_sums) & broadcast_scalar(lane_count - 1, block_sums)
    ranking = block_sums, max_sums, neurons
    for block in range(1, block_count):
        block_sums = load_vector(sums, (block * sums.shape[1] + row) * lane_count, SUMS_PER_VECTOR)
        block_neurons = neurons + broadcast_scalar(block * lane_count, block_sums)
        ranking = _merge_rankings(ranking, (block_sums, max_sums, block_neurons))
    lowest, second, neuron = _fold_ranking(ranking, like)
    store_vector(rankings[0], row, lowest)
    store_vector(rankings[1], row, second)
    store_vector(rankings[2], row, neuron)


@inline_helper
def _has_candidate(sums: Array, row: int, lane_count: int, block: int, bound: int) -> bool:
    """Whether any neuron in a block of the exact table has a sum within `bound`."""
    first, has_candidate = block * LANES, False
    if lane_count > 1:
        index = (first // lane_count * sums.shape[1] + row) * lane_count + first % lane_count
        block_sums = load_vector(sums, index, LANES)
        return bool(pack_mask(block_sums <= broadcast_scalar(bound, block_sums)))
    for neuron in range(first, min(first + LANES, len(sums))):
        has_candidate |= sums[np.uint64(neuron), np.uint64(row), 0] <= bound
    return has_candidate


@inline_helper
def _find_exact_winner(
    levels: Array, row: int, feature_count: int, table: Array, sums: Array, lane_count: int, bound: int
) -> int:
    """The first neuron to fire among the blocks that have a sum within `bound`."""
    first, winner = np.float32(np.inf), -1
    for block in range(table.shape[2]):
        if _has_candidate(sums, row, lane_count, block, bound):
            times = compute_block_crossings(levels, row, table, (feature_count, table.shape[2], 2), block)
            time = reduce_min(times)
            if time < first:
                first, winner = time, block * LANES + trailing_zeros(pack_mask(times <= broadcast_scalar(time, times)))
    return winner


@inline_helper
def write_tile_labels(
    levels: Array,
    feature_count: int,
    table: Array,
    candidate_filter: Any,
    sums: Array,
    lane_count: int,
    rankings: Any,
    out: Array,
) -> None:
    """Write the labels of a ranked tile."""
    row_count, (bounds, seconds, neurons) = len(levels), rankings
    for row in range(row_count):
        out[row], bounds[row] = neurons[row], compute_candidate_bound(bounds[row], candidate_filter)
    for first in range(0, row_count, ROW_GROUP):
        ambiguous = pack_mask(load_vector(seconds, first, ROW_GROUP) <= load_vector(bounds, first, ROW_GROUP))
        ambiguous &= (1 << min(ROW_GROUP, row_count - first)) - 1
        while ambiguous:
            row = first + trailing_zeros(ambiguous)
            out[row] = _find_exact_winner(levels, row, feature_count, table, sums, lane_count, bounds[row])
            ambiguous &= ambiguous - 1

"""The deficit sums of a `CandidateFilter`, with one neuron per vector lane.

A tile of rows is summed one section of the table at a time, to stay in the cache. Deficits are non-negative, so on wide
rows a block of neurons is pruned once all its partial sums exceed the bound set by the leading block.
"""

from typing import Any

import numpy as np

from snn_torch.kernels.cpu.candidate_selection import MAX_SUM, compute_candidate_bound
from snn_torch.kernels.cpu.compilation import CACHE_LINE_BYTES, Array, inline_helper
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    load_byte,
    load_entry,
    pack_mask,
    prefetch_line,
    reduce_min,
    store_entry,
)
from snn_torch.shapes import LEVELS

FEATURE_GROUP = 16  # features, whose section of a block fits the L2 cache


@inline_helper
def _load_deficits(
    like: Any, levels: Array, level_offset: int, deficits: Array, table_offset: int, feature: int
) -> Any:
    return load_entry(deficits, (table_offset + feature) * LEVELS + load_byte(levels, level_offset + feature), like)


@inline_helper
def _add_deficits(total: Any, levels: Array, level_offset: int, deficits: Array, table_offset: int, count: int) -> Any:
    """Add the deficits of `count` features. Unrolled manually, because LLVM does not unroll such short loops."""
    arguments = total, levels, level_offset, deficits, table_offset
    if count == FEATURE_GROUP:
        for feature in range(FEATURE_GROUP):
            total = total + _load_deficits(*arguments, feature)
        return total
    for feature_start in range(0, count - 3, 4):
        total = total + _load_deficits(*arguments, feature_start) + _load_deficits(*arguments, feature_start + 1)
        total = total + _load_deficits(*arguments, feature_start + 2) + _load_deficits(*arguments, feature_start + 3)
    if count & 2:
        total = total + _load_deficits(*arguments, count & ~3) + _load_deficits(*arguments, count & ~3 | 1)
    return total + _load_deficits(*arguments, count - 1) if count & 1 else total


@inline_helper
def sum_first_group(
    levels: Array, deficits: Array, shape: Any, sums: Array, zero: Any, next_rows: Array, prefetch_bytes: int
) -> None:
    """Sum the first group of features, and prefetch `prefetch_bytes` of each of the `next_rows`."""
    feature_count, block_count, group_size = shape
    for block in range(block_count):
        for row in range(len(levels)):
            for line in range(0, 0 if block else prefetch_bytes, CACHE_LINE_BYTES):
                prefetch_line(next_rows, row * prefetch_bytes + line)
            total = _add_deficits(zero, levels, row * feature_count, deficits, block * feature_count, group_size)
            store_entry(sums, block * sums.shape[1] + row, total)


@inline_helper
def sum_remaining_groups(levels: Array, candidate_filter: Any, sums: Array, rankings: Any, zero: Any) -> None:
    """Add the remaining features: first to each row's leading block, then to the blocks that can still beat it."""
    leaders, bounds, queue = rankings
    row_count, feature_count = levels.shape
    block_count, tile_rows, _ = sums.shape
    for row in range(row_count):
        lowest, leaders[row] = MAX_SUM, 0
        for block in range(block_count if block_count > 1 else 0):
            block_min = reduce_min(load_entry(sums, block * tile_rows + row, zero))
            leaders[row] = block if block_min < lowest else leaders[row]
            lowest = min(block_min, lowest)
    for step in range(block_count * min(block_count, 2)):
        block, is_leader_pass, count = step % block_count, step < block_count, 0
        for row in range(row_count):
            queue[np.uint64(count)] = row
            count += (leaders[row] == block) == is_leader_pass
        for group in range(FEATURE_GROUP, feature_count, FEATURE_GROUP):
            if not is_leader_pass:
                count, pending = 0, queue[:count]
                for row in pending:
                    queue[np.uint64(count)] = row
                    partial_sums = load_entry(sums, block * tile_rows + row, zero)
                    count += pack_mask(partial_sums <= broadcast_scalar(bounds[row], zero)) != 0
            table_offset, size = block * feature_count + group, min(FEATURE_GROUP, feature_count - group)
            for row in queue[:count]:
                total = load_entry(sums, block * tile_rows + row, zero)
                level_offset = row * feature_count + group
                total = _add_deficits(total, levels, level_offset, candidate_filter[0], table_offset, size)
                store_entry(sums, block * tile_rows + row, total)
        for row in queue[: count if is_leader_pass and block_count > 1 else 0]:
            leading_sum = reduce_min(load_entry(sums, block * tile_rows + row, zero))
            bounds[row] = compute_candidate_bound(leading_sum, candidate_filter)

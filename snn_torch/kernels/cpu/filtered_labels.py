"""The loop that labels rows with a `CandidateFilter`. Each tile goes from values to labels within the cache."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from snn_torch.kernels.cpu.byte_permutation import sum_by_permutation
from snn_torch.kernels.cpu.candidate_selection import SUMS_PER_VECTOR, rank_rows, write_tile_labels
from snn_torch.kernels.cpu.compilation import Array, compile_loop
from snn_torch.kernels.cpu.deficit_sums import FEATURE_GROUP, sum_first_group, sum_remaining_groups
from snn_torch.kernels.cpu.openmp import Span, fork_counted_range
from snn_torch.kernels.cpu.quantisation import NON_FINITE, quantise_rows
from snn_torch.kernels.cpu.simd import broadcast_scalar, load_vector

_MAX_PREFETCH_ROWS = 256  # for a larger tile, the next one does not also fit the cache


@cache
def compile_filtered_loop(
    segment_count: int, static_features: int, static_blocks: int, lane_count: int, is_wide: bool
) -> Callable[..., int]:
    """`quantise_rows` fused with `winners_loop`. `is_wide` means that rows have at least `FEATURE_GROUP` features."""
    rows_per_vector = SUMS_PER_VECTOR // lane_count
    uses_permutation = lane_count == 1
    is_quantised = not segment_count

    def filtered_loop(
        span: Span,
        x: Array,
        scale64: Any,
        scale32: Any,
        table: Array,
        candidate_filter: Any,
        scratch: Array,
        out: Array,
    ) -> int:
        start, stop, count = fork_counted_range(span)
        deficits, tile_rows = candidate_filter[0], candidate_filter[4]
        buffer = scratch[span[0]]
        feature_count, block_count = static_features or len(table), static_blocks or len(deficits)
        rankings = buffer[:tile_rows], buffer[tile_rows : 2 * tile_rows], buffer[2 * tile_rows : 3 * tile_rows]
        end = (3 + block_count * lane_count) * tile_rows
        sums = buffer[3 * tile_rows : end].reshape(block_count, tile_rows, lane_count)
        byte_buffer = buffer[end:].view(np.uint8)
        level_buffer = byte_buffer[: tile_rows * feature_count].reshape(tile_rows, feature_count)
        columns = byte_buffer[tile_rows * feature_count :]
        for first in range(start, stop, tile_rows):
            row_count = min(tile_rows, stop - first)
            values = x[first : first + row_count]
            next_rows = x[first + row_count :]
            levels = level_buffer[:row_count]
            if not is_quantised:
                count += quantise_rows(values, scale64, scale32, segment_count, levels)
                if count < 0:
                    return NON_FINITE
            elif uses_permutation:  # copy, because the transposition reads beyond the last row
                flat = values.reshape(-1)
                for index in range(len(flat)):
                    byte_buffer[index] = flat[index]
            else:
                levels = values
            if uses_permutation:
                sum_by_permutation(levels, deficits, columns, sums, next_rows)
            else:
                zero = broadcast_scalar(0, load_vector(deficits, 0, lane_count))
                prefetch_bytes = 0 if static_features or tile_rows > _MAX_PREFETCH_ROWS else feature_count * x.itemsize
                shape = feature_count, block_count, FEATURE_GROUP if is_wide else feature_count
                sum_first_group(levels, deficits, shape, sums, zero, next_rows, prefetch_bytes)
                if is_wide and feature_count > FEATURE_GROUP:
                    sum_remaining_groups(levels, candidate_filter, sums, rankings, zero)
            for row in range(0, row_count, rows_per_vector):
                rank_rows(sums, row, block_count, lane_count, load_vector(sums, 0, rows_per_vector), rankings)
            write_tile_labels(levels, feature_count, table, candidate_filter, sums, lane_count, rankings, out[first:])
        return count

    return compile_loop(filtered_loop, segment_count, static_features, static_blocks, lane_count, is_wide)

"""A batch's Hebbian statistics. A job is one restart, on all rows or on one chunk of them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import add_to_element, broadcast_scalar, load_byte, load_vector, pack_mask
from snn_torch.kernels.cpu.threads import count_tasks, run_parallel
from snn_torch.kernels.cpu.threshold_crossing import (
    LANES,
    TableShape,
    find_winner,
    get_row_cost,
    get_tile_rows,
    resolve_shape,
    write_crossings,
)
from snn_torch.kernels.interface import PHI_ONE, HebbianStatistics, NeighbourhoodTable

_PADDING = 16  # elements, so that no two threads write to the same cache line


def collect_statistics(
    levels: Array, tables: Array, neuron_count: int, static_shape: TableShape, neighbourhood: NeighbourhoodTable
) -> HebbianStatistics:
    """`tables` holds one packed table per restart, and `neuron_count` is per restart."""
    (restart_count, feature_count, level_count), row_count = tables.shape[:3], len(levels)
    phi, bins_per_step = neighbourhood.phi.numpy(), neighbourhood.bins_per_step.numpy()
    row_cost = 4 + 2 * get_row_cost(tables[0])
    if bins_per_step.shape != (restart_count,):  # the loop checks no bounds
        raise ValueError(f"bins_per_step has shape {bins_per_step.shape}; expected ({restart_count},)")
    # If the restarts do not divide evenly among threads, split the rows too, where that repays the extra counts.
    concurrent_count = math.gcd(restart_count, torch.get_num_threads())
    chunk_count = count_tasks(row_count, row_cost, neuron_count * feature_count * level_count, concurrent_count)
    dtype = np.int32 if row_count * PHI_ONE < 2**31 else np.int64
    counts = np.empty((chunk_count, restart_count, neuron_count, feature_count, level_count), dtype)
    sums = np.zeros((chunk_count, 2, restart_count, neuron_count + _PADDING), np.int64)
    first_crossings = np.empty((restart_count, row_count), np.float32)
    arguments = levels, tables, phi, bins_per_step, counts, sums, first_crossings
    job_cost = row_cost * row_count // chunk_count
    run_parallel(_compile_statistics_loop(static_shape), chunk_count * restart_count, job_cost, *arguments)
    counts, sums = (counts[0], sums[0]) if chunk_count == 1 else (counts.sum(0, counts.dtype), sums.sum(0))
    mass, wins = sums[0, :, :neuron_count].ravel(), sums[1, :, :neuron_count].ravel()
    arrays = counts.reshape(-1, feature_count, level_count), mass, wins, first_crossings
    return HebbianStatistics(*map(torch.from_numpy, arrays))


@inline_helper
def _add_counts(levels: Array, row: int, feature_count: int, neuron: int, phi: int, counts: Array, mass: Array) -> None:
    mass[np.uint64(neuron)] += abs(phi)
    level_count = counts.shape[2]
    for group in range(0, feature_count - 3, 4):  # unrolled manually, because LLVM does not
        for feature in (group, group + 1, group + 2, group + 3):
            level = load_byte(levels, row * feature_count + feature)
            add_to_element(counts, (neuron * feature_count + feature) * level_count + level, phi)
    for feature in range(feature_count & -4, feature_count):
        level = load_byte(levels, row * feature_count + feature)
        add_to_element(counts, (neuron * feature_count + feature) * level_count + level, phi)


@inline_helper
def _queue_neighbours(
    times: Array, row: int, block_count: int, winner: int, neighbourhood: Any, queue: Array, count: int
) -> int:
    """Queue each block of a row that has a neuron in the winner's neighbourhood, with one bit per such neuron."""
    (phi, bins_per_step), time = neighbourhood, times[np.uint64(row), np.uint64(winner)]
    for block in range(block_count):
        crossings = load_vector(times, (row * block_count + block) * LANES, LANES)
        gaps = (crossings - broadcast_scalar(time, crossings)) * broadcast_scalar(bins_per_step, crossings)
        neighbour_mask = pack_mask(gaps < broadcast_scalar(len(phi), gaps))
        neighbour_mask &= ~(np.int64(winner // LANES == block) << (winner % LANES))
        queue[np.uint64(count)] = row << 32 | block << LANES | neighbour_mask
        count += neighbour_mask != 0
    return count


@inline_helper
def _add_neighbours(
    levels: Array, feature_count: int, times: Array, first: Array, neighbourhood: Any, queue: Array, totals: Any
) -> None:
    """Each pass takes one neighbour per queue item. Their number is unpredictable, so no branch depends on it."""
    phi, bins_per_step = neighbourhood
    counts, mass = totals
    count = len(queue)
    while count:
        count, pending = 0, queue[:count]
        for item in pending:
            row, block, remaining = item >> 32, (item & 0xFFFFFFFF) >> LANES, item & (item - 1)
            neuron, row_index = np.uint64(block * LANES + trailing_zeros(item)), np.uint64(row)
            weight = phi[np.uint64((times[row_index, neuron] - first[row_index]) * bins_per_step)]
            _add_counts(levels, row, feature_count, neuron, weight, counts, mass)
            queue[np.uint64(count)] = remaining
            count += remaining & ((1 << LANES) - 1) != 0


@cache
def _compile_statistics_loop(static_shape: TableShape) -> Callable[..., None]:
    def statistics_loop(
        span: Span,
        levels: Array,
        tables: Array,
        phi: Array,
        bins_per_step: Array,
        counts: Array,
        sums: Array,
        first_crossings: Array,
    ) -> None:
        start, stop = fork_range(span)
        shape, row_count = resolve_shape(static_shape, tables[0]), len(levels)
        tile_rows = get_tile_rows(shape)
        times, queue = np.empty((tile_rows, shape[1] * LANES), np.float32), np.empty(tile_rows * shape[1], np.int64)
        winners = np.empty(tile_rows, np.int32)
        for job in range(start, stop):
            chunk, restart = divmod(job, len(tables))
            table, restart_crossings = tables[restart], first_crossings[restart]
            job_counts = counts[chunk, restart]
            mass, wins = sums[chunk, 0, restart], sums[chunk, 1, restart]
            neighbourhood = phi, bins_per_step[restart]
            job_counts.reshape(-1)[:] = 0  # zeroed here, to be in this thread's cache
            end = row_count * (chunk + 1) // len(counts)
            for tile_start in range(row_count * chunk // len(counts), end, tile_rows):
                tile_levels, earliest = levels[tile_start:end][:tile_rows], restart_crossings[tile_start:]
                count: Any = np.int64(0)
                # A separate pass, so that a row's lookups do not wait for the previous row's winner.
                write_crossings(tile_levels, table, shape, times)
                for row in range(len(tile_levels)):
                    earliest[row], winners[row] = find_winner(times, row, shape[1])
                for row, winner in enumerate(winners[: len(tile_levels)]):
                    if winner >= 0:
                        wins[np.uint64(winner)] += 1
                        _add_counts(tile_levels, row, shape[0], winner, PHI_ONE, job_counts, mass)
                        if len(phi):
                            count = _queue_neighbours(times, row, shape[1], winner, neighbourhood, queue, count)
                totals = job_counts, mass
                _add_neighbours(tile_levels, shape[0], times, earliest, neighbourhood, queue[:count], totals)

    return compile_loop(statistics_loop, *static_shape, allocates=True)

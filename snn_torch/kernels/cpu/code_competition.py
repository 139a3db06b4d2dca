"""The loop of `BatchKernel.compete`.

A row's distances are a sum of table entries, one per feature. Its phi is added to a histogram of levels, from which
the sums of codes follow. So a row costs a few vector operations, and no branch depends on it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from snn_torch.functional.codes import CODE_SIZE, COST_SHIFT, NEURON_BITS, ROUNDING_OFFSET, WINNER_PHI
from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    convert_to_float,
    load_byte,
    load_entry,
    load_vector,
    pack_mask,
    reduce_min,
    reinterpret_lanes,
    select_lanes,
    store_entry,
    take_maximum,
)
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.shapes import LEVELS

_RUN_LENGTH = 1 << 14  # rows whose sums fit an int32
_NEURON_MASK = (1 << NEURON_BITS) - 1
_PADDING_KEY = -1  # the maximum, as keys are compared without a sign


@inline_helper
def _tabulate_keys(codes: Array, means: Array, terms: Array, keys: Array) -> None:
    """keys[feature, level, neuron] sum to (distance << NEURON_BITS) + neuron."""
    neuron_count, block_count, like = len(means), keys.shape[2] // LANES, load_vector(keys, 0, LANES)
    for feature in range(len(keys)):
        for block in range(block_count):
            # The factors of each column of `codes`, and last the constant term.
            for lane in range(LANES):
                neuron, square = block * LANES + lane, 0
                for index in range(CODE_SIZE):
                    mean = int(means[neuron, feature * CODE_SIZE + index]) if neuron < neuron_count else 0
                    terms[index, lane] = (-2 * mean) << NEURON_BITS
                    square += mean * mean
                offset = neuron if neuron < neuron_count else _PADDING_KEY
                terms[CODE_SIZE, lane] = (neuron < neuron_count) << NEURON_BITS
                terms[CODE_SIZE + 1, lane] = (square << NEURON_BITS) + (0 if feature else offset)
            for level in range(LEVELS):
                total = load_entry(terms, CODE_SIZE + 1, like)
                for index in range(CODE_SIZE + 1):
                    total = total + load_entry(terms, index, like) * broadcast_scalar(codes[level, index], like)
                store_entry(keys, (feature * LEVELS + level) * block_count + block, total)


@inline_helper
def _locate_entry(levels: Array, first: int, feature: int, block: int, block_count: int) -> int:
    return (feature * LEVELS + load_byte(levels, first + feature)) * block_count + block


@inline_helper
def _compute_phi(keys: Any, distance: int, scale: float, squaring_count: int) -> Any:
    """`codes.compute_phi`."""
    distances = convert_to_float(keys >> broadcast_scalar(NEURON_BITS, keys))
    gaps = (distances - broadcast_scalar(distance, distances)) * broadcast_scalar(scale, distances)
    phi = take_maximum(broadcast_scalar(1, gaps) - gaps * gaps, broadcast_scalar(0.5 * (squaring_count > 0), gaps))
    for _ in range(squaring_count):
        phi = phi * phi
    phi = phi * broadcast_scalar(WINNER_PHI, phi) + broadcast_scalar(ROUNDING_OFFSET, phi)
    return reinterpret_lanes(phi, np.int32) & broadcast_scalar(2 * WINNER_PHI - 1, keys)


@inline_helper
def _add_sums(codes: Array, counts: Array, lanes: Array, code_sums: Array, mass: Array) -> None:
    block_count, like = counts.shape[2] // LANES, load_vector(counts, 0, LANES)
    for feature in range(len(counts)):
        for block in range(block_count):
            for index in range(CODE_SIZE + (feature == 0)):
                total = broadcast_scalar(0, like)
                for level in range(LEVELS):
                    weight = broadcast_scalar(codes[level, index] if index < CODE_SIZE else 1, like)
                    total = total + load_entry(counts, (feature * LEVELS + level) * block_count + block, like) * weight
                store_entry(lanes, 0, total)
                for lane in range(min(LANES, len(mass) - block * LANES)):
                    if index < CODE_SIZE:
                        code_sums[block * LANES + lane, feature * CODE_SIZE + index] += lanes[lane]
                    else:
                        mass[block * LANES + lane] += lanes[lane]


@cache
def compile_competition_loop(static_features: int, static_blocks: int, squaring_count: int) -> Callable[..., None]:
    """A size of 0 is read at run time. With a negative `squaring_count`, only winners learn.

    A job is an image and a restart. The last column of the codes is their squared norm. The outputs start at 0.
    """

    def competition_loop(
        span: Span, jobs: Array, rows: Any, means: Array, scales: Array, winners: Array, out: Any
    ) -> None:
        start, stop = fork_range(span)
        all_levels, row_counts, codes = rows
        code_sums, mass, distance_sums, costs, farthest = out
        feature_count = static_features or all_levels.shape[2]
        block_count = static_blocks or -(-means.shape[2] // LANES)
        keys = np.empty((feature_count, LEVELS, block_count * LANES), np.int32)
        counts, terms = np.empty_like(keys), np.empty((CODE_SIZE + 2, LANES), np.int32)
        row_keys, run_keys = np.zeros(block_count * LANES, np.int32), np.empty(_RUN_LENGTH, np.int32)
        like = load_vector(row_keys, 0, LANES)
        zero, winner_phi = broadcast_scalar(0, like), broadcast_scalar(WINNER_PHI, like)
        for job in range(start, stop):
            image, restart = jobs[job, 0], jobs[job, 1]
            levels, scale = all_levels[image], scales[image, restart] if squaring_count >= 0 else np.float32(0)
            _tabulate_keys(codes, means[image, restart], terms, keys)
            for run_start in range(0, row_counts[image], _RUN_LENGTH):
                run_length = min(_RUN_LENGTH, row_counts[image] - run_start)
                counts[:] = 0
                for row in range(run_length):
                    first, min_keys = (run_start + row) * feature_count, broadcast_scalar(_PADDING_KEY, like)
                    for block in range(block_count):
                        total = zero
                        for feature in range(feature_count):
                            total = total + load_entry(
                                keys, _locate_entry(levels, first, feature, block, block_count), like
                            )
                        min_keys = select_lanes(store_entry(row_keys, block, total) < min_keys, total, min_keys)
                    key = reduce_min(min_keys)
                    run_keys[np.uint64(row)] = key
                    winner_block = 0 if static_blocks == 1 else (key & _NEURON_MASK) // LANES
                    for block in range(block_count) if squaring_count >= 0 else range(winner_block, winner_block + 1):
                        total = load_entry(row_keys, block, like)
                        if squaring_count >= 0:
                            phi = _compute_phi(total, key >> NEURON_BITS, scale, squaring_count)
                        else:
                            phi = select_lanes(total <= broadcast_scalar(key, like), winner_phi, zero)
                        if static_blocks == 1 or pack_mask(zero < phi):
                            for feature in range(feature_count):
                                entry = _locate_entry(levels, first, feature, block, block_count)
                                store_entry(counts, entry, load_entry(counts, entry, like) + phi)
                _add_sums(codes, counts, row_keys, code_sums[image, restart], mass[image, restart])
                distance_sum, cost, max_key = 0, 0, 0
                for row in range(run_length):
                    distance = run_keys[np.uint64(row)] >> NEURON_BITS
                    distance_sum, cost = (
                        distance_sum + distance,
                        cost + (distance >> COST_SHIFT) * (distance >> COST_SHIFT),
                    )
                    max_key = max(max_key, (distance << 32) + run_start + row)
                distance_sums[image, restart] += distance_sum
                costs[image, restart] += cost
                farthest[image, restart] = max(farthest[image, restart], max_key)
                for row in range(run_length if len(winners) else 0):
                    winners[image, np.uint64(run_start + row)] = run_keys[np.uint64(row)] & _NEURON_MASK

    return compile_loop(competition_loop, static_features, static_blocks, squaring_count + 1, allocates=True)


@compile_loop
def count_levels_loop(span: Span, levels: Array, row_counts: Array, winners: Array, out: Array) -> None:
    """`BatchKernel.count_levels` for a range of images."""
    for image in range(*fork_range(span)):
        for row in range(row_counts[image]):
            counts = out[image, np.uint64(winners[image, row])]
            for feature in range(levels.shape[2]):
                counts[feature, levels[image, row, feature]] += 1

"""The kernel of `BatchKernel.compete`. The distances and the Hebbian sums are both products on tensor cores."""

import triton
import triton.language as tl

from snn_torch.functional import codes

_CODE_SIZE, _NEURON_BITS = tl.constexpr(codes.CODE_SIZE), tl.constexpr(codes.NEURON_BITS)
_WINNER_PHI, _COST_SHIFT = tl.constexpr(codes.WINNER_PHI), tl.constexpr(codes.COST_SHIFT)
_NEURON_MASK = tl.constexpr(2**codes.NEURON_BITS - 1)
_PADDING_DISTANCE = tl.constexpr(2**24 - 1)
_ROUNDING_OFFSET = tl.constexpr(codes.ROUNDING_OFFSET)


@triton.jit
def look_up_codes(
    level: tl.tensor, mask: tl.tensor, level_codes: tl.tensor, ROWS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """From [ROWS, CHUNK] to [ROWS, CHUNK x code size], with one 128-bit load per level. `mask` may be None."""
    pointers = level_codes + (level[:, :, None] * _CODE_SIZE + tl.arange(0, _CODE_SIZE)[None, None, :])
    row_codes = tl.load(pointers) if mask is None else tl.load(pointers, mask[:, :, None], 0.0)
    return tl.reshape(row_codes, [ROWS, CHUNK * _CODE_SIZE])


@triton.jit
def _load_codes(
    source: tl.tuple, row: tl.tensor, chunk: tl.tensor, FEATURES: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """The codes of one chunk of features, and each row's sum of their squares. Both are 0 beyond the last row."""
    levels, row_count, level_codes, code_squares = source
    feature = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    mask = (row[:, None] < row_count) & (feature < FEATURES)
    level = tl.load(levels + row[:, None] * FEATURES + feature, mask, 0).to(tl.int32)
    return look_up_codes(level, mask, level_codes, ROWS, CHUNK), tl.sum(tl.load(code_squares + level, mask, 0), 1)


@triton.jit
def _locate_means(
    chunk: tl.tensor, neuron_count: tl.tensor, FEATURES: tl.constexpr, CHUNK: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """The offsets of a chunk in one restart's [neurons, components], as [components, LANES], and their mask."""
    component = chunk * (CHUNK * _CODE_SIZE) + tl.arange(0, CHUNK * _CODE_SIZE)[:, None]
    neuron = tl.arange(0, LANES)[None, :]
    return neuron * (FEATURES * _CODE_SIZE) + component, (neuron < neuron_count) & (component < FEATURES * _CODE_SIZE)


@triton.jit
def _compute_phi(scaled_gaps: tl.tensor, SQUARINGS: tl.constexpr) -> tl.tensor:
    """`codes.compute_phi`."""
    phi = tl.maximum(1 - scaled_gaps * scaled_gaps, 0.5 if SQUARINGS else 0.0)
    for _ in tl.static_range(SQUARINGS):
        phi *= phi
    return (phi * _WINNER_PHI + _ROUNDING_OFFSET) - _ROUNDING_OFFSET


@triton.jit(do_not_specialize=["padded_count", "run_length", "restart_count", "neuron_count"])
def competition_kernel(
    levels: tl.tensor,  # uint8 [images, padded_count, FEATURES]
    padded_count: tl.tensor,
    row_counts: tl.tensor,
    run_length: tl.tensor,  # rows per program; at most 2^14, so that the sums fit an int32
    level_codes: tl.tensor,  # float16 [levels, code size]
    code_squares: tl.tensor,  # int32 [levels]
    means: tl.tensor,  # float16 [images, restarts, neurons, components]
    restart_count: tl.tensor,
    neuron_count: tl.tensor,
    is_active: tl.tensor,
    scales: tl.tensor,  # of a `CodeNeighbourhood`; None if only winners learn
    winners: tl.tensor,  # or None
    code_sums: tl.tensor,  # this and the next four form a `CodeStatistics`, and start at 0
    mass: tl.tensor,
    distance_sums: tl.tensor,
    costs: tl.tensor,
    farthest: tl.tensor,
    FEATURES: tl.constexpr,
    SQUARINGS: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid is (runs of rows, chunks of features x restarts, images). A program sums the codes of its chunk."""
    CHUNKS: tl.constexpr = (FEATURES + CHUNK - 1) // CHUNK
    image, summed_chunk = tl.program_id(2).to(tl.int64), tl.program_id(1) % CHUNKS
    job = image * restart_count + tl.program_id(1) // CHUNKS
    row_count, start = tl.load(row_counts + image).to(tl.int32), tl.program_id(0) * run_length
    if (tl.load(is_active + job) != 0) & (start < row_count):
        source = (levels + image * padded_count * FEATURES, row_count, level_codes, code_squares)
        means += job * neuron_count * (FEATURES * _CODE_SIZE)
        neuron = tl.arange(0, LANES)
        mean_squares = tl.where(neuron < neuron_count, 0, _PADDING_DISTANCE)
        for chunk in range(CHUNKS):
            offsets, mask = _locate_means(chunk, neuron_count, FEATURES, CHUNK, LANES)
            components = tl.load(means + offsets, mask, 0.0).to(tl.int32)
            mean_squares += tl.sum(components * components, 0)
        summed_offsets, summed_mask = _locate_means(summed_chunk, neuron_count, FEATURES, CHUNK, LANES)
        summed_means = tl.load(means + summed_offsets, summed_mask, 0.0)

        sums, totals = tl.zeros([CHUNK * _CODE_SIZE, LANES], tl.int32), tl.zeros([ROWS, LANES], tl.float32)
        distance_total, cost_total = tl.zeros([ROWS], tl.int64), tl.zeros([ROWS], tl.int64)
        max_key = tl.zeros([ROWS], tl.int64)
        for first in range(start, tl.minimum(start + run_length, row_count), ROWS):
            row = first + tl.arange(0, ROWS)
            summed_codes, row_squares = _load_codes(source, row, summed_chunk, FEATURES, ROWS, CHUNK)
            products = tl.dot(summed_codes, summed_means)
            for step in range(1, CHUNKS):
                other = (summed_chunk + step) % CHUNKS
                other_codes, other_squares = _load_codes(source, row, other, FEATURES, ROWS, CHUNK)
                other_offsets, other_mask = _locate_means(other, neuron_count, FEATURES, CHUNK, LANES)
                products = tl.dot(other_codes, tl.load(means + other_offsets, other_mask, 0.0), products)
                row_squares += other_squares
            distances = mean_squares[None, :] - 2 * products.to(tl.int32)  # less the row's square
            keys = (distances << _NEURON_BITS) + neuron[None, :]
            key, is_row = tl.min(keys, 1), row < row_count
            if scales is None:
                phi = tl.where(keys == key[:, None], 1.0 * _WINNER_PHI, 0.0)
            else:
                gaps = (distances - (key >> _NEURON_BITS)[:, None]).to(tl.float32)
                phi = _compute_phi(gaps * tl.load(scales + job), SQUARINGS)
            sums += tl.dot(tl.trans(summed_codes), phi.to(tl.float16)).to(tl.int32)
            totals += tl.where(is_row[:, None], phi, 0.0)
            distance = tl.where(is_row, (key >> _NEURON_BITS) + row_squares, 0).to(tl.int64)
            distance_total += distance
            cost_total += (distance >> _COST_SHIFT) * (distance >> _COST_SHIFT)
            max_key = tl.maximum(max_key, tl.where(is_row, (distance << 32) + row, 0))
            if winners is not None:  # the programs of all chunks store the same values
                tl.store(winners + image * padded_count + row, key & _NEURON_MASK, is_row)

        code_sums += job * neuron_count * (FEATURES * _CODE_SIZE)
        tl.atomic_add(code_sums + summed_offsets, sums.to(tl.int64), summed_mask, sem="relaxed")
        if summed_chunk == 0:
            phi_sums = tl.sum(totals, 0).to(tl.int64)
            tl.atomic_add(mass + job * neuron_count + neuron, phi_sums, neuron < neuron_count, sem="relaxed")
            tl.atomic_add(distance_sums + job, tl.sum(distance_total, 0), sem="relaxed")
            tl.atomic_add(costs + job, tl.sum(cost_total, 0), sem="relaxed")
            tl.atomic_max(farthest + job, tl.max(max_key, 0), sem="relaxed")

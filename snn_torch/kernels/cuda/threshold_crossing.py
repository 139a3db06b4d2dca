"""The kernels that compute crossings, winners and Hebbian statistics for a tile of rows.

A packed table is [restarts x blocks, spans, features, levels, LANES, 2]: the margins of a block of neurons at the start
and at the end of a span of one step. So a lookup reads at most one cache line, and a block's lines are contiguous.
For a batch of images, each image's table takes the place of a restart's.

Device functions take `source` as (tile values, tile rows, (knots, slopes)), and `table` as (packed table, level count,
span count). Triton specialises on a count of 1, which removes the loops over blocks and spans for most models.
"""

import triton
import triton.language as tl

from snn_torch.kernels.cuda.context import interpolate_delays
from snn_torch.kernels.cuda.quantisation import INF, flag_non_finite, load_column, locate_tile, quantise_value
from snn_torch.kernels.interface import PHI_ONE
from snn_torch.shapes import LEVELS

_PHI_ONE, _LEVELS = tl.constexpr(PHI_ONE), tl.constexpr(LEVELS)
_NO_NEURON = tl.constexpr(2**31 - 1)


@triton.jit
def compute_block_crossings(
    source: tl.tuple,
    table: tl.tuple,
    block: tl.tensor,
    FEATURES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """`first_crossing` as [ROWS, LANES]. As on a CPU, features are summed in order and the division is IEEE-rounded."""
    x, tile_rows, scale = source
    packed, level_count, span_count = table
    packed += tl.cast(block, tl.int64) * span_count * FEATURES * level_count * (2 * LANES)
    time = tl.full([ROWS, LANES], INF, tl.float32)
    for span in range(span_count):
        margins = tl.zeros([ROWS, 2 * LANES], tl.float32)
        for feature in tl.range(FEATURES, loop_unroll_factor=4):
            level = quantise_value(load_column(x, tile_rows, feature, FEATURES, ROWS), feature, scale, SEGMENTS)
            margins += tl.load(packed + (level[:, None] * (2 * LANES) + tl.arange(0, 2 * LANES)[None, :]))
            packed += level_count * (2 * LANES)
        before, after = tl.split(tl.reshape(margins, [ROWS, LANES, 2]))
        rises = (before < 0) & (after >= 0)
        crossing = span + tl.div_rn(before, tl.where(rises, before - after, -1.0))
        # A neuron that is at its threshold at the start of a span has already fired.
        time = tl.minimum(time, tl.where(rises, crossing, tl.where(before >= 0, span, INF)))
    return time


@triton.jit
def _find_winners(
    source: tl.tuple,
    table: tl.tuple,
    first_block: tl.tensor,
    block_count: tl.tensor,
    delays: tl.tuple,
    FEATURES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The earliest crossing, and its neuron: the lowest index of a tie, or -1. Lanes are reduced once, at the end."""
    best, neuron = tl.full([ROWS, LANES], INF, tl.float32), tl.zeros([ROWS, LANES], tl.int32)
    for block in range(block_count):
        time = compute_block_crossings(source, table, first_block + block, FEATURES, SEGMENTS, ROWS, LANES)
        if delays is not None:
            time += interpolate_delays(delays, block, ROWS, LANES)
        neuron = tl.where(time < best, block * LANES + tl.arange(0, LANES)[None, :], neuron)
        best = tl.minimum(time, best)
    first = tl.min(best, 1)
    winner = tl.min(tl.where(best == first[:, None], neuron, _NO_NEURON), 1)
    return first, tl.where(first < INF, winner, -1)


@triton.jit
def locate_block(
    tile_rows: tl.tensor, neuron_count: tl.tensor, block: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """The offsets of a block in a tile of [rows, neurons], and the mask of those in bounds."""
    row, neuron = tl.arange(0, ROWS)[:, None], block * LANES + tl.arange(0, LANES)[None, :]
    return row * neuron_count + neuron, (row < tile_rows) & (neuron < neuron_count)


@triton.jit(do_not_specialize=["row_count", "level_count"])
def winners_kernel(
    x: tl.tensor,
    row_count: tl.tensor,
    packed: tl.tensor,
    level_count: tl.tensor,
    span_count: tl.tensor,
    block_count: tl.tensor,
    knots: tl.tensor,
    slopes: tl.tensor,
    error_flag: tl.tensor,
    delays: tl.tuple,  # from `pack_delays`, or None
    out: tl.tensor,  # int32 [rows]
    FEATURES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    start, tile_rows = locate_tile(row_count, ROWS)
    x += start * FEATURES
    flag_non_finite(x, tile_rows, error_flag, FEATURES, ROWS)
    _, winner = _find_winners(
        (x, tile_rows, (knots, slopes)),
        (packed, level_count, span_count),
        tl.program_id(2) * block_count,
        block_count,
        delays,
        FEATURES,
        SEGMENTS,
        ROWS,
        LANES,
    )
    tl.store(out + start + tl.arange(0, ROWS), winner, tl.arange(0, ROWS) < tile_rows)


@triton.jit(do_not_specialize=["row_count", "level_count"])
def crossings_kernel(
    x: tl.tensor,
    row_count: tl.tensor,
    packed: tl.tensor,
    level_count: tl.tensor,
    span_count: tl.tensor,
    neuron_count: tl.tensor,
    out: tl.tensor,  # float32 [rows, neurons]
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid's second axis is the block."""
    start, tile_rows = locate_tile(row_count, ROWS)
    block, source = tl.program_id(1), (x + start * FEATURES, tile_rows, None)
    table_block = tl.program_id(2) * tl.num_programs(1) + block
    time = compute_block_crossings(source, (packed, level_count, span_count), table_block, FEATURES, 0, ROWS, LANES)
    offsets, mask = locate_block(tile_rows, neuron_count, block, ROWS, LANES)
    tl.store(out + start * neuron_count + offsets, time, mask)


@triton.jit(do_not_specialize=["row_count", "level_count", "neuron_count", "bin_count"])
def statistics_kernel(
    x: tl.tensor,
    row_count: tl.tensor,
    packed: tl.tensor,
    level_count: tl.tensor,
    span_count: tl.tensor,
    block_count: tl.tensor,
    neuron_count: tl.tensor,  # per restart, like `block_count`
    phi_by_bin: tl.tensor,  # int64 [bin_count], or None if only winners learn
    bin_count: tl.tensor,
    bins_per_step: tl.tensor,
    counts: tl.tensor,  # this and the next three form a `HebbianStatistics`; the sums start at 0
    mass: tl.tensor,
    wins: tl.tensor,
    first_crossings: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The grid's second axis is the restart. The sums are integers, so the order of the atomics does not matter."""
    start, tile_rows = locate_tile(row_count, ROWS)
    x += start * FEATURES
    restart, row = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS)
    first, winner = _find_winners(
        (x, tile_rows, None),
        (packed, level_count, span_count),
        restart * block_count,
        block_count,
        None,
        FEATURES,
        0,
        ROWS,
        LANES,
    )
    tl.store(first_crossings + restart * row_count + start + row, first, row < tile_rows)
    has_winner = ((row < tile_rows) & (winner >= 0))[:, None]
    for block in range(block_count):
        lane = block * LANES + tl.arange(0, LANES)
        is_winner = has_winner & (lane[None, :] == winner[:, None])
        phi = tl.where(is_winner, _PHI_ONE, 0)
        if phi_by_bin is not None:
            table_block = restart * block_count + block
            time = compute_block_crossings(
                (x, tile_rows, None), (packed, level_count, span_count), table_block, FEATURES, 0, ROWS, LANES
            )
            gap = (time - tl.where(has_winner, first[:, None], 0.0)) * tl.load(bins_per_step + restart)
            is_neighbour = has_winner & (gap < bin_count) & ~is_winner
            phi += tl.load(phi_by_bin + tl.where(is_neighbour, gap, 0.0).to(tl.int32), is_neighbour, 0).to(tl.int32)
        neuron, added_mass = restart * neuron_count + lane, tl.sum(tl.abs(phi), 0)
        if tl.max(added_mass, 0) > 0:
            tl.atomic_add(mass + neuron, added_mass.to(tl.int64), added_mass > 0, sem="relaxed")
            tl.atomic_add(wins + neuron, tl.sum(is_winner.to(tl.int32), 0).to(tl.int64), added_mass > 0, sem="relaxed")
            for feature in range(FEATURES):
                level = load_column(x, tile_rows, feature, FEATURES, ROWS).to(tl.int32)
                offsets = (neuron[None, :] * FEATURES + feature) * _LEVELS + level[:, None]
                tl.atomic_add(counts + offsets, phi.to(tl.int64), phi != 0, sem="relaxed")

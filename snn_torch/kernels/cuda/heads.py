"""The kernel that computes lateness from raw values, and then memberships."""

import triton
import triton.language as tl

from snn_torch.functional.firing import RESOLUTION
from snn_torch.functional.limits import MAX_EXCESS_LATENESS
from snn_torch.kernels.cuda.quantisation import INF, compute_excess_distance, flag_non_finite, load_column, locate_tile
from snn_torch.kernels.cuda.threshold_crossing import compute_block_crossings, locate_block

_RESOLUTION = tl.constexpr(RESOLUTION)
_MAX_EXCESS = tl.constexpr(MAX_EXCESS_LATENESS)


@triton.jit
def _raise_to_power(ratio: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """An `exponent` of None means 1, which the default fuzzifier gives. 0 and infinity are unchanged."""
    if exponent is not None:
        ratio = tl.exp2(tl.log2(ratio) * exponent)
    return ratio


@triton.jit
def _compute_similarity(lateness: tl.tensor, min_lateness: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """A fuzzy membership before normalisation: 1 for the nearest neuron, and 0 for a silent one."""
    ratio = tl.where(lateness == min_lateness[:, None], 1.0, min_lateness[:, None] / lateness)
    return _raise_to_power(tl.where(lateness < INF, ratio, 0.0), exponent)


@triton.jit
def _normalise_memberships(
    out: tl.tensor,
    tile_rows: tl.tensor,
    neuron_count: tl.tensor,
    block_count: tl.tensor,
    min_lateness: tl.tensor,
    exponent: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """`membership.fuzzy` of the tile at `out`, in place. It has just been written, so it is read from the cache."""
    total = tl.zeros([ROWS], tl.float32)
    tl.debug_barrier()  # a thread may read what another has written
    for block in range(block_count):
        offsets, mask = locate_block(tile_rows, neuron_count, block, ROWS, LANES)
        total += tl.sum(_compute_similarity(tl.load(out + offsets, mask, INF), min_lateness, exponent), 1)
    for block in range(block_count):
        offsets, mask = locate_block(tile_rows, neuron_count, block, ROWS, LANES)
        similarity = _compute_similarity(tl.load(out + offsets, mask, INF), min_lateness, exponent)
        tl.debug_barrier()  # a thread may overwrite what another has not yet read
        tl.store(out + offsets, similarity / tl.maximum(total, 1.0)[:, None], mask)


@triton.jit(do_not_specialize=["row_count", "level_count", "step_offset"])
def responses_kernel(
    x: tl.tensor,
    row_count: tl.tensor,
    packed: tl.tensor,
    level_count: tl.tensor,
    span_count: tl.tensor,
    block_count: tl.tensor,
    neuron_count: tl.tensor,
    knots: tl.tensor,
    slopes: tl.tensor,
    error_flag: tl.tensor,
    tuned_packed: tl.tensor,  # this and the next four are from a `LatencyReference`
    tuned_span_count: tl.tensor,
    step_offset: tl.tensor,
    limits: tl.tensor,
    curvature: tl.tensor,
    exponent: tl.tensor,
    spread: tl.tensor,  # float32 [neurons], for the possibilistic head
    out: tl.tensor,  # float32 [rows, neurons]
    FUZZY: tl.constexpr,
    FEATURES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    start, tile_rows = locate_tile(row_count, ROWS)
    x += start * FEATURES
    out += start * neuron_count
    flag_non_finite(x, tile_rows, error_flag, FEATURES, ROWS)
    squares = tl.zeros([ROWS], tl.float64)
    for feature in range(FEATURES):
        value = load_column(x, tile_rows, feature, FEATURES, ROWS)
        distance = compute_excess_distance(value, feature, (knots, slopes), limits, SEGMENTS)
        squares += distance * distance
    excess_lateness = tl.minimum(tl.load(curvature) * squares, _MAX_EXCESS).to(tl.float32)[:, None]
    source = (x, tile_rows, (knots, slopes))
    earliest = (
        compute_block_crossings(source, (tuned_packed, level_count, tuned_span_count), 0, FEATURES, SEGMENTS, ROWS, 1)
        + step_offset
    )
    min_lateness = tl.full([ROWS], INF, tl.float32)
    for block in range(block_count):
        lateness = (
            compute_block_crossings(source, (packed, level_count, span_count), block, FEATURES, SEGMENTS, ROWS, LANES)
            - earliest
        )
        lateness = tl.where(lateness <= _RESOLUTION, 0.0, lateness) + excess_lateness
        min_lateness = tl.minimum(min_lateness, tl.min(lateness, 1))
        if spread is not None:
            block_spread = tl.load(spread + tl.minimum(block * LANES + tl.arange(0, LANES), neuron_count - 1))
            lateness = 1 / (1 + _raise_to_power(lateness / block_spread[None, :], exponent))
        offsets, mask = locate_block(tile_rows, neuron_count, block, ROWS, LANES)
        tl.store(out + offsets, lateness, mask)
    if FUZZY:
        _normalise_memberships(out, tile_rows, neuron_count, block_count, min_lateness, exponent, ROWS, LANES)

"""Loops that quantise values to levels."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from snn_torch.functional.ranges import OUT_OF_RANGE_RADIUS, Scale
from snn_torch.kernels.cpu.compilation import Array, allocate_aligned, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_counted_range
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    convert_to_float,
    load_vector,
    multiply_add,
    pack_mask,
    reinterpret_lanes,
    store_vector,
    take_even_lanes,
    take_high_half,
    take_low_half,
    take_maximum,
    take_odd_lanes,
)
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.shapes import LEVELS

TILE_SIZE = 512  # values or pixels per tile, to fit the L1 cache
NON_FINITE = -(1 << 48)  # stays negative when counts are added, and a sum of many does not overflow

_RUN_LENGTH = 64  # values per float32 attempt
# A float32 in [256, 512) holds a level in 8 mantissa bits, and its fraction in the low 15. The rounding error is under
# 4 ulps. So with 4 ulps subtracted, the level equals that of float64 unless the fraction is within 8 ulps of the next.
_FRACTION_BITS, _MIN_AMBIGUOUS_FRACTION = 15, 0x7FF8
_BIAS, _EXPONENT_BITS, _NON_LEVEL_MASK = 256.5 - 4 / 2**_FRACTION_BITS, 0x43800000, 0xFF807FFF


class QuantisationParameters(NamedTuple):
    """A `Scale` whose coefficients are repeated over several rows, so that the loop over values is flat."""

    scale64: Array | None  # knots and slopes
    scale32: Array | None  # low ends and slopes, if float32 is tried first
    segment_count: int


NO_QUANTISATION = QuantisationParameters(None, None, 0)


def _tile_coefficients(coefficients: Array, dtype: type = np.float64, padding: int = 0) -> Array:
    """Repeat [coefficients, features] over whole rows to fill a tile, ending on a whole vector if rows are short."""
    feature_count = coefficients.shape[1]
    period = feature_count if feature_count > TILE_SIZE // 4 else math.lcm(feature_count, 16)
    out = allocate_aligned((len(coefficients), period * -(-TILE_SIZE // period) + padding), dtype)
    return coefficients.astype(dtype).take(np.arange(out.shape[1]) % feature_count, 1, out, "clip")


def get_parameters(scale: Scale, dtype: np.dtype) -> QuantisationParameters:
    knots, slopes = (tensor.double().numpy().tobytes() for tensor in scale)
    return _build_parameters(knots, slopes, scale.slopes.shape[1], np.can_cast(dtype, np.float32))


@lru_cache(256)
@np.errstate(all="ignore")
def _build_parameters(knots: bytes, slopes: bytes, segment_count: int, fits_float32: bool) -> QuantisationParameters:
    """Cached, because each image of a batch, and each window of an image, uses its scale several times."""
    knot_array = np.frombuffer(knots).reshape(-1, segment_count + 1)
    coefficients = np.vstack([knot_array.T, np.frombuffer(slopes).reshape(-1, segment_count).T])
    low, slope = coefficients[0], coefficients[-1]
    scale32 = coefficients[[0, -1]].astype(np.float32)
    # A constant feature has slope 0, which would hide out-of-range values.
    is_accurate = (scale32[0] == low) & (abs(scale32[1] - slope) < slope / 2**24) & (slope > 1e-30)
    uses_float32 = fits_float32 and segment_count == 1 and is_accurate.all()
    tiled32 = _tile_coefficients(scale32, np.float32, _RUN_LENGTH) if uses_float32 else None
    return QuantisationParameters(_tile_coefficients(coefficients, padding=_RUN_LENGTH), tiled32, segment_count)


@inline_helper
def _quantise_float64(values: Array, scale: Array, scale_offset: int, segment_count: int, levels: Array) -> int:
    outlier_count, is_finite = 0, True
    for i in range(len(values)):
        value = np.float64(values[i])
        position, is_in_range = 0.5, False
        index = np.uint64(scale_offset + i)
        for s in range(segment_count):
            raised = value if value > scale[s, index] else scale[s, index]
            clamped = raised if raised < scale[s + 1, index] else scale[s + 1, index]
            position += (clamped - scale[s, index]) * scale[segment_count + 1 + s, index]
            is_in_range |= clamped == value
        levels[i] = np.int32(position)
        outlier_count += not is_in_range
    for i in range(len(values) if outlier_count else 0):
        is_finite &= np.isfinite(values[i])
    return outlier_count if is_finite else NON_FINITE


@inline_helper
def _try_float32(x: Array, first: int, scale: Array, scale_offset: int, out: Array) -> bool:
    """Write a run's levels. Returns False if a value is out of range or near a level boundary, so they may be wrong."""
    values = convert_to_float(load_vector(x, first, _RUN_LENGTH))
    low = load_vector(scale, scale_offset, _RUN_LENGTH)
    slope = load_vector(scale, scale.shape[1] + scale_offset, _RUN_LENGTH)
    position = reinterpret_lanes(multiply_add(values - low, slope, broadcast_scalar(_BIAS, low)), np.uint32)
    # Doubling shifts the level into the low byte of each high 16-bit word.
    high_words = take_odd_lanes(reinterpret_lanes(position + position, np.uint16))
    store_vector(out, first, take_even_lanes(reinterpret_lanes(high_words, np.uint8)))
    fraction = (position & broadcast_scalar(_NON_LEVEL_MASK, position)) ^ broadcast_scalar(_EXPONENT_BITS, position)
    half = take_maximum(take_low_half(fraction), take_high_half(fraction))
    quarter = take_maximum(take_low_half(half), take_high_half(half))
    return not pack_mask(broadcast_scalar(_MIN_AMBIGUOUS_FRACTION, quarter) <= quarter)


@inline_helper
def quantise_rows(rows: Array, scale64: Array, scale32: Array | None, segment_count: int, out: Array) -> int:
    """`ranges.quantise_values`. Returns the number of out-of-range values, or `NON_FINITE`.

    A value that is less than one level out of range may not be counted.
    """
    x, flat, period = rows.reshape(-1), out.reshape(-1), scale64.shape[1] - _RUN_LENGTH
    count, first, offset = 0, np.int64(0), np.int64(0)
    run_length = period if scale32 is None else _RUN_LENGTH
    while first < len(x):
        if scale32 is not None:
            while first + _RUN_LENGTH <= len(x) and _try_float32(x, first, scale32, offset, flat):
                first, offset = first + _RUN_LENGTH, offset + _RUN_LENGTH - period * (offset + _RUN_LENGTH >= period)
        values = x[first : first + run_length]
        count += _quantise_float64(values, scale64, offset, np.int64(segment_count), flat[first:])
        if count < 0:
            return NON_FINITE
        first, offset = first + run_length, offset + run_length - period * (offset + run_length >= period)
    return count


@cache
def _compile_quantise_loop(segment_count: int) -> Callable[..., int]:
    def quantise_loop(span: Span, rows: Array, scale64: Array, scale32: Array | None, out: Array) -> int:
        start, stop, count = fork_counted_range(span)
        return count + quantise_rows(rows[start:stop], scale64, scale32, segment_count, out[start:stop])

    return compile_loop(quantise_loop, segment_count)


def quantise_array(x: Array, parameters: QuantisationParameters) -> tuple[Array, int]:
    """The levels of contiguous rows, and the count that `quantise_rows` returns."""
    (row_count, feature_count), out = x.shape, np.empty(x.shape, np.uint8)
    loop = _compile_quantise_loop(parameters.segment_count)
    return out, run_parallel(loop, row_count, (feature_count + 3) // 4, x, parameters.scale64, parameters.scale32, out)


def compute_range_bounds(knots: Array, as_bytes: bool = False) -> Array:
    """The lowest and highest value of each feature that does not count as out of range, tiled over rows."""
    middle, radius = (knots[:, 0] + knots[:, -1]) / 2, OUT_OF_RANGE_RADIUS * (knots[:, -1] - knots[:, 0])
    low, high = middle - radius, middle + radius
    if not as_bytes:
        return _tile_coefficients(np.array([low, high]))
    is_empty = (low > LEVELS - 1) | (high < 0)
    bounds = np.where(is_empty, [[1], [0]], [np.ceil(low), np.floor(high)])
    return _tile_coefficients(bounds.clip(0, LEVELS - 1), np.uint8)


@compile_loop
def count_out_of_range_rows(rows: Array, bounds: Array) -> int:
    """`bounds` are from `compute_range_bounds`. Only tiles that contain an outlier are scanned by row."""
    count, x, feature_count, tile_size = 0, rows.reshape(-1), rows.shape[1], bounds.shape[1]
    for tile in range(0, len(x), tile_size):
        values, has_outlier = x[tile : tile + tile_size], False
        for i in range(len(values)):
            has_outlier |= (values[i] < bounds[0, i]) | (values[i] > bounds[1, i])
        for first in range(0, len(values) if has_outlier else 0, feature_count):
            is_outlier = False
            for i in range(feature_count):
                is_outlier |= (values[first + i] < bounds[0, i]) | (values[first + i] > bounds[1, i])
            count += is_outlier
    return count

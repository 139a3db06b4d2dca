"""Device functions that load and quantise values, and the kernels for quantisation and CIELAB.

Every program processes one tile of rows, of the image on the grid's third axis.
The index of its first row is an int64, and offsets within a tile are small.
Levels are computed in float64, in the order of `ranges.compute_positions`, so that all back ends agree exactly.
"""

import triton
import triton.language as tl

from snn_torch.functional.spaces import LAB_KNEE, LAB_SCALES, LAB_TOE, ROOT_BITS, TO_XYZ
from snn_torch.shapes import LEVELS

INF = tl.constexpr(float("inf"))
_MAX_LEVEL = tl.constexpr(LEVELS - 1)
_KNEE, _TOE, _SCALES = tl.constexpr(LAB_KNEE), tl.constexpr(LAB_TOE), tl.constexpr(LAB_SCALES)
_ROOT_BITS = tl.constexpr(ROOT_BITS)
_X, _Y, _Z = map(tl.constexpr, TO_XYZ)


@triton.jit
def locate_tile(row_count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The index of the program's first row among those of all images, and its number of rows."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    return tl.program_id(2).to(tl.int64) * row_count + start, tl.minimum(row_count - start, ROWS).to(tl.int32)


@triton.jit
def load_column(
    x: tl.tensor, tile_rows: tl.tensor, feature: tl.tensor, FEATURES: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """One feature of the tile at `x`. Rows beyond the end repeat the last row, so their lookups stay in bounds."""
    return tl.load(x + feature + tl.minimum(tl.arange(0, ROWS), tile_rows - 1) * FEATURES)


@triton.jit
def _clip_value(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN becomes `low`."""
    raised = tl.where(value > low, value, low)
    return tl.where(raised < high, raised, high)


@triton.jit
def quantise_value(value: tl.tensor, feature: tl.tensor, scale: tl.tuple, SEGMENTS: tl.constexpr) -> tl.tensor:
    """`ranges.quantise_values`. If `SEGMENTS` is 0, the values are already levels."""
    if SEGMENTS == 0:
        level = value.to(tl.int32)
    else:
        knots, slopes = scale[0] + feature * (SEGMENTS + 1), scale[1] + feature * SEGMENTS
        position = tl.full(value.shape, 0.5, tl.float64)
        for segment in tl.static_range(SEGMENTS):
            low, high = tl.load(knots + segment), tl.load(knots + segment + 1)
            position += (_clip_value(value.to(tl.float64), low, high) - low) * tl.load(slopes + segment)
        level = position.to(tl.int32) & _MAX_LEVEL
    return level


@triton.jit
def compute_excess_distance(
    value: tl.tensor, feature: tl.tensor, scale: tl.tuple, limits: tl.tensor, SEGMENTS: tl.constexpr
) -> tl.tensor:
    """How far a value lies beyond its feature's limits, in units of the range."""
    level, value64 = quantise_value(value, feature, scale, SEGMENTS), value.to(tl.float64)
    clamped = _clip_value(
        level, tl.load(limits + 2 * feature).to(tl.int32), tl.load(limits + 2 * feature + 1).to(tl.int32)
    )
    knots, slope = scale[0] + feature * (SEGMENTS + 1), tl.load(scale[1] + feature * SEGMENTS)
    overshoot = tl.abs(value64 - _clip_value(value64, tl.load(knots), tl.load(knots + SEGMENTS))) * slope
    return tl.where(slope > 0, (overshoot + tl.abs(level - clamped)) * (1 / _MAX_LEVEL), 0)


@triton.jit
def flag_non_finite(
    x: tl.tensor, tile_rows: tl.tensor, error_flag: tl.tensor, FEATURES: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Set `error_flag`, if given, on a NaN or an infinity. Reading the tile in order also loads it into the cache."""
    if error_flag is not None:
        found = tl.zeros([ROWS], tl.int32)
        for part in range(FEATURES):
            offset = part * ROWS + tl.arange(0, ROWS)
            value = tl.load(x + tl.minimum(offset, tile_rows * FEATURES - 1)).to(tl.float64)
            found = tl.where(tl.abs(value) < INF, found, 1)
        tl.store(error_flag, 1, mask=tl.max(found, 0) > 0)


@triton.jit(do_not_specialize=["row_count"])
def quantise_kernel(
    x: tl.tensor,
    row_count: tl.tensor,
    knots: tl.tensor,
    slopes: tl.tensor,
    error_flag: tl.tensor,
    out: tl.tensor,  # uint8 [rows, features]
    FEATURES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    start, tile_rows = locate_tile(row_count, ROWS)
    x += start * FEATURES
    flag_non_finite(x, tile_rows, error_flag, FEATURES, ROWS)
    knots += tl.program_id(2) * (FEATURES * (SEGMENTS + 1))
    slopes += tl.program_id(2) * (FEATURES * SEGMENTS)
    for part in range(FEATURES):
        offset = part * ROWS + tl.arange(0, ROWS)
        mask = offset < tile_rows * FEATURES
        level = quantise_value(tl.load(x + offset, mask, 0), offset % FEATURES, (knots, slopes), SEGMENTS)
        tl.store(out + start * FEATURES + offset, level.to(tl.uint8), mask)


@triton.jit
def _compute_lab_root(red: tl.tensor, green: tl.tensor, blue: tl.tensor, WEIGHTS: tl.constexpr) -> tl.tensor:
    """The cube root of X, Y or Z, with the operations of `spaces.convert_to_lab`."""
    value = red * WEIGHTS[0] + green * WEIGHTS[1] + blue * WEIGHTS[2]
    bits = _ROOT_BITS - value.to(tl.int32, bitcast=True).to(tl.float32) * (1 / 3)
    root, third = bits.to(tl.int32).to(tl.float32, bitcast=True), value * (1 / 3)
    for _ in tl.static_range(3):
        root *= 4 / 3 - (third * root) * (root * root)
    return tl.where(value > _KNEE, value * root * root, value * _TOE + 4 / 29)


@triton.jit(do_not_specialize=["row_count"])
def lab_kernel(rgb: tl.tensor, row_count: tl.tensor, linear: tl.tensor, out: tl.tensor, ROWS: tl.constexpr) -> None:
    """`spaces.convert_to_lab` of 8-bit pixels. `linear` is the table of linear values."""
    start, tile_rows = locate_tile(row_count, ROWS)
    rgb += 3 * start
    red = tl.load(linear + load_column(rgb, tile_rows, 0, 3, ROWS).to(tl.int32))
    green = tl.load(linear + load_column(rgb, tile_rows, 1, 3, ROWS).to(tl.int32))
    blue = tl.load(linear + load_column(rgb, tile_rows, 2, 3, ROWS).to(tl.int32))
    x = _compute_lab_root(red, green, blue, _X)
    y = _compute_lab_root(red, green, blue, _Y)
    z = _compute_lab_root(red, green, blue, _Z)
    row = tl.arange(0, ROWS)
    out += 3 * start + 3 * row
    tl.store(out, (y - 4 / 29) * _SCALES[0], row < tile_rows)
    tl.store(out + 1, (x - y) * _SCALES[1], row < tile_rows)
    tl.store(out + 2, (y - z) * _SCALES[2], row < tile_rows)

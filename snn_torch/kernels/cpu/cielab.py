"""Loops that convert sRGB to CIELAB."""

from functools import partial

import numpy as np

from snn_torch.functional.spaces import LAB_KNEE, LAB_SCALES, LAB_TOE, ROOT_BITS, SRGB_KNEE, SRGB_LIFT, SRGB_TOE, TO_XYZ
from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_counted_range, fork_range
from snn_torch.kernels.cpu.quantisation import TILE_SIZE

_XYZ, _SCALES = np.array(TO_XYZ, np.float32), np.array(LAB_SCALES, np.float32)
# Subtracting a fifth of a float's bit pattern from this approximates the bit pattern of its inverse fifth root.
_FIFTH_ROOT_BITS = float(0x4C2BAC00)


@compile_loop
def linearise_loop(span: Span, values: Array, white: float, out: Array) -> int:
    """`spaces.linearise_srgb` of flat values. Returns the number of infinite values.

    The power uses Newton's method for t^(-1/5), which vectorises, unlike `pow`.
    """
    start, stop, infinite_count = fork_counted_range(span)
    source, target = values[start:stop], out[start:stop]
    for i in range(len(source)):
        fraction = source[i] * (1 / white)
        infinite_count += abs(np.float64(source[i])) == np.inf
        fraction = 0.0 if fraction < 0 else 1.0 if fraction > 1 else fraction
        t = (fraction + SRGB_LIFT) * (1 / (1 + SRGB_LIFT))
        r = np.float64(np.int32(_FIFTH_ROOT_BITS - 0.2 * np.float32(t).view(np.int32)).view(np.float32))
        for _ in range(4):
            r *= 1.2 - (0.2 * t * r) * ((r * r) * (r * r))
        target[i] = (t * r) * (t * r) * (t * r) if fraction > SRGB_KNEE else fraction * (1 / SRGB_TOE)
    return int(infinite_count)


@inline_helper
def _compute_lab_root(t: np.float32) -> np.float32:
    """The cube root of `spaces.convert_to_lab`, with its linear segment near 0."""
    bits = np.float32(np.float32(t).view(np.int32))
    r = np.int32(np.float32(ROOT_BITS) - bits * np.float32(1 / 3)).view(np.float32)
    third = t * np.float32(1 / 3)
    for _ in range(3):
        r *= np.float32(4 / 3) - (third * r) * (r * r)
    return t * r * r if t > np.float32(LAB_KNEE) else t * np.float32(LAB_TOE) + np.float32(4 / 29)


@partial(compile_loop, allocates=True)
def lab_loop(span: Span, rgb: Array, linear: Array | None, out: Array) -> None:
    """`spaces.convert_to_lab` of flat linear values, or of 8-bit values with their `linear` lookup table.

    The lookups are a separate pass, so that the arithmetic vectorises.
    """
    start, stop = fork_range(span)
    planes = np.empty(3 * TILE_SIZE, np.float32)
    for tile in range(start, stop, TILE_SIZE):
        pixels, colours, count = rgb[3 * tile :], out[3 * tile :], min(TILE_SIZE, stop - tile)
        for i in range(count):
            for band in range(3):
                planes[band * TILE_SIZE + i] = pixels[3 * i + band] if linear is None else linear[pixels[3 * i + band]]
        for i in range(count):
            red, green, blue = planes[i], planes[TILE_SIZE + i], planes[2 * TILE_SIZE + i]
            x = _compute_lab_root(_XYZ[0, 0] * red + _XYZ[0, 1] * green + _XYZ[0, 2] * blue)
            y = _compute_lab_root(_XYZ[1, 0] * red + _XYZ[1, 1] * green + _XYZ[1, 2] * blue)
            z = _compute_lab_root(_XYZ[2, 0] * red + _XYZ[2, 1] * green + _XYZ[2, 2] * blue)
            colours[3 * i] = _SCALES[0] * (y - np.float32(4 / 29))
            colours[3 * i + 1] = _SCALES[1] * (x - y)
            colours[3 * i + 2] = _SCALES[2] * (y - z)

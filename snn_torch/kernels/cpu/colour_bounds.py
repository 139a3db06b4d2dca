"""Whether a neuron fires less than `MAX_LEAD` after the first for a whole box of similar 8-bit RGB colours.

Where all other neurons are delayed by more than that, it then wins, and the pixel needs no conversion. Raw, spectral
and Lab features are all monotonic in each band, so a box's corners bound its levels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from snn_torch.functional.table import analyse_single_step
from snn_torch.kernels.cpu.compilation import Array, inline_helper
from snn_torch.kernels.cpu.simd import broadcast_scalar, load_byte, load_entry, load_vector, pack_mask, take_maximum
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.shapes import LEVELS, Margins, Patterns

MAX_LEAD = 0.02  # in steps; a little below the delay of other neurons inside a region
_BOX_BITS = 2  # the low bits of each band, in which the colours of a box differ
_BOXES_PER_BAND = LEVELS >> _BOX_BITS
_CORNERS_PER_BAND = _BOXES_PER_BAND + 1
_UNKNOWN, _CLOSE, _DISTANT = 0, 1, 2

# The answer for each neuron and box, found on first use; the corners' levels; mid-step margins; and their maximum
# difference. Threads may race on an answer, but they store the same value.
ColourBounds = tuple[Array, Array, Array, float]
NO_COLOUR_BOUNDS = np.empty((0, 0), np.uint8), np.empty((0, 0), np.uint8), np.empty((0, 0, 0), np.float32), 0.0


def create_colour_bounds(margins: Margins, encode: Callable[[Patterns], Array]) -> ColourBounds:
    """For a table that has `compute_max_leads`."""
    step = analyse_single_step(margins)
    assert step is not None
    values = (torch.arange(_CORNERS_PER_BAND) << _BOX_BITS).clamp(max=LEVELS - 1).byte()
    by_level = step.mid_margins.permute(1, 2, 0)
    return (
        np.zeros((by_level.shape[2], _BOXES_PER_BAND**3), np.uint8),
        encode(torch.cartesian_prod(values, values, values)),
        torch.nn.functional.pad(by_level, (0, -by_level.shape[2] % LANES), value=-1e9).contiguous().numpy(),
        (MAX_LEAD - step.slope_ratio / 2 - 1e-5) * step.min_slope,  # as in `compute_max_leads`
    )


@inline_helper
def _test_box(bounds: Any, red: int, green: int, blue: int, neuron: int) -> bool:
    _, corner_levels, mid_margins, max_difference = bounds
    feature_count, _, lane_count = mid_margins.shape
    block_count, zero = lane_count // LANES, broadcast_scalar(0, load_vector(mid_margins, 0, LANES))
    for block in range(block_count):
        differences = zero
        for feature in range(feature_count):
            low, high = LEVELS, -1
            for corner in range(8):
                line = (red + (corner & 1)) * _CORNERS_PER_BAND + green + (corner >> 1 & 1)
                level = load_byte(
                    corner_levels, (line * _CORNERS_PER_BAND + blue + (corner >> 2)) * feature_count + feature
                )
                low, high = min(low, level), max(high, level)
            largest = broadcast_scalar(-np.inf, zero)
            for level in range(max(low - 1, 0), min(high + 2, LEVELS)):  # one more covers the rounding of a conversion
                margins = load_entry(mid_margins, (feature * LEVELS + level) * block_count + block, zero)
                largest = take_maximum(largest, margins - broadcast_scalar(mid_margins[feature, level, neuron], zero))
            differences = differences + largest
        if pack_mask(broadcast_scalar(max_difference, zero) <= differences):
            return False
    return True


@inline_helper
def is_close_to_first(bounds: Any, red: int, green: int, blue: int, neuron: int) -> bool:
    red, green, blue = red >> _BOX_BITS, green >> _BOX_BITS, blue >> _BOX_BITS
    index = np.uint64(neuron), np.uint64((red * _BOXES_PER_BAND + green) * _BOXES_PER_BAND + blue)
    answer = bounds[0][index]
    if answer == _UNKNOWN:
        answer = np.uint8(_CLOSE if _test_box(bounds, red, green, blue, neuron) else _DISTANT)
        bounds[0][index] = answer
    return answer == _CLOSE

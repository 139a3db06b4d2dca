"""Finds most winners from the neurons' margins at a single instant.

Within a step, neuron j crosses at 1/2 - m_j / s_j, where m is its mid-step margin and s its slope. So j fires before l
if m_j - m_l > |m_j| |s_j - s_l| / s_j. The clock makes the slopes large and similar, so on most rows the highest margin
leads by more than that. The other rows need exact crossings.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snn_torch.functional.table import analyse_single_step
from snn_torch.kernels.cpu.byte_permutation import TILE_COLUMNS, TILE_ROWS, is_permutation_faster
from snn_torch.kernels.cpu.candidate_selection import ROW_GROUP
from snn_torch.kernels.cpu.compilation import Array, allocate_aligned
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.shapes import Margins

_FULL_SCALE = 60_000  # leaves headroom for rounding and for padding lanes
_MAX_FEATURES = 2000  # rounding errors accumulate; with more features most rows would be ambiguous
_ROUNDING_ERROR = 2.0**-24  # the float32 error that one term adds to two neurons' sums, relative to the slope
_MAX_LEAD_NEURONS = 64
_SCRATCH_PADDING = 4096  # elements between two threads' buffers, so that neither prefetches the other's


class CandidateFilter(NamedTuple):
    """The lowest deficit sum wins if it leads by more than `error_bound + slope_ratio * |max_margin - sum|`."""

    # [blocks, features, levels, lanes]: how far a margin is below the maximum of its feature, or of its level.
    # For `byte_permutation` they are uint8, and a block is one neuron.
    deficits: Array
    max_margin: float
    slope_ratio: float
    error_bound: float

    @property
    def tile_rows(self) -> int:
        """A table that exceeds the cache needs more rows per tile, to amortise reading it."""
        if self.deficits.itemsize == 1:
            return TILE_ROWS
        return ROW_GROUP * (128 if self.deficits.nbytes > 1 << 19 else 8)

    @property
    def row_cost(self) -> int:
        """In lookups of the exact table."""
        block_count, feature_count, _, lane_count = self.deficits.shape
        if lane_count == 1:
            return 1 + feature_count * (4 + block_count) // 24
        return 1 + feature_count * block_count * 3 // 4

    def allocate_scratch(self, chunk_count: int) -> NDArray[np.uint16]:
        """Each chunk's buffer for a tile: three ranking values per row, the sums, the levels and their transpose."""
        block_count, feature_count, _, lane_count = self.deficits.shape
        size = 3 + block_count * lane_count + (feature_count + 1 + TILE_COLUMNS) // 2
        return allocate_aligned((chunk_count, size * self.tile_rows + _SCRATCH_PADDING), np.uint16)


def build_candidate_filter(margins: Margins) -> CandidateFilter | None:
    feature_count, _, _, neuron_count = margins.shape
    if feature_count > _MAX_FEATURES or (step := analyse_single_step(margins)) is None:
        return None
    uses_permutation = is_permutation_faster(neuron_count, feature_count)

    def compute_gain(deficits: Tensor) -> float:
        ranges = deficits.amax(0).amax(1).clamp_(min=_ROUNDING_ERROR * step.min_slope)
        return min(_FULL_SCALE / float(ranges.sum()), 255 / float(ranges.max()) if uses_permutation else np.inf)

    level_maxima = step.mid_margins.amax(0)
    feature_maxima = level_maxima.amax(1, keepdim=True)
    max_margin = float(feature_maxima.sum())
    deficits = feature_maxima - step.mid_margins
    slope_ratio = step.slope_ratio
    margin_error = (feature_count + 8) * _ROUNDING_ERROR * step.min_slope
    # If neurons respond similarly, deficits from each level's maximum are far smaller, and so quantise more finely.
    # Their sum does not determine |m|, so the error bound must then assume its worst case.
    level_deficits = level_maxima - step.mid_margins
    gain, level_gain = compute_gain(deficits), compute_gain(level_deficits)
    slope_error = slope_ratio * max(abs(max_margin), abs(float(step.mid_margins.amin(0).amin(1).sum())))
    if feature_count / level_gain + slope_error < feature_count / gain:
        deficits, gain, slope_ratio = level_deficits, level_gain, 0.0
        margin_error += slope_error
    # Each feature's entry has a rounding error of up to half a unit, for both neurons.
    error_bound = (feature_count + 3) * (1 + step.slope_ratio) + gain * margin_error
    packed = _pack_deficits(deficits.mul_(gain).round_(), uses_permutation)
    return CandidateFilter(packed, gain * max_margin, slope_ratio, error_bound)


def _pack_deficits(deficits: Tensor, uses_permutation: bool) -> Array:
    neuron_count, feature_count, level_count = deficits.shape
    lane_count = 1 if uses_permutation else next((count for count in (4, 8, 16) if neuron_count <= count), 32)
    shape = -(-neuron_count // lane_count), feature_count, level_count, lane_count
    packed = allocate_aligned(shape, np.uint8 if uses_permutation else np.uint16)
    out = torch.from_numpy(packed)
    padded = torch.zeros(len(packed) * lane_count, feature_count, level_count, dtype=out.dtype)
    padded[:neuron_count], padded[neuron_count:, 0] = deficits, np.iinfo(packed.dtype).max
    out.copy_(padded.unflatten(0, (-1, lane_count)).movedim(1, 3))
    return packed


def compute_max_leads(margins: Margins) -> NDArray[np.float32] | None:
    """Entry [l, j] bounds the steps by which j can fire before l. None if there is no bound, or too many neurons.

    The diagonal and the padding lanes are negative.
    """
    if (neuron_count := margins.shape[3]) > _MAX_LEAD_NEURONS or (step := analyse_single_step(margins)) is None:
        return None
    max_differences = torch.stack([(step.mid_margins - margin).amax(2).sum(1) for margin in step.mid_margins])
    # |m| / s is at most 1/2, as a neuron crosses within the step.
    leads = (max_differences.clamp(min=0) / step.min_slope + step.slope_ratio / 2 + 1e-5).fill_diagonal_(-1)
    return torch.nn.functional.pad(leads, (0, -neuron_count % LANES), value=-1).numpy()

"""The level limits to which a fitted encoder clamps each feature, and the lateness of values beyond them."""

import torch
from jaxtyping import Float, Int64, UInt8
from torch import Tensor

from snn_torch.functional.ranges import Scale, compute_overshoot, take_rows
from snn_torch.shapes import LEVELS, LevelHistograms, Levels, Margins, Patterns

Limits = UInt8[Tensor, "features 2"]

MAX_EXCESS_LATENESS = 1e30  # keeps the lateness of any finite value finite in float32
TAIL_QUANTILE = 0.2  # selects the outermost neuron; the mean could select the core inside a ring


def clamp_levels(levels: Levels, limits: Limits) -> Levels:
    return levels.clamp(*limits.T.contiguous())  # strided bounds would not be vectorised


def compute_excess_lateness(
    x: Patterns, levels: Levels, scale: Scale, limits: Limits, curvature: Float[Tensor, ""]
) -> Float[Tensor, "rows 1"]:
    """Spikes do not change beyond `limits`, so the remaining distance is added to every neuron's lateness."""
    low, high = limits.T.contiguous()
    # Only the few rows that reach a limit in a non-constant feature can exceed it. Comparisons are 3 times slower.
    limit_distances = (levels.maximum(low) - low).minimum(high - levels.minimum(high))
    is_constant = scale.slopes[:, 0] == 0
    rows = (limit_distances.bitwise_or_(is_constant.byte()).amin(1) == 0).nonzero()[:, 0]
    clamped_distance = (levels[rows].float() - clamp_levels(levels[rows], limits)).abs() / (LEVELS - 1)
    distance = compute_overshoot(take_rows(x, rows), scale) + clamped_distance
    excess = curvature.float().new_zeros(len(levels), 1)
    excess[rows, 0] = (curvature * distance.square().nansum(1)).clamp(max=MAX_EXCESS_LATENESS).float()
    return excess


def find_level_limits(histograms: LevelHistograms, margins: Margins) -> Limits:
    """The outermost levels at which the nearest neuron still wins, for the `margins` that `histograms` give.

    Far from every neuron the fields no longer overlap, and the broadest neuron fires first instead of the nearest: a
    sparse bright tail would be labelled grey.
    """
    potentials = margins.sum(2)
    low = _find_lower_limit(histograms, potentials)
    high = LEVELS - 1 - _find_lower_limit(histograms.flip(2), potentials.flip(1))
    return torch.stack([low, high], 1).byte()


def _find_lower_limit(
    histograms: LevelHistograms, potentials: Float[Tensor, "features levels neurons"]
) -> Int64[Tensor, "features"]:
    """Scan down from the lowest neuron's tail. If another neuron wins below, stop where the lead has halved."""
    tails = (histograms.cumsum(2, dtype=torch.float64) > TAIL_QUANTILE).byte().argmax(2)
    start, neuron = tails.min(0)
    index = neuron[:, None, None].expand(-1, LEVELS, 1)
    lead = potentials.gather(2, index)[..., 0] - potentials.scatter(2, index, -torch.inf).amax(2)
    levels = torch.arange(LEVELS, device=lead.device)
    best_lead = lead.where(levels <= start[:, None], 0).flip(1).cummax(1).values.flip(1)
    is_overtaken = ((best_lead > 0) & (lead <= 0)).any(1)
    # Half the best lead leaves a margin, so that the other features cannot change the winner.
    has_halved = (best_lead > 0) & (lead < best_lead / 2)
    return (has_halved * (levels + 1)).amax(1) * is_overtaken

"""The clusters' centres, and their order."""

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.functional.ranges import Scale, clip_values

Centres = Float[Tensor, "*images clusters features"]
RowCounts = Float[Tensor, "*images clusters"]


def compute_means(value_sums: Centres, row_counts: RowCounts, ranges: Scale) -> Centres:
    """A sum of fill values near the largest float overflows, and its mean is then the end of the range."""
    means = value_sums / row_counts.clamp(min=1)[..., None]
    return means.where(means.isfinite(), clip_values(means, ranges))


def order_centres(centres: Centres, row_counts: RowCounts, ranges: Scale) -> Int64[Tensor, "*images clusters"]:
    """By the sum of a centre's positions in the features' ranges: for pixels, dark first. Empty ones are last."""
    low, high = ranges.knots[..., None, :, 0], ranges.knots[..., None, :, -1]
    positions = ((centres - low) / (high - low)).where(ranges.slopes[..., None, :, 0] > 0, 0).sum(-1)
    # Rounded, so that ties are broken by the first feature and not by rounding noise.
    keys = positions.round(decimals=9).masked_fill_(row_counts == 0, torch.inf)
    order = centres[..., 0].argsort(stable=True)
    return order.gather(-1, keys.gather(-1, order).argsort(stable=True))

"""Rows to learn from, where some lack values or have weights. The learning rules take only complete, equal rows."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from snn_torch.functional.ranges import compute_positions, learn_scale
from snn_torch.sampling.arrays import compute_medians, has_missing_values
from snn_torch.sampling.rare_rows import find_extreme_rows
from snn_torch.settings.terms import CATEGORY_DISTANCE
from snn_torch.shapes import LEVELS, ImageRows, Patterns

RowWeights = Float[np.ndarray, "rows"]

_MAX_DONORS = 1024
_CHUNK_ROWS = 512  # their distances to all donors stay in the cache
_JITTER = 0.002  # of a range; it spreads rows with equal values over the donors that tie
_DRAWS_PER_ROW = 4  # at most, for weights that are not small integers


def draw_weighted_rows(weights: RowWeights, max_count: int | None, rng: np.random.Generator) -> Int64[Tensor, "drawn"]:
    """Row indices in proportion to `weights`, by systematic sampling. Small integers are exact repeat counts."""
    relative = weights / weights.max()
    row_count = int(np.count_nonzero(relative))
    max_count = max_count or _DRAWS_PER_ROW * row_count
    if np.isin(relative, (0, 1)).all():
        count = row_count
    elif weights.max() <= max_count and weights.sum() <= max_count and not (weights % 1).any():
        count = int(weights.sum())
    else:
        count = _DRAWS_PER_ROW * row_count
    # In a random order, so that a period in the rows cannot align with the stride.
    count, order = min(count, max_count), rng.permutation(relative.nonzero()[0])
    totals = relative[order].cumsum()
    positions = np.searchsorted(totals, (np.arange(count) + 0.5) * (totals[-1] / count))
    return torch.from_numpy(np.sort(order[positions]))


def find_extreme_table_rows(x: ImageRows, valid: Tensor | None) -> ImageRows:
    """`find_extreme_rows` of one table. A missing value is never extreme, and stays missing."""
    if not has_missing_values(x[0]):
        return find_extreme_rows(x, valid)
    placeholders = compute_medians(x[0]).nextafter(x.new_tensor(torch.inf))  # unlike a median, not a value of the data
    rows = find_extreme_rows(torch.where(x.isnan(), placeholders, x), valid)
    return rows.where(rows != placeholders, torch.nan)


def fill_from_donors(
    x: Patterns, categorical: list[int], rng: np.random.Generator, extra_donors: Patterns | None = None
) -> Patterns:
    """`x` and then `extra_donors`, with each NaN replaced by the value of the row that is nearest in the rest.

    A mean of several rows would lie between clusters, or inside a ring; one row's value keeps the distribution. A
    column without any value becomes 0.
    """
    rows = x.cpu().double() if extra_donors is None else torch.cat([x.cpu().double(), extra_donors.cpu().double()])
    is_present = ~rows.isnan()
    indices = np.r_[rng.choice(len(x), min(len(x), _MAX_DONORS), replace=False), len(x) : len(rows)]
    donors = torch.from_numpy(indices)
    donors = torch.cat([donors, is_present[:, ~is_present[donors].any(0)].byte().argmax(0)]).unique()
    points, weights = _embed_rows(rows, is_present, donors, categorical, rng)

    # A donor's own missing value is at the expected squared distance, so that sparse donors are not preferred.
    donor_weights = weights[donors]
    counts = donor_weights.sum(0).clamp(min=1)
    means, squares = ((points[donors] ** power * donor_weights).sum(0) / counts for power in (1, 2))
    moments = [(points[donors] ** power).where(donor_weights > 0, mean) for power, mean in ((1, means), (2, squares))]
    donor_terms = torch.cat([-2 * moments[0], moments[1]], 1).T.contiguous()

    def compute_distances(indices: Tensor) -> np.ndarray:
        return (torch.cat([points[indices] * weights[indices], weights[indices]], 1) @ donor_terms).numpy()

    donor_values, donor_distances = rows[donors].numpy(), compute_distances(donors)
    for column in donor_values.T:
        is_missing = np.isnan(column)
        sources = (~is_missing).nonzero()[0]
        column[is_missing] = column[sources[donor_distances[is_missing][:, sources].argmin(1)]] if len(sources) else 0
    filled = rows.index_copy(0, donors, completed := torch.from_numpy(donor_values))
    for chunk in filled.isnan().any(1).nonzero()[:, 0].split(_CHUNK_ROWS):
        filled[chunk] = filled[chunk].where(is_present[chunk], completed[compute_distances(chunk).argmin(1)])
    return filled.to(x)


def _embed_rows(
    rows: Patterns,
    is_present: Bool[Tensor, "rows features"],
    donors: Tensor,
    categorical: list[int],
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Coordinates in units of the ranges, with a one-hot code for each category; and 1 where a coordinate is known."""
    medians = rows[donors].nanmedian(0).values.nan_to_num()
    rows = rows.where(is_present, medians)
    is_numeric = torch.ones(rows.shape[1], dtype=torch.bool).index_fill(0, torch.tensor(categorical).long(), False)
    positions = (compute_positions(rows, learn_scale(rows[donors])) / (LEVELS - 1) - 0.5).float()
    points, weights = [positions[:, is_numeric]], [is_present[:, is_numeric]]
    for feature in categorical:
        points.append(torch.nn.functional.one_hot(rows[:, feature].long()) * CATEGORY_DISTANCE * 0.5**0.5)
        weights.append(is_present[:, feature, None].expand_as(points[-1]))
    joined = torch.cat(points, 1)
    return joined + _JITTER * torch.from_numpy(rng.random(joined.shape, np.float32)), torch.cat(weights, 1).float()

"""A table's scale, adapted to its columns: logarithmic for a skewed one, and with no slope for an irrelevant one."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snn_torch.functional.ranges import Scale, compute_level_values, learn_scale, pad_segments
from snn_torch.shapes import LEVELS, Patterns

Columns = Float[np.ndarray, "features rows"]
Flags = Bool[np.ndarray, "features"]

_MIN_ROWS, _MAX_ROWS = 64, 2048  # that the tests below use
_MAX_FEATURES = 128  # one column of a wider table has little influence, and testing all pairs would be slow
_LEVELS_PER_SEGMENT = 17  # 15 segments approximate a logarithm
_QUANTILE_COUNT = 24
_MAX_DISPERSION_RATIO = 0.75  # of the quantile spacings, with the logarithm against without it
_MAX_DISCRETE_VALUES = 7
_MIN_MINORITY_ROWS = 20  # with fewer rows off its median, a test could miss that a column is relevant
_MAX_NOISE_RANGE = 8  # in interquartile ranges; a wider range may hold a small, distant class
_SIGNIFICANCE = 4.0  # in standard deviations


def adapt_scale(x: Patterns, scale: Scale, categorical: Sequence[int] = ()) -> Scale:
    """`scale` must be the scale that was learnt from `x`. The `categorical` columns hold codes."""
    if len(x) < _MIN_ROWS or x.shape[1] > _MAX_FEATURES:
        return scale
    rows = x[:: 1 + (len(x) - 1) // _MAX_ROWS].double().clamp(scale.knots[:, 0], scale.knots[:, -1])
    columns, widths = rows.T.cpu().numpy().copy(), (scale.knots[:, -1] - scale.knots[:, 0]).cpu().numpy()
    if not np.isfinite(widths).all():
        return scale
    sorted_columns = np.sort(columns)
    # The smallest positive value keeps the logarithm of 0 finite.
    offsets = np.where(sorted_columns > 0, sorted_columns, np.inf).min(1) * (scale.knots[:, 0] <= 0).cpu().numpy()
    offsets = np.nan_to_num(offsets, posinf=1)
    is_skewed = _find_skewed_columns(sorted_columns, offsets) & (x.double().amin(0) >= 0).cpu().numpy()
    is_skewed[list(categorical)] = False
    if is_skewed.any():
        indices = torch.from_numpy(is_skewed.nonzero()[0]).to(x.device)
        logarithmic = _learn_logarithmic_scale(x.double()[:, indices], rows.new_tensor(offsets[is_skewed]))
        scale = replace_features(scale, indices, logarithmic)
        sorted_columns[is_skewed] = np.log(sorted_columns[is_skewed] + offsets[is_skewed, None])
        widths[is_skewed] = np.ptp(sorted_columns[is_skewed], axis=1)
    is_irrelevant = _find_irrelevant_columns(columns, sorted_columns, widths, categorical)
    return Scale(scale.knots, scale.slopes * torch.from_numpy(~is_irrelevant).to(x.device)[:, None])


def replace_features(scale: Scale, indices: Tensor, other: Scale) -> Scale:
    """`scale` with the features at `indices` taken from `other`. Empty segments pad the one that has fewer."""
    segment_count = max(scale.slopes.shape[1], other.slopes.shape[1])
    pairs = zip(pad_segments(scale, segment_count), pad_segments(other, segment_count), strict=True)
    return Scale(*(old.index_copy(0, indices, new) for old, new in pairs))


@np.errstate(all="ignore")  # negative values and ties give NaN
def _find_skewed_columns(sorted_columns: Columns, offsets: Float[np.ndarray, "features"]) -> Flags:
    """Those whose quantiles are spaced more evenly after a logarithm. A small, distant class does not cause that."""
    indices = (np.arange(0.5, _QUANTILE_COUNT) * sorted_columns.shape[1] / _QUANTILE_COUNT).astype(int)
    quantiles = sorted_columns[:, indices] + offsets[:, None]
    spacings = np.log(np.diff([quantiles, np.log(quantiles)]))
    is_distinct = np.isfinite(spacings).all(0)
    spacings, counts = np.where(is_distinct, spacings, 0), is_distinct.sum(1)
    linear, logarithmic = (abs(spacings - (spacings.sum(2) / counts)[..., None]) * is_distinct).sum(2)
    return (2 * counts > _QUANTILE_COUNT) & (logarithmic < _MAX_DISPERSION_RATIO * linear)


def _learn_logarithmic_scale(x: Patterns, offsets: Tensor) -> Scale:
    knots = compute_level_values(learn_scale((x + offsets).log()))[::_LEVELS_PER_SEGMENT].exp().sub_(offsets).T
    return Scale(knots.contiguous(), ((LEVELS - 1) / (knots.shape[1] - 1) / knots.diff()).nan_to_num(posinf=0))


def _find_irrelevant_columns(
    columns: Columns, sorted_columns: Columns, widths: Float[np.ndarray, "features"], categorical: Sequence[int]
) -> Flags:
    """Those that are independent of the continuous columns, and have no clusters, provided that others have some.

    The values of a discrete column do not count as clusters.
    """
    row_count = columns.shape[1]
    is_discrete = np.count_nonzero(np.diff(sorted_columns), axis=1) < _MAX_DISCRETE_VALUES
    is_discrete[list(categorical)] = True
    is_multimodal = ~is_discrete & _find_multimodal_columns(sorted_columns)
    is_compact = widths < _MAX_NOISE_RANGE * (sorted_columns[:, 3 * row_count // 4] - sorted_columns[:, row_count // 4])
    is_testable = (sorted_columns != sorted_columns[:, row_count // 2, None]).sum(1) >= _MIN_MINORITY_ROWS
    may_be_noise = is_testable & (is_discrete | (is_compact & ~is_multimodal & is_multimodal.any()))
    if not may_be_noise.any():
        return may_be_noise
    is_dependent = _find_dependent_columns(columns, ~is_discrete)
    for index in categorical:
        is_dependent[index] = _depends_on_category(columns[~is_discrete], columns[index].astype(int))
    return may_be_noise & ~is_dependent & (is_multimodal | (is_dependent & ~is_discrete)).any()


@np.errstate(all="ignore")  # constant columns divide by 0
def _find_multimodal_columns(sorted_columns: Columns, bin_count: int = 16) -> Flags:
    """Those whose histogram has a bin significantly below a bin on each side of it."""
    tail_size = sorted_columns.shape[1] // 200
    values = sorted_columns[:, tail_size : sorted_columns.shape[1] - tail_size]
    positions = np.nan_to_num((values - values[:, :1]) / (values[:, -1:] - values[:, :1]))
    bins = np.minimum(bin_count * positions, bin_count - 1).astype(int) + bin_count * np.arange(len(values))[:, None]
    counts = np.bincount(bins.ravel(), minlength=bin_count * len(values)).reshape(-1, bin_count)
    peaks = np.minimum(np.maximum.accumulate(counts, 1), np.maximum.accumulate(counts[:, ::-1], 1)[:, ::-1])
    return (peaks - counts > _SIGNIFICANCE * np.sqrt(peaks + counts)).any(1)


def _depends_on_category(columns: Columns, codes: np.ndarray, bin_count: int = 4) -> bool:
    """Whether any of `columns` does. Quantile bins of the codes would mix unrelated categories."""
    codes = np.unique(codes, return_inverse=True)[1]
    category_count, chi_squared, degrees = codes.max() + 1, [], []
    for column in columns:
        bins = np.searchsorted(np.quantile(column, np.arange(1, bin_count) / bin_count), column)
        counts = np.bincount(bins * category_count + codes, minlength=bin_count * category_count)
        counts = counts.reshape(bin_count, -1)[np.unique(bins)]
        expected = np.outer(counts.sum(1), counts.sum(0)) / len(codes)
        chi_squared.append((np.square(counts - expected) / expected).sum())
        degrees.append((len(counts) - 1) * (category_count - 1))
    return bool(_is_significant(np.r_[chi_squared, sum(chi_squared)], np.r_[degrees, sum(degrees)]).any())


def _find_dependent_columns(columns: Columns, is_partner: Flags) -> Flags:
    """By chi-squared tests on quantile bins, against each other column in `is_partner` and against all together."""
    feature_count, row_count = columns.shape
    bin_count = min(max(256 // feature_count, 2), 5)
    sorted_columns = np.sort(columns)
    # Only a value below the maximum can be an edge, so that a 0/1 column always gets two bins.
    last_edges = np.where(sorted_columns < sorted_columns[:, -1:], sorted_columns, -np.inf).max(1, keepdims=True)
    edges = np.minimum(sorted_columns[:, np.arange(1, bin_count) * row_count // bin_count], last_edges)
    bins = (columns[:, None] > edges[..., None]).sum(1)
    indicators = (bins[:, None] == np.arange(bin_count)[:, None]).astype(np.float32)
    counts = indicators.sum(2, keepdims=True)
    residuals = ((indicators - counts / row_count) / np.sqrt(np.maximum(counts, 1))).reshape(-1, row_count)
    chi_squared = row_count * np.square(residuals @ residuals.T).reshape(*[feature_count, bin_count] * 2).sum((1, 3))
    free_bins = np.count_nonzero(counts, axis=(1, 2)) - 1
    is_pair = is_partner & ~np.eye(feature_count, dtype=bool)
    chi_squared, degrees = (
        np.c_[part, part.sum(1)] for part in (chi_squared * is_pair, np.outer(free_bins, free_bins) * is_pair)
    )
    return _is_significant(chi_squared, degrees).any(1)


def _is_significant(chi_squared: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    variance = 2 / (9 * np.maximum(degrees, 1))  # of the cube root, which is nearly normal (Wilson and Hilferty)
    deviations = (np.cbrt(chi_squared / np.maximum(degrees, 1)) - 1 + variance) / np.sqrt(variance)
    return deviations > _SIGNIFICANCE

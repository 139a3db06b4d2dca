"""Each feature's range, learnt from data, and the map from its values to levels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int64, Shaped, UInt8
from torch import Tensor

from snn_torch.shapes import LEVELS, AnyRows, ImageRows, Patterns, RowCounts

SortedColumns = Float[Tensor, "images columns rows"]
Column = Float[Tensor, "images columns 1"]
Sort = Callable[[ImageRows], SortedColumns]

OUT_OF_RANGE_RADIUS = 0.6  # from a range's midpoint, in range widths: a tenth of the width past either end
_ROWS_PER_OUTLIER = 50  # at least, at each end of a feature's sorted values
_MAX_GAP_RATIO = 8  # gap length / remaining range, which leaves the latter at least 28 levels
_MAX_GAP_COUNT, _GAP_BIN_COUNT = 3, 7
_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Scale(NamedTuple):
    """A piecewise-linear map from values to levels. Zero slopes mark a feature that is ignored."""

    knots: Float[Tensor, "*images features segments+1"]
    slopes: Float[Tensor, "*images features segments"]


def create_linear_scale(low: Float[Tensor, "features"], high: Float[Tensor, "features"]) -> Scale:
    return Scale(torch.stack([low, high], 1), _compute_slopes(high - low)[:, None])


def _compute_slopes(widths: Tensor) -> Tensor:
    """Levels per unit of value; 0 for an empty range."""
    return torch.where(widths > 0, torch.full_like(widths, LEVELS - 1) / widths, 0)


def sort_columns(x: ImageRows) -> SortedColumns:
    if not x.is_cpu:
        return x.mT.contiguous().sort().values
    columns = x.mT.numpy().copy()
    columns.sort()  # vectorised, and ten times as fast as torch
    return torch.from_numpy(columns)


def learn_scale(x: Patterns, shared: bool = False, sort: Sort = sort_columns) -> Scale:
    """A scale over each feature's range, or with `shared` over their common range, without isolated outliers."""
    return select_scale(learn_scales(x[None], torch.full((1,), len(x), device=x.device), shared, sort), 0)


def learn_scales(x: ImageRows, row_counts: RowCounts, is_shared: bool, sort: Sort = sort_columns) -> Scale:
    """`learn_scale` of each image's first `row_counts` rows, with an image axis."""
    dtype = torch.float32 if x.element_size() < 4 or x.dtype == torch.float32 else torch.float64
    is_row = find_rows(row_counts, x.shape[1])
    columns = sort(x.detach().to(dtype).where(is_row[..., None], torch.inf))
    last = (row_counts - 1)[:, None, None].expand(-1, x.shape[2], 1)
    low, high = _find_inlier_range(columns, last)
    is_varying, start, end = high > low, low, high
    if is_shared:
        start = low.where(is_varying, torch.inf).amin(1, keepdim=True).expand_as(low)
        end = high.where(is_varying, -torch.inf).amax(1, keepdim=True).expand_as(low)
    knots, slopes = torch.cat([start, end], 2), _compute_slopes(end - start)
    if _may_have_gaps(columns, knots, is_varying, is_shared):
        values = columns.double().clamp_(low, high)
        if is_shared:
            values = sort(values.where(is_varying, end).flatten(1)[..., None])
        knots, slopes = _shorten_gaps(values)
    return Scale(knots.where(is_varying, low), slopes.where(is_varying, 0))


def select_scale(scales: Scale, image: int) -> Scale:
    """One image's scale, without the empty segments that pad it."""
    knots, slopes = scales.knots[image], scales.slopes[image]
    if slopes.shape[1] > 1:
        segment_count = 1 + 2 * int((knots[:, 1:-1:2] < knots[:, -1:]).sum(1).max())
        knots, slopes = knots[:, : segment_count + 1].clone(), slopes[:, :segment_count].clone()
    return Scale(knots, slopes)


def keep_proportions(scale: Scale, reference: Scale) -> Scale:
    """Where `scale` is coarser than `reference` for one feature, make it so for all, to keep their relative weights."""
    ratios = (scale.slopes[..., :1] / reference.slopes[..., :1]).nan_to_num(torch.inf, torch.inf)
    return Scale(scale.knots, scale.slopes * (ratios.amin(-2, keepdim=True) / ratios).where(ratios < torch.inf, 1))


def pad_segments(scale: Scale, segment_count: int) -> Scale:
    """The same map, with empty segments at its end."""
    padding = segment_count - scale.slopes.shape[-1]
    return Scale(*(torch.cat([tensor, *[tensor[..., -1:]] * padding], -1) for tensor in scale))


def find_rows(row_counts: RowCounts, padded_count: int) -> Bool[Tensor, "images rows"]:
    """False for the padding that follows each image's rows."""
    return torch.arange(padded_count, device=row_counts.device) < row_counts[:, None]


def _find_inlier_range(columns: SortedColumns, last: Int64[Tensor, "images columns 1"]) -> tuple[Column, Column]:
    """Exclude only values that are both distant and isolated. Percentiles would also exclude a small class."""
    tail_size, group_size = (last + 1) // _ROWS_PER_OUTLIER, ((last + 1) // 2000).clamp(min=3)
    depths = torch.arange(columns.shape[2] // _ROWS_PER_OUTLIER + 1, device=columns.device).minimum(tail_size)

    def read_ends(depths: Tensor) -> Tensor:
        """The lower end is negated, so that both ends grow outwards."""
        return torch.stack([-columns.gather(2, depths), columns.gather(2, last - depths)]).double()

    tails, inner_values = read_ends(depths), read_ends((depths + group_size - 1).minimum(last))
    tail_start = tails[..., -1:]
    # The width that a group may have grows with its distance from the core.
    is_grouped = tails - inner_values <= torch.maximum(0.5 * tail_start.sum(0), 0.2 * (tails - tail_start))
    last_grouped = tails.where(is_grouped, tail_start).amax(3, keepdim=True)
    # Ordinary tails are sparse too, so keep nearby values. If all other values are equal, keep everything.
    width = last_grouped.sum(0)
    tolerance = torch.where(width > 0, 0.5 * width, torch.inf)
    low, high = tails.where(tails <= last_grouped + tolerance, last_grouped).amax(3, keepdim=True)
    return -low, high


def _may_have_gaps(columns: SortedColumns, ends: Tensor, is_varying: Tensor, is_shared: bool) -> bool:
    """The largest gap that `_shorten_gaps` would shorten spans a whole one of these bins."""
    fractions = torch.linspace(0, 1, _GAP_BIN_COUNT + 1, dtype=torch.float64, device=columns.device)
    edges = torch.lerp(ends[..., :1], ends[..., 1:], fractions).to(columns.dtype)
    counts = torch.searchsorted(columns, edges).diff() * is_varying
    return bool((counts.sum(1) == 0).any() if is_shared else ((counts == 0) & is_varying).any())


def _shorten_gaps(values: SortedColumns) -> tuple[Tensor, Tensor]:
    """Knots and slopes that limit the levels spent on the largest gaps, such as next to -9999 or saturated pixels."""
    values = torch.nn.functional.pad(values, (0, _MAX_GAP_COUNT), "replicate")
    low, high = values[..., :1], values[..., -1:]
    indices = values.diff().topk(_MAX_GAP_COUNT).indices.sort().values
    starts, ends = values.gather(2, indices), values.gather(2, indices + 1)
    gaps, occupied = ends - starts, (torch.cat([starts, high], 2) - torch.cat([low, ends], 2)).sum(2, keepdim=True)
    # [..., i, j]: whether gap j is shortened if gap i is the smallest one that is.
    is_included = gaps[..., None, :] >= gaps[..., None]
    rests = occupied + (gaps[..., None, :] * ~is_included).sum(3)
    # A rest below 1e-9 is rounding noise around a few distinct values.
    qualifies = (gaps * is_included.sum(3) > _MAX_GAP_RATIO * rests) & (rests > 1e-9 * gaps.clamp(max=1))
    is_shortened = gaps >= gaps.where(qualifies, torch.inf).amin(2, keepdim=True)
    rest = rests.where(qualifies, high - low).amin(2, keepdim=True)
    shares = (gaps / rest).log1p().where(is_shortened, 0)  # a longer gap stays longer
    lengths = gaps.minimum(_MAX_GAP_RATIO * rest * (shares / shares.sum(2, keepdim=True))).where(is_shortened, 0)
    slope = _compute_slopes(rest + lengths.sum(2, keepdim=True))

    # The other gaps become empty segments at the upper end.
    starts, order = starts.where(is_shortened, high).sort()
    ends, gap_slopes = (
        ends.where(is_shortened, high).gather(2, order),
        (slope * lengths / gaps).where(is_shortened, slope),
    )
    knots = torch.cat([low, torch.stack([starts, ends], 3).flatten(2), high], 2)
    return knots, torch.cat([slope, torch.stack([gap_slopes.gather(2, order), slope.expand_as(gaps)], 3).flatten(2)], 2)


def compute_positions(x: AnyRows, scale: Scale, start: float = 0.0) -> Float[Tensor, "*images rows features"]:
    """Unrounded levels, counted from `start`. Values outside the range are clamped to it."""
    values, levels = x.double(), torch.tensor(start, dtype=torch.float64)
    knots, slopes = (tensor.unsqueeze(-3).unbind(-1) for tensor in scale)
    for low, high, slope in zip(knots, knots[1:], slopes, strict=False):
        levels = levels + (values.clamp(low, high) - low) * slope
    return levels


def quantise_values(x: AnyRows, scale: Scale) -> UInt8[Tensor, "*images rows features"]:
    """The nearest level."""
    return compute_positions(x, scale, 0.5).to(torch.uint8)


def compute_level_values(scale: Scale) -> Float[Tensor, "levels features"]:
    """The inverse of `quantise_values`: the feature value at each level."""
    remaining = torch.arange(LEVELS, dtype=torch.float64, device=scale.knots.device)[:, None]
    values = scale.knots[:, 0]
    for length, slope in zip(scale.knots.diff().T, scale.slopes.T, strict=True):
        consumed = torch.minimum(remaining, length * slope)
        values, remaining = values + torch.where(slope > 0, consumed / slope, 0), remaining - consumed
    return clip_values(values, scale)


def view_as_signed(x: Tensor) -> Tensor:
    """The same bits, for moving values of the wide unsigned types, which few torch operations take."""
    return x.view(_SIGNED_DTYPES.get(x.dtype, x.dtype))


def take_rows(x: Shaped[Tensor, "rows *rest"], indices: Int64[Tensor, "taken"]) -> Shaped[Tensor, "taken *rest"]:
    """`x[indices]`, for every type and device."""
    return view_as_signed(x).index_select(0, indices).view(x.dtype)


def take_image_rows(x: ImageRows, indices: Int64[Tensor, "images taken"]) -> Shaped[Tensor, "images taken features"]:
    """`take_rows` of each image. `x` may have any strides."""
    return view_as_signed(x).gather(1, indices[..., None].expand(-1, -1, x.shape[2])).view(x.dtype)


def clip_values(x: AnyRows, scale: Scale) -> Float[Tensor, "*images rows features"]:
    return x.double().clamp(scale.knots[..., None, :, 0], scale.knots[..., None, :, -1])


def compute_overshoot(x: Patterns, scale: Scale) -> Float[Tensor, "rows features"]:
    """How far each value lies beyond its range, in units of the range."""
    return (x.double() - clip_values(x, scale)).abs() * (scale.slopes[:, 0] / (LEVELS - 1))


def compute_out_of_range_fraction(x: Patterns, scale: Scale) -> float:
    """The fraction of rows with a value outside its range by more than a tenth of the range's width."""
    low, high = scale.knots[:, 0], scale.knots[:, -1]
    is_outside = (x.double() - (low + high) / 2).abs() > OUT_OF_RANGE_RADIUS * (high - low)
    return float(is_outside.any(1).float().mean())

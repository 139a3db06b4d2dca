"""Rows of a small, distant class, which a uniform sample would miss and outlier clipping would remove."""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snn_torch.functional.ranges import Scale, take_image_rows, view_as_signed
from snn_torch.sampling.draws import Indices
from snn_torch.shapes import ImageRows, RowCounts

_RARE_ROW_COUNT = 64  # rows, with repeats, that represent all rare classes in a sample
_MIN_ROW_COUNT = 8000  # with fewer rows, clipping keeps any group of three
_GROUP_COUNT = 1021  # a prime, so that an image's width seldom aligns a column with one group
_MAX_SCANNED_VALUES = 1 << 24  # of one image; a larger one is scanned in evenly spaced blocks
_ROWS_PER_MEMBER = 100_000  # a class needs one member per this many rows, so that a few hot pixels form none
_MIN_MEMBER_COUNT, _MAX_MEMBER_COUNT = 3, 256


class Population(NamedTuple):
    """The rows that each image's sample was drawn from, or only their `find_extreme_rows`."""

    rows: ImageRows
    valid: Tensor | None
    row_counts: RowCounts


class _Groups(NamedTuple):
    """Row i is in group i mod the number of groups, so a block has one row of each."""

    blocks: list[Tensor]  # [images, blocks, groups, features], and the last rows as one more block
    lows: Float[Tensor, "images groups features"]
    highs: Float[Tensor, "images groups features"]


def find_rare_rows(population: Population, ranges: Scale) -> tuple[ImageRows, Bool[Tensor, "images"]] | None:
    """`_RARE_ROW_COUNT` rows far outside the `ranges` of a sample, and which images have any; or None if none has."""
    low, high = ranges.knots[..., 0], ranges.knots[..., -1]
    may_have_rare_rows = population.row_counts.to(low.device) >= _MIN_ROW_COUNT
    if population.rows.dtype == torch.uint8:  # most photos leave no room for a value a whole range beyond the range
        may_have_rare_rows &= ((2 * high - low < 255) | (2 * low > high)).any(1)
    if not may_have_rare_rows.any():
        return None
    groups = _scan_groups(population.rows, population.valid)
    lowest, highest = groups.lows.amin(1).to(low.device), groups.highs.amax(1).to(low.device)
    if not (may_have_rare_rows & ((highest - high > high - low) | (low - lowest > high - low)).any(1)).any():
        return None
    extreme_rows = _locate_extreme_rows(groups).to(low.device)
    selection = _select_rare_rows(extreme_rows, ranges, population.row_counts.to(low.device))
    return selection and (take_image_rows(extreme_rows, selection[0]), selection[1])


def find_extreme_rows(x: ImageRows, valid: Tensor | None) -> ImageRows:
    """The most extreme row of each group. Applied to several of its results in sequence, it merges them."""
    return _locate_extreme_rows(_scan_groups(x, valid))


def _scan_groups(x: ImageRows, valid: Tensor | None) -> _Groups:
    """Every image needs a valid row."""
    group_count = min(_GROUP_COUNT, x.shape[1])
    remainder, stride = x.shape[1] % group_count, math.ceil(x[0].numel() / _MAX_SCANNED_VALUES)

    def split_blocks(rows: Tensor) -> list[Tensor]:
        whole_blocks = rows[:, : rows.shape[1] - remainder].unflatten(1, (-1, group_count))
        return [whole_blocks[:, ::stride], rows[:, None, -group_count:].roll(remainder, 2)]

    blocks = split_blocks(view_as_signed(x))
    if valid is not None:  # an invalid row becomes a copy of a valid one
        valid = valid.flatten(1)
        substitutes = view_as_signed(take_image_rows(x, valid.byte().argmax(1, keepdim=True)))[:, None]
        blocks = [
            part.where(mask, substitutes) for part, mask in zip(blocks, split_blocks(valid[..., None]), strict=True)
        ]
    blocks = [part.view(x.dtype) for part in blocks]
    (lows, highs), (last_lows, last_highs) = map(_find_extremes, blocks)
    return _Groups(blocks, lows.minimum(last_lows), highs.maximum(last_highs))


def _find_extremes(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The minima and maxima over the blocks, in float64. Only NumPy compares the wide unsigned types."""
    if blocks.is_cpu and blocks.dtype != torch.bfloat16:
        lows, highs = (torch.from_numpy(extreme(blocks.numpy(), 1)) for extreme in (np.min, np.max))
    else:
        lows, highs = (blocks if view_as_signed(blocks).dtype == blocks.dtype else blocks.double()).aminmax(dim=1)
    return lows.double(), highs.double()


def _locate_extreme_rows(groups: _Groups) -> ImageRows:
    (blocks, last_block), lows, highs = groups
    # The typical extremes of a group give the scale, so that no range is needed.
    high, low = highs[:, ::16].median(1, keepdim=True).values, lows[:, ::16].median(1, keepdim=True).values
    excess = torch.cat([highs - high, low - lows], 2) / (high - low).clamp(min=1e-30).repeat(1, 1, 2)
    ends, signed_blocks = excess.argmax(2, keepdim=True), view_as_signed(blocks)
    features = (ends % blocks.shape[3])[:, None].expand(-1, blocks.shape[1], -1, -1)
    values = signed_blocks.gather(3, features).view(blocks.dtype).double()
    is_found, indices = (values == torch.cat([highs, lows], 2).gather(2, ends)[:, None]).max(1, keepdim=True)
    rows = signed_blocks.gather(1, indices.expand(-1, -1, -1, blocks.shape[3]))
    return rows.where(is_found, view_as_signed(last_block))[:, 0].view(blocks.dtype)


def _select_rare_rows(extreme_rows: ImageRows, ranges: Scale, row_counts: RowCounts) -> tuple[Indices, Tensor] | None:
    """Which of `extreme_rows` form compact groups far outside the `ranges` of a sample, and which images have any."""
    low, high = ranges.knots[..., :1], ranges.knots[..., -1:]
    values, widths = extreme_rows.mT.double(), (high - low).repeat(1, 2, 1)
    distances = torch.cat([values - high, low - values], 1)
    is_distant = (distances > widths) & (row_counts >= _MIN_ROW_COUNT)[:, None, None]
    ordered = distances.sort().values.contiguous()

    def count_between(start: float, stop: float) -> Tensor:
        return torch.searchsorted(ordered, (stop * distances).contiguous()) - torch.searchsorted(
            ordered, (start * distances).contiguous()
        )

    # A heavy tail has more rows inside a candidate than around it.
    member_counts, inner_counts = count_between(0.75, 1.25), count_between(0.25, 0.75)
    min_counts = (row_counts // _ROWS_PER_MEMBER).clamp(_MIN_MEMBER_COUNT, _MAX_MEMBER_COUNT)[:, None, None]
    is_rare = (is_distant & (member_counts >= min_counts) & (8 * inner_counts < member_counts)).any(1)
    if not is_rare.any():
        return None
    # In the order of their values, so that any even subset of the sample has a row of each class.
    order = values.sum(1).where(is_rare, torch.inf).argsort(stable=True)
    ranks = torch.arange(_RARE_ROW_COUNT, device=order.device) * is_rare.sum(1, keepdim=True) // _RARE_ROW_COUNT
    return order.gather(1, ranks), is_rare.any(1)

"""The rows that a fit with spatial context learns. They are pooled, because labelling presents pooled levels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.context import Contrast, SquaredDistances
from snn_torch.functional.ranges import take_image_rows
from snn_torch.nn.cell_pooling import MAX_PIXEL_DELAY, CellEncoder, CellLevels, ImageContext
from snn_torch.sampling.draws import Indices, RowPopulation
from snn_torch.sampling.patches import PatchSample
from snn_torch.sampling.sampler import concatenate_rows
from snn_torch.sampling.structure import TWO_HOP_REACH, Structure
from snn_torch.shapes import ImageLevels, ImageRows, RowCounts

_MIN_CONTRAST = 0.5  # in levels; less is rounding
_MAX_POOLING_DISTANCE = 40  # in levels; a pixel farther from the range of all pooled cells is learnt unpooled


class DrawnCells(NamedTuple):
    """Core cells of one batch of images, or of several parts of one fit."""

    parts: Sequence[PatchSample]
    indices: list[Indices]  # into each part's cells
    rows: ImageRows  # one pixel of each
    row_counts: RowCounts


def draw_cells(parts: Sequence[PatchSample], sample_size: int | None, rng: np.random.Generator) -> DrawnCells:
    """Each of several `parts` has one image, and contributes in proportion to its pixels."""
    pixel_counts = [int(part.pixel_counts) for part in parts] if len(parts) > 1 else [1]
    indices, row_counts = [], torch.zeros_like(parts[0].pixel_counts)
    for part, pixel_count in zip(parts, pixel_counts, strict=True):
        size = sample_size and math.ceil(sample_size * pixel_count / sum(pixel_counts))
        drawn, counts = RowPopulation.from_mask(part.rows, part.is_core).draw_stratified(size, rng)
        indices.append(drawn[:, : int(counts)] if len(parts) > 1 else drawn)
        row_counts += counts
    rows = concatenate_rows([take_image_rows(part.rows, drawn) for part, drawn in zip(parts, indices, strict=True)], 1)
    return DrawnCells(parts, indices, rows, row_counts)


def pool_cells(
    encoder: CellEncoder, drawn: DrawnCells, structure: Structure, device: torch.device
) -> tuple[ImageLevels, ImageContext]:
    """The pooled levels of the drawn cells, and their context, whose lateness is measured after learning."""
    grids = []
    for part in drawn.parts:
        valid = None if part.valid is None else part.valid.to(device)
        grids.append(CellLevels.from_values(encoder, part.cells.to(device), valid, part.cells.ndim - 3))
    edges = [encoder.kernel.measure_edges(*cells) for cells in grids]
    contrast, pooled_parts = _estimate_contrast(edges), []
    for cells, part_edges, part, indices in zip(grids, edges, drawn.parts, drawn.indices, strict=True):
        pooled_levels, _ = cells.pool_levels(encoder.kernel, contrast, part.grid.hop_count, part_edges)
        pooled_parts.append(take_image_rows(pooled_levels, indices.to(device)))
    levels = torch.cat(pooled_parts, 1)
    if any(part.grid.cell_size > 1 for part in drawn.parts):
        pixel_levels = encoder.quantise_values(drawn.rows.to(device))
        nearest = pixel_levels.clamp(levels.amin(1, keepdim=True), levels.amax(1, keepdim=True))
        squared_distances = (pixel_levels.float() - nearest).square_().sum(2, keepdim=True)
        levels = pixel_levels.where(squared_distances > _MAX_POOLING_DISTANCE**2, levels)  # as of a dot or a line
    # Over two hops, excitation adds little to pooling, and would take longer than all else.
    max_delay = 0.0 if structure.is_automatic and structure.reach == TWO_HOP_REACH else MAX_PIXEL_DELAY
    return levels, ImageContext(structure.reach, contrast, torch.zeros_like(contrast), max_delay)


def _estimate_contrast(parts: list[SquaredDistances]) -> Contrast:
    """The mean of square roots weights edges less than the plain mean does, and unlike the median is seldom 0."""
    squares: Tensor = torch.cat([part.flatten(2) for part in parts], 2)
    link_counts = (squares < torch.inf).sum((0, 2)).clamp(min=1)
    root_sums = squares.nan_to_num_(posinf=0).sqrt_().sqrt_().sum((0, 2), dtype=torch.float64)
    return (root_sums / link_counts).square().clamp(min=_MIN_CONTRAST)

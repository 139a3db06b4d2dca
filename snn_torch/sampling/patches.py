"""The parts of each image of a batch that a fit with spatial context learns from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.context import CellGrid, replace_non_finite
from snn_torch.functional.ranges import take_image_rows
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.nn.spatial_context import resolve_reach
from snn_torch.sampling.draws import Indices, RowPopulation
from snn_torch.shapes import ImageRows, RowCounts

_MAX_CELLS_PER_ROW = 8  # an image with more cells per sampled row is split into patches
_MIN_PATCHES = 8
_MIN_CORE_SIZE = 4  # cells per side of a patch's core, in which all links are present


class PatchSample(NamedTuple):
    """Patches of images of one shape, on the grid of their context."""

    cells: Tensor  # [images, patches, *sides, bands], in the images' units
    valid: Tensor | None
    is_core: Tensor  # the cells that are learnt from; the others are only their neighbours
    rows: ImageRows  # one pixel of each cell
    pixel_counts: RowCounts  # that the patches represent
    grid: CellGrid


def sample_patches(
    images: Tensor,
    valid: Tensor | None,
    full_shape: tuple[int, ...],
    reach: int | None,
    row_count: int | None,
    seed: int,
) -> PatchSample:
    """Patches with about 2 x `row_count` core cells, or one patch of all cells if they are few or it is None.

    `images` is [images, *space, bands], and each may be a part of an image of `full_shape`.
    """
    grid = CellGrid.from_reach(resolve_reach(reach, full_shape), len(full_shape))
    pixels = RowPopulation.from_mask(images.flatten(1, -2), valid)
    cells, valid, rows, is_usable = _reduce_to_cells(images, valid, grid.cell_size)
    space, core_size = cells.shape[1:-1], max(_MIN_CORE_SIZE, grid.span)
    sides = [min(core_size + 2 * grid.span, size) for size in space]
    patch_count = math.ceil(2 * (row_count or 0) / math.prod(min(core_size, side) for side in sides))
    if row_count is None or math.prod(space) <= max(_MAX_CELLS_PER_ROW * row_count, patch_count * math.prod(sides)):
        is_core = cells.new_ones(len(cells), 1, *space, dtype=torch.bool)
    else:
        population = pixels if grid.cell_size == 1 else RowPopulation.from_mask(rows, is_usable)
        centres = population.draw_with_replacement(patch_count, np.random.default_rng(seed))
        indices, is_core = _index_patches(centres, space, sides, core_size)
        cells = take_image_rows(cells.flatten(1, -2), indices)
        rows = cells if grid.cell_size == 1 else take_image_rows(rows, indices)
        if valid is not None and is_usable is not None:
            valid, is_usable = valid.flatten(1).gather(1, indices), is_usable.flatten(1).gather(1, indices)
    if valid is not None and is_usable is not None:
        valid, is_core = valid.reshape(is_core.shape), is_core & is_usable.reshape(is_core.shape)
    cells = replace_non_finite(cells, valid is not None).reshape(*is_core.shape, -1)
    return PatchSample(cells, valid, is_core, rows, pixels.counts, grid)


def join_images(sample: PatchSample, pixel_count: int) -> PatchSample:
    """The patches of all images as those of one image of `pixel_count` pixels."""
    cells, is_core, rows = (tensor.flatten(0, 1)[None] for tensor in (sample.cells, sample.is_core, sample.rows))
    valid = None if sample.valid is None else sample.valid.flatten(0, 1)[None]
    pixel_counts = sample.pixel_counts.new_full((1,), pixel_count)
    return PatchSample(cells, valid, is_core, rows, pixel_counts, sample.grid)


def halve_patches(sample: PatchSample) -> PatchSample:
    """Every second patch of one image, if that leaves at least `_MIN_PATCHES`."""
    if (patch_count := sample.cells.shape[1]) < 2 * _MIN_PATCHES:
        return sample
    cells, is_core = sample.cells[:, ::2].clone(), sample.is_core[:, ::2].clone()
    valid = None if sample.valid is None else sample.valid[:, ::2].clone()
    rows = sample.rows.unflatten(1, (patch_count, -1))[:, ::2].flatten(1, 2).clone()
    return PatchSample(cells, valid, is_core, rows, sample.pixel_counts, sample.grid)


def _reduce_to_cells(
    images: Tensor, valid: Tensor | None, cell_size: int
) -> tuple[Tensor, Tensor | None, ImageRows, Tensor | None]:
    """The cells' means and which are valid, then one pixel of each and which of those are valid too."""
    if cell_size == 1:
        return images, valid, images.flatten(1, -2), valid
    image_count, height, width, _ = images.shape
    means, valid_cells = choose_kernel(images.device).spatial.compute_cell_means(images, valid, cell_size)
    # A fixed offset within each cell would miss every line whose period shares a factor with `cell_size`.
    offsets = np.random.default_rng(0).integers(cell_size, size=(2, *means.shape[1:3]))
    lines, columns = cell_size * np.indices(means.shape[1:3]) + offsets
    centres = torch.from_numpy(width * lines.clip(max=height - 1) + columns.clip(max=width - 1)).to(means.device)
    indices = centres.view(1, -1).expand(image_count, -1)
    is_usable = None
    if valid is not None and valid_cells is not None:
        is_usable = valid_cells.flatten(1) & valid.flatten(1).gather(1, indices)
    return means, valid_cells, take_image_rows(images.flatten(1, -2), indices), is_usable


def _index_patches(
    centres: Indices, space: Sequence[int], sides: Sequence[int], core_size: int
) -> tuple[Indices, Tensor]:
    """The flat indices of a patch around each centre, and which of them form its core as [images, patches, *sides]."""
    indices, is_core = torch.zeros_like(centres), torch.ones_like(centres, dtype=torch.bool)
    for axis, (size, side) in enumerate(zip(space, sides, strict=True)):
        centre, shape = (centres // math.prod(space[axis + 1 :]) % size)[..., None], (*centres.shape, *[1] * axis, side)
        line = (centre - side // 2).clamp(0, size - side) + torch.arange(side, device=centres.device)
        indices = indices[..., None] * size + line.view(shape)
        is_core = is_core[..., None] & ((line - centre + 0.5).abs() <= core_size / 2).view(shape)
    return indices.flatten(1), is_core

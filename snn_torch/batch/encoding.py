"""From a batch of images to their encoders, and the levels that their neurons learn."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.ranges import find_rows, keep_proportions, learn_scales, take_image_rows
from snn_torch.functional.spaces import (
    MAX_SPECTRA,
    compute_principal_axes,
    count_components,
    learn_weighted_scale,
    project_spectra,
)
from snn_torch.kernels.batch_backend import BatchKernel, ImageEncoder
from snn_torch.kernels.dispatch import choose_batch_kernel
from snn_torch.nn.cell_pooling import CellEncoder, ImageContext
from snn_torch.sampling.draws import RowPopulation
from snn_torch.sampling.patches import PatchSample
from snn_torch.sampling.pooled_rows import draw_cells, pool_cells
from snn_torch.sampling.rare_rows import Population, find_rare_rows
from snn_torch.sampling.structure import Structure
from snn_torch.settings import FitConfig
from snn_torch.shapes import ImageLevels, ImageRows, RowCounts


class EncodedImages(NamedTuple):
    encoder: ImageEncoder
    rows: ImageRows
    levels: ImageLevels
    row_counts: RowCounts
    pixel_counts: RowCounts  # that the rows represent
    context: ImageContext | None


def create_rng(seed: int, purpose: str) -> np.random.Generator:
    """Each draw has its own stream, so that it does not depend on the sizes of earlier ones."""
    return np.random.default_rng([seed, *purpose.encode()])


def encode_pixels(
    pixels: ImageRows,
    valid: Tensor | None,
    config: FitConfig,
    seed: int,
    device: torch.device,
    structure: Structure = Structure(),
    population: Population | None = None,
) -> EncodedImages:
    """For a fit without spatial context. `population` defaults to `pixels`."""
    drawable = RowPopulation.from_mask(pixels, valid)
    indices, row_counts = drawable.draw_stratified(config.sample_size, create_rng(seed, "rows"))
    rows, row_counts = take_image_rows(pixels, indices).to(device), row_counts.to(device)
    population = population or Population(pixels, valid, drawable.counts)
    sample = _encode_rows(rows, row_counts, population, config, seed, structure.lightness)
    return sample._replace(pixel_counts=drawable.counts.to(device))


def encode_patches(
    parts: Sequence[PatchSample],
    population: Population,
    structure: Structure,
    config: FitConfig,
    seed: int,
    device: torch.device,
) -> EncodedImages:
    drawn = draw_cells(parts, config.sample_size, create_rng(seed, "rows"))
    row_counts = drawn.row_counts.to(device)
    sample = _encode_rows(drawn.rows.to(device), row_counts, population, config, seed, structure.lightness)
    encoder = create_cell_encoder(sample.encoder, choose_batch_kernel(device))
    levels, context = pool_cells(encoder, drawn, structure, device)
    if levels.shape != sample.levels.shape:  # rare rows follow, and are not pooled
        levels = _append_rows(levels, row_counts, sample.levels)
    pixel_counts = torch.stack([part.pixel_counts for part in parts]).sum(0).to(device)
    return sample._replace(levels=levels, pixel_counts=pixel_counts, context=context)


def create_cell_encoder(encoder: ImageEncoder, kernel_type: type[BatchKernel]) -> CellEncoder:
    return CellEncoder(
        kernel_type.single.spatial, lambda x: kernel_type.encode_values(x, encoder), encoder.colour == "lab"
    )


def _encode_rows(
    rows: ImageRows, row_counts: RowCounts, population: Population, config: FitConfig, seed: int, lightness: float
) -> EncodedImages:
    kernel_type = choose_batch_kernel(rows.device)
    learn = partial(learn_scales, sort=kernel_type.single.sort_columns)
    is_shared = config.scale == "shared" or config.colour == "lab"
    ranges = learn(rows, row_counts, is_shared)
    if rare := find_rare_rows(population, ranges):
        rare_rows, has_rare_rows = rare[0].to(rows.dtype), rare[1]
        positions = torch.arange(rows.shape[1] + rare_rows.shape[1], device=rows.device) - row_counts[:, None]
        rows = _append_rows(rows, row_counts, take_image_rows(rare_rows, positions.clamp(0, rare_rows.shape[1] - 1)))
        row_counts = row_counts + has_rare_rows * rare_rows.shape[1]
        ranges = keep_proportions(learn(rows, row_counts, is_shared), ranges)
    encoder = ImageEncoder(config.colour, ranges, ranges)
    if config.colour == "spectral":
        encoder = _fit_axes(encoder, rows, row_counts, min(count_components(config.n_clusters), rows.shape[2]), seed)
    features = kernel_type.compute_features(rows, encoder)
    if config.colour != "none":
        encoder = encoder._replace(
            scale=learn_weighted_scale(features, lightness, lambda x: learn(x, row_counts, True))
        )
    return EncodedImages(
        encoder, rows, kernel_type.quantise_values(features, encoder.scale), row_counts, row_counts, None
    )


def _fit_axes(
    encoder: ImageEncoder, rows: ImageRows, row_counts: RowCounts, axis_count: int, seed: int
) -> ImageEncoder:
    indices, counts = RowPopulation(row_counts, rows.shape[1]).draw_stratified(MAX_SPECTRA, create_rng(seed, "axes"))
    levels = choose_batch_kernel(rows.device).quantise_values(take_image_rows(rows, indices), encoder.ranges)
    is_row = find_rows(counts, indices.shape[1])
    axes = compute_principal_axes(levels, axis_count, is_row)
    sums = (project_spectra(levels, axes) * is_row[..., None]).sum(1, dtype=torch.float64)
    return encoder._replace(axes=axes, centre=(sums / counts[:, None]).float())


def _append_rows(rows: ImageRows, row_counts: RowCounts, longer: ImageRows) -> ImageRows:
    """Each image's `rows`, and from their end on, those of `longer`."""
    positions = torch.arange(longer.shape[1], device=rows.device)
    indices = positions + rows.shape[1] * (positions >= row_counts[:, None])
    return take_image_rows(torch.cat([rows, longer], 1), indices)

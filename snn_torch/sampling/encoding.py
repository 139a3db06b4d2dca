"""From a sample to an encoder and the levels that the neurons learn."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch

from snn_torch.functional.ranges import (
    Scale,
    create_linear_scale,
    keep_proportions,
    learn_scale,
    take_rows,
)
from snn_torch.functional.spaces import count_components, learn_weighted_scale
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.nn import PopulationEncoder
from snn_torch.nn.chunks import map_chunks
from snn_torch.nn.spaces import LabSpace, Space, SpectralSpace
from snn_torch.nn.spatial_context import Context, create_cell_encoder
from snn_torch.sampling.columns import adapt_scale, replace_features
from snn_torch.sampling.pooled_rows import draw_cells, pool_cells
from snn_torch.sampling.rare_rows import find_rare_rows
from snn_torch.sampling.sampler import Sample
from snn_torch.sampling.structure import Structure
from snn_torch.settings import FitConfig
from snn_torch.shapes import Levels, Patterns

_CHUNK_SIZE = 1 << 22  # values that are quantised at once


class EncodedSample(NamedTuple):
    """Learning uses all `levels`. Ranges, seeds and centres use a subset of at most `auto_sample_size` rows."""

    row_count: int  # that the sample represents
    seed: int
    feature_names: list[str] | None
    encoder: PopulationEncoder
    levels: Levels
    subset_rows: Patterns
    subset_levels: Levels
    context: Context | None = None  # its lateness is measured after learning
    initial_levels: Levels | None = None  # of given centres, which replace the seeds

    def to(self, device: torch.device) -> "EncodedSample":
        return self._replace(
            encoder=deepcopy(self.encoder).to(device),
            levels=self.levels.to(device),
            subset_rows=self.subset_rows.to(device),
            subset_levels=self.subset_levels.to(device),
        )


def encode_sample(sample: Sample, config: FitConfig, device: torch.device) -> EncodedSample:
    rng = np.random.default_rng([sample.seed, *b"lesson"])  # checkpoints depend on this key
    if sample.patches:
        return _encode_patches(sample, config, device, rng)
    (rows,) = _draw_rows(config.sample_size, rng, sample.rows)
    (subset,) = _draw_rows(config.auto_sample_size, rng, rows)
    encoder, rare_rows = _fit_encoder_with_rare_rows(sample, subset := subset.to(device), config)
    if len(rare_rows):
        rows, subset = torch.cat([rows, rare_rows.to(rows.device)]), torch.cat([subset, rare_rows])
    subset_levels = quantise_rows(encoder, subset)
    levels = subset_levels if len(subset) == len(rows) else quantise_rows(encoder, rows)
    return EncodedSample(sample.row_count, sample.seed, sample.feature_names, encoder, levels, subset, subset_levels)


def quantise_rows(encoder: PopulationEncoder, x: Patterns) -> Levels:
    """Levels on the encoder's device."""
    device = encoder.knots.device
    kernel_type = choose_kernel(device)
    return map_chunks(
        lambda chunk: encoder.quantise_values(chunk.to(device), kernel_type), x, 1 + _CHUNK_SIZE // x.shape[1]
    )


def _encode_patches(sample: Sample, config: FitConfig, device: torch.device, rng: np.random.Generator) -> EncodedSample:
    assert sample.structure is not None
    drawn = draw_cells(sample.patches, config.sample_size, rng)
    rows = drawn.rows[0, : int(drawn.row_counts)].to(device)
    (subset,) = _draw_rows(config.auto_sample_size, rng, rows)
    encoder, rare_rows = _fit_encoder_with_rare_rows(sample, subset, config)
    cell_encoder = create_cell_encoder(encoder, choose_kernel(device))
    pooled_levels, image_context = pool_cells(cell_encoder, drawn, sample.structure, device)
    levels, context = pooled_levels[0, : len(rows)], Context.from_image(image_context)
    subset, subset_levels = _draw_rows(config.auto_sample_size, rng, rows, levels)
    if len(rare_rows):
        rare_levels, subset = quantise_rows(encoder, rare_rows), torch.cat([subset, rare_rows])
        levels, subset_levels = torch.cat([levels, rare_levels]), torch.cat([subset_levels, rare_levels])
    return EncodedSample(
        sample.row_count, sample.seed, sample.feature_names, encoder, levels, subset, subset_levels, context
    )


def _fit_encoder_with_rare_rows(
    sample: Sample, subset: Patterns, config: FitConfig
) -> tuple[PopulationEncoder, Patterns]:
    """Also returns the rare rows, if there are any, which the neurons must learn too."""
    lightness = (sample.structure or Structure()).lightness
    encoder = _fit_encoder(subset, config, lightness)
    ranges = Scale(*(tensor[None] for tensor in encoder.ranges))
    if config.feature_range is not None or not (rare := find_rare_rows(sample.get_population(), ranges)):
        return encoder, subset[:0]
    rare_rows = rare[0][0].to(subset.dtype)
    wider = _fit_encoder(torch.cat([subset, rare_rows]), config, lightness)
    if wider.space is None and not config.adapts_to_table:
        scale = _span_categories(keep_proportions(wider.scale, encoder.scale), config)
        wider = PopulationEncoder(scale, config.encoder, config.terms)
    return wider, rare_rows


def _draw_rows(count: int | None, rng: np.random.Generator, *tensors: Patterns) -> tuple[Patterns, ...]:
    """Up to `count` rows, the same of each tensor, without replacement and in their order."""
    if count is None or count >= len(tensors[0]):
        return tensors
    indices = torch.from_numpy(np.sort(rng.choice(len(tensors[0]), count, replace=False, shuffle=False)))
    return tuple(take_rows(tensor, indices.to(tensor.device)) for tensor in tensors)


def _fit_encoder(x: Patterns, config: FitConfig, lightness: float) -> PopulationEncoder:
    is_shared, kernel_type = config.scale == "shared", choose_kernel(x.device)
    if config.feature_range is not None:
        if config.colour != "none":
            raise ValueError(
                f'feature_range spans raw values, but colour="{config.colour}" converts them: use colour="none"'
            )
        scale = _span_categories(_parse_feature_range(config.feature_range, x), config)
        return PopulationEncoder(scale, config.encoder, config.terms)
    if config.colour == "none":
        categorical = list(config.categories)
        numeric = x.index_fill(1, torch.tensor(categorical, device=x.device), 0) if categorical else x
        scale = _span_categories(learn_scale(numeric, is_shared, kernel_type.sort_columns), config)
        if config.adapts_to_table and not is_shared:
            scale = adapt_scale(x, scale, categorical)
        return PopulationEncoder(scale, config.encoder, config.terms)
    space: Space
    if config.colour == "lab":
        space = LabSpace.from_data(x, kernel_type)
    else:
        space = SpectralSpace.from_data(x, count_components(config.n_clusters), is_shared, kernel_type)
    scale = learn_weighted_scale(
        space(x, kernel_type), lightness, lambda x: learn_scale(x, True, kernel_type.sort_columns)
    )
    return PopulationEncoder(scale, config.encoder, space=space)


def _span_categories(scale: Scale, config: FitConfig) -> Scale:
    """A categorical feature's range covers all its codes, however rare."""
    if not (categories := config.categories):
        return scale
    high = scale.knots.new_tensor([len(names) - 1 for names in categories.values()])
    indices = torch.tensor(list(categories), device=high.device)
    return replace_features(scale, indices, create_linear_scale(torch.zeros_like(high), high))


def _parse_feature_range(feature_range: Any, x: Patterns) -> Scale:
    feature_count = x.shape[1]
    try:
        low, high = (np.broadcast_to(np.asarray(end, np.float64), feature_count) for end in feature_range)
    except (TypeError, ValueError):
        raise ValueError(f"feature_range must be (low, high), each one number or {feature_count} numbers") from None
    if not ((low < high) & np.isfinite(high - low)).all():
        raise ValueError("feature_range must be finite, with low below high")
    return create_linear_scale(torch.tensor(low, device=x.device), torch.tensor(high, device=x.device))

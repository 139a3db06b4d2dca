"""Samples of tables with missing values or row weights, as the complete, unweighted rows that the rules learn."""

import numpy as np
import torch

from snn_torch.functional.ranges import take_rows
from snn_torch.model import ClusterSums, Model
from snn_torch.sampling.arrays import has_missing_values
from snn_torch.sampling.donors import RowWeights, draw_weighted_rows, fill_from_donors, find_extreme_table_rows
from snn_torch.sampling.rare_rows import Population
from snn_torch.sampling.sampler import Sample
from snn_torch.settings import FitConfig
from snn_torch.shapes import LEVELS, Patterns


def is_sample_incomplete(sample: Sample) -> bool:
    """Whether a table lacks values in its sampled rows, or in the extreme rows that a `Sampler` has kept."""
    if sample.structure is not None:
        return False
    population = sample.get_population()
    return has_missing_values(sample.rows) or (population.valid is None and has_missing_values(population.rows[0]))


def complete_sample(sample: Sample, config: FitConfig, weights: RowWeights | None = None) -> tuple[Sample, float]:
    """The sample to learn from, and the weight that each of its rows represents."""
    rng = np.random.default_rng([sample.seed, *b"donors"])
    rows, row_weight = _draw_rows(sample.rows, weights, config.sample_size, rng)
    if not len(rows):
        raise ValueError("nothing is left to cluster: no row has both a value and a positive weight")
    # A rare class is found among the most extreme rows of all, unless weights say how much each row matters.
    population = sample.get_population()
    has_omitted_rows = int(population.row_counts) > len(rows) == config.sample_size
    extreme_rows = rows[:0]
    if has_omitted_rows and (weights is None or np.ptp(weights) == 0):
        extreme_rows = find_extreme_table_rows(population.rows, population.valid)[0].to(rows)
    if has_missing_values(rows) or has_missing_values(extreme_rows):
        filled = fill_from_donors(rows, list(config.categories), rng, extreme_rows)
        rows, extreme_rows = filled[: len(rows)], filled[len(rows) :]
    extremes = Population(extreme_rows[None], None, population.row_counts) if len(extreme_rows) else None
    return sample._replace(rows=rows, population=extremes), row_weight


def complete_batch(model: Model, x: Patterns, weights: RowWeights | None) -> tuple[Patterns, float]:
    """Likewise for `partial_fit`. The neurons are donors too, since a batch may be one row, or lack a whole column."""
    rng = np.random.default_rng([model.seed, *b"donors"])
    rows, row_weight = _draw_rows(
        x, weights, None if weights is None else max(len(x), model.config.auto_sample_size), rng
    )
    if has_missing_values(rows):
        rows = fill_from_donors(rows, list(model.config.categories), rng, _compute_prototypes(model))[: len(rows)]
    return rows, row_weight


def scale_row_counts(model: Model, factor: float) -> Model:
    """The same model, as if it had learnt each row `factor` times."""
    if factor == 1:
        return model
    neurons = model.neurons and model.neurons._replace(mass=model.neurons.mass * factor)
    return model._replace(neurons=neurons, sums=ClusterSums(*(tensor * factor for tensor in model.sums)))


def _draw_rows(
    x: Patterns, weights: RowWeights | None, max_count: int | None, rng: np.random.Generator
) -> tuple[Patterns, float]:
    """A row without any value has no weight."""
    weights = (np.ones(len(x)) if weights is None else weights) * (~x.isnan().all(1)).cpu().numpy()
    if not weights.any():
        return x[:0], 1.0
    indices = draw_weighted_rows(weights, max_count, rng)
    return take_rows(x, indices.to(x.device)), float(weights.sum()) / len(indices)


def _compute_prototypes(model: Model) -> Patterns:
    """Each neuron's median values if the clusters are bound, and otherwise the centres."""
    encoder = model.network.encoder
    if model.neurons is None or encoder.space is not None or model.network.assemblies is None:
        return model.centres
    levels = (model.neurons.histograms.cumsum(2) < 0.5).sum(2).clamp(max=LEVELS - 1)
    values = encoder.compute_level_values().gather(0, levels)
    return torch.where(encoder.is_categorical, values.round(), values)

"""Ranges that grow during `partial_fit`, and the neurons' histograms on the new levels."""

import torch

from snn_torch.functional.ranges import OUT_OF_RANGE_RADIUS, Scale, compute_level_values, learn_scale, quantise_values
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn import PopulationEncoder
from snn_torch.sampling.columns import replace_features
from snn_torch.shapes import LEVELS, Patterns

_MAX_ROWS = 1 << 12  # each of the earlier and the new rows, from which a range is learnt


def grow_ranges(
    encoder: PopulationEncoder, neurons: NeuronHistograms, x: Patterns, is_shared: bool
) -> tuple[PopulationEncoder, NeuronHistograms]:
    """Relearn the range of each feature that `x` exceeds by over a tenth. As in a fit, isolated values do not count."""
    scale, rows = encoder.scale, x[:: 1 + (len(x) - 1) // _MAX_ROWS].to(encoder.knots)
    if not _find_exceeded_features(scale, rows).any():
        return encoder, neurons
    # Quantiles of the histograms stand in for the earlier rows.
    level_values = compute_level_values(scale)
    cumulative_mass = torch.einsum("j,jil->il", neurons.mass.double(), neurons.histograms.double().clamp(min=0)).cumsum(
        1
    )
    count = min(max(round(float(neurons.mass.sum())), 2), _MAX_ROWS)
    quantiles = cumulative_mass[:, -1:] * torch.linspace(1e-9, 1 - 1e-9, count, dtype=torch.float64, device=rows.device)
    earlier_rows = level_values.gather(0, torch.searchsorted(cumulative_mass, quantiles).clamp(max=LEVELS - 1).T)
    learnt = learn_scale(torch.cat([earlier_rows, rows]), is_shared)
    indices = _find_exceeded_features(scale, learnt.knots.T).nonzero()[:, 0]
    if not len(indices):
        return encoder, neurons
    grown = learnt if is_shared else replace_features(scale, indices, Scale(*(tensor[indices] for tensor in learnt)))
    new_levels = quantise_values(level_values, grown).T.long().expand_as(neurons.histograms)
    histograms = torch.zeros_like(neurons.histograms).scatter_add_(2, new_levels, neurons.histograms)
    return PopulationEncoder(grown, encoder.settings), neurons._replace(histograms=histograms)


def _find_exceeded_features(scale: Scale, values: Patterns) -> torch.Tensor:
    """A feature that was found irrelevant stays so, but a constant one can start to vary."""
    low, high = scale.knots[:, 0], scale.knots[:, -1]
    is_exceeded = ((values - (low + high) / 2).abs() > OUT_OF_RANGE_RADIUS * (high - low)).any(0)
    return is_exceeded & ((scale.slopes[:, 0] > 0) | (low == high))

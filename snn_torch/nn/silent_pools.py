"""Rows with missing values: a missing feature's pool is silent, and each threshold falls by that pool's share."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from snn_torch.functional.synapse import spike_response
from snn_torch.functional.table import compute_arrival_times, tabulate_drives
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.layer import SpikingLayer
from snn_torch.nn.synapse import compute_delay_times, compute_step_times
from snn_torch.shapes import LEVELS, Margins, Patterns

MissingMask = Bool[Tensor, "rows features"]


def replace_missing(x: Patterns, encoder: PopulationEncoder) -> tuple[Patterns, MissingMask]:
    """Finite rows, and where they had a NaN. The placeholder is within the limits, so it adds no excess lateness."""
    from_levels = encoder.compute_level_values().gather(0, encoder.limits.long().sum(1)[None] // 2)
    is_missing = x.isnan()
    return torch.where(is_missing, from_levels, x), is_missing


def compute_threshold_shares(
    encoder: PopulationEncoder, layer: SpikingLayer, tuned_margins: Margins | None, tuned_step: int
) -> Float[Tensor, "features neurons"]:
    """How far each threshold falls while a feature's pool is silent.

    It is the pool's drive for the level that the neuron matches best, so that the feature makes no neuron late. Without
    a tuned neuron, as under the published rule, all features have equal shares.
    """
    is_active, settings, device = encoder.is_active[:, None], layer.synapse.settings, encoder.knots.device
    if tuned_margins is None:
        return is_active * layer.thresholds.float() / is_active.sum().clamp(min=1)
    times = compute_step_times(settings, device)[tuned_step : tuned_step + 2, None, None]
    arrivals = compute_arrival_times(encoder.pool_spikes, compute_delay_times(settings, device))
    responses = spike_response((times - arrivals[:, None]).float(), settings.tau).mean(1)
    drives = tabulate_drives(layer.synapse.weights.float(), responses[:, :, None])[:, :, 0]
    levels, (low, high) = torch.arange(LEVELS, device=device), encoder.limits.T[..., None]
    is_outside = (levels < low) | (levels > high)
    return is_active * (drives - tuned_margins.mean(2)).masked_fill(is_outside[..., None], -torch.inf).amax(1)


def append_silent_level(margins: Margins, entries: Float[Tensor, "features steps neurons"]) -> Tensor:
    """The table with `entries` at index `LEVELS`."""
    return torch.cat([margins, entries[:, None].to(margins.dtype)], 1)


def extend_tuned_margins(encoder: PopulationEncoder, layer: SpikingLayer, margins: Margins, step: int) -> Tensor:
    """With a silent pool, the tuned neuron has only that pool's fraction of the clock, centred on mid-step."""
    clock = layer.clock.compute_potential(layer.synapse.settings, margins.device)[step : step + 2]
    fractions = encoder.is_active / encoder.is_active.sum().clamp(min=1)
    entries = (fractions[:, None] * (clock - clock.mean()))[..., None]
    return append_silent_level(margins, entries.where(encoder.is_active[:, None, None], margins[:, 0]))


def mark_silent_levels(levels: Tensor, is_missing: MissingMask) -> Tensor:
    """Indices into a table with a silent level."""
    return levels.int().masked_fill_(is_missing, LEVELS)

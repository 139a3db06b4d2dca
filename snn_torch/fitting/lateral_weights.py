"""The Hebbian weights between hidden neurons, and the delays of isolated ones."""

import math
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn.learning import AveragingRule, EncodedBatch
from snn_torch.nn.tuning import CLOCK_RISE

_COINCIDENT_SPIKES = 10  # a row's first spikes, which count as firing together
_MIN_NEIGHBOUR_ROWS = 20  # a smaller group of rows is an outlier


class _Window(NamedTuple):
    decay: float  # each spike's weight relative to the previous one
    lateness_exponent: float  # the power by which its weight also falls with its lateness
    has_uniform_volume: bool  # whether a row in a sparse region adds as much volume as one in a dense region


# The first bridges random gaps within a cluster, and the second detects a real gap between two thin clusters.
_WINDOWS = (_Window(0.6, 0.0, has_uniform_volume=False), _Window(0.8, 3.0, has_uniform_volume=True))


class LateralWeights(NamedTuple):
    weights: Float[np.ndarray, "windows neurons neurons"]
    volumes: Float[np.ndarray, "windows neurons"]  # the rows that a neuron represents
    winners: Int64[Tensor, "rows"]


def learn_lateral_weights(table: Kernel, batch: EncodedBatch) -> LateralWeights:
    """Hebb's rule between the neurons that fire early for one row.

    A row adds 1 in total, or less if its spikes are late. So noise, where neurons are sparse, links clusters weakly.
    """
    from snn_torch.kernels.graph_cut import add_pair_products  # it imports Numba, which is slow

    neuron_count = table.neuron_count
    spike_count = min(_COINCIDENT_SPIKES, neuron_count)
    crossings, first_neurons = table.find_first_spikes(batch.levels, spike_count)
    lateness = (crossings - batch.earliest[:, None]).clamp(min=0).cpu().double() + 1e-9
    sparseness = lateness[:, :6].mean(1)
    density = (sparseness.median() / sparseness).clamp(max=1).numpy()
    lateness += lateness[:, :2][:, -1].median()
    neurons, ratios = first_neurons.cpu().numpy(), lateness[:, :1] / lateness
    weights, volumes = np.zeros((len(_WINDOWS), neuron_count, neuron_count)), np.empty((len(_WINDOWS), neuron_count))
    for weight, volume, window in zip(weights, volumes, _WINDOWS, strict=True):
        activity = window.decay ** torch.arange(spike_count) * ratios**window.lateness_exponent
        activity /= activity.sum(1, keepdim=True)
        add_pair_products(neurons, activity.numpy(), density, weight)
        row_volumes = activity.numpy() * (1 if window.has_uniform_volume else density[:, None])
        volume[:] = np.bincount(neurons.ravel(), row_volumes.ravel(), neuron_count)
    return LateralWeights(weights, volumes, first_neurons[:, 0])


def compute_isolation_delays(
    rule: AveragingRule, neurons: NeuronHistograms, assemblies: Tensor, row_count: int
) -> Float[Tensor, "neurons"]:
    """Each neuron's mean lateness for its nearest few of `row_count` rows. Its threshold adds this to its spikes.

    A few outliers have a neuron to themselves, and would otherwise seem as typical as any row.
    """
    table = rule.build_table(neurons.histograms)
    separation = rule.compute_separation(neurons.histograms, table)[0]
    deficits = rule.tuned_margins.mean(2)[..., 0] - table.margins.mean(2).movedim(2, 0)
    within_neuron = (neurons.histograms * deficits).sum((1, 2)).double() / CLOCK_RISE
    between_neurons = torch.from_numpy(separation).to(within_neuron.device)
    lateness, nearest = (between_neurons.nan_to_num(posinf=0) + within_neuron).sort(1)
    mass = (neurons.mass.double() * (row_count / neurons.mass.sum()))[nearest]
    neighbour_count = min(max(_MIN_NEIGHBOUR_ROWS, math.sqrt(row_count)), row_count / 4)
    counted_mass = (neighbour_count - mass.cumsum(1) + mass).clamp(min=0).minimum(mass)
    delays = ((counted_mass * lateness).sum(1) / neighbour_count).clamp(min=0)
    # A delay must not let another assembly win a neuron's rows, which could remove its whole cluster.
    max_differences = (between_neurons / 2).masked_fill(assemblies[:, None] == assemblies, torch.inf)
    while not torch.equal(lowered := delays.minimum((delays + max_differences).amin(1)), delays):
        delays = lowered
    return delays.float()

"""`partial_fit` under the averaging rule."""

import math

import numpy as np
import torch
from torch import Tensor

from snn_torch.fitting.finalisation import NeuronReadout
from snn_torch.fitting.lateral_weights import compute_isolation_delays
from snn_torch.fitting.model_selection import find_cheapest_pair
from snn_torch.fitting.range_growth import grow_ranges
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.model import ClusterSums, Model
from snn_torch.nn import AveragingRule, PopulationEncoder
from snn_torch.nn.learning import EncodedBatch
from snn_torch.seeding import select_next_seed
from snn_torch.settings import Averaging
from snn_torch.shapes import Patterns

_BATCH_SIZE = 1 << 16


def update_model(model: Model, x: Patterns) -> Model:
    """Move each winner towards the mean of all the rows that it has ever won. Clusters keep their numbers."""
    config, neurons, sums, assemblies = model.config, model.neurons, model.sums, model.network.assemblies
    assert isinstance(config.learning, Averaging) and neurons is not None
    encoder, rng = model.network.encoder, np.random.default_rng([model.seed, int(sums.row_counts.sum())])
    has_fixed_terms = bool(config.terms) and (config.describes_raw_fields or config.scale == "shared")
    if config.feature_range is None and encoder.space is None and not has_fixed_terms and model.context is None:
        encoder, neurons = grow_ranges(encoder, neurons, x, config.scale == "shared")
        if config.terms and not encoder.terms:
            encoder = PopulationEncoder(encoder.scale, encoder.settings, config.terms)
    rule = AveragingRule(encoder, config.learning, config.synapses)
    max_neuron_count = len(neurons.mass) if config.n_clusters == "auto" else config.max_cluster_count
    batch_count = math.ceil(len(x) / _BATCH_SIZE)
    for index in range(batch_count):
        rows = x[index::batch_count].to(neurons.mass.device)
        batch, delays = rule.encode_values(rows), None
        if assemblies is None:
            neurons, sums = _allocate_neurons(rule, neurons, sums, batch, max_neuron_count, rng)
        neurons = rule.update(neurons, rule.compete(neurons.histograms, batch)[0], keep=1.0)
        if assemblies is not None and config.head.kind == "possibilistic":
            row_count = min(round(float(neurons.mass.sum())), config.auto_sample_size)
            delays = compute_isolation_delays(rule, neurons, assemblies, row_count)
        readout = NeuronReadout(rule, neurons, config.head, assemblies, delays)
        sums = sums.add_sums(readout.sum_clusters(rows, batch.levels))
    return model._replace(**readout.build_clusters(sums, rows, keep_order=True)._asdict())


def _allocate_neurons(
    rule: AveragingRule,
    neurons: NeuronHistograms,
    sums: ClusterSums,
    batch: EncodedBatch,
    max_neuron_count: int,
    rng: np.random.Generator,
) -> tuple[NeuronHistograms, ClusterSums]:
    """Give each new class an unused neuron, or merge two to free one if that lowers the total lateness.

    Without this, rows sorted by class would leave every neuron in the first class.
    """
    for _ in range(max_neuron_count):
        lateness = rule.compute_lateness(neurons.histograms, batch).amin(1)[None]
        row, new_lateness = select_next_seed(rule, batch, lateness, max_neuron_count, rng)
        saving = (lateness - new_lateness).sum(dtype=torch.float64)
        new_neuron = rule.initialise_histograms(batch.levels[row])
        if len(neurons.mass) < max_neuron_count and saving > 0:
            neurons = NeuronHistograms(*map(torch.cat, zip(neurons, new_neuron, strict=True)))
            sums = ClusterSums(*(torch.cat([tensor, torch.zeros_like(tensor[:1])]) for tensor in sums))
            continue
        separation = rule.compute_separation(neurons.histograms)[0]
        *pair, cost = find_cheapest_pair(separation, neurons.mass.double().cpu().numpy())
        if saving <= cost:
            break
        kept, freed = pair if neurons.mass[pair[0]] >= neurons.mass[pair[1]] else pair[::-1]
        totals = _merge_rows(neurons.histograms * neurons.mass[:, None, None], kept, freed, new_neuron.histograms[0])
        mass = _merge_rows(neurons.mass, kept, freed, 1.0)
        neurons = NeuronHistograms(totals / mass[:, None, None], mass)
        sums = ClusterSums(*(_merge_rows(tensor, kept, freed, 0.0) for tensor in sums))
    return neurons, sums


def _merge_rows(totals: Tensor, kept: int, freed: int, replacement: Tensor | float) -> Tensor:
    totals = totals.clone()
    totals[kept] += totals[freed]
    totals[freed] = replacement
    return totals

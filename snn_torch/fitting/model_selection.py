"""The number of compact clusters: one hidden layer is merged step by step, and each count gets a score."""

import numpy as np
import torch

from snn_torch.functional.firing import lateness
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn.learning import AveragingRule, EncodedBatch
from snn_torch.seeding import seed_hidden_layer
from snn_torch.settings import MAX_AUTO_CLUSTERS

_HIDDEN_NEURON_COUNT = 128
_MIN_ROWS_PER_NEURON = 4  # neurons with one row each would score perfectly
_EPOCH_COUNT = 3


def score_cluster_counts(
    rule: AveragingRule, batch: EncodedBatch, rng: np.random.Generator, max_count: int = MAX_AUTO_CLUSTERS
) -> dict[int, float]:
    """For each count from 2, the mean over rows of 1 - lowest lateness / second lowest."""
    neuron_count = min(_HIDDEN_NEURON_COUNT, max(2, len(batch.levels) // _MIN_ROWS_PER_NEURON))
    neurons = seed_hidden_layer(rule, batch.levels, neuron_count, rng)
    for _ in range(_EPOCH_COUNT):
        neurons = _run_epoch(rule, neurons, batch)
    histograms, mass = (tensor[neurons.mass > 0] for tensor in neurons)
    separation, sizes = rule.compute_separation(histograms)[0], mass.double().cpu().numpy()
    groups, scores = np.arange(len(sizes)), {}
    for count in range(len(sizes), 1, -1):
        if count <= max_count:
            members = torch.from_numpy(np.unique(groups, return_inverse=True)[1]).to(mass.device)
            totals = histograms.new_zeros(count, *histograms.shape[1:])
            totals.index_add_(0, members, histograms * mass[:, None, None])
            merged = NeuronHistograms(totals / totals[:, :1].sum(2, keepdim=True), mass.new_zeros(count))
            table = rule.build_table(_run_epoch(rule, merged, batch).histograms)
            lowest, second = lateness(table.find_first_spikes(batch.levels, 2)[0], batch.earliest[:, None]).T
            scores[count] = 1 - float((lowest / second).nan_to_num(1).mean(dtype=torch.float64))
        kept, removed = _merge_cheapest_pair(separation, sizes)
        groups[groups == removed] = kept
    return dict(sorted(scores.items())) or {1: 1.0}


def find_cheapest_pair(separation: np.ndarray, sizes: np.ndarray) -> tuple[int, int, float]:
    """The two neurons whose merging adds the least total lateness, and that lateness."""
    costs = separation / (1 / sizes[:, None] + 1 / sizes)
    first, second = divmod(int(costs.argmin()), len(sizes))
    return first, second, float(costs[first, second])


def _run_epoch(rule: AveragingRule, neurons: NeuronHistograms, batch: EncodedBatch) -> NeuronHistograms:
    return rule.update(neurons, rule.compete(neurons.histograms, batch)[0], keep=0.0)


def _merge_cheapest_pair(separation: np.ndarray, sizes: np.ndarray) -> tuple[int, int]:
    """In place. Returns the neuron that is kept, and the one that is removed."""
    kept, removed, _ = find_cheapest_pair(separation, sizes)
    weight = sizes[kept] / (sizes[kept] + sizes[removed])
    merged = weight * separation[kept] + (1 - weight) * separation[removed]
    separation[kept] = separation[:, kept] = merged - weight * (1 - weight) * separation[kept, removed]
    separation[removed] = separation[:, removed] = np.inf
    sizes[kept] += sizes[removed]
    return kept, removed

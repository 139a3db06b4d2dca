"""Many neurons that cover a table's rows, and the partitions of their lateral weights."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from snn_torch.fitting.lateral_weights import learn_lateral_weights
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn import PopulationEncoder
from snn_torch.nn.learning import AveragingRule, EncodedBatch
from snn_torch.seeding import seed_hidden_layer
from snn_torch.settings import TABLE_CODING, Averaging, Coding, FitConfig
from snn_torch.shapes import Levels

EPOCH_COUNT = 4  # hidden neurons need only cover the rows, and not converge
HIDDEN_NEURON_COUNT = 768  # or 4 per cluster if that is more, and at most 2 per 3 rows
MAX_SHAPED_CLUSTERS = 64  # for more, the layer has too few neurons per cluster to resolve shapes
_MIN_LINK_WEIGHT = 1e-3  # in rows
_MAX_HIDDEN_POOLS = 1 << 16  # neurons x features; wider data gets fewer neurons


def count_hidden_neurons(config: FitConfig, row_count: int, feature_count: int) -> int:
    neuron_count = max(min(HIDDEN_NEURON_COUNT, _MAX_HIDDEN_POOLS // feature_count), 4 * config.max_cluster_count)
    return max(min(neuron_count, 2 * row_count // 3), config.min_cluster_count)


def create_hidden_rule(encoder: PopulationEncoder, config: FitConfig) -> AveragingRule:
    """Hidden neurons only compare nearby rows, which narrow fields resolve better than a table's wide ones."""
    assert isinstance(config.learning, Averaging)
    if encoder.settings == TABLE_CODING:
        encoder = PopulationEncoder(encoder.scale, Coding(), encoder.terms, encoder.space)
    return AveragingRule(encoder, config.learning, config.synapses)


class Partition(NamedTuple):
    assemblies: Int64[Tensor, "neurons"]
    cut: float  # the normalised cut per assembly


class HiddenLayer:
    """The neurons that win a row of `batch`. Their mass is their number of rows."""

    def __init__(self, rule: AveragingRule, neurons: NeuronHistograms, batch: EncodedBatch) -> None:
        from snn_torch.kernels.graph_cut import Graph  # it imports Numba, which is slow

        wins = rule.compete(neurons.histograms, batch)[0].wins
        self.rule, self.batch = rule, batch
        self.neurons = NeuronHistograms(neurons.histograms[wins > 0], wins[wins > 0].float())
        table = rule.build_table(self.neurons.histograms)
        lateral = learn_lateral_weights(table, batch)
        self.winners, self.separation = lateral.winners, rule.compute_separation(self.neurons.histograms, table)[0]
        self.graph = Graph(lateral.weights, lateral.volumes, self.separation)

    @classmethod
    def from_levels(
        cls,
        rule: AveragingRule,
        levels: Levels,
        neuron_count: int,
        rng: np.random.Generator,
        epoch_count: int = EPOCH_COUNT,
    ) -> Self:
        batch = rule.encode_levels(levels)
        neurons = seed_hidden_layer(rule, batch.levels, neuron_count, rng)
        for _ in range(epoch_count):
            neurons = rule.update(neurons, rule.compete(neurons.histograms, batch)[0], keep=0.0)
        return cls(rule, neurons, batch)

    def find_partition(self, count: int, hints: Sequence[Tensor] = ()) -> Partition:
        """The lowest cut into `count` assemblies. The search also starts from each of `hints`, which label the rows."""
        count = min(count, len(self.separation))
        groups, cut = self.graph.find_cut(count, [self._vote_labels(labels) for labels in hints])
        return Partition(torch.from_numpy(self._attach_fragments(groups)).to(self.winners.device), cut / count)

    def measure_cut(self, labels: Tensor, count: int) -> float:
        """The normalised cut per cluster of the partition that is closest to `labels`. A lost cluster adds 1."""
        clusters, groups = np.unique(self._vote_labels(labels), return_inverse=True)
        return (self.graph.compute_cut(groups, len(clusters)) + count - len(clusters)) / count

    def _attach_fragments(self, groups: np.ndarray) -> np.ndarray:
        """Move each part that has no link to the main part of its assembly to the nearest assembly.

        The cut does not depend on which assembly holds such a part, however far away that is.
        """
        roots, mass = self.graph.find_components(groups, _MIN_LINK_WEIGHT), self.neurons.mass.cpu().numpy()
        parts = [np.flatnonzero(roots == root) for root in np.unique(roots)]
        parts.sort(key=lambda part: mass[part].sum())
        main_parts = list({groups[part[0]]: part for part in parts}.values())
        if len(main_parts) == len(parts):
            return groups
        histograms, attached = self.neurons.histograms, np.concatenate(main_parts)
        means = (histograms * torch.arange(histograms.shape[2], device=histograms.device)).sum(2).cpu().double()
        for part in parts[::-1]:
            if part[0] not in attached:
                groups[part] = groups[attached[int(torch.cdist(means[part], means[attached]).amin(0).argmin())]]
                attached = np.concatenate([attached, part])
        return groups

    def _vote_labels(self, labels: Tensor) -> np.ndarray:
        """The most frequent label among each neuron's rows."""
        count, neuron_count = int(labels.max()) + 1, len(self.separation)
        votes = (self.winners * count + labels).bincount(minlength=neuron_count * count)
        return votes.view(-1, count).argmax(1).cpu().numpy()

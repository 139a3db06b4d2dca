"""From learnt neurons to ordered clusters: centres in the input's units, a calibrated head, and the network."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.functional.centres import compute_means, order_centres
from snn_torch.functional.firing import find_first_spike, lateness, reduce_assemblies
from snn_torch.functional.limits import clamp_levels
from snn_torch.functional.membership import spread_sums
from snn_torch.functional.ranges import Scale, clip_values
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.model import ClusterSums
from snn_torch.nn import AveragingRule, PopulationEncoder, SpikingNetwork
from snn_torch.nn.chunks import map_chunks
from snn_torch.nn.heads import create_head
from snn_torch.nn.tuning import CLOCK_RISE
from snn_torch.sampling.encoding import quantise_rows
from snn_torch.settings import Head
from snn_torch.settings.terms import get_categories
from snn_torch.shapes import LEVELS, Labels, Levels, Patterns, PerNeuron

Centres = Float[Tensor, "clusters features"]

_CHUNK_SIZE = 1 << 21  # crossings


class Clusters(NamedTuple):
    """The learnt fields of a `Model`."""

    network: SpikingNetwork
    centres: Centres
    neurons: NeuronHistograms | None
    sums: ClusterSums


class NeuronReadout:
    """The averaging rule's neurons as the final network will apply them, before that network is built.

    Neurons may be sorted into `assemblies`, and may have thresholds that add `delays`, in steps.
    """

    def __init__(
        self,
        rule: AveragingRule,
        neurons: NeuronHistograms,
        head: Head,
        assemblies: Tensor | None = None,
        delays: Tensor | None = None,
    ) -> None:
        self.neurons, self._rule, self._head, self._assemblies, self._delays = neurons, rule, head, assemblies, delays
        self._table = rule.build_table(neurons.histograms)
        self.limits = rule.limits(neurons.histograms, self._table)
        if delays is not None:
            self._table = rule.kernel_type(self._table.margins - CLOCK_RISE * rule.gain[:, None, None, None] * delays)

    def sum_clusters(self, x: Patterns, levels: Levels, weight: float = 1.0) -> ClusterSums:
        return sum_clusters(x, self._compute_distances(levels), self._rule.encoder, self._head, weight)

    def build_clusters(self, sums: ClusterSums, x: Patterns, keep_order: bool = False) -> Clusters:
        order, centres, sums = sort_clusters(
            self._compute_distances, self._rule.encoder, sums, x, self._head, keep_order, self._find_modes()
        )
        neuron_order, assemblies = order, None
        if self._assemblies is not None:
            assemblies, neuron_order = (order[:, None] == self._assemblies).nonzero().T.contiguous()
        neurons = self.neurons.select_neurons(neuron_order)
        network = self._rule.network(neurons.histograms, create_head(self._head, sums.spread_sums.T), self.limits)
        if self._delays is not None:
            network.layer.thresholds += CLOCK_RISE * self._delays[neuron_order]
        network.assemblies = assemblies
        return Clusters(network, centres, neurons, sums)

    def _find_modes(self) -> dict[int, Tensor]:
        """For each categorical feature, the code that each cluster has learnt most often."""
        encoder, (histograms, mass), modes = self._rule.encoder, self.neurons, {}
        for feature, names in get_categories(encoder.terms).items():
            counts = histograms[:, feature] * mass[:, None]
            if self._assemblies is not None:
                counts = counts.new_zeros(int(self._assemblies.max()) + 1, LEVELS).index_add(
                    0, self._assemblies, counts
                )
            modes[feature] = (counts.argmax(1).double() * (len(names) - 1) / (LEVELS - 1)).round()
        return modes

    def _compute_distances(self, levels: Levels) -> PerNeuron:
        """Lateness for a possibilistic head. Other heads need only the order, which crossings give."""
        levels = clamp_levels(levels, self.limits)
        crossings = map_chunks(
            lambda chunk: reduce_assemblies(self._table.compute_crossings(chunk), self._assemblies),
            levels,
            1 + _CHUNK_SIZE // len(self.neurons.mass),
        )
        if self._head.kind != "possibilistic":
            return crossings
        return lateness(crossings, self._rule.encode_levels(levels).earliest[:, None])


def sum_clusters(
    x: Patterns, distances: PerNeuron, encoder: PopulationEncoder, head: Head, weight: float = 1.0
) -> ClusterSums:
    """Each row counts `weight` times."""
    row_counts, value_sums = choose_kernel(x.device).sum_clusters(x, distances, encoder.ranges)
    spreads = row_counts.new_zeros(len(row_counts), 2)
    if head.kind == "possibilistic":
        spreads = spread_sums(distances, head.fuzzifier).T
    return ClusterSums(row_counts * weight, value_sums * weight, spreads * weight)


def sort_clusters(
    compute_distances: Callable[[Levels], PerNeuron],
    encoder: PopulationEncoder,
    sums: ClusterSums,
    x: Patterns,
    head: Head,
    keep_order: bool = False,
    modes: dict[int, Tensor] | None = None,
) -> tuple[Int64[Tensor, "clusters"], Centres, ClusterSums]:
    """The indices, centres and sums of the non-empty clusters, in the order of their centres unless `keep_order`."""

    def assign_points(points: Patterns) -> Labels:
        distances = compute_distances(quantise_rows(encoder, points))
        winners = find_first_spike(distances)
        if head.kind != "possibilistic":
            return winners
        most_typical = create_head(head, sums.spread_sums.T)(distances).argmax(1)  # may be a broad, farther cluster
        return winners.where(most_typical == winners, -1)

    means = compute_means(sums.value_sums, sums.row_counts, encoder.ranges)
    for feature, codes in (modes or {}).items():
        means[:, feature] = codes
    centres = _choose_centres(assign_points, means, x, encoder.ranges)
    order = (
        torch.arange(len(centres), device=centres.device)
        if keep_order
        else order_centres(centres, sums.row_counts, encoder.ranges)
    )
    order = order[sums.row_counts[order] > 0]
    return order, centres[order], ClusterSums(*(tensor[order] for tensor in sums))


def _choose_centres(assign_points: Callable[[Patterns], Labels], means: Centres, x: Patterns, ranges: Scale) -> Centres:
    """Each cluster's mean; or if that belongs to another cluster, as a ring's does, its row nearest to the mean."""
    misassigned = [cluster for cluster, label in enumerate(assign_points(means).tolist()) if label != cluster]
    if misassigned:
        rows = clip_values(x, ranges)
        labels = assign_points(rows)
        for cluster in misassigned:
            if len(members := rows[labels == cluster]):
                means[cluster] = members[((members - means[cluster]) * ranges.slopes[:, 0]).square().sum(1).argmin()]
    return means

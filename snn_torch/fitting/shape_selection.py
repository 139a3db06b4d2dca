"""`binding="auto"`: the simplest of round, elliptical and bound clusters that the data supports."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from snn_torch.fitting.assembly_counts import score_assembly_counts
from snn_torch.fitting.averaging import AveragingLearner
from snn_torch.fitting.binding import read_out_assemblies
from snn_torch.fitting.elliptical import (
    Ellipses,
    EllipticalRule,
    compute_activity,
    compute_products,
    count_parameters,
    encode_labels,
)
from snn_torch.fitting.finalisation import Clusters, NeuronReadout
from snn_torch.fitting.hidden_layer import (
    MAX_SHAPED_CLUSTERS,
    HiddenLayer,
    Partition,
    count_hidden_neurons,
    create_hidden_rule,
)
from snn_torch.fitting.merging import learn_groups
from snn_torch.fitting.projection import learn_basis, project_sample
from snn_torch.fitting.relocation import relocate_neurons
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.model import Model
from snn_torch.nn import AveragingRule
from snn_torch.sampling.encoding import EncodedSample
from snn_torch.settings import Averaging
from snn_torch.shapes import LEVELS

RowLabels = Int64[Tensor, "rows"]

_MIN_ROWS_PER_CLUSTER = 16  # with fewer, a hidden layer cannot resolve shapes
_MAX_ELLIPTICAL_POOLS = 320  # clusters x components
_BORDER_WIDTH = 0.15  # the runner-up's extra lateness, as a fraction of the two neurons' separation
_MAX_BORDER_FRACTION = 0.001  # of a cluster's rows, if its borders lie in gaps
_SMALL_TABLE_ROWS, _SMALL_TABLE_LAYERS = 500, 3  # such a table needs no probe
_PROBE_ROWS, _PROBE_NEURONS, _PROBE_EPOCHS = 2048, 128, 2
_PROBE_DISAGREEMENT = 0.12  # up to this, the probe confirms one neuron per cluster
# By these factors assemblies must lower the cut, in the probe and in the hidden layer: with up to 3 components, and
# with more, where a search finds a lower cut by chance more easily.
_PROBE_CUT_RATIOS, _BINDING_CUT_RATIOS = (1.2, 1.4), (1.6, 3.0)
_GAUSSIAN_CUT_RATIO = 4.0  # replaces the latter against Gaussian clusters with similar labels
_OVERLAP_CUT = 0.1  # above this cut per cluster, lateral weights show no gaps
_MIN_KURTOSIS = 0.78  # relative to a Gaussian's; a filled shape has 0.7, and a ring 0.5
_MIN_GAIN = 0.03  # in log-likelihood per row, beyond what the norm matrices' parameters explain
_MAX_DISAGREEMENT = 0.005  # between partitions that count as equal
_MAX_PROJECTION_DISAGREEMENT = 0.1  # between the round clusters and their projection on the basis


class EllipticalFit(NamedTuple):
    ellipses: Ellipses
    labels: RowLabels  # of the probe rows
    log_likelihood: float
    kurtosis: float

    def resembles_labels(self, labels: RowLabels) -> bool:
        """Whether its clusters are Gaussian, and differ from `labels` only as overlapping ones would."""
        return abs(self.kurtosis - 1) < 0.12 and _measure_disagreement(self.labels, labels) < 0.16

    def matches_labels(self, labels: RowLabels) -> bool:
        """Whether it is both a plausible model of the rows and the same partition as `labels`."""
        return self.kurtosis > _MIN_KURTOSIS and _measure_disagreement(self.labels, labels) < 2 * _MAX_DISAGREEMENT


class SelectingLearner(AveragingLearner):
    """The epochs learn round clusters. Once they have finished, `build_model` tests the other shapes against those."""

    def build_model(self) -> Model:
        model = super().build_model()
        count, row_count = model.cluster_count, len(self.sample.subset_levels)
        if not (self.is_finished and 1 < count <= min(MAX_SHAPED_CLUSTERS, row_count // _MIN_ROWS_PER_CLUSTER)):
            return model
        assert model.neurons is not None
        clusters = self._select_clusters(model.neurons)
        return model._replace(**clusters._asdict()) if clusters and len(clusters.centres) == count else model

    def _select_clusters(self, neurons: NeuronHistograms) -> Clusters | None:
        """None keeps the learnt neurons."""
        rule, levels = self.exact_rule, self.sample.subset_levels
        labels, has_gaps = _label_rows(rule, neurons, levels)
        if has_gaps:
            return None
        if (moved := relocate_neurons(rule, neurons, levels, labels)) is neurons:
            return self._test_shapes(labels, len(neurons.mass))
        labels, has_gaps = _label_rows(rule, moved, levels)
        return (None if has_gaps else self._test_shapes(labels, len(moved.mass))) or self._build_round_clusters(moved)

    def _test_shapes(self, labels: RowLabels, count: int) -> Clusters | None:
        """None keeps the round `labels`. Each test runs only if the cheaper ones before it were not conclusive."""
        levels = self.sample.subset_levels
        rows = _draw_probe_rows(labels, np.random.default_rng([self.sample.seed, *b"probe"]))
        candidates = _Candidates(self, rows, count)
        elliptical = candidates.fit_ellipses(labels[rows])
        if len(levels) <= _SMALL_TABLE_ROWS or not candidates.is_confirmed_by_probe(labels[rows], elliptical):
            hints = [labels, candidates.label_rows(elliptical.ellipses)] if elliptical else [labels]
            hidden, partition = self._find_partition(count, hints)
            bound_labels = partition.assemblies[hidden.winners]
            restarted = candidates.fit_ellipses(bound_labels[rows])
            unbound_cut = min(hidden.measure_cut(hint, count) for hint in hints)
            min_ratio = _BINDING_CUT_RATIOS[candidates.is_wide]
            if elliptical and elliptical.resembles_labels(bound_labels[rows]):
                min_ratio = _GAUSSIAN_CUT_RATIO
            if partition.cut < min(_OVERLAP_CUT, unbound_cut / min_ratio):
                if not (restarted and restarted.matches_labels(bound_labels[rows])):
                    return self._convert_to_round(bound_labels, count) or self._bind_neurons(hidden, partition)
                return self._build_unbound_clusters(candidates, restarted)
            if restarted and elliptical and restarted.log_likelihood > elliptical.log_likelihood + _MIN_GAIN / 2:
                elliptical = restarted
        if elliptical and candidates.needs_norm_matrices(labels[rows], elliptical):
            return self._build_unbound_clusters(candidates, elliptical)
        return None

    def _find_partition(self, count: int, hints: list[RowLabels]) -> tuple[HiddenLayer, Partition]:
        """On a small table a cut can be low by chance. If it contradicts the `hints`, further layers also judge it."""
        layers = [self._hidden_layer]
        partitions = [layers[0].find_partition(count, hints)]
        labels = partitions[0].assemblies[layers[0].winners]
        disagreement = min(_measure_disagreement(hint, labels) for hint in hints)
        if len(labels) > _SMALL_TABLE_ROWS or disagreement < 2 * _MAX_DISAGREEMENT:
            return layers[0], partitions[0]
        layers += [self._learn_hidden_layer(index) for index in range(1, _SMALL_TABLE_LAYERS)]
        partitions += [layer.find_partition(count, hints) for layer in layers[1:]]

        def measure_cuts(pair: tuple[HiddenLayer, Partition]) -> float:
            return math.prod(layer.measure_cut(pair[1].assemblies[pair[0].winners], count) for layer in layers)

        return min(zip(layers, partitions, strict=True), key=measure_cuts)

    def _build_unbound_clusters(self, candidates: "_Candidates", elliptical: EllipticalFit) -> Clusters:
        rows, ellipses = self.sample.subset_rows, elliptical.ellipses
        round_clusters = self._convert_to_round(candidates.label_rows(ellipses), len(ellipses.mass))
        return round_clusters or candidates.rule.build_clusters(ellipses, rows, self.sample.row_count / len(rows))

    def _score_counts(self) -> dict[int, float]:
        assert isinstance(self.config.learning, Averaging)
        rule = AveragingRule(self.projected_sample.encoder, self.config.learning, self.config.synapses)
        return score_assembly_counts(self._hidden_layer, rule, self._create_rng("count"))

    def _initialise_neurons(self, rng: np.random.Generator) -> None:
        for name in ("basis", "projected_sample", "_hidden_layer"):  # after a move to another device
            vars(self).pop(name, None)
        super()._initialise_neurons(rng)

    @cached_property
    def basis(self) -> Tensor:
        return learn_basis(self.sample)

    @cached_property
    def projected_sample(self) -> EncodedSample:
        return project_sample(self.sample._replace(levels=self.sample.subset_levels), self.config, self.basis)

    @cached_property
    def _hidden_layer(self) -> HiddenLayer:
        return self._learn_hidden_layer(0)

    def _learn_hidden_layer(self, index: int) -> HiddenLayer:
        sample, rng = self.projected_sample, np.random.default_rng([self.sample.seed, *b"hidden", index])
        neuron_count = count_hidden_neurons(self.config, *sample.levels.shape)
        return HiddenLayer.from_levels(
            create_hidden_rule(sample.encoder, self.config), sample.levels, neuron_count, rng
        )

    def _convert_to_round(self, labels: RowLabels, count: int) -> Clusters | None:
        """Round clusters with these labels, if there are such."""
        levels = self.sample.subset_levels
        neurons = learn_groups(levels, labels, count)
        if not neurons.mass.all():
            return None
        # Neurons that have learnt only the means decide, because a broad neuron can also win a ring around another.
        means = (neurons.histograms * torch.arange(LEVELS, device=levels.device)).sum(2).round().byte()
        table = self.exact_rule.build_table(self.exact_rule.initialise_histograms(means).histograms)
        errors = labels[table.find_first_spikes(levels, 1)[1][:, 0] != labels]
        if (
            len(errors) > _MAX_DISAGREEMENT * len(labels)
            or (errors.bincount(minlength=count) > neurons.mass / 20).any()
        ):
            return None
        return self._build_round_clusters(neurons)

    def _build_round_clusters(self, neurons: NeuronHistograms) -> Clusters:
        readout = NeuronReadout(self.exact_rule, neurons, self.config.head)
        sums = self._sum_clusters(readout)
        readout.neurons = neurons._replace(mass=sums.row_counts.float())
        return readout.build_clusters(sums, self.sample.subset_rows)

    def _bind_neurons(self, hidden: HiddenLayer, partition: Partition) -> Clusters:
        sample = self.projected_sample
        readout = read_out_assemblies(sample, self.config, hidden, partition.assemblies)
        sums = readout.sum_clusters(sample.subset_rows, sample.levels, sample.row_count / len(sample.levels))
        return readout.build_clusters(sums, sample.subset_rows)


class _Candidates:
    """The cheap tests, on the probe `rows`."""

    def __init__(self, learner: SelectingLearner, rows: Tensor, count: int) -> None:
        self._learner, self._rows, self._count = learner, rows, count
        self._levels = learner.sample.subset_levels.index_select(0, rows)
        self._points = self._levels.double() @ learner.basis
        self.is_wide = learner.basis.shape[1] > 3

    @cached_property
    def rule(self) -> EllipticalRule:
        return EllipticalRule(self._learner.config, self._learner.sample.encoder.scale, self._learner.basis)

    def fit_ellipses(self, labels: RowLabels) -> EllipticalFit | None:
        """None where they do not apply. Their pools cannot measure how far an outlier is, which typicality needs."""
        component_count = self._points.shape[1]
        is_possibilistic = self._learner.config.head.kind == "possibilistic"
        if is_possibilistic or not 1 < component_count <= _MAX_ELLIPTICAL_POOLS // self._count:
            return None
        ellipses, lateness = self.rule.learn_ellipses(self._points, labels, self._count)
        first_lateness, winners = lateness.min(0)
        squares = first_lateness - ellipses.compute_axes()[1][winners]
        kurtosis = squares.square().mean() / squares.mean() ** 2 / (1 + 2 / component_count)
        return EllipticalFit(ellipses, winners, compute_activity(lateness)[1], float(kurtosis))

    def label_rows(self, ellipses: Ellipses) -> RowLabels:
        """Of the whole subset."""
        points = self._learner.sample.subset_levels.double() @ self._learner.basis
        return self.rule.compute_lateness(ellipses, points).min(0).indices

    def is_confirmed_by_probe(self, labels: RowLabels, elliptical: EllipticalFit | None) -> bool:
        """Whether a small hidden layer finds the same clusters, or finds that they overlap too much for binding."""
        sample, config, levels = self._learner.sample, self._learner.config, self._levels
        sample = project_sample(sample._replace(levels=levels, subset_levels=levels), config, self._learner.basis)
        hints = [labels, elliptical.labels] if elliptical else [labels]
        neuron_count = min(max(_PROBE_NEURONS, 3 * self._count), len(labels) // 2)
        rule, rng = create_hidden_rule(sample.encoder, config), np.random.default_rng([sample.seed, *b"probe layer"])
        probe = HiddenLayer.from_levels(rule, sample.levels, neuron_count, rng, _PROBE_EPOCHS)
        partition = probe.find_partition(self._count, hints)
        if (
            min(probe.measure_cut(hint, self._count) for hint in hints)
            > _PROBE_CUT_RATIOS[self.is_wide] * partition.cut
        ):
            return False
        if partition.cut > _OVERLAP_CUT and self.is_wide:
            return True
        bound_labels = partition.assemblies[probe.winners]
        if elliptical and elliptical.kurtosis < _MIN_KURTOSIS:  # the probe may be too coarse for thin shapes
            return False
        return max(_measure_disagreement(hint, bound_labels) for hint in hints) < _PROBE_DISAGREEMENT

    def needs_norm_matrices(self, labels: RowLabels, elliptical: EllipticalFit) -> bool:
        """Whether they raise the likelihood of the round `labels` by more than their parameters would by chance."""
        (row_count, component_count), count = self._points.shape, self._count
        spheres = Ellipses.from_activity(compute_products(self._points), encode_labels(labels, count))
        variance = spheres.mass @ spheres.covariances.diagonal(0, 1, 2).mean(1) / row_count
        covariances = torch.diag_embed(variance.expand(count, component_count))
        spheres = Ellipses(torch.ones_like(spheres.mass), spheres.means, covariances).regularise_covariances()
        lateness = self.rule.compute_lateness(spheres, self._points)
        is_projected = component_count < self._learner.sample.encoder.is_active.sum()
        if is_projected and _measure_disagreement(labels, lateness.min(0).indices) > _MAX_PROJECTION_DISAGREEMENT:
            return False  # the clusters differ outside the basis
        gain = elliptical.log_likelihood - compute_activity(lateness)[1]
        return gain > _MIN_GAIN + 1.5 * count_parameters(count, component_count) / row_count


def _label_rows(rule: AveragingRule, neurons: NeuronHistograms, levels: Tensor) -> tuple[RowLabels, bool]:
    """The winners, and whether hardly any row lies near a border between two of them."""
    table = rule.build_table(neurons.histograms)
    crossings, first_neurons = table.find_first_spikes(levels, 2)
    (labels, runners_up), count = first_neurons.T.contiguous(), len(neurons.mass)
    separation = crossings.new_tensor(rule.compute_separation(neurons.histograms, table)[0])
    is_near_border = crossings[:, 1] - crossings[:, 0] < _BORDER_WIDTH * separation.take(labels * count + runners_up)
    border_counts = labels[is_near_border].bincount(minlength=count)
    return labels, bool((border_counts <= _MAX_BORDER_FRACTION * labels.bincount(minlength=count)).all())


def _draw_probe_rows(labels: RowLabels, rng: np.random.Generator) -> Int64[Tensor, "drawn"]:
    """A uniform sample, except that it keeps some rows of even the smallest cluster."""
    odds = (_MIN_ROWS_PER_CLUSTER / labels.bincount()).clamp(min=_PROBE_ROWS / len(labels))
    return (torch.from_numpy(rng.random(len(labels))).to(labels.device) < odds[labels]).nonzero()[:, 0]


def _measure_disagreement(first: RowLabels, second: RowLabels) -> float:
    """The fraction of rows outside the best match of their cluster, for the partition that matches worse."""
    count = int(max(first.max(), second.max())) + 1
    overlaps = (first * count + second).bincount(minlength=count**2).view(count, count)
    return 1 - int(min(overlaps.amax(0).sum(), overlaps.amax(1).sum())) / len(first)

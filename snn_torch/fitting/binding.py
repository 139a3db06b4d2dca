"""A fit with binding: a hidden layer learns by the averaging rule, and its lateral weights are cut into clusters."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from snn_torch.fitting.assembly_counts import score_assembly_counts
from snn_torch.fitting.averaging import AveragingLearner
from snn_torch.fitting.finalisation import NeuronReadout
from snn_torch.fitting.hidden_layer import EPOCH_COUNT, HiddenLayer, count_hidden_neurons, create_hidden_rule
from snn_torch.fitting.lateral_weights import compute_isolation_delays
from snn_torch.fitting.merging import merge_neurons
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.model import ClusterSums
from snn_torch.nn.learning import AveragingRule
from snn_torch.sampling.encoding import EncodedSample
from snn_torch.seeding import seed_hidden_layer
from snn_torch.settings import Averaging, FitConfig
from snn_torch.shapes import PerRestart


class BindingLearner(AveragingLearner):
    """One hidden layer, in which only winners learn. `neighbourhood` and `n_init` apply to the unbound network."""

    @classmethod
    def get_size(cls, config: FitConfig, row_count: int, feature_count: int) -> tuple[int, int]:
        return 1, count_hidden_neurons(config, row_count, feature_count)

    def _seed_neurons(self, rng: np.random.Generator) -> tuple[AveragingRule, NeuronHistograms, PerRestart]:
        self._unbound_labels: dict[int, Tensor] = {}  # by cluster count; TensorBoard builds a model in every epoch
        self._neighbourhood = replace(self._neighbourhood, kind="winner")
        rule, levels = create_hidden_rule(self.sample.encoder, self.config), self.sample.subset_levels
        _, neuron_count = self.get_size(self.config, *levels.shape)
        return rule, seed_hidden_layer(rule, levels, neuron_count, rng), rule.gain.new_zeros(1, 1)

    def _has_converged(self, lateness: np.ndarray, wins: np.ndarray, mass: int, active: list[int]) -> bool:
        return self.epoch + 1 >= EPOCH_COUNT

    def _revive_idle_neurons(self) -> None:
        """The readout drops them instead."""

    def _read_out_neurons(self) -> tuple[NeuronReadout, ClusterSums, dict[int, float] | None]:
        hidden, config = HiddenLayer(self.rule, self.neurons, self.subset_batch), self.config
        scores = (
            score_assembly_counts(hidden, self.exact_rule, self._create_rng("count"))
            if config.n_clusters == "auto"
            else None
        )
        count = min(max(scores, key=scores.__getitem__) if scores else config.min_cluster_count, len(hidden.separation))
        # Where clusters overlap, the lateral weights are noisy and the unbound network's borders are often better.
        partition = hidden.find_partition(count, [self._get_unbound_labels(count)])
        readout = read_out_assemblies(self.sample, config, hidden, partition.assemblies)
        return readout, self._sum_clusters(readout), scores

    def _get_unbound_labels(self, count: int) -> Tensor:
        if count not in self._unbound_labels:
            config = replace(self.config, n_clusters=count, binding=False, batch_size=None)
            learner = AveragingLearner(self.sample._replace(levels=self.sample.subset_levels), config)
            learner.run_epochs()
            table = self.exact_rule.build_table(learner.get_best_neurons().histograms)
            self._unbound_labels[count] = table.compute_crossings(self.sample.subset_levels).argmin(1)
        return self._unbound_labels[count]


def read_out_assemblies(
    sample: EncodedSample, config: FitConfig, hidden: HiddenLayer, assemblies: Tensor
) -> NeuronReadout:
    """The neurons that a bound model keeps. Typicality and spatial context need lateness, and so all the detail."""
    assert isinstance(config.learning, Averaging)
    rule, row_count = AveragingRule(sample.encoder, config.learning, config.synapses), len(hidden.winners)
    is_possibilistic = config.head.kind == "possibilistic"
    neurons, assemblies = merge_neurons(rule, hidden, assemblies, is_possibilistic or sample.context is not None)
    assemblies, order = assemblies.sort(stable=True)
    neurons = neurons._replace(mass=neurons.mass * (sample.row_count / row_count)).select_neurons(order)
    delays = compute_isolation_delays(rule, neurons, assemblies, row_count) if is_possibilistic else None
    return NeuronReadout(rule, neurons, config.head, assemblies, delays)

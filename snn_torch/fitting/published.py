"""A fit by the published rule: random weights, then epochs of competition, cooperation and adjustment."""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.fitting.batches import MAX_BATCH_SIZE, Batches
from snn_torch.fitting.finalisation import Clusters, sort_clusters, sum_clusters
from snn_torch.fitting.learner import DistributedContext, EpochSummary, Learner
from snn_torch.functional.hebbian import learning_rate, neighbourhood_width
from snn_torch.model import ClusterSums, Model
from snn_torch.nn import PopulationEncoder, PublishedRule
from snn_torch.nn.heads import create_head
from snn_torch.nn.learning import EncodedBatch
from snn_torch.nn.published import compute_width_unit
from snn_torch.sampling.encoding import quantise_rows
from snn_torch.settings import FitConfig, Head, Published
from snn_torch.shapes import Levels, Patterns, Weights

_AUTO_RATE = 0.15  # the fraction of max_weight by which a cluster of average size can move a weight in one epoch
_AUTO_BATCH_COUNT = 4


class PublishedLearner(Learner):
    MAX_POOL_COUNT = 1 << 13  # a table spans the whole simulation, so each takes about 500 kB
    weights: Weights
    _time_sums: Float[Tensor, "restarts"]

    @classmethod
    def get_size(cls, config: FitConfig, row_count: int, feature_count: int) -> tuple[int, int]:
        return 1 if config.n_init == "auto" else int(config.n_init), config.max_cluster_count

    def learn_batch(self, batch: EncodedBatch) -> None:
        self.weights, times, phi = _learn_batch(
            self.rule, self.weights, batch, self.config, self.epoch, self.restart_count, self.distributed
        )
        self._time_sums += self.distributed.all_reduce(self._sum_first_spikes(times))
        phi_sums = torch.stack([times.amin(2).isfinite().sum(0), phi.reshape_as(times).abs().sum((0, 2))])
        self._phi_sums += self.distributed.all_reduce(phi_sums)

    def end_epoch(self) -> EpochSummary:
        settings, mean_times = self.rule.settings, self._time_sums / self.batches.row_count
        widths = torch.full_like(mean_times, _compute_width(self.config, self.epoch))
        share = (1 - self._phi_sums[0] / self._phi_sums[1]).nan_to_num(0)
        summary = EpochSummary(learning_rate(settings, self.epoch), widths, mean_times, share)
        max_change = (self.weights - self._initial_weights).abs().max() / settings.max_weight
        self.converged = bool(max_change <= self.config.tol)
        self.epoch += 1
        self._start_epoch()
        return summary

    def build_model(self) -> Model:
        rule, head, rows = self.rule, self.config.head, self.sample.subset_rows
        times = rule.firing_times(self.weights, self.sample.subset_levels).unflatten(1, (self.restart_count, -1))
        best = int(self._sum_first_spikes(times).argmin())
        sums = sum_clusters(rows, times[:, best].square(), rule.encoder, head, self.sample.row_count / len(rows))
        weights = self.weights.unflatten(0, (self.restart_count, -1))[best]
        return self._assemble_model(_build_clusters(rule, weights, sums, rows, head))

    def _initialise_neurons(self, rng: np.random.Generator) -> None:
        encoder, levels = self.sample.encoder, self.sample.levels
        if not encoder.is_active.any():
            raise ValueError("every feature is constant, so under the published rule no neuron can fire")
        self.rule = _create_rule(encoder, self.config, len(levels))
        self.batches = _create_batches(self.rule, levels, self.config)
        self.weights = self.rule.random_weights(self.restart_count * self.config.max_cluster_count, rng)

    def _sum_first_spikes(self, times: Tensor) -> Float[Tensor, "restarts"]:
        """A silent row counts as firing at the end of the simulation."""
        synapses = self.config.synapses
        return times.amin(2).clamp(max=synapses.step * synapses.steps).sum(0, dtype=torch.float64)

    def _start_epoch(self) -> None:
        self._initial_weights = self.weights
        self._time_sums = self.weights.new_zeros(self.restart_count, dtype=torch.float64)
        self._phi_sums = self._time_sums.new_zeros(2, self.restart_count)  # of the winners, and of all neurons

    def _get_tensors(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    def _load_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.weights = tensors["weights"]


def update_model(model: Model, x: Patterns) -> Model:
    """One pass over new rows, with the rate and the neighbourhood of the model's last epoch."""
    config, sums, weights = model.config, model.sums, model.network.layer.synapse.weights
    previous_count = int(sums.row_counts.sum())
    rule = _create_rule(model.network.encoder, config, previous_count + len(x))
    batches = _create_batches(rule, quantise_rows(rule.encoder, x), config)
    for batch in batches.iterate_shuffled(np.random.default_rng([model.seed, previous_count])):
        weights, *_ = _learn_batch(rule, weights, batch, config, model.epoch_count)
    for chunk in x.split(MAX_BATCH_SIZE):
        rows = chunk.to(weights.device)
        distances = rule.firing_times(weights, quantise_rows(rule.encoder, rows)).square()
        sums = sums.add_sums(sum_clusters(rows, distances, rule.encoder, config.head))
    return model._replace(**_build_clusters(rule, weights, sums, rows, config.head)._asdict())


def _create_rule(encoder: PopulationEncoder, config: FitConfig, row_count: int) -> PublishedRule:
    settings = config.learning
    assert isinstance(settings, Published)
    rate = settings.rate or _AUTO_RATE * settings.max_weight * config.max_cluster_count / row_count
    return PublishedRule(encoder, replace(settings, rate=rate), config.synapses)


def _compute_width(config: FitConfig, epoch: int) -> float:
    """Rho, as a time."""
    assert isinstance(config.learning, Published)
    return config.synapses.tick * compute_width_unit(config.learning) * neighbourhood_width(config.neighbourhood, epoch)


def _create_batches(rule: PublishedRule, levels: Levels, config: FitConfig) -> Batches:
    return Batches(rule, levels, config.batch_size or min(math.ceil(len(levels) / _AUTO_BATCH_COUNT), MAX_BATCH_SIZE))


def _learn_batch(
    rule: PublishedRule,
    weights: Weights,
    batch: EncodedBatch,
    config: FitConfig,
    epoch: int,
    restart_count: int = 1,
    distributed: DistributedContext = DistributedContext(),
) -> tuple[Weights, Float[Tensor, "rows restarts neurons"], Tensor]:
    """The weights after a batch, and the firing times and the phi that they were learnt from."""
    levels = distributed.select_shard(batch).levels
    width = _compute_width(config, epoch)
    times = rule.compute_learning_times(weights, levels, width, restart_count)
    phi = rule.cooperate(times, width, config.neighbourhood.kind)
    change = distributed.all_reduce(rule.change(levels, times.flatten(1), phi))
    return rule.update(weights, change, learning_rate(rule.settings, epoch)), times, phi


def _build_clusters(rule: PublishedRule, weights: Weights, sums: ClusterSums, x: Patterns, head: Head) -> Clusters:
    if not sums.row_counts.any():
        raise ValueError(
            f"no neuron reaches the threshold, {rule.threshold:.4g}, for any row: lower it, or raise the first weights"
        )
    order, centres, sums = sort_clusters(
        lambda levels: rule.firing_times(weights, levels).square(), rule.encoder, sums, x, head
    )
    return Clusters(rule.network(weights[order], create_head(head, sums.spread_sums.T)), centres, None, sums)

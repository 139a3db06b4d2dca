"""A fit by the averaging rule: seeding, restarts, and the revival of idle neurons."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from snn_torch.fitting.batches import Batches
from snn_torch.fitting.finalisation import NeuronReadout
from snn_torch.fitting.learner import EpochSummary, Learner
from snn_torch.fitting.model_selection import score_cluster_counts
from snn_torch.fitting.refining import refine_on_exact_levels
from snn_torch.fitting.restart_pruning import are_histograms_equal, select_active_restarts
from snn_torch.functional.hebbian import MAX_FINAL_WIDTH, learning_rate, neighbourhood_width
from snn_torch.functional.limits import clamp_levels
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.interface import PHI_ONE, HebbianStatistics, tabulate_neighbourhood
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.model import ClusterSums, Model
from snn_torch.nn import AveragingRule
from snn_torch.nn.cell_pooling import MIN_CONTEXT_LATENESS
from snn_torch.nn.learning import EncodedBatch
from snn_torch.seeding import revive, seed
from snn_torch.settings import Averaging, FitConfig
from snn_torch.shapes import PerRestart

# A neighbourhood pulls neurons together, so a fit has converged only once it is narrow, or contributes little to the
# learning. With rounded rows the fraction may be larger, because the winners then learn the exact rows alone.
_MAX_NEIGHBOUR_FRACTION, _MAX_ROUNDED_NEIGHBOUR_FRACTION = 0.002, 0.2
_SMALL_TABLE_SIZE = 1 << 15  # values; up to it, more restarts cost little and stabilise the result
_MAX_REVIVAL_ROUNDS = 8  # a revived neuron can leave another idle


class AveragingLearner(Learner):
    """Epochs use `rule`, which may round the rows to fewer levels than `exact_rule`, which builds the model."""

    MAX_POOL_COUNT = 1 << 19  # each takes about 10 kB while learning
    lateness: np.ndarray  # the mean over each restart's winners, in the last epoch
    costs: np.ndarray  # the sum of its squares
    _epoch_sums: tuple[Tensor, ...] | None  # lateness and costs, wins, and mass

    @classmethod
    def get_size(cls, config: FitConfig, row_count: int, feature_count: int) -> tuple[int, int]:
        auto_count = 8 if row_count * feature_count <= _SMALL_TABLE_SIZE else 4
        return auto_count if config.n_init == "auto" else int(config.n_init), config.max_cluster_count

    def learn_batch(self, batch: EncodedBatch) -> None:
        shard, all_reduce = self.distributed.select_shard(batch), self.distributed.all_reduce
        statistics = self._table.collect_statistics(shard.levels, self._phi_table)
        lateness_sums = all_reduce(self.rule.kernel_type.sum_lateness(statistics.first_crossings, shard.earliest))
        if self.distributed.world_size > 1:
            counts, mass, wins, first_crossings = statistics
            statistics = HebbianStatistics(
                all_reduce(counts.long()), all_reduce(mass), all_reduce(wins), first_crossings
            )
        # Forgetting in proportion to the batch makes the rate a rate per epoch, at any batch size.
        keep = 1 - self._rate * len(batch.levels) / self.batches.row_count
        self._set_neurons(self.rule.update(self.neurons, statistics, keep))
        sums = lateness_sums, statistics.wins, statistics.mass
        self._epoch_sums = sums if self._epoch_sums is None else tuple(map(torch.add, self._epoch_sums, sums))

    def end_epoch(self) -> EpochSummary:
        assert self._epoch_sums is not None
        lateness_sums, wins, mass = (tensor.cpu().numpy() for tensor in self._epoch_sums)
        # Costs are rounded to float32, so that the order in which threads or processes summed them cannot matter.
        lateness, costs = lateness_sums[0] / self.batches.row_count, lateness_sums[1].astype(np.float32)
        share = 1 - PHI_ONE * self.batches.row_count / mass.reshape(self.restart_count, -1).sum(1)
        summary = EpochSummary(self._rate, *map(torch.from_numpy, (self._widths, lateness, share)))
        active = select_active_restarts(self.epoch, self.costs, costs, wins, self.neurons.histograms)
        self.converged = self._has_converged(lateness, wins, int(mass.sum()), active)
        if not wins.all():
            self._revive_idle_neurons()
        if len(active) < self.restart_count:
            self._set_neurons(self._select_restarts(active))
        self.lateness, self.costs, self.restart_count = lateness[active], costs[active], len(active)
        self.epoch += 1
        self._start_epoch()
        return summary

    def build_model(self) -> Model:
        readout, sums, count_scores = self._read_out_neurons()
        keep_order = self.sample.initial_levels is not None
        model = self._assemble_model(readout.build_clusters(sums, self.sample.subset_rows, keep_order))
        if (context := self.sample.context) is not None and model.neurons is not None:
            context = context._replace(lateness=self._measure_context_lateness(model.neurons))
        return model._replace(context=context, count_scores=count_scores)

    def get_best_neurons(self) -> NeuronHistograms:
        """Of the restart with the lowest cost in the last epoch. After rounded rows, they learn the exact ones."""
        best = int(self.costs.argmin())
        neurons = self._select_restarts([best]).expand_levels()
        if self.rule is self.exact_rule or not self.epoch:
            return neurons
        phi_table = self._phi_table._replace(bins_per_step=self._phi_table.bins_per_step[best, None])
        max_passes = 1 + self.converged * max(self.config.max_epochs - self.epoch, 0)
        return refine_on_exact_levels(
            self.exact_rule,
            neurons,
            self.sample.subset_levels,
            phi_table,
            max_passes,
            self.config.tol,
            self.lateness[best],
        )

    @cached_property
    def subset_batch(self) -> EncodedBatch:
        return self.rule.encode_levels(self.sample.subset_levels)

    def _initialise_neurons(self, rng: np.random.Generator) -> None:
        config, sample = self.config, self.sample
        assert isinstance(config.learning, Averaging)
        vars(self).pop("subset_batch", None)  # after a move to another device
        self.exact_rule = AveragingRule(sample.encoder, config.learning, config.synapses)
        self._neighbourhood = config.neighbourhood
        self._count_scores: dict[int, float] | None = None
        self.rule, neurons, lateness = self._seed_neurons(rng)
        self.batches = Batches(self.rule, sample.levels, config.batch_size)
        sums, squares = (
            self.rule.kernel_type.sum_lateness(lateness, lateness.new_zeros(lateness.shape[1])).cpu().numpy()
        )
        self.lateness, self.costs = sums / lateness.shape[1], squares.astype(np.float32)
        self._set_neurons(neurons)

    def _seed_neurons(self, rng: np.random.Generator) -> tuple[AveragingRule, NeuronHistograms, PerRestart]:
        rule, levels, cluster_count = self.exact_rule, self.sample.subset_levels, self.config.min_cluster_count
        if self.sample.initial_levels is not None:
            neurons = rule.initialise_histograms(self.sample.initial_levels.to(self.device))
            return rule, neurons, rule.compete(neurons.histograms, rule.encode_levels(levels))[1]
        if self.config.n_clusters == "auto":
            scores = self._score_counts()
            self._count_scores, cluster_count = scores, max(scores, key=scores.__getitem__)
        return seed(rule, levels, cluster_count, self.restart_count, rng, self._may_round_rows())

    def _score_counts(self) -> dict[int, float]:
        rule = self.exact_rule
        return score_cluster_counts(rule, rule.encode_levels(self.sample.subset_levels), self._create_rng("count"))

    def _may_round_rows(self) -> bool:
        config, sample = self.config, self.sample
        # Refining moves the neurons all the way to the subset, which would undo a low rate and forget other rows.
        is_refinable = config.learning.rate == 1 and len(sample.levels) == len(sample.subset_levels)
        if config.categories:  # rounding would merge adjacent codes
            return False
        # Rounding costs images and single features some quality, and their tables are small anyway.
        return is_refinable and config.colour == "none" and sample.context is None and sample.levels.shape[1] > 1

    def _start_epoch(self) -> None:
        self._rate = learning_rate(self.config.learning, self.epoch)
        width = 0.0 if self.converged else neighbourhood_width(self._neighbourhood, self.epoch)
        unit = self.lateness
        if width:
            # With many features, neurons are closer to each other than to their rows. A width in units of lateness
            # alone would then merge them, and identical neurons never separate.
            unit = np.minimum(unit, self.rule.compute_separation(self.neurons.histograms, self._table).min((1, 2)))
        self._widths: np.ndarray = width * unit
        self._phi_table = tabulate_neighbourhood(self._neighbourhood.kind, self._widths, self.device)
        self._epoch_sums, self._initial_histograms = None, self.neurons.histograms

    def _has_converged(self, lateness: np.ndarray, wins: np.ndarray, mass: int, active: list[int]) -> bool:
        is_rounded, tol = self.rule is not self.exact_rule, self.config.tol
        max_fraction = _MAX_ROUNDED_NEIGHBOUR_FRACTION if is_rounded else _MAX_NEIGHBOUR_FRACTION
        is_narrow = neighbourhood_width(self._neighbourhood, self.epoch) < MAX_FINAL_WIDTH
        if not wins.all() or not (is_narrow or mass <= (1 + max_fraction) * PHI_ONE * int(wins.sum())):
            return False
        if not self.epoch:  # its lateness is that of the seeds; but if all restarts agree, refining does the rest
            return is_rounded and len(active) == 1 < self.restart_count and tol > 0
        if (np.abs(self.lateness - lateness) <= tol * lateness)[active].all():
            return True
        return tol > 0 and are_histograms_equal(self.neurons.histograms, self._initial_histograms)

    def _revive_idle_neurons(self) -> None:
        rng = self._create_rng("revival")
        self._set_neurons(revive(self.rule, self.neurons, self.subset_batch, self.restart_count, rng))

    def _read_out_neurons(self) -> tuple[NeuronReadout, ClusterSums, dict[int, float] | None]:
        """The best restart's neurons, their sums, and any scores of cluster counts."""
        rule = self.exact_rule
        readout = NeuronReadout(rule, self.get_best_neurons(), self.config.head)
        sums = self._sum_clusters(readout)
        for index in range(_MAX_REVIVAL_ROUNDS):
            if sums.row_counts.all():
                break
            batch = rule.encode_levels(clamp_levels(self.sample.subset_levels, readout.limits))
            neurons = revive(rule, readout.neurons, batch, 1, self._create_rng(f"result {index}"))
            readout = NeuronReadout(rule, neurons, self.config.head)
            sums = self._sum_clusters(readout)
        readout.neurons = readout.neurons._replace(mass=sums.row_counts.float())
        return readout, sums, self._count_scores

    def _sum_clusters(self, readout: NeuronReadout) -> ClusterSums:
        sample = self.sample
        return readout.sum_clusters(
            sample.subset_rows, sample.subset_levels, sample.row_count / len(sample.subset_rows)
        )

    def _measure_context_lateness(self, neurons: NeuronHistograms) -> float:
        rule, table = self.rule, self.rule.build_table(neurons.histograms)
        pooled, unpooled = (
            float(rule.compete(neurons.histograms, batch, table=table)[1].median())
            for batch in (self.subset_batch, rule.encode_values(self.sample.subset_rows))
        )
        return max(pooled, MIN_CONTEXT_LATENESS * unpooled)

    def _set_neurons(self, neurons: NeuronHistograms) -> None:
        self.neurons = neurons
        vars(self).pop("_table", None)

    @cached_property
    def _table(self) -> Kernel:
        return self.rule.build_table(self.neurons.histograms, self.restart_count)

    def _select_restarts(self, restarts: list[int]) -> NeuronHistograms:
        indices = np.arange(len(self.neurons.mass)).reshape(self.restart_count, -1)[restarts].ravel()
        return self.neurons.select_neurons(torch.from_numpy(indices).to(self.device))

    def _get_tensors(self) -> dict[str, Tensor]:
        return {
            "lateness": torch.tensor(self.lateness),
            "costs": torch.tensor(self.costs),
            "trace": self.neurons.histograms,
            "mass": self.neurons.mass,
        }

    def _load_tensors(self, tensors: dict[str, Tensor]) -> None:
        if (level_count := tensors["trace"].shape[2]) != self.rule.level_count:
            raise ValueError(f"the checkpoint has {level_count} levels; expected {self.rule.level_count}: train again")
        self.lateness, self.costs = tensors["lateness"].cpu().numpy(), tensors["costs"].cpu().numpy()
        self.restart_count = len(self.costs)
        self._set_neurons(NeuronHistograms(tensors["trace"], tensors["mass"]))

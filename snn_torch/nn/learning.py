"""The averaging rule: temporal Hebbian learning with weight decay, a homeostatic threshold and a clock."""

from copy import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from snn_torch.functional.firing import lateness
from snn_torch.functional.limits import Limits
from snn_torch.functional.table import LevelResponses, LookupTable
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.interface import HebbianStatistics, tabulate_neighbourhood
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn.chunks import map_chunks
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.layer import SpikingLayer
from snn_torch.nn.network import SpikingNetwork, TunedNeuron
from snn_torch.nn.synapse import MultipleSynapse
from snn_torch.nn.tuning import BASE_THRESHOLD, CLOCK_RISE, Tuning, create_clock, get_tuning
from snn_torch.settings import Averaging, Synapses
from snn_torch.settings.checks import check_on_grid
from snn_torch.shapes import LEVELS, LevelHistograms, Levels, Patterns, PerNeuron, PerRestart, Weights

_CHUNK_ROWS = 1 << 19  # bounds the padding that a kernel adds to each row's crossings


class EncodedBatch(NamedTuple):
    levels: Levels
    earliest: Float[Tensor, "rows"]  # the tuned neuron's crossing, in steps after the clock arrives


class AveragingRule:
    """w += eta phi (L(dt) - w), a batch at a time.

    The rule is linear in L, and L depends on a pattern only through its levels. So a running histogram of the levels
    that a neuron has won gives its weights exactly, and its lookup table too. A method with a `table` parameter builds
    that table from the histograms if it is not given. Create the rule on the encoder's device.
    """

    def __init__(
        self,
        encoder: PopulationEncoder,
        settings: Averaging = Averaging(),
        synapses: Synapses = Synapses(),
        backend: str = "auto",
    ) -> None:
        synapses.check_span(encoder.settings)
        check_on_grid("the encoder's tick", encoder.settings.tick, "the synapses' tick", synapses.tick)
        self.encoder, self.synapses = encoder, synapses
        self.kernel_type = choose_kernel(encoder.knots.device, backend)
        self.clock, self._clock_step = create_clock(encoder.settings, synapses)
        is_active = encoder.is_active.float()
        self._active_count = max(int(is_active.sum()), 1)
        self.gain = is_active / self._active_count
        # The clock's potential minus the base threshold, divided among the features so that lookups alone give margins.
        fractions = self.gain if is_active.any() else self.gain + 1 / len(is_active)
        self._baseline = fractions[:, None] * fractions.new_tensor([-BASE_THRESHOLD, CLOCK_RISE - BASE_THRESHOLD])
        self._set_tuning(get_tuning(encoder, settings, synapses))

    @property
    def level_count(self) -> int:
        return self.tuning.skew.shape[1]

    def reduce_levels(self, level_count: int) -> Self:
        """The same rule for rows that are rounded to `level_count` levels."""
        coarse_rule = copy(self)
        coarse_rule._set_tuning(self.tuning.reduce_levels(level_count))
        return coarse_rule

    def round_levels(self, levels: Levels) -> Levels:
        """From the encoder's levels to the rule's."""
        return levels if self.level_count == LEVELS else levels >> (LEVELS // self.level_count).bit_length() - 1

    def encode_values(self, x: Patterns) -> EncodedBatch:
        return self.encode_levels(self.encoder.quantise_values(x, self.kernel_type))

    def encode_levels(self, levels: Levels) -> EncodedBatch:
        levels = self.round_levels(levels)
        earliest = map_chunks(
            lambda chunk: self._tuned_kernel.compute_crossings(chunk)[:, 0].clone(), levels, _CHUNK_ROWS
        )
        return EncodedBatch(levels, earliest)

    def initialise_histograms(self, levels: Levels) -> NeuronHistograms:
        """One neuron per row, which has learnt only that row."""
        histograms = torch.zeros(*levels.shape, self.level_count, dtype=torch.float32, device=levels.device)
        return NeuronHistograms(histograms.scatter_(2, levels.long()[..., None], 1.0), histograms.new_ones(len(levels)))

    def build_table(self, histograms: LevelHistograms, restart_count: int = 1) -> Kernel:
        responses = LevelResponses(self.tuning.drives, self.gain, self._baseline)
        return self.kernel_type.from_histograms(histograms, responses, restart_count)

    def compute_lateness(self, histograms: LevelHistograms, batch: EncodedBatch) -> PerNeuron:
        return lateness(self.build_table(histograms).compute_crossings(batch.levels), batch.earliest[:, None])

    def compute_separation(
        self, histograms: LevelHistograms, table: Kernel | None = None
    ) -> Float[np.ndarray, "restarts neurons neurons"]:
        """The lateness of each neuron for each other neuron's centre, with +inf on the diagonal."""
        table = table or self.build_table(histograms)
        mean_margins = table.compute_mean_margins(histograms).cpu().numpy().astype(np.float64)
        deficits = mean_margins.diagonal(0, 1, 2)[..., None] - mean_margins
        separation = np.maximum(deficits + deficits.swapaxes(1, 2), 0, order="C") / (2 * CLOCK_RISE)
        separation.reshape(len(separation), -1)[:, :: separation.shape[1] + 1] = np.inf
        return separation

    def compete(
        self,
        histograms: LevelHistograms,
        batch: EncodedBatch,
        widths: Float[Tensor, "restarts"] | None = None,
        neighbourhood: str = "winner",
        table: Kernel | None = None,
    ) -> tuple[HebbianStatistics, PerRestart]:
        """A batch's statistics and its winners' lateness, for one restart per width, or by default for one."""
        width_array = np.zeros(1) if widths is None else widths.cpu().numpy()
        table = table or self.build_table(histograms, len(width_array))
        phi_table = tabulate_neighbourhood(neighbourhood, width_array, histograms.device)
        statistics = table.collect_statistics(batch.levels, phi_table)
        return statistics._replace(counts=statistics.counts.long()), lateness(
            statistics.first_crossings, batch.earliest
        )

    def update(self, neurons: NeuronHistograms, statistics: HebbianStatistics, keep: float) -> NeuronHistograms:
        """w += sum phi (L - w) / mass, where the mass is `keep` times the earlier one plus sum |phi|.

        So a negative phi repels a neuron without shrinking its weights, and an idle neuron does not change.
        """
        return self.kernel_type.update_histograms(neurons, statistics, keep)

    def parameters(self, histograms: LevelHistograms) -> tuple[Weights, Float[Tensor, "neurons"]]:
        return self.tuning.compute_parameters(histograms, self.gain, self.synapses.delays)

    def limits(self, histograms: LevelHistograms, table: Kernel | None = None) -> Limits:
        limits = (table or self.build_table(histograms)).find_level_limits(histograms)
        if self.encoder.terms:  # categories have no order, so none may be clamped to its neighbour
            limits[self.encoder.is_categorical] = limits.new_tensor([0, LEVELS - 1])
        return limits

    def network(self, histograms: LevelHistograms, head: nn.Module, limits: Limits | None = None) -> SpikingNetwork:
        weights, thresholds = self.parameters(histograms)
        layer = SpikingLayer(MultipleSynapse(weights.contiguous(), self.synapses), thresholds, self.clock)
        encoder = self.encoder.with_limits(self.limits(histograms) if limits is None else limits)
        curvature = self.gain.new_tensor(self.tuning.curvature / self._active_count, dtype=torch.float64)
        tuned = TunedNeuron(LookupTable(self.tuned_margins.clone(), self._clock_step), curvature)
        return SpikingNetwork(encoder, layer, tuned, head)

    def _set_tuning(self, tuning: Tuning) -> None:
        self.tuning = tuning
        margins = torch.addcmul(self._baseline[:, None], tuning.tuned_drives, self.gain[:, None, None])
        self.tuned_margins = margins[..., None]
        self._tuned_kernel = self.kernel_type(self.tuned_margins)

"""The published rule: equations 7 to 15 with nothing added."""

from copy import deepcopy

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from snn_torch.functional.firing import inhibit
from snn_torch.functional.hebbian import compute_kappa, learning_window, neighbourhood
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.layer import Clock, SpikingLayer
from snn_torch.nn.learning import EncodedBatch
from snn_torch.nn.network import SpikingNetwork
from snn_torch.nn.synapse import MultipleSynapse
from snn_torch.nn.tabulator import Tabulator
from snn_torch.settings import Published, Synapses
from snn_torch.shapes import Levels, Patterns, PerNeuron, Weights

THRESHOLD = 0.8  # the automatic one, in units of max_weight x the summed psi of an average pattern
_MAX_SHORT_TABLE_ROWS = 32  # up to this many, a table of only the batch's levels is faster to build than a full one
_CHUNK_SIZE = 1 << 17  # values of the window that are computed at once; they fit a CPU's cache
_MIN_PHI = 1e-6  # a smaller phi changes no float32 weight
_MAX_GAP = 6  # in widths; beyond it, every phi is below _MIN_PHI
_WINDOW_RADIUS = 7  # deviations from the window's peak; it is flat by then, and exp is slow on what lies beyond
_MIN_WIDTH_UNIT, _MAX_WIDTH_UNIT = 1.0, 64.0  # ticks

Times = Float[Tensor, "rows restarts neurons"]


class PublishedRule:
    """w += eta phi L(dt), clipped; one threshold and no clock. Build the rule on the encoder's device.

    It holds no weights. Those of several restarts may be concatenated along the neuron axis.
    """

    def __init__(
        self, encoder: PopulationEncoder, settings: Published, synapses: Synapses = Synapses(), backend: str = "auto"
    ) -> None:
        synapses.check_span(encoder.settings)
        self.encoder, self.settings, self.synapses = encoder, settings, synapses
        self.kernel_type = choose_kernel(encoder.knots.device, backend)
        self.tabulator = Tabulator(encoder, synapses, Clock())
        self._early_step_count = max(2, synapses.steps // 3)
        self._early_tabulator = Tabulator(encoder, synapses, Clock(), self._early_step_count)
        self.threshold = settings.threshold or THRESHOLD * settings.max_weight * _compute_input_strength(encoder)

    def encode_values(self, x: Patterns) -> EncodedBatch:
        return self.encode_levels(self.encoder.quantise_values(x, self.kernel_type))

    def encode_levels(self, levels: Levels) -> EncodedBatch:
        """No neuron is tuned to the pattern, so time counts from 0."""
        return EncodedBatch(levels, levels.new_zeros(len(levels), dtype=torch.float32))

    def random_weights(self, neurons: int, rng: np.random.Generator) -> Weights:
        settings, knots = self.settings, self.encoder.knots
        shape = (neurons, len(knots), self.encoder.pool_spikes.shape[2], self.synapses.delays)
        weights = settings.max_weight * rng.uniform(settings.initial_low, settings.initial_high, shape)
        return torch.from_numpy(weights).float().to(knots.device)

    def firing_times(self, weights: Weights, levels: Levels) -> PerNeuron:
        return self._compute_times(self.tabulator, weights, levels)

    def compute_learning_times(self, weights: Weights, levels: Levels, width: float, restart_count: int = 1) -> Times:
        """Firing times by restart. A neuron that fires too late to learn at this `width` may be reported as silent.

        Winners mostly fire in the first third of the simulation, and the cost of a table is linear in its steps.
        """
        shape = (restart_count, len(weights) // restart_count)
        times = self._compute_times(self._early_tabulator, weights, levels).unflatten(1, shape)
        if (times.amin(2) + _MAX_GAP * width < self.synapses.step * (self._early_step_count - 1)).all():
            return times
        return self.firing_times(weights, levels).unflatten(1, shape)

    @staticmethod
    def cooperate(times: Times, width: float, kind: str) -> PerNeuron:
        """Equations 12 and 13: each neuron's phi. It is 0 for a silent neuron, which has no t_j to learn by."""
        if kind == "winner" or width < torch.finfo(times.dtype).tiny:
            return inhibit(times.flatten(0, 1)).isfinite().to(times.dtype).reshape_as(times).flatten(1)
        phi = neighbourhood((times - times.amin(2, keepdim=True)) / width, kind)
        return phi.nan_to_num(0).flatten(1)

    def change(self, levels: Levels, times: PerNeuron, phi: PerNeuron) -> Weights:
        """The sum over rows of phi L(t_li + d_p - t_j), with each row's own t_j. It adds across batches."""
        settings, features, synapses = self.settings, levels.shape[1], self.tabulator.arrivals.shape[2]
        total = times.new_zeros(times.shape[1], features, synapses)
        radius = _WINDOW_RADIUS * (compute_kappa(settings.beta, settings.nu) - 1) ** 0.5
        for pairs in (phi.abs() > _MIN_PHI).nonzero().split(max(1, _CHUNK_SIZE // (features * synapses))):
            row, neuron = pairs.T
            # A silent field's spike is infinitely late, where the window is -beta.
            lags = self.tabulator.get_arrivals(levels[row]).float() - times[row, neuron, None, None]
            lags = lags.clamp_(settings.alpha - radius, settings.alpha + radius)
            window = learning_window(lags, settings.alpha, settings.beta, settings.nu)
            total.index_add_(0, neuron, window.mul_(phi[row, neuron, None, None]))
        return total.unflatten(2, (-1, self.synapses.delays))

    def update(self, weights: Weights, change: Weights, rate: float) -> Weights:
        """Equations 7 and 11."""
        return (weights + rate * change).clamp(0, self.settings.max_weight)

    def network(self, weights: Weights, head: nn.Module) -> SpikingNetwork:
        layer = SpikingLayer(MultipleSynapse(weights.clone(), self.synapses), self.threshold)
        return SpikingNetwork(deepcopy(self.encoder), layer, None, head)

    def _compute_times(self, tabulator: Tabulator, weights: Weights, levels: Levels) -> PerNeuron:
        thresholds = weights.new_full((len(weights),), self.threshold)
        if 0 < len(levels) <= _MAX_SHORT_TABLE_ROWS:
            margins, first_step = tabulator.build_table(weights, thresholds, levels)
            levels = torch.arange(len(levels), device=levels.device).byte()[:, None].expand_as(levels)
        else:
            margins, first_step = tabulator.build_table(weights, thresholds)
        return self.synapses.step * (first_step + self.kernel_type(margins).compute_crossings(levels))


def compute_width_unit(settings: Published) -> float:
    """The ticks in one unit of the neighbourhood's `width`, from the range of the initial weights.

    A winner's weights rise above low initial weights, so the other neurons stay idle unless they learn too. From high
    ones, learning mostly weakens a neuron. Nearly equal ones give nearly equal neurons, which cooperation would merge.
    """
    low, high = settings.initial_low, settings.initial_high
    headroom, relative_spread = 1 - (low + high) / 2, (high - low) / (high + low)
    return max(_MIN_WIDTH_UNIT, _MAX_WIDTH_UNIT * headroom**3 * relative_spread)


def _compute_input_strength(encoder: PopulationEncoder) -> float:
    """The sum of psi over all receptive neurons, as a mean over the levels. It is 1 if every feature is constant."""
    psi = (1 - encoder.pool_spikes / encoder.settings.t_max).clamp(min=0)
    return float((psi.sum(2).mean(1) * encoder.is_active).sum()) or 1.0

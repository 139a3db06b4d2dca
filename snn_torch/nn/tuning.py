"""The averaging rule's constants: how a neuron that has learnt one level responds to every other level."""

from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.hebbian import learning_window
from snn_torch.functional.synapse import spike_response
from snn_torch.functional.table import compute_arrival_times, project_histograms
from snn_torch.kernels.histograms import select_level_centres
from snn_torch.nn.encoder import PopulationEncoder, get_uniform_spikes
from snn_torch.nn.layer import Clock
from snn_torch.nn.synapse import compute_delay_times
from snn_torch.settings import Averaging, Coding, Synapses
from snn_torch.settings.terms import CATEGORY_DISTANCE
from snn_torch.shapes import LEVELS, PoolSpikes

# A perfect match drives about 1. The clock adds far more than that within one step, so every neuron fires in that
# step and the table needs only its two ends. A tuned neuron, whose threshold is 0.5 higher, fires in its middle.
CLOCK_RISE = 6.0
BASE_THRESHOLD = 0.5 * CLOCK_RISE + 0.5


class Tuning(NamedTuple):
    """For a neuron that has learnt one level, before division by the number of features. The tensors are read-only."""

    weights: Float[Tensor, "pools levels synapses"]
    responses: Float[Tensor, "pools levels synapses"]  # to that level, in mid-step
    drives: Float[Tensor, "pools levels 2*levels"]  # for each level at both ends of the step, less twice the skew
    skew: Float[Tensor, "pools levels"]
    tuned_drives: Float[Tensor, "pools levels 2"]  # for the learnt level, less the rise of the threshold
    pair_lateness: Float[Tensor, "pools levels levels"]  # for each level, from the potentials in mid-step
    curvature: float  # lateness per squared distance, near the learnt level

    def estimate_rounding_lateness(self, level_count: int) -> float:
        """The mean lateness that rounding to `level_count` levels adds."""
        return self.curvature / (12 * level_count**2)

    def compute_parameters(
        self,
        histograms: Float[Tensor, "*images neurons features levels"],
        gain: Float[Tensor, "*images features"],
        delay_count: int,
    ) -> tuple[Float[Tensor, "*images neurons features fields delays"], Float[Tensor, "*images neurons"]]:
        """Weights are the mean window. A threshold is the base, plus half the mean drive, plus the mean skew."""
        neurons, gain = histograms.flatten(0, -3), gain[..., None, :].expand(histograms.shape[:-1]).flatten(0, -2)
        weights = project_histograms(neurons, self.weights).mul_(gain[..., None])
        drives = project_histograms(neurons, self.responses).mul_(weights).sum(2)
        rises = torch.addcmul(drives.div_(2), project_histograms(neurons, self.skew[..., None])[..., 0], gain)
        thresholds = BASE_THRESHOLD + rises.double().sum(1).float()
        return weights.reshape(*histograms.shape[:-1], -1, delay_count), thresholds.view(histograms.shape[:-2])

    def reduce_levels(self, level_count: int) -> "Tuning":
        centres = select_level_centres(level_count)
        return self._replace(
            weights=self.weights[:, centres],
            responses=self.responses[:, centres],
            drives=self.drives.unflatten(2, (2, -1))[:, centres, :, centres].flatten(2).contiguous(),
            skew=self.skew[:, centres],
            tuned_drives=self.tuned_drives[:, centres],
            pair_lateness=self.pair_lateness[:, centres, centres].contiguous(),
        )


def create_clock(coding: Coding, synapses: Synapses) -> tuple[Clock, int]:
    """The clock, and the step at which it arrives: the end of the coding interval.

    A field at the edge of its dead zone then fires too late to count, so the distance has no discontinuity there.
    """
    step = round(coding.t_max / synapses.step)
    rise = spike_response(torch.tensor(synapses.step, dtype=torch.float64), synapses.tau)
    return Clock(step * synapses.step, CLOCK_RISE / float(rise)), step


def get_tuning(encoder: PopulationEncoder, settings: Averaging, synapses: Synapses) -> Tuning:
    if encoder.terms or len(encoder.pool_spikes) > 1:
        tuning = _compute_tuning(encoder.pool_spikes.cpu(), encoder.settings, settings, synapses)
        if encoder.is_categorical.any():
            reference = get_uniform_tuning(encoder.settings, encoder.pool_sizes[0], settings, synapses)
            tuning = _weight_categorical_pools(tuning, encoder.is_categorical.cpu(), reference)
    else:
        tuning = get_uniform_tuning(encoder.settings, encoder.pool_sizes[0], settings, synapses)
    return Tuning._make([*(tensor.to(encoder.knots.device) for tensor in tuning[:-1]), tuning.curvature])


def _weight_categorical_pools(tuning: Tuning, is_categorical: Tensor, reference: Tuning) -> Tuning:
    """Make another category as late as a numeric value at `CATEGORY_DISTANCE`. It would otherwise outweigh all."""
    expected = reference.pair_lateness.diagonal(round(CATEGORY_DISTANCE * (LEVELS - 1)), 1, 2).mean()
    mismatch = tuning.pair_lateness[:, 0, -1]
    gains = torch.where(is_categorical & (mismatch > expected), expected / mismatch, 1)[:, None, None]
    return tuning._replace(
        weights=tuning.weights * gains,
        drives=tuning.drives * gains,
        skew=tuning.skew * gains[:, 0],
        tuned_drives=tuning.tuned_drives * gains,
        pair_lateness=tuning.pair_lateness * gains,
        curvature=reference.curvature,
    )


@lru_cache(16)
def get_uniform_tuning(coding: Coding, size: tuple[int, int], settings: Averaging, synapses: Synapses) -> Tuning:
    """Cached, because each image of a batch would recompute it."""
    return _compute_tuning(get_uniform_spikes(coding, size)[None], coding, settings, synapses)


def _compute_tuning(pool_spikes: PoolSpikes, coding: Coding, settings: Averaging, synapses: Synapses) -> Tuning:
    arrivals = compute_arrival_times(pool_spikes, compute_delay_times(synapses, pool_spikes.device))
    step_start = create_clock(coding, synapses)[0].delay
    step_ends = arrivals.new_tensor([step_start, step_start + synapses.step])
    responses = spike_response(step_ends[:, None, None] - arrivals[:, None], synapses.tau)
    window = learning_window(arrivals - step_ends.mean(), settings.alpha, settings.beta, settings.nu)
    weights = torch.where(arrivals.isinf(), 0, window)
    self_drive = (weights * responses.mean(1)).sum(2).mean(1)
    if (self_drive <= 0).any():
        raise ValueError("the learning window strengthens no spike that drives a neuron: change alpha or nu")
    weights = weights / self_drive[:, None, None]
    drives = torch.einsum("pas,ptbs->patb", weights, responses)  # a is the learnt level, and b the presented one
    mid_step = drives.mean(2)

    # The window and the response are not mirror images, so a neuron would respond best a few levels off its centre.
    # That bias is the difference between the two levels' values of `skew`, and the threshold cancels it.
    skew = torch.nn.functional.pad((mid_step.diagonal(-1, 1, 2) - mid_step.diagonal(1, 1, 2)).cumsum(1) / 2, (1, 0))
    skew = skew - skew.mean(1, keepdim=True)
    threshold_rises = mid_step.diagonal(0, 1, 2) / 2 + skew
    tuned_drives = drives.diagonal(0, 1, 3).mT - threshold_rises[..., None]
    pair_lateness = (tuned_drives.mean(2)[:, None] - (mid_step - threshold_rises[..., None])) / CLOCK_RISE

    offset = LEVELS // 16
    nearby = float(pair_lateness.diagonal(offset, 1, 2).mean() + pair_lateness.diagonal(-offset, 1, 2).mean()) / 2
    unskewed_drives = (drives - 2 * skew[..., None, None]).flatten(2)
    tensors = weights, responses.mean(1), unskewed_drives, skew, tuned_drives, pair_lateness
    return Tuning._make([*(tensor.float().contiguous() for tensor in tensors), nearby * ((LEVELS - 1) / offset) ** 2])

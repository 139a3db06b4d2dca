"""The network as a lookup table.

A feature's level determines its pool's spikes, so u_j(t) - theta_j = sum_i table[i, level_i, t, j]. Only the few
steps in which a threshold crossing is possible are tabulated.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, UInt8
from torch import Tensor

from snn_torch.shapes import AnyRows, LevelHistograms, Margins, PoolSpikes, Weights

AnyMargins = Float[Tensor, "*images features levels steps neurons"]
Baseline = Float[Tensor, "steps neurons"]  # clock potential minus threshold; independent of the pattern


class LookupTable(NamedTuple):
    margins: Margins
    first_step: int  # index of the first tabulated step on the soma's time grid


class LevelResponses(NamedTuple):
    """An averaging-rule neuron's response to each level, at both ends of the step in which it fires."""

    drives: Float[Tensor, "pools levels 2*levels"]  # of a neuron that has learnt one level
    gain: Float[Tensor, "features"]
    baseline: Float[Tensor, "features 2"]


def multiply_precisely(left: Tensor, right: Tensor) -> Tensor:
    """A matmul that keeps float32's precision under TF32 or autocast: close neurons differ in the sixth digit."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    if left.is_cpu and precision in ("none", "ieee") and not torch.is_autocast_enabled("cpu"):
        return left @ right
    return (left.double() @ right.double()).to(left.dtype)


def project_histograms(
    histograms: LevelHistograms, basis: Float[Tensor, "pools levels size"]
) -> Float[Tensor, "neurons features size"]:
    """The mean of `basis` over the levels that each neuron has learnt."""
    if len(basis) == 1:
        return multiply_precisely(histograms, basis[0])
    return multiply_precisely(histograms.transpose(0, 1), basis).transpose(0, 1)


def compute_learnt_margins(histograms: LevelHistograms, responses: LevelResponses) -> Margins:
    """Each threshold rises by half the neuron's mean drive on its learnt patterns, so the nearest fires first."""
    drives = project_histograms(histograms, responses.drives).unflatten(2, (2, -1))
    gain = responses.gain[:, None, None]
    half_drives = drives.sum(2).mul_(histograms).sum(2).div_(4)
    offsets = torch.addcmul(responses.baseline[..., None], half_drives[..., None, None], gain, value=-1)
    return torch.addcmul(offsets, drives, gain, out=drives).permute(1, 3, 2, 0)


def compute_mean_margins(
    histograms: LevelHistograms, margins: Margins, restart_count: int
) -> Float[Tensor, "restarts restart_neurons restart_neurons"]:
    """[r, j, l] is l's mean margin in mid-step on the patterns that j has learnt."""
    shape = (restart_count, len(histograms) // restart_count, -1)
    return multiply_precisely(histograms.reshape(shape), margins.permute(3, 0, 2, 1).mean(2).reshape(shape).mT)


def find_crossing_span(weights: Weights, baseline: Baseline) -> tuple[int, int]:
    """The last step before any neuron can fire, and a step by which all have fired or the simulation ends."""
    # The response lies in [0, 1], so a neuron's positive and negative weights bound its drive.
    flat_weights = weights.flatten(1)
    may_fire = (baseline + flat_weights.clamp(min=0).sum(1) >= 0).any(1)
    must_fire = (baseline + flat_weights.clamp(max=0).sum(1) > 0).all(1)
    # The appended True gives the step count where the condition never holds.
    earliest, latest = ([*flags, True].index(True) for flags in torch.stack([may_fire, must_fire]).tolist())
    first = min(max(earliest - 1, 0), len(baseline) - 2)
    return first, min(max(latest, first + 1), len(baseline) - 1)


def compute_arrival_times(
    pool_spikes: PoolSpikes, delays: Float[Tensor, "delays"]
) -> Float[Tensor, "pools levels synapses"]:
    """t_li + d_p: when each level's spikes reach the soma through each subsynapse."""
    return (pool_spikes[..., None] + delays).flatten(2)


def tabulate_drives(weights: Weights, responses: Float[Tensor, "pools levels steps synapses"]) -> Margins:
    """Each feature's contribution to the drive, from eps(t - t_li - d_p) at every level and step."""
    by_feature, by_step = weights.flatten(2).transpose(0, 1), responses.transpose(1, 2)
    # With a single pool, the squeeze turns a batched matmul into a plain one.
    drives = multiply_precisely(by_feature.contiguous(), by_step.flatten(1, 2).mT.squeeze(0))
    return drives.unflatten(2, by_step.shape[1:3]).permute(0, 3, 2, 1)  # contiguous levels are fastest


def add_baseline(
    drives: AnyMargins, baseline: Float[Tensor, "*images steps neurons"], is_active: Bool[Tensor, "*images features"]
) -> AnyMargins:
    """Split `baseline` among the active features in place, so that lookups sum to the margin. Others add 0."""
    gets_baseline = is_active | ~is_active.any(-1, keepdim=True)
    fractions = (gets_baseline.to(drives.dtype) / gets_baseline.sum(-1, keepdim=True))[..., None, None, None]
    drives.mul_(is_active[..., None, None, None].to(drives.dtype))
    return drives.add_(fractions * baseline[..., None, None, :, :])


def look_up_margins(levels: AnyRows, margins: AnyMargins) -> Float[Tensor, "*images rows neurons steps"]:
    """Potential minus threshold at the tabulated steps."""
    *_, feature_count, level_count, step_count, neuron_count = margins.shape
    entries = margins.reshape(-1, step_count * neuron_count)
    offsets = torch.arange(0, len(entries), level_count, device=levels.device, dtype=torch.int32)
    indices = levels + offsets.view(*margins.shape[:-4], 1, feature_count)
    sums = torch.nn.functional.embedding_bag(indices.flatten(0, -2), entries, mode="sum")
    return sums.view(*levels.shape[:-1], step_count, neuron_count).mT


def reorder_levels(margins: AnyMargins, levels: UInt8[Tensor, "*images levels features"]) -> AnyMargins:
    """The table whose entry i is that of `levels[i]`. So limits and 8-bit scales cost nothing per row."""
    by_neuron = margins.movedim(-1, -4).mT
    indices = levels.mT.long()[..., None, :, None, :].expand_as(by_neuron)
    return by_neuron.gather(-1, indices).mT.movedim(-4, -1)


class SingleStep(NamedTuple):
    mid_margins: Tensor  # [neurons, features, levels]
    min_slope: float
    slope_ratio: float  # bounds |s_j - s_l| / s_j


def analyse_single_step(margins: Margins) -> SingleStep | None:
    """None unless every neuron fires, for every pattern, within the table's single step."""
    if margins.shape[2] != 2:
        return None
    before, after = margins.permute(3, 0, 2, 1).unbind(2)
    slopes = after - before
    min_slopes = slopes.amin(0)
    min_slope = float(min_slopes.amin(1).sum())
    if min_slope <= 0 or after.amin(0).amin(1).sum() <= 1e-3 * min_slope:
        return None
    slope_ratio = float((slopes.amax(0) - min_slopes).amax(1).sum()) / min_slope
    return SingleStep(torch.lerp(before, after, 0.5), min_slope, slope_ratio)

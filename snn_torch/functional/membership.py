"""Memberships from squared distances, which the network derives from its firing times."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.firing import find_first_spike
from snn_torch.shapes import PerNeuron

Neurons = Float[Tensor, "neurons"]

# Natural logarithms. Within these bounds, sums of weight * distance neither overflow nor underflow in float64.
_MIN_LOG_WEIGHT, _MAX_LOG_WEIGHT = -200.0, 400.0


def crisp(distance: PerNeuron) -> PerNeuron:
    """1 for the nearest neuron, 0 for the rest."""
    neurons = torch.arange(distance.shape[1], device=distance.device)
    return (neurons == find_first_spike(distance)[:, None]).to(distance.dtype)


def fuzzy(distance: PerNeuron, fuzzifier: float) -> PerNeuron:
    """Equations 36 and 42: mu_j = D_j^(1 / (1 - zeta)) / sum_l D_l^(1 / (1 - zeta)). All 0 for a silent row."""
    if fuzzifier == 1:
        return crisp(distance)
    weights = _compute_distance_ratios(distance) ** _compute_exponent(fuzzifier, distance.dtype)
    return weights / weights.sum(1, keepdim=True).clamp(min=1)


def possibilistic(distance: PerNeuron, spread: Neurons, fuzzifier: float) -> PerNeuron:
    """Equations 39 and 43: mu_j = 1 / (1 + (D_j / lambda_j)^(1 / (zeta - 1)))."""
    ratio = distance / spread.clamp(min=torch.finfo(spread.dtype).tiny)
    if fuzzifier == 1:
        return (ratio <= 1).to(distance.dtype)
    return 1 / (1 + ratio ** _compute_exponent(fuzzifier, ratio.dtype))


def compute_fuzzy_weights(distance: PerNeuron, fuzzifier: float) -> PerNeuron:
    """The mu^zeta of equations 37 and 41 in float64, times a factor that is the same for every batch.

    The factor is 1 unless the fuzzifier is so large that a winner's minimum weight, neurons^-zeta, would underflow.
    """
    if -fuzzifier * math.log(distance.shape[1]) >= _MIN_LOG_WEIGHT:
        return fuzzy(distance, fuzzifier).double() ** fuzzifier
    # Every mu is then close to 1 / neurons, and log(neurons * mu) preserves the differences.
    log_ratios = _compute_distance_ratios(distance.double()).log() / (fuzzifier - 1)
    log_weights = log_ratios - log_ratios.expm1().mean(1, keepdim=True).log1p()
    return (fuzzifier * log_weights + _MIN_LOG_WEIGHT).clamp(max=_MAX_LOG_WEIGHT).exp().nan_to_num(0)


def spread_sums(distance: PerNeuron, fuzzifier: float) -> Float[Tensor, "2 neurons"]:
    """Equations 41 and 44 as two sums that add across batches: lambda_j = sum mu^zeta D_j / sum mu^zeta."""
    weight = compute_fuzzy_weights(distance, fuzzifier)
    return torch.stack([(weight * distance.nan_to_num(posinf=0)).sum(0), weight.sum(0)])


def _compute_distance_ratios(distance: PerNeuron) -> PerNeuron:
    """Minimum distance / distance, in [0, 1] so that no power overflows. 0 / 0 gives 1; a silent row gives 0."""
    return (distance.amin(1, keepdim=True).nan_to_num_(posinf=0) / distance).nan_to_num_(1)


def _compute_exponent(fuzzifier: float, dtype: torch.dtype) -> float:
    """1 / (zeta - 1), but never 0: since 0^0 is 1, a silent neuron would get a positive membership."""
    return max(1 / (fuzzifier - 1), torch.finfo(dtype).tiny)

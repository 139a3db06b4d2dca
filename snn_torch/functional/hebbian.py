"""Temporal Hebbian learning: the window, the neighbourhoods and the schedules."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.settings import Averaging, Neighbourhood, Published

Values = Float[Tensor, "*batch"]

MAX_FINAL_WIDTH = 0.05  # a narrower neighbourhood no longer pulls neurons together
LOOKAHEAD_EPOCHS = 6  # a restart is pruned if, at its present rate, it cannot reach the lowest cost in as many


def learning_window(lag: Values, alpha: float, beta: float, nu: float) -> Values:
    """Equations 9 and 10: 1 for a delayed spike that arrives at `alpha` from the firing, 0 at `alpha +- nu`."""
    return (1 + beta) * torch.exp(-((lag - alpha) ** 2) / (2 * (compute_kappa(beta, nu) - 1))) - beta


def compute_kappa(beta: float, nu: float) -> float:
    """Equation 10. The window is a Gaussian with the variance kappa - 1."""
    return 1 - nu**2 / (2 * math.log(beta / (1 + beta)))


def neighbourhood(gap: Values, kind: str) -> Values:
    """Equation 13 and its variants: phi of a neuron that fires `gap` widths after the winner."""
    square = gap**2
    match kind:
        case "gaussian":
            return torch.exp(-square / 2)
        case "paraboloid":
            return (1 - square).clamp(min=0)
        case "mexican_hat":
            return (1 - square) * torch.exp(-square / 2)
        case "winner":
            return (gap == 0).to(gap.dtype)
    raise ValueError(f"unknown neighbourhood {kind!r}")


def neighbourhood_width(settings: Neighbourhood, epoch: int) -> float:
    """Equation 14, rho_0 exp(-K / gamma), or 15, rho <- gamma rho."""
    if settings.kind == "winner":
        return 0.0
    if settings.schedule == "exponential":
        return settings.width * math.exp(-epoch / (settings.gamma or 3.0))
    return settings.width * (settings.gamma or 0.7) ** epoch


def learning_rate(settings: Averaging | Published, epoch: int) -> float:
    """The eta(K) of equations 7 and 11."""
    assert settings.rate is not None, "rate=None must be resolved before learning starts"
    return settings.rate * settings.rate_decay**epoch

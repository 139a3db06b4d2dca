"""Population coding: each value drives a pool of receptive neurons, and the most activated one fires first."""

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.settings.terms import Term

Fields = Float[Tensor, "fields"]


def field_centres(narrow: int, wide: int) -> Fields:
    """Centres on a range of [0, 1], after Bohte and others (2002). The outermost narrow fields lie outside it."""
    index = torch.arange(1, max(narrow, wide) + 1, dtype=torch.float64)
    return torch.cat([(2 * index[:narrow] - 3) / (2 * (narrow - 2)), index[:wide] / (wide + 1)])


def gaussian_activation(
    values: Float[Tensor, "*batch"], centres: Fields, widths: Fields
) -> Float[Tensor, "*batch fields"]:
    """Equation 2: psi = exp(-(x - c)^2 / (2 sigma^2))."""
    return torch.exp(-0.5 * ((values[..., None] - centres) / widths) ** 2)


def term_activation(values: Float[Tensor, "*batch"], term: Term) -> Float[Tensor, "*batch"]:
    """Equation 32: each value's degree of membership in `term`, which is the psi of a fuzzy receptive neuron."""
    if term.shape == "category":
        return (values.round() == term.points[0]).to(values.dtype)
    if term.shape == "gaussian":
        centre, width = values.new_tensor(term.points)[:, None]
        return gaussian_activation(values, centre, width)[..., 0]
    a, b, c, d = term.corners
    # An infinite end gives inf / inf = NaN, which becomes 1.
    rising = torch.where(values >= b, 1, (values - a) / (b - a))
    falling = torch.where(values <= c, 1, (d - values) / (d - c))
    return torch.minimum(rising.nan_to_num(1), falling.nan_to_num(1)).clamp(min=0)


def spike_times(
    activation: Float[Tensor, "*batch"], t_max: float, tick: float, dead_zone: float
) -> Float[Tensor, "*batch"]:
    """Equation 1: t = t_max (1 - psi), floored to a tick. A silent neuron gets +inf, so it is never a minimum."""
    times = torch.floor(t_max * (1 - activation) / tick) * tick
    return torch.where(activation >= dead_zone, times, torch.inf)

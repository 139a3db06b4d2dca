"""The soma: first threshold crossing, lateral inhibition and lateness."""

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.shapes import Labels, PerNeuron

RESOLUTION = 5e-7  # in steps; a smaller lateness is float32 rounding


def first_crossing(margin: Float[Tensor, "*batch steps"]) -> Float[Tensor, "*batch"]:
    """When potential minus threshold first reaches 0, in steps, interpolated between samples; +inf if never."""
    before, after = margin[..., :-1], margin[..., 1:]
    step = torch.arange(before.shape[-1], device=margin.device, dtype=margin.dtype)
    crossings = torch.where((before < 0) & (after >= 0), step + before / (before - after), torch.inf)
    return torch.where(margin[..., 0] >= 0, 0, crossings.amin(-1))


def find_first_spike(times: PerNeuron) -> Labels:
    """The index of the neuron that fires first: the lowest index in a tie, and -1 if all are silent."""
    earliest, neuron = times.min(1)
    return torch.where(earliest < torch.inf, neuron, -1).int()


def reduce_assemblies(times: PerNeuron, assemblies: Int64[Tensor, "neurons"] | None) -> Float[Tensor, "rows clusters"]:
    """The earliest time in each assembly. Neurons are sorted by assembly; None makes each neuron a cluster."""
    if assemblies is None:
        return times
    if torch.compiler.is_exporting():  # a traced program cannot loop over a data-dependent count
        silent = times.new_full((times.shape[0], assemblies[-1].item() + 1), torch.inf)  # type: ignore[arg-type]
        return silent.scatter_reduce(1, assemblies.expand_as(times), times, "amin")
    return torch.stack([members.amin(1) for members in times.split(assemblies.bincount().tolist(), 1)], 1)


def inhibit(times: PerNeuron) -> PerNeuron:
    """Lateral inhibition: the first spike silences every other neuron."""
    neurons = torch.arange(times.shape[1], device=times.device)
    return torch.where(neurons == find_first_spike(times)[:, None], times, torch.inf)


def lateness(crossings: Float[Tensor, "*batch"], earliest: Float[Tensor, "*#batch"]) -> Float[Tensor, "*batch"]:
    """Steps between a spike and that of a neuron tuned exactly to the pattern: approximately a squared distance."""
    return torch.nn.functional.threshold(crossings - earliest, RESOLUTION, 0.0, inplace=True)

"""The multiple synapse: input spikes to membrane potentials, on a dense time grid."""

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.shapes import InputSpikes, Weights

Trains = Float[Tensor, "rows features fields ticks"]
Kernel = Float[Tensor, "neurons features fields ticks"]


def spike_response(t: Float[Tensor, "*batch"], tau: float) -> Float[Tensor, "*batch"]:
    """Equation 4: eps(t) = (t / tau) exp(1 - t / tau) for t > 0, else 0. Its peak is 1, at tau."""
    scaled = t.clamp(min=0) / tau
    return scaled * torch.exp(1 - scaled)


def synaptic_kernel(
    weights: Weights, delays: Float[Tensor, "delays"], times: Float[Tensor, "ticks"], tau: float
) -> Kernel:
    """Equations 3 and 5: each multiple synapse's response to a spike at 0, sum_p w_p eps(t - d_p)."""
    return weights.to(times.dtype) @ spike_response(times - delays[:, None], tau)


def build_spike_trains(spikes: InputSpikes, tick: float, tick_count: int) -> Trains:
    """A 1 at each spike's tick. A silent neuron's train is empty."""
    return (torch.round(spikes / tick)[..., None] == torch.arange(tick_count, device=spikes.device)).double()


def membrane_potential(trains: Trains, kernel: Kernel) -> Float[Tensor, "rows neurons ticks"]:
    """Equation 6: convolve each train with its synapse's kernel, and sum over the receptive neurons."""
    tick_count = trains.shape[-1]
    # Zero-padding to twice the length prevents circular convolution.
    spectra = (torch.fft.rfft(signal, 2 * tick_count) for signal in (trains, kernel))
    return torch.fft.irfft(torch.einsum("rilw,jilw->rjw", *spectra), 2 * tick_count)[..., :tick_count]

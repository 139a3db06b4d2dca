"""The multiple synapses between receptive and spiking neurons."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from snn_torch.functional.synapse import build_spike_trains, membrane_potential, synaptic_kernel
from snn_torch.settings import Synapses
from snn_torch.shapes import InputSpikes, Potentials, Weights

_CHUNK = 1 << 20  # elements of spike trains that are convolved at once


def compute_delay_times(settings: Synapses, device: torch.device) -> Float[Tensor, "delays"]:
    return settings.delay_step * torch.arange(settings.delays, dtype=torch.float64, device=device)


def compute_step_times(settings: Synapses, device: torch.device) -> Float[Tensor, "steps"]:
    return settings.step * torch.arange(settings.steps, dtype=torch.float64, device=device)


class MultipleSynapse(nn.Module):
    """Input spikes to potentials at the soma's steps. This is the dense reference: exact, in float64, and slow."""

    weights: Weights

    def __init__(self, weights: Weights, settings: Synapses = Synapses()) -> None:
        super().__init__()
        if weights.ndim != 4 or weights.shape[3] != settings.delays:
            raise ValueError(
                f"weights must be [neurons, features, fields, {settings.delays}]; got {list(weights.shape)}"
            )
        self.settings = settings
        self.register_buffer("weights", weights)

    def forward(self, spikes: InputSpikes) -> Potentials:
        settings, device = self.settings, self.weights.device
        stride = round(settings.step / settings.tick)
        times = settings.tick * torch.arange((settings.steps - 1) * stride + 1, dtype=torch.float64, device=device)
        kernel = synaptic_kernel(self.weights, compute_delay_times(settings, device), times, settings.tau)
        # Splitting would fix the row count of an exported program.
        chunks = [spikes] if torch.compiler.is_exporting() else spikes.split(max(16, _CHUNK // kernel[0].numel()))
        trains = (build_spike_trains(chunk, settings.tick, len(times)) for chunk in chunks)
        return torch.cat([membrane_potential(chunk, kernel)[..., ::stride].clone() for chunk in trains])

    def extra_repr(self) -> str:
        neuron_count, feature_count, field_count, _ = self.weights.shape
        return f"neurons={neuron_count}, features={feature_count}, fields={field_count}, settings={self.settings}"

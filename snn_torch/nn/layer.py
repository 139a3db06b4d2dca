"""The second hidden layer: spiking neurons, and the inhibition between them."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from snn_torch.functional.firing import first_crossing, inhibit
from snn_torch.functional.synapse import spike_response
from snn_torch.nn.synapse import MultipleSynapse, compute_delay_times, compute_step_times
from snn_torch.settings import Synapses
from snn_torch.shapes import InputSpikes, PerNeuron, Potentials


class Clock(NamedTuple):
    """A receptive neuron that fires at 0 for every pattern, through one fixed subsynapse to every neuron."""

    delay: float = 0.0
    weight: float = 0.0

    def compute_potential(self, settings: Synapses, device: torch.device) -> Float[Tensor, "steps"]:
        return self.weight * spike_response(compute_step_times(settings, device) - self.delay, settings.tau)


class SpikingLayer(nn.Module):
    """Input spikes to firing times, with lateral inhibition off. A silent neuron's time is +inf."""

    thresholds: Tensor

    def __init__(self, synapse: MultipleSynapse, thresholds: Tensor | float, clock: Clock = Clock()) -> None:
        super().__init__()
        self.synapse, self.clock = synapse, clock
        thresholds = torch.as_tensor(thresholds).to(synapse.weights).expand(len(synapse.weights))
        self.register_buffer("thresholds", thresholds.clone())

    def potentials(self, spikes: InputSpikes) -> Potentials:
        """Membrane potentials at 0, step, 2 step and so on, as if no neuron were reset."""
        return self.synapse(spikes) + self.clock.compute_potential(self.synapse.settings, spikes.device)

    def sum_responses(self, spikes: Float[Tensor, "features fields"]) -> Float[Tensor, "neurons steps"]:
        """`potentials` for one row, spike by spike. With many neurons it needs far less memory than the FFT."""
        settings, device = self.synapse.settings, spikes.device
        arrivals = (spikes[..., None] + compute_delay_times(settings, device)).flatten()
        responses = spike_response(compute_step_times(settings, device) - arrivals[:, None], settings.tau)
        return self.synapse.weights.flatten(1).double() @ responses + self.clock.compute_potential(settings, device)

    def forward(self, spikes: InputSpikes) -> PerNeuron:
        return self.synapse.settings.step * first_crossing(self.potentials(spikes) - self.thresholds[:, None])

    def extra_repr(self) -> str:
        return f"neurons={len(self.thresholds)}, clock=Clock(delay={self.clock.delay:g}, weight={self.clock.weight:g})"

    def get_extra_state(self) -> list[float]:
        return list(self.clock)

    def set_extra_state(self, state: list[float]) -> None:
        self.clock = Clock(*state)


class LateralInhibition(nn.Module):
    """Keeps the first spike of each row. Of several at one instant, the lowest index wins."""

    def forward(self, times: PerNeuron) -> PerNeuron:
        return inhibit(times)

"""The circuit in the time domain: triangular impulses, linear units, and the soma's loop (equations 26 to 31)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import signal

from snn_torch.analog.circuit import DEFAULT_REFRACTORY, Circuit, Refractory, check_array_size, compute_input_spikes
from snn_torch.analog.transfer import Array, critically_damped, response_unit, triangle
from snn_torch.functional.firing import first_crossing
from snn_torch.nn import SpikingNetwork
from snn_torch.settings.checks import check_number


class Simulation(NamedTuple):
    """Signals are [rows, neurons, samples], at the times `t`."""

    t: Array
    potential: Array  # the sum of the postsynaptic potentials
    membrane: Array  # potential minus after-potential: the relay's input
    spikes: Array  # the diode's output: a pulse of unit area at the first sample after each rising crossing
    times: Array  # [rows, neurons]: when the relay first closes, interpolated between samples; +inf if never

    @property
    def counts(self) -> Array:
        """Each neuron's spike count, as [rows, neurons]."""
        return np.count_nonzero(self.spikes, axis=2)


def simulate(
    network: SpikingNetwork, x: Any, step: float = 1 / 128, refractory: Refractory = DEFAULT_REFRACTORY
) -> Simulation:
    """Present each row to the circuit at rest, with lateral inhibition off. Input spikes are two steps wide."""
    circuit = Circuit.from_network(network)
    weight, delay, tau = circuit.resolve_feedback(refractory)
    check_number("step, which is at most the refractory delay,", step, 0, delay, "(]")
    arrivals = circuit.compute_arrival_times(compute_input_spikes(network, x))
    sample_count = len(arrivals) * len(circuit.thresholds) * (circuit.duration / step + 1)
    check_array_size(sample_count, "samples", "rows or steps")
    t = step * np.arange(int(circuit.duration / step) + 1, dtype=np.float64)

    # All subsynapses share one linear unit, so it is applied once per neuron, to the sum of the impulses.
    impulses = _sum_impulses(arrivals, circuit.gains, step, len(t))
    potential = signal.lfilter(*_discretise_unit(response_unit(circuit.tau, 2 * step), step), impulses)

    # Feedback acts only after its delay, so the loop can be simulated in blocks of that length.
    feedback_filter, block_size = _discretise_unit(critically_damped(tau), step), round(min(delay / step, len(t)))
    membrane, spikes = potential.copy(), np.zeros_like(potential)
    thresholds = circuit.thresholds[:, None]
    previous_relay, filter_state = np.zeros_like(potential[..., :1]), np.zeros((*potential.shape[:2], 2))
    for start in range(0, len(t), block_size):
        block = np.s_[..., start : start + block_size]
        next_block = np.s_[..., start + block_size : start + 2 * block_size]
        relay = np.heaviside(membrane[block] - thresholds, 1)  # equation 27; closed at the threshold itself
        # Equations 28 and 29: the diode blocks the negative pulse from the relay's opening.
        spikes[block] = np.maximum(np.diff(relay, prepend=previous_relay) / step, 0)
        previous_relay = relay[..., -1:]
        after_potential, filter_state = signal.lfilter(*feedback_filter, spikes[block], zi=filter_state)
        membrane[next_block] -= weight * after_potential[..., : membrane[next_block].shape[-1]]
    times = step * first_crossing(torch.from_numpy(membrane - thresholds)).numpy()
    return Simulation(t, potential, membrane, spikes, times)


def _sum_impulses(arrivals: Array, gains: Array, step: float, sample_count: int) -> Array:
    """The weighted sum of the delayed triangles. Each contributes to the two samples around its peak."""
    total = np.zeros((len(arrivals), sample_count + 1, gains.shape[1]))
    for row, times in zip(total, arrivals, strict=True):
        is_in_range = times < step * sample_count
        before = (times[is_in_range] // step).astype(int).clip(max=sample_count - 1)
        for sample in (before, before + 1):
            np.add.at(row, sample, triangle(step * sample - times[is_in_range], 2 * step)[:, None] * gains[is_in_range])
    return total[:, :sample_count].transpose(0, 2, 1)


def _discretise_unit(unit: signal.TransferFunction, step: float) -> tuple[Array, Array]:
    """A digital filter that is exact for an input that is linear between samples, as the triangles are."""
    numerator, denominator, _ = signal.cont2discrete((unit.num, unit.den), step, method="foh")
    return numerator[0], denominator

"""A trained network as NumPy arrays: the common input of the exact solution, the simulation and the netlist."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from snn_torch.analog.transfer import Array, Delayed, multiple_synapse
from snn_torch.nn import MultipleSynapse, SpikingLayer, SpikingNetwork
from snn_torch.nn.layer import Clock
from snn_torch.nn.synapse import compute_delay_times, compute_step_times
from snn_torch.sampling.arrays import convert_to_patterns
from snn_torch.settings.checks import check_count, check_number
from snn_torch.shapes import Patterns

_MAX_ARRAY_SIZE = 1 << 25  # elements in one array of arrival times or signals


@dataclass(frozen=True)
class Refractory:
    """The feedback of equation 30. Fields that are None get values that prevent a second spike."""

    weight: float | None = None  # w_SAP; 0 opens the loop
    delay: float = 0.125  # d_spike
    tau: float | None = None  # tau_SAP

    def __post_init__(self) -> None:
        check_number("the refractory weight", 0 if self.weight is None else self.weight, 0, math.inf, "[)")
        check_number("the refractory delay", self.delay)
        check_number("the refractory tau", 1 if self.tau is None else self.tau)


DEFAULT_REFRACTORY = Refractory()


class Circuit(NamedTuple):
    weights: Array  # [neurons, features, fields, delays]
    delays: Array
    thresholds: Array
    clock: Clock
    tau: float
    duration: float

    @classmethod
    def from_network(cls, network: SpikingNetwork) -> Self:
        if not hasattr(network, "layer"):
            raise TypeError(f"expected a network, such as a fitted model's network_; got a {type(network).__name__}")
        layer, cpu = network.layer, torch.device("cpu")
        if (layer.thresholds <= 0).any():
            raise ValueError("the circuit needs thresholds above the resting potential, 0")
        settings = layer.synapse.settings
        weights, thresholds = (
            tensor.double().numpy(force=True) for tensor in (layer.synapse.weights, layer.thresholds)
        )
        duration = float(compute_step_times(settings, cpu)[-1])
        return cls(weights, compute_delay_times(settings, cpu).numpy(), thresholds, layer.clock, settings.tau, duration)

    @property
    def gains(self) -> Array:
        """Every subsynapse's weight as [subsynapses, neurons]. The clock's comes last."""
        gains = self.weights.reshape(len(self.weights), -1).T
        return np.pad(gains, [(0, 1), (0, 0)], constant_values=self.clock.weight)

    def compute_arrival_times(self, spikes: Array) -> Array:
        """t_li + d_p as [rows, subsynapses], in the order of `gains`; +inf from a silent neuron."""
        check_array_size(len(spikes) * self.weights[0].size, "delayed spikes", "rows")
        arrivals = (spikes[..., None] + self.delays).reshape(len(spikes), -1)
        return np.pad(arrivals, [(0, 0), (0, 1)], constant_values=self.clock.delay)

    def resolve_feedback(self, refractory: Refractory) -> tuple[float, float, float]:
        """The feedback's weight, delay and tau, with defaults filled in.

        With W the sum of a neuron's |weights|, its potential stays below W and rises no faster than e W / tau. The
        default after-potential rises faster until it exceeds W, and stays above W until the simulation ends.
        """
        tau = self.duration / 2 if refractory.tau is None else refractory.tau
        peak = 2 * max(tau / self.tau, 1) * np.abs(self.gains).sum(0).max()
        weight = math.e * tau * peak if refractory.weight is None else refractory.weight
        return float(weight), refractory.delay, tau


def compute_input_spikes(network: SpikingNetwork, x: Any) -> Array:
    """The receptive neurons' firing times as [rows, features, fields]."""
    patterns = convert_to_rows(network, x)
    check_array_size(patterns.numel() * network.layer.synapse.weights.shape[2], "input spikes", "rows")
    return network.encoder(patterns.to(network.encoder.knots.device)).numpy(force=True)


def convert_to_rows(network: SpikingNetwork, x: Any) -> Patterns:
    """Validated rows. A one-dimensional `x` is a single row."""
    if np.ndim(x) == 1:
        x = x[None] if torch.is_tensor(x) else [list(x)]
    patterns = convert_to_patterns(x)
    if patterns.shape[1] != (feature_count := len(network.encoder.ranges.knots)):
        raise ValueError(f"the network takes {feature_count} features; got {patterns.shape[1]}")
    return patterns


def convert_to_row(network: SpikingNetwork, pattern: Any) -> Patterns:
    if len(rows := convert_to_rows(network, pattern)) != 1:
        raise ValueError(f"expected one pattern; got {len(rows)} rows")
    return rows


def trained_synapse(network: SpikingNetwork, neuron: int, feature: int, field: int) -> Delayed:
    """The transfer function from one receptive neuron to one spiking neuron."""
    circuit = Circuit.from_network(network)
    neuron_count, feature_count, field_count, _ = circuit.weights.shape
    check_count("neuron", neuron, 0, neuron_count - 1)
    check_count("feature", feature, 0, feature_count - 1)
    check_count("field", field, 0, field_count - 1)
    return multiple_synapse(circuit.weights[neuron, feature, field], circuit.delays, circuit.tau)


def with_step(layer: SpikingLayer, step: float) -> SpikingLayer:
    """The same weights, thresholds and clock, with a soma that samples its potential every `step`."""
    check_number("step", step)
    settings = replace(layer.synapse.settings, step=step, tick=min(step, layer.synapse.settings.tick))
    return SpikingLayer(MultipleSynapse(layer.synapse.weights, settings), layer.thresholds, layer.clock)


def check_array_size(count: float, element_name: str, parameters: str) -> None:
    if count > _MAX_ARRAY_SIZE:
        raise ValueError(f"{count:,.0f} {element_name} exceed the limit of {_MAX_ARRAY_SIZE:,}: use fewer {parameters}")

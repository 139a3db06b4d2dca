"""The first root of u(t) = theta in closed form, with no time grid."""

import math
from typing import Any

import numpy as np
from scipy.special import lambertw

from snn_torch.analog.circuit import Circuit, compute_input_spikes
from snn_torch.analog.transfer import Array
from snn_torch.nn import SpikingNetwork

_TOLERANCE = 1e-12  # in units of tau; a root on the border of two intervals must count in one of them


def exact_times(network: SpikingNetwork, x: Any) -> Array:
    """Firing times as [rows, neurons], with lateral inhibition off; +inf for a silent neuron.

    From one delayed spike to the next, the potential is (u + v s) exp(-s), with s the time since then in units of tau.
    """
    circuit = Circuit.from_network(network)
    arrivals = circuit.compute_arrival_times(compute_input_spikes(network, x)).clip(max=circuit.duration)
    gains, order = circuit.gains, arrivals.argsort(1)
    starts = np.take_along_axis(arrivals, order, 1)
    intervals = np.diff(starts, append=circuit.duration) / circuit.tau
    u, v = np.zeros((2, len(arrivals), len(circuit.thresholds)))
    times = np.full_like(u, np.inf)
    for subsynapse, start, interval in zip(order.T, starts.T[..., None], intervals.T[..., None], strict=True):
        v = v + math.e * gains[subsynapse]
        s = _find_rising_root(u, v, circuit.thresholds)
        is_in_interval = (s >= -_TOLERANCE) & (s <= interval + _TOLERANCE)
        times = np.minimum(times, np.where(is_in_interval, start + circuit.tau * s, np.inf))
        u, v = (u + v * interval) * np.exp(-interval), v * np.exp(-interval)
    return times


def _find_rising_root(u: Array, v: Array, threshold: Array) -> Array:
    """Where (u + v s) exp(-s) rises through the threshold, by Lambert's W; NaN if its peak lies below."""
    with np.errstate(all="ignore"):
        argument = -threshold / v * np.exp(-u / v)
        has_root = (v > 0) & (argument > -1 / math.e)
        return np.where(has_root, -u / v - lambertw(np.where(has_root, argument, 0)).real, np.nan)

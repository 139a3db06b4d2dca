"""The loops of `Kernel.update_histograms` and `Kernel.sum_lateness`."""

from functools import partial
from typing import Any

import numpy as np

from snn_torch.functional.firing import RESOLUTION
from snn_torch.kernels.cpu.compilation import Array, compile_loop
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.interface import PHI_ONE


@compile_loop
def update_histograms_loop(span: Span, neurons: Any, statistics: Any, keep: float, out: Any) -> None:
    """For a range of neurons. `neurons`, `statistics` and `out` are each a pair of arrays: per level, and the mass."""
    histograms, masses = neurons
    counts, added_masses = statistics
    one = np.float32(PHI_ONE)
    for neuron in range(*fork_range(span)):
        old = histograms[neuron].reshape(-1)
        added = counts[neuron].reshape(-1)
        new = out[0][neuron].reshape(-1)
        out[1][neuron] = mass = np.float32(added_masses[neuron]) / one + np.float32(keep) * masses[neuron]
        rate = np.float32(1) / mass / one if added_masses[neuron] > 0 else np.float32(0)
        phi = 0
        for level in range(counts.shape[2]):
            phi += added[level]
        retained = np.float32(1) - rate * np.float32(phi)
        for index in range(len(new)):
            new[index] = np.float32(added[index]) * rate + old[index] * retained


@partial(compile_loop, reassociates=True)
def sum_lateness_loop(span: Span, first_crossings: Array, earliest: Array, out: Array) -> None:
    """For a range of restarts."""
    for restart in range(*fork_range(span)):
        crossings, sums, squares = first_crossings[restart], 0.0, 0.0
        for row in range(len(crossings)):
            lateness = crossings[row] - earliest[row]
            lateness = lateness if lateness > np.float32(RESOLUTION) else np.float32(0)
            sums, squares = sums + np.float64(lateness), squares + np.float64(lateness * lateness)
        out[0, restart], out[1, restart] = sums, squares

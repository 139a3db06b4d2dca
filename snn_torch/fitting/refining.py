"""From neurons that have learnt rounded rows to neurons that have learnt the exact ones."""

import math

import numpy as np

from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.interface import NeighbourhoodTable
from snn_torch.nn import AveragingRule
from snn_torch.shapes import Levels


def refine_on_exact_levels(
    rule: AveragingRule,
    neurons: NeuronHistograms,
    levels: Levels,
    phi_table: NeighbourhoodTable,
    max_passes: int,
    tol: float,
    lateness: float,
) -> NeuronHistograms:
    """Learn at a rate of 1 until the clusters' fractions, or their `lateness`, change by less than `tol`.

    Rows with equal rounded values change cluster together, so with few features this can need several passes.
    """
    previous_crossing = math.inf
    for _ in range(max_passes):
        statistics = rule.build_table(neurons.histograms).collect_statistics(levels, phi_table)
        previous_mass = neurons.mass.cpu().numpy()
        neurons = rule.update(neurons, statistics, keep=0.0)
        mass = neurons.mass.cpu().numpy()
        mean_crossing = float(statistics.first_crossings.cpu().numpy().mean(dtype=np.float64))
        moved_fraction = abs(mass / mass.sum() - previous_mass / previous_mass.sum()).sum()
        if previous_crossing - mean_crossing <= tol * lateness or moved_fraction <= tol:
            break
        previous_crossing = mean_crossing
    return neurons

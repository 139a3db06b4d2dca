"""Escapes a local optimum in which two neurons share one class, and another neuron covers two."""

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from snn_torch.fitting.merging import learn_groups
from snn_torch.fitting.model_selection import find_cheapest_pair
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn import AveragingRule
from snn_torch.shapes import Levels

_MAX_ROWS = 2048  # from which a move is chosen
_MAX_MOVES, _EPOCH_COUNT, _POWER_ITERATIONS = 3, 6, 4
_MIN_GAIN_RATIO = 1.2  # of a split's gain to a merge's cost, for a move to be tried


def relocate_neurons(
    rule: AveragingRule, neurons: NeuronHistograms, levels: Levels, labels: Int64[Tensor, "rows"]
) -> NeuronHistograms:
    """Move a redundant neuron into the most elongated cluster while that makes the winners fire earlier."""
    stride, count = 1 + (len(levels) - 1) // _MAX_ROWS, len(neurons.mass)
    for _ in range(_MAX_MOVES):
        if (groups := _propose_groups(levels[::stride], labels[::stride], count)) is None:
            break
        moved = learn_groups(levels[::stride], groups, count)
        batch = rule.encode_levels(levels)
        for _ in range(_EPOCH_COUNT):
            statistics, lateness = rule.compete(moved.histograms, batch)
            moved = rule.update(moved, statistics, keep=0.0)
        if not statistics.wins.all() or lateness.sum() >= rule.compete(neurons.histograms, batch)[1].sum():
            break
        neurons, labels = moved, rule.build_table(moved.histograms).find_first_spikes(levels, 1)[1][:, 0]
    return neurons


def _propose_groups(levels: Levels, labels: Tensor, count: int) -> Tensor | None:
    """The labels with the closest two clusters merged and another halved, if that lowers the squared distances."""
    members = torch.nn.functional.one_hot(labels, count).float()
    if count < 3 or not (sizes := members.sum(0)).all():
        return None
    means = members.T @ levels.float() / sizes[:, None]
    separation = torch.cdist(means, means).square().fill_diagonal_(torch.inf)
    kept, freed, cost = find_cheapest_pair(separation.cpu().numpy(), sizes.cpu().numpy())
    offsets = levels - means[labels]
    positions = offsets.new_tensor(np.random.default_rng(0).normal(size=len(levels)))
    for _ in range(_POWER_ITERATIONS):  # Oja's rule finds each cluster's longest axis
        axes = torch.nn.functional.normalize((members * positions[:, None]).T @ offsets)
        positions = (offsets * axes[labels]).sum(1)
    gains = (positions.abs() @ members).square() / sizes
    gains[[kept, freed]] = 0
    if gains.max() <= _MIN_GAIN_RATIO * cost:
        return None
    return labels.masked_fill(labels == freed, kept).masked_fill((labels == gains.argmax()) & (positions > 0), freed)

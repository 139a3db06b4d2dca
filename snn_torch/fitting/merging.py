"""From a hidden layer's assemblies to the few neurons that their labels need."""

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.fitting.hidden_layer import HiddenLayer
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn.learning import AveragingRule, EncodedBatch
from snn_torch.shapes import LEVELS, Levels

RowIndices = Int64[Tensor, "rows"]

MIN_ROWS_PER_NEURON = 3  # the weights of a neuron that has learnt fewer would reveal them
_MAX_ERROR_FRACTION = 0.002  # of an assembly's rows
_CHUNK_SIZE = 1 << 21  # crossings


def learn_groups(levels: Levels, groups: RowIndices, group_count: int) -> NeuronHistograms:
    """One neuron per group, which has learnt that group's rows by the averaging rule."""
    feature_count = levels.shape[1]
    pools = groups[:, None] * feature_count + torch.arange(feature_count, device=levels.device)
    counts = (pools * LEVELS + levels).flatten().bincount(minlength=group_count * feature_count * LEVELS)
    mass = groups.bincount(minlength=group_count).float()
    return NeuronHistograms(counts.view(group_count, feature_count, LEVELS) / mass.clamp(min=1)[:, None, None], mass)


def merge_neurons(
    rule: AveragingRule, hidden: HiddenLayer, assemblies: Int64[Tensor, "neurons"], keep_detail: bool
) -> tuple[NeuronHistograms, Int64[Tensor, "merged"]]:
    """Neurons for `rule`, and their assemblies.

    Each assembly starts as one neuron. Those that mislabel rows are halved until few rows are; with `keep_detail`, all
    are halved as often as `MIN_ROWS_PER_NEURON` allows.
    """
    batch, labels = rule.encode_levels(hidden.batch.levels), assemblies[hidden.winners]
    separation, mass = np.nan_to_num(hidden.separation, posinf=0), hidden.neurons.mass.double().cpu().numpy()
    groups, owners = assemblies.cpu().numpy().copy(), list(range(int(assemblies.max()) + 1))
    indivisible: set[int] = set()
    if not keep_detail:
        # A row that the hidden layer labels clearly must stay clear of the border. One at the border may cross it.
        max_ratios = 0.6 + 0.45 * _compare_assemblies(rule, hidden.neurons, assemblies, batch, labels)[0]
        max_error_counts = _MAX_ERROR_FRACTION * labels.bincount()
    while True:
        row_groups, merged_assemblies = labels.new_tensor(groups)[hidden.winners], labels.new_tensor(owners)
        neurons = learn_groups(batch.levels, row_groups, len(owners))
        error_counts = np.ones(len(owners), np.int64)
        if not keep_detail:
            ratios, competitors = _compare_assemblies(rule, neurons, merged_assemblies, batch, labels)
            is_error = ratios > max_ratios
            is_error &= (labels[is_error].bincount(minlength=len(max_error_counts)) > max_error_counts)[labels]
            involved = torch.cat([row_groups[is_error], competitors[is_error]])
            error_counts = involved.bincount(minlength=len(owners)).cpu().numpy()
        error_counts[list(indivisible)] = 0
        if not error_counts.any():
            return neurons, merged_assemblies
        for group in np.flatnonzero(2 * error_counts >= error_counts.max()).tolist():
            members = np.flatnonzero(groups == group)
            if len(half := _bisect_neurons(separation[np.ix_(members, members)], mass[members])):
                groups[members[half]] = len(owners)
                owners.append(owners[group])
            else:
                indivisible.add(group)


def _compare_assemblies(
    rule: AveragingRule, neurons: NeuronHistograms, assemblies: Tensor, batch: EncodedBatch, labels: RowIndices
) -> tuple[Float[Tensor, "rows"], RowIndices]:
    """Each row's lateness in its assembly over that of the first neuron of any other, and that neuron."""
    assemblies, order = assemblies.sort(stable=True)
    table, sizes = rule.build_table(neurons.histograms[order]), assemblies.bincount().tolist()
    ratios, competitors = batch.earliest.new_empty(len(labels)), torch.empty_like(labels)
    for label, members in enumerate(torch.arange(len(order)).split(sizes)):
        columns = slice(int(members[0]), int(members[-1]) + 1)
        for rows in (labels == label).nonzero()[:, 0].split(1 + _CHUNK_SIZE // len(order)):
            crossings, earliest = table.compute_crossings(batch.levels[rows]), batch.earliest[rows]
            lateness = crossings[:, columns].amin(1) - earliest
            crossings[:, columns] = torch.inf
            first_crossings, first_neurons = crossings.min(1)
            ratios[rows], competitors[rows] = (
                lateness / (first_crossings - earliest).clamp(min=1e-9),
                order[first_neurons],
            )
    return ratios, competitors


def _bisect_neurons(separation: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """The indices of one half of some neurons, split along their longest axis; empty if a half would be too small."""
    first = separation[(separation @ mass).argmax()]
    positions = first - separation[first.argmax()]
    order = positions.argsort(stable=True)
    lower_mass = mass[order].cumsum()[:-1]
    upper_mass = mass.sum() - lower_mass
    lower_sums = (mass * (positions - np.average(positions, weights=mass)))[order].cumsum()[:-1]
    is_allowed = np.minimum(lower_mass, upper_mass) >= MIN_ROWS_PER_NEURON
    explained_variance = np.where(is_allowed, lower_sums**2 / (lower_mass * upper_mass), -1)
    return order[: explained_variance.argmax() + 1] if is_allowed.any() else order[:0]

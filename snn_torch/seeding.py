"""Neuron initialisation: each new neuron learns one row for which the existing neurons fire late."""

import math

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn.learning import AveragingRule, EncodedBatch
from snn_torch.shapes import MIN_LEVELS, Levels, PerRestart

_HIDDEN_LAYER_ROUNDS = 4
_COARSE_LEVEL_COUNTS = MIN_LEVELS, 2 * MIN_LEVELS
_MAX_ROUNDING_LATENESS = 0.03  # as a fraction of the seeds' lateness; less does not change the clusters


def seed(
    rule: AveragingRule,
    levels: Levels,
    neuron_count: int,
    restart_count: int,
    rng: np.random.Generator,
    may_round: bool,
) -> tuple[AveragingRule, NeuronHistograms, PerRestart]:
    """The rule to learn with, every restart's neurons, and their winners' lateness.

    Fewer distinct rows than `neuron_count` give fewer neurons. With `may_round`, the rule has the fewest levels that
    add little lateness, because such tables are much faster to build and to read.
    """
    draws = rng.random((restart_count, neuron_count, count_trials(neuron_count)))
    draws[:, 0] = draws[:, 0, :1]  # the first seed is a uniformly random row
    initial_lateness = rule.gain.new_ones(restart_count, len(levels))
    level_counts = []
    if may_round:
        coarse_rule = rule.reduce_levels(_COARSE_LEVEL_COUNTS[-1])
        rows, lateness = _select_seeds(coarse_rule, coarse_rule.round_levels(levels), initial_lateness, draws)
        bound = _MAX_ROUNDING_LATENESS * float(lateness.sum(1).min()) / len(levels)
        level_counts = [
            count for count in _COARSE_LEVEL_COUNTS if rule.tuning.estimate_rounding_lateness(count) < bound
        ]
    if level_counts:
        rule = rule.reduce_levels(level_counts[0])
    else:
        rows, lateness = _select_seeds(rule, levels, initial_lateness, draws)
    seed_levels = levels.index_select(0, rows[:, (rows >= 0).all(0)].ravel())
    return rule, rule.initialise_histograms(rule.round_levels(seed_levels)), lateness


def select_next_seed(
    rule: AveragingRule, batch: EncodedBatch, lateness: PerRestart, neuron_count: int, rng: np.random.Generator
) -> tuple[Int64[Tensor, "restarts"], PerRestart]:
    """For each restart, the best of a few late rows, and the winners' lateness once a neuron has learnt it."""
    draws = rng.random((len(lateness), 1, count_trials(neuron_count)))
    rows, lateness = _select_seeds(rule, batch.levels, lateness, draws)
    return rows[:, 0], lateness


def seed_hidden_layer(
    rule: AveragingRule, levels: Levels, neuron_count: int, rng: np.random.Generator
) -> NeuronHistograms:
    """Draw many seeds per round, in proportion to lateness. They follow the density and still cover all rows."""
    device = levels.device
    row_bytes = levels.cpu().contiguous().numpy().view(f"V{levels.shape[1]}")[:, 0]
    distinct_rows = torch.from_numpy(np.unique(row_bytes, return_index=True)[1]).to(device)
    batch, neuron_count = rule.encode_levels(levels[distinct_rows]), min(neuron_count, len(distinct_rows))
    lateness, rows = batch.earliest.new_ones(len(distinct_rows)), distinct_rows[:0]
    totals = {math.ceil(neuron_count * (index + 1) / _HIDDEN_LAYER_ROUNDS) for index in range(_HIDDEN_LAYER_ROUNDS)}
    for total in sorted(totals):
        keys = lateness / torch.from_numpy(rng.exponential(size=len(lateness))).to(device)
        new_rows = keys.index_fill(0, rows, -1).topk(total - len(rows)).indices
        rows = torch.cat([rows, new_rows])
        if total < neuron_count:
            new_neurons = rule.initialise_histograms(batch.levels[new_rows])
            lateness = lateness.minimum(rule.compete(new_neurons.histograms, batch)[1][0])
    return rule.initialise_histograms(batch.levels[rows])


def revive(
    rule: AveragingRule, neurons: NeuronHistograms, batch: EncodedBatch, restart_count: int, rng: np.random.Generator
) -> NeuronHistograms:
    """Reseed each neuron that wins no row of `batch`."""
    statistics, lateness = rule.compete(neurons.histograms, batch, torch.zeros(restart_count))
    histograms, mass = neurons.histograms.clone(), neurons.mass.clone()
    neurons_per_restart = len(mass) // restart_count
    for idle in (statistics.wins == 0).nonzero()[:, 0].tolist():
        restart = slice(idle // neurons_per_restart, idle // neurons_per_restart + 1)
        row, lateness[restart] = select_next_seed(rule, batch, lateness[restart], neurons_per_restart, rng)
        histograms[idle : idle + 1], mass[idle : idle + 1] = rule.initialise_histograms(batch.levels[row])
    return NeuronHistograms(histograms, mass)


def count_trials(neuron_count: int) -> int:
    return min(2 + int(math.log(neuron_count)), 8)


def _select_seeds(
    rule: AveragingRule, levels: Levels, lateness: PerRestart, draws: np.ndarray
) -> tuple[Int64[Tensor, "restarts seeds"], PerRestart]:
    return rule.kernel_type.select_seeds(levels, rule.tuning.pair_lateness, rule.gain, lateness, draws)

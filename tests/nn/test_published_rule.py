"""The published rule against the chapter's algorithm, written as a plain loop."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from snn_torch import Coding, Neighbourhood, Published, SpikingClusterer, Term
from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.nn import CrispHead, PopulationEncoder, PublishedRule, tabulator

PHI = {
    "winner": lambda g: float(g == 0),
    "gaussian": lambda g: math.exp(-g * g / 2),
    "paraboloid": lambda g: max(0, 1 - g * g),
    "mexican_hat": lambda g: (1 - g * g) * math.exp(-g * g / 2),
}
TERMS = {1: {"small": Term.gaussian(0, 0.4), "large": Term.triangular(0, 1, 2)}}


def compute_firing_time(weights, arrivals, threshold):
    previous_potential = 0
    for step in range(1, 101):
        lag = np.maximum(step / 4 - arrivals, 0) / 3
        potential = (weights * lag * np.exp(1 - lag)).sum()
        if potential >= threshold:
            return (step - 1 + (threshold - previous_potential) / (potential - previous_potential)) / 4
        previous_potential = potential
    return math.inf


@pytest.mark.parametrize("kind", PHI)
def test_batch_size_1_matches_sequential_algorithm(rng, kind):
    settings = Published(rate=0.3, rate_decay=0.5, alpha=-2, beta=0.2, nu=2, threshold=19, max_weight=2, initial_low=0)
    # For initial weights from 0 to max_weight, the unit of width is 8 ticks: a time of 1/4.
    neighbourhood = Neighbourhood(kind, width=0.8 * 4, schedule="geometric", gamma=0.6)
    model = SpikingClusterer(3, learning=settings, neighbourhood=neighbourhood, batch_size=1, random_state=0)
    learner = model.learner(rng.random((12, 2)))
    weights, pool = learner.weights.double().numpy(), learner.rule.encoder.pool_spikes[0].numpy()
    kappa, initial_weights = 1 - 2**2 / (2 * math.log(0.2 / 1.2)), weights.copy()
    for epoch in range(3):
        for batch in learner.iterate_batches():
            (levels,) = batch.levels.numpy()
            arrivals = pool[levels][..., None] + np.arange(12)
            times = [compute_firing_time(neuron_weights, arrivals, 19) for neuron_weights in weights]
            for j, time in enumerate(times):
                if time < math.inf:
                    window = 1.2 * np.exp(-((arrivals - time + 2) ** 2) / (2 * (kappa - 1))) - 0.2
                    phi = PHI[kind]((time - min(times)) / (0.8 * 0.6**epoch))
                    weights[j] = np.clip(weights[j] + 0.3 * 0.5**epoch * phi * window, 0, 2)
            learner.learn_batch(batch)
        learner.end_epoch()
    assert np.abs(weights - initial_weights).max() > 0.5
    assert (weights.min(), weights.max()) == (0, 2)
    np.testing.assert_allclose(learner.weights, weights, atol=1e-3)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("terms", [None, TERMS])
@pytest.mark.parametrize("rows", [1, 7, 60])
def test_partial_and_full_tables_match_dense_network(rng, backend, terms, rows, monkeypatch):
    monkeypatch.setattr(tabulator, "_MAX_RESPONSE_SIZE", 0)  # tabulate distinct pools one at a time
    x = torch.tensor(rng.random((60, 2)))
    rule = PublishedRule(PopulationEncoder.from_data(x, terms=terms), Published(), backend=backend)
    weights = rule.random_weights(9, rng) * torch.linspace(0.02, 0.5, 9)[:, None, None, None]
    expected = rule.network(weights, CrispHead())(x[:rows])
    assert expected.isinf().any() and expected.isfinite().any()
    assert_close(rule.firing_times(weights, rule.encode_values(x[:rows]).levels).double(), expected, rtol=0, atol=1e-3)


def test_batch_change_is_sum_over_rows(rng):
    x = torch.tensor(rng.random((500, 3)))
    rule = PublishedRule(PopulationEncoder.from_data(x, Coding(6, 0)), Published())
    levels = rule.encode_values(x).levels
    times = rule.firing_times(rule.random_weights(4, rng), levels)
    times[7], times[8, 1] = torch.inf, torch.inf
    phi = rule.cooperate(times[:, None], 0.3, "mexican_hat")
    assert not phi[7].any() and phi[8, 1] == 0
    parts = [rule.change(levels[rows], times[rows], phi[rows]) for rows in (slice(123), slice(123, None))]
    assert_close(rule.change(levels, times, phi), sum(parts), rtol=1e-4, atol=1e-3)


def test_lowest_index_wins_simultaneous_spikes():
    times = torch.tensor([[[5.0, 4, 4], [1, 2, torch.inf]]])
    assert PublishedRule.cooperate(times, 0.0, "winner").tolist() == [[0, 1, 0, 1, 0, 0]]


def test_level_beyond_table_raises():
    kernel = NumbaKernel(torch.zeros(1, 3, 2, 1))
    with pytest.raises(ValueError, match="below the table's 3"):
        kernel.compute_crossings(torch.tensor([[3]], dtype=torch.uint8))

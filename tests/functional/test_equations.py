"""Each equation against a closed form, a plain loop or an invariant."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from snn_torch import Averaging, Neighbourhood
from snn_torch.functional import encoding, firing, hebbian, membership, synapse

INF = math.inf


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def test_field_centres_match_bohte():
    assert_close(encoding.field_centres(4, 3), make_tensor([-0.25, 0.25, 0.75, 1.25, 0.25, 0.5, 0.75]))


def test_activation_is_gaussian():
    activation = encoding.gaussian_activation(make_tensor([0.5]), make_tensor([0.5, 0.3]), make_tensor([0.1, 0.2]))
    assert_close(activation, make_tensor([[1, math.exp(-0.5)]]))


def test_spike_times_are_floored_and_the_dead_zone_is_silent():
    activation = make_tensor([1.0, 0.55, 0.125, 0.12])
    assert encoding.spike_times(activation, 10.0, 1.0, 0.125).tolist() == [0, 4, 8, INF]
    assert encoding.spike_times(activation, 10.0, 0.25, 0.0).tolist() == [0, 4.5, 8.75, 8.75]


def test_response_is_causal_and_peaks_at_tau():
    assert_close(synapse.spike_response(make_tensor([-INF, -1, 0, 3, 6]), 3.0), make_tensor([0, 0, 0, 1, 2 / math.e]))


def test_first_crossing_is_interpolated():
    margins = make_tensor([[-3, -1, 3, -1, 5], [-1, -1, -1, -1, -1], [2, 3, 4, 5, 6], [-1, 0, -1, -1, -1]])
    assert firing.first_crossing(margins).tolist() == [1.25, INF, 0, 1]


def test_lowest_index_wins_a_tie_and_silent_row_has_no_winner():
    times = make_tensor([[2, 1, 1], [INF, INF, INF], [INF, 5, 4]])
    assert firing.find_first_spike(times).tolist() == [1, -1, 2]
    assert firing.inhibit(times).tolist() == [[INF, 1, INF], [INF] * 3, [INF, INF, 4]]


def test_window_peaks_at_alpha_and_changes_sign_nu_from_it():
    assert_close(hebbian.learning_window(make_tensor([-3, -5, -1, 100]), -3.0, 0.2, 2.0), make_tensor([1, 0, 0, -0.2]))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("winner", [1, 0, 0]),
        ("gaussian", [1, math.exp(-0.125), math.exp(-2)]),
        ("paraboloid", [1, 0.75, 0]),
        ("mexican_hat", [1, 0.75 * math.exp(-0.125), -3 * math.exp(-2)]),
    ],
)
def test_neighbourhoods_match_closed_forms(kind, expected):
    assert_close(hebbian.neighbourhood(make_tensor([0, 0.5, 2]), kind), make_tensor(expected))


def test_schedules_match_closed_forms():
    assert hebbian.neighbourhood_width(Neighbourhood(width=2, gamma=4), 8) == pytest.approx(2 * math.exp(-2))
    assert hebbian.neighbourhood_width(Neighbourhood(width=2, schedule="geometric", gamma=0.5), 3) == 0.25
    assert hebbian.learning_rate(Averaging(rate=0.8, rate_decay=0.5), 2) == 0.2


@given(st.integers(0, 1000), st.floats(1.2, 5))
def test_heads_match_the_textbook_formulas(seed, zeta):
    distance = np.random.default_rng(seed).uniform(0.01, 5, (7, 4))
    fuzzy = 1 / ((distance[:, :, None] / distance[:, None]) ** (1 / (zeta - 1))).sum(2)
    spread = (fuzzy**zeta * distance).sum(0) / (fuzzy**zeta).sum(0)
    sums = membership.spread_sums(make_tensor(distance), zeta)
    assert_close(membership.fuzzy(make_tensor(distance), zeta), make_tensor(fuzzy))
    assert_close(sums[0] / sums[1], make_tensor(spread))
    typicality = 1 / (1 + (distance / spread) ** (1 / (zeta - 1)))
    assert_close(membership.possibilistic(make_tensor(distance), make_tensor(spread), zeta), make_tensor(typicality))


@pytest.mark.parametrize("zeta", [1.0, 1.0001, 2.0, 100.0])
def test_heads_handle_zero_and_infinite_distances(zeta):
    distance = torch.tensor([[0, 1e-6, 3], [INF, INF, INF], [INF, 2, INF]])
    assert membership.fuzzy(distance, zeta).tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]
    typicality = membership.possibilistic(distance, torch.tensor([0.0, 1, 1]), zeta)
    assert typicality[0, 0] == 1
    assert typicality[1].tolist() == [0, 0, 0]

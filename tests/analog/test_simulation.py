"""The circuit in time and the torch network, both against the exact root of u(t) = theta."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from sklearn.datasets import load_iris

from snn_torch import SpikingClusterer, analog
from snn_torch.analog.circuit import Circuit

IRIS = load_iris().data
ROWS = IRIS[::6]


@pytest.fixture(scope="module", params=["averaging", "published"])
def model(request):
    return SpikingClusterer(3, learning=request.param, random_state=0).fit(IRIS)


def estimate_convergence_order(steps, times, exact):
    """The slope of the error against the step, on logarithmic axes."""
    has_spike = np.isfinite(exact)
    errors = [np.mean(np.abs(np.asarray(actual)[has_spike] - exact[has_spike])) for actual in times]
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


def test_exact_times_match_numerical_root(model):
    network, t = model.network_, np.linspace(0, 25, 501)
    layer, spikes = network.layer, network.encoder(torch.tensor(ROWS[::4])).numpy()

    def compute_margin(t, row, j):
        lags = np.maximum(np.subtract.outer(t, spikes[row, ..., None] + np.arange(12)), 0) / 3
        clock = np.maximum(t - layer.clock.delay, 0) / 3
        drive = (layer.synapse.weights[j].numpy() * lags * np.exp(1 - lags)).sum((-1, -2, -3))
        return drive + layer.clock.weight * clock * np.exp(1 - clock) - float(layer.thresholds[j])

    for (row, j), time in np.ndenumerate(analog.exact_times(network, ROWS[::4])):
        above = np.flatnonzero(compute_margin(t, row, j) >= 0)
        expected = brentq(compute_margin, t[above[0] - 1], t[above[0]], (row, j), xtol=1e-13) if len(above) else np.inf
        assert time == pytest.approx(expected, abs=1e-10)


def test_each_firing_neuron_gives_one_spike_of_unit_area(model):
    simulation, has_spike = (
        analog.simulate(model.network_, IRIS, 1 / 64),
        np.isfinite(analog.exact_times(model.network_, IRIS)),
    )
    assert np.array_equal(simulation.counts, has_spike)
    assert_allclose(simulation.spikes.sum(2) / 64, has_spike)
    assert np.array_equal(simulation.times.argmin(1), model.labels_)


def test_simulated_potential_matches_network(model):
    expected = model.network_.potentials(torch.tensor(ROWS))
    errors = [
        np.abs(analog.simulate(model.network_, ROWS, 0.25 / n).potential[..., ::n] - expected.numpy()).max()
        for n in (16, 64)
    ]
    # A triangle rounds the corner at which a response starts, over its own width.
    assert errors[1] < errors[0] / 3.5 < 1e-3 * expected.max()


def test_times_converge_at_second_order_and_pulses_follow_within_one_step(model):
    steps, exact = 0.5 ** np.arange(6, 11), analog.exact_times(model.network_, ROWS)
    simulations = [analog.simulate(model.network_, ROWS, step) for step in steps]
    assert estimate_convergence_order(steps, [simulation.times for simulation in simulations], exact) == pytest.approx(
        2, abs=0.2
    )
    for step, simulation in zip(steps, simulations, strict=True):
        pulse_delays = (simulation.t[simulation.spikes.argmax(2)] - exact)[np.isfinite(exact)]
        assert_allclose(pulse_delays, step / 2, atol=0.55 * step)


def test_torch_network_converges_at_second_order(model):
    network, steps = model.network_, 0.5 ** np.arange(5, 9)
    times = [analog.with_step(network.layer, step)(network.encoder(torch.tensor(ROWS))) for step in steps]
    assert estimate_convergence_order(steps, times, analog.exact_times(network, ROWS)) == pytest.approx(2, abs=0.2)


def test_after_potential_matches_equation_30(model):
    simulation = analog.simulate(model.network_, IRIS[0], 1 / 32, analog.Refractory(weight=1e5, delay=0.5, tau=12))
    j = model.labels_[0]
    expected = analog.feedback(1e5, 0.5, 12).impulse(simulation.t - simulation.t[simulation.spikes[0, j].argmax()])
    assert_allclose((simulation.potential - simulation.membrane)[0, j], expected, atol=2e-3 * expected.max())


def test_short_refractory_period_allows_second_spike(model):
    short_refractory = analog.Refractory(weight=5 * float(model.network_.layer.thresholds[0]), tau=0.1)
    assert analog.simulate(model.network_, IRIS[0], refractory=short_refractory).counts.max() > 1


def test_trained_synapse_has_network_weights(model):
    system = analog.trained_synapse(model.network_, 2, 1, 5)
    assert system(0) == pytest.approx(np.e * 3 * float(model.network_.layer.synapse.weights[2, 1, 5].sum()), rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: analog.simulate(model, IRIS), "network_"),
        (lambda model: analog.simulate(model.network_, IRIS[:, :3]), "takes 4 features; got 3"),
        (lambda model: analog.simulate(model.network_, IRIS, step=1e-9), "exceed the limit"),
        (lambda model: analog.simulate(model.network_, IRIS, step=1), "at most the refractory delay"),
        (lambda model: analog.exact_times(model.network_, [1, 2, np.nan, 4]), "NaN"),
        (lambda model: analog.exact_times(model.network_, np.ones((10**6, 4), np.uint8)), "exceed the limit"),
        (lambda model: analog.trained_synapse(model.network_, 3, 0, 0), "neuron must be .* 0 to 2"),
    ],
)
def test_invalid_input_raises(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)


def test_weights_that_require_gradients_give_same_circuit(model):
    (network := deepcopy(model.network_)).layer.synapse.weights.requires_grad_()
    assert np.array_equal(Circuit.from_network(network).weights, Circuit.from_network(model.network_).weights)

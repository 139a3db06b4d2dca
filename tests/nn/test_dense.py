"""The dense reference against the equations, written as plain loops."""

import math

import numpy as np
import pytest
import torch
from scipy.special import lambertw
from torch import nn

from snn_torch import Coding, Synapses
from snn_torch.functional.ranges import create_linear_scale
from snn_torch.nn import LateralInhibition, MultipleSynapse, PopulationEncoder, SpikingLayer


def create_unit_scale(feature_count):
    return create_linear_scale(torch.zeros(feature_count), torch.ones(feature_count))


def test_potentials_are_the_sum_of_delayed_weighted_responses(rng):
    weights, spikes = rng.normal(size=(2, 2, 3, 4)), np.array([[[0, 1.5, math.inf], [2.03125, 0.25, 3]]])
    settings = Synapses(delays=4, delay_step=1.5, tau=2)
    expected = np.zeros((2, settings.steps))
    for j, i, field, p, step in np.ndindex(*weights.shape, settings.steps):
        t = step * settings.step - spikes[0, i, field] - 1.5 * p
        expected[j, step] += weights[j, i, field, p] * t / 2 * math.exp(1 - t / 2) if t > 0 else 0
    potentials = MultipleSynapse(torch.tensor(weights), settings)(torch.tensor(spikes))
    np.testing.assert_allclose(potentials[0], expected, atol=1e-12)


@pytest.mark.parametrize("step", [0.25, 0.03125])
def test_firing_time_is_the_exact_root_to_second_order(step):
    weights = torch.zeros(1, 1, 1, 12)
    weights[..., 2] = 2
    layer = SpikingLayer(MultipleSynapse(weights, Synapses(step=step)), 1.5)
    exact = 1 + 2 - 3 * lambertw(-0.75 / math.e).real
    assert layer(torch.ones(1, 1, 1)).item() == pytest.approx(exact, abs=step**2 / 8)


def test_modules_compose_and_inhibition_leaves_one_spike():
    torch.manual_seed(0)
    network = nn.Sequential(
        PopulationEncoder(create_unit_scale(2)),
        SpikingLayer(MultipleSynapse(torch.rand(5, 2, 12, 12)), 8),
        LateralInhibition(),
    )
    times = network(torch.rand(20, 2, requires_grad=True))
    assert times.isfinite().sum(1).tolist() == [1] * 20
    assert not times.requires_grad
    assert not list(network.parameters())


def test_most_activated_field_fires_first_and_distant_fields_are_silent():
    spikes = PopulationEncoder(create_unit_scale(1), Coding(6, 0, narrow_width=0.1, dead_zone=0.1, tick=1))(
        torch.tensor([[0.4]])
    )
    assert spikes[0, 0].tolist() == [math.inf, math.inf, 0, math.inf, math.inf, math.inf]


def test_pool_size_is_set_per_feature():
    encoder = PopulationEncoder(create_unit_scale(2), Coding([4, 7], [0, 1], dead_zone=0))
    assert encoder(torch.rand(3, 2)).isfinite().sum(2).tolist() == [[4, 8]] * 3
    with pytest.raises(ValueError, match="2 pool sizes, but the data has 3"):
        PopulationEncoder(create_unit_scale(3), Coding([4, 7]))


def test_gap_between_fields_raises():
    with pytest.raises(ValueError, match="fire no receptive neuron"):
        PopulationEncoder(create_unit_scale(1), Coding(4, 0, narrow_width=0.01))

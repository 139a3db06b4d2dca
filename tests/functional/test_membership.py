"""The heads at the ends of the fuzzifier's range, against their limits and against 60-digit arithmetic."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from torch.testing import assert_close

from snn_torch import Head, SpikingClusterer
from snn_torch.functional import membership

INF = torch.inf
FUZZIFIERS = [1.0, 1 + 1e-9, 2.0, 1e3, 1e6, 1e300]


@pytest.fixture
def distance(rng):
    return torch.from_numpy(rng.uniform(0.01, 5, (20, 3)))


def compute_spread(distance, zeta):
    return torch.div(*membership.spread_sums(distance, zeta))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("zeta", FUZZIFIERS)
def test_heads_handle_zero_and_infinite_distances(zeta, dtype):
    distance = torch.tensor([[0, 1e-6, 3], [INF, INF, INF], [INF, 2, INF], [1e-6, 1e30, INF], [0, 0, 1]], dtype=dtype)
    fuzzy = membership.fuzzy(distance, zeta)
    assert fuzzy[:3].tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]
    assert fuzzy[3].sum() == pytest.approx(1)
    assert fuzzy[4].tolist() == ([1, 0, 0] if zeta == 1 else [0.5, 0.5, 0])
    typicality = membership.possibilistic(distance, torch.tensor([0, 1, 1e-3], dtype=dtype), zeta)
    assert (typicality[distance == 0] == 1).all()
    assert not typicality[distance == INF].any()
    assert not fuzzy[distance == INF].any()
    assert ((typicality >= 0) & (typicality <= 1)).all()
    assert membership.spread_sums(distance, zeta).isfinite().all()


def test_heads_are_crisp_for_fuzzifier_just_above_1(distance):
    zeta, spreads = 1 + 1e-9, compute_spread(distance, 1.0)
    assert_close(membership.fuzzy(distance, zeta), membership.crisp(distance))
    assert_close(membership.possibilistic(distance, spreads, zeta), membership.possibilistic(distance, spreads, 1.0))
    assert_close(compute_spread(distance, zeta), spreads)


@pytest.mark.parametrize("zeta", [150.0, 200.0, 1e3, 1e6])
def test_spread_is_accurate_where_weights_underflow(distance, zeta):
    with localcontext(prec=60):
        exact, power = np.vectorize(Decimal)(distance.numpy()), Decimal(zeta)
        unnormalised = exact ** (1 / (1 - power))
        weight = (unnormalised / unnormalised.sum(1, keepdims=True)) ** power
        expected = ((weight * exact).sum(0) / weight.sum(0)).astype(float)
    np.testing.assert_allclose(compute_spread(distance, zeta), expected, rtol=1e-9)
    np.testing.assert_allclose(compute_spread(distance.float(), zeta), expected, rtol=1e-4)


def test_spread_converges_for_large_fuzzifier(distance):
    weight = distance.log().mean(1, keepdim=True).exp() / distance
    assert_close(compute_spread(distance, 1e300), (weight * distance).sum(0) / weight.sum(0))


@pytest.mark.parametrize("zeta", FUZZIFIERS)
def test_spread_sums_add_across_batches(distance, zeta):
    batch_sums = sum(membership.spread_sums(batch, zeta) for batch in distance.split(7))
    assert_close(batch_sums, membership.spread_sums(distance, zeta), rtol=1e-12, atol=0)


def test_fitted_head_is_calibrated_for_large_fuzzifier():
    x = load_iris().data
    model = SpikingClusterer(3, head=Head("possibilistic", 1e6), random_state=0).fit(x)
    np.testing.assert_allclose(model.memberships(x), 0.5, atol=1e-4)

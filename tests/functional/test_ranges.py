import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snn_torch.functional.ranges import learn_scale, quantise_values


def learn_range(values, **options):
    scale = learn_scale(torch.tensor(np.reshape(values, (len(values), -1))), **options)
    return scale.knots[:, [0, -1]].tolist()


def test_range_covers_data_without_outliers(rng):
    values = rng.standard_normal(5000)
    assert learn_range(values) == [[values.min(), values.max()]]


@pytest.mark.parametrize("outliers", [[1e6], [-50, 60], [40, 400, 4000, 4e4, -300, -3e3]])
def test_range_excludes_isolated_outliers(rng, outliers):
    values = rng.standard_normal(2000)
    assert learn_range(np.r_[values, outliers]) == learn_range(values)


def test_range_includes_small_class(rng):
    values = np.r_[rng.standard_normal(997), 29.5, 30, 31]
    assert learn_range(values)[0][1] == 31


def test_large_gap_leaves_28_levels_for_remaining_values(rng):
    values = torch.tensor(np.r_[rng.random(1000), [-9999] * 50])[:, None]
    levels = quantise_values(values, learn_scale(values))
    assert len(levels[:1000].unique()) >= 28
    assert levels[1000:].tolist() == [[0]] * 50


def test_shared_range_excludes_constant_columns():
    assert learn_range([[0, 5, 100], [2, 9, 100]], shared=True) == [[0, 9], [0, 9], [100, 100]]


@given(st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=2, max_size=200))
def test_levels_are_monotonic_in_values(values):
    x = torch.tensor(sorted(values), dtype=torch.float64)[:, None]
    levels = quantise_values(x, learn_scale(x))[:, 0].int()
    assert (levels.diff() >= 0).all()
    assert levels[[0, -1]].tolist() == ([0, 255] if x[0] < x[-1] else [0, 0])

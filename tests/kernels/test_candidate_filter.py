"""The CPU's fast paths to levels and labels, compared with the exact computations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snn_torch import OutOfRangeWarning, SpikingClusterer
from snn_torch.functional.ranges import compute_out_of_range_fraction, create_linear_scale, quantise_values
from snn_torch.kernels.cpu import NumbaKernel, candidate_filter
from snn_torch.kernels.cpu.quantisation import compute_range_bounds, count_out_of_range_rows, get_parameters

seeds = st.integers(0, 2**16)


@given(
    seeds,
    st.sampled_from([1, 3, 7, 70]),
    st.sampled_from([1, 3, 4, 5, 12, 17, 40]),
    st.sampled_from([1e-6, 1e-3, 0.3]),
    st.floats(0, 1),
)
def test_filter_never_changes_the_winner(seed, feature_count, neuron_count, spread, slope_spread):
    """Neurons differ in both mid-step margin and slope, so the highest margin is often not the first to fire."""
    generator = torch.Generator().manual_seed(seed)
    mid_margins, slopes = torch.rand(2, feature_count, 256, 1, neuron_count, generator=generator)
    margins = (spread * mid_margins - 0.7 + (3 + slope_spread * slopes) * torch.tensor([[-1], [1]])) / feature_count
    assert_filter_matches_exact_labels(margins, torch.randint(256, (5003, feature_count), generator=generator).byte())


@given(seeds, st.sampled_from([16, 17, 70]), st.sampled_from([33, 100]), st.sampled_from([2, 30]))
def test_block_pruning_never_changes_the_winner(seed, feature_count, neuron_count, noise):
    """Neurons form similar pairs. Some rows' first 16 features match another neuron, so the wrong block leads."""
    rng = np.random.default_rng(seed)
    centres = rng.permutation(rng.uniform(0, 255, (neuron_count, feature_count)).repeat(2, 0)[:neuron_count])
    centres += rng.normal(0, 0.3, centres.shape)
    mid_margins = torch.tensor(np.exp(-(((np.arange(256)[:, None] - centres.T[:, None]) / 80) ** 2))).float()
    rows = rng.normal(centres[rng.integers(neuron_count, size=5003)], noise).clip(0, 255)
    rows[::3, :16] = rng.permutation(rows[::3, :16])
    assert_filter_matches_exact_labels(
        (mid_margins[:, :, None] + torch.tensor([[-4], [2]])) / feature_count, torch.tensor(rows).byte()
    )


def assert_filter_matches_exact_labels(margins, levels):
    kernel, labels = NumbaKernel(margins), torch.empty(len(levels)).int()
    for _ in range(60):  # the filter is built only after enough rows
        if kernel.labeller.candidate_filter is None:
            kernel.write_winners(levels, labels)
    assert kernel.labeller.candidate_filter is not None
    assert torch.equal(labels.long(), kernel.compute_crossings(levels).argmin(1))
    return kernel.labeller.candidate_filter


@pytest.mark.parametrize("allows_permutation", [True, False])
@pytest.mark.parametrize("feature_count", [40, 300])
def test_similar_neurons_use_deficits_from_each_levels_maximum(monkeypatch, rng, feature_count, allows_permutation):
    if not allows_permutation:
        monkeypatch.setattr(candidate_filter, "is_permutation_faster", lambda *_: False)
    mid_margins = torch.tensor(
        rng.random((feature_count, 256, 1, 1)) + 1e-3 * rng.random((feature_count, 256, 1, 5))
    ).float()
    margins = (mid_margins + torch.tensor([[-4], [2]])) / feature_count
    assert (
        assert_filter_matches_exact_labels(
            margins, torch.tensor(rng.integers(256, size=(5003, feature_count))).byte()
        ).slope_ratio
        == 0
    )


@pytest.mark.parametrize(
    ("dtype", "feature_count", "cluster_count"), [("f4", 12, 3), ("f4", 35, 9), ("f4", 35, 30), ("u2", 35, 3)]
)
def test_filtered_loop_quantises_and_validates_raw_values(rng, dtype, feature_count, cluster_count):
    x = (1000 + 3000 * rng.random((20_000, feature_count))).astype(dtype)
    model = SpikingClusterer(cluster_count, max_epochs=2, random_state=0).fit(x[:500])
    expected = model.transform(x).argmin(1)
    for row_count in (20_000, 20_000, 1, 255, 257, 1000):
        assert np.array_equal(model.predict(x[:row_count]), expected[:row_count])
    assert model.get_predictor().get_table(torch.empty(0)).kernel.labeller.candidate_filter is not None
    x[:1000:20, 5] = 4400
    with pytest.warns(OutOfRangeWarning):
        model.predict(x[:1000])
    if dtype == "f4":
        x[15_000, 7] = np.nan
        assert np.array_equal(model.predict(x), model.transform(x).argmin(1))
        x[15_000, 7] = np.inf
        with pytest.raises(ValueError, match="first in row 15000"):
            model.predict(x)


@given(seeds, st.sampled_from([1, 3, 16, 200]), st.sampled_from([1e-20, 1.0, 1e30]), st.sampled_from([0, 1, 3000]))
def test_float32_gives_the_float64_levels_at_every_boundary(seed, feature_count, magnitude, offset):
    """A value near a boundary sends its whole run to float64, so only 2% of the values are near one."""
    rng = np.random.default_rng(seed)
    low = magnitude * (offset + rng.normal(size=feature_count))
    low, high = (
        torch.tensor(end).float().double() for end in (low, low + magnitude * rng.uniform(0.1, 9, feature_count))
    )
    positions = rng.integers(256, size=(100_000 // feature_count, feature_count)).astype(float)
    positions += (rng.random(positions.shape) < 0.02) * (
        rng.choice([-0.5, 0.5], positions.shape) + rng.normal(0, 1e-4, positions.shape)
    )
    x, scale = (low + (high - low) * torch.tensor(positions) / 255).float(), create_linear_scale(low, high)
    assert get_parameters(scale, np.dtype("f4")).scale32 is not None
    assert torch.equal(NumbaKernel.quantise_values(x, scale), quantise_values(x, scale))


@pytest.mark.parametrize(("low", "high"), [(100, 150), (20, 20), (20.5, 20.5), (-90, -10), (300, 400), (-5, 260)])
def test_uint8_bounds_count_the_same_rows_as_float_bounds(low, high):
    knots, x = np.array([[0, 255], [low, high]], float), np.arange(256, dtype=np.uint8).repeat(2).reshape(-1, 2)
    expected = 256 * compute_out_of_range_fraction(torch.tensor(x), create_linear_scale(*torch.tensor(knots).T))
    assert (
        count_out_of_range_rows(x, compute_range_bounds(knots, as_bytes=True))
        == count_out_of_range_rows(x, compute_range_bounds(knots))
        == expected
    )


def test_constant_feature_or_range_beyond_float32_uses_float64():
    for low, high in ((2.0, 2.0), (0.1, 1.0), (-(2.0**127), 2.0**127), (0.0, 2.0**-140)):
        scale = create_linear_scale(*torch.tensor([[0, low], [1, high]], dtype=torch.float64))
        assert get_parameters(scale, np.dtype("f4")).scale32 is None

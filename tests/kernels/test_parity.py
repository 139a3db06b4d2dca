"""The Numba and torch back ends, compared with the dense reference and with each other."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from snn_torch import Coding, SpikingClusterer, Synapses
from snn_torch.functional.ranges import compute_out_of_range_fraction, create_linear_scale, learn_scale
from snn_torch.functional.spaces import compute_principal_axes
from snn_torch.functional.table import LevelResponses
from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.interface import (
    PHI_ONE,
    HebbianStatistics,
    NonFiniteError,
    SpatialDelays,
    tabulate_neighbourhood,
)
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn import MultipleSynapse, SpikingLayer, TableNetwork

seeds = st.integers(0, 2**16)
feature_counts = st.sampled_from([1, 3, 7])
neuron_counts = st.sampled_from([1, 3, 5, 8, 17])
level_counts = st.sampled_from([32, 64, 256])
backends = pytest.mark.parametrize("backend", ["numba", "torch"])


def assert_same_spikes(network, table, x, tolerance):
    """Times agree within `tolerance`, and labels agree unless two spikes are that close."""
    dense, labels = network(x), table.winners(x)
    assert_close(table(x), dense, rtol=0, atol=tolerance)
    first = dense.amin(1)
    assert torch.equal(labels < 0, first.isinf())
    assert_close(dense.gather(1, labels.clamp(min=0).long()[:, None])[:, 0], first, rtol=0, atol=tolerance)
    assert torch.equal(labels[labels >= 0].long(), table(x).argmin(1)[labels >= 0])


@backends
@given(seeds, feature_counts, neuron_counts, st.sampled_from(["fuzzy", "possibilistic"]), st.booleans(), st.booleans())
def test_trained_network_matches_the_dense_reference(
    backend, seed, feature_count, neuron_count, head, as_bytes, is_uneven
):
    rng = np.random.default_rng(seed)
    x = torch.tensor(rng.gamma(3, 20, (200, feature_count)).clip(0, 255))
    x = x.byte() if as_bytes else x
    coding = Coding(rng.integers(5, 12, feature_count).tolist(), 1) if is_uneven else None
    network = (
        SpikingClusterer(neuron_count, head=head, encoder=coding, max_epochs=3, random_state=seed)
        .fit(x[:150] // 2)
        .network_
    )
    table, x = TableNetwork(network, backend), x[-30:]  # some of these lie beyond the range
    assert_same_spikes(network, table, x, tolerance=1e-6)
    assert_close(table.lateness(x), network.lateness(x).float(), rtol=1e-5, atol=2e-6)
    assert_close(table.memberships(x), network.memberships(x).float(), rtol=0, atol=0.02)


@backends
@given(seeds, feature_counts, neuron_counts, st.floats(0.3, 1.3))
def test_random_weights_without_a_clock_match_the_dense_reference(
    backend, seed, feature_count, neuron_count, threshold_ratio
):
    """Crossings are spread over the whole simulation, and many neurons stay silent."""
    x = torch.tensor(np.random.default_rng(seed).random((30, feature_count)))
    network = SpikingClusterer(2, max_epochs=1, encoder=Coding(tick=1), random_state=0).fit(x).network_
    weights = torch.rand(neuron_count, feature_count, 12, 16, generator=torch.Generator().manual_seed(seed)) - 0.3
    synapse = MultipleSynapse(weights, Synapses(delays=16, step=0.5))
    network.layer = SpikingLayer(synapse, threshold_ratio * synapse(network.encoder(x)).amax(2).mean())
    assert_same_spikes(network, TableNetwork(network, backend), x, tolerance=1e-3)


@given(
    seeds,
    feature_counts,
    neuron_counts,
    st.integers(1, 3),
    st.integers(2, 4),
    st.sampled_from(["winner", "mexican_hat"]),
    level_counts,
)
def test_statistics_are_identical_with_ties_and_silent_rows(
    seed, feature_count, neuron_count, restart_count, step_count, kind, level_count
):
    generator = torch.Generator().manual_seed(seed)
    margins = torch.randint(
        -8, 6, (feature_count, level_count, step_count, restart_count * neuron_count), generator=generator
    ).float()
    margins[:, :, 0] = -4
    levels = torch.randint(level_count, (303, feature_count), generator=generator).byte()
    neighbourhood = tabulate_neighbourhood(kind, torch.rand(restart_count, generator=generator).numpy())
    actual, expected = (
        kernel(margins, restart_count).collect_statistics(levels, neighbourhood) for kernel in (NumbaKernel, Kernel)
    )
    assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


@given(seeds, feature_counts, neuron_counts, level_counts, st.floats(0, 1), st.sampled_from([torch.int32, torch.int64]))
def test_histogram_updates_and_lateness_sums_match_torch(seed, feature_count, neuron_count, level_count, keep, dtype):
    rng = np.random.default_rng(seed)
    histograms, mass, first_crossings, earliest = (
        torch.tensor(rng.random(shape)).float()
        for shape in ((neuron_count, feature_count, level_count), neuron_count, (3, 77), 77)
    )
    is_idle = rng.random((neuron_count, 1, 1)) < 0.3
    counts = torch.tensor(~is_idle * rng.integers(-500, PHI_ONE, histograms.shape)).to(dtype)
    neurons = NeuronHistograms(histograms, mass)
    statistics = HebbianStatistics(counts, counts[:, 0].abs().sum(1), None, first_crossings)
    assert_close(
        NumbaKernel.update_histograms(neurons, statistics, keep), Kernel.update_histograms(neurons, statistics, keep)
    )
    assert_close(
        NumbaKernel.sum_lateness(first_crossings, earliest),
        Kernel.sum_lateness(first_crossings, earliest),
        rtol=1e-12,
        atol=0,
    )


@pytest.mark.parametrize("kernel", [NumbaKernel, Kernel])
@pytest.mark.parametrize("middle_count", [0, 9])
def test_limit_is_where_the_outer_neuron_has_half_its_peak_lead(kernel, middle_count):
    """Neurons are at levels 60 and 200. The upper one's lead peaks at 210, is halved at 220, and is 0 at 230."""
    lead, histograms = 20 - (torch.arange(256.0) - 210).abs(), torch.zeros(2 + middle_count, 1, 256)
    histograms[0, 0, 60] = histograms[1:-1, 0, 128] = histograms[-1, 0, 200] = 1
    margins = torch.stack([0 * lead, *[0 * lead - 1] * middle_count, lead], 1)[None, :, None].expand(1, 256, 2, -1)
    assert kernel(margins).find_level_limits(histograms).tolist() == [[0, 220]]
    assert kernel(margins.flip(1)).find_level_limits(histograms.flip(2)).tolist() == [[35, 255]]


@pytest.mark.parametrize("neuron_count", [1, 3, 17])
def test_limits_of_a_trained_table_are_identical(rng, neuron_count):
    learner = SpikingClusterer(neuron_count, random_state=0).learner(rng.lognormal(size=(2000, 5)))
    learner.run_epochs()
    histograms = learner.get_best_neurons().histograms
    table = learner.exact_rule.build_table(histograms)
    assert torch.equal(table.find_level_limits(histograms), Kernel(table.margins).find_level_limits(histograms))


@pytest.mark.parametrize("row_count", [2**19 - 1, 2**19])
def test_counts_do_not_overflow(row_count):
    margins = torch.tensor([-1.0, 1.0]).expand(1, 256, 2)[..., None]
    statistics = NumbaKernel(margins).collect_statistics(
        torch.zeros(row_count, 1).byte(), tabulate_neighbourhood("winner", np.zeros(1))
    )
    assert int(statistics.counts[0, 0, 0]) == row_count * PHI_ONE


@pytest.mark.parametrize("kernel", [NumbaKernel, Kernel])
@pytest.mark.parametrize("neuron_count", [3, 5, 17])
def test_a_padding_lane_never_wins(kernel, neuron_count):
    levels, labels = torch.arange(256).byte()[:, None], torch.empty(256, dtype=torch.int32)
    margins = torch.full((1, 256, 2, neuron_count), -5.0)
    margins[0, 128:, 1, 1:] = 1e-6  # these fire at the last instant, all at once
    kernel(margins).write_winners(levels, labels)
    assert labels.tolist() == [-1] * 128 + [1] * 128


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int64, torch.float16, torch.float32, torch.float64])
def test_levels_are_identical(rng, dtype):
    x = rng.uniform(0, 100, (40_000, 7))
    x[::50, 2], x[:, 4] = 60_000, 7
    for columns in (slice(None), slice(3, None)):  # with and without a shortened gap
        values = torch.tensor(x).to(dtype)[:, columns]
        scale = learn_scale(values[:60])
        assert torch.equal(NumbaKernel.quantise_values(values, scale), Kernel.quantise_values(values, scale))


def test_levels_of_the_wrong_shape_are_rejected():
    with pytest.raises(ValueError, match="levels must be uint8"):
        NumbaKernel(torch.zeros(3, 256, 2, 4)).compute_crossings(torch.zeros(5, 2, dtype=torch.uint8))


def test_numba_is_the_cpu_default_and_is_rejected_on_cuda():
    assert choose_kernel(torch.device("cpu")) is NumbaKernel
    with pytest.raises(ValueError, match="runs on the CPU"):
        choose_kernel(torch.device("cuda"), "numba")


@given(seeds, feature_counts, neuron_counts, st.integers(1, 3), st.booleans(), level_counts)
def test_sparse_table_construction_matches_the_matrix_product(
    seed, feature_count, neuron_count, restart_count, is_shared, level_count
):
    generator = torch.Generator().manual_seed(seed)
    histograms = (
        torch.nn.functional.softshrink(
            torch.randn(restart_count * neuron_count, feature_count, level_count, generator=generator), 1.2
        )
        / 20
    )
    shapes = (1 if is_shared else feature_count, level_count, 2 * level_count), (feature_count,), (feature_count, 2)
    responses = LevelResponses(*(torch.rand(shape, generator=generator) for shape in shapes))
    actual, expected = (
        kernel.from_histograms(histograms, responses, restart_count) for kernel in (NumbaKernel, Kernel)
    )
    assert_close(actual.margins, expected.margins)
    assert_close(actual.compute_mean_margins(histograms), expected.compute_mean_margins(histograms))


@given(
    seeds,
    feature_counts,
    neuron_counts,
    st.sampled_from([1, 2, 5, 12]),
    st.integers(0, 9),
    st.sampled_from([0.01, 1.0]),
)
def test_delayed_winners_are_the_first_spikes_even_where_the_delays_alone_decide(
    seed, feature_count, neuron_count, cell_size, first_line, max_delay
):
    generator = torch.Generator().manual_seed(seed)
    mid_margins, slopes = torch.rand(2, feature_count, 256, 1, neuron_count, generator=generator)
    margins = (0.5 * mid_margins - 0.7 + (3 + 0.1 * slopes) * torch.tensor([[-1], [1]])) / feature_count
    levels, labels = torch.randint(256, (20 * 31, feature_count), generator=generator).byte(), torch.empty(620).int()
    delay_steps = torch.rand(2, 2, neuron_count, generator=generator).repeat_interleave(2, 0).repeat_interleave(2, 1)
    delays, kernel = SpatialDelays(max_delay * delay_steps, cell_size, first_line, 31), NumbaKernel(margins)
    kernel.write_delayed_winners(levels.double() + 1, lambda x: (x - 1).byte(), delays, labels)
    times = kernel.compute_crossings(levels) + delays.interpolate_pixels(620)
    assert_close(times.gather(1, labels.long()[:, None])[:, 0], times.amin(1), rtol=0, atol=1e-6)


def test_delays_match_bilinear_interpolation():
    delay_steps = torch.rand(3, 4, 2, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(delay_steps.movedim(2, 0)[None], scale_factor=5, mode="bilinear")
    assert_close(SpatialDelays(delay_steps, 5, 2, 20).interpolate_pixels(260), expected[0, :, 2:].flatten(1).T)


@pytest.mark.parametrize("kernel", [NumbaKernel, Kernel])
def test_out_of_range_values_are_counted_and_non_finite_values_rejected(kernel):
    x = torch.linspace(0, 1, 400_000).reshape(-1, 4)
    scale = learn_scale(x[:50_000])
    assert compute_out_of_range_fraction(x[::10], scale) == pytest.approx(0.45, abs=1e-3)
    for value in (torch.nan, -torch.inf):
        x[-1, 2] = value
        with pytest.raises(NonFiniteError):
            kernel.quantise_values(x, scale)


@pytest.mark.parametrize(
    ("band_count", "component_count"), [(4, 4), (12, 8), (13, 9), (31, 16), (40, 5), (700, 8), (5, 2), (20, 17)]
)
def test_projections_are_identical(rng, band_count, component_count):
    levels = torch.tensor(rng.integers(256, size=(20_001, band_count))).byte()
    arguments = (
        levels,
        compute_principal_axes(levels, component_count),
        torch.tensor(rng.normal(size=component_count)).float(),
    )
    assert torch.equal(NumbaKernel.project_spectra(*arguments), Kernel.project_spectra(*arguments))


@pytest.mark.parametrize(("dtype", "white"), [(torch.float32, 255.0), (torch.float64, 1.0), (torch.uint16, 65_535.0)])
def test_lab_of_other_types_is_identical(rng, dtype, white):
    rgb = torch.tensor(white * rng.random((1001, 3))).to(dtype)
    assert torch.equal(NumbaKernel.convert_to_lab(rgb, white), Kernel.convert_to_lab(rgb, white))


@pytest.mark.parametrize("kernel", [NumbaKernel, Kernel])
def test_cluster_sums_clip_values_and_skip_silent_rows(kernel):
    x, scale = torch.tensor([[1.0], [50], [3], [4]]), create_linear_scale(*torch.tensor([[0.0], [10]]).double())
    distances = torch.tensor([[1, 3, 9], [2, 8, 2.5], [7, 4, 1], [torch.inf] * 3])
    row_counts, sums = kernel.sum_clusters(x, distances, scale)
    assert (row_counts.tolist(), sums.tolist()) == ([2, 0, 1], [[11], [0], [3]])

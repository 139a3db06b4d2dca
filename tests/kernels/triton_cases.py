"""The Triton back end, compared with the dense reference and the other back ends, on a GPU or in the interpreter.

Triton selects the mode on import, so `test_triton.py` runs this file in a separate process.
"""

import os

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from sklearn.base import clone
from torch.testing import assert_close

from snn_torch import Coding, Head, SpikingClusterer, Synapses
from snn_torch.functional.colour_table import COLOUR_COUNT, list_colours
from snn_torch.functional.ranges import learn_scale
from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.kernels.cuda import TritonKernel, quantisation
from snn_torch.kernels.cuda import kernel as cuda_kernel
from snn_torch.kernels.cuda.launching import fall_back_to
from snn_torch.kernels.interface import NonFiniteError, SlowKernelWarning, tabulate_neighbourhood
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn import MultipleSynapse, SpikingLayer, TableNetwork, learning

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda:0")
ODD_ROWS = 133 if INTERPRETED else 5125  # whole tiles and a partial one

# The interpreter evaluates both branches of a `where` in NumPy, which warns about the discarded values.
pytestmark = pytest.mark.filterwarnings(
    "ignore:(invalid value|divide by zero|overflow) encountered:RuntimeWarning",
    "error::snn_torch.kernels.interface.SlowKernelWarning",  # a fallback would hide a broken kernel
)


def create_triton_table(network):
    return TableNetwork(network, "triton").to(DEVICE)


def fit_network(x, neuron_count, **options):
    return SpikingClusterer(neuron_count, max_epochs=3, n_init=1, random_state=0, **options).fit(x).network_


def assert_same_spikes(network, x, tolerance):
    """Times match the dense network within `tolerance`. Labels and times equal those of the CPU table exactly."""
    table, cpu_table = create_triton_table(network), TableNetwork(network)
    times = table(x.to(DEVICE)).cpu()
    assert_close(times[:30], network(x[:30]), rtol=0, atol=tolerance)
    assert torch.equal(times, cpu_table(x))
    assert torch.equal(table.winners(x.to(DEVICE)).cpu(), cpu_table.winners(x))


@pytest.mark.parametrize(
    ("dtype", "feature_count", "neuron_count", "head"),
    [
        (torch.uint8, 3, 8, Head("fuzzy")),
        (torch.uint16, 5, 17, Head("fuzzy", 3)),
        (torch.float32, 2, 3, Head("possibilistic")),
        (torch.float64, 1, 18, Head("possibilistic", 1.5)),
        (torch.int16, 2, 1, Head("crisp")),
    ],
)
def test_trained_network_matches_the_reference(rng, dtype, feature_count, neuron_count, head):
    x = rng.gamma(3, 20, (ODD_ROWS, feature_count)).clip(0, 255)
    network = fit_network(torch.tensor(x // 2 + 9).to(dtype), neuron_count, head=head)
    x = torch.tensor(x).to(dtype)  # some values are out of range
    assert_same_spikes(network, x, tolerance=1e-6)
    table, cpu_table = create_triton_table(network), TableNetwork(network)
    lateness = table.lateness(x)  # from the host
    assert_close(lateness[:30], network.lateness(x[:30]).float(), rtol=1e-5, atol=2e-6)
    assert_close(lateness, cpu_table.lateness(x), rtol=1e-6, atol=0)
    assert_close(table.memberships(x.to(DEVICE)).cpu(), cpu_table.memberships(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"binding": True},
        {"colour": "spectral"},
        {"head": Head("possibilistic", reject=0.3)},
        {"head": Head("fuzzy", 1)},
    ],
)
def test_colour_spaces_binding_and_heads_match_the_cpu(blobs, options):
    x = torch.tensor(blobs([[0, 0], [9, 0]], 20)[0])
    network = fit_network(x, 2, **options)
    table, cpu_table, x = create_triton_table(network), TableNetwork(network), 1.2 * x
    assert torch.equal(table.winners(x), cpu_table.winners(x))
    assert_close(table.memberships(x), cpu_table.memberships(x), rtol=0, atol=1e-3)


def test_shortened_gap_constant_feature_and_extreme_values(rng):
    x = np.c_[rng.random(60) + 1e4 * (np.arange(60) % 2), np.full(60, 7.0)]
    network, x = fit_network(x, 3), torch.tensor(np.r_[x, [[1e300, 7], [-1e300, 1e300], [5e3, -1e308]]])
    assert network.encoder.slopes.shape[1] == 3
    assert torch.equal(create_triton_table(network).winners(x), TableNetwork(network).winners(x))
    assert_close(create_triton_table(network).lateness(x), TableNetwork(network).lateness(x), rtol=1e-6, atol=0)


def test_multi_step_tables_and_silent_rows(rng):
    x = torch.tensor(rng.random((30, 2)))
    network = fit_network(x, 2, encoder=Coding(tick=1))
    weights = torch.rand(5, 2, 12, 16, generator=torch.Generator().manual_seed(0)) - 0.3
    synapse = MultipleSynapse(weights, Synapses(delays=16, step=1))
    network.layer = SpikingLayer(synapse, synapse(network.encoder(x)).amax((1, 2)).median().repeat(5) * 1.01)
    assert_same_spikes(network, x, tolerance=1e-3)
    is_silent = network.winners(x) < 0
    assert 0 < is_silent.sum() < len(x) and len(create_triton_table(network).margins[0, 0]) > 10
    assert torch.equal(create_triton_table(network).memberships(x).sum(1) == 0, is_silent)


@pytest.mark.parametrize(
    ("feature_count", "neuron_count", "restart_count", "step_count", "kind"),
    [(3, 8, 2, 2, "gaussian"), (1, 1, 3, 2, "winner"), (2, 17, 2, 3, "mexican_hat"), (5, 3, 1, 4, "winner")],
)
@pytest.mark.parametrize("level_count", [32, 256])
def test_statistics_are_identical_with_ties_and_silent_rows(
    feature_count, neuron_count, restart_count, step_count, kind, level_count
):
    generator = torch.Generator().manual_seed(0)
    margins = torch.randint(
        -8, 6, (feature_count, level_count, step_count, restart_count * neuron_count), generator=generator
    ).float()
    margins[:, :, 0] = torch.where(margins[:, :, 0] > 4, 9, -4)  # a few have fired before the table starts
    levels = torch.randint(level_count, (ODD_ROWS, feature_count), generator=generator).byte()
    neighbourhood = tabulate_neighbourhood(kind, torch.rand(restart_count, generator=generator).numpy())
    statistics = TritonKernel(margins.to(DEVICE), restart_count).collect_statistics(
        levels.to(DEVICE), neighbourhood._make(tensor.to(DEVICE) for tensor in neighbourhood)
    )
    assert_close(
        statistics,
        Kernel(margins, restart_count).collect_statistics(levels, neighbourhood),
        rtol=0,
        atol=0,
        check_device=False,
    )


@pytest.mark.parametrize("neuron_count", [3, 17, 300 if INTERPRETED else 4096])
def test_padding_never_wins_and_the_lowest_of_a_tie_does(neuron_count):
    levels, labels = torch.arange(3, device=DEVICE).byte()[:, None], torch.full((4,), 7, dtype=torch.int32)
    margins = torch.full((1, 3, 2, neuron_count), -5.0)  # a short table
    margins[0, 1, 1, 1:] = margins[0, 2, 1, -1] = 1e-6  # these fire at the last instant, all at once
    TritonKernel(margins.to(DEVICE)).write_winners(levels, labels[:3])
    assert labels.tolist() == [-1, 1, neuron_count - 1, 7]


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.uint16, torch.int64, torch.float16, torch.bfloat16, torch.float64]
)
def test_levels_are_identical(rng, dtype):
    x = rng.uniform(0, 5, (2 * ODD_ROWS, 4))
    x[::5, 1], x[:, 2] = 250 if dtype == torch.uint8 else 60_000, 7
    rows = torch.tensor(x).to(dtype)[:, 1:]
    scale = learn_scale(rows[:60])
    levels = TritonKernel.quantise_values(rows.to(DEVICE), scale._make(tensor.to(DEVICE) for tensor in scale))
    assert torch.equal(levels.cpu(), Kernel.quantise_values(rows, scale))


def test_lab_is_identical(rng):
    rgb = torch.tensor(np.r_[rng.integers(256, size=(ODD_ROWS, 3)), [[0, 0, 0], [255, 255, 255], [3, 1, 2]]]).byte()
    assert_close(TritonKernel.convert_to_lab(rgb.to(DEVICE)).cpu(), Kernel.convert_to_lab(rgb), rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_non_finite_value_is_rejected(rng, value):
    x = torch.tensor(rng.random((ODD_ROWS, 2)))
    table = create_triton_table(fit_network(x, 2))
    x[-1, -1] = value
    for method in (table, table.winners, table.memberships):
        with pytest.raises(NonFiniteError):
            method(x.to(DEVICE))


def test_input_of_the_wrong_shape_is_rejected(rng):
    table = create_triton_table(fit_network(rng.random((20, 2)), 2))
    for dtype in (torch.uint8, torch.float32):
        with pytest.raises(ValueError, match=r"levels must be uint8|3 features"):
            table.winners(torch.zeros(5, 3, dtype=dtype, device=DEVICE))


def test_fit_matches_the_cpu(blobs, monkeypatch):
    x = blobs([[0, 0], [10, 0], [0, 10]], 20)[0]
    expected = SpikingClusterer(3, n_init=2, max_epochs=4, random_state=0).fit(x)
    monkeypatch.setattr(learning, "choose_kernel", lambda *_: TritonKernel)
    model = clone(expected).set_params(device=DEVICE).fit(x)
    assert np.array_equal(model.labels_, expected.labels_)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-3)


@triton.jit
def _store_tile_bounds(row_count, out, ROWS: tl.constexpr):
    start, count = quantisation.locate_tile(row_count, ROWS)
    tl.store(out + 2 * tl.program_id(0), start)
    tl.store(out + 2 * tl.program_id(0) + 1, count.to(tl.int64))


def test_a_tile_starts_at_an_int64_row():
    out = torch.zeros(5, 2, dtype=torch.int64, device=DEVICE)
    _store_tile_bounds[(5,)](2**32 + 5, out, 2**30)
    assert out[3:].tolist() == [[3 * 2**30, 2**30], [2**32, 5]]


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take days")
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    x = torch.randint(256, (1000, 3), generator=torch.Generator().manual_seed(0)).byte()
    table, large_x = create_triton_table(fit_network(x, 3)), x.to(DEVICE).repeat(720_000, 1)
    assert large_x.numel() > 2**31
    for method in (table.winners, table.memberships):
        assert torch.equal(method(large_x)[-1000:].cpu(), method(x))


def test_statistics_of_a_trained_table_match_numba(rng):
    margins = TableNetwork(fit_network(rng.random((200, 3)), 8)).margins
    levels = torch.tensor(rng.integers(256, size=(ODD_ROWS, 3))).byte()
    neighbourhood = tabulate_neighbourhood("gaussian", np.array([0.01]))
    statistics = TritonKernel(margins.to(DEVICE)).collect_statistics(
        levels.to(DEVICE), neighbourhood._make(tensor.to(DEVICE) for tensor in neighbourhood)
    )
    assert statistics.mass.sum() > 4096 * statistics.wins.sum()
    assert_close(
        statistics,
        NumbaKernel(margins).collect_statistics(levels, neighbourhood),
        rtol=0,
        atol=0,
        check_device=False,
        check_dtype=False,
    )


@pytest.mark.parametrize(
    ("dtype", "feature_count", "neuron_count"), [(torch.float32, 35, 5), (torch.uint8, 16, 20), (torch.uint16, 8, 130)]
)
def test_the_product_filter_decides_only_first_spikes(rng, monkeypatch, dtype, feature_count, neuron_count):
    monkeypatch.setattr(cuda_kernel, "_FILTER_BUILD_LOOKUPS", 0)
    centres = rng.uniform(60, 200, (neuron_count, feature_count))
    x = centres[np.arange(2 * ODD_ROWS) % neuron_count] + rng.normal(0, 5, (2 * ODD_ROWS, feature_count))
    network = fit_network(torch.tensor(x).to(dtype), neuron_count)
    x[::2] = (x[::2] + x[1::2]) / 2  # near a boundary
    x, table, exact_row_counts = torch.tensor(x).to(dtype), create_triton_table(network), []
    write_exact = TritonKernel._write_exact
    monkeypatch.setattr(
        TritonKernel,
        "_write_exact",
        lambda self, x, *rest: exact_row_counts.append(len(x)) or write_exact(self, x, *rest),
    )
    assert torch.equal(table.winners(x.to(DEVICE)).cpu(), TableNetwork(network).winners(x))
    assert 0 < exact_row_counts[0] < 0.7 * len(x)
    if dtype.is_floating_point:
        x[1, -1] = torch.nan
        with pytest.raises(NonFiniteError):
            table.winners(x.to(DEVICE))


def test_the_colour_table_is_read_at_the_index_of_each_colour(rng):
    indices = torch.tensor(rng.integers(COLOUR_COUNT, size=10 * ODD_ROWS))
    table = torch.tensor(rng.integers(-1, 128, COLOUR_COUNT, np.int8))
    labels = torch.empty(len(indices), dtype=torch.int32, device=DEVICE)
    TritonKernel.look_up_colours(list_colours(DEVICE)[indices], table.to(DEVICE), labels)
    assert torch.equal(labels.cpu(), table[indices].int())


def test_a_kernel_that_fails_gives_way_to_torch(rng, monkeypatch):
    margins, levels = torch.randn(2, 256, 2, 3), torch.tensor(rng.integers(256, size=(9, 2))).byte()
    monkeypatch.setattr(cuda_kernel.threshold_crossing, "crossings_kernel", None)
    compute_crossings = fall_back_to(Kernel.compute_crossings)(TritonKernel.launch_crossings)
    kernel = TritonKernel(margins.to(DEVICE))
    with pytest.warns(SlowKernelWarning, match="launch_crossings runs the slower torch back end: .*TypeError"):
        compute_crossings(kernel, levels.to(DEVICE))
    assert_close(compute_crossings(kernel, levels.to(DEVICE)).cpu(), Kernel(margins).compute_crossings(levels))

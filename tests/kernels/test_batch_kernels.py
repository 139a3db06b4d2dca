"""The batch operations of each back end, compared with plain torch and with closed forms.

The Triton cases need a GPU or Triton's interpreter, for which `test_triton.py` runs this file in a separate process.
"""

import os

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from snn_torch import segment_batch
from snn_torch.batch import encode_pixels, fit_networks
from snn_torch.batch.learning import get_level_codes
from snn_torch.functional import codes
from snn_torch.functional.hebbian import neighbourhood
from snn_torch.kernels import dispatch
from snn_torch.kernels.batch_backend import BatchKernel, Competition, map_tensors
from snn_torch.kernels.cpu.batch import NumbaBatchKernel
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.nn.tuning import get_uniform_tuning
from snn_torch.settings import Averaging, Coding, FitConfig, Synapses

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LEVEL_CODES = get_level_codes(Coding(), Averaging(), Synapses())[0]

pytestmark = pytest.mark.filterwarnings(
    "ignore:(invalid value|divide by zero|overflow) encountered:RuntimeWarning",
    "error::snn_torch.kernels.interface.SlowKernelWarning",
)


@pytest.fixture(params=["numba", "triton"])
def backend(request):
    """A kernel type, and its device."""
    if request.param == "numba":
        return NumbaBatchKernel, torch.device("cpu")
    if not (INTERPRETED or torch.cuda.is_available()):
        pytest.skip("no CUDA device")
    from snn_torch.kernels.cuda.batch import TritonBatchKernel

    return TritonBatchKernel, torch.device("cpu" if INTERPRETED else "cuda:0")


def move_to(device, *records):
    return [map_tensors(lambda tensor: tensor.to(device), record) for record in records]


def create_competition(rng, row_counts, feature_count, restart_count, neuron_count):
    """Means that are rows give ties and zero distances."""
    levels = torch.tensor(rng.integers(256, size=(len(row_counts), max(row_counts), feature_count))).byte()
    rows = Competition(levels, torch.tensor(row_counts), codes.round_codes(LEVEL_CODES, feature_count))
    indices = rng.integers(min(row_counts), size=(restart_count, neuron_count))
    return rows, codes.look_up_codes(levels, rows.codes)[:, indices]


def test_the_codes_give_the_lateness_of_the_averaging_rule():
    lateness = get_uniform_tuning(Coding(), (10, 2), Averaging(), Synapses()).pair_lateness[0].double()
    lateness, distances = lateness + lateness.T, torch.cdist(LEVEL_CODES, LEVEL_CODES) ** 2
    assert_close(distances / distances.mean(), lateness / lateness.mean(), rtol=0, atol=0.03)


@pytest.mark.parametrize("kind", ["gaussian", "paraboloid"])
def test_phi_is_equation_13_to_within_one_unit(kind):
    gaps, parameters = torch.arange(0, 9000.0), codes.CodeNeighbourhood.from_widths(kind, torch.tensor([[1000.0]]))
    phi = codes.compute_phi(gaps * parameters.scales[0], parameters.squaring_count)
    assert_close(phi, codes.WINNER_PHI * neighbourhood(gaps / 1000, kind), rtol=0, atol=0.8)


def test_the_dense_sums_are_those_of_integer_arithmetic(rng):
    rows, means = create_competition(rng, [70], 3, 1, 5)
    statistics = BatchKernel.compete(rows, means, None, torch.ones(1, 1, dtype=torch.bool))
    row_codes = codes.look_up_codes(rows.levels, rows.codes)[0].long().numpy()
    distances = np.square(row_codes[:, None] - means[0, 0].long().numpy()).sum(2)
    winners, nearest = distances.argmin(1), distances.min(1)
    expected_sums = [codes.WINNER_PHI * row_codes[winners == neuron].sum(0) for neuron in range(5)]
    assert np.array_equal(statistics.code_sums[0, 0], expected_sums)
    assert statistics.distance_sums.item() == nearest.sum()
    assert statistics.farthest.item() == (nearest.max() << 32) + nearest.argmax()


@pytest.mark.parametrize(
    ("row_counts", "feature_count", "restart_count", "neuron_count", "kind"),
    [
        ([300, 41], 3, 2, 8, "gaussian"),
        ([300, 41], 3, 1, 8, None),
        ([50], 1, 1, 1, None),
        ([90], 1, 2, 3, "paraboloid"),
        ([70, 65], 11, 1, 19, "gaussian"),
        ([70], 17, 1, 128, None),
        ([40_000], 2, 1, 2, None),
    ],
)
def test_competition_is_bit_identical(backend, rng, row_counts, feature_count, restart_count, neuron_count, kind):
    kernel_type, device = backend
    if INTERPRETED and row_counts[0] > 1000:
        pytest.skip("too slow in the interpreter")
    rows, means = create_competition(rng, row_counts, feature_count, restart_count, neuron_count)
    is_active = torch.arange(len(means) * restart_count).view(len(means), -1) != 2
    phi = kind and codes.CodeNeighbourhood.from_widths(kind, torch.tensor(rng.uniform(1e5, 2e6, is_active.shape)))
    winners = torch.zeros(rows.levels.shape[:2], dtype=torch.int32) if restart_count == 1 else None
    arguments = move_to(device, rows, means, phi, is_active, None if winners is None else winners.clone())
    result = kernel_type.compete(*arguments)
    assert_close(result, BatchKernel.compete(rows, means, phi, is_active, winners), check_device=False)
    assert_close(arguments[-1], winners, check_device=False)


@pytest.mark.parametrize(
    ("colour", "band_count", "cluster_count"), [("none", 2, 3), ("lab", 3, 18), ("spectral", 6, 4)]
)
def test_levels_crossings_and_labels_agree(backend, rng, colour, band_count, cluster_count):
    kernel_type, device = backend
    pixels = torch.tensor(rng.integers(256, size=(3, 13 * 11, band_count)) // [[[1]], [[3]], [[40]]]).byte()
    pixels[2, ::2] += 200  # a gap, which needs three segments
    config = FitConfig(cluster_count, colour=colour, max_epochs=3)
    sample = encode_pixels(pixels, None, config, 0, torch.device("cpu"))
    encoder, margins = fit_networks([sample], config, 0)[0].tables[:2]
    reference, kernel = BatchKernel(margins), kernel_type(margins.to(device))
    levels = kernel.encode_values(*move_to(device, pixels, encoder))
    assert torch.equal(levels.cpu(), reference.encode_values(pixels, encoder))
    assert_close(kernel.compute_crossings(levels).cpu(), reference.compute_crossings(levels.cpu()), rtol=0, atol=1e-6)
    delays = SpatialDelays(torch.tensor(rng.random((3, 5, 4, cluster_count)) / 10).float(), 3, 0, 11)
    for case in None, delays:
        expected, labels = torch.empty(2, *pixels.shape[:2], dtype=torch.int32)
        reference.write_labels(pixels, encoder, case, expected)
        kernel.write_labels(*move_to(device, pixels, encoder, case), labels := labels.to(device))
        assert torch.equal(labels.cpu(), expected)


@pytest.mark.parametrize("options", [{"context": 0, "colour": "none"}, {"context": 40}, {"context": 3}], ids=str)
def test_a_whole_fit_equals_that_of_plain_torch(backend, photo, monkeypatch, options):
    kernel_type, device = backend
    images = torch.tensor(np.stack([photo[::12, ::16], photo[1::12, 1::16, ::-1]]))
    options = options | {"n_clusters": 3, "n_init": 2, "max_epochs": 9, "random_state": 0}
    monkeypatch.setattr(dispatch, "_import_batch_kernel", lambda _: kernel_type)
    result = segment_batch(images.to(device), **options)
    monkeypatch.setattr(dispatch, "_import_batch_kernel", lambda _: BatchKernel)
    assert torch.equal(result.labels.cpu(), segment_batch(images, **options).labels)

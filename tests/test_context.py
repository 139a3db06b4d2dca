import os
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from torch.testing import assert_close

from snn_torch import Head, SpikingClusterer, segment
from snn_torch.functional.context import CellGrid, close_invalid_links, compute_cell_means, get_neighbour_offsets
from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn import spatial_context


def compute_ari(truth, labels):
    return adjusted_rand_score(truth.ravel(), labels.ravel())


@pytest.fixture
def make_noisy_image(rng):
    """A factory of noisy images with blocks of three grey levels, and their classes."""

    def make_image(*blocks, noise=0.6):
        classes = np.kron(rng.integers(3, size=blocks), np.ones([12] * len(blocks), int))
        return (classes + noise * rng.standard_normal(classes.shape)).astype(np.float32), classes

    return make_image


parametrize_backends = pytest.mark.parametrize("kernel", [Kernel.spatial, NumbaKernel.spatial], ids=["torch", "numba"])


def build_links(kernel, levels, contrast, hop_count, valid=None, axis_count=None, extra_weight=0.0):
    grid = levels.shape[:-1]
    squared_distances = kernel.compute_squared_distances(
        levels.byte().flatten(0, -2), get_neighbour_offsets(grid, axis_count or len(grid)), extra_weight
    )
    edges = close_invalid_links(squared_distances.view(-1, *grid), valid)
    return kernel.build_links(edges, torch.tensor([contrast], dtype=torch.float64), hop_count)


@parametrize_backends
def test_gate_decays_exponentially_with_squared_contrast(kernel):
    squared_distances = torch.cat([torch.linspace(0, 400, 9999), torch.tensor([1e9, 1e30, torch.inf])])
    (gates,) = kernel.build_links(squared_distances[None], torch.ones(1).double(), 1).gates[:, 1:]
    assert_close(gates.double(), torch.exp(-0.1 * squared_distances.double()), rtol=0, atol=5e-6)
    assert gates[0] == 1 and not gates[squared_distances > 220].any()


@parametrize_backends
def test_diffusion_averages_three_cells_and_covers_span(kernel):
    flat, impulse = torch.zeros(41, 1), torch.eye(41)[:, 20:21]
    assert_close(kernel.diffuse_values(impulse, build_links(kernel, flat, 1.0, 1))[19:22, 0], torch.full((3,), 1 / 3))
    assert (
        kernel.diffuse_values(impulse, build_links(kernel, flat, 1.0, 3)).count_nonzero() == 2 * CellGrid(1, 3).span + 1
    )


@parametrize_backends
def test_diffusion_stops_at_edges_masks_and_borders(kernel):
    step, valid = 255.0 * (torch.arange(20) >= 10).expand(6, 20)[..., None], (torch.arange(20) != 9).expand(6, 20)
    for links in (build_links(kernel, step, 2.0, 4), build_links(kernel, 0 * step, 2.0, 4, valid)):
        assert_close(kernel.diffuse_values(step.flatten(0, 1), links), step.flatten(0, 1))


@parametrize_backends
def test_excitation_overrides_small_lead_but_not_large_lead(kernel):
    lateness = torch.tensor([[0.0, 1.0]] * 9)
    lateness[2], lateness[6] = torch.tensor([0.1, 0]), torch.tensor([5.0, 0])
    delays = kernel.compute_excitation_delays(lateness, build_links(kernel, torch.zeros(9, 1), 1.0, 2), 1.0, 2)
    assert (lateness + delays).argmin(1).tolist() == [0, 0, 0, 0, 0, 0, 1, 0, 0]


@given(
    st.integers(0, 2**16),
    st.sampled_from([(1, 1), (1, 40), (33, 2), (5, 6, 7), (3, 1, 9), (700, 50)]),
    st.sampled_from([1, 3, 8, 9, 20]),
    st.integers(1, 4),
)
def test_numba_context_is_bit_identical_to_reference(seed, grid, channel_count, hop_count):
    rng = np.random.default_rng(seed)
    levels, valid = (
        torch.tensor(rng.integers(256, size=(*grid, channel_count))).byte(),
        torch.tensor(rng.random(grid) < 0.9),
    )
    lateness = torch.tensor(rng.integers(5, size=(valid.numel(), channel_count)) / 7).float()
    axis_count = rng.integers(2, len(grid) + 1)
    results = []
    for kernel in (Kernel.spatial, NumbaKernel.spatial):
        links = build_links(kernel, levels, 90.0, hop_count, valid, int(axis_count), extra_weight=7.163)
        pooled = kernel.diffuse_values(levels.flatten(0, -2), links)
        delays = kernel.compute_excitation_delays(lateness, links, 0.3, 2)
        means, _ = kernel.compute_cell_means(levels.flatten(0, -3)[None], None, 2 + seed % 20)
        results.append([links.gates, pooled, delays, kernel.compute_spatial_delays(lateness, delays, 0.45, 0.3), means])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("channel_count", [1, 3, 8])
@pytest.mark.parametrize(
    "grid",
    [(1, 1), (1, 5), (5, 1), (3, 4), (1, 5000), (700, 13), (9, 2100), (5, 6, 7), (3, 1, 9), (4, 30, 300)],
    ids=str,
)
def test_single_pass_pooling_is_bit_identical_to_reference(rng, grid, channel_count):
    levels, kernel = torch.tensor(rng.integers(256, size=(*grid, channel_count))).byte(), Kernel.spatial
    for valid, axis_count in product((None, torch.tensor(rng.random(grid) < 0.8)), range(2, len(grid) + 1)):
        expected = kernel.diffuse_values(
            levels.flatten(0, -2), build_links(kernel, levels, 90.0, 1, valid, axis_count, extra_weight=7.163)
        )
        assert torch.equal(
            NumbaKernel.spatial.pool_adjacent_cells(levels, valid, axis_count, 7.163, torch.tensor([90.0]).double()),
            expected,
        )


def test_pooling_runs_on_a_cpu_without_avx(tmp_path):
    code = """if True:
        import torch
        from snn_torch.functional import context
        from snn_torch.kernels.cpu.context import NumbaSpatialKernel as compiled
        from snn_torch.kernels.torch_backend import SpatialKernel as reference
        torch.manual_seed(0)
        levels = torch.randint(256, (999, 3)).byte()
        links = context.build_links(context.close_invalid_links(torch.rand(1, 999), None), torch.ones(1), 2)
        assert torch.equal(compiled.diffuse_values(levels, links), reference.diffuse_values(levels, links))
        arguments = levels, None, 1, 0, torch.tensor([90.0])
        assert torch.equal(compiled.pool_adjacent_cells(*arguments), reference.pool_adjacent_cells(*arguments))
    """
    generic_cpu_environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | generic_cpu_environment, check=True)


def test_cell_mean_uses_only_valid_pixels(rng):
    image, valid = rng.random((7, 9, 2)), rng.random((7, 9)) < 0.6
    valid[:3, :3], image[~valid] = False, np.nan
    (means,), (has_valid_pixels,) = compute_cell_means(torch.tensor(image)[None], torch.tensor(valid)[None], 3)
    assert not has_valid_pixels[0, 0]
    np.testing.assert_allclose(means[2, 1], image[6:, 3:6][valid[6:, 3:6]].mean(0))


@pytest.mark.parametrize("blocks", [(8, 8), (3, 4, 4)])
def test_auto_context_denoises_slices_and_volumes(make_noisy_image, blocks):
    image, classes = make_noisy_image(*blocks)
    without_context, result = (
        segment(image, 3, None, 0, channel_axis=None, context=context) for context in (0, "auto")
    )
    assert compute_ari(classes, result.labels) > compute_ari(classes, without_context.labels) + 0.3
    assert np.array_equal(result.model.labels_, result.labels.ravel())


def test_auto_context_is_off_for_clean_or_shuffled_images(make_noisy_image, rng):
    clean, classes = make_noisy_image(8, 8, noise=0.02)
    order = rng.permutation(clean.size).reshape(clean.shape)
    for image, truth in (
        (clean, classes),
        (make_noisy_image(8, 8, noise=0)[0], None),
        (clean.ravel()[order], classes.ravel()[order]),
        (classes.ravel()[order] + 0.05 * np.sin(np.arange(clean.shape[1]) / 9), classes.ravel()[order]),
    ):
        result = segment(image, 3, random_state=0)
        assert result.model.get_predictor().model.context is None
        assert compute_ari(image if truth is None else truth, result.labels) == 1


def test_context_preserves_edges_and_thin_lines(rng):
    y, x = np.mgrid[:300, :400]
    classes = np.where(y == 77, 1, (np.hypot(y - 180, x - 150) < 70) + 2 * (x + 0.3 * y > 340))
    photo = np.array([[200, 40, 40], [40, 160, 60], [50, 60, 200]])[classes] + rng.normal(0, 6, (300, 400, 3))
    result = segment(photo.round().astype(np.uint8), 3, random_state=0)
    assert result.model.get_predictor().model.context.reach is None
    assert compute_ari(classes, result.labels) == 1


def test_colour_noise_does_not_speckle_a_photo_of_two_greys(rng):
    classes = np.broadcast_to(np.arange(300) >= 150, (300, 300))
    photo = (40 + 40 * classes[..., None] + rng.normal(0, 8, (300, 300, 3))).clip(0, 255).astype(np.uint8)
    assert compute_ari(classes, segment(photo, 2, random_state=0).labels) > 0.97


def test_small_dots_keep_their_cluster_and_colour(rng):
    dots = (rng.random((200, 300)) < 0.003).repeat(4, 0).repeat(4, 1)
    classes, colours = np.where(dots, 2, np.arange(1200) > 500), np.array([[20, 30, 90], [60, 120, 60], [250, 220, 30]])
    result = segment((colours[classes] + rng.normal(0, 4, (800, 1200, 3))).clip(0, 255).astype(np.uint8), 3, None, 0)
    assert compute_ari(classes, result.labels) == 1
    np.testing.assert_allclose(result.model.cluster_centers_, colours, atol=5)


@pytest.mark.parametrize(("context", "options"), [(1, {}), (7, {}), (62, {}), (62, {"binding": True, "sample": 100})])
def test_labels_are_independent_of_strip_size_and_match_memberships(photo, monkeypatch, context, options):
    photo = np.vstack([photo[:, :24]] * 4)
    expected = segment(photo, 4, random_state=0, context=context, **options)
    assert np.mean(expected.memberships.argmax(2) == expected.labels) > 0.9999
    np.testing.assert_allclose(expected.memberships.sum(2), 1, atol=1e-5)
    monkeypatch.setitem(spatial_context._STRIP_SIZE, "cpu", 1)
    monkeypatch.setitem(spatial_context._CHUNK_SIZE, "cpu", 1)
    monkeypatch.setattr(spatial_context, "_MIN_HALOS_PER_STRIP", 1)
    assert np.array_equal(segment(photo, model=expected.model).labels, expected.labels)


@pytest.mark.parametrize("context", [1, 7, 90])
def test_masked_values_do_not_affect_result(photo, context):
    mask = np.hypot(*np.mgrid[-100:114, -150:170]) < 90
    images = [np.where(mask[..., None], photo, fill).astype(np.float32) for fill in (np.nan, 0, 1e9)]
    first, *others = (segment(image, 4, mask, 0, context=context) for image in images)
    assert np.array_equal(first.labels == -1, ~mask)
    assert not first.memberships[~mask].any()
    for other in others:
        assert np.array_equal(other.labels, first.labels)
        assert np.array_equal(other.memberships, first.memberships)


def test_fit_on_patches_approximates_fit_on_full_image(make_noisy_image):
    image, _ = make_noisy_image(30, 30)
    mask = np.broadcast_to(np.arange(360) > 100, image.shape)
    expected, sampled = (segment(image, 3, mask, 0, sample=sample) for sample in ("all", 4000))
    assert 0.9 < compute_ari(expected.labels[mask], sampled.labels[mask]) < 1


def test_saved_model_keeps_colour_space_and_context(photo, tmp_path):
    result = segment(photo, 4, random_state=0, head=Head("possibilistic", reject=0.2))
    assert np.array_equal(result.labels == -1, result.memberships.max(2) < 0.2)
    assert 0 < np.mean(result.labels == -1) < 0.2
    result.model.save(tmp_path / "model.pt")
    model = SpikingClusterer.load(tmp_path / "model.pt")
    assert np.array_equal(segment(photo, model=model).labels, result.labels)
    assert np.array_equal(segment(photo, model=model, context=0).labels.ravel(), model.predict(photo.reshape(-1, 3)))


@pytest.mark.parametrize("shape", [(1, 500, 3), (500, 1, 3), (3, 700, 3)])
def test_thin_images_are_fully_labelled(rng, shape):
    for context in (1, 200):
        labels = segment(rng.integers(256, size=shape, dtype=np.uint8), 2, random_state=0, context=context).labels
        assert labels.shape == shape[:2]
        assert labels.min() >= 0


def test_small_mask_in_large_photo_gets_all_clusters(photo):
    mask = np.zeros(photo.shape[:2], bool)
    mask[100:110, 100:110] = True
    assert len(np.unique(segment(photo, 8, mask, 0).labels[mask])) == 8


def test_invalid_context_raises(photo):
    with pytest.raises(ValueError, match="context must be a whole number"):
        segment(photo, 2, context=-1)
    with pytest.raises(ValueError, match="gives 1 cells"):
        segment(photo, 2, context=20_000)
    with pytest.raises(ValueError, match="needs the averaging rule"):
        segment(photo, 2, context=1, learning="published")
    with pytest.raises(ValueError, match="fitted without spatial context"):
        segment(photo, model=segment(photo, 2, context=0).model, context=3)


@pytest.mark.parametrize(("colour", "cluster_count"), [("lab", 8), ("none", 3), ("spectral", 20), ("lab", 40)])
def test_bounds_on_delays_and_colours_never_change_a_label(photo, monkeypatch, colour, cluster_count):
    expected = segment(photo, cluster_count, random_state=0, colour=colour, context=120)
    monkeypatch.setattr("snn_torch.kernels.cpu.kernel._MIN_BOUNDED_PIXELS", 0)
    assert np.array_equal(segment(photo, model=expected.model).labels, expected.labels)


def test_lab_is_monotonic_in_each_band():
    values = torch.arange(0, 256, 5).byte()
    lab = NumbaKernel.convert_to_lab(torch.cartesian_prod(values, values, values)).view(*[len(values)] * 3, 3)
    for axis in range(3):
        steps = lab.diff(dim=axis).flatten(0, 2)
        assert ((steps > 0).all(0) | (steps < 0).all(0)).all()

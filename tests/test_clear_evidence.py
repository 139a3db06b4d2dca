"""Thin structures, rare classes and extreme scales, which context, sampling or quantisation could erase."""

import dask.array as da
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from skimage.data import immunohistochemistry
from sklearn.metrics import adjusted_rand_score

from snn_torch import SpikingClusterer, segment
from snn_torch.functional.ranges import compute_positions, learn_scale, learn_scales, select_scale


def is_one_cluster(labels, is_member):
    return np.array_equal(labels == labels[is_member][0], is_member)


def render_text(rng):
    page = Image.new("L", (600, 400))
    for top in range(10, 380, 26):
        text = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz     "), 90))
        ImageDraw.Draw(page).text((10, top), text, 255, ImageFont.load_default(16))
    return np.asarray(page) > 127


@pytest.mark.parametrize("options", [{}, {"context": 0}, {"sample": "all", "n_init": 2}], ids=str)
@pytest.mark.parametrize(("paper", "ink"), [([230] * 3, [170] * 3), ([225, 205, 160], [90, 60, 40])])
def test_text_survives(rng, paper, ink, options):
    is_ink = render_text(rng)
    page = (np.where(is_ink[..., None], ink, paper) + rng.normal(0, 4, (400, 600, 3))).clip(0, 255).astype(np.uint8)
    assert np.mean(segment(page, 2, random_state=0, **options).labels == ~is_ink) > 0.999


def test_lines_of_a_colour_that_no_region_has_are_a_cluster(photo):
    photo = photo.copy()
    photo[20::40] = (255, 0, 255)
    result = segment(photo, 8, random_state=0)
    assert result.model.get_predictor().model.context.reach is None
    assert is_one_cluster(result.labels, (photo == (255, 0, 255)).all(2))


@pytest.mark.parametrize("orient", [np.asarray, np.flipud, np.rot90])
def test_stained_tissue_keeps_its_nuclei(orient):
    tissue = orient(immunohistochemistry())
    is_nucleus = tissue[..., 2].astype(int) - tissue[..., 0] > 20  # haematoxylin is blue
    result = segment(tissue, 4, random_state=0)
    assert result.model.get_predictor().model.context.reach in (1, 3)
    bluest = np.argmax(result.model.cluster_centers_ @ [-1, 0, 1])
    assert np.mean(result.labels[is_nucleus] == bluest) > 0.9
    assert np.mean(result.labels == bluest) < 0.2


def test_context_leaves_no_cluster_of_a_photo_empty(photo):
    assert len(np.unique(segment(photo, 16, random_state=0).labels)) == 16


@pytest.mark.parametrize("form", ["float", "uint8", "uint16", "masked", "dask", "context"])
def test_a_small_bright_spot_is_a_cluster(rng, form):
    image, options = rng.normal(100, 3, (1500, 1500)), {"random_state": 0}
    image[1000:1012, 1000:1012] = 250
    is_spot = image == 250
    if form == "masked":
        image[:9], options["mask"] = -1e9, np.arange(1500)[:, None] + np.zeros(1500) > 8
    options |= {"context": 1} if form == "context" else {}
    image = da.from_array(image, 400) if form == "dask" else image.astype(form) if form.startswith("uint") else image
    assert is_one_cluster(np.asarray(segment(image, 2, **options).labels), is_spot)


def test_a_few_hot_pixels_are_no_cluster(rng):
    is_right = np.broadcast_to(np.arange(1500) >= 750, (1500, 1500))
    image = rng.normal(100, 3, is_right.shape) + 40 * is_right
    image.flat[rng.integers(image.size, size=10)] = 65_535
    assert np.mean(segment(image, 2, random_state=0).labels == is_right) > 0.9999


@pytest.mark.parametrize("interface", ["auto", False, "segment"])
@pytest.mark.parametrize(
    ("centres", "sizes"),
    [
        ([[0, 0], [12, 12], [90, 90]], [500_000, 500_000, 100]),
        ([[0, 0], [12, 0], [100, 0]], [5000, 5000, 4]),
        ([0, 12, 1e4, 2e4], [1000] * 4),
        ([-1e9, 0, 12, 1e4, 2e4], [1000] * 5),
    ],
    ids=str,
)
def test_rare_and_distant_classes_are_found(blobs, centres, sizes, interface):
    x, classes = blobs(centres, sizes)
    if interface == "segment":
        labels = segment(x[:, None], len(sizes), random_state=0, context=0, channel_axis=-1).labels.ravel()
    else:
        labels = SpikingClusterer(len(sizes), binding=interface, random_state=0).fit_predict(x)
    assert adjusted_rand_score(classes, labels) > 0.9999
    assert is_one_cluster(labels, classes == len(sizes) - 1)


def test_a_rare_class_between_two_others_takes_the_neuron_that_splits_one(blobs):
    x, classes = blobs([0, 200, 100], [8000, 8000, 2])
    for seed in range(4):
        assert adjusted_rand_score(classes, segment(x, 3, random_state=seed, context=0).labels.ravel()) == 1


@pytest.mark.parametrize(
    ("fill", "dtype"), [(2**31 - 1, np.int32), (np.finfo("f").min, np.float32), (np.finfo("d").min, np.float64)]
)
def test_an_undeclared_fill_is_one_more_cluster(rng, fill, dtype):
    classes = np.broadcast_to(np.searchsorted([95, 190, 285], np.arange(300), "right"), (300, 300))
    image = (100 * classes + rng.normal(0, 8, classes.shape)).astype(dtype)
    image[classes == 3] = fill
    assert adjusted_rand_score(classes.ravel(), segment(image, 4, random_state=0).labels.ravel()) > 0.999


@given(st.integers(0, 2**16), st.booleans())
def test_scales_are_monotonic_span_all_levels_and_ignore_padding(seed, is_shared):
    rng = np.random.default_rng(seed)
    centres = rng.choice([-1, 1], (3, 5, 2)) * 10.0 ** rng.integers(9, size=(3, 5, 2))
    x, row_counts = torch.tensor(centres.repeat(40, 1) + rng.normal(size=(3, 200, 2))), torch.tensor([200, 81, 30])
    scales = learn_scales(x, row_counts, is_shared)
    for image, rows in enumerate(map(torch.Tensor.__getitem__, x, map(slice, row_counts.tolist()))):
        scale, expected = select_scale(scales, image), learn_scale(rows, is_shared)
        torch.testing.assert_close(scale, expected, rtol=1e-12, atol=0)
        assert (compute_positions(rows.sort(0).values, scale).diff(dim=0) >= 0).all()
        np.testing.assert_allclose(compute_positions(scale.knots[:, [0, -1]].T, scale), [[0, 0], [255, 255]], atol=1e-3)

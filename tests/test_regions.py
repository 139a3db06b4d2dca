"""Connected regions, against SciPy and GDAL, in one window and in many."""

import numpy as np
import pytest
from scipy import ndimage

from snn_torch.regions import measure_objects, remove_small_regions

SHAPES = [(150, 210), (70, 9, 140), (1, 300), (300, 1)]


@pytest.fixture
def use_small_windows(monkeypatch):
    def patch_sizes():
        monkeypatch.setattr("snn_torch.io.windows.WINDOW_BYTES", 1)
        monkeypatch.setattr("snn_torch.io.boxes.MAX_IN_MEMORY_BYTES", 0)

    return patch_sizes


def create_labels(rng, shape):
    """Regions of all sizes, and holes without a label."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape), 3)
    labels = np.digitize(field / field.std() + 0.3 * rng.standard_normal(shape), [-0.7, 0, 0.7])
    return np.where(rng.random(shape) < 0.05, -1, labels)


def label_with_scipy(labels):
    """Regions from 1, in the order of their first pixels."""
    regions = np.zeros(labels.shape, int)
    for cluster in range(labels.max() + 1):
        parts, _ = ndimage.label(labels == cluster)
        regions = np.where(parts, parts + regions.max(), regions)
    indices, first_pixels = np.unique(regions, return_index=True)
    ranks = np.zeros(regions.max() + 1, int)
    ranks[indices[indices > 0][first_pixels[indices > 0].argsort()]] = np.arange(1, regions.max() + 1)
    return ranks[regions]


@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_objects_agree_with_scipy(rng, use_small_windows, shape, is_windowed):
    labels, image = create_labels(rng, shape), rng.random((*shape, 2))
    image[labels < 0] = np.nan
    if is_windowed:
        use_small_windows()
    objects, regions = measure_objects(labels, image), label_with_scipy(labels)
    indices = np.arange(1, regions.max() + 1)
    assert np.array_equal(objects.sizes, np.bincount(regions.ravel())[1:])
    assert np.array_equal(objects.clusters, ndimage.maximum(labels, regions, indices))
    np.testing.assert_allclose(objects.centroids, ndimage.center_of_mass(np.ones(shape), regions, indices))
    np.testing.assert_allclose(objects.means[:, 1], ndimage.mean(image[..., 1], regions, indices))


@pytest.mark.parametrize("min_size", [2, 30, 10**6])
@pytest.mark.parametrize("shape", SHAPES)
def test_only_small_regions_change_and_only_isolated_ones_remain(rng, use_small_windows, shape, min_size):
    labels = create_labels(rng, shape)
    sieved = remove_small_regions(labels, min_size)

    def compute_sizes(values):
        regions = label_with_scipy(values)
        return np.bincount(regions.ravel())[regions]

    is_fixed = (labels < 0) | (compute_sizes(labels) >= min_size)
    assert np.array_equal(sieved[is_fixed], labels[is_fixed])
    island_sizes = compute_sizes(np.minimum(labels, 0))
    assert (compute_sizes(sieved) >= np.minimum(min_size, island_sizes))[labels >= 0].all()
    assert np.array_equal(sieved < 0, labels < 0)
    use_small_windows()
    assert np.array_equal(remove_small_regions(labels, min_size), sieved)


def test_a_small_region_joins_its_largest_neighbour_as_in_gdal(rng):
    features = pytest.importorskip("rasterio.features")
    labels = create_labels(rng, (150, 210))
    expected = features.sieve(np.int16(labels), 10, mask=labels >= 0)
    assert np.mean(remove_small_regions(labels, 10) == expected) > 0.99  # they differ among small neighbours
    assert remove_small_regions([[0, 0, 0, 1, 2, 2, 2, 2]], 2).tolist() == [[0, 0, 0, 2, 2, 2, 2, 2]]


def test_an_image_without_labels_has_no_objects():
    labels = np.full((4, 5), -1)
    assert measure_objects(labels, np.zeros((4, 5))).means.shape == (0, 1)
    assert np.array_equal(remove_small_regions(labels, 3), labels)


def test_invalid_input_and_input_past_a_limit_are_refused(monkeypatch):
    checkerboard = np.indices((8, 8)).sum(0) % 2
    for labels in (np.zeros((4, 4)), np.zeros(4, int), np.zeros((0, 4), int), checkerboard - 2):
        with pytest.raises(ValueError, match="labels must be an image or volume of integers"):
            remove_small_regions(labels, 2)
    with pytest.raises(ValueError, match=r"expected \(8, 8\)"):
        measure_objects(checkerboard, np.zeros((3, 8, 8)))
    monkeypatch.setattr("snn_torch.regions.measurement.MAX_TABLE_VALUES", 40)
    with pytest.raises(ValueError, match="64 objects, which is past the limit of 10"):
        measure_objects(checkerboard, checkerboard)
    monkeypatch.setattr("snn_torch.regions.components.MAX_REGIONS", 63)
    with pytest.raises(ValueError, match="more than 63 regions"):
        remove_small_regions(checkerboard, 2)

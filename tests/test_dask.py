"""Dask arrays, on a cluster of two worker processes on loopback."""

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer, segment


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def fail_if_computed(block):
    raise AssertionError("a lazy block was computed")


def test_predictions_are_lazy_and_match_numpy(client, blobs):
    x, _ = blobs([[0, 0, 0], [9, 0, 4], [0, 9, 9]])
    model, rows = SpikingClusterer(3, random_state=0).fit(x), da.from_array(x, chunks=((250, 0, 350), (2, 1)))
    for method in (model.predict, model.transform, model.memberships):
        expected, lazy_result = method(x), method(rows.map_blocks(fail_if_computed, meta=x[:0]))
        assert (lazy_result.shape, lazy_result.dtype, lazy_result.chunks[0]) == (
            expected.shape,
            expected.dtype,
            rows.chunks[0],
        )
        assert np.array_equal(client.compute(method(rows)).result(), expected)


def test_fit_computes_only_a_sample_and_keeps_labels_lazy(client, blobs):
    x, classes = blobs([0, 10, 20], 2000)
    rows = da.from_array(x, chunks=700)
    with client.as_current():
        model = SpikingClusterer(3, sample=300, random_state=0).fit(rows[rows[:, 0] < 99])  # of unknown length
    assert isinstance(model.labels_, da.Array)
    assert ari(classes, client.compute(model.labels_).result()) == 1


@pytest.mark.parametrize("context", [0, 1, 7, 62, "auto"])
def test_chunked_image_matches_in_memory_image(client, photo, context):
    image = np.vstack([photo[:, :61]] * 4)
    mask = image[..., 0] % 11 > 0
    expected = segment(image, 4, mask, 0, context=context)
    result = segment(
        da.from_array(image.transpose(2, 0, 1), (1, 95, 29)), mask=mask, model=expected.model, channel_axis=0
    )
    assert np.array_equal(client.compute(result.labels).result(), expected.labels)
    np.testing.assert_allclose(client.compute(result.memberships).result(), expected.memberships, atol=1e-6)


@pytest.mark.parametrize(("noise", "min_accuracy"), [(0.01, 1), (0.4, 0.98)])
def test_image_fit_samples_every_chunk(rng, noise, min_accuracy):
    classes = np.arange(300)[:, None] // 100 + np.zeros(200, int)
    image = da.from_array(classes + noise * rng.standard_normal(classes.shape), 100)
    assert np.mean(segment(image, 3, random_state=0).labels.compute() == classes) >= min_accuracy
    with pytest.raises(ValueError, match="all are masked"):
        segment(image, 3, mask=image > 99)


def test_masked_rows_get_no_cluster(rng):
    rows = np.ma.masked_greater(np.r_[rng.normal(size=(900, 2)), np.full((100, 2), 1e3)], 100)
    for data in (rows, da.from_array(rows, 300)):
        model = SpikingClusterer(2, sample=200, random_state=0).fit(data)
        assert np.array_equal(np.asarray(model.labels_) < 0, np.arange(1000) >= 900)
        assert np.abs(model.cluster_centers_).max() < 2


@pytest.mark.parametrize("context", [0, 1])
@pytest.mark.parametrize("wrap", [np.asanyarray, lambda array: da.from_array(array, 32)], ids=["numpy", "dask"])
def test_masked_values_in_image_or_mask_get_no_cluster(rng, wrap, context):
    image = np.arange(80)[:, None] // 40 + rng.normal(0, 0.2, (80, 70))
    image[:10] = 1e3
    is_masked = image > 100
    masked_mask = np.ma.masked_array(np.ones(image.shape, bool), is_masked)
    for values, mask in (np.ma.masked_array(image, is_masked), None), (image, wrap(masked_mask)):
        result = segment(wrap(values), 2, mask, 0, context=context)
        assert np.array_equal(np.asarray(result.labels) < 0, is_masked)
        np.testing.assert_allclose(result.model.cluster_centers_.ravel(), [0, 1], atol=0.05)

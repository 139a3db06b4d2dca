"""Tables with missing values."""

from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.datasets import make_blobs, make_circles
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import Head, SpikingClusterer
from snn_torch.incomplete import CompletingNetwork
from snn_torch.sampling.donors import fill_from_donors

CENTRES = [[0, 0, 0, 0], [10, 20, 30, 10], [20, 30, 10, 30], [30, 10, 20, 20]]


def fit_model(x, cluster_count=4, **options):
    return SpikingClusterer(cluster_count, random_state=0, **options).fit(x)


def remove_cells(x, fraction=0.1):
    """Every row keeps a value."""
    is_missing = np.random.default_rng(1).random(x.shape) < fraction
    return np.where(is_missing & ~is_missing.all(1, keepdims=True), np.nan, x)


def create_shapes(shape, padding=0):
    """Rows with two informative dimensions, their classes, and the number of classes."""
    rng = np.random.default_rng(0)
    if shape == "bound":
        x, classes = make_circles(1200, noise=0.03, factor=0.4, random_state=0)
    else:
        classes = np.repeat(np.arange(3), 400)
        x = (rng.normal(size=(1200, 2)) * [4, 0.3] + classes[:, None] * [0, 2.5]) @ [[1, 1], [-1, 1]]
    if padding:
        x = x @ rng.normal(size=(2, padding)) + 0.02 * rng.normal(size=(1200, padding))
    return x, classes, classes.max() + 1


@pytest.mark.parametrize("feature_count", [4, 200])
def test_separated_blobs_survive_missing_cells(feature_count):
    x, classes = make_blobs(1000, feature_count, centers=5, cluster_std=0.5, random_state=3)
    model = fit_model(incomplete := remove_cells(x), 5)
    assert ari(classes, model.labels_) > 0.97
    assert feature_count == 4 or np.isnan(incomplete).any(1).all()
    expected = [np.nanmean(incomplete[model.labels_ == label], 0) for label in range(5)]
    np.testing.assert_allclose(model.cluster_centers_, expected, atol=0.25)


def test_a_class_that_always_lacks_a_feature_keeps_its_cluster(blobs):
    x, classes = blobs(CENTRES)
    x[classes == 2, 1] = np.nan
    assert ari(classes, fit_model(x).labels_) == 1


def test_label_is_the_nearest_centre_in_the_remaining_features(blobs):
    model = fit_model(x := blobs(CENTRES)[0])
    rows = remove_cells(blobs(CENTRES, 500, 4)[0].clip(0, 30), 0.4)
    distances = np.nansum(((rows[:, None] - model.cluster_centers_) / np.ptp(x, axis=0)) ** 2, 2)
    is_clear = np.sort(distances)[:, 1] > 1.25 * distances.min(1) + 0.002
    assert is_clear.mean() > 0.7
    assert np.array_equal(model.predict(rows)[is_clear], distances.argmin(1)[is_clear])


@pytest.mark.filterwarnings("ignore::snn_torch.predictor.SilentWarning")
@pytest.mark.parametrize(
    "options", [{}, {"binding": True}, {"learning": "published"}, {"head": Head("possibilistic", reject=0.05)}]
)
def test_fast_path_agrees_with_the_dense_network(blobs, options):
    x = np.c_[blobs(CENTRES, 40, 3)[0], np.ones(160)]
    model = fit_model(x := remove_cells(x, 0.25), **options)
    rows = torch.from_numpy(x[~np.isnan(x[:, :4]).all(1)])
    assert model.network_.potentials(rows).isfinite().all()
    torch.testing.assert_close(model.transform(rows), model.network_(rows), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(model.memberships(rows), model.network_.memberships(rows).float(), atol=0.01, rtol=0)
    assert model.predict(rows).equal(model.network_.winners(rows))
    assert (model.labels_ >= 0).mean() > 0.9


@pytest.mark.parametrize(("shape", "padding"), [("elliptical", 0), ("elliptical", 30), ("bound", 30)])
def test_clusters_on_components_take_incomplete_rows(shape, padding):
    x, classes, count = create_shapes(shape, padding)
    model, rows = fit_model(x, count), torch.from_numpy(remove_cells(x, 0.15))
    assert model.cluster_shape_ == shape
    labels, times = model.predict(rows), model.transform(rows)
    assert ari(classes, labels) > (0.99 if padding else 0.6)
    assert labels.equal(times.argmin(1).int())
    assert labels.equal(model.memberships(rows).argmax(1).int())
    selected = rows.isnan().any(1).nonzero()[:20, 0]
    dense = CompletingNetwork(model.get_predictor().model, model.network_)
    torch.testing.assert_close(times[selected], dense.compute_times(rows[selected]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", ["elliptical", "bound"])
def test_fit_finds_the_shape_despite_missing_cells(shape):
    x, classes, count = create_shapes(shape)
    model = fit_model(remove_cells(x), count)
    assert model.cluster_shape_ == shape
    assert ari(classes, model.predict(x)) > 0.97


def test_elliptical_clusters_use_the_marginal_distribution(rng):
    covariance = [[4, 3.8, 1], [3.8, 4, 1], [1, 1, 1]]
    means = np.array([[0, 0, 0], [2, -2, 0], [4, -4, 1]])
    x = means.repeat(500, 0) + rng.multivariate_normal(np.zeros(3), covariance, 1500)
    model = fit_model(x, 3)
    assert model.cluster_shape_ == "elliptical"
    for kept in ([0, 1], [0, 2], [1, 2]):
        marginal = np.array(covariance)[kept][:, kept]
        expected = np.argmax([multivariate_normal(mean[kept], marginal).logpdf(x[:, kept]) for mean in means], 0)
        assert ari(expected, model.predict(np.where(np.isin(range(3), kept), x, np.nan))) > 0.85


def test_merged_elliptical_clusters_label_alike_after_loading(tmp_path):
    x, _, count = create_shapes("elliptical")
    model = fit_model(x, count).merge_clusters([[0, 2]])
    model.save(tmp_path / "model.pt")
    rows = remove_cells(x)
    assert np.array_equal(SpikingClusterer.load(tmp_path / "model.pt").transform(rows), model.transform(rows))


def test_complete_rows_get_the_same_results_beside_incomplete_ones(blobs):
    model = fit_model(x := blobs(CENTRES, spread=5)[0])
    is_complete = ~np.isnan(rows := remove_cells(x)).any(1)
    for method in (model.predict, model.transform, model.memberships):
        assert np.array_equal(method(rows)[is_complete], method(x)[is_complete])


def test_every_container_marks_missing_values(blobs):
    x = remove_cells(blobs(CENTRES)[0]).round()
    objects = pd.DataFrame(x, columns=list("abcd")).astype("Int64").astype(object)
    masked = np.ma.masked_array(np.nan_to_num(x, nan=-999).astype(int), np.isnan(x))
    expected = fit_model(x)
    for data in (objects, objects.astype("Int64"), objects.astype("Float64"), masked, torch.from_numpy(x)):
        assert np.array_equal(fit_model(data).labels_, expected.labels_)
        assert np.array_equal(expected.predict(data), expected.labels_)
    assert np.array_equal(np.isnan(x), masked.mask)


def test_dask_rows_may_be_incomplete(blobs):
    x, classes = blobs(CENTRES, 5000)
    rows = da.from_array(x := remove_cells(x), (7000, 2))
    model = fit_model(rows)
    assert ari(classes, model.labels_.compute()) > 0.999
    assert np.array_equal(model.memberships(rows).compute(), model.memberships(x))


def test_a_rare_class_is_found_among_incomplete_rows(blobs):
    x, classes = blobs([[0, 0, 0], [8, 8, 8], [200, 200, 200]], [60_000, 60_000, 12])
    labels = fit_model(remove_cells(x, 0.05), 3).labels_
    assert set(labels[classes == 2]) == {2}
    assert ari(classes, labels) > 0.99


def test_row_without_values_gets_no_cluster_and_an_empty_column_is_ignored(blobs):
    x, classes = blobs(CENTRES)
    x = np.c_[x, np.full(len(x), np.nan)]
    x[0] = np.nan
    model = fit_model(x)
    assert model.labels_[0] == -1
    assert ari(classes[1:], model.labels_[1:]) == 1
    assert np.isposinf(model.transform(x[:1])).all()
    assert not model.memberships(x[:1]).any()
    assert 0.8 < model.score(x) < 1
    with pytest.raises(ValueError, match="nothing is left to cluster"):
        fit_model(np.full((9, 2), np.nan))


def test_infinity_beside_missing_values_is_an_error(blobs):
    model = fit_model(x := remove_cells(blobs(CENTRES)[0]))
    x[700, 2] = -np.inf
    for method in (model.predict, model.transform, model.memberships, model.partial_fit, model.fit):
        with pytest.raises(ValueError, match="column 2 contains infinity, first in row 700"):
            method(x)


def test_partial_fit_takes_single_rows_and_batches_without_a_column(blobs):
    x, classes = blobs(CENTRES)
    model = SpikingClusterer(4, random_state=0).partial_fit(remove_cells(x))
    centres = model.cluster_centers_
    model.partial_fit(x * [1, np.nan, 1, 1])
    assert ari(classes, model.labels_) == 1
    assert model.partial_fit([[np.nan] * 4]).labels_ == [-1]
    assert model.partial_fit([[np.nan, 20, np.nan, 10]]).labels_ == model.predict([CENTRES[1]])
    np.testing.assert_allclose(model.cluster_centers_, centres, atol=0.2)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_models_of_every_format_take_incomplete_rows(version):
    model = SpikingClusterer.load(Path(__file__).parent / f"formats/v{version}.pt")
    rows = model.cluster_centers_.copy()
    rows[:, 0] = np.nan
    assert model.predict(rows).tolist() == list(range(model.n_clusters_))


def test_donors_keep_a_ring_hollow(rng):
    angles = rng.uniform(0, 2 * np.pi, 5000)
    x = remove_cells(np.c_[np.cos(angles), np.sin(angles)], 0.2)
    filled = fill_from_donors(torch.from_numpy(x), [], rng).numpy()
    assert np.array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
    np.testing.assert_allclose(np.hypot(*filled.T), 1, atol=0.05)

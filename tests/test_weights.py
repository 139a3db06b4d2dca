"""`sample_weight` and `init`."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer

CORNERS = np.array([[0, 0], [10, 0], [0, 10], [10, 10]])


def create_model(cluster_count=4, **options):
    return SpikingClusterer(cluster_count, random_state=0, **options)


def test_integer_weights_equal_repeated_rows(blobs, rng):
    x, _ = blobs(CORNERS, spread=3)
    weights = rng.integers(0, 4, len(x))
    weighted, repeated = create_model().fit(x, sample_weight=weights), create_model().fit(x.repeat(weights, 0))
    assert np.array_equal(weighted.transform(x), repeated.transform(x))
    assert np.array_equal(create_model().fit_predict(x, sample_weight=weights), repeated.predict(x))


def test_equal_weights_change_no_label(blobs):
    x, _ = blobs(CORNERS, spread=3)
    assert np.array_equal(create_model().fit_predict(x, sample_weight=0.37), create_model().fit_predict(x))


@pytest.mark.parametrize("size", [200, 10_000])
def test_centres_are_weighted_means(blobs, size):
    x, classes = blobs(CORNERS, size)
    weights = np.exp(x[:, 0] - CORNERS[classes, 0])
    model = create_model().fit(x, sample_weight=weights)
    expected = [np.average(x[model.labels_ == j], 0, weights[model.labels_ == j]) for j in range(4)]
    np.testing.assert_allclose(model.cluster_centers_, expected, atol=0.06)


def test_rows_without_weight_have_no_influence(blobs):
    x, classes = blobs([[0, 0], [10, 0], [1000, 1000]], 4000)
    model = create_model(2).fit(x, sample_weight=classes < 2)
    np.testing.assert_allclose(model.cluster_centers_, [[0, 0], [10, 0]], atol=0.1)


def test_weights_keep_bound_clusters(rng):
    x, classes = make_moons(1000, noise=0.06, random_state=0)
    assert ari(classes, create_model(2).fit_predict(x, sample_weight=rng.uniform(0.5, 2, 1000))) > 0.98


def test_partial_fit_weighs_batches_against_each_other(blobs):
    x, _ = blobs(CORNERS)
    model = create_model().partial_fit(x, sample_weight=0.5)
    expected = model.cluster_centers_ + 0.75 * 0.2
    np.testing.assert_allclose(model.partial_fit(x + 0.2, sample_weight=1.5).cluster_centers_, expected, atol=0.01)


@pytest.mark.parametrize("weights", [[1, 2], -1, np.nan, np.inf, 0, np.ones((800, 2))])
def test_invalid_weights_are_refused(blobs, weights):
    with pytest.raises(ValueError, match="sample_weight"):
        create_model().fit(blobs(CORNERS)[0], sample_weight=weights)


@pytest.mark.parametrize("init", [[[9, 5], [1, 5]], [[5, 1], [5, 9]], [[5, 9], [5, 1]]])
def test_init_selects_the_optimum_and_the_order(blobs, init):
    x, _ = blobs(CORNERS)
    model, expected = create_model(2, init=init).fit(x), KMeans(2, init=np.array(init)).fit(x)
    assert np.array_equal(model.labels_, expected.labels_)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)


def test_duplicate_initial_centres_still_give_every_cluster(blobs):
    x, classes = blobs(CORNERS)
    assert ari(classes, create_model(init=np.zeros((4, 2))).fit_predict(x)) == 1


@pytest.mark.parametrize(
    "options",
    [{"init": CORNERS[:3]}, {"init": "random"}, {"init": CORNERS * np.nan}, {"init": CORNERS, "binding": True}],
)
def test_invalid_init_is_refused(blobs, options):
    with pytest.raises(ValueError, match=r"^init"):
        create_model(**options).fit(blobs(CORNERS)[0])

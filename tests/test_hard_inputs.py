"""Edge-case inputs that commonly break clustering tools."""

import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer, metrics, segment

parametrize_heads = pytest.mark.parametrize("head", ["fuzzy", "possibilistic", "crisp"])
parametrize_seeds = pytest.mark.parametrize("seed", range(3))


def fit_model(x, cluster_count, seed=0, **options):
    return SpikingClusterer(cluster_count, random_state=seed, **options).fit(x)


def test_more_clusters_than_rows_raises(rng):
    with pytest.raises(ValueError, match="14 clusters from 4 rows"):
        fit_model(rng.random((4, 2)), 14)


@parametrize_heads
@pytest.mark.parametrize("colours", [[[0, 0, 9], [200, 10, 10], [250, 250, 250]], [[0] * 3, [0, 1, 0], [255] * 3]])
def test_fewer_colours_than_clusters_warns(rng, head, colours):
    classes = rng.integers(3, size=(40, 50))
    with pytest.warns(ConvergenceWarning, match="3 of 8 clusters"):
        result = segment(np.array(colours, np.uint8)[classes], 8, head=head, random_state=0)
    assert np.array_equal(result.labels, classes)
    np.testing.assert_allclose(result.model.cluster_centers_, colours)
    np.testing.assert_allclose(result.memberships, np.eye(3)[classes], atol=1e-6)


@pytest.mark.parametrize("scale", ["feature", "shared"])
def test_a_constant_column_is_ignored(rng, scale):
    x = rng.random((2000, 2))
    wider = np.insert(x, 1, 1e6, axis=1)
    model = fit_model(wider, 5, scale=scale)
    assert np.array_equal(model.labels_, fit_model(x, 5, scale=scale).labels_)
    assert (model.cluster_centers_[:, 1] == 1e6).all()
    with pytest.warns(UserWarning, match="outside"):
        assert np.array_equal(model.memberships(wider * [1, 0, 1]), model.memberships(wider))


@parametrize_heads
def test_single_colour_image_gives_one_cluster(head):
    with pytest.warns(ConvergenceWarning, match="1 of 4 clusters"):
        result = segment(np.full((8, 9, 3), 77, np.uint8), 4, head=head)
    assert not result.labels.any()
    assert (result.memberships == 1).all()
    assert result.model.cluster_centers_.tolist() == [[77] * 3]


@pytest.mark.parametrize(("row_count", "message"), [(1, "at least 2 rows; got 1"), (0, "0 sample")])
def test_fewer_than_two_rows_raises(row_count, message):
    with pytest.raises(ValueError, match=message):
        fit_model(np.ones((row_count, 3)), 1)


@parametrize_heads
@pytest.mark.parametrize("data", ["photo", "rings", "noise"])
def test_membership_at_each_centre_is_highest_for_its_cluster(rng, photo, head, data):
    x, cluster_count = {
        "photo": (photo.reshape(-1, 3), 30),
        "rings": (make_circles(600, factor=0.1, noise=0.02, random_state=0)[0], 2),
        "noise": (rng.standard_normal((400, 30)) * rng.choice([0.2, 1], (400, 1)), 3),
    }[data]
    model = fit_model(x, cluster_count, head=head)
    assert model.memberships(model.cluster_centers_).argmax(1).tolist() == list(range(cluster_count))


@pytest.mark.parametrize("bands", [1, 3])
def test_out_of_range_values_get_outermost_cluster_and_decreasing_typicality(blobs, bands):
    x, _ = blobs([[0.1] * bands, [0.5] * bands, [0.9] * bands], spread=0.03)
    model = fit_model(x, 3, head="possibilistic")
    beyond = np.repeat(x.max() * np.geomspace(1.2, 100, 50)[:, None], bands, axis=1)
    with pytest.warns(UserWarning, match="outside"):
        labels, typicality, below = model.predict(beyond), model.memberships(beyond), model.predict(-beyond)
    assert (labels == 2).all()
    assert (below == 0).all()
    assert (np.diff(typicality, axis=0) < 0).all()
    assert typicality[0, 2] < 0.1


@pytest.mark.parametrize("max_value", [0.2, 0.3, 0.4])
def test_sparse_bright_tail_gets_brightest_cluster(rng, max_value):
    classes = [rng.normal(0.1, 0.03, 2000), rng.normal(0.5, 0.12, 2000), rng.normal(1, 0.03, 2000)]
    model = fit_model(np.r_[max_value * np.concatenate(classes), np.linspace(max_value, 1, 20)][:, None], 3)
    assert (np.diff(model.predict(np.linspace(0, 1, 256)[:, None])) >= 0).all()


@parametrize_seeds
@pytest.mark.parametrize(
    ("centres", "sizes", "spread"),
    [
        ([60, 120, 250], [5000, 5000, 30], 6),
        ([[0, 0], [8, 0], [0, 8], [25, 25]], [3000, 3000, 3000, 27], 1),
        ([[20, 20, 20], [120, 30, 30], [220, 220, 220]], [99_400, 300, 300], 4),
        ([[0, 0], [10, 10], [60, 60]], [500, 497, 3], 1),
        ([500, 600, 65_000], [5000, 5000, 30], 8),
    ],
)
def test_small_classes_keep_their_clusters(blobs, seed, centres, sizes, spread):
    x, classes = blobs(centres, sizes, spread)
    labels = fit_model(x, len(centres), seed, scale="shared").labels_
    assert ari(classes, labels) > 0.99
    assert np.array_equal(labels == labels[-1], classes == classes[-1])


@pytest.mark.parametrize(("value", "description"), [(np.inf, "infinity"), (-np.inf, "infinity")])
def test_non_finite_value_error_names_column(rng, value, description):
    frame = pd.DataFrame(rng.random((50, 3)), columns=["a", "depth", "c"])
    model = fit_model(frame, 2)
    frame.loc[7, "depth"] = value
    with pytest.raises(ValueError, match=f"column 'depth' contains {description}, first in row 7"):
        model.predict(frame)
    with pytest.raises(ValueError, match=f"column 1 contains {description}"):
        fit_model(frame.to_numpy(), 2)


def test_text_column_error_names_column(rng):
    with pytest.raises(ValueError, match="column 'town'"):
        fit_model(pd.DataFrame({"x": rng.random(4), "town": list("abcd")}), 2)


@pytest.mark.parametrize("sample", ["auto", "all"])
def test_more_than_2_to_the_24_rows(sample):
    tile = np.array([[10], [11], [120], [121], [250]], np.uint8)
    x = np.tile(tile, (2**24 // 5 + 7, 1))
    labels = fit_model(x, 3, sample=sample, n_init=1, max_epochs=2).labels_
    assert (labels.reshape(-1, 5) == [0, 0, 1, 1, 2]).all()


def test_more_than_2_to_the_31_elements(rng):
    x = np.zeros((2**25 + 1000, 64), np.uint8)  # pages that are never written take no memory
    x[-2000:] = tail = rng.integers(256, size=(2000, 1))
    model = fit_model(tail.repeat(64, 1), 5)
    labels = model.predict(x)
    assert np.array_equal(labels[-2000:], model.labels_)
    assert not labels[:-2000].any()


@pytest.mark.parametrize(("feature_count", "cluster_count"), [(3, 8), (40, 20)])
def test_result_is_independent_of_thread_count(rng, threads, feature_count, cluster_count):
    x, models = rng.random((30_000, feature_count)), []
    for thread_count in (1, 2, 3):
        threads(thread_count)
        models.append(fit_model(x, cluster_count, max_epochs=10))
    assert all(np.array_equal(model.labels_, models[0].labels_) for model in models)


def test_threads_and_forked_children_can_share_a_model(photo, threads):
    threads(2)
    x = photo.reshape(-1, 3).repeat(4, 0)
    model = fit_model(x, 8)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(labels, model.labels_) for labels in pool.map(model.predict, [x] * 8))
    if "fork" in multiprocessing.get_all_start_methods():
        with warnings.catch_warnings(action="ignore"), multiprocessing.get_context("fork").Pool(1) as pool:
            assert np.array_equal(pool.apply_async(model.fit_predict, [x]).get(60), model.labels_)


@pytest.mark.parametrize("batch_size", [1, 64, None])
def test_quality_is_independent_of_batch_size_and_row_order(rng, blobs, batch_size):
    x, classes = blobs([[0, 0], [5, 0], [0, 5], [5, 5]], 50)
    order, best_ari = rng.permutation(len(x)), ari(classes, (x > 2.5) @ [1, 2])
    assert ari(classes, fit_model(x, 4, batch_size=batch_size).labels_) > best_ari - 0.04
    assert ari(classes[order], fit_model(x[order], 4, batch_size=batch_size).labels_) > best_ari - 0.04


def test_sample_covers_rows_sorted_by_class(blobs):
    x, classes = blobs([0, 10, 20, 30], 30_000)
    assert ari(classes, fit_model(x, 4).labels_) > 0.999


@parametrize_seeds
def test_hot_pixel_does_not_change_labels(blobs, seed):
    image = blobs([480, 520, 560], 1200, 5)[0].astype(np.uint16).reshape(60, 60)
    clean = segment(image, 3, random_state=seed)
    image[-1, -1] = 65535
    hot = segment(image, 3, random_state=seed)
    assert np.array_equal(hot.labels, clean.labels)
    np.testing.assert_allclose(hot.model.cluster_centers_, clean.model.cluster_centers_, atol=0.1)


def test_narrow_16_bit_data_has_full_resolution():
    values = np.arange(477, 577, dtype=np.uint16).repeat(10)[:, None]
    assert np.array_equal(fit_model(values, 100).labels_, values[:, 0] - 477)


def test_columns_are_matched_by_name(rng):
    frame = pd.DataFrame(rng.random((200, 3)) * [1, 10, 100], columns=["a", "b", "c"])
    model = fit_model(frame, 3)
    assert np.array_equal(model.predict(frame[["c", "a", "b"]].assign(note="text")), model.labels_)
    with pytest.raises(ValueError, match="no column named 'b'"):
        model.predict(frame.rename(columns={"b": "z"}))
    with pytest.raises(ValueError, match=r"2 features, but .* expecting 3"):
        model.predict(rng.random((5, 2)))


def test_out_of_range_warning_reports_fraction(rng):
    model = fit_model(x := rng.random((1000, 2)), 3)
    with warnings.catch_warnings(action="error"):
        model.predict(rng.random((1000, 2)))
    with pytest.warns(UserWarning, match="25% of the rows lie outside"):
        model.predict(np.r_[x[:750], 2 + x[750:]])


def test_scores_of_a_million_rows_come_from_a_sample(blobs, monkeypatch):
    x, classes = blobs([0, 30], [750_000, 250_000])
    predictor, row_counts = fit_model(x, 2).get_predictor(), []
    compute = predictor.compute_memberships
    monkeypatch.setattr(predictor, "compute_memberships", lambda rows: row_counts.append(len(rows)) or compute(rows))
    scores = metrics.compute_scores(predictor, torch.tensor(x), np.array(["a", "b"])[classes])
    assert row_counts == [16_384]
    assert scores["ari"] == 1
    assert scores["partition_coefficient"] > 0.9
    assert scores["cluster_size/1"] == pytest.approx(0.75, abs=0.02)

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.utils.estimator_checks import check_estimator

from snn_torch import Averaging, Coding, Head, Neighbourhood, SpikingClusterer, Synapses
from snn_torch.predictor import OutOfRangeWarning

CORNERS = [[0, 0], [10, 0], [0, 14], [10, 14]]


def fit_model(x, cluster_count=4, **options):
    return SpikingClusterer(cluster_count, **{"random_state": 0} | options).fit(x)


@pytest.mark.filterwarnings("ignore")
def test_passes_scikit_learn_estimator_checks():
    # As for KMeans: this check also shuffles the rows, and the seeds depend on their order.
    expected_failures = {"check_sample_weight_equivalence_on_dense_data": "seeds depend on the order of the rows"}
    results = check_estimator(SpikingClusterer(), expected_failed_checks=expected_failures)
    not_passed = {result["check_name"] for result in results if result["status"] != "passed"}
    assert not_passed <= {"check_array_api_input", *expected_failures}


@pytest.mark.parametrize("kind", ["winner", "gaussian", "paraboloid", "mexican_hat"])
@pytest.mark.parametrize("schedule", ["exponential", "geometric"])
def test_every_neighbourhood_finds_many_blobs(blobs, kind, schedule):
    x, classes = blobs([[10 * i, 10 * j] for i in range(4) for j in range(4)], 50)
    assert ari(classes, fit_model(x, 16, neighbourhood=Neighbourhood(kind, schedule=schedule)).labels_) > 0.98


def test_iris_is_at_least_as_good_as_k_means():
    x, classes = load_iris(return_X_y=True)
    assert (
        ari(classes, fit_model(x, 3).labels_)
        >= ari(classes, KMeans(3, n_init=10, random_state=0).fit_predict(x)) - 0.02
    )


def test_outputs_are_consistent_and_centres_are_ordered_means(blobs):
    x, classes = blobs(CORNERS)
    x = x * [1, 1000] + [-3, 1e9]
    model = fit_model(x)
    assert model.labels_.dtype == np.int32
    assert np.array_equal(model.labels_, model.predict(x))
    assert np.array_equal(model.labels_, model.transform(x).argmin(1))
    assert np.array_equal(model.labels_, model.memberships(x).argmax(1))
    np.testing.assert_allclose(model.memberships(x).sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(model.cluster_centers_, [x[model.labels_ == j].mean(0) for j in range(4)], rtol=1e-12)
    assert (model.labels_[classes == 0] == 0).all()
    assert (model.labels_[classes == 3] == 3).all()


def test_head_does_not_change_labels(blobs):
    x, _ = blobs(CORNERS, spread=2)
    crisp, sharp, soft = (fit_model(x, head=head).memberships(x) for head in ("crisp", Head(fuzzifier=1.3), "fuzzy"))
    assert np.array_equal(crisp, np.eye(4)[soft.argmax(1)])
    assert (sharp.max(1) > soft.max(1)).all()


def test_merged_neurons_are_revived(rng):
    model = fit_model(rng.random((600, 2)), 12, neighbourhood=Neighbourhood(width=1e4, gamma=1), n_init=1)
    assert np.bincount(model.labels_, minlength=12).min() > 10


@pytest.mark.parametrize("kind", ["gaussian", "paraboloid", "mexican_hat"])
def test_neurons_do_not_merge_with_many_noisy_features(blobs, kind):
    x, classes = blobs(np.outer([0, 1], [1.2] * 20 + [0] * 180), 150)
    assert ari(classes, fit_model(x, 2, neighbourhood=kind).labels_) > 0.9


def test_learning_reduces_lateness(photo):
    learner = SpikingClusterer(8, random_state=0).learner(photo.reshape(-1, 3))
    initial_lateness = learner.lateness
    learner.run_epochs()
    assert learner.converged
    assert (learner.lateness < 0.8 * initial_lateness).all()


def test_sample_all_learns_from_every_row(blobs):
    x, classes = blobs(CORNERS, 10_000)
    model = SpikingClusterer(4, sample="all", batch_size=8192, learning=Averaging(rate_decay=1), random_state=0)
    batches = list(model.learner(x).iterate_batches())
    assert len(batches) == 5
    levels = torch.cat([batch.levels for batch in batches])
    expected = model.learner(x).rule.encode_values(torch.tensor(x)).levels
    assert sorted(levels.tolist()) == sorted(expected.tolist())
    assert ari(classes, model.fit_predict(x)) > 0.999


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        torch.tensor,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x.astype(">u2"),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(object),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: torch.tensor(x).to(torch.uint16),
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        lambda x: pd.DataFrame(x).astype("Int64"),
    ],
)
def test_all_array_types_give_same_labels(rng, convert):
    x = rng.integers(200, size=(400, 5))  # 8-bit rows of up to 4 features would count as pixels
    labels = fit_model(data := convert(x), sample=300).labels_
    assert isinstance(labels, torch.Tensor) == isinstance(data, torch.Tensor)
    assert np.array_equal(labels, fit_model(x, sample=300).labels_)


def test_fit_does_not_modify_input_or_global_state(blobs):
    x, _ = blobs(CORNERS)
    initial_state = x.copy(), torch.get_rng_state(), torch.get_num_threads()
    fit_model(x).memberships(x)
    assert np.array_equal(x, initial_state[0])
    assert torch.equal(torch.get_rng_state(), initial_state[1])
    assert torch.get_num_threads() == initial_state[2]


def test_result_is_independent_of_matmul_precision_and_autocast(rng):
    x = rng.random((2000, 2))
    expected = fit_model(x, 20, max_epochs=2).transform(x)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            np.testing.assert_allclose(fit_model(x, 20, max_epochs=2).transform(x), expected, rtol=0, atol=1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_result_is_independent_of_default_dtype(rng):
    x = rng.random((300, 2))
    expected = fit_model(x).memberships(x)
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_allclose(fit_model(x).memberships(x), expected, atol=1e-3)
    finally:
        torch.set_default_dtype(torch.float32)


def test_pickled_model_gives_same_times(blobs):
    model = fit_model(x := blobs(CORNERS)[0])
    assert np.array_equal(pickle.loads(pickle.dumps(model)).transform(x), model.transform(x))


@pytest.mark.parametrize("shuffled", [True, False])
def test_partial_fit_finds_the_classes_in_any_order(rng, shuffled):
    x, classes = make_blobs(3000, centers=[*CORNERS, [20, 7]], shuffle=shuffled, random_state=0)
    model = SpikingClusterer(5, feature_range=(-5, 25), random_state=0)
    for part in np.array_split(x, 20):
        model.partial_fit(part)
    labels = model.predict(x)
    assert ari(classes, labels) > 0.99
    np.testing.assert_allclose(model.cluster_centers_, [x[labels == j].mean(0) for j in range(5)], atol=0.1)


def test_partial_fit_adds_missing_clusters():
    with pytest.warns(UserWarning, match="1 of 3 clusters"):
        model = SpikingClusterer(3, feature_range=(0, 10), random_state=0).partial_fit(np.zeros((5, 1)))
    assert sorted(model.partial_fit([[5], [10], [10]]).cluster_centers_.tolist()) == [[0], [5], [10]]


def test_partial_fit_warns_outside_given_ranges(rng):
    model = SpikingClusterer(2, feature_range=(0, 1), random_state=0).partial_fit(rng.random((100, 2)))
    with pytest.warns(UserWarning, match="100% of the rows lie outside"):
        model.partial_fit(rng.random((100, 2)) + 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "number of clusters"),
        ({"n_clusters": 2.5}, "number of clusters"),
        ({"n_clusters": 5000}, "from 1 to 1024"),
        ({"learning": "backprop"}, "learning must be one of averaging, published"),
        ({"neighbourhood": "square"}, "neighbourhood must be one of winner, gaussian"),
        ({"head": None}, "head must be one of"),
        ({"encoder": "default"}, "encoder must be None or"),
        ({"scale": "none"}, "scale must be one of"),
        ({"sample": 0.5}, "sample"),
        ({"batch_size": 0}, "batch_size"),
        ({"feature_range": (1, 0)}, "low below high"),
        ({"feature_range": ([0, 0, 0], 1)}, "one number or 2 numbers"),
        ({"random_state": -1}, "seed"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"n_init": 100_000}, "past the limit"),
    ],
)
def test_invalid_option_raises(rng, options, message):
    with pytest.raises(ValueError, match=message):
        SpikingClusterer(**options).fit(rng.random((20, 2)))


@pytest.mark.parametrize(
    ("record", "name", "value"),
    [(Head, "fuzzifier", 0.5), (Coding, "dead_zone", 1), (Averaging, "alpha", 1), (Synapses, "step", 0.1)],
)
def test_invalid_record_field_raises(record, name, value):
    with pytest.raises(ValueError, match=name):
        record(**{name: value})


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f4", "f8", ">f4", "f2"])
def test_small_array_path_matches_tensor_labels_and_errors(rng, dtype):
    x = rng.uniform(20, 120, (600, 5)).astype(dtype)
    model = SpikingClusterer(6, random_state=0).fit(x[:300])
    expected = model.predict(torch.tensor(x.astype(float))).numpy()
    for rows in (x, np.asfortranarray(x)):
        np.testing.assert_array_equal(model.predict(rows), expected, strict=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x), expected)
    with pytest.warns(OutOfRangeWarning, match="100% of the rows"):
        model.predict(x + np.array([0, 0, 130, 0, 0], dtype))
    with pytest.raises(ValueError, match="X has 4 features"):
        model.predict(x[:, :4].copy())
    if x.dtype.kind == "f":
        x[599, 4] = np.inf
        with pytest.raises(ValueError, match="column 4 contains infinity, first in row 599"):
            model.predict(x)
    np.testing.assert_array_equal(model.fit(x[300:599]).predict(x[300:599]), model.labels_)


def test_duplicate_restarts_are_pruned_and_fixed_point_stops_fit():
    x, classes = make_blobs(400, 16, centers=4, random_state=0)
    learner = SpikingClusterer(4, n_init=6, random_state=0).learner(x)
    learner.learn_batch(learner.subset_batch)
    learner.end_epoch()
    assert learner.restart_count == 1
    converged, full_length = fit_model(x), fit_model(x, tol=0, max_epochs=6)
    assert converged.n_iter_ == 1 < fit_model(x, n_init=1).n_iter_ == 2 < full_length.n_iter_
    assert ari(classes, converged.labels_) == 1
    np.testing.assert_allclose(converged.transform(x), full_length.transform(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"binding": True}, {"learning": "published"}, {"colour": "lab"}])
def test_fitted_model_has_no_inference_tensors(photo, options):
    """Inference-mode tensors cannot be modified in place or used in autograd."""
    x = torch.tensor(photo.reshape(-1, 3)[::97][:400])
    model = SpikingClusterer(3, head="possibilistic", max_epochs=3, random_state=0, **options).fit(x)
    fitted = model.get_predictor().model
    tensors = model.labels_, fitted.centres, *model.network_.buffers(), *fitted.sums, *(fitted.neurons or ())
    assert not any(tensor.is_inference() for tensor in tensors)

"""The published rule through the public API."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import Published, SilentWarning, SpikingClusterer, Synapses, segment
from snn_torch.functional.firing import find_first_spike
from snn_torch.metrics import accuracy, adjusted_rand, compute_scores

IRIS, SPECIES = load_iris(return_X_y=True)


def fit_model(x, cluster_count=3, **options):
    return SpikingClusterer(cluster_count, **{"learning": "published", "random_state": 0} | options).fit(x)


@pytest.fixture(scope="module")
def model():
    return fit_model(IRIS, head="possibilistic")


def test_defaults_reach_90_percent_accuracy_on_iris():
    """Scores each of ten restarts, which is faster than ten separate fits."""
    learner = SpikingClusterer(3, learning="published", n_init=10, random_state=0).learner(IRIS)
    learner.run_epochs()
    restart_times = learner.rule.firing_times(learner.weights, learner.sample.subset_levels).split(3, dim=1)
    assert np.mean([accuracy(SPECIES, find_first_spike(times).numpy()) for times in restart_times]) >= 0.9


@pytest.mark.parametrize("kind", ["winner", "gaussian", "paraboloid", "mexican_hat"])
def test_every_neighbourhood_finds_blobs(blobs, kind):
    x, classes = blobs(10 * np.eye(4), 30)
    assert ari(classes, fit_model(x, 4, neighbourhood=kind, max_epochs=20).labels_) > 0.95


def test_network_has_no_clock_and_fast_path_matches_dense_network(model):
    layer, x = model.network_.layer, torch.tensor(IRIS[::5])
    assert layer.clock.weight == 0 and len(layer.thresholds.unique()) == 1
    assert layer.synapse.weights.min() >= 0 and layer.synapse.weights.max() <= Published().max_weight
    torch.testing.assert_close(model.transform(x), model.network_(x), rtol=0, atol=1e-3)
    torch.testing.assert_close(model.memberships(x).double(), model.network_.memberships(x), rtol=0, atol=1e-4)
    assert torch.equal(model.predict(x), model.network_.winners(x))
    np.testing.assert_allclose(model.cluster_centers_, [IRIS[model.labels_ == j].mean(0) for j in range(3)])


def test_heads_use_squared_firing_times(model):
    distance = model.transform(IRIS) ** 2
    fuzzy = (1 / distance) / (1 / distance).sum(1, keepdims=True)
    spread = (fuzzy**2 * np.nan_to_num(distance, posinf=0)).sum(0) / (fuzzy**2).sum(0)
    np.testing.assert_allclose(fit_model(IRIS).memberships(IRIS), fuzzy, atol=1e-5)
    np.testing.assert_allclose(model.memberships(IRIS), 1 / (1 + distance / spread), atol=1e-5)


def test_silent_rows_get_no_cluster_and_warn(blobs):
    x, _ = blobs([[0, 0], [10, 10]], 40, spread=0.3)
    model, new_rows = fit_model(x, 2, learning=Published(threshold=16)), np.array([[0, 10], [10, 0], [0, 0.0]])
    with pytest.warns(SilentWarning, match="2 of 3 rows"):
        assert model.predict(new_rows).tolist() == [-1, -1, 0]
    assert np.isinf(model.transform(new_rows)[:2]).all()
    assert model.memberships(new_rows).sum(1).tolist() == [0, 0, 1]
    scores = compute_scores(model.get_predictor(), torch.as_tensor(new_rows), np.array(["b", "b", "a"]))
    assert scores["accuracy"] == pytest.approx(1 / 3)


def test_metrics_count_silent_rows_as_errors():
    truth, labels = np.repeat([0, 1], 4), np.repeat([0, -1], 4)
    assert accuracy(truth, labels) == 0.5
    assert accuracy(truth, np.full(8, -1)) == 0
    assert adjusted_rand(truth, labels) == ari(truth, [0, 0, 0, 0, 1, 2, 3, 4]) < 0.6


def test_loaded_model_matches_and_supports_partial_fit(model, tmp_path):
    model.save(tmp_path / "model.pt")
    loaded = SpikingClusterer.load(tmp_path / "model.pt")
    assert loaded.get_params() == model.get_params()
    assert np.array_equal(loaded.memberships(IRIS), model.memberships(IRIS))
    assert not np.array_equal(loaded.partial_fit(IRIS).transform(IRIS), model.transform(IRIS))
    assert accuracy(SPECIES, loaded.labels_) > 0.85


def test_best_restart_has_earliest_firing_times():
    learner = SpikingClusterer(3, learning="published", n_init=3, max_epochs=5, random_state=0).learner(IRIS)
    learner.run_epochs()
    times = learner.rule.firing_times(learner.weights, learner.sample.subset_levels).view(-1, 3, 3).amin(2).mean(0)
    assert SpikingClusterer().adopt(learner).transform(IRIS).min(1).mean() == pytest.approx(float(times.min()))


def test_uint8_and_float_pixels_get_same_labels(photo):
    result = segment(photo, 4, random_state=0, learning="published", sample=400, max_epochs=15, colour="none")
    pixels = photo[::4, ::4].reshape(-1, 3)
    assert np.array_equal(result.model.predict(pixels.astype(float)), result.labels[::4, ::4].ravel())
    error = result.model.cluster_centers_[result.labels] - photo
    assert error.var() < 0.2 * photo.var()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning": Published(threshold=1e4)}, "no neuron reaches the threshold"),
        ({"synapses": Synapses(delays=8)}, "delays span 7, but must span more than t_max, 10"),
        ({"n_init": 300}, "past the limit"),
    ],
)
def test_unusable_settings_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(IRIS, **options)


@pytest.mark.parametrize(("name", "value"), [("rate", 0), ("threshold", -1), ("max_weight", 0), ("initial_low", 1)])
def test_invalid_record_field_raises(name, value):
    with pytest.raises(ValueError, match=name):
        Published(**{name: value})

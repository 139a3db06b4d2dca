"""Irrelevant and skewed columns."""

import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer
from snn_torch.explanation import describe_fit

CENTRES = [[0, 0], [6, 1], [1, 7], [8, 9]]


@pytest.mark.parametrize("binding", ["auto", True])
@pytest.mark.parametrize("flag_count", [1, 4])
def test_random_flags_are_ignored(blobs, rng, binding, flag_count):
    x, classes = blobs(CENTRES)
    model = SpikingClusterer(4, binding=binding, random_state=0).fit(np.c_[x, rng.integers(2, size=(800, flag_count))])
    assert ari(classes, model.labels_) > 0.98
    assert model.ignored_features_.tolist() == list(range(2, 2 + flag_count))
    np.testing.assert_allclose(model.cluster_centers_[:, 2:], 0.5, atol=0.15)


def test_noise_columns_do_not_hide_shapes(rng):
    x, classes = make_moons(1000, noise=0.05, random_state=0)
    model = SpikingClusterer(2, random_state=0).fit(np.c_[x, rng.normal(size=1000), rng.random(1000)])
    assert ari(classes, model.labels_) == 1
    assert describe_fit(model.get_predictor().model, "abcd") == "bound clusters; ignored as irrelevant: c, d"


def test_relevant_columns_are_kept(blobs, rng):
    x, classes = blobs(CENTRES)
    rare_class = rng.normal(size=800) + 90 * (rng.random(800) < 0.03)
    assert not len(SpikingClusterer(5).fit(np.c_[x, classes == 1, rare_class]).ignored_features_)
    flags = rng.integers(2, size=800)
    assert ari(flags, SpikingClusterer(2).fit_predict(np.c_[flags, rng.normal(size=800)])) == 1


@pytest.mark.parametrize("has_zeros", [False, True])
def test_exponentiated_blobs_are_found(blobs, has_zeros):
    x, classes = blobs(CENTRES)
    x = np.exp(x)
    x[:3] *= not has_zeros
    assert ari(classes, SpikingClusterer(4, random_state=0).fit_predict(x)) > 0.98


def test_small_distant_class_does_not_make_a_scale_logarithmic(blobs):
    x, _ = blobs([5, 20], [1900, 100])
    assert SpikingClusterer(2).fit(x).network_.encoder.slopes.shape == (1, 1)


@pytest.mark.parametrize("binding", ["auto", False])
def test_explain_distinguishes_clusters_of_log_normal_column(blobs, binding):
    x, _ = blobs([[np.log(20), 0], [np.log(150), 10], [np.log(1100), 20]], spread=0.7)
    x[:, 0] = np.exp(x[:, 0])
    phrases = SpikingClusterer(3, binding=binding, random_state=0).fit(x).explain(["income", "age"])
    assert phrases == [f"income is {term} and age is {term}" for term in ("low", "medium", "high")]

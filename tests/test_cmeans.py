"""The classical baselines, against scikit-fuzzy, scikit-learn and their own objectives."""

import numpy as np
import pytest
import skfuzzy
import torch
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

from snn_torch import Head
from snn_torch.cmeans import CMeans

IRIS = load_iris().data
INITIAL_CENTRES = IRIS[[0, 60, 120]] + 0.05


@pytest.mark.parametrize("zeta", [1.2, 2.0, 4.0])
@pytest.mark.parametrize("norm", [None, np.linalg.inv(np.cov(IRIS.T))], ids=["identity", "mahalanobis"])
def test_fuzzy_c_means_matches_scikit_fuzzy_step_for_step(zeta, norm):
    metric = "euclidean" if norm is None else lambda a, b: np.sqrt((a - b) @ norm @ (a - b))
    weights = cdist(INITIAL_CENTRES, IRIS, metric) ** (2 / (1 - zeta))
    centres, expected, *_ = skfuzzy.cmeans(IRIS.T, 3, zeta, 0, 20, metric=metric, init=weights / weights.sum(0))
    model = CMeans(3, head=Head("fuzzy", zeta), norm=norm, init=INITIAL_CENTRES, max_iter=20, tol=0).fit(IRIS)
    np.testing.assert_allclose(model.cluster_centers_, centres, atol=1e-9)
    np.testing.assert_allclose(model.memberships(IRIS), expected.T, atol=1e-9)


def test_defaults_match_scikit_fuzzy():
    expected = skfuzzy.cmeans(IRIS.T, 3, 2, 1e-9, 1000, seed=0)[0]
    actual = CMeans(3, random_state=0).fit(IRIS).cluster_centers_
    np.testing.assert_allclose(np.sort(actual, 0), np.sort(expected, 0), atol=1e-4)


@pytest.mark.parametrize("head", ["crisp", Head("fuzzy", 1), Head("fuzzy", 1 + 1e-9)])
def test_hard_c_means_matches_k_means(head):
    expected, model = (
        KMeans(3, init=INITIAL_CENTRES, tol=0).fit(IRIS),
        CMeans(3, head=head, init=INITIAL_CENTRES).fit(IRIS),
    )
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert np.array_equal(model.memberships(IRIS), np.eye(3)[expected.labels_])


def test_possibilistic_c_means_minimises_equation_38(blobs):
    x, _ = blobs([[0, 0], [9, 4]], sizes=40)
    norm, zeta = np.array([[2, 0.5], [0.5, 1]]), 2.5
    model = CMeans(2, head=Head("possibilistic", zeta), norm=norm, tol=1e-10, random_state=0).fit(x)

    def compute_objective(parameters):
        distance = cdist(x, parameters[:4].reshape(2, 2), "mahalanobis", VI=norm) ** 2
        mu = parameters[4:].reshape(-1, 2)
        return (mu**zeta * distance + model.spread_ * (1 - mu) ** zeta).sum()

    actual = np.concatenate([model.cluster_centers_.ravel(), model.memberships(x).ravel()])
    initial_guess = np.concatenate([actual[:4] + 0.3, np.full(160, 0.5)])
    optimum = minimize(
        compute_objective, initial_guess, bounds=[(None, None)] * 4 + [(0, 1)] * 160, tol=1e-13, options={"maxfun": 1e5}
    )
    np.testing.assert_allclose(actual, optimum.x, atol=1e-3)
    assert model.memberships([[50, -50]]).max() < 0.01


@pytest.mark.parametrize("zeta", [1, 1 + 1e-9, 50, 1e6])
def test_extreme_fuzzifiers_far_from_the_origin(blobs, zeta):
    x, classes = blobs(1e9 + np.array([[0, 0], [20, 0], [0, 20]]), sizes=30)
    fuzzy, possibilistic = (
        CMeans(3, head=Head(kind, zeta), random_state=0).fit(x) for kind in ("fuzzy", "possibilistic")
    )
    assert adjusted_rand_score(classes, fuzzy.labels_) == 1
    np.testing.assert_allclose(fuzzy.memberships(x).sum(1), 1)
    assert np.isfinite(possibilistic.memberships(x)).all()
    assert (possibilistic.spread_ > 0).all()


def test_empty_cluster_is_refilled_or_warns():
    assert len(set(CMeans(3, head="crisp", init=[*INITIAL_CENTRES[:2], [99] * 4]).fit(IRIS).labels_)) == 3
    with pytest.warns(ConvergenceWarning, match="only 2 of 3"):
        CMeans(3, head="crisp", random_state=0).fit([[0], [0], [1], [1]])


def test_tensor_input_gives_tensor_output():
    x = torch.from_numpy(IRIS)
    model = CMeans(3, init=torch.from_numpy(INITIAL_CENTRES)).fit(x)
    assert torch.equal(model.memberships(x).argmax(1).int(), model.labels_)


@pytest.mark.filterwarnings("ignore")
def test_passes_scikit_learn_estimator_checks():
    assert check_estimator(CMeans(3, max_iter=30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": np.eye(3)}, r"norm must be a matrix of \[4, 4\]"),
        ({"norm": -np.eye(4)}, "positive definite"),
        ({"norm": np.tri(4).T}, "symmetric"),
        ({"init": INITIAL_CENTRES[:2]}, r"init must be a matrix of \[3, 4\]"),
        ({"head": "soft"}, "head must be one of"),
        ({"n_clusters": 151}, "151 clusters from 150"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        CMeans(**{"n_clusters": 3} | options).fit(IRIS)

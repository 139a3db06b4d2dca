"""`partial_fit` on streams, and scikit-learn's model selection."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.model_selection import GridSearchCV, KFold

from snn_torch import Coding, Head, SpikingClusterer


@pytest.mark.parametrize("options", [{}, {"binding": False}, {"scale": "shared"}])
@pytest.mark.parametrize("centres", [[0, 10, 20], [[0, 0], [-10, 0], [20, 30]]])
def test_ranges_grow_with_the_stream(blobs, centres, options, recwarn):
    x, classes = blobs(centres)
    model = SpikingClusterer(3, random_state=0, **options)
    for part in np.split(x, 3):
        model.partial_fit(part)
    assert ari(classes, model.predict(x)) == 1 and not recwarn.list
    expected = np.reshape(centres, (3, -1))
    np.testing.assert_allclose(model.cluster_centers_[model.predict(expected)], expected, atol=0.3)


def test_constant_feature_of_first_batch_can_start_to_vary(rng):
    first, second = (np.c_[rng.normal(size=200), np.full(200, value)] for value in (0, 1))
    model = SpikingClusterer(2, random_state=0).partial_fit(first).partial_fit(second)
    assert ari(np.repeat([0, 1], 200), model.predict(np.r_[first, second])) == 1


def test_isolated_value_does_not_grow_a_range(blobs):
    x, classes = blobs([0, 10])
    model = SpikingClusterer(2, random_state=0).partial_fit(x).partial_fit(np.r_[x, [[1e6]]])
    assert ari(classes, model.predict(x)) == 1 and model.network_.encoder.knots.max() < 20


def test_cluster_numbers_are_stable_on_stationary_stream(blobs):
    centres, model, labels = [[0, 10], [10, 0]], SpikingClusterer(2, feature_range=(-5, 15), random_state=0), set()
    for _ in range(30):  # the centres tie in the order of a fit
        labels.add(tuple(model.partial_fit(blobs(centres, 20)[0]).predict(centres)))
    assert len(labels) == 1


def test_grid_search_sets_nested_parameters_and_finds_cluster_count(blobs):
    x, _ = blobs([[0, 0], [10, 0], [0, 10]], 60)
    grid = {"n_clusters": [2, 3, 5], "encoder__narrow_width": [0.3, 0.6]}
    search = GridSearchCV(SpikingClusterer(random_state=0), grid, cv=KFold(2, shuffle=True, random_state=0)).fit(x)
    assert search.best_params_["n_clusters"] == 3 and 0.7 < search.best_score_ < 1
    assert search.best_estimator_.network_.encoder.settings == Coding(
        narrow_width=search.best_params_["encoder__narrow_width"]
    )
    assert SpikingClusterer(1).fit(x).score(x) == 0


def test_nested_parameters_keep_other_fields_and_are_validated():
    model = SpikingClusterer().set_params(head__reject=0.2, head="possibilistic", encoder__wide_fields=3)
    assert (model.head, model.encoder) == (Head("possibilistic", reject=0.2), Coding(wide_fields=3, narrow_width=0.8))
    with pytest.raises(ValueError, match=r"no option encoder\.width"):
        model.set_params(encoder__width=1)

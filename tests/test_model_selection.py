import numpy as np
import pytest
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer, segment


@pytest.mark.parametrize("binding", [False, True, "auto"])
@pytest.mark.parametrize(("cluster_count", "feature_count"), [(2, 2), (5, 8), (12, 3), (25, 2)])
def test_auto_finds_number_of_separated_clusters(blobs, rng, cluster_count, feature_count, binding):
    grid_indices = rng.choice(6**feature_count, cluster_count, replace=False)
    x, classes = blobs(
        10 * np.column_stack(np.unravel_index(grid_indices, [6] * feature_count)), rng.integers(30, 90, cluster_count)
    )
    model = SpikingClusterer("auto", binding=binding, random_state=0).fit(x)
    assert model.n_clusters_ == cluster_count == max(model.count_scores_, key=model.count_scores_.get)
    assert all(0 <= score <= 1 for score in model.count_scores_.values())
    assert ari(classes, model.labels_) > 0.99


@pytest.mark.parametrize("shape", [(500, 1), (2000, 2), (300, 5), (600, 40)])
@pytest.mark.parametrize("distribution", ["random", "standard_normal"])
def test_auto_finds_one_cluster_in_noise(rng, distribution, shape, recwarn):
    model = SpikingClusterer("auto", random_state=0).fit(getattr(rng, distribution)(shape))
    assert model.n_clusters_ == model.count_scores_[1] == 1
    assert not model.labels_.any() and not recwarn.list


def test_auto_finds_the_finest_of_nested_groupings(blobs):
    x, classes = blobs([[0, 0], [6, 0], [0, 6], [40, 40], [46, 40], [40, 46]], 300)
    assert ari(classes, SpikingClusterer("auto", random_state=0).fit_predict(x)) > 0.97


def test_auto_with_binding_finds_two_rings():
    assert SpikingClusterer("auto", binding=True, random_state=0).fit(make_circles(900, factor=0.4)[0]).n_clusters_ == 2


def test_cluster_count_persists_through_save_and_partial_fit(blobs, tmp_path):
    x, _ = blobs([0, 10, 20, 30])
    (model := SpikingClusterer("auto", random_state=0).fit(x)).save(tmp_path / "model.pt")
    loaded = SpikingClusterer.load(tmp_path / "model.pt").partial_fit(x)
    assert (loaded.n_clusters, loaded.n_clusters_, loaded.count_scores_) == ("auto", 4, model.count_scores_)
    assert list(model.count_scores_) == list(range(1, 31))
    assert SpikingClusterer(4).fit(x).count_scores_ is None


@pytest.mark.parametrize("binding", [False, True, "auto"])
def test_auto_handles_minimal_data(binding):
    assert SpikingClusterer("auto", binding=binding).fit_predict([[0.0], [1.0]]).tolist() == [0, 1]
    with pytest.warns(UserWarning, match="only 1 distinct"):
        assert SpikingClusterer("auto", binding=binding).fit(np.ones((9, 2))).n_clusters_ == 1


def test_auto_finds_number_of_image_colours(rng):
    classes = rng.integers(5, size=(6, 6)).repeat(8, 0).repeat(8, 1)
    result = segment(rng.integers(256, size=(5, 3), dtype=np.uint8)[classes], "auto")
    assert ari(classes.ravel(), result.labels.ravel()) == 1

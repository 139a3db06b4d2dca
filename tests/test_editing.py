"""Merged, named and recoloured clusters."""

import numpy as np
import pytest
import torch

from snn_torch import SpikingClusterer, segment
from snn_torch.editing import get_cluster_colours, get_cluster_names

MERGED_LABELS = np.array([0, 1, 0, 2, 1])  # after merging [0, 2] and [1, 4]
GROUPS = [[2, 0], [1, 4]]


@pytest.fixture
def rows(blobs):
    return blobs([[0, 0], [10, 0], [20, 5], [30, 0], [40, 5]], 100)[0]


@pytest.mark.parametrize("options", [{}, {"head": "possibilistic"}, {"head": "crisp"}, {"binding": True}], ids=str)
def test_a_merged_cluster_fires_when_its_first_member_did(rows, tmp_path, options):
    model = SpikingClusterer(5, random_state=0, **options).fit(rows)
    labels, times = model.predict(rows), model.transform(rows)
    model.merge_clusters(GROUPS).save(tmp_path / "m.pt")
    expected_times = np.stack([times[:, label == MERGED_LABELS].min(1) for label in range(3)], 1)
    for merged in (model, SpikingClusterer.load(tmp_path / "m.pt")):
        assert merged.n_clusters_ == len(merged.explain()) == 3
        assert np.array_equal(merged.predict(rows), MERGED_LABELS[labels])
        assert np.array_equal(merged.predict(merged.cluster_centers_), [0, 1, 2])
        np.testing.assert_allclose(merged.transform(rows), expected_times, atol=1e-5)
        memberships = merged.memberships(rows)
        assert np.array_equal(memberships.argmax(1), MERGED_LABELS[labels])
        np.testing.assert_allclose(memberships[::9], merged.network_.memberships(torch.tensor(rows[::9])), atol=0.02)
    assert np.array_equal(model.merge_clusters([[1, 2]]).predict(rows), MERGED_LABELS[labels] > 0)


def test_adjacent_clusters_merge_to_the_mean_of_their_rows(rows):
    model = SpikingClusterer(5, random_state=0).fit(rows).merge_clusters([[0, 1]])
    np.testing.assert_allclose(model.cluster_centers_[0], rows[:200].mean(0), atol=0.02)
    assert not model.merge_clusters([range(4)]).predict(rows).any()


@pytest.mark.parametrize(("context", "min_agreement"), [(0, 1), (1, 1), ("auto", 0.95)])
def test_a_merged_model_labels_an_image_with_context(photo, tmp_path, context, min_agreement):
    result = segment(photo, 5, random_state=0, context=context)
    expected = MERGED_LABELS[result.labels]
    result.model.merge_clusters(GROUPS).save(tmp_path / "m.pt")
    merged = segment(photo, model=SpikingClusterer.load(tmp_path / "m.pt"))
    assert np.mean(merged.labels == expected) >= min_agreement
    assert np.mean(merged.memberships.argmax(-1) == merged.labels) > 0.999
    np.testing.assert_allclose(merged.memberships.sum(-1), 1, atol=1e-5)


def test_names_and_colours_follow_a_merge_and_are_saved(rows, tmp_path):
    model = SpikingClusterer(5, random_state=0).fit(rows)
    original = model.get_predictor().model
    model.name_clusters({2: "forêt", np.int64(3): "town"}).recolour_clusters({4: "navy", 3: "#1F78B4"})
    model.merge_clusters(GROUPS).save(tmp_path / "m.pt")
    loaded = SpikingClusterer.load(tmp_path / "m.pt")
    assert loaded.cluster_names_ == ["forêt", "", "town"]
    assert get_cluster_colours(loaded.get_predictor().model, None)[2:].tolist() == [[0, 0, 128], [31, 120, 180]]
    assert (get_cluster_names(original), original.network.assemblies) == (None, None)
    with pytest.raises(ValueError, match="edit them last"):
        loaded.partial_fit(rows)
    assert loaded.fit(rows).cluster_names_ is None


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("merge_clusters", [0, 1], "lists of clusters"),
        ("merge_clusters", [[0, 3]], "from 0 to 2; got 3"),
        ("merge_clusters", [[0, 1], [1, 2]], "more than one group"),
        ("merge_clusters", [[0, 1]], "cannot be merged"),
        ("name_clusters", {-1: "a"}, "from 0 to 2"),
        ("name_clusters", {0: "a\nb"}, "one line"),
        ("recolour_clusters", {0: "#12"}, "CSS name"),
        ("recolour_clusters", {0: (1, 2, 3)}, "CSS name"),
        ("recolour_clusters", {0: "rgb(300, 0, 0)"}, "CSS name"),
    ],
)
def test_an_invalid_edit_is_refused(rows, method, argument, message):
    model = SpikingClusterer(3, learning="published", max_epochs=2, random_state=0).fit(rows)
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(argument)
    assert (model.n_clusters_, model.cluster_names_) == (3, None)

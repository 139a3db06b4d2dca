"""Categorical columns in the estimator."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer

COLOURS = np.array(["red", "blue", "green"])


def fit_model(x, cluster_count=3, **options):
    return SpikingClusterer(cluster_count, random_state=0, **options).fit(x)


@pytest.fixture
def table(blobs):
    """Neither column separates the classes alone."""
    x, classes = blobs([0, 0, 10])
    return pd.DataFrame({"size": x[:, 0], "colour": pd.Categorical(COLOURS[[0, 1, 1]][classes])}), classes


@pytest.mark.parametrize("binding", ["auto", False, True])
def test_typed_column_has_one_receptive_neuron_per_category(table, binding):
    frame, classes = table
    model = fit_model(frame, binding=binding)
    assert ari(classes, model.labels_) == 1
    assert model.categories_ == {1: ["blue", "red"]}
    rows = torch.tensor([[0.0, 0], [0, 1], [10, torch.nan]])
    assert model.network_.encoder(rows[:2])[:, 1].isfinite().nonzero().tolist() == [[0, 0], [1, 1]]
    torch.testing.assert_close(model.transform(rows)[2], model.network_(rows)[2])
    assert sorted(model.explain()) == [
        "size is high and colour is blue",
        "size is low and colour is blue",
        "size is low and colour is red",
    ]
    assert frame["colour"].dtype == "category"


def test_named_columns_of_any_container_give_the_same_clusters(table):
    frame, classes = table
    codes = np.c_[frame["size"], 7 * frame["colour"].cat.codes + 3]
    assert ari(classes, fit_model(frame.astype({"colour": str}), categorical=["Colour"]).labels_) == 1
    for data in (
        frame.to_numpy(),
        frame.to_numpy().tolist(),
        codes,
        torch.from_numpy(codes),
        da.from_array(codes, 250),
    ):
        model = fit_model(data, categorical=[1])
        assert ari(classes, np.asarray(model.predict(data))) == 1
    assert model.categories_ == {1: ["3", "10"]}


def test_categories_have_no_order(rng):
    """Each class has every third of 60 codes, and a tenth of the cells are random."""
    classes = rng.integers(0, 3, 3000)
    groups = np.where(rng.random((3000, 5)) < 0.1, rng.integers(0, 3, (3000, 5)), classes[:, None])
    x = groups + 3 * rng.choice(20, (3000, 5), p=[0.62] + [0.02] * 19)
    model = fit_model(x, categorical=range(5))
    assert ari(classes, model.labels_) > 0.9
    assert model.cluster_centers_.tolist() == [[code] * 5 for code in range(3)]
    rows = torch.from_numpy(x[:50]).double()
    torch.testing.assert_close(model.transform(rows), model.network_(rows), atol=1e-5, rtol=0)


def test_unseen_category_counts_as_missing_and_survives_saving(table, tmp_path):
    fit_model(table[0]).save(tmp_path / "model.pt")
    model = SpikingClusterer.load(tmp_path / "model.pt")
    rows = pd.DataFrame({"colour": ["pink", None, "red", "pink"], "size": [10, 10, np.nan, np.nan]})
    times = model.transform(rows)
    assert np.array_equal(times[0], times[1])
    assert model.predict(rows).tolist() == [*model.predict(table[0].iloc[[599, 599, 0]]), -1]
    assert clone(model).fit(table[0].astype({"colour": str})).categories_ == model.categories_


def test_partial_fit_and_merging_keep_valid_categories(table):
    frame, classes = table
    model = SpikingClusterer(3, random_state=0).partial_fit(frame)
    model.partial_fit(frame.assign(size=frame["size"] * 1.5, colour=frame["colour"].where(frame.index % 5 > 0)))
    assert ari(classes, model.predict(frame)) == 1
    assert model.network_.encoder.knots[0, -1] > 15
    assert set(model.merge_clusters([[0, 1]]).cluster_centers_[:, 1]) <= {0, 1}


def test_irrelevant_categories_are_ignored(rng):
    x, classes = make_moons(1000, noise=0.06, random_state=0)
    frame = pd.DataFrame(x).assign(
        shop=pd.Categorical(rng.integers(0, 12, 1000)), constant=pd.Categorical(["a"] * 1000)
    )
    model = fit_model(frame, 2)
    assert model.ignored_features_.tolist() == [2]
    assert ari(classes, model.labels_) > 0.98


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical": "colour"}, "must be a list"),
        ({"categorical": ["shade"]}, "no column named 'shade'"),
        ({"categorical": [2]}, "index in categorical"),
        ({"categorical": ["size"]}, "limit of 256 categories"),
        ({"learning": "published"}, "categorical columns need"),
        ({"terms": {"colour": {"a": {"gaussian": [0, 1]}, "b": {"gaussian": [1, 1]}}}}, "cannot have terms"),
    ],
)
def test_invalid_options_are_refused(table, options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(table[0], **options)

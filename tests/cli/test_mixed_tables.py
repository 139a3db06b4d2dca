"""Tables with empty cells and categorical columns."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score as ari

from snn_torch import SpikingClusterer


@pytest.fixture
def table(blobs):
    """Neither column separates the classes alone."""
    x, classes = blobs([0, 0, 10])
    return pd.DataFrame({"size": x[:, 0], "colour": np.array(["<b>red", "blue", "blue"])[classes]}), classes


@pytest.mark.parametrize("row_count", [1000, 7000])
def test_rows_with_empty_cells_get_the_estimator_s_clusters(run_command, blobs, rng, row_count):
    x, classes = blobs([[0, 0, 0, 0], [10, 20, 10, 20], [20, 10, 20, 10]], row_count)
    x[rng.random(x.shape) < 0.08], x[5] = np.nan, np.nan
    frame = pd.DataFrame(x, columns=list("abcd"))
    frame.assign(town="Ulm").to_csv("t.csv", index=False)
    result = run_command("cluster", "t.csv", "clusters=3", "output=out")
    numbers, is_empty = pd.read_csv("out/t.labels.csv")["cluster"], np.isnan(x).all(1)
    assert np.array_equal(numbers == 0, is_empty)
    assert ari(classes[~is_empty], numbers[~is_empty]) > 0.999
    assert np.array_equal(SpikingClusterer.load("out/t.model.pt").predict(frame) + 1, numbers)
    assert "  round clusters\n  cluster " in result.stdout
    assert "The clusters are round." in Path("out/report.html").read_text()
    assert json.loads(Path("out/report.json").read_text())["files"][0]["scores"]["silhouette"] > 0.8


def test_first_row_without_a_header_may_be_incomplete(run_command):
    Path("t.csv").write_text("0.5,\n0.5,1.5\n9.5,9.5\n9.5,8.5\n")
    run_command("cluster", "t.csv", "clusters=2", "output=out")
    assert pd.read_csv("out/t.labels.csv")["cluster"].tolist() == [1, 1, 2, 2]


def test_named_categories_are_shown_and_saved(run_command, table):
    frame, classes = table
    frame.loc[500, "colour"], frame.loc[0, "size"] = None, np.nan
    frame.to_csv("t.csv", index=False)
    result = run_command("train", "t.csv", "clusters=3", "categorical=colour", "output=model")
    assert "categorical: colour" in result.stdout
    assert (result.stdout.count(" blue\n"), result.stdout.count(" <b>red\n")) == (2, 1)
    assert "<td>&lt;b&gt;red</td>" in Path("model/report.html").read_text()
    labels = SpikingClusterer.load("model/model.pt").predict(frame)
    assert ari(classes, labels) == 1

    Path("u.csv").write_text("colour,size\npink,10.5\nblue,0.5\n<b>red,0.5\n<b>red,\npink,\n")
    assert not run_command("cluster", "u.csv", "model=model/model.pt", "output=out").has_failed
    assert pd.read_csv("out/u.labels.csv")["cluster"].tolist() == [*(labels[[599, 200, 1, 1]] + 1), 0]
    Path("v.csv").write_text("colour,size\n<b>red,\n")
    assert not run_command("cluster", "v.csv", "model=model/model.pt", "output=out").has_failed
    assert pd.read_csv("out/v.labels.csv")["cluster"].tolist() == [labels[1] + 1]


def test_parquet_categoricals_are_clustered_by_default(run_command, table):
    frame, classes = table
    frame = frame.assign(label=classes, user_id=classes, name=[f"n{index}" for index in range(600)])
    frame.astype(dict.fromkeys(frame.columns[1:], "category")).to_parquet("t.parquet")
    result = run_command("cluster", "t.parquet", "clusters=3", "output=out")
    assert "columns used: size, colour\n" in result.stdout
    assert "adjusted Rand index: 1.000" in result.stdout


def test_table_may_have_only_categories(run_command):
    Path("t.csv").write_text("pet;home\n" + "cat;small flat\ndog;farm\n" * 20 + "dog;\n")
    run_command("cluster", "t.csv", "clusters=2", "categorical=pet,home", "output=out")
    assert ari(pd.read_csv("out/t.labels.csv", sep=";")["cluster"], [0, 1] * 20 + [1]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["categorical=shade"], "no column named 'shade'"),
        (["categorical=size"], "limit of 256 categories"),
        (["categorical=colour", "columns=size"], "not among the columns"),
    ],
)
def test_invalid_categorical_option_is_refused(run_command, table, options, message):
    table[0].to_csv("t.csv", index=False)
    result = run_command("cluster", "t.csv", *options, "output=out")
    assert result.has_failed
    assert message in result.errors[0]

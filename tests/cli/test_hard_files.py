"""Degenerate inputs: too few rows or colours, missing values, outliers and rotated images."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image

from snn_torch import segment


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,5\n8,1\n0,0\n", "14 clusters from 4 rows"),
        ("a,b\n1,2\n", "at least 2 rows"),
        ("a,b\n", "no column of numbers"),
        ("a,b\n1,\n,2\n", "14 clusters from 2 rows"),
    ],
)
def test_too_few_rows_give_one_error(run_command, text, message):
    Path("t.csv").write_text(text)
    (error,) = run_command("cluster", "t.csv", "clusters=14").errors
    assert error.startswith("error: t.csv: ")
    assert message in error


@pytest.mark.parametrize("colours", [1, 3])
def test_fewer_colours_than_clusters_give_a_warning(run_command, colours):
    classes = np.arange(600).reshape(20, 30) % colours
    Image.fromarray(np.uint8(np.dstack([100 * classes] * 3))).save("a.png")
    (warning,) = run_command("cluster", "a.png", "memberships=true", "output=out").errors
    assert f"{colours} of 8 clusters" in warning
    assert np.array_equal(Image.open("out/a.labels.png"), classes + 1)
    assert np.array_equal(np.load("out/a.memberships.npy").round(3), np.eye(colours)[classes])


def test_a_sorted_table_with_a_constant_an_id_zeros_and_a_rare_class(run_command, blobs):
    x, classes = blobs([[0], [30], [90]], [3000, 2982, 18])
    table = {"id": range(1, 6001), "town": "Ulm", "same": 0.0, "x": np.where(classes, x[:, 0], 0.0), "class": classes}
    pd.DataFrame(table).to_csv("t.csv", index=False)
    result = run_command("cluster", "t.csv", "clusters=3", "output=out")
    assert "columns used: same, x\n  left out: id (an id), town (text)" in result.stdout
    assert np.array_equal(pd.read_csv("out/t.labels.csv")["cluster"], classes + 1)


def test_non_finite_and_nodata_pixels_get_0(run_command, rng):
    classes = rng.integers(0, 2, (30, 40))
    values = np.float32(classes + 0.1 * rng.random(classes.shape))
    values[0], values[1, :5], values[2, :3] = np.nan, np.inf, -9999
    tifffile.imwrite("a.tif", values)
    assert (
        "48 pixels masked or with no data"
        in run_command("cluster", "a.tif", "nodata=-9999", "clusters=2", "output=.").stdout
    )
    assert np.array_equal(tifffile.imread("a.labels.tif"), (classes + 1) * (np.abs(values) < 2))


def test_cloud_far_above_the_learnt_range_joins_the_brightest_cluster(run_command, rng):
    classes = rng.integers(0, 3, (30, 40))
    values = np.uint16(200 * (1 + classes[..., None]) + rng.integers(0, 30, (30, 40, 3)))
    segment(values, 3, random_state=0).model.save("m.pt")
    values[:3], classes[:3] = np.array([800, 6000, 63_000])[:, None, None], 2
    tifffile.imwrite("a.tif", values)
    (warning,) = run_command("cluster", "a.tif", "model=m.pt", "output=.").errors
    assert "10% of the rows lie outside" in warning
    assert np.array_equal(tifffile.imread("a.labels.tif"), classes + 1)


def test_labels_follow_the_exif_orientation(run_command):
    pixels, exif = np.zeros((16, 32, 3), np.uint8), Image.Exif()
    pixels[:8, :8], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save("a.jpg", exif=exif)
    run_command("cluster", "a.jpg", "clusters=2", "output=.")
    assert np.array_equal(Image.open("a.labels.png"), 1 + np.rot90(pixels[..., 0] > 0, -1))


def test_rows_with_no_cluster_are_counted_apart_from_those_with_no_data(run_command, rng, monkeypatch):
    values = rng.random((40, 1))
    segment(values, 2, random_state=0).model.save("m.pt")
    values[:3] = np.nan
    np.save("a.npy", values)
    monkeypatch.setattr("snn_torch.nn.TableNetwork.winners", lambda _, x: (torch.arange(len(x)) >= 8).int() - 1)
    assert run_command("cluster", "a.npy", "model=m.pt", "output=.").errors == [
        "warning: a.npy: 5 rows silent or rejected: in no cluster"
    ]
    (file,) = json.loads(Path("report.json").read_text())["files"]
    assert (file["no_data"], file["unassigned"], file["sizes"]) == (3, 5, [32, 0])
    assert np.load("a.labels.npy").tolist() == [0] * 8 + [1] * 32

"""Binding, automatic counts, rejection, colour and context through the commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from sklearn.datasets import load_iris, make_moons
from sklearn.metrics import adjusted_rand_score

from snn_torch import SpikingClusterer, segment

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", ["train", "cluster"])
def test_binding_finds_the_cluster_count_and_outliers_are_rejected(run_command, command):
    x, classes = make_moons(600, noise=0.05, random_state=0)
    pd.DataFrame([*x, [1.9, 1.1]], columns=["a", "b"]).to_csv("t.csv", index=False)
    options = ["clusters=auto", "binding=true", "head=possibilistic", "head.reject=0.1"]
    result = run_command(command, "t.csv", *options, "output=out")
    assert "2 clusters scored best: 1=0.000 2=0." in result.stdout
    assert "highest was taken" in Path("out/report.html").read_text("utf-8")
    report = json.loads(Path("out/report.json").read_text())
    assert max((report.get("model") or report["files"][0]["model"])["count_scores"], key=lambda pair: pair[1])[0] == 2
    if command == "train":
        result = run_command("cluster", "t.csv", "model=out/model.pt", "output=out")
    assert result.errors == ["warning: t.csv: 1 row silent or rejected: in no cluster"]
    *labels, outlier_label = pd.read_csv("out/t.labels.csv")["cluster"]
    assert (adjusted_rand_score(classes, labels), outlier_label) == (1, 0)


def test_lab_is_for_pictures_and_never_for_a_georeferenced_file(run_command, photo):
    rasterio = pytest.importorskip("rasterio")
    Image.fromarray(photo).save("photo.png")
    tifffile.imwrite("channels.tif", photo.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0), "photometric": "rgb"}
    with rasterio.open("scene.tif", "w", "GTiff", *photo.shape[1::-1], 3, dtype="uint8", **georeference) as file:
        file.write(photo.transpose(2, 0, 1))
    run_command("cluster", ".", "clusters=3", "output=auto")
    lab, raw = (segment(photo, 3, random_state=0, colour=colour).labels + 1 for colour in ("lab", "none"))
    assert np.array_equal(Image.open("auto/photo.labels.png"), lab)
    for name in ("scene", "channels"):
        assert np.array_equal(tifffile.imread(f"auto/{name}.labels.tif"), raw)
    run_command("cluster", "scene.tif", "clusters=3", "colour=lab", "context=5", "output=chosen")
    assert np.array_equal(tifffile.imread("chosen/scene.labels.tif"), segment(photo, 3, None, 0, context=5).labels + 1)


def test_a_table_has_no_context(run_command):
    Path("t.csv").write_text("a,b\n1,2\n3,4\n5,7\n")
    assert run_command("cluster", "t.csv", "clusters=2", "context=3").errors == [
        "error: t.csv: a table's rows have no neighbours: leave out context"
    ]


def get_imported_modules(*arguments):
    """The modules that a run of snn-cluster imports in a new process."""
    code = "import sys; from snn_torch.cli.cluster import main; main(); print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=ROOT, encoding="utf-8").split())


def test_one_small_photo_needs_no_slow_import_and_gets_the_same_labels(photo, tmp_path):
    Image.fromarray(photo).save(tmp_path / "a.png")
    result = segment(photo, 5, random_state=0)
    result.model.save(tmp_path / "m.pt")
    loaded = get_imported_modules(tmp_path / "a.png", f"model={tmp_path / 'm.pt'}", f"output={tmp_path}")
    assert not {"sklearn", "scipy", "numba", "lightning", "pandas", "triton"} & loaded
    assert np.array_equal(Image.open(tmp_path / "a.labels.png"), result.labels + 1)


def test_a_fit_does_not_import_scikit_learn(photo, tmp_path):
    Image.fromarray(photo).save(tmp_path / "a.png")
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,4\n5,7\n")
    loaded = get_imported_modules(tmp_path / "a.png", tmp_path / "t.csv", "clusters=2", f"output={tmp_path}")
    assert "numba" in loaded
    assert not {"sklearn", "lightning", "pandas", "triton"} & loaded


def test_two_processes_train_the_one_process_model(tmp_path):
    options = ["dataset=iris", "batch_size=40", "trainer.devices=2", f"output={tmp_path}"]
    subprocess.run([sys.executable, ROOT / "train.py", *options], check=True, capture_output=True, timeout=300)
    x = load_iris().data
    expected = SpikingClusterer(3, batch_size=40, random_state=0).fit(x)
    assert np.array_equal(SpikingClusterer.load(tmp_path / "model.pt").transform(x), expected.transform(x))
    assert (tmp_path / "checkpoints/last.ckpt").exists()

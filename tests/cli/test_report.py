import base64
import io
import json
import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import davies_bouldin_score, silhouette_score

from snn_torch.cli.report.saving import save_report
from snn_torch.cli.report.validity import compute_validity_scores


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_photos_report_shows_its_labels_and_its_command_repeats_the_run(run_command, photos):
    name = "photos/My Photo (1), é=2.png"
    run_command("cluster", name, "clusters=3", "seed=5", "head=possibilistic", "output=o (1)")
    report, page = json.loads(Path("o (1)/report.json").read_text()), ParsedPage("o (1)/report.html")
    (file,) = report["files"]
    labels = np.asarray(Image.open(output := file["outputs"][0]))
    assert file["sizes"] == np.bincount(labels.ravel())[1:].tolist()
    sources = [attributes["src"].partition(";base64,")[2] for tag, attributes in page.tags if tag == "img"]
    thumbnail, clusters, confidence = (np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in sources)
    assert np.array_equal(clusters, labels)
    assert np.abs(thumbnail - photos[Path(name).name].astype(int)).mean() < 8
    assert confidence.std() > 10
    for cluster, size in zip(file["model"]["clusters"], file["sizes"], strict=True):
        assert "red is" in cluster["description"]
        assert cluster["description"] in page.text
        assert f"{size:,}" in page.text
    assert f"{file['scores']['silhouette']:.3f}" in page.text
    Path(output).unlink()
    run_command("cluster", *shlex.split(report["repeat"])[1:])
    assert np.array_equal(Image.open(output), labels)


@pytest.mark.parametrize("command", ["cluster", "train"])
def test_user_text_is_escaped_and_the_page_loads_nothing(run_command, blobs, command):
    names = ["</text><script>alert(1)</script>", '"><img src=x>&amp;']
    x, classes = blobs([[0, 0], [9, 9]], 30)
    pd.DataFrame(x, columns=names).assign(label=classes).to_csv("it's &lt;b&gt;.csv", index=False)
    assert not run_command(command, "it's &lt;b&gt;.csv", "clusters=2", "output=out").errors
    page = ParsedPage("out/report.html")
    assert all(text in page.text for text in [*names, "it's &lt;b&gt;.csv", "Adjusted Rand index1.000"])
    assert not {"script", "img", "link", "a"} & {tag for tag, _ in page.tags}
    (policy,) = [meta["content"] for _, meta in page.tags if meta.get("http-equiv") == "Content-Security-Policy"]
    assert policy == "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    assert sum(attributes["d"].count("M") for _, attributes in page.tags if attributes.get("class") == "dots") == 120


def test_the_command_in_a_sweep_report_repeats_one_job(run_command, blobs):
    np.save("a.npy", blobs([[0], [9]])[0])
    Path("mine/head").mkdir(parents=True)
    Path("mine/head/soft.yaml").write_text("{kind: fuzzy, fuzzifier: 3}")
    run_command("cluster", "-m", "a.npy", "clusters=2,3", "head=soft", "output=o", "--config-dir", "mine")
    repeat = json.loads(Path("o/1/report.json").read_text())["repeat"]
    assert repeat == "snn-cluster a.npy clusters=3 head=soft output=o/1 --config-dir mine"
    assert "already done" in run_command("cluster", *repeat.split()[1:]).stdout


def test_a_batch_is_summed_and_only_six_inputs_get_pictures(run_command, rng):
    for number in range(9):
        np.save(f"{number}.npy", rng.random((20, 20, 12)) + rng.integers(0, 2, (20, 20, 1)))
    np.save("blank.npy", np.full((20, 20, 12), np.nan))
    assert not run_command("cluster", ".", "joint=true", "clusters=2", "output=out").errors
    report, page = json.loads(Path("out/report.json").read_text()), ParsedPage("out/report.html")
    assert (sum(report["total"]["sizes"]), report["total"]["no_data"], len(report["files"])) == (3600, 400, 10)
    assert [tag for tag, _ in page.tags].count("img") == 18
    assert any(tag == "polyline" for tag, _ in page.tags)


@pytest.mark.parametrize("columns", [1, 2, 9])
@pytest.mark.parametrize(("offset", "unit"), [(0, 1e300), (0, 1e-300), (1e9, 1e-4)])
def test_any_magnitude_is_scored_and_plotted(run_command, blobs, columns, offset, unit):
    np.save("a.npy", offset + unit * blobs([[0] * columns, [30] * columns], 20)[0])
    assert not run_command("cluster", "a.npy", "clusters=2", "output=out").errors
    assert json.loads(Path("out/report.json").read_text())["files"][0]["scores"]["silhouette"] > 0.8
    assert "nan" not in str([attributes for tag, attributes in ParsedPage("out/report.html").tags if tag == "path"])


def test_the_report_of_very_many_files_is_bounded_and_keeps_the_failures(tmp_path):
    files = [{"input": f"{number}.png", "status": "labelled", "sizes": [5] * 8} for number in range(30_000)]
    files.append({"input": "last.png", "status": "failed", "error": "last.png: damaged"})
    path = save_report(tmp_path, "snn-cluster", "", {}, files)
    report = json.loads(path.with_suffix(".json").read_text())
    assert (report["counts"], len(report["files"])) == ({"labelled": 30_000, "failed": 1}, 10_000)
    assert "last.png: damaged" in ParsedPage(path).text
    assert path.stat().st_size < 100_000


def test_validity_scores_match_scikit_learn(blobs):
    x, classes = blobs([[0, 0], [3, 1], [1, 4], [9, 9]], [50, 20, 30, 1])
    scores = compute_validity_scores(x, 2 * classes, np.full((len(x), 4), 0.25))
    expected = [0.25, 0.25, silhouette_score(x, classes), davies_bouldin_score(x, classes)]
    assert list(scores.values()) == pytest.approx(expected)

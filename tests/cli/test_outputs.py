"""A command replaces only what it wrote for the same input, and the outputs of an input belong to one run."""

import errno
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tifffile
from PIL import Image

from snn_torch import SpikingClusterer
from snn_torch.cli.messages import print_message
from snn_torch.io.atomic import create_partial_file, remove_orphaned_partial_files
from snn_torch.io.progress import create_progress_bar

TRAIN_OPTIONS = ("trainer.max_epochs=1", "output=out")


def write_table(path, offset=0):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("a,b\n" + "".join(f"{offset + value}.5,{value}.25\n" for value in (1, 2, 3, 11, 12, 13)))


def read_outputs(pattern="*.*.*"):
    return {path.name: path.read_bytes() for path in Path("out").rglob(pattern) if not path.name.startswith(".")}


@pytest.fixture
def image(run_command, photo):
    Image.fromarray(photo[:40, :60]).save("a.png")


def test_inputs_with_the_same_name_keep_separate_outputs_across_runs(run_command, monkeypatch):
    for offset, month in enumerate(["jan", "feb"]):
        write_table(f"{month}/data.csv", 100 * offset)
    run_command("cluster", "jan/data.csv", "clusters=2", "output=out")
    january = read_outputs()
    for cluster_count in (2, 3):
        with monkeypatch.context() as patch:
            patch.chdir("feb")  # so that only the working directory differs
            assert not run_command("cluster", "data.csv", f"clusters={cluster_count}", "output=../out").errors
        outputs = read_outputs("*.csv")
        assert outputs.keys() == {"data.labels.csv", "data.feb.labels.csv"}
        assert outputs["data.labels.csv"] == january["data.labels.csv"]
        assert f"membership_{cluster_count}\r\n101.5".encode() in outputs["data.feb.labels.csv"]
    inputs = {name: json.loads(report)["files"][0]["input"] for name, report in read_outputs("*.json").items()}
    assert inputs == {"report.kept-1.json": "jan/data.csv", "report.json": "data.csv"}


def test_a_stem_is_shared_only_by_formats_whose_outputs_cannot_collide(run_command, image):
    write_table("a.csv")
    Image.open("a.png").save("a.bmp")
    for name in ("a.png", "a.csv", "a.bmp"):
        run_command("cluster", name, "clusters=2", "save_model=false", "output=out")
    assert read_outputs("a.*").keys() == {"a.labels.png", "a.labels.csv", f"a.{Path.cwd().name}.labels.png"}


def test_inputs_with_one_stem_keep_separate_models(run_command, image):
    write_table("a.csv")
    for name in ("a.png", "a.csv"):
        run_command("cluster", name, "clusters=2", "output=out")
    names = ("a", f"a.{Path.cwd().name}")
    assert [SpikingClusterer.load(f"out/{name}.model.pt").n_features_in_ for name in names] == [3, 2]


def test_a_moved_input_keeps_the_name_of_its_outputs(run_command):
    write_table("old/data.csv")
    run_command("cluster", "old", "clusters=2", "output=out")
    Path("old").rename("new")
    for cluster_count in (3, 2):
        assert not run_command("cluster", "new", f"clusters={cluster_count}", "output=out").errors
    assert read_outputs("*.csv").keys() == {"data.labels.csv"}


def test_maps_of_an_earlier_run_are_deleted_or_if_edited_renamed(run_command, image):
    run_command("cluster", "a.png", "clusters=2", "memberships=true", "confidence=true", "output=out")
    Path("out/a.confidence.png").write_bytes(b"edited")
    run_command("cluster", "a.png", "clusters=3", "output=out")
    outputs = read_outputs()
    assert outputs.keys() == {"a.labels.png", "a.model.pt", "a.kept-1.confidence.png"}
    assert outputs["a.kept-1.confidence.png"] == b"edited"


def test_outputs_under_an_earlier_name_are_deleted(run_command, image):
    run_command("cluster", "a.png", "clusters=2", "output=out")
    Image.open("a.png").save("a.bmp")
    run_command("cluster", "a.png", "a.bmp", "clusters=3", "output=out")
    assert read_outputs("a.*").keys() == {"a.png.labels.png", "a.bmp.labels.png", "a.png.model.pt", "a.bmp.model.pt"}


def test_stale_overviews_are_renamed(run_command, photo):
    tifffile.imwrite("a.tif", photo[:40, :60])
    run_command("cluster", "a.tif", "clusters=2", "output=out")
    Path("out/a.labels.tif.ovr").write_bytes(b"overviews")
    run_command("cluster", "a.tif", "clusters=3", "output=out")
    assert read_outputs().keys() == {"a.labels.tif", "a.model.pt", "a.kept-1.labels.tif.ovr"}


def test_an_earlier_output_that_serves_as_the_mask_is_not_replaced(run_command, image):
    run_command("cluster", "a.png", "clusters=2", "confidence=true", "output=out")
    before = read_outputs()
    for mask in before.keys() - {"a.model.pt"}:
        assert (
            "among the inputs"
            in run_command("cluster", "a.png", "clusters=3", f"mask=out/{mask}", "output=out").errors[0]
        )
    assert read_outputs() == before


@pytest.mark.parametrize("writer", ["photo.save_labels", "array.split_box"])
def test_a_failure_in_any_output_leaves_the_whole_earlier_set(run_command, image, monkeypatch, writer):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_command("cluster", "a.png", "clusters=2", "memberships=true", "output=out")
    before = read_outputs()
    monkeypatch.setattr(f"snn_torch.io.{writer}", raise_disk_full)
    assert run_command("cluster", "a.png", "clusters=3", "memberships=true", "output=out").has_failed
    assert read_outputs() == before
    assert not list(Path("out").glob("*.partial"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_resumed_run_removes_the_partial_files_of_a_killed_one(run_command, photos):
    code = (
        "import os, snn_torch.io.photo as photo, snn_torch.cli.cluster as cluster;"
        "photo.save_labels = lambda *_: os.kill(os.getpid(), 9); cluster.main()"
    )
    arguments = ["photos", "clusters=2", "output=out"]
    root = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r});"
    assert subprocess.run([sys.executable, "-c", root + code, *arguments], capture_output=True).returncode == -9
    assert list(Path("out").rglob("*.partial"))
    assert not run_command("cluster", *arguments).errors
    assert not list(Path("out").rglob("*.partial"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs advisory locks")
def test_partial_files_of_a_running_process_and_of_other_programs_are_kept(tmp_path):
    (tmp_path / ".download.partial").touch()
    with create_partial_file(tmp_path / "a") as path:
        remove_orphaned_partial_files(tmp_path)
        assert {*tmp_path.iterdir()} == {path, tmp_path / ".download.partial"}


@pytest.mark.parametrize("name", ["model.pt", "checkpoints/last.ckpt"])
def test_training_refuses_a_directory_with_another_programs_files(run_command, name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_bytes(b"mine")
    assert "would be overwritten" in run_command("train", "dataset=iris", *TRAIN_OPTIONS).errors[0]
    assert read_outputs("*.*") == {path.name: b"mine"}


def test_training_replaces_only_an_unmodified_run_on_the_same_inputs(run_command):
    for cluster_count in (2, 4):
        assert not run_command("train", "dataset=iris", f"clusters={cluster_count}", *TRAIN_OPTIONS).errors
    assert not read_outputs("*kept*")
    assert "model.kept-1.pt" in run_command("train", "dataset=wine", *TRAIN_OPTIONS).errors[0]
    assert SpikingClusterer.load("out/model.kept-1.pt").cluster_centers_.shape == (4, 4)
    assert len(read_outputs("*.kept-1.*")) == 5
    Path("out/model.pt").write_bytes(b"mine")
    run_command("train", "dataset=wine", *TRAIN_OPTIONS)
    assert Path("out/model.kept-2.pt").read_bytes() == b"mine"


def test_an_interrupted_training_run_does_not_mix_with_the_earlier_one(run_command, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    run_command("train", "dataset=iris", "clusters=2", *TRAIN_OPTIONS)
    monkeypatch.setattr("snn_torch.training.ClusteringModule.training_step", raise_interrupt)
    assert run_command("train", "dataset=iris", "clusters=4", *TRAIN_OPTIONS).has_failed
    assert not {"model.pt", "report.html", "last.ckpt"} & read_outputs("*.*").keys()
    assert SpikingClusterer.load("out/model.kept-1.pt").n_clusters_ == 2


def test_a_sweep_keeps_an_earlier_summary(run_command):
    write_table("out/multirun.yaml")
    content = Path("out/multirun.yaml").read_bytes()
    run_command("train", "-m", "dataset=iris", "clusters=2", *TRAIN_OPTIONS)
    assert read_outputs("multirun.*")["multirun.kept-1.yaml"] == content


def test_a_message_after_a_logged_progress_bar_starts_a_new_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    with create_progress_bar("labelling", "files", total=2) as bar:
        bar.refresh()
        print_message("error: a.png: damaged", is_error=True)
    first_line, second_line = log.getvalue().splitlines()
    assert (first_line[:10], second_line) == ("labelling:", "error: a.png: damaged")


def test_the_training_bar_is_logged_in_complete_lines(run_command):
    output = run_command("train", "dataset=iris", *TRAIN_OPTIONS).stdout
    assert "Epoch 0" in output
    assert "\r" not in output

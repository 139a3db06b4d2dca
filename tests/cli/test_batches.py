"""A batch loses no data after an interrupt, a changed input, a full disk or a read error."""

import errno
import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from snn_torch import segment
from snn_torch.cli import file_processor

COMMAND = ("cluster", "in", "model=m.pt", "output=out")


@pytest.fixture
def batch_files(run_command, photo):
    Path("in").mkdir()
    for number in range(6):
        Image.fromarray(photo[30 * number :][:30]).save(f"in/{number}.bmp")
    segment(photo, 3, random_state=0).model.save("m.pt")


def get_labelled_indices(result):
    return [int(line[3]) for line in result.stdout.splitlines() if " -> " in line]


def test_an_interrupted_batch_resumes(run_command, batch_files, monkeypatch):
    calls, label_raster = iter(range(99)), file_processor.label_raster

    def interrupt_fifth_call(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return label_raster(*arguments)

    monkeypatch.setattr(file_processor, "label_raster", interrupt_fifth_call)
    stopped = run_command("cluster", "in", "model=m.pt")
    assert stopped.has_failed
    (output_directory,) = Path("outputs").iterdir()
    with (output_directory / ".snn-cluster.jsonl").open("a") as log:
        log.write('{"name": "4", "ke')
    resumed = run_command("cluster", *shlex.split(stopped.errors[-1].partition("snn-cluster")[2]))
    assert (get_labelled_indices(resumed), resumed.has_failed) == ([4, 5], False)
    assert json.loads((output_directory / "report.json").read_text())["counts"] == {"unchanged": 4, "labelled": 2}
    assert (output_directory / "report.html").read_text().count("<img") == 18


def test_a_changed_input_output_model_or_option_is_relabelled(run_command, batch_files, photo):
    assert get_labelled_indices(run_command(*COMMAND)) == [0, 1, 2, 3, 4, 5]
    assert get_labelled_indices(run_command(*COMMAND)) == []
    before = Path("in/1.bmp").stat()
    Image.fromarray(photo[:30]).save("in/1.bmp")
    os.utime("in/1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("out/2.labels.png").unlink()
    Path("out/3.labels.png").write_bytes(b"")
    assert get_labelled_indices(run_command(*COMMAND)) == [1, 2, 3]
    segment(photo, 4, random_state=0).model.save("m.pt")
    assert len(get_labelled_indices(run_command(*COMMAND))) == 6
    for rows in (10, 20):
        np.save("mask.npy", np.arange(30)[:, None] + np.zeros(320) < rows)
        assert len(get_labelled_indices(run_command(*COMMAND, "mask=mask.npy"))) == 6
    assert len(get_labelled_indices(run_command(*COMMAND, "mask=mask.npy", "confidence=true"))) == 6
    model = segment(photo, 4, random_state=0).model
    expected = segment(photo[:30], mask=np.load("mask.npy"), model=model).memberships.max(-1)[:20]
    np.testing.assert_allclose(np.asarray(Image.open("out/0.confidence.png"))[:20] / 255, expected, atol=0.002)


def test_a_joint_fit_is_repeated_when_any_file_changes(run_command, batch_files):
    command = ("cluster", "in", "joint=true", "clusters=2", "output=out")
    run_command(*command)
    assert get_labelled_indices(run_command(*command)) == []
    Path("in/5.bmp").unlink()
    assert get_labelled_indices(run_command(*command)) == [0, 1, 2, 3, 4]


def test_only_unmodified_outputs_are_replaced_in_an_input_directory(run_command, batch_files):
    command = ("cluster", "in", "model=m.pt", "output=in")
    Path("in/report.html").write_text("mine")
    run_command(*command)
    Path("in/0.labels.png").write_bytes(b"corrected in an editor")
    result = run_command(*command, "confidence=true")
    assert (get_labelled_indices(result), len(result.errors)) == ([1, 2, 3, 4, 5], 1)
    assert Path("in/0.labels.png").read_bytes() == b"corrected in an editor"
    assert Path("in/report.html").read_text() == "mine"
    assert sorted(path.name for path in Path("in").glob("report*")) == ["report-2.html", "report-2.json", "report.html"]


def test_labels_that_the_user_made_or_edited_are_kept(run_command, batch_files):
    Path("out").mkdir()
    Path("out/0.labels.png").write_bytes(b"drawn")
    run_command(*COMMAND, "confidence=true")
    Path("out/0.labels.png").write_bytes(b"edited")
    (warning,) = run_command(*COMMAND).errors
    assert warning.endswith("is kept as 0.kept-2.labels.png")
    assert not run_command(*COMMAND, "confidence=true").errors
    Path("out/.snn-cluster.jsonl").unlink()
    assert not run_command(*COMMAND, "confidence=true").errors
    assert [path.read_bytes() for path in sorted(Path("out").glob("*kept*.png"))] == [b"drawn", b"edited"]


def test_a_full_disk_stops_a_batch_with_one_line(run_command, batch_files, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("snn_torch.io.photo.save_labels", raise_disk_full)
    result = run_command(*COMMAND)
    assert (result.has_failed, result.errors) == (True, ["error: in/0.bmp: No space left on device"])
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy", "a.csv", "scratch.npy"])
def test_a_write_that_fails_gives_one_line_and_keeps_the_earlier_output(run_command, rng, monkeypatch, name):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("snn_torch.io.boxes.MAX_IN_MEMORY_BYTES", 0 if "scratch" in name else 2**26)
    noise = rng.integers(0, 255, (300, 300), np.uint8)
    savers = {".npy": np.save, ".csv": lambda path, x: np.savetxt(path, x.reshape(-1, 9), "%d", ",")}
    savers.get(Path(name).suffix, lambda path, x: Image.fromarray(x).save(path))(name, noise)
    run_command("cluster", name, "clusters=4", "output=out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        result = run_command("cluster", name, "clusters=3", "output=out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.has_failed, result.errors) == (True, [f"error: {name}: File too large"])
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_joint_fit_excludes_a_partly_readable_file(run_command, rng, monkeypatch):
    monkeypatch.setattr("snn_torch.io.windows.WINDOW_BYTES", 1 << 13)
    monkeypatch.setattr("snn_torch.cli.inputs.MAX_IN_MEMORY_BYTES", 0)
    classes = rng.integers(0, 2, (256, 128), np.uint8)
    tifffile.imwrite("good.tif", classes)
    tifffile.imwrite("bad.tif", 100 + classes, compression="zlib", rowsperstrip=8)
    Path("bad.tif").write_bytes(Path("bad.tif").read_bytes()[:-50] + bytes(50))
    result = run_command("cluster", "bad.tif", "good.tif", "joint=true", "clusters=2", "output=out")
    (error,) = result.errors
    assert result.has_failed
    assert error.startswith("error: bad.tif: damaged")
    assert np.array_equal(tifffile.imread("out/good.labels.tif"), classes + 1)

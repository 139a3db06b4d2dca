"""Small images are fitted and labelled in batches, with the results that each gets alone."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from snn_torch import SpikingClusterer, segment, segment_batch
from snn_torch.cli import batches, task_groups
from tests.test_devices import fake_cuda  # noqa: F401

COMMAND = ("cluster", "in", "clusters=3", "output=out")


@pytest.fixture
def crops(photo):
    return np.stack([photo[20 * index :][:64, 25 * index :][:, :96] for index in range(6)])


@pytest.fixture
def directory(run_command, crops, rng):
    """Images of several sizes and kinds, and files that fail or warn."""
    Path("in").mkdir()
    for index, crop in enumerate(crops):
        Image.fromarray(crop[: 64 - 8 * (index % 2)]).save(f"in/{index}.png")
    Image.fromarray(np.dstack([crops[0], np.uint8(crops[0, ..., 0] > 200) * 255])).save("in/alpha.png")
    Image.fromarray(crops[1, ..., 0]).save("in/grey.png")
    Image.new("RGB", (96, 64), "red").save("in/constant.png")
    Image.new("RGBA", (96, 64)).save("in/transparent.png")
    Path("in/damaged.png").write_bytes(b"damaged")
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("in/named.ome.tif", np.uint16(crops[2].transpose(2, 0, 1)[:2]), metadata=metadata)
    np.save("in/table.npy", rng.random((50, 2)))


@pytest.fixture
def batch_sizes(monkeypatch):
    """Of the batches that the pipeline has completed."""
    sizes = []
    for name in ("fit_and_label", "apply_model"):

        def record_size(images, *arguments, function=getattr(batches, name), **options):  # noqa: B008
            result = function(images, *arguments, **options)
            sizes.append(len(images))
            return result

        monkeypatch.setattr(batches, name, record_size)
    return sizes


def collect_results(result):
    paths = [path for path in Path("out").iterdir() if not path.name.startswith(("report", "."))]
    outputs = {path.name: path.read_bytes() for path in paths if path.suffix != ".tif"}  # an OME-TIFF has a UUID
    outputs |= {path.name: tifffile.imread(path).tobytes() for path in paths if path.suffix == ".tif"}
    entries = json.loads(Path("out/report.json").read_text())["files"]
    shutil.rmtree("out")
    return {"stdout": result.stdout, "errors": result.errors, "entries": entries, **outputs}


@pytest.mark.parametrize("option", ["memberships=true", "context=0", "model=m.pt"])
def test_a_batch_gives_the_outputs_and_messages_of_single_files(
    run_command, directory, photo, batch_sizes, monkeypatch, option
):
    segment(photo, 3, random_state=0).model.save("m.pt")
    batched = collect_results(run_command(*COMMAND, option))
    assert max(batch_sizes) >= 8
    failed = {error.split(": ")[1] for error in batched["errors"] if error.startswith("error")}
    if option != "model=m.pt":
        assert failed == {"in/damaged.png", "in/transparent.png"}
        assert [error.split(": ")[1] for error in batched["errors"] if "1 of 3 clusters" in error] == [
            "in/constant.png"
        ]
    batch_sizes.clear()
    monkeypatch.setattr(task_groups, "_MAX_GROUP_SIZE", 1)
    single = collect_results(run_command(*COMMAND, option))
    assert not batch_sizes
    assert [key for key in single | batched if single[key] != batched[key]] == []


def test_a_failed_batch_is_labelled_file_by_file(run_command, directory, crops, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(batches, "fit_and_label", raise_out_of_memory)
    assert sum(error.startswith("error") for error in run_command(*COMMAND).errors) == 2
    assert np.array_equal(Image.open("out/0.labels.png"), segment(crops[0], 3, random_state=0).labels + 1)


def test_a_batch_is_bounded_in_bytes(run_command, directory, crops, batch_sizes, monkeypatch):
    monkeypatch.setattr(task_groups, "MAX_GROUP_BYTES", 2 * crops[0].nbytes)
    run_command("cluster", *(f"in/{index}.png" for index in range(6)), "clusters=3")
    assert batch_sizes == [3, 3]


def test_a_directory_is_batched_on_the_gpu_without_a_fork(
    run_command,
    fake_cuda,  # noqa: F811
    crops,
    batch_sizes,
    threads,
    monkeypatch,
):
    Path("in").mkdir()
    for index in range(34):
        Image.fromarray(crops[index % 6, ::2, ::2]).save(f"in/{index:02}.png")
    expected = segment(crops[3, ::2, ::2], 3, random_state=0, context=0, device="cpu").labels + 1
    threads(2)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    assert not run_command(*COMMAND, "device=cuda", "context=0").errors
    assert batch_sizes == [34]
    assert fake_cuda is None or fake_cuda.synchronisation_count
    assert np.mean(np.asarray(Image.open("out/33.labels.png")) == expected) > 0.99


def test_a_channel_first_array_and_a_float_photo_give_the_8_bit_labels(run_command, photo):
    expected = segment(photo, 3, random_state=0).labels + 1
    Path("in").mkdir()
    np.save("in/first.npy", photo.transpose(2, 0, 1))
    np.save("in/floats.npy", photo / 255)
    np.save("in/both.npy", np.float32(photo.transpose(2, 0, 1) / 255))
    tifffile.imwrite("in/tiff.tif", np.float32(photo / 255), photometric="rgb")
    for name, image in (("bytes", photo), ("floats", photo / 255)):
        segment(image, 3, random_state=0).model.save(f"{name}.pt")
    for option in ("objects=true", "model=bytes.pt", "model=floats.pt"):
        assert not run_command(*COMMAND, option).errors
        labels = [*map(np.load, Path("out").glob("*.labels.npy")), tifffile.imread("out/tiff.labels.tif")]
        assert len(labels) == 4
        assert min(np.mean(values == expected) for values in labels) > 0.999
    assert not run_command("train", "in", "clusters=3", "trainer.max_epochs=1", "output=run").has_failed
    assert SpikingClusterer.load("run/model.pt").colour == "lab"


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("scale", [None, 255])
def test_the_images_of_a_batched_array_are_independent(run_command, photo, crops, order, scale):
    model, mask = segment(photo, 3, random_state=0).model, crops[..., :1] > 60
    model.save("m.pt")
    np.save("a.npy", (crops / scale if scale else crops).transpose(order))
    np.save("mask.npy", mask.transpose(order))
    assert not run_command("cluster", "a.npy", "model=m.pt", "mask=mask.npy", "output=out").errors
    assert np.array_equal(np.load("out/a.labels.npy"), segment_batch(crops, model=model, mask=mask).labels + 1)


@pytest.mark.parametrize("shape", [(12, 237, 234), (40, 200, 200), (32, 5, 40, 60)])
def test_an_array_with_ambiguous_axes_is_refused(run_command, shape):
    np.save("a.npy", np.zeros(shape, np.uint8))
    (error,) = run_command("cluster", "a.npy").errors
    assert "ambiguous axes: add array=bands_first" in error

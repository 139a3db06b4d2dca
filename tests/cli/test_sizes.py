"""A file gives the same result whether it is read in one part or in many."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

from snn_torch import SpikingClusterer, segment
from snn_torch.cli import labelling
from snn_torch.cli.sampling import FileSampler
from snn_torch.io import array, files
from snn_torch.io.boxes import Canvas, paste_block, to_slices
from snn_torch.io.contents import Contents, ReadOptions
from snn_torch.model import load_model
from snn_torch.predictor import Predictor
from snn_torch.sampling.sampler import Sampler
from snn_torch.settings import FitConfig


@pytest.fixture
def small_parts(monkeypatch):
    for name, size in {
        "io.windows.WINDOW_BYTES": 1 << 17,
        "cli.sampling.MAX_PREVIEW_VALUES": 5000,
        "io.boxes.MAX_IN_MEMORY_BYTES": 0,
        "io.array._CHUNK_VALUES": 1000,
        "io.tables.source.BLOCK_CELLS": 4096,
        "io.tiff.writing.MAX_UNTILED_BYTES": 0,
        "io.tiff.writing._CHUNK_VALUES": 1000,
        "cli.inputs.MAX_IN_MEMORY_BYTES": 0,
    }.items():
        monkeypatch.setattr(f"snn_torch.{name}", size)


def create_predictor(estimator, directory):
    estimator.save(directory / "m.pt")
    return Predictor(load_model(directory / "m.pt"))


def test_windows_give_the_whole_images_labels_and_maps(run_command, photo, small_parts):
    tifffile.imwrite("tiles.tif", photo, tile=(48, 48), compression="zlib")
    tifffile.imwrite("strips.tif", photo, rowsperstrip=5, compression="zlib")
    np.save("array.npy", photo)
    tifffile.imwrite("mask.tif", mask := photo[..., 0] % 9 > 0, tile=(16, 16))
    expected = segment(photo, 4, mask, random_state=0)
    expected.model.save("m.pt")
    assert not run_command("cluster", ".", "model=m.pt", "mask=mask.tif", "memberships=true", "output=out").errors
    assert np.array_equal(np.load("out/array.labels.npy"), expected.labels + 1)
    np.testing.assert_allclose(np.load("out/array.memberships.npy"), expected.memberships, atol=1e-6)
    for name in ("tiles", "strips"):
        assert np.array_equal(tifffile.imread(f"out/{name}.labels.tif"), expected.labels + 1)
        maps = tifffile.imread(f"out/{name}.memberships.tif")
        np.testing.assert_allclose(np.moveaxis(maps, 0, 2), expected.memberships, atol=1e-6)
    total = json.loads(Path("out/report.json").read_text())["total"]
    assert [total["no_data"], *total["sizes"]] == (3 * np.bincount(expected.labels.ravel() + 1)).tolist()
    run_command("cluster", "tiles.tif", "strips.tif", "clusters=4", "output=fitted")
    assert np.array_equal(tifffile.imread("fitted/tiles.labels.tif"), tifffile.imread("fitted/strips.labels.tif"))


def test_a_file_of_many_windows_gets_one_warning_about_its_range(run_command, rng, small_parts):
    values = rng.random((200, 200, 1))
    segment(values, 2, random_state=0).model.save("m.pt")
    values[:50] += 5
    np.save("a.npy", values)
    (warning,) = run_command("cluster", "a.npy", "model=m.pt").errors
    assert re.match("warning: a.npy: 2[3-7]% of the rows lie outside", warning)


@pytest.mark.parametrize(
    ("axes", "shape", "context"),
    [
        ("YX", (300, 410), 1),
        ("YX", (700, 40), 40),
        ("YX", (200, 410), 90),
        ("ZYX", (150, 9, 140), 3),
        ("YXT", (140, 270, 2), 7),
    ],
)
def test_context_spans_windows_but_not_time_points(rng, tmp_path, small_parts, axes, shape, context):
    values = rng.integers(0, 99, shape, np.uint8)
    images = np.moveaxis(values, 2, 0) if "T" in axes else [values]
    model = segment(images[0], 3, random_state=0, channel_axis=None, context=context, sample=2000).model
    expected = np.stack([segment(image, model=model, channel_axis=None).labels for image in images], -1).reshape(shape)
    raster, kinds = array.create_array_raster(values, ReadOptions(axes=axes)), ["labels", "memberships"]
    predictor = create_predictor(model, tmp_path)
    assert labelling.is_single_window(raster, predictor.model, kinds) == (context == 90)  # cells of 3 would not align
    canvases, _ = labelling.label_raster(raster, predictor, kinds, tmp_path)
    assert np.array_equal(canvases["labels"].read_box(), expected + 1)
    assert np.mean(canvases["memberships"].read_box().argmax(-1) == expected) > 0.999


def test_a_fit_with_context_learns_from_every_window(run_command, rng, small_parts, monkeypatch):
    monkeypatch.setattr("snn_torch.sampling.sampler._MAX_PATCH_VALUES", 150_000)
    classes = np.arange(600)[:, None] // 200 + np.zeros(400, int)
    np.save("a.npy", (classes + 0.4 * rng.standard_normal(classes.shape))[..., None])
    assert not run_command("cluster", "a.npy", "clusters=3", "output=.").errors
    assert np.mean(np.load("a.labels.npy") == classes + 1) > 0.98  # without context, 14% are nearer another class


def test_a_file_gives_a_uniform_sample_and_a_bounded_preview(rng, small_parts):
    values = np.arange(3 * 300 * 200, dtype=np.float64).reshape(3, 300, 200)
    mask = rng.random(values.shape) > 0.5
    raster = array.create_array_raster(values, ReadOptions(axes="TYX"))
    raster.read = lambda box: (values[to_slices(box)][..., None], mask[to_slices(box)])
    file_sampler = FileSampler(lambda _: Sampler(FitConfig(sample=3000), 0))
    assert file_sampler.add_file(raster) == np.sum(~mask)
    data = file_sampler.get_sampled_data()
    rows = data.rows.numpy().astype(int).ravel()
    assert len(set(rows)) == 3000
    assert mask.ravel()[rows].all()
    np.testing.assert_allclose(np.bincount(rows // 30_000), 500, rtol=0.2)
    assert np.array_equal(data.preview.values[..., 0], values[0, ::4, ::4])
    assert np.array_equal(data.preview.mask, mask[0, ::4, ::4])


def test_a_canvas_returns_any_strided_box(rng, tmp_path, small_parts):
    values, canvas = rng.integers(0, 99, (20, 30)), Canvas((20, 30), int, tmp_path)
    for box in [(range(7), range(30)), (range(7, 20), range(11)), (range(7, 20), range(11, 30))]:
        canvas.write_box(box, values[to_slices(box)])
    for _ in range(50):
        box = tuple(range(rng.integers(size), size, rng.integers(1, 15)) for size in values.shape)
        assert np.array_equal(canvas.read_box(box), values[to_slices(box)])
    paste_block(untouched := np.zeros(2), (range(0, 20, 10),), np.ones(5), [2])
    assert not untouched.any()


def test_a_table_streams_in_constant_memory(blobs, tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr("snn_torch.io.tables.delimited._ENCODING_SAMPLE_BYTES", 1 << 14)
    x, classes = blobs([[0, 0], [20, 20]], 16_000)
    predictor, peaks = create_predictor(SpikingClusterer(2, random_state=0).fit(x), tmp_path), []
    for step in (4, 1):
        pd.DataFrame(x[::step], columns=["a", "b"]).to_csv(tmp_path / "t.csv", index=False)
        tracemalloc.start()
        with (tmp_path / "out.csv").open("wb") as file:
            labelling.label_table(files.read_file(tmp_path / "t.csv", ReadOptions()), predictor, file)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert np.array_equal(pd.read_csv(tmp_path / "out.csv")["cluster"], classes + 1)


def test_a_table_takes_a_mask_of_its_rows(run_command, blobs, small_parts):
    x, classes = blobs([[0, 0], [20, 20], [99, 99]], 1500)
    pd.DataFrame(x, columns=["a", "b"]).to_csv("t.csv", index=False)
    np.save("mask.npy", classes < 2)
    pd.DataFrame({"keep": 1 * (classes < 2)}).to_csv("mask.csv", index=False)
    for mask in ("mask.npy", "mask.csv"):
        assert not run_command("cluster", "t.csv", f"mask={mask}", "clusters=2", "output=out").errors
        assert np.array_equal(pd.read_csv("out/t.labels.csv")["cluster"], (classes + 1) % 3)


def test_parquet_cells_are_preserved(run_command, blobs, small_parts):
    pytest.importorskip("pyarrow")
    x, classes = blobs([[0, 0], [20, 20]], 1000)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "note": "=1+1", "tags": [[1, 2]] * 2000, "label": classes})
    frame.loc[7, "a"] = None
    frame.set_axis(np.arange(2000) ** 2).to_parquet("t.parquet", row_group_size=700)
    result = run_command("cluster", "t.parquet", "clusters=2", "output=out")
    assert "columns used: a, b\n" in result.stdout
    assert "adjusted Rand index: 1.000" in result.stdout
    output = pd.read_csv("out/t.labels.csv")
    pd.testing.assert_frame_equal(output[["a", "b", "label"]], frame[["a", "b", "label"]], rtol=1e-12)
    assert (set(output.note), set(output.tags)) == ({"'=1+1"}, {"[1, 2]"})
    assert np.array_equal(output["cluster"], classes + 1)


def test_an_archive_gives_its_image_or_the_array_that_is_named(run_command, photo):
    np.savez("a.npz", labels=photo[..., 0], image=photo)
    np.savez("b.npz", first=photo, second=photo[:50])
    np.savez("c.npz", np.array([{}]))
    assert not run_command("cluster", ".", "clusters=2", "output=out").has_failed  # b.npz and c.npz are skipped
    ambiguous_error, damaged_error = run_command("cluster", "b.npz", "c.npz", "clusters=2", "output=out").errors
    assert "first, second: choose one with series=" in ambiguous_error
    assert damaged_error.startswith("error: c.npz: damaged")
    assert np.array_equal(np.load("out/a.labels.npy"), segment(photo, 2, random_state=0).labels + 1)
    run_command("cluster", "b.npz", "series=second", "clusters=2", "output=out")
    assert np.load("out/b.labels.npy").shape == (50, 320)


@pytest.mark.parametrize("cluster_count", [3, 300])
@pytest.mark.parametrize("run_length", [1, 700])
def test_sizes_match_bincount_for_regions_and_for_noise(rng, cluster_count, run_length):
    labels = rng.integers(cluster_count, size=2**20 // run_length + 1).repeat(run_length)[: 2**20]
    statistics = labelling.LabelStatistics(cluster_count)
    statistics.add_part(Contents(names=["a"], values=labels[..., None]), labels)
    assert statistics.sizes.tolist() == np.bincount(labels + 1, minlength=cluster_count + 1).tolist()

"""The brightness of time points, and `bias_correction`, in the commands."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from snn_torch import segment
from tests.test_bias import CLASSES, RAMP, VIGNETTE

COMMAND = ("cluster", "a.tif", "clusters=2", "context=0", "output=out")
TIMES = np.arange(5)[:, None, None]
GAINS, OFFSETS = np.array([[1, 1.05, 2, 0.6, 1.5], [0, 5, 80, 90, -40]])[..., None, None]


def create_objects(rng, frame_count=1, share=0.1):
    return np.broadcast_to(np.kron(rng.random((frame_count, 16, 16)) < share, np.ones((4, 4), bool)), (5, 64, 64))


def write_series(rng, values, axes="TYX"):
    tifffile.imwrite("a.tif", np.uint16(values + rng.normal(0, 3, values.shape)), ome=True, metadata={"axes": axes})


@pytest.mark.parametrize(("gains", "offsets"), [(GAINS, 0), (1, OFFSETS), (GAINS, OFFSETS)])
@pytest.mark.parametrize(("frame_count", "share"), [(1, 0.1), (5, 0.03), (5, 0.1)], ids=["still", "few", "moving"])
def test_a_global_change_is_undone_by_default(run_command, rng, gains, offsets, frame_count, share):
    is_object = create_objects(rng, frame_count, share)
    write_series(rng, (100 + 80 * is_object) * gains + offsets)
    assert "frames matched to the first time point" in run_command(*COMMAND).stdout
    assert np.array_equal(tifffile.imread("out/a.labels.tif"), is_object + 1)


def test_each_position_is_matched_to_its_own_first_time_point(run_command, rng):
    is_object = np.stack([create_objects(rng), create_objects(rng)], 1)
    write_series(rng, 100 + 80 * is_object + OFFSETS[..., None], "TZYX")
    for command in (
        (*COMMAND, "axes=TRYX"),
        ("train", *COMMAND[1:4], "axes=TRYX", "output=run"),
        ("cluster", "a.tif", "axes=TRYX", "model=run/model.pt", "output=out"),
    ):
        assert not run_command(*command).has_failed
        assert np.array_equal(tifffile.imread("out/a.labels.tif").squeeze(), is_object + 1)
    assert "matched" not in run_command(*COMMAND, "axes=TRYX", "match_brightness=false").stdout
    assert np.mean(tifffile.imread("out/a.labels.tif").squeeze() == is_object + 1) < 0.9


@pytest.mark.parametrize(
    "create_series",
    [
        pytest.param(lambda objects, _: 100 + 40 * (1 + TIMES) * objects, id="objects brighten"),
        pytest.param(lambda objects, _: np.where(objects, 300, 100 + 30 * TIMES), id="background brightens"),
        pytest.param(lambda objects, _: np.where(objects, 100, 200 + 30 * TIMES), id="dark objects stay"),
        pytest.param(lambda objects, _: 100 + 80 * (objects | (TIMES > 2)), id="objects fill the frame"),
        pytest.param(lambda _, x: 100 + 80 * (x < 0.1 + 0.21 * TIMES), id="a front advances"),
        pytest.param(lambda _, x: 100 + 80 * (x < 0.25 * TIMES), id="from empty to full"),
        pytest.param(lambda objects, x: 100 + 20 * np.sin(40 * x) + 80 * ~objects * (TIMES > 2), id="texture stays"),
    ],
)
def test_a_change_of_the_content_is_kept(run_command, rng, create_series):
    write_series(rng, create_series(create_objects(rng), np.zeros((64, 1)) + np.linspace(0, 0.999, 64)))
    assert "matched" not in run_command(*COMMAND).stdout
    expected = segment(tifffile.imread("a.tif"), 2, random_state=0, context=0, channel_axis=None).labels
    assert np.mean(tifffile.imread("out/a.labels.tif") == expected + 1) > 0.95


@pytest.fixture
def image(rng):
    return np.array([600, 1000, 1400])[CLASSES] + rng.normal(0, 40, CLASSES.shape)


def test_bias_correction_works_in_windows_and_with_any_axis_order(run_command, image, monkeypatch):
    monkeypatch.setattr("snn_torch.io.windows.WINDOW_BYTES", 1 << 13)
    monkeypatch.setattr("snn_torch.cli.inputs.MAX_IN_MEMORY_BYTES", 0)
    series = np.uint16(image * RAMP * GAINS + 5 * OFFSETS)
    np.save("a.npy", series.transpose(2, 0, 1))
    result = run_command("cluster", "a.npy", "axes=XTY", "clusters=3", "bias_correction=true", "output=out")
    assert "bias corrected: a smooth gain of 0." in result.stdout
    assert np.mean(np.load("out/a.labels.npy").transpose(1, 2, 0) == CLASSES + 1) > 0.995


def test_bias_correction_with_each_kind_of_model(run_command, image):
    Path("in").mkdir()
    for name, gain in {"a": RAMP, "b": 1.5 * VIGNETTE}.items():
        tifffile.imwrite(f"in/{name}.tif", np.uint16(image * gain))
    for option in ("joint=false", "joint=true", "model=out/joint.model.pt"):
        assert not run_command("cluster", "in", "clusters=3", "bias_correction=true", option, "output=out").errors
        assert all(np.mean(tifffile.imread(f"out/{name}.labels.tif") == CLASSES + 1) > 0.999 for name in "ab")


def test_invalid_corrections_are_refused(run_command):
    Path("t.csv").write_text("a,b\n1,2\n3,4\n5,7\n")
    for options, message in {
        ("bias_correction=true",): "t.csv: a table has no bias field",
        ("bias_correction=true", "clusters=auto"): "needs a number of clusters",
        ("match_brightness=yes",): "must be true, false or auto",
    }.items():
        assert message in run_command("cluster", "t.csv", *options).errors[0]

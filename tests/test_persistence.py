import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from snn_torch import Coding, Head, SpikingClusterer, segment
from snn_torch.model import FORMAT_VERSION, load_model, save_model

FORMATS_DIRECTORY = Path(__file__).parent / "formats"


@pytest.fixture
def saved_model(tmp_path, rng):
    frame = pd.DataFrame(rng.gamma(2, size=(300, 2)), columns=["größe", "b"])
    options = {"head": Head("possibilistic", 1.5), "encoder": Coding([6, 9]), "neighbourhood": "winner"}
    model = SpikingClusterer(np.int64(3), random_state=4, **options).fit(frame)
    model.save(tmp_path / "new" / "model.pt")
    return model, frame, tmp_path / "new" / "model.pt"


def test_loaded_model_matches_original_before_and_after_partial_fit(saved_model):
    model, frame, path = saved_model
    loaded = SpikingClusterer.load(path)
    assert loaded.get_params() == model.get_params()
    for _ in range(2):
        assert np.array_equal(loaded.cluster_centers_, model.cluster_centers_)
        assert np.array_equal(loaded.transform(frame[["b", "größe"]]), model.transform(frame))
        assert np.array_equal(loaded.memberships(frame), model.memberships(frame))
        loaded.partial_fit(frame[:50])
        model.partial_fit(frame[:50])
    assert torch.load(path, weights_only=True)["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_format_gives_stored_results(version):
    """The files in formats/ were saved by the release that introduced each format. Never regenerate them."""
    model, expected = (
        SpikingClusterer.load(FORMATS_DIRECTORY / f"v{version}.pt"),
        np.load(FORMATS_DIRECTORY / f"v{version}.npz"),
    )
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert np.array_equal(model.cluster_centers_, expected["centres"])
    assert np.array_equal(model.predict(expected["x"]), expected["labels"])
    tolerance = 1e-4 if model.learning == "published" else 1e-6  # with no clock, potentials rise slowly
    np.testing.assert_allclose(model.transform(expected["x"]), expected["times"], rtol=0, atol=tolerance)
    np.testing.assert_allclose(model.memberships(expected["x"]), expected["memberships"], atol=0.01)
    assert np.array_equal(model.partial_fit(expected["x"]).labels_, expected["labels"])


def test_format_1_loads_as_averaging_model_and_saves_in_current_format(tmp_path):
    old, x = SpikingClusterer.load(FORMATS_DIRECTORY / "v1.pt"), np.load(FORMATS_DIRECTORY / "v1.npz")["x"]
    assert (old.learning, old.terms) == ("averaging", None)
    old.save(tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt")["format_version"] == FORMAT_VERSION
    assert np.array_equal(SpikingClusterer.load(tmp_path / "model.pt").memberships(x), old.memberships(x))


def test_damaged_or_foreign_file_raises(saved_model):
    path = saved_model[2]
    original = path.read_bytes()
    offset = original.index(saved_model[0].network_.layer.thresholds.numpy().tobytes())
    for content in (b"", b"text", original[: len(original) // 2], original[:offset] + b"\1\2" + original[offset + 2 :]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.pt: damaged"):
            SpikingClusterer.load(path)
    torch.save({"weight": torch.ones(3)}, path)
    with pytest.raises(ValueError, match="not an snn_torch model"):
        SpikingClusterer.load(path)


def test_newer_format_error_suggests_upgrade(saved_model):
    torch.save(torch.load(saved_model[2]) | {"format_version": 999}, saved_model[2])
    with pytest.raises(ValueError, match=r"format 999.*upgrade"):
        SpikingClusterer.load(saved_model[2])


def test_loading_runs_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format_version": 1, "plan": DirectoryCreator()}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not an snn_torch model"):
        SpikingClusterer.load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_failed_save_keeps_previous_file(saved_model, monkeypatch):
    model, frame, path = saved_model
    original_bytes = path.read_bytes()

    def raise_disk_full(*_):
        raise OSError("no space")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        model.partial_fit(frame).save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [original_bytes]


def test_format_3_keeps_a_colour_space_binding_context_and_rejection():
    model, expected = (
        SpikingClusterer.load(FORMATS_DIRECTORY / "v3-image.pt"),
        np.load(FORMATS_DIRECTORY / "v3-image.npz"),
    )
    assert (model.colour, model.binding, model.head.reject, model.n_clusters) == ("spectral", True, 0.3, "auto")
    result = segment(expected["image"], model=model)
    assert np.array_equal(result.labels, expected["labels"])
    np.testing.assert_allclose(result.memberships, expected["memberships"], atol=0.01)


def test_saved_file_has_keys_of_released_format(tmp_path):
    def get_keys(value):
        return {key: get_keys(item) for key, item in value.items()} if isinstance(value, dict) else None

    for name in ("v3.pt", "v3-image.pt", "v4.pt"):
        SpikingClusterer.load(FORMATS_DIRECTORY / name).save(tmp_path / name)
        expected = get_keys(torch.load(FORMATS_DIRECTORY / name)) | {"legend": None}
        expected["context"] = expected["context"] and expected["context"] | {"max_delay": None}
        assert get_keys(torch.load(tmp_path / name)) == expected


def test_legend_is_none_in_older_formats_and_is_stored_verbatim(tmp_path):
    model = load_model(FORMATS_DIRECTORY / "v3.pt")
    assert model.legend is None
    legend = {"names": ["water", "=forêt"], "colours": [[0, 0, 255], None], "ids": {1: 0.5}}
    save_model(model._replace(legend=legend), tmp_path / "model.pt")
    SpikingClusterer.load(tmp_path / "model.pt").save(tmp_path / "copy.pt")
    assert load_model(tmp_path / "copy.pt").legend == legend

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from snn_torch import SpikingClusterer, segment


def read_labels(path):
    return np.asarray(Image.open(path))


def test_a_saved_model_labels_a_directory(run_command, photos, photo):
    model = segment(photo, 5, random_state=0).model
    model.save("m=1, (é).pt")
    result = run_command("cluster", "photos", "model=m=1, (é).pt", "output=out", "memberships=true")
    assert not result.has_failed
    assert not result.errors
    for name, pixels in photos.items():
        expected = segment(pixels, model=model)
        assert np.array_equal(read_labels(Path("out", name).with_suffix(".labels.png")), expected.labels + 1)
        assert np.array_equal(np.load(Path("out", name).with_suffix(".memberships.npy")), expected.memberships)
        assert f"{(expected.labels == 0).sum():,}" in result.stdout


def test_files_are_fitted_separately_unless_joint(run_command, photos):
    name = "My Photo (1), é=2"
    assert (
        "joint=true"
        in run_command("cluster", f"photos/{name}.png", "photos/sub", "clusters=3", "output=separate").stdout
    )
    assert np.array_equal(
        read_labels(f"separate/{name}.labels.png"), segment(photos[f"{name}.png"], 3, random_state=0).labels + 1
    )
    assert "joint=true" not in run_command("cluster", "photos", "clusters=3", "joint=true", "output=joint").stdout
    assert Image.open(f"joint/{name}.labels.png").getpalette() == Image.open("joint/sub/b.labels.png").getpalette()


def test_transparent_and_masked_pixels_get_0(run_command, photo):
    alpha, mask = np.full((2, *photo.shape[:2]), 255, np.uint8)
    alpha[:10], mask[-20:] = 0, 0
    Image.fromarray(np.dstack([photo, alpha])).save("a.png")
    Image.fromarray(mask).save("mask.png")
    result = run_command("cluster", "a.png", "mask=mask.png", "clusters=3", "output=.")
    expected = segment(photo, 3, alpha & mask, random_state=0).labels + 1
    assert np.array_equal(expected > 0, alpha & mask > 0)
    assert np.array_equal(read_labels("a.labels.png"), expected)
    assert "9,600 pixels masked" in result.stdout


def test_table_cells_are_preserved_and_a_model_matches_columns_by_name(run_command, blobs):
    x, classes = blobs([[0, 0], [20, 50]], 30)
    frame = pd.DataFrame({"id": range(100, 160), "town": "Ulm", "a": x[:, 0], "b": x[:, 1]})
    frame.loc[3, "a"], frame.loc[4, "b"] = np.nan, np.inf
    frame.to_csv("t.csv", index=False)
    result = run_command("cluster", "t.csv", "clusters=2", "output=out")
    assert "columns used: a, b" in result.stdout
    assert "1 row masked or with no data" in result.stdout
    output = pd.read_csv("out/t.labels.csv")
    pd.testing.assert_frame_equal(output[list(frame)], frame)
    assert output["cluster"].tolist() == np.where(np.arange(60) == 4, 0, classes + 1).tolist()
    np.testing.assert_allclose((output.membership_1 + output.membership_2), output["cluster"] > 0, atol=1e-5)

    run_command("train", "t.csv", "clusters=2", "output=model")
    frame[["b", "a"]].assign(extra=1.5).rename(columns=str.upper).to_csv("u.csv", sep=";", decimal=",", index=False)
    assert not run_command("cluster", "u.csv", "model=model/model.pt", "output=out").has_failed
    assert pd.read_csv("out/u.labels.csv", sep=";")["cluster"].tolist() == output["cluster"].tolist()


def test_npy_tables_and_images_match_the_python_api(run_command, blobs, photo):
    np.save("table.npy", x := blobs([[0, 0], [9, 9]])[0])
    np.save("image.npy", photo)
    assert not run_command("cluster", "table.npy", "image.npy", "clusters=2", "output=out").has_failed
    assert np.array_equal(np.load("out/table.labels.npy"), SpikingClusterer(2, random_state=0).fit_predict(x) + 1)
    assert np.array_equal(np.load("out/image.labels.npy"), segment(photo, 2, random_state=0).labels + 1)


def test_a_fitted_file_gets_no_range_warning(run_command, rng):
    np.save("wild.npy", rng.standard_cauchy((100, 16)))
    result = run_command("cluster", "wild.npy", "clusters=2")
    assert not result.has_failed
    assert not result.errors


def test_each_damaged_file_gets_one_error_and_the_others_are_labelled(run_command, photos):
    png_bytes = Path("photos/sub/b.png").read_bytes()
    damaged_files = {"cut.png": png_bytes[:2000], "empty.jpg": b"", "text.npy": b"hello", "binary.csv": png_bytes}
    for name, content in damaged_files.items():
        Path("photos", name).write_bytes(content)
    result = run_command("cluster", "photos", "output=out")
    assert result.has_failed
    assert [line.split(": ")[1] for line in result.errors] == [f"photos/{name}" for name in sorted(damaged_files)]
    assert all("damaged" in line for line in result.errors)
    assert len(list(Path("out").rglob("*.png"))) == 2
    assert not list(Path("out").rglob("*.partial"))


def test_no_input_is_overwritten(run_command, photos):
    Path("photos/sub/b.labels.png").write_bytes(b"drawn by hand")
    result = run_command("cluster", "photos", "output=photos")
    assert result.has_failed
    assert "would overwrite" in result.errors[0]
    assert Path("photos/sub/b.labels.png").read_bytes() == b"drawn by hand"


def test_a_photo_with_other_bands_fails_and_one_with_another_range_warns(run_command, photo):
    segment(photo[..., 0] // 2, 3, random_state=0).model.save("m.pt")
    Image.fromarray(photo).save("colour.png")
    Image.fromarray(photo[..., 0]).save("bright.png")
    errors = run_command("cluster", "colour.png", "bright.png", "model=m.pt").errors
    assert errors[0] == "error: colour.png: it has 3 bands, but the model takes 1"
    assert errors[1].startswith("warning: bright.png: 5")


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("cluster", [], "name at least one"),
        ("cluster", ["nowhere.jpg"], "nowhere.jpg: no such file"),
        ("cluster", ["photos", "model=nowhere.pt"], "nowhere.pt: No such file"),
        ("cluster", ["photos", "model=photos/sub/b.png"], "b.png: damaged, or not an snn_torch model"),
        ("cluster", ["photos", "model=m.pt", "head=crisp"], "leave out head"),
        ("cluster", ["m.pt"], "m.pt: unsupported kind of file"),
        ("cluster", ["photos", "clusters=many"], "number of clusters must be a whole number"),
        ("cluster", ["photos", "clustres=3"], "no option clustres"),
        ("cluster", ["photos", "clusters=2,3"], "multirun"),
        ("cluster", ["photos", "clusters=(3"], "("),
        ("cluster", ["photos", "--clusters", "3"], "write options as NAME=VALUE"),
        ("cluster", ["photos", "resume=x"], "no option resume"),
        ("cluster", ["photos", "joint=maybe"], "joint must be true or false"),
        ("cluster", ["photos", "device=cuda:99"], "not available"),
        ("cluster", ["photos/sub", "output=m.pt"], "m.pt"),
        ("cluster", ["photos/sub", "mask=nowhere.png"], "nowhere.png: No such file"),
        ("train", ["neighbourhood=square"], "mexican_hat"),
        ("train", ["head.fuzzifier=0.5"], "fuzzifier must be a number"),
        ("train", ["+head.sharpness=2"], "no option head.sharpness"),
        ("train", ["dataset=iris", "clusters=200"], "200 clusters from 150 rows"),
        ("train", ["dataset=iris", "resume=m.pt"], "m.pt: not a training checkpoint"),
        ("train", ["seed=-1"], "seed must be"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(run_command, photos, command, arguments, message):
    SpikingClusterer(2).fit(np.eye(3)).save("m.pt")
    result = run_command(command, *arguments)
    assert result.has_failed
    (line,) = result.errors
    assert message in line
    assert "\n" not in line
    assert sorted(path.name for path in Path().iterdir()) == ["m.pt", "photos"]

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from snn_torch.io import files, photo
from snn_torch.io.boxes import get_full_box
from snn_torch.io.contents import ReadOptions


def read_contents(path, **options):
    raster = files.read_file(path, ReadOptions(**options))
    return raster.read_part((), get_full_box(raster.shape))


@pytest.mark.parametrize(("name", "dtype"), [("a.jpg", np.uint8), ("a.png", np.uint16)])
def test_exif_rotation_is_applied(tmp_path, name, dtype):
    pixels, exif = np.zeros((16, 32), dtype), Image.Exif()
    pixels[:8, :8], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    assert np.array_equal(read_contents(tmp_path / name).values[..., 0] > 128, np.rot90(pixels, -1) > 128)


@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_png_keeps_every_bit_and_alpha_is_a_mask(tmp_path, rng, band_count, dtype):
    pixels = rng.integers(1, np.iinfo(dtype).max, (5, 6, band_count), dtype)
    pixels[0, :, -1] = 0
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    image = read_contents(tmp_path / "a.png")
    assert np.array_equal(image.values, pixels[..., : 1 if band_count < 3 else 3])
    assert image.mask is None if band_count % 2 else np.array_equal(image.mask, pixels[..., -1] > 0)


@pytest.mark.parametrize(
    ("mode", "name", "options", "expected_mode"),
    [
        ("RGB", "a.jpg", {}, "RGB"),
        ("CMYK", "a.jpg", {}, "RGB"),
        ("1", "a.png", {}, "L"),
        ("LA", "a.png", {}, "LA"),
        ("P", "a.gif", {"transparency": 0}, "RGBA"),
        ("RGB", "a.png", {"transparency": (0, 0, 0)}, "RGBA"),
    ],
)
def test_conversion_in_strips_matches_pillow(tmp_path, rng, monkeypatch, mode, name, options, expected_mode):
    monkeypatch.setattr(photo, "_STRIP_PIXELS", 100)
    Image.fromarray(255 * rng.integers(2, size=(23, 31, 3), dtype=np.uint8)).convert(mode).save(
        tmp_path / name, **options
    )
    with Image.open(tmp_path / name) as image, Image.open(tmp_path / name) as reference:
        assert np.array_equal(photo.convert_to_8_bit(image), np.atleast_3d(reference.convert(expected_mode)))


def test_a_palette_is_converted_to_rgb(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([9, 8, 7, 200, 100, 50])
    image.save(tmp_path / "a.png", transparency=0)
    image = read_contents(tmp_path / "a.png")
    assert image.values.tolist() == [[[9, 8, 7], [200, 100, 50]]]
    assert image.mask.tolist() == [[False, True]]


@pytest.mark.parametrize(("cluster_count", "mode"), [(2, "P"), (255, "P"), (256, "I;16")])
def test_pixel_values_are_the_cluster_numbers(tmp_path, cluster_count, mode):
    labels, file = np.arange(cluster_count + 1)[None], tmp_path / "a.png"
    photo.save_labels(file, labels, np.zeros((cluster_count + 1, 3), np.uint8))
    assert Image.open(file).mode == mode
    assert np.array_equal(Image.open(file), labels)


def test_a_photo_above_the_pixel_limit_is_rejected(tmp_path, monkeypatch):
    Image.new("L", (20, 20)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="limit of 200 pixels"):
        read_contents(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "expected"),
    [
        ((50,), float, {}, (50, 1)),
        ((500, 40), float, {}, (500, 40)),
        ((40, 50), np.uint8, {}, (40, 50, 1)),
        ((40, 50), float, {"array": "table"}, (40, 50)),
        ((40, 50), float, {"feature_count": 1}, (40, 50, 1)),
        ((8, 5, 6), float, {}, (8, 5, 6)),
        ((3, 40, 50), float, {}, (40, 50, 3)),
        ((12, 40, 50), float, {"feature_count": 12}, (40, 50, 12)),
        ((3, 20, 30), float, {"array": "bands_first"}, (20, 30, 3)),
        ((4, 5, 6), float, {"array": "grey"}, (4, 5, 6, 1)),
    ],
)
def test_array_layout_follows_shape_dtype_and_options(tmp_path, shape, dtype, options, expected):
    np.save(tmp_path / "a.npy", np.zeros(shape, dtype))
    assert read_contents(tmp_path / "a.npy", **options).values.shape == expected


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((40, 50)), "array=table or array=grey"),
        (np.zeros((12, 40, 50)), "array=bands_first"),
        (np.array([{}]), "not an array of numbers"),
        (np.array(["a"]), "<U1"),
    ],
)
def test_an_invalid_array_raises_a_specific_error(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read_contents(tmp_path / "a.npy")


def test_output_names_mirror_directories_and_are_unique(tmp_path):
    names = [
        "x/a.jpg",
        "x/A.png",
        "x/sub/a.jpg",
        "x/b.csv",
        "y/b.csv",
        "x/c.labels.png",
        "x/.d.png",
        "x/out/e.png",
        "x/f.txt",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = files.find_inputs([tmp_path / "x", tmp_path / "y", tmp_path / "x/a.jpg"], tmp_path / "x/out")
    expected = {
        "x/a.jpg": "a.jpg",
        "x/A.png": "A.png",
        "x/sub/a.jpg": "sub/a",
        "x/b.csv": "x/b.csv",
        "y/b.csv": "y/b.csv",
    }
    assert {item.path: item.name for item in found.inputs} == {
        tmp_path / path: Path(name) for path, name in expected.items()
    }
    assert [path.name for path in found.skipped] == ["c.labels.png", "f.txt"]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resolution", [(2, 3, b"72\0\0"), (5, 1, b"\xff\xff\0\0"), (7, 4, b"abcd"), (3, 2, b"H\0H\0")])
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_malformed_exif_resolution_does_not_affect_the_orientation(tmp_path, rng, orientation, resolution):
    entries = struct.pack("<HHII", 0x0112, 3, 1, orientation) + struct.pack("<HHI4s", 0x011A, *resolution)
    image, valid_exif = Image.fromarray(rng.integers(0, 255, (16, 32, 3), np.uint8)), Image.Exif()
    valid_exif[0x0112] = orientation
    image.save(tmp_path / "valid.jpg", exif=valid_exif)
    image.save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    with Image.open(tmp_path / "valid.jpg") as valid:
        assert np.array_equal(read_contents(tmp_path / "a.jpg").values, ImageOps.exif_transpose(valid))


def test_nifti_alpha_is_a_mask(tmp_path, rng):
    nibabel = pytest.importorskip("nibabel")
    channels = rng.integers(0, 3, (4, 5, 6, 4), np.uint8)
    voxels = channels.view([(name, "u1") for name in "RGBA"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), tmp_path / "a.nii")
    volume = read_contents(tmp_path / "a.nii")
    assert np.array_equal(volume.values, channels[..., :3])
    assert np.array_equal(volume.mask, channels[..., 3] > 0)

"""Microscopy stacks and MRI volumes: ImageJ TIFF, OME-TIFF and NIfTI."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from snn_torch import segment


@pytest.fixture
def classes(rng):
    """[time, depth, height, width]"""
    return rng.integers(0, 3, (2, 3, 20, 24))


def read_report():
    return json.loads(Path("out/report.json").read_text())["files"][0]


def test_every_encoding_of_a_tiff_gives_the_photos_labels(run_command, photo):
    encodings = {"raw": {}, "lzw": {"compression": "lzw"}, "tiled": {"compression": "lzw", "tile": (32, 32)}}
    for name, options in encodings.items():
        tifffile.imwrite(f"{name}.tif", photo, **options)
    tifffile.imwrite("planar.tif", np.moveaxis(photo, 2, 0), photometric="rgb", planarconfig="separate")
    assert not run_command("cluster", ".", "clusters=4", "output=out").errors
    expected = segment(photo, 4, random_state=0).labels + 1
    for name in (*encodings, "planar"):
        assert np.array_equal(Image.open(f"out/{name}.labels.tif"), expected)


def test_labels_keep_the_tiff_orientation(run_command, classes):
    tifffile.imwrite(
        "a.tif", np.uint16(classes[0, 0]), byteorder=">", compression="lzw", extratags=[(274, "H", 1, 6, False)]
    )
    run_command("cluster", "a.tif", "clusters=3", "output=out")
    assert np.array_equal(Image.open("out/a.labels.tif"), np.asarray(Image.open("a.tif")) + 1)


def test_a_hyperstack_keeps_its_axes_and_calibration(run_command, classes):
    channels = np.stack([500 + 100 * classes, 40 * classes], 2).astype(np.uint16)
    metadata = {"axes": "TZCYX", "spacing": 2.0, "unit": "micron", "finterval": 5}
    tifffile.imwrite("a.tif", channels, imagej=True, resolution=(4, 4), metadata=metadata)
    assert not run_command("cluster", "a.tif", "clusters=3", "memberships=true", "confidence=true", "output=out").errors
    for kind, axes in {"labels": "TZYX", "memberships": "TZCYX", "confidence": "TZYX"}.items():
        with tifffile.TiffFile(f"out/a.{kind}.tif") as tiff:
            page = tiff.pages.first
            assert (tiff.series[0].axes, page.resolution, page.is_tiled) == (axes, (4, 4), False)
            assert [tiff.imagej_metadata[key] for key in ("spacing", "unit", "finterval")] == [2, "micron", 5]
    assert np.array_equal(tifffile.imread("out/a.labels.tif"), classes + 1)
    assert np.array_equal(tifffile.imread("out/a.memberships.tif").argmax(2), classes)
    assert (read_report()["measure_unit"], sum(read_report()["measures"])) == ("µm³", classes.size / 8)


def test_ome_positions_channels_and_spacing(run_command, classes):
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Channel": {"Name": ["DAPI", "GFP"]}}
    with tifffile.TiffWriter("a.ome.tif") as tiff:
        for position in classes:
            tiff.write(np.uint16([9 - position, position]), photometric="minisblack", metadata=dict(metadata))
    result = run_command("cluster", "a.ome.tif", "bands=gfp", "clusters=3", "memberships=true", "output=out")
    assert "2 positions of 24 x 20 x 3 voxels; bands used: GFP" in result.stdout
    with tifffile.TiffFile("out/a.ome.labels.tif") as tiff, tifffile.TiffFile("out/a.ome.memberships.tif") as maps:
        assert np.array_equal([series.asarray() for series in tiff.series], classes + 1)
        assert np.array_equal([series.asarray().argmax(1) for series in maps.series], classes)
        assert [series.axes for series in tiff.series] == ["ZYX", "ZYX"]
        assert tiff.ome_metadata.count('PhysicalSizeX="0.5"') == 2


@pytest.mark.parametrize(
    ("metadata", "spacing", "voxel_volume"),
    [({"spacing": -2}, 2, 2 / 16), ({"spacing": 0}, 1, 1 / 16), ({"spacing": 500, "zunit": "nm"}, 500, 0.5 / 16)],
)
def test_imagej_volumes_are_positive_and_in_one_unit(run_command, classes, metadata, spacing, voxel_volume):
    metadata = {"axes": "ZYX", "unit": "um"} | metadata
    tifffile.imwrite("a.tif", np.uint8(classes[0]), imagej=True, resolution=(4, 4), metadata=metadata)
    assert not run_command("cluster", "a.tif", "clusters=3", "output=out").errors
    assert read_report()["measure_unit"] == "µm³"
    np.testing.assert_allclose(read_report()["measures"], voxel_volume * np.bincount(classes[0].ravel()))
    with tifffile.TiffFile("out/a.labels.tif") as tiff:
        assert tiff.imagej_metadata["spacing"] == spacing


@pytest.mark.parametrize(("side", "unit"), [(2.0, "µm"), (2000.0, "nm")])
def test_each_ome_position_keeps_its_pixel_size(run_command, classes, side, unit):
    planes = np.uint8(classes[:, 0])
    with tifffile.TiffWriter("a.ome.tif") as tiff:
        tiff.write(planes[0], metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
        tiff.write(planes[1], metadata={"PhysicalSizeX": side, "PhysicalSizeXUnit": unit, "PhysicalSizeY": 2.0})
    assert not run_command("cluster", "a.ome.tif", "clusters=3", "output=out").errors
    assert read_report()["measure_unit"] == "µm²"
    np.testing.assert_allclose(read_report()["measures"], np.dot([0.25, 4], [np.bincount(p.ravel()) for p in planes]))
    images = tifffile.xml2dict(tifffile.tiffcomment("out/a.ome.labels.tif"))["OME"]["Image"]
    sides = [(image["Pixels"]["PhysicalSizeX"], image["Pixels"].get("PhysicalSizeXUnit", "µm")) for image in images]
    assert sides == [(0.5, "µm"), (side, unit)]


def test_three_slices_are_not_one_colour_image_and_a_plane_masks_them_all(run_command, classes):
    tifffile.imwrite("a.tif", np.uint16(477 + 49 * classes[0]), photometric="minisblack", metadata=None)
    Image.fromarray(mask := classes[1, 0] > 0).save("mask.png")
    assert not run_command("cluster", "a.tif", "mask=mask.png", "clusters=3", "output=out").errors
    assert np.array_equal(tifffile.imread("out/a.labels.tif"), (classes[0] + 1) * mask)
    assert "axes=CYX channels" in run_command("cluster", "a.tif", "clusters=3").stdout
    run_command("cluster", "a.tif", "axes=CYX", "clusters=3", "output=out")
    assert tifffile.imread("out/a.labels.tif").shape == (20, 24)


def test_a_hot_pixel_does_not_affect_a_narrow_16_bit_range(run_command, rng):
    classes = rng.integers(0, 3, (100, 100))
    values = np.uint16(477 + 45 * classes + rng.integers(0, 9, classes.shape))
    values[0, 0], classes[0, 0] = 65535, 2
    tifffile.imwrite("a.tif", values, byteorder=">")
    run_command("cluster", "a.tif", "clusters=3", "output=out")
    assert np.array_equal(tifffile.imread("out/a.labels.tif"), classes + 1)


@pytest.mark.parametrize(("clusters", "dtype"), [(1, np.uint8), (300, np.uint16)])
def test_the_label_dtype_fits_the_cluster_count(run_command, clusters, dtype):
    tifffile.imwrite("a.tif", np.random.default_rng(0).random((5, 12, 20, 3), np.float32), photometric="rgb")
    options = ["trainer.max_epochs=1", "trainer.n_init=1", "memberships=true", "output=out"]
    assert not run_command("cluster", "a.tif", f"clusters={clusters}", *options).has_failed
    labels = tifffile.imread("out/a.labels.tif")
    assert (labels.dtype, labels.max()) == (dtype, clusters)
    assert tifffile.imread("out/a.memberships.tif").size == labels.size * clusters


AFFINE = np.array([[0, -2, 0, 30], [1.5, 0, 0, -40], [0, 0, 3, 7], [0, 0, 0, 1]])


@pytest.fixture
def nifti():
    nibabel = pytest.importorskip("nibabel")

    def save_nifti(name, values, affine=AFFINE, **options):
        image = nibabel.Nifti1Image(values, affine, **options)
        image.header.set_xyzt_units("mm", "sec")
        image.set_qform(affine, "scanner")
        nibabel.save(image, name)

    return save_nifti, nibabel.load


def test_a_volume_keeps_its_affine_and_takes_a_mask_in_any_format(run_command, nifti, classes):
    (save, load), volume, mask = nifti, classes[0].T, classes[1].T > 0
    save("a.nii.gz", 0.25 + 0.1 * volume, dtype=np.int16)
    save("mask.nii", mask.astype(np.uint8))
    np.save("mask.npy", mask)
    tifffile.imwrite("mask.tif", mask.T, photometric="minisblack")
    for name in ("mask.nii", "mask.npy", "mask.tif"):
        assert not run_command(
            "cluster", "a.nii.gz", f"mask={name}", "clusters=3", "memberships=true", "output=out"
        ).errors
        assert np.array_equal(load("out/a.labels.nii.gz").dataobj, (volume + 1) * mask)
    for image in (load("out/a.labels.nii.gz"), maps := load("out/a.memberships.nii.gz")):
        np.testing.assert_allclose([image.affine, image.get_qform()], [AFFINE, AFFINE], atol=1e-6)
        assert (image.header["qform_code"], image.header.get_xyzt_units()) == (1, ("mm", "sec"))
    assert np.array_equal(maps.get_fdata().argmax(3), volume * mask)
    assert sum(read_report()["measures"]) == 9 * mask.sum()
    centres = [cluster["centre"][0] for cluster in read_report()["model"]["clusters"]]
    np.testing.assert_allclose(centres, [0.25, 0.35, 0.45], atol=1e-3)
    flip = np.diag([-1, 1, 1, 1])
    flip[0, 3] = len(mask) - 1
    save("flipped.nii", mask[::-1].astype(np.uint8), AFFINE @ flip)
    assert not run_command("cluster", "a.nii.gz", "mask=flipped.nii", "clusters=3", "output=out").errors
    assert np.array_equal(load("out/a.labels.nii.gz").dataobj, (volume + 1) * mask)


def test_the_fourth_axis_defaults_to_time_and_contrasts_merge(run_command, nifti, classes):
    (save, load), series = nifti, classes.T.astype(np.int16)
    save("a.nii", series)
    assert "axes=XYZC" in run_command("cluster", "a.nii", "clusters=3", "output=out").stdout
    assert np.array_equal(load("out/a.labels.nii.gz").dataobj, series + 1)
    run_command("cluster", "a.nii", "axes=XYZC", "clusters=4", "output=out")
    save("sub-1_T1w.nii.gz", series[..., 0])
    save("sub-1_T2w.nii.gz", series[..., 1])
    result = run_command("cluster", "sub-1_T2w.nii.gz", "sub-1_T1w.nii.gz", "merge=true", "clusters=4", "output=out")
    assert "T1w, T2w" in result.stdout
    expected = segment(series, 4, random_state=0).labels + 1
    for name in ("a", "sub-1"):
        assert np.array_equal(load(f"out/{name}.labels.nii.gz").dataobj, expected)


def test_an_oversized_or_truncated_volume_gets_one_error(run_command, nifti, classes):
    nifti[0]("a.nii", classes[0].astype(np.int16))
    content = Path("a.nii").read_bytes()
    Path("cut.nii").write_bytes(content[:-100])
    Path("huge.nii").write_bytes(content[:42] + np.int16([4096] * 3).tobytes() + content[48:])
    truncated_error, size_error = run_command("cluster", "cut.nii", "huge.nii").errors
    assert "cut.nii: damaged" in truncated_error
    assert "huge.nii: the volume would take 128.0 GiB, which is past the limit" in size_error

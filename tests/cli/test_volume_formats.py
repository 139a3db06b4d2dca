"""DICOM, NRRD, MetaImage and OME-Zarr. SimpleITK's own readers and nibabel are the references for geometry."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import zarr
from scipy.spatial.transform import Rotation

from snn_torch.io import files
from snn_torch.io.boxes import get_full_box
from snn_torch.io.contents import ReadOptions

CLASSES = (np.arange(6)[:, None, None] // 2 + (np.arange(20)[:, None] > 6) + (np.arange(24) > 15)) % 3  # [Z, Y, X]
ROTATION = Rotation.from_euler("xyz", [20, -10, 35], degrees=True).as_matrix()


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def volume(rng):
    return (500 * CLASSES - 400 + rng.integers(0, 20, CLASSES.shape)).astype(np.int16)


def create_image(values):
    image = SimpleITK.GetImageFromArray(values)
    image.SetSpacing((0.5, 0.75, 2))
    image.SetOrigin((10, -20, 30))
    image.SetDirection(ROTATION.ravel())
    return image


def write_series(pattern, values, number=1, first_instance=0, shear=0, intercept_step=0):
    """File names are not in the order of the slices."""
    image, writer = create_image(values), SimpleITK.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    for index in range(len(values)):
        plane, position = image[:, :, index], image.TransformContinuousIndexToPhysicalPoint((0, shear * index, index))
        tags = {
            "0008|0060": "CT",
            "0020|000e": f"1.2.3.{number}",
            "0020|0011": str(number),
            "0020|0013": str(first_instance + index),
            "0020|0032": "\\".join(f"{value:.5f}" for value in position),
            "0020|0037": "\\".join(f"{value:.8f}" for value in ROTATION.T[:2].ravel()),
        }
        if intercept_step:
            tags |= {"0028|1052": str(-intercept_step * (index + 1)), "0028|1053": "1"}
        for key, value in tags.items():
            plane.SetMetaData(key, value)
        (path := Path(pattern.format(5 * index % 7))).parent.mkdir(parents=True, exist_ok=True)
        writer.SetFileName(str(path))
        writer.Execute(plane)


def assert_labels_match(path, image, expected=CLASSES + 1):
    SimpleITK.WriteImage(image, "reference.nii")
    labels = nibabel.load(path)
    np.testing.assert_allclose(labels.affine, nibabel.load("reference.nii").affine, atol=1e-4)
    assert np.array_equal(np.asarray(labels.dataobj).T, expected)


def read_measures():
    return json.loads(Path("out/report.json").read_text())["files"][0]["measures"]


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
@pytest.mark.parametrize("is_vector", [False, True])
def test_a_volume_keeps_its_geometry(run_command, volume, suffix, is_vector):
    image = create_image(np.stack([volume, 2 * volume], -1) if is_vector else volume)
    SimpleITK.WriteImage(image, f"a{suffix}", useCompression=is_vector)
    assert not run_command("cluster", f"a{suffix}", "clusters=3", "output=out").errors
    assert_labels_match("out/a.labels.nii.gz", image)
    np.testing.assert_allclose(read_measures(), 0.75 * np.bincount(CLASSES.ravel()), rtol=1e-5)


def test_a_large_metaimage_is_read_by_region(volume, monkeypatch):
    monkeypatch.setattr("snn_torch.io.medical.volume.MAX_IN_MEMORY_BYTES", 0)
    SimpleITK.WriteImage(create_image(volume), "a.mha")
    values, _ = files.read_file(Path("a.mha"), ReadOptions()).read((range(3, 9), range(2, 7), range(1, 4)))
    assert np.array_equal(values[..., 0].T, volume[1:4, 2:7, 3:9])
    Path("a.mha").write_bytes(Path("a.mha").read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"damaged|truncated"):
        files.read_file(Path("a.mha"), ReadOptions()).read((range(24), range(20), range(4, 6)))


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd", "a.mhd", "a.nhdr"])
def test_a_truncated_volume_is_an_error(volume, name):
    SimpleITK.WriteImage(create_image(volume), name)
    data_path = Path("a.raw" if Path("a.raw").exists() else name)
    data_path.write_bytes(data_path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"damaged|truncated"):
        files.read_file(Path(name), ReadOptions())


def test_a_detached_header_cannot_name_a_file_in_another_directory(volume):
    SimpleITK.WriteImage(create_image(volume), "a.mhd")
    Path("in").mkdir()
    Path("in/a.mhd").write_text(Path("a.mhd").read_text().replace("a.raw", "../a.raw"))
    with pytest.raises(ValueError, match="same directory"):
        files.read_file(Path("in/a.mhd"), ReadOptions())


@pytest.mark.parametrize("pattern", ["head/{}.dcm", "head/IM{}", "head/1.2.840.{}"])
def test_a_dicom_series_is_one_volume(run_command, volume, pattern):
    write_series(pattern, volume)
    assert not run_command("cluster", "head", "clusters=3", "output=out").errors
    assert_labels_match("out/head.labels.nii.gz", create_image(volume))


def test_each_slice_has_its_own_rescale_intercept(volume, capfd):
    write_series("head/{}.dcm", volume, shear=0.5, intercept_step=100)
    assert {SimpleITK.ReadImage(path).GetMetaData("0028|1052").strip() for path in Path("head").iterdir()} > {"-200"}
    (item,) = files.find_inputs([Path("head")], Path("out")).inputs
    raster = files.read_input(item, ReadOptions())
    assert np.array_equal(raster.read(tuple(map(range, raster.shape)))[0][..., 0].T, volume)
    assert not capfd.readouterr().err


def test_each_series_of_a_directory_is_an_input(run_command, volume):
    write_series("head/a{}.dcm", volume)
    write_series("head/b{}.dcm", -volume, number=2)
    assert not run_command("cluster", "head", "clusters=3", "output=out").errors
    assert_labels_match("out/head_series1.labels.nii.gz", create_image(volume))
    assert_labels_match("out/head_series2.labels.nii.gz", create_image(volume), 3 - CLASSES)
    assert not run_command("cluster", "head/a0.dcm", "clusters=3", "output=out").errors
    assert np.array_equal(np.asarray(nibabel.load("out/a0.labels.nii.gz").dataobj).T, CLASSES[0] + 1)
    Path("head/a3.dcm").unlink()
    assert "slice spacing varies from 2 to 4 mm" in run_command("cluster", "head", "clusters=3", "output=out").errors[0]


def test_repeated_positions_are_frames_and_a_gantry_tilt_is_a_shear(volume):
    write_series("head/b{}.dcm", volume, shear=0.5)
    write_series("head/a{}.dcm", -volume, first_instance=10, shear=0.5)
    (item,) = files.find_inputs([Path("head")], Path("out")).inputs
    raster = files.read_input(item, ReadOptions())
    assert raster.axes == "XYZT"
    assert np.array_equal(raster.read(get_full_box(raster.shape))[0].T[0], [volume, -volume])
    position = create_image(volume).TransformContinuousIndexToPhysicalPoint((3, 4 + 0.5 * 5, 5))
    np.testing.assert_allclose((raster.georeference.affine @ [3, 4, 5, 1])[:3] * [-1, -1, 1], position, atol=1e-3)
    assert raster.pixel_size.size == pytest.approx(0.75, rel=1e-4)
    assert files.read_input(item, ReadOptions(axes="XYZC")).names == ["band 1", "band 2"]


def test_a_mask_in_another_orientation_is_resampled(run_command, volume):
    write_series("head/{}.dcm", volume)
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(create_image(np.uint8(CLASSES > 0)), "SAR"), "mask.nii.gz")
    assert not run_command("cluster", "head", "mask=mask.nii.gz", "clusters=2", "output=out").errors
    assert_labels_match("out/head.labels.nii.gz", create_image(volume), CLASSES)


def test_a_mask_that_was_saved_without_its_geometry_is_an_error(run_command, volume):
    nibabel.save(nibabel.Nifti1Image(volume, np.diag([2, 2, 2, 1])), "a.nii")
    nibabel.save(nibabel.Nifti1Image(np.uint8(CLASSES > 0), np.eye(4)), "mask.nii")
    assert "another grid" in run_command("cluster", "a.nii", "mask=mask.nii").errors[0]


def test_a_truncated_slice_is_named(run_command, volume):
    write_series("head/{}.dcm", volume)
    Path("head/3.dcm").write_bytes(Path("head/3.dcm").read_bytes()[:-300])
    assert "3.dcm" in "".join(run_command("cluster", "head", "clusters=3", "output=out").errors)
    assert not Path("out/head.labels.nii.gz").exists()


def write_ome_zarr(path, values, zarr_format=3, group_path=None, **options):
    group = zarr.open_group(path, mode="a", zarr_format=zarr_format)
    group = group.require_group(group_path) if group_path else group
    datasets = []
    for level in (0, 1):
        step = level + 1
        group.create_array(
            str(level), data=values[..., ::step, ::step], chunks=(1, 1, 4, 8, 8), overwrite=True, **options
        )
        scale = {"type": "scale", "scale": [1, 1, 2, 0.5 * step, 0.5 * step]}
        datasets.append({"path": str(level), "coordinateTransformations": [scale]})
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    channels = [{"label": "DAPI"}, {"label": "GFP"}]
    attributes = {"multiscales": [{"axes": axes, "datasets": datasets}], "omero": {"channels": channels}}
    group.attrs.update({"ome": attributes} if zarr_format == 3 else attributes)


@pytest.mark.parametrize(("zarr_format", "group_path"), [(2, None), (3, None), (2, "0")])
def test_ome_zarr_keeps_its_channels_and_calibration(run_command, volume, zarr_format, group_path):
    for sign, expected in ((1, CLASSES + 1), (-1, 3 - CLASSES)):  # changed chunks invalidate the outputs
        write_ome_zarr("in/a.ome.zarr", sign * np.stack([volume, 2 * volume])[None], zarr_format, group_path)
        result = run_command("cluster", "in", "clusters=3", "output=out")
        assert not result.errors
        assert "bands used: DAPI, GFP" in result.stdout
        assert np.array_equal(tifffile.imread("out/a.labels.ome.tif"), expected)
    np.testing.assert_allclose(read_measures(), 0.5 * np.bincount(2 - CLASSES.ravel()))
    assert files.read_file(Path("out/a.labels.ome.tif"), ReadOptions()).pixel_size == ("µm³", 0.5)
    level = files.read_file(Path("in/a.ome.zarr"), ReadOptions(series="0/1" if group_path else "1"))
    assert (level.shape, level.pixel_size.size) == ((6, 10, 12), 2)


def test_a_plate_lists_its_images_and_pickled_chunks_are_refused(volume):
    for well in ("A/1/0", "A/2/0"):
        write_ome_zarr("plate.zarr", np.stack([volume, volume])[None], 2, well)
    with pytest.raises(ValueError, match="A/1/0, A/2/0: choose one with series="):
        files.read_file(Path("plate.zarr"), ReadOptions())
    metadata_path = Path("plate.zarr/A/2/0/0/.zarray")
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(ValueError, match="pickle"):
        files.read_file(Path("plate.zarr"), ReadOptions(series="A/2/0"))

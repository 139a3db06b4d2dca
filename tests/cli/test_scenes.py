"""GeoTIFF inputs and outputs, written and read through GDAL."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from snn_torch import SpikingClusterer
from snn_torch.io import files
from snn_torch.io.contents import ReadOptions

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 5_000_000)}
CLASSES = np.arange(40)[:, None] // 14 + np.zeros(50, int)


@pytest.fixture
def bands(rng):
    """Three classes, from dark to bright, in four bands."""
    return (1000 * (1 + CLASSES) * np.arange(1, 5)[:, None, None] + rng.integers(0, 99, (4, 40, 50))).astype(np.uint16)


def write_scene(path, bands, names=None, valid=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **UTM | options) as scene:
        scene.write(bands)
        scene.descriptions = names or scene.descriptions
        if valid is not None:
            scene.write_mask(valid)


def read_labels(path):
    with rasterio.open(path) as scene:
        return scene.read(1)


def read_report():
    return json.loads(Path("out/report.json").read_text())["files"][0]


def test_outputs_keep_the_georeference(run_command, bands):
    bands[2, :5] = 0
    write_scene("a.tif", bands, nodata=0, tiled=True, blockxsize=16, blockysize=16, compress="lzw", interleave="band")
    result = run_command("cluster", "a.tif", "clusters=3", "memberships=true", "confidence=true", "output=out")
    assert not result.errors
    assert "250 pixels masked or with no data" in result.stdout
    expected = np.where(bands[2], CLASSES + 1, 0)
    with rasterio.open("out/a.labels.tif") as scene, rasterio.open("out/a.memberships.tif") as maps:
        assert np.array_equal(scene.read(1), expected)
        assert (scene.nodata, scene.colormap(1)[0][3], len({scene.colormap(1)[j] for j in range(4)})) == (0, 0, 4)
        assert maps.descriptions == ("membership 1", "membership 2", "membership 3")
        assert np.array_equal(maps.read().argmax(0)[5:], CLASSES[5:])
        assert np.array_equal(read_labels("out/a.confidence.tif"), maps.read().max(0))
        for output in (scene, maps):
            assert {"crs": output.crs.to_string(), "transform": output.transform} == UTM
    assert read_report()["measures"] == [900 * np.sum(expected == j) for j in (1, 2, 3)]
    run_command("cluster", "a.tif", "clusters=3", "bands=[1,2]", "output=out")
    assert np.array_equal(read_labels("out/a.labels.tif"), CLASSES + 1)


@pytest.mark.parametrize("kind", ["internal", "sidecar", "nan", "lowest", "aux", "sparse"])
def test_every_kind_of_no_data_is_excluded(run_command, bands, kind):
    valid, bands = np.arange(50) + np.zeros((40, 1)) >= 16, bands.astype(np.float32)
    nodata = {"nan": np.nan, "lowest": np.finfo(np.float32).min}.get(kind, -9999)
    options = {
        "lowest": {"nodata": -3.40282e38},
        "sparse": {"nodata": nodata, "sparse_ok": True, "tiled": True, "blockxsize": 16, "blockysize": 16},
    }.get(kind, {"valid": valid} if kind in ("internal", "sidecar") else {})
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "internal"):
        write_scene("a.tif", np.where(valid, bands, nodata).astype(np.float32), **options)
    if kind == "aux":
        band = '<PAMRasterBand band="1"><NoDataValue>-9999</NoDataValue></PAMRasterBand>'
        Path("a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert not run_command("cluster", "a.tif", "clusters=3", "output=out").errors
    assert np.array_equal(read_labels("out/a.labels.tif"), (CLASSES + 1) * valid)


def test_world_files_control_points_and_overviews(run_command, bands):
    tifffile.imwrite("world.tif", bands[0])
    Path("world.tfw").write_text("30\n0\n0\n-30\n500015\n4999985\n")
    points = [rasterio.control.GroundControlPoint(row, col, 10 + col, 50 - row) for row in (0, 9) for col in (0, 9)]
    write_scene("points.tif", bands, transform=None, gcps=points, crs="EPSG:4326")
    write_scene("pyramid.tif", bands, valid=CLASSES < 2)
    with rasterio.open("pyramid.tif", "r+") as scene:
        scene.build_overviews([2, 4])
    assert not run_command("cluster", ".", "clusters=2", "output=out").errors
    with rasterio.open("out/world.labels.tif") as world, rasterio.open("out/points.labels.tif") as gcp_scene:
        assert world.transform == UTM["transform"]
        assert [(point.x, point.y) for point in gcp_scene.gcps[0]] == [(point.x, point.y) for point in points]
    assert np.array_equal(read_labels("out/pyramid.labels.tif"), (CLASSES + 1) % 3)


def test_areas_in_degrees_follow_the_latitude(run_command):
    polar = np.abs(np.arange(180) - 89.5)[None, :, None] + np.zeros(360) > 30
    write_scene("globe.tif", polar.astype(np.uint8), crs="EPSG:4326", transform=rasterio.Affine(1, 0, -180, 0, -1, 90))
    run_command("cluster", "globe.tif", "clusters=2", "output=out")
    np.testing.assert_allclose(read_report()["measures"], 510.07e12 / 2, rtol=0.005)


def test_a_model_selects_its_bands_by_name_or_number(run_command, bands):
    write_scene("a.tif", bands, ["blue", "green", "red", "nir"])
    write_scene("reversed.tif", bands[::-1], ["NIR", "Red", "Green", "Blue"])
    write_scene("other.tif", bands, ["VV", "VH", "HH", "HV"])
    write_scene("unnamed.tif", bands)
    run_command("train", "a.tif", "bands=nir,2", "clusters=3", "trainer.max_epochs=2", "output=named")
    assert list(SpikingClusterer.load("named/model.pt").feature_names_in_) == ["nir", "green"]
    errors = run_command("cluster", "reversed.tif", "other.tif", "model=named/model.pt", "output=out").errors
    assert errors == ["error: other.tif: there is no band 'nir'; the bands are VV, VH, HH, HV: choose with bands="]
    assert not run_command("cluster", "unnamed.tif", "model=named/model.pt", "bands=4,2", "output=out").errors
    run_command("train", "unnamed.tif", "bands=4,2", "clusters=3", "trainer.max_epochs=2", "output=numbered")
    assert not run_command("cluster", "a.tif", "model=numbered/model.pt", "output=out").errors
    for name in ("reversed", "unnamed", "a"):
        assert np.array_equal(read_labels(f"out/{name}.labels.tif"), CLASSES + 1)


def test_single_band_files_merge_into_scenes(run_command, bands):
    for directory, step in (("may", 1), ("june", -1)):
        for band, name in zip(bands, ["B2", "B3", "B4", "B10"], strict=True):
            write_scene(f"scenes/{directory}/LC08_{directory}_SR_{name}.TIF", band[None, ::step])
    run_command("train", "scenes/may", "merge=true", "clusters=3", "trainer.max_epochs=2", "output=m")
    assert list(SpikingClusterer.load("m/model.pt").feature_names_in_) == ["B2", "B3", "B4", "B10"]
    write_scene("scenes/june/LC08_june_QA.TIF", bands[:1, ::2])
    assert not run_command("cluster", "scenes", "merge=true", "model=m/model.pt", "output=out").errors
    assert np.array_equal(read_labels("out/may/LC08_may_SR.labels.tif"), CLASSES + 1)
    assert np.array_equal(read_labels("out/june/LC08_june.labels.tif"), CLASSES[::-1] + 1)
    write_scene("scenes/june/LC08_june_B8.TIF", bands[:1, ::3])
    assert "leave it out with bands=" in run_command("cluster", "scenes/june", "merge=true").errors[0]


@pytest.mark.parametrize("layer", ["QA_PIXEL", "SR_QA_AEROSOL", "BQA", "SCL_20m", "MSK_CLDPRB", "QA60", "Fmask", "SZA"])
def test_quality_layers_are_left_out_unless_requested(run_command, bands, rng, layer):
    names = ["B2", "B3", "B4", layer]
    bands[3] = rng.choice([1, 55_052], CLASSES.shape)
    for band, name in zip(bands, names, strict=True):
        write_scene(f"scene/L_{name}.tif", band[None])
    write_scene("L.tif", bands, names)
    for index, arguments in enumerate([["scene", "merge=true"], ["L.tif"]]):
        assert f"left out: {layer} (" in run_command("cluster", *arguments, "clusters=3", f"output={index}").stdout
        assert np.array_equal(read_labels(f"{index}/L.labels.tif"), CLASSES + 1)
        for options in ({"bands": ["B2", layer]}, {"feature_names": ["B2", layer], "feature_count": 2}):
            (item,) = files.find_inputs([Path(arguments[0])], Path("out"), merge=True).inputs
            assert files.read_input(item, ReadOptions(**options)).names == ["B2", layer]


def test_a_mask_must_overlap_the_scene(run_command, bands):
    write_scene("in/a.tif", bands)
    write_scene("in/clear.tif", (CLASSES > 0).astype(np.uint8)[None])
    write_scene(
        "moved.tif", np.ones((1, 40, 50), np.uint8), transform=rasterio.Affine(30, 0, 600_000, 0, -30, 5_000_000)
    )
    assert not run_command("cluster", "in", "mask=in/clear.tif", "clusters=2", "output=out").errors
    assert np.array_equal(read_labels("out/a.labels.tif"), CLASSES)
    assert "the mask does not overlap" in run_command("cluster", "in/a.tif", "mask=moved.tif").errors[0]


def test_a_sidecar_crs_is_copied_to_every_output(run_command, bands):
    crs = rasterio.CRS.from_string("+proj=eqearth +lon_0=150")
    write_scene("a.tif", bands, crs=crs, profile="BASELINE")
    Image.fromarray(np.uint8(100 * CLASSES)).save("b.png")
    Path("b.pgw").write_text("30\n0\n0\n-30\n500015\n4999985\n")
    Path("b.png.aux.xml").write_text(f"<PAMDataset><SRS>{crs.to_wkt(version='WKT2_2019')}</SRS></PAMDataset>")
    assert not run_command("cluster", "a.tif", "b.png", "clusters=3", "confidence=true", "output=out").errors
    for name in ("a.labels.tif", "a.confidence.tif", "b.labels.png", "b.confidence.png"):
        with rasterio.open(f"out/{name}") as output:
            assert (output.crs, output.transform) == (crs, UTM["transform"])
    assert sum(read_report()["measures"]) == 900 * CLASSES.size


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("rasterio", "a.tif", "geo"), ("nibabel", "a.nii.gz", "mri"), ("pyarrow.parquet", "a.parquet", "parquet")],
)
def test_a_missing_extra_names_its_install_command(run_command, bands, monkeypatch, module, name, extra):
    write_scene(name, bands)
    monkeypatch.setitem(sys.modules, module, None)
    (error,) = run_command("cluster", name).errors
    assert f'pip install ".[{extra}]"' in error

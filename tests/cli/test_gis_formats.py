"""JPEG 2000, ENVI, NetCDF and VRT, merged grids and masks. Other libraries write the inputs and check the outputs."""

import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import rasterio.shutil
import shapely
import xarray
from PIL import Image
from rasterio import Affine, warp
from rasterio.vrt import WarpedVRT

from snn_torch.io import combine, files, gdal
from snn_torch.io.boxes import get_full_box, split_box, to_slices
from snn_torch.io.contents import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

CRS, TRANSFORM = "EPSG:32633", Affine(10, 0, 500_000, 0, -10, 5_000_000)
CLASSES = np.arange(36)[:, None] // 12 + np.zeros(48, int)
LOSSLESS = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bands(rng):
    return (1000 * (1 + CLASSES) * np.arange(1, 5)[:, None, None] + rng.integers(0, 99, (4, 36, 48))).astype(np.uint16)


def write_scene(path, bands, names=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    options = {"driver": "GTiff", "crs": CRS, "transform": TRANSFORM} | options
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=bands.dtype, **options) as dataset:
        dataset.write(bands)
        if names:
            dataset.descriptions = names


def read_labels(path, transform=TRANSFORM, crs=CRS):
    with rasterio.open(path) as dataset:
        assert dataset.crs == crs
        assert dataset.transform.almost_equals(transform)
        return dataset.read().squeeze()


def open_raster(name, **options):
    (item,) = files.find_inputs([Path(name)], Path("out"), merge=True).inputs
    return files.read_input(item, ReadOptions(**options))


def read_in_windows(raster):
    """Values with their bands first, and the mask."""
    values, mask = np.zeros((*raster.shape, len(raster.names))), np.ones(raster.shape, bool)
    for box in split_box(get_full_box(raster.shape), [17] * len(raster.shape)):
        values[to_slices(box)], box_mask = raster.read(box)
        mask[to_slices(box)] = True if box_mask is None else box_mask
    return np.moveaxis(values, -1, 0), mask


def write_vrt(path, source, extra=""):
    Path(path).write_text(
        f'<VRTDataset rasterXSize="48" rasterYSize="36"><VRTRasterBand dataType="UInt16" band="1">{extra}'
        f'<SimpleSource><SourceFilename relativeToVRT="1">{source}</SourceFilename></SimpleSource>'
        "</VRTRasterBand></VRTDataset>"
    )


@pytest.mark.parametrize(
    ("name", "argument", "options"),
    [
        ("in/a.jp2", "in", LOSSLESS),
        ("in/a.img", "in", {"driver": "ENVI", "interleave": "bil"}),
        ("in/a", "in/a.hdr", {"driver": "ENVI", "interleave": "bip"}),
        ("in/a.tif", "a.vrt", {}),
        ("in/a.jp2", "a.vrt", LOSSLESS),
        ("in/a.dat", "a.vrt", {"driver": "ENVI"}),
    ],
)
def test_values_masks_and_geometry_are_kept(run_command, bands, name, argument, options):
    bands[1, :3] = 0
    write_scene(name, bands, nodata=0, **options)
    rasterio.shutil.copy(name, "a.vrt", driver="VRT")
    values, mask = read_in_windows(open_raster(argument))
    assert np.array_equal(values, bands)
    assert np.array_equal(mask, bands[1] > 0)
    assert not run_command("cluster", argument, "clusters=3", "memberships=true", "output=out").errors
    assert np.array_equal(read_labels("out/a.labels.tif"), (CLASSES + 1) * mask)
    assert np.array_equal(read_labels("out/a.memberships.tif").argmax(0), CLASSES * mask)


@pytest.mark.parametrize("name", ["a.jp2", "a.hdr", "a.nc", "a.vrt", "a.nrrd", "a.mha", "a.dcm", "a.xlsx", "a.zarr"])
def test_a_damaged_file_gets_one_error(run_command, name):
    Path(name).write_bytes(b"not an image" * 20)
    (error,) = run_command("cluster", name, "output=out").errors
    assert error.startswith(f"error: {name}: ")
    assert "Error(" not in error


def test_jpeg_2000_blocks_are_decoded_once(monkeypatch, rng):
    values, windows, read_window = rng.integers(0, 9999, (1, 70, 90), np.uint16), [], gdal.read_window
    write_scene("a.jp2", values, blockxsize=32, blockysize=32, **LOSSLESS)
    monkeypatch.setattr("snn_torch.io.gis.dataset._MIN_CACHED_SIDE", 32)
    monkeypatch.setattr(
        gdal, "read_window", lambda *arguments: windows.append(arguments[2:4]) or read_window(*arguments)
    )
    raster = open_raster("a.jp2")
    for _ in range(2):
        assert np.array_equal(read_in_windows(raster)[0], values)
    assert len(windows) == len(set(windows))


def test_envi_bad_bands_are_left_out_and_truncation_is_an_error(bands):
    write_scene("a.img", bands, driver="ENVI")
    Path("a.hdr").write_text(Path("a.hdr").read_text() + "bbl = {1, 0, 1, 1}\n")
    Path("a.img.aux.xml").unlink(missing_ok=True)
    assert np.array_equal(read_in_windows(open_raster("a.img"))[0], bands[[0, 2, 3]])
    assert len(open_raster("a.img", bands=["1-4"]).names) == 4
    Path("a.img").write_bytes(Path("a.img").read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        open_raster("a.img")


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("dimensions", [("time", "lat", "lon"), ("lat", "lon", "time"), ("time", "lon", "lat")])
def test_netcdf_variables_are_bands_and_time_steps_are_frames(run_command, bands, step, dimensions):
    cube = np.stack([bands, bands[:, ::-1]], 1) / 10
    cube[0, 1, :, :5] = np.nan
    coordinates = {
        "time": ("time", [0, 31], {"units": "days since 2024-01-01"}),
        "lat": ("lat", 49.75 - np.arange(36) / 2, {"units": "degrees_north"}),
        "lon": ("lon", 10.25 + np.arange(48) / 2, {"units": "degrees_east"}),
    }
    variables = {"red": (("time", "lat", "lon"), cube[0]), "nir": (("time", "lat", "lon"), cube[1])}
    dataset = xarray.Dataset(variables | {"height": (("lat", "lon"), CLASSES * 1.0)}, coordinates)
    packing = {"dtype": "int16", "scale_factor": 0.1, "add_offset": 100, "_FillValue": -9999}
    dataset.isel(lat=slice(None, None, step)).transpose(*dimensions).to_netcdf("a.nc", encoding={"red": packing})
    result = run_command("cluster", "a.nc", "clusters=3", "memberships=true", "output=out")
    if dimensions != ("time", "lat", "lon"):
        assert "expected the order" in result.errors[0]
        return
    assert not result.errors
    assert "bands used: red, nir" in result.stdout
    assert "left out: height" in result.stdout
    values, mask = read_in_windows(open_raster("a.nc"))
    assert np.array_equal(mask, np.isfinite(cube[0]))
    np.testing.assert_allclose(values[:, mask], cube[:2, mask], rtol=1e-6)
    grid, expected = (Affine(0.5, 0, 10, 0, -0.5, 50), "EPSG:4326"), np.stack([CLASSES, CLASSES[::-1]])
    assert np.array_equal(read_labels("out/a.labels.tif", *grid), (expected + 1) * mask)
    assert np.array_equal(read_labels("out/a.memberships.tif", *grid).reshape(2, 3, 36, 48).argmax(1), expected * mask)
    assert open_raster("a.nc", axes="CYX").names == ["red_1", "red_2", "nir_1", "nir_2", "height"]
    assert np.array_equal(read_in_windows(open_raster("a.nc", series="height"))[0][0], CLASSES)


def test_a_projected_netcdf_of_one_variable_keeps_its_crs(run_command, bands):
    write_scene("a.tif", bands[:1])
    rasterio.shutil.copy("a.tif", "a.nc", driver="netCDF")
    assert not run_command("cluster", "a.nc", "clusters=3", "output=out").errors
    assert np.array_equal(read_labels("out/a.labels.tif"), CLASSES + 1)


def test_nested_and_warped_vrts_match_gdal_and_follow_their_sources(run_command, bands):
    write_scene("a.tif", bands, nodata=0)
    with rasterio.open("a.tif") as source, WarpedVRT(source, crs="EPSG:3857") as warped:
        rasterio.shutil.copy(warped, "warped.vrt", driver="VRT")
        assert np.array_equal(
            np.moveaxis(open_raster("warped.vrt").read(get_full_box(warped.shape))[0], 2, 0), warped.read()
        )
    write_vrt("inner.vrt", "a.tif")
    write_vrt("outer.vrt", "inner.vrt")
    for step in (1, -1):
        write_scene("a.tif", bands[:, ::step])
        assert not run_command("cluster", "outer.vrt", "clusters=3", "output=out").errors
        with rasterio.open("out/outer.labels.tif") as dataset:
            assert np.array_equal(dataset.read(1), CLASSES[::step] + 1)
    write_vrt("inner.vrt", "outer.vrt")
    with pytest.raises(ValueError, match="cycle"):
        open_raster("outer.vrt")


@pytest.mark.parametrize(
    ("source", "extra", "message"),
    [
        ("/vsicurl/URL/a.tif", "", "not a local file"),
        ("URL/a.tif", "", "not a local file"),
        ("vrt://URL/a.tif", "", "not a local file"),
        ("remote.vrt", "", "not a local file"),
        ("disguised.tif", "", "not readable by GDAL"),
        ("missing.tif", "", "does not exist"),
        ("a.tif", '<SimpleSource SourceFilename="URL/a.tif"/>', "not supported in a VRT"),
        ("a.tif", "<simplesource><SOURCEFILENAME>URL/a.tif</SOURCEFILENAME></simplesource>", "not a local file"),
        ("a.tif", "<SRS>URL/crs</SRS>", "is not WKT"),
        ("a.tif", "<PixelFunctionLanguage>Python</PixelFunctionLanguage>", "not supported in a VRT"),
    ],
)
def test_a_vrt_opens_only_local_rasters(bands, recording_server, source, extra, message):
    url, requests = recording_server
    write_scene("a.tif", bands)
    for name in ("remote.vrt", "disguised.tif"):
        write_vrt(name, f"/vsicurl/{url}/a.tif")
    write_vrt("a.vrt", source.replace("URL", url), extra.replace("URL", url))
    with rasterio.Env(GDAL_HTTP_TIMEOUT=2), pytest.raises(ValueError, match=message):
        read_in_windows(open_raster("a.vrt"))
    assert not requests


def test_a_sentinel_2_product_is_one_command(run_command, bands):
    granule, expected = Path("S2B.SAFE/GRANULE/L2A_T33UUP"), {}
    bands[:, :, :6] = 0
    layers = [("B02", 10), ("B08", 10), ("B02", 20), ("B8A", 20), ("B01", 60), ("B8A", 60), ("SCL", 20), ("TCI", 10)]
    for index, (band, resolution) in enumerate(layers):
        step = resolution // 10
        values = bands[index % 4, ::step, ::step]
        path = granule / f"IMG_DATA/R{resolution}m/T33UUP_20240601T100559_{band}_{resolution}m.jp2"
        write_scene(path, values[None], transform=TRANSFORM @ Affine.scale(step), **LOSSLESS)
        expected.setdefault(band, values.repeat(step, 0).repeat(step, 1))
    write_scene(granule / "QI_DATA/MSK_CLDPRB_20m.jp2", bands[:1], **LOSSLESS)
    raster = open_raster("S2B.SAFE")
    assert raster.names == ["B01", "B02", "B08", "B8A"]
    assert np.array_equal(read_in_windows(raster)[0], [expected[name] for name in raster.names])
    assert open_raster("S2B.SAFE", bands=["B8A", "B01"]).shape == (18, 24)
    result = run_command("cluster", "S2B.SAFE", "merge=true", "clusters=3", "output=out")
    assert not result.errors
    assert "left out: SCL, TCI" in result.stdout
    assert np.array_equal(read_labels("out/T33UUP_20240601T100559.labels.tif"), (CLASSES + 1) * (bands[0] > 0))


def test_multi_band_dates_are_stacked(run_command, bands):
    write_scene("in/field_july.tif", bands[:2], ["red", "nir"])
    write_scene("in/field_may.tif", bands[2:], ["red", "nir"])
    names = ["july_red", "july_nir", "may_red", "may_nir"]
    for selection, indices in [(None, [0, 1, 2, 3]), (["nir"], [1, 3]), (["may"], [2, 3]), (["2", "may_red"], [1, 2])]:
        raster = open_raster("in", bands=selection)
        assert raster.names == [names[index] for index in indices]
        assert np.array_equal(read_in_windows(raster)[0], bands[indices])
    run_command("train", "in", "merge=true", "clusters=3", "trainer.max_epochs=2", "output=run")
    assert not run_command("cluster", "in", "merge=true", "model=run/model.pt", "output=out").errors
    assert np.array_equal(read_labels("out/field.labels.tif"), CLASSES + 1)
    write_scene("in/field_dem.tif", bands[:1])
    assert open_raster("in", feature_names=["may_nir", "dem"], feature_count=2).names == ["may_nir", "dem"]
    write_scene("in/field_june.tif", bands[2:], transform=TRANSFORM @ Affine.translation(44, 0))
    with pytest.raises(ValueError, match="joint=true instead"):
        open_raster("in")


@pytest.mark.parametrize(
    ("transform", "crs"),
    [
        (TRANSFORM @ Affine.translation(5.3, -2.1) @ Affine.scale(2.37), CRS),
        (TRANSFORM @ Affine.scale(0.31), CRS),
        (TRANSFORM @ Affine.translation(0, 36) @ Affine.scale(1, -1), CRS),
        (TRANSFORM @ Affine.rotation(20), CRS),
        (Affine(0.0002, 0, 14.9991, 0, -0.0002, 45.1531), "EPSG:4326"),
    ],
)
def test_a_mask_on_another_grid_matches_gdal_warp(bands, rng, monkeypatch, transform, crs):
    monkeypatch.setattr("snn_torch.io.resampling._MAX_SOURCE_BYTES", 200)
    write_scene("a.tif", bands)
    write_scene("mask.tif", stored := rng.integers(0, 2, (1, 60, 70), np.uint8), transform=transform, crs=crs)
    expected = np.zeros(CLASSES.shape, np.uint8)
    grids = {"src_transform": transform, "src_crs": crs, "dst_transform": TRANSFORM, "dst_crs": CRS}
    warp.reproject(stored[0], expected, **grids)
    mask = read_in_windows(combine.apply_mask(open_raster("a.tif"), open_raster("mask.tif"), True))[1]
    assert expected.sum() > 100
    assert (mask != expected).mean() <= (0 if crs == CRS else 0.005)  # GDAL approximates the projection too


@pytest.mark.parametrize("name", ["area.geojson", "area.gpkg", "area.shp"])
def test_polygons_mask_a_scene(run_command, bands, name):
    write_scene("a.tif", bands)
    polygon = shapely.box(500_100, 4_999_760, 500_400, 5_000_050) - shapely.box(500_200, 4_999_900, 500_300, 4_999_950)
    polygon = shapely.transform(polygon, lambda points: np.transpose(warp.transform(CRS, "EPSG:4326", *points.T)))
    distant_polygon = shapely.box(100, -5, 110, 5)  # outside the domain of the scene's projection
    pyogrio.raw.write(
        name, shapely.to_wkb([polygon, distant_polygon]), [], [], geometry_type="Polygon", crs="EPSG:4326"
    )
    expected = np.zeros_like(CLASSES)
    expected[:24, 10:40], expected[5:10, 20:30] = CLASSES[:24, 10:40] + 1, 0
    assert not run_command("cluster", "a.tif", f"mask={name}", "clusters=2", "output=out").errors
    assert np.array_equal(read_labels("out/a.labels.tif"), expected)
    write_scene("far.tif", bands, transform=TRANSFORM @ Affine.translation(500, 0))
    assert "no polygon of the mask overlaps" in run_command("cluster", "far.tif", f"mask={name}").errors[0]


def test_geojson_masks_a_plain_image_in_pixel_coordinates(run_command):
    Image.fromarray(np.uint8(100 * CLASSES)).save("a.png")
    Path("area.geojson").write_text(json.dumps([{"geometry": shapely.box(0, 0, 20, 24).__geo_interface__}]))
    assert not run_command("cluster", "a.png", "mask=area.geojson", "clusters=2", "context=0", "output=out").errors
    assert np.array_equal(Image.open("out/a.labels.png"), (CLASSES + 1) * (CLASSES < 2) * (np.arange(48) < 20))


@pytest.mark.parametrize(("mask", "pattern"), [("in/masks", "in/masks/{}.tif"), ("in/*_clear.tif", "in/{}_clear.tif")])
def test_each_file_can_have_its_own_mask(run_command, bands, mask, pattern):
    for name in "abc":
        write_scene(f"in/{name}.tif", bands)
    for hidden_classes in ({"a": 0, "b": 2}, {"a": 2, "b": 0}):  # a changed mask invalidates the outputs
        for name, hidden in hidden_classes.items():
            write_scene(pattern.format(name), np.uint8(hidden != CLASSES)[None])
        (error,) = run_command("cluster", "in", f"mask={mask}", "clusters=2", "output=out").errors
        assert error.startswith("error: in/c.tif: ")
        for name, hidden in hidden_classes.items():
            assert np.array_equal(read_labels(f"out/{name}.labels.tif") == 0, hidden == CLASSES)


@pytest.mark.parametrize("arguments", [["a.tif"], ["a.vrt"], ["plain.tif", "nodata=0"], ["a.tif", "bands=1,3"]])
def test_zero_in_one_colour_band_is_data(run_command, arguments):
    colours = np.uint8([[0, 0, 0], [0, 40, 90], [150, 160, 120]])[CLASSES].transpose(2, 0, 1)
    write_scene("a.tif", colours, nodata=0)
    write_scene("plain.tif", colours)
    rasterio.shutil.copy("a.tif", "a.vrt", driver="VRT")
    assert not run_command("cluster", *arguments, "clusters=2", "output=out").errors
    assert np.array_equal(read_labels(f"out/{Path(arguments[0]).stem}.labels.tif"), CLASSES)


@pytest.mark.parametrize("fill", [np.nan, -9999])
@pytest.mark.parametrize(("arguments", "name"), [(["a.tif"], "band 2"), (["a", "merge=true"], "B2")])
def test_an_empty_band_is_left_out_and_named(run_command, bands, fill, arguments, name):
    bands = bands.astype(np.float32)
    bands[1], bands[0, 12:] = fill, fill  # the first band is empty only around the centre
    bands[0, 35] = 3000
    write_scene("a.tif", bands, nodata=-9999)
    for index, band in enumerate(bands):
        write_scene(f"a/a_B{index + 1}.tif", band[None], nodata=-9999)
    result = run_command("cluster", *arguments, "clusters=2", "output=out")
    assert not result.errors
    assert f"left out: {name} (no valid value)" in result.stdout
    assert np.array_equal(read_labels("out/a.labels.tif")[:, 0], [1] * 12 + [0] * 23 + [2])
    run_command("train", *arguments, "clusters=2", "trainer.max_epochs=2", "output=run")
    assert not run_command("cluster", *arguments, "model=run/model.pt", "output=again").errors

"""Georeferenced rasters, with rasterio as the reference."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from snn_torch.io import files
from snn_torch.io.boxes import Canvas, get_full_box, split_box, to_slices
from snn_torch.io.contents import ReadOptions

rasterio = pytest.importorskip("rasterio")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 500_000, 0, -30, 5_000_000)}
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}
VALID = (np.arange(50) >= 16) & (np.arange(40)[:, None] != 21)
FLOAT32_MIN = float(np.finfo(np.float32).min)
WORLD_FILE = "30\n0\n0\n-30\n500015\n4999985\n"


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bands(rng):
    return rng.integers(1, 255, (3, 40, 50), np.uint8)


def write_scene(bands, name="a.tif", mask=None, tags=None, **options):
    count, height, width = bands.shape
    with rasterio.open(name, "w", "GTiff", width, height, count, dtype=bands.dtype, **UTM | options) as dataset:
        dataset.write(bands)
        dataset.update_tags(**tags or {})
        if mask is not None:
            dataset.write_mask(mask)


def read_scene(name="a.tif", **options):
    """Values with their bands first, and the mask."""
    raster = files.read_file(Path(name), ReadOptions(**options))
    values, mask = raster.read(get_full_box(raster.shape))
    return np.moveaxis(values, -1, 0), np.ones(raster.shape, bool) if mask is None else mask


def write_labels(name):
    raster = files.read_file(Path(name), ReadOptions())
    writer = raster.writers["labels"]
    with Path(output := f"labels{writer.suffix}").open("wb") as file:
        writer.write(file, canvas=Canvas(raster.shape, np.uint8, Path()), colours=np.zeros((2, 3), np.uint8))
    for suffix, content in writer.sidecars:
        Path(output + suffix).write_bytes(content)
    return output


def assert_matches_rasterio(band_numbers=(1, 2, 3), name="a.tif"):
    values, mask = read_scene(name)
    with rasterio.open(name) as dataset:
        np.testing.assert_array_equal(values, dataset.read(band_numbers), strict=True)
        np.testing.assert_array_equal(mask, dataset.dataset_mask() > 0)
    return values, mask


@pytest.mark.parametrize("layout", [{}, TILED | {"interleave": "band", "bigtiff": "yes", "endianness": "big"}])
@pytest.mark.parametrize("mask_type", ["nodata", "nodata_values", "internal", "external", "alpha"])
@pytest.mark.parametrize("compression", ["none", "lzw", "deflate", "zstd", "packbits", "lerc", "lerc_zstd", "jpeg"])
def test_values_and_masks_match_rasterio(bands, compression, mask_type, layout):
    bands *= VALID
    bands[0, 30] = 0
    options = {
        "nodata": {"nodata": 0},
        "nodata_values": {"tags": {"NODATA_VALUES": "0 0 0"}},
        "alpha": {"photometric": "rgb", "alpha": "yes"},
    }.get(mask_type, {"mask": VALID})
    if mask_type == "alpha":
        bands = np.concatenate([bands, np.uint8(255 * VALID[None])])
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=mask_type == "internal"):
        write_scene(bands, compress=compression, **options, **layout)
    mask = assert_matches_rasterio()[1]
    assert not mask[:, :16].any()
    assert mask[:16, 16:].mean() > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "webp"},
        {"compress": "jpeg", "photometric": "ycbcr"},
        {"compress": "lzma", "predictor": 2},
        {"nbits": 7},
        {"photometric": "miniswhite"},
        {"photometric": "cielab"},
    ],
)
def test_other_encodings_match_rasterio(bands, options):
    write_scene(bands // 2, **options)
    assert assert_matches_rasterio()[1].all()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "float32", "float64"])
def test_every_sample_type_matches_rasterio(bands, dtype):
    write_scene((bands * VALID).astype(dtype), nodata=0)
    assert np.array_equal(assert_matches_rasterio()[1], VALID)


@pytest.mark.parametrize("nodata", [None, np.nan])
def test_lerc_keeps_nan(bands, nodata):
    write_scene(np.where(VALID, bands, np.nan).astype(np.float32), compress="lerc", nodata=nodata, **TILED)
    assert np.array_equal(np.isfinite(assert_matches_rasterio()[0]).all(0), VALID)


@pytest.mark.parametrize("nodata", [FLOAT32_MIN, -9999.0, np.nan])
def test_omitted_tiles_are_masked(bands, nodata):
    write_scene(np.where(VALID, bands, nodata).astype(np.float32), nodata=nodata, sparse_ok=True, **TILED)
    assert np.array_equal(assert_matches_rasterio()[1], VALID)


def test_nodata_applies_to_selected_bands_and_the_option_replaces_it(bands):
    bands = bands.astype(np.int16)
    bands[0, 0], bands[1, 1] = 0, 255
    write_scene(bands, nodata=0)
    for options, masked_rows in [({}, [0]), ({"bands": ["2-3"]}, []), ({"nodata": 255}, [1])]:
        assert np.flatnonzero(~read_scene(**options)[1].all(1)).tolist() == masked_rows
    write_scene(bands, mask=VALID)
    assert np.array_equal(read_scene(nodata=0)[1], VALID & (bands[0] > 0))


def test_a_selected_alpha_band_is_data(bands):
    rgba = np.concatenate([bands, np.uint8(255 * VALID[None])])
    write_scene(rgba, photometric="rgb", alpha="yes")
    values, mask = read_scene(bands=["1-4"])
    assert np.array_equal(values, rgba)
    assert mask.all()


def test_palettes_and_cmyk_become_rgb(bands):
    write_scene(np.uint8(VALID[None]), nodata=0, photometric="palette")
    with rasterio.open("a.tif", "r+") as dataset:
        dataset.write_colormap(1, {0: (9, 9, 9), 1: (0, 200, 7)})
    values, mask = read_scene()
    assert np.array_equal(mask, VALID)
    assert (values[:, VALID].T == (0, 200, 7)).all()
    write_scene(np.concatenate([bands, 0 * bands[:1]]), photometric="cmyk")
    assert np.array_equal(read_scene()[0], 255 - bands)


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_pages_follow_the_axes_and_series_options(bands, options):
    with tifffile.TiffWriter("a.tif", **options) as tiff:
        nodata_tag = (42113, "s", 0, "0", True)
        tiff.write(bands * VALID, photometric="minisblack", metadata=None, extratags=[nodata_tag])
        tiff.write(bands[0, :7, :9], metadata=None, extratags=[nodata_tag])
    Path("a.tfw").write_text(WORLD_FILE)
    assert np.array_equal(read_scene(axes="CYX")[0], bands * VALID)
    assert np.array_equal(read_scene(axes="ZYX")[1], [VALID] * 3)
    assert np.array_equal(read_scene(series="2")[0], bands[:1, :7, :9])


def test_windows_are_read_on_several_threads_with_no_file_left_open(bands, monkeypatch):
    monkeypatch.setattr("snn_torch.io.gdal._CHUNK_BYTES", 1)
    name = "é <&> 'x'.tif"
    write_scene(bands, name, mask=VALID, compress="deflate", **TILED)
    raster = files.read_file(Path(name), ReadOptions())
    descriptor_count = len(list(Path("/dev/fd").iterdir()))
    boxes = list(split_box(get_full_box(raster.shape), [7, 9]))
    with ThreadPoolExecutor(4) as threads:
        for box, (values, mask) in zip(boxes, threads.map(raster.read, boxes), strict=True):
            assert np.array_equal(values, np.moveaxis(bands, 0, 2)[to_slices(box)])
            assert np.all(VALID[to_slices(box)] == (True if mask is None else mask))
    assert len(list(Path("/dev/fd").iterdir())) < descriptor_count + 10  # PROJ opens its database for each thread


@pytest.mark.skipif(sys.platform != "linux", reason="the commands fork only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_reads_the_same_pixels(bands):
    write_scene(bands, mask=VALID, compress="deflate")
    expected = read_scene()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_equal(pool.apply_async(read_scene).get(timeout=60), expected)


@pytest.mark.parametrize("compression", ["none", "deflate", "lerc", "jpeg"])
@pytest.mark.parametrize("name", ["a.tif", "a.tif.msk"])
def test_a_truncated_file_is_rejected(bands, compression, name):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_scene(bands, mask=VALID, compress=compression)
    Path(name).write_bytes(Path(name).read_bytes()[:-20])
    with pytest.raises(ValueError, match="damaged"):
        read_scene()


@pytest.mark.parametrize("compression", ["deflate", "zstd", "lzw", "lerc", "jpeg"])
def test_a_damaged_tile_is_rejected(bands, compression):
    write_scene(bands, compress=compression, **TILED)
    with tifffile.TiffFile("a.tif") as tiff:
        offset, length = tiff.pages.first.dataoffsets[2], tiff.pages.first.databytecounts[2]
    with Path("a.tif").open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))
    with pytest.raises(ValueError, match="damaged"):
        read_scene()


@pytest.mark.parametrize(
    "crs",
    [
        "EPSG:4326",
        "EPSG:8857",
        "EPSG:32633+5773",
        "ESRI:54009",
        "+proj=eqearth +lon_0=150",
        "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +o_lon_p=0 +lon_0=10 +datum=WGS84",
        "+proj=healpix +ellps=WGS84",
    ],
)
@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "BASELINE"])
def test_the_output_has_the_crs_that_rasterio_reads(bands, crs, profile):
    write_scene(bands, crs=crs, profile=profile)
    with rasterio.open("a.tif") as source, rasterio.open(write_labels("a.tif")) as output:
        assert source.crs
        assert (output.crs, output.transform) == (source.crs, source.transform)


@pytest.mark.parametrize(
    ("written_name", "sidecar_name"),
    [
        ("a.RPB", "a.RPB"),
        ("a.RPB", "a.rpb"),
        *(("a_RPC.TXT", name) for name in ("a_RPC.TXT", "a_rpc.txt", "a_RPC.txt")),
    ],
)
def test_rpcs_in_a_sidecar_reach_the_output(bands, written_name, sidecar_name):
    axes = ("height", "lat", "long", "line", "samp")
    polynomials = [f"{axis}_{part}_coeff" for axis in ("line", "samp") for part in ("num", "den")]
    rpcs = {f"{axis}_{part}": 10.0 for axis in axes for part in ("off", "scale")}
    rpcs = rasterio.rpc.RPC(**rpcs, **dict.fromkeys(polynomials, [0.5] * 20), err_bias=1.0, err_rand=2.0)
    options = {"rpb" if written_name == "a.RPB" else "rpctxt": "yes"}
    write_scene(bands, crs=None, transform=None, rpcs=rpcs, profile="BASELINE", **options)
    Path("a.tif.aux.xml").unlink(missing_ok=True)
    Path(written_name).rename(sidecar_name)
    with rasterio.open(write_labels("a.tif")) as output:
        assert output.rpcs == rpcs


@pytest.mark.parametrize(("name", "world_name"), [("a.png", "a.pgw"), ("a.jpg", "a.JGW"), ("a.jpeg", "a.wld")])
def test_a_photo_with_a_world_file_matches_rasterio(bands, name, world_name):
    exif = Image.Exif()
    exif[0x0112] = 6  # a GIS ignores the orientation
    Image.fromarray(bands[0] * VALID).save(name, exif=exif)
    Path(world_name).write_text(WORLD_FILE)
    band = '<PAMRasterBand band="1"><NoDataValue>0</NoDataValue></PAMRasterBand>'
    Path(f"{name}.aux.xml").write_text(f"<PAMDataset><SRS>EPSG:32633</SRS>{band}</PAMDataset>")
    assert not assert_matches_rasterio([1], name)[1][:, :16].any()
    with rasterio.open(write_labels(name)) as output:
        assert {"crs": output.crs.to_string(), "transform": output.transform} == UTM


def test_a_photo_with_a_world_file_is_read_without_rasterio(bands, monkeypatch):
    Image.fromarray(bands[0]).save("a.png")
    Path("a.pgw").write_text(WORLD_FILE)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert "a.pgw is ignored" in files.read_file(Path("a.png"), ReadOptions()).warning_messages[0]


READ_ALL_SCRIPT = """
import sys
from pathlib import Path
from snn_torch.io import boxes, contents, files, gdal
for name in sys.argv[1:]:
    try:
        raster = files.read_file(Path(name), contents.ReadOptions())
        raster.read(boxes.get_full_box(raster.shape))
    except ValueError:
        print(name)
for path in map(Path, ["aux.tif", "tag.tif", "overview.tif"]):
    with gdal.open_dataset(path, gdal.list_tiff_sidecars(path)) as dataset:
        dataset.read(1, out_shape=(4, 5))  # makes GDAL search for overviews
"""


def test_reading_opens_no_url_that_a_file_names(bands, recording_server):
    url, requests = recording_server
    source = f"/vsicurl/{url}/x.tif"
    vrt = (
        '<VRTDataset rasterXSize="50" rasterYSize="40"><Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
        f"<VRTRasterBand><SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource></VRTRasterBand>"
        "</VRTDataset>"
    )
    overview = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{source}</MDI></Metadata>'
    for name in ("overview", "mask", "aux", "crs_url", "grid", "datum"):
        write_scene(bands, f"{name}.tif", nodata=0, crs="EPSG:26715" if name == "datum" else UTM["crs"])
    for name in ("vrt.tif", "mask.tif.msk", "overview.tif.ovr", "overview.aux"):
        Path(name).write_text(vrt)
    Image.fromarray(bands[0]).save("photo.png")
    grid_crs = f"<SRS>+proj=utm +zone=33 +ellps=bessel +nadgrids={url}/grid.tif</SRS>"
    sidecars = {"aux.tif": overview, "photo.png": overview, "crs_url.tif": f"<SRS>{url}</SRS>", "grid.tif": grid_crs}
    for name, content in sidecars.items():
        Path(f"{name}.aux.xml").write_text(f"<PAMDataset>{content}</PAMDataset>")
    item = f'<GDALMetadata><Item name="OVERVIEW_FILE" domain="OVERVIEWS">{source}</Item></GDALMetadata>'
    tifffile.imwrite("tag.tif", bands, photometric="minisblack", extratags=[(42112, "s", 0, item, False)])
    # A new process, because GDAL holds the GIL in some requests, and PROJ reads its environment once.
    environment = os.environ | {
        "PROJ_NETWORK": "ON",
        "PROJ_NETWORK_ENDPOINT": url,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", READ_ALL_SCRIPT, "photo.png", *sorted(Path().glob("*.tif"))]
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=True, timeout=120)
    assert not requests
    assert result.stdout.split() == ["crs_url.tif", "grid.tif", "mask.tif", "vrt.tif"]


def test_a_mask_cannot_name_another_local_file(bands):
    write_scene(bands)
    write_scene(np.uint8(255 * VALID[None]), "other.tif")
    source = f"<SimpleSource><SourceFilename>{Path('other.tif').absolute()}</SourceFilename></SimpleSource>"
    Path("a.tif.msk").write_text(
        '<VRTDataset rasterXSize="50" rasterYSize="40"><Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
        f"<VRTRasterBand>{source}</VRTRasterBand></VRTDataset>"
    )
    with pytest.raises(ValueError, match=r"a\.tif\.msk"):
        read_scene()


@pytest.mark.parametrize("crs", ["+proj=utm +zone=33 +ellps=bessel +nadgrids=./grid.gsb", "+init=.&#47;definitions:1"])
def test_a_crs_cannot_name_another_local_file(bands, crs):
    write_scene(bands)
    Path("a.tif.aux.xml").write_text(f"<PAMDataset><SRS>{crs}</SRS></PAMDataset>")
    with pytest.raises(ValueError, match="its CRS names another file"):
        read_scene()

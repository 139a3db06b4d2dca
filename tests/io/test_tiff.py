import zlib
from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import Image

from snn_torch.io import files
from snn_torch.io.boxes import get_full_box, to_slices
from snn_torch.io.contents import ReadOptions


@pytest.fixture
def read_tiff(tmp_path):
    """A function that writes `data` as a TIFF, unless it is None, and returns the raster, values and mask."""

    def write_and_read(data, options=None, **write_options):
        if data is not None:
            tifffile.imwrite(tmp_path / "a.tif", data, **write_options)
        raster = files.read_file(tmp_path / "a.tif", ReadOptions(**options or {}))
        return raster, *raster.read(get_full_box(raster.shape))

    return write_and_read


@pytest.mark.parametrize(
    "write_options",
    [
        {},
        {"byteorder": ">"},
        {"compression": "lzw", "rowsperstrip": 7, "predictor": True},
        {"compression": "zlib", "tile": (16, 32), "bigtiff": True},
        {"compression": "zstd", "planarconfig": "separate", "tile": (32, 16)},
        {"planarconfig": "separate"},
    ],
)
def test_boxes_are_read_from_every_encoding(read_tiff, rng, write_options):
    pixels = rng.integers(0, 2**16, (2, 45, 70, 3), np.uint16)
    stored = np.moveaxis(pixels, -1, 1) if "planarconfig" in write_options else pixels
    raster, values, mask = read_tiff(stored, photometric="rgb", **write_options)
    assert (raster.names, raster.white, mask) == (["red", "green", "blue"], 65535, None)
    assert np.array_equal(values, pixels)
    box = (range(1, 2), range(13, 45), range(31, 66))
    assert np.array_equal(raster.read(box)[0], pixels[to_slices(box)])


@pytest.mark.parametrize(
    ("shape", "write_options", "options", "axes", "band_count"),
    [
        ((3, 20, 30), {"imagej": True, "metadata": {"axes": "ZYX"}}, {}, "ZYX", 1),
        ((3, 20, 30), {"imagej": True, "metadata": {"axes": "CYX"}}, {}, "YX", 3),
        ((3, 20, 30), {"photometric": "minisblack", "metadata": None}, {}, "IYX", 1),
        ((3, 20, 30), {"photometric": "minisblack"}, {"axes": "CYX"}, "YX", 3),
        ((20, 30, 7), {"photometric": "minisblack", "planarconfig": "contig"}, {}, "YX", 7),
        ((20, 30, 7), {"compression": "zlib"}, {"axes": "YXC"}, "YX", 7),
        ((2, 5, 3, 20, 30), {"ome": True, "photometric": "minisblack", "metadata": {"axes": "TCZYX"}}, {}, "TZYX", 5),
        ((1, 5, 1, 30), {"compression": "zlib", "metadata": {"axes": "TZYX"}}, {}, "TZYX", 1),
    ],
)
def test_axes_follow_the_metadata_or_the_axes_option(read_tiff, rng, shape, write_options, options, axes, band_count):
    data = rng.random(shape, np.float32)
    raster, values, _ = read_tiff(data, options, **write_options)
    assert (raster.axes, len(raster.names)) == (axes, band_count)
    assert np.array_equal(values, np.moveaxis(data, shape.index(band_count), -1) if band_count > 1 else data[..., None])


def test_a_palette_is_converted_to_rgb_but_a_display_lookup_table_is_not(read_tiff, rng):
    index, palette = rng.integers(0, 256, (20, 30), np.uint8), rng.integers(0, 256, (3, 256), np.uint16)
    assert np.array_equal(read_tiff(index, colormap=palette * 257)[1], palette.T[index])
    assert np.array_equal(read_tiff(None, {"is_mask": True})[1][..., 0], index)
    green = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    assert np.array_equal(read_tiff(index, colormap=green, imagej=True)[1][..., 0], index)


def test_cmyk_bilevel_and_jpeg_pages_are_decoded(read_tiff, photo):
    cmyk = np.array([[[0, 0, 0, 0], [255, 0, 255, 0], [0, 0, 0, 255], [0, 0, 0, 51]]], np.uint8)
    assert read_tiff(cmyk, photometric="separated")[1].tolist() == [[[255] * 3, [0, 255, 0], [0] * 3, [204] * 3]]
    bits = photo[..., 0] > 99
    assert np.array_equal(read_tiff(bits, compression="packbits", photometric="minisblack")[1][..., 0], bits)
    raster, values, _ = read_tiff(photo, compression="jpeg", tile=(64, 64))
    assert raster.white == 255
    assert np.abs(values - photo.astype(int)).mean() < 6


def test_alpha_is_a_mask_unless_it_is_selected(read_tiff, rng):
    pixels = rng.integers(0, 3, (20, 30, 4), np.uint8)
    raster, values, mask = read_tiff(pixels, photometric="rgb")
    assert np.array_equal(values, pixels[..., :3])
    assert np.array_equal(mask, pixels[..., 3] > 0)
    assert "marked as alpha" in raster.notes[-1]
    _, values, mask = read_tiff(None, {"bands": ["1-4"]})
    assert np.array_equal(values, pixels)
    assert mask is None


def test_series_of_one_format_are_positions_and_others_are_reported(read_tiff, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as tiff:
        for value, side in enumerate([20, 20, 8]):
            tiff.write(np.full((5, side, 30), value, np.uint8), metadata={"axes": "TYX"})
    raster, values, _ = read_tiff(None)
    assert "left out series 3 (5, 8, 30)" in raster.warning_messages[0]
    assert (raster.axes, values[:, 0, 0, 0, 0].tolist()) == ("PTYX", [0, 1])
    assert read_tiff(None, {"series": "3"})[0].shape == (5, 8, 30)


def test_planes_in_other_files_are_not_read_and_missing_planes_are_masked(read_tiff, tmp_path):
    tifffile.imwrite(tmp_path / "b.tif", np.full((20, 30), 2, np.uint8))
    xml = (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:1">'
        '<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="30" SizeY="20" SizeC="1" SizeZ="1" SizeT="2">'
        '<TiffData FirstT="0" PlaneCount="1"><UUID FileName="a.tif">urn:uuid:1</UUID></TiffData>'
        '<TiffData FirstT="1" PlaneCount="1"><UUID FileName="b.tif">urn:uuid:2</UUID></TiffData></Pixels></Image></OME>'
    )
    raster, values, _ = read_tiff(np.ones((20, 30), np.uint8), description=xml, metadata=None)
    assert (values == 1).all()
    assert "other files" in raster.warning_messages[0]
    incomplete_xml = xml[: xml.rindex("<TiffData")] + xml[xml.index("</Pixels>") :]
    raster, _, mask = read_tiff(np.ones((20, 30), np.uint8), description=incomplete_xml, metadata=None)
    assert raster.warning_messages == ["1 of its planes are missing, and get 0"]
    assert mask.mean((1, 2)).tolist() == [1, 0]


@pytest.mark.parametrize(
    "write_options", [{}, {"metadata": None}, {"compression": "zlib"}, {"imagej": True}, {"ome": True}]
)
@pytest.mark.parametrize("kept_fraction", [0.001, 0.5])
def test_a_truncated_stack_is_rejected(read_tiff, tmp_path, rng, write_options, kept_fraction):
    read_tiff(rng.integers(0, 255, (6, 40, 50), np.uint8), **write_options)
    content = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(ValueError, match="damaged"):
        read_tiff(None)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 2**20, "ImageLength": 2**20}, "has 1 strips or tiles; expected 52,429"),
        ({"ImageWidth": 2**17, "ImageLength": 2**17, "RowsPerStrip": 2**17}, "16.0 GiB, which is past the limit of 2"),
        ({"SamplesPerPixel": 20_000}, "20,000 bands, which is past the limit of 16,384"),
    ],
)
def test_a_header_above_a_limit_is_rejected(read_tiff, tmp_path, tags, message):
    read_tiff(np.zeros((20, 30), np.uint8), compression="zlib", metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    with pytest.raises(ValueError, match=message):
        files.read_file(tmp_path / "a.tif", ReadOptions())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "add axes=YXC"),
        ({"axes": "YX"}, "a letter for each axis"),
        ({"axes": "YXC", "bands": ["8"]}, "no band '8'"),
    ],
)
def test_invalid_axes_and_bands_raise_specific_errors(read_tiff, options, message):
    with pytest.raises(ValueError, match=message):
        read_tiff(np.zeros((20, 30, 7), np.uint8), options)


@pytest.mark.parametrize("layout", [{"tile": (64, 64)}, {"rowsperstrip": 16}])
@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_band_interleaved_rgb_jpeg_is_decoded(tmp_path, read_tiff, photo, layout):
    rasterio = pytest.importorskip("rasterio")
    blocks = {"tiled": True, "blockxsize": 64, "blockysize": 64} if "tile" in layout else {"blockysize": 16}
    options = {"compress": "jpeg", "interleave": "band", "photometric": "rgb", "dtype": "uint8"} | blocks
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", *photo.shape[1::-1], 3, **options) as dataset:
        dataset.write(np.moveaxis(photo, 2, 0))
    raster, values, _ = read_tiff(None)
    assert (raster.names, raster.white) == (["red", "green", "blue"], 255)
    assert np.abs(values - photo.astype(int)).mean() < 6


@pytest.mark.parametrize(("dtype", "bit_count"), [(bool, 1), (np.uint8, 4), (np.uint8, 8)])
def test_min_is_white_is_read_as_a_viewer_shows_it(tmp_path, read_tiff, rng, dtype, bit_count):
    stored = rng.integers(0, 2**bit_count, (20, 32)).astype(dtype)
    values = read_tiff(stored, photometric="miniswhite", bitspersample=bit_count)[1][..., 0]
    with Image.open(tmp_path / "a.tif") as image:
        assert np.array_equal(values * (255 // (2**bit_count - 1)), image.convert("L"))
    assert np.array_equal(read_tiff(None, {"is_mask": True})[1][..., 0], stored)


def test_min_is_white_inverts_16_bits_but_not_alpha(read_tiff):
    stored = np.array([[[0, 9], [65_000, 0]]], np.uint16)
    _, values, mask = read_tiff(stored, photometric="miniswhite", extrasamples=["unassalpha"])
    assert (values.tolist(), mask.tolist()) == ([[[65_535], [535]]], [[True, False]])


@pytest.mark.parametrize("shape", [(20, 30), (10, 15), (80, 120), (33, 17), (20, 60)])
@pytest.mark.parametrize("first_options", [{}, {"metadata": None}, {"ome": True}, {"imagej": True}])
def test_a_page_of_another_size_is_reported_and_can_be_selected(tmp_path, read_tiff, shape, first_options):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((40, 60), np.uint8), **first_options)
    tifffile.imwrite(tmp_path / "a.tif", np.full(shape, 2, np.uint8), append="force", metadata=None)
    raster, values, _ = read_tiff(None)
    assert np.array_equal(values, np.ones((40, 60, 1)))
    assert f"left out series 2 {shape}" in raster.warning_messages[0]
    assert np.array_equal(read_tiff(None, {"series": "2"})[1], np.full((*shape, 1), 2))


@pytest.mark.parametrize("other_size_index", [1, 4, 11])
@pytest.mark.parametrize("shape", [(20, 30), (60, 40), (20, 60)])
def test_one_page_of_another_size_in_a_long_stack_is_reported(tmp_path, read_tiff, other_size_index, shape):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for index in range(12):
            tiff.write(np.full(shape if index == other_size_index else (40, 60), index, np.uint8), metadata=None)
    raster, values, _ = read_tiff(None)
    assert values[:, 0, 0, 0].tolist() == [index for index in range(12) if index != other_size_index]
    assert f"left out series 2 {shape}" in raster.warning_messages[0]


def test_an_imagej_plane_with_an_appended_page_keeps_its_calibration(tmp_path, read_tiff):
    read_tiff(np.ones((40, 60), np.uint8), imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    tifffile.imwrite(tmp_path / "a.tif", np.ones((33, 17), np.uint8), append="force", metadata=None)
    assert read_tiff(None)[0].pixel_size == ("µm²", 0.25)


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}])
@pytest.mark.parametrize("other_dtype", [np.uint8, np.int16])
def test_one_rgb_page_of_another_type_in_a_long_stack_is_reported(tmp_path, read_tiff, other_dtype, options):
    with tifffile.TiffWriter(tmp_path / "a.tif", **options) as tiff:
        for index in range(12):
            page = np.full((20, 30, 3), index, other_dtype if index == 4 else np.uint16)
            tiff.write(page, photometric="rgb", metadata=None)
    raster, values, _ = read_tiff(None)
    assert values[:, 0, 0, 0].tolist() == [index for index in range(12) if index != 4]
    assert "left out series 2" in raster.warning_messages[0]


@pytest.mark.parametrize("page_shape", [(20, 30), (20, 30, 3)])
def test_a_uniform_stack_is_opened_without_parsing_every_page(tmp_path, read_tiff, page_shape):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for index in range(100):
            tiff.write(np.full(page_shape, index, np.uint8), metadata=None)
    with mock.patch.object(tifffile.TiffPage, "__init__", autospec=True, side_effect=tifffile.TiffPage.__init__) as spy:
        values = read_tiff(None)[1]
    assert values[:, 0, 0, 0].tolist() == list(range(100))
    assert spy.call_count < 10


def test_a_page_marked_as_an_overview_is_skipped(tmp_path, read_tiff):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(np.ones((40, 60), np.uint8), metadata=None)
        tiff.write(np.ones((20, 30), np.uint8), metadata=None, subfiletype=1)
    raster = read_tiff(None)[0]
    assert (raster.shape, raster.warning_messages) == ((40, 60), [])


@pytest.mark.parametrize("missing_bytes", [1, 16, 128])
def test_a_truncated_tile_is_rejected(tmp_path, read_tiff, missing_bytes):
    tiles = [zlib.compress(bytes([7] * size)) for size in (256, 256 - missing_bytes)]
    tifffile.imwrite(tmp_path / "a.tif", iter(tiles), shape=(16, 32), dtype="uint8", tile=(16, 16), compression="zlib")
    with pytest.raises(ValueError, match="damaged"):
        read_tiff(None)

"""Photo formats, with pixels as viewers show them."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from snn_torch.io import array, gdal, geo
from snn_torch.io.boxes import Canvas, to_slices
from snn_torch.io.checks import InvalidInputError, wrap_decoder_errors
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.raster import Pixels, Raster, Writer, create_raster

_FORMATS = ["LENIENT_JPEG", "PNG", "BMP", "GIF", "WEBP"]
_STRIP_PIXELS = 1 << 19
_CACHED_BLOCK_COUNT = 8  # Pillow's memory blocks, of up to 16 MB each
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _LenientJpegFile(JpegImagePlugin.JpegImageFile):
    """Pillow rejects a JPEG for some malformed EXIF data, which viewers ignore."""

    def _read_dpi_from_exif(self) -> None:
        with suppress(Exception):
            self.getexif()  # it is parsed only once; the resolution is never used


Image.register_open("LENIENT_JPEG", _LenientJpegFile, lambda prefix: prefix.startswith(b"\xff\xd8\xff"))


def read_photo(path: Path, options: ReadOptions) -> Raster:
    sidecars = gdal.list_sidecars(path)
    with path.open("rb") as file, wrap_decoder_errors("a whole image"):
        try:
            with Image.open(file, formats=_FORMATS) as image:
                frame_count = getattr(image, "n_frames", 1)
                is_16_bit = image.format == "PNG" and ";16" in str(image.tile[0].args)
                metadata, masks, warning_messages = _read_sidecars(path, sidecars, str(image.format), options)
                if masks is not None or (metadata and metadata.profile):
                    image.getexif().pop(ExifTags.Base.Orientation, None)  # sidecars refer to the stored rows
                pixels = _decode_16_bit_png(image, path) if is_16_bit else convert_to_8_bit(image)
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise InvalidInputError(
                f"past the limit of {limit:,} pixels for a photo: save it as a tiled TIFF"
            ) from error
        except Image.UnidentifiedImageError as error:
            raise InvalidInputError("damaged, or not a JPEG, PNG, BMP, GIF or WebP image") from error
    raster = create_photo_raster(pixels)
    if frame_count > 1:
        raster.notes.append(f"the first of {frame_count} frames")
    raster.warning_messages, raster.sidecar_paths = warning_messages, list(sidecars)
    if masks is not None:
        raster = _add_masks(raster, masks)
    if metadata and metadata.profile:
        raster.is_georeferenced, raster.georeference, raster.pixel_size = (
            True,
            metadata.georeference,
            metadata.pixel_size,
        )
        output_sidecars = geo.create_sidecars(metadata.profile)
        for kind in ("labels", "confidence"):  # the PNG outputs
            raster.writers[kind] = raster.writers[kind]._replace(sidecars=output_sidecars)
    return raster


def _read_sidecars(
    path: Path, sidecars: gdal.Sidecars, driver: str, options: ReadOptions
) -> tuple[geo.GeoMetadata | None, Array | None, list[str]]:
    """GDAL's metadata and masks, and warning messages."""
    if (sidecar := next(filter(Path.is_file, sidecars), None)) is None:
        return None, None, []
    if not find_spec("rasterio"):  # unlike a GeoTIFF, a photo is complete without it
        return None, None, [f'{sidecar.name} is ignored: in a clone of snn_torch, run pip install ".[geo]"']
    with gdal.open_dataset(path, sidecars, driver) as dataset:
        masks = gdal.read_masks(dataset, list(dataset.indexes), None, use_nodata=options.nodata is None)
        return geo.read_metadata(dataset), masks, []


def _add_masks(raster: Raster, masks: Array) -> Raster:
    invalid = np.moveaxis(masks, 0, -1) == 0
    if len(masks) != len(raster.names):  # one mask for all bands, or for a palette's indices
        invalid = invalid.any(-1, keepdims=True).repeat(len(raster.names), -1)

    def read_masked(box: Box) -> Pixels:
        return np.ma.masked_array(raster.read(box)[0], invalid[to_slices(box)]), None

    return replace(raster, read=read_masked)


@contextmanager
def reuse_pillow_memory() -> Iterator[None]:
    """Make Pillow cache freed memory. Page faults otherwise take a third of the time to decode a large photo."""
    previous_count = Image.core.get_blocks_max()
    Image.core.set_blocks_max(max(previous_count, _CACHED_BLOCK_COUNT))
    try:
        yield
    finally:
        Image.core.set_blocks_max(previous_count)


def create_photo_raster(pixels: Array) -> Raster:
    """`pixels` has grey or RGB on its last axis, with or without alpha."""
    raster = create_raster(lambda box: pixels[to_slices(box)], "YXC", pixels.shape, pixels.dtype)
    raster.names = ["red", "green", "blue"] if pixels.shape[2] >= 3 else ["grey"]
    if pixels.shape[2] > len(raster.names):
        raster.alpha_band = len(raster.names)
        raster.names.append("alpha")
    raster.is_photo, raster.white = True, np.iinfo(pixels.dtype).max
    raster.writers = {
        "labels": Writer(".png", _write_labels, is_streaming=False),
        "memberships": array.NPY_WRITER,
        "confidence": Writer(".png", _write_confidence, is_streaming=False),
    }
    return raster


def save_labels(file: BinaryIO, labels: Array, colours: Array) -> None:
    if len(colours) > 256:
        Image.fromarray(labels.astype(np.uint16, copy=False)).save(file, "PNG")
        return
    image = Image.fromarray(labels.astype(np.uint8, copy=False))
    image.putpalette(colours.tobytes())
    image.save(file, "PNG", transparency=0, bits=8, compress_type=zlib.Z_RLE)  # labels are long runs


def _write_labels(file: BinaryIO, canvas: Canvas, colours: Array) -> None:
    save_labels(file, canvas.read_box(), colours)


def _write_confidence(file: BinaryIO, canvas: Canvas, colours: Array) -> None:
    Image.fromarray((canvas.read_box() * 255 + 0.5).astype(np.uint8)).save(file, "PNG", compress_level=1)


def convert_to_8_bit(image: Image.Image) -> Array:
    """Upright grey or RGB, with alpha if it has any."""
    image = _apply_orientation(image, image.getexif())
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    width, height = image.size
    row_count = 1 + _STRIP_PIXELS // width
    pixels = np.empty((height, width, len(mode)), np.uint8)
    # Pillow copies pixels twice to export them. For a whole photo, that takes longer than decoding; strips are faster.
    for top in range(0, height, row_count):
        strip = image if row_count >= height else image.crop((0, top, width, min(top + row_count, height)))
        pixels[top : top + row_count] = np.atleast_3d(np.asarray(strip if strip.mode == mode else strip.convert(mode)))
    return pixels


def _decode_16_bit_png(image: Image.Image, path: Path) -> Array:
    """Pillow would reduce colour to 8 bits."""
    import imagecodecs

    bands = np.moveaxis(np.atleast_3d(imagecodecs.png_decode(path.read_bytes())), 2, 0)
    return np.dstack([np.asarray(_apply_orientation(Image.fromarray(band), image.getexif())) for band in bands])


def _apply_orientation(image: Image.Image, exif: Image.Exif) -> Image.Image:
    """`ImageOps.exif_transpose` also serialises the EXIF data again, which fails on any malformed tag."""
    transposition = _TRANSPOSITIONS.get(exif.get(ExifTags.Base.Orientation, 1))
    return image if transposition is None else image.transpose(transposition)

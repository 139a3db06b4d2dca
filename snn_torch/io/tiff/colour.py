"""Interprets a TIFF's samples as palette indices, CMYK, RGB, inverted grey, alpha or plain bands."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from snn_torch.io.contents import Array, Box
from snn_torch.io.raster import Pixels, Raster, intersect_masks, split_masked_array

_RGB = ["red", "green", "blue"]
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)  # these decode interleaved YCbCr to RGB
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def interpret_samples(raster: Raster, page: Any, is_mask: bool, gdal_colours: list[str] | None) -> Raster:
    """`gdal_colours` are the bands' colour interpretations, if GDAL decodes the pixels."""
    photometric, alpha, sample_count = _describe_samples(page, gdal_colours)
    band_count = len(raster.names)
    is_plain_image = not (
        is_mask or raster.is_georeferenced or page.parent.is_imagej
    )  # ImageJ inverts only its display
    if photometric == PHOTOMETRIC.MINISWHITE and is_plain_image:
        raster = _invert_grey(raster, page.bitspersample, alpha if band_count == sample_count else None)
    if band_count != sample_count:  # channels in separate pages, or axes that the user has given
        return raster
    raster = replace(raster, alpha_band=alpha)
    max_value = 2**page.bitspersample - 1 if page.dtype.kind == "u" else None
    if photometric == PHOTOMETRIC.PALETTE and not is_mask and not _has_display_palette(page):
        table = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        raster, max_value = _convert_to_rgb(raster, 1, lambda index: np.take(table, index[..., 0], 0)), 255
    elif photometric == PHOTOMETRIC.SEPARATED and max_value and band_count - len(page.extrasamples) == 4:
        raster = _convert_to_rgb(raster, 4, lambda cmyk: _convert_cmyk(cmyk, max_value))
    elif photometric != PHOTOMETRIC.RGB:
        return raster
    if len(raster.names) - (alpha is not None) != 3:
        return raster
    names = list(_RGB) if alpha is None else [*_RGB, "alpha"]
    return replace(raster, names=names, white=None if raster.is_georeferenced else max_value)


def _describe_samples(page: Any, gdal_colours: list[str] | None) -> tuple[int, int | None, int]:
    """The photometric interpretation of the decoded samples, the index of alpha, and their number."""
    if gdal_colours is None:
        extra_samples = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
        alpha = next((index for index, kind in extra_samples if kind in _ALPHA_SAMPLES), None)
        is_interleaved_jpeg = page.compression in _JPEG_COMPRESSIONS and page.planarconfig == PLANARCONFIG.CONTIG
        is_converted = page.photometric == PHOTOMETRIC.YCBCR and is_interleaved_jpeg
    else:
        alpha = gdal_colours.index("alpha") if "alpha" in gdal_colours[1:] else None
        is_converted = page.photometric != PHOTOMETRIC.MINISBLACK and gdal_colours[:3] == _RGB
    sample_count = len(gdal_colours) if gdal_colours else page.samplesperpixel
    return PHOTOMETRIC.RGB if is_converted else page.photometric, alpha, sample_count


def _has_display_palette(page: Any) -> bool:
    """Microscopy files store intensities with a smooth look-up table, which only affects their display."""
    is_microscopy = page.parent.is_imagej or page.parent.is_ome
    return is_microscopy and np.abs(np.diff(page.colormap.astype(int))).mean() < 2**16 / 32


def _invert_grey(raster: Raster, bit_count: int, alpha: int | None) -> Raster:
    def read_inverted(box: Box) -> Pixels:
        values, mask = raster.read(box)
        if values.dtype.kind in "bi":
            inverted = ~values
        else:
            inverted = (1 if values.dtype.kind == "f" else 2**bit_count - 1) - values
        if alpha is not None:
            inverted[..., alpha] = values[..., alpha]
        return inverted, mask

    return replace(raster, read=read_inverted)


def _convert_cmyk(cmyk: Array, max_value: int) -> Array:
    complement = max_value - cmyk.astype(np.uint64)
    return (complement[..., :3] * complement[..., 3:] // max_value).astype(cmyk.dtype)


def _convert_to_rgb(raster: Raster, band_count: int, convert: Callable[[Array], Array]) -> Raster:
    """Replace the first `band_count` bands by RGB."""

    def read_converted(box: Box) -> Pixels:
        values, mask = split_masked_array(raster.read(box)[0], range(band_count))
        mask = intersect_masks(mask, None if raster.nodata is None else values[..., 0] != raster.nodata)
        return np.concatenate([convert(values[..., :band_count]), values[..., band_count:]], -1), mask

    alpha = None if raster.alpha_band is None else raster.alpha_band + 3 - band_count
    names, pixel_bytes = _RGB + raster.names[band_count:], 8 * raster.pixel_bytes
    return replace(raster, read=read_converted, names=names, pixel_bytes=pixel_bytes, alpha_band=alpha, nodata=None)

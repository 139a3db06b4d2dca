"""Reads boxes of a georeferenced TIFF series, with GDAL's values and masks."""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io import gdal
from snn_torch.io.boxes import get_box_shape, stack_arrays
from snn_torch.io.checks import wrap_decoder_errors
from snn_torch.io.contents import Array, Box
from snn_torch.io.geo import GeoMetadata
from snn_torch.io.tiff.pages import PageLayout


def create_page_opener(path: Path, page: Any, sidecars: gdal.Sidecars) -> Callable[..., Any]:
    """GDAL reads a file's first page, so it gets a header that points at `page`."""
    tiff = page.parent
    header = struct.pack(f"{tiff.byteorder}2sH", b"II" if tiff.byteorder == "<" else b"MM", tiff.tiff.version)
    if tiff.is_bigtiff:
        header += struct.pack(f"{tiff.byteorder}HH", 8, 0)
    header += struct.pack(tiff.tiff.offsetformat, page.offset)
    has_first_shape = page.shape == tiff.pages.first.shape  # sidecars describe the first page
    return partial(gdal.open_dataset, path, sidecars if has_first_shape else {}, header=header)


def is_supported(series: Any) -> bool:
    """GDAL reads no volume within one page, and needs a directory in the file for each page."""
    return series.keyframe.imagedepth == 1 and not series.is_truncated and all(page is not None for page in series)


class GdalReader:
    """Opens the file for each box, so that no handle or cached block is kept or shared between threads or forks."""

    missing_page_count = 0

    def __init__(self, path: Path, series: Any, metadata: GeoMetadata, sidecars: gdal.Sidecars, use_nodata: bool):
        self._layout, self._use_nodata = PageLayout(path, series), use_nodata
        # Pixels need the no-data value in an `.aux.xml`, but not the CRS in the tags.
        self._openers = [partial(create_page_opener(path, page, sidecars), georef_sources="PAM") for page in series]
        self._band_axis = 0 if series.keyframe.shaped[0] > 1 else 4
        self.is_striped = not series.keyframe.is_tiled
        self.dtype = series.dtype if series.dtype.kind == "c" else np.dtype(metadata.dtype)
        shape = list(series.shape)
        if (axis := self._layout.series_axes[self._band_axis]) is not None:
            shape[axis] = len(metadata.band_names)  # GDAL converts some colour spaces to RGBA
        self.shape = tuple(shape)

    def __call__(self, box: Box) -> Array:
        """A masked array, if GDAL masks any value in `box`."""
        page_indices, page_box = self._layout.locate_box(box)
        band_numbers, rows, columns = [band + 1 for band in page_box[self._band_axis]], page_box[2], page_box[3]
        blocks = []
        for page_index in page_indices:
            with wrap_decoder_errors("a TIFF"), self._openers[page_index]() as dataset:
                blocks.append(gdal.read_window(dataset, band_numbers, rows, columns, self._use_nodata, self.dtype))
        result = stack_arrays(blocks)  # [pages, rows, columns, bands]
        return (result.transpose(0, 3, 1, 2) if self._band_axis == 0 else result).reshape(get_box_shape(box))

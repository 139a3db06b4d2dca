"""Reads boxes of a TIFF series with tifffile, decoding only the segments (tiles or strips) that they intersect."""

from copy import copy
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG

from snn_torch.io.boxes import get_box_shape, paste_block, to_slices
from snn_torch.io.contents import Array, Box
from snn_torch.io.tiff.errors import raise_on_damage
from snn_torch.io.tiff.pages import PageLayout, check_file_size

_CACHE_BYTES = 1 << 25  # of decoded tiles or strips, which neighbouring windows may share


class SegmentReader:
    """Keeps only offsets and the decoder, so it holds no file open and any thread may call it."""

    def __init__(self, path: Path, series: Any) -> None:
        self.path, self.shape, self.dtype = path, tuple(series.shape), series.dtype
        self._data_offset = series.dataoffset
        self._stored_dtype = np.dtype(series.parent.byteorder + series.dtype.char)
        self.missing_page_count = 0
        self.is_striped = not series.keyframe.is_tiled and self._data_offset is None
        if self._data_offset is not None:
            check_file_size(path, self._data_offset + series.nbytes)
            return
        self._layout = PageLayout(path, series)
        self._pages = [None if page is None else (page.dataoffsets, page.databytecounts) for page in series]
        self.missing_page_count = self._pages.count(None)
        cache = lru_cache(max(1, _CACHE_BYTES // self._layout.segment_bytes))
        self._read_segment = cache(partial(_read_segment, path, _create_decoder(series.keyframe)))

    def __call__(self, box: Box) -> Array:
        """A masked array, if some of the series' pages are not in this file."""
        with raise_on_damage():
            if self._data_offset is not None:
                mapped = np.memmap(self.path, self._stored_dtype, "r", self._data_offset, self.shape)
                return mapped[to_slices(box)].astype(self.dtype, "C", subok=False)
            page_indices, page_box = self._layout.locate_box(box)
            pages = [self._pages[index] for index in page_indices]
            result = np.zeros((len(pages), *get_box_shape(page_box)), self.dtype)
            for page, target in zip(pages, result, strict=True):
                if page is not None:
                    self._read_page(target, page_box, *page)
        if self.missing_page_count:
            result = np.ma.masked_array(result, np.repeat([page is None for page in pages], result[0].size))
        return result.reshape(get_box_shape(box))

    def _read_page(self, target: Array, box: Box, offsets: tuple[int, ...], lengths: tuple[int, ...]) -> None:
        sides = self._layout.segment_shape
        spans = (range(span[0] // side, span[-1] // side + 1) for span, side in zip(box, sides, strict=True))
        for coordinates in product(*spans):
            index = int(np.ravel_multi_index(coordinates, self._layout.segment_counts))
            if offsets[index] and lengths[index]:  # a sparse file omits empty tiles
                block, origin = self._read_segment(index, offsets[index], lengths[index])
                paste_block(target, box, block[None], origin)


def _create_decoder(page: Any) -> Any:
    if page.planarconfig == PLANARCONFIG.SEPARATE and page.photometric == PHOTOMETRIC.RGB:
        page = copy(page)
        page.photometric = PHOTOMETRIC.MINISBLACK  # otherwise tifffile decodes each JPEG plane as three components
    return partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)


def _read_segment(path: Path, decode: Any, index: int, offset: int, length: int) -> tuple[Array, tuple[int, ...]]:
    with path.open("rb") as file:
        file.seek(offset)
        return decode(file.read(length), index)[:2]

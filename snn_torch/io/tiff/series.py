"""Selects the series of a TIFF to read."""

import struct
from typing import Any

import tifffile

from snn_torch.io.checks import InvalidInputError
from snn_torch.io.raster import format_names

# The codes of the tags that determine a page's role, shape, sample type and encoding.
_FORMAT_TAGS = {254, 256, 257, 258, 259, 262, 266, 277, 278, 284, 317, 322, 323, 338, 339, 32997, 32998}
_SUBIFDS_TAG = 330


def choose_series(tiff: Any, number: str | None) -> tuple[list[Any], list[str]]:
    """The series with this `number`, or else all that have the first one's format; and warning messages."""
    images = _list_images(tiff)
    if not images:
        raise InvalidInputError("damaged, or a TIFF with no image")
    if number is not None:
        if number not in map(str, range(1, len(images) + 1)):
            raise InvalidInputError(f"series must be a number from 1 to {len(images)}; got {number!r}")
        return [images[int(number) - 1]], []
    formats = [(series.shape, series.axes, series.dtype, series.keyframe.photometric) for series in images]
    selected, omitted = [], []
    for index, series in enumerate(images):
        if formats[index] == formats[0]:
            selected.append(series)
        elif not series.keyframe.is_reduced:
            omitted.append(f"{index + 1} {series.shape}")
    warning = f"left out series {format_names(omitted)}, unlike the first: choose one with series="
    return selected, [warning] if omitted else []


def _list_images(tiff: Any) -> list[Any]:
    """tifffile takes a page of half the size for an overview, and skips pages that the metadata does not list."""
    main_series = _parse_series(tiff)
    additional = [level for series in main_series for level in series.levels[1:] if not level.keyframe.is_subifd]
    if sum(map(len, main_series + additional)) < len(tiff.pages):
        offsets = {page.offset for series in main_series + additional for page in series if page is not None}
        additional += [tifffile.TiffPageSeries([page.aspage()]) for page in tiff.pages if page.offset not in offsets]
    additional = [series for series in additional if not series.keyframe.is_reduced]
    return [series for series in main_series + additional if not series.keyframe.is_mask]


def _parse_series(tiff: Any) -> list[Any]:
    """Where no metadata lists the pages, tifffile may assume that they all have one format. Verify that first."""
    is_imagej = tiff.is_imagej
    is_imagej_stack = is_imagej and tiff.imagej_metadata.get("images", 1) > 1
    has_page_list = tiff.is_shaped or tiff.is_ome or tiff.is_scanimage or is_imagej_stack
    tiff.is_uniform = not has_page_list and _has_uniform_pages(tiff)
    tiff.is_imagej = is_imagej and (has_page_list or tiff.is_uniform)
    series = list(tiff.series)  # tifffile caches this
    tiff.is_imagej = is_imagej
    return series


def _has_uniform_pages(tiff: Any) -> bool:
    """Compares raw tags: `TiffFile.is_uniform` checks only four pages, and parsing all is over ten times slower."""
    file, layout = tiff.filehandle, tiff.tiff
    offset, first_tags = tiff.pages.first.offset if tiff.pages else 0, None
    for _ in range(len(tiff.pages)):
        file.seek(offset)
        (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
        entries = struct.iter_unpack(layout.tagheaderformat, file.read(tag_count * layout.tagsize))
        (offset,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))
        tags = {}
        for code, _, count, value in entries:
            if code == _SUBIFDS_TAG:
                return False
            if code in _FORMAT_TAGS:
                if 2 * count > len(value):  # an offset to 16-bit values, one for each sample
                    file.seek(*struct.unpack(layout.offsetformat, value))
                    value = file.read(2 * count)
                tags[code] = value
        first_tags = first_tags or tags
        if tags != first_tags:
            return False
    return True

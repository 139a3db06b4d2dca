"""Reads a raster in windows of bounded size."""

import ctypes
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from snn_torch.io.boxes import get_box_shape, get_full_box, split_box
from snn_torch.io.checks import check_bytes
from snn_torch.io.contents import Array, Box, Contents
from snn_torch.io.prefetch import map_prefetched
from snn_torch.io.progress import create_progress_bar
from snn_torch.io.raster import Raster

WINDOW_BYTES = 1 << 27  # of a window's pixels with their results
_MIN_SIDE = 64


class Window(NamedTuple):
    """A box of one frame, and its pixels with a margin."""

    box: Box
    padded: Contents

    def crop_margin(self, values: Array) -> Array:
        spans = zip(self.box, self.padded.box, strict=True)
        return values[tuple(slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in spans)]

    @property
    def inner(self) -> Contents:
        mask = None if self.padded.mask is None else self.crop_margin(self.padded.mask)
        return replace(self.padded, values=self.crop_margin(self.padded.values), mask=mask, box=self.box)


def choose_window_shape(image_shape: list[int], pixel_bytes: int, margin: int, prefers_full_rows: bool) -> list[int]:
    """Reduce the longest side to a power of two until the window fits. This also aligns windows with tiles."""
    sides = list(image_shape)
    min_side = max(_MIN_SIDE, 1 << (2 * margin - 1).bit_length())  # a smaller window would be mostly margin

    def count_bytes() -> int:
        return pixel_bytes * math.prod(map(min, (side + 2 * margin for side in sides), image_shape))

    while count_bytes() > WINDOW_BYTES and (long_axes := [axis for axis, side in enumerate(sides) if side > min_side]):
        axis = max(long_axes, key=lambda axis: (not prefers_full_rows or axis < len(sides) - 1, sides[axis]))
        sides[axis] = 1 << (sides[axis] - 1).bit_length() - 1
    check_bytes(count_bytes(), "the smallest window", "use fewer bands or clusters, or less context")
    return sides


def read_windows(raster: Raster, description: str, result_bytes: int = 0, margin: int = 0) -> Iterator[Window]:
    """Frame by frame, prefetching the next window. `result_bytes` is the size of the caller's results per pixel."""
    image_shape = raster.select_spatial(raster.shape)
    # Windows for sampling ignore the file's tiles, so that every encoding of an image gives the same sample.
    prefers_full_rows = raster.is_striped or not result_bytes
    order = slice(None, None, -1 if raster.axes.startswith("XY") else 1)  # as in NIfTI, X is stored contiguously
    sides = choose_window_shape(image_shape[order], raster.pixel_bytes + result_bytes, margin, prefers_full_rows)[order]

    def read_window(location: tuple[tuple[int, ...], Box]) -> Window:
        frame, box = location
        spans = zip(box, image_shape, strict=True)
        padded = tuple(range(max(span.start - margin, 0), min(span.stop + margin, size)) for span, size in spans)
        return Window(box, raster.read_part(frame, padded))

    locations = product(raster.iterate_frames(), split_box(get_full_box(image_shape), sides))
    pixel_count = math.prod(raster.shape)
    if pixel_count == math.prod(sides):
        yield read_window(next(locations))
        return
    with create_progress_bar(description, "pixels" if raster.is_image else "rows", total=pixel_count) as bar:
        for window in map_prefetched(read_window, locations):
            yield window
            _release_free_memory()
            bar.update(math.prod(get_box_shape(window.box)))


def _release_free_memory() -> None:
    """glibc keeps the freed temporaries of a window that lie between small live arrays, so its heap would grow."""
    if sys.platform == "linux" and (trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim_heap(0)

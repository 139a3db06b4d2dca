"""Maps the axes of a TIFF series to its pages and their strips or tiles."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io.checks import InvalidInputError, check_bytes
from snn_torch.io.contents import Box


class PageLayout:
    """A page always has five axes: planar samples, depth, height, width and interleaved samples."""

    def __init__(self, path: Path, series: Any) -> None:
        page, self.shape = series.keyframe, tuple(series.shape)
        long_axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        # For each axis of a page, the axis of the series. Those that remain enumerate the pages.
        self.series_axes = [long_axes.pop() if size > 1 and long_axes else None for size in page.shaped[::-1]][::-1]
        if tuple(1 if axis is None else self.shape[axis] for axis in self.series_axes) != page.shaped:
            raise InvalidInputError(f"its pages do not match the shape {self.shape} in its metadata")
        self._outer_rank = long_axes[-1] + 1 if long_axes else 0
        if page.is_tiled:
            sides = (page.tiledepth, page.tilelength, page.tilewidth)
        else:
            sides = (1, min(page.rowsperstrip, page.imagelength), page.imagewidth)
        self.segment_shape = (1, *sides, page.shaped[-1])
        self.segment_counts = [-(-size // side) for size, side in zip(page.shaped, self.segment_shape, strict=True)]
        self.segment_bytes = math.prod(self.segment_shape) * series.dtype.itemsize
        check_bytes(self.segment_bytes, "one of its strips or tiles", "save it as a tiled TIFF")
        check_file_size(path, max(self._find_data_end(page) for page in series if page is not None))

    def locate_box(self, box: Box) -> tuple[list[int], Box]:
        """The indices of the pages that `box` intersects, and the box within each page."""
        outer_shape = self.shape[: self._outer_rank]
        indices = [int(np.ravel_multi_index(index, outer_shape)) for index in product(*box[: self._outer_rank])]
        return indices, tuple(range(1) if axis is None else box[axis] for axis in self.series_axes)

    def _find_data_end(self, page: Any) -> int:
        offsets, lengths = page.dataoffsets, page.databytecounts
        count, expected_count = min(len(offsets), len(lengths)), math.prod(self.segment_counts)
        if count < expected_count:
            raise InvalidInputError(f"damaged: a page has {count:,} strips or tiles; expected {expected_count:,}")
        return max(map(sum, zip(offsets, lengths, strict=False)))


def check_file_size(path: Path, min_size: int) -> None:
    if min_size > (size := path.stat().st_size):
        raise InvalidInputError(f"damaged: it is cut short, at {size:,} of at least {min_size:,} bytes")

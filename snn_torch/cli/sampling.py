"""From files to a `Sampler`, with the first file's features and a preview image."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from snn_torch.io.boxes import get_box_shape, paste_block
from snn_torch.io.contents import Array, Contents, Features
from snn_torch.io.progress import create_progress_bar
from snn_torch.io.raster import Raster, format_names
from snn_torch.io.tables.source import TableSource
from snn_torch.io.tables.text import Block
from snn_torch.io.windows import read_windows
from snn_torch.sampling.masking import MaskedRows
from snn_torch.sampling.sampler import Sampler
from snn_torch.shapes import Patterns

MAX_PREVIEW_VALUES = 1 << 22  # a larger image is strided
_THUMBNAIL_SIZE = 640  # pixels on the longer side


class SampledData(NamedTuple):
    rows: Patterns
    classes: Array  # as text; empty strings where they are unknown
    preview: Contents  # the first file's features, with no rows or with a thumbnail of an image that has data


class FileSampler:
    """`create_sampler` gets the first part, because a fit's automatic options depend on it."""

    sampler: Sampler

    def __init__(self, create_sampler: Callable[[Contents], Sampler]) -> None:
        self._create_sampler = create_sampler
        self.features: Contents | None = None  # the first part, without its rows
        self._preview: Contents | None = None  # of the first image that has data
        self._is_filling_preview = False

    @property
    def row_count(self) -> int:
        return self.sampler.row_count if self.features else 0

    def get_sampled_data(self) -> SampledData:
        rows, classes = self.sampler.get_rows()
        features = self.features
        assert features is not None
        if self._preview is None:
            return SampledData(rows, classes, features)
        thumbnail = replace(_create_thumbnail(self._preview), names=features.names, has_names=features.has_names)
        return SampledData(rows, classes, thumbnail)

    def add_file(self, source: Raster | TableSource) -> int:
        """Returns the file's number of invalid rows. A file that fails part-way adds nothing."""
        snapshot = {name: copy(value) for name, value in vars(self).items()}
        previous_count = self.row_count
        parts = (
            (part for _, part in read_with_progress(source, "sampling"))
            if isinstance(source, TableSource)
            else (window.padded for window in read_windows(source, "sampling"))
        )
        try:
            for part in parts:
                self.add_part(source, part)
        except Exception:
            self.__dict__ = snapshot
            raise
        return count_rows(source) - (self.row_count - previous_count)

    def add_part(self, source: Raster | TableSource, part: Contents) -> None:
        if self.features is None:
            self.sampler = self._create_sampler(part)
            self.features = replace(part, values=part.values[:0].copy(), mask=None, classes=None)
        _check_same_features(self.features, part)
        shape = source.select_spatial(source.shape) if isinstance(source, Raster) else []
        self.sampler.add_part(MaskedRows(part.values, part.mask), part.classes, shape)
        if part.is_image and self.features.is_image:
            self._update_preview(part, shape)

    def _update_preview(self, part: Contents, shape: Sequence[int]) -> None:
        origin = [span.start for span in part.box]
        if not any(origin):  # a new image starts
            mask = _create_thumbnail(self._preview).mask if self._preview else None
            self._is_filling_preview = self._preview is None or (mask is not None and not mask.any())
            if self._is_filling_preview:
                self._preview = _allocate_preview(part, shape)
        if not self._is_filling_preview or (preview := self._preview) is None:
            return
        paste_block(preview.values, preview.box, part.values, origin)
        if part.mask is not None:
            if preview.mask is None:
                preview.mask = np.ones(get_box_shape(preview.box), bool)
            paste_block(preview.mask, preview.box, part.mask, origin)


def count_rows(source: Raster | TableSource) -> int:
    return source.row_count if isinstance(source, TableSource) else math.prod(source.shape)


def read_with_progress(
    table: TableSource, description: str, added_column_count: int = 0
) -> Iterator[tuple[Block, Contents]]:
    with create_progress_bar(description, "rows", total=table.row_count) as bar:
        for block, part in table.read_parts(added_column_count):
            yield block, part
            bar.update(len(block))


def _check_same_features(first: Features, other: Features) -> None:
    if len(first.names) != len(other.names):
        raise ValueError(f"it has {format_names(other.names)}, but the first file has {format_names(first.names)}")
    if first.white and other.white and first.white != other.white:
        raise ValueError("8-bit and 16-bit photos cannot share a model")


def _allocate_preview(part: Contents, shape: Sequence[int]) -> Contents:
    stride = 1
    while math.prod(math.ceil(size / stride) for size in shape) * len(part.names) > MAX_PREVIEW_VALUES:
        stride += 1
    box = tuple(range(0, size, stride) for size in shape)
    return replace(part, values=np.empty((*get_box_shape(box), len(part.names)), part.values.dtype), mask=None, box=box)


def _create_thumbnail(preview: Contents) -> Contents:
    """A strided view of an image, or of the middle slice of a volume."""
    sizes = dict(zip(preview.axes, preview.values.shape, strict=False))
    middle, stride = sizes.get("Z", 0) // 2, math.ceil(max(sizes["Y"], sizes["X"]) / _THUMBNAIL_SIZE)
    slices = [slice(middle, middle + 1) if axis == "Z" else slice(None, None, stride) for axis in preview.axes]
    index = tuple(middle if axis == "Z" else item for axis, item in zip(preview.axes, slices, strict=True))
    return replace(
        preview,
        values=preview.values[index],
        mask=None if preview.mask is None else preview.mask[index],
        axes=preview.axes.replace("Z", ""),
        box=tuple(span[item] for span, item in zip(preview.box, slices, strict=True)),
    )

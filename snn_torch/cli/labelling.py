"""Labelling of a whole file, one window or block of rows at a time."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from snn_torch.cli.sampling import read_with_progress
from snn_torch.editing import get_cluster_names
from snn_torch.io.boxes import Canvas, to_slices
from snn_torch.io.checks import check_bytes
from snn_torch.io.contents import Array, Box, Contents
from snn_torch.io.raster import Raster
from snn_torch.io.tables.source import TableSource
from snn_torch.io.tables.text import Block
from snn_torch.io.windows import choose_window_shape, read_windows
from snn_torch.model import Model
from snn_torch.nn.spatial_context import Context, Overlap
from snn_torch.predictor import Predictor
from snn_torch.sampling.masking import MaskedRows

PartCallback = Callable[[Contents], None]
_CHUNK_SIZE = 1 << 19
_MAX_COMPARED_CLUSTERS = 32
_MIN_MEAN_RUN_LENGTH = 64  # pixels


class _WindowLayout(NamedTuple):
    context: Context | None  # with its reach resolved for the whole raster
    margin: int
    result_bytes: int  # per pixel


def _compute_layout(model: Model, raster: Raster, kinds: Collection[str]) -> _WindowLayout:
    shape, context = tuple(raster.select_spatial(raster.shape)), model.context if raster.is_image else None
    reach, margin, cell_size = Overlap.from_context(context, shape)
    if 64 % cell_size:  # windows start at multiples of 64, so these cells would not align; their reach is large anyway
        margin = max(shape)
    membership_bytes = 4 * model.cluster_count if len(kinds) > 1 else 0
    return _WindowLayout(context and context._replace(reach=reach), margin, 8 + membership_bytes)


def is_single_window(source: Raster | TableSource, model: Model, kinds: Collection[str]) -> bool:
    if isinstance(source, TableSource):
        return False
    _, margin, result_bytes = _compute_layout(model, source, kinds)
    shape = choose_window_shape(source.select_spatial(source.shape), source.pixel_bytes + result_bytes, margin, False)
    return math.prod(shape) == math.prod(source.shape)


class LabelStatistics:
    """The sizes of a file's clusters, indexed by cluster number: label + 1, so that 0 means no cluster."""

    def __init__(self, cluster_count: int) -> None:
        self.sizes = np.zeros(cluster_count + 1, np.int64)
        self.measures = np.zeros(cluster_count + 1)  # areas or volumes; zero if the pixel size is unknown
        self.unassigned_count = 0  # rows that have data but no cluster, because they are silent or rejected

    def add_part(
        self, part: Contents, labels: Array, pixel_size: float | Callable[[range], Array] | None = None
    ) -> Array:
        """Count a part, and return its cluster numbers. A callable `pixel_size` gives a size for each image row."""
        numbers = np.add(labels, 1, dtype=np.min_scalar_type(len(self.sizes) - 1), casting="unsafe")
        self.add_numbers(numbers, part.axes, part.box, pixel_size)
        if self.sizes[0]:
            is_unlabelled = numbers == 0 if part.mask is None else (numbers == 0) & part.mask
            if is_unlabelled.any():
                rows = part.values[is_unlabelled]
                self.unassigned_count += MaskedRows(rows[None] if part.is_image else rows).valid_count
        return numbers

    def add_numbers(
        self, numbers: Array, axes: str, box: Box, pixel_size: float | Callable[[range], Array] | None
    ) -> None:
        """Add the cluster numbers of a spatial `box` to the sizes and measures."""
        bin_count, previous_sizes, flat_numbers = len(self.sizes), self.sizes, numbers.ravel("K")
        for start in range(0, len(flat_numbers), _CHUNK_SIZE):
            self.sizes = self.sizes + _count_labels(flat_numbers[start : start + _CHUNK_SIZE], bin_count)
        if callable(pixel_size):
            y_axis = axes.index("Y")
            row_sizes = [np.bincount(row.ravel(), minlength=bin_count) for row in np.moveaxis(numbers, y_axis, 0)]
            self.measures += pixel_size(box[y_axis]) @ row_sizes
        elif pixel_size is not None:
            self.measures += (self.sizes - previous_sizes) * pixel_size

    def summarise_sizes(self, is_image: bool, measure_unit: str | None = None) -> dict[str, Any]:
        """As the keys of a report entry."""
        entry = {
            "unit": "pixel" if is_image else "row",
            "no_data": int(self.sizes[0]) - self.unassigned_count,
            "unassigned": self.unassigned_count,
            "sizes": self.sizes[1:].tolist(),
        }
        if measure_unit is not None and 0 < self.measures.sum() < np.inf:  # a header may hold any pixel size
            entry |= {"measure_unit": measure_unit, "measures": self.measures[1:].tolist()}
        return entry


def _count_labels(numbers: Array, bin_count: int) -> Array:
    """Like `np.bincount`, which is slow because it converts its input to 64 bits."""
    is_run_end = numbers[1:] != numbers[:-1]
    if len(numbers) > _MIN_MEAN_RUN_LENGTH * (1 + np.count_nonzero(is_run_end)):
        run_ends = np.append(np.flatnonzero(is_run_end), len(numbers) - 1)
        return np.bincount(numbers[run_ends], np.diff(run_ends, prepend=-1), bin_count).astype(np.int64)
    if bin_count > _MAX_COMPARED_CLUSTERS:
        return np.bincount(numbers, minlength=bin_count)
    sizes = [np.count_nonzero(numbers == number) for number in range(1, bin_count)]
    return np.array([len(numbers) - sum(sizes), *sizes])


def compute_confidence(memberships: Array) -> Array:
    """The largest membership."""
    largest = memberships[..., 0].copy()
    for cluster in range(1, memberships.shape[-1]):  # several times faster than max(-1) over a few clusters
        np.maximum(largest, memberships[..., cluster], out=largest)
    return largest


def label_raster(
    raster: Raster,
    predictor: Predictor,
    kinds: Collection[str],
    scratch_directory: Path,
    on_part: PartCallback | None = None,
    known_labels: Array | None = None,
) -> tuple[dict[str, Canvas], LabelStatistics]:
    """A canvas for each of `kinds`. Windows overlap by the reach of the context, so they match the whole image.

    `known_labels` are those of a raster with one frame, if a batch has computed them.
    """
    cluster_count, canvases = predictor.model.cluster_count, {}
    for kind in kinds:
        shape = (*raster.shape, cluster_count) if kind == "memberships" else raster.shape
        dtype = np.min_scalar_type(cluster_count) if kind == "labels" else np.dtype(np.float32)
        if not raster.writers[kind].is_streaming:
            check_bytes(math.prod(shape) * dtype.itemsize, f"its {kind}", "use a TIFF, or ask for less")
        canvases[kind] = Canvas(shape, dtype, scratch_directory)
    statistics = LabelStatistics(cluster_count)
    context, margin, result_bytes = _compute_layout(predictor.model, raster, kinds)
    for window in read_windows(raster, "labelling", result_bytes, margin):
        image, part = MaskedRows(window.padded.values, window.padded.mask), window.inner
        if known_labels is None:
            labels = predictor.predict_image(image, context).numpy()
        else:
            labels = known_labels[to_slices(window.padded.box)]
        box = raster.expand_box(part.frame, part.box)
        pixel_size = raster.pixel_size.get_size(part.frame) if raster.pixel_size else None
        canvases["labels"].write_box(box, statistics.add_part(part, window.crop_margin(labels), pixel_size))
        if len(canvases) > 1:
            memberships = window.crop_margin(predictor.compute_image_memberships(image, context).numpy())
            for kind in canvases.keys() - {"labels"}:
                canvases[kind].write_box(box, memberships if kind == "memberships" else compute_confidence(memberships))
        if on_part:
            on_part(part)
    return canvases, statistics


def label_table(
    table: TableSource, predictor: Predictor, file: BinaryIO, on_part: PartCallback | None = None
) -> LabelStatistics:
    statistics = LabelStatistics(predictor.model.cluster_count)

    def label_blocks() -> Iterator[tuple[Block, Array, Array]]:
        for block, part in read_with_progress(table, "labelling", predictor.model.cluster_count):
            rows = MaskedRows(part.values, part.mask)
            labels = predictor.predict_image(rows, None).numpy()
            if on_part:
                on_part(part)
            yield block, statistics.add_part(part, labels), predictor.compute_image_memberships(rows, None).numpy()

    if names := get_cluster_names(predictor.model):
        table = replace(table, cluster_names=names)
    table.write_results(file, predictor.model.cluster_count, label_blocks())
    return statistics

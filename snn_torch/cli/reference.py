"""`label=` for rasters: a reference raster of known classes, and the agreement of the clusters with it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_torch.cli.launch import Config
from snn_torch.cli.messages import describe_error
from snn_torch.cli.regions import read_frame_numbers
from snn_torch.io import combine, files
from snn_torch.io.boxes import Canvas, get_box_shape, get_full_box, split_box
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.raster import SPATIAL_AXES, Pixels, Raster
from snn_torch.io.windows import choose_window_shape, read_windows
from snn_torch.sampling.masking import MaskedRows
from snn_torch.settings.checks import check_number

MAX_CLASSES = 256
_WORKING_BYTES = 32  # per pixel of a window


class Reference(NamedTuple):
    path: Path
    raster: Raster
    read: Callable[[Box], Pixels]  # a box of one frame of the input, in that order of pixels
    nodata: float | None  # None chooses by the contents


class ReferenceReader:
    """`label` is one file for all inputs, or a directory with a file of the same stem for each."""

    def __init__(self, config: Config) -> None:
        self._path = None if config["label"] is None else Path(str(config["label"]))
        self._nodata = None if config["label_nodata"] == "auto" else config["label_nodata"]
        if self._nodata is not None:
            check_number("label_nodata", self._nodata, -math.inf)
        self._paths_by_name: dict[Path, Path] | None = None
        self.paths = [self._path] if self._path and self._path.exists() else []  # it may name a column
        if self.paths and self.paths[0].is_dir():
            found = []
            with suppress(ValueError):  # no supported file
                found = files.find_inputs(self.paths, Path(config["output"])).inputs
            self._paths_by_name = {item.name: item.path for item in found}
            self.paths = list(self._paths_by_name.values())

    def open_reference(self, item: files.Input, raster: Raster) -> Reference | None:
        if self._path is None:
            return None
        path = self._path if self._paths_by_name is None else self._paths_by_name.get(item.name)
        try:
            if not self._path.exists():
                raise ValueError("no such file; for an image or an array, label is a raster of known classes")
            if path is None:
                raise ValueError(f"it has no file named {item.name}")
            reference = files.read_file(path, ReadOptions(array="grey", is_mask=True))
            if not isinstance(reference, Raster) or len(reference.names) != 1:
                raise ValueError("expected a raster with one band of class numbers")
            read = _align_reference(reference, raster, files.get_suffix(path) not in (".npy", ".npz"))
        except (ValueError, OSError) as error:
            raise ValueError(f"label={path or self._path}: {describe_error(error)}") from error
        return Reference(path, reference, read, self._nodata)


def _align_reference(reference: Raster, raster: Raster, has_axes: bool) -> Callable[[Box], Pixels]:
    """It covers the whole file, or one time point and position. Without `has_axes`, it has the raster's axis order."""
    is_transposed = has_axes and raster.is_image and ("XY" in reference.axes) != ("XY" in raster.axes)
    order = slice(None, None, -1 if is_transposed else 1)
    candidates = [
        [axis for axis, letter in enumerate(raster.axes) if letter in letters and raster.shape[axis] > 1]
        for letters in (raster.axes, SPATIAL_AXES)
    ]
    shape = [size for size in reference.shape[order] if size > 1]
    axes = next((axes for axes in candidates if [raster.shape[axis] for axis in axes] == shape), None)
    if problem := combine._describe_mismatch(reference, raster, axes is not None):
        raise ValueError(f"it {problem} this file")
    assert axes is not None

    def read_aligned(box: Box) -> Pixels:
        spans = [box[axis] for axis in axes][order]
        values, valid = reference.read(tuple(spans.pop(0) if size > 1 else range(1) for size in reference.shape))
        if is_transposed:
            return values[..., 0].T, None if valid is None else valid.T
        return values[..., 0], valid

    return read_aligned


def score_labels(
    reference: Reference, raster: Raster, canvas: Canvas, cluster_count: int
) -> tuple[dict[str, Any], list[str]]:
    """The `reference` of a report entry, and notes on the pixels that are not scored."""
    counts = _count_pairs(reference, raster, canvas, cluster_count)
    nodata, notes = reference.nodata, []
    # In a binary image 0 is the background, and a file that masks other pixels has no need of 0 for that.
    if nodata is None and 0 in counts and len(counts) > 2 and not _has_masked_pixel(reference.raster):
        nodata = 0
        notes.append(f"{counts[0].sum():,} reference values of 0 are not scored; if 0 is a class, add label_nodata=-1")
    classes = sorted(counts.keys() - {nodata})
    table = np.array([counts[value] for value in classes], np.int64).reshape(-1, cluster_count + 1)
    if unlabelled_count := table[:, 0].sum():
        notes.append(f"{unlabelled_count:,} reference values lie where the label is 0, and are not scored")
    is_scored = table[:, 1:].any(1)
    if not is_scored.any():
        raise ValueError(f"label={reference.path}: it has no class where this file has a cluster")
    summary = {"path": str(reference.path), "classes": np.array(classes)[is_scored].tolist()}
    return summary | summarise_confusion(table[is_scored, 1:]), notes


def summarise_confusion(confusion: Array) -> dict[str, Any]:
    """The scores of a matrix of counts, [classes, clusters]. Each cluster stands for its most frequent class."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    is_majority = confusion.argmax(0) == np.arange(len(confusion))[:, None]
    correct_counts, assigned_counts = (confusion * is_majority).sum(1), is_majority @ confusion.sum(0)
    return {
        "confusion": confusion.tolist(),
        "ari": _compute_adjusted_rand(confusion),
        "accuracy": float(confusion[linear_sum_assignment(confusion, maximize=True)].sum() / confusion.sum()),
        "majority_accuracy": float(correct_counts.sum() / confusion.sum()),
        "class_accuracy": (correct_counts / confusion.sum(1)).tolist(),
        "class_precision": (correct_counts / assigned_counts.clip(min=1)).tolist(),
        "class_clusters": [(np.flatnonzero(row) + 1).tolist() for row in is_majority & confusion.any(0)],
    }


def _compute_adjusted_rand(confusion: Array) -> float:
    """In Python's integers, because the products of a large image's pair counts overflow 64 bits."""
    both, same_class, same_cluster, total = (
        sum(count * (count - 1) for count in np.ravel(counts).tolist())
        for counts in (confusion, confusion.sum(1), confusion.sum(0), confusion.sum())
    )
    denominator = total * (same_class + same_cluster) - 2 * same_class * same_cluster
    return 2 * (total * both - same_class * same_cluster) / denominator if denominator else 1.0


def _count_pairs(reference: Reference, raster: Raster, canvas: Canvas, cluster_count: int) -> dict[int, Array]:
    """For each class, its count of each cluster number."""
    counts: dict[int, Array] = {}
    shape, bin_count = raster.select_spatial(raster.shape), cluster_count + 1
    sides = choose_window_shape(shape, _WORKING_BYTES, 0, prefers_full_rows=True)
    for frame in raster.iterate_frames():
        read_numbers = partial(read_frame_numbers, raster, canvas, frame)
        for box in split_box(get_full_box(shape), sides):
            values, valid = reference.read(raster.expand_box(frame, box))
            values, numbers = values.reshape(get_box_shape(box)), read_numbers(box)
            is_known = (values == values) & (True if valid is None else valid.reshape(values.shape))
            if not is_known.all():
                values, numbers = values[is_known], numbers[is_known]
            classes = np.unique(values)
            if (classes % 1 != 0).any() or len(counts.keys() | classes[: MAX_CLASSES + 1].tolist()) > MAX_CLASSES:
                raise ValueError(f"label={reference.path}: expected whole numbers, of at most {MAX_CLASSES} classes")
            pairs = (classes.searchsorted(values) * bin_count + numbers).ravel()
            table = np.bincount(pairs, minlength=len(classes) * bin_count).reshape(-1, bin_count)
            for value, row in zip(map(int, classes), table, strict=True):
                counts[value] = counts.get(value, 0) + row
    return counts


def _has_masked_pixel(raster: Raster) -> bool:
    parts = (window.padded for window in read_windows(raster, "reading"))
    return any(MaskedRows(part.values, part.mask).valid is not None for part in parts)

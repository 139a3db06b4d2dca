"""Connected regions of a label image or volume. The functions here take arrays; the commands stream files."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io.boxes import to_slices
from snn_torch.io.contents import Array
from snn_torch.regions.components import RegionMap
from snn_torch.regions.measurement import measure_regions
from snn_torch.regions.sieve import compute_sieved_numbers
from snn_torch.settings.checks import check_count

__all__ = ["Objects", "measure_objects", "remove_small_regions"]


class Objects(NamedTuple):
    """A row for each connected region, in the order of their first pixels."""

    clusters: Array
    sizes: Array  # in pixels
    centroids: Array  # [objects, axes], in pixel indices
    means: Array  # [objects, bands]


def remove_small_regions(labels: Any, min_size: int) -> Array:
    """Labels in which each region of fewer than `min_size` pixels has joined its largest neighbour. -1 is kept."""
    check_count("min_size", min_size)
    labels = np.asarray(labels)
    regions = _find_regions(labels)
    new_labels, result = compute_sieved_numbers(regions, min_size).astype(np.int64) - 1, np.empty_like(labels)
    for box in regions.iterate_boxes():
        result[to_slices(box)] = new_labels[regions.read_regions(box)]
    return result


def measure_objects(labels: Any, image: Any) -> Objects:
    """`image` has the shape of `labels`, with or without a last axis of bands. Pixels labelled -1 form no object."""
    labels, image = np.asarray(labels), np.asarray(image)
    values = image[..., None] if image.shape == labels.shape else image
    if values.shape[:-1] != labels.shape:
        raise ValueError(f"image has shape {image.shape}; expected {labels.shape}, with any bands on a last axis")
    regions, band_count = _find_regions(labels), values.shape[-1]
    result = measure_regions(regions, lambda box: values[to_slices(box)], band_count, band_count * values.itemsize)
    return Objects(regions.numbers[1:].astype(np.int64) - 1, regions.sizes[1:], result.centroids, result.means)


def _find_regions(labels: Array) -> RegionMap:
    if labels.dtype.kind not in "biu" or labels.ndim not in (2, 3) or not labels.size or labels.min() < -1:
        raise ValueError(f"labels must be an image or volume of integers from -1; got {labels.dtype} {labels.shape}")
    dtype = np.min_scalar_type(int(labels.max()) + 1)
    return RegionMap(
        lambda box: np.add(labels[to_slices(box)], 1, dtype=dtype, casting="unsafe"),
        labels.shape,
        Path(tempfile.gettempdir()),
    )

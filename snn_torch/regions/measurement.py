"""The centroid, the area and the mean values of each region."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snn_torch.io.contents import Array, Box
from snn_torch.io.prefetch import map_prefetched
from snn_torch.regions.components import RegionMap, find_runs

MAX_TABLE_VALUES = 1 << 26  # regions x (axes + bands + 1), in float64


class Measurements(NamedTuple):
    """A row for each region from 1."""

    centroids: Array  # [regions, axes], in pixel indices
    means: Array  # [regions, bands]
    measures: Array  # areas or volumes


def measure_regions(
    regions: RegionMap,
    read_values: Callable[[Box], Array],
    band_count: int,
    pixel_bytes: int,
    pixel_size: float | Callable[[range], Array] = 1.0,
) -> Measurements:
    """`read_values` returns a box with its bands last. A callable `pixel_size` gives a size for each image row."""
    axis_count = len(regions.shape)
    column_count = axis_count + band_count + 1
    if regions.region_count * column_count > MAX_TABLE_VALUES:
        raise ValueError(
            f"it has {regions.region_count:,} objects, which is past the limit of "
            f"{MAX_TABLE_VALUES // column_count:,} for {band_count:,} bands: set a minimum region size"
        )
    sums = np.zeros((column_count, len(regions.sizes)))
    for box, values in map_prefetched(lambda box: (box, read_values(box)), regions.iterate_boxes(pixel_bytes)):
        indices = regions.read_regions(box)
        _, starts, lengths = find_runs(indices)
        run_regions, coordinates = indices.ravel()[starts], np.unravel_index(starts, indices.shape)
        for axis, span in enumerate(box):
            middles = span.start + coordinates[axis] + ((lengths - 1) / 2 if axis == axis_count - 1 else 0.0)
            np.add.at(sums[axis], run_regions, middles * lengths)
        with np.errstate(invalid="ignore", over="ignore"):  # region 0 may hold any value
            for band, band_values in enumerate(values.reshape(-1, band_count).T, axis_count):
                np.add.at(sums[band], run_regions, np.add.reduceat(band_values, starts, dtype=np.float64))
        if callable(pixel_size):
            np.add.at(sums[-1], run_regions, pixel_size(box[-2])[coordinates[-2]] * lengths)
    sums, sizes = sums[:, 1:], regions.sizes[1:]
    sums[:-1] /= sizes
    measures = sums[-1] if callable(pixel_size) else sizes * pixel_size
    return Measurements(sums[:axis_count].T, sums[axis_count:-1].T, measures)

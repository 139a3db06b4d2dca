"""The connected regions of a label image, found window by window. Pixels are connected if they share a face."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from snn_torch.io.boxes import Canvas, get_full_box, split_box
from snn_torch.io.contents import Array, Box
from snn_torch.io.windows import choose_window_shape

REGION_BITS = 25
MAX_REGIONS = 2**REGION_BITS - 1  # in one image; each takes up to 60 bytes
_WORKING_BYTES = 48  # per pixel of a window


class RegionMap:
    """Regions are indexed from 1 in the order of their first pixels. Region 0 holds all pixels with cluster number 0.

    A piece is the part of a region in one window. Each pixel's piece is on a canvas, which may be on disk.
    """

    sizes: Array  # pixels, by region
    numbers: Array  # cluster numbers, by region

    def __init__(self, read_numbers: Callable[[Box], Array], shape: Sequence[int], scratch_directory: Path) -> None:
        self.shape = tuple(shape)
        self._pieces = Canvas(shape, np.int32, scratch_directory)
        sizes, numbers, first_pixels = self._find_pieces(read_numbers)
        count, components = find_components(len(sizes), *self._link_pieces(numbers))
        components[numbers == 0] = count  # one more component, which sorts first even if it is empty
        starts = np.full(count + 1, np.iinfo(np.int64).max)
        np.minimum.at(starts, components, first_pixels)
        starts[count] = -1
        ranks = np.empty(count + 1, np.int32)
        ranks[starts.argsort(kind="stable")] = np.arange(count + 1, dtype=np.int32)
        self._piece_regions = ranks[components]
        self.sizes = np.bincount(self._piece_regions, sizes).astype(np.int64)
        self.numbers = np.zeros(len(self.sizes), numbers.dtype)
        self.numbers[self._piece_regions] = numbers

    @property
    def region_count(self) -> int:
        """Without region 0."""
        return len(self.sizes) - 1

    def iterate_boxes(self, pixel_bytes: int = 0) -> Iterator[Box]:
        """Windows that cover the image, if the caller needs `pixel_bytes` for each pixel."""
        sides = choose_window_shape(list(self.shape), _WORKING_BYTES + pixel_bytes, 0, prefers_full_rows=True)
        return split_box(get_full_box(self.shape), sides)

    def extend_box(self, box: Box) -> Box:
        """One more pixel at the end of each axis, so that adjacent boxes overlap."""
        return tuple(range(span.start, min(span.stop + 1, size)) for span, size in zip(box, self.shape, strict=True))

    def read_regions(self, box: Box) -> Array:
        return self._piece_regions[self._pieces.read_box(box)]

    def iterate_borders(self) -> Iterator[tuple[Array, Array]]:
        """Pairs of adjacent regions. Pairs repeat, and a region may be paired with itself."""
        for box in self.iterate_boxes():
            pieces = self._pieces.read_box(self.extend_box(box))
            for axis in range(pieces.ndim):
                before, after = _split_neighbours(pieces, axis)
                is_border = before != after
                yield self._piece_regions[before[is_border]], self._piece_regions[after[is_border]]

    def _find_pieces(self, read_numbers: Callable[[Box], Array]) -> tuple[Array, ...]:
        """Fill the canvas. Returns each piece's size, cluster number, and the flat index of its first pixel."""
        tables, piece_count = [], 0
        for box in self.iterate_boxes():
            numbers = read_numbers(box)
            starts, lengths, count, run_pieces = _connect_runs(numbers)
            if piece_count + count > MAX_REGIONS:
                raise ValueError(
                    f"its labels have more than {MAX_REGIONS:,} regions, which is the limit: "
                    "use fewer clusters or more context, or split the image"
                )
            self._pieces.write_box(box, np.repeat(run_pieces + piece_count, lengths).reshape(numbers.shape))
            first_pixels = np.full(count, numbers.size)
            np.minimum.at(first_pixels, run_pieces, starts)
            indices = np.unravel_index(first_pixels, numbers.shape)
            coordinates = [index + span.start for index, span in zip(indices, box, strict=True)]
            sizes = np.bincount(run_pieces, lengths).astype(np.int32)
            tables.append((sizes, numbers[indices], np.ravel_multi_index(coordinates, self.shape)))
            piece_count += count
        return tuple(map(np.concatenate, zip(*tables, strict=True)))

    def _link_pieces(self, numbers: Array) -> Array:
        """As [2, pairs], the pieces of one cluster that touch across the border of two windows."""
        keys = [np.empty(0, np.int64)]
        for box in self.iterate_boxes():
            for axis, span in enumerate(box):
                if span.start:
                    seam = (*box[:axis], range(span.start - 1, span.start + 1), *box[axis + 1 :])
                    before, after = _split_neighbours(self._pieces.read_box(seam), axis)
                    is_linked = numbers[before] == numbers[after]
                    keys.append(np.unique(before[is_linked].astype(np.int64) * len(numbers) + after[is_linked]))
        return np.array(np.divmod(np.concatenate(keys), len(numbers)), np.int32)


def find_components(node_count: int, sources: Array, targets: Array) -> tuple[int, Array]:
    """The number of connected components of a graph, and each node's component in the order of their first nodes."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)


def find_runs(values: Array) -> tuple[Array, Array, Array]:
    """Runs of equal values along the last axis: a mask of their starts, those flat indices, and their lengths."""
    is_start = np.ones(values.shape, bool)
    np.not_equal(values[..., 1:], values[..., :-1], out=is_start[..., 1:])
    starts = np.flatnonzero(is_start)
    return is_start, starts, np.diff(starts, append=math.prod(values.shape))


def _connect_runs(numbers: Array) -> tuple[Array, Array, int, Array]:
    """The runs' starts and lengths, the number of pieces, and each run's piece.

    `scipy.ndimage.label` would need a pass for each cluster; a graph of runs takes all clusters at once.
    """
    is_start, starts, lengths = find_runs(numbers)
    runs = np.repeat(np.arange(len(starts), dtype=np.int32), lengths).reshape(numbers.shape)
    links = [np.empty((2, 0), np.int32)]
    for axis in range(numbers.ndim - 1):
        # Two runs overlap from the start of one of them, so this finds each pair once.
        is_link = np.equal(*_split_neighbours(numbers, axis)) & np.logical_or(*_split_neighbours(is_start, axis))
        links.append(np.stack([side[is_link] for side in _split_neighbours(runs, axis)]))
    return starts, lengths, *find_components(len(starts), *np.hstack(links))


def _split_neighbours(values: Array, axis: int) -> tuple[Array, Array]:
    """Two views whose elements are adjacent along `axis`."""
    leading = (slice(None),) * axis
    return values[(*leading, slice(-1))], values[(*leading, slice(1, None))]

"""Any grid of pixels: a photo, a scene, a stack, a volume or an array."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io.boxes import get_box_shape, get_full_box, to_slices
from snn_torch.io.checks import InvalidInputError, check_extent
from snn_torch.io.contents import Array, Box, Contents, Source

ROW_AXIS = "n"  # the only axis of an array that is a table
SPATIAL_AXES = "ZYX" + ROW_AXIS  # the other axes index frames, such as time points
BAND_AXES = "CSE"  # channels, samples, wavelengths
OUTPUT_KINDS = ("labels", "memberships", "confidence")
_FRAME_NAMES = {"T": "time point", "R": "position", "P": "position"}

# Values with their bands last, and where they are valid. Until `bands.select_bands`, the values may be a masked array.
Pixels = tuple[Array, Array | None]


class Writer(NamedTuple):
    suffix: str
    write: Callable[..., None]  # takes a file, a `canvas`, and the `colours` of the cluster numbers
    is_streaming: bool = True  # otherwise it needs the whole canvas in memory
    sidecars: tuple[tuple[str, bytes], ...] = ()  # (suffix appended to the output's full name, content)


class Georeference(NamedTuple):
    """The affine transform from pixel indices, in the order X, Y, Z, to coordinates, and their CRS.

    A 3 x 3 transform is GDAL's, to a pixel's corner. A 4 x 4 one is NIfTI's, to a voxel's centre in RAS coordinates.
    """

    affine: Array
    crs: Any = None


class PixelSize(NamedTuple):
    """The area or volume of a pixel."""

    unit: str
    size: float | Callable[[range], Array] | tuple[float, ...]  # constant, by row, or by position

    def get_size(self, frame: tuple[int, ...]) -> float | Callable[[range], Array]:
        return self.size[frame[0]] if isinstance(self.size, tuple) else self.size


@dataclass(kw_only=True)
class Raster(Source):
    axes: str  # a letter for each axis but the bands, in the file's order
    shape: tuple[int, ...]
    pixel_bytes: int  # of all bands, as they are decoded
    read: Callable[[Box], Pixels]
    writers: dict[str, Writer] = field(default_factory=dict)  # by output kind
    is_striped: bool = False  # whether whole rows of pixels are the cheapest to read
    alpha_band: int | None = None
    bad_bands: tuple[int, ...] = ()  # that the file marks as unusable
    empty_band_names: Sequence[str] = ()  # set only with `omits_empty_bands`
    nodata: float | None = None
    georeference: Georeference | None = None
    pixel_size: PixelSize | None = None

    @property
    def is_image(self) -> bool:
        return self.axes != ROW_AXIS

    @property
    def nbytes(self) -> int:
        """The decoded size."""
        return math.prod(self.shape) * self.pixel_bytes

    def set_writer(self, writer: Writer) -> None:
        self.writers = dict.fromkeys(OUTPUT_KINDS, writer)

    def set_band_names(self, names: Sequence[str]) -> None:
        """The file's names, if there is a distinct one for each band. An empty name keeps the default."""
        if len(names) == len(self.names):
            names = [name.strip() or default for name, default in zip(names, self.names, strict=True)]
            if names != self.names and len(set(map(str.casefold, names))) == len(names):
                self.names, self.has_names = names, True

    def select_spatial(self, items: Sequence[Any]) -> list[Any]:
        """Of one item for each axis, those of the spatial axes."""
        return [item for item, letter in zip(items, self.axes, strict=True) if letter in SPATIAL_AXES]

    def iterate_frames(self) -> Iterator[tuple[int, ...]]:
        """The indices of every time point and position."""
        sizes = [size for size, letter in zip(self.shape, self.axes, strict=True) if letter not in SPATIAL_AXES]
        return np.ndindex(*sizes)

    def expand_box(self, frame: tuple[int, ...], box: Box) -> Box:
        """Add the axes of `frame` to a spatial `box`."""
        spans, others = iter(box), (range(index, index + 1) for index in frame)
        return tuple(next(spans if letter in SPATIAL_AXES else others) for letter in self.axes)

    def read_part(self, frame: tuple[int, ...], box: Box) -> Contents:
        values, mask = self.read(self.expand_box(frame, box))
        shape, axes = get_box_shape(box), "".join(self.select_spatial(self.axes))
        mask = None if mask is None else mask.reshape(shape)
        return self.create_contents(values=values.reshape(*shape, -1), mask=mask, axes=axes, box=box, frame=frame)

    def load_values(self) -> "Raster":
        """A raster with all pixels decoded in memory."""
        values, mask = self.read(get_full_box(self.shape))

        def read_loaded(box: Box) -> Pixels:
            return values[to_slices(box)], None if mask is None else mask[to_slices(box)]

        return replace(self, read=read_loaded, is_striped=True)

    def format_summary(self) -> str:
        """For example, "10 time points of 256 x 256 pixels; bands used: DAPI"."""
        frames = " x ".join(
            f"{size:,} {_FRAME_NAMES.get(letter, 'page')}s"
            for letter, size in zip(self.axes, self.shape, strict=True)
            if letter not in SPATIAL_AXES and size > 1
        )
        sides = " x ".join(f"{self.shape[self.axes.index(letter)]:,}" for letter in "XYZ" if letter in self.axes)
        summary = f"{sides} {'voxels' if 'Z' in self.axes else 'pixels'}; bands used: {format_names(self.names)}"
        return f"{frames} of {summary}" if frames else summary


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count:,} more" if len(names) > max_count else text


def intersect_masks(mask: Array | None, other: Array | None) -> Array | None:
    return other if mask is None else mask if other is None else mask & other


def split_masked_array(values: Array, bands: Sequence[int]) -> Pixels:
    """The plain values, and where none of `bands` is masked."""
    if not np.ma.isMaskedArray(values):
        return values, None
    masks = np.ma.getmaskarray(values)
    invalid = masks[..., bands[0]].copy()
    for band in bands[1:]:  # several times faster than any(-1) over a few bands
        invalid |= masks[..., band]
    return np.ma.getdata(values), np.logical_not(invalid, out=invalid)


def choose_axes(detected: str, shape: Sequence[int], override: str | None) -> str:
    if override is None:
        return detected
    if len(override) != len(shape) or [override.count(letter) for letter in "XY"] != [1, 1] or override.count("Z") > 1:
        raise InvalidInputError(
            f"axes={override} does not fit shape {tuple(shape)}, which is read as {detected}: "
            "give a letter for each axis, with X and Y once each"
        )
    return override


def create_raster(read_box: Callable[[Box], Array], axes: str, shape: Sequence[int], dtype: Any) -> Raster:
    """A raster over an array with the bands on any of its `axes`."""
    if np.dtype(dtype).kind not in "biuf":
        raise InvalidInputError(f"expected real numbers; got {np.dtype(dtype)}")
    band_axes = [axis for axis, letter in enumerate(axes) if letter in BAND_AXES]
    grid_axes = [axis for axis in range(len(axes)) if axis not in band_axes]
    band_count, grid_shape = math.prod(shape[axis] for axis in band_axes), tuple(shape[axis] for axis in grid_axes)
    check_extent(grid_shape, band_count)

    def read_pixels(box: Box) -> Pixels:
        spans = dict(zip(grid_axes, box, strict=True))
        values = read_box(tuple(spans.get(axis, range(size)) for axis, size in enumerate(shape)))
        return values.transpose(grid_axes + band_axes).reshape(*get_box_shape(box), band_count), None

    return Raster(
        names=[f"{'column' if axes[0] == ROW_AXIS else 'band'} {index + 1}" for index in range(band_count)],
        axes="".join(axes[axis] for axis in grid_axes),
        shape=grid_shape,
        pixel_bytes=band_count * np.dtype(dtype).itemsize,
        read=read_pixels,
    )

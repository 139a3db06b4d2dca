"""`match_brightness`: a gain and an offset for each band and frame.

With `true`, they map every image onto the first input. Pixels at one location in both images are paired, and a robust
line ignores those whose content has changed. Images that show different things are paired by rank instead, which
matches their histograms linearly. With `auto`, they only undo a global change between the time points of one file.
"""

import math
import warnings
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from snn_torch.cli.formatting import format_range
from snn_torch.io.boxes import get_full_box, split_box
from snn_torch.io.contents import Array, Box
from snn_torch.io.raster import SPATIAL_AXES, Georeference, Pixels, Raster, format_names
from snn_torch.io.tables.source import TableSource
from snn_torch.io.windows import choose_window_shape
from snn_torch.segmentation.frames import (
    MAX_PAIRS,
    MIN_PAIRS,
    BrightnessMap,
    Frame,
    compute_correlation,
    fit_lines,
    match_frames,
)

_SAMPLE_SIZE = 1 << 15  # locations
_MIN_CORRELATION = 0.3  # of the inliers, for a pairing by location


def match_time_points(raster: Raster) -> Raster:
    """`raster` itself, unless a time point differs from the first by a global gain or offset."""
    frame_axes = [
        (letter, size) for letter, size in zip(raster.axes, raster.shape, strict=True) if letter not in SPATIAL_AXES
    ]
    time_axes = [axis for axis, (letter, size) in enumerate(frame_axes) if letter == "T" and size > 1]
    if not time_axes or raster.is_georeferenced:  # a map holds calibrated values, whose global change is a result
        return raster
    frame_shape, space = [size for _, size in frame_axes], raster.select_spatial(raster.shape)
    matches = match_frames(partial(read_valid_pixels, raster), frame_shape, space, time_axes, MAX_PAIRS)
    maps = {frame: brightness_map for frame, _, brightness_map in matches}
    if not (changes := [item for item in maps.values() if not item.is_identity]):
        return raster
    note = (
        f"brightness of {len(changes):,} of {len(maps):,} frames matched to the first time point: "
        f"{describe_maps(changes)}; match_brightness=false keeps their values"
    )
    return _apply_maps(raster, maps, read_dtype(raster), note)


class BrightnessMatcher:
    """Holds a sample of the first frame of `target` that has data."""

    def __init__(self, target: Raster | TableSource) -> None:
        target = _check_image(target)
        self._shape, self._georeference = target.select_spatial(target.shape), target.georeference
        self._locations = _draw_locations(self._shape)
        samples = (_read_pixels(target, frame, self._locations) for frame in target.iterate_frames())
        sample = next((sample for sample in samples if sample[1].any()), None)
        if sample is None:
            raise ValueError("match_brightness=true needs data in the first input, but it is masked")
        (self._values, self._valid), self._dtype = sample, read_dtype(target)
        self._maps: dict[tuple[str, ...], dict[Frame, tuple[BrightnessMap, bool]]] = {}

    def match_source(self, source: Raster | TableSource, files: tuple[str, ...]) -> Raster:
        """A raster that reads matched values, in the target's type. The maps are cached by `files`."""
        raster = _check_image(source)
        if len(raster.names) != self._values.shape[1]:
            raise ValueError(
                f"it has {format_names(raster.names)}, but the first file has {self._values.shape[1]} bands"
            )
        if files not in self._maps:
            self._maps[files] = {frame: self._fit_frame(raster, frame) for frame in raster.iterate_frames()}
        maps = {frame: brightness_map for frame, (brightness_map, _) in self._maps[files].items()}
        is_by_rank = any(is_by_rank for _, is_by_rank in self._maps[files].values())
        if raster.georeference and is_by_rank:
            warnings.warn(
                "too few pixels agree with the first input, so histograms are matched: mask any clouds",
                stacklevel=1,
            )
        method = "histograms" if is_by_rank else "unchanged pixels"
        note = f"brightness matched to the first input by {method}: {describe_maps([*maps.values()])}"
        return _apply_maps(raster, maps, self._dtype, note)

    def _fit_frame(self, raster: Raster, frame: Frame) -> tuple[BrightnessMap, bool]:
        """Also returns whether the pixels were paired by rank."""
        shape = raster.select_spatial(raster.shape)
        if (locations := self._find_same_locations(shape, raster.georeference)) is not None:
            values, valid = _read_pixels(raster, frame, locations)
            source, target = values[valid & self._valid], self._values[valid & self._valid]
            if len(source) >= MIN_PAIRS:
                source, target = source[:MAX_PAIRS], target[:MAX_PAIRS]
                brightness_map, is_inlier = fit_lines(source, target)
                if compute_correlation(source[is_inlier], target[is_inlier]) >= _MIN_CORRELATION:
                    return brightness_map, False
        values, valid = _read_pixels(raster, frame, _draw_locations(shape))
        if not valid.any():
            return BrightnessMap.create_identity(len(raster.names)), False
        levels = np.linspace(0, 1, MAX_PAIRS // 4)
        source, target = np.quantile(values[valid], levels, 0), np.quantile(self._values[self._valid], levels, 0)
        return fit_lines(source, target)[0], True

    def _find_same_locations(self, shape: list[int], georeference: Georeference | None) -> Array | None:
        """The indices of the target's locations in another image. They may lie outside it."""
        first, second = self._georeference, georeference
        is_map = (
            first and second and len(first.affine) == len(second.affine) == 3 and len(shape) == len(self._shape) == 2
        )
        if not (first and second and is_map and first.crs == second.crs):
            return self._locations if shape == self._shape else None
        rows, columns = self._locations + 0.5
        points = np.linalg.solve(second.affine, first.affine @ [columns, rows, np.ones_like(rows)])
        return np.floor(points[1::-1]).astype(np.int64)


def _check_image(source: Raster | TableSource) -> Raster:
    if not isinstance(source, Raster) or not source.is_image:
        raise ValueError("a table has no brightness: leave out match_brightness")
    return source


def _draw_locations(shape: list[int]) -> Array:
    """As [axes, locations], in a random order."""
    pixel_count = math.prod(shape)
    indices = np.random.default_rng(0).choice(pixel_count, min(pixel_count, _SAMPLE_SIZE), replace=False)
    return np.array(np.unravel_index(indices, shape))


def read_dtype(raster: Raster) -> np.dtype:
    """In native byte order, and with booleans as bytes."""
    dtype = raster.read(get_full_box([1] * len(raster.shape)))[0].dtype
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def read_valid_pixels(raster: Raster, frame: Frame, locations: Array) -> tuple[Array, Array]:
    """A `frames.FrameReader`. Locations outside the raster are invalid."""
    shape, positions, rows = raster.select_spatial(raster.shape), [np.empty(0, int)], [np.empty((0, len(raster.names)))]
    for box in split_box(get_full_box(shape), choose_window_shape(shape, raster.pixel_bytes, 0, raster.is_striped)):
        offsets = locations - [[span.start] for span in box]
        indices = np.flatnonzero(((offsets >= 0) & (offsets < [[len(span)] for span in box])).all(0))
        if len(indices):
            part = raster.read_part(frame, box)
            indices = indices if part.mask is None else indices[part.mask[*offsets[:, indices]]]
            values = part.values[*offsets[:, indices]]
            is_finite = np.isfinite(values).all(1)
            positions.append(indices[is_finite])
            rows.append(values[is_finite])
    order = np.argsort(all_positions := np.concatenate(positions))
    return all_positions[order], np.concatenate(rows, dtype=np.float64)[order]


def _read_pixels(raster: Raster, frame: Frame, locations: Array) -> tuple[Array, Array]:
    """A row for each location, and whether it is valid."""
    values = np.full((locations.shape[1], len(raster.names)), np.nan)
    positions, rows = read_valid_pixels(raster, frame, locations)
    values[positions] = rows
    return values, np.isfinite(values[:, 0])


def _apply_maps(raster: Raster, maps: dict[Frame, BrightnessMap], dtype: np.dtype, note: str) -> Raster:
    def read_matched(box: Box) -> Pixels:
        values, mask = raster.read(box)
        result = np.empty(values.shape, dtype)
        frame_axes = [axis for axis, letter in enumerate(raster.axes) if letter not in SPATIAL_AXES]
        for frame in product(*(box[axis] for axis in frame_axes)):
            index: list[slice | int] = [slice(None)] * len(box)
            for axis, frame_index in zip(frame_axes, frame, strict=True):
                index[axis] = frame_index - box[axis].start
            _apply_map(values[*index], maps[frame], result[*index])
        if values.dtype.kind == "f" and dtype.kind != "f":  # integers cannot mark missing data
            mask = np.isfinite(values).all(-1) & (True if mask is None else mask)
        return result, mask

    pixel_bytes = raster.pixel_bytes + len(raster.names) * dtype.itemsize
    return replace(raster, read=read_matched, pixel_bytes=pixel_bytes, notes=[*raster.notes, note])


def _apply_map(values: Array, brightness_map: BrightnessMap, out: Array) -> None:
    """In blocks of lines, so that the floating-point copy stays small."""
    float_type = np.result_type(values.dtype, out.dtype, np.float32)
    gains, offsets = (np.asarray(array, float_type) for array in (brightness_map.gains, brightness_map.offsets))
    line_count = 1 + (1 << 18) // values[0].size
    for start in range(0, len(values), line_count):
        with np.errstate(invalid="ignore", over="ignore"):  # masked pixels may hold any value
            block = values[start : start + line_count] * gains + offsets
            if out.dtype.kind != "f":
                limits = np.iinfo(out.dtype)
                block = np.rint(block, out=block).clip(limits.min, limits.max, out=block)
            out[start : start + line_count] = block


def describe_maps(maps: list[BrightnessMap]) -> str:
    gains, offsets = map(format_range, np.hstack(maps))
    return f"gain {gains}, offset {offsets}"

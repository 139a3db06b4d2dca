"""Combines rasters: several files into one image, and an image with its mask."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snn_torch.io.bands import find_bands, omit_auxiliary_bands
from snn_torch.io.boxes import concatenate_bands
from snn_torch.io.checks import check_extent
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.gis import sentinel2
from snn_torch.io.raster import SPATIAL_AXES, Pixels, Raster, intersect_masks
from snn_torch.io.resampling import can_resample, compute_coverage, compute_pixel_side, resample_raster

_SEPARATOR = r"[\W_]+"
_DOUBLE_SUFFIX = re.compile(r"\.(nii\.gz|ome\.zarr)$", re.IGNORECASE)
_MIN_COVERAGE = 0.5  # of the finest grid, by each merged file; files with less are probably adjacent tiles


class _Band(NamedTuple):
    file_index: int
    band_index: int  # within the file
    name: str


def get_stem(path: Path) -> str:
    return path.name[: match.start()] if (match := _DOUBLE_SUFFIX.search(path.name)) else path.stem


def find_common_name(paths: Sequence[Path]) -> str:
    """The words that all the names start with, as in LC08_2024 for LC08_2024_B2 and LC08_2024_B3."""
    return _find_common_prefix([get_stem(path) for path in paths])


def _find_common_prefix(names: list[str]) -> str:
    word_columns = zip(*(re.split(f"({_SEPARATOR})", name) for name in names), strict=False)
    prefix = "".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, word_columns))
    return re.sub(f"{_SEPARATOR}$", "", prefix)


def merge_bands(paths: Sequence[Path], options: ReadOptions, read: Callable[[Path, ReadOptions], Raster]) -> Raster:
    """The bands of all files, on the finest grid. Where `bands` or a model selects files, no others are opened."""
    file_names, file_options = (
        _derive_band_names(paths),
        options._replace(bands=None, feature_names=None, feature_count=1),
    )
    read_file = cache(lambda index: read(paths[index], file_options))
    requested, notes = options.resolve_selection(options.bands), list[str]()
    if not requested:
        indices, notes = omit_auxiliary_bands(file_names, options.feature_count)
        files = [(index, file_names[index]) for index in indices]
    else:
        try:
            files = [file for name in requested for file in _find_band_files(paths, file_names, name)]
        except ValueError:
            files = []
        has_numbers = any(name[:1].isdecimal() and name not in file_names for name in requested)
        if files and (len(read_file(files[0][0]).names) == 1 or not has_numbers):
            requested = None
        else:  # the request is for bands within the files
            files = list(enumerate(file_names))
    bands = [
        _Band(index, band, name if len(names) == 1 else f"{name}_{names[band].removeprefix('band ')}")
        for index, name in files
        for names in [read_file(index).names]
        for band in range(len(names))
    ]
    if requested:
        bands = [band for name in requested for band in _find_stacked_bands(bands, name)]
    empty_names = []
    for index, name in files:
        raster = read_file(index)
        is_single_band = len(raster.names) == 1 and list(raster.empty_band_names) == raster.names
        empty_names += (
            [name] if is_single_band else [f"{name}_{band.removeprefix('band ')}" for band in raster.empty_band_names]
        )
    bands = [band for band in bands if band.name not in empty_names] or bands
    rasters, grid_notes = _align_rasters({paths[band.file_index]: read_file(band.file_index) for band in bands})
    merged = _stack_bands({band.file_index: rasters[paths[band.file_index]] for band in bands}, bands)
    merged.notes, merged.empty_band_names = [merged.format_summary(), *grid_notes, *notes], empty_names
    return merged


def _find_stacked_bands(bands: list[_Band], requested: str) -> list[_Band]:
    """A band's name without its file's name, or a file's name, selects all bands that have it."""
    names, key = [band.name for band in bands], requested.strip().casefold()
    matches = [
        band for band in bands if (name := band.name.casefold()).endswith(f"_{key}") or name.startswith(f"{key}_")
    ]
    is_partial_name = matches and key not in map(str.casefold, names) and not key.isdecimal()
    return matches if is_partial_name else [bands[index] for index in find_bands(names, [requested])]


def _align_rasters(rasters: dict[Path, Raster]) -> tuple[dict[Path, Raster], list[str]]:
    """All on the grid of the largest of the finest files, and a note if any is resampled."""
    first = next(iter(rasters.values()))

    def compute_side(path: Path) -> float:
        return round(compute_pixel_side(rasters[path], first), 2) if can_resample(rasters[path], first) else 1

    finest_path = min(rasters, key=lambda path: (compute_side(path), -math.prod(rasters[path].shape)))
    finest, aligned = rasters[finest_path], dict(rasters)
    for path, raster in rasters.items():
        if not raster.is_image:
            raise ValueError(f"merge=true takes images, which {path.name} is not")
        if not (problem := _describe_mismatch(raster, finest, raster.shape == finest.shape)):
            continue
        if not (can_resample(raster, finest) and can_resample(finest, raster)):
            raise ValueError(f"{path.name} {problem} {finest_path.name}: resample it, or leave it out with bands=")
        if (coverage := compute_coverage(raster, finest)) < _MIN_COVERAGE:
            raise ValueError(
                f"{path.name} covers {coverage:.0%} of {finest_path.name}: leave it out with bands=, "
                "or use joint=true instead of merge=true for adjacent tiles"
            )
        aligned[path] = resample_raster(raster, finest)
    count = sum(aligned[path] is not rasters[path] for path in rasters)
    note = f"{count} of {len(rasters)} files resampled to the grid of {finest_path.name}, by nearest neighbour"
    return aligned, [note] if count else []


def _stack_bands(rasters: dict[int, Raster], bands: list[_Band]) -> Raster:
    """`rasters` share one grid. Their keys are the file indices of `bands`."""
    available = [(index, band) for index, raster in rasters.items() for band in range(len(raster.names))]
    positions = {key: position for position, key in enumerate(available)}
    selection = [positions[band.file_index, band.band_index] for band in bands]
    check_extent(next(iter(rasters.values())).shape, len(bands))

    def read_pixels(box: Box) -> Pixels:
        parts, masks = zip(*(raster.read(box) for raster in rasters.values()), strict=True)
        values = concatenate_bands(parts)
        is_complete = selection == list(range(len(available)))
        return values if is_complete else values.take(selection, -1), reduce(intersect_masks, masks)

    return replace(
        next(iter(rasters.values())),
        read=read_pixels,
        names=[band.name for band in bands],
        has_names=True,
        white=None,
        is_photo=False,
        pixel_bytes=len(available) * max(raster.pixel_bytes // len(raster.names) for raster in rasters.values()),
        warning_messages=[warning for raster in rasters.values() for warning in raster.warning_messages],
        sidecar_paths=[path for raster in rasters.values() for path in raster.sidecar_paths],
    )


def _derive_band_names(paths: Sequence[Path]) -> list[str]:
    """The file names without their common prefix and suffix, or the full paths if those are not unique."""
    stems = [sentinel2.get_band_stem(path) or get_stem(path) for path in paths]
    suffix_length = len(_find_common_prefix([stem[::-1] for stem in stems]))
    start, end = len(find_common_name(paths)), -suffix_length or None
    names = [stem[start:end].strip(" _-.") or path.name for stem, path in zip(stems, paths, strict=True)]
    return names if len(set(map(str.casefold, names))) == len(names) else [str(path) for path in paths]


def _find_band_files(paths: Sequence[Path], names: list[str], requested: str) -> list[tuple[int, str]]:
    """Indices and band names. A name also matches the only file with that word, as other files can change `names`."""
    pattern = re.compile(rf"(^|{_SEPARATOR}){re.escape(requested)}($|{_SEPARATOR})", re.IGNORECASE)
    matches = [band for band, path in enumerate(paths) if pattern.search(get_stem(path))]
    if len(matches) == 1 and not requested.isdecimal():
        return [(matches[0], requested)]
    return [(band, names[band]) for band in find_bands(names, [requested])]


def _describe_mismatch(raster: Raster, other: Raster, has_same_shape: bool) -> str | None:
    if not has_same_shape:
        return f"has shape {raster.shape}, unlike the {other.shape} of"
    first, second = raster.georeference, other.georeference
    if first is None or second is None or first.affine.shape != second.affine.shape:
        return None
    if first.crs and second.crs and first.crs != second.crs:
        return "has another coordinate system than"
    pixel_side = np.linalg.norm(second.affine[:-1, :-1], axis=0).min()
    far_corner = np.append(np.full(len(second.affine) - 1, max(other.shape)), 1)
    max_distance = (np.abs(first.affine - second.affine)[:-1] @ far_corner).max()
    return "lies on another grid than" if max_distance > pixel_side / 10 else None


def _is_on_grid(mask: Raster, raster: Raster) -> bool:
    sizes = dict(zip(raster.axes, raster.shape, strict=True))
    return not _describe_mismatch(mask, raster, tuple(map(sizes.get, mask.axes)) == mask.shape)


def _has_placeholder_transform(mask: Raster) -> bool:
    """Scripts often save a mask with the identity, and resampling by that would misplace it."""
    affine = mask.georeference.affine if mask.georeference else None
    return affine is not None and np.array_equal(np.abs(affine), np.eye(len(affine)))


def read_mask(mask: Raster, box: Box) -> Array:
    """True where `mask` is not 0, NaN, transparent or no-data."""
    values, valid = mask.read(box)
    is_inside = ((values != 0) & (values == values)).any(-1)
    return is_inside if valid is None else is_inside & valid


def apply_mask(raster: Raster, mask: Raster, mask_has_axes: bool) -> Raster:
    """`mask` covers the whole file, one volume or one plane. Without axis metadata, it has the image's axis order.

    If both have a transform, a mask on another grid is resampled, and pixels outside it are masked.
    """
    if can_resample(mask, raster) and not _is_on_grid(mask, raster) and not _has_placeholder_transform(mask):
        if not (compute_coverage(mask, raster) or compute_coverage(raster, mask)):
            raise ValueError("the mask does not overlap this file")
        mask = resample_raster(mask, raster)
        raster = replace(raster, notes=[*raster.notes, "the mask is resampled to this grid, by nearest neighbour"])
    is_transposed = mask_has_axes and raster.is_image and ("XY" in mask.axes) != ("XY" in raster.axes)
    order = slice(None, None, -1 if is_transposed else 1)
    mask_shape = [size for size in mask.shape[order] if size > 1]
    candidates = [
        [axis for axis, letter in enumerate(raster.axes) if letter in letters and raster.shape[axis] > 1]
        for letters in (raster.axes, SPATIAL_AXES, "YX")
    ]
    axes = next((axes for axes in candidates if [raster.shape[axis] for axis in axes] == mask_shape), None)
    if problem := _describe_mismatch(mask, raster, axes is not None):
        raise ValueError(f"the mask {problem} this file")
    assert axes is not None

    def read_masked(box: Box) -> Pixels:
        values, valid = raster.read(box)
        spans = [box[axis] for axis in axes][order]
        is_inside = read_mask(mask, tuple(spans.pop(0) if size > 1 else range(1) for size in mask.shape))
        shape = [len(span) if axis in axes else 1 for axis, span in enumerate(box)]
        is_inside = (is_inside.T if is_transposed else is_inside).reshape(shape)
        return values, intersect_masks(valid, np.broadcast_to(is_inside, values.shape[:-1]))

    return replace(raster, read=read_masked)

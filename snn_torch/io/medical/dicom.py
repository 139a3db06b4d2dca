"""DICOM: groups files into series, and stacks a series' slices by their positions."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io.block_cache import BlockCache
from snn_torch.io.boxes import MAX_IN_MEMORY_BYTES
from snn_torch.io.checks import InvalidInputError
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.medical import volume
from snn_torch.io.raster import Raster

SUFFIXES = (".dcm", ".dicom", ".ima")
_SERIES_UID, _SERIES_NUMBER, _INSTANCE_NUMBER, _POSITION = "0020|000e", "0020|0011", "0020|0013", "0020|0032"
_PIXEL_SPACING, _ECHO_TIME = "0028|0030", "0018|0081"
_POSITION_TOLERANCE = 0.1  # of the slice spacing; positions are stored as rounded text
_SAME_POSITION_DISTANCE = 1e-3  # mm
_BLOCK_BYTES = 1 << 24  # of slices that are decoded at once


class _Slice(NamedTuple):
    path: Path
    header: volume.Header
    series_uid: str
    series_number: str
    frame_key: tuple[float, float]  # orders the files at one position
    has_position: bool
    has_spacing: bool


def has_signature(path: Path) -> bool:
    """A DICOMDIR has it too, but is an index."""
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def _read_slice(path: Path) -> _Slice:
    status = path.stat()
    return _read_cached_slice(path, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(1 << 14)
def _read_cached_slice(path: Path, *file_version: int) -> _Slice:
    """Cached, because both finding the inputs and reading them need the headers."""
    with volume.open_reader(path, volume.DICOM_IO) as reader:
        header = volume.read_header(reader)

    def get_tag(key: str) -> str:
        return reader.GetMetaData(key).strip(" \0") if reader.HasMetaDataKey(key) else ""

    def get_number(key: str) -> float:
        return float(match[0]) if (match := re.match(r"\d+(\.\d+)?", get_tag(key))) else 0

    frame_key = (get_number(_ECHO_TIME), get_number(_INSTANCE_NUMBER))
    has_spacing = bool(get_tag(_PIXEL_SPACING)) or not np.allclose(np.linalg.norm(header.affine[:3, :2], axis=0), 1)
    return _Slice(
        path, header, get_tag(_SERIES_UID), get_tag(_SERIES_NUMBER), frame_key, bool(get_tag(_POSITION)), has_spacing
    )


def group_series(paths: Sequence[Path]) -> list[tuple[list[Path], str]]:
    """The files of each series, and a label that distinguishes it if its directory has several.

    A file with several frames, without a position or with an unreadable header is a series of its own.
    """
    groups: dict[tuple[Any, ...], list[Path]] = defaultdict(list)
    has_library = bool(paths) and find_spec("SimpleITK")  # without it, each directory gets one error
    for path in paths:
        key: tuple[Any, ...] = (path.parent, "", path if has_library else None)
        with suppress(InvalidInputError, OSError):  # reading the file as an input reports the error
            item = _read_slice(path)
            if item.has_position and item.header.size[2] == 1:
                plane = tuple(item.header.affine[:3, :2].round(3).flat)  # a localiser has another orientation
                key = (path.parent, item.series_number, item.series_uid, item.header.size, plane)
        groups[key].append(path)
    series_counts = Counter(key[0] for key, group in groups.items() if len(group) > 1)
    return [
        (group, f"series{re.sub(r'[^0-9]', '', key[1])}" if series_counts[key[0]] > 1 else "")
        for key, group in groups.items()
    ]


def read_dicom(path: Path, options: ReadOptions) -> Raster:
    item = _read_slice(path)
    return volume.read_whole_file(path, volume.DICOM_IO, item.header, options, item.has_spacing)


def read_series(paths: Sequence[Path], options: ReadOptions) -> Raster:
    """Several files at each position, such as time points or echoes, give a fourth axis."""
    slices = list(map(_read_slice, paths))
    stacks, affine = _arrange_slices(slices)
    first = stacks[0][0].header
    dtype = np.result_type(*{item.header.dtype for item in slices})  # each slice has its own rescaling
    dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
    frame_shape = (len(stacks[0]),) if len(stacks[0]) > 1 else ()
    header = volume.Header((*first.size[:2], len(stacks), *frame_shape), first.component_count, dtype, affine)
    shape = (*header.size[::-1], header.component_count)

    def read_block(box: Box) -> Array:
        return _read_slices([stacks[index][box[0].start if frame_shape else 0] for index in box[-4]])

    slice_count = max(1, _BLOCK_BYTES // (math.prod(shape[-3:]) * dtype.itemsize))
    block_shape = (*[1] * len(frame_shape), slice_count, *shape[-3:])
    cache = BlockCache(read_block, shape, block_shape, dtype, MAX_IN_MEMORY_BYTES)
    raster = volume.create_volume_raster(cache, header, options, slices[0].has_spacing)
    raster.notes.insert(0, f"a DICOM series of {len(paths):,} files")
    return raster


def _read_slices(slices: list[_Slice]) -> Array:
    """As [Z, Y, X, components]. ITK's series reader parses fewer headers, but gives all the first file's type."""
    import SimpleITK

    if len(slices) > 1 and len({item.header.dtype for item in slices}) == 1:
        reader = SimpleITK.ImageSeriesReader()
        reader.SetImageIO(volume.DICOM_IO)
        reader.SetFileNames([str(item.path) for item in slices])
        reader.SetSpacingWarningRelThreshold(math.inf)  # `_arrange_slices` has checked the spacing
        with suppress(RuntimeError):  # the files are then read one by one, so that the error names its file
            return volume.read_values(reader)
    return np.concatenate([_read_slice_values(item.path) for item in slices])


def _read_slice_values(path: Path) -> Array:
    try:
        with volume.open_reader(path, volume.DICOM_IO) as reader:
            return volume.read_values(reader)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path.name}: {error}") from error


def _arrange_slices(slices: list[_Slice]) -> tuple[list[list[_Slice]], Array]:
    """The files at each position along the slice normal, and the affine transform, which includes any gantry tilt."""
    affine = slices[0].header.affine.copy()
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    distances = np.array([item.header.affine[:3, 3] for item in slices]) @ (normal / np.linalg.norm(normal))
    order = np.argsort(distances)
    groups = np.split(order, 1 + np.flatnonzero(np.diff(distances[order]) > _SAME_POSITION_DISTANCE))
    stacks = [sorted((slices[index] for index in group), key=lambda item: item.frame_key) for group in groups]
    if len(counts := sorted(set(map(len, stacks)))) > 1:
        raise InvalidInputError(
            f"its positions have from {counts[0]} to {counts[-1]} files: some are missing or duplicated"
        )
    positions = np.array([stack[0].header.affine[:3, 3] for stack in stacks])
    affine[:3, 3] = positions[0]
    if len(stacks) > 1:
        affine[:3, 2] = (positions[-1] - positions[0]) / (len(stacks) - 1)
        errors = np.linalg.norm(positions - np.linspace(positions[0], positions[-1], len(stacks)), axis=1)
        if errors.max() > _POSITION_TOLERANCE * np.linalg.norm(affine[:3, 2]):
            gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
            raise InvalidInputError(
                f"its slice spacing varies from {gaps.min():.3g} to {gaps.max():.3g} mm, with the largest after "
                f"{stacks[gaps.argmax()][0].path.name}: add the missing slices, or list evenly spaced files"
            )
    return stacks, affine

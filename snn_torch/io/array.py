"""NumPy's .npy and .npz files, as tables or images."""

import math
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snn_torch.io.band_axis import infer_channel_axis
from snn_torch.io.boxes import Canvas, get_full_box, split_box, to_slices
from snn_torch.io.checks import InvalidInputError, check_bytes, wrap_decoder_errors
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.raster import ROW_AXIS, Raster, Writer, choose_axes, create_raster

_CHUNK_VALUES = 1 << 23  # values that are written at once
_DEFAULT_NAMES = ("image", "data", "X")
_FORMAT_NAME = "an array of numbers"


def read_npy(path: Path, options: ReadOptions) -> Raster:
    def map_file() -> Array:
        """The file is mapped again for each window, which releases the pages of earlier ones. Nothing is unpickled."""
        with wrap_decoder_errors(_FORMAT_NAME):
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))

    return create_array_raster(map_file(), options, lambda box: map_file()[to_slices(box)])


def has_default_array(path: Path) -> bool:
    """Whether an .npz has an array with a default name. A damaged one counts, so that reading it reports the error."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(f"{name}.npy" in archive.namelist() for name in _DEFAULT_NAMES)
    return True


def read_npz(path: Path, options: ReadOptions) -> Raster:
    with wrap_decoder_errors("an .npz file of numbers"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        names = archive.files
        default_names = names if len(names) == 1 else ["mask"] if options.is_mask else _DEFAULT_NAMES
        name = options.series or next((name for name in default_names if name in names), None)
        if name not in names:
            raise InvalidInputError(f"it contains the arrays {', '.join(names)}: choose one with series=NAME")
        check_bytes(zipfile.ZipFile(file).getinfo(f"{name}.npy").file_size, f"array {name}", "save it as .npy")
        values = archive[name]
    raster = create_array_raster(values, options)
    raster.notes.insert(0, f"array used: {name}")
    return raster


def create_array_raster(values: Array, options: ReadOptions, read_box: Callable[[Box], Array] | None = None) -> Raster:
    if values.dtype.kind not in "biuf" or values.ndim == 0 or values.size == 0:
        raise ValueError(f"expected {_FORMAT_NAME}; got {values.dtype} of shape {values.shape}")
    if options.array or options.axes:
        axes = choose_axes(_get_axes(values, options.array or "grey"), values.shape, options.axes)
    elif values.ndim > 2:
        axes = _infer_image_axes(values, options.feature_count)
    else:
        axes = _get_axes(values, _infer_layout(values, options.feature_count))
    raster = create_raster(read_box or (lambda box: values[to_slices(box)]), axes, values.shape, values.dtype)
    raster.set_writer(NPY_WRITER)
    raster.is_striped = True
    if raster.is_image and values.dtype == np.uint8 and len(raster.names) == 3:
        raster.white = 255
    description = f"an image with axes {axes}" if raster.is_image else f"a table of {raster.shape[0]:,} rows"
    raster.notes.append(f"shape {values.shape}, read as {description}")
    return raster


def _get_axes(values: Array, layout: str) -> str:
    if values.ndim == 1:
        return ROW_AXIS
    if values.ndim == 2 and layout != "grey":
        return "C" + ROW_AXIS if layout == "bands_first" else ROW_AXIS + "C"
    if layout == "table":
        raise ValueError(f"an array of shape {values.shape} is not a table")
    axis_count = values.ndim if layout == "grey" else values.ndim - 1
    axes = "ZYX"[-axis_count:].rjust(axis_count, "T")
    return {"grey": axes, "bands_first": "C" + axes, "bands_last": axes + "C"}[layout]


def _infer_image_axes(values: Array, feature_count: int | None) -> str:
    """As `segment` and `segment_batch` read an array. The images of a batch are positions, which share no context."""
    shape = values.shape
    if values.ndim == 4 and shape[1] in (3, feature_count) and shape[3] != feature_count and min(shape[2:]) > 16:
        return "RCYX"
    if values.ndim == 4 and shape[3] == 3 and (values.dtype == np.uint8 or _has_unit_range(values)):
        return "RYXC"
    band_axis = infer_channel_axis(shape, feature_count, is_in_batch=False)
    if band_axis == 0:
        return "CYX"
    if band_axis is None or shape[0] <= 16 < shape[-1] != feature_count:
        batch_advice = ", or axes=RCYX for a batch of images" if values.ndim == 4 else ""
        raise ValueError(f"shape {shape} has ambiguous axes: add array=bands_first, bands_last or grey{batch_advice}")
    return _get_axes(values, "bands_last")


def _has_unit_range(values: Array) -> bool:
    """Whether a grid of its values are floats from 0 to 1."""
    grid = values[tuple(slice(None, None, 1 + size // 16) for size in values.shape)]
    return values.dtype.kind == "f" and not (np.abs(grid - 0.5) > 0.6).any()


def _infer_layout(values: Array, feature_count: int | None) -> str:
    """Two axes may be rows and columns, or height and width."""
    row_count, column_count = len(values), values[0].size
    if column_count == feature_count or column_count <= 16 or row_count >= 4 * column_count:
        return "table"
    if feature_count == 1 or values.dtype in (np.bool_, np.uint8, np.uint16):
        return "grey"
    raise ValueError(f"shape {values.shape} could be a table or a grey image: add array=table or array=grey")


def _write_array(file: BinaryIO, canvas: Canvas, colours: Array) -> None:
    shape = canvas.shape
    np.lib.format.write_array_header_1_0(file, {"descr": canvas.dtype.str, "fortran_order": False, "shape": shape})
    steps = [max(1, _CHUNK_VALUES // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    for box in split_box(get_full_box(shape), steps):
        file.write(np.ascontiguousarray(canvas.read_box(box)).data)


NPY_WRITER = Writer(".npy", _write_array)

"""OME-Zarr images in a local directory. Their outputs are OME-TIFFs."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io.boxes import to_slices
from snn_torch.io.checks import InvalidInputError, check_bytes, import_extra, wrap_decoder_errors
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.raster import Raster, Writer, choose_axes, create_raster, format_names
from snn_torch.io.tiff.calibration import Calibration, compute_pixel_size, normalise_unit
from snn_torch.io.tiff.writing import OutputFormat, write_tiff

_FORMAT_NAME = "an OME-Zarr image"
# Zarr format 2 lets a file name any codec, and the pickle codec runs code.
_SAFE_CODECS = {"blosc", "zstd", "zlib", "gzip", "lz4", "bz2", "lzma", "delta", "shuffle", "fixedscaleoffset", "crc32c"}
_TIME_UNITS = {"millisecond": "ms", "second": "s", "minute": "min", "hour": "h"}


def read_ome_zarr(path: Path, options: ReadOptions) -> Raster:
    zarr = import_extra("zarr", "zarr")
    with wrap_decoder_errors(_FORMAT_NAME):
        try:
            root = zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r", use_consolidated=False)
        except (FileNotFoundError, zarr.errors.ContainsArrayError) as error:
            raise InvalidInputError(f"not {_FORMAT_NAME}: it is not a Zarr group") from error
        group, level = _find_image(root, options.series, zarr.Group)
        attributes = _get_attributes(group)
        multiscale = attributes["multiscales"][0]
        dataset = next(item for item in multiscale["datasets"] if level in (None, item["path"]))
        array = group[dataset["path"]]
        _check_codecs(array)
        chunk_bytes = int(np.prod(array.chunks)) * array.dtype.itemsize
        check_bytes(chunk_bytes, "one chunk", "save it with smaller chunks")
        axes = multiscale.get("axes", "tczyx"[-array.ndim :])  # versions before 0.3 have no axes
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
        letters = choose_axes("".join(map(_get_axis_letter, axes)), array.shape, options.axes)
        calibration = _read_calibration(letters, axes, [dataset, multiscale])
        channel_names = [str(item.get("label") or "") for item in attributes.get("omero", {}).get("channels", [])]
    if not {"X", "Y"} <= set(letters) or len(letters) != array.ndim:
        raise InvalidInputError(f"its axes {letters} do not describe an image of shape {array.shape}: add axes=")
    kept = [axis for axis, letter in enumerate(letters) if array.shape[axis] > 1 or letter in "XY"]

    def read_box(box: Box) -> Array:
        slices = dict(zip(kept, to_slices(box), strict=True))
        with wrap_decoder_errors(_FORMAT_NAME):
            values = array[tuple(slices.get(axis, 0) for axis in range(array.ndim))]
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    raster = create_raster(
        read_box, "".join(letters[axis] for axis in kept), [array.shape[axis] for axis in kept], array.dtype
    )
    raster.set_band_names(channel_names)
    raster.pixel_size = compute_pixel_size([calibration], raster.axes)
    raster.set_writer(Writer(".ome.tif", partial(write_tiff, OutputFormat(raster.axes, [calibration], [{}], None))))
    return raster


def _get_attributes(group: Any) -> dict[str, Any]:
    attributes = dict(group.attrs)
    return attributes.get("ome", attributes)  # nested since version 0.5


def _find_image(root: Any, series: str | None, group_type: type) -> tuple[Any, str | None]:
    """The group of an image, and the path of a level in it or None for full resolution."""
    if series:
        if series not in root:
            raise InvalidInputError(f"it has no image or level {series!r}; it has {format_names(sorted(root))}")
        if not isinstance(root[series], group_type):
            parent, _, level = series.rpartition("/")
            return root[parent] if parent else root, level
        root = root[series]
    images = _list_images(root)
    if len(images) != 1:
        found = f"the images {format_names([image.path for image in images])}: choose one with series=PATH"
        raise InvalidInputError(f"it contains {found if images else 'no image with OME multiscales metadata'}")
    return images[0], None


def _list_images(group: Any) -> list[Any]:
    if "multiscales" in _get_attributes(group):
        return [group]
    return [image for _, child in sorted(group.groups(), key=lambda item: item[0]) for image in _list_images(child)]


def _check_codecs(array: Any) -> None:
    if array.metadata.zarr_format == 2:
        for codec in (*array.filters, *array.compressors):
            if codec.codec_id not in _SAFE_CODECS:
                raise InvalidInputError(f"its codec {codec.codec_id!r} is not supported")


def _get_axis_letter(axis: dict[str, Any]) -> str:
    name = axis["name"].upper()
    return name if name in ("X", "Y", "Z", "C", "T") else "C" if axis.get("type") == "channel" else "T"


def _read_calibration(letters: str, axes: list[dict[str, Any]], sources: list[dict[str, Any]]) -> Calibration:
    """The scales of the level and of the whole image are multiplied."""
    transformations = [item for source in sources for item in source.get("coordinateTransformations", [])]
    scales = np.prod([np.ones(len(axes)), *(item["scale"] for item in transformations if "scale" in item)], 0)
    metadata: dict[str, Any] = {}
    sides = {}
    for letter, axis, scale in zip(letters, axes, np.abs(scales).tolist(), strict=False):
        unit = axis.get("unit")
        if unit and letter in "XYZ":
            sides[letter] = (scale, normalise_unit(unit))
            metadata |= {f"PhysicalSize{letter}": scale, f"PhysicalSize{letter}Unit": normalise_unit(unit)}
        elif letter == "T" and unit in _TIME_UNITS:
            metadata |= {"TimeIncrement": scale, "TimeIncrementUnit": _TIME_UNITS[unit]}
    return Calibration("ome", metadata, sides, [])

"""Writes labels and maps in the input's TIFF variant, a page or a tile at a time."""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile

from snn_torch.io.boxes import Canvas, get_box_shape, get_full_box, split_box
from snn_torch.io.contents import Array, Box
from snn_torch.io.geo import GeoMetadata
from snn_torch.io.tiff import geo
from snn_torch.io.tiff.calibration import Calibration

MAX_UNTILED_BYTES = 1 << 26  # bytes in a page. Smaller pages have strips, because ImageJ cannot read tiles
_TILE_SIDE = 256
_CHUNK_VALUES = 1 << 23  # values that are taken from the canvas at once
_MAX_CLASSIC_BYTES = 2**32 - 2**28  # of pixel data in a file with 32-bit offsets
_PAGE_OPTIONS: dict[str, Any] = {"photometric": "minisblack", "compression": "zlib", "compressionargs": {"level": 1}}


class OutputFormat(NamedTuple):
    """What an output inherits from its input."""

    axes: str
    calibrations: list[Calibration]  # for each series
    tag_options: list[dict[str, Any]]  # resolution and orientation, for each series
    geo_metadata: GeoMetadata | None

    @property
    def has_positions(self) -> bool:
        """Whether the first axis enumerates the file's series."""
        return len(self.calibrations) > 1


def write_tiff(output_format: OutputFormat, file: BinaryIO, canvas: Canvas, colours: Array) -> None:
    rank, is_geotiff = len(output_format.axes), output_format.geo_metadata is not None
    axes, shape = _get_series_layout(output_format, canvas.shape)
    is_tiled = is_geotiff or math.prod(canvas.shape[rank - 2 : rank]) * canvas.dtype.itemsize > MAX_UNTILED_BYTES
    metadata_format = _choose_metadata_format(output_format, axes, canvas.nbytes)
    is_ome, is_imagej = metadata_format == "ome", metadata_format == "imagej"
    if is_ome:  # OME stores positions on its tile axis
        axes = axes.replace("P", "R")
    options = _get_page_options(output_format, canvas, colours)
    series_shape = (1, *canvas.shape[1:]) if output_format.has_positions else canvas.shape
    with tifffile.TiffWriter(file, bigtiff=canvas.nbytes > _MAX_CLASSIC_BYTES, ome=is_ome, imagej=is_imagej) as tiff:
        for index, series in enumerate(split_box(get_full_box(canvas.shape), series_shape)):
            pages = _split_pages(series, rank, is_interleaved=is_geotiff)
            tiff.write(
                (segment for page in pages for segment in _read_segments(canvas, page, rank, is_tiled)),
                shape=shape,
                dtype=canvas.dtype,
                tile=(_TILE_SIDE, _TILE_SIDE) if is_tiled else None,
                metadata=None
                if is_geotiff and rank == 2
                else {"axes": axes} | output_format.calibrations[index].metadata,
                buffersize=_CHUNK_VALUES,
                **output_format.tag_options[index] | options,
            )


def write_frames_as_bands(
    profile: dict[str, Any], frame_names: list[str], file: BinaryIO, canvas: Canvas, colours: Array
) -> None:
    """A canvas of [frames, rows, columns] or [frames, rows, columns, clusters] as one page, as a GIS expects."""
    names, has_memberships = frame_names, len(canvas.shape) > 3
    if has_memberships:
        names = [f"{name} membership {index + 1}" for name in frame_names for index in range(canvas.shape[3])]
    pages = _split_pages(get_full_box(canvas.shape), 3, is_interleaved=False)
    tifffile.imwrite(
        file,
        (tile for page in pages for tile in _read_segments(canvas, page, 3, is_tiled=True)),
        shape=(len(names), *canvas.shape[1:3]),
        dtype=canvas.dtype,
        bigtiff=canvas.nbytes > _MAX_CLASSIC_BYTES,
        tile=(_TILE_SIDE, _TILE_SIDE),
        planarconfig="separate",
        metadata=None,
        buffersize=_CHUNK_VALUES,
        extratags=geo.create_tags(profile, names, nodata=None if has_memberships else 0),
        **_PAGE_OPTIONS,
    )


def _get_series_layout(output_format: OutputFormat, canvas_shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The axes and shape of one series. A GIS expects memberships as samples of one page, and Fiji as pages."""
    start, rank = int(output_format.has_positions), len(output_format.axes)
    axes, shape, cluster_shape = output_format.axes[start:], canvas_shape[start:rank], canvas_shape[rank:]
    if output_format.geo_metadata:
        return (axes + "S", shape + cluster_shape) if math.prod(cluster_shape) > 1 else (axes, shape)
    if cluster_shape:
        return f"{axes[:-2]}C{axes[-2:]}", (*shape[:-2], *cluster_shape, *shape[-2:])
    return axes, shape


def _get_page_options(output_format: OutputFormat, canvas: Canvas, colours: Array) -> dict[str, Any]:
    """The compression, palette and GeoTIFF tags, as arguments of `TiffWriter.write`."""
    options = dict(_PAGE_OPTIONS)
    metadata, has_labels = output_format.geo_metadata, canvas.dtype.kind == "u"
    if has_labels and (len(colours) <= 256 or metadata):
        palette = np.zeros((3, 256**canvas.dtype.itemsize), np.uint16)
        palette[:, : len(colours)] = colours.T * np.uint16(257)
        options |= {"photometric": "palette", "colormap": palette}
    if metadata and len(canvas.shape) > len(output_format.axes):
        names = [f"membership {index + 1}" for index in range(canvas.shape[-1])]
        options["extratags"] = geo.create_tags(metadata.profile, names, nodata=None)
        options["planarconfig"] = "contig" if len(names) > 1 else None
    elif metadata:
        options["extratags"] = geo.create_tags(metadata.profile, ["cluster" if has_labels else "confidence"], nodata=0)
    return options


def _choose_metadata_format(output_format: OutputFormat, axes: str, byte_count: int) -> str | None:
    """The input's format, if it supports `axes`. Otherwise ImageJ's, without which Fiji shows no channels."""
    if output_format.geo_metadata:
        return None
    input_format = output_format.calibrations[0].metadata_format
    if input_format == "ome" and set(axes) <= set("TZCRPYX") and axes.endswith("YX") and len(set(axes)) == len(axes):
        return input_format
    is_hyperstack = axes == "".join(letter for letter in "TZCYX" if letter in axes)
    fits_imagej = is_hyperstack and not output_format.has_positions and byte_count <= _MAX_CLASSIC_BYTES
    return "imagej" if fits_imagej and (input_format or len(axes) > 2) else None


def _split_pages(series: Box, rank: int, is_interleaved: bool) -> Iterator[Box]:
    steps = [1] * len(series)
    end = len(series) if is_interleaved else rank
    steps[rank - 2 : end] = get_box_shape(series[rank - 2 : end])
    return split_box(series, steps)


def _read_segments(canvas: Canvas, page: Box, rank: int, is_tiled: bool) -> Iterator[Array]:
    """The page, or its tiles in order."""
    steps = list(get_box_shape(page))
    if is_tiled:
        steps[rank - 2 : rank] = (
            _TILE_SIDE,
            _TILE_SIDE * max(1, _CHUNK_VALUES // (_TILE_SIDE**2 * math.prod(steps[rank:]))),
        )
    for box in split_box(page, steps):
        block = canvas.read_box(box).reshape(*get_box_shape(box[rank - 2 : rank]), -1)
        yield from np.split(block, range(_TILE_SIDE, block.shape[1], _TILE_SIDE), 1) if is_tiled else [block]

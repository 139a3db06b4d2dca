"""A TIFF as a raster. tifffile reads its structure; GDAL decodes its pixels if it is georeferenced or has a mask."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tifffile

from snn_torch.io import gdal
from snn_torch.io.boxes import stack_arrays
from snn_torch.io.checks import InvalidInputError
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.geo import GeoMetadata, read_metadata
from snn_torch.io.raster import Raster, Writer, choose_axes, create_raster
from snn_torch.io.tiff import gdal_reader, geo
from snn_torch.io.tiff.calibration import compute_pixel_size, read_calibrations
from snn_torch.io.tiff.colour import interpret_samples
from snn_torch.io.tiff.errors import raise_on_damage
from snn_torch.io.tiff.gdal_reader import GdalReader
from snn_torch.io.tiff.segments import SegmentReader
from snn_torch.io.tiff.series import choose_series
from snn_torch.io.tiff.writing import OutputFormat, write_tiff

_ORIENTATION_TAG = 274


def read_tiff(path: Path, options: ReadOptions) -> Raster:
    # `_multifile=False`: OME metadata may name other files, which must not be opened.
    with raise_on_damage(), tifffile.TiffFile(path, _multifile=False) as tiff:
        selected, warning_messages = choose_series(tiff, options.series)
        first = selected[0]
        if tiff.is_ome and first.kind == "generic":
            warning_messages.append("its OME metadata names other files or is inconsistent: only this file is read")
        metadata, sidecars = _read_geo_metadata(path, first)
        readers: Sequence[GdalReader | SegmentReader]
        if metadata and all(map(gdal_reader.is_supported, selected)):
            readers = [GdalReader(path, series, metadata, sidecars, options.nodata is None) for series in selected]
            gdal_colours = metadata.band_colours
        else:
            readers, gdal_colours = [SegmentReader(path, series) for series in selected], None
        raster = _stack_positions(readers, choose_axes(_get_axes(first, options), first.shape, options.axes))
        raster.warning_messages, raster.sidecar_paths = warning_messages, list(sidecars)
        calibrations = read_calibrations(tiff, selected)
        raster.pixel_size = compute_pixel_size(calibrations, raster.axes)
        if metadata:
            raster.is_georeferenced, raster.georeference = bool(metadata.profile), metadata.georeference
            raster.pixel_size = metadata.pixel_size or raster.pixel_size
            if len(selected) > 1 or len(first) > 1 or not gdal_colours:  # often only the first page has the tag
                raster.nodata = metadata.nodata
        tag_options = [_get_tag_options(series.keyframe) for series in selected]
        write = partial(write_tiff, OutputFormat(raster.axes, calibrations, tag_options, metadata))
        raster.set_writer(Writer(".tif", write, sidecars=geo.create_crs_sidecars(metadata.profile) if metadata else ()))
        raster = interpret_samples(raster, first.keyframe, options.is_mask, gdal_colours)
    raster.set_band_names(metadata.band_names if metadata else calibrations[0].channel_names)
    if missing_count := sum(reader.missing_page_count for reader in readers):
        raster.warning_messages.append(f"{missing_count:,} of its planes are missing, and get 0")
    return raster


def _stack_positions(readers: Sequence[GdalReader | SegmentReader], axes: str) -> Raster:
    """A raster of the series that `readers` decode. Several series get a leading position axis."""

    def read_positions(box: Box) -> Array:
        return stack_arrays([readers[index](box[1:]) for index in box[0]])

    first = readers[0]
    if len(readers) == 1:
        raster = create_raster(first, axes, first.shape, first.dtype)
    else:
        raster = create_raster(read_positions, "P" + axes, (len(readers), *first.shape), first.dtype)
    raster.is_striped = first.is_striped
    if len(re.findall("[IQ]", axes)) == 1 and "Z" not in axes:  # tifffile's letters for an unknown axis
        depth, channels = (re.sub("[IQ]", letter, axes) for letter in "ZC")
        raster.notes.append(f"its pages are read as separate images; axes={depth} is depth, axes={channels} channels")
    return raster


def _read_geo_metadata(path: Path, series: Any) -> tuple[GeoMetadata | None, gdal.Sidecars]:
    """The metadata, or None for a file that does not need GDAL; and the sidecars that affect the reading."""
    sidecars = gdal.list_tiff_sidecars(path)
    has_mask_page = any(other.keyframe.is_mask for other in series.parent.series)
    if not (geo.has_geo_tags(series.keyframe) or has_mask_page or any(map(Path.is_file, sidecars))):
        return None, sidecars
    gdal.check_crs_text(str(series.keyframe.tags.valueof("GeoAsciiParamsTag")))
    sidecars |= gdal.list_metadata_files(path)
    with gdal_reader.create_page_opener(path, series.keyframe, sidecars)() as dataset:
        return read_metadata(dataset), sidecars


def _get_axes(series: Any, options: ReadOptions) -> str:
    """An array of [height, width, bands] that was saved without its axes becomes many very narrow pages."""
    if not options.axes and series.axes in ("QYX", "IYX") and series.shape[2] <= 16 < min(series.shape[:2]):
        raise InvalidInputError(f"shape {series.shape} has ambiguous axes: add axes=YXC, or axes=ZYX for a stack")
    return series.axes.replace("P", "Q")  # P is a phase in tifffile, but a position here


def _get_tag_options(page: Any) -> dict[str, Any]:
    """With the same orientation tag, labels align with their image whether or not a viewer applies it."""
    tags, options = page.tags, dict[str, Any]()
    if all(name in tags and all(tags[name].value) for name in ("XResolution", "YResolution")):
        options["resolution"] = (tags["XResolution"].value, tags["YResolution"].value)
        options["resolutionunit"] = page.resolutionunit
    if (orientation := tags.valueof(_ORIENTATION_TAG)) in range(2, 9):
        options["extratags"] = [(_ORIENTATION_TAG, "H", 1, orientation, False)]
    return options

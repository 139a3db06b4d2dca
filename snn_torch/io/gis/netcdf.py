"""NetCDF: the variables on one grid are the bands, and a time dimension gives frames."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io import gdal
from snn_torch.io.boxes import concatenate_bands, get_box_shape
from snn_torch.io.checks import InvalidInputError
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.geo import GeoMetadata, read_metadata
from snn_torch.io.gis.dataset import apply_geo_metadata
from snn_torch.io.raster import Raster, create_raster, format_names
from snn_torch.io.tiff.writing import write_frames_as_bands

_TIME_DIMENSION = re.compile(r"t|(.*_)?(time|date)\d*(_.*)?", re.IGNORECASE)
_X_COORDINATES = ("x", "lon", "longitude")
_COORDINATE_VARIABLE = re.compile(r".*_(bnds|bounds)|(nav_)?(lat(itude)?|lon(gitude)?)", re.IGNORECASE)


class _Variable(NamedTuple):
    name: str
    shape: tuple[int, int]
    band_numbers: Array  # GDAL's, as [frames, bands]
    band_names: list[str]
    frame_names: list[str]
    dtype: Any
    packing: tuple[float, float]  # scale and offset
    metadata: GeoMetadata


@contextmanager
def _open_variable(path: Path, name: str = "") -> Iterator[Any]:
    """The netCDF library needs a real path, so GDAL is told that the directory has no other file."""
    rasterio = gdal.import_rasterio()
    with rasterio.Env(
        GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_PAM_ENABLED=False, GDAL_NETCDF_ASSUME_LONGLAT=True
    ):
        dataset_name = f'NETCDF:"{path.absolute()}":{name}' if name else str(path.absolute())
        with gdal.open_by_name(dataset_name, "netCDF") as dataset:
            yield dataset


def _describe_variable(path: Path, name: str, has_frames: bool) -> _Variable:
    with _open_variable(path, name) as dataset:
        tags, scale, offset = dataset.tags(), dataset.scales[0], dataset.offsets[0]
        gdal.check_crs_text(" ".join(tags.values()))
        dimensions = re.findall(r"[^{},]+", tags.get("NETCDF_DIM_EXTRA", ""))
        sizes = [int(re.findall(r"\d+", tags[f"NETCDF_DIM_{dimension}_DEF"])[0]) for dimension in dimensions]
        time = next((item for item in dimensions if has_frames and _TIME_DIMENSION.fullmatch(item)), None)
        numbers = np.arange(1, dataset.count + 1)[None]
        if time:
            axis = dimensions.index(time)
            numbers = np.moveaxis(numbers.reshape(sizes), axis, 0).reshape(sizes[axis], -1)
        stem = name.rpartition("/")[2]
        return _Variable(
            name,
            dataset.shape,
            numbers,
            [stem] if numbers.shape[1] == 1 else [f"{stem}_{index + 1}" for index in range(numbers.shape[1])],
            [f"{time} {dataset.tags(int(number)).get(f'NETCDF_DIM_{time}', number)}" for number in numbers[:, 0]],
            np.result_type(dataset.dtypes[0], *([] if (scale, offset) == (1, 0) else [np.float32])),
            (scale, offset),
            _read_variable_metadata(dataset),
        )


def _choose_variables(path: Path, options: ReadOptions) -> tuple[list[_Variable], list[str]]:
    """Those with the grid and time steps of `series`, or else of the largest variable; and the other names."""
    with _open_variable(path) as dataset:
        names = [name.rpartition(":")[2] for name in dataset.subdatasets] or [dataset.tags(1)["NETCDF_VARNAME"]]
    if options.series and options.series not in names:
        raise InvalidInputError(f"it has no variable {options.series!r}; the variables are {format_names(names)}")
    candidates = [name for name in names if not _COORDINATE_VARIABLE.fullmatch(name.rpartition("/")[2])] or names
    has_frames = options.axes != "CYX"
    variables = [
        _describe_variable(path, name, has_frames) for name in ([options.series] if options.series else candidates)
    ]

    def get_grid(variable: _Variable) -> tuple[Any, ...]:
        return variable.shape, len(variable.band_numbers), variable.metadata.profile.get("transform")

    largest = max(variables, key=lambda variable: math.prod(variable.shape) * variable.band_numbers.size)
    selected = [variable for variable in variables if get_grid(variable) == get_grid(largest)]
    return selected, [variable.name for variable in variables if get_grid(variable) != get_grid(largest)]


def _check_dimension_order(path: Path, variable: _Variable) -> None:
    """GDAL takes the last two dimensions as Y and X, even if the file's X coordinate contradicts that."""
    for name in _X_COORDINATES:
        try:
            with _open_variable(path, name) as dataset:
                x = dataset.read(1)
        except InvalidInputError:  # there is no such variable
            continue
        if len(x) > 1:  # a curvilinear grid
            continue
        matches_grid = x.size == variable.shape[1]
        transform = variable.metadata.profile.get("transform")
        if transform and name != "x" and variable.shape[0] == variable.shape[1]:
            distance = (x[0, 0] - transform.c + 180) % 360 - 180  # GDAL may shift longitudes by 360 degrees
            matches_grid &= abs(distance) <= abs(transform.a)
        if not matches_grid:
            raise InvalidInputError(
                f"{name} is not the last dimension of {variable.name}; expected the order (..., y, x): "
                "transpose it, for example with xarray or ncpdq"
            )
        return


def _read_variable_metadata(dataset: Any) -> GeoMetadata:
    """GDAL names plain longitudes and latitudes CRS84, which other files name EPSG:4326."""
    metadata = read_metadata(dataset)
    if metadata.georeference is None or str(dataset.crs) != "OGC:CRS84":
        return metadata
    crs = type(dataset.crs).from_epsg(4326)
    return metadata._replace(
        profile=metadata.profile | {"crs": crs}, georeference=metadata.georeference._replace(crs=crs)
    )


def read_netcdf(path: Path, options: ReadOptions) -> Raster:
    if options.axes not in (None, "TYX", "CYX"):
        raise InvalidInputError(f"axes={options.axes} does not apply to NetCDF: axes=CYX reads time steps as bands")
    variables, other_names = _choose_variables(path, options)
    first, dtype = variables[0], np.result_type(*(variable.dtype for variable in variables))
    _check_dimension_order(path, first)
    frame_count, band_names = len(first.band_numbers), [name for item in variables for name in item.band_names]

    def read_variable(variable: _Variable, frames: range, rows: range, columns: range) -> Array:
        numbers = variable.band_numbers[frames.start : frames.stop].ravel().tolist()
        with _open_variable(path, variable.name) as dataset:
            values = gdal.read_window(dataset, numbers, rows, columns, options.nodata is None, dtype)
        if variable.packing != (1, 0):  # files of one product may be packed differently
            data = np.ma.getdata(values)
            data *= variable.packing[0]
            data += variable.packing[1]
        return values.reshape(len(rows), len(columns), len(frames), -1).transpose(2, 0, 1, 3)

    def read_box(box: Box) -> Array:
        frames, rows, columns = box[:3] if frame_count > 1 else (range(1), *box[:2])
        parts = [read_variable(variable, frames, rows, columns) for variable in variables]
        return concatenate_bands(parts).reshape(get_box_shape(box))

    start = 0 if frame_count > 1 else 1
    raster = create_raster(read_box, "TYXC"[start:], (frame_count, *first.shape, len(band_names))[start:], dtype)
    raster.is_striped = True
    raster.set_band_names(band_names)
    metadata = next((variable.metadata for variable in variables if "crs" in variable.metadata.profile), first.metadata)
    apply_geo_metadata(raster, metadata)
    if frame_count > 1:
        write = partial(write_frames_as_bands, metadata.profile, first.frame_names)
        raster.set_writer(raster.writers["labels"]._replace(write=write))
        raster.notes.append("each time step is labelled, as a band of the output; to cluster along time, add axes=CYX")
    if other_names:
        raster.notes.append(f"left out: {format_names(other_names)} (another grid); to read one, add series=NAME")
    if metadata.georeference is None:
        raster.warning_messages.append("GDAL finds no regular grid in it, so its outputs are not georeferenced")
    return raster

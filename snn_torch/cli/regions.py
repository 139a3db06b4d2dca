"""The connected regions of a labelled file: their minimum size, their table and their polygons."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snn_torch.cli.labelling import LabelStatistics
from snn_torch.io.boxes import Canvas, get_box_shape
from snn_torch.io.contents import Array, Box
from snn_torch.io.raster import SPATIAL_AXES, Raster
from snn_torch.io.tables.text import format_rows
from snn_torch.regions import polygons
from snn_torch.regions.components import RegionMap
from snn_torch.regions.measurement import measure_regions
from snn_torch.regions.sieve import compute_sieved_numbers

_FRAME_COLUMNS = {"T": "time", "R": "position", "P": "position"}
_UNIT_LETTERS = str.maketrans("²³µ", "23u")
_CHUNK_VALUES = 1 << 18  # cells that are formatted at once


def check_polygon_support(raster: Raster) -> None:
    if (
        raster.georeference is None
        or raster.georeference.affine.shape != (3, 3)
        or "".join(raster.select_spatial(raster.axes)) != "YX"
    ):
        raise ValueError("polygons=true needs a two-dimensional image with a geotransform; objects=true needs none")
    polygons.import_libraries()


def read_frame_numbers(raster: Raster, canvas: Canvas, frame: tuple[int, ...], box: Box) -> Array:
    """The cluster numbers in a spatial `box`."""
    return canvas.read_box(raster.expand_box(frame, box)).reshape(get_box_shape(box))


def sieve_labels(
    raster: Raster, canvas: Canvas, statistics: LabelStatistics, min_size: int, scratch_directory: Path
) -> tuple[Canvas, LabelStatistics, int]:
    """New labels, their statistics, and the number of pixels that changed."""
    sieved, changed_count = Canvas(canvas.shape, canvas.dtype, scratch_directory), 0
    new_statistics = LabelStatistics(len(statistics.sizes) - 1)
    new_statistics.unassigned_count = statistics.unassigned_count
    axes = "".join(raster.select_spatial(raster.axes))
    for frame in raster.iterate_frames():
        regions = _find_regions(raster, canvas, frame, scratch_directory)
        new_numbers = compute_sieved_numbers(regions, min_size)
        changed_count += int(regions.sizes[new_numbers != regions.numbers].sum())
        pixel_size = raster.pixel_size.get_size(frame) if raster.pixel_size else None
        for box in regions.iterate_boxes():
            numbers = new_numbers[regions.read_regions(box)]
            new_statistics.add_numbers(numbers, axes, box, pixel_size)
            sieved.write_box(raster.expand_box(frame, box), numbers)
    return sieved, new_statistics, changed_count


def write_objects(
    raster: Raster,
    canvas: Canvas,
    cluster_names: list[str] | None,
    table_file: BinaryIO | None,
    polygon_file: BinaryIO | None,
    scratch_directory: Path,
) -> int:
    """Write the same columns as CSV, as a GeoPackage, or as both. Returns the number of objects."""
    object_count = 0
    with tempfile.TemporaryDirectory() as directory:
        polygon_path = Path(directory, "objects.gpkg")  # GDAL needs a path with this suffix
        for frame_index, frame in enumerate(raster.iterate_frames()):
            regions = _find_regions(raster, canvas, frame, scratch_directory)
            if polygon_file:
                polygons.check_polygon_limits(regions)
            columns = _compute_columns(raster, frame, regions, cluster_names, object_count + 1)
            object_count += regions.region_count
            if table_file:
                _write_rows(table_file, columns, has_header=not frame_index)
            if polygon_file and raster.georeference:
                polygons.append_polygons(polygon_path, regions, raster.georeference, columns)
        if polygon_file:
            with polygon_path.open("rb") as file:
                shutil.copyfileobj(file, polygon_file)
    return object_count


def _find_regions(raster: Raster, canvas: Canvas, frame: tuple[int, ...], scratch_directory: Path) -> RegionMap:
    read_numbers = partial(read_frame_numbers, raster, canvas, frame)
    return RegionMap(read_numbers, raster.select_spatial(raster.shape), scratch_directory)


def _compute_columns(
    raster: Raster, frame: tuple[int, ...], regions: RegionMap, cluster_names: list[str] | None, first_number: int
) -> dict[str, Array]:
    pixel_size: float | Callable[[range], Array] = raster.pixel_size.get_size(frame) if raster.pixel_size else 1.0
    measurements = measure_regions(
        regions, lambda box: raster.read_part(frame, box).values, len(raster.names), raster.pixel_bytes, pixel_size
    )
    count, numbers, axes = regions.region_count, regions.numbers[1:], raster.select_spatial(raster.axes)
    columns: list[tuple[str, Array]] = [("object", np.arange(first_number, first_number + count))]
    frame_axes = [letter for letter in raster.axes if letter not in SPATIAL_AXES]
    for letter, index in zip(frame_axes, frame, strict=True):
        columns.append((_FRAME_COLUMNS.get(letter, "page"), np.full(count, index)))
    columns.append(("cluster", numbers.astype(np.int32)))
    if cluster_names:
        columns.append(("cluster_name", np.array(["", *cluster_names], object)[numbers]))
    columns.append(("voxels" if "Z" in axes else "pixels", regions.sizes[1:]))
    if raster.pixel_size:
        unit = raster.pixel_size.unit.translate(_UNIT_LETTERS)
        columns.append((f"{'volume' if unit.endswith('3') else 'area'}_{unit}", measurements.measures))
    centroids = measurements.centroids.T[[axes.index(letter) for letter in sorted(axes)]]
    columns += zip(("centroid_x", "centroid_y", "centroid_z"), centroids, strict=False)
    if raster.georeference:
        coordinates = _convert_to_world(centroids, raster.georeference.affine)
        columns += zip(("world_x", "world_y", "world_z"), coordinates, strict=False)
    columns += zip((f"mean_{name}" for name in raster.names), measurements.means.T, strict=True)
    return _assign_unique_names(columns)


def _convert_to_world(centroids: Array, affine: Array) -> Array:
    """From indices as [XYZ, objects]. A 3 x 3 transform maps to a pixel's corner, and a 4 x 4 one to its centre."""
    indices = centroids[:2] + 0.5 if len(affine) == 3 else centroids
    return affine[:-1, : len(indices)] @ indices + affine[:-1, -1:]


def _assign_unique_names(columns: list[tuple[str, Array]]) -> dict[str, Array]:
    """Bands may share a name, and a GeoPackage ignores case."""
    result: dict[str, tuple[str, Array]] = {}
    for index, (name, column) in enumerate(columns, 1):
        while name.casefold() in result:
            name += f".{index}"
        result[name.casefold()] = name, column
    return dict(result.values())


def _write_rows(file: BinaryIO, columns: dict[str, Array], has_header: bool) -> None:
    if has_header:
        file.write(f"{format_rows([[*columns]], ',')[0]}\r\n".encode(errors="replace"))
    formats = [
        {"i": "%d", "O": "%s"}.get(column.dtype.kind, "%.12g" if name.startswith("world_") else "%.8g")
        for name, column in columns.items()
    ]
    template, chunk_rows = ",".join(formats) + "\r\n", 1 + _CHUNK_VALUES // len(columns)
    for start in range(0, len(columns["object"]), chunk_rows):
        cells = [_convert_to_cells(column[start : start + chunk_rows]) for column in columns.values()]
        file.write("".join(map(template.__mod__, zip(*cells, strict=True))).encode())


def _convert_to_cells(column: Array) -> list[object]:
    """Text is quoted and escaped once for each distinct value."""
    if column.dtype != object:
        return column.tolist()
    escaped = {text: format_rows([[text]], ",")[0] for text in set(column)}
    return [escaped[text] for text in column]

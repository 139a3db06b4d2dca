"""Regions as polygons in a GeoPackage. GDAL traces them, through rasterio, and writes them, through pyogrio."""

from collections.abc import Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io.boxes import to_slices
from snn_torch.io.checks import import_extra
from snn_torch.io.contents import Array
from snn_torch.io.gdal import import_rasterio
from snn_torch.io.raster import Georeference
from snn_torch.regions.components import RegionMap

# GDAL holds all polygons of an image in memory.
MAX_POLYGONS = 1 << 20
MAX_CORNERS = 1 << 23
_BATCH_SIZE = 1 << 13  # polygons
_CACHE_BYTES = 1 << 25


def import_libraries() -> tuple[Any, Any]:
    return import_extra("pyogrio.raw", "geo"), import_extra("shapely", "geo")


def check_polygon_limits(regions: RegionMap) -> None:
    advice = "set a larger minimum region size, or split the image"
    if regions.region_count > MAX_POLYGONS:
        raise ValueError(f"it has {regions.region_count:,} polygons; the limit is {MAX_POLYGONS:,}: {advice}")
    corner_count = 0
    for box in regions.iterate_boxes():
        indices = regions.read_regions(regions.extend_box(box))
        is_row_equal, is_column_equal = indices[:, 1:] == indices[:, :-1], indices[1:] == indices[:-1]
        is_straight = (is_row_equal[1:] & is_row_equal[:-1]) | (is_column_equal[:, 1:] & is_column_equal[:, :-1])
        corner_count += is_straight.size - int(np.count_nonzero(is_straight))
    if corner_count > MAX_CORNERS:
        raise ValueError(f"its polygons have {corner_count:,} corners; the limit is {MAX_CORNERS:,}: {advice}")


def append_polygons(path: Path, regions: RegionMap, georeference: Georeference, columns: dict[str, Array]) -> None:
    """Add a polygon for each region to the layer "objects". `columns` has a row for each region from 1."""
    writer, shapely = import_libraries()
    crs = georeference.crs.to_wkt(version="WKT2_2019") if georeference.crs else None
    options = {"layer": "objects", "driver": "GPKG", "geometry_type": "Polygon", "crs": crs}
    if not path.exists():  # so that an image without regions gets an empty layer
        writer.write(path, np.empty(0, object), [column[:0] for column in columns.values()], [*columns], **options)
    for batch in batched(_trace_polygons(regions, georeference), _BATCH_SIZE):
        rows, polygons = np.array([row for row, _ in batch]), [rings for _, rings in batch]
        rings = list(chain.from_iterable(polygons))
        offsets = [np.cumsum([0, *map(len, items)]) for items in (rings, polygons)]
        geometries = shapely.from_ragged_array(shapely.GeometryType.POLYGON, np.concatenate(rings), offsets)
        fields = [column[rows] for column in columns.values()]
        writer.write(path, shapely.to_wkb(geometries), fields, [*columns], append=True, **options)


def _trace_polygons(regions: RegionMap, georeference: Georeference) -> Iterator[tuple[int, list[Array]]]:
    """Each region's row in a table, and its rings. GDAL reads a compressed copy of the regions a line at a time."""
    rasterio, features = import_rasterio(), import_extra("rasterio.features", "geo")
    height, width = regions.shape
    transform = rasterio.Affine(*georeference.affine[:2].ravel())
    profile = {"width": width, "height": height, "count": 1, "dtype": "int32", "transform": transform}
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), rasterio.MemoryFile() as file:
        with file.open(driver="GTiff", compress="zstd", zstd_level=1, bigtiff="yes", **profile) as dataset:
            for box in regions.iterate_boxes():
                window = rasterio.windows.Window.from_slices(*to_slices(box))
                dataset.write(regions.read_regions(box), 1, window=window)
        with file.open(driver="GTiff") as dataset:
            for polygon, region in features.shapes(rasterio.band(dataset, 1), transform=transform):
                if region:
                    yield int(region) - 1, [np.array(ring) for ring in polygon["coordinates"]]

"""Polygons from GeoJSON, GeoPackage and Shapefile, rasterised window by window on an image's grid."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io import gdal
from snn_torch.io.boxes import get_box_shape
from snn_torch.io.checks import InvalidInputError, import_extra, wrap_decoder_errors
from snn_torch.io.contents import Array, Box
from snn_torch.io.raster import Georeference, Raster, create_raster

# GDAL chooses a driver by a file's content, and some drivers open the URLs in it.
_SIGNATURES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
SUFFIXES = (".geojson", ".json", *_SIGNATURES)
_SEGMENTS_PER_SIDE = 256  # of the image; an edge that is straight in one CRS is curved in another


class Polygons(NamedTuple):
    geometries: Array  # of Shapely polygons
    crs: Any
    is_crs_implied: bool  # GeoJSON is in degrees by its standard, but annotation tools write pixel coordinates
    sidecar_paths: list[Path]


def read_polygons(path: Path) -> Polygons:
    shapely, suffix = import_extra("shapely", "geo"), path.suffix.lower()
    with wrap_decoder_errors("a file of polygons"):
        geometries, crs = _read_layer(path, _SIGNATURES[suffix]) if suffix in _SIGNATURES else _read_geojson(path)
        parts = shapely.get_parts(shapely.get_parts(geometries))  # a collection may hold multipolygons
        parts = parts[(shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)]
        if not len(parts):
            raise InvalidInputError("it contains no polygon")
        is_crs_implied = crs is None and suffix not in _SIGNATURES
        gdal.check_crs_text(crs := "EPSG:4326" if is_crs_implied else crs or "")
        crs = gdal.import_rasterio().CRS.from_user_input(crs) if crs else None
    sidecar_paths = [path.with_suffix(".prj"), path.with_suffix(".shx")] if suffix == ".shp" else []
    return Polygons(parts, crs, is_crs_implied, sidecar_paths)


def _read_layer(path: Path, signature: bytes) -> tuple[Array, str | None]:
    import shapely

    with path.open("rb") as file:
        if file.read(len(signature)) != signature:
            raise InvalidInputError(f"damaged, or not a {path.suffix} file")
    pyogrio = import_extra("pyogrio", "geo")
    layers = [name for name, geometry_type in pyogrio.list_layers(path.absolute()) if geometry_type]
    if len(layers) != 1:
        raise InvalidInputError(f"expected one layer of polygons; got {len(layers)}: {', '.join(layers)}")
    metadata, _, geometries, _ = pyogrio.raw.read(path.absolute(), layer=layers[0], columns=[], force_2d=True)
    return shapely.from_wkb(geometries), metadata["crs"]


def _read_geojson(path: Path) -> tuple[Array, str | None]:
    """Not through GDAL, which downloads a CRS that is given as a link."""
    from shapely.geometry import shape

    document = json.loads(path.read_bytes())
    features = document if isinstance(document, list) else document.get("features", [document])
    geometries = [feature.get("geometry", feature) for feature in features]
    crs = None
    if isinstance(document, dict) and document.get("crs"):
        match = re.search(r"EPSG:[\d.]*:?(?<=:)(\d+)$|CRS84$", document["crs"]["properties"].get("name", ""))
        if not match:
            raise InvalidInputError("its crs member is not an EPSG code")
        crs = f"EPSG:{match[1] or 4326}"
    return np.array([shape(geometry) for geometry in geometries if geometry], object), crs


def rasterise_polygons(polygons: Polygons, image: Raster) -> Raster:
    """A plane of `image` that is 1 where a pixel's centre is inside a polygon."""
    import shapely
    from rasterio import Affine, features

    height, width = (image.shape[image.axes.index(letter)] for letter in "YX")
    tree = shapely.STRtree(_convert_to_pixels(polygons, image, height, width))
    if not len(tree.query(shapely.box(0, 0, width, height), "intersects")):
        raise InvalidInputError("no polygon of the mask overlaps this file")

    def read_box(box: Box) -> Array:
        rows, columns = box
        shapes = tree.geometries[tree.query(shapely.box(columns.start, rows.start, columns.stop, rows.stop))]
        result = np.zeros(get_box_shape(box), np.uint8)
        if len(shapes):
            features.rasterize(shapes, out=result, transform=Affine.translation(columns.start, rows.start))
        return result

    mask = create_raster(read_box, "YX", (height, width), np.uint8)
    if image.georeference is None:
        mask.notes.append("the mask's polygons are read in pixel coordinates")
    return mask


def _convert_to_pixels(polygons: Polygons, image: Raster, height: int, width: int) -> Array:
    import shapely

    geometries, georeference = polygons.geometries, image.georeference
    if georeference is None and not image.is_georeferenced and (polygons.crs is None or polygons.is_crs_implied):
        return geometries
    if georeference is None or georeference.affine.shape != (3, 3):
        raise InvalidInputError("the mask's polygons need a map transform, which this file does not have")
    is_in_degrees = np.abs(shapely.total_bounds(geometries)).max() <= 360
    is_image_crs = polygons.is_crs_implied and not is_in_degrees
    if polygons.crs and georeference.crs and polygons.crs != georeference.crs and not is_image_crs:
        with wrap_decoder_errors("a mask for this file's coordinate system"):
            geometries = _reproject_polygons(polygons, georeference, height, width)
    inverse = np.linalg.inv(georeference.affine)
    return shapely.transform(geometries, lambda points: points @ inverse[:2, :2].T + inverse[:2, 2])


def _reproject_polygons(polygons: Polygons, georeference: Georeference, height: int, width: int) -> Array:
    """They are clipped first, because a projection is undefined or wrong far from the image."""
    import shapely
    from rasterio import warp

    x, y = georeference.affine[:2] @ [[-1, width + 1] * 2, [-1, -1, height + 1, height + 1], [1] * 4]
    left, bottom, right, top = warp.transform_bounds(georeference.crs, polygons.crs, x.min(), y.min(), x.max(), y.max())
    margin = (top - bottom) / 10
    # An image across the antimeridian has left > right.
    spans = [(left - margin, right + margin)] if left < right else [(left - margin, 180), (-180, right + margin)]
    clipped = [
        shapely.clip_by_rect(polygons.geometries, low, bottom - margin, high, top + margin) for low, high in spans
    ]
    parts = shapely.get_parts(np.concatenate(clipped))
    parts = shapely.segmentize(parts[~shapely.is_empty(parts)], (top - bottom) / _SEGMENTS_PER_SIDE)
    return shapely.transform(
        parts, lambda points: np.transpose(warp.transform(polygons.crs, georeference.crs, *points.T))
    )

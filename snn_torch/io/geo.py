"""A raster's georeferencing as GDAL reads it, and the area of its pixels."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from snn_torch.io.checks import import_extra
from snn_torch.io.contents import Array
from snn_torch.io.gdal import import_rasterio
from snn_torch.io.raster import Georeference, PixelSize

_EQUAL_AREA_CRS = "EPSG:6933"
_MAX_DISTORTION = 0.01  # within this, the projected area is reported, as in a GIS


class GeoMetadata(NamedTuple):
    profile: dict[str, Any]  # the georeferencing arguments of `rasterio.open`; may be empty
    nodata: float | None
    dtype: str
    band_names: list[str]
    band_colours: list[str]  # GDAL's colour interpretations, such as "red" or "alpha"
    georeference: Georeference | None
    pixel_size: PixelSize | None


def read_metadata(dataset: Any) -> GeoMetadata:
    control_points, control_point_crs = dataset.gcps
    profile = {"crs": dataset.crs or control_point_crs, "rpcs": dataset.rpcs}
    georeference = pixel_size = None
    if dataset.transform.is_identity:
        profile["gcps"] = control_points
    else:
        profile["transform"] = dataset.transform
        georeference = Georeference(_to_matrix(dataset.transform), dataset.crs)
        pixel_size = _compute_pixel_area(dataset.crs, dataset.transform, *dataset.shape) if dataset.crs else None
    return GeoMetadata(
        {key: value for key, value in profile.items() if value},
        dataset.nodata,
        dataset.dtypes[0],
        [name or "" for name in dataset.descriptions],
        [colour.name for colour in dataset.colorinterp],
        georeference,
        pixel_size,
    )


def create_sidecars(profile: dict[str, Any]) -> tuple[tuple[str, bytes], ...]:
    """The `.aux.xml` for an output that cannot store `profile`: the one that GDAL writes beside a PNG."""
    rasterio = import_rasterio()
    with rasterio.MemoryFile(filename="template.png") as image:
        directory = image.name.split("/")[-2]
        with rasterio.MemoryFile(dirname=directory, filename="template.png.aux.xml") as sidecar:
            image.open(driver="PNG", width=1, height=1, count=1, dtype="uint8", **profile).close()
            return ((".aux.xml", bytes(sidecar.getbuffer())),)


def _to_matrix(transform: Any) -> Array:
    return np.reshape(tuple(transform), (3, 3))


@lru_cache(8)
def _compute_pixel_area(crs: Any, transform: Any, height: int, width: int) -> PixelSize | None:
    """In degrees or on a Mercator map, a pixel's area on the ground depends on its row."""
    if not (crs.is_projected or crs.is_geographic):
        return None
    nominal_area = abs(transform.determinant) * crs.linear_units_factor[1] ** 2 if crs.is_projected else np.nan
    rows = np.linspace(0, height - 1, min(height, 512))
    columns = np.repeat(width // 2 + np.array([0, 1, 0]), len(rows))
    corners = _to_matrix(transform)[:2] @ [columns, np.r_[rows, rows, rows + 1], np.ones_like(columns)]
    try:
        projected = import_extra("rasterio.warp", "geo").transform(_remove_datum_shift(crs), _EQUAL_AREA_CRS, *corners)
        x, y = np.reshape(projected, (2, 3, -1))
    except Exception:  # another planet, or rows beyond the poles; GDAL's errors have no public class
        x = y = np.full((3, len(rows)), np.nan)
    areas = np.abs((x[1] - x[0]) * (y[2] - y[0]) - (x[2] - x[0]) * (y[1] - y[0]))
    if not np.isfinite(areas).all() or (np.abs(areas / nominal_area - 1) < _MAX_DISTORTION).all():
        return PixelSize("m²", nominal_area) if crs.is_projected else None

    def interpolate_areas(span: range) -> Array:
        return np.interp(span, rows, areas)

    return PixelSize("m²", interpolate_areas)


def _remove_datum_shift(crs: Any) -> Any:
    """A bound or compound CRS can name grid files, which PROJ would open. Areas do not depend on them."""
    definition = crs.to_dict(projjson=True)
    while inner := definition.get("source_crs") or definition.get("components", [None])[0]:
        definition = inner
    return type(crs).from_dict(definition)

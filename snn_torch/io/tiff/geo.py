"""GeoTIFF tags: detecting them in an input, and creating them for an output."""

import io
from functools import lru_cache
from typing import Any

import tifffile

from snn_torch.io import geo
from snn_torch.io.gdal import import_rasterio

TAG_CODES = (33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844)  # GeoTIFF's, GDAL's and the RPC model
_KEY_FLAVOURS = ("STANDARD", "ESRI_PE")  # the second stores the CRS as text, which covers more projections


def has_geo_tags(page: Any) -> bool:
    return any(code in page.tags for code in TAG_CODES)


def create_tags(profile: dict[str, Any], band_names: list[str], nodata: float | None) -> list[Any]:
    """The tags that GDAL would write. GDAL's writer is not used, as it does not report a full disk."""
    flavour = _choose_key_flavour(profile.get("crs")) or _KEY_FLAVOURS[0]
    template = _create_template(band_names, flavour, nodata=nodata, **profile)
    with tifffile.TiffFile(io.BytesIO(template)) as tiff:
        tags = [tag.astuple() for tag in tiff.pages.first.tags if tag.code in TAG_CODES]
    # GDAL pads its text with zeros, and then warns about them.
    return [
        (code, dtype, count, value.rstrip(b"\0") if dtype == tifffile.DATATYPE.ASCII else value, write_once)
        for code, dtype, count, value, write_once in tags
    ]


def create_crs_sidecars(profile: dict[str, Any]) -> tuple[tuple[str, bytes], ...]:
    """Empty if the tags can store the CRS."""
    return () if _choose_key_flavour(profile.get("crs")) else geo.create_sidecars(profile)


@lru_cache(8)
def _choose_key_flavour(crs: Any) -> str | None:
    """The first encoding from which GDAL reads back an equal CRS."""
    rasterio = import_rasterio()
    for flavour in _KEY_FLAVOURS:
        template = _create_template([""], flavour, crs=crs, transform=rasterio.Affine.scale(2, -2))
        with rasterio.MemoryFile(template) as file, file.open(driver="GTiff") as dataset:
            if dataset.crs == crs:
                return flavour
    return None


def _create_template(band_names: list[str], key_flavour: str, **options: Any) -> bytes:
    """A GeoTIFF of one pixel, without any sidecar that GDAL writes for it."""
    options |= {"width": 1, "height": 1, "count": len(band_names), "dtype": "float32"}
    with import_rasterio().MemoryFile() as file:
        with file.open(driver="GTiff", geotiff_keys_flavor=key_flavour, **options) as dataset:
            dataset.descriptions = band_names
        return file.read()

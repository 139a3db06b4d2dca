"""A GDAL dataset as a raster with GeoTIFF outputs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from snn_torch.io import gdal
from snn_torch.io.block_cache import BlockCache
from snn_torch.io.boxes import concatenate_bands
from snn_torch.io.checks import InvalidInputError, check_bytes
from snn_torch.io.contents import Array, Box, ReadOptions
from snn_torch.io.geo import GeoMetadata, read_metadata
from snn_torch.io.raster import Raster, Writer, create_raster
from snn_torch.io.tiff.calibration import Calibration
from snn_torch.io.tiff.geo import create_crs_sidecars
from snn_torch.io.tiff.writing import OutputFormat, write_tiff

DatasetOpener = Callable[[], gdal.DatasetContext]
_MIN_CACHED_SIDE = 2048  # several tiles, which GDAL decodes in parallel
_RGB = ["red", "green", "blue"]


def read_dataset(open_dataset: DatasetOpener, options: ReadOptions, is_slow: bool = False) -> Raster:
    """The dataset is opened for each box, so that threads and forks share no handle. `is_slow` adds a cache."""
    if options.axes:
        raise InvalidInputError(f"axes={options.axes} does not apply to this format, whose axes are fixed")
    with open_dataset() as dataset:
        metadata, shape, block_shape = read_metadata(dataset), (*dataset.shape, dataset.count), dataset.block_shapes[0]
        dtype, has_mixed_types = np.result_type(*dataset.dtypes), len(set(dataset.dtypes)) > 1
    check_bytes(block_shape[0] * block_shape[1] * shape[2] * dtype.itemsize, "one tile", "save it with smaller tiles")

    def read_box(box: Box) -> Array:
        rows, columns, bands = box
        numbers = [band + 1 for band in bands]
        groups = [[number] for number in numbers] if has_mixed_types else [numbers]  # rasterio reads one type at once
        with open_dataset() as dataset:
            parts = [gdal.read_window(dataset, group, rows, columns, options.nodata is None, dtype) for group in groups]
        return concatenate_bands(parts)

    cached_shape = [*(side * -(-_MIN_CACHED_SIDE // side) for side in block_shape), shape[2]]
    is_cached = is_slow and not options.is_mask  # forked workers share a mask, and must not share a temporary file
    raster = create_raster(
        BlockCache(read_box, shape, cached_shape, dtype) if is_cached else read_box, "YXC", shape, dtype
    )
    raster.is_striped = is_cached or block_shape[1] == shape[1]
    if "alpha" in metadata.band_colours[1:]:
        raster.alpha_band = metadata.band_colours.index("alpha", 1)
    if metadata.band_colours in (_RGB, [*_RGB, "alpha"]):
        raster.names = list(metadata.band_colours)
        raster.white = 255 if dtype == np.uint8 and not metadata.profile else None
    raster.set_band_names(metadata.band_names)
    apply_geo_metadata(raster, metadata)
    return raster


def apply_geo_metadata(raster: Raster, metadata: GeoMetadata) -> None:
    raster.is_georeferenced, raster.georeference = bool(metadata.profile), metadata.georeference
    raster.pixel_size = metadata.pixel_size
    output_format = OutputFormat("YX", [Calibration(None, {}, {}, [])], [{}], metadata)
    raster.set_writer(
        Writer(".tif", partial(write_tiff, output_format), sidecars=create_crs_sidecars(metadata.profile))
    )

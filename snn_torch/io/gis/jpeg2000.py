"""JPEG 2000."""

from functools import partial
from pathlib import Path

from snn_torch.io import gdal
from snn_torch.io.contents import ReadOptions
from snn_torch.io.gis import sentinel2
from snn_torch.io.gis.dataset import read_dataset
from snn_torch.io.raster import Raster


def read_jpeg2000(path: Path, options: ReadOptions) -> Raster:
    sidecars = gdal.list_sidecars(path)
    raster = read_dataset(partial(gdal.open_dataset, path, sidecars, "JP2OpenJPEG"), options, is_slow=True)
    raster.sidecar_paths = list(sidecars)
    raster.nodata = sentinel2.get_nodata(path)
    return raster

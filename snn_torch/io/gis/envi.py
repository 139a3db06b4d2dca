"""ENVI: a file of raw values and its text header."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from snn_torch.io import gdal
from snn_torch.io.checks import InvalidInputError
from snn_torch.io.contents import ReadOptions
from snn_torch.io.gis.dataset import read_dataset
from snn_torch.io.gis.envi_files import find_data_file, find_header
from snn_torch.io.raster import Raster


def list_sidecars(path: Path) -> gdal.Sidecars:
    if (header := find_header(path)) is None:
        raise InvalidInputError(f"expected an ENVI header named {path.stem}.hdr beside it")
    return {header: f"{path.name}.hdr", path.with_name(f"{path.name}.aux.xml"): f"{path.name}.aux.xml"}


def read_envi(path: Path, options: ReadOptions) -> Raster:
    """`path` is the data file or the header."""
    if (data_path := find_data_file(path) if path.suffix.lower() == ".hdr" else path) is None:
        raise InvalidInputError(f"not an ENVI header, or its data file, such as {path.stem}.img, is missing")
    sidecars = list_sidecars(data_path)
    open_dataset = partial(gdal.open_dataset, data_path, sidecars, "ENVI")
    with open_dataset() as dataset:
        header = dataset.tags(ns="ENVI")
        value_bytes = dataset.count * dataset.height * dataset.width * np.dtype(dataset.dtypes[0]).itemsize
    expected_size, size = int(header.get("header_offset", 0)) + value_bytes, data_path.stat().st_size
    if size < expected_size and header.get("file_compression", "0") == "0":  # GDAL would read zeros for the rest
        raise InvalidInputError(f"truncated: it has {size:,} bytes; its header describes {expected_size:,}")
    raster = read_dataset(open_dataset, options)
    raster.sidecar_paths = [*sidecars, data_path] if data_path != path else list(sidecars)
    if len(flags := re.findall(r"[^{},\s]+", header.get("bbl", ""))) == len(raster.names):
        raster.bad_bands = tuple(band for band, flag in enumerate(flags) if float(flag) == 0)
    return raster

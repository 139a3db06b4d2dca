"""The CPU time to read each format window by window, against one read by its library. It makes its own files."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
import rasterio.shutil
from common import format_milliseconds, print_heading, print_row

from snn_torch.io import files
from snn_torch.io.contents import ReadOptions
from snn_torch.io.medical import dicom
from snn_torch.io.raster import Raster
from snn_torch.io.windows import read_windows


def write_gdal_file(path, bands, resolution=10, **options):
    count, height, width = bands.shape
    options |= {"crs": "EPSG:32633", "transform": rasterio.Affine(resolution, 0, 500_000, 0, -resolution, 5_000_000)}
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=bands.dtype, **options) as dataset:
        dataset.write(bands)


def read_with_rasterio(path):
    with rasterio.open(path) as dataset:
        for name in dataset.subdatasets:
            with rasterio.open(name) as variable:
                variable.read(masked=True)
        return dataset.count and dataset.read()


def create_scenes(directory, side):
    bands = np.random.default_rng(0).integers(1000, 1064, (4, side, side), np.uint16)
    write_gdal_file(directory / "a.jp2", bands[:1], driver="JP2OpenJPEG", reversible=True, quality=100)
    for interleave in ("bsq", "bip"):
        write_gdal_file(directory / f"{interleave}.img", bands, driver="ENVI", interleave=interleave)
    write_gdal_file(directory / "a.tif", bands, driver="GTiff", tiled=True, compress="deflate")
    rasterio.shutil.copy(directory / "a.tif", directory / "a.vrt", driver="VRT")
    rasterio.shutil.copy(directory / "a.tif", directory / "a.nc", driver="netCDF", format="NC4", compress="deflate")
    return dict.fromkeys(["a.jp2", "bsq.img", "bip.img", "a.vrt", "a.nc"], read_with_rasterio)


def create_volumes(directory, side):
    import SimpleITK
    import zarr

    values = np.random.default_rng(0).integers(1000, 1064, (side // 16, side // 8, side // 8), np.int16)
    image = SimpleITK.GetImageFromArray(values)
    SimpleITK.WriteImage(image, directory / "a.nrrd", useCompression=True)
    SimpleITK.WriteImage(image, directory / "a.mha")
    (directory / "dicom").mkdir()
    writer = SimpleITK.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index in range(len(values)):
        plane = image[:, :, index]
        for key, value in {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0032": f"0\\0\\{index}"}.items():
            plane.SetMetaData(key, value)
        writer.SetFileName(str(directory / f"dicom/{index}.dcm"))
        writer.Execute(plane)
    group = zarr.open_group(directory / "a.zarr", mode="w")
    group.create_array("0", data=values, chunks=(32, 128, 128))
    group.attrs["ome"] = {"multiscales": [{"axes": [{"name": name} for name in "zyx"], "datasets": [{"path": "0"}]}]}

    def read_image(path):
        names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(names))

    readers = dict.fromkeys(["a.nrrd", "a.mha", "dicom"], read_image)
    return readers | {"a.zarr": lambda path: zarr.open_group(path, mode="r")["0"][:]}


def create_workbook(directory, side):
    import openpyxl
    import pandas as pd
    from python_calamine import CalamineWorkbook

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in [list("abcdefgh"), *np.random.default_rng(0).random((side**2 // 256, 8)).round(5).tolist()]:
        sheet.append(row)
    workbook.save(directory / "a.xlsx")
    (directory / "pandas.xlsx").hardlink_to(directory / "a.xlsx")
    return {
        "a.xlsx": lambda path: (
            CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
        ),
        "pandas.xlsx": lambda path: pd.read_excel(path, engine="calamine"),
    }


def read_input(path):
    dicom._read_cached_slice.cache_clear()
    (item,) = files.find_inputs([path], path.parent / "out").inputs
    source = files.read_input(item, ReadOptions())
    for _ in read_windows(source, "reading") if isinstance(source, Raster) else source.read_parts():
        pass


def measure_cpu_time(read, path):
    start = time.process_time()
    read(path)
    return time.process_time() - start


if __name__ == "__main__":
    parts = {"scenes": create_scenes, "volumes": create_volumes, "workbook": create_workbook}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    names = parser.parse_args().parts or parts
    print_heading("CPU time in ms, best of 3", "File", "Size", "Library", "snn_torch", "Ratio")
    for name in names:
        for size, side in (("small", 512), ("large", 4608)):
            with tempfile.TemporaryDirectory() as scratch:
                for file, read_with_library in parts[name](Path(scratch), side).items():
                    readers, path = (read_with_library, read_input), Path(scratch, file)
                    times = np.min([[measure_cpu_time(read, path) for read in readers] for _ in range(3)], 0)
                    print_row(file, size, *map(format_milliseconds, times), f"{times[1] / times[0]:.2f}")

"""The commands on large files and on directories. It makes its own files in a temporary directory. Unix only."""

import argparse
import contextlib
import io
import itertools
import shutil
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import tifffile
from common import print_heading, print_row
from formats import write_gdal_file
from PIL import Image
from processes import ROOT, measure_process
from sklearn.datasets import load_sample_image

from snn_torch import segment
from snn_torch.cli import cluster, task_groups
from snn_torch.io.photo import convert_to_8_bit, save_labels
from snn_torch.io.plots import compute_cluster_colours
from snn_torch.io.tiff.geo import create_tags

PHOTO = load_sample_image("china.jpg")


def time_directories(directory, photo_images=()):
    """The whole command in this warm process, report included, against a loop that only decodes and writes.

    The `photo_images` are photos of their own, whose model is fitted to a mosaic of them.
    """
    print_heading(
        "A directory of JPEGs with a saved model, best of 3", "Files", "Model", "Decode and write", "Command", "Speed"
    )
    models, sample_photo = {"default": {}, "raw pixels": {"colour": "none", "context": 0}}, Image.fromarray(PHOTO)
    kinds = [(1000, [sample_photo], PHOTO), (24, [sample_photo.resize((4243, 2828))], PHOTO)]
    if photo_images:
        mosaic = np.vstack([image.resize((240, 160)) for image in photo_images])
        kinds += [(1000, photo_images, mosaic), (4000, photo_images, mosaic)]
    for (files, images, training_image), name in itertools.product(kinds, models):
        (model := segment(training_image, 8, random_state=0, **models[name]).model).save(directory / "model.pt")
        colours, photos = compute_cluster_colours(model.cluster_centers_, 255), Path(tempfile.mkdtemp(dir=directory))
        numbers = {}
        for number, image in enumerate(images):
            image.save(first := photos / f"{number}.jpg", quality=90)
            numbers[first] = (segment(np.asarray(Image.open(first)), model=model).labels + 1).astype(np.uint8)
            for copy in range(number + len(images), files, len(images)):
                numbers[shutil.copy(first, photos / f"{copy}.jpg")] = numbers[first]

        def decode_and_write(output, photos=photos, numbers=numbers, colours=colours):
            for path in sorted(photos.iterdir()):
                convert_to_8_bit(Image.open(path))
                save_labels(output / f"{path.stem}.png", numbers[path], colours)

        def run_command(output, photos=photos):
            sys.argv = ["snn-cluster", str(photos), f"model={directory / 'model.pt'}", f"output={output}"]
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                cluster.main()

        baseline_time, command_time = np.min(
            [[time_run(run, directory) for run in (decode_and_write, run_command)] for _ in range(3)], 0
        )
        title = "{:,} of {} x {}".format(files, *sorted(images[0].size, reverse=True))
        print_row(title, name, f"{baseline_time:.2f} s", f"{command_time:.2f} s", f"{baseline_time / command_time:.0%}")


def time_batches(directory):
    """In this warm process. With groups of one file, the command takes its path for single files."""
    print_heading("A directory of 480 x 320 JPEGs with a fit each, best of 3", "Files", "One by one", "In batches")
    rng, default_size = np.random.default_rng(0), task_groups._MAX_GROUP_SIZE

    def run_command(group_size, output):
        task_groups._MAX_GROUP_SIZE = group_size
        sys.argv = ["snn-cluster", str(directory / "photos"), f"output={output}"]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cluster.main()

    (directory / "photos").mkdir()
    for count in (40, 400):
        for index, (top, left) in enumerate(rng.integers(100, size=(count, 2))):
            Image.fromarray(PHOTO[top : top + 320, left : left + 480]).save(directory / f"photos/{index}.jpg")
        times = [[time_run(partial(run_command, size), directory) for size in (1, default_size)] for _ in range(3)]
        print_row(str(count), *(f"{seconds:.2f} s" for seconds in np.min(times, 0)))


def time_run(run, directory):
    with tempfile.TemporaryDirectory(dir=directory) as output:
        start = time.perf_counter()
        run(Path(output))
        return time.perf_counter() - start


def time_tables(directory):
    print_heading("A CSV of 4 columns, fitted and labelled in 8 clusters", "Rows", "Seconds", "Peak MB")
    rng = np.random.default_rng(0)
    np.savetxt(text := io.StringIO(), rng.random((100_000, 4)), "%.5f", ",")
    for repeats in (1, 10, 50):
        (directory / "table.csv").write_text("a,b,c,d\n" + text.getvalue() * repeats)
        time_process(f"{100_000 * repeats:,}", directory, "table.csv")


def time_gigapixel(directory):
    print_heading("A tiled RGB TIFF with deflate, fitted and labelled in 8 clusters", "Pixels", "Seconds", "Peak MB")
    large, side = np.asarray(Image.fromarray(PHOTO).resize((2560, 1792))), 2**15
    corners = itertools.product(range(0, 1792, 256), range(0, 2560, 256))
    tiles = itertools.cycle([zlib.compress(large[y : y + 256, x : x + 256].tobytes(), 1) for y, x in corners])
    options = {"shape": (side, side, 3), "dtype": "uint8", "tile": (256, 256), "compression": "zlib", "bigtiff": True}
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(1, 0, 500_000, 0, -1, 5_000_000)}
    kinds = {"": [], ", GeoTIFF with a no-data value": create_tags(georeference, [""] * 3, nodata=0)}
    for kind, tags in kinds.items():
        tifffile.imwrite(directory / "large.tif", tiles, extratags=tags, **options)
        time_process(f"{side:,} x {side:,}{kind}", directory, "large.tif")
        shutil.rmtree(directory / "out")


def time_granule(directory):
    """Twelve lossless JPEG 2000 bands with the sizes and tiles of a Level-2A granule. Those of one size are copies."""
    print_heading(
        "A Sentinel-2 granule with merge=true, fitted and labelled in 8 clusters", "Pixels", "Seconds", "Peak MB"
    )
    (directory / "IMG_DATA").mkdir()
    rng, names = np.random.default_rng(0), {10: "02 03 04 08", 20: "05 06 07 8A 11 12", 60: "01 09"}
    classes = np.kron(rng.integers(0, 8, (183, 183), np.uint8), np.ones((60, 60), np.uint8))
    for resolution, tile_side in ((10, 1024), (20, 640), (60, 192)):
        band_classes = classes[:: resolution // 10, :: resolution // 10]
        options = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
        options |= {"blockxsize": tile_side, "blockysize": tile_side}
        values = rng.permutation(np.arange(500, 4500, 500, np.uint16))[band_classes]
        values += rng.integers(0, 8, values.shape, np.uint16)
        values[:, : len(values) // 10] = 0  # outside the swath
        write_gdal_file(directory / "band.jp2", values[None], resolution, **options)
        for name in names[resolution].split():
            shutil.copy(
                directory / "band.jp2", directory / f"IMG_DATA/T33UUP_20240601T100559_B{name}_{resolution}m.jp2"
            )
    time_process("10,980 x 10,980 x 12", directory, "IMG_DATA", "merge=true")


def time_process(name, directory, *arguments):
    seconds, peak = measure_process([ROOT / "cluster.py", *arguments, "output=out"], directory)
    print_row(name, f"{seconds:.1f}", f"{peak / 1e6:.0f}")


if __name__ == "__main__":
    parts = {
        "directories": time_directories,
        "batches": time_batches,
        "tables": time_tables,
        "granule": time_granule,
        "gigapixel": time_gigapixel,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; the last needs 4 GB of disk")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))

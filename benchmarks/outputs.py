"""Times the outputs of snn-cluster on generated scenes: python benchmarks/outputs.py [SIDE ...]

Each command runs in a new process. Prints its CPU time, its wall-clock time and its peak memory, and then the CPU
times of the Python functions beside those of GDAL and SciPy.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from rasterio.features import sieve
from scipy import ndimage

ROOT = Path(__file__).parents[1]
CLASS_COUNT, BAND_COUNT, BLOCK_ROWS, PATCH_SIDE = 6, 4, 512, 16
MODEL = "model=fit/scene.model.pt"
COMMANDS = {
    "fit, save_model=false": ["clusters=6", "save_model=false"],
    "saved model": [MODEL],
    "legend=": [MODEL, "legend=legend.yaml"],
    "label=": [MODEL, "label=reference.tif"],
    "match_brightness=true": [MODEL, "match_brightness=true"],
    "min_region=100": [MODEL, "min_region=100"],
    "objects=true": [MODEL, "objects=true"],
    "min_region=100 polygons=true": [MODEL, "min_region=100", "polygons=true"],
}


def write_scene(directory: Path, side: int) -> None:
    """Irregular patches of six classes, in which 1% of the pixels belong to a random class."""
    rng = np.random.default_rng(0)
    spectra = rng.integers(500, 5000, (BAND_COUNT, CLASS_COUNT))
    field = ndimage.gaussian_filter(rng.standard_normal((side // PATCH_SIDE + 2,) * 2), 3)
    thresholds = np.quantile(field, np.arange(1, CLASS_COUNT) / CLASS_COUNT)
    transform = rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)
    open_file = partial(rasterio.open, mode="w", width=side, height=side, crs="EPSG:32633", transform=transform)
    with (
        rasterio.Env(GDAL_CACHEMAX=1 << 25),
        open_file(directory / "scene.tif", count=BAND_COUNT, dtype="uint16", tiled=True) as scene,
        open_file(directory / "reference.tif", count=1, dtype="uint8", compress="deflate") as reference,
    ):
        for top in range(0, side, BLOCK_ROWS):
            shape = min(BLOCK_ROWS, side - top), side
            values = ndimage.affine_transform(field, [1 / PATCH_SIDE] * 2, (top / PATCH_SIDE, 0), shape, order=1)
            classes, window = np.digitize(values, thresholds), ((top, top + shape[0]), (0, side))
            reference.write(np.uint8(classes + 1), 1, window=window)
            classes = np.where(rng.random(shape) < 0.01, rng.integers(0, CLASS_COUNT, shape), classes)
            scene.write(np.uint16(spectra[:, classes] + rng.integers(0, 100, (BAND_COUNT, *shape))), window=window)
    (directory / "legend.yaml").write_text("- {clusters: [1, 2], name: water, colour: navy}")


def time_command(directory: Path, name: str, arguments: list[str], output: str) -> None:
    command = [sys.executable, str(ROOT / "cluster.py"), "scene.tif", *arguments, f"output={output}"]
    start = time.perf_counter()
    with (directory / "log.txt").open("w+") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory, stdout=log, stderr=log).pid, 0)
        log.seek(0)
        remarks = [line.strip() for line in log if "connected object" in line or (status and "error" in line)]
    times = f"{usage.ru_utime + usage.ru_stime:6.1f} s CPU {time.perf_counter() - start:6.1f} s"
    print(f"  {name:30}{times} {usage.ru_maxrss / 1024:6.0f} MB", *remarks, flush=True)


def time_function(name: str, function: Callable[[], object]) -> None:
    start = time.process_time()
    function()
    print(f"  {name:30}{time.process_time() - start:6.3f} s CPU", flush=True)


def time_functions(directory: Path) -> None:
    from snn_torch import SpikingClusterer
    from snn_torch.regions import measure_objects, remove_small_regions

    with (
        rasterio.open(directory / "fit/scene.labels.tif") as labels_file,
        rasterio.open(directory / "scene.tif") as file,
    ):
        labels, image = labels_file.read(1) - 1, np.moveaxis(file.read(), 0, 2)

    def measure_with_scipy() -> None:
        for cluster in range(CLASS_COUNT):
            regions, count = ndimage.label(labels == cluster)
            rows, columns = np.nonzero(regions)
            for values in (rows, columns, *image[rows, columns].T):
                ndimage.mean(values, regions[rows, columns], np.arange(1, count + 1))

    remove_small_regions(labels[:9, :9], 2)  # imports SciPy's graph module
    time_function("merge_clusters", partial(SpikingClusterer.load(directory / MODEL[6:]).merge_clusters, [[0, 1]]))
    time_function("remove_small_regions", partial(remove_small_regions, labels, 100))
    time_function("rasterio.features.sieve", partial(sieve, labels, 100))
    time_function("measure_objects", partial(measure_objects, labels, image))
    time_function("scipy.ndimage label and mean", measure_with_scipy)


def run_stage(stage: str, directory: str, side: str) -> None:
    write_scene(Path(directory), int(side)) if stage == "--write" else time_functions(Path(directory))


def main() -> None:
    for side in sys.argv[1:] or ["500", "10980"]:
        print(f"{side} x {side} pixels, {BAND_COUNT} bands", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            # In other processes, because a child's peak memory starts at that of its parent.
            subprocess.run([sys.executable, __file__, "--write", directory, side], check=True)
            time_command(Path(directory), "fit", ["clusters=6"], "fit")
            for index, (name, arguments) in enumerate(COMMANDS.items()):
                time_command(Path(directory), name, arguments, f"out{index}")
            subprocess.run([sys.executable, __file__, "--functions", directory, side], check=True)


if __name__ == "__main__":
    run_stage(*sys.argv[1:]) if sys.argv[1:2] in (["--write"], ["--functions"]) else main()

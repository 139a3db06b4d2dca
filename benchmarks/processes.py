"""Whole processes, start-up included: wall time and peak memory of the API and the commands. Unix only."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import load_photo_pixels, parse_data_directory, print_heading, print_row
from PIL import Image

ROOT = Path(__file__).parents[1]
FIT = "import numpy, snn_torch; snn_torch.SpikingClusterer(8, random_state=0{}).fit_predict(numpy.load('pixels.npy'))"
GROW = (
    "import numpy, snn_torch, timeit; x = numpy.random.default_rng(0).integers(256, size=({}, 3), dtype='uint8');"
    "fit = lambda: snn_torch.SpikingClusterer(8, random_state=0).fit_predict(x);"
    "print(min(timeit.repeat(fit, number=1)), file=open('time', 'w'))"
)
# A child starts with its parent's peak memory, so it is run from a small process that reports on it.
REPORT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)


def measure_process(arguments, directory, **environment):
    shutil.rmtree(directory / "out", ignore_errors=True)  # or the command would find its work done
    command, start = [sys.executable, "-c", REPORT, sys.executable, *map(str, arguments)], time.perf_counter()
    peak = subprocess.check_output(command, cwd=directory, env=os.environ | environment)
    return time.perf_counter() - start, int(peak)


def measure_scaling(directory):
    print_heading("Fit and label random RGB pixels", "Rows", "ms", "ns a row", "Peak MB beyond input and output")
    for rows in (10**7, 3 * 10**7, 10**8):
        _, peak = measure_process(["-c", GROW.format(rows)], directory)
        seconds = float((directory / "time").read_text())
        print_row(f"{rows:,}", f"{1e3 * seconds:.0f}", f"{1e9 * seconds / rows:.1f}", f"{(peak - 7 * rows) / 1e6:.0f}")


def main(data, directory):
    pixels = load_photo_pixels(data)
    np.save(directory / "pixels.npy", pixels)
    Image.fromarray(pixels[:12_000_000].reshape(-1, 640, 3)).save(directory / "large.jpg", quality=90)
    table = np.random.default_rng(0).random((1_000_000, 4))
    np.savetxt(directory / "large.csv", table, "%.5f", ",", header="a,b,c,d", comments="")
    photos, train, cluster = (data / "bsds").resolve(), ROOT / "train.py", ROOT / "cluster.py"
    saved = [cluster, "model=run/model.pt", "output=out"]
    jobs = {
        "`import torch`": ["-c", "import torch"],
        "API: fit and label 12.3 million pixels": ["-c", FIT.format("")],
        'The same with `sample="all"`': ["-c", FIT.format(", sample='all'")],
        "`train.py dataset=images`": [train, "dataset=images", "output=run"],
        "`cluster.py`, saved model: one small photo": [*saved, min(photos.glob("*.jpg"))],
        "`cluster.py`, saved model: 40 small photos": [*saved, photos],
        "`cluster.py`, saved model: a 12-megapixel JPEG": [*saved, "large.jpg"],
        "`cluster.py`, a fit for one small photo": [cluster, min(photos.glob("*.jpg")), "output=out"],
        "`cluster.py`, a fit for each of 40 small photos": [cluster, photos, "output=out"],
        "`cluster.py`, a CSV of 1,000,000 x 4": [cluster, "large.csv", "output=out"],
    }
    print_heading("Best of 3, interleaved", "Process", "Seconds", "Peak MB")
    rounds = [[measure_process(arguments, directory) for arguments in jobs.values()] for _ in range(3)]
    for name, (seconds, peak) in zip(jobs, map(min, *rounds), strict=True):
        print_row(name, f"{seconds:.2f}", f"{peak / 1e6:.0f}")
    seconds, peak = measure_process(["-c", FIT.format("")], directory, NUMBA_CACHE_DIR=str(directory / "empty"))
    print_row("API, first call ever, which compiles the kernels", f"{seconds:.2f}", f"{peak / 1e6:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(parse_data_directory(__doc__), Path(scratch))

"""What the benchmarks share: their data, their clock and their tables."""

import argparse
import platform
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from PIL import Image


def parse_data_directory(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a directory with the data that docs/benchmarks.md lists")
    directory = parser.parse_args().data
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    return directory


def load_photo_pixels(data):
    """Every photo at 640 x 480, joined: 12.3 million pixels from 40 photos."""
    paths = sorted((data / "bsds").glob("*.jpg"))
    return np.concatenate([np.asarray(Image.open(path).resize((640, 480))).reshape(-1, 3) for path in paths])


def measure_best_times(runs, rounds=4, repeats=3):
    """Each run's best warm time in seconds, and its result. They take turns, so that a slow spell hits them alike."""
    results = [run() for run in runs]

    def time_round(run):
        time.sleep(0.05)  # until the last tool's threads have stopped spinning
        best = min(timeit.repeat(run, number=1, repeat=repeats))
        # A call of microseconds is not warm after three runs.
        return min([best, *timeit.repeat(run, number=1, repeat=int(0.005 / best))])

    times = [[time_round(run) for run in runs] for _ in range(rounds)]
    return np.min(times, 0), results


def print_heading(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_milliseconds(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"

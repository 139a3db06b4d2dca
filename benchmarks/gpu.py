"""Every GPU test and benchmark, within five minutes, on data that it makes itself."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from common import print_heading, print_row
from PIL import Image
from sklearn.datasets import load_sample_image
from sklearn.metrics import adjusted_rand_score

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
DEADLINE = time.monotonic() + 290
BENCHMARK_TIMEOUTS = {"constants": 45, "photos": 70, "labels": 60, "wide": 35}  # seconds; the checks get the rest


def run_python(*arguments):
    options = {"cwd": ROOT, "env": ENVIRONMENT, "timeout": DEADLINE - time.monotonic()}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, encoding="utf-8", check=True, **options
    ).stdout


def run_benchmark(name, device, timeout):
    command = [sys.executable, "-u", ROOT / "benchmarks/gpu_cases.py", name, str(device)]
    try:
        subprocess.run(command, env=ENVIRONMENT, timeout=timeout, check=True)
    except subprocess.SubprocessError as error:
        print(f"\nFAILED: {name}: {error}", flush=True)
        return False
    return True


def run_tests(*selection):
    """On a GPU a test that is skipped has shown nothing, so the summary is printed."""
    return run_python("-m", "pytest", "-q", *selection).splitlines()[-1]


def check_commands(device):
    """Train on each device, and label a photo with each model on its own device, and with the CPU's on the GPU."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        Image.fromarray(load_sample_image("flower.jpg")).save(photo := directory / "photo.png")

        def labels(model, device_name):
            output = directory / f"{model} on {device_name}"
            run_python(
                "cluster.py",
                photo,
                f"model={directory / model / 'model.pt'}",
                f"device={device_name}",
                f"output={output}",
            )
            return np.asarray(Image.open(output / "photo.labels.png")).ravel()

        def train_and_label(model, device_name):
            run_python("train.py", "dataset=images", f"device={device_name}", f"output={directory / model}")
            return labels(model, device_name)

        with ThreadPoolExecutor() as pool:
            expected, actual = pool.map(train_and_label, ("first", "second"), ("cpu", device.type))
        same, ari = (labels("first", device.type) == expected).mean(), adjusted_rand_score(expected, actual)
    verdict = f"cluster.py gives {same:.3%} of the CPU's labels; train.py's model has ARI {ari:.4f} with the CPU's"
    if same < 0.999 or ari < 0.99:
        raise ValueError(verdict)
    return verdict


def run_checks(device):
    """These are not timed, so they run side by side."""
    jobs = {
        "Kernels": partial(run_tests, "tests/kernels/triton_cases.py"),
        "Batch kernels": partial(run_tests, "tests/kernels/test_batch_kernels.py", "-k", "triton"),
        "Devices": partial(run_tests, "tests/test_devices.py", "-k", "not fake"),
        "Commands": partial(check_commands, device),
    }
    if device.type == "cpu":
        jobs["Kernels"] = partial(run_tests, "tests/kernels/test_triton.py", "-k", "gpu")
    with ThreadPoolExecutor() as pool:
        futures = {name: pool.submit(job) for name, job in jobs.items()}
    print_heading("Checks", "What", "Result")
    for name, future in futures.items():
        print_row(name, f"FAILED: {error}" if (error := future.exception()) else future.result())
        if isinstance(error, subprocess.CalledProcessError):
            print(error.stdout, error.stderr, file=sys.stderr)
    return not any(future.exception() for future in futures.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="go through it all on the CPU, at a tiny size")
    rehearse = parser.parse_args().rehearse
    if not (rehearse or torch.cuda.is_available()):
        sys.exit(f"no GPU: torch {torch.__version__} finds no CUDA device (--rehearse tries this script on the CPU)")
    if not (find_spec("pytest") and find_spec("hypothesis")):
        sys.exit("the tests need their packages: pip install -e '.[test]'")
    device = torch.device("cpu" if rehearse else "cuda:0")
    name = "A rehearsal on the CPU, whose figures mean nothing" if rehearse else torch.cuda.get_device_name(device)
    print(f"{name}; {torch.get_num_threads()} threads, torch {torch.__version__}", flush=True)
    results = [
        run_benchmark(name, device, None if rehearse else timeout) for name, timeout in BENCHMARK_TIMEOUTS.items()
    ]
    if not (run_checks(device) and all(results)):
        sys.exit("a check or a benchmark failed")


if __name__ == "__main__":
    main()

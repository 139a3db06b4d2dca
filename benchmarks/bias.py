"""`bias_correction` on BrainWeb slices under a ramp. It needs brainweb_*.npz files with `image` and `labels`."""

import argparse
from pathlib import Path

import numpy as np
from common import print_heading, print_row
from sklearn.metrics import adjusted_rand_score

from snn_torch import segment


def score_slice(path, amplitude, bias_correction):
    with np.load(path) as scan:
        image, classes = scan["image"][..., 0], scan["labels"]
    mask, ramp = classes > 0, np.linspace(1 - amplitude, 1 + amplitude, image.shape[1])
    labels = segment(image * ramp, 3, mask, random_state=0, bias_correction=bias_correction).labels
    return adjusted_rand_score(classes[mask], labels[mask])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    if not (paths := sorted(parser.parse_args().directory.glob("brainweb_*.npz"))):
        parser.error("the directory has no brainweb_*.npz file")
    print_heading(f"Mean ARI on {len(paths)} slices", "Ramp", "Default", "bias_correction")
    for amplitude in (0, 0.2, 0.4):
        scores = (np.mean([score_slice(path, amplitude, option) for path in paths]) for option in (False, True))
        print_row(f"{1 - amplitude:g} to {1 + amplitude:g}", *(f"{score:.3f}" for score in scores))

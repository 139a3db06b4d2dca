"""Where winner-takes-more pays: idle neurons, final lateness and ARI for each neighbourhood, over 20 seeds."""

import warnings

import numpy as np
import torch
from common import print_heading, print_row
from sklearn.datasets import make_blobs

from snn_torch import Neighbourhood, Published, SpikingClusterer
from snn_torch.metrics import adjusted_rand
from snn_torch.settings.records import NEIGHBOURHOODS

SEEDS = range(100, 120)  # no default was chosen on these seeds or on these data
FEW_CLUSTERS, MANY_CLUSTERS = 8, 50
ROWS_PER_CLUSTER = 16
WIDE_GAUSSIAN = Neighbourhood("gaussian", width=5)

# The title, the cluster count, the options, and whether random rows replace the seeding.
CASES = [
    ("`averaging` (default)", MANY_CLUSTERS, {}, False),
    ("`averaging`, one start", MANY_CLUSTERS, {"n_init": 1}, False),
    ("`averaging`, one start from random rows", MANY_CLUSTERS, {"n_init": 1}, True),
    ("`published`, weights 0 to 0.5", FEW_CLUSTERS, {"learning": Published(initial_low=0, initial_high=0.5)}, False),
    ("`published`, weights 0.9 to 1 (default)", FEW_CLUSTERS, {"learning": Published()}, False),
    ("`published`, weights 0 to 1", FEW_CLUSTERS, {"learning": Published(initial_low=0)}, False),
]


def load_random_rows(learner, rng):
    rule, state, levels = learner.rule, learner.get_state(), learner.sample.subset_levels
    batch = rule.encode_levels(levels)
    neurons = rule.initialise_histograms(batch.levels[rng.choice(len(levels), len(state["mass"]), replace=False)])
    lateness = rule.compete(neurons.histograms, batch)[1].double().mean(1)
    learner.load_state(state | {"trace": neurons.histograms, "mass": neurons.mass, "lateness": lateness})


@torch.inference_mode()
def measure_fit(seed, cluster_count, options, has_random_rows, neighbourhood):
    """Each seed has its own data: round clusters at random positions in a plane."""
    spread = 1.5 / cluster_count**0.5
    x, classes = make_blobs(
        ROWS_PER_CLUSTER * cluster_count, centers=cluster_count, cluster_std=spread, random_state=seed
    )
    model = SpikingClusterer(cluster_count, neighbourhood=neighbourhood, binding=False, random_state=seed, **options)
    learner = model.learner(x)
    if has_random_rows:
        load_random_rows(learner, np.random.default_rng(seed))
    while not learner.is_finished:
        for batch in learner.iterate_batches():
            learner.learn_batch(batch)
        lateness = float(learner.end_epoch().lateness.min())
    labels = model.adopt(learner).predict(x)
    return cluster_count - model.n_clusters_, lateness, learner.epoch, adjusted_rand(classes, labels)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # idle neurons are in the table, and silent rows count as errors
    columns = ("Rule and start", "Neighbourhood", "Idle neurons", "Final lateness", "Epochs", "ARI", "ARI gain")
    print_heading(f"Means of {len(SEEDS)} seeds; the gain over `winner` is paired, with its standard error", *columns)
    for title, cluster_count, options, has_random_rows in CASES:
        neighbourhoods = {f"`{kind}`": kind for kind in NEIGHBOURHOODS}
        if "learning" not in options:  # where the default width has little effect
            neighbourhoods[f"`gaussian`, width {WIDE_GAUSSIAN.width}"] = WIDE_GAUSSIAN
        for name, neighbourhood in neighbourhoods.items():
            fits = [measure_fit(seed, cluster_count, options, has_random_rows, neighbourhood) for seed in SEEDS]
            idle_counts, lateness, epoch_counts, aris = np.transpose(fits)
            if is_winner := neighbourhood == "winner":
                winner_aris = aris
            gains = aris - winner_aris
            gain = "" if is_winner else f"{gains.mean():+.3f} ± {gains.std(ddof=1) / len(gains) ** 0.5:.3f}"
            figures = f"{idle_counts.mean():.2f}", f"{lateness.mean():.3g}", f"{epoch_counts.mean():.0f}"
            print_row(title if is_winner else "", name, *figures, f"{aris.mean():.3f}", gain)

"""The two learning rules side by side, and what linguistic terms add. Silent rows count as errors."""

import time
import warnings
from math import inf

import numpy as np
from cases import load_tables
from common import parse_data_directory, print_heading, print_row
from PIL import Image
from sklearn.datasets import load_iris

from snn_torch import Coding, SpikingClusterer, Term, segment
from snn_torch.metrics import accuracy, adjusted_rand
from snn_torch.settings.config import RULE_TYPES
from snn_torch.settings.records import NEIGHBOURHOODS

SEEDS = range(100, 110)  # the published rule's defaults were chosen on seeds below 30
SPECIMENS = 10  # of each class


def create_three_terms(names, borders, overlap):
    low, high = borders
    corners = [-inf, -inf, low - overlap, low + overlap, high - overlap, high + overlap, inf, inf]
    return {name: Term.trapezoidal(*corners[2 * place : 2 * place + 4]) for place, name in enumerate(names)}


def create_petal_terms(lengths=(2.5, 5.0), widths=(0.8, 1.7)):
    return {
        2: create_three_terms(("short", "medium", "long"), lengths, 0.5),
        3: create_three_terms(("narrow", "medium", "wide"), widths, 0.2),
    }


def time_run(run, *arguments, **options):
    start = time.perf_counter()
    return run(*arguments, **options), time.perf_counter() - start


def format_range(figures):
    return f"{np.mean(figures):.1%} ({min(figures):.1%} to {max(figures):.1%})"


def score_iris(**options):
    x, species = load_iris(return_X_y=True)
    fits = (SpikingClusterer(3, binding=False, random_state=seed, **options).fit_predict(x) for seed in SEEDS)
    return format_range([accuracy(species, labels) for labels in fits])


def score_held_out(learning, use_terms):
    """The borders lie midway between the means of a few labelled flowers, which are neither clustered nor scored."""
    x, species = load_iris(return_X_y=True)
    figures = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        known = np.array([rng.choice(np.flatnonzero(species == kind), SPECIMENS, replace=False) for kind in range(3)])
        means, rest = x[known].mean(1), np.setdiff1d(np.arange(len(x)), known)
        terms = create_petal_terms(*(means[:-1] + means[1:]).T[2:] / 2) if use_terms else None
        model = SpikingClusterer(3, learning=learning, binding=False, terms=terms, random_state=seed)
        figures.append(accuracy(species[rest], model.fit_predict(x[rest])))
    return format_range(figures)


def score_tables(data, learning):
    figures = []
    for x, (truth,), clusters, *_ in load_tables(data):
        model, seconds = time_run(
            SpikingClusterer(clusters, learning=learning, binding=False, random_state=SEEDS[0]).fit, x
        )
        labels = model.labels_
        ari = adjusted_rand(truth[truth > 0], labels[truth > 0])
        figures.append([ari, np.mean(labels < 0), model.n_clusters_ < clusters, seconds])
    ari, silent, short, seconds = np.transpose(figures)
    return {
        f"{len(ari)} tables: mean ARI": f"{ari.mean():.3f}",
        "Silent rows: mean, worst table": f"{silent.mean():.1%}, {silent.max():.1%}",
        "Tables with a neuron that wins nothing": f"{short.sum():.0f}",
        "Seconds a table: median, longest": f"{np.median(seconds):.2f}, {seconds.max():.2f}",
    }


def score_photo(data, learning):
    photo = np.asarray(Image.open(min((data / "bsds").glob("*.jpg"))))
    result, seconds = time_run(segment, photo, 8, random_state=SEEDS[0], learning=learning, colour="none", context=0)
    fired = result.labels >= 0
    error = np.sqrt(np.mean((result.model.cluster_centers_[result.labels[fired]] - photo[fired]) ** 2))
    return {
        "A photo, 8 clusters: RMS colour error, silent pixels": f"{error:.1f}, {1 - fired.mean():.1%}",
        "Seconds to fit and label it": f"{seconds:.2f}",
    }


if __name__ == "__main__":
    data = parse_data_directory(__doc__)
    warnings.simplefilter("ignore")  # silence and lost neurons are in the table
    print_heading("Terms: accuracy, as the mean (range) of 10 seeds", "Data and terms", *RULE_TYPES)
    print_row("Petal terms", *(score_iris(learning=rule, terms=create_petal_terms()) for rule in RULE_TYPES))
    print_row(
        "And Coding(3, 0)",
        *(score_iris(learning=rule, terms=create_petal_terms(), encoder=Coding(3, 0)) for rule in RULE_TYPES),
    )
    for name, use_terms in (("no terms", False), ("terms from the other 30", True)):
        print_row(f"120 flowers, {name}", *(score_held_out(rule, use_terms) for rule in RULE_TYPES))

    print_heading("The published rule on Iris", "Setting", "Accuracy")
    for kind in (kind for kind in NEIGHBOURHOODS if kind != "gaussian"):  # the default is in the next table
        print_row(kind, score_iris(learning="published", neighbourhood=kind))
    print_row("winner, batch size 1", score_iris(learning="published", neighbourhood="winner", batch_size=1))

    print_heading("The two rules", "", *RULE_TYPES)
    print_row("Iris: accuracy", *(score_iris(learning=rule) for rule in RULE_TYPES))
    columns = [score_tables(data, rule) | score_photo(data, rule) for rule in RULE_TYPES]
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))

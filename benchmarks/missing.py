"""Tables with a tenth of their cells empty at random, against k-means after mean imputation.

Peers get columns scaled to [0, 1]; the network gets the raw values and its defaults. Rows left without any value are
not scored.
"""

import warnings

import cases
import numpy as np
from common import parse_data_directory, print_heading, print_row
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.impute import SimpleImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import minmax_scale

from snn_torch import SpikingClusterer

SEEDS = range(3)
MISSING_FRACTION = 0.1


def score_case(case, seed):
    x, truth = case.rows.astype(float), case.truths[0]
    incomplete = np.where(np.random.default_rng(seed).random(x.shape) < MISSING_FRACTION, np.nan, x)
    is_scored = (truth > 0) & ~np.isnan(incomplete).all(1)
    imputed = SimpleImputer().fit_transform(minmax_scale(incomplete))
    results = (
        SpikingClusterer(case.clusters, random_state=seed).fit_predict(x),
        SpikingClusterer(case.clusters, random_state=seed).fit_predict(incomplete),
        KMeans(case.clusters, n_init=10, random_state=seed).fit_predict(imputed),
    )
    return [adjusted_rand_score(truth[is_scored], labels[is_scored]) for labels in results]


def generate_groups(data):
    for feature_count in (2, 4, 8, 64):
        x, classes = datasets.make_blobs(3000, feature_count, centers=5, cluster_std=0.5, random_state=3)
        yield f"Separated blobs, {feature_count} columns", [cases.create_case(x, classes + 1)]
    for name in ("iris", "wine", "breast_cancer", "digits"):
        x, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name, [cases.create_case(x, classes + 1)]
    embeddings = np.load(data / "wide_tables/embeddings.npz")
    yield "Embeddings", [cases.create_case(embeddings["X"], embeddings["y"] + 1)]
    paths = sorted((data / "tables").glob("*.csv"))
    tables = dict(zip((path.stem for path in paths), cases.load_tables(data), strict=True))
    yield from ((name, [case]) for name, case in tables.items() if name.startswith("uci") and name != "uci_wine")
    yield f"All {len(tables)} tables", list(tables.values())


def main():
    data = parse_data_directory(__doc__)
    warnings.simplefilter("ignore")
    print_heading("Adjusted Rand index", "Data", "Complete", "Incomplete", "Imputed k-means")
    for name, group in generate_groups(data):
        scores = np.mean([score_case(case, seed) for case in group for seed in SEEDS], 0)
        print_row(name, *(f"{score:.3f}" for score in scores))


if __name__ == "__main__":
    main()

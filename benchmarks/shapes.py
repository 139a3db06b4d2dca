"""What the choice of a cluster shape costs: fits against `binding=False`, and labelling against `KMeans.predict`."""

import time
from functools import partial

import numpy as np
from common import format_milliseconds, measure_best_times, print_heading, print_row
from sklearn import datasets
from sklearn.cluster import HDBSCAN, KMeans

from snn_torch import SpikingClusterer

FIT_ROWS, LABELLED_ROWS = 50_000, 1_000_000


def generate_tables():
    rng = np.random.default_rng(0)
    for feature_count, spread in ((2, 0.3), (2, 1.2), (16, 1), (16, 6), (64, 12)):
        x, _ = datasets.make_blobs(FIT_ROWS, feature_count, centers=8, cluster_std=spread, random_state=2)
        yield f"Blobs of deviation {spread}", x, 8
    for feature_count, cluster_count, spread in ((16, 20, 6), (64, 20, 12)):
        x, _ = datasets.make_blobs(
            2 * FIT_ROWS, feature_count, centers=cluster_count, cluster_std=spread, random_state=2
        )
        yield f"{len(x):,} rows in {cluster_count} blobs", x, cluster_count
    for feature_count in (2, 4, 8):
        x, _ = datasets.make_blobs(FIT_ROWS, feature_count, centers=4, cluster_std=2, random_state=2)
        yield "Sheared blobs", x @ rng.normal(size=(feature_count, feature_count)), 4
    moons, _ = datasets.make_moons(FIT_ROWS, noise=0.06, random_state=0)
    yield "Moons", moons, 2
    for feature_count in (3, 4):
        yield "Moons", moons @ np.linalg.qr(rng.normal(size=(feature_count, 2))).Q.T, 2


def main():
    columns = "Data", "Features", "Shape", "Neurons", "Fit", "Fit, binding=False", "KMeans.fit", "HDBSCAN"
    print_heading("Times in ms", *columns, "Label", "Label, binding=False", "KMeans.predict")
    for name, rows, cluster_count in generate_tables():
        x = rows.astype(np.float32)
        models = [SpikingClusterer(cluster_count, binding=binding, random_state=0) for binding in ("auto", False)]
        models.append(KMeans(cluster_count, random_state=0))
        fit_times, _ = measure_best_times([partial(model.fit, x) for model in models], 2, 2)
        hdbscan_time = ""
        if models[0].cluster_shape_ == "bound":
            start = time.perf_counter()
            HDBSCAN(min_cluster_size=100, min_samples=5, copy=True).fit(x)
            hdbscan_time = format_milliseconds(time.perf_counter() - start)
        many_rows = np.tile(x, (LABELLED_ROWS // len(x), 1))
        label_times, _ = measure_best_times([partial(model.predict, many_rows) for model in models], 2, 2)
        description = name, x.shape[1], models[0].cluster_shape_, len(models[0].network_.layer.thresholds)
        print_row(
            *description, *map(format_milliseconds, fit_times), hdbscan_time, *map(format_milliseconds, label_times)
        )


if __name__ == "__main__":
    main()

"""Every speed figure, side by side with the peers and with each fit's quality. A peer's conversion to float counts."""

import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cases
import cv2
import faiss
import files
import numpy as np
import processes
import skfuzzy
from common import (
    format_milliseconds,
    load_photo_pixels,
    measure_best_times,
    parse_data_directory,
    print_heading,
    print_row,
)
from hdbscan import HDBSCAN
from PIL import Image
from skimage.color import rgb2lab
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import minmax_scale

from snn_torch import SpikingClusterer, segment, segment_batch
from snn_torch.fitting.averaging import AveragingLearner

SAMPLE = 16_384
CLUSTERS = (3, 8, 20, 100)
SHAPES = [  # type, rows, features
    ("uint8", 4_000_000, 1),
    ("uint8", 1_000, 3),
    ("uint8", 4_000_000, 3),
    ("uint16", 1_000_000, 12),
    ("uint16", 200_000, 200),
    ("float32", 4_000_000, 2),
    ("float32", 1_000, 16),
    ("float32", 1_000_000, 16),
    ("float32", 1_000, 64),
    ("float32", 200_000, 64),
]
TABLES = [  # rows, features, clusters, and their spread
    *(
        (rows, features, clusters, 1)
        for rows in (1_000, 10_000, 100_000)
        for features, clusters in ((2, 8), (16, 3), (16, 8), (64, 3), (64, 20))
    ),
    (1_000, 200, 2, 1),
    (1_000, 16, 8, 6),
    (10_000, 64, 20, 12),
    (100_000, 64, 20, 12),
]
SCENES = [  # sides, bands, clusters, and noise as a share of the range
    ((3000, 3000), 4, 8, 0.1),
    ((3000, 3000), 12, 8, 0.1),
    ((3000, 3000), 12, 8, 0.005),
    ((2040, 2040), 1, 3, 0.1),
    ((180, 210, 180), 1, 4, 0.1),
    ((240, 240), 1, 4, 0.1),
]


def to_float32(x):
    return x.astype(np.float32, copy=False)


def create_blobs(dtype, rows, features, clusters, spread=1):
    x, classes = make_blobs(rows, features, centers=clusters, cluster_std=spread, random_state=0)
    return (x if dtype == "float32" else (x - x.min()) / np.ptp(x) * np.iinfo(dtype).max).astype(dtype), classes


def fit_sampled_kmeans(x, clusters):
    sample = x[np.random.default_rng(0).choice(len(x), min(len(x), SAMPLE), replace=False)]
    return KMeans(clusters, n_init=1, random_state=0).fit(to_float32(sample))


def predict_sampled_kmeans(x, clusters=8):
    x = x.reshape(-1, x.shape[-1])
    return fit_sampled_kmeans(x, clusters).predict(to_float32(x))


def fit_faiss(x, clusters):
    model = faiss.Kmeans(x.shape[1], clusters, seed=0, min_points_per_centroid=1)
    model.train(x)
    return model


def compute_colour_error(x, labels):
    """The root mean square distance of a pixel from its cluster's mean, which is what k-means minimises."""
    x, labels = x[::37].astype(float), labels[::37]
    return f"{np.sqrt(sum(x[labels == j].var(0).sum() * np.mean(labels == j) for j in np.unique(labels))):.1f}"


def compute_ari(classes, labels):
    return f"{adjusted_rand_score(classes[:50_000], labels[:50_000]):.2f}"


def compare_tools(title, runs, measure, quality, slow=()):
    """The first run is ours. Slow ones come last, and run just once."""
    print_heading(title, "Tool", "ms", "Its time / ours", measure)
    times, results = map(list, measure_best_times([run for name, run in runs.items() if name not in slow]))
    for name in slow:
        start = time.perf_counter()
        results.append(runs[name]())
        times.append(time.perf_counter() - start)
    for name, seconds, result in zip(runs, times, results, strict=True):
        print_row(name, format_milliseconds(seconds), f"{seconds / times[0]:,.1f}", quality(result))


def create_labellers(x, clusters):
    ours, kmeans = SpikingClusterer(clusters, random_state=0).fit(x), fit_sampled_kmeans(x, clusters)
    index = fit_faiss(to_float32(x), clusters)
    return {
        "snn_torch": lambda: ours.predict(x),
        "KMeans.predict": lambda: kmeans.predict(to_float32(x)),
        "faiss": lambda: index.assign(to_float32(x))[1],
    }


def time_pixels(x):
    def error(labels):
        return compute_colour_error(x[: len(labels)], labels)

    compare_tools(f"Label {len(x):,} RGB pixels, 8 clusters", create_labellers(x, 8), "RMS colour error", error)
    runs = {
        "snn_torch": lambda: SpikingClusterer(8, random_state=0).fit_predict(x),
        "KMeans on a sample": lambda: predict_sampled_kmeans(x),
        "faiss": lambda: fit_faiss(values := to_float32(x), 8).assign(values)[1],
        "MiniBatchKMeans": lambda: MiniBatchKMeans(8, random_state=0).fit_predict(to_float32(x)),
    }
    compare_tools("Fit and label them", runs, "RMS colour error", error)

    some = np.ascontiguousarray(x[:: len(x) // 1_000_000][:1_000_000])

    ours, kmeans = SpikingClusterer(8, random_state=0).fit(some), fit_sampled_kmeans(some, 8)
    runs = {
        "snn_torch": lambda: ours.memberships(some),
        "KMeans.transform, distances only": lambda: kmeans.transform(to_float32(some)),
    }
    compare_tools("Memberships of 1,000,000 pixels", runs, "Numbers", lambda result: f"{result.size:,}")

    runs = {
        "snn_torch": lambda: SpikingClusterer(8, random_state=0).fit(some).memberships(some),
        "scikit-fuzzy": lambda: skfuzzy.cmeans(to_float32(some).T, 8, 2, 1e-5, 100, seed=0)[1].T,
    }
    title = "Fit and memberships of 1,000,000 pixels; the peer makes up to 100 iterations"
    compare_tools(
        title,
        runs,
        "RMS colour error",
        lambda fractions: compute_colour_error(some, fractions.argmax(1)),
        list(runs)[1:],
    )


def time_photos(data):
    paths = sorted((data / "bsds").glob("*.jpg"))[::8]
    images = [np.asarray(Image.open(path).resize((4243, 2828), Image.Resampling.LANCZOS)) for path in paths]

    def quality(found):
        scores = []
        for path, labels in zip(paths, found, strict=True):
            truths = np.load(path.with_suffix(".npz"))["segmentations"]
            small = np.asarray(Image.fromarray(labels.reshape(2828, 4243)).resize(truths.shape[:0:-1], 0))
            scores.append(np.mean([adjusted_rand_score(truth.ravel(), small.ravel()) for truth in truths]))
        return f"{np.mean(scores):.2f}"

    methods = {
        "segment": lambda image: segment(image, 8, random_state=0).labels,
        "OpenCV's 8-bit Lab, sampled KMeans": lambda image: predict_sampled_kmeans(
            cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
        ),
        "scikit-image's Lab, sampled KMeans": lambda image: predict_sampled_kmeans(rgb2lab(to_float32(image) / 255)),
    }
    runs = {name: lambda method=method: list(map(method, images)) for name, method in methods.items()}
    compare_tools(
        f"Segment {len(images)} photos, enlarged to 12 megapixels each, into 8 clusters", runs, "ARI", quality
    )


def time_photo_batch(data):
    photo_cases = list(cases.load_photos(data))
    turned = [case.x if case.x.shape[0] < case.x.shape[1] else case.x.swapaxes(0, 1) for case in photo_cases]
    photos = np.stack([photo[:320, :480] for photo in turned])

    def quality(found):
        scores = []
        for case, labels in zip(photo_cases, found, strict=True):
            truths = np.reshape(case.truths, (-1, *case.x.shape[:2]))
            truths = (truths if truths.shape[1] < truths.shape[2] else truths.swapaxes(1, 2))[:, :320, :480]
            scores.append(np.mean([adjusted_rand_score(truth.ravel()[::7], labels.ravel()[::7]) for truth in truths]))
        return f"{np.mean(scores):.3f}"

    peer = {"a loop of sampled KMeans": lambda: list(map(predict_sampled_kmeans, photos))}
    for title, options in ("raw pixels", {"colour": "none", "context": 0}), ("the defaults", {}):
        runs = {"segment_batch": lambda options=options: segment_batch(photos, 8, random_state=0, **options).labels}
        runs["a loop of segment"] = lambda options=options: [
            segment(x, 8, random_state=0, **options).labels for x in photos
        ]
        compare_tools(
            f"{len(photos)} photos of 480 x 320, with a fit each, 8 clusters and {title}", runs | peer, "ARI", quality
        )


def time_scenes():
    columns = "Bands", "Clusters", "Noise", "ms", "Sampled KMeans / ours", "ARI, ours and its"
    print_heading("Segment generated 16-bit images", "Size", *columns)
    rng = np.random.default_rng(0)
    for space, bands, clusters, noise in SCENES:
        blocks = rng.integers(clusters, size=[side // 30 for side in space])
        classes = np.kron(blocks, np.ones([30] * len(space), int))
        means = rng.uniform(0.2, 0.6, (clusters, bands)) if bands > 1 else np.linspace(0.2, 0.8, clusters)[:, None]
        fractions = to_float32(means)[classes]
        fractions += noise * rng.standard_normal(fractions.shape, np.float32)
        image = (65_535 * fractions.clip(0, 1)).astype(np.uint16)
        runs = [partial(segment, image, clusters, random_state=0), partial(predict_sampled_kmeans, image, clusters)]
        (ours, peer), (result, labels) = measure_best_times(runs, 3)
        scores = ", ".join(
            compute_ari(classes.ravel()[::181], values.ravel()[::181]) for values in (result.labels, labels)
        )
        size = " x ".join(f"{side:,}" for side in space)
        print_row(size, bands, clusters, f"{noise:.1%}", format_milliseconds(ours), f"{peer / ours:.1f}", scores)


def time_binding():
    x, classes = create_blobs("float32", 200_000, 16, 10)
    runs = {
        "snn_torch": lambda: SpikingClusterer(10, binding=True, random_state=0).fit_predict(x),
        "HDBSCAN": lambda: HDBSCAN(min_cluster_size=100, min_samples=5, core_dist_n_jobs=-1).fit_predict(x),
    }
    compare_tools(
        "Binding on 200,000 x 16 blobs", runs, "ARI", lambda labels: compute_ari(classes, labels), list(runs)[1:]
    )


def time_shapes():
    print_heading(
        "Label Gaussian blobs: our ms (the faster peer's time / ours)", "Data", *(f"{k} clusters" for k in CLUSTERS)
    )
    for shape in SHAPES:
        times = [measure_best_times(create_labellers(create_blobs(*shape, k)[0], k).values(), 3)[0] for k in CLUSTERS]
        print_row(
            "{}, {:,} x {}".format(*shape),
            *(f"{format_milliseconds(ours)} ({min(peers) / ours:.1f})" for ours, *peers in times),
        )


def time_fits(x, clusters, scaled=None):
    """The number of starts, then the times and labels of `fit_predict` for the network and for `KMeans`."""
    starts = 8 if x.size <= 2**15 else 4
    ours, peer = (kind(clusters, n_init=starts, random_state=0) for kind in (SpikingClusterer, KMeans))
    runs = [partial(ours.fit_predict, x), partial(peer.fit_predict, x if scaled is None else scaled)]
    return starts, *measure_best_times(runs, 5)


def time_tables(data):
    print_heading(
        "Fit and label float32 blobs", "Table", "Clusters", "Starts", "ms", "KMeans / ours", "ARI, ours and its"
    )
    for rows, features, clusters, spread in TABLES:
        x, classes = create_blobs("float32", rows, features, clusters, spread)
        starts, (ours, peer), labels = time_fits(x, clusters)
        name = f"{rows:,} x {features}" + (", overlapping" if spread > 1 else "")
        scores = ", ".join(compute_ari(classes, values) for values in labels)
        print_row(name, clusters, starts, format_milliseconds(ours), f"{peer / ours:.1f}", scores)
    real = [case for case in cases.load_tables(data) if len(case.x) >= 1000]
    ours, peer = np.transpose([time_fits(case.x.copy(), case.clusters, minmax_scale(case.x))[1] for case in real])
    print_heading(f"The {len(real)} real tables of 1,000 rows or more", "", "Lowest", "Median", "Highest")
    print_row("ms", *map(format_milliseconds, np.percentile(ours, [0, 50, 100])))
    print_row("KMeans / ours", *(f"{ratio:.1f}" for ratio in np.percentile(peer / ours, [0, 50, 100])))


def time_rounded_rows():
    print_heading(
        "Fit and label with and without rounded rows", "Table", "Clusters", "ms with", "ms without", "ARI of both"
    )
    for rows, features, clusters, spread in [(10_000, 2, 8, 1), (10_000, 64, 20, 1), *TABLES[-3:-1]]:
        x, classes = create_blobs("float32", rows, features, clusters, spread)
        fit_rounded = partial(SpikingClusterer(clusters, binding=False, random_state=0).fit_predict, x)
        fit_exact = patch.object(AveragingLearner, "_may_round_rows", lambda _: False)(fit_rounded)
        times, labels = measure_best_times([fit_rounded, fit_exact], 3)
        name = f"{rows:,} x {features}" + (", overlapping" if spread > 1 else "")
        scores = ", ".join(compute_ari(classes, values) for values in labels)
        print_row(name, clusters, *map(format_milliseconds, times), scores)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    data = parse_data_directory(__doc__)
    time_pixels(load_photo_pixels(data))
    time_photos(data)
    time_photo_batch(data)
    time_scenes()
    time_shapes()
    time_tables(data)
    time_rounded_rows()
    time_binding()
    small = [Image.open(path) for path in sorted((data / "bsds").glob("*.jpg"))]
    for part in (
        processes.measure_scaling,
        partial(processes.main, data),
        partial(files.time_directories, photo_images=small),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))

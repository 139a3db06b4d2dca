"""The quality of clusters against the peers. Only the number of clusters is given.

Peers get columns scaled to [0, 1], without constant ones; the network gets the raw values and its defaults.
"""

import itertools
import warnings

import cases
import numpy as np
import skfuzzy
from common import parse_data_directory, print_heading, print_row
from scipy.optimize import linear_sum_assignment
from skimage.color import rgb2lab
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import minmax_scale

from snn_torch import SpikingClusterer, segment

SEEDS = range(5)
GENIE_ARI = 0.755  # on the 46 tables, measured under Python 3.11: genieclust has no build for 3.15


def compute_ari(case, labels):
    return np.mean([adjusted_rand_score(truth[truth > 0], labels[truth > 0]) for truth in case.truths])


def compute_rmse(case, memberships):
    errors = np.square(memberships[:, :, None] - case.truths[0][:, None]).mean(0)
    return np.sqrt(errors[linear_sum_assignment(errors)].mean())


def compute_auc(case, outlier_scores):
    return roc_auc_score(case.truths[0] == 0, outlier_scores)


def scale_columns(case):
    return minmax_scale(case.rows[:, np.ptp(case.rows, axis=0) > 0].astype(float))


def fit_kmeans(case, seed, rows=scale_columns):
    return KMeans(case.clusters, n_init=10, random_state=seed).fit_predict(rows(case))


def fit_mixture(case, seed, components=None):
    x = scale_columns(case)
    x = PCA(components).fit_transform(x) if components and x.shape[1] > components else x
    return GaussianMixture(case.clusters, random_state=seed).fit_predict(x)


def fit_c_means(case, seed):
    return skfuzzy.cmeans(scale_columns(case).T, case.clusters, 2, 1e-5, 300, seed=seed)[1].T


def create_table_method(**options):
    return lambda case, seed: SpikingClusterer(case.clusters, random_state=seed, **options).fit_predict(case.x)


def create_image_method(part="labels", **options):
    def run_method(case, seed):
        result = getattr(segment(case.x, case.clusters, case.mask, seed, **options), part)
        return result.reshape(-1, *result.shape[2:]) if case.mask is None else result[case.mask]

    return run_method


def create_outlier_method(**options):
    def run_method(case, seed):
        model = SpikingClusterer(case.clusters, head="possibilistic", random_state=seed, **options)
        return 1 - model.fit(case.x).memberships(case.x).max(1)

    return run_method


def create_count_method(**options):
    return lambda case, seed: SpikingClusterer("auto", random_state=seed, **options).fit(case.x).n_clusters_


def generate_hard_tables(data):
    """Wide, sheared and skewed tables, and tables with irrelevant columns."""
    x, classes = datasets.load_digits(return_X_y=True)
    yield "Digits", [cases.create_case(x, classes + 1)]
    embeddings = np.load(data / "wide_tables" / "embeddings.npz")
    classes = np.unique(embeddings["y"], return_inverse=True)[1]
    yield "Embeddings", [cases.create_case(embeddings["X"].astype(np.float32), classes + 1)]
    rng = np.random.default_rng(11)
    blobs = [datasets.make_blobs(2000, count, centers=5, random_state=20 + count) for count in (2, 3, 4, 6)]
    for title, transform in {
        "Sheared blobs": lambda x: x @ rng.normal(size=(x.shape[1], x.shape[1])),
        "Exponentiated blobs": lambda x: np.exp(x / 2),
        "Blobs and 4 random 0/1 columns": lambda x: np.c_[x, rng.integers(2, size=(len(x), 4))],
        "Blobs and 8 Gaussian columns": lambda x: np.c_[x, rng.normal(size=(len(x), 8))],
    }.items():
        yield title, [cases.create_case(transform(x), classes + 1) for x, classes in blobs]


def generate_noise():
    rng = np.random.default_rng(11)
    for shape in itertools.product((100, 1000, 10_000), (1, 2, 4, 20)):
        for x in (rng.random(shape), rng.normal(size=shape)):
            yield cases.create_case(x, np.ones(len(x)))


def compare_methods(title, items, methods, score=compute_ari, seeds=SEEDS):
    items = list(items)
    print_heading(f"{title}: {len(items)} inputs, {len(seeds)} seeds", "Method", "Mean", "Lowest seed", "Highest seed")
    for name, run_method in methods.items():
        scores = [[score(case, run_method(case, seed)) for case in items] for seed in seeds]
        means = np.average(scores, 1, [case.weight for case in items])
        print_row(name, *(f"{figure:.3f}" for figure in (means.mean(), means.min(), means.max())))


def main(data):
    on_tables = {
        "default": create_table_method(),
        "binding=False": create_table_method(binding=False),
        "binding=True": create_table_method(binding=True),
        "k-means": fit_kmeans,
        "Gaussian mixture": fit_mixture,
    }
    compare_methods("Tables, ARI", cases.load_tables(data), on_tables)
    print_row("Genie (quoted, not run)", GENIE_ARI, "", "")
    compare_methods("Other tables, ARI", cases.generate_other_tables(), on_tables)
    compare_methods("Overlapping blobs, ARI", cases.generate_overlapping_blobs(), on_tables)
    for title, items in generate_hard_tables(data):
        compare_methods(f"{title}, ARI", items, on_tables)

    ours = {"segment": create_image_method(), "context=0": create_image_method(context=0)}
    ablated = ours | {'context=0, colour="none"': create_image_method(context=0, colour="none"), "k-means": fit_kmeans}
    compare_methods(
        "Scenes, ARI",
        cases.load_scenes(data),
        ablated | {"Mixture on 5 components": lambda *arguments: fit_mixture(*arguments, 5)},
    )
    compare_methods("Mixed images, ARI", cases.load_mixed_images(data), ours | {"k-means": fit_kmeans})
    on_lab = {
        "k-means on Lab": lambda *arguments: fit_kmeans(*arguments, lambda case: minmax_scale(rgb2lab(case.rows)))
    }
    compare_methods("Photos, ARI", cases.load_photos(data), ablated | on_lab)
    for noise in (0, 0.1):
        peer = {"scikit-fuzzy": lambda *arguments: fit_c_means(*arguments).argmax(1)}
        compare_methods(f"BrainWeb with noise of {noise:.0%}, ARI", cases.load_slices(data, noise), ours | peer)
    methods = {"segment": create_image_method("memberships"), "scikit-fuzzy": fit_c_means}
    compare_methods("Memberships, RMSE", cases.load_abundances(data), methods, compute_rmse)

    methods = {"binding": create_outlier_method(binding=True), "default": create_outlier_method()}
    methods["Isolation forest"] = lambda case, seed: (
        -IsolationForest(random_state=seed).fit(x := scale_columns(case)).score_samples(x)
    )
    methods["Local outlier factor"] = lambda case, _: (
        -LocalOutlierFactor().fit(scale_columns(case)).negative_outlier_factor_
    )
    compare_methods(
        "Outliers, AUC",
        (case for case in cases.load_tables(data) if np.sum(case.truths[0] == 0) > 20),
        methods,
        compute_auc,
    )

    methods = {"default": create_count_method(), "binding=False": create_count_method(binding=False)}
    inputs = {"mixtures": cases.generate_mixtures(), "tables": cases.load_tables(data), "noise": generate_noise()}
    for title, items in inputs.items():
        compare_methods(
            f"Counts that are right, on {title}", items, methods, lambda case, n: n == case.clusters, SEEDS[:2]
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(parse_data_directory(__doc__))

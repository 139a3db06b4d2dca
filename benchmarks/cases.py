"""The labelled data. A case is an input, its true labellings, the number of clusters, and its weight in the mean."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from sklearn import datasets


class Case(NamedTuple):
    x: Any  # rows, or an image with its bands last
    truths: list
    clusters: int
    weight: float = 1.0
    mask: Any = None

    @property
    def rows(self):
        return self.x.reshape(-1, self.x.shape[-1]) if self.mask is None else self.x[self.mask]


def create_case(x, classes):
    """Class 0 is noise."""
    return Case(x, [classes], len(set(classes) - {0}))


def load_tables(data):
    for path in sorted((data / "tables").glob("*.csv")):
        table = np.loadtxt(path, delimiter=",", skiprows=1)
        yield create_case(table[:, :-1], table[:, -1])


def generate_other_tables():
    """No default was chosen on these."""
    rng = np.random.default_rng(11)
    made = [
        datasets.make_moons(1500, noise=0.07, random_state=11),
        datasets.make_moons((200, 900), noise=0.05, random_state=12),
        datasets.make_circles(2000, noise=0.04, factor=0.6, random_state=11),
        datasets.make_gaussian_quantiles(n_samples=1500, n_classes=2, random_state=11),
        datasets.make_classification(
            1500, 6, n_informative=4, n_classes=4, n_clusters_per_class=1, class_sep=2, random_state=11
        ),
        datasets.make_blobs([2000, 400, 100, 50], 3, random_state=11),
        datasets.make_blobs(3000, 30, centers=12, cluster_std=6, random_state=11),
    ]
    for seed in range(11, 16):
        x, classes = datasets.make_blobs(1200, centers=5, cluster_std=rng.uniform(0.3, 1.2, 5), random_state=seed)
        made.append((x @ rng.normal(size=(2, 2)), classes))
    for x, classes in made:
        yield create_case(x, classes + 1)


def generate_overlapping_blobs():
    """Round Gaussians of one size, which is what k-means assumes, in 8 to 100 dimensions."""
    for rows, features, clusters, spread in ((3000, 8, 6, 4), (1000, 16, 8, 6), (5000, 64, 20, 12), (1500, 100, 5, 18)):
        x, classes = datasets.make_blobs(rows, features, centers=clusters, cluster_std=spread, random_state=11)
        yield create_case(x, classes + 1)


def load_photos(data):
    for path in sorted((data / "bsds").glob("*.jpg")):
        truths = [truth.ravel() for truth in np.load(path.with_suffix(".npz"))["segmentations"]]
        regions = np.median([(np.bincount(truth) > 0.03 * truth.size).sum() for truth in truths])
        yield Case(np.asarray(Image.open(path)), truths, int(np.clip(regions, 2, 8)))


def load_slices(data, noise=0.0):
    """The BrainWeb slices, masked to their labels, with Gaussian noise of a share of their range."""
    paths, rng = sorted((data / "scenes").glob("brainweb*.npz")), np.random.default_rng(0)
    for image, truth in ((scene["image"], scene["labels"]) for scene in map(np.load, paths)):
        image = image + noise * np.ptp(image) * rng.standard_normal(image.shape) if noise else image
        yield Case(image, [truth[truth > 0]], 3, 1 / len(paths), truth > 0)


def load_scenes(data):
    """The BrainWeb slices together count as one scene."""
    yield from load_slices(data)
    for path in sorted((data / "scenes").glob("*.npz")):
        if not path.name.startswith("brainweb"):
            yield create_case((scene := np.load(path))["image"], scene["labels"].ravel())


def load_mixed_images(data):
    """Documents, maps, cells, MRI and LiDAR. The MRI slice is masked to its labels."""
    for path in sorted((data / "mixed_images").glob("*.npz")):
        image, truth = (scene := np.load(path))["image"], scene["labels"]
        if path.name.startswith("ibsr"):
            yield create_case(image, truth[truth > 0])._replace(mask=truth > 0)
        else:
            yield create_case(image, truth.ravel())


def load_abundances(data):
    for scene in map(np.load, sorted((data / "scenes").glob("*.npz"))):
        if "abundances" in scene:
            clusters = scene["abundances"].shape[-1]
            yield Case(scene["image"], [scene["abundances"].reshape(-1, clusters).astype(float)], clusters)


def generate_mixtures(count=96):
    """2 to 25 Gaussians in 2 to 20 dimensions, of unequal sizes and spreads, 6 deviations or more apart."""
    rng = np.random.default_rng(11)
    for number in range(count):
        clusters, features, gap = 2 + number % 24, rng.choice([2, 3, 5, 10, 20]), rng.choice([6, 8, 12])
        centres, side = [], gap * clusters ** (1 / features) * rng.choice([1, 2, 4])
        while len(centres) < clusters:
            centre, side = side * rng.random(features), 1.001 * side
            centres += [centre] * all(np.linalg.norm(centre - other) > gap for other in centres)
        sizes, spreads = rng.integers(30, 300, clusters), rng.uniform(0.5, 1, clusters)
        x, classes = datasets.make_blobs(sizes, centers=centres, cluster_std=spreads, random_state=number)
        yield create_case(x, classes + 1)

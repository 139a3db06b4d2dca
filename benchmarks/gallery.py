"""Draws the README's strip, and the gallery of shapes and images under k-means and the network."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn import datasets
from sklearn.cluster import KMeans

from snn_torch import SpikingClusterer, segment

DOCS = Path(__file__).parents[1] / "docs"


def generate_shapes(rng):
    time_round, arm = 1 + 9 * np.sqrt(rng.random(1500)), np.pi * rng.integers(2, size=1500)
    spirals = time_round[:, None] * np.c_[np.cos(time_round + arm), np.sin(time_round + arm)] + rng.normal(
        0, 0.2, (1500, 2)
    )
    return [
        ("moons", datasets.make_moons(1000, noise=0.07, random_state=0)[0], 2),
        ("rings", datasets.make_circles(1000, noise=0.05, factor=0.5, random_state=0)[0], 2),
        ("spirals", spirals, 2),
        ("slanted", datasets.make_blobs(1000, random_state=170)[0] @ [[0.6, -0.6], [-0.4, 0.8]], 3),
    ]


def generate_images(rng):
    y, x = np.mgrid[-1:1:160j, -1.5:1.5:240j]
    phantom = 1.0 * (np.hypot(x / 1.5, y) < 0.85) + (np.hypot(np.abs(x) - 0.5, y) < 0.35)
    noisy = (phantom + rng.normal(0, 0.4, phantom.shape))[..., None]
    return [
        ("photo", datasets.load_sample_image("china.jpg"), 4),
        ("photo", datasets.load_sample_image("flower.jpg"), 3),
        ("noise", noisy, 3),
    ]


def draw_gallery():
    rng, figure = np.random.default_rng(0), Figure((10, 9.6), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(2, 3.1))
    for axes, (name, x, clusters) in zip(above.subplots(2, 4).T, generate_shapes(rng), strict=True):
        models = {"k-means": KMeans(clusters, n_init=10), "binding": SpikingClusterer(clusters, binding=True)}
        for panel, (tool, model) in zip(axes, models.items(), strict=True):
            panel.scatter(*x.T, 3, model.set_params(random_state=0).fit_predict(x), cmap="tab10", vmax=9)
            panel.set(title=f"{name}: {tool}", xticks=[], yticks=[])
    for axes, (name, image, clusters) in zip(below.subplots(3, 3).T, generate_images(rng), strict=True):
        plain = KMeans(clusters, n_init=10, random_state=0).fit_predict(image.reshape(-1, image.shape[2]))
        found = {"k-means": plain.reshape(image.shape[:2]), "segment": segment(image, clusters, random_state=0).labels}
        views = {name: image} | {tool: paint_labels(image, labels) for tool, labels in found.items()}
        for panel, (title, view) in zip(axes, views.items(), strict=True):
            panel.imshow(view, cmap="gray")
            panel.set(title=title, xticks=[], yticks=[])
    figure.savefig(DOCS / "pictures/gallery.jpg", dpi=95, pil_kwargs={"quality": 85})


def draw_result():
    photo = datasets.load_sample_image("china.jpg")
    result = segment(photo, 8, random_state=0)
    reddest = (result.model.cluster_centers_ @ [2, -1, -1]).argmax()
    membership = (255 * result.memberships[..., [reddest] * 3]).astype(np.uint8)
    Image.fromarray(np.hstack([photo, paint_labels(photo, result.labels), membership])).resize((1440, 320)).save(
        DOCS / "result.jpg", quality=85
    )


def paint_labels(image, labels):
    return np.array([image[labels == j].mean(0) for j in range(labels.max() + 1)], image.dtype)[labels]


if __name__ == "__main__":
    draw_gallery()
    draw_result()

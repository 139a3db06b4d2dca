"""Cluster validity scores of a small sample. They use only NumPy, because scikit-learn is slow to import."""

from collections.abc import Iterator

import numpy as np

from snn_torch.io.contents import Array

_BLOCK_ROWS = 64  # so that a block of distances fits in the CPU cache
_TINY = np.finfo(float).tiny


def standardise_rows(rows: Array, is_scale_shared: bool = False) -> Array:
    """Centred, with a standard deviation of 1 in each feature, or over all features if they share a scale."""
    axis = None if is_scale_shared else 0
    rows = rows / np.maximum(np.abs(rows).max(axis), _TINY)  # so that squares cannot overflow
    rows = rows - rows.mean(0)
    deviation = rows.std(axis)
    return rows / np.where(deviation > 0, deviation, 1)


def compute_validity_scores(rows: Array, labels: Array, memberships: Array) -> dict[str, float]:
    """Every row must have a cluster. Distances are Euclidean, in the units of `rows`."""
    if not len(rows):
        return {}
    scores = {
        "mean_confidence": memberships.max(1).mean(),
        "partition_coefficient": np.square(memberships).sum(1).mean(),
    }
    distinct_labels, labels = np.unique(labels, return_inverse=True)
    if 1 < len(distinct_labels) < len(rows):
        one_hot = np.eye(len(distinct_labels))[labels]
        scores["silhouette"] = _compute_silhouette(rows, labels, one_hot)
        scores["davies_bouldin"] = _compute_davies_bouldin(rows, labels, one_hot)
    return {name: float(score) for name, score in scores.items() if np.isfinite(score)}


def _iterate_distances(points: Array) -> Iterator[Array]:
    """The pairwise distance matrix, in blocks of rows."""
    points = points - points.mean(0)
    squares = np.square(points).sum(1)
    for start in range(0, len(points), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        distances = np.sqrt(np.maximum(squares[block, None] + squares - 2 * points[block] @ points.T, 0))
        np.fill_diagonal(distances[:, block], 0)
        yield distances


def _compute_silhouette(rows: Array, labels: Array, one_hot: Array) -> float:
    distance_sums = np.vstack([block @ one_hot for block in _iterate_distances(rows)])
    sizes, is_member = one_hot.sum(0), one_hot.astype(bool)
    within = distance_sums[is_member] / np.maximum(sizes[labels] - 1, 1)
    nearest = np.where(is_member, np.inf, distance_sums / sizes).min(1)
    widths = (nearest - within) / np.maximum(np.maximum(within, nearest), _TINY)
    return np.where(sizes[labels] > 1, widths, 0).mean()


def _compute_davies_bouldin(rows: Array, labels: Array, one_hot: Array) -> float:
    weights = (one_hot / one_hot.sum(0)).T
    centres = weights @ rows
    spreads = weights @ np.linalg.norm(rows - centres[labels], axis=1)
    distances = np.vstack([*_iterate_distances(centres)])
    return ((spreads[:, None] + spreads) / np.where(distances > 0, distances, np.inf)).max(1).mean()

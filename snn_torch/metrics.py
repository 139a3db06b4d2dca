"""Scores of a clustering. They come from a sample, so their cost does not grow with the data."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from snn_torch.functional.ranges import take_rows
from snn_torch.predictor import Predictor, SilentWarning
from snn_torch.shapes import Patterns

_SAMPLE_SIZE = 16_384


def partition_coefficient(memberships: NDArray[Any]) -> float:
    """Bezdek's mean sum of squared memberships. For a fuzzy head, 1 is crisp and 1 / clusters is no structure."""
    return float(np.square(memberships, dtype=np.float64).sum(1).mean())


def adjusted_rand(truth: NDArray[Any], labels: NDArray[Any]) -> float:
    """The adjusted Rand index. Each silent row (-1) stands alone, so that silence cannot pass for a cluster."""
    return float(adjusted_rand_score(truth, np.where(labels < 0, -1 - np.arange(len(labels)), labels)))


def accuracy(truth: NDArray[Any], labels: NDArray[Any]) -> float:
    """The fraction of correct rows under the best pairing of clusters with classes. A silent row is wrong."""
    table = contingency_matrix(truth, labels)[:, np.unique(labels) >= 0]
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / len(labels))


def compute_scores(predictor: Predictor, rows: Patterns, truth: NDArray[Any] | None = None) -> dict[str, float]:
    """The partition coefficient, the clusters' relative sizes, and `ari` and `accuracy` where `truth` is not empty."""
    indices = np.random.default_rng(0).choice(len(rows), min(len(rows), _SAMPLE_SIZE), replace=False)
    sample = take_rows(rows, torch.from_numpy(indices))
    with warnings.catch_warnings(action="ignore", category=SilentWarning):  # a count within the sample would mislead
        labels = predictor.predict_labels(sample).numpy()
    result = {"partition_coefficient": partition_coefficient(predictor.compute_memberships(sample).numpy())}
    if truth is not None and (known := truth[indices] != "").any():
        result["ari"] = adjusted_rand(truth[indices][known], labels[known])
        result["accuracy"] = accuracy(truth[indices][known], labels[known])
    return result | {f"cluster_size/{j + 1}": float(np.mean(labels == j)) for j in range(predictor.model.cluster_count)}

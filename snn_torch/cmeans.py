"""Classical hard, fuzzy and possibilistic c-means (equations 33 to 41): baselines that share the heads' code."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.cluster import kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from snn_torch.functional import membership
from snn_torch.sampling.arrays import convert_like, convert_to_patterns
from snn_torch.settings import MAX_CLUSTERS, Head
from snn_torch.settings.checks import check_count, check_number
from snn_torch.settings.config import parse_record
from snn_torch.shapes import Patterns, PerNeuron

Centres = Float[Tensor, "neurons features"]


class CMeans(ClusterMixin, BaseEstimator):
    """Alternates memberships and centres under the distance D = (x - v)' A (x - v), in float64 on X's device.

    Parameters
    ----------
    n_clusters : the number of centres.
    head : "crisp" (hard c-means), "fuzzy" or "possibilistic"; or a `Head` with its fuzzifier.
    norm : A, a symmetric positive definite [features, features]. None is the identity.
    init : initial centres as [n_clusters, features]. None takes the means around k-means++ seeds.
    max_iter, tol : stop after `max_iter` updates, or once no centre moves by more than `tol` of the data's radius.
    random_state : a seed, a `RandomState` or None.

    Attributes
    ----------
    cluster_centers_, labels_, n_iter_ : the centres, the nearest one to each row, and the number of updates.
    spread_ : lambda (equation 41), from the fuzzy solution that a possibilistic fit starts with.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        head: str | Head = "fuzzy",
        norm: Any = None,
        init: Any = None,
        max_iter: int = 300,
        tol: float = 1e-6,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.head = head
        self.norm = norm
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        head: Head = parse_record("head", self.head)
        check_count("the number of clusters", self.n_clusters, 1, MAX_CLUSTERS)
        check_count("max_iter", self.max_iter)
        check_number("tol", self.tol, 0, 1, "[)")
        x = self._validate_rows(X, reset=True)
        if len(x) < self.n_clusters:
            raise ValueError(f"cannot make {self.n_clusters} clusters from {len(x)} samples")
        self._head = Head(head.kind, 1) if head.kind == "crisp" else head
        self._factor, self.n_iter_ = _factorise_norm(self.norm, x.shape[1]), 0
        # With A = L L', the distance is the Euclidean one between rows x L.
        factor = self._factor.to(x.device)
        points = x @ factor
        centres = self._optimise_centres(points, self._initialise_centres(points, factor))
        sums = membership.spread_sums(_compute_distances(points, centres), self._head.fuzzifier)
        spread = torch.div(*sums).nan_to_num(0)
        if head.kind == "possibilistic":
            centres = self._optimise_centres(points, centres, spread)
        self.cluster_centers_ = torch.linalg.solve(factor, centres, left=False).cpu().numpy()
        self.spread_, self.labels_ = spread.cpu().numpy(), self.predict(X)
        if (cluster_count := len(torch.as_tensor(self.labels_).unique())) < self.n_clusters:
            warnings.warn(
                f"only {cluster_count} of {self.n_clusters} centres are nearest to a row", ConvergenceWarning, 2
            )
        return self

    def predict(self, X: Any) -> Any:
        """The nearest centre to each row."""
        return convert_like(self._compute_centre_distances(X).argmin(1).int(), X)

    def memberships(self, X: Any) -> Any:
        """Equation 36 or 39, as [rows, n_clusters]."""
        distance = self._compute_centre_distances(X)
        if self._head.kind == "possibilistic":
            spread = distance.new_tensor(self.spread_)
            return convert_like(membership.possibilistic(distance, spread, self._head.fuzzifier), X)
        return convert_like(membership.fuzzy(distance, self._head.fuzzifier), X)

    def _validate_rows(self, X: Any, reset: bool) -> Patterns:
        x = convert_to_patterns(X).double()
        validate_data(self, X, reset=reset, skip_check_array=True)
        return x

    def _compute_centre_distances(self, X: Any) -> PerNeuron:
        check_is_fitted(self, "cluster_centers_")
        x = self._validate_rows(X, reset=False)
        factor = self._factor.to(x.device)
        return _compute_distances(x @ factor, x.new_tensor(self.cluster_centers_) @ factor)

    def _initialise_centres(self, points: Patterns, factor: Tensor) -> Centres:
        if self.init is not None:
            return _convert_matrix("init", self.init, self.n_clusters, len(factor)).to(factor) @ factor
        rng = check_random_state(self.random_state)
        _, indices = kmeans_plusplus((points - points.mean(0)).cpu().numpy(), self.n_clusters, random_state=rng)
        # With a large fuzzifier, a centre exactly on a row never moves, since that row outweighs all others.
        return _compute_means(points, membership.crisp(_compute_distances(points, points[indices])), points[indices])

    def _optimise_centres(self, points: Patterns, centres: Centres, spread: Tensor | None = None) -> Centres:
        """Equations 36 and 37; or with a `spread`, 39 and 40."""
        fuzzifier, radius = self._head.fuzzifier, points.var(0, correction=0).sum().sqrt()
        for _ in range(self.max_iter):
            distance = _compute_distances(points, centres)
            if spread is None:
                weights = membership.compute_fuzzy_weights(distance, fuzzifier)
                # Equation 35 forbids empty clusters, so assign one the row farthest from every centre.
                if not (has_weight := weights.any(0)).all():
                    weights[distance.amin(1).argmax(), has_weight.byte().argmin()] = 1
            else:
                typicality = membership.possibilistic(distance, spread, fuzzifier)
                weights = (typicality / typicality.amax(0)).nan_to_num(0) ** fuzzifier  # scaled against underflow
            previous, centres = centres, _compute_means(points, weights, centres)
            self.n_iter_ += 1
            if (centres - previous).norm(dim=1).max() <= self.tol * radius:
                break
        return centres


def _compute_distances(points: Patterns, centres: Centres) -> PerNeuron:
    # The matmul form loses precision for data far from the origin.
    distance = torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist").square()
    if not distance.isfinite().all():
        raise ValueError("the squared distances overflow: scale the data down")
    return distance


def _compute_means(points: Patterns, weights: PerNeuron, previous: Centres) -> Centres:
    """Equations 37 and 40. A centre with zero total weight keeps its previous value."""
    totals = weights.sum(0)
    return torch.where(totals[:, None] > 0, (weights / totals).T @ points, previous)


def _convert_matrix(name: str, value: Any, row_count: int, column_count: int) -> Tensor:
    if tuple(np.shape(value)) != (row_count, column_count):
        raise ValueError(f"{name} must be a matrix of [{row_count}, {column_count}]; got shape {list(np.shape(value))}")
    return convert_to_patterns(value).double().cpu()


def _factorise_norm(norm: Any, feature_count: int) -> Float[Tensor, "features features"]:
    if norm is None:
        return torch.eye(feature_count, dtype=torch.float64)
    matrix = _convert_matrix("norm", norm, feature_count, feature_count)
    factor, error_code = torch.linalg.cholesky_ex(matrix)
    if error_code or (matrix - matrix.T).abs().max() > 1e-6 * matrix.abs().max():
        raise ValueError("norm must be symmetric and positive definite")
    return factor

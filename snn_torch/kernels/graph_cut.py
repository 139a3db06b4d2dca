"""Partitions the lateral weights into assemblies, by the normalised cut: the fraction of weight that each one loses.

The graph has a few hundred nodes whatever the data, so this runs on the CPU.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from snn_torch.kernels.cpu.compilation import Array, compile_loop
from snn_torch.kernels.cpu.threads import run_tasks

# Added to every assembly's cut weight, in rows. A few outliers may have a cut weight of 0 by chance, and would
# otherwise form the best cut.
_CUT_PRIOR = 0.1
_MAX_PASSES = 30


class Graph:
    def __init__(self, weights: Array, volumes: Array, separation: Array) -> None:
        """`weights` and `volumes` are per window. Tiny weights join disconnected parts, the nearest most strongly."""
        self.volumes = volumes + 1e-9
        self.weights = weights * (1 - np.eye(len(separation))) + 1e-12 / (separation + 1e-8)
        self._trees = np.empty((len(weights), 2, len(separation) - 1, 2), np.int64)
        tasks = []
        for window, is_mutual in np.ndindex(self._trees.shape[:2]):
            copies = self.weights[window].copy(), self.volumes[window].copy()
            tasks.append(partial(_build_merge_tree, *copies, is_mutual, self._trees[window, is_mutual]))
        run_tasks(tasks, 8 * self.weights.size)

    def find_cut(self, count: int, hints: Sequence[Array] = ()) -> tuple[Array, float]:
        """Each neuron's assembly, and the cut. It is the best of every window's refined merge trees and `hints`."""
        candidates = {}  # by their bytes, because many starts reach the same partition
        for weights, volumes, trees in zip(self.weights, self.volumes, self._trees, strict=True):
            starts = [*(_cut_tree(tree, count) for tree in trees), *(hint.copy() for hint in hints)]
            for groups in starts:
                if np.count_nonzero(np.bincount(groups)) == count:
                    _refine_groups(weights, volumes, groups, count, _MAX_PASSES)
                    candidates[groups.tobytes()] = groups
        cuts = [self.compute_cut(groups, count) for groups in candidates.values()]
        return list(candidates.values())[int(np.argmin(cuts))], min(cuts)

    def find_components(self, groups: Array, min_weight: float) -> Array:
        """Each neuron's connected part of its group in the first window, named by the part's lowest index."""
        return _find_components(self.weights[0], groups, min_weight)

    def compute_cut(self, groups: Array, count: int) -> float:
        """The geometric mean over the windows, so that a low cut in either one counts."""
        cuts = [_refine_groups(*window, groups, count, 0) for window in zip(self.weights, self.volumes, strict=True)]
        return float(np.exp(np.log(cuts).mean()))


@compile_loop
def add_pair_products(neurons: Array, activity: Array, row_weights: Array, weights: Array) -> None:
    """Hebb's rule: add the products of each row's `activity` to the `weights` between its `neurons`."""
    for row in range(len(neurons)):
        for first in range(neurons.shape[1]):
            factor, targets = row_weights[row] * activity[row, first], weights[neurons[row, first]]
            for second in range(neurons.shape[1]):
                targets[neurons[row, second]] += factor * activity[row, second]


@partial(compile_loop, allocates=True)
def _find_components(weights: Array, groups: Array, min_weight: float) -> Array:
    roots, stack = np.full(len(groups), -1), np.empty(len(groups), np.int64)
    for root in range(len(groups)):
        if roots[root] < 0:
            roots[root], stack[0], size = root, root, 1
            while size:
                size -= 1
                node = stack[size]
                for other in range(len(groups)):
                    if roots[other] < 0 and groups[other] == groups[node] and weights[node, other] > min_weight:
                        roots[other], stack[size] = root, other
                        size += 1
    return roots


@partial(compile_loop, allocates=True)
def _cut_tree(tree: Array, count: int) -> Array:
    groups, group = np.full(len(tree) + 1, 0), 0
    for step in range(len(groups) - count):
        groups[tree[step, 1]] = -1
    for node in range(len(groups)):
        if groups[node] == 0:
            groups[node], group = group, group + 1
    for step in range(len(groups) - count - 1, -1, -1):
        groups[tree[step, 1]] = groups[tree[step, 0]]
    return groups


@partial(compile_loop, allocates=True)
def _build_merge_tree(weights: Array, volumes: Array, is_mutual: int, tree: Array) -> None:
    """Merge the two closest groups until one remains: by mean weight, or if `is_mutual` by their weight fractions."""
    node_count = len(volumes)
    is_active = np.ones(node_count, np.bool_)
    partners = np.zeros(node_count, np.int64)
    best = np.zeros(node_count)

    def compute_affinity(node: int, other: int) -> float:
        factor = volumes[node] + volumes[other] if is_mutual else 1.0
        return weights[node, other] * factor / (volumes[node] * volumes[other])

    def find_partner(node: int) -> None:
        best[node] = -1.0
        for other in range(node_count):
            if is_active[other] and other != node and compute_affinity(node, other) > best[node]:
                best[node], partners[node] = compute_affinity(node, other), other

    for node in range(node_count):
        find_partner(node)
    for step in range(node_count - 1):
        kept = int(best.argmax())
        merged = partners[kept]
        tree[step, 0], tree[step, 1] = kept, merged
        is_active[merged], best[merged] = False, -2.0
        volumes[kept] += volumes[merged]
        for other in range(node_count):
            weights[other, kept] = weights[kept, other] = weights[kept, other] + weights[merged, other]
        for other in range(node_count):
            if is_active[other] and (other == kept or partners[other] == kept or partners[other] == merged):
                find_partner(other)
            elif is_active[other] and compute_affinity(kept, other) > best[other]:
                best[other], partners[other] = compute_affinity(kept, other), kept


@partial(compile_loop, allocates=True)
def _refine_groups(weights: Array, volumes: Array, groups: Array, count: int, max_passes: int) -> float:
    """Move single neurons between `groups`, in place, while that lowers the normalised cut. Returns the cut."""
    node_count = len(volumes)
    group_weights, degrees = np.zeros((count, node_count)), np.zeros(node_count)
    group_volumes = np.zeros(count)
    cut_weights = np.full(count, _CUT_PRIOR)
    sizes = np.zeros(count, np.int64)
    for node in range(node_count):
        for other in range(node_count):  # the weights are symmetric, and this order vectorises
            group_weights[groups[node], other] += weights[node, other]
    for node in range(node_count):
        for group in range(count):
            degrees[node] += group_weights[group, node]
        group_volumes[groups[node]] += volumes[node]
        cut_weights[groups[node]] += degrees[node] - group_weights[groups[node], node]
        sizes[groups[node]] += 1

    def compute_change(node: int, group: int, sign: int) -> float:
        cut_weight = cut_weights[group] + sign * (degrees[node] - 2 * group_weights[group, node])
        volume = group_volumes[group] + sign * volumes[node]
        return cut_weight / volume - cut_weights[group] / group_volumes[group]

    for _ in range(max_passes):
        has_moved = False
        for node in range(node_count):
            old = new = groups[node]
            best = -1e-13 - compute_change(node, old, -1) if sizes[old] > 1 else -np.inf
            for group in range(count):
                if group != old and compute_change(node, group, 1) < best:
                    best, new = compute_change(node, group, 1), group
            if new != old:
                for group, sign in ((old, -1), (new, 1)):
                    cut_weights[group] += sign * (degrees[node] - 2 * group_weights[group, node])
                    group_volumes[group] += sign * volumes[node]
                    sizes[group] += sign
                    for other in range(node_count):
                        group_weights[group, other] += sign * weights[node, other]
                groups[node], has_moved = new, True
        if not has_moved:
            break
    return (cut_weights / group_volumes).sum()

"""A minimum region size: each smaller region joins its largest neighbour, until none is left."""

import numpy as np

from snn_torch.io.contents import Array
from snn_torch.regions.components import REGION_BITS, RegionMap, find_components

_INDEX_MASK = 2**REGION_BITS - 1
_SAME_CLUSTER_BIT = 62


def compute_sieved_numbers(regions: RegionMap, min_size: int) -> Array:
    """Each region's new cluster number. A small region that touches only region 0 keeps its number.

    Regions are merged into groups. Every round at least halves the number of small groups that have a neighbour.
    """
    sizes, numbers = regions.sizes, regions.numbers
    groups = np.arange(len(sizes), dtype=np.int32)  # by region
    is_pending = (sizes < min_size) & (numbers > 0)
    while is_pending.any():
        # The largest group has the highest priority, and among equals the first. The low bits identify the group.
        priorities = sizes.clip(max=2 ** (_SAME_CLUSTER_BIT - REGION_BITS) - 1) << REGION_BITS
        priorities |= _INDEX_MASK - np.arange(len(sizes), dtype=np.int32)
        sources, targets = _choose_neighbours(regions, groups, is_pending, numbers, priorities)
        count, merged = find_components(len(sizes), sources, targets)
        highest = np.zeros(count, np.int64)
        np.maximum.at(highest, merged, priorities)
        groups, numbers = merged[groups], numbers[_decode_groups(highest)]
        sizes = np.bincount(merged, sizes).astype(np.int64)
        is_pending = np.zeros(count, bool)
        is_pending[merged[sources]] = True
        is_pending &= sizes < min_size
    return numbers[groups]


def _choose_neighbours(
    regions: RegionMap, groups: Array, is_pending: Array, numbers: Array, priorities: Array
) -> tuple[Array, Array]:
    """The pending groups that have a neighbour, and the neighbour that each joins."""
    highest, is_region_pending = np.zeros(len(numbers), np.int64), is_pending[groups]
    for first, second in regions.iterate_borders():
        for sources, targets in ((first, second), (second, first)):
            indices = np.flatnonzero(is_region_pending[sources])
            sources, targets = groups[sources[indices]], groups[targets[indices]]
            # After a round, adjacent groups can have one cluster. They are one region already.
            is_same_cluster = (numbers[sources] == numbers[targets]).astype(np.int64)
            scores = priorities[targets] | is_same_cluster << _SAME_CLUSTER_BIT
            np.maximum.at(highest, sources, np.where((targets > 0) & (targets != sources), scores, 0))
    sources = np.flatnonzero(highest).astype(np.int32)
    return sources, _decode_groups(highest[sources])


def _decode_groups(priorities: Array) -> Array:
    return (~priorities & _INDEX_MASK).astype(np.int32)

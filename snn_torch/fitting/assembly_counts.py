"""The number of clusters of any shape, from the cuts of a hidden layer and the valleys between its assemblies."""

import math

import numpy as np

from snn_torch.fitting.hidden_layer import MAX_SHAPED_CLUSTERS, HiddenLayer
from snn_torch.fitting.model_selection import score_cluster_counts
from snn_torch.nn import AveragingRule
from snn_torch.settings import MAX_AUTO_CLUSTERS

# A count's prominence is log(the next count's cut / its cut) x sqrt(count). Noise seldom exceeds the first value, or
# twice that in one feature.
_NOISE_PROMINENCE, _MIN_PROMINENCE = 0.85, 1.2
_MIN_VALLEY_DEPTH, _CERTAIN_VALLEY_DEPTH = 2.5, 3.3  # in standard deviations
_MAX_MEAN_REPEATS = 10  # of a row of levels; with more, neurons lie on the grid of levels and not where rows are dense


def score_assembly_counts(hidden: HiddenLayer, rule: AveragingRule, rng: np.random.Generator) -> dict[int, float]:
    """From 0 to 1: how much lower each count's cut per cluster is than the next count's.

    That favours the coarsest of nested groupings. So a higher count outranks it on two of three grounds: valleys
    separate all its clusters, it is prominent, or it is the best count of round neurons under `rule`. The count 1
    scores 1 if none stands out.
    """
    if len(hidden.separation) < 3:
        return {len(hidden.separation): 1.0}
    round_scores = score_cluster_counts(rule, rule.encode_levels(hidden.batch.levels), rng, MAX_SHAPED_CLUSTERS)
    best_round = max(round_scores, key=round_scores.__getitem__)
    # Cuts into many parts are slow, so they are scored only as far as round neurons suggest.
    max_count = min(max(MAX_AUTO_CLUSTERS, best_round + 1), MAX_SHAPED_CLUSTERS, len(hidden.separation) - 1) + 1
    partitions = {count: hidden.find_partition(count) for count in range(2, max_count + 1)}
    ratios = {count: partitions[count + 1].cut / partitions[count].cut for count in range(2, max_count)}
    scores = {count: max(1 - 1 / ratio, 0.0) for count, ratio in ratios.items()}
    prominences = {count: math.log(ratio) * math.sqrt(count) for count, ratio in ratios.items()}
    best = max(scores, key=scores.__getitem__)

    levels = hidden.batch.levels.cpu().numpy()
    points = levels + rng.random(levels.shape)  # the spacing of the levels would look like valleys
    depths = {
        count: _measure_valleys(points, partitions[count].assemblies[hidden.winners].cpu().numpy())
        for count in scores
        if count in (best, best_round) or prominences[count] > _MIN_PROMINENCE
    }
    for count, depth in depths.items():
        evidence = (depth > _MIN_VALLEY_DEPTH, prominences[count] > _MIN_PROMINENCE, count == best_round)
        if count > best and sum(evidence) >= 2:
            scores[count] = 1 - (1 - scores[best]) * best / count
    # Clusters that span few levels, as beside a rare, distant class, have low cuts that no valley supports.
    has_no_valley = best_round < best and depths[best] < _MIN_VALLEY_DEPTH
    if has_no_valley and _MAX_MEAN_REPEATS * len(np.unique(levels, axis=0)) < len(levels):
        scores[best_round] = (1 + max(scores.values())) / 2
    max_noise = (_NOISE_PROMINENCE + 10 / len(points)) * (1 + (int(hidden.rule.encoder.is_active.sum()) == 1))
    has_clusters = max(depths.values()) > _CERTAIN_VALLEY_DEPTH or max(prominences.values()) > max_noise
    return {1: 0.0 if has_clusters else 1.0} | scores


def _measure_valleys(points: np.ndarray, labels: np.ndarray) -> float:
    """The depth of the shallowest valley in the density along the lines from each cluster to its two nearest."""
    clusters = [points[labels == label] for label in np.unique(labels)]
    means = np.array([cluster.mean(0) for cluster in clusters])
    distances = np.square(means[:, None] - means).sum(2)
    depths = []
    for first, neighbours in enumerate(distances.argsort(1)[:, 1:3]):
        for second in neighbours:
            offsets = np.vstack([clusters[first], clusters[second]]) - means[first]
            positions = offsets @ (means[second] - means[first]) / distances[first, second]
            counts = np.convolve(np.histogram(positions, 20, (-1 / 3, 4 / 3))[0], np.ones(4), "valid")
            peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
            depths.append(((peaks - counts) / np.sqrt(np.maximum(peaks + counts, 1))).max())
    return min(depths)

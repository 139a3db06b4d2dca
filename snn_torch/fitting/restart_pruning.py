"""Which restarts get another epoch."""

import numpy as np
from jaxtyping import Float

from snn_torch.functional.hebbian import LOOKAHEAD_EPOCHS
from snn_torch.shapes import LevelHistograms

_COST_TOLERANCE = 0.002  # restarts with equal cluster sizes and costs this close are duplicates
_ROUNDING_ERROR = 2e-7


def select_active_restarts(
    epoch: int, previous_costs: np.ndarray, costs: np.ndarray, wins: np.ndarray, histograms: LevelHistograms
) -> list[int]:
    """The restarts that could soon reach the lowest cost at their current rate, without duplicates."""
    if len(costs) == 1:
        return [0]
    previous_costs, costs = previous_costs.astype(np.float64), costs.astype(np.float64)
    sizes = np.sort(wins.reshape(len(costs), -1)).tolist()
    is_hopeless = (epoch > 1) & (costs - LOOKAHEAD_EPOCHS * np.abs(previous_costs - costs) > costs.min())
    if epoch:
        is_duplicate = costs[:, None] <= (1 + _COST_TOLERANCE) * costs
    else:  # the first epoch's costs are those of the seeds, and do not describe the learnt neurons
        fingerprints = _compute_fingerprints(histograms.cpu().numpy(), len(costs))
        is_duplicate = (np.abs(fingerprints[:, None] - fingerprints) <= _ROUNDING_ERROR).all(2)
    active: list[int] = []
    for restart in costs.argsort(stable=True).tolist():
        has_duplicate = any(is_duplicate[restart, other] and sizes[restart] == sizes[other] for other in active)
        if not is_hopeless[restart] and not has_duplicate:
            active.append(restart)
    return sorted(active)


def are_histograms_equal(first: LevelHistograms, second: LevelHistograms) -> bool:
    """Up to rounding. Most changes show in the first neuron, which saves comparing a large table in every epoch."""
    pairs = (first[0], second[0]), (first, second)
    return all(float((left - right).abs().max()) <= _ROUNDING_ERROR for left, right in pairs)


def _compute_fingerprints(histograms: np.ndarray, restart_count: int) -> Float[np.ndarray, "restarts neurons"]:
    """A weighted sum of each neuron's mean levels, sorted within each restart."""
    _, feature_count, level_count = histograms.shape
    means = np.einsum("jil,l->ji", histograms, np.arange(level_count, dtype=np.float32))
    sums = (means * np.arange(feature_count, 2 * feature_count)).sum(1)
    return np.sort(sums.reshape(restart_count, -1)) / (level_count * feature_count**2)

"""The epochs of every image and restart at once. Each restart converges, or is pruned, on the device."""

from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.batch.encoding import EncodedImages, create_rng
from snn_torch.batch.seeding import select_seeds
from snn_torch.functional.codes import (
    WINNER_PHI,
    CodeNeighbourhood,
    CodeStatistics,
    LevelCodes,
    MeanCodes,
    compute_level_codes,
    look_up_codes,
    round_codes,
)
from snn_torch.functional.hebbian import LOOKAHEAD_EPOCHS, MAX_FINAL_WIDTH, neighbourhood_width
from snn_torch.functional.ranges import take_image_rows
from snn_torch.kernels.batch_backend import Competition, ImageLabels
from snn_torch.kernels.dispatch import choose_batch_kernel
from snn_torch.nn.tuning import get_uniform_tuning
from snn_torch.sampling.draws import RowPopulation
from snn_torch.settings import Averaging, Coding, FitConfig, Synapses

# For n_init="auto". Maps and scans, which get a short reach, have many poor local optima.
_RESTART_COUNT, _SHORT_REACH_RESTART_COUNT = 4, 12
_SEEDING_ROWS, _RESTART_ROWS = 1024, 4096  # or 1/16 and 1/4 of a larger automatic sample
_EPOCHS_PER_SYNCHRONISATION = 4

PerRestart = Float[Tensor, "images restarts"]


class _Restarts(NamedTuple):
    means: MeanCodes
    distances: PerRestart  # the mean over the winners, in the last epoch
    costs: PerRestart
    epoch_counts: Int64[Tensor, "images restarts"]


@lru_cache(16)
def get_level_codes(coding: Coding, rule: Averaging, synapses: Synapses) -> tuple[LevelCodes, float]:
    """`compute_level_codes` for pools of one size."""
    assert isinstance(coding.narrow_fields, int) and isinstance(coding.wide_fields, int)
    tuning = get_uniform_tuning(coding, (coding.narrow_fields, coding.wide_fields), rule, synapses)
    return compute_level_codes(tuning.pair_lateness[0])


def learn_winners(sample: EncodedImages, config: FitConfig, seed: int) -> tuple[ImageLabels, Int64[Tensor, "images"]]:
    """Each row's neuron after learning, and the epochs that it took.

    The restarts compete for a part of the rows. The best one then learns all of them.
    """
    assert isinstance(config.learning, Averaging)
    levels, device = sample.levels, sample.levels.device
    codes = round_codes(get_level_codes(config.encoder, config.learning, config.synapses)[0], levels.shape[2])
    rows = Competition(levels, sample.row_counts, codes.to(device))
    has_short_reach = sample.context is not None and sample.context.reach is not None and config.colour == "lab"
    auto_count = _SHORT_REACH_RESTART_COUNT if has_short_reach else _RESTART_COUNT
    restart_count = auto_count if config.n_init == "auto" else int(config.n_init)

    seeding_rows = _draw_rows(rows, max(_SEEDING_ROWS, config.auto_sample_size // 16), seed)
    means, distances = select_seeds(seeding_rows, restart_count, config.max_cluster_count, create_rng(seed, "start"))
    restarts = _Restarts(means, distances, distances, torch.zeros_like(distances, dtype=torch.int64))
    restarts = _run_epochs(_draw_rows(rows, max(_RESTART_ROWS, config.auto_sample_size // 4), seed), restarts, config)

    best = restarts.costs.argmin(1, keepdim=True)
    restarts = _Restarts(
        restarts.means.take_along_dim(best[..., None, None], 1), *(x.gather(1, best) for x in restarts[1:])
    )
    winners = levels.new_zeros(levels.shape[:2], dtype=torch.int32)
    restarts = _run_epochs(rows, restarts, config, winners)
    return winners, restarts.epoch_counts[:, 0]


def _draw_rows(rows: Competition, size: int, seed: int) -> Competition:
    population = RowPopulation(rows.row_counts, rows.levels.shape[1])
    indices, row_counts = population.draw_stratified(size, create_rng(seed, "subset"))
    return rows._replace(levels=take_image_rows(rows.levels, indices), row_counts=row_counts)


def _run_epochs(
    rows: Competition, restarts: _Restarts, config: FitConfig, winners: ImageLabels | None = None
) -> _Restarts:
    """With `winners`, which receives the last epoch's, there is no neighbourhood, and at least one epoch."""
    means, distances, costs, epoch_counts = restarts
    kernel_type, is_active = choose_batch_kernel(means.device), torch.ones_like(costs, dtype=torch.bool)
    max_epochs = config.max_epochs - (winners is None)
    for epoch in range(max_epochs):
        width = neighbourhood_width(config.neighbourhood, epoch) if winners is None else 0.0
        neighbourhood = None
        if width >= MAX_FINAL_WIDTH:
            # With many features, neurons are closer to each other than to their rows, and would merge.
            unit = distances.minimum(_compute_separation(means).amin(2))
            neighbourhood = CodeNeighbourhood.from_widths(config.neighbourhood.kind, width * unit)
        statistics = kernel_type.compete(rows, means, neighbourhood, is_active, winners)
        mass = statistics.mass[..., None]
        means = torch.where(mass > 0, (statistics.code_sums.double() / mass).round_().float(), means)
        removal_costs = _estimate_removal_costs(means, statistics, distances if winners is not None else None)
        min_cost, neuron = removal_costs.min(2, keepdim=True)
        is_revived = (statistics.farthest >> 32).double().square_() > min_cost[..., 0]
        if not means.is_cpu or is_revived.any():  # elsewhere, the test would synchronise
            means = _move_to_farthest_row(rows, means, statistics, neuron, is_revived)

        previous_distances, previous_costs = distances, costs
        distances = torch.where(is_active, statistics.distance_sums.double() / rows.row_counts[:, None], distances)
        costs = torch.where(is_active, statistics.costs.double(), costs)
        epoch_counts = epoch_counts + is_active
        is_active = is_active & (epoch_counts < max_epochs)
        if epoch and neighbourhood is None:
            is_active &= is_revived | ((previous_distances - distances).abs_() > config.tol * distances)
        if epoch > 1 and winners is None:  # prune the restarts that cannot soon reach the lowest cost
            is_active &= costs - LOOKAHEAD_EPOCHS * (previous_costs - costs).abs_() <= costs.amin(1, keepdim=True)
        if (means.is_cpu or (epoch + 1) % _EPOCHS_PER_SYNCHRONISATION == 0) and not is_active.any():
            break
    return _Restarts(means, distances, costs, epoch_counts)


def _compute_separation(means: MeanCodes) -> Float[Tensor, "images restarts neurons"]:
    """Each neuron's distance from the nearest other."""
    products = means.double() @ means.double().mT
    squares = products.diagonal(0, 2, 3)
    separation = (squares[..., None] + squares[..., None, :]).sub_(products, alpha=2)
    separation.diagonal(0, 2, 3).fill_(torch.inf)
    return separation.amin(3)


def _estimate_removal_costs(means: MeanCodes, statistics: CodeStatistics, distances: PerRestart | None) -> Tensor:
    """How much the squared distances of a neuron's rows would grow without it: 0 if it is idle.

    Without `distances`, any other neuron is kept. With them, a rare row that the restarts did not see can take a
    neuron that only splits a cluster.
    """
    if distances is None:
        return torch.where(statistics.mass > 0, torch.inf, 0.0)
    separation = _compute_separation(means)
    return separation * (separation + 6 * distances[..., None]) * (statistics.mass // WINNER_PHI)


def _move_to_farthest_row(
    rows: Competition, means: MeanCodes, statistics: CodeStatistics, neuron: Tensor, is_revived: Tensor
) -> MeanCodes:
    codes = look_up_codes(take_image_rows(rows.levels, statistics.farthest & 0xFFFFFFFF), rows.codes)
    is_moved = torch.zeros_like(statistics.mass, dtype=torch.bool).scatter_(2, neuron, is_revived[..., None])
    return torch.where(is_moved[..., None], codes[:, :, None], means)

"""The first neurons of every image and restart, by the rule of `Kernel.select_seeds`."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.codes import MeanCodes, compute_distances, extend_codes, look_up_codes
from snn_torch.functional.ranges import find_rows, take_image_rows
from snn_torch.kernels.batch_backend import Competition
from snn_torch.seeding import count_trials


def select_seeds(
    rows: Competition, restart_count: int, neuron_count: int, rng: np.random.Generator
) -> tuple[MeanCodes, Float[Tensor, "images restarts"]]:
    """The seeds' codes, and the mean distance of the rows from them. Too few distinct rows give repeated seeds."""
    codes = look_up_codes(rows.levels, rows.codes)
    extended_codes, (image_count, row_count, _) = extend_codes(codes), codes.shape
    draws = torch.from_numpy(rng.random((neuron_count, restart_count, count_trials(neuron_count)))).to(codes.device)
    last_rows = (rows.row_counts - 1)[:, None]
    seeds = [take_image_rows(codes, (draws[0, :, 0] * rows.row_counts[:, None]).long())]
    nearest = compute_distances(seeds[0], extended_codes).mul_(find_rows(rows.row_counts, row_count)[:, None])
    first_trials = draws.shape[2] * torch.arange(image_count * restart_count, device=codes.device)
    for seed_draws in draws[1:]:
        odds = nearest.double().square_().cumsum_(2)
        indices = torch.searchsorted(odds, seed_draws * odds[..., -1:], right=True).flatten(1).minimum(last_rows)
        candidates = take_image_rows(codes, indices)
        options = compute_distances(candidates, extended_codes).view(image_count, restart_count, -1, row_count)
        torch.minimum(options, nearest[:, :, None], out=options)
        best = first_trials + torch.linalg.vector_norm(options, dim=3, dtype=torch.float64).argmin(2).flatten()
        seed, nearest = (
            x.flatten(0, -2).index_select(0, best).unflatten(0, (image_count, -1)) for x in (candidates, options)
        )
        seeds.append(seed)
    return torch.stack(seeds, 2), nearest.sum(2, dtype=torch.float64) / rows.row_counts[:, None]

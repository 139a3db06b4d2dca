"""Each back end's seed selection, compared with NumPy."""

import numpy as np
import pytest
import torch

from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.kernels.torch_backend import Kernel


def select_reference_seeds(row_pair_lateness, draws):
    lateness, seeds = np.ones(len(row_pair_lateness)), []
    for seed_draws in draws:
        if not (cumulative_weights := np.cumsum(lateness**2))[-1]:
            seeds.append(-1)
            continue
        candidates = np.searchsorted(cumulative_weights, seed_draws * cumulative_weights[-1], "right")
        options = np.minimum(row_pair_lateness[candidates], lateness)
        seeds.append(candidates[best := (options**2).sum(1).argmin()])
        lateness = options[best]
    return seeds, lateness


@pytest.mark.parametrize("kernel", [NumbaKernel, Kernel])
@pytest.mark.parametrize("restart_count", [1, 2, 5])
@pytest.mark.parametrize("trial_count", [2, 4, 5, 8])
@pytest.mark.parametrize("row_count", [5, 203])
def test_batched_restarts_select_the_same_seeds_as_single_restarts(rng, kernel, restart_count, trial_count, row_count):
    """Multiples of 1/64 sum exactly in any order."""
    levels = rng.integers(8, size=(row_count, 3), dtype=np.uint8)
    pair_lateness = abs(np.arange(8)[:, None] - np.arange(8)) / 64
    draws, lateness = rng.random((restart_count, 7, trial_count)), np.ones((restart_count, row_count), np.float32)
    tensors = torch.tensor(levels), torch.tensor(pair_lateness[None]).float(), torch.ones(3), torch.tensor(lateness)
    seeds, lateness = kernel.select_seeds(*tensors, draws)
    for restart in range(restart_count):
        expected = select_reference_seeds(pair_lateness[levels[:, None], levels].sum(2), draws[restart])
        assert (seeds[restart].tolist(), lateness[restart].tolist()) == (expected[0], expected[1].tolist())

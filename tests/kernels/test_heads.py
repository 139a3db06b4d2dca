"""The compiled operations from crossings to memberships, compared with the torch back end."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from snn_torch.functional.ranges import learn_scale, quantise_values
from snn_torch.kernels.cpu import NumbaKernel
from snn_torch.kernels.interface import MembershipParameters, SpatialDelays
from snn_torch.kernels.torch_backend import Kernel

seeds = st.integers(0, 2**16)
neuron_counts = st.sampled_from([1, 3, 8, 17, 600])
KERNELS = NumbaKernel, Kernel


@given(seeds, st.sampled_from([1, 3, 70, 600]), st.sampled_from([1, 200, 3001]))
def test_excess_lateness_matches_torch(seed, feature_count, row_count):
    rng = np.random.default_rng(seed)
    x = torch.tensor(rng.normal(size=(row_count + 50, feature_count)) * (rng.random(feature_count) < 0.8))
    scale, x = learn_scale(x[:50]), x[50:] + torch.tensor(1e300 * (rng.random((row_count, feature_count)) < 1e-3))
    limits = torch.tensor(np.sort(rng.choice([0, 0, 1, 30, 31, 254, 255, 255], (feature_count, 2)))).byte()
    limits[scale.slopes[:, 0] == 0, 0] = 0
    arguments = x, quantise_values(x, scale), scale, limits, torch.tensor(0.3, dtype=torch.float64)
    assert_close(*(kernel.compute_excess_lateness(*arguments) for kernel in KERNELS), rtol=1e-6, atol=0)


@given(seeds, neuron_counts, st.sampled_from([1, 2, 1003]), st.sampled_from([2.0, 3.0]))
def test_memberships_match_torch_with_ties_exact_matches_and_silent_rows(seed, neuron_count, row_count, fuzzifier):
    rng = np.random.default_rng(seed)
    crossings = torch.tensor(rng.choice([0.5, 0.5 + 2e-7, 0.51, 0.6, 0.9, np.inf], (row_count, neuron_count))).float()
    crossings[1::7], earliest = torch.inf, torch.full((row_count, 1), 0.5)
    excess = torch.tensor(rng.choice([0, 0, 0.1, 1e30], (row_count, 1))).float() if seed % 2 else None
    actual, expected = (kernel.subtract_earliest(crossings.clone(), earliest, excess) for kernel in KERNELS)
    assert torch.equal(actual, expected)
    memberships = torch.empty(2, row_count, neuron_count)
    for kernel, lateness, out in zip(KERNELS, (actual, expected), memberships, strict=True):
        kernel.write_memberships(lateness, MembershipParameters(fuzzifier, None), out)
    assert_close(*memberships, rtol=1e-5, atol=0)


@given(seeds, neuron_counts, st.sampled_from([1, 2, 5, 12]), st.integers(0, 9))
def test_delayed_lateness_matches_torch(seed, neuron_count, cell_size, first_line):
    generator = torch.Generator().manual_seed(seed)
    lateness = torch.rand(20 * 31, neuron_count, generator=generator)
    steps = torch.rand(4, 5, neuron_count, generator=generator)
    assert_close(
        *(
            kernel.add_spatial_delays(lateness.clone(), SpatialDelays(steps, cell_size, first_line, 31), 0.3)
            for kernel in KERNELS
        )
    )


def test_delays_of_the_wrong_shape_are_rejected():
    with pytest.raises(ValueError, match="do not fit 10 pixels"):
        NumbaKernel.add_spatial_delays(torch.zeros(10, 3), SpatialDelays(torch.zeros(2, 2, 3), 1, 0, 4), 1.0)

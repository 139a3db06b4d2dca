"""The principal subspace of a wide table. Neighbours and covariances are meaningful only in a few dimensions."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.ranges import learn_scale
from snn_torch.functional.table import multiply_precisely
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.nn import PopulationEncoder
from snn_torch.nn.chunks import map_chunks
from snn_torch.nn.spaces import LinearSpace
from snn_torch.sampling.encoding import EncodedSample
from snn_torch.settings import FitConfig
from snn_torch.shapes import Levels

Basis = Float[Tensor, "features components"]

MAX_COMPONENTS = 10
_MAX_ROWS = 2048
_ITERATION_COUNT = 4
_CHUNK_SIZE = 1 << 22  # values


def learn_basis(sample: EncodedSample) -> Basis:
    """Orthonormal float64 axes in the space of levels: the active features, or the principal axes of many."""
    is_active, levels = sample.encoder.is_active, sample.subset_levels
    if is_active.sum() <= MAX_COMPONENTS:
        return torch.nn.functional.one_hot(is_active.nonzero()[:, 0], len(is_active)).T.double()
    rows = levels[:: 1 + (len(levels) - 1) // _MAX_ROWS].float()
    rows -= rows.mean(0)
    # Oja's subspace rule, a batch at a time. Spare components make the first ones converge sooner.
    basis = torch.from_numpy(np.random.default_rng(0).normal(size=(len(is_active), 2 * MAX_COMPONENTS))).to(rows.device)
    for _ in range(_ITERATION_COUNT):
        basis = torch.linalg.qr(multiply_precisely(rows.T, multiply_precisely(rows, basis.float())).double()).Q
    responses = multiply_precisely(rows, basis.float()).double()
    basis = basis @ torch.linalg.eigh(responses.T @ responses).eigenvectors[:, -MAX_COMPONENTS:].flip(1)
    return basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()


def project_sample(sample: EncodedSample, config: FitConfig, basis: Basis) -> EncodedSample:
    """The sample with its fields on `basis`, if that has fewer components than the sample has active features.

    A possibilistic head keeps all features, because a row may be an outlier in any of them.
    """
    encoder, kernel = sample.encoder, choose_kernel(basis.device)
    if basis.shape[1] == encoder.is_active.sum() or config.head.kind == "possibilistic":
        return sample
    space = LinearSpace.from_axes(encoder.scale, basis, basis.new_zeros(basis.shape[1]))
    features = space.project_levels(sample.subset_levels, kernel)
    space.centre = features.mean(0) / space.gains
    scale = learn_scale(features - features.mean(0), True, kernel.sort_columns)

    def project_levels(levels: Levels) -> Levels:
        chunk_rows = 1 + _CHUNK_SIZE // levels.shape[1]
        return map_chunks(
            lambda chunk: kernel.quantise_values(space.project_levels(chunk, kernel), scale), levels, chunk_rows
        )

    subset_levels = project_levels(sample.subset_levels)
    return sample._replace(
        encoder=PopulationEncoder(scale, encoder.settings, space=space),
        levels=subset_levels if len(sample.levels) == len(subset_levels) else project_levels(sample.levels),
        subset_levels=subset_levels,
    )

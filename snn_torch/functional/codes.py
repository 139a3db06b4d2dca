"""The averaging rule in the eigenbasis of its lateness.

Lateness is close to a squared distance between short codes of the levels, and a neuron's weights are linear in the mean
code of its patterns. Codes and means are rounded to integers. So every product and sum is exact, in float16 operands
too, and no result depends on the back end, on the order of the rows, or on the other images of a batch.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.functional.table import multiply_precisely
from snn_torch.shapes import ImageLevels

CODE_SIZE = 8  # per feature
NEURON_BITS = 7  # a distance and its neuron's index share an int32, whose minimum gives the winner
MAX_CODE_NORM = 2000  # of a whole row, so that a distance is below 2^24, and float16 holds each component
WINNER_PHI = 32  # the winner's phi, in the integers of the Hebbian sums
ROUNDING_OFFSET = float(1 << 23)  # adding it to a small float32 leaves the nearest integer in the low bits
# (1 - x^2 / 2^(n + 1))^(2^n) is the Gaussian to within the rounding of phi.
_GAUSSIAN_SQUARINGS = 5
COST_SHIFT = 4  # bits that a distance loses before it is squared, so that an int64 holds the sum

LevelCodes = Float[Tensor, "levels code"]
MeanCodes = Float[Tensor, "images restarts neurons components"]


class CodeNeighbourhood(NamedTuple):
    """The parameters of `compute_phi`."""

    scales: Float[Tensor, "images restarts"]
    squaring_count: int

    @classmethod
    def from_widths(cls, kind: str, widths: Float[Tensor, "images restarts"]) -> "CodeNeighbourhood":
        """For a Gaussian or a paraboloid."""
        squaring_count = _GAUSSIAN_SQUARINGS if kind == "gaussian" else 0
        radii = widths * 2 ** ((squaring_count + 1) / 2) if squaring_count else widths
        return cls(radii.clamp(min=1).reciprocal_().float(), squaring_count)


class CodeStatistics(NamedTuple):
    """The sums of one epoch. They are 0 for a restart that is not active."""

    code_sums: Int64[Tensor, "images restarts neurons components"]  # weighted by phi
    mass: Int64[Tensor, "images restarts neurons"]  # the sum of phi
    distance_sums: Int64[Tensor, "images restarts"]  # of the winners
    costs: Int64[Tensor, "images restarts"]  # the sum of their squares
    farthest: Int64[Tensor, "images restarts"]  # the maximum of distance x 2^32 + row index


def compute_level_codes(pair_lateness: Float[Tensor, "levels levels"]) -> tuple[LevelCodes, float]:
    """Codes with a maximum norm of 1, by classical scaling, and the fraction of the lateness that they explain."""
    lateness = (pair_lateness + pair_lateness.T).double()
    values, vectors = torch.linalg.eigh(lateness.mean(0) + lateness.mean(1)[:, None] - lateness - lateness.mean())
    codes = vectors[:, -CODE_SIZE:] * values[-CODE_SIZE:].clamp(min=0).sqrt()
    return codes / codes.norm(dim=1).max(), float(values[-CODE_SIZE:].sum() / values.abs().sum())


def round_codes(codes: LevelCodes, feature_count: int) -> LevelCodes:
    return (codes * (MAX_CODE_NORM / feature_count**0.5)).round().float().contiguous()


def compute_phi(scaled_gaps: Float[Tensor, "*batch"], squaring_count: int) -> Float[Tensor, "*batch"]:
    """Equation 13 in units of 1 / `WINNER_PHI`, as a polynomial that rounds identically on every back end."""
    phi = (1 - scaled_gaps.square()).clamp_(min=0.5 if squaring_count else 0)  # smaller powers would be denormal
    for _ in range(squaring_count):
        phi.square_()
    return phi.mul_(WINNER_PHI).round_()


def look_up_codes(levels: ImageLevels, codes: LevelCodes) -> Float[Tensor, "images rows components"]:
    return torch.nn.functional.embedding(levels.int(), codes).flatten(2)


def extend_codes(codes: Float[Tensor, "images rows components"]) -> Float[Tensor, "images extended rows"]:
    """The second argument of `compute_distances`."""
    squares = codes.square().sum(2, keepdim=True)
    return torch.cat([-2 * codes.mT, squares.mT, torch.ones_like(squares).mT], 1)


def compute_distances(
    means: Float[Tensor, "images neurons components"], extended_codes: Float[Tensor, "images extended rows"]
) -> Float[Tensor, "images neurons rows"]:
    """Squared distances, as one product."""
    squares = means.square().sum(2, keepdim=True)
    return multiply_precisely(torch.cat([means, torch.ones_like(squares), squares], 2), extended_codes)

"""The records that back ends take and return, and the checks of their arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Int32, Int64
from torch import Tensor

from snn_torch.functional.hebbian import neighbourhood
from snn_torch.shapes import LEVELS, AnyRows, Levels, Margins, Patterns, PerRestart

# Counts are fixed-point, so their sum does not depend on the order of batches, threads or devices.
PHI_ONE = 4096
BINS_PER_WIDTH = 64
_MAX_GAP = 4  # in widths; every neighbourhood is negligible beyond it

Encode = Callable[[Patterns], Levels]
ArrayLabeller = Callable[[np.ndarray], np.ndarray | None]
ErrorFlag = Int32[Tensor, "1"] | None  # a kernel sets it on a NaN or an infinity


class NonFiniteError(ValueError):
    """A value is NaN or infinite."""


class SlowKernelWarning(UserWarning):
    """A GPU runs plain torch, because the fused kernels cannot run there."""


class SpatialDelays(NamedTuple):
    """Steps that add to the crossings of an image's pixels. They are given at cell centres, and interpolated."""

    steps: Float[Tensor, "*images cell_lines cell_columns neurons"]
    cell_size: int  # pixels per side
    first_line: int  # of the pixels, counted from the top of the first cells
    width: int  # pixels per line

    def interpolate_pixels(self, pixel_count: int) -> Float[Tensor, "*images rows neurons"]:
        def interpolate_axis(values: Tensor, axis: int, start: int, count: int) -> Tensor:
            pixels = torch.arange(start, start + count, device=values.device, dtype=torch.float32)
            positions = ((pixels + 0.5) / self.cell_size - 0.5).clamp(0, values.shape[axis] - 1)
            low, high = (values.index_select(axis, end.long()) for end in (positions, positions.ceil()))
            return low.lerp_(high, positions.frac().view(-1, *[1] * (-1 - axis)))

        lines = interpolate_axis(self.steps, -3, self.first_line, pixel_count // self.width)
        return interpolate_axis(lines, -2, 0, self.width).flatten(-3, -2)


class NeighbourhoodTable(NamedTuple):
    """A neuron that fires `gap` steps after the winner learns with `phi[gap * bins_per_step]`."""

    phi: Int64[Tensor, "bins"]
    bins_per_step: Float[Tensor, "restarts"]


class HebbianStatistics(NamedTuple):
    """The sums over a batch in which the weight update is linear."""

    counts: Int[Tensor, "neurons features levels"]  # the sum of phi; int32 only where it cannot overflow
    mass: Int64[Tensor, "neurons"]  # the sum of |phi|
    wins: Int64[Tensor, "neurons"]
    first_crossings: PerRestart


class MembershipParameters(NamedTuple):
    """A fuzzy head, or with a `spread` a possibilistic one."""

    fuzzifier: float
    spread: Float[Tensor, "neurons"] | None


@contextmanager
def raise_if_non_finite(x: Patterns, device: torch.device) -> Iterator[ErrorFlag]:
    """Reads the flag once, on exit, so that the host waits for no kernel before that."""
    error_flag = torch.zeros(1, dtype=torch.int32, device=device) if x.is_floating_point() else None
    yield error_flag
    if error_flag is not None and error_flag.item():
        raise NonFiniteError


def check_table_shape(margins: Margins) -> torch.Size:
    if margins.shape[1] > LEVELS or margins.shape[2] < 2:
        raise ValueError(f"a table needs at most {LEVELS} levels and at least 2 steps; got {list(margins.shape)}")
    return margins.shape


def check_levels(levels: AnyRows, feature_count: int, *image_count: int) -> AnyRows:
    """Compiled kernels check no bounds."""
    if (
        levels.dtype != torch.uint8
        or levels.ndim < 2
        or (*levels.shape[:-2], levels.shape[-1]) != (*image_count, feature_count)
    ):
        raise ValueError(f"levels must be uint8 [rows, {feature_count}]; got {levels.dtype} {list(levels.shape)}")
    return levels


def tabulate_neighbourhood(
    kind: str, widths: Float[np.ndarray, "restarts"], device: torch.device = torch.device("cpu")
) -> NeighbourhoodTable:
    """`widths` are in steps."""
    bins_per_step = (BINS_PER_WIDTH / np.maximum(widths, 1e-12)).astype(np.float32)
    return NeighbourhoodTable(_tabulate_phi(kind, device), torch.from_numpy(bins_per_step).to(device))


@cache
def _tabulate_phi(kind: str, device: torch.device) -> Int64[Tensor, "bins"]:
    gaps = (torch.arange(_MAX_GAP * BINS_PER_WIDTH) + 0.5) / BINS_PER_WIDTH
    phi = (PHI_ONE * neighbourhood(gaps, kind)).round().long()
    nonzero = phi.nonzero()
    return phi[: int(nonzero[-1]) + 1 if len(nonzero) else 0].to(device)

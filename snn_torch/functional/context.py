"""Spatial context: gated lateral links between neighbouring pixels. Gates are 0 across edges and at masked pixels.

Cells are flattened, so a link joins index i to i + offset, and its gate is 0 where that would wrap around an axis.
The Numba back end sums in the same order, so its results are bit-identical.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from snn_torch.shapes import Levels, PerNeuron

CellValues = Shaped[Tensor, "cells channels"]
SquaredDistances = Float[Tensor, "axes *grid"]
Contrast = Float[Tensor, "images"]  # the typical distance between adjacent cells, in levels

_MAX_REACH_IN_CELLS = 31  # a longer reach uses larger cells
_SAMPLES_PER_CELL_SIDE = 4  # pixels that are averaged along each side of a cell
_GATE_DECAY = 0.1  # the gate across a typical contrast is exp(-_GATE_DECAY)

SERIES, SQUARINGS = (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0), 4  # Taylor coefficients of exp, and squarings of the sum
MIN_GATE = 1e-9  # smaller gates become 0, since their products would be slow denormals


class CellGrid(NamedTuple):
    """Square cells of `cell_size` pixels, linked at distances of 1, 2, 4, ... cells: one distance per hop."""

    cell_size: int
    hop_count: int

    @classmethod
    def from_reach(cls, reach: int, axis_count: int) -> "CellGrid":
        cell_size = math.ceil(reach / _MAX_REACH_IN_CELLS) if axis_count == 2 else 1
        stride = math.ceil(cell_size / _SAMPLES_PER_CELL_SIDE)
        cell_size = stride * round(cell_size / stride)
        return cls(cell_size, round(math.log2(reach / cell_size + 1)))

    @property
    def span(self) -> int:
        """The distance in cells that one call of `diffuse_values` covers."""
        return 2**self.hop_count - 1

    @property
    def round_count(self) -> int:
        """Rounds of lateral excitation: 0 for a single hop, where excitation adds little to pooling."""
        return min(self.hop_count - 1, 3)

    @property
    def halo(self) -> int:
        """The number of cells on each side that a pixel's label depends on."""
        return self.span * (1 + self.round_count) + (self.cell_size > 1)


class Links(NamedTuple):
    offsets: list[int]
    gates: Float[Tensor, "links padded"]  # from cell i to i + offset, after max(offsets) zeros


def replace_non_finite(image: Shaped[Tensor, "*space bands"], is_masked: bool) -> Shaped[Tensor, "*space bands"]:
    """Replace NaN and infinity with 0. Only a masked image can contain them."""
    return image.nan_to_num(0, 0, 0) if is_masked and image.is_floating_point() else image


def select_cell_samples(shape: Sequence[int], cell_size: int) -> tuple[tuple[slice, ...], int]:
    """Slices of the pixels that are sampled for cell means, and the number of samples along a cell's side."""
    stride = math.ceil(cell_size / _SAMPLES_PER_CELL_SIDE)
    return tuple(slice(min(stride // 2, size - 1), None, stride) for size in shape[:2]), cell_size // stride


def compute_cell_means(
    images: Shaped[Tensor, "images *space bands"], valid: Tensor | None, cell_size: int
) -> tuple[Tensor, Tensor | None]:
    """The mean of each cell's valid pixels, never NaN, and a mask of the cells that have valid pixels."""
    if cell_size == 1:
        return replace_non_finite(images, valid is not None), valid
    (lines, columns), kernel_size = select_cell_samples(images.shape[1:], cell_size)
    pixels = images[:, lines, columns].to(torch.float32 if images.element_size() < 8 else torch.float64)

    def pool_cells(values: Tensor) -> Tensor:
        return torch.nn.functional.avg_pool2d(values.movedim(3, 1), kernel_size, ceil_mode=True).movedim(1, 3)

    if valid is None:
        return pool_cells(pixels), None
    is_valid = valid[:, lines, columns, None]
    fractions = pool_cells(is_valid.to(pixels.dtype))
    return pool_cells(torch.where(is_valid, pixels, 0)) / fractions.clamp(min=1e-3), fractions[..., 0] > 0


def get_neighbour_offsets(grid_shape: Sequence[int], axis_count: int) -> list[int]:
    """The flat offset of the next cell along each of the last `axis_count` axes. Earlier axes may stack patches."""
    return [math.prod(grid_shape[axis + 1 :]) for axis in range(len(grid_shape) - axis_count, len(grid_shape))]


def compute_squared_distances(levels: Levels, offsets: list[int], extra_weight: float) -> Float[Tensor, "axes cells"]:
    """From cell i to i + offset, or 0 past the end. The first feature has the weight 1 + `extra_weight`."""
    squared_distances = torch.zeros(len(offsets), len(levels), dtype=torch.float32, device=levels.device)
    for row, offset in zip(squared_distances, offsets, strict=True):
        squares = (levels[offset:].float() - levels[:-offset]).square_()
        row[:-offset] = squares.sum(1) + extra_weight * squares[:, 0]
    return squared_distances


def close_invalid_links(squared_distances: SquaredDistances, valid: Bool[Tensor, "*grid"] | None) -> SquaredDistances:
    """Set distances to +inf in place where the next cell is outside the image, or either cell is invalid."""
    for axis, distances in enumerate(squared_distances, -len(squared_distances)):
        distances.select(axis, -1).fill_(torch.inf)
        if valid is not None:
            distances.masked_fill_(~(valid & valid.roll(-1, axis)), torch.inf)
    return squared_distances


def write_gates(t: Float[Tensor, "cells"], out: Float[Tensor, "cells"]) -> None:
    """Write exp(-2^SQUARINGS * t) to `out`. A polynomial rounds identically on every back end."""
    torch.mul(t, SERIES[0], out=out).add_(SERIES[1])
    for term in SERIES[2:]:
        out.mul_(t).add_(term)
    for _ in range(SQUARINGS):
        out.square_()
    torch.threshold_(out.reciprocal_(), MIN_GATE, 0.0)


def compute_gate_scales(contrast: Contrast) -> Float[Tensor, "images"]:
    """The factor from a squared distance to the `t` of `write_gates`."""
    return (_GATE_DECAY / 2**SQUARINGS / contrast.square()).float()


def scale_distances(squared_distances: SquaredDistances, contrast: Contrast) -> Float[Tensor, "axes cells"]:
    """The `t` of `write_gates`, for a grid whose first axis is that of the images."""
    by_image = squared_distances.view(len(squared_distances), len(contrast), -1)
    return (by_image * compute_gate_scales(contrast)[:, None]).flatten(1)


def get_link_offsets(grid_shape: Sequence[int], axis_count: int, hop_count: int) -> dict[tuple[int, int], int]:
    """The flat offset for each (hop, axis) whose link is shorter than the grid."""
    offsets, sizes = get_neighbour_offsets(grid_shape, axis_count), grid_shape[-axis_count:]
    links = product(range(hop_count), range(axis_count))
    return {(hop, axis): offsets[axis] << hop for hop, axis in links if 2**hop < sizes[axis]}


def build_links(squared_distances: SquaredDistances, contrast: Contrast, hop_count: int) -> Links:
    """A link's gate is the product of the gates of its unit steps, so no link crosses an edge."""
    offsets = get_link_offsets(squared_distances.shape[1:], len(squared_distances), hop_count)
    cell_count, scaled_distances = squared_distances[0].numel(), scale_distances(squared_distances, contrast)
    gates = squared_distances.new_zeros(len(offsets), max(offsets.values(), default=0) + cell_count)
    gates_by_link = dict(zip(offsets, gates[:, -cell_count:], strict=True))
    for (hop, axis), gate in gates_by_link.items():
        if hop:
            shorter, half = gates_by_link[hop - 1, axis], offsets[hop - 1, axis]
            torch.threshold_(torch.mul(shorter[:-half], shorter[half:], out=gate[:-half]), MIN_GATE, 0.0)
        else:
            write_gates(scaled_distances[axis], gate)
    return Links([*offsets.values()], gates)


def diffuse_values(values: CellValues, links: Links) -> CellValues:
    """Link by link, replace each cell with the gated mean of itself and two neighbours. Integers are rounded."""
    means, cell_count = values.float(), len(values)
    for offset, gates in zip(links.offsets, links.gates[..., None], strict=True):
        forward, backward = gates[-cell_count:], gates[-cell_count - offset : -offset]
        sums = means + means.roll(-offset, 0) * forward + means.roll(offset, 0) * backward
        means = sums / (1 + forward + backward)
    return means if values.is_floating_point() else means.round_().to(values.dtype)


def compute_excitation_delays(lateness: PerNeuron, links: Links, strength: float, round_count: int) -> PerNeuron:
    """Each neuron's delay relative to the most excited one, from 0 to `strength` steps.

    A cell's first spike excites the same neuron in linked cells, which can change the winner there.
    """
    delays = torch.zeros_like(lateness)
    for _ in range(round_count):
        times = lateness + delays
        excitation = diffuse_values((times == times.amin(1, keepdim=True)).float(), links)
        delays = (excitation.amax(1, keepdim=True) - excitation).mul_(strength)
    return delays


def compute_spatial_delays(lateness: PerNeuron, delays: PerNeuron, max_delay: float, weight: float) -> PerNeuron:
    """The time from a cell's first spike to each neuron's, capped at `max_delay` and divided by `weight`."""
    times = lateness + delays
    return times.sub_(times.amin(1, keepdim=True)).clamp_(max=max_delay).div_(weight)

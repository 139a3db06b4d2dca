"""Spatial context on the cells of a batch of images, each with its own network and statistics.

Linked pixels pool their input, so that the neurons respond to a region and not to its noise. Over longer reaches, a
first spike also excites the same neuron in neighbouring cells. That excitation returns to each pixel as a delay.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.context import CellGrid, Contrast, Links, SquaredDistances
from snn_torch.functional.spaces import LIGHTNESS
from snn_torch.kernels.torch_backend import SpatialKernel
from snn_torch.shapes import ImageLevels, ImageRows

PIXEL_WEIGHT = 0.3  # of a pixel's lateness, relative to that of its cells
_EXCITATION = 6.0  # per hop, in units of the winners' median lateness
_MAX_DELAY = 1.5  # in units of the excitation, so that a pixel that clearly belongs to another cluster keeps its label
# In steps. Lateness saturates near 0.115, so under a much longer delay no pixel could keep a label of its own.
MAX_PIXEL_DELAY = 0.025
MIN_CONTEXT_LATENESS = 0.1  # as a fraction of unpooled pixels' lateness, so that context outweighs their noise
_MIN_LATENESS = 1e-12  # an image of exact colours has none


class ImageContext(NamedTuple):
    """A `Context` for each image of a batch."""

    reach: int | None
    contrast: Contrast
    lateness: Float[Tensor, "images"]
    max_delay: float


class CellEncoder(NamedTuple):
    """What pooling needs of the images' networks."""

    kernel: type[SpatialKernel]
    quantise_values: Callable[[ImageRows], ImageLevels]
    is_lab: bool


class CellLevels(NamedTuple):
    """The levels of cells that are linked along the last `axis_count` axes of their grid."""

    levels: Tensor  # [images, *grid, features]
    valid: Tensor | None
    axis_count: int
    extra_weight: float  # of the first feature, in distances between cells

    @classmethod
    def from_values(cls, encoder: CellEncoder, cells: Tensor, valid: Tensor | None, axis_count: int) -> "CellLevels":
        levels = encoder.quantise_values(cells.flatten(1, -2)).view(*cells.shape[:-1], -1)
        # Lightness may separate clusters poorly, but it marks edges well.
        return cls(levels, valid, axis_count, LIGHTNESS**-2 - 1 if encoder.is_lab else 0.0)

    def pool_levels(
        self, kernel: type[SpatialKernel], contrast: Contrast, hop_count: int, edges: SquaredDistances | None = None
    ) -> tuple[ImageLevels, Links | None]:
        """Also returns the links, if they reach past adjacent cells. `edges` saves measuring them again."""
        shape = len(self.levels), -1, self.levels.shape[-1]
        if hop_count == 1:
            return kernel.pool_adjacent_cells(*self, contrast).view(shape), None
        links = kernel.build_links(kernel.measure_edges(*self) if edges is None else edges, contrast, hop_count)
        return kernel.diffuse_values(self.levels.flatten(0, -2), links).view(shape), links


def pool_images(
    encoder: CellEncoder,
    compute_lateness: Callable[[ImageLevels], Float[Tensor, "images rows clusters"]],
    grid: CellGrid,
    images: Tensor,
    valid: Tensor | None,
    context: ImageContext,
) -> tuple[Tensor, Tensor | None]:
    """The cells' pooled levels as [images, *grid, features], and any delays as [images, lines, columns, clusters]."""
    kernel = encoder.kernel
    means, valid = kernel.compute_cell_means(images, valid, grid.cell_size)
    cells = CellLevels.from_values(encoder, means, valid, images.ndim - 2)
    pooled_levels, links = cells.pool_levels(kernel, context.contrast, grid.hop_count)
    if links is None or not context.max_delay:
        return pooled_levels.view(cells.levels.shape), None
    unit = context.lateness.clamp(min=_MIN_LATENESS).float()[:, None, None]
    lateness, strength = (compute_lateness(pooled_levels) / unit).flatten(0, 1), _EXCITATION * grid.hop_count
    delays = kernel.compute_excitation_delays(lateness, links, strength, grid.round_count)
    if grid.cell_size > 1:  # pixels then contribute their individual lateness, and not the pooled one
        delays = kernel.compute_spatial_delays(lateness, delays, _MAX_DELAY * strength, PIXEL_WEIGHT)
    if cells.valid is not None:
        delays *= cells.valid.reshape(-1, 1)
    delays = torch.mul(delays.unflatten(0, (len(images), -1)), unit)
    if grid.cell_size > 1:
        delays.clamp_(max=context.max_delay)
    return pooled_levels.view(cells.levels.shape), delays.unflatten(1, (-1, cells.levels.shape[-2]))

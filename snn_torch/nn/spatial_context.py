"""Labels and memberships of an image with spatial context, a strip at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.context import CellGrid, replace_non_finite
from snn_torch.kernels.interface import Encode, SpatialDelays
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn.cell_pooling import PIXEL_WEIGHT, CellEncoder, ImageContext, pool_images
from snn_torch.nn.chunks import allocate_result
from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.heads import assign_labels, can_reject, get_membership_parameters
from snn_torch.nn.spaces import LabSpace
from snn_torch.nn.table import TableNetwork
from snn_torch.shapes import ImageLevels, Labels, Patterns, PerNeuron

PHOTO_REACH = 0.375  # of a photo's longer side
_MAX_PHOTO_PIXELS = 1 << 27  # such a reach needs the whole image in memory
_STRIP_SIZE = {"cpu": 1 << 22, "other": 1 << 24}  # floats; a cell counts as at least 4
_CHUNK_SIZE = {"cpu": 1 << 23, "other": 1 << 28}  # pixels x neurons; a pixel counts as at least 8
_CPU_HEAD_CHUNK_SIZE = 1 << 19  # a head makes several passes, which are fastest within the cache
_MIN_HALOS_PER_STRIP = 8


class Context(NamedTuple):
    """A model's statistics of its images. They are fixed at the fit, so that all parts of a scene are treated alike."""

    reach: int | None  # in pixels; None for `PHOTO_REACH`
    contrast: float  # the typical distance between adjacent cells, in levels
    lateness: float  # the winners' median; a mean would follow the few cells that straddle an edge
    max_delay: float  # that cells impose on a pixel, in steps; 0 turns excitation off

    @classmethod
    def from_image(cls, context: ImageContext) -> "Context":
        """Of a batch of one image."""
        return cls(context.reach, float(context.contrast), float(context.lateness), context.max_delay)

    def to_image(self, device: torch.device) -> ImageContext:
        contrast, lateness = torch.tensor([[self.contrast], [self.lateness]], dtype=torch.float64, device=device)
        return ImageContext(self.reach, contrast, lateness, self.max_delay)


class Overlap(NamedTuple):
    """How to split an image so that its parts give the labels of the whole."""

    reach: int  # to use for every part
    margin: int  # pixels to read around a part
    cell_size: int  # a part starts at a multiple of this

    @classmethod
    def from_context(cls, context: Context | None, shape: tuple[int, ...]) -> "Overlap":
        if context is None:
            return cls(0, 0, 1)
        reach = resolve_reach(context.reach, shape)
        grid = CellGrid.from_reach(reach, len(shape))
        return cls(reach, grid.halo * grid.cell_size, grid.cell_size)


class _Chunk(NamedTuple):
    lines: slice  # along the image's first axis
    rows: Patterns  # pixels, or their pooled levels
    is_pooled: bool
    delays: SpatialDelays | None


def resolve_reach(reach: int | None, shape: tuple[int, ...]) -> int:
    """In pixels, for an image of `shape` without its bands. None gives 1 in a stack or a mosaic."""
    is_photo = len(shape) == 2 and math.prod(shape) <= _MAX_PHOTO_PIXELS
    return reach or (max(1, round(PHOTO_REACH * max(shape))) if is_photo else 1)


def create_cell_encoder(encoder: PopulationEncoder, kernel_type: type[Kernel]) -> CellEncoder:
    """For a batch of one image."""
    return CellEncoder(
        kernel_type.spatial,
        lambda x: encoder.quantise_values(x[0], kernel_type)[None],
        isinstance(encoder.space, LabSpace),
    )


def compute_labels(table: TableNetwork, context: Context, image: Tensor, valid: Tensor | None) -> Tensor:
    """From [*space, bands] to [*space]. The labels of invalid pixels are undefined."""
    labels = allocate_result(image.flatten(0, -2), np.int32).view(image.shape[:-1])
    needs_head = can_reject(table.head)
    for chunk in _generate_chunks(table, context, image, valid, needs_head):
        out = labels[chunk.lines].view(-1)
        if needs_head:
            out.copy_(assign_labels(table.head, _compute_lateness(table, chunk, image)))
        else:
            _write_winners(table, chunk, out)
    return labels


def compute_memberships(table: TableNetwork, context: Context, image: Tensor, valid: Tensor | None) -> Tensor:
    memberships = allocate_result(image.flatten(0, -2), np.float32, table.cluster_count).view(*image.shape[:-1], -1)
    parameters = get_membership_parameters(table.head)
    for chunk in _generate_chunks(table, context, image, valid, needs_head=True):
        lateness, out = _compute_lateness(table, chunk, image), memberships[chunk.lines].flatten(0, -2)
        if parameters is None:
            out.copy_(table.head(lateness))
        else:
            table.kernel.write_memberships(lateness, parameters, out)
    return memberships


def _write_winners(table: TableNetwork, chunk: _Chunk, out: Labels) -> None:
    if (delays := chunk.delays) is None:
        table.kernel.write_winners(chunk.rows, out)
    else:
        if table.assemblies is not None:
            delays = delays._replace(steps=delays.steps[..., table.assemblies])
        encode: Encode = Tensor.detach if chunk.is_pooled else table.quantise_values
        table.kernel.write_delayed_winners(chunk.rows, encode, delays, out)
    table.map_to_clusters(out)


def _compute_lateness(table: TableNetwork, chunk: _Chunk, image: Tensor) -> PerNeuron:
    kernel, reference = table.kernel, table.reference
    pixels = _flatten_pixels(image[chunk.lines].to(chunk.rows.device)) if chunk.is_pooled else chunk.rows
    levels, excess = kernel.encode_with_excess(table.encoder.compute_features(pixels, table.kernel_type), reference)
    weight = 1.0 if chunk.is_pooled else PIXEL_WEIGHT
    # The division cancels the weight, which must not apply to the distance beyond the limits.
    lateness = kernel.compute_lateness(chunk.rows if chunk.is_pooled else levels, reference, excess.div_(weight))
    return lateness if chunk.delays is None else kernel.add_spatial_delays(lateness, chunk.delays, weight)


def _flatten_pixels(image: Tensor, is_masked: bool = True) -> Patterns:
    return replace_non_finite(image, is_masked).flatten(0, -2)


def _generate_chunks(
    table: TableNetwork, context: Context, image: Tensor, valid: Tensor | None, needs_head: bool
) -> Iterator[_Chunk]:
    """Pool each strip together with its margins, and yield its pixels in chunks that bound a head's memory."""
    height, *sides, _ = image.shape
    grid = CellGrid.from_reach(resolve_reach(context.reach, (height, *sides)), 1 + len(sides))
    strip_lines, chunk_lines = _choose_line_counts(table, grid, image, needs_head)
    device, margin, is_pooled = table.margins.device, grid.cell_size * grid.halo, grid.cell_size == 1
    for start in range(0, height, strip_lines):
        top, stop = max(start - margin, 0), min(start + strip_lines, height)
        strip = image[top : stop + margin].to(device)
        strip_valid = None if valid is None else valid[top : stop + margin].to(device)
        pooled_levels, delay_steps = _pool_strip(table, context, grid, strip, strip_valid)
        for first in range(start - top, stop - top, chunk_lines):
            lines = slice(first, min(first + chunk_lines, stop - top))
            rows = (
                pooled_levels[lines].flatten(0, -2) if is_pooled else _flatten_pixels(strip[lines], valid is not None)
            )
            delays = None
            if delay_steps is not None:
                delays = SpatialDelays(delay_steps, grid.cell_size, first * math.prod(sides[:-1]), sides[-1])
            yield _Chunk(slice(top + lines.start, top + lines.stop), rows, is_pooled, delays)


def _choose_line_counts(table: TableNetwork, grid: CellGrid, image: Tensor, needs_head: bool) -> tuple[int, int]:
    """The lines of pixels in a strip, and in a chunk."""
    device_kind = "cpu" if table.margins.is_cpu else "other"
    line_pixels, band_count = math.prod(image.shape[1:-1]), image.shape[-1]
    feature_count, neuron_count = table.margins.shape[::3]
    floats_per_cell = max(feature_count, band_count // 4, neuron_count if grid.round_count else 0, 4)
    cell_lines = grid.cell_size * max(1, _STRIP_SIZE[device_kind] // (line_pixels * floats_per_cell))
    chunk_size = _CHUNK_SIZE[device_kind]
    if needs_head and device_kind == "cpu":
        chunk_size = min(chunk_size, _CPU_HEAD_CHUNK_SIZE)
    chunk_lines = max(1, chunk_size // (line_pixels * max(neuron_count, band_count, 8)))
    return grid.cell_size * max(cell_lines, _MIN_HALOS_PER_STRIP * grid.halo), chunk_lines


def _pool_strip(
    table: TableNetwork, context: Context, grid: CellGrid, strip: Tensor, valid: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """`pool_images` of one image, without the image axis."""

    def compute_lateness(levels: ImageLevels) -> Tensor:
        return table.kernel.compute_lateness(levels[0], table.reference)[None]

    encoder, valid = create_cell_encoder(table.encoder, table.kernel_type), None if valid is None else valid[None]
    levels, delays = pool_images(encoder, compute_lateness, grid, strip[None], valid, context.to_image(strip.device))
    return levels[0], None if delays is None else delays[0]

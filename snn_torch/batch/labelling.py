"""The labels of a batch of whole images, each by its own table."""

import numpy as np
import torch
from torch import Tensor

from snn_torch.batch.encoding import create_cell_encoder
from snn_torch.batch.networks import ImageTables
from snn_torch.functional.context import CellGrid, replace_non_finite
from snn_torch.functional.firing import lateness
from snn_torch.functional.table import reorder_levels
from snn_torch.kernels.dispatch import choose_batch_kernel
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.nn.cell_pooling import pool_images
from snn_torch.nn.chunks import allocate_result
from snn_torch.nn.spatial_context import resolve_reach
from snn_torch.shapes import LEVELS, ImageLevels


def label_images(tables: ImageTables, images: Tensor, valid: Tensor | None) -> Tensor:
    """From [images, *space, bands] to [images, *space], with -1 for invalid pixels."""
    pixels = replace_non_finite(images, valid is not None).flatten(1, -2)
    kernel_type, encoder = choose_batch_kernel(images.device), tables.encoder
    labels = allocate_result(pixels, np.int32, pixels.shape[1])
    if tables.context is not None:
        _write_labels_in_context(tables, pixels.view(images.shape), valid, labels)
    elif pixels.dtype == torch.uint8 and encoder.colour == "none":
        values = torch.arange(LEVELS, device=pixels.device).byte()[:, None].expand(len(pixels), -1, pixels.shape[2])
        byte_margins = reorder_levels(tables.margins, kernel_type.encode_values(values, encoder))
        kernel_type(byte_margins).write_winners(pixels, None, labels)
    else:
        kernel_type(tables.margins).write_labels(pixels, encoder, None, labels)
    labels = labels.view(images.shape[:-1])
    return labels if valid is None else labels.masked_fill_(~valid, -1)


def _write_labels_in_context(tables: ImageTables, images: Tensor, valid: Tensor | None, out: Tensor) -> None:
    assert tables.context is not None
    kernel_type, space = choose_batch_kernel(images.device), tuple(images.shape[1:-1])
    kernel, grid = (
        kernel_type(tables.margins),
        CellGrid.from_reach(resolve_reach(tables.context.reach, space), len(space)),
    )

    def compute_lateness(levels: ImageLevels) -> Tensor:
        return lateness(kernel.compute_crossings(levels), kernel_type(tables.tuned_margins).compute_crossings(levels))

    encoder = create_cell_encoder(tables.encoder, kernel_type)
    levels, steps = pool_images(encoder, compute_lateness, grid, images, valid, tables.context)
    delays = None if steps is None else SpatialDelays(steps, grid.cell_size, 0, space[-1])
    if grid.cell_size == 1:
        kernel.write_winners(levels.flatten(1, -2), delays, out)
    else:
        kernel.write_labels(images.flatten(1, -2), tables.encoder, delays, out)

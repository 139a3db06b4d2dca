"""The Triton `SpatialKernel`, and the interpolation of spatial delays within the winners' kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn_torch.functional.context import CellValues, Links
from snn_torch.kernels.cuda.launching import check_layout, fall_back_to, launch_grid
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.kernels.torch_backend import SpatialKernel

_BLOCK_SIZE = 1024  # values


@triton.jit(do_not_specialize=["value_count", "offset"])
def diffusion_kernel(
    values: tl.tensor,
    value_count: tl.tensor,
    gates: tl.tensor,  # from each cell to the one `offset` later; the `offset` entries before it are 0
    offset: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One link of `context.diffuse_values`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, cell, stride = index < value_count, index // CHANNELS, offset.to(tl.int64) * CHANNELS
    forward, backward = tl.load(gates + cell, mask, 0), tl.load(gates + cell - offset, mask, 0)
    total = (
        tl.load(values + index, mask, 0) + tl.load(values + index + stride, index + stride < value_count, 0) * forward
    )
    total += tl.load(values + index - stride, mask & (index >= stride), 0) * backward
    tl.store(out + index, tl.div_rn(total, 1 + forward + backward), mask)


@triton.jit
def _locate_cells(pixel: tl.tensor, cell_size: tl.tensor, cell_count: tl.tensor) -> tl.tuple:
    """The cells before and after each pixel along one axis, and its fractional position between them."""
    position = tl.maximum((pixel.to(tl.float32) + 0.5) / cell_size - 0.5, 0.0)
    low = tl.minimum(position.to(tl.int32), cell_count - 1)
    return low[:, None], tl.minimum(low + 1, cell_count - 1)[:, None], (position - low)[:, None]


@triton.jit
def interpolate_delays(delays: tl.tuple, block: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """`SpatialDelays.interpolate_pixels` of the program's tile, as [ROWS, LANES]. `delays` is from `pack_delays`."""
    steps, line_count, column_count, cell_size, first_line, width = delays
    pixel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    top, bottom, down = _locate_cells(first_line + pixel // width, cell_size, line_count)
    left, right, across = _locate_cells(pixel % width, cell_size, column_count)
    plane = tl.cast(block, tl.int64) * tl.num_programs(2) + tl.program_id(2)
    steps += plane * line_count * column_count * LANES + tl.arange(0, LANES)[None, :]
    left_delay = tl.load(steps + (top * column_count + left) * LANES)
    left_delay += down * (tl.load(steps + (bottom * column_count + left) * LANES) - left_delay)
    right_delay = tl.load(steps + (top * column_count + right) * LANES)
    right_delay += down * (tl.load(steps + (bottom * column_count + right) * LANES) - right_delay)
    return left_delay + across * (right_delay - left_delay)


def pack_delays(delays: SpatialDelays, image_count: int, lane_count: int) -> tuple[Tensor, int, int, int, int, int]:
    """The steps become [blocks, images, cell lines, cell columns, lanes]."""
    *_, line_count, column_count, neuron_count = delays.steps.shape
    padded = torch.nn.functional.pad(delays.steps, (0, -neuron_count % lane_count))
    steps = padded.reshape(image_count, line_count, column_count, -1, lane_count).movedim(3, 0).contiguous()
    return steps, line_count, column_count, delays.cell_size, delays.first_line, delays.width


class TritonSpatialKernel(SpatialKernel):
    @staticmethod
    @fall_back_to(SpatialKernel.diffuse_values)
    def diffuse_values(values: CellValues, links: Links) -> CellValues:
        means, (cell_count, channel_count) = values.float().contiguous(), values.shape
        check_layout(links.gates, len(links.offsets), max(links.offsets, default=0) + cell_count)
        grid = (triton.cdiv(means.numel(), _BLOCK_SIZE),)
        for offset, gates in zip(links.offsets, links.gates[:, -cell_count:], strict=True):
            source, means = means, torch.empty_like(means)
            arguments = source, means.numel(), gates, offset, means
            launch_grid(diffusion_kernel, grid, *arguments, CHANNELS=channel_count, BLOCK=_BLOCK_SIZE)
        return means if values.is_floating_point() else means.round_().to(values.dtype)

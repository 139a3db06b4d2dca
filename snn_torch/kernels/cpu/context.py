"""The Numba `SpatialKernel`: lays out tensors for the loops of spatial context, and runs them on threads."""

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from snn_torch.functional import context
from snn_torch.functional.context import CellValues, Contrast, Links, SquaredDistances
from snn_torch.kernels.cpu import adjacent_pooling, context_loops
from snn_torch.kernels.cpu.compilation import Array
from snn_torch.kernels.cpu.heads import pad_to_blocks
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.kernels.torch_backend import SpatialKernel
from snn_torch.shapes import Levels, PerNeuron

_MAX_FUSED_CHANNELS = 16  # `adjacent_pooling` compiles one loop per channel count
_WINDOW_VALUES = 1 << 16  # diffused at once, to fit the L2 cache


class NumbaSpatialKernel(SpatialKernel):
    @staticmethod
    def compute_cell_means(
        images: Shaped[Tensor, "images *space bands"], valid: Tensor | None, cell_size: int
    ) -> tuple[Tensor, Tensor | None]:
        """Compiled only for unmasked uint8 images, whose sums are exact in any order."""
        if cell_size == 1 or valid is not None or images.dtype != torch.uint8 or not images[0].is_contiguous():
            return context.compute_cell_means(images, valid, cell_size)
        image_count, height, width, band_count = images.shape
        (line_slice, column_slice), side = context.select_cell_samples((height, width), cell_size)
        lines, columns = np.arange(height)[line_slice], np.arange(width)[column_slice]
        means = np.zeros((image_count, -(-len(lines) // side), -(-len(columns) // side), band_count), np.float32)
        for image, out in zip(images.numpy(), means, strict=True):
            run_parallel(
                context_loops.cell_means_loop, len(out), out[0].size * side**2, image, lines, columns, side, out
            )
        return torch.from_numpy(means), None

    @staticmethod
    def compute_squared_distances(
        levels: Levels, offsets: list[int], extra_weight: float
    ) -> Float[Tensor, "axes cells"]:
        cell_count, feature_count = levels.shape
        out = np.empty((len(offsets), cell_count), np.float32)
        loop = context_loops.compile_distances_loop(_get_static_channels(feature_count))
        arguments = levels.contiguous().numpy(), np.array(offsets), np.float32(extra_weight), out
        run_parallel(loop, cell_count, len(offsets) * (1 + feature_count // 4), *arguments)
        return torch.from_numpy(out)

    @staticmethod
    def build_links(squared_distances: SquaredDistances, contrast: Contrast, hop_count: int) -> Links:
        offsets = context.get_link_offsets(squared_distances.shape[1:], len(squared_distances), hop_count)
        scaled_distances = context.scale_distances(squared_distances, contrast).numpy()
        cell_count, padding = scaled_distances.shape[1], max(offsets.values(), default=0)
        gates = np.empty((len(offsets), padding + cell_count), np.float32)
        gates[:, :padding] = 0
        gates_by_link = dict(zip(offsets, gates[:, padding:], strict=True))
        for (hop, axis), out in gates_by_link.items():
            if hop:
                half = hop - 1, axis
                run_parallel(context_loops.double_gates_loop, cell_count, 1, gates_by_link[half], offsets[half], out)
            else:
                run_parallel(context_loops.gates_loop, cell_count, 1, scaled_distances[axis], out)
        return Links([*offsets.values()], torch.from_numpy(gates))

    @staticmethod
    def diffuse_values(values: CellValues, links: Links) -> CellValues:
        return torch.from_numpy(_diffuse_array(values.contiguous().numpy(), links))

    @classmethod
    def pool_adjacent_cells(
        cls, levels: Tensor, valid: Tensor | None, axis_count: int, extra_weight: float, contrast: Contrast
    ) -> Levels:
        if levels.shape[-1] > _MAX_FUSED_CHANNELS:
            return super().pool_adjacent_cells(levels, valid, axis_count, extra_weight, contrast)
        grid, cells = levels.shape[:-1], levels.flatten(0, -2).contiguous()
        if not (offsets := context.get_link_offsets(grid, axis_count, 1)):
            return cells
        mask = np.empty(0, bool) if valid is None else valid.contiguous().numpy().reshape(len(cells))
        axis_lengths, scales = [grid[axis - axis_count] for _, axis in offsets], context.compute_gate_scales(contrast)
        images = zip(np.split(cells.numpy(), len(scales)), np.split(mask, len(scales)), scales.tolist(), strict=True)
        pooled = [
            adjacent_pooling.pool_cells(image, image_mask, [*offsets.values()], axis_lengths, extra_weight, scale)
            for image, image_mask, scale in images
        ]
        return torch.from_numpy(pooled[0] if len(pooled) == 1 else np.concatenate(pooled))

    @staticmethod
    def compute_excitation_delays(lateness: PerNeuron, links: Links, strength: float, round_count: int) -> PerNeuron:
        padded = pad_to_blocks(lateness)
        delays, cell_cost = np.zeros_like(padded), padded.shape[1] // 2
        for _ in range(round_count):
            run_parallel(context_loops.mark_winners_loop, len(padded), cell_cost, padded, delays)
            delays = _diffuse_array(delays, links)
            run_parallel(context_loops.excitation_delays_loop, len(padded), cell_cost, delays, np.float32(strength))
        return torch.from_numpy(delays[:, : lateness.shape[1]])

    @staticmethod
    def compute_spatial_delays(lateness: PerNeuron, delays: PerNeuron, max_delay: float, weight: float) -> PerNeuron:
        padded = pad_to_blocks(lateness)
        padded_delays, out = pad_to_blocks(delays).reshape(padded.shape), np.empty_like(padded)
        arguments = padded, padded_delays, np.float32(max_delay), np.float32(weight), out
        run_parallel(context_loops.spatial_delays_loop, len(padded), padded.shape[1] // 2, *arguments)
        return torch.from_numpy(out[:, : lateness.shape[1]])


def _get_static_channels(channel_count: int) -> int:
    """Each static channel count costs a compilation, so larger counts use one generic loop."""
    return channel_count if channel_count <= LANES else 0


def _diffuse_array(values: Array, links: Links) -> Array:
    cell_count, channel_count = values.shape
    offsets, gates, halo = np.array(links.offsets, np.int64), links.gates.numpy(), sum(links.offsets)
    if gates.shape != (len(offsets), max(links.offsets, default=0) + cell_count):  # the loop checks no bounds
        raise ValueError(f"links of shape {gates.shape} do not fit {cell_count} cells")
    # Each window is read together with its halo, so it should be longer than that.
    window_count = -(-cell_count // max(_WINDOW_VALUES // channel_count, 2 * halo, 1))
    window_size, out = -(-cell_count // window_count), np.empty_like(values)
    loop = context_loops.compile_diffusion_loop(values.dtype == np.uint8, _get_static_channels(channel_count))
    window_cost = window_size * (1 + len(offsets)) * (1 + channel_count // 4)
    run_parallel(loop, window_count, window_cost, window_size, halo, values, (offsets, gates), out)
    return out

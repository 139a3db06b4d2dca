"""The CPU operations from crossings to memberships."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.limits import Limits
from snn_torch.functional.ranges import Scale
from snn_torch.kernels.cpu import memberships, spatial_delays
from snn_torch.kernels.cpu.compilation import Array
from snn_torch.kernels.cpu.encoder import convert_values
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.kernels.cpu.threshold_crossing import LANES
from snn_torch.kernels.interface import MembershipParameters, SpatialDelays
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.shapes import Levels, Patterns, PerNeuron


class NumbaHeads(Kernel):
    """The `Kernel` methods that follow the table lookup. The loops check no bounds, so `reshape` validates sizes."""

    @staticmethod
    def compute_excess_lateness(
        x: Patterns, levels: Levels, scale: Scale, limits: Limits, curvature: Tensor
    ) -> Float[Tensor, "rows 1"]:
        row_count, feature_count = x.shape
        values = convert_values(x, scale)
        out = np.empty(len(x), np.float32)
        level_array, knots, slopes, limit_array = (tensor.contiguous().numpy() for tensor in (levels, *scale, limits))
        level_array, limit_array = level_array.reshape(x.shape), limit_array.reshape(feature_count, 2)
        arguments = values, level_array, knots, slopes, limit_array, float(curvature), out
        run_parallel(memberships.excess_lateness_loop, row_count, 1 + feature_count // 8, *arguments)
        return torch.from_numpy(out[:, None])

    @staticmethod
    def subtract_earliest(crossings: PerNeuron, earliest: Float[Tensor, "rows 1"], excess: Tensor | None) -> PerNeuron:
        (row_count, neuron_count), lateness = crossings.shape, pad_to_blocks(crossings)
        excess_array = np.empty(0, np.float32) if excess is None else excess.contiguous().numpy().reshape(row_count)
        earliest_array = earliest.contiguous().numpy().reshape(row_count)
        row_cost = 1 + neuron_count // LANES
        run_parallel(memberships.lateness_loop, row_count, row_cost, lateness, earliest_array, excess_array)
        return torch.from_numpy(lateness)[:, :neuron_count]

    @staticmethod
    def add_spatial_delays(lateness: PerNeuron, delays: SpatialDelays, weight: float) -> PerNeuron:
        padded = pad_to_blocks(lateness)
        spatial_delays.add_delays(padded, spatial_delays.pack_delays(delays, *lateness.shape), weight)
        return torch.from_numpy(padded)[:, : lateness.shape[1]]

    @staticmethod
    def write_memberships(lateness: PerNeuron, head: MembershipParameters, out: PerNeuron) -> None:
        if head.spread is not None or head.fuzzifier != 2 or not out.is_cpu:  # Numba has no vectorised power
            return Kernel.write_memberships(lateness, head, out)
        arguments = pad_to_blocks(lateness), out.view(lateness.shape).numpy()
        run_parallel(memberships.fuzzy_loop, len(lateness), 4 + lateness.shape[1] // 2, *arguments)


def pad_to_blocks(times: PerNeuron) -> Array:
    """`times` padded to whole blocks: a view if it is a slice of padded storage, and otherwise a copy."""
    (row_count, neuron_count), lane_count = times.shape, times.shape[1] + -times.shape[1] % LANES
    if times.stride() == (lane_count, 1) and times.untyped_storage().nbytes() == 4 * row_count * lane_count:
        return times.as_strided((row_count, lane_count), (lane_count, 1)).numpy()
    padded = np.full((row_count, lane_count), np.inf, np.float32)
    padded[:, :neuron_count] = times.numpy()
    return padded

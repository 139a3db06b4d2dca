"""The Triton `Kernel`: packs tensors for the fused kernels, and launches them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from snn_torch.functional.colour_table import COLOUR_COUNT, Colours
from snn_torch.functional.ranges import Scale, take_rows
from snn_torch.functional.spaces import get_linear_light_table
from snn_torch.kernels.cuda import heads, product_filter, quantisation, threshold_crossing
from snn_torch.kernels.cuda.colour_table import colour_table_kernel
from snn_torch.kernels.cuda.context import TritonSpatialKernel, pack_delays
from snn_torch.kernels.cuda.launching import check_layout, convert_scale, fall_back_to, launch_kernel
from snn_torch.kernels.interface import (
    Encode,
    ErrorFlag,
    HebbianStatistics,
    MembershipParameters,
    NeighbourhoodTable,
    SpatialDelays,
    check_levels,
    check_table_shape,
    raise_if_non_finite,
)
from snn_torch.kernels.torch_backend import Kernel, LatencyReference
from snn_torch.shapes import LEVELS, AnyRows, Labels, Levels, Margins, Patterns, PerNeuron

_MAX_LANES = 16  # the two margins of this many neurons fill a cache line
_MIN_FILTER_WIDTH = 32  # features x blocks; narrower rows are limited by memory, not by their lookups
_FILTER_BUILD_LOOKUPS = 1 << 27  # take about as long as building a product filter
_FILTER_TILE_ROWS, _COLOUR_TILE_ROWS = 128, 1024
_TINY = torch.finfo(torch.float32).tiny


class TritonKernel(Kernel):
    """No method synchronises with the GPU, except `quantise_values` of floats and the product filter."""

    spatial = TritonSpatialKernel

    def __init__(self, margins: Margins, restart_count: int = 1) -> None:
        self.feature_count, self.level_count, step_count, self.neuron_count = check_table_shape(margins)
        self.margins = margins.float()
        self.restart_count, self._lookup_count = restart_count, 0
        self.span_count = step_count - 1
        neurons_per_restart = self.neuron_count // restart_count
        self.lane_count = min(_MAX_LANES, 1 << (neurons_per_restart - 1).bit_length())
        self.block_count = -(-neurons_per_restart // self.lane_count)
        # With fewer rows than threads, Triton keeps a row's levels in registers, without an exchange at a barrier.
        # A tile with more lanes has fewer rows, so that registers do not spill.
        self.tile_rows = 64 if self.lane_count == _MAX_LANES else 128

    @cached_property
    def packed_table(self) -> Float[Tensor, "restarts blocks spans features levels lanes 2"]:
        """Padding lanes stay below the threshold, so they never fire."""
        by_restart = self.margins.unflatten(3, (self.restart_count, -1))
        padded = torch.nn.functional.pad(by_restart, (0, -by_restart.shape[4] % self.lane_count), value=-1.0)
        pairs = padded.unflatten(4, (self.block_count, self.lane_count)).unfold(2, 2, 1)
        return pairs.permute(3, 4, 2, 0, 1, 5, 6).contiguous()

    @cached_property
    def candidate_filter(self) -> product_filter.ProductFilter | None:
        return product_filter.build_product_filter(self.margins)

    @staticmethod
    @fall_back_to(Kernel.quantise_values)
    def quantise_values(x: Patterns, scale: Scale) -> Levels:
        with raise_if_non_finite(x, x.device) as error_flag:
            return launch_quantisation(x, scale, error_flag)

    @staticmethod
    @fall_back_to(Kernel.look_up_colours)
    def look_up_colours(rgb: Colours, labels: Tensor, out: Labels) -> None:
        arguments = check_levels(rgb, 3), check_layout(labels, COLOUR_COUNT), check_layout(out, len(rgb))
        launch_kernel(colour_table_kernel, *arguments, tile_rows=_COLOUR_TILE_ROWS)

    @staticmethod
    @fall_back_to(Kernel.convert_to_lab)
    def convert_to_lab(rgb: Shaped[Tensor, "rows 3"], white: float = 255.0) -> Float[Tensor, "rows 3"]:
        if (rgb.dtype, white) != (torch.uint8, 255):
            return Kernel.convert_to_lab(rgb, white)
        out = torch.empty(rgb.shape, dtype=torch.float32, device=rgb.device)
        launch_kernel(quantisation.lab_kernel, check_levels(rgb, 3), get_linear_light_table(rgb.device), out)
        return out

    @fall_back_to(Kernel.compute_crossings)
    def compute_crossings(self, levels: Levels) -> PerNeuron:
        return self.launch_crossings(levels)

    @fall_back_to(Kernel.write_winners)
    def write_winners(self, levels: Levels, out: Labels) -> None:
        with _write_on_device(out, levels.device) as labels:
            self._write_filtered(check_levels(levels, self.feature_count), None, None, labels)

    @fall_back_to(Kernel.write_delayed_winners)
    def write_delayed_winners(self, x: Patterns, encode: Encode, delays: SpatialDelays, out: Labels) -> None:
        with _write_on_device(out, x.device) as labels:
            self.launch_winners(encode(x), delays, labels)

    def launch_crossings(self, levels: AnyRows) -> Tensor:
        """With an axis of images in `levels`, each image has the neurons of one restart."""
        neuron_count = self.neuron_count // self.restart_count
        out = levels.new_empty(*self._check_images(levels).shape[:-1], neuron_count, dtype=torch.float32)
        self._launch_on_table(
            threshold_crossing.crossings_kernel, levels, neuron_count, out, grid_width=self.block_count
        )
        return out

    def launch_winners(self, levels: AnyRows, delays: SpatialDelays | None, out: Tensor) -> None:
        """For `levels` as in `launch_crossings`."""
        packed_delays = delays and pack_delays(delays, self.restart_count, self.lane_count)
        arguments = self.block_count, None, None, None, packed_delays, check_layout(out, *levels.shape[:-1])
        self._launch_on_table(threshold_crossing.winners_kernel, self._check_images(levels), *arguments, SEGMENTS=0)

    @fall_back_to(Kernel.collect_statistics)
    def collect_statistics(self, levels: Levels, neighbourhood: NeighbourhoodTable) -> HebbianStatistics:
        counts = levels.new_zeros(self.neuron_count, self.feature_count, LEVELS, dtype=torch.int64)
        mass, wins = counts.new_zeros(self.neuron_count), counts.new_zeros(self.neuron_count)
        first_crossings = levels.new_empty(self.restart_count, len(levels), dtype=torch.float32)
        statistics = HebbianStatistics(counts, mass, wins, first_crossings)
        phi, neurons_per_restart = neighbourhood.phi.contiguous(), self.neuron_count // self.restart_count
        bins_per_step = check_layout(neighbourhood.bins_per_step.contiguous(), self.restart_count)
        phi_arguments = phi if len(phi) else None, len(phi), bins_per_step
        arguments = self.block_count, neurons_per_restart, *phi_arguments, *statistics
        levels = check_levels(levels, self.feature_count)
        self._launch_on_table(threshold_crossing.statistics_kernel, levels, *arguments, grid_width=self.restart_count)
        return statistics._replace(counts=counts[..., : self.level_count].contiguous())

    @fall_back_to(Kernel.write_labels)
    def write_labels(self, x: Patterns, scale: Scale, error_flag: ErrorFlag, out: Labels) -> None:
        self._write_filtered(x, scale, error_flag, out)

    @fall_back_to(Kernel.write_responses)
    def write_responses(
        self,
        x: Patterns,
        reference: LatencyReference,
        head: MembershipParameters | None,
        error_flag: ErrorFlag,
        out: PerNeuron,
    ) -> None:
        if reference.assemblies is not None or (head is not None and head.fuzzifier == 1):
            return super().write_responses(x, reference, head, error_flag, out)
        tuned, scale = reference.tuned_kernel, reference.scale
        assert isinstance(tuned, TritonKernel)
        exponent = None if head is None or head.fuzzifier == 2 else max(1 / (head.fuzzifier - 1), _TINY)
        spread = None
        if head is not None and head.spread is not None:
            spread = check_layout(head.spread.clamp(min=_TINY), self.neuron_count)
        arguments = (
            *(self.block_count, self.neuron_count, *convert_scale(scale, x), error_flag),
            *(tuned.packed_table, tuned.span_count, reference.step_offset),
            *(reference.limits.contiguous(), reference.curvature),
            *(exponent, spread, check_layout(out, len(x), self.neuron_count)),
        )
        is_fuzzy = head is not None and spread is None
        self._launch_on_values(heads.responses_kernel, x, *arguments, scale=scale, FUZZY=is_fuzzy)

    def _write_filtered(self, x: Patterns, scale: Scale | None, error_flag: ErrorFlag, out: Labels) -> None:
        """Without a `scale`, `x` holds levels."""
        self._lookup_count += x.numel() * self.block_count
        is_wide = self.level_count == LEVELS and self.feature_count * self.block_count >= _MIN_FILTER_WIDTH
        if not (is_wide and self._lookup_count >= _FILTER_BUILD_LOOKUPS and self.candidate_filter):
            return self._write_exact(x, scale, error_flag, out)
        block_count, _, lane_count = self.candidate_filter.weights.shape
        launch_kernel(
            product_filter.product_filter_kernel,
            x,
            *(convert_scale(scale, x) if scale else (None, None)),
            *(*self.candidate_filter, block_count, check_layout(out, len(x))),
            tile_rows=_FILTER_TILE_ROWS,
            FEATURES=self._check_width(x),
            SEGMENTS=scale.slopes.shape[1] if scale else 0,
            CHUNK=product_filter.CHUNK_SIZE,
            LANES=lane_count,
        )
        rows = (out == product_filter.UNDECIDED).nonzero()[:, 0]
        self._write_exact(take_rows(x, rows), scale, error_flag, labels := out.new_empty(len(rows)))
        out.index_copy_(0, rows, labels)

    def _write_exact(self, x: Patterns, scale: Scale | None, error_flag: ErrorFlag, out: Labels) -> None:
        if scale is None:
            return self.launch_winners(x, None, out)
        arguments = self.block_count, *convert_scale(scale, x), error_flag, None, check_layout(out, len(x))
        self._launch_on_values(threshold_crossing.winners_kernel, x, *arguments, scale=scale)

    def _check_images(self, levels: AnyRows) -> AnyRows:
        is_batch = levels.ndim == 3 or self.restart_count > 1
        return check_levels(levels, self.feature_count, *([self.restart_count] if is_batch else []))

    def _check_width(self, x: Patterns) -> int:
        if (x.shape[1], LEVELS) != (self.feature_count, self.level_count):
            shape = list(self.margins.shape)
            raise ValueError(f"x has {x.shape[1]} features of {LEVELS} levels, but the table has shape {shape}")
        return self.feature_count

    def _launch_on_values(self, kernel: Any, x: Patterns, *arguments: Any, scale: Scale, **options: Any) -> None:
        self._check_width(x)
        self._launch_on_table(kernel, x, *arguments, SEGMENTS=scale.slopes.shape[1], **options)

    def _launch_on_table(self, kernel: Any, x: Patterns, *arguments: Any, **options: Any) -> None:
        table = self.packed_table, self.level_count, self.span_count
        sizes = {"FEATURES": self.feature_count, "LANES": self.lane_count}
        launch_kernel(kernel, x, *table, *arguments, tile_rows=self.tile_rows, **sizes, **options)


@contextmanager
def _write_on_device(out: Labels, device: torch.device) -> Iterator[Labels]:
    is_direct = out.device == device and out.is_contiguous()
    yield (labels := out if is_direct else torch.empty(out.shape, dtype=out.dtype, device=device))
    if not is_direct:
        out.copy_(labels)


def launch_quantisation(x: AnyRows, scale: Scale, error_flag: ErrorFlag) -> AnyRows:
    out, (knots, slopes) = torch.empty(x.shape, dtype=torch.uint8, device=x.device), convert_scale(scale, x)
    sizes = {"FEATURES": x.shape[-1], "SEGMENTS": slopes.shape[-1]}
    launch_kernel(quantisation.quantise_kernel, x, knots, slopes, error_flag, out, **sizes)
    return out

"""The fast path: a network compiled to lookup tables."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from snn_torch.functional.colour_table import COLOUR_COUNT, list_colours
from snn_torch.functional.firing import reduce_assemblies
from snn_torch.functional.limits import clamp_levels
from snn_torch.functional.ranges import Scale, compute_out_of_range_fraction, quantise_values
from snn_torch.functional.table import reorder_levels
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.kernels.interface import ArrayLabeller, ErrorFlag, MembershipParameters, raise_if_non_finite
from snn_torch.kernels.torch_backend import Kernel, LatencyReference, get_chunk_rows
from snn_torch.nn.chunks import allocate_result, fill_in_chunks
from snn_torch.nn.elliptical_labels import EllipticalLabeller, benefits_from_filter
from snn_torch.nn.heads import assign_labels, can_reject, get_membership_parameters
from snn_torch.nn.label_grid import LabelGrid, benefits_from_grid
from snn_torch.nn.network import SpikingNetwork
from snn_torch.nn.tabulator import Tabulator
from snn_torch.shapes import LEVELS, Labels, Levels, Margins, Patterns, PerNeuron

_MAX_COPY_SIZE = 1 << 23  # values that are converted or transferred at once
_MIN_COLOUR_TABLE_ROWS = 2 * COLOUR_COUNT  # over all calls; they then repay labelling every colour
_MAX_RGB_ROWS = 1 << 28
_DEVICE_CACHES = ("kernel_type", "kernel", "byte_kernel", "colour_labels", "reference", "label_grid", "ellipses")


class TableNetwork(nn.Module):
    """A snapshot of a `SpikingNetwork` with the same results, for any number of rows.

    Rows may be on any device. They are moved to the module's device in chunks, and results return to theirs.
    """

    margins: Margins
    assemblies: Tensor | None
    _rgb_row_count = 0

    def __init__(self, network: SpikingNetwork, backend: str = "auto", *, copy: bool = True) -> None:
        """Without `copy`, it shares modules with `network`, so neither may be edited or moved afterwards."""
        super().__init__()
        layer = network.layer
        if (layer.thresholds <= 0).any():
            raise ValueError("the table form needs thresholds above the resting potential, 0")
        self.backend, self.step = backend, layer.synapse.settings.step
        modules = network.encoder, network.head, network.tuned
        self.encoder, self.head, self.tuned = deepcopy(modules) if copy else modules
        tabulator = Tabulator(self.encoder, layer.synapse.settings, layer.clock)
        margins, self.first_step = tabulator.build_table(layer.synapse.weights.float(), layer.thresholds.float())
        self.register_buffer("margins", margins)
        self.register_buffer("assemblies", deepcopy(network.assemblies))
        self.cluster_count = margins.shape[3] if network.assemblies is None else int(network.assemblies.max()) + 1

    def forward(self, x: Patterns) -> PerNeuron:
        """Firing times. They are float64, because float32 would round close spikes into ties."""
        return self._map_rows(self._compute_times, x, allocate_result(x, np.float64, self.cluster_count))

    def extra_repr(self) -> str:
        return f"clusters={self.cluster_count}, margins={list(self.margins.shape)}, backend={self.backend!r}"

    def winners(self, x: Patterns) -> Labels:
        labels = allocate_result(x, np.int32)
        if can_reject(self.head):
            return self._map_rows(lambda chunk: assign_labels(self.head, self.lateness(chunk)), x, labels)
        if benefits_from_grid(self.encoder, self.assemblies, len(x)):
            return self.label_grid.fill_labels(x, labels)
        if benefits_from_filter(self.encoder, len(x)):
            return self.ellipses.fill_labels(x, labels)
        if x.dtype == torch.uint8 and x.shape[1] == 3 and not self.margins.is_cpu:
            self._rgb_row_count += len(x)
            if self._rgb_row_count >= _MIN_COLOUR_TABLE_ROWS:
                table, look_up = self.colour_labels, self.kernel_type.look_up_colours
                return fill_in_chunks(lambda rgb, out: look_up(rgb, table, out), x, labels, table.device, _MAX_RGB_ROWS)
        return self._run_fused(self._write_labels, x, labels)

    def lateness(self, x: Patterns) -> PerNeuron:
        if self.tuned is None:
            result = allocate_result(x, np.float32, self.cluster_count)
            return self._map_rows(lambda chunk: self._compute_times(chunk).square(), x, result)
        return self._compute_responses(x, None)

    def memberships(self, x: Patterns) -> PerNeuron:
        if self.tuned is None or (parameters := get_membership_parameters(self.head)) is None:
            result = allocate_result(x, np.float32, self.cluster_count)
            return self._map_rows(lambda chunk: self.head(self.lateness(chunk)), x, result)
        return self._compute_responses(x, parameters)

    def create_array_labeller(self, dtype: np.dtype, max_out_of_range: float) -> ArrayLabeller | None:
        """`winners` for small arrays of one type, if that needs nothing but each row's first spike."""
        if self.encoder.space is not None or self.assemblies is not None or can_reject(self.head):
            return None
        scale = self.encoder.scale
        if dtype != np.uint8:
            return self.kernel.create_array_labeller(scale, dtype, max_out_of_range)
        return self.byte_kernel.create_array_labeller(
            scale, dtype, np.inf if self.covers_all_bytes else max_out_of_range
        )

    def quantise_values(self, x: Patterns) -> Levels:
        """For rows on the module's device. Its kernels apply the limits."""
        return self.encoder.quantise_values(x, self.kernel_type)

    def map_to_clusters(self, winners: Labels) -> None:
        """Replace neuron indices by cluster indices. A network with assemblies leaves no row silent."""
        if self.assemblies is not None:
            clusters = self.assemblies.to(winners.device, torch.int32)
            for chunk in winners.split(_MAX_COPY_SIZE):
                chunk.copy_(clusters.index_select(0, chunk))

    @cached_property
    def covers_all_bytes(self) -> bool:
        """Whether no 8-bit value lies outside the ranges, as after a fit of a photo."""
        ranges = self.encoder.ranges
        extremes = ranges.knots.new_tensor([[0], [LEVELS - 1]]).expand(-1, len(ranges.knots))
        return not compute_out_of_range_fraction(extremes, ranges)

    @cached_property
    def kernel_type(self) -> type[Kernel]:
        return choose_kernel(self.margins.device, self.backend)

    @cached_property
    def kernel(self) -> Kernel:
        return self._build_kernel(self.margins)

    @cached_property
    def byte_kernel(self) -> Kernel:
        """Indexed by an 8-bit value instead of its level."""
        return self._build_kernel(self.margins, self.encoder.scale)

    @cached_property
    def colour_labels(self) -> Tensor:
        """The winner for each 8-bit RGB colour. On a GPU it stays in the cache, and replaces all other work."""
        colours = list_colours(self.margins.device)
        labels = self._run_fused(self._write_labels, colours, allocate_result(colours, np.int32))
        return labels.to(torch.int8 if self.cluster_count <= 128 else torch.int16)

    @cached_property
    def reference(self) -> LatencyReference:
        tuned, encoder = self.tuned, self.encoder
        assert tuned is not None
        tuned_kernel, step_offset = self._build_kernel(tuned.margins), int(tuned.first_step) - self.first_step
        return LatencyReference(
            encoder.scale, encoder.limits, tuned.curvature, tuned_kernel, step_offset, self.assemblies
        )

    @cached_property
    def label_grid(self) -> LabelGrid:
        return LabelGrid(self.encoder, self.kernel, self.assemblies)

    @cached_property
    def ellipses(self) -> EllipticalLabeller:
        return EllipticalLabeller(self.encoder, self.kernel)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _DEVICE_CACHES}

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """Torch calls this to move the buffers, which invalidates the kernels."""
        for name in _DEVICE_CACHES:
            vars(self).pop(name, None)
        return super()._apply(*arguments, **options)

    def _build_kernel(self, margins: Margins, scale: Scale | None = None) -> Kernel:
        """The limits and `scale` are folded into the order of the table's rows, and cost nothing later."""
        indices = torch.arange(LEVELS, device=margins.device).byte()[:, None].expand(-1, len(margins))
        levels = clamp_levels(indices if scale is None else quantise_values(indices, scale), self.encoder.limits)
        return self.kernel_type(margins if torch.equal(levels, indices) else reorder_levels(margins, levels))

    def _compute_times(self, x: Patterns) -> PerNeuron:
        crossings = reduce_assemblies(self.kernel.compute_crossings(self.quantise_values(x)), self.assemblies)
        return self.step * (self.first_step + crossings.double())

    def _write_labels(self, features: Patterns, error_flag: ErrorFlag, out: Labels) -> None:
        if features.dtype == torch.uint8:
            self.byte_kernel.write_winners(features, out)
        else:
            self.kernel.write_labels(features, self.encoder.scale, error_flag, out)
        self.map_to_clusters(out)

    def _compute_responses(self, x: Patterns, head: MembershipParameters | None) -> PerNeuron:
        def write_responses(features: Patterns, error_flag: ErrorFlag, out: PerNeuron) -> None:
            self.kernel.write_responses(features, self.reference, head, error_flag, out)

        return self._run_fused(write_responses, x, allocate_result(x, np.float32, self.cluster_count))

    def _run_fused(self, write: Callable[[Patterns, ErrorFlag, Tensor], None], x: Patterns, result: Tensor) -> Tensor:
        """For a kernel that bounds its own memory. Rows are split only where they must be copied first."""
        device, encoder = self.margins.device, self.encoder
        if encoder.space is not None:
            chunk_rows = 2 * get_chunk_rows(device, x.shape[1])
        elif x.device != device or not x.is_contiguous():
            chunk_rows = max(1, _MAX_COPY_SIZE // x.shape[1])
        else:
            chunk_rows = len(x)
        with raise_if_non_finite(x, device) as error_flag:

            def write_chunk(chunk: Patterns, out: Tensor) -> None:
                write(encoder.compute_features(chunk, self.kernel_type), error_flag, out)

            return fill_in_chunks(write_chunk, x, result, device, chunk_rows)

    def _map_rows(self, compute: Callable[[Patterns], Tensor], x: Patterns, result: Tensor) -> Tensor:
        device = self.margins.device
        chunk_rows = get_chunk_rows(device, max(self.margins.shape[3], x.shape[1]))
        return fill_in_chunks(lambda chunk, out: out.copy_(compute(chunk)), x, result, device, chunk_rows)

"""The Numba `Kernel`: packs tensors for the compiled loops, and runs them on threads."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.limits import Limits
from snn_torch.functional.ranges import Scale
from snn_torch.functional.table import LevelResponses
from snn_torch.kernels.cpu import (
    colour_bounds,
    hebbian_statistics,
    learning_step,
    seeding,
    spatial_delays,
    table_construction,
)
from snn_torch.kernels.cpu.candidate_filter import compute_max_leads
from snn_torch.kernels.cpu.cell_lookup import compile_lookup_loop
from snn_torch.kernels.cpu.cluster_sums import sum_clusters_loop
from snn_torch.kernels.cpu.compilation import Array, allocate_aligned
from snn_torch.kernels.cpu.context import NumbaSpatialKernel
from snn_torch.kernels.cpu.ellipse_filter import build_ellipse_filter
from snn_torch.kernels.cpu.encoder import NumbaEncoder, convert_values
from snn_torch.kernels.cpu.first_spikes import first_spikes_loop
from snn_torch.kernels.cpu.heads import NumbaHeads
from snn_torch.kernels.cpu.labelling import Labeller
from snn_torch.kernels.cpu.level_bounds import level_limits_loop
from snn_torch.kernels.cpu.pool_crossings import pool_crossings_loop
from snn_torch.kernels.cpu.quantisation import NO_QUANTISATION
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.kernels.cpu.threshold_crossing import LANES, compile_crossings_loop, get_row_cost, get_static_shape
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.interface import (
    ArrayLabeller,
    Encode,
    ErrorFlag,
    HebbianStatistics,
    NeighbourhoodTable,
    SpatialDelays,
    check_levels,
    check_table_shape,
)
from snn_torch.kernels.torch_backend import WinnerFilter
from snn_torch.shapes import (
    LEVELS,
    MIN_LEVELS,
    Labels,
    LevelHistograms,
    Levels,
    Margins,
    Patterns,
    PerNeuron,
    PerRestart,
)

_MIN_BOUNDED_PIXELS = 1 << 19  # fewer take less time than the bounds that would skip them
_ARRAY_DTYPES = {np.dtype(name) for name in ("u1", "u2", "i2", "i4", "i8", "f4", "f8")}


class NumbaKernel(NumbaEncoder, NumbaHeads):
    spatial = NumbaSpatialKernel
    _colour_bounds: colour_bounds.ColourBounds | None = None

    def __init__(self, margins: Margins, restart_count: int = 1) -> None:
        self._allocate_tables(tuple(check_table_shape(margins)), restart_count)
        self.margins = margins.float()
        by_neuron = self.margins.permute(3, 0, 2, 1).contiguous().numpy()
        run_parallel(
            table_construction.pack_loop, self.feature_count, by_neuron[:, 0].size // 8, by_neuron, self.tables
        )

    @classmethod
    def from_histograms(cls, histograms: LevelHistograms, responses: LevelResponses, restart_count: int = 1) -> Self:
        neuron_count, feature_count, level_count = histograms.shape
        drives, gain, baseline = (tensor.contiguous().numpy() for tensor in responses)
        sizes = *drives.shape[1:], len(gain), *baseline.shape
        expected = level_count, 2 * level_count, feature_count, feature_count, 2
        if sizes != expected or level_count % MIN_LEVELS or level_count > LEVELS:
            raise ValueError(f"histograms of shape {list(histograms.shape)} do not fit responses of sizes {sizes}")
        self = cls.__new__(cls)
        self._allocate_tables((feature_count, level_count, 2, neuron_count), restart_count)
        arguments = self._convert_histograms(histograms), drives, gain, baseline, self.tables
        job_cost = self.block_count * LANES * level_count * level_count // 32
        run_parallel(table_construction.learnt_margins_loop, restart_count * feature_count, job_cost, *arguments)
        return self

    def _allocate_tables(self, margins_shape: tuple[int, ...], restart_count: int) -> None:
        self.feature_count, self.level_count, step_count, self.neuron_count = margins_shape
        self.restart_count = restart_count
        self.block_count = -(-self.neuron_count // restart_count // LANES)
        # One table per restart, so that a thread has only one in its cache.
        shape = restart_count, self.feature_count, self.level_count, self.block_count, step_count, LANES
        self.tables = allocate_aligned(shape, np.float32)
        self.row_cost, self.static_shape = get_row_cost(self.tables[0]), get_static_shape(self.tables[0])

    @cached_property
    def margins(self) -> Margins:  # type: ignore[override]
        by_neuron = np.empty((self.neuron_count, self.feature_count, 2, self.level_count), np.float32)
        job_cost = by_neuron[:, 0].size // 8
        run_parallel(table_construction.unpack_loop, self.feature_count, job_cost, self.tables, by_neuron)
        return torch.from_numpy(by_neuron).permute(1, 3, 2, 0)

    @cached_property
    def labeller(self) -> Labeller:
        return Labeller(self.margins, self.tables[0])

    @cached_property
    def max_leads(self) -> Array | None:
        return compute_max_leads(self.margins)

    def compute_mean_margins(self, histograms: LevelHistograms) -> Float[Tensor, "restarts neurons neurons"]:
        size = self.neuron_count // self.restart_count
        group_count = -(-size // 4)
        sums = np.zeros((self.restart_count, group_count, 4, self.block_count * LANES), np.float32)
        arguments = self._convert_histograms(histograms), self.tables, sums
        job_count, job_cost = self.restart_count * group_count, self.level_count * self.row_cost
        run_parallel(table_construction.mean_margins_loop, job_count, job_cost, *arguments)
        return torch.from_numpy(sums.reshape(self.restart_count, 4 * group_count, -1)[:, :size, :size])

    def find_level_limits(self, histograms: LevelHistograms) -> Limits:
        (table,), (histogram_array,) = self.tables, self._convert_histograms(histograms)
        if (self.level_count, table.shape[3]) != (LEVELS, 2):
            raise ValueError(f"limits need a table of {LEVELS} levels and one step; got shape {table.shape}")
        out = np.empty((self.feature_count, 2), np.uint8)
        run_parallel(level_limits_loop, len(out), LEVELS * self.neuron_count, histogram_array, table, out)
        return torch.from_numpy(out)

    def compute_crossings(self, levels: Levels) -> PerNeuron:
        level_array, (table,) = self._convert_levels(levels), self.tables
        out = np.empty((len(level_array), self.block_count * LANES), np.float32)
        run_parallel(compile_crossings_loop(self.static_shape), len(out), self.row_cost, level_array, table, out)
        return torch.from_numpy(out)[:, : self.neuron_count]

    def write_winners(self, levels: Levels, out: Labels) -> None:
        host_out = out if out.is_cpu else torch.empty_like(out, device="cpu")
        self.labeller.label_rows(self._convert_levels(levels), NO_QUANTISATION, _view_labels(host_out, len(levels)))
        if host_out is not out:
            out.copy_(host_out)

    def find_first_spikes(self, levels: Levels, count: int) -> tuple[Tensor, Tensor]:
        level_array, (table,) = self._convert_levels(levels), self.tables
        crossings, neurons = np.empty((len(levels), count), np.float32), np.empty((len(levels), count), np.int64)
        row_cost = self.row_cost + count * self.block_count
        run_parallel(first_spikes_loop, len(levels), row_cost, level_array, table, crossings, neurons)
        return torch.from_numpy(crossings), torch.from_numpy(neurons)

    @staticmethod
    def look_up_cells(levels: Levels, cell_labels: Tensor, out: Labels) -> None:
        level_array = check_levels(levels, cell_labels.ndim).contiguous().numpy()
        loop = compile_lookup_loop(cell_labels.ndim, min(cell_labels.shape).bit_length() - 1)
        run_parallel(loop, len(levels), 1, level_array, cell_labels.flatten().numpy(), _view_labels(out, len(levels)))

    @staticmethod
    def find_unlabelled_rows(labels: Labels) -> Tensor:
        return torch.from_numpy(np.flatnonzero(labels.numpy() < 0))

    @staticmethod
    def compute_pool_crossings(points: Tensor, axes: Tensor, centres: Tensor, margins: Tensor) -> Tensor:
        if (axes.shape, margins.shape) != ((*centres.shape, points.shape[1]), (centres.shape[1], LEVELS, 2)):
            raise ValueError(f"axes of shape {list(axes.shape)} do not fit points, centres or margins")
        pools = tuple(part.contiguous().numpy() for part in (axes, centres, torch.ones_like(centres), margins[None]))
        out = np.empty((len(axes), len(points)), np.float32)
        run_parallel(pool_crossings_loop, len(points), centres.numel(), points.contiguous().numpy(), pools, out)
        return torch.from_numpy(out)

    def create_ellipse_filter(self, axes: Tensor, centre: Tensor, gains: Tensor) -> WinnerFilter | None:
        ellipse_filter = build_ellipse_filter(*(tensor.numpy() for tensor in (self.margins, axes, centre, gains)))

        def write_winners(levels: Levels, out: Labels) -> None:
            assert ellipse_filter is not None
            level_array = check_levels(levels, len(axes)).contiguous().numpy()
            ellipse_filter.write_winners(level_array, _view_labels(out, len(levels)))

        return None if ellipse_filter is None else write_winners

    def write_labels(self, x: Patterns, scale: Scale, error_flag: ErrorFlag, out: Labels) -> None:
        if (x.shape[1], len(scale.knots), self.level_count) != (self.feature_count, self.feature_count, LEVELS):
            raise ValueError(f"x has {x.shape[1]} features, but the table has shape {list(self.margins.shape)}")
        self.labeller.label_values(x, scale, _view_labels(out, len(x)))

    def create_array_labeller(self, scale: Scale, dtype: np.dtype, max_out_of_range: float) -> ArrayLabeller | None:
        return self.labeller.create_array_labeller(scale, dtype, max_out_of_range) if dtype in _ARRAY_DTYPES else None

    def write_delayed_winners(self, x: Patterns, encode: Encode, delays: SpatialDelays, out: Labels) -> None:
        field = spatial_delays.pack_delays(delays, len(x), self.neuron_count)
        (table,), labels = self.tables, _view_labels(out, len(x))

        def encode_pixels(pixels: Patterns) -> Array:
            return self._convert_levels(encode(pixels))

        max_leads = self.max_leads if delays.cell_size > 1 and len(x) >= _MIN_BOUNDED_PIXELS else None
        bounds = colour_bounds.NO_COLOUR_BOUNDS
        if max_leads is not None and (x.dtype, x.shape[1]) == (torch.uint8, 3):
            # `encode` belongs to the table's network, so it does not change.
            self._colour_bounds = self._colour_bounds or colour_bounds.create_colour_bounds(self.margins, encode_pixels)
            max_leads, bounds = np.minimum(max_leads, colour_bounds.MAX_LEAD), self._colour_bounds
        spatial_delays.write_delayed_winners(
            x, encode_pixels, table, self.static_shape, field, max_leads, bounds, labels
        )

    def collect_statistics(self, levels: Levels, neighbourhood: NeighbourhoodTable) -> HebbianStatistics:
        level_array, size = self._convert_levels(levels), self.neuron_count // self.restart_count
        return hebbian_statistics.collect_statistics(level_array, self.tables, size, self.static_shape, neighbourhood)

    @staticmethod
    def update_histograms(neurons: NeuronHistograms, statistics: HebbianStatistics, keep: float) -> NeuronHistograms:
        histograms, mass, counts, added_mass = (tensor.contiguous().numpy() for tensor in (*neurons, *statistics[:2]))
        if counts.shape != histograms.shape or not mass.shape == added_mass.shape == histograms.shape[:1]:
            raise ValueError(f"counts of shape {counts.shape} do not fit histograms of shape {histograms.shape}")
        out = np.empty_like(histograms), np.empty_like(mass)
        arguments = (histograms, mass), (counts, added_mass), float(keep), out
        run_parallel(learning_step.update_histograms_loop, len(mass), histograms[0].size // 8, *arguments)
        return NeuronHistograms(*map(torch.from_numpy, out))

    @staticmethod
    def sum_lateness(first_crossings: PerRestart, earliest: Float[Tensor, "rows"]) -> Float[Tensor, "2 restarts"]:
        restart_count, row_count = first_crossings.shape
        out = np.empty((2, restart_count))
        arguments = first_crossings.contiguous().numpy(), earliest.contiguous().numpy().reshape(row_count), out
        run_parallel(learning_step.sum_lateness_loop, restart_count, row_count // 2, *arguments)
        return torch.from_numpy(out)

    @staticmethod
    def select_seeds(
        levels: Levels, pair_lateness: Tensor, gain: Tensor, winner_lateness: PerRestart, draws: Array
    ) -> tuple[Tensor, PerRestart]:
        winner_lateness = winner_lateness.clone(memory_format=torch.contiguous_format)
        level_array, pair_array, gain_array = (tensor.contiguous().numpy() for tensor in (levels, pair_lateness, gain))
        seeds = seeding.select_seeds(level_array, pair_array, gain_array, winner_lateness.numpy(), draws)
        return torch.from_numpy(seeds), winner_lateness

    @staticmethod
    def sum_clusters(x: Patterns, distances: PerNeuron, scale: Scale) -> tuple[Tensor, Tensor]:
        values, cluster_count = convert_values(x, scale), distances.shape[1]
        row_counts, sums = np.zeros(cluster_count), np.zeros((cluster_count, x.shape[1]))
        low, high = (scale.knots[:, end].contiguous().numpy() for end in (0, -1))
        distance_array = distances.contiguous().numpy().reshape(len(x), cluster_count)
        sum_clusters_loop(values, distance_array, low, high, row_counts, sums)
        return torch.from_numpy(row_counts), torch.from_numpy(sums)

    # The loops check no bounds, so these conversions validate their arguments.

    def _convert_histograms(self, histograms: LevelHistograms) -> Array:
        shape = self.restart_count, self.neuron_count // self.restart_count, self.feature_count, self.level_count
        return histograms.float().contiguous().numpy().reshape(shape)

    def _convert_levels(self, levels: Levels) -> Array:
        array = check_levels(levels, self.feature_count).contiguous().numpy()
        if self.level_count < LEVELS and array.max(initial=0) >= self.level_count:
            raise ValueError(f"levels must be below the table's {self.level_count}; got {array.max(initial=0)}")
        return array


def _view_labels(out: Labels, row_count: int) -> Array:
    if out.shape != (row_count,):
        raise ValueError(f"out has shape {list(out.shape)}; expected [{row_count}]")
    return out.numpy()

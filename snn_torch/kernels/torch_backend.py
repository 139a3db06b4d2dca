"""Every operation of the table form in plain torch, for any device. The other back ends are subclasses."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int64, Shaped
from torch import Tensor

from snn_torch.functional import colour_table, context, membership, ranges, spaces, table
from snn_torch.functional.firing import find_first_spike, first_crossing, lateness, reduce_assemblies
from snn_torch.functional.limits import Limits, compute_excess_lateness, find_level_limits
from snn_torch.functional.ranges import Scale
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.kernels.interface import (
    PHI_ONE,
    ArrayLabeller,
    Encode,
    ErrorFlag,
    HebbianStatistics,
    MembershipParameters,
    NeighbourhoodTable,
    NonFiniteError,
    SpatialDelays,
)
from snn_torch.shapes import LEVELS, Labels, LevelHistograms, Levels, Margins, Patterns, PerNeuron, PerRestart

_MAX_TEMPORARY_SIZE = 1 << 24  # elements

WinnerFilter = Callable[[Levels, Labels], None]  # writes the winners that an error bound proves, and -1 for other rows


class LatencyReference(NamedTuple):
    """What turns values into each cluster's lateness, apart from the network's own table."""

    scale: Scale
    limits: Limits
    curvature: Float[Tensor, ""]
    tuned_kernel: "Kernel"  # lateness is counted from this neuron's spike
    step_offset: int  # by which its table starts after the network's
    assemblies: Int64[Tensor, "neurons"] | None


class SpatialKernel:
    """The operations of `functional.context` that a back end may override."""

    compute_cell_means = staticmethod(context.compute_cell_means)
    compute_squared_distances = staticmethod(context.compute_squared_distances)
    build_links = staticmethod(context.build_links)
    diffuse_values = staticmethod(context.diffuse_values)
    compute_excitation_delays = staticmethod(context.compute_excitation_delays)
    compute_spatial_delays = staticmethod(context.compute_spatial_delays)

    @classmethod
    def measure_edges(
        cls, levels: Tensor, valid: Tensor | None, axis_count: int, extra_weight: float
    ) -> context.SquaredDistances:
        """Squared distances between adjacent cells of [*grid, features], along the last `axis_count` grid axes."""
        grid = levels.shape[:-1]
        offsets = context.get_neighbour_offsets(grid, axis_count)
        squares = cls.compute_squared_distances(levels.flatten(0, -2), offsets, extra_weight)
        return context.close_invalid_links(squares.view(axis_count, *grid), valid)

    @classmethod
    def pool_adjacent_cells(
        cls, levels: Tensor, valid: Tensor | None, axis_count: int, extra_weight: float, contrast: context.Contrast
    ) -> Levels:
        """`diffuse_values` along links of one hop."""
        links = cls.build_links(cls.measure_edges(levels, valid, axis_count, extra_weight), contrast, 1)
        return cls.diffuse_values(levels.flatten(0, -2), links)


class Kernel:
    """One lookup table. Crossings are in steps from its first step, at which no neuron has fired.

    A table may have fewer than `LEVELS` levels, if no row exceeds them. Only learning uses several restarts.
    """

    spatial: ClassVar[type[SpatialKernel]] = SpatialKernel

    def __init__(self, margins: Margins, restart_count: int = 1) -> None:
        self.margins, self.restart_count = margins.contiguous(), restart_count
        self.neuron_count = margins.shape[3]

    @property
    def _chunk_rows(self) -> int:
        feature_count, _, step_count, _ = self.margins.shape
        return max(1, _MAX_TEMPORARY_SIZE // max(step_count * self.neuron_count, feature_count))

    @classmethod
    def from_histograms(
        cls, histograms: LevelHistograms, responses: table.LevelResponses, restart_count: int = 1
    ) -> Self:
        return cls(table.compute_learnt_margins(histograms, responses), restart_count)

    # From values to levels.

    sort_columns = staticmethod(ranges.sort_columns)

    @staticmethod
    def quantise_values(x: Patterns, scale: Scale) -> Levels:
        if x.is_floating_point():
            _require_finite(x.isfinite().all())
        return ranges.quantise_values(x, scale)

    @staticmethod
    def convert_to_lab(rgb: Shaped[Tensor, "rows 3"], white: float = 255.0) -> Float[Tensor, "rows 3"]:
        if rgb.is_floating_point():
            _require_finite(~rgb.isinf().any())  # an infinity would be clamped to white
        return spaces.convert_to_lab(rgb, white)

    @staticmethod
    def project_spectra(levels: Levels, axes: Float[Tensor, "features components"], centre: Tensor) -> Tensor:
        return spaces.project_spectra(levels, axes).sub_(centre)

    # From levels to labels.

    def compute_crossings(self, levels: Levels) -> PerNeuron:
        """Every neuron's crossing, with lateral inhibition off."""
        chunks = levels.split(self._chunk_rows)
        return torch.cat([first_crossing(table.look_up_margins(chunk, self.margins)) for chunk in chunks])

    def write_winners(self, levels: Levels, out: Labels) -> None:
        """Each row's first neuron, or -1. `out` may be on another device."""
        for chunk, labels in zip(levels.split(self._chunk_rows), out.split(self._chunk_rows), strict=True):
            labels.copy_(find_first_spike(self.compute_crossings(chunk)))

    def find_first_spikes(self, levels: Levels, count: int) -> tuple[Tensor, Tensor]:
        """The `count` earliest crossings of each row, in ascending order, and their neurons."""
        spikes = [self.compute_crossings(chunk).topk(count, largest=False) for chunk in levels.split(self._chunk_rows)]
        crossings, neurons = map(torch.cat, zip(*spikes, strict=True))
        return crossings, neurons

    @staticmethod
    def look_up_cells(levels: Levels, cell_labels: Tensor, out: Labels) -> None:
        """`cell_labels` has an axis for each feature. All have the same size, a power of two that divides `LEVELS`."""
        size = len(cell_labels)
        cells = levels.int() >> (LEVELS // size).bit_length() - 1
        indices = cells.mul_(cells.new_tensor(cell_labels.stride())).sum(1, dtype=torch.int32)
        torch.index_select(cell_labels.flatten(), 0, indices, out=out)

    @staticmethod
    def find_unlabelled_rows(labels: Labels) -> Tensor:
        return (labels < 0).nonzero()[:, 0]

    @staticmethod
    def compute_pool_crossings(points: Tensor, axes: Tensor, centres: Tensor, margins: Tensor) -> Tensor:
        """[neurons, rows], for neurons with their own [neurons, components, columns] `axes`, as in `EllipticalSpace`.

        They share one [components, levels, 2] table, in whose step they must fire. All tensors are float32.
        """
        z = table.multiply_precisely(points, axes.flatten(0, 1).T).sub_(centres.flatten()).view(-1, len(margins))
        levels = (z.div_((z * z).add_(1).sqrt_()).double() + 1).mul_((LEVELS - 1) / 2).add_(0.5).byte()
        return first_crossing(table.look_up_margins(levels, margins[..., None])).view(len(points), -1).T.contiguous()

    def create_ellipse_filter(self, axes: Tensor, centre: Tensor, gains: Tensor) -> WinnerFilter | None:
        """For a table over the `EllipticalSpace` of these tensors, if the back end has such a filter."""
        return None

    def write_labels(self, x: Patterns, scale: Scale, error_flag: ErrorFlag, out: Labels) -> None:
        """`write_winners` of raw values. A non-finite value raises `NonFiniteError` or sets `error_flag`."""
        for chunk, labels in zip(x.split(self._chunk_rows), out.split(self._chunk_rows), strict=True):
            self.write_winners(self.quantise_values(chunk, scale), labels)

    def write_delayed_winners(self, x: Patterns, encode: Encode, delays: SpatialDelays, out: Labels) -> None:
        """`write_winners` of whole image lines with delayed spikes. An override may `encode` only some pixels."""
        out.copy_(find_first_spike(self.compute_crossings(encode(x)) + delays.interpolate_pixels(len(x))))

    @staticmethod
    def look_up_colours(rgb: colour_table.Colours, labels: Tensor, out: Labels) -> None:
        """`labels` has an entry for each of `colour_table.list_colours`."""
        out.copy_(labels.index_select(0, colour_table.index_colours(rgb)))

    def create_array_labeller(self, scale: Scale, dtype: np.dtype, max_out_of_range: float) -> ArrayLabeller | None:
        """`write_labels` for small NumPy arrays, if the back end has such a path. It takes uint8 as levels.

        The function returns None for an array that needs a conversion, an error or a warning.
        """
        return None

    # From levels to memberships. These may overwrite their first argument.

    compute_excess_lateness = staticmethod(compute_excess_lateness)

    @staticmethod
    def subtract_earliest(crossings: PerNeuron, earliest: Float[Tensor, "rows 1"], excess: Tensor | None) -> PerNeuron:
        result = lateness(crossings, earliest)
        return result if excess is None else result.add_(excess)

    @staticmethod
    def add_spatial_delays(lateness: PerNeuron, delays: SpatialDelays, weight: float) -> PerNeuron:
        return lateness.add_(delays.interpolate_pixels(len(lateness))).mul_(weight)

    @staticmethod
    def write_memberships(lateness: PerNeuron, head: MembershipParameters, out: PerNeuron) -> None:
        """`out` is contiguous, and may be on another device."""
        if head.spread is None:
            out.copy_(membership.fuzzy(lateness, head.fuzzifier))
        else:
            out.copy_(membership.possibilistic(lateness, head.spread, head.fuzzifier))

    def compute_lateness(self, levels: Levels, reference: LatencyReference, excess: Tensor | None = None) -> PerNeuron:
        earliest = reference.tuned_kernel.compute_crossings(levels) + reference.step_offset
        crossings = reduce_assemblies(self.compute_crossings(levels), reference.assemblies)
        return self.subtract_earliest(crossings, earliest, excess)

    @classmethod
    def encode_with_excess(cls, x: Patterns, reference: LatencyReference) -> tuple[Levels, Float[Tensor, "rows 1"]]:
        """Levels, and the lateness that the distance beyond their limits adds."""
        levels = cls.quantise_values(x, reference.scale)
        return levels, cls.compute_excess_lateness(x, levels, reference.scale, reference.limits, reference.curvature)

    def write_responses(
        self,
        x: Patterns,
        reference: LatencyReference,
        head: MembershipParameters | None,
        error_flag: ErrorFlag,
        out: PerNeuron,
    ) -> None:
        """The memberships of raw values, or with no `head` their lateness."""
        row_count = get_chunk_rows(x.device, max(self.neuron_count, x.shape[1]))
        for chunk, responses in zip(x.split(row_count), out.split(row_count), strict=True):
            levels, excess = self.encode_with_excess(chunk, reference)
            result = self.compute_lateness(levels, reference, excess)
            if head is None:
                responses.copy_(result)
            else:
                self.write_memberships(result, head, responses)

    # Learning.

    @staticmethod
    def select_seeds(
        levels: Levels,
        pair_lateness: Float[Tensor, "pools levels levels"],
        gain: Float[Tensor, "features"],
        winner_lateness: PerRestart,
        draws: Float[np.ndarray, "restarts seeds trials"],
    ) -> tuple[Int64[Tensor, "restarts seeds"], PerRestart]:
        """Each seed's row, or -1 once no row is late, and the winners' lateness with those seeds.

        `pair_lateness[pool, a, b] * gain[feature]` is a feature's term in the lateness for level b of a neuron that has
        learnt level a. Each of `draws`, in [0, 1), picks a candidate row in proportion to its squared lateness. Squares
        also rank the candidates: a plain sum would split a large class sooner than keep a small, distant one.
        """
        features = torch.arange(len(gain), device=levels.device)
        pair_lateness, seeds = pair_lateness.expand(len(gain), -1, -1), []
        for seed_draws in torch.from_numpy(draws).to(levels.device).unbind(1):
            odds = winner_lateness.square().cumsum(1, dtype=torch.float64)
            totals = odds[:, -1:]
            candidates = torch.searchsorted(odds, seed_draws * totals, right=True).clamp(max=len(levels) - 1)
            terms = pair_lateness[features, levels[candidates].long()] * gain[:, None]
            options = table.look_up_margins(levels, terms.permute(2, 3, 1, 0)).permute(1, 2, 0)
            options = lateness(options, options.new_zeros(())).minimum(winner_lateness[:, None])
            best = options.square().sum(2).argmin(1, keepdim=True)
            seeds.append(candidates.gather(1, best).where(totals > 0, -1))
            winner_lateness = options.take_along_dim(best[..., None], 1)[:, 0]
        return torch.cat(seeds, 1), winner_lateness

    def collect_statistics(self, levels: Levels, neighbourhood: NeighbourhoodTable) -> HebbianStatistics:
        """Let each restart's neurons compete for every row."""
        counts = levels.new_zeros(*self.margins.shape[:2], self.neuron_count, dtype=torch.int64)
        mass, wins = counts.new_zeros(2, self.neuron_count)
        phi_by_bin = torch.nn.functional.pad(neighbourhood.phi, (0, 1))
        first_crossings = []
        for chunk in levels.split(self._chunk_rows):
            crossings = self.compute_crossings(chunk).unflatten(1, (self.restart_count, -1))
            first, winner = crossings.min(2, keepdim=True)
            is_winner = (winner == torch.arange(crossings.shape[2], device=chunk.device)) & (first < torch.inf)
            bins = ((crossings - first) * neighbourhood.bins_per_step[:, None]).nan_to_num(torch.inf)
            phi = torch.where(is_winner, PHI_ONE, phi_by_bin[bins.clamp(max=len(neighbourhood.phi)).long()]).flatten(1)
            for feature_counts, level in zip(counts, chunk.T.long(), strict=True):
                feature_counts.index_add_(0, level, phi)
            mass += phi.abs().sum(0)
            wins += is_winner.flatten(1).sum(0)
            first_crossings.append(first[..., 0].T)
        return HebbianStatistics(counts.permute(2, 0, 1), mass, wins, torch.cat(first_crossings, 1))

    @staticmethod
    def update_histograms(neurons: NeuronHistograms, statistics: HebbianStatistics, keep: float) -> NeuronHistograms:
        """`AveragingRule.update`."""
        mass = torch.add(statistics.mass.float() / PHI_ONE, neurons.mass, alpha=keep)
        rate = torch.where(statistics.mass > 0, mass.reciprocal() / PHI_ONE, 0)[:, None, None]
        retained = 1 - rate * statistics.counts[:, :1].sum(2, keepdim=True)
        return NeuronHistograms(statistics.counts.float().mul_(rate).addcmul_(neurons.histograms, retained), mass)

    @staticmethod
    def sum_lateness(first_crossings: PerRestart, earliest: Float[Tensor, "rows"]) -> Float[Tensor, "2 restarts"]:
        """The float64 sums of the winners' lateness and of its square."""
        result = lateness(first_crossings, earliest)
        return torch.stack([result, result.square()]).sum(2, dtype=torch.float64)

    def compute_mean_margins(self, histograms: LevelHistograms) -> Float[Tensor, "restarts neurons neurons"]:
        """For a table that was built from `histograms`."""
        return table.compute_mean_margins(histograms, self.margins, self.restart_count)

    def find_level_limits(self, histograms: LevelHistograms) -> Limits:
        """For a table that was built from `histograms`."""
        return find_level_limits(histograms, self.margins)

    @staticmethod
    def sum_clusters(
        x: Patterns, distances: PerNeuron, scale: Scale
    ) -> tuple[Float[Tensor, "neurons"], Float[Tensor, "neurons features"]]:
        """The float64 count and sum of the rows that each neuron wins. Clipping keeps outliers from moving a centre."""
        members = membership.crisp(distances).double()
        return members.sum(0), members.T @ ranges.clip_values(x, scale)


def get_chunk_rows(device: torch.device, values_per_row: int) -> int:
    """For an operation of several passes. On a CPU, those are fastest within the cache."""
    return max(1, (1 << 19 if device.type == "cpu" else 1 << 23) // values_per_row)


def _require_finite(is_finite: Tensor) -> None:
    if torch.compiler.is_exporting():  # a traced program cannot branch on values
        torch._assert_async(is_finite, "the input has a NaN or an infinity")
    elif not is_finite:
        raise NonFiniteError

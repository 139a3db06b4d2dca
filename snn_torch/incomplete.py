"""Firing times and lateness of rows with missing values. Complete rows never take this route."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.firing import first_crossing, lateness, reduce_assemblies
from snn_torch.functional.limits import clamp_levels, compute_excess_lateness
from snn_torch.functional.ranges import compute_level_values, quantise_values
from snn_torch.functional.table import look_up_margins
from snn_torch.model import Model
from snn_torch.nn import SpikingNetwork, TableNetwork
from snn_torch.nn.silent_pools import append_silent_level, extend_tuned_margins, mark_silent_levels, replace_missing
from snn_torch.nn.spaces import EllipticalSpace, LinearSpace
from snn_torch.shapes import LEVELS, Patterns, PerNeuron

Completions = Float[Tensor, "candidates rows features"]

_CHUNK_SIZE = 1 << 19  # elements of the largest intermediate tensor
_MAX_CANDIDATES = 4  # centres that complete one row


class SilentTable:
    """The lookup table with one more level, for a silent pool. It needs fields that lie on the raw features."""

    def __init__(self, network: SpikingNetwork, table: TableNetwork) -> None:
        layer, encoder, tuned, margins = network.layer, table.encoder, table.tuned, table.margins
        steps = slice(table.first_step, table.first_step + margins.shape[2])
        baseline = layer.clock.compute_potential(layer.synapse.settings, layer.thresholds.device)[steps, None]
        baseline = (baseline - layer.thresholds) / network.encoder.is_active.sum().clamp(min=1)
        entries = (baseline + network.compute_threshold_shares()[:, None]).to(margins)
        self._table, self.chunk_rows = table, 1 + _CHUNK_SIZE // max(margins[0, 0].numel(), len(margins))
        self._margins = append_silent_level(margins, entries.where(encoder.is_active[:, None, None], margins[:, 0]))
        if tuned is not None:
            self._tuned_margins = extend_tuned_margins(encoder, layer, tuned.margins, int(tuned.first_step))

    def compute_times(self, x: Patterns) -> PerNeuron:
        table = self._table
        return table.step * (table.first_step + self._compute_crossings(self._encode_rows(x)[2]))

    def compute_lateness(self, x: Patterns) -> PerNeuron:
        table, encoder = self._table, self._table.encoder
        if table.tuned is None:
            return self.compute_times(x).square().float()
        values, levels, indices = self._encode_rows(x)
        earliest = table.tuned.first_step + first_crossing(look_up_margins(indices, self._tuned_margins)).double()
        excess = compute_excess_lateness(values, levels, encoder.scale, encoder.limits, table.tuned.curvature)
        return lateness(table.first_step + self._compute_crossings(indices), earliest).float() + excess

    def _encode_rows(self, x: Patterns) -> tuple[Patterns, Tensor, Tensor]:
        """Finite values, their levels, and indices into the table."""
        values, is_missing = replace_missing(x, self._table.encoder)
        levels = self._table.quantise_values(values)
        return values, levels, mark_silent_levels(clamp_levels(levels, self._table.encoder.limits), is_missing)

    def _compute_crossings(self, indices: Tensor) -> PerNeuron:
        crossings = first_crossing(look_up_margins(indices, self._margins))
        return reduce_assemblies(crossings, self._table.assemblies).double()


class _Subspace(NamedTuple):
    """Levels as a centre, plus Gaussian components along `basis`, plus noise as strong as the weakest component."""

    basis: Float[Tensor, "features components"]
    covariance: Float[Tensor, "components components"]

    def predict_levels(
        self, levels: Tensor, is_present: Tensor, centres: Float[Tensor, "rows candidates features"]
    ) -> Float[Tensor, "rows candidates features"]:
        """The conditional means, given the levels at which `is_present` is 1."""
        basis, ridge = self.basis, torch.linalg.eigvalsh(self.covariance)[0] * torch.linalg.inv(self.covariance)
        gram = (is_present @ (basis[:, :, None] * basis[:, None]).flatten(1)).unflatten(1, ridge.shape)
        projections = ((levels[:, None] - centres) * is_present[:, None]) @ basis
        return centres + torch.linalg.solve(gram + ridge, projections.mT).mT @ basis.T


class CompletingNetwork:
    """For pools on components, which mix the features, so that a missing feature has no pool of its own.

    Each cluster proposes the values that it expects, and a cluster fires for the completed row that suits it best.
    `network` may be the dense or the table form of the model's network.
    """

    def __init__(self, model: Model, network: SpikingNetwork | TableNetwork) -> None:
        encoder = network.encoder
        self._network, self._step, self._ranges = network, model.config.synapses.step, encoder.ranges
        self._centres, self._level_values = model.centres.to(encoder.knots), compute_level_values(self._ranges)
        self._is_active, space = self._ranges.slopes[:, 0] > 0, encoder.space
        self._axes: Tensor | None = None  # of each ellipse, if they span all active features
        self._subspace: _Subspace | None = None
        row_size = max(_MAX_CANDIDATES * model.feature_count, model.cluster_count, 128)
        if isinstance(space, EllipticalSpace):
            gains, shape = space.gains.double(), (len(model.network.layer.thresholds), -1)
            axes = (space.axes * gains).unflatten(1, shape).transpose(0, 1)
            if axes.shape[2] == self._is_active.sum():
                self._axes = axes[:, self._is_active]
                self._means = torch.linalg.solve(self._axes.mT, (space.centre * gains).view(shape))
                row_size = axes.numel() // 4
            else:
                basis = torch.linalg.qr(axes[0]).Q
                inverses = torch.linalg.inv(basis.T @ axes)
                self._subspace = _Subspace(basis, (inverses.mT @ inverses).mean(0))
        elif isinstance(space, LinearSpace) and model.neurons is not None:
            histograms, mass = (tensor.to(encoder.knots) for tensor in model.neurons)
            frequencies, values = (
                torch.einsum("j,jil->li", mass / mass.sum(), histograms),
                encoder.compute_level_values(),
            )
            variances = (frequencies * (values - (frequencies * values).sum(0)).square()).sum(0)
            self._subspace = _Subspace(space.axes * space.gains.double(), variances.clamp(min=1).diag())
        self.chunk_rows = 1 + _CHUNK_SIZE // max(row_size, 1)

    def compute_times(self, x: Patterns) -> PerNeuron:
        completions = self.complete_rows(x)
        if self._network.tuned is None:
            return _reduce_candidates(self._network, completions)
        # The tuned neuron's time varies with the completion, so only the lateness is comparable between completions.
        delays = _reduce_candidates(self._network.lateness, completions).double()
        return self._network(completions[0]).amin(1, keepdim=True) + self._step * (delays - delays.amin(1, True))

    def compute_lateness(self, x: Patterns) -> PerNeuron:
        return _reduce_candidates(self._network.lateness, self.complete_rows(x))

    def complete_rows(self, x: Patterns) -> Completions:
        is_missing = x.isnan()
        values = torch.where(is_missing, self._centres[0], x)
        levels = quantise_values(values, self._ranges).double()
        if self._axes is not None:
            return self._complete_from_ellipses(values, levels, is_missing, self._axes)
        centres, is_present = quantise_values(self._centres, self._ranges).double(), (~is_missing).double()
        distances = is_present @ centres.square().T - 2 * (levels * is_present) @ centres.T
        nearest = distances.topk(min(_MAX_CANDIDATES, len(centres)), largest=False).indices
        if self._subspace is None:
            return torch.where(is_missing, self._centres[nearest.T], values)
        expected = self._subspace.predict_levels(levels, is_present, centres[nearest])
        return torch.where(is_missing, _look_up_values(expected, self._level_values), values)

    def _complete_from_ellipses(
        self, values: Patterns, levels: Tensor, is_missing: Tensor, axes: Tensor
    ) -> Completions:
        """Each neuron's conditional mean, which minimises its distance. Rows with one mask share a linear system."""
        is_unknown, norm_matrices = is_missing[:, self._is_active], axes @ axes.mT
        bits = 1 << torch.arange(is_unknown.shape[1], device=values.device)
        keys, mask_indices = (is_unknown * bits).sum(1).unique(return_inverse=True)
        unknown = ((keys[:, None] & bits) > 0).double()[:, None, :, None]
        system = unknown * norm_matrices * unknown.mT + torch.diag_embed(1 - unknown[..., 0])
        regressions = torch.linalg.solve(system, -unknown * norm_matrices * (1 - unknown.mT))
        deviations = levels[:, None, self._is_active] - self._means
        expected = self._means + (regressions[mask_indices] * deviations[:, :, None]).sum(3)
        completions = values.repeat(len(axes), 1, 1)
        expected_values = _look_up_values(expected, self._level_values[:, self._is_active])
        completions[:, :, self._is_active] = expected_values.where(is_unknown, values[:, self._is_active])
        return completions


def _look_up_values(levels: Float[Tensor, "rows candidates features"], level_values: Tensor) -> Completions:
    indices = levels.transpose(0, 1).round().clamp(0, LEVELS - 1).long()
    return level_values.gather(0, indices.flatten(0, 1)).view(indices.shape)


def _reduce_candidates(compute: Callable[[Patterns], PerNeuron], completions: Completions) -> PerNeuron:
    result = compute(completions[0])
    for rows in completions[1:]:
        result = result.minimum(compute(rows))
    return result

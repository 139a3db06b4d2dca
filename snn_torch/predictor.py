"""Inference with a fitted model. It avoids scikit-learn, whose import takes longer than labelling a photo."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from snn_torch.functional.context import replace_non_finite
from snn_torch.functional.firing import find_first_spike
from snn_torch.functional.ranges import compute_out_of_range_fraction, take_rows
from snn_torch.incomplete import CompletingNetwork, SilentTable
from snn_torch.kernels.dispatch import choose_device, estimate_lookup_seconds
from snn_torch.kernels.interface import ArrayLabeller, NonFiniteError
from snn_torch.model import Model
from snn_torch.nn import TableNetwork, spatial_context
from snn_torch.nn.heads import assign_labels, can_reject
from snn_torch.nn.spatial_context import Context
from snn_torch.sampling.arrays import (
    check_finite,
    convert_like,
    convert_to_patterns,
    get_column_names,
    reorder_columns,
)
from snn_torch.sampling.categorical import encode_columns
from snn_torch.sampling.masking import MaskedRows
from snn_torch.settings.checks import warn_caller
from snn_torch.shapes import Labels, Patterns, PerNeuron

_RANGE_CHECK_SIZE = 1 << 13  # values of new data that are compared with the learnt ranges
_MAX_OUT_OF_RANGE_FRACTION = 0.02  # of the rows, without a warning
_CHUNK_SIZE = 1 << 21  # values that are searched for missing ones at once
_CPU = torch.device("cpu")


class OutOfRangeWarning(UserWarning):
    """Rows lie outside the ranges that the model has learnt."""


class SilentWarning(UserWarning):
    """Rows fire no neuron, which only the published rule allows."""


class Predictor:
    """Owns a model's lookup tables on each device. Results are on the device of their input."""

    def __init__(self, model: Model, device: str | torch.device = "auto") -> None:
        self.model, self.device = model, device
        self._tables = {_CPU: TableNetwork(model.network, copy=False)}
        self._array_labellers: dict[np.dtype, ArrayLabeller | None] = {}
        self._incomplete_routes: dict[torch.device, SilentTable | CompletingNetwork] = {}

    @property
    def cpu_table(self) -> TableNetwork:
        return self._tables[_CPU]

    def with_device(self, device: str | torch.device) -> Self:
        """A predictor for another `device` option, which shares the tables."""
        other = copy(self)
        other.device, other._tables = device, self._tables
        return other

    def get_table(self, x: Tensor) -> TableNetwork:
        """The table on the device that is to process `x`."""
        step_count, neuron_count = self.cpu_table.margins.shape[2:]
        cpu_seconds = estimate_lookup_seconds(x.numel() * (step_count - 1), neuron_count)
        device = choose_device(self.device, x.device, cpu_seconds, x.nbytes)
        if device not in self._tables:
            self._tables[device] = deepcopy(self.cpu_table).to(device)
        return self._tables[device]

    def predict_labels(self, x: Patterns) -> Labels:
        labels = self._compute_labels(x)
        self._warn_of_silent_rows(labels, len(x))
        return labels

    def compute_firing_times(self, x: Patterns) -> PerNeuron:
        return self._compute_rows(x, TableNetwork.__call__, lambda route, _, rows: route.compute_times(rows), torch.inf)

    def compute_lateness(self, x: Patterns) -> PerNeuron:
        return self._compute_rows(
            x, TableNetwork.lateness, lambda route, _, rows: route.compute_lateness(rows), torch.inf
        )

    def compute_memberships(self, x: Patterns) -> PerNeuron:
        return self._compute_rows(
            x, TableNetwork.memberships, lambda route, head, rows: head(route.compute_lateness(rows)), 0
        )

    def predict_image(self, image: MaskedRows, context: Context | None) -> Tensor:
        """Labels in the shape of an image or a table, with -1 for invalid rows."""
        table = self.get_table(image.values)
        if context is None:
            labels = self._compute_labels(_replace_invalid_rows(image)).view(image.shape)
        else:
            labels = spatial_context.compute_labels(table, context, image.values, image.valid)
        self._warn_of_silent_rows(image.fill_invalid(labels, -1), image.valid_count)
        return labels

    def compute_image_memberships(self, image: MaskedRows, context: Context | None) -> Tensor:
        """As [*shape, clusters], with 0 for invalid rows."""
        table = self.get_table(image.values)
        if context is None:
            memberships = self.compute_memberships(_replace_invalid_rows(image)).unflatten(0, image.shape)
        else:
            memberships = spatial_context.compute_memberships(table, context, image.values, image.valid)
        return image.fill_invalid(memberships, 0)

    def predict_small_array(self, array: np.ndarray) -> np.ndarray | None:
        """Labels without creating a tensor; or None if the array needs a conversion, an error or a warning."""
        try:
            labeller = self._array_labellers[array.dtype]
        except KeyError:
            labeller = None
            if not (self.model.config.is_published or self.model.config.categories):
                labeller = self.cpu_table.create_array_labeller(array.dtype, _MAX_OUT_OF_RANGE_FRACTION)
            self._array_labellers[array.dtype] = labeller
        return None if labeller is None else labeller(array)

    def apply_to_data(self, method: Callable[[Self, Patterns], Tensor], data: Any) -> Any:
        """Call a method for rows on a user's array, tensor or DataFrame."""
        x = self.convert_data(data)
        try:
            return convert_like(method(self, x), data)
        except NonFiniteError:  # the kernels detect it as they go, which saves a pass over the rows
            check_finite(x, self.model.feature_names or get_column_names(data), allow_nan=True)
            raise

    def convert_data(self, data: Any) -> Patterns:
        """New rows with their columns in the model's order. They may still hold non-finite values."""
        self.check_rows(x := self.encode_data(data))
        return x

    def encode_data(self, data: Any) -> Patterns:
        """`convert_data` without the checks against the model."""
        data = encode_columns(reorder_columns(data, self.model.feature_names), self.model.config.categories)
        return convert_to_patterns(data, finite=False)

    def check_rows(self, x: Patterns, valid: Tensor | None = None) -> None:
        """Refuse a wrong number of features, and warn of valid rows outside the learnt ranges."""
        self.check_feature_count(x.shape[1])
        if x.dtype == torch.uint8 and self.cpu_table.covers_all_bytes:
            return
        row_count = len(x) if valid is None else int(valid.count_nonzero())
        stride = 1 + row_count * x.shape[1] // _RANGE_CHECK_SIZE
        rows = x[::stride] if valid is None else take_rows(x[::stride], valid.flatten()[::stride].nonzero()[:, 0])
        fraction = compute_out_of_range_fraction(rows.cpu(), self.model.network.encoder.ranges)
        if fraction > _MAX_OUT_OF_RANGE_FRACTION:
            if valid is None:  # an infinity is out of range too, but is an error
                check_finite(x, self.model.feature_names, allow_nan=True)
            warn_caller(
                f"{fraction:.0%} of the rows lie outside the range that the model has learnt", OutOfRangeWarning
            )

    def check_feature_count(self, count: int) -> None:
        if count != (expected := self.model.feature_count):
            raise ValueError(f"X has {count} features, but SpikingClusterer is expecting {expected} features as input")

    def __getstate__(self) -> dict[str, Any]:
        """Without compiled functions and tables on a GPU, so that a pickle loads anywhere."""
        return vars(self) | {"_tables": {_CPU: self.cpu_table}, "_array_labellers": {}, "_incomplete_routes": {}}

    def _compute_labels(self, x: Patterns) -> Labels:
        def label_rows(route: SilentTable | CompletingNetwork, head: nn.Module, rows: Patterns) -> Labels:
            if can_reject(head) or isinstance(route, CompletingNetwork):
                return assign_labels(head, route.compute_lateness(rows))
            return find_first_spike(route.compute_times(rows))

        return self._compute_rows(x, TableNetwork.winners, label_rows, -1)

    def _compute_rows(
        self,
        x: Patterns,
        compute_complete: Callable[[TableNetwork, Patterns], Tensor],
        compute_incomplete: Callable[[SilentTable | CompletingNetwork, nn.Module, Patterns], Tensor],
        empty_result: float,
    ) -> Tensor:
        """A row gets `empty_result` if it lacks every feature that the network uses."""
        table = self.get_table(x)
        with suppress(NonFiniteError):  # the kernels detect it as they go, so complete rows need no extra pass
            return compute_complete(table, x)
        device, result = table.margins.device, compute_complete(table, torch.zeros_like(x[:1]))
        if device not in self._incomplete_routes:
            model, has_space = self.model, table.encoder.space is not None
            route = CompletingNetwork(model, table) if has_space else SilentTable(model.network, table)
            self._incomplete_routes[device] = route
        route, result = self._incomplete_routes[device], result.new_empty(len(x), *result.shape[1:])
        # A colour space converts constant bands too.
        is_used = (table.encoder.ranges.slopes[:, 0] > 0).to(x.device) | (self.model.config.colour == "lab")
        is_used, chunk_rows = is_used if is_used.any() else ~is_used, 1 + _CHUNK_SIZE // x.shape[1]
        for rows, out in zip(x.split(chunk_rows), result.split(chunk_rows), strict=True):
            out.copy_(compute_complete(table, rows.nan_to_num(0, torch.inf, -torch.inf)))  # raises for an infinity
            missing_counts = rows.isnan().float() @ is_used.float()
            for indices in missing_counts.nonzero()[:, 0].split(route.chunk_rows) if missing_counts.any() else ():
                out[indices] = compute_incomplete(route, table.head, rows[indices].to(device)).to(out)
            out[missing_counts == is_used.sum()] = empty_result
        return result

    def _warn_of_silent_rows(self, labels: Tensor, row_count: int) -> None:
        may_be_silent = self.model.config.is_published and not can_reject(self.model.network.head)
        if may_be_silent and (silent_count := row_count - int((labels >= 0).sum())):
            warn_caller(
                f"no neuron fires for {silent_count:,} of {row_count:,} rows, which get no cluster", SilentWarning
            )


def _replace_invalid_rows(image: MaskedRows) -> Patterns:
    """Invalid rows become finite. A table's valid rows keep their missing values."""
    if image.is_image or image.valid is None or not image.values.is_floating_point():
        return replace_non_finite(image.rows, image.valid is not None)
    return image.rows.where(image.valid[:, None], 0)

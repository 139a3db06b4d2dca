"""The boundary between users' arrays, tensors and DataFrames and the network's tensors."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_torch.io.columns import match_columns
from snn_torch.shapes import Patterns

_CHUNK_SIZE = 1 << 22  # values
_MAX_MEDIAN_ROWS = 4096


def get_column_names(data: Any) -> list[str] | None:
    """A DataFrame's column names, if all are strings."""
    names = list(getattr(data, "columns", []))
    return names if names and all(isinstance(name, str) for name in names) else None


def reorder_columns(data: Any, expected_names: Sequence[str] | None) -> Any:
    """The columns of a DataFrame that match `expected_names`, in that order. Other data is returned unchanged."""
    names = get_column_names(data)
    if not names or not expected_names or names == expected_names:
        return data
    return data[[names[index] for index in match_columns(names, expected_names)]]


def convert_to_patterns(data: Any, finite: bool = True) -> Patterns:
    """Validate [rows, features], and convert it to a tensor. With `finite`, a NaN or an infinity is an error."""
    names = get_column_names(data)
    if hasattr(data, "iloc") and data.ndim == 2:
        data = _convert_object_columns(data)
    if np.ma.is_masked(data):
        data = np.ma.filled(data if data.dtype.kind == "f" else data.astype(np.float64), np.nan)
    if not isinstance(data, Tensor) and not (type(data) is np.ndarray and data.ndim == 2 and data.size):
        from sklearn.utils import check_array  # slow to import, and plain arrays do not need it

        data = check_array(data, dtype="numeric", ensure_all_finite=False)
    x = convert_to_tensor(data)
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"expected [rows, features] with at least one of each; got shape {list(x.shape)}")
    if finite:
        check_finite(x, names)
    return x


def convert_to_tensor(values: np.ndarray | Tensor) -> Tensor:
    """Shares the caller's memory and keeps its type, where torch can."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biufO":
            raise ValueError(
                f"Complex data not supported, nor text or dates: expected real numbers; got {values.dtype}"
            )
        if values.dtype.kind == "O" or values.itemsize > 8:
            values = values.astype(np.float64)
        if not values.dtype.isnative or any(stride < 0 or stride % values.itemsize for stride in values.strides):
            values = values.astype(values.dtype.newbyteorder("="), order="C")
        values = torch.from_numpy(values) if values.flags.writeable else _share_read_only_array(values)
    if values.is_complex() or values.layout != torch.strided:
        raise ValueError("complex and sparse tensors are not supported")
    return values.detach().view(torch.uint8) if values.dtype == torch.bool else values.detach()


def convert_like(result: Tensor, data: Any) -> Any:
    """A tensor if `data` is one, and otherwise an array."""
    return result if isinstance(data, Tensor) else result.numpy()


def convert_weights(weights: Any, row_count: int) -> np.ndarray | None:
    """Validate `sample_weight`, which may also be one number."""
    if weights is None:
        return None
    values = np.asarray(weights.detach().cpu() if isinstance(weights, Tensor) else weights, np.float64)
    values = np.full(row_count, values) if values.ndim == 0 else values
    if values.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},); got {values.shape}")
    if not (values >= 0).all() or not values.sum() < 1e30:
        raise ValueError("sample_weight must be finite and non-negative, with a sum below 1e30")
    if not values.sum() > 1e-30:
        raise ValueError("sample_weight must have at least one non-zero weight, and a sum above 1e-30")
    return values


def has_missing_values(x: Patterns) -> bool:
    return x.is_floating_point() and not math.isfinite(x.sum()) and bool(x.isnan().any())


def compute_medians(x: Patterns) -> Tensor:
    """Of each column in some evenly spaced rows; 0 if those have no value."""
    return x[:: 1 + len(x) // _MAX_MEDIAN_ROWS].nanmedian(0).values.nan_to_num()


def check_finite(x: Patterns, names: list[str] | None, allow_nan: bool = False) -> bool:
    """Returns whether there is a NaN."""
    if not x.is_floating_point() or math.isfinite(total := float(x.sum())):
        return False
    if allow_nan and math.isfinite(x.nansum()):
        return math.isnan(total)
    chunk_rows = max(1, _CHUNK_SIZE // x.shape[1])
    for index, chunk in enumerate(x.split(chunk_rows)):  # the sum may also have overflowed
        if not (is_finite := ~chunk.isinf() if allow_nan else chunk.isfinite()).all():
            row, column = divmod(int(is_finite.flatten().byte().argmin()), x.shape[1])
            name = repr(names[column]) if names else column
            value = "NaN" if chunk[row, column].isnan() else "infinity"
            raise ValueError(f"column {name} contains {value}, first in row {index * chunk_rows + row}")
    return allow_nan and bool(x.isnan().any())


def _convert_object_columns(frame: Any) -> Any:
    """Columns of Python objects or of text become float64, with NaN for None and for pandas' NA."""
    converted = frame
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biuf":
            continue
        try:
            if dtype.kind != "O":
                raise TypeError
            values = frame.iloc[:, index].astype(object).to_numpy(na_value=np.nan).astype(np.float64)
        except (TypeError, ValueError):
            raise ValueError(
                f"column {frame.columns[index]!r} holds {dtype}, not numbers: leave it out, or list it in categorical"
            ) from None
        converted = frame.copy(deep=False) if converted is frame else converted
        converted.isetitem(index, values)
    return converted


def _share_read_only_array(values: np.ndarray) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # nothing writes to it
        return torch.from_numpy(values)

"""The categorical columns of a user's array, tensor or DataFrame."""

from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_torch.io.categories import Categories, encode_categories, list_categories
from snn_torch.io.columns import match_columns
from snn_torch.sampling.arrays import get_column_names
from snn_torch.sampling.dask_arrays import is_dask_array
from snn_torch.settings.checks import check_count


def find_categories(data: Any, selected: Any) -> Categories:
    """Of the `selected` column names or indices, and of the columns with pandas' categorical type."""
    dtypes = getattr(data, "dtypes", ()) if hasattr(data, "iloc") and data.ndim == 2 else ()
    indices = {index for index, dtype in enumerate(dtypes) if dtype.name == "category"}
    if selected is None and not indices:
        return {}
    data, names = _convert_to_table(data), get_column_names(data)
    if selected is not None and (isinstance(selected, str) or not isinstance(selected, Iterable)):
        raise ValueError(f"categorical must be a list of column names or indices; got {selected!r}")
    for column in () if selected is None else selected:
        if isinstance(column, str) and names:
            indices.update(match_columns(names, [column]))
        elif isinstance(column, Integral) and not isinstance(column, bool):
            check_count("a column's index in categorical", column, 0, data.shape[1] - 1)
            indices.add(int(column))
        else:
            raise ValueError(f"categorical must list column indices, or a DataFrame's column names; got {column!r}")
    return {
        index: list_categories(_factorise_column(data, index)[0], names[index] if names else index)
        for index in sorted(indices)
    }


def encode_columns(data: Any, categories: Categories) -> Any:
    """A copy of `data` with codes in the categorical columns. It keeps a DataFrame's names and a tensor's device."""
    if not categories:
        return data
    data = _convert_to_table(data)
    if data.shape[1] <= max(categories):
        raise ValueError(f"X has {data.shape[1]} features, but feature {max(categories)} is categorical")
    if is_dask_array(data):
        encode_block = partial(encode_columns, categories=categories)
        return data.rechunk({1: -1}).map_blocks(encode_block, meta=np.empty((0, 0)))
    if isinstance(data, Tensor):
        return torch.from_numpy(encode_columns(data.detach().cpu().numpy(), categories)).to(data.device)
    encoded: Any = data.copy(deep=False) if hasattr(data, "iloc") else np.empty(data.shape)
    for index, texts in categories.items():
        values, value_indices = _factorise_column(data, index)
        codes = np.append(encode_categories(values, texts), np.nan)[value_indices]
        if hasattr(data, "iloc"):
            encoded.isetitem(index, codes)
        else:
            encoded[:, index] = codes
    if not hasattr(data, "iloc"):
        numeric = [index for index in range(data.shape[1]) if index not in categories]
        encoded[:, numeric] = np.ma.filled(data[:, numeric].astype(np.float64), np.nan)
    return encoded


def _convert_to_table(data: Any) -> Any:
    if not (hasattr(data, "iloc") or is_dask_array(data) or isinstance(data, Tensor | np.ndarray)):
        data = np.array(data, object)
    if data.ndim != 2:
        raise ValueError(f"expected [rows, features]; got shape {list(data.shape)}")
    return data


def _factorise_column(data: Any, index: int) -> tuple[list[Any], Any]:
    """A column's values, with few repeats, and each row's index among them; -1 may stand for a missing value."""
    if hasattr(data, "iloc"):
        indices, values = data.iloc[:, index].factorize()
        return list(values), indices
    column = data[:, index]
    if is_dask_array(column):
        return np.asarray(np.unique(column)).tolist(), None
    column = column.detach().cpu().numpy() if isinstance(column, Tensor) else column
    if column.dtype.kind == "O" or np.ma.is_masked(column):
        return column.tolist(), slice(-1)
    values, indices = np.unique(column, return_inverse=True)
    return list(values), indices

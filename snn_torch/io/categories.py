"""A categorical column as codes: the index of each cell's text among the column's categories."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Categories = dict[int, list[str]]  # by feature index

MAX_CATEGORIES = 256  # one level each

_INTEGRAL_DECIMAL = re.compile(r"(-?\d+)\.0*")


def format_category(value: Any) -> str:
    """The same text from every source: 3, 3.0 and "3" are one category. A missing value gives an empty string."""
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
        return ""
    text = str(value).strip()
    if match := _INTEGRAL_DECIMAL.fullmatch(text):
        return match[1]
    return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text


def list_categories(values: Iterable[Any], name: str | int) -> list[str]:
    """The distinct categories of the column `name`, sorted, with integers in numeric order."""
    categories = set(map(format_category, set(values))) - {""}
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(f"column {name!r} has more than the limit of {MAX_CATEGORIES} categories: leave it out")
    if not categories:
        raise ValueError(f"column {name!r} has no value: leave it out")
    return sorted(categories, key=lambda text: (len(text) if text.isdecimal() else np.inf, text))


def encode_categories(values: Sequence[Any], categories: Sequence[str]) -> NDArray[np.float64]:
    """NaN for a missing value, and for one that is not in `categories`."""
    codes_by_text = {text: code for code, text in enumerate(categories)}
    codes = {value: codes_by_text.get(format_category(value), np.nan) for value in set(values)}
    return np.fromiter(map(codes.__getitem__, values), np.float64, len(values))

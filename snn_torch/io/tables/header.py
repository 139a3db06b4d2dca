"""Distinguishes a header of numbers, such as years or wavelengths, from a first row of data."""

import re
from collections.abc import Callable
from itertools import zip_longest

import numpy as np

from snn_torch.io.contents import Array, Cells
from snn_torch.io.tables.numbers import is_missing, is_number, is_word, parse_column

_COLUMN_NAME = re.compile(
    r"(.*[\W_])?(id|name|label|class|sample|specimen|subject|patient|gene|species|spectrum|wavelength|wavenumber"
    r"|country|region|area|site|station|item|product|category|group|year|month|date|time|land|pays|país|jahr)s?"
    r"|state|city|town|district|county|store|company",
    re.IGNORECASE,
)
_DECIMALS = re.compile(r"[.,](\d*)\D*$")
_MIN_BODY_ROWS = 5  # with fewer, any row can look unusual
_MIN_LONG_SEQUENCE = 7  # random values are ordered with a probability below 1 in 2,500


def is_numeric_header(first_row: list[str], body: Cells) -> bool:
    """True for two indicators of a header and False for none. One is ambiguous, and raises ValueError."""
    columns = [list(column) for column in zip_longest(first_row, *body, fillvalue="")]
    numeric_columns = [column for column in columns if is_number(column[0])]
    has_name = any(map(_starts_with_name, columns))
    if len(numeric_columns) < (1 if has_name else 2):
        return False
    values = np.column_stack([parse_column(column, ".") for column in numeric_columns])
    if not body:
        return _are_years(values[0]) or (has_name and _is_ordered(values[0]))
    has_statistics = len(body) >= _MIN_BODY_ROWS
    is_outlier = has_statistics and len(set(values[0])) == len(values[0]) and all(map(_starts_with_outlier, values.T))
    indicator_count = has_name + is_outlier
    if _is_ordered(values[0]):
        has_other_format = has_statistics and all(map(_starts_with_other_format, numeric_columns))
        is_only_integer_row = _are_integers(values[0]) and not any(map(_are_integers, values[1:]))
        is_integer_sequence = is_only_integer_row and _is_sequence(values[0])
        indicator_count += has_other_format or is_integer_sequence
        indicator_count += _holds_only_for_first(_is_sequence, values) or is_integer_sequence
        indicator_count += 2 * _holds_only_for_first(_are_years, values)
        indicator_count += indicator_count > 0 and not first_row[0].strip()  # an index has no name
    if indicator_count == 1 and values[0].tolist() != [0, 1]:  # pandas' default names, but common as data
        cells = ", ".join(first_row[:4])
        raise ValueError(f"the first row ({cells}) may be column names or data: add header=true or header=false")
    return indicator_count > 1


def is_year_header(row: list[str], body: Cells, title: list[str]) -> bool:
    """Whether `row` is a column name and years. It takes precedence over a `title` that resembles a header."""
    years = parse_column(list(filter(is_number, row)), ".")
    first_column = [cells[0] for cells in (row, *body)]
    is_prose = len(title) < len(row) and " " in "".join(title)
    return len(years) > 1 and _are_years(years) and (is_prose or _starts_with_name(first_column))


def _starts_with_name(column: list[str]) -> bool:
    first, others = column[0].strip(), [cell.strip() for cell in column[1:] if not is_missing(cell)]
    if len(column) == 1:
        return bool(_COLUMN_NAME.fullmatch(first))
    if not others or first in others or not is_word(first):
        return False
    if _COLUMN_NAME.fullmatch(first):
        return 2 * sum(bool(_COLUMN_NAME.fullmatch(cell)) for cell in others) < len(others)
    # A word above numbers, dates or codes such as S01.
    return not re.search(r"\d", first) and all(re.search(r"\d", cell) for cell in others)


def _starts_with_outlier(values: Array) -> bool:
    others = values[1:][np.isfinite(values[1:])]
    if not len(others):
        return False
    return bool(values[0] < others.min() - np.ptp(others) or values[0] > others.max() + np.ptp(others))


def _starts_with_other_format(column: list[str]) -> bool:
    """Whether the first number has unusually few decimals, or is the only one with any."""
    counts = [len(match[1]) if (match := _DECIMALS.search(cell)) else 0 for cell in column if is_number(cell)]
    first, *others = counts
    return 20 * sum(count <= first for count in others) < len(others) or (first > 0 and not any(others))


def _holds_only_for_first(predicate: Callable[[Array], bool], rows: Array) -> bool:
    return predicate(rows[0]) and 4 * sum(map(predicate, rows[1:])) < len(rows[1:])


def _is_ordered(row: Array) -> bool:
    steps = np.diff(row)
    return bool((steps > 0).all() or (steps < 0).all())


def _is_sequence(row: Array) -> bool:
    if len(row) < 3:
        return row.tolist() == [0, 1]
    steps = np.diff(row)
    return _is_ordered(row) and (len(row) >= _MIN_LONG_SEQUENCE or np.allclose(steps, steps[0]))


def _are_years(row: Array) -> bool:
    return _is_ordered(row) and _are_integers(row) and bool(((row >= 1900) & (row <= 2100)).all())


def _are_integers(row: Array) -> bool:
    return bool((row == np.round(row)).all())

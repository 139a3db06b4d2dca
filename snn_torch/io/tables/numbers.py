"""Numbers as spreadsheets format them: decimal commas, grouped thousands, currency and per cent."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from snn_torch.io.contents import Array

_MISSING = frozenset(["", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "inf", "-inf", "infinity", "-infinity"])
# U+0402 has the byte of the Windows-1252 euro sign in Windows-1251, which chardet may report for a file without words.
_TO_ASCII = str.maketrans("\u2212\u2013\u2019", "--'", "$€£¥₹₽₩₺%\u0402")
# The integer part is grouped as 1,234,567, as 12,34,567, or not at all.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)"
        rf"(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+{indian_groups}|\d*)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, group, indian_groups in [(".", ",", r"|[1-9]\d?(?:,\d\d)+,\d{3}"), (",", ".", "")]
}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def parse_by_mark(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    text = unicodedata.normalize("NFKC", cell).translate(_TO_ASCII).strip()
    if text.endswith("-") or (text.startswith("(") and text.endswith(")")):  # accounting notation for negatives
        text = "-" + text[:-1].removeprefix("(").strip()
    divisor = 100 if "%" in cell else 1
    marks = [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
    return {mark: float(text.translate(_TO_PYTHON[mark])) / divisor for mark in marks}


def is_number(cell: str) -> bool:
    return math.isfinite(parse_cell(cell, "."))


def is_missing(cell: str) -> bool:
    return cell.strip().casefold() in _MISSING


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def has_point_or_comma(text: str) -> bool:
    return "." in text or "," in text


def find_decimal_mark(cells: Sequence[str]) -> str | None:
    """The mark of most cells that are a number under only one mark; None for a tie."""
    parsed = map(parse_by_mark, filter(has_point_or_comma, cells))
    counts = Counter(mark for values in parsed if len(values) == 1 for mark in values)
    if counts["."] == counts[","]:
        return None
    return max(counts, key=counts.__getitem__)


def find_ambiguous_cell(cells: Sequence[str], table_mark: str | None, separator: str) -> str | None:
    """A cell like 1.020 that neither its column nor `table_mark` resolves into decimals or thousands."""
    ambiguous, integers = None, set[float]()
    for cell in cells:
        values = parse_by_mark(cell)
        if not has_point_or_comma(cell):
            integers.update(map(abs, values.values()))
        elif len(values) == 1:
            return None
        elif values:
            ambiguous = cell
    if ambiguous is None:
        return None
    if table_mark is None:
        # A column with a fixed number of decimals has no plain integers; one with grouped thousands does.
        is_unresolved = "," in ambiguous or separator == ";" or any(0 < value < 10_000 for value in integers)
    else:
        # Other columns use this mark for decimals, but 950 next to 1.020 contradicts them. 999 is a fill value.
        is_unresolved = table_mark in ambiguous and any(100 <= value < 999 for value in integers)
    return ambiguous if is_unresolved else None


def parse_column(cells: Sequence[str], mark: str) -> Array:
    """A column's values, with NaN for any cell that is not a number."""
    text = "\n".join(cells)
    if not _has_group_separator(text, mark):
        with suppress(ValueError):
            if mark == "," and text.count("\n") == len(cells) - 1:
                plain_cells: Sequence[str] = text.replace(",", ".").split("\n")
            else:
                plain_cells = cells
            if "" in plain_cells:
                plain_cells = [cell or "nan" for cell in plain_cells]
            return np.fromiter(map(float, plain_cells), float)
    return np.array([parse_cell(cell, mark) for cell in cells])


def parse_cell(cell: str, mark: str) -> float:
    """NaN if the cell is not a number. `mark` applies only if both marks make it one."""
    return _parse_short_cell(cell, mark) if len(cell) < 400 else math.nan  # long text must not fill the cache


@lru_cache(1 << 12)
def _parse_short_cell(cell: str, mark: str) -> float:
    if not _has_group_separator(cell, mark):
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            pass
    values = parse_by_mark(cell)
    return values.get(mark, next(iter(values.values()), math.nan))


def _has_group_separator(text: str, mark: str) -> bool:
    """Includes the underscore, because `float` accepts 2024_01."""
    return "_" in text or ("." if mark == "," else ",") in text

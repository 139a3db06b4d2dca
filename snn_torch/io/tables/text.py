"""A table's rows as text, a block at a time."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, compress, islice, repeat
from types import SimpleNamespace
from typing import TextIO

import numpy as np

from snn_torch.io.contents import Array, Cells
from snn_torch.io.tables import numbers
from snn_torch.io.tables.layout import count_filled_cells, parse_rows
from snn_torch.io.tables.totals import is_footnote

BLOCK_BYTES = 1 << 23  # of a table's cells that are read at once

_FORMULA_START = re.compile(r"\s*(?:[=@]|([-+]))")
_INERT_TEXT = re.compile(r"\s*(?:[-+][\d\s.,]*|[-+\s]+)")  # such as "+44 20" or "--"


class Block:
    """Rows of equal width. Blank rows have no values, and are only copied to the output."""

    def __init__(self, cells: Cells, width: int, separator: str) -> None:
        self.width, self.separator = width, separator
        row_texts = list(map(str.strip, map("".join, cells)))
        self.blank_rows = {index: cells[index] for index, text in enumerate(row_texts) if not text}
        self._rows = [row if len(row) == width else (row + [""] * width)[:width] for row in compress(cells, row_texts)]

    def __len__(self) -> int:
        return len(self._rows)

    def get_rows(self, selection: slice) -> Cells:
        return self._rows[selection]

    def get_column(self, index: int) -> list[str]:
        return [row[index] for row in self._rows]

    def parse_values(self, indices: list[int], mark: str) -> Array:
        return np.column_stack([numbers.parse_column(self.get_column(index), mark) for index in indices])

    def format_lines(self) -> list[str]:
        return format_rows(self.get_rows(slice(None)), self.separator)


class PlainBlock(Block):
    """Lines with nothing to unquote. They are split all at once, and written back unchanged."""

    def __init__(self, lines: list[str], width: int, separator: str) -> None:
        self.width, self.separator, self.blank_rows, self._lines = width, separator, {}, lines

    def __len__(self) -> int:
        return len(self._lines)

    def get_rows(self, selection: slice) -> Cells:
        return [line.split(self.separator) for line in self._lines[selection]]

    def get_column(self, index: int) -> list[str]:
        return self._cells[index :: self.width]

    def parse_values(self, indices: list[int], mark: str) -> Array:
        if mark == ".":
            with suppress(ValueError):  # NumPy's parser is twice as fast, but accepts only plain numbers
                return np.loadtxt(self._lines, delimiter=self.separator, usecols=indices, comments=None, ndmin=2)
        return super().parse_values(indices, mark)

    def format_lines(self) -> list[str]:
        return super().format_lines() if _may_hold_formula("\n".join(self._lines), self.separator) else self._lines

    @cached_property
    def _cells(self) -> list[str]:
        return self.separator.join(self._lines).split(self.separator)


def read_blocks(file: TextIO, separator: str, start_index: int, width: int, max_rows: int) -> Iterator[Block]:
    """The rows from `start_index` on, in blocks of up to about `max_rows` rows or `BLOCK_BYTES` characters."""
    row_count = sum(1 for _ in islice(parse_rows(file, separator), start_index))
    while text := _read_text(file, max_rows):
        if "\0" in text:
            raise ValueError("damaged, or not a text file")
        plain_lines = _split_plain_lines(text, separator, width)
        if plain_lines and max(map(len, plain_lines)) <= csv.field_size_limit():  # `parse_rows` enforces the limit
            row_count += len(plain_lines)
            yield PlainBlock(plain_lines, width, separator)
            continue
        lines = io.StringIO(text, newline="").readlines()
        cells = list(parse_rows(chain(lines, file), separator, len(lines), row_count))  # a cell may continue in `file`
        for index, row in enumerate(cells):
            if len(row) > width and count_filled_cells(row[width:]):
                cells[index] = _join_footnote(row, separator, row_count + index + 1, width)
        row_count += len(cells)
        yield Block(cells, width, separator)


def _read_text(file: TextIO, max_rows: int) -> str:
    """Whole lines, up to about `max_rows` lines or `BLOCK_BYTES` characters."""
    pieces, line_count, size = [], 0, 0
    # A line has at least one character, so no piece exceeds `max_rows`.
    while line_count < max_rows and size < BLOCK_BYTES and (piece := file.read(min(max_rows - line_count, 1 << 16))):
        pieces.append(piece)
        line_count += piece.count("\n") or piece.count("\r")
        size += len(piece)
    return "".join([*pieces, file.readline()])


def _join_footnote(row: list[str], separator: str, row_number: int, width: int) -> list[str]:
    """Only prose may have more cells than the table has columns."""
    if is_footnote(row) or not any(map(numbers.is_number, row)):
        return [separator.join(row)]
    raise ValueError(f"row {row_number} has {len(row)} cells, but the table has {width} columns")


def _split_plain_lines(text: str, separator: str, width: int) -> list[str] | None:
    """The lines without redundant quotes, if that leaves only full rows of unquoted cells."""
    if separator == " ":
        return None
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    text = "\n" + text.removesuffix("\n") + "\n"
    if '"' in text:
        pieces = text.split('"')
        quoted_text, flat_text = "".join(pieces[1::2]), text.replace("\n", separator)
        # With no cell boundary between a pair of quotes, each quote must be at one.
        at_boundaries = flat_text.count(f'{separator}"') == flat_text.count(f'"{separator}') == len(pieces) // 2
        if separator in quoted_text or "\n" in quoted_text or not at_boundaries:
            return None
        text = "".join(pieces)
    lines = text[1:-1].split("\n")
    are_full = set(map(str.count, lines, repeat(separator))) == {width - 1}
    return lines if are_full and not re.search(rf"\n(?:[^\S\n]|{re.escape(separator)})*\n", text) else None


def format_rows(rows: Cells, separator: str) -> list[str]:
    """Lines, quoted where needed. An apostrophe stops a spreadsheet from evaluating a cell as a formula."""
    if _may_hold_formula("\n".join(chain.from_iterable(rows)), "\n"):
        rows = [["'" + cell if _is_formula(cell) else cell for cell in row] for row in rows]
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append), delimiter=separator).writerows(rows)
    return [line[:-2] for line in lines]


def _is_formula(cell: str) -> bool:
    if not (match := _FORMULA_START.match(cell)):
        return False
    return not match[1] or (numbers.is_word(cell) and not _INERT_TEXT.fullmatch(cell))


def _may_hold_formula(text: str, separator: str) -> bool:
    """A fast filter for `_is_formula`: whether a cell starts with a sign and is not a plain number."""
    boundary = re.escape(separator)
    number = r"[\d.]*+" if separator == "," else r"[\d.,]*+"
    for sign in "=@+-":
        pattern = rf"\{sign}(?<![^{boundary}\s].)"
        if sign in "+-":
            pattern += rf"(?!{number}(?:[{boundary}\n]|[eE][-+]?\d+[{boundary}\n]|\Z))"
        if sign in text and re.search(pattern, text):
            return True
    return False

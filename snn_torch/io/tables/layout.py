"""Infers the separator, the header row and the first data row of a text file."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from snn_torch.io.contents import Cells
from snn_torch.io.tables.header import is_numeric_header, is_year_header
from snn_torch.io.tables.numbers import is_number, is_word
from snn_torch.io.tables.totals import is_footnote, is_total_label

# The part of a file from which its layout is inferred.
SAMPLE_ROWS = 200
_SAMPLE_COLUMNS = 500


class Layout(NamedTuple):
    separator: str
    header_index: int | None  # of a row in the file, from 0
    start_index: int
    width: int


def parse_rows(
    lines: Iterable[str], separator: str, line_count: int | None = None, line_offset: int = 0
) -> Iterator[list[str]]:
    """Rows of unconverted cells. With `line_count`, quoting is strict, and the row with that line is the last.

    Otherwise invalid quoting is accepted, because a wrong separator causes it.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator == " ", strict=line_count is not None)
    first_line = 1
    try:
        for row in reader:
            yield row
            if line_count is not None and reader.line_num >= line_count:
                return
            first_line = reader.line_num + 1
    except csv.Error as error:
        message = f"{error}; check the quotes"
        if "field limit" in message:
            message = f"a cell is longer than the limit of {csv.field_size_limit():,} characters"
            message += ", or a quote is not closed" if reader.line_num > first_line else ""
        raise ValueError(f"line {line_offset + first_line}: {message}") from error


def split_rows(text: str, separator: str, row_count: int) -> Iterator[list[str]]:
    return islice(parse_rows(io.StringIO(text, newline=""), separator), row_count)


def count_filled_cells(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def find_layout(text: str, separator: str | None, has_header: bool | None, has_categories: bool = False) -> Layout:
    """With `has_categories`, a table needs no column of numbers. Its first row is then the header."""
    # Commas and spaces come last, because they also occur inside numbers and names.
    separators = [separator] if separator else [char for char in "\t;|, " if char in text or char == ";"]
    last_error = ValueError("found no column of numbers" if text.strip() else "the file is empty")
    candidates = []
    for candidate_separator in separators:
        rows: Cells = []
        try:
            rows.extend(split_rows(text, candidate_separator, SAMPLE_ROWS))
        except ValueError as error:
            if rows and len(rows[-1]) > 1:
                raise
            last_error = error  # with a wrong separator, a long line is one long cell
        if layout := _infer_layout(rows, candidate_separator, has_header):
            candidates.append((layout, rows))
    if not candidates and has_categories and text.strip():
        widths = {char: len(next(split_rows(text, char, 1))) for char in separators if char != " " or separator}
        separator = max(widths, key=widths.__getitem__)
        return Layout(separator, None if has_header is False else 0, int(has_header is not False), widths[separator])
    if not candidates:
        raise last_error
    layout, rows = max(candidates, key=lambda candidate: _rank_layout(*candidate))
    return _detect_numeric_header(layout, rows, has_header)


def find_sheet_layout(rows: Cells, has_header: bool | None) -> Layout | None:
    """For rows that are already split into cells. None if they have no column of numbers."""
    layout = _infer_layout(rows, ",", has_header)
    return layout and _detect_numeric_header(layout, rows, has_header)


def _detect_numeric_header(layout: Layout, rows: Cells, has_header: bool | None) -> Layout:
    if has_header is None and layout.header_index is None:
        first_row, *body = [row[:_SAMPLE_COLUMNS] for row in rows[layout.start_index :] if count_filled_cells(row)]
        if is_numeric_header(first_row, [row for row in body if not is_footnote(row) and not is_total_label(row[0])]):
            return layout._replace(header_index=layout.start_index, start_index=layout.start_index + 1)
    return layout


def _rank_layout(layout: Layout, rows: Cells) -> tuple[bool, bool]:
    has_columns = layout.width > 1
    if layout.header_index is None:
        return has_columns and layout.start_index == 0 and layout.separator in "\t;", has_columns
    # As one column, "x,y" above "1,5" would be a decimal comma.
    return has_columns or "," not in rows[layout.header_index][0], has_columns


def _infer_layout(full_rows: Cells, separator: str, has_header: bool | None) -> Layout | None:
    rows = [row[:_SAMPLE_COLUMNS] for row in full_rows]
    indices = [index for index, row in enumerate(rows) if count_filled_cells(row)]
    while indices and _is_footer(rows[indices[-1]]):
        indices.pop()
    body_indices = indices[len(indices) // 2 :]  # below any title
    body = [rows[index] for index in body_indices]
    number_counts = Counter(column for row in body for column, cell in enumerate(row) if is_number(cell))
    numeric_columns = [column for column, count in number_counts.items() if 2 * count >= len(body)]
    if not numeric_columns:
        return None
    width = Counter(len(full_rows[index]) for index in body_indices).most_common(1)[0][0]
    max_filled_count = max(map(count_filled_cells, body))

    def is_data(row: list[str]) -> bool:
        cells = [row[column] for column in numeric_columns if column < len(row)]
        return 2 * sum(map(is_number, cells)) > len(numeric_columns) + sum(map(is_word, cells))

    def is_incomplete_data(index: int) -> bool:
        cells = (
            [rows[index][column] for column in numeric_columns]
            if len(full_rows[index]) == width > max(numeric_columns)
            else []
        )
        return any(map(is_number, cells)) and not any(map(is_word, rows[index]))

    def may_be_header(row: list[str]) -> bool:
        """A title fills few cells. The first name may be missing, as that of an index is."""
        return any(map(is_word, row)) and 2 * (count_filled_cells(row[1:]) + 1) > max_filled_count and not is_data(row)

    def rank_header(index: int) -> tuple[int, int]:
        """Names come before units; but in a narrow table, a title resembles a header and precedes it."""
        return sum(map(is_word, rows[index])), index if max_filled_count < 3 else -index

    # A total may precede the header.
    data_indices = (index for index in indices if is_data(rows[index]) and not is_total_label(rows[index][0]))
    start = next(data_indices, indices[-1])
    header_indices = [index for index in indices if index < start and may_be_header(rows[index])]
    while not header_indices and start and is_incomplete_data(start - 1):
        start -= 1
    if has_header is False:
        return Layout(separator, None, start, width)
    if header_indices:
        header_index = max(header_indices, key=rank_header)
        if is_year_header(rows[start], [rows[index] for index in indices if index > start], rows[header_index]):
            header_index = start
        return Layout(separator, header_index, header_index + 1, width)
    return Layout(separator, start, start + 1, width) if has_header else Layout(separator, None, start, width)


def _is_footer(row: list[str]) -> bool:
    return is_footnote(row) or not any(map(is_number, row))

"""Excel workbooks. Numbers keep their stored values, whatever their display format, and formulas are not evaluated."""

import datetime
import zipfile
from collections.abc import Iterator
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io.checks import InvalidInputError, check_bytes, import_extra, wrap_decoder_errors
from snn_torch.io.contents import Array, Cells, ReadOptions
from snn_torch.io.raster import format_names
from snn_torch.io.tables import numbers
from snn_torch.io.tables.inference import scan_table
from snn_torch.io.tables.layout import SAMPLE_ROWS, Layout, find_sheet_layout
from snn_torch.io.tables.source import StoredTable, TableSource, check_decimal_mark
from snn_torch.io.tables.text import Block

_FORMAT_NAME = "an Excel workbook"


class SheetBlock(Block):
    """Typed cells, which become text only where text is needed."""

    def __init__(self, rows: list[list[Any]], width: int, separator: str, mark: str) -> None:
        self.width, self.separator, self._mark, self._typed_rows = width, separator, mark, rows
        candidates = [index for index, row in enumerate(rows) if type(row[0]) is str]
        self.blank_rows = {index: [""] * width for index in candidates if all(map(_is_blank, rows[index]))}
        if self.blank_rows:
            self._typed_rows = [row for index, row in enumerate(rows) if index not in self.blank_rows]

    def __len__(self) -> int:
        return len(self._typed_rows)

    def get_rows(self, selection: slice) -> Cells:
        return [_format_cells(row, self._mark) for row in self._typed_rows[selection]]

    def get_column(self, index: int) -> list[str]:
        return _format_cells([row[index] for row in self._typed_rows], self._mark)

    def parse_values(self, indices: list[int], mark: str) -> Array:
        values = np.empty((len(self), len(indices)))
        for position, index in enumerate(indices):
            cells = [row[index] for row in self._typed_rows]
            is_numeric = set(map(type, cells)) <= {float, int}
            values[:, position] = cells if is_numeric else numbers.parse_column(_format_cells(cells, self._mark), mark)
        return values


def _is_blank(cell: Any) -> bool:
    return type(cell) is str and not cell.strip()


def _format_cells(cells: list[Any], mark: str) -> list[str]:
    return [cell if type(cell) is str else _format_cell(cell, mark) for cell in cells]


def _format_cell(cell: Any, mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", mark)
    if isinstance(cell, bool):
        return str(cell).upper()
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime.datetime) else str(cell)


def read_workbook(path: Path, options: ReadOptions) -> TableSource:
    calamine = import_extra("python_calamine", "excel")
    with wrap_decoder_errors(_FORMAT_NAME), path.open("rb") as file:
        if file.read(4) == b"\xd0\xcf\x11\xe0":
            raise InvalidInputError("it is protected by a password, or is an .xls file: save it as a plain .xlsx")
        check_bytes(sum(item.file_size for item in zipfile.ZipFile(file).infolist()), "its XML", "save it as CSV")
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            sheet, layout, notes = _choose_sheet(workbook, options, calamine.SheetVisibleEnum.Visible)
    _, header_index, start_index, width = layout
    top_rows = list(islice(sheet.iter_rows(), start_index + SAMPLE_ROWS))
    mark = options.decimal or numbers.find_decimal_mark(
        [cell for row in top_rows[start_index:] for cell in row if type(cell) is str]
    )
    rows = [_format_cells(row, mark or ".") for row in top_rows[:start_index]]
    header = [f"column {index + 1}" for index in range(width)] if header_index is None else rows[header_index]
    separator = ";" if mark == "," else ","

    def read_blocks(max_rows: int) -> Iterator[Block]:
        for batch in batched(islice(sheet.iter_rows(), start_index, None), max_rows):
            yield SheetBlock(list(batch), width, separator, mark or ".")

    title = rows[: start_index if header_index is None else header_index]
    # With a byte order mark, Excel opens the labelled CSV file as UTF-8.
    stored = StoredTable(title, header, header_index is not None, read_blocks, separator, "utf-8-sig")
    source = scan_table(stored, options._replace(decimal=mark or "."))
    if options.decimal is None:  # only numbers that are stored as text can be ambiguous
        for index in source.feature_indices:
            cells = [row[index] for row in top_rows[start_index:] if type(row[index]) is str]
            check_decimal_mark(header[index].strip(), cells, mark, separator)
    source.notes = notes + source.notes
    return source


def _load_sheet(workbook: Any, name: str) -> Any:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    except Exception as error:
        if "Cell limit" not in str(error):
            raise
        raise InvalidInputError(
            f"sheet {name!r} spans too many cells ({error}): delete any stray distant cell"
        ) from error


def _choose_sheet(workbook: Any, options: ReadOptions, visible: Any) -> tuple[Any, Layout, list[str]]:
    """The sheet that `series` names or numbers, or else the visible one with the most cells and a column of numbers."""
    names = workbook.sheet_names
    candidates = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
    if options.series:
        by_key = {str(number): name for number, name in enumerate(names, 1)} | {name.casefold(): name for name in names}
        if options.series.casefold() not in by_key:
            raise InvalidInputError(f"it has no sheet {options.series!r}; the sheets are {format_names(names)}")
        candidates = [by_key[options.series.casefold()]]
    sheets = [_load_sheet(workbook, name) for name in candidates]
    for sheet in sorted(sheets, key=lambda sheet: -sheet.height * sheet.width):
        rows = [_format_cells(row, ".") for row in islice(sheet.iter_rows(), SAMPLE_ROWS if sheet.height else 0)]
        try:
            layout = find_sheet_layout(rows, options.header)
        except ValueError as error:
            raise InvalidInputError(str(error)) from error
        if layout:
            note = f"sheet used: {sheet.name}; to read another of {format_names(names)}, add series=NAME"
            return sheet, layout, [note] if len(names) > 1 else []
    raise InvalidInputError("found no column of numbers")

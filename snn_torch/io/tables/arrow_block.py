"""A block of Arrow columns. As text, cells use the notation of the libraries that write them."""

import json
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np

from snn_torch.io.contents import Array, Cells
from snn_torch.io.tables import numbers
from snn_torch.io.tables.text import Block, format_rows

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_WEEKDAYS = ["THU", "FRI", "SAT", "SUN", "MON", "TUE", "WED"]  # from 1970-01-01, which is in week 1
_PERIOD_UNITS = {"A": "Y", "H": "h", "min": "m", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # to NumPy's


class ArrowBlock(Block):
    """A row of nulls is a row like any other."""

    def __init__(self, table: Any) -> None:
        self.width, self.separator, self.blank_rows, self.table = table.num_columns, ",", {}, table

    def __len__(self) -> int:
        return self.table.num_rows

    def get_rows(self, selection: slice) -> Cells:
        if not range(len(self))[selection]:
            return []
        block = ArrowBlock(self.table[selection])
        return list(map(list, zip(*map(block.get_column, range(self.width)), strict=True)))

    def get_column(self, index: int) -> list[str]:
        return _format_column(self.table.column(index), self.table.field(index))

    def parse_values(self, indices: list[int], mark: str) -> Array:
        return np.column_stack([self._get_values(index, mark) for index in indices])

    def format_lines(self) -> list[str]:
        return list(map(",".join, zip(*map(self._escape_column, range(self.width)), strict=True)))

    def _get_values(self, index: int, mark: str) -> Array:
        """Times, durations and periods are counts of their stored unit."""
        from pyarrow import types

        column, field = self.table.column(index), self.table.field(index)
        if types.is_temporal(field.type) or get_extension(field)[0] == "pandas.period":
            column = column.cast(f"int{field.type.bit_width}")
        elif not is_numeric(field) and not types.is_boolean(field.type):
            return numbers.parse_column(self.get_column(index), mark)
        return column.cast("float64", safe=False).to_numpy()

    def _escape_column(self, index: int) -> list[str]:
        cells = self.get_column(index)
        if is_numeric(self.table.field(index)):
            return cells
        # The CSV writer quotes an empty cell if it is alone in its row.
        return [line if line != '""' else "" for line in format_rows([[cell] for cell in cells], ",")]


def is_numeric(field: Any) -> bool:
    from pyarrow import types

    is_number = types.is_integer(field.type) or types.is_floating(field.type) or types.is_decimal(field.type)
    return is_number and not get_extension(field)[0]


def get_extension(field: Any) -> tuple[str, bytes]:
    """The name and parameters of a field's extension type. pandas' types are registered only if it is imported."""
    if hasattr(field.type, "__arrow_ext_serialize__"):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode())
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _format_column(column: Any, field: Any) -> list[str]:
    """A null becomes an empty cell."""
    import pyarrow as pa
    import pyarrow.compute as pc

    extension, parameters = get_extension(field)
    if extension == "pandas.period":
        return _format_cells(column.cast("int64"), partial(_format_period, json.loads(parameters)["freq"]))
    if extension == "pandas.interval":
        return _format_cells(column, partial(_format_interval, json.loads(parameters)["closed"]))
    if pa.types.is_duration(field.type):
        return _format_cells(column.cast("int64"), partial(_format_duration, _TICKS_PER_SECOND[field.type.unit]))
    if extension:
        return _format_cells(column, str)
    try:
        text = column.cast("string")
    except (NotImplementedError, ValueError):  # lists, structs and bytes that are not UTF-8
        return _format_cells(column, str)
    if pa.types.is_temporal(field.type):
        text = pc.replace_substring_regex(text, r"\.0+($|[-+Z])", r"\1")
    return (text.fill_null("") if text.null_count else text).to_pylist()


def _format_cells(column: Any, format_value: Callable[[Any], str]) -> list[str]:
    return ["" if value is None else format_value(value) for value in column.to_pylist()]


def _format_duration(ticks_per_second: int, ticks: int) -> str:
    seconds, fraction = divmod(abs(ticks), ticks_per_second)
    decimals = "." + str(ticks_per_second + fraction)[1:].rstrip("0") if fraction else ""
    days, seconds = divmod(seconds, 86_400)
    return f"{'-' if ticks < 0 else ''}{days} days {timedelta(seconds=seconds)!s:0>8}{decimals}"


def _format_interval(closed: str, interval: dict[str, Any]) -> str:
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    return f"{opening}{interval['left']}, {interval['right']}{closing}"


def _format_period(frequency: str, ordinal: int) -> str:
    """`ordinal` counts periods from 1970, and `frequency` is pandas' name for their length, such as Q-DEC."""
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "W":
        last_day = np.datetime64(7 * (ordinal - 1) + _WEEKDAYS.index(anchor), "D")
        return f"{last_day - np.timedelta64(6, 'D')}/{last_day}"
    if unit == "B":
        return str(np.busday_offset(np.datetime64("1970-01-01"), ordinal))
    numpy_unit: Any = _PERIOD_UNITS.get(unit, unit)
    return str(np.datetime64(ordinal, numpy_unit)).replace("T", " ") + (":00" if numpy_unit == "h" else "")

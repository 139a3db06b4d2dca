"""A table that is read and written in blocks. Cells are written back unchanged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np

from snn_torch.io.categories import encode_categories
from snn_torch.io.contents import Array, Cells, Contents, Source
from snn_torch.io.tables import csv_output, numbers, parquet_output
from snn_torch.io.tables.text import Block

BLOCK_CELLS = 1 << 19  # read and written at once


class StoredTable(NamedTuple):
    """A table as its file stores it."""

    title: Cells
    header: list[str]
    has_header: bool
    read_row_blocks: Callable[[int], Iterator[Block]]  # takes the maximum number of rows in a block
    separator: str = ","
    encoding: str = "utf-8"
    schema: Any = None  # the Arrow schema of a Parquet file

    def read_blocks(self, added_column_count: int = 0) -> Iterator[Block]:
        return self.read_row_blocks(max(1, BLOCK_CELLS // (len(self.header) + added_column_count)))


@dataclass(kw_only=True)
class TableSource(Source):
    stored: StoredTable
    row_count: int
    feature_indices: list[int]
    label_index: int | None
    decimal_mark: str
    integer_features: list[int]  # indices into `names`: their sampled cells had no mark, so 1.020 is still ambiguous
    summary_rows: Array  # the indices of totals and footnotes
    allows_empty_columns: bool = False  # a fit needs values in each feature, but a fitted model does not
    mask: Array | None = None
    suffix: str = ".csv"  # of the file that `write_results` produces
    cluster_names: Sequence[str] = ()  # if there are any, `write_results` adds them as the last column

    is_image: ClassVar[bool] = False

    def read_parts(self, added_column_count: int = 0) -> Iterator[tuple[Block, Contents]]:
        """In blocks that stay within `BLOCK_CELLS` with `added_column_count` more columns."""
        stop, has_numbers = 0, np.isin(range(len(self.names)), list(self.categories))
        needs_numbers = np.full(len(self.names), not self.allows_empty_columns)
        for block in self.stored.read_blocks(added_column_count):
            start, stop = stop, stop + len(block)
            values = self._parse_features(block)
            has_numbers |= ~np.isnan(values).all(0)
            for index in np.flatnonzero(~has_numbers & ~needs_numbers).tolist():
                needs_numbers[index] = any(map(numbers.is_word, block.get_column(self.feature_indices[index])))
            if stop == self.row_count and (is_invalid := needs_numbers & ~has_numbers).any():
                name = self.names[is_invalid.argmax()]
                raise ValueError(f"column {name!r} holds no numbers: leave it out, or list it in categorical=")
            for index in self.integer_features:
                if (np.floor(values[:, index]) < values[:, index]).any():
                    cells = block.get_column(self.feature_indices[index])
                    check_decimal_mark(self.names[index], cells, self.decimal_mark, self.stored.separator)
            values[self.summary_rows[(start <= self.summary_rows) & (self.summary_rows < stop)] - start] = np.nan
            classes = None
            if self.label_index is not None:
                classes = np.array(list(map(str.strip, block.get_column(self.label_index))), object)
            mask = None if self.mask is None else self.mask[start:stop]
            yield block, self.create_contents(values=values, classes=classes, mask=mask)

    def write_results(self, file: BinaryIO, cluster_count: int, results: Iterable[tuple[Block, Array, Array]]) -> None:
        """`results` holds each block with its cluster numbers and memberships."""
        names = ["cluster", *(f"membership_{number + 1}" for number in range(cluster_count))]
        names += ["cluster_name"] if self.cluster_names else []
        stored, mark = self.stored, self.decimal_mark
        names = _avoid_collisions(names, stored.header)
        if self.suffix == ".csv":
            top_rows, mark = [*stored.title, stored.header + names], "." if stored.separator == "," else mark
            csv_output.write_csv(file, top_rows, results, stored.separator, stored.encoding, mark, self.cluster_names)
        else:
            schema = stored.schema
            if schema is None:
                schema = parquet_output.infer_schema(stored.header, stored.read_blocks(), self._numeric_indices, mark)
            parquet_output.write_parquet(file, schema, names, results, mark, self.cluster_names)

    @property
    def _numeric_indices(self) -> list[int]:
        return [index for feature, index in enumerate(self.feature_indices) if feature not in self.categories]

    def _parse_features(self, block: Block) -> Array:
        if not self.categories:
            return block.parse_values(self.feature_indices, self.decimal_mark)
        values = np.empty((len(block), len(self.names)))
        if numeric_indices := self._numeric_indices:
            is_numeric = ~np.isin(range(len(self.names)), list(self.categories))
            values[:, is_numeric] = block.parse_values(numeric_indices, self.decimal_mark)
        for feature, categories in self.categories.items():
            values[:, feature] = encode_categories(block.get_column(self.feature_indices[feature]), categories)
        return values


def check_decimal_mark(name: str, cells: Sequence[str], table_mark: str | None, separator: str) -> None:
    if cell := numbers.find_ambiguous_cell(cells, table_mark, separator):
        raise ValueError(
            f"the mark in {cell!r} (column {name!r}) may start decimals or group thousands: "
            "add decimal=point or decimal=comma"
        )


def _avoid_collisions(names: list[str], header: list[str]) -> list[str]:
    existing, suffix, copy_number = {name.strip().casefold() for name in header}, "", 0
    while any(name + suffix in existing for name in names):
        copy_number += 1
        suffix = f".{copy_number}"
    return [name + suffix for name in names]

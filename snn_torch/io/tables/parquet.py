"""Parquet files. The roles of their columns follow the Arrow types."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io.checks import import_extra, wrap_decoder_errors
from snn_torch.io.contents import ReadOptions
from snn_torch.io.tables import roles, text
from snn_torch.io.tables.arrow_block import ArrowBlock, get_extension, is_numeric
from snn_torch.io.tables.inference import scan_table
from snn_torch.io.tables.source import StoredTable, TableSource

_FORMAT_NAME = "a Parquet file"
_BATCH_ROWS = 2048  # small, because the metadata does not give the decoded size of dictionary-encoded text


def read_parquet(path: Path, options: ReadOptions) -> TableSource:
    parquet = import_extra("pyarrow.parquet", "parquet")
    with path.open("rb") as file, wrap_decoder_errors(_FORMAT_NAME):  # pyarrow could interpret a file name as a URI
        schema = parquet.ParquetFile(file).schema_arrow
        metadata = schema.pandas_metadata or {}
        exclusions = {index: reason for index, reason in enumerate(_find_exclusions(schema, metadata)) if reason}
        # pandas stores a RangeIndex only in the metadata.
        ranges = [index for index in metadata.get("index_columns", []) if isinstance(index, dict) and index["name"]]
    header = [*schema.names, *(str(index["name"]) for index in ranges)]
    exclusions |= dict.fromkeys(range(len(schema), len(header)), "an index")

    def read_blocks(max_rows: int) -> Iterator[text.Block]:
        with path.open("rb") as file, wrap_decoder_errors(_FORMAT_NAME):
            reader, offset = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False), 0
            batches = reader.iter_batches(min(max_rows, _choose_batch_rows(reader.metadata)), use_threads=False)
            for table in _join_batches(batches, max_rows):
                for index in ranges:
                    values = index["start"] + index["step"] * np.arange(offset, offset + len(table))
                    table = table.append_column(str(index["name"]), [values])
                offset += len(table)
                yield ArrowBlock(table)

    stored = StoredTable([], header, True, read_blocks, schema=schema)
    return scan_table(stored, options._replace(decimal=options.decimal or "."), exclusions)


def _find_exclusions(schema: Any, metadata: dict[str, Any]) -> Iterator[str | None]:
    """For each field, the reason not to cluster it by default."""
    from pyarrow import types

    pandas_types = {column.get("field_name"): column["pandas_type"] for column in metadata.get("columns", [])}
    for field in schema:
        if field.name in metadata.get("index_columns", []):
            yield "an index"
        elif types.is_dictionary(field.type) or pandas_types.get(field.name) == "categorical":
            yield roles.CATEGORIES
        elif is_numeric(field):
            yield None
        elif types.is_duration(field.type):
            yield "a duration"
        elif types.is_temporal(field.type) or get_extension(field)[0] == "pandas.period":
            yield "a date"
        else:
            yield "text" if field.type in ("string", "large_string", "string_view") else f"type {field.type}"


def _choose_batch_rows(metadata: Any) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
    return max(1, min(_BATCH_ROWS, text.BLOCK_BYTES // (row_bytes + 1)))


def _join_batches(batches: Iterable[Any], max_rows: int) -> Iterator[Any]:
    """Arrow tables of about `max_rows` rows or `BLOCK_BYTES` bytes, whichever is smaller."""
    import pyarrow as pa

    pending, row_count, size = [], 0, 0
    for batch in batches:
        pending.append(batch)
        row_count += len(batch)
        size += batch.get_total_buffer_size()
        for index, data_type in enumerate(batch.schema.types):
            if pa.types.is_dictionary(data_type):  # CSV output repeats each category
                categories = batch.column(index).dictionary
                size += len(batch) * categories.nbytes // max(1, len(categories))
        if row_count >= max_rows or size >= text.BLOCK_BYTES:
            yield pa.Table.from_batches(pending)
            pending, row_count, size = [], 0, 0
    if pending:
        yield pa.Table.from_batches(pending)

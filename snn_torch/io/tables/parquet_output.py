"""A labelled table as a Parquet file."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np

from snn_torch.io.contents import Array
from snn_torch.io.tables import numbers
from snn_torch.io.tables.arrow_block import ArrowBlock
from snn_torch.io.tables.text import Block

_TEXT_TYPES = ["int64", "float64", "string", "binary"]  # each can represent the cells of those before it
_INTEGER = re.compile(r"\s*-?[0-9]{1,18}\s*")
# As a number, a postcode would lose its zeros, a phone number its plus sign, and a long code its last digits.
_CODE = re.compile(r"^\s*(0\d+|\+[\d ]{7,}|-?\d{19,})\s*$", re.MULTILINE)
_LONG_INTEGER = re.compile(r"^\s*-?\d{16,}\s*$", re.MULTILINE)
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def infer_schema(header: list[str], blocks: Iterable[Block], feature_indices: list[int], mark: str) -> Any:
    """For each column of a text table, the narrowest type that represents all its cells."""
    import pyarrow as pa

    types = ["int64"] * len(header)
    for block in blocks:
        for index, previous in enumerate(types):
            current = _infer_type(block.get_column(index), mark, index in feature_indices)
            types[index] = max(previous, current, key=_TEXT_TYPES.index)
    fields: dict[str, str] = {}
    for index, name in enumerate(header):
        name = name.strip() or f"column {index + 1}"
        while name in fields:  # Parquet readers require unique names
            name += f".{index + 1}"
        fields[name] = types[index]
    return pa.schema(fields)


def _infer_type(cells: list[str], mark: str, is_feature: bool) -> str:
    text = "\n".join(cells)
    if not text.isascii() and _UNDECODED_BYTE.search(text):
        return "binary"
    distinct = set(cells)
    if any(map(numbers.is_word, distinct)) or _CODE.search(text):
        return "string"
    if all(_INTEGER.fullmatch(cell) or (numbers.is_missing(cell) and "inf" not in cell.lower()) for cell in distinct):
        return "int64"
    # The decimal mark is verified only for features.
    if _LONG_INTEGER.search(text) or (not is_feature and numbers.find_ambiguous_cell(cells, mark, ",")):
        return "string"
    return "float64"


def write_parquet(
    file: BinaryIO,
    schema: Any,
    result_names: list[str],
    results: Iterable[tuple[Block, Array, Array]],
    mark: str,
    cluster_names: Sequence[str] = (),
) -> None:
    """Write the columns of `schema`, followed by the cluster numbers and the memberships."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    result_fields = [pa.field(name, "float32" if index else "int32") for index, name in enumerate(result_names)]
    if cluster_names:
        result_fields[-1] = pa.field(result_names[-1], "string")
    output_schema = pa.schema([*schema, *result_fields], _extend_metadata(schema, result_fields))
    # Dictionaries cost time and save no space for floats.
    encoded = [field.name for field in output_schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, output_schema, use_dictionary=encoded) as writer:
        for block, clusters, memberships in results:
            if isinstance(block, ArrowBlock):
                columns = block.table.columns[: len(schema)]
            else:
                columns = [_convert_cells(block.get_column(i), field.type, mark) for i, field in enumerate(schema)]
            columns += [clusters.astype(np.int32), *np.ascontiguousarray(memberships.T, np.float32)]
            if cluster_names:
                columns.append(pa.array([None, *cluster_names], "string").take(clusters))
            writer.write_table(pa.Table.from_arrays(columns, schema=output_schema))


def _convert_cells(cells: list[str], data_type: Any, mark: str) -> Any:
    import pyarrow as pa

    if data_type == "float64":
        values = numbers.parse_column(cells, mark)
        return pa.array(values, data_type, mask=np.isnan(values))
    if data_type == "int64":
        return pa.array([None if numbers.is_missing(cell) else int(cell) for cell in cells], data_type)
    return pa.array([cell.encode(errors="surrogateescape") or None for cell in cells], data_type)


def _extend_metadata(schema: Any, result_fields: list[Any]) -> dict[bytes, bytes] | None:
    """The schema's metadata, with the result columns added to pandas' description."""
    if not (metadata := schema.pandas_metadata):
        return schema.metadata
    for field in result_fields:
        dtype = {"int32": "int32", "string": "object"}.get(str(field.type), "float32")
        names = {"name": field.name, "field_name": field.name}
        metadata["columns"].append(names | {"pandas_type": dtype, "numpy_type": dtype, "metadata": None})
    if [level["pandas_type"] for level in metadata.get("column_indexes", [])] != ["unicode"]:
        metadata["column_indexes"] = []  # pandas could not convert the name "cluster" to an integer or a tuple
    return schema.metadata | {b"pandas": json.dumps(metadata).encode()}

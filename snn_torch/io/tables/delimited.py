"""CSV and TSV files."""

from collections.abc import Iterator
from pathlib import Path

import chardet

from snn_torch.io.contents import ReadOptions
from snn_torch.io.tables.inference import scan_table
from snn_torch.io.tables.layout import count_filled_cells, find_layout, split_rows
from snn_torch.io.tables.source import StoredTable, TableSource
from snn_torch.io.tables.text import Block, read_blocks

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932"]
_ENCODING_SAMPLE_BYTES = 1 << 23  # bytes from which the encoding is inferred
_LAYOUT_BYTES = 1 << 21


def read_delimited(path: Path, options: ReadOptions) -> TableSource:
    with path.open("rb") as file:
        data = file.read(_ENCODING_SAMPLE_BYTES)
    # With rows of digits in its input, chardet takes a Windows-1252 header such as "Höhe;Länge" for Windows-1251.
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    encoding = chardet.detect(
        sample, max_bytes=_ENCODING_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    if encoding is None:
        raise ValueError("damaged, or not a text file")
    head = data[:_LAYOUT_BYTES].decode(encoding, "replace")
    has_categories = bool(options.categorical or options.categories)
    separator, header_index, start_index, width = find_layout(head, options.separator, options.header, has_categories)
    rows = list(split_rows(head, separator, start_index + 200))
    header = [f"column {index + 1}" for index in range(width)] if header_index is None else rows[header_index]
    if len(header) == width - 1 and any(count_filled_cells(row[width - 1 :]) for row in rows[start_index:]):
        header = ["", *header]  # R writes no name for its column of row names

    def read_file_blocks(max_rows: int) -> Iterator[Block]:
        # Bytes that are invalid in `encoding` are written back unchanged.
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            yield from read_blocks(file, separator, start_index, len(header), max_rows)

    title = rows[: start_index if header_index is None else header_index]
    return scan_table(
        StoredTable(title, header, header_index is not None, read_file_blocks, separator, encoding), options
    )

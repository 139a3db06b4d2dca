"""A labelled table as a text file."""

import io
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from snn_torch.io.contents import Array, Cells
from snn_torch.io.tables.text import Block, format_rows

_INTEGER_PARTS = np.array(["\t0", "\t1", "\t0.", "\t1."], "S4").view("<u4")
# Groups of three decimals: first without trailing zeros, for the end of a number, and then padded.
_DIGITS = np.array([f"{n:03}".rstrip("0") for n in range(1000)] + [f"{n:03}" for n in range(1000)], "S4").view("<u4")


def write_csv(
    file: BinaryIO,
    top_rows: Cells,
    results: Iterable[tuple[Block, Array, Array]],
    separator: str,
    encoding: str,
    mark: str,
    cluster_names: Sequence[str] = (),
) -> None:
    """Write `top_rows`, and then each block's rows with their cluster numbers and memberships."""
    text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    text.writelines(f"{line}\r\n" for line in format_rows(top_rows, separator))
    name_cells = format_rows([["", name] for name in ["", *cluster_names]], separator)
    for block, clusters, memberships in results:
        ends = format_results(clusters, memberships, separator, mark)
        if cluster_names:
            ends = [f"{end[:-2]}{name_cells[number]}\r\n" for end, number in zip(ends, clusters.tolist(), strict=True)]
        lines = map(str.__add__, block.format_lines(), ends)
        if block.blank_rows:
            blanks = dict(zip(block.blank_rows, format_rows([*block.blank_rows.values()], separator), strict=True))
            indices = range(len(block) + len(blanks))
            text.write("".join(f"{blanks[index]}\r\n" if index in blanks else next(lines) for index in indices))
        else:
            text.write("".join(lines))
    text.detach()


def format_results(clusters: Array, memberships: Array, separator: str, mark: str) -> list[str]:
    """The end of each row's line: its cluster, and its memberships to six decimals.

    Cells are looked up as bytes, three digits at a time, and padded with NUL bytes that are then deleted.
    """
    cluster_cells = np.array([f"\t{number}" for number in range(memberships.shape[1] + 1)], "S8").view("<u8")
    integer_part, fraction = np.divmod(np.rint(memberships * 1e6).astype(np.int32), 10**6)
    high, low = np.divmod(fraction, 1000)
    cells = np.empty((len(clusters), memberships.shape[1] + 1, 3), "<u4")
    cells[:, :-1, 0] = _INTEGER_PARTS[integer_part + 2 * (fraction > 0)]
    cells[:, :-1, 1] = _DIGITS[high + 1000 * (low > 0)]
    cells[:, :-1, 2] = _DIGITS[low]
    cells[:, -1] = [int.from_bytes(b"\r\n", "little"), 0, 0]
    rows = np.hstack([cluster_cells[clusters, None].view("<u4"), cells.reshape(len(cells), 3 * cells.shape[1])])
    text = rows.tobytes().translate(None, b"\0").decode()
    return text.replace(".", mark).replace("\t", separator).splitlines(keepends=True)

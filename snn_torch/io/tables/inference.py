"""The first pass over a table: it counts the rows, and infers the roles of columns and rows from a sample."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, compress, takewhile
from typing import NamedTuple

import numpy as np

from snn_torch.io.categories import MAX_CATEGORIES, format_category, list_categories
from snn_torch.io.columns import match_columns
from snn_torch.io.contents import Cells, ReadOptions
from snn_torch.io.raster import format_names
from snn_torch.io.tables import numbers, roles, totals
from snn_torch.io.tables.source import StoredTable, TableSource, check_decimal_mark
from snn_torch.io.tables.text import Block

_MAX_COLUMNS = 1 << 14
# These three constants bound the size of the sample in bytes.
_SAMPLE_ROWS = 2000
_SAMPLE_CELLS = 1 << 17
_SAMPLE_CELL_LENGTH = 100
_EDGE_ROWS = 30  # at each end, where summaries and footnotes are
_MAX_TEXT_COLUMNS = 3  # that are searched for the labels of totals

Rows = dict[int, list[str]]  # by row index


class _RowSample(NamedTuple):
    row_count: int
    head: Rows
    spaced: Rows  # evenly spaced over the table
    tail: Rows
    total_candidates: dict[int, str]  # labels by row index


def scan_table(stored: StoredTable, options: ReadOptions, exclusions: dict[int, str] | None = None) -> TableSource:
    """`exclusions` gives the reason for each column whose stored type is not a number."""
    names = [name.strip() for name in stored.header]
    requested = options.resolve_selection(options.columns) if stored.has_header else options.columns
    if len(names) > _MAX_COLUMNS and not requested and not options.feature_count:
        raise ValueError(
            f"it has {len(names):,} columns, past the limit of {_MAX_COLUMNS:,}: select some with columns="
        )
    sample = _sample_rows(stored)
    head, spaced = _drop_prose(sample.head), _drop_prose(sample.spaced)
    label_index = roles.find_label(names, spaced, options)
    feature_indices, excluded, categorical = _select_columns(
        stored, options, requested, exclusions or {}, (head, spaced), label_index
    )
    numeric_indices = [index for index in feature_indices if index not in categorical]

    if options.decimal is None:
        mark, integer_features = _infer_decimal_mark(stored, spaced, feature_indices, categorical)
    else:
        mark, integer_features = options.decimal, []
    known_categories = {
        index: (options.categories or {}).get(feature_indices.index(index), []) for index in categorical
    }
    total_rows, footer_rows = _find_summary_rows(stored, sample, numeric_indices, known_categories, mark)
    feature_names = [names[index] for index in feature_indices]
    categories = options.categories
    if categories is None:
        cells = _collect_cells(stored, categorical, total_rows + footer_rows)
        categories = {feature_indices.index(index): list_categories(cells[index], names[index]) for index in cells}
    notes = [
        "" if stored.has_header else "no header",
        f"columns used: {format_names(feature_names, 100)}",
        f"categorical: {format_names([names[index] for index in categorical], 100)}" if categorical else "",
        f"left out: {format_names(excluded, 100)}" if excluded else "",
        f"totals left out: data row {format_names([str(index + 1) for index in total_rows])}" if total_rows else "",
        f"scored against: {names[label_index]}" if label_index is not None else "",
    ]
    return TableSource(
        names=feature_names,
        has_names=stored.has_header,
        notes=[note for note in notes if note],
        categories=categories,
        allows_empty_columns=options.categories is not None,
        stored=stored,
        row_count=sample.row_count,
        feature_indices=feature_indices,
        label_index=label_index,
        decimal_mark=mark,
        integer_features=integer_features,
        summary_rows=np.array(total_rows + footer_rows, int),
    )


def _select_columns(
    stored: StoredTable,
    options: ReadOptions,
    requested: Sequence[str] | None,
    exclusions: dict[int, str],
    samples: tuple[Cells, Cells],
    label_index: int | None,
) -> tuple[list[int], list[str], list[int]]:
    """The feature columns, the reasons to exclude the others, and the categorical columns among the features."""
    names = [name.strip() for name in stored.header]
    indices = match_columns(names, requested) if requested else None
    named = match_columns(names, options.categorical or [])
    if indices is not None and (unused := [index for index in named if index not in indices]):
        raise ValueError(f"categorical= names {names[unused[0]]!r}, which is not among the columns to cluster")
    typed = [index for index, reason in exclusions.items() if reason == roles.CATEGORIES and index not in named]
    if indices is not None and options.categories is not None:
        typed = []
    elif indices is not None:
        typed = [index for index in typed if index in indices]
    else:
        typed = [index for index in typed if index != label_index and roles.may_be_category(names[index])]
    cells = _collect_cells(stored, typed, [])
    categorical = sorted({*named, *(index for index in typed if 0 < len(cells[index]) <= MAX_CATEGORIES)})
    excluded = list[str]()
    if indices is None:
        indices, excluded = roles.choose_features(names, exclusions, *samples, label_index, categorical)
    if options.categories is not None:
        categorical = [indices[feature] for feature in options.categories if feature < len(indices)]
    return indices, excluded, categorical


def _collect_cells(stored: StoredTable, indices: list[int], skipped_rows: list[int]) -> dict[int, set[str]]:
    """Each column's distinct, non-empty cells. Memory is bounded, because a column stops once it has too many."""
    cells: dict[int, set[str]] = {index: set() for index in indices}
    offset = 0
    for block in stored.read_blocks() if indices else ():
        is_kept = ~np.isin(offset + np.arange(len(block)), skipped_rows)
        for index, distinct in cells.items():
            if len(distinct) <= MAX_CATEGORIES:
                distinct.update(filter(None, map(format_category, set(compress(block.get_column(index), is_kept)))))
        offset += len(block)
    return cells


def _infer_decimal_mark(
    stored: StoredTable, rows: Cells, feature_indices: list[int], categorical: list[int]
) -> tuple[str, list[int]]:
    """The mark, and the features that have no mark in `rows`. Raises ValueError for an ambiguous cell."""
    mark = numbers.find_decimal_mark(list(chain.from_iterable(rows)))
    integer_features = []
    for feature, index in enumerate(feature_indices):
        cells = [row[index] for row in rows]
        if index in categorical:
            continue
        if numbers.has_point_or_comma("".join(cells)):
            check_decimal_mark(stored.header[index].strip(), cells, mark, stored.separator)
        else:
            integer_features.append(feature)
    return mark or ".", integer_features


def _sample_rows(stored: StoredTable) -> _RowSample:
    max_rows = min(_SAMPLE_ROWS, max(_EDGE_ROWS, _SAMPLE_CELLS // len(stored.header)))
    head: Rows = {}
    spaced: Rows = {}
    tail: Rows = {}
    candidates: dict[int, str] = {}
    offset, step = 0, 1
    for block in stored.read_blocks():
        head |= _take_rows(block, offset, slice(max_rows // 2 - len(head)))
        while (offset + len(block)) // step > max_rows:
            step *= 2
            spaced = {index: row for index, row in spaced.items() if index % step == 0}
        spaced |= _take_rows(block, offset, slice(-offset % step, None, step))
        tail = dict(list((tail | _take_rows(block, offset, slice(-_EDGE_ROWS, None))).items())[-_EDGE_ROWS:])
        text_columns = _find_text_columns([*list(head.values())[:_EDGE_ROWS], *tail.values()])
        text_columns += _find_text_columns([row[:1] for row in (head | spaced).values()])  # "Subtotal" among years
        for column in set(text_columns):
            labels = totals.find_total_labels(block.get_column(column))
            candidates |= {offset + index: label for index, label in labels.items()}
        offset += len(block)
    if not offset:
        raise ValueError("there are no rows below the header")
    return _RowSample(offset, head, spaced, tail, candidates)


def _take_rows(block: Block, offset: int, selection: slice) -> Rows:
    rows = zip(range(len(block))[selection], block.get_rows(selection), strict=True)
    return {offset + index: [cell[:_SAMPLE_CELL_LENGTH] for cell in row] for index, row in rows}


def _find_text_columns(rows: Cells) -> list[int]:
    indices = [index for index, cells in enumerate(zip(*rows, strict=True)) if any(map(numbers.is_word, cells))]
    return indices[:_MAX_TEXT_COLUMNS]


def _drop_prose(rows: Rows) -> Cells:
    """Without footnotes and section headings, which would make the columns of a short table look empty."""

    def is_prose(row: list[str]) -> bool:
        return totals.is_footnote(row) or (len(row) > 1 and not any(row[1:]) and numbers.is_word(row[0]))

    return [row for row in rows.values() if not is_prose(row)] or list(rows.values())


def _find_summary_rows(
    stored: StoredTable, sample: _RowSample, indices: list[int], categorical: dict[int, list[str]], mark: str
) -> tuple[list[int], list[int]]:
    """The indices of the totals, and those of the footer.

    `indices` are the numeric features, and `categorical` has a saved model's categories, if any, by column.
    """
    rows = sample.head | sample.spaced | sample.tail

    category_counts = Counter((column, row[column]) for row in rows.values() for column in categorical if row[column])

    def has_no_data(index: int) -> bool:
        row = rows[index]
        # Beside numeric columns, text that occurs only once may be a note.
        has_category = any(
            category_counts[column, row[column]] > bool(indices) or format_category(row[column]) in known
            for column, known in categorical.items()
        )
        return totals.is_footnote(row) or not (has_category or any(numbers.is_number(row[i]) for i in indices))

    footer_rows = list(takewhile(has_no_data, reversed(sample.tail)))
    if not indices:
        return [], footer_rows
    total_rows, candidates = set[int](), dict(sample.total_candidates)
    sampled_values = Block(list(rows.values()), len(stored.header), stored.separator).parse_values(indices, mark)
    for edge_indices in (list(sample.head)[:_EDGE_ROWS], reversed(sample.tail)):
        edge = {index: rows[index] for index in edge_indices if not has_no_data(index)}
        total_rows.update(totals.find_edge_summaries(edge, rows))
        if outermost := [index for index in edge if index not in total_rows][:1]:
            values = np.array([numbers.parse_cell(rows[outermost[0]][column], mark) for column in indices])
            if totals.may_be_unlabelled_total(values, sampled_values):
                candidates.setdefault(outermost[0], "")
    if candidates.keys() - total_rows:
        blocks = (block.parse_values(indices, mark) for block in stored.read_blocks())
        total_rows |= totals.confirm_totals(blocks, candidates, total_rows | set(footer_rows))
    return sorted(total_rows.difference(footer_rows)), footer_rows

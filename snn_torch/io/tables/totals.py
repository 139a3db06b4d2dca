"""Rows that are not observations: totals, subtotals, summary statistics and footnotes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from snn_torch.io.contents import Array

# A label that contains a stem marks a total only if the values confirm it: "Total Recall" is a film.
_TOTAL_STEMS = [
    *["total", "totaal", "totaux", "sum", "somm", "soma", "gesamt", "ergebnis", "overall", "ensemble", "razem"],
    *["ogółem", "celkem", "spolu", "összes", "toplam", "yhteensä", "i alt", "ukupno", "jumlah", "tổng", "σύνολο"],
    *["итог", "всего", "сумма", "разом", "всього", "計", "计", "総数", "합계", "소계", "총계", "مجموع"],
]
_TOTAL_LABEL = re.compile(
    r"\W*((grand|sub|sous|gran)\W?)?"
    r"(total[est]?|totaal|totaux|sum|summ?a|summe|somm[ae]|soma|(ins)?gesamt(summe|ergebnis)?|zwischensumme|overall"
    r"|razem|ogółem|celkem|összesen|toplam|yhteensä|i alt|ukupno|σύνολο|итого?|всего|разом"
    r"|[合小総总][計计]|計|総数|합계|소계|총계)"
    r"( (g[eé]n[eé]ral|geral|generale))?( ?\(.*\))?\W*",
    re.IGNORECASE,
)
_STATISTIC_LABEL = re.compile(
    r"\W*(all|(overall |grand )?(average|mean)|avg|median|minimum|maximum|min|max|count|sd|std\.?( ?dev)?|stdev"
    r"|standard deviation|mittelwert|durchschnitt|moyenne|media|média|promedio|gemiddelde|среднее|平均)\W*",
    re.IGNORECASE,
)
_AMBIGUOUS_LABELS = ("min", "max", "sd", "media")  # without other statistics: a name, a state or a sector
_FOOTNOTE = re.compile(
    r"\s*(((data )?sources?|(foot)?notes?|quellen?|anmerkung(en)?|stand|fuente|fonte|notas?|bron|источник|出典|資料|注)"
    r" ?[:\uff1a]|(\*+|[#†‡©]) )",
    re.IGNORECASE,
)
_MAX_LABEL_LENGTH = 80
_MAX_SUBTOTALS = 256  # within a total that is not the grand total
_TOLERANCE = 0.002  # relative; a published total is rounded independently of its terms


def is_total_label(cell: str) -> bool:
    return bool(_TOTAL_LABEL.fullmatch(cell))


def is_footnote(row: list[str]) -> bool:
    return bool(row and _FOOTNOTE.match(row[0]))


def find_total_labels(cells: Sequence[str]) -> dict[int, str]:
    """The cells of a text column that may label a total, by index."""
    labels = [cell for cell in cells if len(cell) <= _MAX_LABEL_LENGTH]
    text = "\n".join(labels).lower()
    if not (stems := [stem for stem in _TOTAL_STEMS if stem in text]):
        return {}
    pattern = re.compile("|".join(stems))
    matches = {label for label in set(labels) if pattern.search(label.lower())}
    return {index: cell for index, cell in enumerate(cells) if cell in matches}


def find_edge_summaries(rows: dict[int, list[str]], sample: dict[int, list[str]]) -> list[int]:
    """The leading `rows` with a label such as "Total" or "Mean" that no other row of `sample` has."""

    def is_summary(index: int) -> bool:
        return any(is_accepted(cell) and cell_counts[cell] == 1 for cell in rows[index])

    def is_accepted(cell: str) -> bool:
        if cell.strip().lower() in _AMBIGUOUS_LABELS:
            return statistic_count > 1
        return _is_summary_label(cell)

    labelled_rows = takewhile(lambda row: any(map(_is_summary_label, row)), rows.values())
    statistic_count = sum(any(map(_STATISTIC_LABEL.fullmatch, row)) for row in labelled_rows)
    cell_counts = Counter(cell for row in sample.values() for cell in row)
    return list(takewhile(is_summary, rows))


def _is_summary_label(cell: str) -> bool:
    return is_total_label(cell) or bool(_STATISTIC_LABEL.fullmatch(cell))


def may_be_unlabelled_total(row: Array, sample: Array) -> bool:
    """Whether `row`, which is in `sample`, is by far its largest in at least half of the columns."""
    large_counts = (np.abs(sample) > 0.9 * np.abs(row)).sum(0)
    return len(sample) >= 5 and 2 * int(np.sum(large_counts == 1)) >= len(row)


def confirm_totals(blocks: Iterable[Array], candidates: dict[int, str], excluded: set[int]) -> set[int]:
    """The `candidates` whose values are the sum of the rows before them, or of the rows after them."""
    indices = np.array(sorted(candidates))
    non_data = np.array([*indices, *excluded])
    value_blocks, sum_blocks, offset, column_sums = [], [], 0, np.zeros(1)
    for block in blocks:
        values = np.nan_to_num(block, posinf=0, neginf=0)
        row_indices = offset + np.arange(len(values))
        is_candidate = np.isin(row_indices, indices)
        value_blocks.append(values[is_candidate])
        values[np.isin(row_indices, non_data)] = 0
        sum_blocks.append((column_sums + values.cumsum(0))[is_candidate])
        offset, column_sums = offset + len(values), column_sums + values.sum(0)
    values, preceding_sums = np.concatenate(value_blocks), np.concatenate(sum_blocks)
    is_labelled = np.array([is_total_label(candidates[index]) for index in indices])
    is_total = np.isin(indices, list(excluded))
    _mark_sums(values, preceding_sums, is_labelled, is_total)
    _mark_sums(values[::-1], (column_sums - preceding_sums)[::-1], is_labelled[::-1], is_total[::-1])
    return set(indices[is_total].tolist())


def _mark_sums(values: Array, preceding_sums: Array, is_labelled: Array, is_total: Array) -> None:
    """Set `is_total` for each candidate that sums the rows since the start of the table or since an earlier total."""
    boundaries = [np.zeros(values.shape[1])]
    rejected_sum = np.zeros(values.shape[1])  # rejected candidates are data
    for index, row in enumerate(values):
        running_sum = preceding_sums[index] + rejected_sum
        sums = running_sum - np.array([boundaries[0], *boundaries[-_MAX_SUBTOTALS:]])
        match_count = (np.abs(sums - row) < _TOLERANCE * np.abs(row)).sum(1).max()
        # Columns of rates and means do not add up, so the label "Total" needs only one that does.
        is_total[index] |= match_count >= (1 if is_labelled[index] else max(1, np.count_nonzero(row) / 2))
        if is_total[index]:
            boundaries.append(running_sum)
        else:
            rejected_sum = rejected_sum + row

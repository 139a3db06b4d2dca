"""Numbers and tables as text, for the terminal and the report."""

import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from snn_torch.editing import get_cluster_names
from snn_torch.explanation import describe_fit
from snn_torch.io.contents import Array
from snn_torch.model import Model

_MAX_ROWS, _MAX_COLUMNS = 20, 8


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_number(value: float, thousands_separator: str = ",") -> str:
    return f"{value:{thousands_separator}.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def format_range(values: Collection[float]) -> str:
    limits = (format_number(round(float(limit), 6) + 0.0) for limit in (min(values), max(values)))
    return " to ".join(dict.fromkeys(limits))


def format_colour(rgb: Array) -> str:
    return f"#{rgb.tobytes().hex()}"


def format_cluster_table(model: Model, sizes: Sequence[int], feature_names: Sequence[str], is_image: bool) -> str:
    """Each cluster's number, size and centre; for a table, below the choices that the fit made."""
    rows = [["cluster", "size", "share", *(name[:20] for name in feature_names[:_MAX_COLUMNS])]]
    total_size, centres = max(sum(sizes), 1), model.centres.numpy()[:_MAX_ROWS, :_MAX_COLUMNS].tolist()
    categories = model.config.categories
    for number, (size, centre) in enumerate(zip(sizes, centres, strict=False), 1):
        cells = (
            _format_category(categories[feature][round(value)]) if feature in categories else format_number(value, "")
            for feature, value in enumerate(centre)
        )
        rows.append([str(number), f"{size:,}", f"{size / total_size:.1%}", *cells])
    if names := get_cluster_names(model):
        rows = [[row[0], name[:30], *row[1:]] for row, name in zip(rows, ["name", *names], strict=False)]
    lines = _align_columns(rows)
    if len(feature_names) > _MAX_COLUMNS:
        lines[0] += f"  (and {len(feature_names) - _MAX_COLUMNS} more)"
    if len(sizes) > _MAX_ROWS:
        lines.append(f"  (and {len(sizes) - _MAX_ROWS} more clusters)")
    return "\n".join(lines if is_image else [f"  {describe_fit(model, feature_names)}", *lines])


def _format_category(text: str) -> str:
    """One line without control characters, because it comes from a file."""
    return "".join(character if character.isprintable() else " " for character in text[:20])


def format_reference(reference: dict[str, Any]) -> str:
    """The confusion matrix and the scores of a report entry's `reference`."""
    numbers = range(1, min(len(reference["confusion"][0]), 2 * _MAX_COLUMNS) + 1)
    rows = [["class", *map(str, numbers), "accuracy", "precision"]]
    columns = (reference[key][:_MAX_ROWS] for key in ("classes", "confusion", "class_accuracy", "class_precision"))
    for value, counts, accuracy, precision in zip(*columns, strict=True):
        cells = (f"{count:,}" for count in counts[: len(numbers)])
        rows.append([str(value), *cells, f"{accuracy:.1%}", f"{precision:.1%}"])
    lines = [f"  the classes of {reference['path']} in each cluster:", *_align_columns(rows)]
    if len(reference["classes"]) > _MAX_ROWS or len(reference["confusion"][0]) > len(numbers):
        lines.append("  (the report has the whole matrix)")
    scores = f"accuracy: {reference['majority_accuracy']:.1%} by majority, {reference['accuracy']:.1%} one to one"
    return "\n".join([*lines, f"  adjusted Rand index: {reference['ari']:.3f}; {scores}"])


def _align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.rjust, row, widths)) for row in rows]


def format_count_scores(model: Model) -> str:
    """The score of each number of clusters, with a final newline. Empty unless clusters=auto."""
    if not (scores := model.count_scores):
        return ""
    pairs = " ".join(f"{count}={score:.3f}" for count, score in scores.items())
    text = f"{format_count(max(scores, key=scores.__getitem__), 'cluster')} scored best: {pairs}"
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ") + "\n"

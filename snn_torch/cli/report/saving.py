"""The two files of a report."""

import json
from collections import Counter
from datetime import datetime
from itertools import count
from pathlib import Path

from snn_torch.cli.report.page import render_page
from snn_torch.cli.report.summary import JsonObject
from snn_torch.io.atomic import open_atomically

_MAX_ENTRIES = 10_000
_MAX_CLUSTER_SIZES = 1 << 18  # numbers in the "sizes" of all entries together


def save_report(
    directory: Path, generator: str, command: str, settings: JsonObject, entries: list[JsonObject], **shared: JsonObject
) -> Path:
    """`shared` takes the `model` that all inputs have in common, and their `total`. Returns the page's path."""
    # The list may be truncated, so entries with a view, a failure or a warning come first.
    ordered = sorted(entries, key=lambda entry: ("view" not in entry, "error" not in entry, not entry.get("warnings")))
    max_cluster_count = max(len(entry.get("sizes", ())) for entry in entries) or 1
    report: JsonObject = {
        "generator": generator,
        "created": datetime.now().astimezone().isoformat(" ", "seconds"),
        "repeat": command,
        "settings": settings,
        "counts": Counter(entry["status"] for entry in entries),
        **shared,
        "files": ordered[: min(_MAX_ENTRIES, _MAX_CLUSTER_SIZES // max_cluster_count)],
    }
    page = render_page(report)
    report["files"] = list(map(_remove_view, report["files"]))
    if "total" in report:
        report["total"] = _remove_view(report["total"])
    paths = find_report_paths(directory, generator)
    for path, text in zip(paths, [page, json.dumps(report, allow_nan=False) + "\n"], strict=True):
        with open_atomically(path) as file:
            file.write(text.encode("utf-8", "backslashreplace"))  # a file name may not be valid Unicode
    return paths[0]


def find_report_paths(directory: Path, generator: str) -> tuple[Path, Path]:
    """The first HTML and JSON paths that are unused, or that hold a report of the same command."""
    html_prefix = f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="{generator}">'
    json_prefix = f'{{"generator": "{generator}"'
    for number in count(1):
        name = "report" if number == 1 else f"report-{number}"
        html_path, json_path = directory / f"{name}.html", directory / f"{name}.json"
        if _is_available(html_path, html_prefix) and _is_available(json_path, json_prefix):
            break
    return html_path, json_path


def _remove_view(entry: JsonObject) -> JsonObject:
    return {key: value for key, value in entry.items() if key != "view"}


def _is_available(path: Path, prefix: str) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix.encode()

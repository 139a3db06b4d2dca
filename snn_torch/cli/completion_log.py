"""The record of which files in an output directory a command wrote, for which input, and with which settings."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from snn_torch.io.atomic import open_atomically

Digests = dict[str, str | None]  # by path; None for a file that does not exist


def hash_file(path: Path) -> str | None:
    """A digest of the contents, because some edits preserve the size and the modification time."""
    if path.is_dir():  # a Zarr store
        digests = {str(file.relative_to(path)): hash_file(file) for file in path.rglob("*") if file.is_file()}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path]) -> Digests:
    return {str(path): hash_file(path) for path in paths}


class Record(NamedTuple):
    """One line of the log."""

    name: str  # of the outputs, relative to the output directory and without suffixes
    settings_digest: str
    input_files: tuple[str, ...]
    input_digests: Digests
    output_digests: Digests  # by path relative to the output directory
    report_entry: dict[str, Any]


class CompletionLog:
    """An input is identified by the absolute paths of its files. Its last record replaces earlier ones."""

    def __init__(self, path: Path, settings: Any = None) -> None:
        self.directory, self._path = path.parent, path
        self._settings_digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        self._lock = Lock()
        self._records: dict[tuple[str, ...], Record] = {}
        lines = path.read_bytes().splitlines() if path.is_file() else []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a truncated line
                record = _parse_line(line)
                self._records.pop(record.input_files, None)  # so that the latest record comes last
                self._records[record.input_files] = record
        if len(lines) > len(self._records):
            with open_atomically(path) as file:
                file.writelines(map(_format_line, self._records.values()))
        # Case-folded, because many file systems are case-insensitive.
        self._owners = {name.casefold(): record for record in self._records.values() for name in record.output_digests}

    def get_record(self, input_files: Sequence[str]) -> Record | None:
        return self._records.get(tuple(input_files))

    def get_completed_record(self, input_files: Sequence[str]) -> Record | None:
        """The input's record, if its settings, files and outputs are all unchanged."""
        record = self.get_record(input_files)
        if record is None or record.settings_digest != self._settings_digest:
            return None
        if any(hash_file(self.directory / name) != digest for name, digest in record.output_digests.items()):
            return None
        return record if hash_files(map(Path, record.input_digests)) == record.input_digests else None

    def get_owner(self, path: Path) -> Record | None:
        """The record of the input that `path` was last written for."""
        return self._owners.get(self._get_relative_name(path).casefold())

    def is_unmodified_output(self, record: Record | None, path: Path) -> bool:
        if record is None or record is not self.get_owner(path):
            return False
        return record.output_digests.get(self._get_relative_name(path)) == hash_file(path)

    def append_record(
        self,
        input_files: Sequence[str],
        output_paths: Iterable[Path],
        name: str = "",
        input_digests: Digests | None = None,
        report_entry: dict[str, Any] | None = None,
    ) -> None:
        """Only later runs see the record: this object keeps the records that it loaded."""
        digests = {self._get_relative_name(path): hash_file(path) for path in output_paths}
        record = Record(name, self._settings_digest, (*input_files,), input_digests or {}, digests, report_entry or {})
        with self._lock, self._path.open("ab") as file:
            file.write(_format_line(record))

    def _get_relative_name(self, path: Path) -> str:
        return str(path.relative_to(self.directory))


def _parse_line(line: bytes) -> Record:
    fields = json.loads(line)
    settings_digest, *input_files = fields["key"]
    return Record(fields["name"], settings_digest, (*input_files,), fields["read"], fields["wrote"], fields["facts"])


def _format_line(record: Record) -> bytes:
    """Keys are literals, so that renaming a field cannot change the format."""
    fields = {"name": record.name, "key": [record.settings_digest, *record.input_files], "read": record.input_digests}
    return json.dumps(fields | {"wrote": record.output_digests, "facts": record.report_entry}).encode() + b"\n"

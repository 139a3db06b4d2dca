"""The outputs of one input: their names, and their replacement as one set."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count, filterfalse
from pathlib import Path
from typing import NamedTuple

from snn_torch.cli.completion_log import CompletionLog, Digests, Record, hash_file
from snn_torch.io.atomic import create_partial_file, remove_orphaned_partial_files
from snn_torch.io.files import Input, resolve_parent
from snn_torch.model import Model, save_model

MODEL_SUFFIX = ".model.pt"
_OUTPUT_SUFFIX = re.compile(r"(.*)(\.(?:labels|memberships|confidence|objects|legend|model)\..*)", re.DOTALL)


class OutputPlan(NamedTuple):
    name: str
    targets: dict[str, Path]  # by suffix
    obsolete_paths: list[Path]  # files that could be mistaken for outputs of this run
    earlier_record: Record | None


class OutputDirectory:
    """Replaces a file only if an earlier run wrote it for the same input, and it is unmodified."""

    def __init__(
        self, log: CompletionLog, inputs: Sequence[Input], option_files: Sequence[Path], skipped_files: Sequence[Path]
    ) -> None:
        self.log, self.path = log, log.directory
        self._reserved_names = {str(item.name).casefold() for item in inputs}
        self._read_files = {file for item in inputs for file in item.resolved_files}
        self._read_files |= {str(path.resolve()) for path in option_files}
        self._skipped_files = set(map(resolve_parent, skipped_files))
        for directory in {Path(), *(item.name.parent for item in inputs)}:
            remove_orphaned_partial_files(self.path / directory)

    def plan_outputs(
        self, item: Input, input_digests: Digests, suffixes: Sequence[str], possible_suffixes: Collection[str]
    ) -> OutputPlan:
        """This run writes `suffixes`. Other options would write other `possible_suffixes`."""
        record = self.log.get_record(item.resolved_files)
        for name in self._generate_names(item, record):
            paths = [path for suffix in possible_suffixes if os.path.lexists(path := self.path / f"{name}{suffix}")]
            paths = list(filterfalse(self._is_applied_model, paths))
            owners = [owner for path in paths if (owner := self.log.get_owner(path)) and owner is not record]
            if all(_is_moved_input(owner, item, input_digests) for owner in owners):
                break
        record = owners[0] if owners else record
        if record:  # its outputs may have had another name
            earlier_paths = filterfalse(self._is_applied_model, (self.path / name for name in record.output_digests))
            paths += [path for path in earlier_paths if self.log.get_owner(path) is record and path.exists()]
        targets = {suffix: self.path / f"{name}{suffix}" for suffix in suffixes}
        for path in paths:
            self._check_replaceable(path, record, is_target=path in targets.values())
        return OutputPlan(name, targets, sorted(set(paths) - set(targets.values())), record)

    def commit_outputs(self, plan: OutputPlan, partial_paths: Mapping[Path, Path]) -> dict[Path, Path]:
        """Rename each partial file to its target. Returns the backup path of each file that was kept."""
        backup_paths = back_up_files(
            [
                path
                for path in [*partial_paths, *plan.obsolete_paths]
                if _has_content(path)
                and not self.log.is_unmodified_output(plan.earlier_record, path)
                and not (path in partial_paths and hash_file(path) == hash_file(partial_paths[path]))
            ]
        )
        # Deleting comes first, so that a process that is killed here never leaves files of two runs.
        for path in [*plan.obsolete_paths, *list(partial_paths)[1:]]:
            path.unlink(missing_ok=True)
        for path, partial_path in partial_paths.items():
            partial_path.replace(path)
        return backup_paths

    def save_shared_model(self, model: Model, name: str, log_key: Sequence[str]) -> tuple[Path, dict[Path, Path]]:
        """Save a model of all inputs. Returns its path, and the backup path of a file that was kept."""
        path, record = self.path / f"{name}{MODEL_SUFFIX}", self.log.get_record(log_key)
        self._check_replaceable(path, record, is_target=False)
        with create_partial_file(path) as partial_path:
            save_model(model, partial_path)
            backup_paths = self.commit_outputs(OutputPlan(name, {}, [], record), {path: partial_path})
        self.log.append_record(log_key, [path], name)
        self._read_files.add(resolve_parent(path))
        return path, backup_paths

    def _generate_names(self, item: Input, record: Record | None) -> Iterator[str]:
        """The usual name, then that name with the input's directory, then with a number too."""
        name = str(item.name)
        directory = Path(item.resolved_files[0]).parents[len(item.name.parts) - 1].name or "root"
        if record and record.name.startswith(f"{name}.{directory}") and not self._is_reserved(record.name):
            yield record.name
        yield name
        for number in count(1):
            candidate = f"{name}.{directory}" if number == 1 else f"{name}.{directory}-{number}"
            if not self._is_reserved(candidate):
                yield candidate

    def _is_reserved(self, name: str) -> bool:
        return name.casefold() in self._reserved_names

    def _is_read(self, path: Path) -> bool:
        return resolve_parent(path) in self._read_files

    def _is_applied_model(self, path: Path) -> bool:
        """It is kept, even if it has the name of an input's own model."""
        return path.name.endswith(MODEL_SUFFIX) and self._is_read(path)

    def _check_replaceable(self, path: Path, record: Record | None, is_target: bool) -> None:
        is_among_inputs = is_target and resolve_parent(path) in self._skipped_files
        if self._is_read(path) or (is_among_inputs and not self.log.is_unmodified_output(record, path)):
            raise ValueError(f"its output would overwrite {path}, which is among the inputs: choose another output")
        if path.is_dir():
            raise ValueError(f"{path} is a directory: choose another output")


def back_up_files(paths: Sequence[Path]) -> dict[Path, Path]:
    """Rename files by inserting `.kept-N`, with the lowest N that is free for all. Returns their new paths."""
    for number in count(1):
        backup_paths = {path: _insert_tag(path, f".kept-{number}") for path in paths}
        if not any(map(os.path.lexists, backup_paths.values())):
            break
    return {path: path.rename(backup_path) for path, backup_path in backup_paths.items()}


def _insert_tag(path: Path, tag: str) -> Path:
    stem, suffix = match.groups() if (match := _OUTPUT_SUFFIX.fullmatch(path.name)) else (path.stem, path.suffix)
    return path.with_name(stem + tag + suffix)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_moved_input(record: Record, item: Input, input_digests: Digests) -> bool:
    """Whether the files that `record` names no longer exist, and `item` has their contents."""
    earlier_digests = [record.input_digests.get(file) for file in record.input_files]
    has_same_content = earlier_digests == [input_digests[file] for file in item.resolved_files]
    return has_same_content and not any(map(os.path.lexists, record.input_files))

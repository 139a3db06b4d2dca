"""The output directory of snn-train, whose files always belong to one run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from snn_torch.cli.completion_log import CompletionLog
from snn_torch.cli.launch import Config
from snn_torch.cli.messages import print_message
from snn_torch.cli.outputs import back_up_files
from snn_torch.cli.report.saving import find_report_paths
from snn_torch.io.atomic import open_atomically, remove_orphaned_partial_files

_CONFIG_HEADER = b"# The resolved options of a run of snn-train.\n"


class RunDirectory:
    def __init__(self, path: Path, input_names: Sequence[str], resume: str | None) -> None:
        """Refuses a directory in which another program's files have the names of the outputs."""
        self.path, self._input_names = path, input_names
        self.model_path, self._config_path = path / "model.pt", path / "config.yaml"
        self.checkpoint_path = path / "checkpoints" / "last.ckpt"
        self._run_paths = [self._config_path, self.model_path, self.checkpoint_path]
        self._is_resumed = resume is not None and Path(resume).resolve() == self.checkpoint_path.resolve()
        has_earlier_run = self._config_path.is_file() and self._config_path.read_bytes().startswith(_CONFIG_HEADER)
        if not has_earlier_run and (paths := self._find_replaced_paths()):
            raise ValueError(f"{paths[0]} is not from an earlier run, and would be overwritten: choose another output")

    @contextmanager
    def replace_run(self, config: Config) -> Iterator[None]:
        """Rename the earlier run's files first. Delete them on success, if they are unmodified and of these inputs."""
        remove_orphaned_partial_files(self.path)
        log = CompletionLog(self.path / ".snn-train.jsonl")
        record, paths = log.get_record(self._input_names), self._find_replaced_paths()
        is_superseded = all(log.is_unmodified_output(record, path) for path in paths)
        report_paths = [path for path in find_report_paths(self.path, "snn-train") if path.exists()]
        backup_paths = back_up_files([*paths, *report_paths])
        try:
            with open_atomically(self._config_path) as file:
                file.write(_CONFIG_HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode())
            log.append_record(self._input_names, [self._config_path])
            yield
            log.append_record(self._input_names, filter(Path.exists, self._run_paths))
            while is_superseded and backup_paths:
                backup_paths.popitem()[1].unlink()
        finally:
            if backup_paths:
                names = ", ".join(map(str, backup_paths.values()))
                print_message(f"warning: the earlier run is kept as {names}", is_error=True)

    def _find_replaced_paths(self) -> list[Path]:
        paths = [path for path in self._run_paths if path.exists()]
        return [path for path in paths if not (self._is_resumed and path == self.checkpoint_path)]

"""A run's options and final scores, for TensorBoard's HParams tab."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams


def log_hyperparameters(directory: Path, options: Mapping[str, Any], scores: Mapping[str, float], step: int) -> None:
    """Write a run of its own in `directory`, so that its `scores` are the only metrics in the tab."""
    # TensorBoard would take its columns from the first experiment summary that it finds, and hide options that only
    # other runs have. Without that summary, it infers the columns and their types from all runs.
    _, session_start, session_end = hparams(dict(_flatten_options(options)), dict(scores))
    with SummaryWriter(str(directory)) as writer:
        assert writer.file_writer is not None
        for summary in (session_start, session_end):
            writer.file_writer.add_summary(summary)
        for name, score in scores.items():
            writer.add_scalar(f"final/{name}", score, step)


def _flatten_options(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float | str]]:
    """Names as on the command line. TensorBoard takes numbers and strings, and would show a flag as 0 or 1."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _flatten_options(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value if type(value) in (int, float) else str(value)

"""Terminal output. Each warning and each error is one line that names its file."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path

import torch
from tqdm import tqdm

from snn_torch.cli.formatting import format_count
from snn_torch.predictor import SilentWarning

USER_ERRORS = (ValueError, OSError, MemoryError, torch.OutOfMemoryError)  # reported without a traceback
# From Pillow for a large image below its limit, and from rasterio for a TIFF with no transform or the identity.
_IGNORED_WARNINGS = "Image size .* could be decompression bomb|Dataset has no geotransform|The given matrix is equal to"
# The current file, its warnings so far, and whether to print them immediately.
_WARNING_SCOPE: ContextVar[tuple[Path | None, list[str], bool]] = ContextVar("warning_scope")


class FileError(ValueError):
    """An error whose message already names its file."""


def print_message(text: str, is_error: bool = False) -> None:
    """Print without corrupting a progress bar, and escape characters that the stream cannot encode."""
    stream = sys.stderr if is_error else sys.stdout
    encoding = stream.encoding or "utf-8"
    with tqdm.external_write_mode(stream) if sys.stderr.isatty() else nullcontext():
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        name = error.filename2 or error.filename
        return f"{name}: {error.strerror}" if name else error.strerror
    return " ".join(str(error).split()) or "out of memory"


@contextmanager
def redirect_warnings() -> Iterator[None]:
    """Print each distinct warning as one line. This changes global state, so only the main thread may call it."""
    with warnings.catch_warnings(), attribute_to_file(None):
        warnings.showwarning = _show_warning
        warnings.simplefilter("always", UserWarning, append=True)  # for every file, not only the first
        warnings.filterwarnings("ignore", _IGNORED_WARNINGS)
        warnings.simplefilter("ignore", SilentWarning)  # it counts rows per window; `warn_of_unassigned` per file
        yield


@contextmanager
def attribute_to_file(path: Path | None, collected_warnings: list[str] | None = None) -> Iterator[None]:
    """Prefix warnings and errors with `path`. With `collected_warnings`, append warnings to it and do not print."""
    should_print = collected_warnings is None
    token = _WARNING_SCOPE.set((path, [] if collected_warnings is None else collected_warnings, should_print))
    try:
        yield
    except USER_ERRORS as error:
        if path is None or isinstance(error, FileError):
            raise
        raise FileError(f"{path}: {describe_error(error).removeprefix(f'{path}: ')}") from error
    finally:
        _WARNING_SCOPE.reset(token)


def warn_of_unassigned(count: int, unit: str) -> None:
    if count:
        warnings.warn(f"{format_count(count, unit)} silent or rejected: in no cluster", stacklevel=1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    path, earlier_lines, should_print = _WARNING_SCOPE.get((None, [], True))
    if (line := " ".join(str(message).split())) not in earlier_lines:
        earlier_lines.append(line)
        if should_print:
            print_message(f"warning: {path}: {line}" if path else f"warning: {line}", is_error=True)

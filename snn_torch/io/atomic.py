"""Atomic file writes: a temporary file is renamed when it is complete."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PARTIAL_PATTERN = f".{'[0-9a-f]' * 32}.partial"


@contextmanager
def create_partial_file(target: Path) -> Iterator[Path]:
    """An empty temporary file beside `target`. It is deleted on exit, unless it has been renamed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{uuid.uuid4().hex}.partial")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with _hold_lock(descriptor):
            yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is complete."""
    with create_partial_file(path) as partial_path:
        with partial_path.open("wb") as file:
            yield file
        partial_path.replace(path)


def remove_orphaned_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed processes. Those of a running process are locked, and stay."""
    for path in directory.glob(_PARTIAL_PATTERN):
        with suppress(OSError), _hold_lock(os.open(path, os.O_WRONLY)) as is_locked:
            if is_locked:
                path.unlink()


@contextmanager
def _hold_lock(descriptor: int) -> Iterator[bool]:
    """Take an advisory lock without waiting, and close `descriptor` afterwards. Yields whether the lock is held."""
    if sys.platform == "win32":  # there, an open file can be neither renamed nor deleted
        os.close(descriptor)
        yield True
        return
    import fcntl

    is_locked = False
    with suppress(OSError):  # another process holds the lock, or the file system has no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_locked = True
    try:
        yield is_locked
    finally:
        os.close(descriptor)

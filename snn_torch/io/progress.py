"""Progress bars that are hidden for short jobs, and readable in log files."""

import io
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm import tqdm


class LineStream(io.TextIOBase):
    """Writes each redraw of a bar as a complete line, so that a later message starts on a new line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if line := text.replace("\x1b[A", "").strip():  # without the cursor movements of nested bars
            print(f"{line}\n", end="", file=self._stream, flush=True)
        return len(text)


def create_progress_bar(
    description: str,
    unit: str,
    items: Iterable[Any] | None = None,
    is_enabled: bool = True,
    delay: float = 0.5,
    total: int | None = None,
) -> Any:
    """A bar on standard error. Where that is not a terminal, it appears only for long work, every 5 seconds."""
    options: dict[str, Any] = {"delay": delay, "leave": False}
    if not sys.stderr.isatty():
        options = {"delay": 5, "mininterval": 5, "file": LineStream(sys.stderr)}
    return tqdm(
        items, description, total, unit=f" {unit}", unit_scale=(total or 0) >= 10**5, disable=not is_enabled, **options
    )

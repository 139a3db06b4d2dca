"""Errors for a file that exceeds a limit, is damaged, or needs a library that is not installed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

MAX_BYTES = 1 << 31  # decoded at once
MAX_BANDS = 1 << 14
MAX_PIXELS = 1 << 37  # in one file


class InvalidInputError(ValueError):
    """An error with a message for the user. `wrap_decoder_errors` passes it on unchanged."""


def check_bytes(byte_count: int, subject: str, advice: str) -> None:
    if byte_count > MAX_BYTES:
        limit = f"the limit of {MAX_BYTES / 2**30:g} GiB at once"
        raise InvalidInputError(f"{subject} would take {byte_count / 2**30:,.1f} GiB, which is past {limit}: {advice}")


def check_extent(shape: Sequence[int], band_count: int) -> None:
    for count, limit, unit in ((band_count, MAX_BANDS, "bands"), (math.prod(shape), MAX_PIXELS, "pixels")):
        if count <= 0:
            raise InvalidInputError(f"it has {count:,} {unit}")
        if count > limit:
            raise InvalidInputError(f"it has {count:,} {unit}, which is past the limit of {limit:,}")


@contextmanager
def wrap_decoder_errors(format_name: str) -> Iterator[None]:
    """Raise `InvalidInputError` instead of the arbitrary exceptions that decoders raise for damaged files."""
    try:
        yield
    except (InvalidInputError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise InvalidInputError(f"damaged, or not {format_name} ({error})") from error


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise InvalidInputError(
            f'this format needs {library}: in a clone of snn_torch, run pip install ".[{extra}]"'
        ) from error

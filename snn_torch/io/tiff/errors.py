"""tifffile only logs some kinds of damage, and continues without the pages, pixels or tags that it lost."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tifffile

from snn_torch.io.checks import InvalidInputError, wrap_decoder_errors
from snn_torch.io.tiff.geo import TAG_CODES

_DATA_LOSS = re.compile(
    "invalid (page )?offset|invalid circular|failed to reshape|truncated (tile|strip)"
    "|(?<!shaped series metadata or )corrupted"  # without that metadata, tifffile still lists every page
    f"|TiffTag ({'|'.join(map(str, TAG_CODES))}) .* invalid value offset"
)
_MESSAGES: ContextVar[list[str] | None] = ContextVar("messages", default=None)


@contextmanager
def raise_on_damage() -> Iterator[None]:
    tifffile.logger().addFilter(_capture_record)  # has no effect the second time
    messages: list[str] = []
    token = _MESSAGES.set(messages)
    try:
        with wrap_decoder_errors("a TIFF"):
            yield
    finally:
        _MESSAGES.reset(token)
    if message := next(filter(_DATA_LOSS.search, messages), None):
        reason = message.rpartition("> ")[2].removesuffix("')")
        raise InvalidInputError(f"damaged, or cut short ({reason})")


def _capture_record(record: logging.LogRecord) -> bool:
    if (messages := _MESSAGES.get()) is not None:
        messages.append(record.getMessage())
    return messages is None

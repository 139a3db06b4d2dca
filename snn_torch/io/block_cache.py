"""Decodes each block of a slow format once, although windows overlap and a fit reads its input twice."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from snn_torch.io.boxes import Canvas, split_box
from snn_torch.io.contents import Array, Box

_MAX_MEMORY_BYTES = 1 << 23  # small, because a merged input has a cache for each of its files


class BlockCache:
    """Wraps `read_box`. The decoded blocks of a large array are stored in a temporary file."""

    def __init__(
        self,
        read_box: Callable[[Box], Array],
        shape: Sequence[int],
        block_shape: Sequence[int],
        dtype: Any,
        max_memory_bytes: int = _MAX_MEMORY_BYTES,
    ) -> None:
        self._read_box, self._shape, self._block_shape, self._dtype = read_box, shape, block_shape, dtype
        self._max_memory_bytes = max_memory_bytes
        self._values: Canvas | None = None
        self._invalid: Canvas | None = None  # allocated for the first block with a masked value
        self._decoded_blocks: set[Box] = set()
        self._lock = Lock()

    def __call__(self, box: Box) -> Array:
        aligned = tuple(
            range(span.start - span.start % step, min(span.stop + -span.stop % step, size))
            for span, step, size in zip(box, self._block_shape, self._shape, strict=True)
        )
        with self._lock:
            self._values = self._values or self._create_canvas(self._dtype)
            for block_box in split_box(aligned, self._block_shape):
                if block_box in self._decoded_blocks:
                    continue
                block = self._read_box(block_box)
                self._values.write_box(block_box, np.ma.getdata(block))
                if np.ma.isMaskedArray(block):
                    self._invalid = self._invalid or self._create_canvas(bool)
                    self._invalid.write_box(block_box, np.ma.getmaskarray(block))
                self._decoded_blocks.add(block_box)
            values = self._values.read_box(box)
            return values if self._invalid is None else np.ma.masked_array(values, self._invalid.read_box(box))

    def _create_canvas(self, dtype: Any) -> Canvas:
        return Canvas(self._shape, dtype, Path(tempfile.gettempdir()), self._max_memory_bytes)

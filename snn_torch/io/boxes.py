"""Boxes (rectangular regions of an array), and `Canvas`, an output array that is written box by box."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.io.contents import Array, Box

MAX_IN_MEMORY_BYTES = 1 << 26  # a larger canvas is stored in a temporary file
_INTERLEAVED_VALUES = 1 << 17


def get_full_box(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def to_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop, span.step) for span in box)


def split_box(box: Box, steps: Sequence[int]) -> Iterator[Box]:
    """Boxes of up to `steps` that cover `box`, with the last axis running fastest."""
    spans = zip(box, steps, strict=True)
    return product(*([span[start : start + step] for start in range(0, len(span), step)] for span, step in spans))


def stack_arrays(arrays: Sequence[Array]) -> Array:
    """On a new first axis, with their masks if they have any. A single array is not copied."""
    if len(arrays) == 1:
        return arrays[0][None]
    return np.ma.stack(arrays) if any(map(np.ma.isMaskedArray, arrays)) else np.stack(arrays)


def concatenate_bands(arrays: Sequence[Array]) -> Array:
    """On the last axis, with their masks if they have any. A single array is not copied."""
    if len(arrays) == 1:
        return arrays[0]
    if any(map(np.ma.isMaskedArray, arrays)):
        values, invalid = list(map(np.asarray, arrays)), list(map(np.ma.getmaskarray, arrays))
        return np.ma.masked_array(concatenate_bands(values), concatenate_bands(invalid))
    shape = (*arrays[0].shape[:-1], sum(array.shape[-1] for array in arrays))
    result = np.empty(shape, np.result_type(*arrays))
    # Interleaving is several times faster in pieces that stay in the CPU's cache.
    steps = [max(1, _INTERLEAVED_VALUES // math.prod(shape[axis + 1 :])) for axis in range(len(shape) - 1)]
    for slices in map(to_slices, split_box(get_full_box(shape[:-1]), steps)):
        np.concatenate([array[slices] for array in arrays], -1, out=result[slices])
    return result


def paste_block(target: Array, box: Box, block: Array, origin: Sequence[int]) -> None:
    """Copy the intersection of `box` and a block that starts at `origin` to `target`. `box` may be strided."""
    target_slices, block_slices = [], []
    for span, start, size in zip(box, origin, block.shape, strict=False):
        first, last = (max(0, -((span.start - edge) // span.step)) for edge in (start, start + size))
        overlap = span[first:last]
        if not overlap:
            return
        target_slices.append(slice(first, last))
        block_slices.append(slice(overlap.start - start, overlap[-1] - start + 1, span.step))
    target[tuple(target_slices)] = block[tuple(block_slices)]


class Canvas:
    """An array that is written and read in any order of boxes, with bounded memory."""

    def __init__(self, shape: Sequence[int], dtype: Any, directory: Path, max_memory_bytes: int | None = None) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self._array = np.zeros(shape, dtype) if self.nbytes <= (max_memory_bytes or MAX_IN_MEMORY_BYTES) else None
        self._blocks: list[tuple[int, Box]] = []  # with their offsets in the file
        self._bounds = np.empty((0, 2, len(shape)), int)
        if self._array is None:
            directory.mkdir(parents=True, exist_ok=True)
            if self.nbytes > shutil.disk_usage(directory).free:
                raise ValueError(f"no space left in {directory} for {self.nbytes / 1e9:,.1f} GB of temporary data")
            # Blocks are appended: with a memory map, a full disk would raise SIGBUS instead of OSError.
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)

    def write_box(self, box: Box, block: Array) -> None:
        """`block` may be kept by reference."""
        box = self._complete_box(box)
        if self._array is None:
            self._blocks.append((self._file.seek(0, os.SEEK_END), box))
            self._file.write(np.ascontiguousarray(block, self.dtype).data)
            self._file.flush()
        elif get_box_shape(box) == self.shape:
            self._array = np.ascontiguousarray(block, self.dtype).reshape(self.shape)
        else:
            self._array[to_slices(box)] = block.reshape(get_box_shape(box))

    def read_box(self, box: Box = ()) -> Array:
        box = self._complete_box(box)
        if self._array is not None:
            return self._array[to_slices(box)]
        if len(self._bounds) != len(self._blocks):
            self._bounds = np.array([_get_bounds(block_box) for _, block_box in self._blocks])
        result = np.zeros(get_box_shape(box), self.dtype)
        low, high = _get_bounds(box)
        for index in np.flatnonzero(((self._bounds[:, 0] < high) & (self._bounds[:, 1] > low)).all(1)):
            offset, block_box = self._blocks[index]
            block = np.memmap(self._file, self.dtype, "r", offset, get_box_shape(block_box))
            paste_block(result, box, block, _get_bounds(block_box)[0])
        return result

    def _complete_box(self, box: Box) -> Box:
        return box + get_full_box(self.shape[len(box) :])


def _get_bounds(box: Box) -> tuple[list[int], list[int]]:
    return [span.start for span in box], [span.stop for span in box]

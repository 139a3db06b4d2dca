"""How the inputs of snn-cluster are distributed over the CPU cores.

By default, threads open and write files while the main thread labels. Small files spend most of their time in Python
code, which holds the GIL, so a large batch of them goes to worker processes that each run all three stages.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from snn_torch.cli.file_processor import FileProcessor, FileResult
from snn_torch.cli.task_groups import MAX_GROUP_BYTES, group_tasks, label_in_groups
from snn_torch.cli.workers import map_in_processes
from snn_torch.io.files import Input
from snn_torch.io.photo import reuse_pillow_memory
from snn_torch.io.prefetch import map_prefetched

_QUEUE_DEPTH = 2  # files that threads open at once, and files that they write at once
_MAX_DECODE_BOUND_NEURONS = 32  # up to this count, labelling takes no longer than decoding
_MAX_WORKER_FILE_BYTES = 1 << 21
_MAX_WORKER_PIXELS = 1 << 24
_MIN_FILES_PER_WORKER = 16  # to amortise its start
_MAX_WORKERS = 16
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 4, 32  # files


class _InputChunk(NamedTuple):
    items: Sequence[Input]
    remaining_detail_count: int  # workers cannot share the processor's counter


def process_inputs(processor: FileProcessor, inputs: Sequence[Input]) -> Iterator[FileResult]:
    """The results, in the order of `inputs`."""
    worker_count = min(torch.get_num_threads(), len(inputs) // _MIN_FILES_PER_WORKER, _MAX_WORKERS)
    if worker_count < 2 or not _can_fork(processor) or not all(map(_is_small, inputs)):
        yield from _process_in_threads(processor, inputs)
        return
    (first_result,) = _process_in_threads(processor, inputs[:1])  # loads the kernels, which the workers inherit
    yield first_result
    # A small file can hold a large image, and every worker would hold one. The first file represents the batch.
    entry, remaining_inputs = first_result.entry, inputs[1:]
    pixel_count = sum(entry.get("sizes", ())) + entry.get("no_data", 0)
    chunk_size = _MIN_CHUNK_SIZE
    # Large chunks delay an interrupt and leave workers idle at the end, so only small images get them.
    if entry.get("unit") == "pixel":
        max_size = min(MAX_GROUP_BYTES // max(pixel_count, 1), len(remaining_inputs) // (8 * worker_count))
        chunk_size = max(_MIN_CHUNK_SIZE, min(max_size, _MAX_CHUNK_SIZE))
    results = None
    if pixel_count <= _MAX_WORKER_PIXELS:
        chunks = _split_inputs(remaining_inputs, chunk_size, processor.remaining_detail_count)
        results = map_in_processes(partial(_process_chunk, processor), chunks, worker_count)
    yield from _process_in_threads(processor, remaining_inputs) if results is None else chain.from_iterable(results)


def _can_fork(processor: FileProcessor) -> bool:
    """Neither CUDA nor the system libraries of macOS are fork-safe."""
    return sys.platform == "linux" and processor.device in ("auto", "cpu") and not torch.cuda.is_initialized()


def _is_small(item: Input) -> bool:
    try:
        return sum(path.stat().st_size for path in item.files) <= _MAX_WORKER_FILE_BYTES
    except OSError:  # the opening stage reports the error
        return True


def _split_inputs(inputs: Sequence[Input], size: int, detail_count: int) -> list[_InputChunk]:
    starts = range(0, len(inputs), size)
    return [_InputChunk(inputs[start : start + size], max(0, detail_count - start)) for start in starts]


def _process_chunk(processor: FileProcessor, chunk: _InputChunk) -> list[FileResult]:
    """Each stage takes several files in a row, which keeps its code in the CPU caches and saves 20%."""
    processor.remaining_detail_count = chunk.remaining_detail_count
    labelled = label_in_groups(processor, map(processor.open_input, chunk.items), prefetches=False)
    return [processor.write_outputs(task) for group in group_tasks(labelled) for task in group]


def _process_in_threads(processor: FileProcessor, inputs: Sequence[Input]) -> Iterator[FileResult]:
    thread_count, predictor, is_batch = torch.get_num_threads(), processor.predictor, not processor.has_single_input
    if is_batch and predictor and len(predictor.model.network.layer.thresholds) <= _MAX_DECODE_BOUND_NEURONS:
        torch.set_num_threads(max(1, thread_count - _QUEUE_DEPTH))  # idle torch threads spin, and slow the decoders
    try:
        with reuse_pillow_memory() if is_batch else nullcontext():
            labelled = label_in_groups(
                processor, map_prefetched(processor.open_input, inputs, _QUEUE_DEPTH), prefetches=True
            )
            yield from map_prefetched(processor.write_outputs, labelled, _QUEUE_DEPTH)
    finally:
        torch.set_num_threads(thread_count)

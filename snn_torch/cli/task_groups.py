"""Groups of opened inputs, which bound both a batch and the memory between two stages."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import chain

from snn_torch.cli.file_processor import FileProcessor, FileTask

MAX_GROUP_BYTES = 1 << 23  # on a CPU, a larger batch is no faster
_MAX_GPU_GROUP_BYTES = 1 << 26
_MAX_GROUP_SIZE = 256


def group_tasks(tasks: Iterable[FileTask], max_bytes: int = MAX_GROUP_BYTES) -> Iterator[list[FileTask]]:
    """A group ends once it exceeds `max_bytes`."""
    group, byte_count = list[FileTask](), 0.0
    for task in tasks:
        group.append(task)
        byte_count += task.buffered_bytes
        if byte_count > max_bytes or len(group) == _MAX_GROUP_SIZE:
            yield group
            group, byte_count = [], 0
    if group:
        yield group


def label_in_groups(processor: FileProcessor, tasks: Iterable[FileTask], prefetches: bool) -> Iterator[FileTask]:
    """With `prefetches`, a thread opens the files of the next group while this one is labelled."""
    groups = group_tasks(tasks, MAX_GROUP_BYTES if processor.device in ("auto", "cpu") else _MAX_GPU_GROUP_BYTES)
    return chain.from_iterable(map(processor.label_inputs, _prefetch_groups(groups) if prefetches else groups))


def _prefetch_groups(groups: Iterator[list[FileTask]]) -> Iterator[list[FileTask]]:
    with ThreadPoolExecutor(1) as executor:
        group = next(groups, None)
        while group:
            # A file that fills a group is large, and the opening stage already has the next ones in memory.
            future = executor.submit(copy_context().run, partial(next, groups, None)) if len(group) > 1 else None
            yield group
            group = future.result() if future else next(groups, None)

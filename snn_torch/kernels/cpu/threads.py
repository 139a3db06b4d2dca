"""Divides rows among threads.

The loops release the GIL and run on torch's OpenMP threads. Those spin for milliseconds after each torch operation, so
a second pool would compete with them for cores. Numba's `parallel=True` is not fork-safe and changes their number.

Costs are estimates, in units of one table lookup.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import torch

_WORKER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# The entry point of `#pragma omp parallel` in GCC's interface, which LLVM's and Intel's runtimes offer on Unix too.
_GOMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_GOMP_PARALLEL_ADDRESS = _GOMP_PARALLEL and ctypes.cast(_GOMP_PARALLEL, ctypes.c_void_p).value
# The overheads of dispatching a Python task and a chunk of a compiled loop.
_MIN_TASK_COST = 1 << 16
_MIN_CHUNK_COST = 1 << 13 if _GOMP_PARALLEL else 1 << 18
MIN_PARALLEL_COST = 2 * _MIN_CHUNK_COST

if hasattr(os, "register_at_fork"):  # a child process inherits no threads, and would deadlock waiting for them
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def run_tasks(tasks: Sequence[Callable[[], None]], total_cost: int) -> None:
    """The first exception cancels the remaining tasks, and is re-raised."""
    pending = iter(list(tasks))  # the GIL makes a list iterator thread-safe
    failures, thread_count = list[BaseException](), torch.get_num_threads()

    def drain_queue(_: object = None) -> None:
        try:
            for task in pending:
                if failures:
                    break
                task()
        except BaseException as failure:  # exceptions cannot propagate through the C runtime
            failures.append(failure)

    if min(thread_count, len(tasks), total_cost // _MIN_TASK_COST) < 2:
        drain_queue()
    elif _GOMP_PARALLEL is not None:
        _GOMP_PARALLEL(_WORKER_TYPE(drain_queue), None, thread_count, 0)
    else:
        with ThreadPoolExecutor(thread_count) as pool:
            pool.map(drain_queue, range(thread_count))
    if failures:
        raise failures[0]


def count_tasks(
    row_count: int, row_cost: int, setup_cost: int = 0, job_count: int = 1, tasks_per_thread: int = 1
) -> int:
    """The number of tasks for each of `job_count` concurrent jobs."""
    max_task_count = min(tasks_per_thread * torch.get_num_threads() // job_count, row_count)
    return max(1, min(max_task_count, row_count * row_cost // (_MIN_TASK_COST + setup_cost)))


def split_rows(row_count: int, row_cost: int, tasks_per_thread: int = 1) -> list[tuple[int, int]]:
    task_count = count_tasks(row_count, row_cost, tasks_per_thread=tasks_per_thread)
    return list(pairwise(row_count * task // task_count for task in range(task_count + 1)))


def run_parallel(loop: Callable[..., Any], row_count: int, row_cost: int, *arguments: object) -> Any:
    """Run a compiled `loop(span, *arguments)` on all rows. If it returns counts, return their sum."""
    return run_chunks(loop, row_count, count_chunks(row_count, row_cost), *arguments)


def count_chunks(row_count: int, row_cost: int, min_chunk_rows: int = 1) -> int:
    """For load balancing, a thread gets up to four chunks, if each still has `min_chunk_rows`."""
    thread_count = torch.get_num_threads()
    # Every thread wakes, even if no chunk remains for it, so the overhead grows with their number.
    if thread_count == 1 or row_count * row_cost < _MIN_CHUNK_COST * (2 + thread_count // 4):
        return 1
    chunks_per_thread = min(max(row_count // (thread_count * min_chunk_rows), 1), 4)
    return min(thread_count * chunks_per_thread, row_count, row_count * row_cost // _MIN_CHUNK_COST)


def run_chunks(loop: Callable[..., Any], row_count: int, chunk_count: int, *arguments: object) -> Any:
    if chunk_count == 1:
        return loop((0, 0, row_count, 1, 1, 0), *arguments)
    if _GOMP_PARALLEL_ADDRESS:
        return loop((0, 0, row_count, chunk_count, torch.get_num_threads(), _GOMP_PARALLEL_ADDRESS), *arguments)
    counts = list[Any]()

    def run_chunk(chunk: int) -> None:
        start, stop = row_count * chunk // chunk_count, row_count * (chunk + 1) // chunk_count
        counts.append(loop((chunk, start, stop, 1, 1, 0), *arguments))

    run_tasks([partial(run_chunk, chunk) for chunk in range(chunk_count)], chunk_count * _MIN_TASK_COST)
    return sum(filter(None, counts))

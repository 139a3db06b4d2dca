"""Prefetching on background threads. Decoders, compressors and the kernels all release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context


def map_prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], depth: int = 1
) -> Iterator[Result]:
    """`map`, with up to `depth` calls running on other threads. `items` is iterated on the caller's thread."""
    with ThreadPoolExecutor(depth) as executor:
        yield from iterate_results((executor.submit(copy_context().run, function, item) for item in items), depth)


def iterate_results[Result](futures: Iterable[Future[Result]], depth: int) -> Iterator[Result]:
    """The results in order. `futures` is advanced only while at most `depth` are pending."""
    pending: deque[Future[Result]] = deque()
    for future in futures:
        pending.append(future)
        while pending and (len(pending) > depth or pending[0].done()):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()

"""Compiled loops on OpenMP threads, and on the fallback thread pool."""

import sys

import numpy as np
import pytest
from numba import njit

from snn_torch import SpikingClusterer
from snn_torch.kernels.cpu import threads as threading
from snn_torch.kernels.cpu.openmp import fork_counted_range
from snn_torch.kernels.cpu.threads import run_chunks


@njit(nogil=True)
def visit_rows(span, visits, chunk_indices, allocation_bytes):
    start, stop, count = fork_counted_range(span)
    for row in range(start, stop):
        visits[row] += 1
        chunk_indices[row] = span[0]
        count += row + len(np.empty(allocation_bytes, np.uint8))
    return count


@pytest.fixture(params=["openmp", "thread_pool"])
def thread_backend(request, monkeypatch, threads):
    threads(3)
    if request.param == "thread_pool":
        monkeypatch.setattr(threading, "_GOMP_PARALLEL", None)
        monkeypatch.setattr(threading, "_GOMP_PARALLEL_ADDRESS", None)


@pytest.mark.parametrize(("row_count", "chunk_count"), [(0, 1), (5, 1), (2, 2), (7, 3), (1001, 12)])
def test_each_row_is_processed_once_and_counts_are_summed(thread_backend, row_count, chunk_count):
    visits, chunk_indices = np.zeros((2, row_count), int)
    reference_count = sys.getrefcount(visits)
    assert run_chunks(visit_rows, row_count, chunk_count, visits, chunk_indices, 0) == sum(range(row_count))
    assert (visits == 1).all()
    assert chunk_indices.tolist() == sorted(chunk_indices)
    assert set(np.bincount(chunk_indices, minlength=chunk_count)) <= {
        row_count // chunk_count,
        -(-row_count // chunk_count),
    }
    assert sys.getrefcount(visits) == reference_count


def test_memory_error_in_a_chunk_propagates(thread_backend):
    with pytest.raises(MemoryError):
        run_chunks(visit_rows, 100, 4, *np.zeros((2, 100), int), 2**60)


def test_labels_and_errors_do_not_depend_on_the_thread_count(thread_backend, threads, rng):
    model = SpikingClusterer(20, max_epochs=3, random_state=0).fit(x := rng.random((40_000, 17)))
    parallel_labels = model.predict(x[:30_000])
    threads(1)
    assert np.array_equal(SpikingClusterer(20, max_epochs=3, random_state=0).fit_predict(x)[:30_000], parallel_labels)
    threads(4)  # more chunks than the scratch buffer was allocated for
    assert np.array_equal(model.predict(x), model.labels_)
    x[29_000, 3] = np.inf
    for values in (x, x[:30_000]):
        with pytest.raises(ValueError, match="first in row 29000"):
            model.predict(values)

"""The loop that finds the first few neurons to fire for each row."""

from functools import partial

import numpy as np

from snn_torch.kernels.cpu.compilation import Array, compile_loop
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.threshold_crossing import LANES, find_winner, get_tile_rows, write_crossings


@partial(compile_loop, allocates=True)
def first_spikes_loop(span: Span, levels: Array, table: Array, crossings: Array, neurons: Array) -> None:
    """Write each row's earliest crossings and their neurons, in ascending order. A missing spike has the neuron -1."""
    (start, stop), shape = fork_range(span), (table.shape[0], table.shape[2], table.shape[3])
    times = np.empty((get_tile_rows(shape), shape[1] * LANES), np.float32)
    for first in range(start, stop, len(times)):
        tile = levels[first : min(first + len(times), stop)]
        write_crossings(tile, table, shape, times)
        for rank in range(crossings.shape[1]):
            for row in range(len(tile)):  # the inner loop, because rows are independent
                crossing, neuron = find_winner(times, row, shape[1])
                crossings[first + row, rank], neurons[first + row, rank] = crossing, neuron
                times[row, max(neuron, 0)] = np.inf

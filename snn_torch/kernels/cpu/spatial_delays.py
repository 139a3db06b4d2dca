"""Labels an image with `SpatialDelays`. Inside a region the delays alone decide, and the pixels are never read.

A line of pixels is divided into segments, each from one cell centre to the next. `segment_labels` holds the label that
the delays decide for each segment, or -1 if it is undecided.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.kernels.cpu.colour_bounds import ColourBounds, is_close_to_first
from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    load_byte,
    load_entry,
    load_vector,
    pack_mask,
    reduce_min,
    store_entry,
)
from snn_torch.kernels.cpu.threads import run_parallel, run_tasks, split_rows
from snn_torch.kernels.cpu.threshold_crossing import (
    LANES,
    TableShape,
    find_delayed_winner,
    interpolate_delays,
    resolve_shape,
)
from snn_torch.kernels.interface import SpatialDelays
from snn_torch.shapes import Patterns

_UNDECIDED = -2
DelayField = tuple[Array, int, int, int]  # `SpatialDelays`, with whole blocks of neurons


def pack_delays(delays: SpatialDelays, pixel_count: int, neuron_count: int) -> DelayField:
    if delays.steps.shape[2] != neuron_count or pixel_count % delays.width:  # the loops check no bounds
        raise ValueError(
            f"delays of shape {list(delays.steps.shape)} and width {delays.width} "
            f"do not fit {pixel_count} pixels of {neuron_count} neurons"
        )
    shape = *delays.steps.shape[:2], neuron_count + -neuron_count % LANES
    padded = np.full(shape, 1e30, np.float32)  # a padding lane is never the minimum
    padded[..., :neuron_count] = delays.steps.numpy()
    return padded, delays.cell_size, delays.first_line, delays.width


def add_delays(lateness: Array, field: DelayField, weight: float) -> None:
    width = field[3]
    line_cost = width * lateness.shape[1] // LANES
    run_parallel(_add_delays_loop, len(lateness) // width, line_cost, lateness, field, np.float32(weight))


def write_delayed_winners(
    x: Patterns,
    encode: Callable[[Patterns], Array],
    table: Array,
    static_shape: TableShape,
    field: DelayField,
    max_leads: Array | None,
    colour_bounds: ColourBounds,
    out: Array,
) -> None:
    """`max_leads` is from `compute_max_leads`. If it is None, every segment is undecided.

    With `colour_bounds`, those leads hold only for the pixels that pass their test, and other pixels are undecided.
    """
    column_count, width = field[0].shape[1], field[3]
    line_ranges = split_rows(len(x) // width, width, tasks_per_thread=2)
    segment_labels = np.full((len(x) // width, column_count + 1), -1, np.int8)
    counts = [(stop - start) * width for start, stop in line_ranges]  # of undecided pixels
    if max_leads is None:
        out.fill(_UNDECIDED)
    else:
        bounds = max_leads, colour_bounds
        pixels, buffers = _view_bytes(x.contiguous()), [x.new_empty(count, x.shape[1]) for count in counts]

        def run_task(task: int) -> None:
            start, stop = line_ranges[task]
            buffer = _view_bytes(buffers[task])
            counts[task] = _label_certain_segments(start, stop, pixels, field, bounds, segment_labels, buffer, out)

        run_tasks([partial(run_task, task) for task in range(len(line_ranges))], len(x))
        x = torch.cat([buffer[:count] for buffer, count in zip(buffers, counts, strict=True)])
    if len(x):
        levels, loop = encode(x), _compile_delayed_loop(static_shape)
        jobs = zip(line_ranges, accumulate([0, *counts]), strict=False)
        tasks = [partial(loop, *lines, levels[first:], table, field, segment_labels, out) for lines, first in jobs]
        run_tasks(tasks, levels.size * table.shape[2])


def _view_bytes(x: Patterns) -> Array:
    return x.view(-1).view(torch.uint8).numpy()


@inline_helper
def _locate_line(delays: Array, cell_size: int, y: int) -> tuple[int, int, float]:
    """The lines of cells above and below pixel line `y`, and its fractional position between them."""
    position = min(max((y + 0.5) / cell_size - 0.5, 0.0), len(delays) - 1.0)
    return int(position), min(int(position) + 1, len(delays) - 1), position - int(position)


@inline_helper
def _interpolate_line(delays: Array, above: int, below: int, position: float, line: Array) -> None:
    """Interpolate between two lines of cells. The outermost cells are repeated, for the pixels beyond their centres."""
    (_, column_count, neuron_count), like = delays.shape, load_vector(delays, 0, LANES)
    upper_delays, lower_delays = delays[above], delays[below]
    fraction = broadcast_scalar(position, like)
    block_count = neuron_count // LANES
    for index in range(column_count * block_count):
        origin = load_entry(upper_delays, index, like)
        store_entry(line, block_count + index, origin + fraction * (load_entry(lower_delays, index, like) - origin))
    for block in range(block_count):
        store_entry(line, block, load_entry(line, block_count + block, like))
        last = column_count * block_count + block
        store_entry(line, last + block_count, load_entry(line, last, like))


@inline_helper
def _find_certain_winner(line: Array, column: int, max_leads: Array) -> int:
    """The neuron whose delay is the lowest by more than any pixel can compensate; or -1."""
    block_count, like = line.shape[1] // LANES, load_vector(line, 0, LANES)
    min_delay, winner, contenders = broadcast_scalar(np.inf, like), 0, 0
    for block in range(block_count):
        delays = load_entry(line, column * block_count + block, like)
        if pack_mask(delays < min_delay):
            min_delay = broadcast_scalar(reduce_min(delays), like)
            winner = min(block * LANES + trailing_zeros(pack_mask(delays <= min_delay)), len(max_leads) - 1)
    for block in range(block_count):
        gaps = load_entry(line, column * block_count + block, like) - min_delay
        contenders |= pack_mask(gaps <= load_entry(max_leads, winner * block_count + block, like))
    return -1 if contenders else winner


@inline_helper
def _get_segment_start(column: int, cell_size: int, column_count: int, width: int) -> int:
    return min(max(column * cell_size - (cell_size + 1) // 2, 0), width) if column <= column_count else width


@inline_helper
def _get_segment(column: int, cell_size: int, column_count: int, width: int) -> tuple[int, int]:
    start = _get_segment_start(column, cell_size, column_count, width)
    return start, _get_segment_start(column + 1, cell_size, column_count, width)


@inline_helper
def _locate_pixel(x: int, column: int, cell_size: int) -> np.float32:
    """A pixel's fractional position within its segment."""
    return (np.float32(x) - np.float32((column - 0.5) * cell_size - 0.5)) * np.float32(1 / cell_size)


@inline_helper
def _label_similar_colours(
    pixels: Array, span: Any, colour_bounds: Any, label: int, gathered: Array, count: int, out: Array
) -> int:
    """Give `label` to each RGB pixel that it is certain to win. Gather the others, and return the new count."""
    for pixel in range(span[0], span[1]):
        red, green, blue = (
            load_byte(pixels, 3 * pixel),
            load_byte(pixels, 3 * pixel + 1),
            load_byte(pixels, 3 * pixel + 2),
        )
        if is_close_to_first(colour_bounds, red, green, blue, label):
            out[np.uint64(pixel)] = label
        else:
            out[np.uint64(pixel)] = _UNDECIDED
            gathered[3 * count], gathered[3 * count + 1], gathered[3 * count + 2] = red, green, blue
            count += 1
    return count


@partial(compile_loop, allocates=True)
def _add_delays_loop(span: Span, lateness: Array, field: Any, weight: np.float32) -> None:
    start, stop = fork_range(span)
    delays, cell_size, first_line, width = field
    scale = broadcast_scalar(weight, load_vector(lateness, 0, LANES))
    column_count, block_count = delays.shape[1], delays.shape[2] // LANES
    line = np.empty((column_count + 2, delays.shape[2]), np.float32)
    for y in range(start, stop):
        upper_line, lower_line, fraction = _locate_line(delays, cell_size, first_line + y)
        _interpolate_line(delays, upper_line, lower_line, fraction, line)
        for column in range(column_count + 1):
            for block in range(block_count):
                for x in range(*_get_segment(column, cell_size, column_count, width)):
                    index = (y * width + x) * block_count + block
                    delay = interpolate_delays((line, column, _locate_pixel(x, column, cell_size)), block)
                    store_entry(lateness, index, (load_entry(lateness, index, scale) + delay) * scale)


@partial(compile_loop, allocates=True)
def _label_certain_segments(
    start: int,
    stop: int,
    pixels: Array,
    field: Any,
    bounds: Any,
    segment_labels: Array,
    gathered: Array,
    out: Array,
) -> int:
    """Label the segments whose two ends have the same certain winner. Gather and count the other pixels."""
    delays, cell_size, first_line, width = field
    max_leads, colour_bounds = bounds
    count: Any = np.int64(0)
    pixel_bytes = len(pixels) // len(out)
    column_count = delays.shape[1]
    line = np.empty((column_count + 2, delays.shape[2]), np.float32)
    centres = np.empty((len(delays), column_count + 2), np.int8)
    # Delays are linear between cell centres, so a winner that is certain at both is certain in between.
    first_cell_line = _locate_line(delays, cell_size, first_line + start)[0]
    last_cell_line = _locate_line(delays, cell_size, first_line + stop - 1)[1]
    for cell_line in range(first_cell_line, last_cell_line + 1):
        _interpolate_line(delays, cell_line, cell_line, 0.0, line)
        for column in range(column_count + 2):
            centres[cell_line, column] = _find_certain_winner(line, column, max_leads)
    ends = np.empty(column_count + 2, np.int8)
    for y in range(start, stop):
        upper_line, lower_line, fraction = _locate_line(delays, cell_size, first_line + y)
        _interpolate_line(delays, upper_line, lower_line, fraction, line)
        above, below = centres[upper_line], centres[lower_line]
        line_labels = segment_labels[y]
        run_start = 0
        for column in range(column_count + 2):
            is_same = above[column] == below[column]
            ends[column] = above[column] if is_same else _find_certain_winner(line, column, max_leads)
        for column in range(column_count + 1):
            line_labels[column] = ends[column] if ends[column] == ends[column + 1] else -1
        for column in range(1, column_count + 2):
            if column <= column_count and line_labels[np.uint64(column)] == line_labels[np.uint64(run_start)]:
                continue
            first = y * width + _get_segment_start(run_start, cell_size, column_count, width)
            last = y * width + _get_segment_start(column, cell_size, column_count, width)
            label = line_labels[run_start]
            if label >= 0 and len(colour_bounds[0]) > 0:
                for segment in range(run_start, column):
                    left, right = _get_segment(segment, cell_size, column_count, width)
                    span, previous_count = (y * width + left, y * width + right), count
                    count = _label_similar_colours(pixels, span, colour_bounds, label, gathered, count, out)
                    line_labels[segment] = label if count == previous_count else -1
            elif label >= 0:
                out[first:last] = label
            else:
                out[first:last] = _UNDECIDED
                source, target = pixels[pixel_bytes * first : pixel_bytes * last], gathered[pixel_bytes * count :]
                for i in range(len(source)):
                    target[i] = source[i]
                count += last - first
            run_start = column
    return count


@cache
def _compile_delayed_loop(static_shape: TableShape) -> Callable[..., None]:
    """Find the winners of the undecided pixels, which are consecutive in `levels`."""

    def delayed_loop(
        start: int, stop: int, levels: Array, table: Array, field: Any, segment_labels: Array, out: Array
    ) -> None:
        shape, (delays, cell_size, first_line, width) = resolve_shape(static_shape, table), field
        column_count, count = delays.shape[1], np.int64(0)
        line = np.empty((column_count + 2, delays.shape[2]), np.float32)
        for y in range(start, stop):
            upper_line, lower_line, fraction = _locate_line(delays, cell_size, first_line + y)
            _interpolate_line(delays, upper_line, lower_line, fraction, line)
            for column in range(column_count + 1):
                if segment_labels[y, column] >= 0:
                    continue
                for x in range(*_get_segment(column, cell_size, column_count, width)):
                    if out[np.uint64(y * width + x)] != _UNDECIDED:
                        continue
                    position = line, column, _locate_pixel(x, column, cell_size)
                    out[np.uint64(y * width + x)] = find_delayed_winner(levels, count, table, shape, position)
                    count += 1

    return compile_loop(delayed_loop, *static_shape, allocates=True)

"""The loops of spatial context.

A cell's channels occupy the lanes of a vector, without padding: surplus lanes hold the next cell's channels, and are
overwritten when that cell is processed. If `static_channels` is nonzero, a vector holds a whole run of cells.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from snn_torch.functional.context import MIN_GATE, SERIES, SQUARINGS
from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.planar_layout import RUN_LENGTH
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    convert_to_float,
    count_lanes,
    load_byte,
    load_entry,
    load_like,
    load_vector,
    reduce_max,
    reduce_min,
    repeat_lanes,
    select_lanes,
    store_entry,
    store_vector,
    take_maximum,
)
from snn_torch.kernels.cpu.threshold_crossing import LANES

_TILE_CELLS = 512
_SERIES = np.array(SERIES, np.float32)


@partial(compile_loop, allocates=True)
def cell_means_loop(span: Span, image: Array, lines: Array, columns: Array, samples_per_side: int, out: Array) -> None:
    """Whole lines are summed first, because that is a flat loop."""
    start, stop = fork_range(span)
    band_count, flat = image.shape[2], image.reshape(len(image), -1)
    sums, means = np.empty(flat.shape[1] + LANES, np.uint16), np.empty(out[0].size + LANES, np.float32)
    for cell_line in range(start, stop):
        sampled_lines = lines[cell_line * samples_per_side : (cell_line + 1) * samples_per_side]
        sums[:] = 0
        for line in sampled_lines:
            pixels = flat[line]
            for i in range(len(pixels)):
                sums[i] += pixels[i]
        for cell_column in range(out.shape[1]):
            first, last = cell_column * samples_per_side, min((cell_column + 1) * samples_per_side, len(columns))
            for band in range(0, band_count, LANES):
                total = broadcast_scalar(0, load_vector(sums, 0, LANES))
                for column in range(first, last):
                    total = total + load_vector(sums, columns[np.uint64(column)] * band_count + band, LANES)
                pixel_count = broadcast_scalar(len(sampled_lines) * (last - first), convert_to_float(total))
                store_vector(means, cell_column * band_count + band, convert_to_float(total) / pixel_count)
        target = out[cell_line].reshape(-1)
        for i in range(len(target)):
            target[i] = means[i]


@cache
def compile_distances_loop(static_channels: int) -> Callable[..., None]:
    """Squared level differences are integers, so their sums are exact in any order."""

    def distances_loop(span: Span, levels: Array, offsets: Array, extra_weight: np.float32, out: Array) -> None:
        start, stop = fork_range(span)
        cell_count = len(levels)
        feature_count = static_channels or levels.shape[1]
        flat = levels.reshape(-1)
        squares = np.empty(_TILE_CELLS * feature_count, np.uint16)
        for axis, offset in enumerate(offsets):
            out[axis, max(start, cell_count - offset) : stop] = 0
            for first in range(start, min(stop, cell_count - offset), _TILE_CELLS):
                count, target = min(_TILE_CELLS, min(stop, cell_count - offset) - first), out[axis, first:]
                origins, neighbours = flat[first * feature_count :], flat[(first + offset) * feature_count :]
                for i in range(count * feature_count):
                    squares[i] = (load_byte(neighbours, i) - load_byte(origins, i)) ** 2
                for cell in range(count):
                    square = np.int32(0)
                    for feature in range(feature_count):
                        square = np.int32(square + squares[np.uint64(cell * feature_count + feature)])
                    first_square = np.float32(squares[np.uint64(cell * feature_count)])
                    target[cell] = np.float32(square) + extra_weight * first_square

    return compile_loop(distances_loop, static_channels, allocates=True)


@inline_helper
def compute_gates(t: Any) -> Any:
    """`context.write_gates` for a vector of scaled squared distances."""
    root = t * broadcast_scalar(_SERIES[0], t) + broadcast_scalar(_SERIES[1], t)
    for term in range(2, len(_SERIES)):
        root = root * t + broadcast_scalar(_SERIES[term], t)
    for _ in range(SQUARINGS):
        root = root * root
    gates = broadcast_scalar(1, t) / root
    return select_lanes(broadcast_scalar(MIN_GATE, t) < gates, gates, broadcast_scalar(0, t))


@partial(compile_loop, allocates=True)
def gates_loop(span: Span, t: Array, out: Array) -> None:
    (start, stop), buffer = fork_range(span), np.zeros(RUN_LENGTH, np.float32)
    like = load_vector(buffer, 0, RUN_LENGTH)
    vector_stop = start + (stop - start) // RUN_LENGTH * RUN_LENGTH
    for index in range(start, vector_stop, RUN_LENGTH):
        store_vector(out, index, compute_gates(load_vector(t, index, RUN_LENGTH)))
    for cell in range(vector_stop, stop):
        store_vector(buffer, 0, compute_gates(broadcast_scalar(t[cell], like)))
        out[cell] = buffer[0]


@compile_loop
def double_gates_loop(span: Span, half_gates: Array, half_offset: int, out: Array) -> None:
    """The gates of links that span two shorter links."""
    start, stop = fork_range(span)
    first_halves = half_gates[start:stop]
    second_halves = half_gates[start + half_offset : stop + half_offset]
    target = out[start:stop]
    for cell in range(len(second_halves)):
        gate = first_halves[cell] * second_halves[cell]
        target[cell] = gate if gate > np.float32(MIN_GATE) else 0
    for cell in range(len(second_halves), len(target)):
        target[cell] = 0


@inline_helper
def sum_neighbours(source: Array, index: int, stride: int, next_gates: Any, previous_gates: Any) -> Any:
    """The values at the flat `index`, plus their neighbours `stride` before and after, each weighted by its gate."""
    return (
        load_like(source, index, next_gates)
        + load_like(source, index + stride, next_gates) * next_gates
        + load_like(source, index - stride, next_gates) * previous_gates
    )


@inline_helper
def _diffuse_cells(
    source: Array,
    target: Array,
    start_index: int,
    channel_count: int,
    offset: int,
    next_gates: Array,
    previous_gates: Array,
) -> None:
    """The means along one link, for `len(next_gates)` cells from the flat `start_index`."""
    one = broadcast_scalar(1, load_vector(source, 0, LANES))
    # In reverse, so that the vectors with surplus lanes are stored first.
    for first in range(start_index + ((channel_count - 1) & -LANES), start_index - 1, -LANES):
        for i in range(len(next_gates)):
            next_gate = broadcast_scalar(next_gates[i], one)
            previous_gate = broadcast_scalar(previous_gates[i], one)
            index = first + i * channel_count
            sums = sum_neighbours(source, index, offset * channel_count, next_gate, previous_gate)
            store_vector(target, index, sums / (one + next_gate + previous_gate))


@inline_helper
def _diffuse_runs(
    source: Array, target: Array, start_index: int, like: Any, offset: int, next_gates: Array, previous_gates: Array
) -> None:
    """`_diffuse_cells` for runs of cells whose channels fill a vector like `like`. The last two runs may overlap."""
    channel_count = count_lanes(like) // RUN_LENGTH
    for first in range(0, len(next_gates), RUN_LENGTH):
        cell = min(first, len(next_gates) - RUN_LENGTH)
        next_run = load_vector(next_gates, cell, RUN_LENGTH)
        previous_run = load_vector(previous_gates, cell, RUN_LENGTH)
        index = start_index + cell * channel_count
        repeated_next, repeated_previous = repeat_lanes(next_run, like), repeat_lanes(previous_run, like)
        sums = sum_neighbours(source, index, offset * channel_count, repeated_next, repeated_previous)
        store_vector(target, index, sums / repeat_lanes(broadcast_scalar(1, next_run) + next_run + previous_run, like))


@inline_helper
def round_level(level: np.float32) -> np.int32:
    """Adding 2^23 rounds to an integer. For `np.rint`, LLVM emits a load that crashes on CPUs without AVX."""
    return np.float32(level + np.float32(2**23)).view(np.int32) & 0xFF


@cache
def compile_diffusion_loop(is_rounded: bool, static_channels: int) -> Callable[..., None]:
    """`context.diffuse_values` for a range of windows of `size` cells. The halo shrinks with each link."""
    lane_count = RUN_LENGTH * max(static_channels, 1)

    def diffusion_loop(span: Span, size: int, halo: int, values: Array, links: Any, out: Array) -> None:
        start, stop = fork_range(span)
        (cell_count, channel_count), (offsets, gates) = values.shape, links
        padding = gates.shape[1] - cell_count
        buffers = np.empty((2, (size + 2 * halo) * channel_count + LANES), np.float32)
        for first in range(start * size, min(stop * size, cell_count), size):
            last = min(first + size, cell_count)
            margin = halo
            source, target = buffers[0], buffers[1]
            low, high = max(first - margin, 0), min(last + margin, cell_count)
            before, after = (low - first + halo) * channel_count, (high - first + halo) * channel_count
            for buffer in buffers:  # gates that leave the image are 0, but 0 times uninitialised memory can be NaN
                buffer[max(before - padding * channel_count, 0) : before] = 0
                buffer[after : after + padding * channel_count + LANES] = 0
            inputs, destination = values[low:high].reshape(-1), source[before:]
            for i in range(len(inputs)):
                destination[i] = inputs[i]
            for link, offset in enumerate(offsets):
                margin -= offset
                low, high = max(first - margin, 0), min(last + margin, cell_count)
                next_gates = gates[link, padding + low : padding + high]
                previous_gates = gates[link, padding + low - offset :]
                start_index = (low - first + halo) * channel_count
                if static_channels and high - low >= RUN_LENGTH:
                    like = load_vector(source, 0, lane_count)
                    _diffuse_runs(source, target, start_index, like, offset, next_gates, previous_gates)
                else:
                    _diffuse_cells(source, target, start_index, channel_count, offset, next_gates, previous_gates)
                source, target = target, source
            means, destination = out[first:last].reshape(-1), source[halo * channel_count :]
            for i in range(len(means)):
                means[i] = round_level(destination[i]) if is_rounded else destination[i]

    return compile_loop(diffusion_loop, is_rounded, static_channels, allocates=True)


@inline_helper
def _write_firing_times(lateness: Array, delays: Array, cell: int, block_count: int, out: Array) -> Any:
    """Write a cell's firing times. Returns the earliest, in every lane."""
    first = broadcast_scalar(np.inf, load_vector(lateness, 0, LANES))
    for index in range(cell * block_count, (cell + 1) * block_count):
        times = store_entry(out, index, load_entry(lateness, index, first) + load_entry(delays, index, first))
        first = select_lanes(times < first, times, first)
    return broadcast_scalar(reduce_min(first), first)


@compile_loop
def spatial_delays_loop(
    span: Span, lateness: Array, delays: Array, max_delay: np.float32, weight: np.float32, out: Array
) -> None:
    (start, stop), block_count = fork_range(span), lateness.shape[1] // LANES
    for cell in range(start, stop):
        first = _write_firing_times(lateness, delays, cell, block_count, out)
        for index in range(cell * block_count, (cell + 1) * block_count):
            gaps, max_gap = load_entry(out, index, first) - first, broadcast_scalar(max_delay, first)
            store_entry(out, index, select_lanes(max_gap < gaps, max_gap, gaps) / broadcast_scalar(weight, first))


@compile_loop
def mark_winners_loop(span: Span, lateness: Array, delays: Array) -> None:
    """Replace each neuron's delay with 1 if it fires first, and otherwise with 0."""
    start, stop = fork_range(span)
    block_count, zero = lateness.shape[1] // LANES, broadcast_scalar(0, load_vector(lateness, 0, LANES))
    for cell in range(start, stop):
        first = _write_firing_times(lateness, delays, cell, block_count, delays)
        for index in range(cell * block_count, (cell + 1) * block_count):
            is_first = load_entry(delays, index, zero) <= first
            store_entry(delays, index, select_lanes(is_first, broadcast_scalar(1, zero), zero))


@compile_loop
def excitation_delays_loop(span: Span, excitation: Array, strength: np.float32) -> None:
    """Replace each neuron's excitation with its delay relative to the most excited neuron."""
    start, stop = fork_range(span)
    block_count, zero = excitation.shape[1] // LANES, broadcast_scalar(0, load_vector(excitation, 0, LANES))
    for cell in range(start, stop):
        maximum = zero
        for index in range(cell * block_count, (cell + 1) * block_count):
            maximum = take_maximum(maximum, load_entry(excitation, index, zero))
        maximum = broadcast_scalar(reduce_max(maximum), zero)
        for index in range(cell * block_count, (cell + 1) * block_count):
            gaps = maximum - load_entry(excitation, index, zero)
            store_entry(excitation, index, gaps * broadcast_scalar(strength, zero))

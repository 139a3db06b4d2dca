"""The loop that projects spectra onto their principal axes.

A vector holds each component's products with a few adjacent bands. All are integers, so the sum is exact in any order.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.quantisation import TILE_SIZE
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    count_lanes,
    join_vectors,
    load_byte,
    load_entry,
    load_like,
    load_vector,
    multiply_add,
    store_vector,
    take_even_lanes,
    take_odd_lanes,
    tile_lanes,
)
from snn_torch.kernels.cpu.threads import run_parallel

MAX_COMPONENTS = 16  # the lanes of a vector
_ROW_GROUP = 8  # rows that reuse each load of the axes


def project_spectra(levels: Array, axes: Array, centre: Array | float, with_lengths: bool) -> tuple[Array, Array]:
    """Spectra projected onto [bands, components] `axes`, minus `centre`; and their lengths, or an empty array."""
    (band_count, component_count), row_count = axes.shape, len(levels)
    group_size = 4 if component_count <= 4 else 2 if component_count <= 8 else 1
    padded = np.zeros((band_count + -band_count % group_size + 1, MAX_COMPONENTS // group_size), np.float32)
    padded[:band_count, :component_count], padded[-1, :component_count] = axes, centre
    groups = padded[:-1].reshape(-1, group_size, padded.shape[1]).swapaxes(1, 2).copy()
    out = np.empty((row_count, component_count), np.float32)
    lengths = np.empty(row_count if with_lengths else 0, np.float32)
    loop = _compile_project_loop(group_size)
    run_parallel(loop, row_count, 1 + len(groups) // 2, levels, groups, padded[-1], out, lengths)
    return out, lengths


@inline_helper
def _load_two_rows(spectra: Array, offset: int, band_count: int, group_like: Any, like: Any) -> Any:
    """One group of bands from each of two consecutive rows, each tiled to the lane count of `like`."""
    first = tile_lanes(load_like(spectra, offset, group_like), like)
    return join_vectors(first, tile_lanes(load_like(spectra, offset + band_count, group_like), like))


@inline_helper
def _load_four_rows(spectra: Array, offset: int, band_count: int, group_like: Any, like: Any) -> Any:
    first = _load_two_rows(spectra, offset, band_count, group_like, like)
    return join_vectors(first, _load_two_rows(spectra, offset + 2 * band_count, band_count, group_like, like))


@inline_helper
def _sum_products(spectra: Array, row: int, band_count: int, groups: Array, group_like: Any) -> Any:
    like = load_vector(groups, 0, MAX_COMPONENTS)
    low_sums = high_sums = broadcast_scalar(0, _load_four_rows(spectra, row * band_count, band_count, group_like, like))
    for group in range(len(groups)):
        axes = tile_lanes(load_entry(groups, group, like), low_sums)
        offset = row * band_count + group * count_lanes(group_like)
        low_sums = multiply_add(_load_four_rows(spectra, offset, band_count, group_like, like), axes, low_sums)
        offset += 4 * band_count
        high_sums = multiply_add(_load_four_rows(spectra, offset, band_count, group_like, like), axes, high_sums)
    return join_vectors(low_sums, high_sums)


@cache
def _compile_project_loop(group_size: int) -> Callable[..., None]:
    padded_count = MAX_COMPONENTS // group_size
    has_two_bands, has_four_bands = group_size == 2, group_size == 4

    def project_loop(span: Span, levels: Array, groups: Array, centre: Array, out: Array, lengths: Array) -> None:
        start, stop = fork_range(span)
        band_count, component_count = levels.shape[1], out.shape[1]
        tile_rows = _ROW_GROUP * (1 + TILE_SIZE // band_count)
        spectra = np.zeros(tile_rows * band_count + group_size, np.float32)
        projections = np.empty(tile_rows * padded_count, np.float32)
        for first in range(start, stop, tile_rows):
            row_count = min(tile_rows, stop - first)
            source, target = levels[first : first + row_count].reshape(-1), out[first : first + row_count].reshape(-1)
            for i in range(len(source)):
                spectra[i] = source[i]
            for row in range(row_count if len(lengths) else 0):
                square = np.uint32(0)
                for band in range(row * band_count, (row + 1) * band_count):
                    square = np.uint32(square + load_byte(source, band) * load_byte(source, band))
                lengths[first + row] = np.sqrt(np.float64(square))
            for row in range(0, row_count, _ROW_GROUP):
                sums = _sum_products(spectra, row, band_count, groups, load_vector(spectra, 0, group_size))
                if has_four_bands:
                    halves = take_even_lanes(sums) + take_odd_lanes(sums)
                    store_vector(projections, row * padded_count, take_even_lanes(halves) + take_odd_lanes(halves))
                elif has_two_bands:
                    store_vector(projections, row * padded_count, take_even_lanes(sums) + take_odd_lanes(sums))
                else:
                    store_vector(projections, row * padded_count, sums)
            centre_vector = load_vector(centre, 0, padded_count)
            for row in range(row_count):  # the next row overwrites the padding lanes
                centred = load_entry(projections, row, centre_vector) - centre_vector
                store_vector(projections, row * component_count, centred)
            for i in range(len(target)):
                target[i] = projections[i]

    return compile_loop(project_loop, group_size, allocates=True)

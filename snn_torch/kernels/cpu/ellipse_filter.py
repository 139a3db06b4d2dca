"""Finds most winners among elliptical neurons from their squared distances, without a lookup.

A neuron's own pools delay it by a sum of table entries, each nearly proportional to the square of one coordinate z. So
with q = sum z^2, its crossing lies between a concave and a linear function of q. A row is decided if one neuron's upper
bound is below every other's lower bound. For the other rows the entries are summed, which leaves only those within
rounding of a tie.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from snn_torch.kernels.cpu.compilation import Array, compile_loop, inline_helper
from snn_torch.kernels.cpu.openmp import Span, fork_range
from snn_torch.kernels.cpu.pool_crossings import ROW_LANES, TILE_ROWS, add_products, write_pool_crossings
from snn_torch.kernels.cpu.simd import (
    broadcast_scalar,
    load_byte,
    load_vector,
    multiply_add,
    pack_mask,
    select_lanes,
    store_vector,
    take_maximum,
)
from snn_torch.kernels.cpu.threads import run_parallel
from snn_torch.kernels.cpu.threshold_crossing import MAX_STATIC_FEATURES
from snn_torch.shapes import LEVELS

_SCAN_LANES = 32
_LEVEL_SLACK = 0.01  # in levels; it covers the float32 error of a coordinate
_ROUNDING_ERROR = 2.0**-24  # relative, of one float32 operation
_TYPICAL_SQUARE = 0.01  # per coordinate, near a border; the bounds are tightest there


class EllipseFilter(NamedTuple):
    """Neuron j crosses between `offsets[0, j] + q / (a + b q)` and `offsets[1, j] + c q`, plus one constant."""

    axes: Array  # [neurons, components, columns], upper triangular
    centres: Array  # [neurons, components]
    offsets: Array
    coefficients: Array  # a, b and c
    pools: tuple[Array, ...]  # for `write_pool_crossings`
    min_lead: float  # in steps; rounding could reverse a smaller one

    def write_winners(self, levels: Array, out: Array) -> None:
        """Each row's first neuron, or -1 for the few rows that need the table."""
        column_count, row_cost = levels.shape[1], 1 + self.axes.size // 32
        loop = _compile_filter_loop(column_count if column_count <= MAX_STATIC_FEATURES else 0)
        run_parallel(loop, len(levels), row_cost, levels, self.axes, self.centres, self.offsets, self.coefficients, out)
        run_parallel(_resolve_loop, len(levels), row_cost, levels, self.pools, self.min_lead, out)


def build_ellipse_filter(margins: Array, axes: Array, centre: Array, gains: Array) -> EllipseFilter | None:
    """For a table over the levels of z / sqrt(1 + z^2) in [-1, 1], where z = `(levels @ axes - centre) * gains`.

    None unless each neuron depends on only its own consecutive features, and fires within the table's single step.
    """
    feature_count, _, step_count, neuron_count = margins.shape
    component_count, neurons = feature_count // neuron_count, np.arange(neuron_count)
    if step_count != 2 or feature_count % neuron_count or component_count > len(axes):
        return None
    blocks = margins.reshape(neuron_count, component_count, LEVELS, 2, neuron_count)
    own = blocks[neurons, ..., neurons].astype(np.float64)  # [neurons, components, levels, steps]
    constants = blocks[:, :, 0].sum((0, 1), dtype=np.float64).T - own[:, :, 0].sum(1)
    own += constants[:, None, None] / component_count
    before, after = own[..., 0], own[..., 1]
    is_connected = (blocks != blocks[:, :, :1]).any((1, 2, 3))
    if (is_connected & (neurons[:, None] != neurons)).any() or after.min(2).sum(1).min() <= 0:
        return None
    slopes = after - before
    min_slope, max_slope = slopes.min(2).sum(1).min(), slopes.max(2).sum(1).max()
    # No neuron fires before this time. A crossing is later by the deficit of the margin then, divided by its slope.
    time = (-before.max(2).sum(1) / (after.max(2) - before.max(2)).sum(1)).min()
    deficits = -(before + time * slopes)
    floors = deficits.min(2)
    deficits = (deficits - floors[..., None]).reshape(feature_count, LEVELS)
    if min_slope <= 0 or not deficits.any():
        return None
    (a, b, low), (c, high) = _fit_bounds(deficits.min(0) / max_slope, deficits.max(0) / min_slope)
    # Each addition rounds a partial sum of margins, and the interpolation rounds twice.
    error = _ROUNDING_ERROR * (2 + abs(margins).max((1, 2, 3)).cumsum().sum() / min_slope)
    own_error = _ROUNDING_ERROR * (2 + 2 * abs(own).max((0, 2, 3)).cumsum().sum() / min_slope)
    delays = np.sort([floors.sum(1) / max_slope, floors.sum(1) / min_slope], 0)
    offsets = delays + np.array([[component_count * low - error], [component_count * high + error]])
    shape = neuron_count, component_count
    axes, centre, gains = axes.T.reshape(*shape, -1), centre.reshape(shape), gains.reshape(shape).astype(np.float64)
    # A rotation keeps q, and a triangular matrix takes fewer products.
    rotations, triangles = np.linalg.qr(axes * gains[..., None])
    rotated_centres = ((centre * gains)[:, None] @ rotations)[:, 0]
    arrays = triangles, rotated_centres, offsets, (a, b, c), axes, centre, gains, own
    triangles, rotated_centres, offsets, coefficients, *pools = (np.ascontiguousarray(x, np.float32) for x in arrays)
    return EllipseFilter(triangles, rotated_centres, offsets, coefficients, (*pools,), float(2 * (error + own_error)))


def _fit_bounds(lowest: Array, highest: Array) -> tuple[tuple[float, float, float], tuple[float, float]]:
    """(a, b, low) and (c, high), with `low + z^2 / (a + b z^2) <= lowest` and `highest <= high + c z^2` at each level.

    The first function is subadditive, so its sum over the coordinates is at least its value at q.
    """
    distances = abs(np.arange(LEVELS) - (LEVELS - 1) / 2)
    edges = (distances + np.array([[-0.5 - _LEVEL_SLACK], [0.5 + _LEVEL_SLACK]])) / ((LEVELS - 1) / 2)
    compressed = edges.clip(0, 1 - 1e-12) ** 2
    min_squares, max_squares = compressed / (1 - compressed)
    level = np.searchsorted(max_squares[LEVELS // 2 :], _TYPICAL_SQUARE) + LEVELS // 2
    gains = highest[level] / min_squares[level] * np.geomspace(0.5, 1.5, 48)
    highs = (highest - gains[:, None] * min_squares).max(1)
    upper = np.argmin(highs + gains * _TYPICAL_SQUARE)
    a, ratios = np.meshgrid(1 / gains, np.geomspace(0.5, 32, 24))
    a, b = a.ravel(), (a * ratios).ravel()
    lows = (lowest - max_squares / (a[:, None] + b[:, None] * max_squares)).min(1)
    lower = np.argmax(lows + _TYPICAL_SQUARE / (a + 8 * b * _TYPICAL_SQUARE))
    return (a[lower], b[lower], lows[lower]), (gains[upper], highs[upper])


@inline_helper
def _sum_squares(tile: Array, row: int, axes: Array, centres: Array, column_count: int, like: Any) -> Any:
    squares = broadcast_scalar(0, like)
    for component in range(len(centres)):
        z = broadcast_scalar(-centres[component], like)
        z = add_products(z, tile, row, axes[component], component, column_count)
        squares = multiply_add(z, z, squares)
    return squares


@cache
def _compile_filter_loop(static_columns: int) -> Callable[..., None]:
    def filter_loop(
        span: Span, levels: Array, axes: Array, centres: Array, offsets: Array, coefficients: Array, out: Array
    ) -> None:
        (start, stop), column_count = fork_range(span), static_columns or levels.shape[1]
        tile, winners = np.zeros(column_count * TILE_ROWS, np.float32), np.empty(TILE_ROWS, np.float32)
        like = load_vector(tile, 0, ROW_LANES)
        a, b, c = coefficients[0], coefficients[1], coefficients[2]
        for first in range(start, stop, TILE_ROWS):
            rows, labels = levels[first:], out[first : min(first + TILE_ROWS, stop)]
            for row in range(len(labels)):
                for column in range(column_count):
                    tile[column * TILE_ROWS + row] = np.int32(load_byte(rows, row * column_count + column))
            for row in range(0, len(labels), ROW_LANES):
                winner = upper = lowest = second_lowest = broadcast_scalar(np.inf, like)
                for neuron in range(len(axes)):
                    q = _sum_squares(tile, row, axes[neuron], centres[neuron], column_count, like)
                    lower = q / multiply_add(q, broadcast_scalar(b, q), broadcast_scalar(a, q))
                    lower = lower + broadcast_scalar(offsets[0, neuron], q)
                    later, is_first = take_maximum(lower, lowest), lower < lowest
                    second_lowest = select_lanes(later < second_lowest, later, second_lowest)
                    bound = multiply_add(q, broadcast_scalar(c, q), broadcast_scalar(offsets[1, neuron], q))
                    upper, lowest = select_lanes(is_first, bound, upper), select_lanes(is_first, lower, lowest)
                    winner = select_lanes(is_first, broadcast_scalar(neuron, q), winner)
                store_vector(winners, row, select_lanes(upper < second_lowest, winner, broadcast_scalar(-1, like)))
            for row in range(len(labels)):
                labels[row] = np.int32(winners[row])

    return compile_loop(filter_loop, static_columns, allocates=True)


@partial(compile_loop, allocates=True)
def _resolve_loop(span: Span, levels: Array, pools: Any, min_lead: float, out: Array) -> None:
    """Replace each -1 in `out` by the first neuron, if it leads by `min_lead`. The last partial vector is skipped."""
    (position, stop), tile = fork_range(span), np.zeros((levels.shape[1], TILE_ROWS), np.float32)
    buffers = np.empty(TILE_ROWS, np.float32), np.empty(TILE_ROWS, np.uint8), np.empty(2 * TILE_ROWS, np.float32)
    rows, winners = np.empty(TILE_ROWS, np.uint64), np.empty(TILE_ROWS, np.int32)
    times = np.empty((3, TILE_ROWS), np.float32)
    crossings, firsts, seconds = times[0], times[1], times[2]
    while position + _SCAN_LANES <= stop:
        count = 0
        while position + _SCAN_LANES <= stop and count + _SCAN_LANES <= TILE_ROWS:
            labels = load_vector(out, position, _SCAN_LANES)
            mask = pack_mask(broadcast_scalar(-1, labels) <= labels)  # the comparison is unsigned
            while mask:
                rows[np.uint64(count)] = position + trailing_zeros(mask)
                count, mask = count + 1, mask & (mask - 1)
            position += _SCAN_LANES
        for row in range(count):
            firsts[row] = seconds[row] = np.inf
            for column in range(len(tile)):
                tile[column, row] = levels[rows[row], column]
        for neuron in range(len(pools[0])):
            write_pool_crossings(tile, pools, neuron, buffers, crossings[:count])
            for row in range(count):
                seconds[row] = min(seconds[row], max(firsts[row], crossings[row]))
                winners[row] = np.int32(neuron) if crossings[row] < firsts[row] else winners[row]
                firsts[row] = min(firsts[row], crossings[row])
        for row in range(count):
            out[rows[row]] = winners[row] if seconds[row] - firsts[row] > min_lead else -1

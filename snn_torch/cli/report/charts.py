"""The geometry of scatter plots and line charts, in SVG coordinates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snn_torch.cli.formatting import format_number
from snn_torch.io.contents import Array

PLOT_AREA = _LEFT, _RIGHT, _TOP, _BOTTOM = 72, 496, 12, 296
_MAX_LINE_POINTS, _MAX_TICKS = 256, 6


class Chart(NamedTuple):
    x_ticks: list[tuple[int, str]]  # (coordinate, label)
    y_ticks: list[tuple[int, str]]
    axis_titles: Sequence[str]
    dot_paths: Sequence[tuple[str, str]] = ()  # (colour, path data)
    polylines: Sequence[tuple[str, str]] = ()  # (colour, points)


def create_scatter_chart(points: Array, colours: Sequence[str], axis_titles: Sequence[str]) -> Chart:
    x_axis, y_axis = _Axis(points[:, 0], _LEFT, _RIGHT), _Axis(points[:, 1], _BOTTOM, _TOP)
    paths = defaultdict[str, str](str)  # one path per colour is much smaller than one element per point
    for x, y, colour in zip(x_axis.map_values(points[:, 0]), y_axis.map_values(points[:, 1]), colours, strict=True):
        paths[colour] += f"M{x:.0f} {y:.0f}h0"
    return Chart(x_axis.compute_ticks(), y_axis.compute_ticks(), axis_titles, dot_paths=list(paths.items()))


def create_line_chart(curves: Array, colours: Sequence[str], names: Sequence[str], axis_titles: Sequence[str]) -> Chart:
    """Each row of `curves` has one value for each of `names`."""
    indices = np.arange(0, len(names), math.ceil(len(names) / _MAX_LINE_POINTS))
    xs, y_axis = _Axis(indices, _LEFT, _RIGHT).map_values(indices), _Axis(curves[:, indices], _BOTTOM, _TOP)
    polylines = [
        (colour, " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)))
        for colour, ys in zip(colours, y_axis.map_values(curves[:, indices]), strict=True)
    ]
    x_ticks = [(round(x), names[index][:12]) for x, index in zip(xs, indices.tolist(), strict=True)]
    tick_stride = math.ceil(len(indices) / (_MAX_TICKS + 1))
    return Chart(x_ticks[::tick_stride], y_axis.compute_ticks(), axis_titles, polylines=polylines)


class _Axis:
    def __init__(self, values: Array, start: float, end: float) -> None:
        low, high = float(values.min()), float(values.max())
        margin = 0.04 * (high - low) or abs(low) or 1.0
        self._value_range, self._coordinate_range = (low - margin, high + margin), (start, end)

    def map_values(self, values: Array) -> Array:
        return np.interp(values, self._value_range, self._coordinate_range)

    def compute_ticks(self) -> list[tuple[int, str]]:
        """At multiples of 1, 2 or 5 times a power of ten."""
        low, high = self._value_range
        unit = 10 ** np.floor(np.log10((high - low) / _MAX_TICKS))
        step = next((unit * factor for factor in (1, 2, 5) if (high - low) / (unit * factor) <= _MAX_TICKS), 10 * unit)
        values = (np.ceil(low / step) + np.arange(_MAX_TICKS + 1)) * step
        values = values[values <= high] + 0.0  # turns -0.0 into 0.0
        return list(zip(map(round, self.map_values(values)), map(format_number, values), strict=True))

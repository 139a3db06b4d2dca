"""Text and axes on a Pillow image. Matplotlib is optional, and one of its figures takes longer than many epochs."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from snn_torch.io.contents import Array

Colour = tuple[int, ...]
Interval = tuple[float, float]

BLACK, GREY = (0, 0, 0), (150, 150, 150)
_FONT_SIZE = 13
_PIXELS_PER_TICK = 60


class Axes(NamedTuple):
    """A box in pixels, and the data intervals that it spans."""

    left: int
    top: int
    right: int
    bottom: int
    x_range: Interval
    y_range: Interval

    def convert_to_pixels(self, x: Any, y: Any) -> Array:
        """As [points, 2]. Points outside the ranges are clamped to the box."""
        columns = np.interp(x, self.x_range, (self.left, self.right))
        lines = np.interp(y, self.y_range, (self.bottom, self.top))
        return np.column_stack(np.broadcast_arrays(columns, lines)).round()


class Chart:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self.image)

    def draw_text(
        self, x: float, y: float, text: str, align: float = 0.5, colour: Colour = BLACK, is_vertical: bool = False
    ) -> None:
        """Centred on `y`. `align` is the fraction of the text's width that lies left of `x`."""
        mask = _render_text(text, is_vertical)
        self.image.paste(colour, (round(x - align * mask.width), round(y - mask.height / 2)), mask)

    def draw_axes(self, axes: Axes, title: str, x_label: str, y_label: str, min_y_step: float = 0) -> None:
        """Needs a margin of 65 pixels on the left, 20 above and 40 below."""
        left, top, right, bottom, x_range, y_range = axes
        self.draw.rectangle((left, top, right, bottom), outline=GREY)
        for value, text in _compute_ticks(x_range, (right - left) // _PIXELS_PER_TICK):
            ((x, _),) = axes.convert_to_pixels(value, 0)
            self.draw.line((x, bottom, x, bottom + 3), GREY)
            self.draw_text(x, bottom + 12, text)
        for value, text in _compute_ticks(y_range, 2 * (bottom - top) // _PIXELS_PER_TICK, min_y_step):
            ((_, y),) = axes.convert_to_pixels(0, value)
            self.draw.line((left - 3, y, left, y), GREY)
            self.draw_text(left - 5, y, text, align=1)
        self.draw_text((left + right) / 2, top - 12, title)
        self.draw_text((left + right) / 2, bottom + 29, x_label)
        self.draw_text(left - 56, (top + bottom) / 2, y_label, is_vertical=True)

    def draw_curve(self, axes: Axes, x: Array, y: Array, colour: Colour) -> None:
        self.draw.line(axes.convert_to_pixels(x, y).ravel().tolist(), colour, 2)

    def draw_dashed_level(self, axes: Axes, value: float, colour: Colour) -> None:
        ((_, y),) = axes.convert_to_pixels(0, value)
        for x in range(axes.left, axes.right - 5, 10):
            self.draw.line((x, y, x + 5, y), colour)

    def draw_marks(self, axes: Axes, x: Any, y: Any, colour: Colour, half_size: tuple[int, int] = (1, 2)) -> None:
        """A rectangle at each point whose `x` lies within the axes."""
        is_visible = np.atleast_1d((x >= axes.x_range[0]) & (x <= axes.x_range[1]))
        points = axes.convert_to_pixels(x, y)[is_visible]
        for box in np.hstack([points - half_size, points + half_size]).tolist():
            self.draw.rectangle(box, colour)


def measure_text(text: str) -> int:
    """The width in pixels."""
    return math.ceil(_load_font().getlength(text)) + 1


def pad_range(values: Array, min_padding: float) -> Interval:
    """The interval of the finite `values`, and 5% more at each end."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    padding = max(0.05 * (high - low), min_padding)
    return low - padding, high + padding


def _compute_ticks(interval: Interval, max_count: int, min_step: float = 0) -> list[tuple[float, str]]:
    """Multiples of 1, 2 or 5 times a power of 10, with their labels."""
    low, high = interval
    min_step = max((high - low) / max_count, min_step)
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= min_step)
    indices = range(math.ceil(low / step), math.floor(high / step) + 1)
    return [(index * step, f"{index * step:.7g}") for index in indices]


@cache
def _load_font() -> Any:
    return ImageFont.load_default(_FONT_SIZE)


@lru_cache(512)
def _render_text(text: str, is_vertical: bool) -> Image.Image:
    """Cached, because most labels recur in every epoch."""
    mask = Image.new("L", (measure_text(text), _FONT_SIZE + 4))
    ImageDraw.Draw(mask).text((0, 0), text, 255, _load_font())
    return mask.transpose(Image.Transpose.ROTATE_90) if is_vertical else mask

"""Cluster colours, membership colours and weight plots as RGB arrays."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]

_NEGATIVE_COLOUR, _POSITIVE_COLOUR = np.array([33, 102, 172]), np.array([178, 24, 43])
_MEMBERSHIP_STOPS = np.array([[25, 20, 80], [30, 145, 140], [255, 215, 0]])  # at 0, 0.5 and 1
_NO_DATA_GREY = 235


def compute_cluster_colours(centres: NDArray[Any], white: float | None) -> Picture:
    """Black for no data, then each cluster's centre as a colour, or distinct hues if `white` is unknown."""
    # 12-bit data in a 16-bit file would be nearly black.
    if white is None or (white > 255 and centres.max() < white / 4):
        colours = np.array([colorsys.hsv_to_rgb(0.618 * index % 1, 0.65, 0.95) for index in range(len(centres))])
    else:
        colours = np.broadcast_to(centres / white, (len(centres), 3)).clip(0, 1)
    return np.vstack([np.zeros(3), 255 * colours]).round().astype(np.uint8)


def colour_memberships(memberships: NDArray[Any]) -> Picture:
    """Dark blue for 0 to yellow for 1, and light grey for NaN."""
    ramp = np.column_stack([np.interp(range(255), (0, 127, 254), channel) for channel in _MEMBERSHIP_STOPS.T])
    palette = np.vstack([ramp, np.full(3, _NO_DATA_GREY)]).astype(np.uint8)
    return palette.take(np.nan_to_num(254 * memberships + 0.5, nan=255).astype(np.uint8), 0)


def render_weight_maps(weights: NDArray[Any], zoom: int = 6) -> Picture:
    """A grid of features (rows) by neurons (columns). Each panel shows fields by delays; red is positive."""
    scaled = (weights / (np.abs(weights).max() or 1))[..., None]
    colours = 255 + np.abs(scaled) * (np.where(scaled > 0, _POSITIVE_COLOUR, _NEGATIVE_COLOUR) - 255)
    panels = np.pad(colours, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=64)
    neuron_count, feature_count, field_count, delay_count, _ = panels.shape
    picture = panels.transpose(1, 2, 0, 3, 4).reshape(feature_count * field_count, neuron_count * delay_count, 3)
    return picture[:-1, :-1].repeat(zoom, 0).repeat(zoom, 1).astype(np.uint8)

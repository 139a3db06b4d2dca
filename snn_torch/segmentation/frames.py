"""The brightness of an image's frames: samples at common locations, and robust lines through paired pixels."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snn_torch.io.contents import Array

MAX_PAIRS, MIN_PAIRS = 4096, 64
_MAX_LOCATIONS = 1 << 22  # tried in one frame
_CANDIDATE_COUNT = 96
_INLIER_FACTOR = 4.5  # times the median absolute residual: three standard deviations of normal noise
_ROUNDING_ERROR = 0.03  # of the standard deviation; between integers, the median residual can be 0
_MIN_INLIER_BANDS = 0.75
_REFINEMENT_COUNT = 4
_MIN_CORRELATION = 0.6  # of the inliers, for their line to show structure and not noise
_MIN_INLIER_FRACTION = 0.7  # for a change to be global
_MAX_UNCHANGED_FRACTION = 0.01  # likewise, of pixels that contradict the line by keeping their values
_MAX_SPREAD_RATIO = 0.85  # of two interquartile ranges; a smaller one suggests a gain
_MIN_MIDDLE_FRACTION = 0.15  # of the pixels, in the middle third of their range
_TAIL = 0.002  # the quantile that represents the darkest or the brightest class
_MIN_OBJECT_CONTRAST = 8  # in median absolute deviations: five standard deviations of normal noise
_MAX_GAIN_INTERCEPT = 0.05  # of the largest change; a line with a smaller offset is a pure gain

Frame = tuple[int, ...]  # its index on each axis that is not spatial
# Takes [axes, locations]. Gives the positions of the valid ones among them, and their values as [positions, bands].
FrameReader = Callable[[Frame, Array], tuple[Array, Array]]


class BrightnessMap(NamedTuple):
    """matched = values * gains + offsets, with an entry for each band."""

    gains: Array
    offsets: Array

    @classmethod
    def create_identity(cls, band_count: int) -> "BrightnessMap":
        return cls(np.ones(band_count), np.zeros(band_count))

    @property
    def is_identity(self) -> bool:
        return bool((self.gains == 1).all() and not self.offsets.any())


class FrameSample(NamedTuple):
    indices: Array  # flat and ascending
    values: Array  # [indices, bands], in float64


def match_frames(
    read_pixels: FrameReader, frame_shape: Sequence[int], space: Sequence[int], axes: Sequence[int], sample_size: int
) -> Iterator[tuple[Frame, FrameSample, BrightnessMap]]:
    """Each frame, its sample, and the map that undoes its global change from the first frame along one of `axes`."""
    references: dict[tuple[int, Frame], tuple[FrameSample, BrightnessMap]] = {}
    for frame in np.ndindex(*frame_shape):
        sample = _sample_frame(read_pixels, frame, space, sample_size)
        keys = [(axis, frame[:axis] + frame[axis + 1 :]) for axis in axes]
        candidates = [
            (_pair_pixels(sample, references[key][0]), references[key][1]) for key in keys if key in references
        ]
        result = BrightnessMap.create_identity(sample.values.shape[1])
        if candidates := [candidate for candidate in candidates if len(candidate[0][0]) >= MIN_PAIRS]:
            if len(candidates) > 1:  # the most similar reference is the one along the time axis
                candidates = [max(candidates, key=lambda candidate: compute_correlation(*candidate[0]))]
            pairs, outer = candidates[0]
            change = _find_global_change(*pairs)
            result = BrightnessMap(outer.gains * change.gains, outer.gains * change.offsets + outer.offsets)
        if len(sample.indices) >= MIN_PAIRS:
            references |= {key: (sample, result) for key in keys if key not in references}
        yield frame, sample, result


def _sample_frame(read_pixels: FrameReader, frame: Frame, shape: Sequence[int], count: int) -> FrameSample:
    """About `count` valid pixels. Frames of one `shape` are sampled at the same locations."""
    pixel_count, location_count = math.prod(shape), count
    while True:
        is_complete = pixel_count <= location_count
        draws = (
            np.arange(pixel_count)
            if is_complete
            else np.random.default_rng(0).integers(pixel_count, size=location_count)
        )
        indices = np.unique(draws)
        valid_positions, values = read_pixels(frame, np.array(np.unravel_index(indices, shape)))
        if 2 * len(values) >= count or is_complete or location_count >= _MAX_LOCATIONS:
            kept = _spread_positions(len(values), 2 * count)
            return FrameSample(indices[valid_positions[kept]], values[kept].astype(np.float64))
        location_count = min(location_count * count // (len(values) + 1), _MAX_LOCATIONS)  # most are masked


def _pair_pixels(frame: FrameSample, reference: FrameSample) -> tuple[Array, Array]:
    _, *positions = np.intersect1d(frame.indices, reference.indices, assume_unique=True, return_indices=True)
    pairs = _spread_positions(len(positions[0]), MAX_PAIRS)
    return frame.values[positions[0][pairs]], reference.values[positions[1][pairs]]


def _find_global_change(source: Array, target: Array) -> BrightnessMap:
    """From pairs of pixels. The map is the identity for each band whose change, if any, is one of the content."""
    result = BrightnessMap.create_identity(source.shape[1])
    lower, upper = np.percentile(target - source, [25, 75], 0)
    is_shifted = np.sign(lower) * np.sign(upper) > 0  # most pixels move in one direction
    spreads = np.sort([np.ptp(np.percentile(values, [25, 75], 0), 0) for values in (source, target)], 0)
    for band in np.flatnonzero(is_shifted | (spreads[0] < _MAX_SPREAD_RATIO * spreads[1])):
        if line := _find_global_line(source[:, band], target[:, band]):
            result.gains[band], result.offsets[band] = line
    return result


def _spread_positions(count: int, max_count: int) -> Array:
    return np.arange(min(count, max_count)) * count // max(min(count, max_count), 1)


def _find_global_line(x: Array, y: Array) -> tuple[float, float] | None:
    """The gain and the offset, if they explain the change of every class."""
    ((gain,), (offset,)), is_inlier = fit_lines(x[:, None], y[:, None])
    if is_inlier.mean() < _MIN_INLIER_FRACTION:
        return None
    noise, inliers = np.median(np.abs(y - gain * x - offset)), x[is_inlier]
    is_unchanged = (np.abs(y - x) <= 2 * noise) & (np.abs((gain - 1) * x + offset) > 2 * _INLIER_FACTOR * noise)
    is_correlated = compute_correlation(inliers[:, None], y[is_inlier, None]) >= _MIN_CORRELATION
    if is_correlated and is_unchanged.mean() <= _MAX_UNCHANGED_FRACTION:
        levels = np.quantile(inliers, [_TAIL, 1 - _TAIL])
        has_middle_levels = np.mean(np.abs(inliers - levels.mean()) < np.ptp(levels) / 6) >= _MIN_MIDDLE_FRACTION
        if has_middle_levels:  # three classes do not lie on a line by chance
            return gain, offset
    else:  # objects may have moved; their level then gives the second point of the line
        (levels, x_sign), (target_levels, y_sign) = _find_levels(x), _find_levels(y)
        if x_sign * y_sign <= 0:
            return None
        gain = np.ptp(target_levels) / np.ptp(levels)
        offset = target_levels[0] - gain * levels[0]
    # With two classes, a line also fits a change of only one of them. It then leaves the other unchanged.
    changes = (gain - 1) * levels + offset
    largest = changes[np.abs(changes).argmax()]
    moves_both_levels = (changes * np.sign(largest) > max(noise, 0.01 * abs(largest))).all()
    is_pure_gain = abs(offset) <= _MAX_GAIN_INTERCEPT * abs(largest)
    return (gain, offset) if moves_both_levels or is_pure_gain else None


def _find_levels(values: Array) -> tuple[Array, float]:
    """Of the background and of the objects; and the sign of the objects' contrast, which is 0 if there are none."""
    deviations = values - (background := np.median(values))
    tails = np.quantile(deviations, [_TAIL, 1 - _TAIL])
    extreme = tails[np.abs(tails).argmax()]
    if abs(extreme) <= _MIN_OBJECT_CONTRAST * np.median(np.abs(deviations)):
        return np.full(2, background), 0
    return np.array([background, np.median(values[deviations / extreme > 0.5])]), np.sign(extreme)


def compute_correlation(source: Array, target: Array) -> float:
    """Of the median band."""
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = [np.corrcoef(x, y)[0, 1] for x, y in zip(source.T, target.T, strict=True)]
    return float(np.median(np.nan_to_num(correlations)))


def fit_lines(source: Array, target: Array) -> tuple[BrightnessMap, Array]:
    """Random sample consensus, then the reduced major axis of the inliers, which noise in `source` does not flatten.

    Also returns the inliers: the pairs that lie near the line in most bands.
    """
    gains, offsets, thresholds = np.array([_find_line(x, y) for x, y in zip(source.T, target.T, strict=True)]).T
    is_inlier = np.ones(len(source), bool)
    for _ in range(_REFINEMENT_COUNT):
        is_near = (_compute_residuals(source, target, gains, offsets) <= thresholds).mean(1) >= _MIN_INLIER_BANDS
        if np.count_nonzero(is_near) < MIN_PAIRS:
            break
        is_inlier, x, y = is_near, source[is_near], target[is_near]
        np.divide(y.std(0), x.std(0), out=gains, where=(np.ptp(x, 0) > 0) & (np.ptp(y, 0) > 0))
        offsets = y.mean(0) - gains * x.mean(0)
    return BrightnessMap(gains, offsets), is_inlier


def _find_line(x: Array, y: Array) -> tuple[float, float, float]:
    """The best of some lines through two pairs: its gain, its offset, and the largest residual of an inlier."""
    first, second = np.random.default_rng(0).integers(len(x), size=(2, _CANDIDATE_COUNT))
    is_rising = np.sign(x[first] - x[second]) * np.sign(y[first] - y[second]) > 0
    first, second = first[is_rising], second[is_rising]
    gains = (y[first] - y[second]) / (x[first] - x[second])
    gains, offsets = np.append(gains, 1), np.append(y[first] - gains * x[first], np.median(y - x))
    residuals = _compute_residuals(x, y, gains[:, None], offsets[:, None])
    # A median alone would accept any line through the largest class. Truncated residuals also count the others.
    rounding_error = _ROUNDING_ERROR * np.sqrt(x.std() * y.std())
    threshold = max(_INLIER_FACTOR * np.median(residuals, 1).min(), rounding_error)
    best = np.square(residuals.clip(max=threshold)).sum(1).argmin()
    return gains[best], offsets[best], threshold


def _compute_residuals(x: Array, y: Array, gains: Array, offsets: Array) -> Array:
    """The geometric mean of the horizontal and the vertical distance. The vertical one would favour a gain of 0."""
    return np.abs(y - gains * x - offsets) / np.sqrt(gains)

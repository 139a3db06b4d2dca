"""Input gain control: a smooth gain, and a gain and an offset for each frame, learnt together with the clusters.

A pixel of frame t at coordinates q is modelled as  x * gains[t] + offsets[t] = exp(q' W q) * centre[winner].
Each round fits the network to the corrected sample, and then moves the gains towards the centres of its winners.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.fitting import fit_models
from snn_torch.functional.ranges import take_image_rows
from snn_torch.io.boxes import get_full_box, split_box, to_slices
from snn_torch.io.contents import Array, Box
from snn_torch.predictor import Predictor
from snn_torch.sampling.arrays import convert_like
from snn_torch.sampling.images import resolve_image_options
from snn_torch.sampling.masking import MaskedRows
from snn_torch.sampling.sampler import NO_ROWS_MESSAGE, Sample
from snn_torch.sampling.structure import Structure
from snn_torch.segmentation.frames import MAX_PAIRS, FrameReader, match_frames
from snn_torch.segmentation.results import stack_results
from snn_torch.segmentation.single import convert_for_model
from snn_torch.segmentation.stacks import ImageBatch
from snn_torch.settings import FitConfig

_SAMPLE_SIZE, _MIN_FRAME_SAMPLE_SIZE = 16_384, 128
_MAX_FRAME_COUNT = 8192
_FIT_OPTIONS = {"sample": 4096, "n_init": 2}
_TRIAL_ROUNDS, _FIELD_ROUNDS, _FRAME_ROUNDS = 2, 4, 3
_STEPS_PER_ROUND = 3  # of the gains; each costs much less than the round's fit
_MIN_IMPROVEMENT = 0.1  # of the cost; with less, a stronger correction may only have fitted noise
_FRAME_RIDGE = 0.01  # towards a gain of 1, relative to the frame's squared input
_FIELD_RIDGE = 1e-6  # for the terms that a thin mask leaves undetermined
_MAX_GAIN = 5.0  # and its inverse; a polynomial diverges outside its data
_OUTLIER_FACTOR = 6.0  # in median residuals; a pixel at this distance from its winner's centre has half the weight
_MIN_OUTLIER_DISTANCE = 0.05  # of the largest, for data in which most pixels equal their centre
_MAX_STEP_GAIN = 2.0  # of a frame, in one round
_CHUNK_VALUES = 1 << 20

Rows = Float[Tensor, "rows bands"]


class BiasField(NamedTuple):
    """Of an image of `shape`, whose first axes index its frames."""

    shape: tuple[int, ...]
    weights: Float[Tensor, "coordinates coordinates"]  # W; the first coordinate is the constant 1
    gains: Float[Tensor, "*frames bands"]
    offsets: Float[Tensor, "*frames bands"]
    gain_range: tuple[float, float]  # of the smooth gain, in the sample

    def correct_values(self, values: Tensor, box: Box) -> Tensor:
        """The corrected copy of the pixels in `box`, with their type and device."""
        result, frame_axis_count = torch.empty_like(values, memory_format=torch.contiguous_format), self.gains.ndim - 1
        dtype = torch.float32 if values.element_size() < 4 or values.dtype == torch.float32 else torch.float64
        weights, gains, offsets = (x.to(values.device, dtype) for x in (self.weights, self.gains, self.offsets))
        steps = [max(1, _CHUNK_VALUES // math.prod(values.shape[axis + 1 :])) for axis in range(len(box))]
        for chunk, image_box in zip(
            split_box(get_full_box(values.shape[:-1]), steps), split_box(box, steps), strict=True
        ):
            frames = (*to_slices(image_box[:frame_axis_count]), *[None] * (len(box) - frame_axis_count))
            block = values[to_slices(chunk)].to(dtype) * gains[frames] + offsets[frames]
            block /= _compute_grid_gains(weights, image_box, self.shape)[..., None]
            if not values.is_floating_point():
                limits = torch.iinfo(values.dtype)
                block.round_().clamp_(limits.min, limits.max)
            result[to_slices(chunk)].copy_(block)
        return result


class _BiasSample(NamedTuple):
    rows: Rows
    frames: Int64[Tensor, "rows"]  # flat indices
    terms: Float[Tensor, "rows terms"]  # the products of two coordinates; those with the constant come first
    gains: Float[Tensor, "frames bands"]  # that undo each frame's global change
    offsets: Float[Tensor, "frames bands"]


class _State(NamedTuple):
    weights: Float[Tensor, "terms"]
    gains: Float[Tensor, "frames bands"]
    offsets: Float[Tensor, "frames bands"]


class _Outcome(NamedTuple):
    state: _State
    predictor: Predictor
    cost: float  # the negative log-likelihood of a row and its label, up to a constant


def check_cluster_count(n_clusters: int | str) -> int:
    if isinstance(n_clusters, str):
        raise ValueError(f"bias_correction needs a number of clusters, but got {n_clusters!r}")
    return n_clusters


def learn_bias(
    read_pixels: FrameReader,
    frame_shape: Sequence[int],
    space: Sequence[int],
    target: Predictor | int,
    seed: int,
    device: torch.device,
) -> tuple[BiasField, Predictor]:
    """`target` is a fixed model or a number of clusters. Also returns the network whose centres the field matches."""
    sample = _sample_frames(read_pixels, tuple(frame_shape), tuple(space), device)
    run_rounds = partial(_run_rounds, sample, target, seed)

    def learn_field(state: _State) -> _Outcome:
        """From the best of several starts: a strong gain can otherwise end in a local minimum."""
        trials = (run_rounds(start, _TRIAL_ROUNDS) for start in [state, *_list_shaded_starts(sample, state, target)])
        return run_rounds(reduce(_choose_outcome, trials).state, _FIELD_ROUNDS)

    flat = _State(sample.terms.new_zeros(sample.terms.shape[1]), sample.gains, sample.offsets)
    outcome = learn_field(flat)
    if len(sample.gains) > 1:
        outcome = _choose_outcome(outcome, learn_field(_equalise_frames(sample, flat)))
        outcome = _choose_outcome(outcome, run_rounds(outcome.state, _FRAME_ROUNDS, learns_frames=True))
    (weights, gains, offsets), side = outcome.state, 1 + len(frame_shape) + len(space)
    field = _convert_to_gains(sample.terms @ weights)
    frame_maps = gains.view(*frame_shape, -1), offsets.view(*frame_shape, -1)
    gain_range = float(field.min()), float(field.max())
    return BiasField((*frame_shape, *space), weights.view(side, side), *frame_maps, gain_range), outcome.predictor


def _choose_outcome(simpler: _Outcome, other: _Outcome) -> _Outcome:
    return other if other.cost < simpler.cost - _MIN_IMPROVEMENT else simpler


def _run_rounds(
    sample: _BiasSample, target: Predictor | int, seed: int, state: _State, count: int, learns_frames: bool = False
) -> _Outcome:
    (weights, gains, offsets), terms, frames = state, sample.terms, sample.frames
    rows = sample.rows * gains[frames] + offsets[frames]
    for _ in range(count):
        if isinstance(target, Predictor):
            predictor = target
        else:  # the clusters would follow any common factor, so the mean log gain is kept at 0
            weights = torch.cat([weights[:1] - (terms @ weights).mean(), weights[1:]])
            predictor = _fit_network(rows / _convert_to_gains(terms @ weights)[:, None], target, seed)
        for _ in range(_STEPS_PER_ROUND):
            field = _convert_to_gains(terms @ weights)[:, None]
            labels = predictor.predict_labels(rows / field).long()
            centres = predictor.model.centres.to(rows)[labels.clamp(min=0)]
            row_weights = (labels >= 0) * _weigh_rows((rows / field - centres).norm(dim=1))
            weights = weights + _solve_field_step(terms, rows, field * centres, row_weights)
            expected = _convert_to_gains(terms @ weights)[:, None] * centres
            if learns_frames:
                slopes, intercepts = _regress_frames(frames, len(gains), expected, rows, row_weights)
                gains, offsets = gains / slopes, (offsets - intercepts) / slopes
                rows = sample.rows * gains[frames] + offsets[frames]
    error = ((rows - expected) / gains[frames]).square().sum()  # in the input's units, which no gain can shrink
    # The error alone would favour a gain that absorbs the classes, and leaves the clusters to split the noise.
    sizes = rows.new_zeros(predictor.model.cluster_count + 1).index_add_(0, labels + 1, rows.new_ones(len(rows)))
    cost = error.log() / 2 + torch.special.entr(sizes / len(rows)).sum()
    return _Outcome(_State(weights, gains, offsets), predictor, float(cost))


def _equalise_frames(sample: _BiasSample, state: _State) -> _State:
    """Every frame gets the mean and the deviation of all, for frames whose pixels cannot be paired."""
    rows = sample.rows * state.gains[sample.frames] + state.offsets[sample.frames]
    means, squares = _average_frames(sample.frames, len(state.gains), [rows, rows * rows], rows.new_ones(len(rows)))
    deviations = (squares - means**2).clamp_(min=0).sqrt_()
    slopes = (deviations[sample.frames].mean() / deviations).nan_to_num_(1).clamp_(1 / _MAX_GAIN, _MAX_GAIN)
    return state._replace(gains=state.gains * slopes, offsets=(state.offsets - means) * slopes + rows.mean())


def _list_shaded_starts(sample: _BiasSample, state: _State, target: Predictor | int) -> list[_State]:
    """The linear and quadratic gains that would explain an image of one class; for a fixed model, a constant too."""
    rows = sample.rows * state.gains[sample.frames] + state.offsets[sample.frames]
    magnitudes, terms = rows.norm(dim=1, keepdim=True), sample.terms
    level, term_counts = magnitudes.mean(), [math.isqrt(terms.shape[1]), terms.shape[1]]
    if isinstance(target, Predictor):
        counts, centres = (x.to(rows) for x in (target.model.sums.row_counts, target.model.centres))
        level, term_counts = (counts * centres.norm(dim=1)).sum() / counts.sum(), [1, *term_counts]
    starts = []
    for term_count in term_counts:
        weights, used_terms = torch.zeros_like(state.weights), terms[:, :term_count]
        for _ in range(_STEPS_PER_ROUND + 1):
            expected = level * _convert_to_gains(terms @ weights)[:, None]
            weights[:term_count] += _solve_field_step(used_terms, magnitudes, expected, rows.new_ones(len(rows))).clamp(
                -1, 1
            )
        starts.append(state._replace(weights=weights))
    return starts


def _correct_image(image: MaskedRows, target: Predictor | int, seed: int) -> tuple[Tensor, Predictor]:
    """`learn_bias` for an image in memory, on its device. The axes before its last two index its frames."""
    if isinstance(target, Predictor):
        target.check_feature_count(image.values.shape[-1])
    values, frame_shape, space = image.values, image.shape[:-2], image.shape[-2:]

    def read_pixels(frame: tuple[int, ...], locations: Array) -> tuple[Array, Array]:
        indices = torch.from_numpy(np.ravel_multi_index(tuple(locations), space)).to(values.device)
        positions = torch.arange(len(indices), device=values.device)
        if image.valid is not None:
            positions = positions[image.valid[frame].flatten()[indices]]
        rows = take_image_rows(values[frame].flatten(0, 1)[None], indices[positions][None])[0]
        return positions.cpu().numpy(), rows.cpu().double().numpy()

    field, predictor = learn_bias(read_pixels, frame_shape, space, target, seed, values.device)
    return field.correct_values(values, get_full_box(image.shape)), predictor


def _sample_frames(
    read_pixels: FrameReader, frame_shape: tuple[int, ...], space: tuple[int, ...], device: torch.device
) -> _BiasSample:
    if (frame_count := math.prod(frame_shape)) > _MAX_FRAME_COUNT:
        raise ValueError(f"bias_correction takes up to {_MAX_FRAME_COUNT:,} frames; got {frame_count:,}")
    row_count, parts = max(_SAMPLE_SIZE // frame_count, _MIN_FRAME_SAMPLE_SIZE), []
    matches = match_frames(read_pixels, frame_shape, space, range(len(frame_shape)), max(row_count, MAX_PAIRS))
    for index, (frame, sample, brightness_map) in enumerate(matches):
        kept = np.random.default_rng(index).permutation(len(sample.indices))[:row_count]
        indices = [*(np.full(len(kept), i) for i in frame), *np.unravel_index(sample.indices[kept], space)]
        parts.append(
            (sample.values[kept], np.full(len(kept), index), np.stack(indices, 1), *np.array(brightness_map)[:, None])
        )
    rows, frames, locations, gains, offsets = (
        torch.from_numpy(np.concatenate(arrays)).to(device) for arrays in zip(*parts, strict=True)
    )
    if not len(rows):
        raise ValueError(NO_ROWS_MESSAGE)
    axes = map(_scale_indices, locations.double().unbind(1), (*frame_shape, *space))
    coordinates = torch.stack([rows.new_ones(len(rows)), *axes], 1)
    return _BiasSample(rows, frames, (coordinates[:, :, None] * coordinates[:, None]).flatten(1), gains, offsets)


def _scale_indices(indices: Tensor, size: int) -> Tensor:
    """To coordinates from -1 to 1."""
    return (2 * indices + 1) / size - 1


def _convert_to_gains(log_gains: Tensor) -> Tensor:
    return log_gains.exp().clamp_(1 / _MAX_GAIN, _MAX_GAIN)


def _compute_grid_gains(weights: Tensor, box: Box, shape: tuple[int, ...]) -> Tensor:
    """One axis is added at a time, so that few operations have the size of `box`."""
    coordinates = [weights.new_ones([1] * len(box))]
    log_gains = weights[0, 0]
    for axis, (span, size) in enumerate(zip(box, shape, strict=True)):
        indices = torch.arange(span.start, span.stop, dtype=weights.dtype, device=weights.device)
        x = _scale_indices(indices, size).view(-1, *[1] * (len(box) - axis - 1))
        slope = sum((weights[i, axis + 1] + weights[axis + 1, i]) * other for i, other in enumerate(coordinates))
        log_gains = torch.addcmul(log_gains, slope + weights[axis + 1, axis + 1] * x, x)
        coordinates.append(x)
    return _convert_to_gains(log_gains)


def _fit_network(rows: Rows, cluster_count: int, seed: int) -> Predictor:
    """On the raw bands, without context: the gain multiplies raw values."""
    options = {"n_clusters": cluster_count, **_FIT_OPTIONS}
    config = FitConfig.from_options(**resolve_image_options(rows.shape[1], False, options))
    (model,) = fit_models([Sample(rows, seed, structure=Structure())], config, rows.device)
    return Predictor(model, rows.device)


def _weigh_rows(distances: Tensor) -> Tensor:
    """Cauchy weights, so that a class without a cluster does not pull the gain."""
    limit = torch.maximum(_OUTLIER_FACTOR * distances.median(), _MIN_OUTLIER_DISTANCE * distances.max()) + 1e-300
    return 1 / (1 + (distances / limit).square())


def _solve_field_step(terms: Tensor, rows: Rows, expected: Rows, row_weights: Tensor) -> Tensor:
    """One Gauss-Newton step: the fixed point of the delta rule on the difference between a row and its centre."""
    energies = row_weights * expected.square().sum(1)
    errors = row_weights * ((rows - expected) * expected).sum(1)
    ridge = (_FIELD_RIDGE * energies.sum() + 1e-300) * torch.eye(terms.shape[1], device=terms.device).double()
    return torch.linalg.solve((terms.T * energies) @ terms + ridge, terms.T @ errors)


def _average_frames(frames: Tensor, frame_count: int, values: list[Rows], row_weights: Tensor) -> tuple[Tensor, ...]:
    """The weighted mean of each of `values` over each frame's rows and bands, as [frames, 1]."""
    columns = torch.stack([torch.ones_like(row_weights), *(x.mean(1) for x in values)], 1) * row_weights[:, None]
    sums = columns.new_zeros(frame_count, columns.shape[1]).index_add_(0, frames, columns)
    return (sums[:, 1:] / (sums[:, :1] + 1e-300)).split(1, 1)


def _regress_frames(
    frames: Tensor, frame_count: int, expected: Rows, rows: Rows, row_weights: Tensor
) -> tuple[Float[Tensor, "frames 1"], Float[Tensor, "frames 1"]]:
    """The slope and the intercept of `rows` on `expected`, in each frame and for all bands together."""
    x, y, xx, xy = _average_frames(frames, frame_count, [expected, rows, expected**2, expected * rows], row_weights)
    ridge = _FRAME_RIDGE * xx + 1e-300
    slopes = ((xy - x * y + ridge) / (xx - x * x + ridge)).clamp_(1 / _MAX_STEP_GAIN, _MAX_STEP_GAIN)
    return slopes, y - slopes * x


def correct_images(images: ImageBatch, target: Predictor | int, seed: int, is_joint: bool) -> ImageBatch:
    """With `is_joint`, the network of the first image is the target of the others."""
    results, masks = [], []
    for index in range(len(images)):
        image = images[index]
        if image.pixels is None:
            raise ValueError("bias_correction needs an image in memory: compute the Dask array, or use snn-cluster")
        converted = convert_for_model(target, image) if isinstance(target, Predictor) and not is_joint else image
        values, predictor = _correct_image(converted.get_pixels(), target, seed)
        if image.is_float_photo:  # it stays one, also after a conversion to the model's 8 bits
            values = values.clamp_(0, 1) if values.is_floating_point() else values / 255
        target = predictor if is_joint else target
        results.append(convert_like(values, image.values))
        masks.append(None if image.pixels.valid is None else convert_like(image.pixels.valid, image.values))
    if images.is_list:
        return ImageBatch(results, masks)
    return ImageBatch(stack_results(results), masks)

"""Each image's spatial structure, which decides the reach of its context and the weight of its lightness."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from snn_torch.functional.ranges import take_image_rows
from snn_torch.functional.spaces import LIGHTNESS, infer_white
from snn_torch.kernels.dispatch import choose_kernel
from snn_torch.sampling.draws import RowPopulation
from snn_torch.settings import FitConfig

PROBE_COUNT = 4096
TWO_HOP_REACH = 3
_REACHES = 0, 1, TWO_HOP_REACH, None
_MAX_TWO_HOP_PIXELS = 1 << 20  # without Lab
_LIGHTNESS_STEPS = 5  # geometric, from `LIGHTNESS` to 1

_SHORT_LAG = 4  # in pixels
_FINE_LAGS_PER_SIDE, _LONG_LAGS_PER_SIDE = 480, 48  # of the longer side
_MIN_LONG_CORRELATION = 0.12
# Correlation at the long lag / correlation at the fine lag. More is required per unit of chroma distance at the
# long lag: where the hue changes clearly within it, as in stained tissue, the detail is not mere shading.
_MIN_LONG_RATIO, _LONG_RATIO_PER_CHROMA = 0.28, 0.025
_MIN_SHORT_RATIO = 0.5  # correlation at the short lag / correlation of adjacent pixels
_MAX_ADJACENT_DISTANCE = 0.95  # relative to that of random pairs
_MIN_NOISE = 0.45  # the difference between neighbours, as a fraction of a cluster's width; below it, pooling only blurs

# A random pixel, and then the pixels at the adjacent, short, fine and long lags from it; NaN where those are invalid.
Probes = Float[Tensor, "images 5 features probes"]
PerImage = Float[Tensor, "images"]


class Structure(NamedTuple):
    reach: int | None = 0  # in pixels: 0 for no context, and None for the long reach of a photo
    lightness: float = LIGHTNESS  # the weight of L against a and b
    is_automatic: bool = True  # whether the reach was chosen from the image

    @classmethod
    def from_code(cls, code: int, context: int | str) -> "Structure":
        """`code` is from `classify_structure`."""
        step, reach_index = divmod(code, len(_REACHES))
        lightness = LIGHTNESS ** (1 - step / (_LIGHTNESS_STEPS - 1))
        return cls(_REACHES[reach_index], lightness) if context == "auto" else cls(int(context), lightness, False)


def needs_probes(config: FitConfig, context: int | str) -> bool:
    return context == "auto" or config.colour == "lab"


def allows_two_hops(shape: Sequence[int], config: FitConfig) -> bool:
    """A second hop would take about as long as all else, which a large scene or a volume does not repay."""
    return len(shape) == 2 and (config.colour == "lab" or math.prod(shape) <= _MAX_TWO_HOP_PIXELS)


def list_reaches(context: int | str, config: FitConfig, shape: Sequence[int]) -> list[int | None]:
    """Those that a `Structure` may have, apart from 0."""
    if context != "auto":
        return [int(context)] if context else []
    return [
        1,
        *([TWO_HOP_REACH] if allows_two_hops(shape, config) else []),
        *([None] if config.colour == "lab" else []),
    ]


def sample_probes(images: Tensor, valid: Tensor | None, full_shape: Sequence[int], is_lab: bool) -> Probes:
    """Of [images, *space, bands], along the last two axes in turn. Each may be a part of an image of `full_shape`."""
    pixels, (height, width) = images.flatten(1, -2), images.shape[-3:-1]
    population, side = RowPopulation.from_mask(pixels, valid), max(full_shape[-2:])
    origins = population.draw_with_replacement(min(PROBE_COUNT, pixels.shape[1]), np.random.default_rng(0))
    origins = origins[: 1 if valid is None else None, None]
    lags = 0, 1, _SHORT_LAG, max(1, round(side / _FINE_LAGS_PER_SIDE)), max(2, round(side / _LONG_LAGS_PER_SIDE))
    is_vertical = (torch.arange(origins.shape[2], device=origins.device) % 2 < (height > 1)) | (width == 1)
    stride, size = torch.where(is_vertical, width, 1), torch.where(is_vertical, height, width)
    position, steps = origins // stride % size, origins.new_tensor(lags)[:, None]
    targets = torch.where(position + steps < size, position + steps, (position - steps).clamp_(min=0))
    indices = (origins + (targets - position) * stride).flatten(1).expand(len(pixels), -1)
    rows = take_image_rows(pixels[..., :: 1 + pixels.shape[2] // 8], indices)
    features = _convert_to_lab(rows) if is_lab and rows.shape[2] == 3 else rows.double()
    if valid is not None:
        features.masked_fill_(~valid.flatten(1).gather(1, indices)[..., None], torch.nan)
    return features.unflatten(1, (len(lags), -1)).mT.contiguous()


def join_probes(parts: Sequence[Probes], pixel_counts: Sequence[int]) -> Probes:
    """The probes of one image, to which each part contributes in proportion to its pixels."""
    sizes = [
        math.ceil(PROBE_COUNT * count / sum(pixel_counts) / len(part))
        for part, count in zip(parts, pixel_counts, strict=True)
    ]
    return torch.cat([part[..., :size].movedim(0, 3).flatten(2) for part, size in zip(parts, sizes, strict=True)], 2)[
        None
    ]


def classify_structure(probes: Probes, config: FitConfig, may_use_two_hops: bool) -> Int64[Tensor, "images"]:
    """A code for `Structure.from_code`. There are few, so that a batch splits into few groups."""
    is_lab, pixels = config.colour == "lab", probes[:, 0]
    order = torch.from_numpy(np.random.default_rng(0).permutation(probes.shape[3])).to(probes.device)
    differences = torch.cat([probes[:, 1:], pixels[:, None, :, order]], 1).sub_(pixels[:, None])
    # The fourth root of the distance keeps a few strong edges, such as a scan's border, from dominating the mean.
    means = differences.square().sum(2).sqrt_().sqrt_().sqrt_().nanmean(2, dtype=torch.float64)
    adjacent, short, fine, long = (1 - means[:, :-1] / means[:, -1:]).T
    chroma_distance = differences[:, 3, 1:].square().sum(1).nanmedian(1).values.sqrt()
    min_ratio = _MIN_LONG_RATIO + _LONG_RATIO_PER_CHROMA * chroma_distance
    has_large_regions = (long > _MIN_LONG_CORRELATION) & (long > min_ratio * fine) & is_lab
    reach_index = 1 + ((short > _MIN_SHORT_RATIO * adjacent) & may_use_two_hops).long()
    reach_index = reach_index.where(~has_large_regions, 3) * _benefits_from_context(pixels, differences, config)
    if not is_lab or pixels.shape[1] != 3:
        return reach_index
    lightness = LIGHTNESS + (1 - LIGHTNESS) * _measure_chroma_redundancy(pixels, differences[:, 0]) ** 2
    step = ((1 - lightness.log() / math.log(LIGHTNESS)) * (_LIGHTNESS_STEPS - 1)).round().long()
    return reach_index + len(_REACHES) * step * ~has_large_regions


def _convert_to_lab(rows: Tensor) -> Tensor:
    top = 0.0
    if rows.dtype not in (torch.uint8, torch.uint16):
        top = float((rows := rows.double().nan_to_num(0, 0, 0)).max())
    return choose_kernel(rows.device).convert_to_lab(rows.flatten(0, 1), infer_white(rows.dtype, top)).view(rows.shape)


def _benefits_from_context(pixels: Tensor, differences: Tensor, config: FitConfig) -> Bool[Tensor, "images"]:
    """False with no more colours than clusters, without spatial correlation, and for a scene with little noise."""
    _, feature_count, probe_count = pixels.shape
    hashes = (pixels * math.pi ** torch.arange(feature_count, device=pixels.device)[:, None]).sum(1)
    ordered = choose_kernel(pixels.device).sort_columns(hashes[..., None])[:, 0]
    has_many_colours = (ordered[:, 1:] != ordered[:, :-1]).sum(1) >= config.max_cluster_count
    # A constant background would hide the noise. A colour in over a quarter of the probes is at one of the quartiles.
    is_quartile = hashes[:, None] == ordered[:, probe_count // 4 :: max(1, probe_count // 4), None]
    is_background = (is_quartile & (4 * is_quartile.sum(2, keepdim=True) > probe_count)).any(1)
    distances = differences[:, :: differences.shape[1] - 1].abs().sum(2).masked_fill_(is_background[:, None], torch.nan)
    signs = (distances[:, 1] - distances[:, 0]).nan_to_num_().sign_()
    is_correlated = signs.sum(1) > 3 * signs.abs().sum(1).sqrt()  # a sign test at three deviations
    is_correlated &= torch.div(*distances.nanmean(2).T) < _MAX_ADJACENT_DISTANCE  # a faint ripple would pass that test
    if config.colour == "lab":
        return has_many_colours & is_correlated
    adjacent_distance, random_distance = distances.nanmedian(2).values.T
    is_noisy = adjacent_distance * max(config.min_cluster_count, 3) > _MIN_NOISE * random_distance
    return has_many_colours & is_correlated & is_noisy


def _measure_chroma_redundancy(pixels: Tensor, adjacent_differences: Tensor) -> PerImage:
    """The fraction of the variance of a and b that is noise, or that follows from L."""
    centred = pixels.double() - pixels.mean(2, keepdim=True, dtype=torch.float64)
    covariance = centred @ centred.mT / pixels.shape[2]
    noise = adjacent_differences[:, 1:].square().sum(1).nanmean(1, dtype=torch.float64) / 2
    explained = covariance[:, 0, 1:].square().sum(1) / (covariance[:, 0, 0] + 1e-6)
    return ((noise + explained) / (covariance[:, 1, 1] + covariance[:, 2, 2] + 1e-6)).nan_to_num().clamp(max=1)

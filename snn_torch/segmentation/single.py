"""Applying a model to one image of any size, in memory or by Dask chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from snn_torch.nn.cell_pooling import MAX_PIXEL_DELAY
from snn_torch.nn.spatial_context import Context, Overlap
from snn_torch.predictor import Predictor
from snn_torch.sampling.arrays import convert_like
from snn_torch.sampling.dask_arrays import map_pixels
from snn_torch.sampling.input_image import InputImage
from snn_torch.sampling.masking import MaskedRows


def compute_labels(predictor: Predictor, image: InputImage, context: int | str, checks_ranges: bool = False) -> Any:
    image = convert_for_model(predictor, image)
    if checks_ranges and image.pixels is not None:
        predictor.check_rows(image.pixels.rows, image.pixels.valid)
    labels = _apply_method(Predictor.predict_image, predictor, image, context, np.int32, 1)
    return labels[..., 0] if image.pixels is None else labels


def compute_memberships(predictor: Predictor, image: InputImage, context: int | str) -> Any:
    image, cluster_count = convert_for_model(predictor, image), predictor.model.cluster_count
    return _apply_method(Predictor.compute_image_memberships, predictor, image, context, np.float32, cluster_count)


def convert_for_model(predictor: Predictor, image: InputImage) -> InputImage:
    """A photo in the units of a model of photos."""
    if image.is_8_bit and predictor.model.white == 1:
        return image.convert_photo(to_8_bit=False)
    if not image.is_8_bit and predictor.model.white == 255 and image.is_float_photo:
        return image.convert_photo(to_8_bit=True)
    return image


def override_context(fitted: Context | None, context: int | str) -> Context | None:
    """The model's context, with another reach if `context` is a number, or None if it is 0."""
    if context == "auto" or not context:
        return fitted if context else None
    if fitted is None:
        raise ValueError("the model was fitted without spatial context: leave out context")
    return fitted._replace(reach=int(context), max_delay=fitted.max_delay or MAX_PIXEL_DELAY)


def _apply_method(
    method: Callable[..., Tensor],
    predictor: Predictor,
    image: InputImage,
    context_option: int | str,
    dtype: type,
    column_count: int,
) -> Any:
    context = override_context(predictor.model.context, context_option)
    if image.pixels is not None:
        return convert_like(method(predictor, image.pixels, context), image.values)
    overlap = Overlap.from_context(context, image.values.shape[:-1])
    compute = partial(_call_on_chunk, method, predictor, context and context._replace(reach=overlap.reach))
    return map_pixels(compute, image.values, image.mask, overlap, dtype, column_count)


def _call_on_chunk(
    method: Callable[..., Tensor], predictor: Predictor, context: Context | None, pixels: MaskedRows
) -> np.ndarray:
    predictor.check_rows(pixels.rows, pixels.valid)
    return method(predictor, pixels, context).numpy()

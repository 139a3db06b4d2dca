"""Which axis of an image holds its bands."""

from typing import Any

import numpy as np
from torch import Tensor

from snn_torch.io.band_axis import infer_channel_axis
from snn_torch.sampling.dask_arrays import is_dask_array


def convert_to_array(image: Any) -> Any:
    """Tensors, masked arrays and Dask arrays keep their type."""
    return image if isinstance(image, Tensor | np.ma.MaskedArray) or is_dask_array(image) else np.asarray(image)


def move_bands_last(
    image: Any, channel_axis: int | str | None, band_count: int | None = None, is_in_batch: bool = False
) -> Any:
    """[*space, bands]. `band_count` is that of a model that is to be applied."""
    image = convert_to_array(image)
    return _move_axis_last(image, _find_channel_axis(tuple(image.shape), channel_axis, band_count, is_in_batch))


def move_batch_bands_last(images: Any, channel_axis: int | str | None, band_count: int | None) -> Any:
    """`move_bands_last` for an array whose first axis, which `channel_axis` counts, is the batch."""
    image_axis = channel_axis - 1 if isinstance(channel_axis, int) and channel_axis > 0 else channel_axis
    axis = _find_channel_axis(tuple(images.shape[1:]), image_axis, band_count, is_in_batch=True)
    return _move_axis_last(images, axis)


def remove_mask_channel(mask: Any, shape: tuple[int, ...], first_axis: int = 0) -> Any:
    """A mask of `shape` may have a further axis of length 1: at `first_axis`, or last."""
    if mask is None:
        return None
    mask = convert_to_array(mask)
    has_channel = tuple(mask.shape) in ((*shape[:first_axis], 1, *shape[first_axis:]), (*shape, 1))
    return mask.reshape(tuple(shape)) if has_channel else mask


def _move_axis_last(image: Any, axis: int | None) -> Any:
    if axis is None:
        return image[..., None]
    return image.moveaxis(axis, -1) if isinstance(image, Tensor) else np.moveaxis(image, axis, -1)


def _find_channel_axis(
    shape: tuple[int, ...], channel_axis: int | str | None, band_count: int | None, is_in_batch: bool
) -> int | None:
    """Counted from the end; None if the image has no such axis."""
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"an image needs at least 2 axes, none of them empty; got shape {shape}")
    if channel_axis is None or len(shape) == 2:
        return None
    axis = infer_channel_axis(shape, band_count, is_in_batch) if channel_axis == "auto" else channel_axis
    if axis is None:
        advice = "" if is_in_batch else ", or use segment_batch for a batch of images"
        raise ValueError(
            f"cannot tell which axis of an image of shape {shape} holds the bands: set channel_axis{advice}"
        )
    if isinstance(axis, str) or not -len(shape) <= axis < len(shape):
        raise ValueError(f"channel_axis {axis!r} is not an axis of an image of shape {shape}")
    return axis % len(shape) - len(shape)

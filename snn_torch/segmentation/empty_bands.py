"""Bands that hold only NaN. They would mask every pixel, so they become constant bands, which a model ignores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_torch.sampling.dask_arrays import is_dask_array
from snn_torch.segmentation.stacks import ImageBatch
from snn_torch.settings.checks import warn_caller


def fill_empty_bands(batch: ImageBatch, is_ignored: Tensor | None = None) -> ImageBatch:
    """With `is_ignored`, only the bands that a fitted model ignores are filled."""
    if batch.is_list:
        return ImageBatch([_fill_images(image, 0, is_ignored) for image in batch.images], batch.masks)
    return ImageBatch(_fill_images(batch.images, 1, is_ignored), batch.masks)


def _fill_images(images: Any, first_space_axis: int, is_ignored: Tensor | None) -> Any:
    if is_dask_array(images) or "float" not in str(images.dtype):
        return images
    xp: Any = torch if isinstance(images, Tensor) else np
    space_axes = tuple(range(first_space_axis, images.ndim - 1))
    if not xp.isnan(images[(..., *[0] * len(space_axes), slice(None))]).any():  # the first pixel rules out most images
        return images
    is_empty = xp.isnan(images).all(space_axes, keepdims=True)
    is_empty &= ~is_empty.all(-1, keepdims=True)
    if is_ignored is not None and len(is_ignored) == images.shape[-1]:
        is_empty &= xp.asarray(is_ignored.tolist(), device=images.device)
    bands = [band for band in range(images.shape[-1]) if is_empty[..., band].any()]
    if not bands:
        return images
    if is_ignored is None:
        warn_caller(f"bands with no data are left out, by index: {', '.join(map(str, bands))}", UserWarning)
    return (np.ma if np.ma.isMaskedArray(images) else xp).where(is_empty, 0, images)

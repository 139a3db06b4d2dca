"""An image as a user passes it: in memory or in Dask chunks, as 8-bit values or as floats from 0 to 1."""

from copy import copy
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from snn_torch.functional.context import replace_non_finite
from snn_torch.sampling.dask_arrays import compute_per_chunk, is_dask_array
from snn_torch.sampling.masking import MaskedRows

_MAX_OVERSHOOT = 0.1  # beyond 0 and 1, as resampling causes


class InputImage:
    """`values` is [*space, bands] in the user's array type. `pixels` is None for a Dask array."""

    def __init__(self, values: Any, mask: Any) -> None:
        self.values, self.mask, self.band_count = values, mask, values.shape[-1]
        self.pixels = None if is_dask_array(values) else MaskedRows(values, mask)
        self.is_8_bit = str(values.dtype).endswith("uint8")
        self.may_be_float_photo = self.band_count == 3 and "float" in str(values.dtype)

    def get_pixels(self) -> MaskedRows:
        assert self.pixels is not None, "a Dask array is not in memory"
        return self.pixels

    def select_image(self, index: int) -> "InputImage":
        """Of a stack of images in memory."""
        pixels = self.get_pixels()
        return InputImage(pixels.values[index], None if pixels.valid is None else pixels.valid[index])

    def to(self, device: torch.device) -> "InputImage":
        if (pixels := self.get_pixels()).values.device == device:
            return self
        return InputImage(pixels.values.to(device), None if pixels.valid is None else pixels.valid.to(device))

    def find_float_photos(self) -> Tensor:
        """`is_float_photo` of each image of a stack that `may_be_float_photo`."""
        return _find_unit_ranges(self.get_pixels())

    @cached_property
    def is_float_photo(self) -> bool:
        """Whether it has three bands of floats, whose valid values lie from 0 to 1."""
        if not self.may_be_float_photo:
            return False
        if self.pixels is None:
            return all(compute_per_chunk(_is_in_unit_range, self.values, self.mask))
        return _is_in_unit_range(self.pixels)

    def convert_photo(self, to_8_bit: bool) -> Self:
        """The same photo with values from 0 to 255, or else from 0 to 1. Results keep the type of `values`."""
        converted = copy(self)
        if self.pixels is None:
            converted.values = (255 * self.values).round() if to_8_bit else self.values / 255
            return converted
        values = replace_non_finite(self.pixels.values, self.pixels.valid is not None).float()
        values = (255 * values).round_().clamp_(0, 255).byte() if to_8_bit else values / 255
        converted.pixels = MaskedRows(values, self.pixels.valid)
        return converted


def _is_in_unit_range(pixels: MaskedRows) -> bool:
    return bool(_find_unit_ranges(pixels).all())


def _find_unit_ranges(pixels: MaskedRows) -> Tensor:
    """For each entry of the first axis, whether its valid values lie from 0 to 1."""
    values = pixels.values if pixels.valid is None else pixels.values.where(pixels.valid[..., None], 0)
    axes = tuple(range(1, values.ndim))
    return (values.amin(axes) >= -_MAX_OVERSHOOT) & (values.amax(axes) <= 1 + _MAX_OVERSHOOT)

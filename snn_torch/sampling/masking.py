"""An image or a table together with the mask of its valid rows."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.ranges import take_rows
from snn_torch.sampling.arrays import convert_to_tensor
from snn_torch.shapes import Patterns


class MaskedRows:
    """[*shape, features] as a tensor. A row is invalid if it is masked, or holds an infinity.

    One NaN makes a pixel invalid, but a table's row only if it has no other value.
    """

    def __init__(self, values: Any, mask: Any = None) -> None:
        self.values = convert_to_tensor(np.asarray(values) if isinstance(values, np.ndarray) else values)
        self.shape = tuple(values.shape[:-1])
        self.valid = self._find_valid_rows(values, mask)  # None if all rows are valid
        self.valid_count = math.prod(self.shape) if self.valid is None else int(self.valid.count_nonzero())

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @property
    def rows(self) -> Patterns:
        return self.values.flatten(0, -2)

    def select_valid_rows(self, indices: Tensor | None = None) -> Patterns:
        """All valid rows, or those at `indices` among them."""
        if self.valid is not None:
            valid_indices = self.valid.flatten().nonzero()[:, 0]
            indices = valid_indices if indices is None else valid_indices[indices.to(self.valid.device)]
        return self.rows if indices is None else take_rows(self.rows, indices.to(self.values.device))

    def fill_invalid(self, result: Tensor, fill_value: int) -> Tensor:
        """In place, for a result of [*shape] or [*shape, columns]."""
        if self.valid is not None:
            result.view(*self.shape, -1).masked_fill_(~self.valid[..., None], fill_value)
        return result

    def _find_valid_rows(self, values: Any, mask: Any) -> Tensor | None:
        xp: Any = torch if isinstance(values, Tensor) else np  # NumPy is faster for an array, and has the same names
        conditions = [~np.ma.getmaskarray(values).any(-1)] if np.ma.is_masked(values) else []
        if mask is not None:
            conditions.append(convert_mask(mask, values))
        if self.values.is_floating_point():
            is_finite = xp.isfinite(self.values if xp is torch else self.values.numpy())
            if not is_finite.all():
                conditions += [is_finite.all(-1)] if self.is_image else [is_finite.any(-1), ~xp.isinf(values).any(-1)]
        if not conditions or (valid := xp.stack(conditions).all(0)).all():
            return None
        return torch.as_tensor(valid).contiguous()


def convert_mask(mask: Any, image: Any) -> Any:
    """Booleans in the array type of `image`, which is [*shape, features]. None selects every row."""
    xp: Any = torch if isinstance(image, Tensor) else np
    shape = tuple(image.shape[:-1])
    if mask is None:
        return xp.ones(shape, dtype=bool, device=image.device)
    mask = xp.asarray(mask.filled(0) if np.ma.isMaskedArray(mask) else mask, device=image.device)
    if tuple(mask.shape) != shape:
        raise ValueError(f"the mask has shape {tuple(mask.shape)}, but the image has {shape}")
    return mask != 0

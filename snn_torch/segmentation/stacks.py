"""The images of a batch as stacks of one shape, in chunks that fit the memory of their device."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.ranges import take_rows
from snn_torch.sampling.input_image import InputImage
from snn_torch.sampling.masking import convert_mask

_CPU_CHUNK_BYTES = 1 << 29  # larger chunks are no faster there
_MAX_CHUNK_IMAGES = 1 << 14  # a grid axis of a kernel launch is limited to 65,535


class ImageStack(NamedTuple):
    """`image.values` is [images, *space, bands]. `indices` are the images' positions in the batch."""

    indices: Sequence[int]
    image: InputImage

    def split_by(self, flags: Tensor) -> Iterator[tuple[Any, "ImageStack"]]:
        """Each distinct flag, and its images. A uniform stack is not copied."""
        host_flags = flags.cpu().numpy()
        for flag in np.unique(host_flags).tolist():
            positions = np.flatnonzero(host_flags == flag)
            yield flag, self if len(positions) == len(host_flags) else self._select_images(positions)

    def _select_images(self, positions: np.ndarray) -> "ImageStack":
        pixels = self.image.get_pixels()
        selected = torch.from_numpy(positions).to(pixels.values.device)
        values, valid = (None if x is None else take_rows(x, selected) for x in (pixels.values, pixels.valid))
        return ImageStack([self.indices[position] for position in positions], InputImage(values, valid))


class ImageBatch:
    """A list of images of [*space, bands], or an array of them, with a mask for each or for none."""

    def __init__(self, images: Any, masks: Any) -> None:
        self.images, self.masks, self.is_list = images, masks, isinstance(images, list)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> InputImage:
        return InputImage(self.images[index], None if self.masks is None else self.masks[index])

    def get_examples(self) -> list[Any]:
        """Arrays of all the shapes and types that the images have."""
        return self.images if self.is_list else [self.images[0]]

    def iterate_chunks(self, estimate_bytes: Callable[[Any], int], max_bytes: int) -> Iterator[list[ImageStack]]:
        """An image that exceeds `max_bytes` is a chunk of its own."""
        if not self.is_list:
            max_count = min(max(1, max_bytes // estimate_bytes(self.images[0])), _MAX_CHUNK_IMAGES)
            count = math.ceil(len(self) / math.ceil(len(self) / max_count))
            for start in range(0, len(self), count):
                images = slice(start, start + count)
                indices = range(len(self))[images]
                masks = self.masks[images] if not isinstance(self.masks, list | None) else self._stack_masks(indices)
                yield [ImageStack(indices, InputImage(self.images[images], masks))]
            return
        groups: dict[tuple[Any, ...], list[int]] = {}
        byte_count = 0
        for index, image in enumerate(self.images):
            byte_count += (image_bytes := max(estimate_bytes(image), max_bytes // _MAX_CHUNK_IMAGES))
            if groups and byte_count > max_bytes:
                yield [*map(self._stack_images, groups.values())]
                groups, byte_count = {}, image_bytes
            groups.setdefault((type(image), image.shape, image.dtype, str(image.device)), []).append(index)
        yield [*map(self._stack_images, groups.values())]

    def _stack_images(self, indices: list[int]) -> ImageStack:
        images = _stack_arrays([self.images[index] for index in indices])
        return ImageStack(indices, InputImage(images, self._stack_masks(indices)))

    def _stack_masks(self, indices: Sequence[int]) -> Tensor | None:
        if self.masks is None or all(self.masks[index] is None for index in indices):
            return None
        return _stack_arrays([convert_mask(self.masks[index], self.images[index]) for index in indices])


def get_chunk_bytes(device: torch.device) -> int:
    """Half of what a GPU has free, including what torch has cached."""
    if device.type != "cuda":
        return _CPU_CHUNK_BYTES
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached_bytes) // 2


def _stack_arrays(arrays: list[Any]) -> Any:
    if len(arrays) == 1:
        return arrays[0][None]
    if isinstance(arrays[0], Tensor):
        return torch.stack(arrays)
    return np.ma.stack(arrays) if np.ma.isMaskedArray(arrays[0]) else np.stack(arrays)

"""The one sampling pipeline: arrays, Dask chunks and file windows go in, and a `Sample` comes out."""

import math
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from snn_torch.functional.ranges import take_rows
from snn_torch.sampling.donors import find_extreme_table_rows
from snn_torch.sampling.images import find_context_users
from snn_torch.sampling.masking import MaskedRows
from snn_torch.sampling.patches import PatchSample, halve_patches, join_images, sample_patches
from snn_torch.sampling.rare_rows import Population, find_extreme_rows
from snn_torch.sampling.structure import (
    TWO_HOP_REACH,
    Probes,
    Structure,
    classify_structure,
    join_probes,
    list_reaches,
    needs_probes,
    sample_probes,
)
from snn_torch.settings import FitConfig
from snn_torch.shapes import AnyRows, ImageRows, Patterns

NO_ROWS_MESSAGE = "nothing is left to cluster: all are masked or have no data"
_MAX_PATCH_VALUES = 1 << 25  # in all patch samples together
_MIN_PROBES = 64  # of one image, among many
_MAX_STACK_IMAGES = 256  # of one stack, that give patches


class Sample(NamedTuple):
    """The data of one fit. `rows` may exceed the sample size, and is empty if there are `patches`."""

    rows: Patterns
    seed: int
    feature_names: list[str] | None = None
    patches: Sequence[PatchSample] = ()  # of one image each
    structure: Structure | None = None  # of images
    population: Population | None = None  # if `rows` are not all rows

    @property
    def row_count(self) -> int:
        """Of the rows or pixels that the sample represents."""
        return sum(int(sample.pixel_counts) for sample in self.patches) or len(self.rows)

    def get_population(self) -> Population:
        return self.population or Population(self.rows[None], None, torch.full((1,), len(self.rows)))


class _ImageSample(NamedTuple):
    """The reach is chosen once all images have been seen, so there are patches for each that is possible."""

    probes: Probes | None
    patches: dict[int | None, PatchSample]
    pixel_count: int

    def halve(self) -> "_ImageSample":
        probes = self.probes
        if probes is not None and probes.shape[3] > _MIN_PROBES:
            probes = probes[..., : probes.shape[3] // 2].clone()
        return self._replace(
            probes=probes, patches={reach: halve_patches(part) for reach, part in self.patches.items()}
        )

    def count_values(self) -> int:
        return sum(part.cells.numel() for part in self.patches.values()) + (
            0 if self.probes is None else self.probes.numel()
        )


class _Part(NamedTuple):
    rows: MaskedRows
    classes: np.ndarray  # of the valid rows, as text; empty strings where they are unknown


class Sampler:
    """Keeps a uniform sample of the valid rows of all parts, and with spatial `context` patches of the images.

    A single part is kept by reference. So data in one part gives the same model through every interface.
    """

    def __init__(self, config: FitConfig, seed: int, context: int | str = 0, first_part_index: int = 0) -> None:
        self.config, self.row_count, self._seed = config, 0, seed
        self._context = 0 if context == "auto" and config.is_published else context
        self._rng = np.random.default_rng(seed + first_part_index)
        # Tuples, so that a shallow copy is a snapshot.
        self._parts: tuple[_Part, ...] = ()
        self._images: tuple[_ImageSample, ...] = ()
        self._image_index, self._image_stride = first_part_index, 1
        self._extreme_rows: ImageRows | None = None  # once rows have been dropped

    def add_part(self, part: MaskedRows, classes: np.ndarray | None = None, full_shape: Sequence[int] = ()) -> None:
        """Add rows with any known `classes`, an image, or a window of an image of `full_shape`."""
        if classes is None:
            classes = np.broadcast_to(np.array(""), part.valid_count)
        elif part.valid is not None:
            classes = classes[part.valid.numpy()]
        self._merge_rows((_Part(part, classes),), part.valid_count)
        if not (part.is_image and part.valid_count):
            return
        if self._image_index % self._image_stride == 0:
            row_count = self.config.sample_size
            if row_count and self._image_index:  # several images share the sample
                row_count = 1 + row_count // 4
            valid = None if part.valid is None else part.valid[None]
            self._add_images(part.values[None], valid, tuple(full_shape or part.shape), row_count, part.valid_count)
        self._image_index += 1

    def add_stack(self, stack: MaskedRows) -> None:
        """Add images of one shape, along the first axis."""
        self._merge_rows((_Part(stack, np.broadcast_to(np.array(""), stack.valid_count)),), stack.valid_count)
        if not stack.valid_count:
            return
        images, valid, size = stack.values, stack.valid, self.config.sample_size
        stride = math.ceil(len(images) / _MAX_STACK_IMAGES)
        if valid is None:
            images = images[::stride]
        else:
            indices = valid.flatten(1).any(1).nonzero()[::stride, 0]
            images, valid = take_rows(images, indices), valid[indices]
        self._add_images(images, valid, stack.shape[1:], size and 1 + size // len(images), stack.valid_count)

    def merge_sampler(self, other: Self) -> Self:
        """A sampler of the parts of both."""
        merged = copy(self)
        merged._merge_rows(other._parts, other.row_count, other._extreme_rows)
        merged._image_stride = stride = max(self._image_stride, other._image_stride)
        merged._images = (
            *self._images[:: stride // self._image_stride],
            *other._images[:: stride // other._image_stride],
        )
        merged._limit_images()
        return merged

    def release_parts(self) -> None:
        """Keep only sampled rows, and no reference to a larger part."""
        if (size := self.config.sample_size) is not None and self.row_count > size:
            self._keep_extreme_rows(self._parts, [self._extreme_rows])
            self._parts = (self._draw_rows(self._parts[0], size),)

    def get_rows(self) -> tuple[Patterns, np.ndarray]:
        """The valid rows that are kept, and their classes."""
        if not self.row_count:
            raise ValueError(NO_ROWS_MESSAGE)
        rows, classes = _concatenate_parts(self._parts)
        return rows.select_valid_rows(), classes

    def build_sample(self, feature_names: list[str] | None = None) -> Sample:
        population, structure = self._get_population(), self._choose_structure()
        if structure and structure.reach != 0:
            patches = [image.patches[structure.reach] for image in self._images]
            if find_context_users(patches, self.config, self._context):
                return Sample(patches[0].rows[0, :0], self._seed, feature_names, patches, structure, population)
            structure = structure._replace(reach=0)
        return Sample(self.get_rows()[0], self._seed, feature_names, (), structure, population)

    def _get_population(self) -> Population | None:
        if not self.row_count:
            return None
        counts = torch.full((1,), self.row_count)
        if self._extreme_rows is not None:
            return Population(self._extreme_rows, None, counts)
        rows = _concatenate_parts(self._parts).rows
        return Population(rows.rows[None], None if rows.valid is None else rows.valid[None], counts)

    def _choose_structure(self) -> Structure | None:
        if not self._images:
            return None
        code, probes = 0, [image.probes for image in self._images if image.probes is not None]
        if probes:
            joined = join_probes(probes, [image.pixel_count for image in self._images])
            may_use_two_hops = all(TWO_HOP_REACH in image.patches for image in self._images)
            code = int(classify_structure(joined, self.config, may_use_two_hops))
        return Structure.from_code(code, self._context)

    def _merge_rows(self, new_parts: tuple[_Part, ...], new_count: int, new_extremes: ImageRows | None = None) -> None:
        parts, size, total = self._parts + new_parts, self.config.sample_size, self.row_count + new_count
        if size is not None and len(parts) == 2:
            if total > size:
                self._keep_extreme_rows(parts, (self._extreme_rows, new_extremes))
                # The indices of a fresh sample of all rows so far tell how many come from the new part.
                from_new = int(np.sum(self._rng.choice(total, size, replace=False) >= self.row_count))
                parts = tuple(map(self._draw_rows, parts, (size - from_new, from_new)))
            parts = (_concatenate_parts(parts),)
        elif new_extremes is not None:
            self._extreme_rows = new_extremes
        self._parts, self.row_count = parts, total

    def _keep_extreme_rows(self, parts: Sequence[_Part], known_extremes: Sequence[ImageRows | None]) -> None:
        """Before rows are dropped."""
        find_extremes = find_extreme_rows if parts[0].rows.is_image else find_extreme_table_rows
        extremes = [
            find_extremes(rows.rows[None], None if rows.valid is None else rows.valid[None]) if known is None else known
            for (rows, _), known in zip(parts, known_extremes, strict=True)
            if known is not None or rows.valid_count
        ]
        self._extreme_rows = find_extremes(concatenate_rows(extremes, 1), None)

    def _draw_rows(self, part: _Part, count: int) -> _Part:
        indices = self._rng.choice(part.rows.valid_count, count, replace=False)
        return _Part(MaskedRows(part.rows.select_valid_rows(torch.from_numpy(indices))), part.classes[indices])

    def _add_images(
        self, images: Tensor, valid: Tensor | None, full_shape: tuple[int, ...], row_count: int | None, pixel_count: int
    ) -> None:
        probes, is_lab, seed = None, self.config.colour == "lab", self._seed + self._image_index
        if needs_probes(self.config, self._context):
            probes = sample_probes(images, valid, full_shape, is_lab)
        patches = {
            reach: join_images(sample_patches(images, valid, full_shape, reach, row_count, seed), pixel_count)
            for reach in list_reaches(self._context, self.config, full_shape)
        }
        self._images += (_ImageSample(probes, patches, pixel_count),)
        self._limit_images()

    def _limit_images(self) -> None:
        """As often as memory requires, halve the largest samples, or if all are small keep every second image."""
        while self.config.sample_size and len(self._images) > 1:
            if sum(sizes := [image.count_values() for image in self._images]) <= _MAX_PATCH_VALUES:
                break
            images = zip(self._images, sizes, strict=True)
            self._images = tuple(image.halve() if 2 * size > max(sizes) else image for image, size in images)
            if sum(image.count_values() for image in self._images) > 0.9 * sum(sizes):
                self._images, self._image_stride = self._images[::2], 2 * self._image_stride


def concatenate_rows(parts: Sequence[AnyRows], axis: int = 0) -> AnyRows:
    """Mixed types become float64, since torch cannot promote all of them."""
    has_mixed_types = len({part.dtype for part in parts}) > 1
    return torch.cat([part.double() if has_mixed_types else part for part in parts], axis)


def _concatenate_parts(parts: Sequence[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    rows = concatenate_rows([part.rows.select_valid_rows() for part in parts])
    return _Part(MaskedRows(rows), np.concatenate([part.classes for part in parts]))

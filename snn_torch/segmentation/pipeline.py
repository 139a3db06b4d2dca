"""From a batch of images to their labels: a fit for each, one fit for all, or a given model."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from snn_torch.batch import label_images
from snn_torch.batch.networks import repeat_table
from snn_torch.kernels.dispatch import choose_device, estimate_image_seconds
from snn_torch.sampling.arrays import convert_like
from snn_torch.sampling.dask_arrays import is_dask_array
from snn_torch.sampling.input_image import InputImage
from snn_torch.segmentation import single
from snn_torch.segmentation.fitting import FitRequest, fit_jointly, fit_one_image, fit_separately
from snn_torch.segmentation.results import BatchSegmentation, FittedModel, Segmentation, stack_results
from snn_torch.segmentation.stacks import ImageBatch, ImageStack, get_chunk_bytes

if TYPE_CHECKING:
    from snn_torch.estimator import SpikingClusterer

_CPU = torch.device("cpu")
_LIST_SAMPLING_BYTES = 1 << 31  # a list is copied into stacks, whereas an array is sampled where it is


class _Job(NamedTuple):
    """Where a batch is processed, and how much of it at once."""

    images: ImageBatch
    device: torch.device
    max_bytes: int
    cluster_count: int
    context: int | str

    @classmethod
    def plan_chunks(
        cls, images: ImageBatch, device_name: Any, cluster_count: int, context: int | str, is_fit: bool
    ) -> "_Job":
        examples = images.get_examples()
        data_device = examples[0].device if isinstance(examples[0], Tensor) else _CPU
        value_count = sum(math.prod(image.shape) for image in examples) * len(images) // len(examples)
        seconds = estimate_image_seconds(len(images) * is_fit, value_count, cluster_count)
        device = choose_device(device_name, data_device, seconds, 2 * value_count)
        return cls(images, device, get_chunk_bytes(device), cluster_count, context)

    def estimate_bytes(self, image: Any) -> int:
        """The temporaries of one image's labels, and of its fit."""
        pixel_count, band_count = math.prod(image.shape[:-1]), image.shape[-1]
        has_pixel_delays = self.context != "auto" and int(self.context) > 1
        pixel_bytes = 16 + 8 * band_count + (48 + 24 * self.cluster_count) * has_pixel_delays
        sample_bytes = min(pixel_count, 1 << 14) * (40 * band_count + 24 * self.cluster_count)
        return pixel_count * pixel_bytes + sample_bytes + band_count * self.cluster_count * (1 << 13)

    def is_oversized(self, stack: ImageStack) -> bool:
        """Such an image is labelled in strips, and transferred in chunks."""
        return self.estimate_bytes(stack.image.values[0]) > self.max_bytes

    def iterate_chunks(self) -> Iterator[list[ImageStack]]:
        for stacks in self.images.iterate_chunks(self.estimate_bytes, self.max_bytes):
            yield [
                stack if self.is_oversized(stack) else stack._replace(image=stack.image.to(self.device))
                for stack in stacks
            ]


def fit_and_label(images: ImageBatch, request: FitRequest) -> BatchSegmentation:
    """One fit per image."""
    models: dict[int, FittedModel] = {}
    if _has_dask_arrays(images):
        models |= {index: fit_one_image(images[index], request) for index in range(len(images))}
        labels = [single.compute_labels(model.predictor, images[index], "auto") for index, model in models.items()]
        return _create_results(images, labels if images.is_list else stack_results(labels), models, "auto", True)
    cluster_count = request.resolve_options(1, False)[1].max_cluster_count
    job = _Job.plan_chunks(images, request.options.get("device", "auto"), cluster_count, request.context, is_fit=True)

    def label_stacks() -> Iterator[tuple[Sequence[int], Tensor]]:
        for stacks in job.iterate_chunks():
            for stack, stack_models, tables in fit_separately(stacks, request):
                models.update(zip(stack.indices, stack_models, strict=True))
                if tables is None or job.is_oversized(stack):
                    yield from _label_in_turn(job, stack.indices, stack_models, "auto")
                else:
                    pixels = stack.image.get_pixels()
                    yield stack.indices, label_images(tables, pixels.values, pixels.valid)

    return _create_results(images, _collect_labels(images, label_stacks()), models, "auto", True)


def fit_jointly_and_label(images: ImageBatch, request: FitRequest) -> BatchSegmentation:
    kinds = {
        (image.shape[-1], str(image.dtype).endswith("uint8"), is_dask_array(image)) for image in images.get_examples()
    }
    if len(kinds) > 1:
        raise ValueError("joint=True needs images with the same bands and type")
    are_stacks = not _has_dask_arrays(images)
    job = _Job(images, _CPU, _LIST_SAMPLING_BYTES if images.is_list else sys.maxsize, 1, 0)

    def iterate_inputs() -> Iterator[InputImage]:
        if not are_stacks:
            return (images[index] for index in range(len(images)))
        return (stack.image for stacks in images.iterate_chunks(job.estimate_bytes, job.max_bytes) for stack in stacks)

    is_float_photo = (
        request.may_use_lab and images[0].may_be_float_photo and all(image.is_float_photo for image in iterate_inputs())
    )
    model = fit_jointly(iterate_inputs(), images[0], is_float_photo, request, are_stacks)
    return apply_model(images, model, "auto", checks_ranges=False)


def apply_model(
    images: ImageBatch, model: FittedModel, context: int | str, checks_ranges: bool = True
) -> BatchSegmentation:
    predictor, models = model.predictor, dict.fromkeys(range(len(images)), model)
    for image in images.get_examples():
        predictor.check_feature_count(image.shape[-1])
    if len(images) == 1 or _has_dask_arrays(images):
        results = [single.compute_labels(predictor, images[index], context, checks_ranges) for index in models]
        labels = results if images.is_list else stack_results(results)
        return _create_results(images, labels, models, context, False)
    fitted_context = single.override_context(predictor.model.context, context)
    reach = "auto" if fitted_context is None or fitted_context.reach is None else fitted_context.reach
    job = _Job.plan_chunks(images, predictor.device, predictor.model.cluster_count, reach, is_fit=False)
    predictor = predictor.with_device(job.device)

    def label_stack(stack: ImageStack) -> Iterator[tuple[Sequence[int], Tensor]]:
        pixels = single.convert_for_model(predictor, stack.image).get_pixels()
        if checks_ranges:
            predictor.check_rows(pixels.rows, pixels.valid)
        if fitted_context is None:
            yield stack.indices, predictor.predict_image(pixels, None)
        elif not job.is_oversized(stack) and (
            tables := repeat_table(predictor.get_table(pixels.values), fitted_context, len(stack.indices))
        ):
            yield stack.indices, label_images(tables, pixels.values, pixels.valid)
        else:
            yield from _label_in_turn(job, stack.indices, [model] * len(stack.indices), context)

    def label_stacks() -> Iterator[tuple[Sequence[int], Tensor]]:
        for stack in (stack for stacks in job.iterate_chunks() for stack in stacks):
            is_converted = predictor.model.white == 255 and stack.image.may_be_float_photo
            for _, part in stack.split_by(stack.image.find_float_photos()) if is_converted else [(False, stack)]:
                yield from label_stack(part)

    return _create_results(images, _collect_labels(images, label_stacks()), models, context, False)


def _has_dask_arrays(images: ImageBatch) -> bool:
    return any(map(is_dask_array, images.get_examples()))


def _label_in_turn(
    job: _Job, indices: Sequence[int], models: list[FittedModel], context: int | str
) -> Iterator[tuple[Sequence[int], Tensor]]:
    for index, model in zip(indices, models, strict=True):
        yield [index], torch.as_tensor(single.compute_labels(model.predictor, job.images[index], context))[None]


def _collect_labels(images: ImageBatch, parts: Iterable[tuple[Sequence[int], Tensor]]) -> Any:
    """In the order, array type and device of the images."""

    def get_device(image: Any) -> torch.device:
        return image.device if isinstance(image, Tensor) else _CPU

    if images.is_list:
        by_index: dict[int, Tensor] = {}
        for indices, labels in parts:
            by_index.update(zip(indices, labels.to(get_device(images.images[indices[0]])), strict=True))
        return [convert_like(by_index[index], image) for index, image in enumerate(images.images)]
    out, device = None, get_device(images.images)
    for indices, labels in parts:
        if len(indices) == len(images):
            out = labels.to(device)
            continue
        out = torch.empty(len(images), *labels.shape[1:], dtype=labels.dtype, device=device) if out is None else out
        if isinstance(indices, range):
            out[indices.start : indices.stop].copy_(labels)
        else:
            out.index_copy_(0, torch.tensor(indices, device=device), labels.to(device))
    assert out is not None
    return convert_like(out, images.images)


def _create_results(
    images: ImageBatch, labels: Any, models: dict[int, FittedModel], context: int | str, sets_labels: bool
) -> BatchSegmentation:
    return BatchSegmentation(labels, partial(_create_result, images, labels, models, context, sets_labels), models)


def _create_result(
    images: ImageBatch, labels: Any, models: dict[int, FittedModel], context: int | str, sets_labels: bool, index: int
) -> Segmentation:
    model = models[index]
    get_estimator = partial(_get_estimator, model, images, index, labels[index] if sets_labels else None)
    return Segmentation(labels[index], partial(_compute_memberships, model, images, index, context), get_estimator)


def _compute_memberships(model: FittedModel, images: ImageBatch, index: int, context: int | str) -> Any:
    return single.compute_memberships(model.predictor, images[index], context)


def _get_estimator(model: FittedModel, images: ImageBatch, index: int, labels: Any) -> "SpikingClusterer":
    if labels is not None and (pixels := images[index].pixels) is not None:
        valid = pixels.valid
        model.estimator.labels_ = labels.reshape(-1) if valid is None else labels[convert_like(valid, labels)]
    return model.estimator

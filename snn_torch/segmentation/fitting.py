"""Fitting models to images: one to each image of some stacks, or one to all."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from snn_torch import batch
from snn_torch.batch import EncodedImages, ImageTables
from snn_torch.fitting import AveragingLearner, fit_models, warn_of_missing_clusters
from snn_torch.kernels.dispatch import choose_device
from snn_torch.model import Model, convert_to_unit_white
from snn_torch.sampling.dask_arrays import sample_chunks
from snn_torch.sampling.images import find_context_users, resolve_image_options
from snn_torch.sampling.input_image import InputImage
from snn_torch.sampling.patches import sample_patches
from snn_torch.sampling.rare_rows import Population
from snn_torch.sampling.sampler import NO_ROWS_MESSAGE, Sampler
from snn_torch.sampling.structure import Structure, allows_two_hops, classify_structure, needs_probes, sample_probes
from snn_torch.segmentation.results import FittedModel
from snn_torch.segmentation.stacks import ImageStack
from snn_torch.settings import FitConfig


class FitRequest(NamedTuple):
    """The arguments of `segment`, before the choices that depend on an image."""

    options: dict[str, Any]  # of the estimator
    seed: int
    context: int | str

    @property
    def may_use_lab(self) -> bool:
        return self.options["colour"] in ("auto", "lab")

    def resolve_options(self, band_count: int, is_photo: bool) -> tuple[dict[str, Any], FitConfig]:
        options = resolve_image_options(band_count, is_photo, self.options)
        fit_options = {name: value for name, value in options.items() if name not in ("device", "verbose")}
        return options, FitConfig.from_options(**fit_options)


class FittedStack(NamedTuple):
    """With `tables`, the images can be labelled at once."""

    stack: ImageStack
    models: list[FittedModel]
    tables: ImageTables | None = None


def fit_jointly(
    images: Iterable[InputImage], first: InputImage, is_float_photo: bool, request: FitRequest, are_stacks: bool
) -> FittedModel:
    """One model of all `images`, which are like `first`."""
    options, config = request.resolve_options(first.band_count, first.is_8_bit or is_float_photo)
    # Learning a float photo as 8-bit values gives the clusters of its 8-bit form, whatever its rounding errors.
    is_converted = is_float_photo and config.colour == "lab" and first.pixels is not None
    sampler = Sampler(config, request.seed, request.context)
    for image in images:
        if (pixels := (image.convert_photo(to_8_bit=True) if is_converted else image).pixels) is None:
            chunk_sampler = sample_chunks(image.values, image.mask, config, request.seed, request.context)
            sampler = sampler.merge_sampler(chunk_sampler)
        elif are_stacks:
            sampler.add_stack(pixels)
        else:
            sampler.add_part(pixels)
    device, verbose = options.get("device", "auto"), options.get("verbose", False)
    (model,) = fit_models([sampler.build_sample()], config, device, verbose=verbose)
    return FittedModel(partial(_convert_model, partial(Model._make, model), is_converted), options)


def fit_one_image(image: InputImage, request: FitRequest) -> FittedModel:
    return fit_jointly([image], image, request.may_use_lab and image.is_float_photo, request, are_stacks=False)


def fit_separately(stacks: list[ImageStack], request: FitRequest) -> Iterator[FittedStack]:
    """One model per image. All images with the same configuration learn together, whatever their sizes."""
    groups: dict[tuple[Any, ...], list[tuple[ImageStack, EncodedImages, bool]]] = {}
    for is_float_photo, stack in chain.from_iterable(_split_float_photos(whole, request) for whole in stacks):
        image = stack.image
        is_photo = image.is_8_bit or is_float_photo
        _, config = request.resolve_options(image.band_count, is_photo)
        is_converted = is_float_photo and config.colour == "lab"
        dtype = torch.uint8 if is_converted else image.get_pixels().values.dtype
        if not batch.can_fit_in_batch(config, image.band_count, dtype):
            images = map(image.select_image, range(len(stack.indices)))
            yield FittedStack(stack, [fit_one_image(single, request) for single in images])
            continue
        converted = stack._replace(image=image.convert_photo(to_8_bit=True)) if is_converted else stack
        for part, sample in _encode_stack(converted, config, request):
            context = sample.context and (sample.context.reach, sample.context.max_delay)
            key = image.band_count, is_photo, dtype, sample.rows.device, context
            groups.setdefault(key, []).append((part, sample, is_converted))
    for (band_count, is_photo, *_), members in groups.items():
        options, config = request.resolve_options(band_count, is_photo)
        all_networks = batch.fit_networks([sample for _, sample, _ in members], config, request.seed)
        warn_of_missing_clusters(int(torch.cat([networks.cluster_counts for networks in all_networks]).min()), config)
        for (stack, _, is_converted), networks in zip(members, all_networks, strict=True):
            builders = [
                partial(batch.build_model, networks, index, config, request.seed) for index in range(len(stack.indices))
            ]
            models = [FittedModel(partial(_convert_model, build, is_converted), options) for build in builders]
            yield FittedStack(stack, models, networks.tables)


def _split_float_photos(stack: ImageStack, request: FitRequest) -> Iterable[tuple[bool, ImageStack]]:
    # The test reads every pixel, and only Lab depends on its result.
    if request.may_use_lab and stack.image.may_be_float_photo:
        return stack.split_by(stack.image.find_float_photos())
    return [(False, stack)]


def _encode_stack(
    stack: ImageStack, config: FitConfig, request: FitRequest
) -> Iterator[tuple[ImageStack, EncodedImages]]:
    """In parts whose images have the same `Structure`."""
    pixels, context = stack.image.get_pixels(), request.context
    _check_row_counts(stack, config)
    parts: Iterable[tuple[int, ImageStack]] = [(0, stack)]
    if needs_probes(config, context):
        probes = sample_probes(pixels.values, pixels.valid, pixels.shape[1:], config.colour == "lab")
        parts = stack.split_by(classify_structure(probes, config, allows_two_hops(pixels.shape[1:], config)))
    for code, part in parts:
        yield from _encode_part(part, Structure.from_code(code, context), config, request)


def _encode_part(
    stack: ImageStack, structure: Structure, config: FitConfig, request: FitRequest
) -> Iterator[tuple[ImageStack, EncodedImages]]:
    pixels, seed = stack.image.get_pixels(), request.seed
    rows, device = (
        pixels.values.flatten(1, -2),
        choose_device(request.options.get("device", "auto"), pixels.values.device),
    )
    if structure.reach == 0:
        yield stack, batch.encode_pixels(rows, pixels.valid, config, seed, device, structure)
        return
    patches = sample_patches(pixels.values, pixels.valid, pixels.shape[1:], structure.reach, config.sample_size, seed)
    for has_enough_cells, part in stack.split_by(find_context_users([patches], config, request.context)):
        if has_enough_cells and part is stack:
            population = Population(rows, pixels.valid, patches.pixel_counts)
            yield stack, batch.encode_patches([patches], population, structure, config, seed, device)
        else:
            yield from _encode_part(
                part, structure if has_enough_cells else structure._replace(reach=0), config, request
            )


def _check_row_counts(stack: ImageStack, config: FitConfig) -> None:
    pixels = stack.image.get_pixels()
    row_count, position = pixels.valid_count // len(stack.indices), 0
    if pixels.valid is not None:
        row_count, position = map(int, pixels.valid.flatten(1).sum(1).min(0))
    try:
        if not row_count:
            raise ValueError(NO_ROWS_MESSAGE)
        AveragingLearner.check_size(config, row_count, stack.image.band_count)
    except ValueError as error:
        if len(stack.indices) > 1 or stack.indices[0]:
            error.add_note(f"in image {stack.indices[position]} of the batch")
        raise


def _convert_model(build_model: Callable[[], Model], is_converted: bool) -> Model:
    return convert_to_unit_white(build_model()) if is_converted else build_model()

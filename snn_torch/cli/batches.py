"""Small images go through the batched pipeline together. Each gets the model and the labels that it gets alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import NamedTuple

from snn_torch.batch import can_fit_in_batch
from snn_torch.cli.launch import Config
from snn_torch.cli.options import create_fit_config
from snn_torch.io import windows
from snn_torch.io.boxes import get_full_box
from snn_torch.io.contents import Array, Contents
from snn_torch.io.raster import Raster
from snn_torch.io.tables.source import TableSource
from snn_torch.predictor import Predictor
from snn_torch.sampling.masking import MaskedRows
from snn_torch.segmentation.fitting import FitRequest
from snn_torch.segmentation.pipeline import apply_model, fit_and_label
from snn_torch.segmentation.results import FittedModel
from snn_torch.segmentation.stacks import ImageBatch
from snn_torch.settings import FitConfig


class BatchResult(NamedTuple):
    """Of one image."""

    predictor: Predictor
    labels: Array


def read_small_image(source: Raster | TableSource) -> Contents | None:
    """All pixels, if `source` is one frame in one window. Other sources are sampled and labelled in parts."""
    if not isinstance(source, Raster) or not source.is_image:
        return None
    shape = source.select_spatial(source.shape)
    if math.prod(shape) < math.prod(source.shape) or math.prod(shape) * (source.pixel_bytes + 8) > windows.WINDOW_BYTES:
        return None
    return source.read_part(next(source.iterate_frames()), get_full_box(shape))


def label_images(images: dict[int, Contents], predictor: Predictor) -> dict[int, BatchResult]:
    """With one model. The results have the keys of `images`."""
    model = FittedModel(partial(getattr, predictor, "model"), {})
    model.predictor = predictor
    result = apply_model(_create_batch([*images.values()]), model, "auto", checks_ranges=False)
    return {key: BatchResult(predictor, labels) for key, labels in zip(images, result.labels, strict=True)}


def fit_and_label_images(images: dict[int, Contents], config: Config) -> dict[int, BatchResult]:
    """With a fit each. The results omit the images that the batched fit does not take."""
    fit_configs: dict[tuple[object, ...], FitConfig] = {}
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for key, image in images.items():
        kind: tuple[object, ...] = (
            *image.names,
            image.is_photo,
            image.white,
        )  # everything that the automatic options depend on
        if kind not in fit_configs:
            fit_configs[kind] = create_fit_config(config, image)
        rows, fit_config = MaskedRows(image.values, image.mask), fit_configs[kind]
        has_enough_rows = rows.valid_count >= fit_config.max_cluster_count  # otherwise the whole batch would fail
        if has_enough_rows and can_fit_in_batch(fit_config, len(image.names), rows.values.dtype):
            groups[kind].append(key)
    results = {}
    for kind, keys in groups.items():
        options = {field.name: getattr(fit_configs[kind], field.name) for field in fields(FitConfig)}
        request = FitRequest(options | {"device": config["device"]}, config["seed"], config["context"])
        result = fit_and_label(_create_batch([images[key] for key in keys]), request)
        for index, key in enumerate(keys):
            predictor = result.fitted_models[index].predictor
            predictor.model = predictor.model._replace(
                feature_names=images[key].names if images[key].has_names else None
            )
            results[key] = BatchResult(predictor, result.labels[index])
    return results


def _create_batch(images: Sequence[Contents]) -> ImageBatch:
    return ImageBatch([image.values for image in images], [image.mask for image in images])

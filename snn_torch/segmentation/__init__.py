"""From images to labels and membership maps."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snn_torch.sampling.axes import convert_to_array, move_bands_last, move_batch_bands_last, remove_mask_channel
from snn_torch.sampling.images import check_context
from snn_torch.sampling.labelled_arrays import is_data_array, unwrap_data_array, wrap_result
from snn_torch.segmentation.bias import check_cluster_count, correct_images
from snn_torch.segmentation.fitting import FitRequest
from snn_torch.segmentation.pipeline import apply_model, fit_and_label, fit_jointly_and_label
from snn_torch.segmentation.results import BatchSegmentation, FittedModel, Segmentation
from snn_torch.segmentation.stacks import ImageBatch
from snn_torch.settings import FitConfig
from snn_torch.settings.config import draw_seed

if TYPE_CHECKING:
    from snn_torch.estimator import SpikingClusterer


def segment(
    image: Any,
    n_clusters: int | str | None = None,
    mask: Any = None,
    random_state: int | np.random.RandomState | None = None,
    *,
    colour: str = "auto",
    context: int | str = "auto",
    channel_axis: int | str | None = "auto",
    model: "SpikingClusterer | None" = None,
    bias_correction: bool = False,
    **options: Any,
) -> Segmentation:
    """Cluster the pixels of an array, tensor or Dask array: [H, W], [H, W, bands], [bands, H, W], or a volume.

    Pixels where `mask` is False, or with a NaN or an infinity in any band, stay out of learning and get -1.
    `colour="auto"` is "lab" for three bands of 8 bits or of floats from 0 to 1, and "spectral" for more than three.
    `context` is how far neighbours reach, in pixels: 0 for none, and "auto" for 3/8 of a photo, or 1 if noisy.
    `channel_axis="auto"` infers the bands' axis or raises an error, and None reads every axis as space.
    `bias_correction` removes a smooth gain, and each frame's gain and offset along any axes before the last two.
    `options` are those of `SpikingClusterer`, and `n_clusters` defaults to 8. A `model` is applied unchanged.
    """
    _check_options(context, bias_correction)
    if is_data_array(image):
        values, mask, context, template = unwrap_data_array(image, mask, channel_axis, context)
        options |= {"colour": colour, "context": context, "channel_axis": -1, "model": model}
        options["bias_correction"] = bias_correction
        result = segment(values, n_clusters, mask, random_state, **options)
        labels = wrap_result(result.labels, template)
        return replace(result, labels=labels, _compute_memberships=lambda: wrap_result(result.memberships, template))
    if model is None:
        batch = ImageBatch([move_bands_last(image, channel_axis)], [mask])
        request = _create_request(n_clusters, random_state, colour, context, options)
        return _fit_batch(batch, request, False, bias_correction).get_result(0)
    fitted = model.get_predictor().model
    _check_no_fit_options(fitted.config, n_clusters, colour, options)
    values = move_bands_last(image, channel_axis, fitted.feature_count)
    has_photo_reach = fitted.context is not None and fitted.context.reach is None and context == "auto"
    if has_photo_reach and values.ndim == 4 and channel_axis in (1, -3):
        raise ValueError("use segment_batch for photos of shape [B, C, H, W], or context=1 if this is a volume")
    return _label_batch(ImageBatch([values], [mask]), model, context, bias_correction).get_result(0)


def segment_batch(
    images: Any,
    n_clusters: int | str | None = None,
    *,
    mask: Any = None,
    joint: bool = False,
    model: "SpikingClusterer | None" = None,
    random_state: int | np.random.RandomState | None = None,
    colour: str = "auto",
    context: int | str = "auto",
    channel_axis: int | str | None = "auto",
    bias_correction: bool = False,
    **options: Any,
) -> BatchSegmentation:
    """`segment` for each image of [B, C, H, W], [B, H, W, C] or [B, H, W], or of a list of images of any sizes.

    Each image has its own fit, unless `joint` fits one model to all or a `model` is given. `mask` has one entry per
    image, of [H, W] or [1, H, W]. `channel_axis` counts the batch axis of an array, but not the index of a list.
    """
    _check_options(context, bias_correction)
    is_list = isinstance(images, list | tuple)
    if not is_list:
        images = convert_to_array(images)
        if images.ndim < 3 or channel_axis == 0:
            raise ValueError(f"expected a list of images, or an array with the batch on axis 0; got {images.shape}")
    if not len(images) or (mask is not None and len(mask) != len(images)):
        raise ValueError(f"expected at least one image, and one mask entry per image; got {len(images)} images")
    fitted = None if model is None else model.get_predictor().model
    if fitted is not None:
        _check_no_fit_options(fitted.config, n_clusters, colour, options)
    band_count = fitted.feature_count if fitted else None
    if is_list:
        images = [move_bands_last(image, channel_axis, band_count, is_in_batch=True) for image in images]
    else:
        images = move_batch_bands_last(images, channel_axis, band_count)
    if isinstance(mask, list | tuple) or (is_list and mask is not None):
        mask = [remove_mask_channel(entry, image.shape[:-1]) for entry, image in zip(mask, images, strict=True)]
    else:
        mask = remove_mask_channel(mask, images.shape[:-1], 1) if mask is not None else None
    batch = ImageBatch(images, mask)
    if model is not None:
        return _label_batch(batch, model, context, bias_correction)
    return _fit_batch(
        batch, _create_request(n_clusters, random_state, colour, context, options), joint, bias_correction
    )


def _check_options(context: object, bias_correction: object) -> None:
    check_context(context)
    if not isinstance(bias_correction, bool | np.bool_):
        raise ValueError(f"bias_correction must be True or False; got {bias_correction!r}")


def _fit_batch(batch: ImageBatch, request: FitRequest, is_joint: bool, bias_correction: bool) -> BatchSegmentation:
    if bias_correction:
        cluster_count = check_cluster_count(request.resolve_options(1, False)[1].n_clusters)
        batch = correct_images(batch, cluster_count, request.seed, is_joint)
    return (fit_jointly_and_label if is_joint else fit_and_label)(batch, request)


def _label_batch(
    batch: ImageBatch, model: "SpikingClusterer", context: int | str, bias_correction: bool
) -> BatchSegmentation:
    fitted = FittedModel.from_estimator(model)
    if bias_correction:
        batch = correct_images(batch, fitted.predictor, fitted.predictor.model.seed, is_joint=False)
    return apply_model(batch, fitted, context)


def _create_request(
    n_clusters: int | str | None,
    random_state: int | np.random.RandomState | None,
    colour: str,
    context: int | str,
    options: dict[str, Any],
) -> FitRequest:
    options = options | {"n_clusters": 8 if n_clusters is None else n_clusters, "colour": colour}
    return FitRequest(options | {"random_state": random_state}, draw_seed(random_state), context)


def _check_no_fit_options(
    config: FitConfig, n_clusters: int | str | None, colour: str, options: dict[str, Any]
) -> None:
    names = [*options] if colour in ("auto", config.colour) else [*options, "colour"]
    if names or n_clusters not in (None, config.n_clusters):
        raise ValueError(f"a fitted model is applied as it is: leave out {', '.join(names) or 'n_clusters'}")

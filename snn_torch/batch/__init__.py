"""Fits and labels for a batch of images, each with its own network, wholly on one device.

The number of operations does not depend on the number of images, and an image's result does not depend on the others.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from snn_torch.batch.encoding import EncodedImages, encode_patches, encode_pixels
from snn_torch.batch.labelling import label_images
from snn_torch.batch.learning import get_level_codes, learn_winners
from snn_torch.batch.networks import ImageNetworks, ImageTables, build_model
from snn_torch.batch.readout import read_out_networks
from snn_torch.functional.codes import NEURON_BITS
from snn_torch.functional.ranges import pad_segments
from snn_torch.kernels.batch_backend import map_tensors, select_images
from snn_torch.settings import Averaging, FitConfig

__all__ = [
    "EncodedImages",
    "ImageNetworks",
    "ImageTables",
    "build_model",
    "can_fit_in_batch",
    "encode_patches",
    "encode_pixels",
    "fit_networks",
    "label_images",
]

_MIN_EXPLAINED_LATENESS = 0.99
_MAX_SAMPLE_SIZE = 1 << 18
_MAX_RESTARTS = 64
_MAX_FEATURES = 1024  # with more, integer codes no longer resolve adjacent levels


def can_fit_in_batch(config: FitConfig, band_count: int, dtype: torch.dtype) -> bool:
    """Whether the batched form of the averaging rule implements `config`. Other fits take one image at a time."""
    rule, coding = config.learning, config.encoder
    return (
        isinstance(rule, Averaging)
        and (rule.rate, rule.rate_decay) == (1, Averaging.rate_decay)
        and not config.binding
        and config.n_clusters != "auto"
        and config.max_cluster_count <= 1 << NEURON_BITS
        and config.neighbourhood.kind != "mexican_hat"
        and (config.terms or None, config.batch_size, config.head.reject) == (None, None, 0)
        and config.feature_range is None
        and 0 < (config.sample_size or 0) <= _MAX_SAMPLE_SIZE
        and (config.n_init == "auto" or int(config.n_init) <= _MAX_RESTARTS)
        and (config.colour != "lab" or (band_count, dtype) == (3, torch.uint8))
        and band_count <= _MAX_FEATURES
        and tuple not in (type(coding.narrow_fields), type(coding.wide_fields))
        and get_level_codes(coding, rule, config.synapses)[1] >= _MIN_EXPLAINED_LATENESS
    )


@torch.inference_mode()  # makes small operations faster
def fit_networks(samples: Sequence[EncodedImages], config: FitConfig, seed: int) -> list[ImageNetworks]:
    """Learn all `samples` at once. They may differ only in their numbers of images and of rows."""
    sample = samples[0] if len(samples) == 1 else _concatenate_samples(samples)
    networks = read_out_networks(sample, *learn_winners(sample, config, seed), config)
    bounds = pairwise(accumulate((len(part.rows) for part in samples), initial=0))
    return [select_images(networks, slice(*image_range)) for image_range in bounds]


def _concatenate_samples(samples: Sequence[EncodedImages]) -> EncodedImages:
    row_count = max(sample.rows.shape[1] for sample in samples)
    segment_count = max(scale.slopes.shape[2] for sample in samples for scale in sample.encoder[1:3])

    def pad_rows(x: Tensor) -> Tensor:
        """With the last row, so that padding is always a row of the image."""
        return torch.cat([x, x[:, -1:].expand(-1, row_count - x.shape[1], -1)], 1)

    def pad_sample(sample: EncodedImages) -> EncodedImages:
        encoder = sample.encoder
        ranges, scale = (pad_segments(part, segment_count) for part in (encoder.ranges, encoder.scale))
        encoder = encoder._replace(ranges=ranges, scale=scale)
        return sample._replace(encoder=encoder, rows=pad_rows(sample.rows), levels=pad_rows(sample.levels))

    return map_tensors(lambda *parts: torch.cat(parts), *map(pad_sample, samples))

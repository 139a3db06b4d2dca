"""The fitted networks of a batch of images, as tensors on the device. One becomes a `Model` only on request."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int64, UInt8
from torch import Tensor

from snn_torch.functional.ranges import Scale, select_scale
from snn_torch.kernels.batch_backend import ImageEncoder, ImageMargins, map_tensors, select_images
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.model import ClusterSums, Model
from snn_torch.nn import AveragingRule, PopulationEncoder, TableNetwork
from snn_torch.nn.cell_pooling import ImageContext
from snn_torch.nn.heads import can_reject, create_head
from snn_torch.nn.spaces import LabSpace, Space, SpectralSpace
from snn_torch.nn.spatial_context import Context
from snn_torch.settings import Averaging, FitConfig


class ImageTables(NamedTuple):
    """What labelling needs. The tables include the limits."""

    encoder: ImageEncoder
    margins: ImageMargins
    tuned_margins: Float[Tensor, "images features levels steps 1"]
    context: ImageContext | None


class ImageNetworks(NamedTuple):
    """Neurons are in the order of their clusters. Those after an image's `cluster_counts` never fire."""

    tables: ImageTables
    histograms: Float[Tensor, "images neurons features levels"]
    weights: Float[Tensor, "images neurons features fields delays"]
    thresholds: Float[Tensor, "images neurons"]
    limits: UInt8[Tensor, "images features 2"]
    centres: Float[Tensor, "images neurons bands"]
    row_counts: Float[Tensor, "images neurons"]  # this and the next two form `ClusterSums`
    value_sums: Float[Tensor, "images neurons bands"]
    spread_sums: Float[Tensor, "images neurons 2"]
    cluster_counts: Int64[Tensor, "images"]
    epoch_counts: Int64[Tensor, "images"]


def build_model(networks: ImageNetworks, index: int, config: FitConfig, seed: int) -> Model:
    """One image's model, on the CPU."""
    assert isinstance(config.learning, Averaging)
    image = map_tensors(Tensor.cpu, select_images(networks, slice(index, index + 1)))
    tables, count = image.tables, int(image.cluster_counts)

    def copy_neurons(tensor: Tensor) -> Tensor:
        return tensor[0, :count].clone(memory_format=torch.contiguous_format)

    sums = ClusterSums(*map(copy_neurons, (image.row_counts, image.value_sums, image.spread_sums)))
    neurons = NeuronHistograms(copy_neurons(image.histograms), sums.row_counts.float())
    encoder = PopulationEncoder(_copy_scale(tables.encoder.scale), config.encoder, space=_build_space(tables.encoder))
    rule = AveragingRule(encoder, config.learning, config.synapses)
    network = rule.network(neurons.histograms, create_head(config.head, sums.spread_sums.T), image.limits[0].clone())
    # The same up to rounding; but only these give exactly the labels of the batch.
    network.layer.synapse.weights, network.layer.thresholds = (
        copy_neurons(image.weights),
        copy_neurons(image.thresholds),
    )
    context = tables.context and Context.from_image(tables.context)
    return Model(
        network, copy_neurons(image.centres), neurons, sums, config, None, seed, int(image.epoch_counts), context
    )


def repeat_table(table: TableNetwork, context: Context, image_count: int) -> ImageTables | None:
    """One model's table for each image; or None if its labels need more than the first neuron of a single step."""
    space, reference = table.encoder.space, table.reference
    is_single_step = table.margins.shape[2] == 2 and not reference.step_offset
    if table.assemblies is not None or can_reject(table.head) or not is_single_step:
        return None
    encoder = ImageEncoder("none", table.encoder.ranges, table.encoder.scale)
    if isinstance(space, LabSpace):
        encoder = encoder._replace(colour="lab", white=float(space.white))
    elif isinstance(space, SpectralSpace):
        encoder = encoder._replace(colour="spectral", axes=space.axes, centre=space.centre)
    elif space is not None:
        return None
    tables = ImageTables(encoder, table.kernel.margins, reference.tuned_kernel.margins, None)
    tables = map_tensors(lambda tensor: tensor.expand(image_count, *tensor.shape), tables)
    return tables._replace(context=map_tensors(lambda x: x.expand(image_count), context.to_image(table.margins.device)))


def _copy_scale(scales: Scale) -> Scale:
    """A view would keep the whole batch in memory, and in the model's file."""
    return map_tensors(Tensor.clone, select_scale(scales, 0))


def _build_space(encoder: ImageEncoder) -> Space | None:
    ranges = _copy_scale(encoder.ranges)
    if encoder.axes is not None and encoder.centre is not None:
        return SpectralSpace(*ranges, encoder.axes[0].clone(), encoder.centre[0].clone())
    return LabSpace(*ranges, ranges.knots.new_tensor(encoder.white)) if encoder.colour == "lab" else None

"""From each row's winner to the networks of a batch: weights, thresholds, limits, centres and their order."""

from functools import lru_cache

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from snn_torch.batch.encoding import EncodedImages
from snn_torch.batch.networks import ImageNetworks, ImageTables
from snn_torch.functional.centres import compute_means, order_centres
from snn_torch.functional.firing import lateness
from snn_torch.functional.membership import compute_fuzzy_weights
from snn_torch.functional.ranges import clip_values, create_linear_scale, find_rows, take_image_rows
from snn_torch.functional.synapse import spike_response
from snn_torch.functional.table import (
    add_baseline,
    compute_arrival_times,
    reorder_levels,
    tabulate_drives,
)
from snn_torch.kernels.batch_backend import BatchKernel, ImageEncoder, ImageLabels, ImageMargins, select_images
from snn_torch.kernels.dispatch import choose_batch_kernel
from snn_torch.nn import AveragingRule, PopulationEncoder
from snn_torch.nn.cell_pooling import MIN_CONTEXT_LATENESS
from snn_torch.nn.synapse import compute_delay_times, compute_step_times
from snn_torch.nn.tuning import BASE_THRESHOLD, CLOCK_RISE, create_clock
from snn_torch.sampling.draws import RowPopulation
from snn_torch.settings import Averaging, Coding, FitConfig, Synapses
from snn_torch.shapes import LEVELS, ImageRows

Histograms = Float[Tensor, "images neurons features levels"]
Centres = Float[Tensor, "images neurons bands"]

_MEDIAN_ROWS = 1024


class _Constants:
    """What all networks with the same settings share, on one device."""

    def __init__(self, coding: Coding, settings: Averaging, synapses: Synapses, device: torch.device) -> None:
        encoder = PopulationEncoder(create_linear_scale(*torch.tensor([[0.0], [1.0]], device=device)), coding)
        self.tuning = AveragingRule(encoder, settings, synapses, "torch").tuning
        clock, step = create_clock(coding, synapses)
        arrivals = compute_arrival_times(encoder.pool_spikes, compute_delay_times(synapses, device))
        times = compute_step_times(synapses, device)[step : step + 2, None]
        self.responses = spike_response((times - arrivals[:, :, None]).float(), synapses.tau)
        self.clock_potential = clock.compute_potential(synapses, device).float()[step : step + 2, None]
        self.tuned_baseline = self.responses.new_tensor([-BASE_THRESHOLD, CLOCK_RISE - BASE_THRESHOLD])


_get_constants = lru_cache(16)(_Constants)


def read_out_networks(
    sample: EncodedImages, winners: ImageLabels, epoch_counts: Int64[Tensor, "images"], config: FitConfig
) -> ImageNetworks:
    encoder, device = sample.encoder, winners.device
    kernel_type = choose_batch_kernel(device)
    constants = _get_constants(config.encoder, config.learning, config.synapses, device)
    is_active = encoder.scale.slopes[..., 0] > 0
    gain = is_active / is_active.sum(1, keepdim=True).clamp(min=1)
    histograms, is_idle = _normalise_counts(
        kernel_type.count_levels(sample.levels, sample.row_counts, winners, config.max_cluster_count)
    )
    weights, thresholds = constants.tuning.compute_parameters(histograms, gain, config.synapses.delays)
    margins = _silence_neurons(_tabulate_margins(weights, thresholds, is_active, constants), is_idle)

    # Limits are per feature, so the images' features can be treated as those of one table.
    limits = kernel_type.single(margins.flatten(0, 1)).find_level_limits(histograms.transpose(0, 1).flatten(1, 2))
    limits = limits.view(len(winners), -1, 2)
    clamped_levels = torch.arange(LEVELS, device=device).byte()[:, None].clamp(*limits[:, None].unbind(3))
    fractions = gain.where(is_active.any(1, keepdim=True), 1 / gain.shape[1])[..., None, None]
    tuned_margins = torch.addcmul(
        fractions * constants.tuned_baseline, constants.tuning.tuned_drives, gain[..., None, None]
    )
    margins, tuned_margins = (reorder_levels(table, clamped_levels) for table in (margins, tuned_margins[..., None]))

    kernel, tuned_kernel = kernel_type(margins), kernel_type(tuned_margins)
    row_counts, value_sums = kernel.sum_clusters(sample.rows, sample.levels, sample.row_counts, encoder.ranges)
    spread_sums = row_counts.new_zeros(*row_counts.shape, 2)
    if config.head.kind == "possibilistic":
        is_row = find_rows(sample.row_counts, winners.shape[1])
        crossings = kernel.compute_crossings(sample.levels).masked_fill_(~is_row[..., None], torch.inf)
        spread_sums = _sum_spreads(lateness(crossings, tuned_kernel.compute_crossings(sample.levels)), config)
    if (context := sample.context) is not None:
        population = RowPopulation(sample.row_counts, winners.shape[1])
        indices, counts = population.draw_stratified(_MEDIAN_ROWS, np.random.default_rng(0))
        pixel_levels = kernel.encode_values(take_image_rows(sample.rows, indices), encoder)
        pooled, unpooled = (
            _find_median_lateness(kernel, tuned_kernel, levels, find_rows(counts, indices.shape[1]))
            for levels in (take_image_rows(sample.levels, indices), pixel_levels)
        )
        context = context._replace(lateness=pooled.maximum(MIN_CONTEXT_LATENESS * unpooled))

    is_empty = row_counts == 0
    means = compute_means(value_sums, row_counts, encoder.ranges)
    centres = _choose_centres(kernel, sample, means, is_empty)
    order, weight = order_centres(centres, row_counts, encoder.ranges), sample.pixel_counts.double() / sample.row_counts

    def sort_neurons(tensor: Tensor) -> Tensor:
        return tensor[torch.arange(len(order), device=device)[:, None], order]

    margins = sort_neurons(_silence_neurons(margins, is_empty).movedim(4, 1)).movedim(1, 4)
    return ImageNetworks(
        tables=ImageTables(encoder, margins, tuned_margins, context),
        histograms=sort_neurons(histograms),
        weights=sort_neurons(weights),
        thresholds=sort_neurons(thresholds),
        limits=limits,
        centres=sort_neurons(centres),
        row_counts=sort_neurons(row_counts * weight[:, None]),
        value_sums=sort_neurons(value_sums * weight[:, None, None]),
        spread_sums=sort_neurons(spread_sums * weight[:, None, None]),
        cluster_counts=(~is_empty).sum(1),
        epoch_counts=epoch_counts,
    )


def _normalise_counts(counts: Histograms) -> tuple[Histograms, Bool[Tensor, "images neurons"]]:
    """Also returns which neurons are idle. Those copy another's histograms, and so do not affect the limits."""
    wins = counts[:, :, :1].sum(3, keepdim=True)
    histograms = counts / wins
    busiest = histograms.gather(1, wins.argmax(1, keepdim=True).expand(-1, -1, *counts.shape[2:]))
    return histograms.where(wins > 0, busiest), wins[:, :, 0, 0] == 0


def _tabulate_margins(weights: Tensor, thresholds: Tensor, is_active: Tensor, constants: _Constants) -> ImageMargins:
    """With the operations of `Tabulator.build_table`, so that a model's own table rounds identically."""
    drives = tabulate_drives(weights.transpose(0, 1).flatten(1, 2), constants.responses).unflatten(0, is_active.shape)
    return add_baseline(drives, constants.clock_potential - thresholds[:, None], is_active)


def _silence_neurons(margins: ImageMargins, is_silent: Bool[Tensor, "images neurons"]) -> ImageMargins:
    return margins.masked_fill_(is_silent[:, None, None, None], -BASE_THRESHOLD)


def _sum_spreads(distances: Tensor, config: FitConfig) -> Float[Tensor, "images neurons 2"]:
    """`membership.spread_sums` of each image."""
    weights = compute_fuzzy_weights(distances.flatten(0, 1), config.head.fuzzifier).view(distances.shape)
    return torch.stack([(weights * distances.nan_to_num(posinf=0)).sum(1), weights.sum(1)], 2)


def _find_median_lateness(kernel: BatchKernel, tuned_kernel: BatchKernel, levels: Tensor, is_row: Tensor) -> Tensor:
    winner_lateness = lateness(kernel.compute_crossings(levels).amin(2), tuned_kernel.compute_crossings(levels)[..., 0])
    return winner_lateness.where(is_row, torch.nan).nanmedian(1).values.double()


def _choose_centres(kernel: BatchKernel, sample: EncodedImages, means: Centres, is_empty: Tensor) -> Centres:
    """Each cluster's mean; or if that belongs to another cluster, its row nearest to the mean."""
    neurons = torch.arange(means.shape[1], device=means.device)
    is_misassigned = (_label_rows(kernel, sample.encoder, means) != neurons) & ~is_empty
    images = is_misassigned.any(1).nonzero()[:, 0]
    if not len(images):
        return means
    encoder, rows, old_means = select_images(sample.encoder, images), select_images(sample.rows, images), means[images]
    labels = _label_rows(type(kernel)(kernel.margins[images]), encoder, rows)
    rows = clip_values(rows, encoder.ranges)
    distances = (rows - take_image_rows(old_means, labels)).mul_(encoder.ranges.slopes[:, None, :, 0]).square_().sum(2)
    nearest, indices = distances.float()[:, None].where(labels[:, None] == neurons[:, None], torch.inf).min(2)
    is_replaced = (is_misassigned[images] & (nearest < torch.inf))[..., None]
    return means.index_copy(0, images, take_image_rows(rows, indices).where(is_replaced, old_means))


def _label_rows(kernel: BatchKernel, encoder: ImageEncoder, x: ImageRows) -> Int64[Tensor, "images rows"]:
    return kernel.compute_crossings(kernel.encode_values(x, encoder)).argmin(2)

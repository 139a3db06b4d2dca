"""The pictures that TensorBoard shows after each epoch. Clusters are numbered from 1, as in the label files."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from snn_torch.functional.firing import first_crossing
from snn_torch.io.contents import Array
from snn_torch.io.plots import colour_memberships, compute_cluster_colours, render_weight_maps
from snn_torch.nn import SpikingNetwork
from snn_torch.nn.synapse import compute_step_times
from snn_torch.shapes import Patterns
from snn_torch.training.charts import BLACK, GREY, Axes, Chart, Colour, measure_text, pad_range

MAX_CLUSTERS, MAX_FEATURES = 16, 12  # in one picture
_WIDTH, _HEIGHT = 720, 380
_LEFT_BOX, _RIGHT_BOX = (70, 25, 340, 290), (425, 25, 695, 290)
_LEGEND_COLUMNS = 8
_WEIGHT_PANEL_SIZE = 72  # pixels
_MAX_NAME_LENGTH = 18


class Probe(NamedTuple):
    """One row's signals. Each cluster is represented by its neuron that fires first for that row."""

    input_spikes: Array  # [features, fields]
    step_times: Array
    neurons: Array  # one for each of the first `MAX_CLUSTERS` clusters to fire, in ascending order
    clusters: Array
    firing_times: Array
    thresholds: Array
    potentials: Array  # [clusters, steps]


def record_probe(network: SpikingNetwork, row: Patterns) -> Probe:
    layer, settings, spikes = network.layer, network.layer.synapse.settings, network.encoder(row)[0]
    step_times, potentials = compute_step_times(settings, spikes.device), layer.sum_responses(spikes)
    times = settings.step * first_crossing(potentials - layer.thresholds[:, None]).numpy()
    assemblies = np.arange(len(times)) if network.assemblies is None else network.assemblies.numpy()
    order = times.argsort(stable=True)
    first_ranks = np.sort(np.unique(assemblies[order], return_index=True)[1])[:MAX_CLUSTERS]
    neurons = np.sort(order[first_ranks])
    per_neuron = (assemblies, times, layer.thresholds.numpy(), potentials.numpy())
    return Probe(spikes.numpy(), step_times.numpy(), neurons, *(values[neurons] for values in per_neuron))


def render_spike_raster(probe: Probe, firing_times: Array, t_max: float) -> Image.Image:
    """The probe's input spikes, and the `firing_times` [rows, clusters] of several rows, of which it is the first."""
    chart, spikes = Chart(_WIDTH, _HEIGHT), probe.input_spikes[:MAX_FEATURES]
    inputs = Axes(*_LEFT_BOX, (-0.03 * t_max, 1.03 * t_max), (-1, spikes.size))
    for boundary in range(spikes.shape[1], spikes.size, spikes.shape[1]):
        chart.draw_dashed_level(inputs, boundary - 0.5, GREY)
    chart.draw_marks(inputs, spikes.ravel(), np.arange(spikes.size), BLACK)
    chart.draw_axes(inputs, "input spikes of probe row 0", "time", "receptive neuron (dashed: next feature)", 1)

    rows = np.arange(len(firing_times))
    outputs = Axes(*_RIGHT_BOX, pad_range(firing_times, 1e-3), (-1, len(rows)))
    colours, winners = get_colours(firing_times.shape[1]), firing_times.argmin(1)
    for cluster, (times, colour) in enumerate(zip(firing_times.T, colours, strict=True)):
        chart.draw_marks(outputs, times, rows, colour, (0, 3))
        chart.draw_marks(outputs, times[winners == cluster], rows[winners == cluster], colour, (3, 3))
    chart.draw_axes(outputs, "output spikes (square: the winner)", "time", "probe row", 1)
    _draw_legend(chart, probe.clusters)
    return chart.image


def render_potentials(probe: Probe) -> Image.Image:
    """The potentials with their thresholds, and a detail of the crossings, which a clock brings very close."""
    chart, t, step = Chart(_WIDTH, _HEIGHT), probe.step_times, probe.step_times[1]
    overview = Axes(*_LEFT_BOX, (0, t[-1]), pad_range(np.append(probe.potentials, probe.thresholds), 1e-3))
    spike_count = np.isfinite(probe.firing_times).sum()
    detail_range = pad_range(probe.firing_times, (0.02 if spike_count > 1 else 4) * step) if spike_count else (0, t[-1])
    detail_t = np.linspace(detail_range[0], detail_range[1], 64)
    margins = np.array([np.interp(detail_t, t, curve) for curve in probe.potentials - probe.thresholds[:, None]])
    detail = Axes(*_RIGHT_BOX, detail_range, pad_range(np.append(margins, 0), 1e-3))
    chart.draw_dashed_level(detail, 0, BLACK)
    colours = get_colours(probe.clusters.max() + 1)
    for index, cluster in enumerate(probe.clusters):
        colour, time, threshold = colours[cluster], probe.firing_times[index], probe.thresholds[index]
        chart.draw_dashed_level(overview, threshold, colour)
        chart.draw_curve(overview, t, probe.potentials[index], colour)
        chart.draw_curve(detail, detail_t, margins[index], colour)
        chart.draw_marks(overview, time, threshold, colour, (3, 3))
        chart.draw_marks(detail, time, 0, colour, (3, 3))
    winner = probe.clusters[probe.firing_times.argmin()] + 1
    title = f"cluster {winner} fires first" if spike_count else "no neuron fires"
    chart.draw_axes(overview, "probe row 0, without reset", "time", "potential (dashed: threshold)")
    chart.draw_axes(detail, title, "time", "potential minus threshold")
    _draw_legend(chart, probe.clusters)
    return chart.image


def render_weights(network: SpikingNetwork, probe: Probe, names: Sequence[str]) -> Image.Image:
    """A panel of fields by delays for each feature (down) and each of the probe's neurons (across)."""
    synapse, space = network.layer.synapse, network.encoder.space
    weights = synapse.weights[torch.from_numpy(probe.neurons), :MAX_FEATURES].numpy()
    neuron_count, feature_count, field_count, delay_count = weights.shape
    zoom = max(1, _WEIGHT_PANEL_SIZE // max(field_count, delay_count))
    maps = Image.fromarray(render_weight_maps(weights, zoom))
    names = [_format_name(name, index) for index, name in enumerate(space.names if space else names)][:feature_count]
    left, top = 55 + max(map(measure_text, names)), 25
    pitch_x, pitch_y = zoom * (delay_count + 1), zoom * (field_count + 1)
    chart, bottom = Chart(max(left + maps.width + 10, 330), top + maps.height + 65), top + maps.height
    chart.image.paste(maps, (left, top))
    for index, cluster in enumerate(probe.clusters):
        start, end = left + index * pitch_x, left + (index + 1) * pitch_x - zoom
        chart.draw_text((start + end) / 2, top - 12, f"cluster {cluster + 1}")
        chart.draw_text(start, bottom + 10, "0", align=0)
        chart.draw_text(end - 4, bottom + 10, f"{synapse.settings.longest_delay:g}", align=1)
    for index, name in enumerate(names):
        start, end = top + index * pitch_y, top + (index + 1) * pitch_y - zoom
        chart.draw_text(left - 45, (start + end) / 2, name, align=1)
        chart.draw_text(left - 30, (start + end) / 2, "field", is_vertical=True)
        chart.draw_text(left - 4, start + 5, "0", align=1)
        chart.draw_text(left - 4, end - 7, str(field_count - 1), align=1)
    chart.draw_text(left + neuron_count * pitch_x / 2, bottom + 28, "delay")
    limit = np.abs(weights).max()
    chart.draw_text(chart.image.width / 2, bottom + 50, f"weight: blue {-limit:.3g}, white 0, red {limit:.3g}")
    return chart.image


def render_membership_maps(memberships: Array) -> Image.Image:
    """A panel for each cluster, from [lines, columns, clusters]. NaN marks positions without data."""
    panels = colour_memberships(memberships.transpose(2, 0, 1))
    count, height, width, _ = panels.shape
    column_count = math.ceil(math.sqrt(count))
    pitch_x, pitch_y = max(width, 70) + 8, height + 24
    chart = Chart(max(column_count * pitch_x + 8, 260), math.ceil(count / column_count) * pitch_y + 32)
    for index, panel in enumerate(panels):
        left, top = 8 + index % column_count * pitch_x, 22 + index // column_count * pitch_y
        chart.image.paste(Image.fromarray(panel), (left, top))
        chart.draw_text(left, top - 10, f"cluster {index + 1}", align=0)
    bottom = chart.image.height - 16
    chart.image.paste(
        Image.fromarray(colour_memberships(np.linspace(0, 1, 120)[None].repeat(12, 0))), (110, bottom - 6)
    )
    chart.draw_text(105, bottom, "membership 0", align=1)
    chart.draw_text(235, bottom, "1", align=0)
    return chart.image


def render_segmentation(numbers: Array, colours: Array) -> Image.Image:
    """`numbers` index `colours`. A palette image is faster to compress, but holds only 256 colours."""
    if len(colours) > 256:
        return Image.fromarray(colours[numbers])
    image = Image.fromarray(numbers.astype(np.uint8))
    image.putpalette(colours.tobytes())
    return image


def get_colours(cluster_count: int) -> list[Colour]:
    """Distinct hues. A photo's own colours could be invisible on white."""
    return [tuple(colour) for colour in (0.85 * compute_cluster_colours(np.zeros(cluster_count), None)[1:]).astype(int)]


def _draw_legend(chart: Chart, clusters: Array) -> None:
    colours = get_colours(clusters.max() + 1)
    for index, cluster in enumerate(clusters):
        x, y = 15 + 88 * (index % _LEGEND_COLUMNS), _HEIGHT - 35 + 18 * (index // _LEGEND_COLUMNS)
        chart.draw.rectangle((x, y - 4, x + 8, y + 4), colours[cluster])
        chart.draw_text(x + 13, y, f"cluster {cluster + 1}", align=0)


def _format_name(name: str, index: int) -> str:
    """Pillow's built-in font has few characters beyond ASCII."""
    if not (name.isascii() and name.isprintable()):
        return f"feature {index}"
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 2]}.."

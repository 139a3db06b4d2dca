"""Figures of one pattern's signals: input spikes, membrane potentials and output spikes."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from snn_torch.analog import Refractory, simulate
from snn_torch.analog.circuit import DEFAULT_REFRACTORY, compute_input_spikes
from snn_torch.estimator import SpikingClusterer
from snn_torch.nn.synapse import compute_step_times
from snn_torch.pictures import canvas
from snn_torch.pictures.canvas import GUIDE_STYLE, PLAIN_TEXT, Features, OutputPath


def spike_raster(
    model: SpikingClusterer, pattern: Any, *, features: Features = None, path: OutputPath = None
) -> Figure:
    """When each receptive neuron fires, pool by pool, and below them each spiking neuron."""
    names, network = canvas.select_features(model, features), canvas.get_network(model)
    spikes = _encode_pattern(model, pattern)
    times = network.layer(spikes)[0].numpy()
    figure, grid = canvas.create_panels(len(names) + 1, 1, 1.3 + 0.65 * len(names), sharex=True)
    for (axes,), (i, name) in zip(grid, names.items(), strict=False):
        terms = network.encoder.term_names[i]
        pool = spikes[0, i, : len(terms) or None].numpy()
        _draw_spikes(axes, pool, name, ["black"] * len(pool))
        for field in np.flatnonzero(np.isfinite(pool)) if terms else []:
            axes.annotate(
                terms[field], (pool[field], field), (4, 0), textcoords="offset points", va="center", **PLAIN_TEXT
            )
    output = grid[-1, 0]
    _draw_spikes(output, times, "spiking neurons", [canvas.get_neuron_style(j)["color"] for j in range(len(times))])
    end = max(network.encoder.settings.t_max, times[np.isfinite(times)].max(initial=0))
    output.set(xlabel="time", xlim=(-0.02 * end, 1.1 * end))
    grid[0, 0].set_title(_describe_winner(times), fontsize="medium")
    return canvas.save_figure(figure, path)


def membrane_potentials(model: SpikingClusterer, pattern: Any, *, path: OutputPath = None) -> Figure:
    """The potentials as the torch somas sample them, with their thresholds, and a detail view of the crossings."""
    layer, spikes = canvas.get_network(model).layer, _encode_pattern(model, pattern)
    t = compute_step_times(layer.synapse.settings, spikes.device).numpy()
    potentials, thresholds = layer.potentials(spikes)[0].numpy(), layer.thresholds.numpy()
    times = layer(spikes)[0].numpy()
    spike_times = times[np.isfinite(times)]
    # With a clock the curves nearly coincide, so only the detail view separates them.
    padding = max(0.3 * np.ptp(spike_times), 0.02 * t[1]) if len(spike_times) > 1 else 4 * t[1]
    detail_t = np.linspace(spike_times.min() - padding, spike_times.max() + padding, 200) if len(spike_times) else t
    figure, ((overview, detail),) = canvas.create_panels(1, 2, 3)
    for j, (potential, threshold, time) in enumerate(zip(potentials, thresholds, times, strict=True)):
        style = canvas.get_neuron_style(j)
        overview.plot(t, potential, **style)
        overview.axhline(threshold, color=style["color"], linestyle="--", linewidth=0.8)
        detail.plot(detail_t, np.interp(detail_t, t, potential - threshold), **style)
        overview.plot(time, threshold, "o", color=style["color"])
        detail.plot(time, 0, "o", color=style["color"])
    detail.axhline(0, **GUIDE_STYLE, linestyle="--")
    detail.locator_params(axis="x", nbins=4)
    detail.ticklabel_format(useOffset=False)
    overview.set(xlabel="time", ylabel="potential (dashed: threshold)")
    detail.set(xlabel="time", ylabel="potential less threshold")
    detail.set_title(_describe_winner(times), fontsize="medium")
    canvas.add_neuron_legend(overview, len(times))
    return canvas.save_figure(figure, path)


def circuit_signals(
    model: SpikingClusterer, pattern: Any, *, refractory: Refractory = DEFAULT_REFRACTORY, path: OutputPath = None
) -> Figure:
    """The analog somas: each relay's input, which the after-potential pulls down, and each diode's output."""
    network = canvas.get_network(model)
    simulation = simulate(network, canvas.convert_pattern(model, pattern), refractory.delay / 16, refractory)
    thresholds = network.layer.thresholds.numpy()
    figure, ((relay,), (diode,)) = canvas.create_panels(2, 1, 3.4, sharex=True, height_ratios=[3, 1])
    for j, threshold in enumerate(thresholds):
        style = canvas.get_neuron_style(j)
        relay.plot(simulation.t, simulation.membrane[0, j], **style)
        relay.axhline(threshold, color=style["color"], linestyle="--", linewidth=0.8)
        diode.vlines(simulation.t[simulation.spikes[0, j] > 0], j - 0.4, j + 0.4, color=style["color"])
    # The after-potential is orders of magnitude larger than the thresholds.
    linear_limit = 10 ** np.ceil(np.log10(thresholds.max()))
    relay.set_yscale("symlog", linthresh=linear_limit)
    relay.autoscale_view()
    relay.set_ylabel(f"relay's input\n(logarithmic past ±{linear_limit:g})")
    diode.set(xlabel="time", ylabel="spikes", yticks=[], ylim=(-0.6, len(thresholds) - 0.4))
    canvas.add_neuron_legend(relay, len(thresholds))
    return canvas.save_figure(figure, path)


def _encode_pattern(model: SpikingClusterer, pattern: Any) -> torch.Tensor:
    return torch.from_numpy(compute_input_spikes(canvas.get_network(model), canvas.convert_pattern(model, pattern)))


def _draw_spikes(axes: Any, times: Any, label: str, colours: list[str]) -> None:
    fired = np.flatnonzero(np.isfinite(times))
    axes.scatter(times[fired], fired, marker="|", s=50, color=[colours[index] for index in fired])
    margin = 0.4 + 0.1 * len(times)
    axes.set(yticks=[], ylim=(-margin, len(times) - 1 + margin))
    axes.set_ylabel(label, rotation=0, ha="right", va="center", **PLAIN_TEXT)


def _describe_winner(times: Any) -> str:
    return f"neuron {times.argmin()} fires first, at {times.min():.3f}" if np.isfinite(times).any() else "none fires"

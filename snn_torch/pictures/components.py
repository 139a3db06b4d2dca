"""Figures of a network's components: receptive fields, learning window, weights and transfer functions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from snn_torch.analog import Delayed
from snn_torch.analog.circuit import Circuit
from snn_torch.estimator import SpikingClusterer
from snn_torch.functional import hebbian
from snn_torch.pictures import canvas
from snn_torch.pictures.canvas import GUIDE_STYLE, MAX_PANELS, PLAIN_TEXT, Features, OutputPath
from snn_torch.settings.checks import check_count

_POINT_COUNT = 400


def receptive_fields(
    model: SpikingClusterer, pattern: Any = None, *, features: Features = None, path: OutputPath = None
) -> Figure:
    """Each feature's fields or terms over its range. A `pattern` is marked on the fields that it fires."""
    names, encoder = canvas.select_features(model, features), canvas.get_network(model).encoder
    column_count = min(len(names), 2)
    row_count = math.ceil(len(names) / column_count)
    low, high = encoder.knots[:, 0], encoder.knots[:, -1]
    values = low + torch.linspace(0, 1, _POINT_COUNT, dtype=torch.float64)[:, None] * (high - low)
    curves = encoder.activate_fields(values)
    row = None if pattern is None else encoder.compute_features(canvas.convert_pattern(model, pattern))
    figure, grid = canvas.create_panels(row_count, column_count, 1.9 * row_count, sharey=True)
    for axes, (i, name) in zip(grid.flat, names.items(), strict=False):
        terms = encoder.term_names[i]
        for field in curves[:, i].any(0).nonzero()[:, 0].tolist():
            curve, colour = curves[:, i, field], f"C{field % 10}" if terms else "0.6"
            axes.plot(values[:, i], curve, color=colour, linewidth=1.6 if terms else 0.9)
            if terms:
                peak = float(values[curve >= 0.999 * curve.max(), i].mean())
                axes.text(peak, 1.04, terms[field], color=colour, ha="center", **PLAIN_TEXT)
        if row is not None:
            activations = encoder.activate_fields(row)[0, i]
            activations = activations[(activations >= encoder.settings.dead_zone) & (activations > 0)]
            axes.axvline(float(row[0, i]), ymax=1 / 1.2, color="black", linewidth=0.8)
            axes.plot([float(row[0, i])] * len(activations), activations, "o", color="black", markersize=3)
        axes.axhspan(0, encoder.settings.dead_zone, color="0.85")
        axes.set_ylim(0, 1.2)
        axes.set_xlabel(name if encoder.is_active[i] else f"{name} (constant, so silent)", **PLAIN_TEXT)
    for axes in grid.flat[len(names) :]:
        axes.remove()
    figure.supylabel("activation", fontsize="medium")
    return canvas.save_figure(figure, path)


def learning_window(model: SpikingClusterer, *, path: OutputPath = None) -> Figure:
    """L(dt) of the model's rule. The model need not be fitted."""
    rule = model.create_config().learning
    start, end = rule.alpha - 2.2 * rule.nu, max(rule.alpha + 2.2 * rule.nu, 1)
    lag = torch.linspace(start, end, _POINT_COUNT, dtype=torch.float64)
    window = hebbian.learning_window(lag, rule.alpha, rule.beta, rule.nu).numpy()
    figure, ((axes,),) = canvas.create_panels(1, 1, 2.6, 6)
    axes.plot(lag, window, color="black")
    axes.fill_between(lag, window.clip(min=0), color="C3", alpha=0.3, linewidth=0, label="strengthens")
    axes.fill_between(lag, window.clip(max=0), color="C0", alpha=0.3, linewidth=0, label="weakens")
    axes.axvline(0, **GUIDE_STYLE, linestyle="--", label="the neuron fires")
    axes.set(xlabel="delayed spike's time less the firing time", ylabel="L")
    axes.set_title(rf"$\alpha$ = {rule.alpha:g}, $\beta$ = {rule.beta:g}, $\nu$ = {rule.nu:g}", fontsize="medium")
    axes.legend(frameon=False, fontsize="small", loc="upper left")
    return canvas.save_figure(figure, path)


def weight_maps(
    model: SpikingClusterer, *, features: Features = None, neurons: Sequence[int] | None = None, path: OutputPath = None
) -> Figure:
    """A map of weights, by delay and field, for each neuron (down) and feature (across)."""
    names, network = canvas.select_features(model, features), canvas.get_network(model)
    circuit = Circuit.from_network(network)
    neurons = range(len(circuit.weights)) if neurons is None else neurons
    if not 0 < len(neurons) <= MAX_PANELS:
        raise ValueError(f"a picture shows 1 to {MAX_PANELS} neurons; got {len(neurons)}: select with neurons=")
    for j in neurons:
        check_count("a neuron's index", j, 0, len(circuit.weights) - 1)
    height, width = 1.5 + 1.1 * len(neurons), 0.8 + 1.9 * len(names)
    figure, grid = canvas.create_panels(len(neurons), len(names), height, width, sharex=True, sharey="col")
    for column, (i, name) in zip(grid.T, names.items(), strict=True):
        terms = network.encoder.term_names[i]
        # One colour scale per feature, since features with few terms have much larger weights.
        norm = CenteredNorm(halfrange=np.abs(circuit.weights[:, i]).max() or 1)
        for axes, j in zip(column, neurons, strict=True):
            weights = circuit.weights[j, i, : len(terms) or None]
            mesh = axes.pcolormesh(circuit.delays, range(len(weights)), weights, cmap="RdBu_r", norm=norm)
            axes.tick_params(labelsize="small")
            if terms:
                axes.set_yticks(range(len(terms)), terms, **PLAIN_TEXT)
        column[0].set_title(name, fontsize="medium", **PLAIN_TEXT)
        column[-1].set_xlabel("delay")
        colour_bar = figure.colorbar(mesh, ax=column, location="bottom", label="weight", aspect=14, pad=0.03)
        colour_bar.ax.tick_params(labelsize="small")
    for axes, j in zip(grid[:, 0], neurons, strict=True):
        axes.set_ylabel(f"neuron {j}\nfield")
    return canvas.save_figure(figure, path)


def responses(systems: Delayed | Mapping[str, Delayed], *, path: OutputPath = None) -> Figure:
    """The impulse response and the Bode diagram of one transfer function, or of several by name."""
    by_name = {"": systems} if isinstance(systems, Delayed) else systems
    is_valid = isinstance(by_name, Mapping) and all(isinstance(system, Delayed) for system in by_name.values())
    if not is_valid or not by_name:
        raise TypeError("expected a transfer function with delays, such as analog.subsynapse gives, or a dict of them")
    max_time_constant = max(1 / np.abs(system.unit.poles).min() for system in by_name.values())
    t = np.linspace(0, max(system.delays.max() for system in by_name.values()) + 6 * max_time_constant, _POINT_COUNT)
    omega = np.logspace(-1.5, 1, 4 * _POINT_COUNT) / max_time_constant
    figure, (row,) = canvas.create_panels(1, 3, 2.7, 9)
    for system in by_name.values():
        row[0].plot(t, system.impulse(t))
        for axes, curve in zip(row[1:], system.bode(omega), strict=True):
            axes.semilogx(omega, curve)
    row[0].set(xlabel="time", ylabel="impulse response")
    row[1].set(xlabel="angular frequency", ylabel="magnitude (dB)")
    row[2].set(xlabel="angular frequency", ylabel="phase (degrees)")
    if any(by_name):
        legend = figure.legend(row[0].lines, list(by_name), frameon=False, ncols=4, loc="outside upper center")
        for text in legend.get_texts():
            text.update(PLAIN_TEXT)
    return canvas.save_figure(figure, path)

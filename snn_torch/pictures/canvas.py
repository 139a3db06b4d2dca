"""Helpers that all figures share. They use neither pyplot nor its global settings."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from sklearn.utils.validation import check_is_fitted

from snn_torch.analog.circuit import convert_to_row
from snn_torch.estimator import SpikingClusterer
from snn_torch.io.atomic import open_atomically
from snn_torch.nn import SpikingNetwork
from snn_torch.sampling.arrays import reorder_columns
from snn_torch.settings.checks import check_count
from snn_torch.shapes import Patterns

OutputPath = str | os.PathLike[str] | None
Features = Sequence[int | str] | None

MAX_PANELS = 12  # along one side of a figure
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # user-supplied names may contain $ or _
GUIDE_STYLE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8}


def create_panels(
    row_count: int, column_count: int, height: float, width: float = 8.0, **options: Any
) -> tuple[Figure, Any]:
    """A figure, with its size in inches, and its axes as [rows, columns]."""
    figure = Figure(figsize=(width, height), dpi=90, layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False, **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def save_figure(figure: Figure, path: OutputPath) -> Figure:
    if path is not None:
        target = Path(path)
        with open_atomically(target) as file:
            figure.savefig(file, format=target.suffix[1:] or "png")
    return figure


def get_network(model: SpikingClusterer) -> SpikingNetwork:
    check_is_fitted(model)
    return model.network_


def convert_pattern(model: SpikingClusterer, pattern: Any) -> Patterns:
    """One validated row in the model's column order, which a Series or a DataFrame need not have."""
    if hasattr(pattern, "to_frame"):
        pattern = pattern.to_frame().T
    return convert_to_row(get_network(model), reorder_columns(pattern, model.get_predictor().model.feature_names))


def select_features(model: SpikingClusterer, features: Features) -> dict[int, str]:
    """The names of the features to draw, by index."""
    encoder = get_network(model).encoder
    feature_count = len(encoder.knots)
    if encoder.space is None:
        names = list(getattr(model, "feature_names_in_", [f"feature {i}" for i in range(feature_count)]))
    else:
        names = encoder.space.names
    if isinstance(features, str | int):
        features = [features]
    selected = {}
    for feature in range(feature_count) if features is None else features:
        if isinstance(feature, str) and feature not in names:
            raise ValueError(f"the model has no feature {feature!r}")
        index = names.index(feature) if isinstance(feature, str) else feature
        check_count("a feature's index", index, 0, feature_count - 1)
        selected[index] = names[index]
    if not 0 < len(selected) <= MAX_PANELS:
        raise ValueError(f"a picture shows 1 to {MAX_PANELS} features; got {len(selected)}: select with features=")
    return selected


def get_neuron_style(neuron: int) -> dict[str, Any]:
    return {"color": f"C{neuron % 10}", "label": f"neuron {neuron}"}


def add_neuron_legend(axes: Any, neuron_count: int) -> None:
    if neuron_count <= 10:  # the colours repeat after 10
        axes.legend(frameon=False, fontsize="small")

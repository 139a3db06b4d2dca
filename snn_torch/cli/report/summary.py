"""The contents of a report, as values that JSON can hold. docs/report.md lists the keys."""

import warnings
from typing import Any

import numpy as np
import torch

from snn_torch.cli.formatting import format_colour
from snn_torch.cli.labelling import compute_confidence
from snn_torch.cli.report.validity import compute_validity_scores, standardise_rows
from snn_torch.cli.report.views import project_rows, render_pictures
from snn_torch.cli.sampling import SampledData
from snn_torch.editing import get_cluster_colours, get_cluster_names
from snn_torch.explanation import describe_clusters
from snn_torch.io.contents import Array, Contents, Features
from snn_torch.model import Model
from snn_torch.predictor import Predictor
from snn_torch.sampling.donors import fill_from_donors
from snn_torch.sampling.masking import MaskedRows

JsonObject = dict[str, Any]

_MAX_SCORED_ROWS = 800


def summarise_model(model: Model, features: Features) -> JsonObject:
    colours = get_cluster_colours(model, features.white)
    rows = zip(colours[1:], model.centres.tolist(), describe_clusters(model, features.names), strict=True)
    clusters = [
        {"number": number, "colour": format_colour(colour), "centre": centre, "description": description}
        for number, (colour, centre, description) in enumerate(rows, 1)
    ]
    for cluster, name in zip(clusters, get_cluster_names(model) or (), strict=False):
        cluster["name"] = name
    summary: JsonObject = {"features": features.names, "clusters": clusters, "shape": model.shape}
    summary["ignored_features"] = [features.names[index] for index in model.ignored_features]
    for feature, categories in model.config.categories.items():
        for cluster, centre in zip(clusters, model.centres[:, feature].tolist(), strict=True):
            cluster.setdefault("categories", {})[features.names[feature]] = categories[round(centre)]
    if model.count_scores:
        summary["count_scores"] = list(map(list, model.count_scores.items()))
    return summary


def sum_entries(entries: list[JsonObject]) -> JsonObject:
    """The total sizes of inputs that share a model."""
    total = {"unit": entries[0]["unit"], "sizes": np.sum([entry["sizes"] for entry in entries], 0).tolist()}
    total |= {key: sum(entry[key] for entry in entries) for key in ("no_data", "unassigned")}
    if len({entry.get("measure_unit") for entry in entries}) == 1 and "measures" in entries[0]:
        total["measure_unit"] = entries[0]["measure_unit"]
        total["measures"] = np.sum([entry["measures"] for entry in entries], 0).tolist()
    return total


def summarise_sample(predictor: Predictor, data: SampledData, thumbnail_numbers: Array | None = None) -> JsonObject:
    """Scores, and pictures or a scatter plot. Without `thumbnail_numbers`, an image's thumbnail is labelled here."""
    row_count = min(len(data.rows), _MAX_SCORED_ROWS)
    rows = data.rows.numpy()[np.sort(np.random.default_rng(0).choice(len(data.rows), row_count, replace=False))]
    with warnings.catch_warnings(action="ignore"):  # the caller has already warned about the whole input
        labels = predictor.predict_labels(torch.from_numpy(rows)).numpy()
        memberships = predictor.compute_memberships(torch.from_numpy(rows)).numpy()
        rows, is_assigned = rows.astype(np.float64), labels >= 0
        if np.isnan(rows).any():  # scores and the scatter plot need coordinates
            categorical = list(predictor.model.config.categories)
            rows = fill_from_donors(torch.from_numpy(rows), categorical, np.random.default_rng(0)).numpy()
        standardised = standardise_rows(rows, is_scale_shared=predictor.model.config.scale == "shared")
        scores = compute_validity_scores(standardised[is_assigned], labels[is_assigned], memberships[is_assigned])
        view: JsonObject
        if data.preview.is_image:
            view = {"pictures": _render_thumbnail(predictor, data.preview, thumbnail_numbers)}
        else:
            view = {"scatter": _describe_scatter(rows, data.preview.names, labels, memberships)}
    return {"scores": scores, "scored_rows": row_count, "view": view}


def compute_adjusted_rand(predictor: Predictor, data: SampledData) -> float | None:
    """None unless the data is a table with known classes."""
    if data.preview.is_image or not (data.classes != "").any():
        return None
    from snn_torch.metrics import compute_scores  # imports scikit-learn

    return compute_scores(predictor, data.rows, data.classes).get("ari")


def _render_thumbnail(predictor: Predictor, thumbnail: Contents, numbers: Array | None) -> dict[str, str]:
    model, image = predictor.model, MaskedRows(thumbnail.values, thumbnail.mask)
    confidence = compute_confidence(predictor.compute_image_memberships(image, model.context).numpy())
    if numbers is None:
        numbers = predictor.predict_image(image, model.context).numpy() + 1
    colours = get_cluster_colours(model, thumbnail.white)
    return render_pictures(thumbnail, numbers, confidence, colours)


def _describe_scatter(rows: Array, names: list[str], labels: Array, memberships: Array) -> JsonObject:
    points, axis_titles = project_rows(rows, names)
    return {
        "titles": axis_titles,
        "points": points.tolist(),
        "numbers": (labels + 1).tolist(),
        "confidence": compute_confidence(memberships).astype(float).round(2).tolist(),
    }

"""The report as an HTML page. It has no script, and its content security policy forbids loading anything."""

import json

import numpy as np

from snn_torch.cli.formatting import format_colour, format_number
from snn_torch.cli.report.charts import PLOT_AREA, Chart, create_line_chart, create_scatter_chart
from snn_torch.cli.report.summary import JsonObject
from snn_torch.cli.report.views import CONFIDENCE_CAPTION, compute_confidence_colours

_MAX_CLUSTERS, _MAX_TEXT_LENGTH = 64, 2000
_LARGER_UNITS = {"m²": ("km²", 1e6), "mm³": ("mL", 1e3), "µm²": ("mm²", 1e6), "µm³": ("mm³", 1e9)}


def render_page(report: JsonObject) -> str:
    import jinja2  # slow to import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("snn_torch.cli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(format_number=format_number, format_integer="{:,}".format)
    environment.globals.update(
        MAX_CLUSTERS=_MAX_CLUSTERS,
        MAX_TEXT_LENGTH=_MAX_TEXT_LENGTH,
        PLOT_AREA=PLOT_AREA,
        create_scatter_charts=_create_scatter_charts,
        create_centre_chart=_create_centre_chart,
        create_count_chart=_create_count_chart,
        scale_measures=_scale_measures,
    )
    settings_json = json.dumps(report["settings"], indent=2, ensure_ascii=False)
    return environment.get_template("report.html.jinja").render(report=report, settings_json=settings_json)


def _create_scatter_charts(scatter: JsonObject, model: JsonObject) -> dict[str, Chart]:
    """The same points coloured by cluster and by confidence, with their captions as keys."""
    palette = ["#000000", *(cluster["colour"] for cluster in model["clusters"])]
    points, confidence = np.array(scatter["points"]), np.array(scatter["confidence"]).round(1)
    colourings = {
        f"Clusters of {len(points):,} rows": [palette[number] for number in scatter["numbers"]],
        CONFIDENCE_CAPTION: list(map(format_colour, compute_confidence_colours(confidence))),
    }
    return {title: create_scatter_chart(points, colours, scatter["titles"]) for title, colours in colourings.items()}


def _create_centre_chart(model: JsonObject) -> Chart:
    clusters = model["clusters"][:_MAX_CLUSTERS]
    centres = np.array([cluster["centre"] for cluster in clusters])
    return create_line_chart(centres, [cluster["colour"] for cluster in clusters], model["features"], ["", "centre"])


def _create_count_chart(model: JsonObject) -> Chart:
    counts, scores = zip(*model["count_scores"], strict=True)
    return create_line_chart(np.array([scores]), ["#555555"], list(map(str, counts)), ["clusters", "score"])


def _scale_measures(entry: JsonObject) -> tuple[str, list[float]]:
    """The unit and the clusters' areas or volumes, converted to a larger unit if their sum reaches it."""
    unit, measures = entry.get("measure_unit", ""), entry.get("measures", [])
    larger_unit, divisor = _LARGER_UNITS.get(unit, (unit, 1))
    return (larger_unit, [measure / divisor for measure in measures]) if sum(measures) >= divisor else (unit, measures)

"""The file of `legend=`, which edits a saved model; and a model's legend as files beside a label image."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from snn_torch import editing
from snn_torch.cli.formatting import format_colour
from snn_torch.io.contents import Array
from snn_torch.io.tables.text import format_rows
from snn_torch.model import Model

_EXAMPLE = "- {clusters: [1, 3], name: water, colour: navy}"
_MAX_FILE_BYTES = 1 << 20


def apply_legend_file(model: Model, path: Path) -> Model:
    """Each entry merges its `clusters`, which are numbered from 1, and may give them a `name` and a `colour`."""
    entries, groups, seen = _read_entries(path), [], set[int]()
    for entry in entries:
        group = _parse_clusters(entry["clusters"], model.cluster_count)
        if repeated := seen.intersection(group):
            raise ValueError(f"cluster {min(repeated) + 1} is in more than one entry")
        seen.update(group)
        groups.append(group)
    for key, update_model in (("name", editing.name_clusters), ("colour", editing.recolour_clusters)):
        for entry, group in zip(entries, groups, strict=True):
            if key in entry:
                model = update_model(model, dict.fromkeys(group, entry[key]))
    return editing.merge_clusters(model, groups)


def format_legend_table(names: list[str], colours: Array) -> bytes:
    """As CSV. `colours` starts at cluster number 0."""
    rows = [[str(number), name, format_colour(colours[number])] for number, name in enumerate(names, 1)]
    return "".join(f"{line}\r\n" for line in format_rows([["cluster", "name", "colour"], *rows], ",")).encode()


def add_category_names(sidecar: bytes | None, names: list[str]) -> bytes:
    """GDAL's `.aux.xml`, with the names that a GIS shows for the values of band 1."""
    dataset = ElementTree.fromstring(sidecar or b"<PAMDataset/>")
    if (band := dataset.find("PAMRasterBand")) is None:
        band = ElementTree.SubElement(dataset, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for number, name in enumerate(["no data", *names]):
        ElementTree.SubElement(categories, "Category").text = name or str(number)
    return ElementTree.tostring(dataset, "utf-8")


def _read_entries(path: Path) -> list[dict[str, Any]]:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"a legend file may have at most {_MAX_FILE_BYTES:,} bytes")
    try:
        entries = yaml.load(path.read_bytes(), yaml.BaseLoader)  # only strings, so that the name "no" stays text
    except yaml.YAMLError as error:
        raise ValueError(f'not valid YAML; a colour such as "#1f78b4" needs quotes ({error})') from error
    if not entries or not isinstance(entries, list):
        raise ValueError(f"expected a list of entries such as: {_EXAMPLE}")
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or entry.keys() - {"name", "colour"} != {"clusters"}:
            raise ValueError(f"entry {number} must have clusters, and may have a name and a colour: {_EXAMPLE}")
        if not all(isinstance(entry.get(key, ""), str) for key in ("name", "colour")):
            raise ValueError(f"the name and the colour of entry {number} must be text")
    return entries


def _parse_clusters(value: Any, cluster_count: int) -> list[int]:
    """Labels from 0."""
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text.isdecimal() for text in texts):
        raise ValueError(f"clusters must be a number or a list of numbers: {_EXAMPLE}")
    if invalid := [text for text in texts if not 1 <= int(text) <= cluster_count]:
        raise ValueError(f"there is no cluster {invalid[0]}; the model has clusters 1 to {cluster_count}")
    return [int(text) - 1 for text in texts]

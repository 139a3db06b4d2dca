"""From the labels of a raster and their model to its output files, whichever way the labels were computed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from snn_torch.cli.formatting import format_count
from snn_torch.cli.labelling import LabelStatistics
from snn_torch.cli.launch import Config, get_flag
from snn_torch.cli.legend import add_category_names, format_legend_table
from snn_torch.cli.reference import Reference, score_labels
from snn_torch.cli.regions import check_polygon_support, sieve_labels, write_objects
from snn_torch.editing import get_cluster_colours, get_cluster_names
from snn_torch.io.boxes import Canvas
from snn_torch.io.raster import Raster
from snn_torch.io.tables.source import TableSource
from snn_torch.model import Model
from snn_torch.settings.checks import check_count

_OBJECT_SUFFIXES = {"objects": ".objects.csv", "polygons": ".objects.gpkg"}  # by option
_LEGEND_SUFFIX, _GDAL_SIDECAR = ".legend.csv", ".aux.xml"


class RasterResult(NamedTuple):
    """After the minimum region size."""

    label_canvas: Canvas
    statistics: LabelStatistics
    pending_writes: dict[str, Callable[[BinaryIO], Any]]  # by suffix; they hold the canvases, but not the pixels
    notes: list[str]
    entry: dict[str, Any]  # further keys of the report entry


class RasterOutputs:
    """The options that say what is written for a raster."""

    def __init__(self, config: Config, scratch_directory: Path) -> None:
        self.kinds = ["labels", *(kind for kind in ("memberships", "confidence") if get_flag(config, kind))]
        self._object_options = [option for option in _OBJECT_SUFFIXES if get_flag(config, option)]
        check_count("min_region", config["min_region"])
        self._min_region_size, self._scratch_directory = config["min_region"], scratch_directory

    def check_source(self, source: Raster | TableSource) -> None:
        """Refuse options that do not apply, before any fit."""
        region_options = [*["min_region"] * (self._min_region_size > 1), *self._object_options]
        if region_options and not source.is_image:
            raise ValueError(f"a table's rows have no neighbours: leave out {', '.join(region_options)}")
        if isinstance(source, Raster) and "polygons" in self._object_options:
            check_polygon_support(source)

    def list_suffixes(self, raster: Raster, model: Model | None) -> tuple[list[str], list[str]]:
        """The suffixes of this run's outputs, and those of every file that could belong to a result of `raster`."""
        names = get_cluster_names(model) if model else None
        suffixes, possible_suffixes = [], [*_OBJECT_SUFFIXES.values(), _LEGEND_SUFFIX]
        for kind, writer in raster.writers.items():
            suffix = f".{kind}{writer.suffix}"
            kind_suffixes = [suffix, *(suffix + sidecar for sidecar in _create_sidecars(raster, kind, names))]
            possible_suffixes += kind_suffixes
            if kind in self.kinds:
                suffixes += kind_suffixes
            if writer.suffix == ".tif":  # a GIS caches statistics and overviews in these, and would show stale ones
                possible_suffixes += [suffix + _GDAL_SIDECAR, f"{suffix}.ovr"]
        suffixes += [_OBJECT_SUFFIXES[option] for option in self._object_options]
        return [*suffixes, _LEGEND_SUFFIX] if names else suffixes, possible_suffixes

    def prepare_outputs(
        self,
        raster: Raster,
        model: Model,
        canvases: dict[str, Canvas],
        statistics: LabelStatistics,
        reference: Reference | None,
        open_output: Callable[[str], BinaryIO],
    ) -> RasterResult:
        """`canvases` has one for each of `kinds`. Objects need the pixels, so they go to `open_output` at once."""
        names, colours = get_cluster_names(model), get_cluster_colours(model, raster.white)
        labels, notes, entry = canvases["labels"], [], dict[str, Any]()
        if (min_size := self._min_region_size) > 1:
            labels, statistics, count = sieve_labels(raster, labels, statistics, min_size, self._scratch_directory)
            notes.append(f"min_region={min_size} changed the cluster of {format_count(count, 'pixel')}")
        if reference:
            entry["reference"], reference_notes = score_labels(reference, raster, labels, model.cluster_count)
            notes += reference_notes
        if self._object_options:
            with ExitStack() as stack:
                table_file, polygon_file = (
                    stack.enter_context(open_output(suffix)) if option in self._object_options else None
                    for option, suffix in _OBJECT_SUFFIXES.items()
                )
                count = write_objects(raster, labels, names, table_file, polygon_file, self._scratch_directory)
            entry["objects"] = count
            notes.append(format_count(count, "connected object"))

        pending_writes: dict[str, Callable[[BinaryIO], Any]] = {}
        for kind, canvas in (canvases | {"labels": labels}).items():
            writer = raster.writers[kind]
            pending_writes[f".{kind}{writer.suffix}"] = partial(writer.write, canvas=canvas, colours=colours)
            for suffix, content in _create_sidecars(raster, kind, names).items():
                pending_writes[f".{kind}{writer.suffix}{suffix}"] = methodcaller("write", content)
        if names:
            pending_writes[_LEGEND_SUFFIX] = methodcaller("write", format_legend_table(names, colours))
        return RasterResult(labels, statistics, pending_writes, notes, entry)


def _create_sidecars(raster: Raster, kind: str, cluster_names: list[str] | None) -> dict[str, bytes]:
    """By the suffix that is appended to the output's full name."""
    writer = raster.writers[kind]
    sidecars = dict(writer.sidecars)
    is_for_gdal = _GDAL_SIDECAR in sidecars or (raster.is_georeferenced and writer.suffix == ".tif")
    if kind == "labels" and cluster_names and is_for_gdal:
        sidecars[_GDAL_SIDECAR] = add_category_names(sidecars.get(_GDAL_SIDECAR), cluster_names)
    return sidecars

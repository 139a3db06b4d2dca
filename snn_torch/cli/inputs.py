"""From a composed config to the input files and their data."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.cli.corrections import Corrections
from snn_torch.cli.launch import Config, Job, get_flag
from snn_torch.cli.messages import attribute_to_file, print_message
from snn_torch.io import combine, files, mask_paths
from snn_torch.io.bands import has_valid_pixel
from snn_torch.io.boxes import MAX_IN_MEMORY_BYTES, get_full_box
from snn_torch.io.checks import import_extra
from snn_torch.io.contents import Array, ReadOptions
from snn_torch.io.gis import polygons
from snn_torch.io.progress import create_progress_bar
from snn_torch.io.raster import Raster, format_names
from snn_torch.io.tables.source import TableSource
from snn_torch.settings.checks import check_choice, check_number

Mask = Raster | TableSource | polygons.Polygons


class InputReader:
    """Opens input files with the command's options and mask."""

    def __init__(self, config: Config) -> None:
        self.options = _parse_read_options(config)
        self.corrections = Corrections(config)
        self._mask: Mask | None = None
        output_format = config.get("format", "csv")  # snn-train writes no table
        check_choice("format", output_format, ("csv", "parquet"))
        if output_format == "parquet":
            import_extra("pyarrow.parquet", "parquet")
        self._table_suffix = f".{output_format}"
        self._mask_path = None if config["mask"] is None else Path(config["mask"])
        self.mask_files: list[Path] = []  # of a mask that all inputs share
        if self._mask_path and not mask_paths.is_per_file(self._mask_path):
            with attribute_to_file(self._mask_path):
                self._mask = _open_mask(self._mask_path)
            self.mask_files = [self._mask_path, *self._mask.sidecar_paths]

    def open_input(
        self,
        item: files.Input,
        feature_count: int | None,
        feature_names: Sequence[str] | None,
        categories: dict[int, list[str]] | None = None,
    ) -> Raster | TableSource:
        """A model's `feature_count` and `feature_names` select the columns or bands."""
        options = self.options._replace(feature_count=feature_count, feature_names=feature_names, categories=categories)
        source = _load_if_small(files.read_input(item, options))
        if isinstance(source, TableSource):
            source = replace(source, suffix=self._table_suffix)
        elif options.categorical or categories:
            raise ValueError("categorical columns need a CSV, Parquet or xlsx table; got an image or an array")
        elif source.is_image and len(source.names) > 1 and not has_valid_pixel(source):
            source = _omit_empty_bands(item, options, source)
        if self._mask_path is None or self._mask is not None:
            return self.apply_mask(source)
        path = mask_paths.find_mask_file(self._mask_path, item.stem)
        try:
            mask = _open_mask(path)
        except ValueError as error:
            raise ValueError(f"its mask {path}: {error}") from error
        sidecar_paths = [*source.sidecar_paths, path, *mask.sidecar_paths]
        return _apply_mask(
            replace(source, notes=[*source.notes, f"mask: {path}"], sidecar_paths=sidecar_paths), mask, path
        )

    def correct_source(self, item: files.Input, source: Raster | TableSource) -> Raster | TableSource:
        """The values that are clustered."""
        corrected = self.corrections.correct_source(source, item.resolved_files)
        return source if corrected is source else _load_if_small(corrected)

    def apply_mask(self, source: Raster | TableSource) -> Raster | TableSource:
        """The mask that all inputs share."""
        if self._mask_path is None:
            return source
        if self._mask is None:
            raise ValueError(f"mask={self._mask_path} gives a mask for each file, but this input is not a file")
        return _apply_mask(source, self._mask, self._mask_path)


def _omit_empty_bands(item: files.Input, options: ReadOptions, source: Raster) -> Raster | TableSource:
    """`source` has no valid pixel. It keeps all its bands if none, or every one, is empty."""
    reduced = files.read_input(item, options._replace(omits_empty_bands=True))
    if not isinstance(reduced, Raster) or len(reduced.names) == len(source.names):
        return _load_if_small(reduced)
    names = format_names(reduced.empty_band_names)
    if options.feature_count:
        raise ValueError(f"it has no valid value in {names}, which the model needs: fit with other bands=")
    reduced.notes.append(f"left out: {names} (no valid value)")
    return _load_if_small(reduced)


def _open_mask(path: Path) -> Mask:
    if path.suffix.lower() in polygons.SUFFIXES:
        return polygons.read_polygons(path)
    return _load_if_small(files.read_file(path, ReadOptions(array="grey", is_mask=True)))


def _apply_mask(source: Raster | TableSource, mask: Mask, path: Path) -> Raster | TableSource:
    if isinstance(mask, polygons.Polygons):
        if isinstance(source, TableSource) or not source.is_image:
            raise ValueError("a mask of polygons applies only to images")
        mask = polygons.rasterise_polygons(mask, source)
        source = replace(source, notes=source.notes + mask.notes)
    if isinstance(source, Raster) and isinstance(mask, Raster):
        return combine.apply_mask(source, mask, mask_has_axes=files.get_suffix(path) not in (".npy", ".npz"))
    row_mask = _read_row_mask(mask)
    if isinstance(source, Raster) or row_mask.shape != (source.row_count,):
        raise ValueError(f"the mask has shape {row_mask.shape}, which does not fit this file")
    return replace(source, mask=row_mask)


def _parse_read_options(config: Config) -> ReadOptions:
    check_choice("decimal", config["decimal"], ("auto", "point", "comma"))
    check_choice("array", config["array"], ("auto", "table", "grey", "bands_last", "bands_first"))
    separator = {"tab": "\t", "\\t": "\t"}.get(config["separator"], config["separator"])
    if separator is not None and (len(str(separator)) != 1 or separator in '"\r\n'):
        raise ValueError(f"separator must be one character, or tab; got {separator!r}")
    axes = None if config["axes"] is None else str(config["axes"]).upper()
    if axes is not None and not re.fullmatch("[TRZYXCS]+", axes):
        raise ValueError(f"axes takes the letters X, Y, Z, C (channel), T (time) and R (position); got {axes}")
    if config["nodata"] is not None:
        check_number("nodata", config["nodata"], -math.inf)
    return ReadOptions(
        columns=_parse_list(config["columns"]),
        categorical=_parse_list(config["categorical"]),
        label=config["label"],
        separator=separator,
        decimal={"point": ".", "comma": ","}.get(config["decimal"]),
        header=None if config["header"] == "auto" else get_flag(config, "header"),
        array=None if config["array"] == "auto" else config["array"],
        bands=_parse_list(config["bands"]),
        axes=axes,
        nodata=config["nodata"],
        series=None if config["series"] is None else str(config["series"]),
    )


def _parse_list(value: Any) -> list[str] | None:
    if value is None or isinstance(value, list):
        return list(map(str, value)) if value else None
    text = str(value)
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    return next(csv.reader([text], skipinitialspace=True)) or None


def _load_if_small(source: Raster | TableSource) -> Raster | TableSource:
    """A small image is decoded here, on the prefetching thread, and only once for fitting and labelling."""
    if isinstance(source, Raster) and source.nbytes <= MAX_IN_MEMORY_BYTES:
        return source.load_values()
    return source


def _read_row_mask(mask: Raster | TableSource) -> Array:
    if isinstance(mask, Raster):
        return combine.read_mask(mask, get_full_box(mask.shape))
    return np.concatenate([np.nan_to_num(part.values).any(1) for _, part in mask.read_parts()])


def find_inputs(job: Job) -> files.FoundInputs:
    mask_path = Path(job.config["mask"]) if job.config["mask"] else None
    found = files.find_inputs(job.input_paths, job.output_directory, get_flag(job.config, "merge"), mask_path)
    if found.skipped:
        others = f" and {len(found.skipped) - 1} more" if len(found.skipped) > 1 else ""
        print_message(f"skipped, as not input of a supported kind: {found.skipped[0]}{others}")
    return found


def track_files[Item](items: Iterable[Item], file_count: int, description: str) -> Iterable[Item]:
    """Show a progress bar while iterating over several files."""
    return create_progress_bar(description, "files", items, is_enabled=file_count > 1, delay=0, total=file_count)

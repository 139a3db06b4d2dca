"""The three stages of each input of snn-cluster: open, label and write. An error fails only that input."""

import errno
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from snn_torch.cli.batches import BatchResult, fit_and_label_images, label_images, read_small_image
from snn_torch.cli.completion_log import Digests, hash_files
from snn_torch.cli.fitting import create_file_sampler, fit_predictor
from snn_torch.cli.formatting import format_cluster_table, format_count, format_count_scores, format_reference
from snn_torch.cli.inputs import InputReader
from snn_torch.cli.labelling import LabelStatistics, is_single_window, label_raster, label_table
from snn_torch.cli.launch import Config, get_flag
from snn_torch.cli.messages import FileError, attribute_to_file, warn_of_unassigned
from snn_torch.cli.outputs import MODEL_SUFFIX, OutputDirectory, OutputPlan
from snn_torch.cli.raster_outputs import RasterOutputs
from snn_torch.cli.reference import Reference, ReferenceReader
from snn_torch.cli.report.summary import JsonObject, compute_adjusted_rand, summarise_model, summarise_sample
from snn_torch.cli.sampling import FileSampler, SampledData, count_rows
from snn_torch.fitting import warn_of_missing_clusters
from snn_torch.io.atomic import create_partial_file
from snn_torch.io.boxes import Canvas
from snn_torch.io.contents import Contents
from snn_torch.io.files import Input
from snn_torch.io.raster import Raster
from snn_torch.io.tables.source import TableSource
from snn_torch.kernels.dispatch import choose_one_off_backend
from snn_torch.model import Model, save_model
from snn_torch.predictor import Predictor
from snn_torch.sampling.masking import MaskedRows
from snn_torch.sampling.sampler import Sampler

_MAX_DETAILED_INPUTS = 6  # with pictures and scores in the report
_REPORT_SAMPLE_SIZE = 16_384


@dataclass
class FileTask:
    """The state of one input between its stages."""

    item: Input
    entry: JsonObject  # for the report; once it has a "status", the remaining stages are skipped
    source: Raster | TableSource = field(init=False)
    corrected: Raster | TableSource = field(init=False)  # the values that are clustered
    batch_result: BatchResult | None = None
    input_digests: Digests = field(init=False)
    output_plan: OutputPlan = field(init=False)
    reference: Reference | None = None
    fitted_model: Model | None = None  # to be saved
    pending_writes: dict[str, Callable[[BinaryIO], Any]] = field(default_factory=dict)  # by suffix
    partial_paths: dict[Path, Path] = field(default_factory=dict)  # by target path
    cleanup: ExitStack = field(default_factory=ExitStack)  # deletes the partial files that were not committed
    cluster_table: str = ""
    is_disk_full: bool = False
    buffered_bytes: float = 0  # in memory until the next stage; infinite for a table, whose size is unknown


class FileResult(NamedTuple):
    """The picklable part of a finished task."""

    entry: JsonObject
    cluster_table: str
    is_disk_full: bool


class LabelledRaster(NamedTuple):
    """The result of labelling, from which all outputs follow."""

    predictor: Predictor
    canvases: dict[str, Canvas]  # by output kind
    statistics: LabelStatistics
    data: SampledData | None  # for the report's pictures and scores


class SourceOptions:
    """The options that apply to an opened file. A joint fit and the labelling share them."""

    def __init__(self, config: Config, output_directory: Path) -> None:
        self.raster_outputs, self.references = RasterOutputs(config, output_directory), ReferenceReader(config)

    def check_source(self, item: Input, source: Raster | TableSource) -> Reference | None:
        """Refuse options that do not fit `source`, and open its reference raster."""
        self.raster_outputs.check_source(source)
        return self.references.open_reference(item, source) if isinstance(source, Raster) else None


class FileProcessor:
    """Without a `predictor`, it fits a model to each input."""

    def __init__(
        self,
        config: Config,
        reader: InputReader,
        options: SourceOptions,
        predictor: Predictor | None,
        directory: OutputDirectory,
        has_single_input: bool,
    ) -> None:
        self._config, self._reader, self._options, self._directory = config, reader, options, directory
        self.predictor, self.device, self.has_single_input = predictor, config["device"], has_single_input
        self.remaining_detail_count = _MAX_DETAILED_INPUTS
        self._saves_models = get_flag(config, "save_model") and predictor is None

    def open_input(self, item: Input) -> FileTask:
        task = FileTask(item, {"input": str(item.path), "warnings": []})
        _run_stage(self._open_source, task)
        return task

    def label_inputs(self, tasks: Sequence[FileTask]) -> Iterator[FileTask]:
        """`label_input` for each task, after the small images among them have been fitted and labelled at once."""
        if len(tasks) > 1:
            for task in tasks:
                _run_stage(self._correct_source, task)
            self._label_batch(tasks)
        return map(self.label_input, tasks)

    def label_input(self, task: FileTask) -> FileTask:
        with task.cleanup:  # runs here only on an interrupt; otherwise it passes to the next stage
            _run_stage(self._label_source, task)
            task.cleanup = task.cleanup.pop_all()
        if not self.remaining_detail_count:
            task.entry.pop("view", None)  # from an earlier run with fewer inputs
        elif "view" in task.entry:
            self.remaining_detail_count -= 1
        return task

    def write_outputs(self, task: FileTask) -> FileResult:
        with task.cleanup:
            _run_stage(self._write_and_commit, task)
        return FileResult(task.entry, task.cluster_table, task.is_disk_full)

    def _open_source(self, task: FileTask) -> None:
        item, model = task.item, self.predictor.model if self.predictor else None
        if record := self._directory.log.get_completed_record(item.resolved_files):
            task.entry = record.report_entry | {"status": "unchanged"}
            return
        task.input_digests = hash_files(map(Path, item.resolved_files))
        feature_count, feature_names = (model.feature_count, model.feature_names) if model else (None, None)
        categories = model.config.categories if model else None
        task.source = source = self._reader.open_input(item, feature_count, feature_names, categories)
        task.buffered_bytes = source.nbytes if isinstance(source, Raster) else math.inf
        task.input_digests |= hash_files(path.absolute() for path in source.sidecar_paths)
        task.entry["warnings"] += source.warning_messages
        if model and len(source.names) != feature_count:
            found = format_count(len(source.names), "band" if source.is_image else "column")
            raise ValueError(f"it has {found}, but the model takes {feature_count}")
        task.reference = reference = self._options.check_source(item, source)
        if reference:
            task.input_digests |= hash_files(
                path.absolute() for path in [reference.path, *reference.raster.sidecar_paths]
            )
        if isinstance(source, Raster):
            suffixes, possible_suffixes = self._options.raster_outputs.list_suffixes(source, model)
        else:
            suffixes, possible_suffixes = [f".labels{source.suffix}"], [".labels.csv", ".labels.parquet"]
        suffixes += [MODEL_SUFFIX] if self._saves_models else []
        possible_suffixes.append(MODEL_SUFFIX)
        task.output_plan = self._directory.plan_outputs(item, task.input_digests, suffixes, possible_suffixes)

    def _correct_source(self, task: FileTask) -> None:
        if not hasattr(task, "corrected"):
            task.corrected = self._reader.correct_source(task.item, task.source)

    def _label_batch(self, tasks: Sequence[FileTask]) -> None:
        batch_warnings: list[str] = []
        # If a batch fails, its files are labelled one by one, so that only the file at fault gets the error.
        with suppress(Exception), attribute_to_file(None, batch_warnings):
            parts = (None if "status" in task.entry else read_small_image(task.corrected) for task in tasks)
            images = {index: part for index, part in enumerate(parts) if part}
            if len(images) < 2:
                return
            results = (
                label_images(images, self.predictor) if self.predictor else fit_and_label_images(images, self._config)
            )
            for index, result in results.items():
                tasks[index].batch_result = result
                if self.predictor is None:
                    _run_stage(partial(_warn_of_missing_clusters, result.predictor.model), tasks[index])
            file_warnings = {line for index in results for line in tasks[index].entry["warnings"]}
            tasks[min(images)].entry["warnings"] += [line for line in batch_warnings if line not in file_warnings]

    def _label_source(self, task: FileTask) -> None:
        self._correct_source(task)
        source, corrected, batch_result = task.source, task.corrected, task.batch_result
        task.batch_result = None
        del task.source, task.corrected  # frees the pixels before the writing stage
        predictor, labels = batch_result or (self._prepare_predictor(corrected), None)
        model, kinds = predictor.model, self._options.raster_outputs.kinds

        report_config = replace(model.config, sample=_REPORT_SAMPLE_SIZE, colour="none")  # Lab would load a back end
        # The range check of a single window could mislead, so a file of several windows is checked on a sample.
        file_sampler = FileSampler(lambda _: Sampler(report_config, 0))
        needs_sample = self.remaining_detail_count > 0 or not is_single_window(corrected, model, kinds)
        on_part = partial(file_sampler.add_part, corrected) if needs_sample else partial(self._check_part, predictor)
        if isinstance(corrected, TableSource):
            with _open_output(task, f".labels{corrected.suffix}") as file:
                statistics = label_table(corrected, predictor, file, on_part)
            self._record_result(task, corrected, predictor, statistics, self._check_sample(predictor, file_sampler))
        else:
            assert isinstance(source, Raster)
            canvases, statistics = label_raster(corrected, predictor, kinds, self._directory.path, on_part, labels)
            labelled = LabelledRaster(predictor, canvases, statistics, self._check_sample(predictor, file_sampler))
            # Objects are measured on the file's values, and not on the corrected ones.
            self._prepare_raster_outputs(task, replace(source, notes=corrected.notes, white=corrected.white), labelled)

    def _prepare_raster_outputs(self, task: FileTask, raster: Raster, labelled: LabelledRaster) -> None:
        """Everything between labelling and the writing stage."""
        predictor, canvases, statistics, data = labelled
        result = self._options.raster_outputs.prepare_outputs(
            raster, predictor.model, canvases, statistics, task.reference, partial(_open_output, task)
        )
        task.pending_writes, task.reference = result.pending_writes, None
        task.buffered_bytes = sum(canvas.nbytes for canvas in canvases.values())
        self._record_result(task, raster, predictor, result.statistics, data, result.label_canvas)
        task.entry["notes"] += result.notes
        task.entry |= result.entry
        if reference := result.entry.get("reference"):
            task.cluster_table += f"\n{format_reference(reference)}"

    def _record_result(
        self,
        task: FileTask,
        source: Raster | TableSource,
        predictor: Predictor,
        statistics: LabelStatistics,
        data: SampledData | None,
        label_canvas: Canvas | None = None,
    ) -> None:
        model = predictor.model
        task.fitted_model = model if self._saves_models else None
        task.entry |= _summarise_labels(source, statistics, task.output_plan)
        if self.remaining_detail_count > 0:
            task.entry |= _summarise_details(source, predictor, data, label_canvas)
        if data and (ari := compute_adjusted_rand(predictor, data)) is not None:
            task.entry.setdefault("scores", {})["ari"] = ari
            task.entry["notes"].append(f"adjusted Rand index: {ari:.3f}")
        count_scores = "" if self.predictor else format_count_scores(model)
        task.cluster_table = count_scores + format_cluster_table(
            model, task.entry["sizes"], source.names, source.is_image
        )

    def _prepare_predictor(self, source: Raster | TableSource) -> Predictor:
        if self.predictor is None:
            file_sampler = create_file_sampler(self._config)
            file_sampler.add_file(source)
            return fit_predictor(file_sampler, self.device)
        if self.has_single_input and self.device in ("auto", "cpu"):
            table = self.predictor.cpu_table  # unused so far, so it has not yet loaded a back end
            table.backend = choose_one_off_backend(count_rows(source) * table.margins[:, 0].numel())
        return self.predictor

    def _check_part(self, predictor: Predictor, part: Contents) -> None:
        if self._config["model"]:  # a fit deliberately leaves its outliers outside the ranges
            rows = MaskedRows(part.values, part.mask)
            predictor.check_rows(rows.rows, rows.valid)

    def _check_sample(self, predictor: Predictor, file_sampler: FileSampler) -> SampledData | None:
        if not file_sampler.row_count:
            return None
        file_sampler.sampler.release_parts()
        data = file_sampler.get_sampled_data()
        if self._config["model"]:
            predictor.check_rows(data.rows)
        return data

    def _write_and_commit(self, task: FileTask) -> None:
        while task.pending_writes:  # popped, so that each canvas is freed once it is written
            suffix, write_content = task.pending_writes.popitem()
            with _open_output(task, suffix) as file:
                write_content(file)
        if task.fitted_model:
            save_model(task.fitted_model, _create_output(task, MODEL_SUFFIX))
        for path, backup in self._directory.commit_outputs(task.output_plan, task.partial_paths).items():
            task.entry["warnings"].append(f"{path} was not as an earlier run left it, and is kept as {backup.name}")
        self._directory.log.append_record(
            task.item.resolved_files, task.partial_paths, task.output_plan.name, task.input_digests, task.entry
        )
        task.entry["status"] = "labelled"


def _run_stage(stage: Callable[[FileTask], None], task: FileTask) -> None:
    if "status" in task.entry:
        return
    try:
        with attribute_to_file(task.item.path, task.entry["warnings"]):
            stage(task)
    except Exception as error:  # even an unexpected exception must not stop the other inputs
        message = str(error) if isinstance(error, FileError) else f"{task.item.path}: {error!r}"
        task.entry = {key: task.entry[key] for key in ("input", "warnings")} | {"status": "failed", "error": message}
        task.is_disk_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def _warn_of_missing_clusters(model: Model, _: FileTask) -> None:
    warn_of_missing_clusters(model.cluster_count, model.config)


def _summarise_labels(source: Raster | TableSource, statistics: LabelStatistics, plan: OutputPlan) -> JsonObject:
    measure_unit = source.pixel_size.unit if isinstance(source, Raster) and source.pixel_size else None
    entry = statistics.summarise_sizes(source.is_image, measure_unit)
    entry |= {"outputs": list(map(str, plan.targets.values())), "notes": list(source.notes)}
    if entry["no_data"]:
        entry["notes"].append(f"{format_count(entry['no_data'], entry['unit'])} masked or with no data: labelled 0")
    warn_of_unassigned(entry["unassigned"], entry["unit"])
    return entry


def _summarise_details(
    source: Raster | TableSource, predictor: Predictor, data: SampledData | None, label_canvas: Canvas | None
) -> JsonObject:
    """The thumbnail takes its labels from `label_canvas`, because spatial context depends on the resolution."""
    numbers = None
    if data and label_canvas is not None and isinstance(source, Raster) and source.is_image:
        box = source.expand_box(data.preview.frame, data.preview.box)
        numbers = label_canvas.read_box(box).reshape(data.preview.values.shape[:-1])
    details = summarise_sample(predictor, data, numbers) if data else {"scores": {}}
    return details | {"model": summarise_model(predictor.model, source)}


def _create_output(task: FileTask, suffix: str) -> Path:
    """The partial file of an output."""
    target = task.output_plan.targets[suffix]
    task.partial_paths[target] = task.cleanup.enter_context(create_partial_file(target))
    return task.partial_paths[target]


def _open_output(task: FileTask, suffix: str) -> BinaryIO:
    return _create_output(task, suffix).open("wb")

"""snn-cluster: label files with a saved model, a joint fit, or a separate fit for each file."""

import sys
from functools import partial
from pathlib import Path

from snn_torch.cli.brightness import BrightnessMatcher
from snn_torch.cli.completion_log import CompletionLog, hash_files
from snn_torch.cli.file_processor import FileProcessor, FileResult, SourceOptions
from snn_torch.cli.fitting import create_file_sampler, fit_predictor, sample_input
from snn_torch.cli.formatting import format_count, format_count_scores
from snn_torch.cli.inputs import InputReader, find_inputs, track_files
from snn_torch.cli.launch import Job, get_flag, launch_command
from snn_torch.cli.legend import apply_legend_file
from snn_torch.cli.messages import FileError, attribute_to_file, print_message
from snn_torch.cli.options import create_fit_config
from snn_torch.cli.outputs import OutputDirectory, back_up_files
from snn_torch.cli.report.saving import find_report_paths, save_report
from snn_torch.cli.report.summary import JsonObject, sum_entries
from snn_torch.cli.schedule import process_inputs
from snn_torch.io.files import FoundInputs, Input, resolve_parent
from snn_torch.kernels.dispatch import choose_device
from snn_torch.model import Model, load_model
from snn_torch.predictor import Predictor
from snn_torch.settings.config import RECORD_TYPES
from snn_torch.version import __version__

_FIT_OPTIONS = {
    *RECORD_TYPES,
    *("clusters", "binding", "colour", "context", "scale", "sample", "batch_size", "trainer", "joint", "terms"),
    "categorical",
}


def main() -> None:
    launch_command("cluster", _run_job)


def _run_job(job: Job) -> None:
    config, reader = job.config, InputReader(job.config)
    if not config["model"]:
        create_fit_config(config)  # so that an invalid option fails before any input is read
        if config["legend"]:
            raise ValueError("legend= edits a saved model: add model=, such as the NAME.model.pt of an earlier run")
    is_joint, saves_model = get_flag(config, "joint"), get_flag(config, "save_model")
    options = SourceOptions(config, job.output_directory)
    if not job.input_paths:
        raise ValueError("name at least one image, table or directory; see --help")
    found = _omit_references(job, find_inputs(job), options.references.paths)
    option_files = [Path(config[name]) for name in ("model", "terms", "legend") if config.get(name)]
    option_files += reader.mask_files

    predictor = _load_predictor(job) if config["model"] else None
    # A change to any of these invalidates earlier outputs. A new version may read a file differently.
    settings: JsonObject = {"config": config | {"output": None}, "files": hash_files(option_files)}
    settings["version"] = __version__
    inputs, entries = found.inputs, list[JsonObject]()
    reader.corrections.predictor = predictor
    if config["match_brightness"] is True:
        if not (is_joint or predictor or len(inputs) == 1):
            raise ValueError("match_brightness=true matches files that share a model: add joint=true or model=")
        reader.corrections.matcher = _create_matcher(reader, inputs[0], predictor.model if predictor else None)
        settings["matched"] = hash_files(inputs[0].files)
    if is_joint:
        predictor, inputs, entries = _fit_joint_model(job, reader, options, inputs)
        settings["centres"] = predictor.model.centres.tolist()
        settings["learnt"] = hash_files(path for item in inputs for path in item.files)
    elif predictor is None and len(inputs) > 1:
        print_message("Each file is fitted separately, so cluster numbers differ. joint=true fits one model to all.")

    log = CompletionLog(job.output_directory / ".snn-cluster.jsonl", settings)
    directory = OutputDirectory(log, found.inputs, [*option_files, *options.references.paths], found.skipped)
    if predictor and saves_model and (is_joint or config["legend"]):
        _save_shared_model(job, directory, predictor.model, "joint" if is_joint else "edited")
    processor = FileProcessor(config, reader, options, predictor, directory, len(inputs) == 1)
    entries += _label_inputs(job, processor, inputs)
    if any(entry["status"] != "failed" for entry in entries):
        _write_report(job, log, entries, is_model_shared=predictor is not None)
    if any(entry["status"] == "failed" for entry in entries):
        sys.exit(1)


def _omit_references(job: Job, found: FoundInputs, reference_paths: list[Path]) -> FoundInputs:
    """A reference raster that lies in an input directory is not an input."""
    references = set(map(resolve_parent, reference_paths))
    for item in found.inputs:
        if item.band_paths and references.intersection(item.resolved_files):
            raise ValueError(
                f"label={job.config['label']} would be merged as a band: move it out of {item.path.parent}"
            )
    inputs = [item for item in found.inputs if item.path in job.input_paths or item.resolved_files[0] not in references]
    if not inputs:
        raise ValueError(f"label={job.config['label']} leaves no input: keep references apart from the images")
    return found._replace(inputs=inputs)


def _create_matcher(reader: InputReader, item: Input, model: Model | None) -> BrightnessMatcher:
    features = (model.feature_count, model.feature_names) if model else (None, None)
    with attribute_to_file(item.path, collected_warnings=[]):  # labelling repeats the warnings
        return BrightnessMatcher(reader.corrections.convert_photo(reader.open_input(item, *features)))


def _save_shared_model(job: Job, directory: OutputDirectory, model: Model, name: str) -> None:
    with attribute_to_file(directory.path):
        path, backup_paths = directory.save_shared_model(model, name, _create_log_key(job, f"{name} model"))
    for backup_path in backup_paths.values():
        print_message(f"the earlier model is kept as {backup_path}")
    print_message(f"model: {path}")


def _create_log_key(job: Job, kind: str) -> list[str]:
    """For an output of the whole run. It has the paths on the command line, so a directory may gain or lose files."""
    return [kind, *sorted(str(path.resolve()) for path in job.input_paths)]


def _load_predictor(job: Job) -> Predictor:
    model = load_model(Path(job.config["model"]))
    conflicting_options = job.overridden_options & _FIT_OPTIONS
    if job.config["clusters"] == model.config.n_clusters:
        conflicting_options.discard("clusters")
    if conflicting_options:
        raise ValueError(f"a saved model is applied as it is: leave out {', '.join(sorted(conflicting_options))}")
    choose_device(job.config["device"])
    if job.config["legend"]:
        with attribute_to_file(path := Path(job.config["legend"])):
            model = apply_legend_file(model, path)
    return Predictor(model, job.config["device"])


def _fit_joint_model(
    job: Job, reader: InputReader, options: SourceOptions, inputs: list[Input]
) -> tuple[Predictor, list[Input], list[JsonObject]]:
    """Also returns the readable inputs, and a report entry for each of the others."""
    file_sampler, readable_inputs, failed_entries = create_file_sampler(job.config), [], []
    for item in track_files(inputs, len(inputs), "sampling"):
        try:
            with attribute_to_file(item.path, collected_warnings=[]):  # labelling repeats the warnings
                sample_input(item, reader, file_sampler, partial(options.check_source, item))
            readable_inputs.append(item)
        except FileError as error:
            failed_entries.append({"input": str(item.path), "status": "failed", "error": str(error)})
            print_message(f"error: {error}", is_error=True)
    if not readable_inputs:
        sys.exit(1)
    predictor = fit_predictor(file_sampler, job.config["device"])
    if scores := format_count_scores(predictor.model):
        print_message(scores.rstrip())
    return predictor, readable_inputs, failed_entries


def _label_inputs(job: Job, processor: FileProcessor, inputs: list[Input]) -> list[JsonObject]:
    entries = []
    try:
        for result in track_files(process_inputs(processor, inputs), len(inputs), "labelling"):
            entries.append(result.entry)
            _print_result(result)
            if result.is_disk_full:  # every remaining input would fail too
                sys.exit(1)
    except KeyboardInterrupt:
        print_message(f"stopped; to resume, run: {job.command}", is_error=True)
        raise
    return entries


def _print_result(result: FileResult) -> None:
    entry = result.entry
    if entry["status"] == "unchanged":
        return
    for warning in entry["warnings"]:
        print_message(f"warning: {entry['input']}: {warning}", is_error=True)
    if entry["status"] == "failed":
        print_message(f"error: {entry['error']}", is_error=True)
    else:
        notes = (f"  {note}" for note in entry["notes"])
        print_message("\n".join([f"{entry['input']} -> {', '.join(entry['outputs'])}", *notes, result.cluster_table]))


def _write_report(job: Job, log: CompletionLog, entries: list[JsonObject], is_model_shared: bool) -> None:
    directory, settings = job.output_directory, job.config
    if unchanged_count := sum(entry["status"] == "unchanged" for entry in entries):
        unchanged = format_count(unchanged_count, "input")
        print_message(f"{unchanged} already done in {directory}, with the same contents, model and options")
    if settings["model"]:
        settings = {name: value for name, value in settings.items() if name not in _FIT_OPTIONS}
    shared = _extract_shared_model(entries) if is_model_shared else {}
    log_key = _create_log_key(job, "report")
    with attribute_to_file(directory):
        paths = find_report_paths(directory, "snn-cluster")
        earlier_paths = [path for path in paths if path.exists()]
        if not all(log.is_unmodified_output(log.get_record(log_key), path) for path in earlier_paths):
            print_message(f"the earlier report is kept as {back_up_files(earlier_paths)[earlier_paths[0]]}")
        print_message(f"report: {save_report(directory, 'snn-cluster', job.command, settings, entries, **shared)}")
        log.append_record(log_key, paths, name="report")


def _extract_shared_model(entries: list[JsonObject]) -> dict[str, JsonObject]:
    """The report's top-level `model` and `total`. Deletes the copies of that model from `entries`."""
    completed = [entry for entry in entries if entry["status"] != "failed"]
    model = next((entry["model"] for entry in completed if "model" in entry), None)
    if model is None:
        return {}
    for entry in completed:
        if entry.get("model") == model:
            del entry["model"]
    return {
        "model": model,
        "total": {"input": f"All {format_count(len(completed), 'input')}", **sum_entries(completed)},
    }

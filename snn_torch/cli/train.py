"""snn-train: fit a model under Lightning, with checkpoints and TensorBoard."""

import atexit
import gc
import logging
import sys
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from snn_torch.cli.datasets import load_sample_dataset
from snn_torch.cli.fitting import create_file_sampler, fit_predictor, sample_input
from snn_torch.cli.formatting import format_cluster_table, format_count, format_count_scores
from snn_torch.cli.inputs import InputReader, find_inputs, track_files
from snn_torch.cli.labelling import LabelStatistics
from snn_torch.cli.launch import Config, Job, get_flag, launch_command
from snn_torch.cli.messages import attribute_to_file, print_message, warn_of_unassigned
from snn_torch.cli.options import create_fit_config
from snn_torch.cli.report.saving import save_report
from snn_torch.cli.report.summary import JsonObject, compute_adjusted_rand, summarise_model, summarise_sample
from snn_torch.cli.run_directory import RunDirectory
from snn_torch.cli.sampling import FileSampler, SampledData
from snn_torch.fitting import Learner
from snn_torch.io.bands import select_bands
from snn_torch.io.raster import Raster
from snn_torch.io.windows import read_windows
from snn_torch.kernels.dispatch import choose_device
from snn_torch.model import read_torch_file, save_model
from snn_torch.predictor import Predictor
from snn_torch.settings.checks import check_count
from snn_torch.training import ClusteringData, ClusteringModule, TensorBoardReport
from snn_torch.training.callbacks import LineProgressBar


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")  # they concern optimisers and DataLoaders, which are unused
    atexit.register(gc.unfreeze)  # Lightning loads Triton, which reports its frozen objects as leaks
    launch_command("train", _run_job)


def _run_job(job: Job) -> None:
    config = job.config
    get_flag(config["trainer"], "enable_progress_bar")
    check_count("trainer.devices", config["trainer"]["devices"])
    create_fit_config(config)  # so that an invalid option fails before any input is read
    input_names = sorted(str(path.resolve()) for path in job.input_paths) or [config["dataset"]["name"]]
    directory = RunDirectory(job.output_directory, input_names, config["resume"])

    file_sampler = create_file_sampler(config)
    entries = _sample_files(job, file_sampler) if job.input_paths else _sample_dataset(job, file_sampler)
    with ExitStack() as run_scope:
        with attribute_to_file(job.input_paths[0] if len(job.input_paths) == 1 else None):
            data = file_sampler.get_sampled_data()
            run_epochs = partial(_run_epochs, job, data, directory, run_scope)
            predictor = fit_predictor(file_sampler, config["device"], run_epochs)
        save_model(predictor.model, directory.model_path)
        _write_report(job, data, predictor, entries)
    print_message(f"model: {directory.model_path}")


def _sample_files(job: Job, file_sampler: FileSampler) -> list[JsonObject]:
    reader, inputs, entries = InputReader(job.config), find_inputs(job).inputs, []
    for item in track_files(inputs, len(inputs), "reading"):
        with attribute_to_file(item.path):
            notes = sample_input(item, reader, file_sampler)
        entries.append({"input": str(item.path), "status": "learnt from", "notes": notes})
        for note in notes:
            print_message(f"{item.path}: {note}")
    return entries


def _sample_dataset(job: Job, file_sampler: FileSampler) -> list[JsonObject]:
    reader, name = InputReader(job.config), job.config["dataset"]["name"]
    raster, classes = load_sample_dataset(name)
    source = reader.apply_mask(select_bands(raster, reader.options))
    assert isinstance(source, Raster)
    (window,) = read_windows(source, "reading")
    file_sampler.add_part(source, replace(window.padded, classes=classes))
    return [{"input": name, "status": "learnt from"}]


def _run_epochs(job: Job, data: SampledData, directory: RunDirectory, run_scope: ExitStack, learner: Learner) -> None:
    """An earlier run's files are replaced only from here on, once the data and the checkpoint are known to be valid."""
    module = ClusteringModule(learner)
    checkpoint_path = Path(job.config["resume"]).absolute() if job.config["resume"] else None
    if checkpoint_path:
        with attribute_to_file(checkpoint_path):
            module.on_load_checkpoint(read_torch_file(checkpoint_path, "checkpoint"))
    resolved_config = job.config | {"scale": learner.config.scale, "colour": learner.config.colour}
    resolved_config |= {"inputs": list(map(str, job.input_paths))}
    run_scope.enter_context(directory.replace_run(resolved_config))
    if not learner.is_finished:
        trainer = _create_trainer(job, _create_report(resolved_config, data), learner)
        trainer.fit(module, datamodule=ClusteringData(learner), ckpt_path=checkpoint_path, weights_only=True)


def _create_report(config: Config, data: SampledData) -> TensorBoardReport:
    hyperparameters = {name: value for name, value in config.items() if name not in ("output", "resume")}
    image = data.preview if data.preview.is_image else None
    return TensorBoardReport(data.rows, data.classes, image, hyperparameters, data.preview.names)


def _create_trainer(job: Job, report: TensorBoardReport, learner: Learner) -> Trainer:
    device, directory = learner.device, job.output_directory.absolute()
    process_count, has_progress_bar = job.config["trainer"]["devices"], job.config["trainer"]["enable_progress_bar"]
    if process_count > 1 and device.type == "cuda":
        choose_device(f"cuda:{process_count - 1}")  # raises if there are too few GPUs
    callbacks: list[Callback] = [
        report,
        ModelCheckpoint(directory / "checkpoints", "last", enable_version_counter=False),
    ]
    if has_progress_bar and not sys.stdout.isatty():
        callbacks.append(LineProgressBar())
    return Trainer(
        accelerator=device.type,
        devices=process_count if process_count > 1 or device.index is None else [device.index],
        strategy="ddp_spawn" if process_count > 1 else "auto",  # "ddp" would rerun the whole command in each process
        plugins=[LightningEnvironment()],  # spawns the processes itself, even under a scheduler such as SLURM
        max_epochs=learner.config.max_epochs,
        logger=TensorBoardLogger(directory, "tensorboard", default_hp_metric=False),
        callbacks=callbacks,
        enable_progress_bar=has_progress_bar,
        enable_model_summary=False,
    )


def _write_report(job: Job, data: SampledData, predictor: Predictor, entries: list[JsonObject]) -> None:
    model, statistics = predictor.model, LabelStatistics(predictor.model.cluster_count)
    rows = replace(data.preview, values=data.rows.numpy(), mask=None)
    statistics.add_part(rows, predictor.predict_labels(data.rows).numpy())
    total = statistics.summarise_sizes(data.preview.is_image) | summarise_sample(predictor, data)
    warn_of_unassigned(total["unassigned"], total["unit"])
    sample_size = format_count(len(data.rows), total["unit"])
    total["input"] = f"{sample_size} of {format_count(len(entries), 'input')}"

    clusters, epochs = format_count(model.cluster_count, "cluster"), format_count(model.epoch_count, "epoch")
    print_message(f"{clusters} after {epochs}; among {sample_size}:")
    cluster_table = format_cluster_table(model, total["sizes"], data.preview.names, data.preview.is_image)
    print_message(format_count_scores(model) + cluster_table)
    if (ari := compute_adjusted_rand(predictor, data)) is not None:
        total["scores"]["ari"] = ari
        print_message(f"adjusted Rand index: {ari:.3f}")
    shared = {"model": summarise_model(model, data.preview), "total": total}
    path = save_report(job.output_directory, "snn-train", job.command, job.config, entries, **shared)
    print_message(f"report: {path}")

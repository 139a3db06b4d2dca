"""Callbacks that log each epoch to TensorBoard and to standard output."""

import io
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]

from snn_torch.functional.ranges import take_rows
from snn_torch.io.contents import Array, Contents
from snn_torch.io.plots import compute_cluster_colours
from snn_torch.io.progress import LineStream
from snn_torch.metrics import compute_scores
from snn_torch.model import serialise_config
from snn_torch.predictor import Predictor
from snn_torch.sampling.arrays import compute_medians, has_missing_values
from snn_torch.sampling.masking import MaskedRows
from snn_torch.shapes import Patterns
from snn_torch.training import views
from snn_torch.training.hyperparameters import log_hyperparameters
from snn_torch.training.membership_maps import ImageMap, TableMap

_PROBE_ROW_COUNT = 32
_BIN_COUNT = 32  # the default bins grow by 10% each, so one of them would hold all thresholds
_TAGS = {"widths": "width"}  # of the fields of `EpochSummary` that are logged under another name
_FINAL_SCORES = ("lateness", "ari", "accuracy", "partition_coefficient")


class LineProgressBar(TQDMProgressBar):
    """A progress bar that prints complete lines, for a standard output that is not a terminal."""

    def init_train_tqdm(self) -> Tqdm:
        return Tqdm(disable=self.is_disabled, file=LineStream(sys.stdout), bar_format=self.BAR_FORMAT)


class TensorBoardReport(Callback):
    """Logs the best restart after each epoch. Step 0 shows the initial weights.

    `hyperparameters` are logged with the final scores, and default to the learner's settings. `names` label features.
    """

    def __init__(
        self,
        rows: Patterns,
        classes: Array | None = None,
        image: Contents | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        self.rows, self.classes, self.image, self.hyperparameters = rows, classes, image, hyperparameters
        self._names = names or [f"feature {index}" for index in range(rows.shape[1])]
        if has_missing_values(rows):  # the charts need coordinates
            rows = torch.where(rows.isnan(), compute_medians(rows), rows)
        self._probe_rows = take_rows(rows, torch.linspace(0, len(rows) - 1, _PROBE_ROW_COUNT).long().unique())
        self._map = TableMap(rows) if image is None else ImageMap(image)
        self._final_scores: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if module.learner.epoch == 0:
            self._log_epoch(trainer, module, {})

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        summary = module.last_epoch
        best_restart = summary.lateness.argmin()
        scalars = {
            _TAGS.get(name, name): float(value[best_restart] if torch.is_tensor(value) else value)
            for name, value in summary._asdict().items()
        }
        self._log_epoch(trainer, module, scalars)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if (logger := _get_logger(trainer)) is not None:
            learner = module.learner
            options = self.hyperparameters or serialise_config(learner.config) | {"seed": learner.sample.seed}
            log_hyperparameters(Path(logger.log_dir, "final"), options, self._final_scores, learner.epoch)

    def _log_epoch(self, trainer: Trainer, module: Any, scalars: dict[str, float]) -> None:
        if (logger := _get_logger(trainer)) is None:
            return
        writer, step = logger.experiment, module.learner.epoch
        with warnings.catch_warnings(action="ignore"):  # the final model gives each warning once
            model = module.learner.build_model().to("cpu")
            predictor = Predictor(model, module.learner.device)
            scalars = scalars | compute_scores(predictor, self.rows, self.classes)
            pictures = self._render_pictures(predictor)
        logger.log_metrics(scalars, step)
        self._final_scores = {name: scalars[name] for name in _FINAL_SCORES if name in scalars}
        self._final_scores |= {"clusters": model.cluster_count, "epochs": step}
        writer.add_histogram("weights", model.network.layer.synapse.weights, step, _BIN_COUNT)
        writer.add_histogram("thresholds", model.network.layer.thresholds, step, _BIN_COUNT)
        for tag, picture in pictures.items():
            writer.file_writer.add_summary(_encode_picture(tag, picture), step)

    def _render_pictures(self, predictor: Predictor) -> dict[str, Image.Image]:
        model, network = predictor.model, predictor.model.network
        probe = views.record_probe(network, self._probe_rows[:1].cpu())
        firing_times = predictor.compute_firing_times(self._probe_rows).numpy(force=True)
        pictures = {
            "spike_raster": views.render_spike_raster(probe, firing_times, network.encoder.settings.t_max),
            "membrane_potentials": views.render_potentials(probe),
            "delay_weight_maps": views.render_weights(network, probe, self._names),
            "membership_maps": views.render_membership_maps(self._map.compute_memberships(predictor)),
        }
        if self.image is not None:
            labels = predictor.predict_image(MaskedRows(self.image.values, self.image.mask), model.context).numpy()
            colours = compute_cluster_colours(model.centres.numpy(), self.image.white)
            pictures["segmentation"] = views.render_segmentation(labels + 1, colours)
        return pictures


def _get_logger(trainer: Trainer) -> TensorBoardLogger | None:
    """None in every process but the first."""
    return trainer.logger if isinstance(trainer.logger, TensorBoardLogger) and trainer.is_global_zero else None


def _encode_picture(tag: str, picture: Image.Image) -> Summary:
    """`SummaryWriter.add_image` takes no palette and no compression level, and is several times slower."""
    picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    image = Summary.Image(height=picture.height, width=picture.width, encoded_image_string=buffer.getvalue())
    return Summary(value=[Summary.Value(tag=tag, image=image)])

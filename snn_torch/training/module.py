"""The learner's steps, as Lightning's hooks."""

import zlib
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from snn_torch.fitting import DistributedContext, EpochSummary, Learner
from snn_torch.model import serialise_config
from snn_torch.nn.learning import EncodedBatch


class ClusteringModule(LightningModule):
    """Hebbian learning needs no gradients and no optimiser. In one process, the learner keeps its device.

    Under DDP, every process holds the same learner, processes its shard of each batch, and all-reduces the counts.
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.learner = learner
        self.last_epoch: EpochSummary | None = None
        self.unused = nn.Parameter(torch.zeros(()))  # DDP requires a parameter; its name is a checkpoint key

    def configure_optimizers(self) -> None:
        return None

    def on_fit_start(self) -> None:
        if self.trainer.world_size == 1:
            return
        identity, strategy = self._get_identity(), self.trainer.strategy
        if strategy.reduce_boolean_decision(strategy.broadcast(identity) != identity, all=False):
            raise ValueError("every process must start from the same data, options and seed")
        if self.learner.device != self.device:
            self.learner.move_to_device(self.device)
        self.learner.distributed = DistributedContext(self.global_rank, self.trainer.world_size, self._all_reduce)

    def on_fit_end(self) -> None:
        self.learner.distributed = DistributedContext()

    def _all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.contiguous()
        torch.distributed.all_reduce(tensor)
        return tensor

    def training_step(self, batch: EncodedBatch, batch_index: int) -> None:
        self.learner.learn_batch(batch)
        self.optimizers().step()  # type: ignore[union-attr]  # a no-op; without it Lightning counts no steps
        if self.trainer.is_last_batch:  # here, so that every callback's end-of-epoch hook sees the finished epoch
            self.last_epoch = self.learner.end_epoch()
            self.log("lateness", float(self.last_epoch.lateness.min()), prog_bar=True, logger=False, batch_size=1)
            self.trainer.should_stop = self.learner.is_finished

    def get_extra_state(self) -> dict[str, Any]:
        """Part of the state dict, so checkpoints store it and spawned processes return it."""
        return {"learner": self.learner.get_state(), "identity": self._get_identity()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if changed := [name for name, value in self._get_identity().items() if state["identity"].get(name) != value]:
            raise ValueError(f"the checkpoint's run differs in {', '.join(changed)}: repeat that run's arguments")
        self.learner.load_state(state["learner"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "_extra_state" not in checkpoint.get("state_dict", {}):
            raise ValueError("not a training checkpoint of this release: resume takes checkpoints/last.ckpt")
        self.set_extra_state(checkpoint["state_dict"]["_extra_state"])

    def _get_identity(self) -> dict[str, Any]:
        """The values that must match for a run to resume. The keys are part of the checkpoint format."""
        learner = self.learner
        config = {name: value for name, value in serialise_config(learner.config).items() if name != "max_epochs"}
        levels = learner.sample.subset_levels.cpu().contiguous().numpy()
        return config | {"seed": learner.sample.seed, "data": [learner.sample.row_count, zlib.crc32(levels.data)]}

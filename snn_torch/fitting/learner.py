"""The steps of a fit under either rule. The plain loop and Lightning both call them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_torch.fitting.batches import Batches
from snn_torch.fitting.finalisation import Clusters
from snn_torch.io.progress import create_progress_bar
from snn_torch.model import Model
from snn_torch.nn.learning import EncodedBatch
from snn_torch.sampling.encoding import EncodedSample
from snn_torch.settings import FitConfig


class EpochSummary(NamedTuple):
    """The tensors have one value per restart: in steps, or under the published rule in time."""

    rate: float
    widths: Tensor
    lateness: Tensor
    neighbourhood_share: Tensor  # the fraction of the summed |phi| that went to neurons other than the winner


class DistributedContext(NamedTuple):
    """Processes that hold the same learner and split each batch."""

    rank: int = 0
    world_size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = Tensor.detach  # the sum over all processes

    def select_shard(self, batch: EncodedBatch) -> EncodedBatch:
        if self.world_size == 1:
            return batch
        return EncodedBatch(*(tensor.tensor_split(self.world_size)[self.rank] for tensor in batch))


class Learner(ABC):
    """Trains `n_init` restarts side by side, and keeps the one whose winners fire earliest.

    Every random draw follows from the seed and the epoch, so a run that resumes from `get_state` ends identically.
    """

    MAX_POOL_COUNT: ClassVar[int]  # restarts x neurons x features
    batches: Batches
    distributed = DistributedContext()

    def __init__(self, sample: EncodedSample, config: FitConfig) -> None:
        self.sample, self.config, self.device = sample, config, sample.levels.device
        self.epoch, self.converged = 0, False
        self.restart_count, _ = self.get_size(config, sample.row_count, sample.levels.shape[1])
        self._initialise_neurons(self._create_rng("start"))
        self._start_epoch()

    @torch.inference_mode()  # makes small operations faster
    def run_epochs(self, verbose: bool = False) -> None:
        epochs = iter(lambda: self.is_finished, True)
        for _ in create_progress_bar("learning", "epochs", epochs) if verbose else epochs:
            for batch in self.iterate_batches():
                self.learn_batch(batch)
            self.end_epoch()

    @property
    def is_finished(self) -> bool:
        return self.converged or self.epoch >= self.config.max_epochs

    def iterate_batches(self) -> Iterator[EncodedBatch]:
        if len(self.batches) == 1:
            return iter([self.batches.rows])
        return self.batches.iterate_shuffled(self._create_rng("order"))

    @abstractmethod
    def learn_batch(self, batch: EncodedBatch) -> None:
        """Each process presents its shard of `batch`."""

    @abstractmethod
    def end_epoch(self) -> EpochSummary: ...

    @abstractmethod
    def build_model(self) -> Model:
        """From the best restart so far. Learning can continue afterwards."""

    @classmethod
    @abstractmethod
    def get_size(cls, config: FitConfig, row_count: int, feature_count: int) -> tuple[int, int]:
        """The number of restarts, and the maximum number of neurons in each."""

    @classmethod
    def check_size(cls, config: FitConfig, row_count: int, feature_count: int) -> None:
        if row_count < 2:
            raise ValueError(f"clustering needs at least 2 rows; got {row_count} sample{'' if row_count == 1 else 's'}")
        if row_count < config.min_cluster_count:
            raise ValueError(f"cannot make {config.n_clusters} clusters from {row_count} rows")
        restart_count, neuron_count = cls.get_size(config, row_count, feature_count)
        neuron_count = max(neuron_count, 8)  # a table has at least 8 lanes
        if restart_count * neuron_count * feature_count > cls.MAX_POOL_COUNT:
            raise ValueError(
                f"{restart_count} restarts x {neuron_count} neurons x {feature_count} features is past the limit of "
                f"{cls.MAX_POOL_COUNT:,}: lower n_init, or reduce the features first"
            )

    def get_state(self) -> dict[str, Any]:
        """All that learning changes, between two epochs. The keys are part of the checkpoint format."""
        return {"epoch": self.epoch, "settled": self.converged, **self._get_tensors()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.epoch, self.converged = state["epoch"], state["settled"]
        self._load_tensors({name: state[name].to(self.device) for name in self._get_tensors()})
        self._start_epoch()

    def move_to_device(self, device: torch.device) -> None:
        """Between two epochs."""
        state = self.get_state()
        Learner.__init__(self, self.sample.to(device), self.config)
        self.load_state(state)

    @abstractmethod
    def _initialise_neurons(self, rng: np.random.Generator) -> None:
        """Create the rule, `batches` and the first weights."""

    @abstractmethod
    def _start_epoch(self) -> None: ...

    @abstractmethod
    def _get_tensors(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def _load_tensors(self, tensors: dict[str, Tensor]) -> None: ...

    def _assemble_model(self, clusters: Clusters) -> Model:
        return Model(*clusters, self.config, self.sample.feature_names, self.sample.seed, self.epoch)

    def _create_rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.sample.seed, self.epoch, *purpose.encode()])

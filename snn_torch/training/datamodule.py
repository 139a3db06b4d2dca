"""The learner's batches as a Lightning data module."""

from collections.abc import Iterator

from lightning.pytorch import LightningDataModule

from snn_torch.fitting import Learner
from snn_torch.nn.learning import EncodedBatch


class _BatchLoader:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __len__(self) -> int:
        return len(self.learner.batches)

    def __iter__(self) -> Iterator[EncodedBatch]:
        # A generator, so that the order is drawn when the epoch starts, after any checkpoint is restored.
        yield from self.learner.iterate_batches()


class ClusteringData(LightningDataModule):
    """Batches are slices of levels that are already on the device, so there is no DataLoader to collate them."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    def train_dataloader(self) -> _BatchLoader:
        return _BatchLoader(self.learner)

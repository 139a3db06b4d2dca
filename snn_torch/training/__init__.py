"""The Lightning loop around `snn_torch.fitting.Learner`."""

from snn_torch.training.callbacks import TensorBoardReport
from snn_torch.training.datamodule import ClusteringData
from snn_torch.training.module import ClusteringModule

__all__ = ["ClusteringData", "ClusteringModule", "TensorBoardReport"]

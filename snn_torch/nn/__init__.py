"""The network as torch modules. They hold state in buffers and need no gradients; the maths is in `functional`."""

from snn_torch.nn.encoder import PopulationEncoder
from snn_torch.nn.heads import CrispHead, FuzzyHead, PossibilisticHead
from snn_torch.nn.layer import LateralInhibition, SpikingLayer
from snn_torch.nn.learning import AveragingRule
from snn_torch.nn.network import SpikingNetwork
from snn_torch.nn.published import PublishedRule
from snn_torch.nn.synapse import MultipleSynapse
from snn_torch.nn.table import TableNetwork

__all__ = [
    "AveragingRule",
    "CrispHead",
    "FuzzyHead",
    "LateralInhibition",
    "MultipleSynapse",
    "PopulationEncoder",
    "PossibilisticHead",
    "PublishedRule",
    "SpikingLayer",
    "SpikingNetwork",
    "TableNetwork",
]

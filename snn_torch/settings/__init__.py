"""Validated options: the frozen records that users pass, and the configuration of a fit."""

from snn_torch.settings.config import MAX_AUTO_CLUSTERS, MAX_CLUSTERS, FitConfig
from snn_torch.settings.records import TABLE_CODING, Averaging, Coding, Head, Neighbourhood, Published, Synapses

__all__ = [
    "MAX_AUTO_CLUSTERS",
    "MAX_CLUSTERS",
    "TABLE_CODING",
    "Averaging",
    "Coding",
    "FitConfig",
    "Head",
    "Neighbourhood",
    "Published",
    "Synapses",
]

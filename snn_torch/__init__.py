"""A self-learning fuzzy spiking neural network that clusters tables and image pixels."""

from typing import TYPE_CHECKING, Any

from snn_torch.predictor import OutOfRangeWarning, SilentWarning
from snn_torch.segmentation import segment, segment_batch
from snn_torch.segmentation.results import BatchSegmentation, Segmentation
from snn_torch.settings import Averaging, Coding, Head, Neighbourhood, Published, Synapses
from snn_torch.settings.terms import Term

if TYPE_CHECKING:
    from snn_torch.estimator import SpikingClusterer

__all__ = [
    "Averaging",
    "BatchSegmentation",
    "Coding",
    "Head",
    "Neighbourhood",
    "OutOfRangeWarning",
    "Published",
    "Segmentation",
    "SilentWarning",
    "SpikingClusterer",
    "Synapses",
    "Term",
    "segment",
    "segment_batch",
]


def __getattr__(name: str) -> Any:
    """The estimator imports scikit-learn, which `segment` and `snn-cluster` do not need."""
    if name != "SpikingClusterer":
        raise AttributeError(f"module 'snn_torch' has no attribute {name!r}")
    from snn_torch.estimator import SpikingClusterer

    return SpikingClusterer


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

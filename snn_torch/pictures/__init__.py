"""Figures of a network, one call each. Each returns a matplotlib `Figure`, and saves it if given a `path`."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError('pictures need matplotlib: run `pip install ".[plot]"` in a clone', name="matplotlib")

from snn_torch.pictures.components import learning_window, receptive_fields, responses, weight_maps
from snn_torch.pictures.signals import circuit_signals, membrane_potentials, spike_raster

__all__ = [
    "circuit_signals",
    "learning_window",
    "membrane_potentials",
    "receptive_fields",
    "responses",
    "spike_raster",
    "weight_maps",
]

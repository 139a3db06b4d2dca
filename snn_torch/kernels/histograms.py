"""The learnt state of the averaging rule's neurons."""

from typing import NamedTuple

from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.shapes import LEVELS, LevelHistograms


class NeuronHistograms(NamedTuple):
    """Weights and thresholds are linear in these."""

    histograms: LevelHistograms  # the phi-weighted fraction of a neuron's patterns at each level
    mass: Float[Tensor, "neurons"]  # the number of patterns that a histogram represents

    def select_neurons(self, indices: Int64[Tensor, "selected"]) -> "NeuronHistograms":
        return NeuronHistograms(self.histograms.index_select(0, indices), self.mass.index_select(0, indices))

    def expand_levels(self) -> "NeuronHistograms":
        """Histograms of `LEVELS` levels, in which each coarse level's value lies at its centre."""
        *shape, level_count = self.histograms.shape
        if level_count == LEVELS:
            return self
        expanded = self.histograms.new_zeros(*shape, LEVELS)
        expanded[..., select_level_centres(level_count)] = self.histograms
        return NeuronHistograms(expanded, self.mass)


def select_level_centres(level_count: int) -> slice:
    """The centres of `level_count` coarse levels, among the `LEVELS`."""
    width = LEVELS // level_count
    return slice(width // 2, None, width)

"""The output layer: squared distances, read off the firing times, to memberships."""

import torch
from torch import Tensor, nn

from snn_torch.functional import membership
from snn_torch.functional.firing import find_first_spike
from snn_torch.kernels.interface import MembershipParameters
from snn_torch.settings import Head
from snn_torch.shapes import Labels, PerNeuron


class CrispHead(nn.Module):
    def forward(self, distance: PerNeuron) -> PerNeuron:
        return membership.crisp(distance)


class FuzzyHead(nn.Module):
    """Memberships that sum to 1, as in fuzzy c-means."""

    def __init__(self, fuzzifier: float = 2.0) -> None:
        super().__init__()
        self.fuzzifier = Head("fuzzy", fuzzifier).fuzzifier

    def forward(self, distance: PerNeuron) -> PerNeuron:
        return membership.fuzzy(distance, self.fuzzifier)

    def extra_repr(self) -> str:
        return f"fuzzifier={self.fuzzifier}"


class PossibilisticHead(nn.Module):
    """How typical a row is of each cluster. `spread` is lambda: the distance at which that is 0.5.

    A row whose every membership is below `reject` gets no label.
    """

    spread: Tensor

    def __init__(self, spread: Tensor, fuzzifier: float = 2.0, reject: float = 0.0) -> None:
        super().__init__()
        settings = Head("possibilistic", fuzzifier, reject)
        self.fuzzifier, self.reject = settings.fuzzifier, settings.reject
        self.register_buffer("spread", spread.float())

    def forward(self, distance: PerNeuron) -> PerNeuron:
        return membership.possibilistic(distance, self.spread.to(distance.dtype), self.fuzzifier)

    def extra_repr(self) -> str:
        return f"clusters={len(self.spread)}, fuzzifier={self.fuzzifier}, reject={self.reject}"


def create_head(settings: Head, spread_sums: Tensor) -> nn.Module:
    if settings.kind == "possibilistic":
        distances, weights = spread_sums
        return PossibilisticHead(torch.where(weights > 0, distances / weights, 0), settings.fuzzifier, settings.reject)
    return FuzzyHead(settings.fuzzifier) if settings.kind == "fuzzy" else CrispHead()


def get_membership_parameters(head: nn.Module) -> MembershipParameters | None:
    """None for a head that the kernels do not implement."""
    if type(head) is FuzzyHead or type(head) is PossibilisticHead:
        return MembershipParameters(head.fuzzifier, getattr(head, "spread", None))
    return None


def can_reject(head: nn.Module) -> bool:
    return isinstance(head, PossibilisticHead) and head.reject > 0


def assign_labels(head: nn.Module, distance: PerNeuron) -> Labels:
    """The first cluster to fire, or -1 for a row that the head rejects."""
    winners = find_first_spike(distance)
    return torch.where(head(distance).amax(1) < head.reject, -1, winners) if can_reject(head) else winners

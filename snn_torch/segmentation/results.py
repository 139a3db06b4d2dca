"""The results of `segment` and `segment_batch`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from snn_torch.model import Model
from snn_torch.predictor import Predictor

if TYPE_CHECKING:
    from snn_torch.estimator import SpikingClusterer


class FittedModel:
    """A model, its predictor and its estimator. Each takes milliseconds to build, so that waits for its first use."""

    def __init__(self, build_model: Callable[[], Model], options: dict[str, Any]) -> None:
        self._build_model, self.options = build_model, options

    @classmethod
    def from_estimator(cls, estimator: "SpikingClusterer") -> "FittedModel":
        predictor = estimator.get_predictor()
        self = cls(partial(getattr, predictor, "model"), {})
        self.predictor, self.estimator = predictor, estimator
        return self

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self._build_model(), self.options.get("device", "auto"))

    @cached_property
    def estimator(self) -> "SpikingClusterer":
        from snn_torch.estimator import SpikingClusterer  # scikit-learn is slow to import

        return SpikingClusterer(**self.options).set_predictor(self.predictor)


@dataclass
class Segmentation:
    """`labels` has the image's shape without its bands, and -1 where a pixel is masked, has no data or is rejected."""

    labels: Any
    _compute_memberships: Callable[[], Any] = field(repr=False)
    _get_model: Callable[[], "SpikingClusterer"] = field(repr=False)

    @cached_property
    def model(self) -> "SpikingClusterer":
        """The model that was given, or else the fitted one. Reading it imports scikit-learn."""
        return self._get_model()

    @cached_property
    def memberships(self) -> Any:
        """[*labels.shape, clusters], and 0 where a pixel is masked. Computed from the image when first read."""
        return self._compute_memberships()


class BatchSegmentation:
    """The results of `segment_batch`: stacked for an array or a tensor, and lists for a list of images."""

    def __init__(
        self, labels: Any, get_result: Callable[[int], Segmentation], fitted_models: dict[int, FittedModel]
    ) -> None:
        self.labels, self.get_result, self.fitted_models = labels, get_result, fitted_models

    @cached_property
    def models(self) -> list["SpikingClusterer"]:
        """One per image. With `joint` or a given model, they are the same object."""
        return [self.get_result(index).model for index in range(len(self.labels))]

    @cached_property
    def memberships(self) -> Any:
        """Computed when first read. In a stack, a cluster that an image lacks has membership 0."""
        maps = [self.get_result(index)._compute_memberships() for index in range(len(self.labels))]
        if isinstance(self.labels, list):
            return maps
        cluster_count = max(values.shape[-1] for values in maps)
        return stack_results([_pad_clusters(values, cluster_count) for values in maps])


def stack_results(results: Sequence[Any]) -> Any:
    return torch.stack([*results]) if isinstance(results[0], Tensor) else np.stack(results)


def _pad_clusters(memberships: Any, cluster_count: int) -> Any:
    if not (padding := cluster_count - memberships.shape[-1]):
        return memberships
    if isinstance(memberships, Tensor):
        return torch.nn.functional.pad(memberships, (0, padding))
    return np.pad(memberships, [(0, 0)] * (memberships.ndim - 1) + [(0, padding)])

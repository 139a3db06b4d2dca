"""Clusters in words: the terms that a cluster's centre belongs to, in the features that distinguish it most."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.functional.ranges import compute_positions
from snn_torch.model import Model
from snn_torch.shapes import LEVELS

_DEFAULT_TERMS = ("low", "medium", "high")  # the thirds of a range


def describe_clusters(model: Model, names: Sequence[str], max_feature_count: int = 3) -> list[str]:
    encoder, centres = model.network.encoder, model.centres
    positions = _stretch_positions(compute_positions(centres, encoder.ranges) / (LEVELS - 1))
    term_indices, term_names = (3 * positions).long().clamp(max=2), dict(enumerate(encoder.term_names))
    if encoder.terms:
        has_terms = torch.tensor([bool(terms) for terms in term_names.values()])
        term_indices = torch.where(has_terms, encoder.activations(centres).argmax(2), term_indices)
    active_features, phrases = (encoder.ranges.slopes[:, 0] > 0).nonzero()[:, 0], []
    categorical = list(model.config.categories)
    for position, terms in zip(positions, term_indices, strict=True):
        # A feature distinguishes two clusters by their distance, but hardly if both get the same term.
        distances = (positions - position).abs()
        distances[:, categorical] = (term_indices != terms)[:, categorical].double()
        contrast = distances * torch.where(term_indices != terms, 1, 0.01)
        features = active_features[_select_features(contrast[:, active_features], max_feature_count)].sort().values
        clauses = [f"{names[i]} is {(term_names.get(i) or _DEFAULT_TERMS)[int(terms[i])]}" for i in features.tolist()]
        phrases.append(" and ".join(clauses) or "every feature is constant")
    positions[:, categorical] = 0  # a code is not a value to print
    if len(categorical) == model.feature_count:
        return phrases
    return [_disambiguate_phrase(phrases, index, centres, positions, names) for index in range(len(phrases))]


def describe_fit(model: Model, names: Sequence[str]) -> str:
    """What an automatic fit has chosen, such as "elliptical clusters; ignored as irrelevant: sex"."""
    ignored = ", ".join(names[index] for index in model.ignored_features)
    return f"{model.shape} clusters" + (f"; ignored as irrelevant: {ignored}" if ignored else "")


def _stretch_positions(positions: Float[Tensor, "clusters features"]) -> Float[Tensor, "clusters features"]:
    """Where a long tail crowds the centres at one end of a range, spread them by their ratios of distance to it."""
    is_high = positions.mean(0) > 0.5
    distances = torch.where(is_high, 1 - positions, positions).clamp(min=1e-4)
    nearest, farthest = distances.aminmax(dim=0)
    is_crowded = (farthest < 2 / 3) & (distances.median(0).values < 1 / 3) & (farthest > 2 * nearest)
    stretched = (distances / nearest).log() / (farthest / nearest).log()
    return torch.where(is_crowded, torch.where(is_high, 1 - stretched, stretched), positions)


def _disambiguate_phrase(
    phrases: list[str], index: int, centres: Tensor, positions: Tensor, names: Sequence[str]
) -> str:
    """Clusters that share a phrase also get their value of the feature in which they differ most."""
    duplicates = [cluster for cluster, phrase in enumerate(phrases) if phrase == phrases[index]]
    if len(duplicates) == 1:
        return phrases[index]
    feature = int(positions[duplicates].var(0).argmax())
    return f"{phrases[index]} ({names[feature]} about {float(centres[index, feature]):.4g})"


def _select_features(contrast: Float[Tensor, "clusters features"], max_count: int) -> Int64[Tensor, "selected"]:
    """Greedily add the feature that best separates the clusters that are least separated so far."""
    selected, separation = torch.empty(0, dtype=torch.int64), contrast.new_zeros(len(contrast), 1)
    for _ in range(min(max_count, contrast.shape[1])):
        best = (separation + contrast).sqrt().sum(0).index_fill(0, selected, -1).argmax(0, keepdim=True)
        selected, separation = torch.cat([selected, best]), separation + contrast[:, best]
    return selected

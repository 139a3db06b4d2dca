"""Merges, names and recolours the clusters of a fitted model. Each function returns a new model."""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from numbers import Integral

import numpy as np
import torch
from jaxtyping import Float, Int64
from torch import Tensor

from snn_torch.io.plots import Picture, compute_cluster_colours
from snn_torch.model import ClusterSums, Model
from snn_torch.nn import SpikingNetwork
from snn_torch.nn.heads import create_head

_MAX_NAME_LENGTH = 200


def get_cluster_names(model: Model) -> list[str] | None:
    """None if no cluster has a name. A cluster without one gets an empty string."""
    names = _get_legend_values(model, "names")
    return names if any(names) else None


def get_cluster_colours(model: Model, white: float | None) -> Picture:
    """RGB for each cluster number from 0: the legend's colour, or else the default."""
    colours = compute_cluster_colours(model.centres.numpy(), white)
    for number, colour in enumerate(_get_legend_values(model, "colours"), 1):
        if colour:
            colours[number] = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)
    return colours


def name_clusters(model: Model, names: Mapping[int, str]) -> Model:
    """An empty string removes a name."""
    for name in names.values():
        if not isinstance(name, str) or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
            raise ValueError(f"a name must be one line of up to {_MAX_NAME_LENGTH} characters; got {name!r:.80}")
    return _update_legend(model, "names", names)


def recolour_clusters(model: Model, colours: Mapping[int, str]) -> Model:
    """Colours are CSS names, or of the form #rrggbb."""
    return _update_legend(model, "colours", {cluster: _parse_colour(colour) for cluster, colour in colours.items()})


def compute_merged_labels(cluster_count: int, groups: Iterable[Iterable[int]]) -> Int64[Tensor, "clusters"]:
    """Each cluster's label after a merge. Clusters keep their order, and a group counts as its lowest member."""
    lowest_members, seen = torch.arange(cluster_count), set[int]()
    for group in groups:
        if not isinstance(group, Iterable):
            raise ValueError(f"groups must be lists of clusters, such as [[0, 2], [3, 4]]; got the group {group!r}")
        members = [_check_cluster(cluster, cluster_count) for cluster in group]
        if repeated := seen.intersection(members):
            raise ValueError(f"cluster {min(repeated)} is in more than one group")
        seen.update(members)
        lowest_members[members] = min(members, default=0)
    return lowest_members.unique(return_inverse=True)[1]


def merge_clusters(model: Model, groups: Iterable[Iterable[int]]) -> Model:
    """Each group becomes one assembly of all its neurons, with the first name and colour among its members."""
    labels = compute_merged_labels(model.cluster_count, groups)
    members = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    if len(members) == model.cluster_count:
        return model
    if model.config.is_published:
        raise ValueError('clusters of learning="published" cannot be merged, because its neurons may stay silent')
    network = deepcopy(model.network)
    network.assemblies, order = (labels if network.assemblies is None else labels[network.assemblies]).sort(stable=True)
    network.layer.synapse.weights = network.layer.synapse.weights[order]
    network.layer.thresholds = network.layer.thresholds[order]
    sums = ClusterSums(*(torch.stack([tensor[group].sum(0) for group in members]) for tensor in model.sums))
    network.head = create_head(model.config.head, sums.spread_sums.T)
    legend = {}
    for key in ("names", "colours"):
        values = _get_legend_values(model, key)
        legend[key] = [next(filter(None, (values[cluster] for cluster in group)), "") for group in members]
    return model._replace(
        network=network,
        centres=_merge_centres(model, network, members),
        neurons=model.neurons and model.neurons.select_neurons(order),
        sums=sums,
        count_scores=None,
        legend=legend,
    )


def _merge_centres(model: Model, network: SpikingNetwork, members: list[Tensor]) -> Float[Tensor, "merged features"]:
    """A group's mean; or if that lies in another cluster of the merged `network`, its largest member's centre."""
    centres = []
    for label, group in enumerate(members):
        row_counts = model.sums.row_counts[group]
        centre = model.centres[group[row_counts.argmax()]]
        if len(group) > 1:
            mean = (model.sums.value_sums[group].sum(0) / row_counts.sum()).to(centre.dtype)
            categorical = list(model.config.categories)
            mean[categorical] = centre[categorical]
            centre = mean if network.winners(mean[None]) == label else centre
        centres.append(centre)
    return torch.stack(centres)


def _get_legend_values(model: Model, key: str) -> list[str]:
    """A legend is {"names": [...], "colours": [...]}, with a string for each cluster that is empty if it is unset."""
    values = (model.legend or {}).get(key, [""] * model.cluster_count)
    pattern = "(#[0-9a-f]{6})?" if key == "colours" else ".*"
    is_valid = isinstance(values, list) and all(
        isinstance(item, str) and re.fullmatch(pattern, item) for item in values
    )
    if not is_valid or len(values) != model.cluster_count:
        raise ValueError(f"the model's legend is damaged: expected {model.cluster_count} {key}")
    return list(values)


def _update_legend(model: Model, key: str, updates: Mapping[int, str]) -> Model:
    values = _get_legend_values(model, key)
    for cluster, value in updates.items():
        values[_check_cluster(cluster, model.cluster_count)] = str(value)
    return model._replace(legend=(model.legend or {}) | {key: values})


def _check_cluster(cluster: object, cluster_count: int) -> int:
    if isinstance(cluster, bool) or not isinstance(cluster, Integral) or not 0 <= int(cluster) < cluster_count:
        raise ValueError(f"a cluster must be an integer from 0 to {cluster_count - 1}; got {cluster!r}")
    return int(cluster)


def _parse_colour(colour: str) -> str:
    from PIL import ImageColor

    try:
        return f"#{bytes(ImageColor.getrgb(colour)[:3]).hex()}"
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f'a colour must be a CSS name or, in quotes, "#rrggbb"; got {colour!r:.80}') from None

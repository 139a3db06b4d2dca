"""A fitted model, and its file. The file holds only tensors and plain values, so loading it runs no code."""

import io
import json
import math
import zipfile
from copy import deepcopy
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from snn_torch.functional.ranges import Scale
from snn_torch.functional.table import LookupTable
from snn_torch.io.atomic import open_atomically
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn import MultipleSynapse, PopulationEncoder, SpikingLayer, SpikingNetwork
from snn_torch.nn.heads import create_head
from snn_torch.nn.network import TunedNeuron
from snn_torch.nn.spaces import SPACES, EllipticalSpace, LabSpace, LinearSpace
from snn_torch.nn.spatial_context import Context
from snn_torch.settings import FitConfig
from snn_torch.settings.config import RECORD_TYPES, build_record
from snn_torch.settings.terms import parse_variables, serialise_variables

FORMAT_VERSION = 4
# The keys of a file's "plan", apart from "terms". Each is also a parameter of `SpikingClusterer`.
_PLAN_KEYS = (
    *("n_clusters", "learning", "neighbourhood", "head", "encoder", "synapses", "scale", "sample", "batch_size"),
    *("n_init", "max_epochs", "tol", "binding", "colour"),
)
_CONTEXT_KEYS = "reach", "contrast", "lateness", "max_delay"


class ClusterSums(NamedTuple):
    """Sums over each cluster's rows. They add across batches."""

    row_counts: Float[Tensor, "clusters"]
    value_sums: Float[Tensor, "clusters features"]
    spread_sums: Float[Tensor, "clusters 2"]  # nonzero only for a possibilistic head

    def add_sums(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(*map(torch.add, self, other))


class Model(NamedTuple):
    """Everything that labelling and further learning need. Nothing modifies a model, nor its tensors."""

    network: SpikingNetwork
    centres: Float[Tensor, "clusters features"]
    neurons: NeuronHistograms | None  # None for elliptical clusters and the published rule
    sums: ClusterSums
    config: FitConfig
    feature_names: list[str] | None
    seed: int
    epoch_count: int
    context: Context | None = None
    count_scores: dict[int, float] | None = None  # with n_clusters="auto"
    legend: dict[str, Any] | None = None  # plain values that describe the clusters, stored as they are

    @property
    def shape(self) -> str:
        """The clusters' shape: "round", "elliptical" or "bound"."""
        if self.network.assemblies is not None:
            return "bound"
        return "elliptical" if isinstance(self.network.encoder.space, EllipticalSpace) else "round"

    @property
    def ignored_features(self) -> list[int]:
        """The features that vary, but that the fit found irrelevant."""
        knots, slopes = self.network.encoder.ranges
        return ((slopes[:, 0] == 0) & (knots[:, 0] < knots[:, -1])).nonzero()[:, 0].tolist()

    @property
    def cluster_count(self) -> int:
        return self.centres.shape[0]

    @property
    def feature_count(self) -> int:
        return self.centres.shape[1]

    @property
    def white(self) -> float | None:
        """The value of white, if the model was fitted on RGB photos."""
        encoder = self.network.encoder
        if isinstance(encoder.space, LabSpace):
            return float(encoder.space.white)
        knots = encoder.knots
        is_raw_rgb = self.feature_count == 3 and self.config.scale == "shared" and encoder.space is None
        return 255 if is_raw_rgb and knots.max() > 1 and knots.equal(knots.round().clamp(0, 255)) else None

    def to(self, device: torch.device | str) -> "Model":
        """Unlike a module's `to`, this does not move the original."""
        if self.centres.device == torch.device(device):
            return self
        return self._replace(
            network=deepcopy(self.network).to(device),
            centres=self.centres.to(device),
            neurons=self.neurons and NeuronHistograms(*(tensor.to(device) for tensor in self.neurons)),
            sums=ClusterSums(*(tensor.to(device) for tensor in self.sums)),
        )


def convert_to_unit_white(model: Model) -> Model:
    """A Lab model of 8-bit photos as the same model of photos from 0 to 1."""
    network = deepcopy(model.network)
    knots, slopes = network.encoder.ranges
    network.encoder.space = LabSpace(knots / 255, slopes * 255, knots.new_tensor(1))
    sums = model.sums._replace(value_sums=model.sums.value_sums / 255)
    return model._replace(network=network, centres=model.centres / 255, sums=sums)


def save_model(model: Model, path: Path) -> None:
    """Keys are literals, so that renaming a field cannot change the format."""
    config, neurons, sums, context = model.config, model.neurons, model.sums, model.context
    content = {
        "format_version": FORMAT_VERSION,
        "plan": serialise_config(config),
        "options": _convert_to_builtins({"feature_range": config.feature_range, "random_state": config.random_state}),
        "feature_names": _convert_to_builtins(model.feature_names),
        "seed": model.seed,
        "epochs": model.epoch_count,
        "network": model.network.state_dict(),
        "centres": model.centres,
        "memory": neurons and {"trace": neurons.histograms, "mass": neurons.mass},
        "sums": {"sizes": sums.row_counts, "values": sums.value_sums, "spread": sums.spread_sums},
        "context": context and dict(zip(_CONTEXT_KEYS, context, strict=True)),
        "count_scores": model.count_scores,
        "legend": model.legend,
    }
    torch.save(content, buffer := io.BytesIO())  # through memory, so that a full disk raises a plain OSError
    with open_atomically(path) as file:
        file.write(buffer.getbuffer())


def load_model(path: Path) -> Model:
    content = read_torch_file(path, "model")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{path}: the model has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade"
        )
    try:
        return _parse_model(_migrate_content(content))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: damaged, or not an snn_torch model") from error


def serialise_config(config: FitConfig) -> dict[str, Any]:
    """Every setting in full, so that a later change of a default does not affect a saved model."""
    plan = _convert_to_builtins({key: getattr(config, key) for key in _PLAN_KEYS})
    return {**plan, "terms": serialise_variables(config.terms)}


def read_torch_file(path: Path, kind: str) -> dict[str, Any]:
    """A file that `torch.save` wrote, on the CPU."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is not None:  # torch does not verify the checksums
                raise ValueError("bad checksum")
            file.seek(0)
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged archive or pickle can raise nearly any exception
            raise ValueError(f"{path}: damaged, or not an snn_torch {kind}") from error


def _convert_to_builtins(value: Any) -> Any:
    """Records, arrays and NumPy scalars as the dicts, lists and numbers that `weights_only=True` accepts."""
    return json.loads(
        json.dumps(value, default=lambda item: asdict(item) if is_dataclass(type(item)) else item.tolist())
    )


def _migrate_content(content: dict[str, Any]) -> dict[str, Any]:
    if content["format_version"] < 2:  # before terms; its rule, which has no "kind", is the averaging rule
        content["plan"]["terms"] = None
    if content["format_version"] < 3:  # before binding, colour spaces, context and automatic counts
        content["plan"] |= {"binding": False, "colour": "none"}
        content["plan"]["head"]["reject"] = 0.0
        content |= {"context": None, "count_scores": None}
    if content["format_version"] < 4:  # before binding="auto", linear spaces, legends, and the limit on spatial delays
        content["legend"] = None
        if content["context"]:
            content["context"]["max_delay"] = math.inf
    return content


def _parse_model(content: dict[str, Any]) -> Model:
    plan, memory, context = content["plan"], content["memory"], content["context"]
    options = {key: build_record(key, plan[key]) if key in RECORD_TYPES else plan[key] for key in _PLAN_KEYS}
    config = FitConfig(**options, **content["options"], terms=parse_variables(dict(plan["terms"] or ())))
    sums = ClusterSums(content["sums"]["sizes"], content["sums"]["values"], content["sums"]["spread"])
    return Model(
        network=_build_network(content["network"], config, sums, has_histograms=memory is not None),
        centres=content["centres"],
        neurons=memory and NeuronHistograms(memory["trace"], memory["mass"]),
        sums=sums,
        config=config,
        feature_names=content["feature_names"],
        seed=content["seed"],
        epoch_count=content["epochs"],
        context=context and Context(*(context[key] for key in _CONTEXT_KEYS)),
        count_scores=content["count_scores"],
        legend=content["legend"],
    )


def _build_network(state: dict[str, Any], config: FitConfig, sums: ClusterSums, has_histograms: bool) -> SpikingNetwork:
    space_state = {name.removeprefix("encoder.space."): value for name, value in state.items() if ".space." in name}
    table_space_type = LinearSpace if has_histograms else EllipticalSpace
    space = SPACES.get(config.colour, table_space_type)(**space_state) if space_state else None
    scale = Scale(state["encoder.knots"], state["encoder.slopes"])
    network = SpikingNetwork(
        PopulationEncoder(scale, config.encoder, config.terms, space),
        SpikingLayer(MultipleSynapse(state["layer.synapse.weights"], config.synapses), state["layer.thresholds"]),
        None if config.is_published else TunedNeuron(LookupTable(state["tuned.margins"], 0), state["tuned.curvature"]),
        create_head(config.head, sums.spread_sums.T),
        state.get("assemblies"),
    )
    network.load_state_dict(state)
    return network

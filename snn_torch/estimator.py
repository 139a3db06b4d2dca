"""The scikit-learn API."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from snn_torch import editing
from snn_torch.explanation import describe_clusters
from snn_torch.fitting import Learner, create_learner, finalise_model, holds_pixels, update_model
from snn_torch.fitting.table_samples import complete_batch, complete_sample, is_sample_incomplete, scale_row_counts
from snn_torch.kernels.dispatch import choose_device
from snn_torch.model import Model, load_model, save_model
from snn_torch.nn import SpikingNetwork
from snn_torch.nn.nir_export import DEFAULT_TIME_STEP, export_nir
from snn_torch.predictor import Predictor
from snn_torch.sampling.arrays import check_finite, convert_like, convert_to_patterns, convert_weights, get_column_names
from snn_torch.sampling.categorical import encode_columns, find_categories
from snn_torch.sampling.dask_arrays import check_dask_rows, is_dask_array, map_rows, sample_chunks
from snn_torch.sampling.sampler import Sample
from snn_torch.settings import TABLE_CODING, Averaging, Coding, FitConfig, Head, Neighbourhood, Published, Synapses
from snn_torch.settings.checks import check_count
from snn_torch.settings.config import RECORD_TYPES, build_record, draw_seed, parse_record
from snn_torch.settings.terms import add_categories, index_variables
from snn_torch.shapes import Patterns


class _FitInput(NamedTuple):
    rows: Patterns | None  # all of them, unless X is a Dask array
    sample: Sample
    row_weight: float  # that each row of `sample` represents
    config: FitConfig


class SpikingClusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Clusters rows with a self-learning spiking network: a row's label is the first neuron to fire.

    X is an unscaled array, tensor or DataFrame of [rows, features]. A tensor in gives a tensor out, on its device.
    A row with missing values is clustered by the values that it has.

    Parameters
    ----------
    n_clusters : a number, or "auto" to choose from 1 to 64. Data with fewer distinct rows gets fewer, and a warning.
    learning : "averaging" or "published"; or an `Averaging` or a `Published` with the rate and the window.
    neighbourhood : "gaussian", "paraboloid", "mexican_hat" or "winner"; or a `Neighbourhood` with its width.
    head : "fuzzy", "possibilistic" or "crisp"; or a `Head` with its fuzzifier, and the typicality to `reject` below.
    binding : "auto" chooses round, elliptical or bound clusters for a table; True binds many hidden neurons into
        clusters of any shape; False gives each cluster one neuron on the raw features, as 8-bit pixels always get.
    colour : "none"; "lab" for red, green and blue; or "spectral" for the principal components of many bands.
    encoder, synapses : a `Coding` and a `Synapses`, or None for their defaults. Unless `binding` is False, the
        default `Coding` of a table has narrow_width=0.8.
    terms : linguistic variables, as {column name or index: {term's name: `Term`}} or the path of a YAML file.
    categorical : the names or indices of categorical columns, besides those with pandas' categorical type.
    scale : "feature" learns a range for each feature, and "shared" one for all.
    feature_range : (low, high), to give the ranges instead of learning them.
    sample : how many rows to learn from: "auto", "all" or a number.
    batch_size : rows in one update. None takes up to 262,144; under the published rule, a quarter of the rows.
    init : centres to start from, as [n_clusters, features]. The clusters are then round, and keep that order.
    n_init : restarts. "auto" is 8 for up to 32,768 values, and 4 for more; under the published rule, 1.
    max_epochs, tol : learning stops after `max_epochs`, or once the mean lateness changes by less than `tol` of itself;
        under the published rule, once no weight moves by more than `tol` of its range.
    device : "cpu", "cuda", "cuda:N", or "auto": the GPU that holds X, or one that is faster including its start-up.
    random_state : a seed, a `RandomState` or None.
    verbose : show a progress bar during a long fit.

    Attributes
    ----------
    labels_ : the label of each row of the last X that was learnt from.
    cluster_centers_ : [n_clusters_, features] in the input's units, which `fit` orders from low to high.
    categories_ : the categories of each categorical column, by its index. A centre holds an index into that list.
    cluster_shape_ : "round", "elliptical" or "bound".
    ignored_features_ : the indices of the columns that were found irrelevant.
    n_clusters_, n_iter_ : the clusters found, and the epochs run.
    count_scores_ : with n_clusters="auto", the score of each count; otherwise None.
    network_ : the `snn_torch.nn.SpikingNetwork`, on the CPU.
    """

    _edited_network: SpikingNetwork | None

    def __init__(
        self,
        n_clusters: int | str = 8,
        *,
        learning: str | Averaging | Published = "averaging",
        neighbourhood: str | Neighbourhood = "gaussian",
        head: str | Head = "fuzzy",
        binding: bool | str = "auto",
        colour: str = "none",
        encoder: Coding | None = None,
        synapses: Synapses | None = None,
        terms: Any = None,
        categorical: Sequence[str | int] | None = None,
        scale: str = "feature",
        feature_range: Any = None,
        sample: int | str = "auto",
        batch_size: int | None = None,
        init: Any = None,
        n_init: int | str = "auto",
        max_epochs: int = 50,
        tol: float = 1e-3,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.learning = learning
        self.neighbourhood = neighbourhood
        self.head = head
        self.binding = binding
        self.colour = colour
        self.encoder = encoder
        self.synapses = synapses
        self.terms = terms
        self.categorical = categorical
        self.scale = scale
        self.feature_range = feature_range
        self.sample = sample
        self.batch_size = batch_size
        self.init = init
        self.n_init = n_init
        self.max_epochs = max_epochs
        self.tol = tol
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Rows are drawn for learning in proportion to `sample_weight`."""
        return self._fit_model(X, sample_weight, is_stream=False)

    def fit_predict(self, X: Any, y: None = None, sample_weight: Any = None) -> Any:
        return self.fit(X, sample_weight=sample_weight).labels_

    def partial_fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """The first call is a fit. Later calls move the neurons towards their rows, and keep the clusters' numbers.

        With binding="auto", the first call makes round clusters, because its rows may not represent the later ones.
        """
        if not self.__sklearn_is_fitted__():
            return self._fit_model(X, sample_weight, is_stream=True)
        model = self._get_edited_model()
        x = self.get_predictor().encode_data(X)
        self.get_predictor().check_feature_count(x.shape[1])
        is_incomplete = check_finite(x, model.feature_names or get_column_names(X), allow_nan=True)
        weights = convert_weights(sample_weight, len(x))
        rows, row_weight = complete_batch(model, x, weights) if is_incomplete or weights is not None else (x, 1.0)
        if len(rows):
            model = update_model(scale_row_counts(model, 1 / row_weight), rows, choose_device(self.device, x.device))
            model = scale_row_counts(model, row_weight)
        self.set_predictor(predictor := Predictor(model, self.device))
        predictor.check_rows(x)  # after the ranges have grown
        self.labels_ = convert_like(predictor.predict_labels(x), X)
        return self

    def learner(self, X: Any) -> Learner:
        """The start of a fit, for another loop to train. Pass it to `adopt` afterwards."""
        _, sample, _, config = self._prepare_fit(X, None)
        return create_learner(sample, config, self.device, self._convert_initial_centres())

    def adopt(self, learner: Learner) -> Self:
        """Take the learner's best network as the fitted model."""
        return self.set_predictor(Predictor(finalise_model(learner), self.device))

    def predict(self, X: Any) -> Any:
        """The first cluster to fire for each row, as int32; -1 if none fires, or the head rejects the row."""
        is_host_array = type(X) is np.ndarray and self.device in ("auto", "cpu") and hasattr(self, "_predictor")
        if is_host_array and (labels := self._predictor.predict_small_array(X)) is not None:
            return labels
        return self._apply_method(Predictor.predict_labels, X, np.int32, per_cluster=False)

    def transform(self, X: Any) -> Any:
        """Firing times as [rows, n_clusters_], with lateral inhibition off; inf where silent."""
        return self._apply_method(Predictor.compute_firing_times, X, np.float64)

    def memberships(self, X: Any) -> Any:
        """The head's output as [rows, n_clusters_]."""
        return self._apply_method(Predictor.compute_memberships, X, np.float32)

    def score(self, X: Any, y: None = None) -> float:
        """How clearly the first cluster wins, from 0 to 1: the mean of 1 - its distance / the runner-up's.

        A distance is the square root of a lateness. Larger is better, as model selection expects. One cluster scores 0.
        """
        return float(self._apply_method(_compute_row_scores, X, np.float64, per_cluster=False).mean())

    def set_params(self, **params: Any) -> Self:
        """Also takes a record's fields, such as `encoder__narrow_width` or `head__fuzzifier`."""
        fields_by_record: dict[str, dict[str, Any]] = {}
        for key in list(params):
            name, _, field = key.partition("__")
            if field and name in RECORD_TYPES:
                fields_by_record.setdefault(name, {})[field] = params.pop(key)
        super().set_params(**params)
        for name, values in fields_by_record.items():
            has_table_coding = name == "encoder" and self.encoder is None and self.create_config().adapts_to_table
            record = TABLE_CODING if has_table_coding else parse_record(name, getattr(self, name))
            setattr(self, name, build_record(name, asdict(record) | values))
        return self

    def explain(self, names: Sequence[str] | None = None, most: int = 3) -> list[str]:
        """A phrase for each cluster, such as "length is long and width is high", from at most `most` features.

        `names` defaults to the columns that were learnt from, or else to "feature 0" and so on.
        """
        model = self.get_predictor().model
        check_count("most", most)
        if names is None:
            names = model.feature_names or [f"feature {index}" for index in range(model.feature_count)]
        if isinstance(names, str) or len(names) != model.feature_count:
            raise ValueError(f"names must list the model's {model.feature_count} features; got {names!r}")
        return describe_clusters(model, list(names), most)

    def merge_clusters(self, groups: Sequence[Iterable[int]]) -> Self:
        """Make each group of labels one cluster. Clusters keep their order; `labels_` is removed."""
        model = editing.merge_clusters(self._get_edited_model(), groups)
        self.__dict__.pop("labels_", None)
        return self.set_predictor(Predictor(model, self.device))

    def name_clusters(self, names: Mapping[int, str]) -> Self:
        """Set `cluster_names_` by label. A saved model keeps them, and the commands show them."""
        return self.set_predictor(Predictor(editing.name_clusters(self._get_edited_model(), names), self.device))

    def recolour_clusters(self, colours: Mapping[int, str]) -> Self:
        """Set the commands' colours by label, as CSS names or "#rrggbb"."""
        return self.set_predictor(Predictor(editing.recolour_clusters(self._get_edited_model(), colours), self.device))

    @property
    def cluster_names_(self) -> list[str] | None:
        return editing.get_cluster_names(self.get_predictor().model)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(self._get_edited_model(), Path(path))

    def export_nir(
        self, path: str | os.PathLike[str], time_step: float = DEFAULT_TIME_STEP, gain: float | None = None
    ) -> None:
        """Write the spiking layer as a NIR graph for a simulator's `time_step`. `gain` spreads close spikes apart."""
        model = self._get_edited_model()
        export_nir(model.network, model.centres, Path(path), time_step, gain)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        model = load_model(Path(path))
        options = {name: _abbreviate_option(name, value) for name, value in vars(model.config).items()}
        if model.config.adapts_to_table:
            options["encoder"] = None if model.config.encoder == TABLE_CODING else model.config.encoder
        return cls(**options).set_predictor(Predictor(model))

    @property
    def network_(self) -> SpikingNetwork:
        """An editable copy of the model's network. Edits affect `save` and `partial_fit`, but not `predict`."""
        network = self.get_predictor().model.network
        if self._edited_network is None:
            self._edited_network = deepcopy(network)
        return self._edited_network

    def create_config(self) -> FitConfig:
        return FitConfig.from_options(**{name: getattr(self, name) for name in FitConfig.__dataclass_fields__})

    def get_predictor(self) -> Predictor:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this SpikingClusterer is not fitted yet: call fit first")
        return self._predictor if self._predictor.device == self.device else self._predictor.with_device(self.device)

    def set_predictor(self, predictor: Predictor) -> Self:
        """Set the fitted state, apart from `labels_`."""
        model = predictor.model
        self._predictor = predictor
        self._edited_network = None
        self.cluster_centers_, self.n_iter_ = model.centres.numpy().copy(), model.epoch_count
        self.n_clusters_, self.n_features_in_ = model.centres.shape
        self.cluster_shape_, self.ignored_features_ = model.shape, np.array(model.ignored_features, np.intp)
        self.categories_ = model.config.categories
        self.count_scores_, self._n_features_out = model.count_scores, model.cluster_count
        self.__dict__.pop("feature_names_in_", None)
        if model.feature_names is not None:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit_model(self, X: Any, sample_weight: Any, is_stream: bool) -> Self:
        rows, sample, row_weight, config = self._prepare_fit(X, sample_weight)
        fit_config = replace(config, binding=False) if is_stream and config.binding == "auto" else config
        learner = create_learner(sample, fit_config, self.device, self._convert_initial_centres())
        learner.run_epochs(self.verbose)
        model = scale_row_counts(finalise_model(learner), row_weight)
        model = model._replace(config=replace(model.config, binding=config.binding))
        self.set_predictor(predictor := Predictor(model, self.device))
        self.labels_ = self.predict(X) if rows is None else convert_like(predictor.predict_labels(rows), X)
        return self

    def _prepare_fit(self, X: Any, sample_weight: Any) -> _FitInput:
        config, seed, names = self.create_config(), draw_seed(self.random_state), get_column_names(X)
        if (categories := find_categories(X, self.categorical)) or config.categories:
            terms = index_variables(config.terms, np.shape(X)[-1], names)
            config = replace(config, terms=add_categories(terms, categories))
            X = encode_columns(X, config.categories)
        rows, weights, row_weight = None, None, 1.0
        if is_dask_array(X):
            if sample_weight is not None:
                raise ValueError("sample_weight needs X in memory; got a Dask array")
            sample = sample_chunks(check_dask_rows(X), None, config, seed).build_sample()
            is_incomplete = is_sample_incomplete(sample)
        else:
            sample = Sample(rows := convert_to_patterns(X, finite=False), seed, names)
            is_incomplete, weights = (
                check_finite(rows, names, allow_nan=True),
                convert_weights(sample_weight, len(rows)),
            )
        if is_incomplete or weights is not None:
            sample, row_weight = complete_sample(sample, config, weights)
        if self.encoder is None and config.adapts_to_table and not holds_pixels(sample):
            config = replace(config, encoder=TABLE_CODING)
        return _FitInput(rows, sample, row_weight, config)

    def _convert_initial_centres(self) -> Patterns | None:
        try:
            return None if self.init is None else convert_to_patterns(self.init)
        except (TypeError, ValueError) as error:
            raise ValueError(f"init must be None, or finite centres as [n_clusters, features]: {error}") from None

    def _get_edited_model(self) -> Model:
        model = self.get_predictor().model
        return model if self._edited_network is None else model._replace(network=self._edited_network)

    def _apply_method(
        self, method: Callable[[Predictor, Patterns], torch.Tensor], X: Any, dtype: type, per_cluster: bool = True
    ) -> Any:
        predictor = self.get_predictor()
        if not is_dask_array(X):
            return predictor.apply_to_data(method, X)
        predictor.check_feature_count(X.shape[-1])
        columns = [self.n_clusters_] if per_cluster else []
        return map_rows(partial(predictor.apply_to_data, method), X, dtype, *columns)


def _compute_row_scores(predictor: Predictor, x: Patterns) -> torch.Tensor:
    lateness = predictor.compute_lateness(x)
    nearest = lateness.topk(min(2, lateness.shape[1]), largest=False).values.double()
    return 1 - (nearest[:, 0] / nearest[:, -1]).nan_to_num(1).sqrt()


def _abbreviate_option(name: str, value: Any) -> Any:
    """A record with default fields becomes its kind, or None."""
    if name not in RECORD_TYPES:
        return value
    kind = getattr(value, "kind", "averaging" if name == "learning" else None)
    return kind if parse_record(name, kind) == value else value

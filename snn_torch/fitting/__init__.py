"""A whole fit: encode a sample, seed the neurons, run the epochs, and build the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from snn_torch import batch
from snn_torch.fitting import elliptical, published, streaming
from snn_torch.fitting.averaging import AveragingLearner
from snn_torch.fitting.binding import BindingLearner
from snn_torch.fitting.learner import DistributedContext, EpochSummary, Learner
from snn_torch.fitting.projection import learn_basis, project_sample
from snn_torch.fitting.published import PublishedLearner
from snn_torch.fitting.shape_selection import SelectingLearner
from snn_torch.fitting.table_samples import complete_sample, is_sample_incomplete
from snn_torch.kernels.dispatch import choose_device
from snn_torch.model import Model
from snn_torch.sampling.encoding import encode_sample, quantise_rows
from snn_torch.sampling.sampler import Sample
from snn_torch.settings import FitConfig
from snn_torch.settings.checks import warn_caller
from snn_torch.settings.terms import index_variables
from snn_torch.shapes import Patterns

__all__ = [
    "DistributedContext",
    "EpochSummary",
    "Learner",
    "create_learner",
    "finalise_model",
    "fit_models",
    "holds_pixels",
    "update_model",
]


def fit_models(
    samples: Sequence[Sample],
    config: FitConfig,
    device: str | torch.device = "auto",
    run_epochs: Callable[[Learner], None] | None = None,
    verbose: bool = False,
) -> list[Model]:
    """One model per sample, on the CPU. Each depends only on its sample. `run_epochs` may be a Lightning loop."""
    models = []
    for sample in samples:
        rows = sample.rows
        if run_epochs is None and sample.structure and batch.can_fit_in_batch(config, rows.shape[1], rows.dtype):
            models.append(_fit_as_batch(sample, config, choose_device(device, rows.device)))
            continue
        if is_sample_incomplete(sample):
            sample, _ = complete_sample(sample, config)
        learner = create_learner(sample, config, device)
        (run_epochs or partial(Learner.run_epochs, verbose=verbose))(learner)
        models.append(finalise_model(learner))
    return models


def _fit_as_batch(sample: Sample, config: FitConfig, device: torch.device) -> Model:
    """So an image gets the same model from every interface."""
    AveragingLearner.check_size(config, sample.row_count, sample.rows.shape[1])
    structure, population = sample.structure, sample.get_population()
    assert structure is not None
    if sample.patches:
        encoded = batch.encode_patches(sample.patches, population, structure, config, sample.seed, device)
    else:
        encoded = batch.encode_pixels(sample.rows[None], None, config, sample.seed, device, structure, population)
    (networks,) = batch.fit_networks([encoded], config, sample.seed)
    model = batch.build_model(networks, 0, config, sample.seed)
    warn_of_missing_clusters(model.cluster_count, config)
    return model._replace(feature_names=sample.feature_names)


def create_learner(
    sample: Sample, config: FitConfig, device: str | torch.device, initial_centres: Patterns | None = None
) -> Learner:
    """Fit the encoder, quantise the complete rows, and initialise the neurons of every restart."""
    if initial_centres is not None:
        _check_initial_centres(initial_centres, config, sample.rows.shape[1])
        config = replace(config, n_init=1)
    if config.is_published and sample.patches:
        raise ValueError("spatial context needs the averaging rule: use context=0")
    if config.binding == "auto" and holds_pixels(sample):
        config = replace(config, binding=False)
    learner_type: type[Learner] = PublishedLearner if config.is_published else AveragingLearner
    if config.binding and config.binding != "auto":
        learner_type = BindingLearner
    elif config.adapts_to_table:
        learner_type = SelectingLearner
    feature_count = sample.rows.shape[1]
    config = replace(config, terms=index_variables(config.terms, feature_count, sample.feature_names))
    learner_type.check_size(config, sample.row_count, feature_count)
    encoded = encode_sample(sample, config, choose_device(device, sample.rows.device))
    if initial_centres is not None:
        return AveragingLearner(
            encoded._replace(initial_levels=quantise_rows(encoded.encoder, initial_centres)), config
        )
    if config.categories and (encoded.encoder.is_categorical & encoded.encoder.is_active).any():
        # Components and norm matrices would treat the codes as quantities.
        return (AveragingLearner if learner_type is SelectingLearner else learner_type)(encoded, config)
    if learner_type is BindingLearner and config.adapts_to_table and not sample.patches:
        encoded = project_sample(encoded, config, learn_basis(encoded))
    return learner_type(encoded, config)


def _check_initial_centres(centres: Patterns, config: FitConfig, feature_count: int) -> None:
    if config.is_published or config.binding not in (False, "auto") or config.n_clusters == "auto":
        raise ValueError('init needs a number as n_clusters, learning="averaging", and binding="auto" or False')
    if centres.shape != (expected := (config.n_clusters, feature_count)):
        raise ValueError(f"init must have shape [n_clusters, features], {list(expected)}; got {list(centres.shape)}")


def holds_pixels(sample: Sample) -> bool:
    """Whether the sample is from images, or is 8-bit rows of up to 4 bands."""
    return sample.structure is not None or (sample.rows.dtype == torch.uint8 and sample.rows.shape[1] <= 4)


def finalise_model(learner: Learner) -> Model:
    """The learner's best restart as a model on the CPU, with a warning if it has too few clusters."""
    model = learner.build_model().to("cpu")
    if len(model.count_scores or ()) < 2:  # otherwise, one cluster has scored best
        warn_of_missing_clusters(model.cluster_count, model.config)
    return model


def warn_of_missing_clusters(found: int, config: FitConfig) -> None:
    if found < (expected := config.min_cluster_count):
        from sklearn.exceptions import ConvergenceWarning  # slow to import

        cause = f"found only {found} distinct pattern{'s' * (found > 1)}"
        if config.is_published:
            cause = "some neurons win no row, and the published rule does not revive them"
        warn_caller(f"{cause}, so {found} of {expected} clusters", ConvergenceWarning)


def update_model(model: Model, x: Patterns, device: torch.device) -> Model:
    """A model that has also learnt `x`, without access to its earlier rows."""
    if model.legend is not None:
        raise ValueError("partial_fit could change the meaning of merged, named or recoloured clusters: edit them last")
    module = published if model.config.is_published else elliptical if model.shape == "elliptical" else streaming
    return module.update_model(model.to(device), x).to("cpu")

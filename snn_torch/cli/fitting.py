"""From files to a model, for both commands."""

import warnings
from collections.abc import Callable
from functools import partial

from snn_torch.cli.formatting import format_count
from snn_torch.cli.inputs import InputReader
from snn_torch.cli.launch import Config
from snn_torch.cli.options import create_fit_config
from snn_torch.cli.sampling import FileSampler
from snn_torch.fitting import Learner, fit_models
from snn_torch.io.files import Input
from snn_torch.io.raster import Raster
from snn_torch.io.tables.source import TableSource
from snn_torch.predictor import Predictor
from snn_torch.sampling.sampler import Sampler


def create_file_sampler(config: Config) -> FileSampler:
    return FileSampler(lambda part: Sampler(create_fit_config(config, part), config["seed"], config["context"]))


def _refuse_reference(reader: InputReader, source: Raster | TableSource) -> None:
    if isinstance(source, Raster) and reader.options.label is not None:
        raise ValueError("label= of an image or an array is scored by snn-cluster: pass it there, with this model")


def sample_input(
    item: Input,
    reader: InputReader,
    file_sampler: FileSampler,
    check_source: Callable[[Raster | TableSource], object] | None = None,
) -> list[str]:
    """Add a file, with the first file's columns or bands. Returns notes on how it was read."""
    first = file_sampler.features
    feature_count = len(first.names) if first else None
    feature_names = first.names if first and first.has_names else None
    source = reader.open_input(item, feature_count, feature_names, first.categories if first else None)
    (check_source or partial(_refuse_reference, reader))(source)
    source = reader.correct_source(item, source)
    for warning in source.warning_messages:
        warnings.warn(warning, stacklevel=1)
    if invalid_count := file_sampler.add_file(source):
        invalid_rows = format_count(invalid_count, "pixel" if source.is_image else "row")
        return [*source.notes, f"{invalid_rows} masked or with no data: left out"]
    return source.notes


def fit_predictor(
    file_sampler: FileSampler,
    device: str,
    run_epochs: Callable[[Learner], None] | None = None,
) -> Predictor:
    features = file_sampler.features
    assert features is not None
    sample = file_sampler.sampler.build_sample(features.names if features.has_names else None)
    (model,) = fit_models([sample], file_sampler.sampler.config, device, run_epochs, verbose=True)
    return Predictor(model, device)

"""The flow from samples through immutable models to predictors."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs

from snn_torch import Averaging, Coding, Head, SpikingClusterer
from snn_torch.fitting import fit_models
from snn_torch.predictor import Predictor
from snn_torch.sampling.masking import MaskedRows
from snn_torch.sampling.sampler import Sample, Sampler
from snn_torch.settings import TABLE_CODING, FitConfig


def make_table(feature_count=4):
    return make_blobs(300, feature_count, centers=4, cluster_std=3, random_state=2)[0]


def fit_estimator(x, **options):
    return SpikingClusterer(4, random_state=0, **options).fit(x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": "possibilistic"},
        {"binding": True},
        {"encoder": Coding(30, 1, 0.05)},
        {"colour": "spectral"},
        {"sample": 250},
        {"head": Head("possibilistic", reject=0.3)},
        {"learning": Averaging(beta=0.9, nu=3)},
        {"neighbourhood": "mexican_hat", "max_epochs": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("feature_count", [1, 4, 300])
def test_the_labels_of_a_fit_are_the_first_spikes_of_its_network(feature_count, options):
    model = fit_estimator(x := make_table(feature_count), **options)
    np.testing.assert_array_equal(model.labels_, model.predict(x), strict=True)
    if feature_count < 10:  # the dense path is slow
        assert model.labels_[:20].tolist() == model.network_.winners(torch.tensor(x[:20])).tolist()


def test_each_model_of_a_list_is_the_one_that_its_sample_gives_alone():
    tables = [make_table(2), make_table(5)[:100]]
    config = FitConfig(4, binding="auto", encoder=TABLE_CODING)
    models = fit_models([Sample(torch.tensor(x), seed=0) for x in tables], config)
    for x, model in zip(tables, models, strict=True):
        assert np.array_equal(Predictor(model).compute_firing_times(torch.tensor(x)), fit_estimator(x).transform(x))


def test_the_estimator_and_the_config_have_the_same_defaults():
    parameters = SpikingClusterer().get_params()
    del parameters["device"], parameters["verbose"]
    assert [parameters.pop(name) for name in ("categorical", "init")] == [None, None]  # they describe one X
    assert FitConfig.from_options(**parameters) == FitConfig(binding="auto")


def test_an_edited_network_is_saved_but_does_not_change_predictions(tmp_path):
    model = fit_estimator(x := make_table())
    model.network_.layer.thresholds[0] += 1
    assert (model.network_.winners(torch.tensor(x)) != 0).all()
    assert np.array_equal(model.predict(x), model.labels_)
    model.save(tmp_path / "model.pt")
    assert (SpikingClusterer.load(tmp_path / "model.pt").predict(x) != 0).all()


@pytest.mark.parametrize("options", [{}, {"binding": True}, {"learning": "published"}], ids=str)
def test_partial_fit_replaces_the_model_and_leaves_the_earlier_one_unchanged(options):
    estimator = fit_estimator(x := make_table(), **options)
    model = estimator.get_predictor().model
    tensors = [model.centres, *model.sums, *(model.neurons or ()), *model.network.buffers()]
    expected = [tensor.clone() for tensor in tensors]
    estimator.partial_fit(x[:50] + 1)
    assert not np.array_equal(estimator.cluster_centers_, model.centres)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_a_pickled_predictor_holds_no_labels():
    model = fit_estimator(make_table())
    assert model.labels_.tobytes() in pickle.dumps(model)
    assert model.labels_.tobytes() not in pickle.dumps(model.get_predictor())


@pytest.mark.parametrize("is_merged", [False, True])
def test_parts_are_sampled_in_proportion_to_their_valid_rows(is_merged):
    config, valid_counts = FitConfig(2, sample=2000), [100, 9000, 0, 900, 10_000]
    sampler = Sampler(config, 0)
    for index, count in enumerate(valid_counts):
        part = MaskedRows(np.full((10_000, 1), index), np.arange(10_000) < count)
        target = Sampler(config, 0, first_part_index=index) if is_merged else sampler
        target.add_part(part, np.full(10_000, str(index)))
        if is_merged:
            target.release_parts()
            sampler = sampler.merge_sampler(target)
    rows, classes = sampler.get_rows()
    assert (sampler.row_count, len(rows)) == (20_000, 2000)
    assert rows[:, 0].tolist() == classes.astype(int).tolist()
    expected = np.array(valid_counts) / 10
    assert (np.abs(rows[:, 0].bincount().numpy() - expected) <= 4 * np.sqrt(expected)).all()

"""Epochs on rows that are rounded to fewer levels."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score as ari
from torch.testing import assert_close

from snn_torch import Averaging, Coding, SpikingClusterer, seeding
from snn_torch.nn import CrispHead, TableNetwork


def create_learner(x, clusters, **options):
    return SpikingClusterer(clusters, random_state=0, **options).learner(x)


@pytest.mark.parametrize(("spread", "levels"), [(2, 32), (0.45, 64), (0.1, 256)])
def test_tighter_clusters_get_more_levels(spread, levels):
    x, _ = make_blobs(600, 8, centers=4, cluster_std=spread, random_state=0)
    assert create_learner(x, 4).rule.level_count == levels


@pytest.mark.parametrize("options", [{"learning": Averaging(rate=0.5)}, {"sample": "all"}, {"binding": True}], ids=str)
def test_nothing_is_rounded_where_the_exact_pass_would_undo_it(rng, options):
    assert create_learner(rng.random((20_000, 2)), 3, **options).rule.level_count == 256


@pytest.mark.parametrize(("features", "colour"), [(1, "none"), (3, "lab"), (5, "spectral")])
def test_single_features_and_colour_spaces_are_not_rounded(rng, features, colour):
    assert create_learner(rng.random((500, features)), 3, colour=colour).rule.level_count == 256


@pytest.mark.parametrize("levels", [32, 64])
@pytest.mark.parametrize("coding", [Coding(), Coding([6, 9, 7], 1)])
def test_a_coarser_rule_is_the_dense_network_on_rounded_values(rng, levels, coding):
    cells, width = rng.integers(levels, size=(200, 3)), 256 // levels
    x = torch.tensor(cells * width + width // 2)
    exact = create_learner(x, 5, encoder=coding, feature_range=(0, 255)).exact_rule
    batch = (rule := exact.reduce_levels(levels)).encode_values(x)
    assert batch.levels.tolist() == cells.tolist()
    seeds = rule.initialise_histograms(batch.levels[:5])
    neurons = rule.update(seeds, rule.compete(seeds.histograms, batch, torch.tensor([0.01]), "gaussian")[0], keep=0.0)
    network = exact.network(neurons.expand_levels().histograms, CrispHead(), exact.encoder.limits)
    assert_close(rule.compute_lateness(neurons.histograms, batch), network.lateness(x).float(), rtol=0, atol=2e-6)


def test_the_model_has_learnt_the_exact_levels(rng):
    """A background of zeros lies at the edge of its coarse level, and must still be its neuron's centre."""
    x = np.r_[np.zeros(500), rng.uniform(100, 255, 500)][:, None].repeat(2, 1)
    assert create_learner(x, 2).rule.level_count == 32
    model = SpikingClusterer(2, random_state=0).fit(x)
    assert model.get_predictor().model.neurons.histograms[0, 0, 0] == pytest.approx(1)
    np.testing.assert_allclose(model.memberships(x[:1]), [[1, 0]], atol=1e-6)


def test_overlapping_clusters_are_the_same_without_rounding(monkeypatch):
    x, _ = make_blobs(3000, 12, centers=5, cluster_std=5, random_state=0)
    rounded = SpikingClusterer(5, random_state=0).fit_predict(x)
    monkeypatch.setattr(seeding, "_MAX_ROUNDING_LATENESS", 0)
    assert create_learner(x, 5).rule.level_count == 256
    assert ari(rounded, SpikingClusterer(5, random_state=0).fit_predict(x)) > 0.98


def test_refining_reaches_the_lateness_of_exact_rows_on_skewed_features(rng, monkeypatch):
    x = torch.tensor(np.exp(rng.normal(rng.choice([0, 1.25, 2.5], 16_000), 0.5).clip(max=4)))[:, None].repeat(1, 2)

    def measure_lateness():
        models = (SpikingClusterer(5, random_state=seed).fit(x) for seed in range(3))
        return np.mean([TableNetwork(model.network_).lateness(x).amin(1).mean() for model in models])

    assert create_learner(x, 5).rule.level_count < 256
    rounded = measure_lateness()
    monkeypatch.setattr(seeding, "_MAX_ROUNDING_LATENESS", 0)
    assert rounded < 1.02 * measure_lateness()

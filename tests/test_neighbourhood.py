"""Winner-takes-more: its share of the learning, and the start from which it prevents idle neurons."""

import pytest
import torch
from sklearn.datasets import load_iris, make_blobs

from snn_torch import Neighbourhood, Published, SpikingClusterer
from snn_torch.nn import PopulationEncoder, PublishedRule

IRIS = load_iris().data


@pytest.mark.parametrize("learning", ["averaging", "published"])
def test_the_share_is_zero_for_winner_takes_all(learning):
    learner = SpikingClusterer(3, learning=learning, neighbourhood="winner", binding=False, random_state=0).learner(
        IRIS
    )
    for batch in learner.iterate_batches():
        learner.learn_batch(batch)
    assert not learner.end_epoch().neighbourhood_share.any()


@pytest.mark.parametrize("learning", ["averaging", "published"])
def test_the_share_counts_all_other_neurons_under_an_unbounded_width(learning):
    options = {"learning": learning, "neighbourhood": Neighbourhood(width=1e9), "binding": False}
    learner = SpikingClusterer(4, random_state=0, **options).learner(IRIS)
    for batch in learner.iterate_batches():
        learner.learn_batch(batch)
    share = learner.end_epoch().neighbourhood_share
    torch.testing.assert_close(share, torch.full_like(share, 3 / 4), rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore")  # idle neurons are expected
def test_the_default_width_reduces_idle_neurons_from_low_initial_weights():
    def count_idle_neurons(neighbourhood):
        x, _ = make_blobs(120, centers=6, cluster_std=0.5, random_state=7)
        options = {"learning": Published(initial_low=0, initial_high=0.5), "max_epochs": 15, "binding": False}
        models = [SpikingClusterer(6, neighbourhood=neighbourhood, random_state=seed, **options) for seed in range(3)]
        return sum(6 - model.fit(x).n_clusters_ for model in models)

    assert count_idle_neurons("gaussian") <= count_idle_neurons("winner") / 2 > 0


@pytest.mark.parametrize("scale", [1, 0.2, 0.1], ids=["early", "late", "silent"])
@pytest.mark.parametrize("width", [0, 0.1, 5])
def test_the_shortened_table_gives_the_same_weight_change(rng, scale, width):
    x = torch.from_numpy(IRIS[::10])
    rule = PublishedRule(PopulationEncoder.from_data(x), Published())
    levels, weights = rule.encode_values(x).levels, rule.random_weights(6, rng)
    weights *= scale * torch.tensor([1, 0.97, 0.2, 1, 0.5, 0.17])[:, None, None, None]
    full_times = rule.firing_times(weights, levels).unflatten(1, (2, 3))
    expected, actual = (
        rule.change(levels, times.flatten(1), rule.cooperate(times, width, "mexican_hat"))
        for times in (full_times, rule.compute_learning_times(weights, levels, width, 2))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)

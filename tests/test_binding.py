import itertools

import numpy as np
import pytest
import torch
from sklearn.datasets import make_circles, make_moons
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from snn_torch import Head, SpikingClusterer
from snn_torch.fitting.lateral_weights import learn_lateral_weights
from snn_torch.kernels.graph_cut import Graph
from snn_torch.nn import TableNetwork


def create_binding_model(cluster_count, **options):
    return SpikingClusterer(cluster_count, binding=True, random_state=0, **options)


@pytest.fixture(scope="module")
def moons():
    x, classes = make_moons(800, noise=0.06, random_state=0)
    return x, classes, create_binding_model(2).fit(x)


def test_binding_separates_moons_and_predicts_new_rows(moons):
    x, classes, model = moons
    assert ari(classes, SpikingClusterer(2, binding=False, random_state=0).fit_predict(x)) < 0.7
    assert ari(classes, model.labels_) == 1
    new_rows, new_classes = make_moons(500, noise=0.05, random_state=1)
    assert ari(new_classes, model.predict(new_rows)) == 1
    assert np.array_equal(model.memberships(new_rows).argmax(1), model.predict(new_rows))
    assert np.array_equal(model.transform(new_rows).argmin(1), model.predict(new_rows))
    assert model.predict(model.cluster_centers_).tolist() == [0, 1]


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_assembly_time_is_earliest_neuron_time_in_dense_and_table_networks(moons, backend):
    x, network = torch.tensor(moons[0][:12]), moons[2].network_
    neuron_times = network.layer(network.encoder(x))
    assert neuron_times.shape[1] > 4
    expected = torch.stack([neuron_times[:, network.assemblies == cluster].amin(1) for cluster in range(2)], 1)
    table = TableNetwork(network, backend)
    assert torch.equal(network(x), expected)
    assert_close(table(x), expected, rtol=0, atol=1e-6)
    assert torch.equal(table.winners(x), network.winners(x))
    assert_close(table.memberships(x), network.memberships(x).float(), rtol=0, atol=1e-3)


def test_loaded_model_matches_and_partial_fit_keeps_assemblies(moons, tmp_path):
    x, classes, model = moons
    model.save(tmp_path / "model.pt")
    loaded = SpikingClusterer.load(tmp_path / "model.pt")
    assert loaded.get_params() == model.get_params()
    assert np.array_equal(loaded.memberships(x), model.memberships(x))
    before = loaded.network_.layer.synapse.weights
    assert ari(classes, loaded.partial_fit(x[:300] + 0.01).predict(x)) == 1
    assert not torch.equal(loaded.network_.layer.synapse.weights, before)


def test_outliers_do_not_form_a_cluster(blobs):
    x, classes = blobs([[0, 0], [5, 0], [2, 5], [13, 9], [-8, 10]], [300, 300, 300, 3, 2])
    assert ari(classes[:900], create_binding_model(3).fit_predict(x)[:900]) > 0.9


def test_possibilistic_head_detects_and_rejects_noise(rng):
    rings = make_circles(1500, noise=0.02, factor=0.4, random_state=0)[0]
    x, is_noise = np.vstack([rings, rng.uniform(-1.3, 1.3, (100, 2))]), np.arange(1600) >= 1500
    model = create_binding_model(2, head=Head("possibilistic", reject=0.25)).fit(x)
    typicality = model.memberships(x).max(1)
    assert roc_auc_score(is_noise, -typicality) > 0.85
    assert np.array_equal(model.labels_ == -1, typicality < 0.25)
    assert np.mean(model.labels_[is_noise] == -1) > 0.5 > 10 * np.mean(model.labels_[~is_noise] == -1)
    assert np.array_equal(model.network_.winners(torch.tensor(x[-8:])), model.labels_[-8:])


def test_lateral_weights_are_symmetric_and_sparse_rows_weigh_less(moons):
    learner = create_binding_model(2).learner(moons[0])
    weights, volumes, _ = learn_lateral_weights(
        learner.rule.build_table(learner.neurons.histograms), learner.subset_batch
    )
    assert_close(weights, weights.swapaxes(1, 2))
    assert_close(weights[0].sum(1), volumes[0])
    assert 400 < weights[1].sum() < volumes[1].sum() == pytest.approx(800)


@pytest.mark.parametrize("seed", range(5))
def test_cut_of_small_graph_matches_brute_force(seed):
    points = np.random.default_rng(seed).random((9, 2))
    separation = np.square(points[:, None] - points).sum(2)
    weights = 50 * np.exp(-separation / 0.05)

    def compute_cut_cost(groups):
        sides = [np.equal(groups, side) for side in (0, 1)]
        return sum((weights[side][:, ~side].sum() + 0.1) / weights[side].sum() for side in sides)

    groups, cost = Graph(weights[None], weights.sum(1)[None], separation + np.diag([np.inf] * 9)).find_cut(2)
    min_cost = min(compute_cut_cost(groups) for groups in itertools.product((0, 1), repeat=9) if 0 < sum(groups) < 9)
    assert cost == pytest.approx(compute_cut_cost(groups), rel=1e-5)
    assert cost == pytest.approx(min_cost, rel=1e-5)


@pytest.mark.parametrize(("row_count", "cluster_count", "expected"), [(2, 2, 2), (5, 5, 5), (40, 1, 1), (30, 8, 8)])
def test_minimal_row_counts_give_all_clusters(rng, row_count, cluster_count, expected):
    assert len(set(create_binding_model(cluster_count).fit_predict(rng.random((row_count, 2))))) == expected


def test_no_cluster_is_empty_with_many_clusters(rng):
    x = rng.normal(size=(3000, 2)) * rng.choice([0.2, 1], (3000, 1))
    assert len(set(create_binding_model(150).fit_predict(x))) == 150


def test_fewer_distinct_rows_than_clusters_warns():
    with pytest.warns(UserWarning, match="3 of 8 clusters"):
        assert (
            create_binding_model(8).fit_predict(np.repeat([[0.0], [5], [9]], 20, 0)).tolist()
            == np.repeat(range(3), 20).tolist()
        )
    with pytest.warns(UserWarning, match="1 of 2 clusters"):
        assert not create_binding_model(2).fit_predict(np.ones((20, 2))).any()


def test_result_is_independent_of_thread_count(moons, threads):
    threads(1)
    assert np.array_equal(create_binding_model(2).fit(moons[0]).transform(moons[0]), moons[2].transform(moons[0]))


def test_incompatible_options_raise():
    with pytest.raises(ValueError, match="need the averaging rule"):
        create_binding_model(2, learning="published").fit(np.eye(4))
    with pytest.raises(ValueError, match="binding must be true, false or auto"):
        SpikingClusterer(2, binding="yes").fit(np.eye(4))
    with pytest.raises(ValueError, match="reject needs the possibilistic head"):
        Head("fuzzy", reject=0.1)

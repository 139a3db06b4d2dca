"""The default for tables: the choice between round, elliptical and bound clusters."""

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs, make_moons
from sklearn.metrics import adjusted_rand_score as ari
from torch.testing import assert_close

from snn_torch import SpikingClusterer, segment
from snn_torch.explanation import describe_fit
from snn_torch.fitting.merging import learn_groups
from snn_torch.fitting.relocation import relocate_neurons
from snn_torch.kernels.cpu.kernel import NumbaKernel
from snn_torch.kernels.torch_backend import Kernel
from snn_torch.nn import TableNetwork
from snn_torch.nn.elliptical_labels import EllipticalLabeller
from snn_torch.nn.label_grid import LabelGrid

GAUSSIANS = [
    multivariate_normal([0, 0], [[9, 5.4], [5.4, 4]]),
    multivariate_normal([1, 4], [[4, 2.4], [2.4, 2]]),
    multivariate_normal([7, -1], [[0.5, 0], [0, 3]]),
]


def create_table(shape):
    if shape == "round":
        return make_blobs(1500, centers=[[0, 0], [4, 0], [0, 4], [4, 4]], random_state=0)
    if shape == "elliptical":
        parts = [gaussian.rvs(700, random_state=index) for index, gaussian in enumerate(GAUSSIANS)]
        return np.vstack(parts), np.repeat(range(3), 700)
    x, classes = make_moons(900, noise=0.05, random_state=0)
    if shape == "wide bound":
        rng = np.random.default_rng(0)
        x = x @ rng.normal(size=(2, 40)) + rng.normal(0, 0.02, (900, 40))
    return x, classes


@pytest.fixture(scope="module", params=["round", "elliptical", "bound", "wide bound"])
def fitted(request):
    x, classes = create_table(request.param)
    return request.param, x, SpikingClusterer(len(set(classes)), random_state=0).fit(x), classes


def test_default_finds_shape_and_classes(fitted):
    name, _, model, classes = fitted
    assert model.cluster_shape_ == name.split()[-1]
    assert describe_fit(model.get_predictor().model, ["a", "b"]) == f"{model.cluster_shape_} clusters"
    assert ari(classes, model.labels_) > (0.999 if "bound" in name else 0.85)
    assert model.predict(model.cluster_centers_).tolist() == list(range(model.n_clusters_))


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_fast_path_agrees_with_dense_network(fitted, backend):
    _, x, model, _ = fitted
    rows, network = torch.tensor(x[::97]), model.network_
    table = TableNetwork(network, backend)
    assert_close(table(rows), network(rows), rtol=0, atol=1e-6)
    assert table.winners(rows).tolist() == network.winners(rows).tolist() == model.labels_[::97].tolist()
    assert_close(table.memberships(rows), network.memberships(rows).float(), rtol=0, atol=0.01)
    assert np.mean(model.memberships(x).argmax(1) == model.labels_) > 0.999


def test_loaded_model_matches_and_partial_fit_keeps_labels(fitted, tmp_path):
    _, x, model, _ = fitted
    model.save(tmp_path / "model.pt")
    loaded = SpikingClusterer.load(tmp_path / "model.pt")
    assert (loaded.get_params(), loaded.cluster_shape_) == (model.get_params(), model.cluster_shape_)
    assert np.array_equal(loaded.transform(x), model.transform(x))
    assert np.mean(loaded.partial_fit(x[::2]).predict(x) == model.labels_) > 0.99
    assert loaded.cluster_shape_ == model.cluster_shape_


def test_elliptical_borders_match_bayes_rule():
    x, _ = create_table("elliptical")
    expected = np.argmax([gaussian.pdf(x) for gaussian in GAUSSIANS], 0)
    assert ari(expected, SpikingClusterer(3, random_state=0).fit_predict(x)) > 0.97
    assert ari(expected, SpikingClusterer(3, binding=False, random_state=0).fit_predict(x)) < 0.8


def test_partial_fit_moves_elliptical_clusters():
    x, _ = create_table("elliptical")
    model = SpikingClusterer(3, random_state=0).fit(x)
    shift = np.array([0.4, 0.25])
    centres = model.cluster_centers_
    np.testing.assert_allclose(model.partial_fit(x + shift).cluster_centers_, centres + shift / 2, atol=0.1)


@pytest.mark.parametrize("shape", ["elliptical", "bound"])
def test_label_grid_gives_first_spikes(rng, shape):
    x, classes = create_table(shape)
    table = SpikingClusterer(len(set(classes)), random_state=0).fit(x).get_predictor().cpu_table
    rows = torch.tensor(rng.uniform(x.min(0) - 1, x.max(0) + 1, (70_000, 2)))
    grid = LabelGrid(table.encoder, table.kernel, table.assemblies)
    labels = grid.fill_labels(rows, torch.empty(len(rows), dtype=torch.int32))
    assert labels.tolist() == table(rows).argmin(1).tolist() == table.winners(rows).tolist()


def create_sheared_blobs(feature_count, cluster_count):
    x, _ = make_blobs(
        3000, feature_count, centers=cluster_count, cluster_std=max(2.5, feature_count / 1.5), random_state=2
    )
    return x @ np.random.default_rng(1).normal(size=(feature_count, feature_count))


def draw_rows_near_and_far(rng, x, row_count):
    """Interpolations of two rows, which cross the borders; some lie outside the ranges."""
    first, second = x[rng.integers(len(x), size=(2, row_count))]
    return torch.tensor(first + rng.normal(0, 0.5, (row_count, 1)) * (second - first))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("feature_count", [3, 4])
def test_coarse_label_grid_gives_first_spikes(rng, feature_count, backend):
    x = create_sheared_blobs(feature_count, 3)[:900]
    table = TableNetwork(SpikingClusterer(3, binding=True, random_state=0).fit(x).network_, backend)
    rows, grid = draw_rows_near_and_far(rng, x, 30_000), table.label_grid
    assert grid._labels.unique().tolist() == [-1, 0, 1, 2]
    assert torch.equal(grid.fill_labels(rows, torch.empty(len(rows), dtype=torch.int32)).long(), table(rows).argmin(1))


@pytest.mark.parametrize(("feature_count", "cluster_count"), [(3, 3), (4, 5), (7, 4)])
def test_ellipse_filter_gives_first_spikes(rng, feature_count, cluster_count):
    x = create_sheared_blobs(feature_count, cluster_count)
    model = SpikingClusterer(cluster_count, random_state=0).fit(x)
    assert model.cluster_shape_ == "elliptical"
    table, rows = TableNetwork(model.network_), draw_rows_near_and_far(rng, x, 40_001)
    space, labels = table.encoder.space, torch.empty(len(rows), dtype=torch.int32)
    write_winners = table.kernel.create_ellipse_filter(space.axes, space.centre, space.gains)
    write_winners(table.kernel.quantise_values(rows, space.ranges), labels)
    assert (labels >= 0).float().mean() > 0.95
    assert torch.equal(table.winners(rows).long(), table(rows).argmin(1))


def test_ellipse_filter_is_skipped_if_a_neuron_reads_other_pools(rng):
    x = create_sheared_blobs(3, 3)
    network = SpikingClusterer(3, random_state=0).fit(x).network_
    network.layer.synapse.weights[0, -1] = network.layer.synapse.weights[0, 0] / 20
    table, rows = TableNetwork(network), draw_rows_near_and_far(rng, x, 2000)
    space, labels = table.encoder.space, torch.empty(len(rows), dtype=torch.int32)
    assert table.kernel.create_ellipse_filter(space.axes, space.centre, space.gains) is None
    assert torch.equal(EllipticalLabeller(table.encoder, table.kernel).fill_labels(rows, labels), table.winners(rows))


def test_pool_crossings_agree_between_back_ends(rng):
    points, axes, centres = (torch.tensor(rng.normal(size=shape)).float() for shape in ((300, 5), (4, 3, 5), (4, 3)))
    margins = torch.tensor(rng.random((3, 256, 2)) + np.array([-2, 1])).float()
    expected = Kernel.compute_pool_crossings(points.round(), axes.round(), centres, margins)
    assert_close(NumbaKernel.compute_pool_crossings(points.round(), axes.round(), centres, margins), expected)


@pytest.mark.parametrize("neuron_count", [3, 8, 45])
def test_first_spikes_are_the_sorted_crossings(rng, neuron_count):
    kernel = NumbaKernel(torch.tensor(rng.random((5, 256, 2, neuron_count)) + np.array([[-2], [1]])).float())
    levels = torch.tensor(rng.integers(256, size=(301, 5), dtype=np.uint8))
    expected = kernel.compute_crossings(levels).sort(stable=True)
    assert_close(kernel.find_first_spikes(levels, 3), (expected.values[:, :3], expected.indices[:, :3]), rtol=0, atol=0)


def test_automatic_count_exceeds_30_for_separated_clusters():
    x, _ = make_blobs(2100, centers=10.0 * np.array(list(np.ndindex(6, 7))), random_state=0)
    assert SpikingClusterer("auto", random_state=0).fit(x).n_clusters_ == 42


@pytest.mark.parametrize("centres", [[[0, 0]], [[0, 0], [10, 0], [0, 10]]])
def test_automatic_count_includes_a_rare_class_once(centres):
    x, _ = make_blobs([100_000] * len(centres) + [10], centers=[*centres, [90, 90]], random_state=0)
    assert SpikingClusterer("auto", random_state=0).fit(x).n_clusters_ == len(centres) + 1


@pytest.mark.parametrize("head", ["fuzzy", "possibilistic"])
def test_no_saved_neuron_is_a_copy_of_one_row(head, tmp_path):
    x, classes = make_moons(200, noise=0.05, random_state=0)
    model = SpikingClusterer(2, binding=True, head=head, random_state=0).fit(x)
    model.save(tmp_path / "model.pt")
    memory = torch.load(tmp_path / "model.pt")["memory"]
    assert ari(classes, model.labels_) == 1
    assert memory["mass"].min() >= 3 and (memory["trace"].amax(2).amin(1) < 1).all()
    assert len(memory["mass"]) < 20 or head == "possibilistic"


def test_pixels_keep_one_neuron_per_cluster():
    x = np.pad((80 * create_table("bound")[0] + 90).astype(np.uint8), [(0, 0), (0, 1)])
    model = SpikingClusterer(2, random_state=0).fit(x)
    assert np.array_equal(model.transform(x), SpikingClusterer(2, binding=False, random_state=0).fit(x).transform(x))
    assert segment(x.reshape(30, 30, 3).astype(float), 2).model.cluster_shape_ == "round"


def test_overlapping_blobs_in_many_features_match_k_means():
    x, classes = make_blobs(2000, 32, centers=10, cluster_std=10, random_state=5)
    model = SpikingClusterer(10, random_state=0).fit(x)
    assert model.cluster_shape_ == "round"
    assert ari(classes, model.labels_) > ari(classes, KMeans(10, n_init=10, random_state=0).fit_predict(x)) - 0.02


def test_redundant_neuron_moves_to_a_cluster_of_two_classes(blobs):
    x, classes = blobs([[0, 0], [10, 0], [0, 10], [10, 10]])
    learner = SpikingClusterer(4, random_state=0).learner(x)
    rule, levels = learner.exact_rule, learner.sample.subset_levels
    labels = torch.tensor(np.choose(classes, [x[:, 0] > 0, 2, 3, 3]))
    neurons = relocate_neurons(rule, learn_groups(levels, labels, 4), levels, labels)
    assert ari(classes, rule.build_table(neurons.histograms).compute_crossings(levels).argmin(1)) == 1


def test_memberships_fall_with_distance(blobs):
    model = SpikingClusterer(5, random_state=0).fit(blobs([0, 10, 20, 30, 40])[0])
    values = np.arange(-2.0, 43, 5)[:, None]
    by_distance = np.abs(values - model.cluster_centers_.T).argsort(1)
    assert (np.diff(np.take_along_axis(model.memberships(values), by_distance, 1)) < 0).all()

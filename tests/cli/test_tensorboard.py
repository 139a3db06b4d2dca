"""What TensorBoard shows: the pictures against the network's values, and the table of a sweep."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_iris
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from snn_torch import SpikingClusterer
from snn_torch.io.contents import Contents
from snn_torch.io.plots import colour_memberships
from snn_torch.metrics import adjusted_rand
from snn_torch.training import views
from snn_torch.training.membership_maps import ImageMap, TableMap

IRIS, SPECIES = load_iris(return_X_y=True)
PICTURE_TAGS = {"spike_raster", "membrane_potentials", "delay_weight_maps", "membership_maps"}


def read_hyperparameters(events):
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}


@pytest.mark.parametrize(
    "options", [{"binding": False}, {"learning": "published", "binding": False, "max_epochs": 12}, {"binding": True}]
)
def test_the_probe_matches_the_dense_network(options):
    network = SpikingClusterer(3, random_state=0, **options).fit(IRIS).network_
    row = torch.from_numpy(IRIS[70:71])
    probe = views.record_probe(network, row)
    assert probe.clusters.tolist() == [0, 1, 2]
    np.testing.assert_allclose(probe.potentials, network.potentials(row)[0, probe.neurons], atol=1e-9)
    np.testing.assert_allclose(probe.firing_times, network(row)[0], atol=1e-9)


def test_the_raster_draws_earlier_spikes_further_left_and_omits_silent_neurons():
    network = SpikingClusterer(3, binding=False, random_state=0).fit(IRIS).network_
    probe = views.record_probe(network, torch.from_numpy(IRIS[:1]))
    pixels = np.asarray(views.render_spike_raster(probe, np.array([[5, 2, np.inf]]), 10))[:300]
    late, early, silent = (np.nonzero((pixels == colour).all(2))[1] for colour in views.get_colours(3))
    assert early.max() < late.min()
    assert early.size > late.size > silent.size == 0


def test_a_silent_network_is_drawn():
    network = SpikingClusterer(3, binding=False, random_state=0).fit(IRIS).network_
    network.layer.thresholds[:] = 1e4
    probe = views.record_probe(network, torch.from_numpy(IRIS[:1]))
    assert np.isinf(probe.firing_times).all()
    assert views.render_potentials(probe).size == views.render_spike_raster(probe, np.full((1, 3), np.inf), 10).size


def test_membership_maps_show_each_cluster_at_its_position_and_no_data_as_nan():
    values = np.repeat([[10.0, 10, 200, 200]], 4, 0)[..., None]
    predictor = SpikingClusterer(2, binding=False, random_state=0).fit(values.reshape(-1, 1)).get_predictor()
    image = Contents(names=["grey"], values=values, mask=np.arange(16).reshape(4, 4) > 0)
    grid = ImageMap(image).compute_memberships(predictor)
    assert np.isnan(grid[0, 0]).all()
    np.testing.assert_allclose(grid[-1, [0, -1]], np.eye(2), atol=1e-3)
    grid = TableMap(torch.from_numpy(values.reshape(-1, 1))).compute_memberships(predictor)
    np.testing.assert_allclose([np.nanmean(half, (0, 1)) for half in np.array_split(grid, 2, 1)], np.eye(2), atol=1e-3)
    assert len(np.unique(colour_memberships(np.array([0, 0.5, 1, np.nan])), axis=0)) == 4


def test_a_sweep_logs_its_options_with_the_final_models_scores(run_command):
    options = "dataset=iris", "binding=false", "neighbourhood=winner,gaussian", "clusters=4", "output=sweep"
    assert not run_command("train", "-m", *options).has_failed
    for job, kind in enumerate(("winner", "gaussian")):
        events = EventAccumulator(f"sweep/{job}/tensorboard/version_0/final").Reload()
        expected = {"neighbourhood.kind": kind, "clusters": 4, "learning.kind": "averaging", "binding": "False"}
        assert expected.items() <= read_hyperparameters(events).items()
        model = SpikingClusterer.load(f"sweep/{job}/model.pt")
        assert events.Scalars("final/ari")[0].value == pytest.approx(adjusted_rand(SPECIES, model.predict(IRIS)))
        assert events.Scalars("final/epochs")[0].value == model.n_iter_


@pytest.mark.parametrize(
    ("feature_count", "options"),
    [
        (1, ["clusters=1"]),
        (40, ["clusters=20", "binding=false"]),
        (5, ["clusters=2", "binding=true", "colour=spectral"]),
    ],
)
def test_every_picture_is_logged_for_any_table(run_command, rng, feature_count, options):
    header = ",".join(f"длина {index}" if index % 2 else "x" * (40 + index) for index in range(feature_count))
    np.savetxt("t.csv", rng.random((60, feature_count)), delimiter=",", header=header, comments="", encoding="utf-8")
    assert not run_command("train", "t.csv", *options, "trainer.max_epochs=1", "output=o").has_failed
    events = EventAccumulator(str(Path("o/tensorboard/version_0"))).Reload()
    assert set(events.Tags()["images"]) == PICTURE_TAGS
    for tag in PICTURE_TAGS:
        assert [event.step for event in events.Images(tag)] == [0, 1]
        assert max(Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)).size) < 1600

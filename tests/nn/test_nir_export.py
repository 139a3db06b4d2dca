"""Exported graphs, run in snnTorch."""

import math
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

from snn_torch import SpikingClusterer
from snn_torch.nn.nir_export import DEFAULT_TIME_STEP, build_graph

nir = pytest.importorskip("nir", reason="nir needs h5py, which has no build for Python 3.15")

from benchmarks.nir_simulation import compute_agreement, measure_export, simulate_firing_times  # noqa: E402

IRIS = load_iris().data


@pytest.fixture(scope="module")
def model():
    return SpikingClusterer(3, binding=False, random_state=0).fit(IRIS)


def test_snntorch_gives_the_first_spikes_of_the_averaging_rule(model):
    agreement, time_error = measure_export(model, IRIS, 2**-10)
    assert agreement >= 0.98
    assert time_error < 0.01  # the model interpolates linearly between samples of the potential


def test_snntorch_gives_the_first_spikes_of_the_published_rule():
    model = SpikingClusterer(3, learning="published", random_state=0).fit(IRIS)
    agreement, time_error = measure_export(model, IRIS, 2**-8)
    assert agreement >= 0.98
    assert time_error < 0.05


def test_assemblies_behind_an_encoder_space_give_one_output_per_cluster(tmp_path):
    x = torch.from_numpy(IRIS[:100:2])  # two well-separated species, so that a coarse time step resolves them
    model = SpikingClusterer(2, binding=True, colour="spectral", random_state=0).fit(x)
    assert len(model.network_.layer.thresholds) > 2
    model.export_nir(tmp_path / "model.nir", 2**-10)
    times = simulate_firing_times(tmp_path / "model.nir", model.network_.encoder(x))
    assert times.shape == (50, 2)
    assert compute_agreement(times, model.labels_.numpy()) >= 0.9


def test_the_gain_resolves_neurons_that_fire_within_one_time_step(tmp_path):
    model = SpikingClusterer(3, binding=False, feature_range=(-25, 35), random_state=0).fit(IRIS)
    agreements, input_times = [], model.network_.encoder(torch.from_numpy(IRIS))
    for gain in (1, None):
        model.export_nir(tmp_path / "model.nir", 2**-8, gain)
        agreements.append(compute_agreement(simulate_firing_times(tmp_path / "model.nir", input_times), model.labels_))
    assert agreements[0] < 0.5 < 0.8 < agreements[1]


def test_the_continuous_response_to_a_pulse_is_equation_4(model):
    graph, layer = build_graph(model.network_, 2**-7), model.network_.layer
    neurons, dt, seconds_per_unit = graph.nodes["neurons"], graph.metadata["dt"], graph.metadata["dt"] * 2**7
    assert np.array_equal(neurons.tau_syn, neurons.tau_mem)
    np.testing.assert_allclose(graph.nodes["delay_5"].delay, 5 * seconds_per_unit)
    # The solution of the CubaLIF equations at t = tau, for an impulse with the area dt.
    peaks = graph.nodes["weights_5"].weight * (neurons.r * neurons.w_in * dt / neurons.tau_mem / math.e)[:, None]
    np.testing.assert_allclose(neurons.tau_mem, layer.synapse.settings.tau * seconds_per_unit)
    expected = layer.synapse.weights[..., 5].flatten(1) / layer.thresholds[:, None]
    np.testing.assert_allclose(peaks[:, :-1] / neurons.v_threshold[:, None], expected, rtol=1e-5)


def test_a_failed_export_keeps_the_existing_file(model, tmp_path, monkeypatch):
    model.export_nir(path := tmp_path / "new" / "model.nir")
    for time_step in (0, -1, math.nan, 1, 0.003, "fine"):
        with pytest.raises(ValueError, match="time_step"):
            model.export_nir(path, time_step)
    with pytest.raises(ValueError, match="gain must be"):
        model.export_nir(path, gain=0.5)
    edited = deepcopy(model)
    edited.network_.layer.thresholds[0] = 0
    with pytest.raises(ValueError, match="thresholds above"):
        edited.export_nir(path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "nir", None)
        with pytest.raises(ModuleNotFoundError, match=r"\[nir\]"):
            model.export_nir(path)
    assert list(path.parent.iterdir()) == [path]
    assert nir.read(path).metadata["time_step"] == DEFAULT_TIME_STEP

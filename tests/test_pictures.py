"""Each figure plots the model's actual values."""

import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError

from snn_torch import Averaging, SpikingClusterer, analog, pictures

INVALID_MATHTEXT = r"cost $\in{$ _x"  # raises an error if matplotlib parses it
IRIS = load_iris(as_frame=True).data.set_axis(["a", "b", INVALID_MATHTEXT, "d"], axis=1)
TERMS = {INVALID_MATHTEXT: {"short": {"triangular": [-1, 1, 4]}, INVALID_MATHTEXT: {"gaussian": [5.5, 1.2]}}}
ROW = IRIS.iloc[[70]]


@pytest.fixture(scope="module", params=["averaging", "published"])
def model(request):
    return SpikingClusterer(3, learning=request.param, terms=TERMS, random_state=0).fit(IRIS)


def test_terms_are_drawn_in_raw_units_with_literal_names(model, tmp_path):
    (axes,) = pictures.receptive_fields(
        model, ROW, features=[INVALID_MATHTEXT], path=tmp_path / "new" / "fields.png"
    ).axes
    x, short = axes.lines[0].get_data()
    assert_allclose(short, np.interp(x, [1, 4], [1, 0]), atol=1e-9)
    assert_allclose(axes.lines[-1].get_xydata(), [[4.8, np.exp(-0.5 * (0.7 / 1.2) ** 2)]])
    assert [text.get_text() for text in axes.texts] == ["short", INVALID_MATHTEXT]
    assert Image.open(tmp_path / "new" / "fields.png").format == "PNG"


def test_raster_matches_spikes_for_reordered_columns(model, tmp_path):
    figure = pictures.spike_raster(model, ROW.iloc[0][::-1], path=tmp_path / "raster.svg")
    spikes, times = analog.circuit.compute_input_spikes(model.network_, ROW)[0], model.transform(ROW)[0]
    for axes, expected in zip(figure.axes, [*spikes, times], strict=True):
        assert_allclose(axes.collections[0].get_offsets()[:, 0], expected[np.isfinite(expected)], atol=1e-4)
    assert f"neuron {model.labels_[70]} fires first" in figure.axes[0].get_title()


def test_potential_equals_threshold_at_firing_time(model):
    lines, j = pictures.membrane_potentials(model, ROW).axes[0].lines, model.labels_[70]
    potential, threshold = lines[3 * j : 3 * j + 2]
    assert np.interp(model.transform(ROW)[0, j], *potential.get_data()) == pytest.approx(threshold.get_ydata()[0], 1e-4)


def test_circuit_shows_one_spike_per_firing_neuron(model):
    pulses = pictures.circuit_signals(model, ROW).axes[1].collections
    assert [len(pulse.get_segments()) for pulse in pulses] == np.isfinite(model.transform(ROW)[0]).tolist()


def test_silent_network_is_drawn(model, tmp_path):
    model = deepcopy(model)
    model.network_.layer.thresholds[:] = 1e4
    assert pictures.membrane_potentials(model, ROW, path=tmp_path / "u.png").axes[1].get_title() == "none fires"
    assert pictures.spike_raster(model, ROW).axes[0].get_title() == "none fires"


def test_weight_maps_match_weights(model, tmp_path):
    figure = pictures.weight_maps(model, features=[0, INVALID_MATHTEXT], neurons=[2], path=tmp_path / "weights.png")
    weights = model.network_.layer.synapse.weights
    assert_allclose(figure.axes[0].collections[0].get_array(), weights[2, 0])
    assert_allclose(figure.axes[1].collections[0].get_array(), weights[2, 2, :2])


def test_the_window_peaks_at_alpha_and_is_zero_nu_from_it():
    window = pictures.learning_window(SpikingClusterer(learning=Averaging(alpha=-3, nu=2))).axes[0].lines[0]
    assert_allclose(np.interp([-5, -3, -1], *window.get_data()), [0, 1, 0], atol=1e-3)


def test_subsynapse_responses_match_closed_form(tmp_path):
    impulse, magnitude, _ = pictures.responses(
        {INVALID_MATHTEXT: analog.subsynapse(2, 4, 3)}, path=tmp_path / "g.png"
    ).axes
    assert_allclose(np.interp([3.9, 7], *impulse.lines[0].get_data()), [0, 2], atol=1e-3)
    assert np.interp(1 / 3, *magnitude.lines[0].get_data()) == pytest.approx(20 * np.log10(3 * np.e), abs=1e-3)


def test_invalid_arguments_raise(model, tmp_path):
    for call, message in [
        (lambda: pictures.spike_raster(model, IRIS), "one pattern; got 150"),
        (lambda: pictures.receptive_fields(model, features=["e"]), "no feature 'e'"),
        (lambda: pictures.weight_maps(model, neurons=[3]), "from 0 to 2"),
        (lambda: pictures.weight_maps(model, neurons=[0] * 13), "1 to 12 neurons"),
        (lambda: pictures.learning_window(model, path=tmp_path / "window.xyz"), "not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not list(tmp_path.iterdir())
    with pytest.raises(NotFittedError):
        pictures.weight_maps(SpikingClusterer())


def test_matplotlib_is_optional_and_pyplot_is_never_loaded():
    code = """
import sys, snn_torch
assert not {"matplotlib", "snn_torch.analog", "snn_torch.cmeans"} & set(sys.modules)
sys.modules["matplotlib"] = None
try:
    import snn_torch.pictures
except ImportError as error:
    print(error)
del sys.modules["matplotlib"]
import snn_torch.pictures
snn_torch.pictures.learning_window(snn_torch.SpikingClusterer())
assert "matplotlib.pyplot" not in sys.modules
"""
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    assert 'pip install ".[plot]"' in process.stdout

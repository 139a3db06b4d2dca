"""The exported circuit in ngspice, against the network that it came from."""

import shutil
import subprocess
from copy import deepcopy

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

from snn_torch import SpikingClusterer, analog

IRIS = load_iris().data
SPECIAL_NAMES = [
    'a\n.control\nshell touch "ran"\n.endc',
    "b\r.include missing.cir\\\\",
    "größe\u2028{1/0} $x; \0",
    "*# quit" * 999,
]

needs_ngspice = pytest.mark.skipif(not shutil.which("ngspice"), reason="ngspice is not installed")


@pytest.fixture(scope="module")
def models():
    return {
        rule: SpikingClusterer(3, learning=rule, binding=False, random_state=0).fit(IRIS)
        for rule in ("averaging", "published")
    }


@pytest.fixture
def network(models):
    return models["averaging"].network_


@needs_ngspice
@pytest.mark.parametrize("rule", ["averaging", "published"])
def test_ngspice_matches_network_winners_and_times(models, rule):
    model, network = models[rule], models[rule].network_
    # Two patterns of each species, and the three with the smallest winning margins.
    rows = IRIS[[*range(0, 150, 25), *np.diff(np.sort(model.transform(IRIS))[:, :2])[:, 0].argsort()[:3]]]
    measured = analog.run_spice(network, rows)
    assert np.array_equal(measured.times.argmin(1), model.predict(rows))
    assert np.array_equal(measured.last, measured.times)

    # The torch soma has a discretisation error at its default step, so compare at a finer one.
    fine_step_times = analog.with_step(network.layer, 1 / 64)(network.encoder(torch.tensor(rows))).numpy()
    spread = np.ptp(fine_step_times[np.isfinite(fine_step_times)])
    for reference in (fine_step_times, analog.exact_times(network, rows)):
        np.testing.assert_allclose(measured.times, reference, rtol=0, atol=0.02 * spread)

    if network.layer.clock.weight:  # with a clock, that error is nearly constant and cancels in the gaps
        gaps = (times - times.min(1, keepdims=True) for times in (measured.times, model.transform(rows)))
        np.testing.assert_allclose(*gaps, rtol=0, atol=0.02 * spread)


@needs_ngspice
def test_feedback_loop_and_silent_neuron_match_simulation(network):
    network, short_refractory = deepcopy(network), analog.Refractory(weight=300, tau=1.5)
    network.layer.thresholds[2] = 1000
    measured, simulation = (
        analog.run_spice(network, IRIS[0], short_refractory),
        analog.simulate(network, IRIS[0], 1 / 512, short_refractory),
    )
    assert simulation.counts[0, 0] > 1
    assert measured.last[0, 0] == pytest.approx(simulation.t[simulation.spikes[0, 0] > 0][-1], abs=0.1)
    assert measured.times[0, 2] == np.inf


def test_netlist_uses_only_basic_elements(network):
    element_types = [
        line[0] for line in analog.netlist(network, IRIS[0]).splitlines()[1:] if line and line[0] not in "*."
    ]
    assert set(element_types) == set("CDEGRSTVX")
    assert element_types.count("G") > network.layer.synapse.weights.count_nonzero()


def test_the_names_of_raw_features_describe_the_components_of_elliptical_clusters():
    network = SpikingClusterer(3, random_state=0).fit(IRIS).network_
    assert '"component 1 of a, b, c, d"' in analog.netlist(network, IRIS[0], ["a", "b", "c", "d"])


def test_names_are_escaped_in_comments(network):
    plain, named = (analog.netlist(network, IRIS[0], names).splitlines() for names in (None, SPECIAL_NAMES))
    changed = [line for line, plain_line in zip(named, plain, strict=True) if line != plain_line]
    assert len(changed) == 4
    for line in changed:
        assert line.startswith("* The receptive") and line.endswith('"')
        assert line.isascii() and line.isprintable() and len(line) < 200


@needs_ngspice
def test_saved_netlist_with_special_names_runs(network, tmp_path):
    analog.write_netlist(tmp_path / "iris.cir", network, IRIS[0], SPECIAL_NAMES)
    process = subprocess.run(
        ["ngspice", "-b", "-n", "iris.cir"], cwd=tmp_path, capture_output=True, encoding="utf-8", check=True
    )
    assert all(f"first{j} " in process.stdout for j in range(3))
    assert [path.name for path in tmp_path.iterdir()] == ["iris.cir"]


def test_invalid_arguments_and_missing_ngspice_raise(network, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="one pattern; got 2 rows"):
        analog.netlist(network, IRIS[:2])
    with pytest.raises(ValueError, match="each of the 4 features"):
        analog.netlist(network, IRIS[0], ["a"])
    with pytest.raises(ValueError, match="time steps"):
        analog.netlist(network, IRIS[0], refractory=analog.Refractory(delay=1e-6))
    wide = SpikingClusterer(8, binding=False, n_init=1, max_epochs=1, random_state=0).fit(np.tile(IRIS, 25))
    with pytest.raises(ValueError, match="holds up to 100,000"):
        analog.netlist(wide.network_, np.tile(IRIS[0], 25))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="apt install ngspice"):
        analog.run_spice(network, IRIS[0])

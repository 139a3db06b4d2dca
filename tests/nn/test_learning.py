import numpy as np
import pytest
import torch
from torch.testing import assert_close

from snn_torch import Averaging, Coding, Synapses
from snn_torch.functional.hebbian import learning_window, neighbourhood
from snn_torch.functional.ranges import create_linear_scale
from snn_torch.kernels.histograms import NeuronHistograms
from snn_torch.nn import AveragingRule, CrispHead, PopulationEncoder
from snn_torch.seeding import revive


def make_rule(feature_count, coding=None, **options):
    return AveragingRule(
        PopulationEncoder(
            create_linear_scale(torch.zeros(feature_count), torch.ones(feature_count)), coding or Coding()
        ),
        **options,
    )


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("kind", ["winner", "gaussian", "paraboloid", "mexican_hat"])
def test_update_from_counts_matches_hebbian_rule_on_dense_spikes(rng, kind, backend):
    rule, x, width, settings = make_rule(2, backend=backend), torch.tensor(rng.random((300, 2))), 0.01, Averaging()
    batch = rule.encode_values(x)
    neurons = NeuronHistograms(rule.initialise_histograms(batch.levels[:3]).histograms, torch.full((3,), 40.0))
    network = rule.network(neurons.histograms, CrispHead())
    before, spikes = network.layer.synapse.weights, rule.encoder(x)
    times = network.layer(spikes)
    phi = neighbourhood((times - times.amin(1, keepdim=True)) / 0.25 / width, kind)
    lags = spikes[..., None] + torch.arange(12) - 10.125
    window = torch.where(lags.isinf(), 0, learning_window(lags, settings.alpha, settings.beta, settings.nu))
    window *= before[0].max() / window[0].max()  # calibrate the scale on a neuron that has learnt only row 0
    change = torch.einsum("rj,rjilp->jilp", phi, window[:, None] - before)
    expected = before + change / (0.5 * 40 + phi.abs().sum(0))[:, None, None, None]

    statistics, _ = rule.compete(neurons.histograms, batch, torch.tensor([width]), kind)
    after = rule.parameters(rule.update(neurons, statistics, keep=0.5).histograms)[0]
    assert (after - before).abs().max() > 0.1 * before.max()
    assert_close(after, expected.float(), rtol=0, atol=1e-3 * float(before.max()))


def test_counts_of_many_batches_do_not_overflow():
    batch = (rule := make_rule(1)).encode_values(torch.zeros(2**18, 1))
    counts = rule.compete(rule.initialise_histograms(batch.levels[:1]).histograms, batch, torch.zeros(1))[0].counts
    assert int((counts + counts + counts).max()) == 3 * int(counts.max()) > 2**31


def test_counts_add_across_batches(rng):
    rule, x = make_rule(3), torch.tensor(rng.random((500, 3)))
    histograms = rule.initialise_histograms(rule.encode_values(x[:4]).levels).histograms
    total, *parts = (
        rule.compete(histograms, rule.encode_values(rows), torch.tensor([0.01]), "gaussian")[0]
        for rows in (x, x[:123], x[123:])
    )
    for name in ("counts", "mass", "wins"):
        assert torch.equal(getattr(total, name), sum(getattr(part, name) for part in parts))


@pytest.mark.parametrize("coding", [Coding(), Coding(6, 0, dead_zone=0)])
def test_neuron_on_each_level_wins_it_with_zero_lateness(coding):
    rule = make_rule(1, coding)
    batch = rule.encode_values(torch.linspace(0, 1, 256)[:, None])
    lateness = rule.compute_lateness(rule.initialise_histograms(batch.levels).histograms, batch)
    assert lateness.argmin(1).tolist() == list(range(256))
    assert not lateness.diag().any()


def test_lateness_approximates_squared_distance():
    rule = make_rule(2)
    batch = rule.encode_values((torch.tensor([[0, 0], [4, 0], [8, 0], [0, 4], [4, 4]]) + 100) / 255)
    lateness = rule.compute_lateness(rule.initialise_histograms(batch.levels[:1]).histograms, batch)[:, 0]
    assert_close(lateness / lateness[1], torch.tensor([0.0, 1, 4, 1, 2]), rtol=0.1, atol=0)


def test_clock_makes_every_neuron_fire_within_one_step(rng):
    rule, x = make_rule(4), torch.tensor(rng.integers(2, size=(40, 4)) * 1.0)
    times = rule.network(rule.initialise_histograms(rule.encode_values(x[:6]).levels).histograms, CrispHead())(x)
    assert ((times > 10) & (times < 10.25)).all()


def test_idle_neuron_keeps_weights_until_revived(rng):
    rule = make_rule(1)
    batch, winner_only = rule.encode_values(torch.tensor(rng.random((200, 1)))), torch.zeros(1)
    neurons = rule.initialise_histograms(batch.levels[[0, 0, 0]])
    statistics, _ = rule.compete(neurons.histograms, batch, winner_only)
    assert statistics.wins.tolist() == [200, 0, 0]
    neurons, before = rule.update(neurons, statistics, keep=0.0), neurons
    assert torch.equal(neurons.histograms[1:], before.histograms[1:])
    revived = revive(rule, neurons, batch, 1, np.random.default_rng(0))
    assert rule.compete(revived.histograms, batch, winner_only)[0].wins.min() > 0


def test_invalid_settings_raise():
    with pytest.raises(ValueError, match="must span more than t_max"):
        make_rule(1, synapses=Synapses(delays=5))
    with pytest.raises(ValueError, match="strengthens no spike"):
        make_rule(1, settings=Averaging(alpha=-100))
    with pytest.raises(ValueError, match="integer multiple"):
        make_rule(1, Coding(tick=0.1))

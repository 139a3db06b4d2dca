"""The spiking layer as a graph of the Neuromorphic Intermediate Representation (NIR)."""

import io
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn_torch.io.atomic import open_atomically
from snn_torch.nn.network import SpikingNetwork
from snn_torch.settings.checks import check_number, check_on_grid
from snn_torch.shapes import Patterns

DEFAULT_TIME_STEP = 2.0**-12  # in the network's time units
SIMULATOR_DT = 1e-4  # seconds per time step; snnTorch's importer assumes this value
# Bounds on a neuron's potential above the mean, after the gain. The mean is about 3 below the threshold until the clock
# arrives. The first bound prevents spikes before then, and the second keeps them near the middle of the clock's step.
_MAX_EARLY_DEVIATION, _MAX_FIRING_DEVIATION = 2.0, 0.5
_MAX_GAIN = 256.0


def export_nir(
    network: SpikingNetwork,
    centres: Patterns,
    path: Path,
    time_step: float = DEFAULT_TIME_STEP,
    gain: float | None = None,
) -> None:
    """`centres` are the clusters' centres, from which `choose_gain` finds a `gain` that is None."""
    if find_spec("nir") is None:
        raise ModuleNotFoundError('NIR export needs nir: run `pip install ".[nir]"` in a clone', name="nir")
    import nir

    graph = build_graph(network, time_step, choose_gain(network, centres) if gain is None else gain)
    nir.write(buffer := io.BytesIO(), graph)
    with open_atomically(path) as file:
        file.write(buffer.getbuffer())


def choose_gain(network: SpikingNetwork, centres: Patterns) -> float:
    """The largest power of 2 at which the neurons still fire in the clock's step for `centres`; 1 without a clock."""
    layer = network.layer
    if not layer.clock.weight or len(layer.thresholds) == 1:
        return 1.0
    clock_step = round(layer.clock.delay / layer.synapse.settings.step)
    max_deviation = torch.full((clock_step + 1,), _MAX_EARLY_DEVIATION)
    max_deviation[-1] = _MAX_FIRING_DEVIATION
    gain = _MAX_GAIN
    for spikes in network.encoder(centres):
        margins = (layer.sum_responses(spikes) - layer.thresholds[:, None])[:, : clock_step + 1].cpu()
        gain = min(gain, float((max_deviation / (margins.amax(0) - margins.mean(0)).abs()).min()))
    return 2.0 ** math.floor(math.log2(max(gain, 1)))


def build_graph(network: SpikingNetwork, time_step: float = DEFAULT_TIME_STEP, gain: float = 1.0) -> Any:
    """A `nir.NIRGraph` with a Delay and a Linear node for each subsynapse delay, which all feed one CubaLIF node.

    The input channels are the encoder's spikes, flattened, and then the clock, which fires at 0. A spike is a pulse of
    height 1 that lasts one `time_step`, which maps to `SIMULATOR_DT` seconds.

    `gain` multiplies each neuron's difference from the mean neuron, in weights and in threshold. The neurons keep their
    order, and fire `gain` times as far apart.
    """
    import nir

    layer, settings = network.layer, network.layer.synapse.settings
    check_number("time_step", time_step, 0, settings.tick, "(]", reason="the synapses' tick")
    check_on_grid("the synapses' tick", settings.tick, "time_step", time_step)
    check_number("gain", gain, 1, math.inf, "[)")
    weights, delays = _build_subsynapses(network)
    thresholds = layer.thresholds.double().numpy(force=True)
    weights += (gain - 1) * (weights - weights.mean(1, keepdims=True))
    thresholds = thresholds + (gain - 1) * (thresholds - thresholds.mean())
    if (thresholds <= 0).any():
        raise ValueError(f"NIR export needs thresholds above 0; got {thresholds.min():g} with gain={gain:g}")
    _, neuron_count, channel_count = weights.shape
    tau_steps, ones = settings.tau / time_step, np.ones(neuron_count)
    # With r = w_in = tau / dt, a pulse gives v = (t / dt) exp(-t / tau), which is equation 4 times tau / (e dt).
    # Dividing by the thresholds makes them all 1, since some importers take only one threshold per node.
    weights *= math.e / tau_steps / thresholds[:, None]
    tau = tau_steps * SIMULATOR_DT * ones

    nodes = {"input": nir.Input(np.array([channel_count]))}
    edges = []
    for index, (branch_weights, branch_delays) in enumerate(zip(weights, delays, strict=True)):
        delay_name, weights_name = f"delay_{index}", f"weights_{index}"
        nodes[delay_name] = nir.Delay(branch_delays / time_step * SIMULATOR_DT)
        nodes[weights_name] = nir.Linear(branch_weights.astype(np.float32))
        edges += [("input", delay_name), (delay_name, weights_name), (weights_name, "neurons")]
    nodes["neurons"] = nir.CubaLIF(
        tau_syn=tau, tau_mem=tau, r=tau_steps * ones, v_leak=0 * ones, v_threshold=ones, w_in=tau_steps * ones
    )
    last_name = "neurons"
    if network.assemblies is not None:
        assemblies, last_name = network.assemblies.numpy(force=True), "assemblies"
        nodes[last_name] = nir.Linear((np.unique(assemblies)[:, None] == assemblies).astype(np.float32))
        edges.append(("neurons", last_name))
    nodes["output"] = nir.Output(np.array(nodes[last_name].output_type["output"]))
    step_count = round((settings.steps - 1) * settings.step / time_step) + 1
    metadata = {"dt": SIMULATOR_DT, "time_step": float(time_step), "step_count": step_count, "gain": float(gain)}
    return nir.NIRGraph(nodes, [*edges, (last_name, "output")], metadata)


def _build_subsynapses(network: SpikingNetwork) -> tuple[np.ndarray, np.ndarray]:
    """Weights as [delays, neurons, channels] and delays as [delays, channels]. The clock uses the first branch."""
    synapse, clock = network.layer.synapse, network.layer.clock
    weights = synapse.weights.double().flatten(1, 2).permute(2, 0, 1).numpy(force=True)
    weights = np.pad(weights, [(0, 0), (0, 0), (0, 1)])
    delays = synapse.settings.delay_step * np.arange(len(weights))[:, None].repeat(weights.shape[2], 1)
    weights[0, :, -1], delays[0, -1] = clock.weight, clock.delay
    return weights, delays

"""Run exported NIR graphs in snnTorch, and compare the first spikes with the model's, by time step."""

import tempfile
from collections import deque
from pathlib import Path

import nir
import nirtorch
import numpy as np
import torch
from sklearn.datasets import load_iris
from snntorch.import_nir import import_from_nir

from snn_torch import SpikingClusterer

TIME_STEP_EXPONENTS = (5, 8, 10, 12)


class DelayLine(torch.nn.Module):
    """`nir.Delay`, which snnTorch does not import."""

    def __init__(self, node, dt):
        super().__init__()
        steps = torch.from_numpy(node.delay / dt).round().long()
        self.taps = [(delay, steps == delay) for delay in steps.unique().tolist()]
        self.length, self.history = int(steps.max()) + 1, None

    def forward(self, spikes):
        if self.history is None:
            self.history = deque([torch.zeros_like(spikes)] * self.length, self.length)
        self.history.append(spikes)
        delayed = self.history[0]
        for delay, is_delayed in self.taps[:-1]:
            delayed = torch.where(is_delayed, self.history[-1 - delay], delayed)
        return delayed


@torch.inference_mode()
def simulate_firing_times(path, input_times):
    """Each output's first spike for the encoder's `input_times`; inf if it comes after every row has a winner."""
    graph = nir.read(path)
    dt, time_step = graph.metadata["dt"], graph.metadata["time_step"]
    node_map = {
        nir.Delay: lambda node: DelayLine(node, dt),
        nir.CubaLIF: lambda node: import_from_nir(nir.NIRGraph.from_list(node)),
    }
    simulator, state = nirtorch.nir_to_torch(graph, node_map), None
    input_steps = (torch.nn.functional.pad(input_times.flatten(1), (0, 1)) / time_step).round()  # the clock is last
    pulses = {step: (input_steps == step).float() for step in input_steps.unique().tolist()}
    silence = torch.zeros(input_steps.shape)
    times = torch.full((len(input_steps), *graph.output_type["output"]), torch.inf)
    for step in range(graph.metadata["step_count"]):
        spikes, state = simulator(pulses.get(step, silence), state)
        if spikes.any():
            times = times.where(spikes == 0, times.clamp(max=step * time_step))
            if times.isfinite().any(1).all():
                break
    return times.numpy()


def compute_agreement(times, labels):
    """The fraction of rows in which exactly the labelled cluster fires first. A tie counts as an error."""
    is_first = np.isfinite(times) & (times == times.min(1, keepdims=True))
    return (is_first == (labels[:, None] == np.arange(times.shape[1]))).all(1).mean()


def measure_export(model, x, time_step):
    with tempfile.TemporaryDirectory() as directory:
        model.export_nir(path := Path(directory, "model.nir"), time_step)
        times = simulate_firing_times(path, model.network_.encoder(torch.from_numpy(x)))
    errors = np.abs(times.min(1) - model.transform(x).min(1))
    return compute_agreement(times, model.labels_), errors[np.isfinite(errors)].max()


if __name__ == "__main__":
    from common import print_heading, print_row

    x = load_iris().data
    rules = ("averaging", "published")
    columns = [f"{rule}: {figure}" for rule in rules for figure in ("same first spike", "time error")]
    print_heading("Iris, seed 0", "time_step", *columns)
    models = [SpikingClusterer(3, learning=rule, binding=False, random_state=0).fit(x) for rule in rules]
    for exponent in TIME_STEP_EXPONENTS:
        results = [measure_export(model, x, 2.0**-exponent) for model in models]
        cells = [cell for agreement, error in results for cell in (f"{agreement:.1%}", f"{error:.2g}")]
        print_row(f"1/{2**exponent}", *cells)

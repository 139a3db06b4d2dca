"""Firing times as ngspice measures them at the circuit's outputs."""

import re
import shutil
import subprocess
import tempfile
from typing import Any, NamedTuple

import numpy as np

from snn_torch.analog.circuit import DEFAULT_REFRACTORY, Circuit, Refractory, compute_input_spikes
from snn_torch.analog.spice import PULSE_WIDTH, TIME_UNIT, format_netlist
from snn_torch.analog.transfer import Array
from snn_torch.nn import SpikingNetwork


class MeasuredTimes(NamedTuple):
    """Each output's first and last spike, as [rows, neurons] in the network's time; +inf for a silent neuron."""

    times: Array
    last: Array


def run_spice(network: SpikingNetwork, x: Any, refractory: Refractory = DEFAULT_REFRACTORY) -> MeasuredTimes:
    """Run each row's netlist in ngspice. The input triangles' constant lag is subtracted from the times."""
    circuit = Circuit.from_network(network)
    spikes = compute_input_spikes(network, x)
    times = np.full((2, len(spikes), len(circuit.thresholds)), np.inf)
    for row, pattern in enumerate(spikes):
        output = _run_ngspice(format_netlist(circuit, pattern, refractory))
        for edge, neuron, seconds in re.findall(r"^(first|last)(\d+) *= *(\S+)", output, re.MULTILINE):
            times[int(edge == "last"), row, int(neuron)] = float(seconds) / TIME_UNIT - PULSE_WIDTH * circuit.tau / 2
    return MeasuredTimes(*times)


def _run_ngspice(netlist: str) -> str:
    if (program := shutil.which("ngspice")) is None:
        raise FileNotFoundError("ngspice is not on the PATH: install it, for example with `apt install ngspice`")
    with tempfile.TemporaryDirectory() as directory:
        command = [program, "-b", "-n"]  # -n skips the user's start-up file
        process = subprocess.run(command, input=netlist, cwd=directory, capture_output=True, errors="replace")
    # An aborted run prints no measurements, which would be read as silent neurons.
    if process.returncode or "aborted" in process.stderr:
        raise RuntimeError(f"ngspice failed: {' '.join(process.stderr.split())[-300:]}")
    return process.stdout

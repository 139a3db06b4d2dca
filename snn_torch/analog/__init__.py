"""The analog-digital architecture (equations 16 to 31): transfer functions, time-domain simulation and a netlist."""

from snn_torch.analog.circuit import Refractory, trained_synapse, with_step
from snn_torch.analog.exact import exact_times
from snn_torch.analog.ngspice import run_spice
from snn_torch.analog.simulation import Simulation, simulate
from snn_torch.analog.spice import netlist, write_netlist
from snn_torch.analog.transfer import (
    Delayed,
    critically_damped,
    damped,
    feedback,
    multiple_synapse,
    response_unit,
    subsynapse,
    triangle,
)

__all__ = [
    "Delayed",
    "Refractory",
    "Simulation",
    "critically_damped",
    "damped",
    "exact_times",
    "feedback",
    "multiple_synapse",
    "netlist",
    "response_unit",
    "run_spice",
    "simulate",
    "subsynapse",
    "trained_synapse",
    "triangle",
    "with_step",
    "write_netlist",
]

"""A trained network as a SPICE netlist of sources, RC sections, gains, delay lines, switches and diodes."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snn_torch.analog.circuit import DEFAULT_REFRACTORY, Circuit, Refractory, compute_input_spikes, convert_to_row
from snn_torch.analog.transfer import Array, compute_response_gain
from snn_torch.io.atomic import open_atomically
from snn_torch.nn import SpikingNetwork

TIME_UNIT = 1e-3  # seconds per unit of network time
_VOLTAGE_UNIT = 1e-2  # volts per unit of potential
PULSE_WIDTH = 1 / 96  # of an input triangle, in units of tau; the circuit lags by half of it

_MAX_SUBSYNAPSES = 100_000
_MAX_STEPS = 100_000
_IMPEDANCE = 1e3  # of the delay lines, in ohms
_MAX_STEP = 1 / 96  # in units of tau
_MAX_NAME_LENGTH = 60

_SUBCIRCUITS = """
* A critically damped unit, gain / (tau s + 1)^2: two RC sections, each driven by a transconductor.
.subckt damped in out params: tau=1 gain=1
G1 0 mid in 0 {gain/10k}
R1 mid 0 10k
C1 mid 0 {tau/10k}
G2 0 out mid 0 {1/10k}
R2 out 0 10k
C2 out 0 {tau/10k}
.ends

* A buffered delay line with a matched load.
.subckt lag in out params: td=1
E1 drive 0 in 0 1
T1 drive 0 out 0 Z0=1k TD={td} REL=10
R1 out 0 1k
.ends

* A soma: u less the after-potential is compared with theta, and a rising crossing gives one spike.
.subckt soma u spike params: theta=1 wsap=1 dspike=1 tausap=1
Esum membrane 0 u after 1
Vtheta threshold 0 {theta}
* The relay: a comparator that closes a switch.
Ecompare control 0 membrane threshold 1e6
Vsupply supply 0 1
Srelay supply closed control 0 contact
Rrelay closed 0 1k
* The differentiator turns a step of 1 V into a pulse whose area is RC = dspike / 4.
Cslope closed slope {dspike/4/100k}
Rslope slope 0 100k
* The diode blocks the negative pulse from the relay's opening.
Ebuffer anode 0 slope 0 1
Dspike anode spike rectifier
Rspike spike 0 10k
* The refractory feedback: a delay, a critically damped unit and a gain, which allows for the pulse's area.
Xdelay spike late lag td={dspike}
Xafter late after damped tau={tausap} gain={wsap/(dspike/4)}
.ends
.model contact SW(VT=0 VH=1m RON=0.1 ROFF=1e9)
.model rectifier D(IS=1n N=0.02)
"""


def netlist(
    network: SpikingNetwork,
    pattern: Any,
    names: Sequence[str] | None = None,
    refractory: Refractory = DEFAULT_REFRACTORY,
) -> str:
    """The circuit with one pattern at its inputs. `names`, one for each feature, go into comments."""
    circuit = Circuit.from_network(network)
    spikes = compute_input_spikes(network, convert_to_row(network, pattern))[0]
    if (space := network.encoder.space) is not None and names is not None and len(names) == len(space.knots):
        names = [f"{component} of {', '.join(map(str, names))}" for component in space.names]
    return format_netlist(circuit, spikes, refractory, names)


def write_netlist(
    path: str | os.PathLike[str],
    network: SpikingNetwork,
    pattern: Any,
    names: Sequence[str] | None = None,
    refractory: Refractory = DEFAULT_REFRACTORY,
) -> None:
    """Save `netlist`, for `ngspice -b PATH`."""
    text = netlist(network, pattern, names, refractory)
    with open_atomically(Path(path)) as file:
        file.write(text.encode("ascii"))


def format_netlist(circuit: Circuit, spikes: Array, refractory: Refractory, names: Sequence[str] | None = None) -> str:
    if (count := circuit.weights.size) > _MAX_SUBSYNAPSES:
        raise ValueError(f"the network has {count:,} subsynapses; a netlist holds up to {_MAX_SUBSYNAPSES:,}")
    if names is not None and (isinstance(names, str) or len(names) != len(spikes)):
        raise ValueError(f"names must list one name for each of the {len(spikes)} features")
    lag = PULSE_WIDTH * circuit.tau / 2
    lag_seconds = lag * TIME_UNIT
    lines = [
        "Spiking neural network",
        f"* A unit of time is {TIME_UNIT} s, and a unit of potential {_VOLTAGE_UNIT} V. Indices count from 0.",
        f"* Input spikes are triangles that start at their firing times, so every output lags by {lag_seconds:.9g} s.",
        _SUBCIRCUITS,
        *_format_inputs(circuit, spikes, names),
    ]
    weight, delay, tau = circuit.resolve_feedback(refractory)
    gain = weight * _VOLTAGE_UNIT * TIME_UNIT
    loop = f"wsap={gain:.9g} dspike={delay * TIME_UNIT:.9g} tausap={tau * TIME_UNIT:.9g}"
    for j, threshold in enumerate(circuit.thresholds):
        lines += _format_synapses(circuit, j)
        lines.append(f"Xsoma{j} u{j}_0 out{j} soma theta={threshold * _VOLTAGE_UNIT:.9g} {loop}")
    # A delay line interpolates its earlier samples, so the time step must be shorter than its delay.
    step = TIME_UNIT * min(_MAX_STEP * circuit.tau, delay / 4, *np.diff(circuit.delays) / 4)
    if (step_count := circuit.duration * TIME_UNIT / step) > _MAX_STEPS:
        advice = "increase tau, delay_step or the refractory delay"
        raise ValueError(f"the netlist would need {step_count:,.0f} time steps; the limit is {_MAX_STEPS:,}: {advice}")
    lines.append("\n.options noinit reltol=1e-5")  # the default tolerance blurs spikes that are 1e-4 apart
    lines.append(f".tran {step:.9g} {(circuit.duration + lag) * TIME_UNIT:.9g} 0 {step:.9g}")
    for j in range(len(circuit.thresholds)):
        lines.append(f".meas tran first{j} WHEN v(out{j})=0.5 RISE=1")
        lines.append(f".meas tran last{j} WHEN v(out{j})=0.5 RISE=LAST")
    return "\n".join([*lines, ".end", ""])


def _format_inputs(circuit: Circuit, spikes: Array, names: Sequence[str] | None) -> Iterator[str]:
    """For each receptive neuron, a triangle source and the unit that turns it into a postsynaptic potential."""
    width = PULSE_WIDTH * circuit.tau
    gain = compute_response_gain(circuit.tau, width) * _VOLTAGE_UNIT
    unit = f"damped tau={circuit.tau * TIME_UNIT:.9g} gain={gain:.9g}"

    def format_source(name: str, time: float) -> Iterator[str]:
        start, peak, end = (time + width * np.array([0, 0.5, 1])) * TIME_UNIT
        wave = f"PWL({start:.12g} 0 {peak:.12g} 1 {end:.12g} 0)" if np.isfinite(time) else "0"
        yield f"V{name} in{name} 0 {wave}"
        yield f"X{name} in{name} psp{name} {unit}"

    for i, pool in enumerate(spikes):
        # JSON gives quoted printable ASCII, so a name cannot end the comment line or continue it onto the next.
        suffix = "" if names is None else f", {json.dumps(str(names[i])[:_MAX_NAME_LENGTH])}"
        yield f"* The receptive neurons of feature {i}{suffix}"
        for field, time in enumerate(pool):
            yield from format_source(f"{i}_{field}", time)
    if circuit.clock.weight:
        yield "* The clock: a spike that the pattern does not change, at the time of its delay"
        yield from format_source("clock", circuit.clock.delay)


def _format_synapses(circuit: Circuit, j: int) -> Iterator[str]:
    """Transconductors feed the taps of one delay line. Current flows both ways, so a tap has half the impedance."""
    last_tap, conductance = len(circuit.delays) - 1, 2 / _IMPEDANCE
    yield f"\n* Neuron {j}: a delay line that sums into u{j}_0. G{j}_FEATURE_FIELD_TAP is a subsynapse's weight."
    yield f"Rnear{j} u{j}_0 0 {_IMPEDANCE:g}"
    for p, gap in enumerate(np.diff(circuit.delays)):
        yield f"T{j}_{p} u{j}_{p + 1} 0 u{j}_{p} 0 Z0={_IMPEDANCE:g} TD={gap * TIME_UNIT:.9g} REL=10"
    yield f"Rfar{j} u{j}_{last_tap} 0 {_IMPEDANCE:g}"
    for i, field, p in np.argwhere(circuit.weights[j]):
        yield f"G{j}_{i}_{field}_{p} 0 u{j}_{p} psp{i}_{field} 0 {circuit.weights[j, i, field, p] * conductance:.9g}"
    if circuit.clock.weight:
        yield f"G{j}_clock 0 u{j}_0 pspclock 0 {circuit.clock.weight * conductance:.9g}"

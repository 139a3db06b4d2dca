"""The network's options as frozen dataclasses. Each is validated on construction, so other code need not check it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from snn_torch.settings.checks import check_choice, check_count, check_number, check_on_grid

NEIGHBOURHOODS = ("winner", "gaussian", "paraboloid", "mexican_hat")
HEADS = ("fuzzy", "possibilistic", "crisp")


def _cast_float_fields(record: Any) -> None:
    """Cast integers and NumPy scalars to float, so that torch's type promotion does not depend on the input type."""
    for option in fields(record):
        if option.type in (float, float | None) and (value := getattr(record, option.name)) is not None:
            object.__setattr__(record, option.name, float(value))


@dataclass(frozen=True)
class Coding:
    """Population coding (equations 1 and 2). Widths are in units of a feature's range."""

    narrow_fields: int | Sequence[int] = 10  # one number for all features, or one for each
    wide_fields: int | Sequence[int] = 2
    narrow_width: float = 0.22
    wide_width: float = 0.67
    dead_zone: float = 0.02
    t_max: float = 10.0
    tick: float = 0.03125  # spike times are floored to this; 1 gives the chapter's integer times

    def __post_init__(self) -> None:
        for name, min_size in (("narrow_fields", 3), ("wide_fields", 0)):
            sizes = getattr(self, name)
            if isinstance(sizes, Collection) and not isinstance(sizes, str):
                sizes = tuple(sizes)
                object.__setattr__(self, name, sizes)
            for size in sizes if isinstance(sizes, tuple) else [sizes]:
                check_count(name, size, min_size, 256)
        for name in ("narrow_width", "wide_width", "t_max"):
            check_number(name, getattr(self, name))
        check_number("dead_zone", self.dead_zone, 0, 1, "[)")
        check_number("tick", self.tick, 0, self.t_max)
        _cast_float_fields(self)


# With fields this wide, lateness rises with distance over a feature's whole range, and many features add up evenly.
TABLE_CODING = Coding(narrow_width=0.8)


@dataclass(frozen=True)
class Synapses:
    """The multiple synapse (equations 3 to 6) and its time grid."""

    delays: int = 12
    delay_step: float = 1.0
    tau: float = 3.0
    tick: float = 0.03125  # input spikes and delays lie on this grid
    step: float = 0.25  # a soma samples its potential this often, and interpolates between samples

    def __post_init__(self) -> None:
        check_count("delays", self.delays, 1, 256)
        for name in ("delay_step", "tau", "tick"):
            check_number(name, getattr(self, name))
        check_number("step", self.step, 0, self.tau, "(]")
        check_on_grid("delay_step", self.delay_step, "tick", self.tick)
        check_on_grid("step", self.step, "tick", self.tick)
        _cast_float_fields(self)

    @property
    def longest_delay(self) -> float:
        return (self.delays - 1) * self.delay_step

    @property
    def steps(self) -> int:
        """Samples in a simulation. The delays span the coding interval, so every response has peaked by the last."""
        return math.ceil((2 * self.longest_delay + self.tau) / self.step) + 1

    def check_span(self, coding: Coding) -> None:
        if self.longest_delay <= coding.t_max:
            raise ValueError(
                f"the delays span {self.longest_delay:g}, but must span more than t_max, {coding.t_max:g}, to align "
                "input spikes: use more delays, a longer delay_step or a smaller t_max"
            )


@dataclass(frozen=True)
class Averaging:
    """Temporal Hebbian learning with weight decay: the rate by epoch, and the window (equations 9 and 10)."""

    rate: float = 1.0  # fraction of the distance to its patterns' mean that a neuron moves in the first epoch
    rate_decay: float = 0.99  # the rate is multiplied by this after each epoch
    alpha: float = -4.35
    beta: float = 0.2
    nu: float = 5.0

    def __post_init__(self) -> None:
        check_number("rate", self.rate, 0, 1, "(]")
        _check_rule_fields(self)


@dataclass(frozen=True)
class Published:
    """The chapter's additive rule (equations 7 to 15), with the parameters that it does not specify."""

    kind: str = field(default="published", init=False, repr=False)  # distinguishes it from `Averaging` in files
    rate: float | None = None  # eta in the first epoch; None scales it to the rows that a neuron will win
    rate_decay: float = 0.97  # the rate is multiplied by this after each epoch
    alpha: float = -3.0
    beta: float = 1.5
    nu: float = 2.5
    threshold: float | None = None  # of every neuron; None scales it to the input that a pattern gives
    max_weight: float = 1.0  # weights are clipped to [0, max_weight]
    initial_low: float = 0.9  # initial weights are uniform between these fractions of max_weight
    initial_high: float = 1.0

    def __post_init__(self) -> None:
        for name in ("rate", "threshold"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        check_number("max_weight", self.max_weight)
        check_number("initial_high", self.initial_high, 0, 1, "(]")
        check_number("initial_low", self.initial_low, 0, self.initial_high, "[)", reason="below initial_high")
        _check_rule_fields(self)


def _check_rule_fields(rule: Averaging | Published) -> None:
    check_number("rate_decay", rule.rate_decay, 0, 1, "(]")
    check_number("alpha", rule.alpha, -math.inf, 0)
    check_number("beta", rule.beta)
    check_number("nu", rule.nu)
    _cast_float_fields(rule)


@dataclass(frozen=True)
class Neighbourhood:
    """How much neurons other than the winner learn (equations 11 to 15)."""

    kind: str = "gaussian"
    width: float = (
        0.5  # initial width, in units of the winners' mean lateness, or for `Published` of `compute_width_unit`
    )
    schedule: str = "exponential"  # width x exp(-epoch / gamma); or "geometric": width x gamma ** epoch
    gamma: float | None = None  # None: 3 if exponential, 0.7 if geometric

    def __post_init__(self) -> None:
        check_choice("neighbourhood", self.kind, NEIGHBOURHOODS)
        check_number("width", self.width)
        check_choice("schedule", self.schedule, ("exponential", "geometric"))
        if self.gamma is not None:
            check_number("gamma", self.gamma, 0, 1 if self.schedule == "geometric" else math.inf, "(]")


@dataclass(frozen=True)
class Head:
    """How firing times become memberships (equations 42 to 44)."""

    kind: str = "fuzzy"
    fuzzifier: float = 2.0
    reject: float = 0.0  # a row whose possibilistic memberships are all below this gets no cluster

    def __post_init__(self) -> None:
        check_choice("head", self.kind, HEADS)
        check_number("fuzzifier", self.fuzzifier, 1, math.inf, "[)", reason="1 is crisp, and larger is fuzzier")
        check_number("reject", self.reject, 0, 1, "[)")
        if self.reject and self.kind != "possibilistic":
            raise ValueError(f"reject needs the possibilistic head; got reject={self.reject} with head={self.kind}")
        _cast_float_fields(self)

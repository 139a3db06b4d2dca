"""The linear units as `scipy.signal` systems. Delays are exact, since they are stored beside the rational part."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, signal

from snn_torch.settings.checks import check_number

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Delayed:
    """G(s) = unit(s) sum_p gains_p exp(-delays_p s)."""

    unit: signal.TransferFunction
    gains: Array
    delays: Array

    def __post_init__(self) -> None:
        if self.gains.ndim != 1 or self.gains.shape != self.delays.shape:
            raise ValueError(
                f"expected one weight for each delay; got shapes {self.gains.shape} and {self.delays.shape}"
            )
        if not np.isfinite([self.gains, self.delays]).all() or (self.delays < 0).any():
            raise ValueError("weights and delays must be finite, and no delay negative")

    def __call__(self, s: ArrayLike) -> NDArray[np.complex128]:
        """G at complex frequencies. `1j * omega` gives the frequency response."""
        s = np.asarray(s, complex)
        taps = np.exp(-s[..., None] * self.delays) @ self.gains  # equation 16
        return taps * np.polyval(self.unit.num, s) / np.polyval(self.unit.den, s)

    def impulse(self, t: ArrayLike) -> Array:
        """The response to a Dirac spike at 0, at any times. `signal.impulse` would tie the delays to its grid."""
        system, lags = self.unit.to_ss(), np.asarray(t, float)[..., None] - self.delays
        responses = system.C @ linalg.expm(system.A * lags.clip(min=0)[..., None, None]) @ system.B
        return np.where(lags > 0, responses[..., 0, 0], 0) @ self.gains

    def bode(self, omega: ArrayLike) -> tuple[Array, Array]:
        """Magnitude in dB and unwrapped phase in degrees, at rising angular frequencies."""
        omega = np.asarray(omega, float)
        # Unwrapping needs small phase steps, so remove the shortest delay's phase first and restore it after.
        lag = omega * min(self.delays[self.gains != 0], default=0)
        response = self(1j * omega) * np.exp(1j * lag)
        with np.errstate(divide="ignore"):
            return 20 * np.log10(np.abs(response)), np.degrees(np.unwrap(np.angle(response)) - lag)


def damped(tau_1: float, tau_2: float, gain: float = 1.0) -> signal.TransferFunction:
    """Equations 17 and 18: 1 / ((tau_1 s + 1)(tau_2 s + 1))."""
    for tau in (tau_1, tau_2):
        check_number("a time constant", tau)
    return signal.TransferFunction([gain], np.polymul([tau_1, 1], [tau_2, 1]))


def critically_damped(tau: float, gain: float = 1.0) -> signal.TransferFunction:
    """Equation 19: 1 / (tau s + 1)^2, whose impulse response is (t / tau^2) exp(-t / tau)."""
    return damped(tau, tau, gain)


def triangle(t: ArrayLike, width: float) -> Array:
    """Equation 26: the impulse that approximates a spike at 0. Its peak is 1 and its base is `width`."""
    check_number("width", width)
    return np.maximum(0, 1 - np.abs(2 * np.asarray(t, float) / width))


def compute_response_gain(tau: float, width: float | None = None) -> float:
    """The e tau of equation 20. For triangular impulses of a `width`, it is divided by their area."""
    if width is None:
        return math.e * tau
    check_number("width", width)
    return math.e * tau / (width / 2)


def response_unit(tau: float, width: float | None = None) -> signal.TransferFunction:
    """Equation 21: e tau / (tau s + 1)^2, whose response to a spike, or a triangle of `width`, is equation 4."""
    return critically_damped(tau, compute_response_gain(tau, width))


def subsynapse(weight: float, delay: float, tau: float) -> Delayed:
    """Equations 22 and 23: w exp(-d s) e tau / (tau s + 1)^2."""
    return multiple_synapse([weight], [delay], tau)


def multiple_synapse(weights: ArrayLike, delays: ArrayLike, tau: float) -> Delayed:
    """Equations 24 and 25: subsynapses in parallel."""
    return Delayed(response_unit(tau), np.asarray(weights, float), np.asarray(delays, float))


def feedback(weight: float, delay: float, tau: float) -> Delayed:
    """Equation 30: w_SAP exp(-d_spike s) / (tau_SAP s + 1)^2, from a soma's spike to its after-potential."""
    return Delayed(critically_damped(tau), np.array([weight], float), np.array([delay], float))

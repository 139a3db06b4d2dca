"""The linear units against their closed forms, and against the torch network's synapse."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import signal
from scipy.integrate import trapezoid

from snn_torch import analog
from snn_torch.functional.synapse import spike_response, synaptic_kernel

T = np.linspace(0, 20, 201)


def test_impulse_responses_match_equations_18_and_19():
    assert_allclose(signal.impulse(analog.damped(3, 1), T=T)[1], (np.exp(-T / 3) - np.exp(-T)) / 2, atol=1e-12)
    critical = T / 9 * np.exp(-T / 3)
    assert_allclose(signal.impulse(analog.critically_damped(3), T=T)[1], critical, atol=1e-12)
    assert_allclose(signal.impulse(analog.damped(3, 3 + 1e-7), T=T)[1], critical, atol=1e-7)


def test_multiple_synapse_matches_network_kernel_for_off_grid_delays(rng):
    weights, delays = rng.normal(size=4), rng.uniform(0, 9, 4)
    expected = synaptic_kernel(torch.tensor(weights).view(1, 1, 1, 4), torch.tensor(delays), torch.tensor(T), 2.5)
    assert_allclose(analog.multiple_synapse(weights, delays, 2.5).impulse(T), expected.flatten(), atol=1e-12)


@pytest.mark.parametrize("system", [analog.multiple_synapse([1, -0.4], [0.5, 3], 1.5), analog.feedback(7, 0.25, 1)])
def test_transfer_function_is_laplace_transform_of_impulse_response(system):
    t, s = np.linspace(0, 25, 1001), np.array([0.3, 0.5 + 1j, 0.4 - 2j])
    assert_allclose(system(s), trapezoid(system.impulse(t) * np.exp(-s[:, None] * t), t), rtol=3e-3)


def test_delay_shifts_phase_and_preserves_magnitude():
    omega = np.logspace(-2, 2, 30)
    magnitude, phase = analog.subsynapse(2, 5, tau=3).bode(omega)
    assert_allclose(magnitude, 20 * np.log10(2 * math.e * 3 / (1 + 9 * omega**2)))
    assert_allclose(phase, -np.degrees(2 * np.arctan(3 * omega) + 5 * omega))


def test_triangle_response_converges_at_second_order_in_width():
    t, errors = np.linspace(-1, 7, 321), []
    for width in (0.8, 0.4, 0.2):
        response = signal.lsim(analog.response_unit(3, width), analog.triangle(t, width), t + 1)[1]
        errors.append(np.abs(response - spike_response(torch.tensor(t), 3.0).numpy())[t > 0.5].max())
    assert errors[0] < 0.01
    assert_allclose(np.diff(np.log2(errors)), -2, atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analog.damped(1, 0), "time constant"),
        (lambda: analog.multiple_synapse([1, 2], [0], 3), "one weight for each delay"),
        (lambda: analog.subsynapse(1, -1, 3), "no delay negative"),
        (lambda: analog.response_unit(3, width=0), "width"),
        (lambda: analog.Refractory(delay=0), "refractory delay"),
    ],
)
def test_invalid_parameter_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""Validation of single options. Each error names the option, the allowed values and the actual value."""

import math
import os
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_count(name: str, value: object, minimum: int = 1, maximum: float = math.inf, other: str = "") -> None:
    """Require an integer in [minimum, maximum]. `other` names a further value that the caller accepts."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        alternative = f", or {other}" if other else ""
        raise ValueError(f"{name} must be a whole number {bounds}{alternative}; got {value!r}")


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, brackets: str = "()", reason: str = ""
) -> None:
    """Require a number from `low` to `high`. In `brackets`, "(" and ")" mark open ends, and "[" and "]" closed ones."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    left, right = brackets[0], brackets[1]
    if not (low < number < high or (left == "[" and number == low) or (right == "]" and number == high)):
        suffix = f" ({reason})" if reason else ""
        raise ValueError(f"{name} must be a number in {left}{low}, {high}{right}{suffix}; got {value!r}")


def check_on_grid(name: str, value: float, unit_name: str, unit: float) -> None:
    if not math.isclose(value / unit, round(value / unit)):
        raise ValueError(f"{name} ({value}) must be an integer multiple of {unit_name} ({unit})")


def warn_caller(message: str, category: type[Warning]) -> None:
    """Attribute a warning to the first frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))

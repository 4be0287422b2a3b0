"""Checks of the numbers that configure optimizers and schedules. Each returns a plain Python number."""

import math
import numbers
from typing import Any

from jitgrad.errors import error


def require_within(name: str, value: Any, below: float = math.inf) -> float:
    """From zero up to but not including `below`."""
    if not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0:
        raise error(TypeError, f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value < below:
        raise error(ValueError, f"{name} must be at least 0 and below {below}, not {value}")
    return float(value)


def require_positive(name: str, value: Any) -> float:
    """Infinity is allowed: as a limit it clips nothing."""
    if not (isinstance(value, numbers.Real) and float(value) > 0):
        raise error(ValueError, f"{name} must be a number above 0, not {value!r}")
    return float(value)


def require_count(name: str, value: Any, least: int = 1) -> int:
    """A whole number, which may be written as a float, such as 1e5."""
    if not (isinstance(value, numbers.Real) and float(value).is_integer() and float(value) >= least):
        raise error(ValueError, f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(float(value))

"""The checks and casts that layers make of their options and inputs."""

import operator
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.node import Shape
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions import reductions
from jitgrad.trace.inputs import host_array
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active


def require_size(name: str, value: Any, least: int = 0) -> int:
    """`value` as an int, for a layer's argument that counts something."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise error(TypeError, f"{name} must be an integer, not {value!r}")
    if value < least:
        raise error(ValueError, f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def require_dropout(p: Any) -> Any:
    """A probability of dropout. A traced one is checked when it is drawn with."""
    is_probability = isinstance(p, int | float | np.number | np.ndarray) and not np.ndim(p) and 0 <= p <= 1
    if not (is_probability or (isinstance(p, Operand) and not p.ndim)):
        raise error(ValueError, f"the probability of dropout must be a number from 0 to 1, not {p!r}")
    return p


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether an array of `shape` can be spread over `target` without making it larger."""
    return len(shape) <= len(target) and all(n in (1, full) for n, full in zip(shape[::-1], target[::-1]))


def as_input(x: Any) -> Any:
    """A traced array while recording, and otherwise a NumPy one."""
    return as_array(x) if active.scope else host_array(x)


def cast_like(x: Any, parameter: Any) -> Any:
    """A layer's input in the dtype of its parameter, or as it is if that is None."""
    if parameter is None:
        return x
    x = as_input(x)
    return x if x.dtype == parameter.dtype else x.astype(parameter.dtype)


def option_like(option: Any, x: Any) -> Any:
    """A number or an array in the dtype of the traced `x`. A NumPy float64 would widen the whole layer."""
    return as_array(option).astype(x.dtype)


def floating(x: Any) -> Array:
    """`x` as real floats, for a layer or a loss that has no meaning on complex numbers."""
    result = reductions.floating(x)
    if result.dtype.kind == "c":
        raise error(TypeError, f"this takes real numbers, not {result.dtype}: pass .real, .imag or abs()")
    return result

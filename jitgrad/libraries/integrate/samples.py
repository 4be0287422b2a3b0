"""Integrals of samples."""

from typing import Any

import numpy as np
from scipy import integrate

from jitgrad.libraries.forms import data, expect, form_of, inexact, ratio, unsupported_option
from jitgrad.libraries.windows import on_axis
from jitgrad.trace.array import as_array


def _along_rows(y: Any, x: Any, dx: Any, axis: int) -> tuple[Any, Any]:
    """The samples with their axis last, and the steps between them."""
    traced: Any = as_array(inexact(y))
    y = np.moveaxis(traced, axis, -1)
    expect(y.shape[-1] > 0, "an integral needs at least one sample")
    if x is None:
        ones = np.ones(y.shape[-1] - 1, y.real.dtype)
        return y, np.moveaxis(dx * on_axis(ones, axis % y.ndim, y.ndim), axis, -1)
    x = data(x)
    expect(x.ndim in (1, y.ndim), f"places of shape {x.shape} must be a vector, or have the rank of the samples")
    x = np.moveaxis(x, axis, -1) if x.ndim > 1 else x
    expect(x.shape[-1] == y.shape[-1], f"there are {x.shape[-1]} places for {y.shape[-1]} samples")
    return y, np.diff(x)


@form_of(integrate.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    return np.trapezoid(as_array(y), x, dx, axis)


@form_of(integrate.cumulative_trapezoid)
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Any:
    expect(initial is None or initial == 0, "`initial` must be None or 0")
    y, steps = _along_rows(y, x, dx, axis)
    areas = steps * (y[..., 1:] + y[..., :-1]) / 2
    return np.moveaxis(np.cumulative_sum(areas, axis=-1, include_initial=initial is not None), -1, axis)


@form_of(integrate.simpson)
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    """A parabola covers each pair of steps. A step that is left over takes the one through the last three samples."""
    if x is None and np.ndim(dx):
        raise unsupported_option("simpson", dx=dx)
    y, steps = _along_rows(y, x, dx, axis)
    if (count := steps.shape[-1]) < 2:
        return (steps * (y[..., 1:] + y[..., :-1]) / 2).sum(-1)
    a, b = steps[..., :-1:2], steps[..., 1::2]
    left, middle, right = y[..., :-2:2], y[..., 1:-1:2], y[..., 2::2]
    heights = (2 - ratio(b, a)) * left + ratio((a + b) ** 2, a * b) * middle + (2 - ratio(a, b)) * right
    total = ((a + b) / 6 * heights).sum(-1)
    if count % 2 == 0:
        return total
    a, b = steps[..., -2], steps[..., -1]
    weights = ratio(2 * b + 3 * a, a + b), ratio(b + 3 * a, a), -ratio(b * b, a * (a + b))
    return total + b / 6 * sum(weight * y[..., -i] for i, weight in enumerate(weights, 1))

"""`logsumexp`, `softmax` and `log_softmax`."""

from typing import Any

import numpy as np
from scipy import special

from jitgrad.graph.elementwise import absorbing_multiply
from jitgrad.libraries.forms import form_of
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.shapes import axes_of
from jitgrad.trace.functions.ufuncs import common_dtype
from jitgrad.trace.scope import as_written

Axes = tuple[int, ...]


def _floats(*operands: Any) -> list[Any]:
    dtype = common_dtype(*operands, 0.0)
    return list(np.broadcast_arrays(*(Array(lift(as_array(x), dtype)) for x in operands)))


def _plain(a: Any, axes: Axes) -> tuple[Any, Any]:
    """The largest terms are exactly one, so summing the others apart keeps the digits of a result near zero."""
    value = stable.logsumexp(a, axis=axes)
    if not a.size:
        return value, np.sign(value)
    with as_written():
        top = stable.finite_maximum(a, axes)
        rest = np.sum(np.where(a == top, 0, np.exp(a - top)), axes, keepdims=True)
        exact = np.log1p(rest + (np.sum(a == top, axes, a.dtype, keepdims=True) - 1)) + top
    return stable.surrogate(exact, value), np.where(np.isnan(exact), np.nan, exact > -np.inf).astype(a.dtype)


def _weighted(a: Any, b: Any, axes: Axes, is_signed: bool) -> tuple[Any, Any]:
    """A term whose weight is zero adds nothing, whatever its exponent, but it has a gradient for that weight."""
    top = stable.constant(stable.finite_maximum(np.where(b == 0, -np.inf, a.real), axes)) if a.size else 0
    with as_written():
        growth = np.exp(a - top)
        lost = 0 if a.dtype.kind == "c" else absorbing_multiply(b, stable.constant(growth))
        total = np.sum(np.where((b == 0) & ~np.isfinite(growth), lost, b * growth), axes, keepdims=True)
        return np.log(abs(total) if is_signed else total) + top, np.sign(total)


@form_of(special.logsumexp)
def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    a, weights = map(np.atleast_1d, _floats(a, 1 if b is None else b))
    axes = tuple(axes_of(axis, a.ndim))
    value, sign = _plain(a, axes) if b is None and a.dtype.kind == "f" else _weighted(a, weights, axes, return_sign)
    value, sign = (x if keepdims else np.squeeze(x, axes) for x in (value, sign))
    return (value, sign) if return_sign else value


@form_of(special.softmax)
def _softmax(x: Any, axis: Any = None) -> Any:
    return stable.softmax(*_floats(x), axis=axis)


@form_of(special.log_softmax)
def _log_softmax(x: Any, axis: Any = None) -> Any:
    return stable.log_softmax(*_floats(x), axis=axis)

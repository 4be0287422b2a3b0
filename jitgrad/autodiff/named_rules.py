"""The gradient rules of the named calls that NumPy's functions are made of."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.graph.elementwise import absorbing_multiply, undefined
from jitgrad.trace import stable


@gradient_of("times_logarithm", elementwise=True)
def _times_logarithm(dy: Any, result: Any, x: Any, y: Any, plus_one: bool) -> tuple[Any, Any]:
    """Where `x` is zero so is the result, whatever `y` is. The slope in `x` is the logarithm there too."""
    base = 1 + y if plus_one else y
    ratio = np.where((x == 0) & (base == 0), absorbing_multiply(x, np.inf), x / base)
    return absorbing_multiply(dy, np.log1p(y) if plus_one else np.log(y)), dy * ratio


@gradient_of("root", elementwise=True)
def _root(dy: Any, y: Any, square: Any, probe: Any) -> tuple[Any, Any]:
    slope = 0.5 * dy / np.where(y == np.inf, np.nan, y)  # squares that overflow leave it unknown, not zero
    return np.where(y == 0, 0, slope), np.where(y == 0, undefined(dy), 0)


gradient_of("logistic", elementwise=True)(lambda dy, y, x: (dy * y * stable.logistic(-x),))
gradient_of("sigmoid", elementwise=True)(lambda dy, y, x: (dy * y * (1 - y),))
gradient_of("log_sigmoid", elementwise=True)(lambda dy, y, x: (dy * stable.logistic(-x),))
gradient_of("softmax", along="axis", fragile=True)(
    lambda dy, y, x, axis: (y * (dy - np.sum(dy * y, axis, keepdims=True)),)
)
gradient_of("log_softmax", along="axis", fragile=True)(
    lambda dy, y, x, axis: (dy - np.exp(y) * np.sum(dy, axis, keepdims=True),)
)


@gradient_of("logsumexp", along="axis", fragile=True)
def _logsumexp(dy: Any, y: Any, x: Any, axis: Any) -> tuple[Any]:
    if not x.size:
        return (x,)
    weights = np.exp(x - stable.finite_maximum(x, axis))
    total = np.sum(weights, axis, keepdims=True)
    return (weights * np.where(total == 0, 0, dy / total),)

"""The gradient rules of the named calls that NumPy's functions are made of."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.trace import stable


@gradient_of("correlation")
def _correlation(dy: Any, y: Any, a: Any, v: Any) -> tuple[Any, Any]:
    """The rule of `slide` would write out a step for each tap."""
    return np.convolve(dy, v), np.correlate(a, dy)


gradient_of("root", elementwise=True)(lambda dy, y, x: (np.where(y == 0, 0, 0.5 * dy / y),))
gradient_of("sigmoid", elementwise=True)(lambda dy, y, x: (dy * y * (1 - y),))
gradient_of("log_sigmoid", elementwise=True)(lambda dy, y, x: (dy * stable.sigmoid(-x),))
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

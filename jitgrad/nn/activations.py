"""Activations."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.trace import stable
from jitgrad.trace.array import recorded
from jitgrad.trace.reductions import floating


@stable.named
def relu(x: Any) -> Any:
    """`maximum(x, 0)`, with gradient 0 at 0."""
    return np.where(x < 0, 0, x)


gradient_of("relu", elementwise=True)(lambda dy, y, x: (np.where(y <= 0, 0, dy),))


@recorded
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    return stable.sigmoid(floating(x))


@recorded
def log_sigmoid(x: Any) -> Any:
    """`log(sigmoid(x))`, without overflow."""
    return stable.log_sigmoid(floating(x))


@recorded
def softmax(x: Any, axis: int | tuple[int, ...] = -1) -> Any:
    """`exp(x)`, scaled to sum to one along `axis`."""
    return stable.softmax(floating(x), axis=axis)


@recorded
def log_softmax(x: Any, axis: int | tuple[int, ...] = -1) -> Any:
    """`log(softmax(x))`, without underflow."""
    return stable.log_softmax(floating(x), axis=axis)


@recorded
def logsumexp(x: Any, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))` along `axis`, or over everything, without overflow."""
    result = stable.logsumexp(floating(x), axis=axis)
    return result if keepdims else np.squeeze(result, axis)

"""Normalisation layers."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.trace.array import as_array
from jitgrad.trace.reductions import floating
from jitgrad.trace.stable import named, overridable
from jitgrad.trace.variable import Variable


def _inverse_deviation(x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return 1 / np.sqrt(np.var(x, axes, keepdims=True) + eps)


@named
def standardise(x: Any, *, axes: tuple[int, ...], eps: float) -> Any:
    return (x - np.mean(x, axes, keepdims=True)) * _inverse_deviation(x, axes, eps)


@gradient_of("standardise")
def _standardise(dy: Any, y: Any, x: Any, axes: tuple[int, ...], eps: float) -> tuple[Any]:
    along = np.mean(dy * y, axes, keepdims=True)
    return ((dy - np.mean(dy, axes, keepdims=True) - y * along) * _inverse_deviation(x, axes, eps),)


@overridable
def batch_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    running_mean: Variable | None = None,
    running_var: Variable | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalises each channel, on axis 1, over all the other axes; then scales and shifts it.

    In training it uses the batch's own statistics, and moves the running ones toward them if they are given (the
    variance unbiased, as in PyTorch). Otherwise it uses the running ones.
    """
    x = floating(x)
    if x.ndim < 2:
        raise error(ValueError, f"batch_norm needs a batch axis and a channel axis, not shape {x.shape}")
    axes, channels = (0, *range(2, x.ndim)), x.shape[1]
    for name, given in {"scale": scale, "bias": bias, "running_mean": running_mean, "running_var": running_var}.items():
        if given is not None and np.shape(given) != (channels,):
            raise error(ValueError, f"{name} of shape {np.shape(given)} does not fit the channels of shape {x.shape}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise error(ValueError, "batch_norm needs both running_mean and running_var here")

    def by_channel(values: Any) -> Any:
        return as_array(values).reshape(channels, *[1] * (x.ndim - 2))

    if not training:
        y = (x - by_channel(running_mean)) * (1 / np.sqrt(by_channel(running_var) + eps))
    else:
        count = x.size // max(channels, 1)
        if count < 2:
            raise error(ValueError, f"batch_norm needs more than one value a channel in training, not shape {x.shape}")
        y = standardise(x, axes=axes, eps=eps)
        if running_mean is not None:
            if not (isinstance(running_mean, Variable) and isinstance(running_var, Variable)):
                raise error(TypeError, "in training, running_mean and running_var must be Variables")
            running_mean += momentum * (x.mean(axes) - running_mean)
            running_var += momentum * (x.var(axes) * (count / (count - 1)) - running_var)
    y = y if scale is None else y * by_channel(scale)
    return y if bias is None else y + by_channel(bias)

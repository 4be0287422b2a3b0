"""Activations, as functions. At a kink each has the gradient that PyTorch gives it."""

import math
from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.graph.special import ON_ARRAYS
from jitgrad.nn.arguments import floating, option_like
from jitgrad.trace import stable
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import recorded

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x ** 3), which takes one exponential.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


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


@recorded
def tanh(x: Any) -> Any:
    """`np.tanh`."""
    return np.tanh(floating(x))


@stable.overridable
def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = floating(x)
    return np.where(x > 0, x, x * option_like(negative_slope, x))


@stable.overridable
def prelu(x: Any, weight: Any) -> Any:
    """`leaky_relu` with learned slopes: one, or one for each channel on axis 1."""
    x, weight = floating(x), as_array(weight)
    if weight.ndim > 1 or weight.size not in (1, *x.shape[1:2]):
        raise error(ValueError, f"slopes of shape {weight.shape} do not fit the channels of shape {x.shape}")
    return np.where(x > 0, x, x * weight.reshape(() if weight.size == 1 else (-1, *[1] * (x.ndim - 2))))


@stable.overridable
def elu(x: Any, alpha: float = 1.0) -> Any:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = floating(x)
    return np.where(x > 0, x, np.expm1(np.where(x > 0, 0, x)) * option_like(alpha, x))


@stable.overridable
def selu(x: Any) -> Any:
    """The scaled `elu` that keeps a mean of zero and a variance of one."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


def _normal_density(x: Any) -> Any:
    return np.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


def _normal_cdf(x: Any) -> Any:
    """Written with the density, so that GELU and its slope share one exponential."""
    tail = _normal_density(x) * ON_ARRAYS["mills_ratio"](np.where(x > 0, x, -x))
    return np.where(x > 0, 1 - tail, tail)


def _gate(x: Any) -> Any:
    return stable.sigmoid(x * (_LINEAR + _CUBIC * (x * x)))


@stable.named
def exact_gelu(x: Any) -> Any:
    """GELU under a name of its own, which its gradient rule goes by."""
    return x * _normal_cdf(x)


@gradient_of("exact_gelu", elementwise=True)
def _exact_gelu(dy: Any, y: Any, x: Any) -> tuple[Any]:
    return (dy * (_normal_cdf(x) + x * _normal_density(x)),)


@stable.named
def tanh_gelu(x: Any) -> Any:
    """The same for the tanh form."""
    return x * _gate(x)


@gradient_of("tanh_gelu", elementwise=True)
def _tanh_gelu(dy: Any, y: Any, x: Any) -> tuple[Any]:
    gate = _gate(x)
    return (dy * (gate + x * gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * (x * x))),)


@stable.overridable
def gelu(x: Any, approximate: str = "none") -> Any:
    """`x` times the normal distribution function of `x`, or with `approximate="tanh"`, GPT-2's form of that."""
    if approximate not in ("none", "tanh"):
        raise error(ValueError, f'approximate must be "none" or "tanh", not {approximate!r}')
    return (exact_gelu if approximate == "none" else tanh_gelu)(floating(x))


@stable.overridable
def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    x = floating(x)
    return x * stable.sigmoid(x)


@stable.overridable
def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    x = floating(x)
    scale = option_like(beta, x)
    return np.where(x * scale > threshold, x, stable.log_sigmoid(x * -scale) / -scale)


@stable.overridable
def mish(x: Any) -> Any:
    """`x * tanh(softplus(x))`."""
    x = floating(x)
    return x * np.tanh(-stable.log_sigmoid(-x))


@stable.overridable
def hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """`x` clipped to a range, with gradient 0 at its ends."""
    if min_val > max_val:
        raise error(ValueError, f"min_val ({min_val}) is above max_val ({max_val})")
    x = floating(x)
    return np.where(x <= min_val, float(min_val), np.where(x >= max_val, float(max_val), x))


@stable.overridable
def relu6(x: Any) -> Any:
    """`x` clipped to the range from 0 to 6."""
    return hardtanh(x, 0, 6)


@stable.overridable
def hardsigmoid(x: Any) -> Any:
    """`relu6(x + 3) / 6`."""
    return (hardtanh(x, -3, 3) + 3) / 6


@stable.overridable
def hardswish(x: Any) -> Any:
    """`x * hardsigmoid(x)`."""
    x = floating(x)
    return x * hardsigmoid(x)


@stable.overridable
def glu(x: Any, axis: int = -1) -> Any:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    x = floating(x)
    if not -x.ndim <= axis < x.ndim or x.shape[axis] % 2:
        raise error(ValueError, f"glu cannot halve axis {axis} of shape {x.shape}")
    values, gates = np.split(x, 2, axis)
    return values * stable.sigmoid(gates)

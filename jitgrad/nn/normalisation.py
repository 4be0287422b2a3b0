"""Normalisation, as functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.nn.arguments import floating, option_like
from jitgrad.nn.parameter import Buffer, Parameter
from jitgrad.trace.array import as_array
from jitgrad.trace.scope import active
from jitgrad.trace.stable import constant, named, overridable, standard
from jitgrad.trace.variable import Variable


def _inverse_deviation(x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return 1 / np.sqrt(np.var(x, axes, keepdims=True) + option_like(eps, x))


@named
def standardise(x: Any, *, axes: tuple[int, ...], eps: float) -> Any:
    """With a mean of zero and a variance of one along `axes`."""
    return (x - np.mean(x, axes, keepdims=True)) * _inverse_deviation(x, axes, eps)


@gradient_of("standardise", along="axes")
def _standardise(dy: Any, y: Any, x: Any, axes: tuple[int, ...], eps: float) -> tuple[Any]:
    along = np.mean(dy * y, axes, keepdims=True)
    return ((dy - np.mean(dy, axes, keepdims=True) - y * along) * _inverse_deviation(x, axes, eps),)


def _require_channels(name: str, x: Any, **arrays: Any) -> None:
    if x.ndim < 2:
        raise error(ValueError, f"{name} needs a batch axis and a channel axis, not shape {x.shape}")
    for label, given in arrays.items():
        if given is not None and np.shape(given) != x.shape[1:2]:
            raise error(ValueError, f"{label} of shape {np.shape(given)} does not fit the channels of shape {x.shape}")


def _by_channel(values: Any, x: Any) -> Any:
    return None if values is None else as_array(values).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _affine(y: Any, scale: Any, bias: Any) -> Any:
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


# Written out, these two would have a gradient walk a ReLU's mask to learn which channels have a selected element.
@named
def inverse_root(x: Any) -> Any:
    return 1 / np.sqrt(x)


@named
def spread_statistic(x: Any, *, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    return np.broadcast_to(x, shape)


gradient_of("inverse_root", elementwise=True)(lambda dy, y, x: (-0.5 * dy * y * y * y,))
gradient_of("spread_statistic", along="axes")(lambda dy, y, x, shape, axes: (dy.sum(axes, keepdims=True),))


def _normalised(x: Any, average: Callable[[Any], Any], scale: Any, bias: Any, eps: float) -> tuple[Any, Any, Any]:
    """The result, the mean and the variance, for arrays that are large beside their statistics.

    All but one subtraction, product and sum is done on the statistics, and about a constant centre, so the gradient
    needs only two sums over the array.
    """
    mean = average(x)
    centred, rest = x - constant(mean), mean - constant(mean)
    variance = average(centred * centred) - rest * rest
    factor = _affine(inverse_root(variance + option_like(eps, x)), _by_channel(scale, x), None)
    shift = _affine(-rest * factor, None, _by_channel(bias, x))
    axes = tuple(axis for axis, length in enumerate(mean.shape) if length == 1)
    factor, shift = (spread_statistic(each, shape=x.shape, axes=axes) for each in (factor, shift))
    return centred * factor + shift, mean, variance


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
    if isinstance(scale, Buffer) and isinstance(running_mean, Parameter | None):  # statistics, in PyTorch's order
        raise error(TypeError, "unlike PyTorch's, batch_norm takes (x, scale, bias, running_mean, running_var)")
    x = floating(x)
    _require_channels("batch_norm", x, scale=scale, bias=bias, running_mean=running_mean, running_var=running_var)
    axes, channels = (0, *range(2, x.ndim)), x.shape[1]
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise error(ValueError, "batch_norm needs both running_mean and running_var here")
    if not training:
        if (y := standard("batch_norm", x, scale, bias, running_mean, running_var, eps)) is not None:
            return y
        y = (x - _by_channel(running_mean, x)) * (1 / np.sqrt(_by_channel(running_var, x) + option_like(eps, x)))
        return _affine(y, _by_channel(scale, x), _by_channel(bias, x))
    count = x.size // max(channels, 1)
    if count < 2:
        needs = f"batch_norm needs more than one value a channel in training, not shape {x.shape}"
        raise error(ValueError, f"{needs}: leave out a last batch of one, as fit's drop_last does")
    if x.ndim > 2:
        y, mean, variance = _normalised(x, lambda x: x.mean(axes, keepdims=True), scale, bias, eps)
    else:  # one kernel does it all, in the cache
        y, mean, variance = standardise(x, axes=axes, eps=eps), x.mean(axes), x.var(axes)
        y = _affine(y, _by_channel(scale, x), _by_channel(bias, x))
    if running_mean is not None:
        if not (isinstance(running_mean, Variable) and isinstance(running_var, Variable)):
            raise error(TypeError, "in training, running_mean and running_var must be Variables")
        if active.scope:
            active.scope.trace.statistics.update(dict.fromkeys([running_mean, running_var]))
        running_mean += momentum * (mean.reshape(channels) - running_mean)
        running_var += momentum * (variance.reshape(channels) * (count / (count - 1)) - running_var)
    return y


def _last_axes(x: Any, shape: Any, **arrays: Any) -> tuple[int, ...]:
    """The axes that `normalized_shape` covers, or else the scale or the bias, or else the last one."""
    if isinstance(arrays["scale"], int | tuple):
        raise error(TypeError, "the second argument is the scale, an array: pass a shape as normalized_shape=")
    shapes = {name: np.shape(given) for name, given in arrays.items() if given is not None}
    if shape is not None:
        shapes = {"normalized_shape": tuple(shape) if np.ndim(shape) else (shape,), **shapes}
    count = len(next(iter(shapes.values()), ())) or 1
    if not x.ndim:
        raise error(ValueError, "a 0-d array has no axis to normalise")
    for name, found in shapes.items():
        if found != x.shape[-count:]:
            raise error(ValueError, f"{name} has shape {found}, which does not fit the last axes of shape {x.shape}")
    return tuple(range(x.ndim - count, x.ndim))


@overridable
def layer_norm(x: Any, scale: Any = None, bias: Any = None, eps: float = 1e-5, normalized_shape: Any = None) -> Any:
    """Gives the last axes a mean of zero and a variance of one; then scales and shifts them.

    The axes are as many as `scale`, `bias` or `normalized_shape` has, or else one.
    """
    x = floating(x)
    axes = _last_axes(x, normalized_shape, scale=scale, bias=bias)
    if (y := standard("layer_norm", x, scale, bias, axes, eps)) is not None:
        return y
    return _affine(standardise(x, axes=axes, eps=eps), scale, bias)


def _inverse_root_mean_square(x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return 1 / np.sqrt(np.mean(x * x, axes, keepdims=True) + option_like(eps, x))


@named
def unit_mean_square(x: Any, *, axes: tuple[int, ...], eps: float) -> Any:
    """With a mean square of one along `axes`."""
    return x * _inverse_root_mean_square(x, axes, eps)


@gradient_of("unit_mean_square", along="axes")
def _unit_mean_square(dy: Any, y: Any, x: Any, axes: tuple[int, ...], eps: float) -> tuple[Any]:
    return ((dy - y * np.mean(dy * y, axes, keepdims=True)) * _inverse_root_mean_square(x, axes, eps),)


@overridable
def rms_norm(x: Any, scale: Any = None, eps: float | None = None, normalized_shape: Any = None) -> Any:
    """Gives the last axes, chosen as in `layer_norm`, a mean square of one. `eps` defaults to that of the dtype."""
    x = floating(x)
    axes, eps = _last_axes(x, normalized_shape, scale=scale), float(np.finfo(x.dtype).eps) if eps is None else eps
    return _affine(unit_mean_square(x, axes=axes, eps=eps), scale, None)


@overridable
def group_norm(x: Any, num_groups: int, scale: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Normalises each example over each group of the channels on axis 1; then scales and shifts each channel."""
    x = floating(x)
    _require_channels("group_norm", x, scale=scale, bias=bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise error(ValueError, f"the channels of shape {x.shape} do not divide into {num_groups} groups")
    shape = x.shape[0], num_groups, x.shape[1] // num_groups

    def average(values: Any) -> Any:
        """Each channel is summed by itself first, which suits channels in either place in memory."""
        each = values.mean(tuple(range(2, x.ndim)), keepdims=True)
        return np.broadcast_to(each.reshape(shape).mean(2, keepdims=True), shape).reshape(each.shape)

    return _normalised(x, average, scale, bias, eps)[0]


@overridable
def normalize(x: Any, p: float = 2.0, axis: int | tuple[int, ...] = 1, eps: float = 1e-12) -> Any:
    """`x` divided by its `p`-norm along `axis`, or by `eps` if that is larger."""
    x = floating(x)
    return x / np.maximum(np.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p), eps)


@overridable
def cosine_similarity(a: Any, b: Any, axis: int = 1, eps: float = 1e-8) -> Any:
    """The cosine of the angle between `a` and `b` along `axis`. They broadcast."""
    a, b = np.broadcast_arrays(floating(a), floating(b))
    return (normalize(a, 2, axis, eps) * normalize(b, 2, axis, eps)).sum(axis)

"""Layers as ONNX's standard operators, which its runtimes have quick kernels for.

`LAYERS` are offered a call while it is traced, after its arguments have been checked: see `stable.standard`. `RULES`
find the others in the graph. Either may decline, and then the layer's own formula is exported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.export.operators import SINGLE, operator, operators
from jitgrad.export.sizes import are_same, as_traced
from jitgrad.graph import build
from jitgrad.graph.attention import Operands
from jitgrad.graph.node import Node
from jitgrad.graph.padding import is_ragged_node
from jitgrad.graph.patterns import Row, constant_value, rule
from jitgrad.graph.symbolic import Symbolic, has_symbols, hint
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array

Geometry = Sequence[Any]  # the `Sliding` of each axis of space

_CELLS = {4: ("LSTM", (0, 3, 1, 2)), 3: ("GRU", (1, 0, 2)), 1: ("RNN", (0,))}  # with ONNX's order of our gates


def _are_single(*arrays: Any) -> bool:
    nodes = [as_array(x).node for x in arrays if x is not None]
    return all(x.dtype == SINGLE and not is_ragged_node(x) and x.size > 0 for x in nodes)


def _is_number(x: Any) -> bool:
    return type(x) is not Symbolic and isinstance(x, int | float | np.floating)


def _over_space(
    kind: str, inputs: Sequence[Any], channels: int, space: Sequence[int], geometry: Geometry, **options: Any
) -> Any:
    """An operator on windows. Its first input may lack the batch axis."""
    x, *others = inputs
    options |= {"kernel_shape": tuple(y.size for y in geometry), "strides": tuple(y.stride for y in geometry)}
    options |= {"dilations": tuple(y.dilation for y in geometry)}
    if any(has_symbols(value if type(value) is tuple else [value]) for value in options.values()):
        return None
    batch = x if x.ndim == len(space) + 2 else x[None]
    y = operator(kind, batch, *others, shape=(batch.shape[0], channels, *space), **options)
    return y if batch is x else Array(y[0].node)


def _counts(geometry: Geometry) -> list[int]:
    return [x.windows for x in geometry]


def _convolve(x: Any, w: Any, b: Any, groups: int, geometry: Geometry, widths: Sequence[tuple[int, int]]) -> Any:
    if not _are_single(x, w, b) or (b is not None and np.shape(b) != np.shape(w)[:1]):
        return None
    pads = sum(zip(*widths), ())
    return _over_space("Conv", (x, w, b), np.shape(w)[0], _counts(geometry), geometry, group=groups, pads=pads)


def _convolve_transposed(x: Any, w: Any, b: Any, groups: int, geometry: Geometry, extra: tuple[int, ...]) -> Any:
    channels = np.shape(w)[1] * groups
    if not _are_single(x, w, b) or (b is not None and np.shape(b) != (channels,)):
        return None
    if any(more >= y.stride for more, y in zip(extra, geometry)):
        return None
    space, pads = [y.length for y in geometry], tuple(y.before for y in geometry) * 2
    return _over_space(
        "ConvTranspose", (x, w, b), channels, space, geometry, group=groups, pads=pads, output_padding=extra
    )


def _pool(kind: str, x: Any, geometry: Geometry, ceil_mode: bool, **options: Any) -> Any:
    """Runtimes disagree on the last window under `ceil_mode`, so its padding is given outright."""
    channels, before = x.shape[-1 - len(geometry)], [y.before for y in geometry]
    after = [max(y.after, y.before) for y in geometry] if ceil_mode else before
    if not _are_single(x) or any(width >= y.size for width, y in zip(after, geometry)):
        return None
    if options.get("count_include_pad") and after != before:
        return None
    return _over_space(kind, [x], channels, _counts(geometry), geometry, pads=(*before, *after), **options)


def _average_pool(x: Any, geometry: Geometry, ceil_mode: bool, with_padding: bool) -> Any:
    is_global = all(are_same(y.size, y.length) and are_same(y.before, 0) for y in geometry)
    if is_global and x.ndim == len(geometry) + 2 and _are_single(x):
        return operator("GlobalAveragePool", x, shape=(*x.shape[:2], *[1] * len(geometry)))
    return _pool("AveragePool", x, geometry, ceil_mode, count_include_pad=int(with_padding))


def _batch_norm(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, eps: Any) -> Any:
    if not (_are_single(x, scale, bias, mean, variance) and _is_number(eps)):
        return None
    scale, bias = (np.full_like(as_array(mean), fill) if y is None else y for y, fill in ((scale, 1), (bias, 0)))
    return operator("BatchNormalization", x, scale, bias, mean, variance, epsilon=float(eps))


def _layer_norm(x: Any, scale: Any, bias: Any, axes: tuple[int, ...], eps: Any) -> Any:
    if not (_are_single(x, scale, bias) and _is_number(eps) and axes == tuple(range(x.ndim - len(axes), x.ndim))):
        return None
    scale = Array(build.constant(1, SINGLE, x.shape[axes[0] :])) if scale is None else scale
    return operator("LayerNormalization", x, scale, bias, axis=-len(axes), epsilon=float(eps))


def _attention(x: Operands, causal: bool, scale: float) -> Any:
    """The masks become one bias, which is far quicker to add than they are to apply."""
    if x.rate is not None or not (x.q.size and x.v.size):
        return None
    bias, seen, zero, hidden = x.mask, None, *np.array([0, -np.inf], x.q.dtype)
    if bias is not None and bias.dtype == bool:
        bias = np.where(bias, zero, hidden)
    if causal:
        is_earlier = x.ordered(causal).positions >= np.arange(x.k.shape[-2], like=x.k)
        bias = np.where(is_earlier, zero if bias is None else bias, hidden)
    if x.mask is not None:
        seen = (bias != hidden).any(-1, keepdims=True)
        bias = np.where(seen, bias, zero)
    scores = x.q @ x.k.mT * scale
    out = stable.softmax(scores if bias is None else scores + bias, axis=-1) @ x.v
    return out if seen is None else out * seen


def _recurrent(
    gates: int, nonlinearity: str, weights: Sequence[Any], first: Sequence[Any], xs: Any, unpadded: Any, reverse: bool
) -> Any:
    """The two matrices of weights are followed by their biases, if they have any."""
    if not _are_single(xs, *first, *weights):
        return None
    kind, order = _CELLS[gates]
    options: Any = {"GRU": {"linear_before_reset": 1}, "RNN": {"activations": (nonlinearity.title(),)}}.get(kind, {})
    parts = [np.split(as_array(x), gates) for x in weights]
    w, r, *biases = (np.concatenate([x[i] for i in order])[None] for x in parts)
    lengths = None if unpadded is None else unpadded.sum((0, 2)).astype(np.int32)
    inputs = xs, w, r, np.concatenate(biases, 1) if biases else None, lengths, *(x[None] for x in first)
    state = 1, *first[0].shape
    outputs = [((xs.shape[0], *state), SINGLE), *[(state, SINGLE)] * len(first)]
    direction = "reverse" if reverse else "forward"
    ys, *last = operators(kind, inputs, outputs, hidden_size=state[-1], direction=direction, **options)
    return tuple(x[0] for x in last), ys[:, 0]


def _interpolate(x: Any, targets: Sequence[tuple[Any, Any]], is_linear: bool, align_corners: bool) -> Any:
    """Each target is a new length and a step. A step that is an expression is always the ratio of the lengths."""
    olds, news = x.shape[2:], [new for new, _ in targets]
    factors = [hint(new) // hint(old) for old, new in zip(olds, news)]
    is_whole = all(are_same(new, old * factor) for old, new, factor in zip(olds, news, factors))
    is_even = all(type(step) is Symbolic or step == hint(old) / hint(new) for old, (new, step) in zip(olds, targets))
    is_certain = is_whole or all(type(y) is Symbolic or not has_symbols((x, new)) for x, (new, y) in zip(olds, targets))
    if not (_are_single(x) and is_even and is_certain and (len(olds) > 1 if is_linear else is_whole)):
        return None
    if not is_linear and any(factor & (factor - 1) for factor in factors):  # a position could be rounded either way
        return None
    shape, coordinates = (*x.shape[:2], *news), "align_corners" if align_corners else "half_pixel"
    scales = np.array([1, 1, *factors], SINGLE) if is_whole else None
    sizes = None if is_whole else np.stack([as_array(as_traced(n)) for n in shape])
    mode = "linear" if is_linear else "nearest"
    return operator(
        "Resize", x, None, scales, sizes, shape=shape, mode=mode, coordinate_transformation_mode=coordinates
    )


DIFFERENTIABLE: dict[str, Callable[..., Any]] = {"attention": _attention}
LAYERS: dict[str, Callable[..., Any]] = {
    **DIFFERENTIABLE,
    "convolve": _convolve,
    "convolve_transposed": _convolve_transposed,
    "max_pool": lambda *args: _pool("MaxPool", *args),
    "average_pool": _average_pool,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "recurrent": _recurrent,
    "interpolate": _interpolate,
}


def _correlated(x: Any, w: Any, geometry: Geometry, groups: int) -> Any:
    """`Conv` for a geometry that may skip elements at either end."""
    if not _are_single(x, w) or any(map(has_symbols, geometry)):
        return None
    x = x[(..., *(slice(max(-y.before, 0), y.length + min(y.after, 0)) for y in geometry))]
    widths = [(max(y.before, 0), max(y.after, 0)) for y in geometry]
    return _convolve(x, w, None, groups, geometry, widths)


def _convolution(x: Any, w: Any, geometry: Geometry) -> Any:
    """The image is (batch, *space, group, channel), and the weights are (*places, group, input, output)."""
    *places, groups, inputs, outputs = w.shape
    image = np.moveaxis(x.reshape(*x.shape[:-2], groups * inputs), -1, 1)
    weights = np.moveaxis(w, (-3, -1, -2), (0, 1, 2)).reshape(groups * outputs, inputs, *places)
    y = _correlated(image, weights, geometry, groups)
    return None if y is None else np.moveaxis(y, 1, -1).reshape(y.shape[0], *y.shape[2:], groups, outputs)


def _convolution_weights(x: Any, dy: Any, geometry: Geometry) -> Any:
    """A convolution that sums over the batch, with the gradient as its weights."""
    batch, *space, groups, inputs = x.shape
    image = np.moveaxis(x, (-1, -2), (0, 1)).reshape(inputs, groups * batch, *space)
    weights = np.moveaxis(dy, (-2, -1), (0, 1)).reshape(groups * dy.shape[-1], *dy.shape[:-2])
    swapped = [y._replace(size=y.windows, windows=y.size, stride=y.dilation, dilation=y.stride) for y in geometry]
    dw = _correlated(image, weights, swapped, groups)
    if dw is None:
        return None
    return np.moveaxis(dw.reshape(inputs, groups, dy.shape[-1], *dw.shape[2:]), (1, 0, 2), (-3, -2, -1))


def _along(kind: str) -> Callable[..., Any]:
    def layer(x: Any, axis: Any) -> Any:
        axes = range(x.ndim) if axis is None else np.ravel(axis).tolist()
        return operator(kind, x, axis=axes[0]) if len(axes) == 1 and x.ndim and _are_single(x) else None

    return layer


def _single(kind: str, **options: Any) -> Callable[..., Any]:
    return lambda x, **more: operator(kind, x, **options, **more) if _are_single(x) else None


_CALLS: dict[str, Callable[..., Any]] = {
    "relu": _single("Relu"),
    "sigmoid": _single("Sigmoid"),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),  # `Sigmoid` keeps no digits of a tiny result
    "exact_gelu": _single("Gelu"),
    "tanh_gelu": _single("Gelu", approximate="tanh"),
    "softmax": _along("Softmax"),
    "log_softmax": _along("LogSoftmax"),
    "standardise": lambda x, axes, eps: _layer_norm(x, None, None, axes, eps),
    "convolution": _convolution,
    "convolution_weights": _convolution_weights,
}


def _call(node: Node) -> Node | None:
    result = _CALLS[node.op](*map(Array, node.inputs[1:]), **node.attributes)
    return None if result is None else result.node


def _activation(source: str, make: Callable[..., Any]) -> Row:
    """In the pattern, `x` is the input and any other name is a constant."""

    def replacement(x: Node, **others: Node) -> Node | None:
        numbers = {name: constant_value(y) for name, y in others.items()}
        if x.dtype != SINGLE or not all(map(_is_number, numbers.values())):
            return None
        result = make(Array(x), **{name: float(y) for name, y in numbers.items()})
        return None if result is None else result.node

    return rule(source, replacement)


def _hard_sigmoid(x: Any, low: float) -> Any:
    return operator("HardSigmoid", x, alpha=1 / 6, beta=0.5) if low == -3 else None


RULES: list[Row] = [
    (_CALLS, _call),
    _activation("where(greater(x, 0), x, x * slope)", lambda x, slope: operator("LeakyRelu", x, alpha=slope)),
    _activation(
        "where(greater(x, 0), x, expm1(where(greater(x, 0), 0, x)) * alpha)",
        lambda x, alpha: operator("Elu", x, alpha=alpha),
    ),
    _activation(
        "where(less_equal(x, low), low, where(greater_equal(x, high), high, x))",
        lambda x, low, high: operator("Clip", x, np.float32(low), np.float32(high)) if low <= high else None,
    ),
    _activation("(where(less_equal(x, low), low, where(greater_equal(x, 3), 3, x)) + 3) / 6", _hard_sigmoid),
]

"""Functions that overflow, or lose a derivative, when written the obvious way.

Each is a named call: its body is traced as it is written, and its gradient comes from the rule of that name.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.primitives.markers import Call
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.eager import scoped
from jitgrad.trace.operand import Function
from jitgrad.trace.scope import active, as_written, current

NAMED: set[str] = set()


def overridable(function: Function) -> Function:
    """Makes `function` an op that `gradient_override_map` knows by its name."""
    NAMED.add(function.__name__)

    @scoped
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if active.overrides is None:
            return current().trace.call(function, args, options, function)
        return active.overrides(call, function, args, options)

    return call  # type: ignore[return-value]


def named(body: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a named call of `body`, whose positional arguments are arrays and whose keywords are options."""

    primitive = Call(body.__name__)

    @overridable
    @functools.wraps(body)
    def call(*args: Any, **options: Any) -> Array:
        inputs = [as_array(x) for x in args]
        if not primitive.takes_complex and any(x.dtype.kind == "c" for x in inputs):
            raise error(TypeError, f"{body.__name__} takes real numbers, not complex ones")
        with as_written():
            result = body(*inputs, **options)
        return Array(build.marker(body.__name__, result.node, *(x.node for x in inputs), **options))

    return call


def standard(layer: str, *args: Any) -> Any:
    """In a trace for export, the result of the standard operator for a layer's call, if it has one. Otherwise None."""
    layers = current().trace.layers
    return layers[layer](*args) if layers and layer in layers else None


def constant(x: Any) -> Any:
    """The same value, with no gradient."""
    return Array(build.marker("stop_gradient", x.node))


def surrogate(value: Any, x: Any) -> Any:
    """The value of the first array, with the gradient of the second."""
    return Array(build.marker("surrogate", value.node, x.node))


def finite_maximum(x: Any, axis: Any) -> Any:
    """The shift that keeps `exp` in range. An infinite one would turn the whole row into NaN."""
    top = np.max(x, axis, keepdims=True)
    return np.where(np.isinf(top), 0, top)


@named
def sigmoid(x: Any) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (small + 1)


@named
def logistic(x: Any) -> Any:
    """`sigmoid`, with a gradient that keeps its digits where the result rounds to one."""
    return sigmoid(x)


@named
def log_sigmoid(x: Any) -> Any:
    return np.minimum(x, 0) - np.log1p(np.exp(-abs(x)))


@named
def softmax(x: Any, *, axis: Any) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights * (1 / np.sum(weights, axis, keepdims=True))


@named
def log_softmax(x: Any, *, axis: Any) -> Any:
    shifted = x - np.max(x, axis, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


@named
def logsumexp(x: Any, *, axis: Any) -> Any:
    """The reduced axes stay, with length one."""
    top = finite_maximum(x, axis) if x.size else 0
    return np.log(np.sum(np.exp(x - top), axis, keepdims=True)) + top


@named
def root(square: Any, probe: Any) -> Any:
    """A square root with a kink at zero, as a norm has. `formulas.lengths` makes the probe."""
    return np.sqrt(square)

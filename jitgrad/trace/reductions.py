"""NumPy's reductions."""

import math
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, Shape
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.inputs import supported
from jitgrad.trace.operand import FUNCTIONS, implements
from jitgrad.trace.shapes import axes_of, axis_of, ravel


def _reduce(op: str, x: Node, axis: Any, keepdims: bool) -> Array:
    axes = tuple(sorted(axes_of(axis, len(x.shape))))
    result = build.reduce(op, x, axes)
    kept = tuple(length for i, length in enumerate(x.shape) if i not in axes)
    return Array(result if keepdims else build.reshape(result, kept))


def _accumulate(op: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = lift(a)
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    x = build.cast(x, supported(wide if dtype is None else dtype))
    return _reduce({"sum": "max", "prod": "min"}[op] if x.dtype.kind == "b" else op, x, axis, keepdims)


def _extreme(op: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    x = lift(a)
    if not _count(x.shape, axis):
        raise error(ValueError, f"an empty axis of shape {x.shape} has no {op}")
    return _reduce(op, x, axis, keepdims)


FUNCTIONS[np.sum], FUNCTIONS[np.prod] = partial(_accumulate, "sum"), partial(_accumulate, "prod")
FUNCTIONS[np.max] = FUNCTIONS[np.amax] = partial(_extreme, "max")
FUNCTIONS[np.min] = FUNCTIONS[np.amin] = partial(_extreme, "min")


@implements(np.any)
def any_of(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce("max", lift(a, build.BOOL), axis, keepdims)


@implements(np.all)
def all_of(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _reduce("min", lift(a, build.BOOL), axis, keepdims)


def _position(op: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first place of the extreme value, or of a NaN."""
    x, along = (ravel(a), 0) if axis is None else (as_array(a), axis_of(axis, a.ndim))
    length = x.shape[along]
    places = Array(build.reshape(build.iota(length), (length,) + (1,) * (x.ndim - along - 1)))
    found = (x == _extreme(op, x, along, keepdims=True)) | (x != x)
    first = _extreme("min", np.where(found, places, length), along, keepdims=keepdims)
    return first.reshape((1,) * a.ndim) if axis is None and keepdims else first


FUNCTIONS[np.argmax], FUNCTIONS[np.argmin] = partial(_position, "max"), partial(_position, "min")


def floating(a: Any, dtype: Any = None) -> Array:
    """`a` in the given dtype, or else in its own if that is floating, or else in float64."""
    x = lift(a)
    return Array(build.cast(x, supported(dtype or (x.dtype if x.dtype.kind == "f" else np.float64))))


def _count(shape: Shape, axis: Any) -> int:
    return math.prod(shape[i] for i in axes_of(axis, len(shape)))


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = floating(a, dtype)
    return (x.sum(axis, keepdims=keepdims) / _count(x.shape, axis)).astype(x.dtype)


@implements(np.var)
def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    x = floating(a, dtype)
    centred = x - mean(x, axis, keepdims=True)
    return (centred * centred).sum(axis, keepdims=keepdims) / float(max(_count(x.shape, axis) - ddof, 0))


def _root(square: Any) -> Any:
    """A square root whose gradient at zero is zero."""
    return np.where(square == 0, 0, np.sqrt(square))


@implements(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return _root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = floating(x)
    of_vectors = len(axes_of(axis, x.ndim)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        return _root((x * x).sum(axis, keepdims=keepdims))
    if of_vectors and ord in (1, np.inf):
        return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)
    raise error(TraceError, f"norm with ord={ord!r} is not supported for shape {x.shape}: write it with np.sum")

"""NumPy's reductions."""

import math
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.elementwise import neutral, undefined_unless_zero
from jitgrad.graph.node import Node, Shape
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.graph.symbolic import derived, maximum
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.formulas import lengths
from jitgrad.trace.functions.shapes import array, axes_of, axis_of, broadcast_to, moveaxis, ravel
from jitgrad.trace.inputs import supported
from jitgrad.trace.operand import FUNCTIONS, implements

_BLOCK, _FEWEST_BLOCKS = 1024, 32  # of a long vector, in the search for its extreme
_COMBINING: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _selected(x: Node, where: Any, otherwise: Any) -> Node:
    mask = lift(broadcast_to(array(where, bool), x.shape))
    return build.elementwise("where", mask, x, build.constant(otherwise, x.dtype))


def _lenient(axis: Any, shape: Shape) -> Any:
    """NumPy's ufunc reductions take a 0-d array to have one axis."""
    return None if not shape and isinstance(axis, int | np.integer) and axis in (0, -1) else axis


def _reduce(op: str, x: Node, axis: Any, keepdims: bool, initial: Any = None, where: Any = True) -> Array:
    axes = tuple(sorted(axes_of(_lenient(axis, x.shape), len(x.shape))))
    result = build.reduce(op, x if where is True else _selected(x, where, neutral(op, x.dtype)), axes)
    kept = tuple(length for i, length in enumerate(x.shape) if i not in axes)
    total = Array(result if keepdims else build.reshape(result, kept))
    return total if initial is None else _COMBINING[op](total, array(initial, x.dtype))


def as_terms(a: Any, dtype: Any) -> Node:
    """In the dtype of their sum or product. Unless one is given, integers widen."""
    x = lift(a)
    wide = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return build.cast(x, supported(wide if dtype is None else dtype))


def _accumulate(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Array:
    x = as_terms(a, dtype)
    op = {"sum": "max", "prod": "min"}[op] if x.dtype.kind == "b" else op
    return _reduce(op, x, axis, keepdims, initial, where)


def _extreme(
    op: str, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    x = lift(a)
    if initial is None and where is not True:
        raise error(ValueError, f"{op} with where= needs initial=, as it may select nothing")
    if initial is None and _count(x.shape, _lenient(axis, x.shape)) < 1:
        raise error(ValueError, f"an empty axis of shape {x.shape} has no {op}")
    if x.dtype.kind != "c":
        return _reduce(op, x, axis, keepdims, initial, where)
    z, chosen = Array(x), array(where, bool)  # NumPy orders by the real parts, and then by the imaginary ones
    chosen = chosen & ((z.real == _reduce(op, z.real.node, axis, True, where=where)) | (z != z))
    found = complex_of(*(_reduce(op, part.node, axis, keepdims, where=chosen) for part in (z.real, z.imag)))
    return found if initial is None else _COMBINING[op](found, array(initial, x.dtype))


FUNCTIONS[np.sum], FUNCTIONS[np.prod] = partial(_accumulate, "sum"), partial(_accumulate, "prod")
FUNCTIONS[np.max] = FUNCTIONS[np.amax] = partial(_extreme, "max")
FUNCTIONS[np.min] = FUNCTIONS[np.amin] = partial(_extreme, "min")


@implements(np.any)
def any_of(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return _reduce("max", lift(a, build.BOOL), axis, keepdims, where=where)


@implements(np.all)
def all_of(a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return _reduce("min", lift(a, build.BOOL), axis, keepdims, where=where)


def _position(op: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first place of the extreme value, or of a NaN."""
    axis = _lenient(axis, a.shape)
    x, along = (ravel(a), 0) if axis is None else (as_array(a), axis_of(axis, a.ndim))
    length = x.shape[along]
    if x.ndim == 1 and type(length) is int and length >= _FEWEST_BLOCKS * _BLOCK:
        first = _position_by_blocks(op, x)
    else:
        places = Array(build.reshape(build.iota(length), (length,) + (1,) * (x.ndim - along - 1)))
        found = (x == _extreme(op, x, along, keepdims=True)) | (x != x)
        first = _extreme("min", np.where(found, places, length), along, keepdims=keepdims)
    return first.reshape((1,) * a.ndim) if x.ndim == 1 and keepdims else first


def _position_by_blocks(op: str, x: Array) -> Array:
    """Reads a long vector once, and then only the block that holds the answer. The gather clips the last block."""
    whole = x.size - x.size % _BLOCK
    blocks = [x[:whole].reshape(-1, _BLOCK), x[whole:].reshape(1, x.size - whole)]
    start = _BLOCK * _position(op, np.concatenate([_extreme(op, part, 1) for part in blocks if part.size]))
    places = start + Array(build.iota(_BLOCK))
    return start + _position(op, Array(build.gather(x.node, places.node, 0)))


FUNCTIONS[np.argmax], FUNCTIONS[np.argmin] = partial(_position, "max"), partial(_position, "min")


def floating(a: Any, dtype: Any = None) -> Array:
    """`a` in the given dtype, or else in its own if that is floating or complex, or else in float64."""
    x = lift(a)
    return Array(build.cast(x, supported(dtype or (x.dtype if x.dtype.kind in "fc" else np.float64))))


def _count(shape: Shape, axis: Any) -> int:
    return math.prod(shape[i] for i in axes_of(axis, len(shape)))


def _divisor(x: Array, axis: Any, keepdims: bool, where: Any, ddof: float = 0) -> Any:
    if where is True:
        return derived(float, maximum(_count(x.shape, axis) - ddof, 0))
    count = broadcast_to(array(where, bool), x.shape).sum(axis, keepdims=keepdims)
    return array(np.maximum(count - ddof, 0), build.real_dtype(x.dtype) if x.dtype.kind in "fc" else np.float64)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    x = floating(a, dtype)
    return (x.sum(axis, keepdims=keepdims, where=where) / _divisor(x, axis, keepdims, where)).astype(x.dtype)


def squared_size(x: Any) -> Any:
    return x * x if x.dtype.kind != "c" else squared_size(x.real) + squared_size(x.imag)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: Any = None,
) -> Array:
    x, ddof = floating(a, dtype), ddof if correction is None else correction
    centred = x - mean(x, axis, keepdims=True, where=where)
    return squared_size(centred).sum(axis, keepdims=keepdims, where=where) / _divisor(x, axis, keepdims, where, ddof)


@implements(np.std)
def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: Any = None,
) -> Array:
    return lengths.root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where, correction=correction))


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = floating(x)
    if isinstance(ord, str):
        raise error(ValueError, f"vectors have no norm of order {ord!r}")
    if ord == 2:
        return lengths.root(squared_size(x).sum(axis, keepdims=keepdims))
    x = abs(x) if x.dtype.kind == "c" else x
    if ord in (np.inf, -np.inf):
        initial = 0 if ord > 0 and not x.size else None
        return _extreme("max" if ord > 0 else "min", abs(x), axis, keepdims=keepdims, initial=initial)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axis, x.dtype, keepdims=keepdims)
    order = float(ord)
    powers = abs(x) ** order
    if order < 0:
        return powers.sum(axis, keepdims=keepdims) ** (1 / order)
    total = np.where(x == 0, 0, powers).sum(axis, keepdims=keepdims)
    # Below order 2, the curvature is infinite at any zero. Above it, the only kink is at the origin.
    probe = lengths.square_probe(x).sum(axis, keepdims=keepdims)
    kink = undefined_unless_zero(probe if order < 2 else np.where(total == 0, probe, 0))
    return np.where(total == 0, 0, total ** (1 / order)) + kink


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    axes = axes_of(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise error(ValueError, f"a norm is over one axis or two, not {len(axes)}")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if ord in (2, -2, "nuc"):
        matrices: Any = moveaxis(floating(x), axes, (-2, -1))
        values: Any = np.linalg.svdvals(matrices)
        result = values.sum(-1) if ord == "nuc" or not values.shape[-1] else values[..., 0 if ord > 0 else -1]
        return result.reshape([1 if i in axes else n for i, n in enumerate(x.shape)]) if keepdims else result
    if ord not in (1, -1, np.inf, -np.inf):
        raise error(ValueError, f"matrices have no norm of order {ord!r}")
    sums = abs(floating(x)).sum(axes[abs(ord) != 1], keepdims=True)
    return _extreme("max" if ord > 0 else "min", sums, axes, keepdims=keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


def _ufunc_reduce(
    function: Any, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False, **options: Any
) -> Array:
    if options.keys() - {"initial", "where"} or ("initial" in options and function in (any_of, all_of)):
        raise error(TraceError, f"this reduce does not support {', '.join(options)}= on traced arrays: leave it out")
    x = as_array(array) if dtype is None else Array(lift(array, supported(dtype)))
    result = function(x, axis if x.ndim else None, keepdims=keepdims, **options)
    return result if dtype is None else result.astype(dtype)


def _logaddexp_reduce(a: Any, axis: Any = 0, *, keepdims: bool = False) -> Array:
    x = floating(a)
    total = stable.logsumexp(x, axis=axes_of(axis, x.ndim))
    return total if keepdims else total.squeeze(axis)


for _op, _ufunc in _COMBINING.items():
    FUNCTIONS[_ufunc.reduce] = partial(_ufunc_reduce, FUNCTIONS[getattr(np, _op)])
FUNCTIONS[np.logical_or.reduce] = partial(_ufunc_reduce, any_of)
FUNCTIONS[np.logical_and.reduce] = partial(_ufunc_reduce, all_of)
FUNCTIONS[np.logaddexp.reduce] = _logaddexp_reduce
FUNCTIONS[np.add.accumulate] = lambda array, axis=0, dtype=None: np.cumsum(array, axis, dtype)
FUNCTIONS[np.multiply.accumulate] = lambda array, axis=0, dtype=None: np.cumprod(array, axis, dtype)

"""`np.array` and its relatives, which copy or share memory as they do for NumPy's arrays."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow import shadows
from jitgrad.follow.access import iterated, store_item
from jitgrad.follow.calls import applied, follows, holds_traced, on_subclasses, special, used
from jitgrad.interop import like
from jitgrad.interop.matrices import Matrix
from jitgrad.interop.standin import StandIn
from jitgrad.trace.array import Array
from jitgrad.trace.functions.numbers import raise_if
from jitgrad.trace.inputs import DTYPES
from jitgrad.trace.kinds import is_subclassed
from jitgrad.trace.operand import Operand, dispatch
from jitgrad.trace.ragged import size_of

_SCALAR_TYPES = {x for x in np.sctypeDict.values() if np.dtype(x) in DTYPES}  # equal dtypes may have two types


def _copied(x: Any, dtype: Any = None) -> Array:
    return dispatch(np.array, (x, dtype), {})


def _in_order(x: Any, order: str | None) -> Array:
    """`x` itself, or a copy if it is laid out otherwise. A write is refused if that is in doubt."""
    if order == "F":
        return _in_order(x.T, "C").T
    return x.ravel().reshape(x.shape) if order == "C" and x.shape else x


def _records(rows: Any, dtype: Any) -> np.ndarray:
    records = applied(np.zeros, (() if type(rows) is tuple else len(rows), dtype), {})
    for key, row in [(..., rows)] if type(rows) is tuple else enumerate(rows):
        store_item(records, key, row)
    return records


def _array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Any = None,
) -> Any:
    if isinstance(object, np.ndarray) and (type(object) is np.ndarray or is_subclassed(object)):
        is_kept = not copy and (dtype is None or dtype == object.dtype) and order in (None, "K", "A")
        if is_kept and like is None:  # the result is the same memory, and so has the same shadow
            return np.array(object, copy=None, subok=subok, ndmin=ndmin)
        if subok and is_subclassed(object) and holds_traced(object):
            return on_subclasses(functools.partial(np.array, subok=True), (object, dtype), {"ndmin": ndmin})
        object = object.tolist() if object.dtype.hasobject and holds_traced(object) else object
    object = list(iterated(object)) if type(object) is collections.deque else object
    x = used(method() if (method := special(object, "__array__")) else object)
    if like is not None and type(x) is np.ndarray and isinstance(like, Operand):
        x = shadows.promoted(x)
    if not holds_traced(x):
        return NotImplemented
    if dtype is not None and np.dtype(dtype).names and type(x) in (list, tuple):
        return _records(x, dtype)
    dtype = None if dtype is None or np.dtype(dtype).hasobject else np.dtype(dtype)
    if subok and isinstance(x, Matrix):
        return x.astype(dtype or x.dtype, copy=bool(copy))
    if copy or not isinstance(x, Operand) or (type(x) is Array and not (x.shape or x.aliases)):
        result = _copied(x, dtype)
        result = result.copy(order) if order in ("C", "F") and result.shape else result
    else:
        is_same = type(x) is Array and (dtype is None or dtype == x.dtype)
        result = _in_order(x if is_same else dispatch(np.asarray, (x, dtype), {}), order)
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape) if ndmin > result.ndim else result


def _relative(**fixed: Any) -> Callable[..., Any]:
    def form(original: Any, a: Any, dtype: Any = None, order: str | None = None, **options: Any) -> Any:
        defaults: dict[str, Any] = {"copy": None, "order": order}
        return _array(a, dtype, **defaults | fixed | options)

    return form


follows(np.array)(lambda original, *args, **kwargs: _array(*args, **kwargs))
follows(np.asarray)(_relative())
follows(np.asanyarray)(_relative(subok=True))
follows(np.ascontiguousarray)(_relative(order="C", ndmin=1))
follows(np.asfortranarray)(_relative(order="F", ndmin=1))


@follows(np.asarray_chkfinite)
def _finite(original: Any, a: Any, dtype: Any = None, order: str | None = None) -> Any:
    if (result := _array(a, dtype, copy=None, order=order)) is not NotImplemented:
        raise_if(~np.isfinite(result).all(), ValueError, "array must not contain infs or NaNs")
    return result


@follows(np.require)
def _required(original: Any, a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Any:
    flags = {x[0].upper() for x in requirements or ()}
    order = next(iter(flags & {"C", "F"}), None)
    return _array(a, dtype, copy=None, order=order, subok="E" not in flags)


@follows(np.fromiter)
def _from_iterable(original: Any, iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    items = list(iterated(iter)) if count < 0 else [x for _, x in zip(range(count), iterated(iter))]
    if not holds_traced(items) or len(items) < count:
        return applied(original, (items, dtype, count), {})
    return _copied(used(items), np.dtype(dtype).base)


@follows(*_SCALAR_TYPES)
def _scalar(original: Any, *args: Any) -> Any:
    if len(args) != 1 or not holds_traced(args):
        return NotImplemented
    x = used(args[0])
    result = x.astype(original) if type(x) is Array else _copied(x, original)
    return result if result.shape else Array(result.node)


@follows(np.matrix, np.asmatrix)
def _matrix(original: Any, data: Any, dtype: Any = None, copy: bool = True) -> Any:
    if not holds_traced(data):
        return NotImplemented
    values = _array(data, dtype, copy=(copy and original is np.matrix) or None, ndmin=2)
    result = like(original(np.zeros((1,) * values.ndim)), values)
    assert isinstance(result, StandIn)
    result.shared = values is used(data) or values.shared  # a write would not reach what it was made from
    return result


@follows(np.bmat)
def _block_matrix(original: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if not holds_traced(obj):
        return NotImplemented
    if not isinstance(obj, list | tuple):
        return _matrix(np.matrix, obj)
    rows = obj if isinstance(obj[0], list | tuple) else [obj]
    blocks = [[_copied(x) for x in used(row)] for row in rows]
    return _matrix(np.matrix, np.concatenate([np.concatenate(row, -1) for row in blocks]))


@follows(np.arange)
def _range(original: Any, *bounds: Any, dtype: Any = None, **options: Any) -> Any:
    """With a traced bound, a trace holds for all calls that give the same length."""
    if len(bounds) == 1 and size_of(bounds[0]) is not bounds[0]:
        return NotImplemented
    if not holds_traced(bounds) or options.keys() - {"step", "like"}:
        return NotImplemented
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, options.get("step", 1))[:3]
    counts = np.arange(max(int(np.ceil((stop - start) / step)), 0))
    result = start + counts * step if holds_traced((start, step)) else Array(_copied(start + counts * step).node)
    return result.astype(dtype or np.result_type(start, stop, step, np.int64))

"""NumPy's functions that call a function of the user's, which is followed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow.access import attribute, item, store_item
from jitgrad.follow.calls import callee, follows, follows_kind, holds_traced, used
from jitgrad.follow.twins import twin
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitives.markers import Marker
from jitgrad.trace.advice import unsupported
from jitgrad.trace.array import Array, lift
from jitgrad.trace.operand import Operand


def _on_rows(function: Callable[..., Any], rows: Any) -> list[Any]:
    return [function(row) for row in rows]


def _on_elements(function: Callable[..., Any], columns: list[Any]) -> list[Any]:
    return [function(*row) for row in zip(*columns)]


def _rolled(loop: Any, *args: Any) -> Any:
    """Runs one of the loops above as a twin, so that a long one is rolled."""
    return (twin(loop) or loop)(*args)


def _array(x: Any, dtype: Any = None) -> Any:
    return callee(np.asarray)(x, dtype)


@follows_kind(np.vectorize)
def _vectorized(vectorized: Any, /, *args: Any, **kwargs: Any) -> Any:
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    arrays = {key: _array(x) for key, x in given.items() if key not in vectorized.excluded}
    if vectorized.signature or not callable(vectorized.pyfunc) or not all(x.size for x in arrays.values()):
        return NotImplemented
    shape = np.broadcast_shapes(*(x.shape for x in arrays.values()))

    def call(*row: Any) -> Any:
        values = given | dict(zip(arrays, row))
        return callee(attribute(vectorized, "pyfunc"))(*[values.pop(i) for i in range(len(args))], **values)

    if not arrays:
        return call()
    columns = [callee(np.broadcast_to(used(x), shape).ravel().tolist)() for x in arrays.values()]
    results = _rolled(_on_elements, call, columns)
    outputs = list(zip(*results)) if isinstance(results[0], tuple) else [results]
    dtypes = vectorized.otypes or [None if holds_traced(x) else np.asarray(x[0]).dtype.char for x in outputs]
    found = tuple(_array(x, dtype).reshape(shape) for x, dtype in zip(outputs, dtypes))
    return found if len(found) > 1 else found[0]


@follows(np.apply_along_axis)
def _along_axis(original: Any, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    x = np.moveaxis(_array(arr), axis, -1)
    if not x.size:
        return NotImplemented
    results = _rolled(_on_rows, lambda row: callee(func1d)(row, *args, **kwargs), x.reshape(-1, x.shape[-1]))
    first = _array(results[0])
    stacked = _array(results, None if isinstance(first, Operand) or holds_traced(results) else first.dtype)
    start, inner = axis % x.ndim, range(x.ndim - 1, x.ndim - 1 + first.ndim)
    return np.moveaxis(stacked.reshape(x.shape[:-1] + first.shape), inner, range(start, start + first.ndim))


@follows(np.fromfunction)
def _from_function(original: Any, function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    kwargs.pop("like", None)
    return callee(function)(*np.indices(shape, dtype), **kwargs)


@follows(np.apply_over_axes)
def _over_axes(original: Any, func: Any, a: Any, axes: Any) -> Any:
    return _rolled(original.__wrapped__, func, a, axes)


def _is_elementwise(result: Any, x: Any) -> bool:
    """Whether each element of the result depends on no element of `x` but that in the same place."""
    first, moved = lift(x), set[Node]()
    for node in ancestors([lift(result)], lambda node: node.number >= first.number):
        if node is first or not moved.isdisjoint(node.inputs):
            moved.add(node)
    steps = moved - {first}
    return all(
        (node.primitive.elementwise or isinstance(node.primitive, Marker)) and node.shape == first.shape
        for node in steps
    )


@follows(np.piecewise)
def _piecewise(original: Any, x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x, masks = _array(x), _array(condlist, bool)
    masks = list(masks if masks.ndim > x.ndim else masks[None])
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(_array(masks), 0))
    if len(funclist) != len(masks):
        return NotImplemented
    result = callee(np.zeros_like)(x)
    for mask, piece in zip(masks, funclist):
        if isinstance(mask, Operand):  # the function gets every element, where NumPy gives it the chosen ones
            whole = Array(lift(x))
            value = callee(piece)(whole, *args, **kw) if callable(piece) else piece
            if not _is_elementwise(value, whole):
                raise unsupported(original)
            result = np.where(mask, value, used(result)).astype(x.dtype)
        elif mask.any():
            store_item(result, mask, callee(piece)(item(x, mask), *args, **kw) if callable(piece) else piece)
    return result

"""NumPy's functions that copy, reshape and join arrays."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Shape
from jitgrad.graph.symbolic import index, pin
from jitgrad.trace import ragged, rows
from jitgrad.trace.array import Array, as_array, converted, lift
from jitgrad.trace.functions.ufuncs import broadcast_shape, common_dtype
from jitgrad.trace.inputs import supported
from jitgrad.trace.mutation import fresh, has_gaps, laid_out, view, viewable
from jitgrad.trace.operand import FUNCTIONS, implements


def integers(value: Any) -> Shape:
    """One integer, or several, as a tuple."""
    several = isinstance(value, Iterable) and (type(value) in (tuple, list) or np.ndim(value) > 0)  # type: ignore[arg-type]
    numbers = list(value) if several else [value]
    if not all(hasattr(number, "__index__") for number in numbers):
        raise error(TypeError, f"sizes and axes must be integers, not {value!r}")
    return tuple([index(ragged.size_of(x)) for x in numbers])


def axes_of(axis: Any, rank: int) -> Shape:
    """Distinct axis numbers counted from the front. None means all of them."""
    axes = tuple(range(rank)) if axis is None else tuple(map(pin, integers(axis)))
    for number in axes:
        if not -rank <= number < rank:
            raise error(np.exceptions.AxisError, f"axis {number} is out of bounds for an array of {rank} dimensions")
    axes = tuple(number % rank for number in axes)
    if len(set(axes)) < len(axes):
        raise error(ValueError, f"an axis is repeated in {axis}")
    return axes


def axis_of(axis: int, rank: int) -> int:
    return axes_of(operator.index(axis), rank)[0]


FUNCTIONS[np.shape] = lambda a: a.shape
FUNCTIONS[np.ndim] = lambda a: a.ndim
FUNCTIONS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
FUNCTIONS[np.result_type] = lambda *types: common_dtype(*(np.dtype(x).type(0) if _is_type(x) else x for x in types))


def _is_type(x: Any) -> bool:
    return isinstance(x, np.dtype | type | str)


def array(a: Any, dtype: Any = None, *, ndmin: int = 0) -> Array:
    x = lift(a, None if dtype is None else supported(dtype))
    return fresh(build.reshape(x, (1,) * (ndmin - len(x.shape)) + x.shape))


@implements(np.array)
def new_array(a: Any, dtype: Any = None, *, ndmin: int = 0) -> Array:
    """Unlike a scalar, a 0-d array changes in place. Here it is a view of one element."""
    x = array(a if dtype is None else Array(converted(a, supported(dtype))), ndmin=ndmin)
    return x if x.shape else reshape(array(x, ndmin=1), ())


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Array:
    return laid_out(array(a), order)


@implements(np.asarray, np.asanyarray, np.ascontiguousarray)
def asarray(a: Any, dtype: Any = None) -> Array:
    x = viewable(a)
    return view(x, lift(x)) if dtype is None or supported(dtype) == x.dtype else fresh(converted(a, supported(dtype)))


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Array:
    x, wanted = viewable(a), integers(shape)
    if order == "F":
        return transpose(reshape(transpose(x), wanted[::-1]))
    if order != "C":
        raise error(TraceError, f"order={order!r} is not supported, as traced arrays have no strides: use 'C' or 'F'")
    known = math.prod(length for length in wanted if length != -1)
    if wanted.count(-1) == 1 and known:
        wanted = tuple(x.size // known if length == -1 else length for length in wanted)
    if math.prod(wanted) != x.size or any(length < 0 for length in wanted):
        raise error(ValueError, f"cannot reshape an array of shape {x.shape} to {integers(shape)}")
    return view(x, build.reshape(lift(x), wanted))


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Array:
    x = viewable(a)
    flat = reshape(x, -1, order)
    return array(flat) if order == "C" and has_gaps(x) else flat  # unlike reshape, ravel never gives a strided view


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Array:
    x = viewable(a)
    rank = x.ndim + len(integers(axis))
    axes, lengths = axes_of(axis, rank), iter(x.shape)
    return reshape(x, [1 if i in axes else next(lengths) for i in range(rank)])


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Array:
    axes = [i for i in range(a.ndim) if 0 < a.shape[i] < 2] if axis is None else axes_of(axis, a.ndim)
    if not all(0 < a.shape[i] < 2 for i in axes):
        raise error(ValueError, f"cannot squeeze axis {axis} of shape {a.shape}: its length is not one")
    return reshape(a, [length for i, length in enumerate(a.shape) if i not in axes])


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Array:
    x, shape = viewable(array), integers(shape)
    if broadcast_shape("broadcast_to", x.shape, shape) != shape:
        raise error(ValueError, f"cannot broadcast shape {x.shape} to {shape}")
    return view(x, build.broadcast(lift(x), shape))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Array:
    order = tuple(reversed(range(a.ndim))) if axes is None else axes_of(axes, a.ndim)
    if len(order) != a.ndim:
        raise error(ValueError, f"axes {axes} do not match an array of shape {a.shape}")
    x = viewable(a)
    return view(x, build.transpose(lift(x), order))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(i, i) for i in range(a.ndim)])


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Array:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    sources, destinations = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    if len(sources) != len(destinations):
        raise error(ValueError, f"cannot move axes {source} to {destination}")
    moved = dict(zip(destinations, sources))
    others = (i for i in range(a.ndim) if i not in sources)
    return transpose(a, [moved[i] if i in moved else next(others) for i in range(a.ndim)])


def _listed(pieces: list[Array]) -> str:
    return " and ".join(map(str, dict.fromkeys(x.shape for x in pieces)))


def _join(arrays: Any, shaped: Callable[[Any], Array], axis: int, dtype: Any = None) -> Array:
    """Concatenates the arrays, each reshaped by a function."""
    groups, numbers = rows.grouped(arrays)
    pieces = [shaped(group.first) for group in groups]
    if not pieces:  # NumPy empties a generator while it looks for traced arrays
        raise error(TypeError, "the arrays to join must be in a list or tuple, with at least one")
    along = axis_of(axis, pieces[0].ndim)
    others = [(x.ndim, x.shape[:along], x.shape[along + 1 :]) for x in pieces]
    if others.count(others[0]) < len(others):
        raise error(ValueError, f"cannot join shapes {_listed(pieces)} along axis {axis}")
    dtype = np.result_type(*{x.dtype for x in pieces}) if dtype is None else supported(dtype)
    return Array(rows.joined([lift(x, dtype) for x in pieces], groups, numbers, along))


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Array:
    return _join(arrays, ravel if axis is None else as_array, axis or 0, dtype)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Array:
    items, seen = list(arrays), list[Array]()
    if rows.are_records(items):
        flat = stack([x for item in items for x in item], dtype=dtype)
        return array(moveaxis(reshape(flat, (len(items), len(items[0]), *flat.shape[1:])), 0, axis))

    def expanded(item: Any) -> Array:
        seen[1:] = [x := as_array(item)]
        if x.shape != seen[0].shape:
            raise error(ValueError, f"cannot stack shapes {_listed(seen)}")
        return expand_dims(x, axis)

    return _join(items, expanded, axis, dtype)


def _at_least(rank: int, a: Any) -> Array:
    x = viewable(a)
    if rank == 3 and x.ndim in (1, 2):
        return reshape(x, (1,) * (2 - x.ndim) + (*x.shape, 1))
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _each_at_least(rank: int, *arrays: Any) -> Any:
    results = tuple(_at_least(rank, x) for x in arrays)
    return results[0] if len(results) == 1 else results


for _rank, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    FUNCTIONS[_function] = partial(_each_at_least, _rank)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Array:
    items = list(tup)
    return _join(items, partial(_at_least, 1), int(bool(items) and as_array(items[0]).ndim > 1), dtype)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Array:
    return _join(tup, partial(_at_least, 2), 0, dtype)


@implements(np.dstack)
def dstack(tup: Any) -> Array:
    return _join(tup, partial(_at_least, 3), 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Array:
    return _join(tup, lambda item: x if (x := as_array(item)).ndim > 1 else reshape(x, (x.size, 1)), 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


@implements(np.block)
def block(arrays: Any) -> Array:
    def leaves(item: Any, depth: int) -> list[tuple[Any, int]]:
        return [leaf for x in item for leaf in leaves(x, depth + 1)] if isinstance(item, list) else [(item, depth)]

    found = leaves(arrays, 0)
    if len({depth for _, depth in found}) != 1:
        raise error(ValueError, "the lists given to np.block must be nested to one depth")
    rank = max(max(np.ndim(x), depth) for x, depth in found)

    def joined(item: Any, depth: int) -> Array:
        return concatenate([joined(x, depth - 1) for x in item], -depth) if depth else array(item, ndmin=rank)

    return joined(arrays, found[0][1])


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = list(map(viewable, args))
    shape = broadcast_shape("broadcast_arrays", *(x.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Array:
    source, before = axis_of(axis, a.ndim), start if start == a.ndim else axis_of(start, a.ndim)
    return moveaxis(a, source, before - (source < before))

"""Indexing: slices become views, and integer arrays become one gather with a check of their range."""

import math
import operator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.trace.array import Array, as_array, check, lift
from jitgrad.trace.inputs import flatten, host_array
from jitgrad.trace.mutation import view
from jitgrad.trace.operand import Operand, implements
from jitgrad.trace.shapes import axis_of, broadcast_to, moveaxis, ravel
from jitgrad.trace.ufuncs import broadcast_shape, where


def check_range(values: Array, low: int, high: int, kind: type[Exception], message: str) -> None:
    """Raises at run time unless `low <= values < high`. The message's `{}` shows the value farthest out."""
    if values.size:
        least, most = values.min(), values.max()
        check((least < low) | (most >= high), where(least < low, least, most), kind, message)


def _out_of_bounds(axis: int, length: int) -> str:
    return f"index {{}} is out of bounds for axis {axis} with size {length}"


def _checked(index: Array, axis: int, length: int) -> Array:
    """The index counted from the front."""
    if index.dtype.kind not in "iu":
        raise error(IndexError, f"an array used as an index must hold integers, not {index.dtype}")
    if index.size and not length:
        raise error(IndexError, f"axis {axis} is empty, so it cannot be indexed")
    check_range(index, -length, length, IndexError, _out_of_bounds(axis, length))
    index = index.astype(np.int64)
    return where(index < 0, index + length, index)


def _item(item: Any) -> Any:
    """One part of a key, as None, an ellipsis, a slice, an int, a plain mask or a traced array."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if any(isinstance(leaf, Operand) for leaf in flatten(item)[0]):
        index = as_array(item)
        if index.dtype.kind != "b":
            return index
        item = index._concrete("The shape of a masked selection", "keep the shape with np.where(mask, x, 0)")
    plain = host_array(item)
    if plain.dtype.kind != "b":
        return as_array(plain if plain.size else plain.astype(np.int64))
    if not plain.ndim:
        raise error(TraceError, "a single bool as an index is not supported")
    return plain


def _spelled_out(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """The key with masks as integer arrays and a part for every axis. An ellipsis stays, as it parts indices."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(x.ndim if isinstance(x, np.ndarray) else x is not None and x is not Ellipsis for x in items)
    ellipses = sum(x is Ellipsis for x in items)
    if used > len(shape) or ellipses > 1:
        raise error(IndexError, f"too many indices for an array of shape {shape}")
    parts: list[Any] = []
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            parts += [Ellipsis, *[slice(None)] * (len(shape) - used)]
        elif isinstance(item, np.ndarray):
            axis = sum(x is not None and x is not Ellipsis for x in parts)
            if item.shape != shape[axis : axis + item.ndim]:
                raise error(IndexError, f"a mask of shape {item.shape} does not fit axis {axis} of shape {shape}")
            parts += map(as_array, np.nonzero(item))
        else:
            parts.append(item)
    return parts


def _positions(part: slice, length: int) -> range:
    try:
        return range(length)[part]
    except TraceError:
        raise
    except (TypeError, ValueError) as refusal:
        raise error(type(refusal), str(refusal)) from None


@implements(operator.getitem)
def getitem(a: Any, key: Any) -> Array:
    parts = _spelled_out(key, a.shape)
    window: list[range] = []
    shape: list[int] = []
    indices: dict[int, Array] = {}  # by axis of the sliced array
    start = None  # where the axes of the indices go
    for part in parts:
        if part is None:
            shape.append(1)
        elif part is not Ellipsis:
            axis, length = len(window), a.shape[len(window)]
            if start is None and not isinstance(part, slice):
                start = len(shape)
            if isinstance(part, int):
                if not -length <= part < length:
                    raise error(IndexError, _out_of_bounds(axis, length).format(part))
                window.append(range(part % length, part % length + 1))
                continue
            if isinstance(part, Array):
                indices[len(shape)] = _checked(part, axis, length)
            window.append(_positions(part, length) if isinstance(part, slice) else range(length))
            shape.append(len(window[-1]))
    sliced = build.reshape(build.slice_of(lift(a), tuple(window)), tuple(shape))
    if not indices:
        return view(a, sliced) if shape else Array(sliced)
    places = [i for i, part in enumerate(parts) if isinstance(part, int | Array)]
    adjacent = places[-1] - places[0] == len(places) - 1
    return _select(Array(sliced), indices, start if adjacent and start else 0)


def _select(x: Array, indices: dict[int, Array], start: int) -> Array:
    """Joins the indexed axes into one at `start`, and gathers along it."""
    picked = broadcast_shape("indexing", *(index.shape for index in indices.values()))
    x = moveaxis(x, list(indices), range(start, start + len(indices)))
    before, lengths, after = x.shape[:start], x.shape[start : start + len(indices)], x.shape[start + len(indices) :]
    flat, *others = indices.values()
    for index, length in zip(others, lengths[1:]):
        flat = flat * length + index
    spread = broadcast_to(flat.reshape(flat.size, *[1] * len(after)), (*before, flat.size, *after))
    gathered = build.gather(x.reshape(*before, math.prod(lengths), *after).node, spread.node, start)
    return Array(build.reshape(gathered, (*before, *picked, *after)))


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Array:
    x = ravel(a) if axis is None else as_array(a)
    index = as_array(indices)
    index = index.astype(np.int64) if index.dtype.kind == "b" else index
    return getitem(x, (slice(None),) * axis_of(axis or 0, x.ndim) + (index,))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    x, index = ravel(arr) if axis is None else as_array(arr), as_array(indices)
    along = axis_of(axis or 0, x.ndim)
    if index.ndim != x.ndim:
        raise error(ValueError, f"indices of shape {index.shape} do not have the rank of shape {x.shape}")
    others = broadcast_shape("take_along_axis", *(y.shape[:along] + y.shape[along + 1 :] for y in (x, index)))
    index = _checked(index, along, x.shape[along])
    x, index = (broadcast_to(y, (*others[:along], y.shape[along], *others[along:])) for y in (x, index))
    return Array(build.gather(x.node, index.node, along))

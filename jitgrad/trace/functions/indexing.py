"""Indexing: slices become views, and integer arrays become one gather with a check of their range."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, Shape
from jitgrad.graph.sizes import Span, span_of
from jitgrad.graph.symbolic import integer, is_ragged
from jitgrad.trace import ragged, windows
from jitgrad.trace.array import Array, as_array, check_range, lift
from jitgrad.trace.assumptions import is_fixed
from jitgrad.trace.functions.shapes import array, axis_of, broadcast_to, moveaxis, ravel
from jitgrad.trace.functions.ufuncs import broadcast_shape, where
from jitgrad.trace.inputs import host_array
from jitgrad.trace.integers import Interval, difference, fills_range, interval
from jitgrad.trace.mutation import view, viewable
from jitgrad.trace.operand import Operand, holds_operand, implements
from jitgrad.trace.scope import current

MASK_ADVICE = "keep the shape, as in np.where(mask, x, 0) for x[mask] and x = np.where(mask, x + 1, x) for x[mask] += 1"


_OUT_OF_BOUNDS = "index {} is out of bounds for axis {} with size {}"


def checked(index: Array, axis: int, length: int) -> Array:
    """The index counted from the front."""
    if index.dtype.kind not in "iu":
        raise error(IndexError, f"an array used as an index must hold integers, not {index.dtype}")
    if index.size and not length:
        raise error(IndexError, f"axis {axis} is empty, so it cannot be indexed")
    check_range(index, -length, length, IndexError, _OUT_OF_BOUNDS, axis, length)
    known, index = interval(index.node), Array(lift(index, build.INDEX))
    return index if known.low >= 0 else index + length if known.high < 0 else where(index < 0, index + length, index)


def _item(item: Any) -> Any:
    """One part of a key, as None, an ellipsis, a slice, an int, a plain mask, or a traced array or mask."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return integer(item)
    if holds_operand(item):
        index = as_array(item)
        if index.dtype.kind != "b":
            return index
        if index.ndim and not (current().eager or is_fixed(index.node)):
            return index
        item = index._concrete("The shape of a masked selection", MASK_ADVICE)
    plain = host_array(item)
    if plain.dtype.kind != "b":
        return as_array(plain if plain.size else plain.astype(np.int64))
    if not plain.ndim:
        raise error(TraceError, "a single bool as an index is not supported")
    return plain


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray | Array) and item.dtype.kind == "b"


def _spelled_out(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """The key with masks as integer arrays and a part for every axis. An ellipsis stays, as it parts indices."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not Ellipsis for x in items)
    ellipses = sum(x is Ellipsis for x in items)
    if used > len(shape) or ellipses > 1:
        raise error(IndexError, f"too many indices for an array of shape {shape}")
    parts: list[Any] = []
    for item in items if ellipses else [*items, Ellipsis]:
        if item is Ellipsis:
            parts += [Ellipsis, *[slice(None)] * (len(shape) - used)]
        elif _is_mask(item):
            axis = sum(x is not None and x is not Ellipsis for x in parts)
            if item.shape != shape[axis : axis + item.ndim]:
                raise error(IndexError, f"a mask of shape {item.shape} does not fit axis {axis} of shape {shape}")
            parts += map(as_array, np.nonzero(item))
        else:
            parts.append(item)
    return parts


def _positions(part: slice, length: int) -> Span:
    try:
        depends_on_data = ragged.can_be_ragged(part.start, part.stop, length) and not isinstance(part.step, Operand)
        return ragged.span(part, length) if depends_on_data else span_of(part, length)
    except TraceError:
        raise
    except (TypeError, ValueError) as refusal:
        raise error(type(refusal), str(refusal)) from None


class Selection(NamedTuple):
    """What a key picks: a view, and then, if it has integer arrays, places along one axis of that view."""

    view: Array
    indices: dict[int, Array]  # by axis of the view
    start: int  # where the axes of the indices go in the result

    @property
    def moved(self) -> Array:
        """The view with its indexed axes together at `start`."""
        return moveaxis(self.view, list(self.indices), range(self.start, self.start + len(self.indices)))

    def flattened(self) -> tuple[Array, Array, Shape]:
        """The view with its indexed axes joined into one at `start`, the places on that, and the result's shape."""
        picked = broadcast_shape("indexing", *(index.shape for index in self.indices.values()))
        x, end = self.moved, self.start + len(self.indices)
        before, lengths, after = x.shape[: self.start], x.shape[self.start : end], x.shape[end:]
        flat, *others = self.indices.values()
        parts, shape, joined = flat.node.memo.get(np.ravel_multi_index, ((), (), None))  # as `nonzero` notes
        if parts == [x.node for x in self.indices.values()] and shape == lengths:
            flat, others = Array(joined), []
        for index, length in zip(others, lengths[1:]):
            flat = flat * length + index
        return x.reshape(*before, math.prod(lengths), *after), flat.reshape(flat.size), (*before, *picked, *after)


class _Moving(NamedTuple):
    """A slice whose position is traced: every `step` of the `span` positions from `first` on."""

    first: Node
    span: int
    step: int

    def of(self, x: Node, axis: int) -> Node:
        x = windows.window(x, axis, self.first, self.span)
        return build.slice_of(x, build.along(x.shape, axis, range(self.span)[:: self.step]))


def _moving(part: slice, length: int) -> _Moving | None:
    """The slice, if its bounds are traced and a fixed distance apart. Any other needs their values."""
    bounds = part.start, part.stop
    if current().eager or not all(isinstance(x, Operand) and not x.shape and x.dtype.kind in "iu" for x in bounds):
        return None
    step = 1 if part.step is None else operator.index(part.step)
    start, stop = map(lift, bounds)
    if not step or (distance := difference(stop, start)) is None or not (taken := range(0, distance, step)):
        return None
    span, known = abs(taken[-1]) + 1, interval(start)
    # The starts, counted from the front and from the back, for which both bounds count alike and nothing is cut off.
    front = Interval(0, length - span) if step > 0 else Interval(-distance, length - 1)
    back = Interval(-length, -1 - distance) if step > 0 else Interval(span - 1 - length, -1)
    possible = [x for x in (front, back) if max(x.low, known.low) <= min(x.high, known.high)]
    if not possible or (fills_range(start) and not known.within(*possible[0])):
        return None
    first = tested = Array(build.cast(start, build.INDEX))
    if len(possible) == 2:
        tested = where((back.low <= first) & (first <= back.high), front.low, first)
    message = "a slice from the traced position {} is cut short by an end of its axis of size {}: pad the array"
    check_range(tested, possible[0].low, possible[0].high + 1, OverflowError, message, length)
    if back in possible:
        first = where(first < 0, first + length, first) if front in possible else first + length
    return _Moving(lift(first if step > 0 else first + taken[-1]), span, step)


def _direct(view: Node, x: Array) -> Node:
    """In a body it may also pass over the views that `x` is made of, unless a tape could ask for their gradients."""
    scope, oldest = current(), x.node.number + 1
    return windows.direct(view, min(oldest, scope.start) if scope.parent and len(scope.watchers) == 1 else oldest)


def selection(a: Array, key: Any) -> Selection:
    parts = _spelled_out(key, a.shape)
    window: list[Span] = []
    shape: list[int] = []
    indices: dict[int, Array] = {}  # by axis of the sliced array
    moving: dict[int, _Moving] = {}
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
                    raise error(IndexError, _OUT_OF_BOUNDS.format(part, axis, length))
                window.append(Span(part + length if part < 0 else part, 1))
                continue
            if isinstance(part, Array):
                indices[len(shape)], part = checked(part, axis, length), slice(None)
            elif not is_ragged(length) and (found := _moving(part, length)):
                moving[len(shape)], part = found, slice(None)
            window.append(_positions(part, length))
            shape.append(window[-1].length)
    node = build.reshape(build.slice_of(lift(a), tuple(window)), tuple(shape))
    for axis, found in moving.items():
        node = found.of(node, axis)
    if not any(index.ndim for index in indices.values()):  # a traced integer gives a view, as any other does
        for axis, index in reversed(indices.items()):
            node = build.reshape(windows.window(node, axis, index.node, 1), node.shape[:axis] + node.shape[axis + 1 :])
        return Selection(view(a, _direct(node, a)), {}, 0)
    places = [i for i, part in enumerate(parts) if isinstance(part, int | Array)]
    adjacent = places[-1] - places[0] == len(places) - 1
    return Selection(view(a, _direct(node, a)), indices, start if adjacent and start else 0)


def _is_ndarray(part: Any) -> bool:
    """Eager code has by now made a leaf of a plain array."""
    return isinstance(part, np.ndarray) or (type(part) is Array and part.shared and part.node.op == "data")


@implements(operator.getitem)
def getitem(a: Any, key: Any) -> Array:
    chosen = selection(viewable(a), key)
    if chosen.indices:
        x, index, shape = chosen.flattened()
        return Array(build.reshape(build.take(x.node, index.node, chosen.start), shape))
    x, parts = chosen.view, key if isinstance(key, tuple) else (key,)
    is_element = not x.shape and not any(part is Ellipsis for part in parts)
    return array(x) if is_element or any(map(_is_ndarray, parts)) else x


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The key that applies `part` to one axis."""
    return (*[slice(None)] * axis, part)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    x = ravel(a) if axis is None else as_array(a)
    index, axis = as_array(indices), axis_of(axis or 0, x.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise error(ValueError, f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if index.dtype.kind == "b" or (mode != "raise" and index.dtype.kind in "iu"):
        index = index.astype(np.int64)
    if mode != "raise":
        index = index % x.shape[axis] if mode == "wrap" else index.clip(0, x.shape[axis] - 1)
    return array(getitem(x, along(axis, index)))


def key_along_axis(x: Array, indices: Any, axis: int) -> tuple[Array, ...]:
    """The key that picks what `take_along_axis` does."""
    index, axis = as_array(indices), axis_of(axis, x.ndim)
    _require_rank(index, x)
    grid = [Array(build.reshape(build.iota(n), (n, *[1] * (x.ndim - i - 1)))) for i, n in enumerate(x.shape)]
    return (*grid[:axis], index, *grid[axis + 1 :])


def _require_rank(index: Array, x: Array) -> None:
    if index.ndim != x.ndim:
        raise error(ValueError, f"indices of shape {index.shape} do not have the rank of shape {x.shape}")


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    x, index = ravel(arr) if axis is None else as_array(arr), as_array(indices)
    axis = axis_of(axis or 0, x.ndim)
    _require_rank(index, x)
    others = broadcast_shape("take_along_axis", *(y.shape[:axis] + y.shape[axis + 1 :] for y in (x, index)))
    index = checked(index, axis, x.shape[axis])
    x, index = (broadcast_to(y, (*others[:axis], y.shape[axis], *others[axis:])) for y in (x, index))
    return Array(build.gather(x.node, index.node, axis))

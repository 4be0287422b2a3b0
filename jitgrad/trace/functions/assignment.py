"""Item assignment, and NumPy's functions that write into an array or add into bins."""

import operator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, Shape
from jitgrad.graph.rows import SMALLEST, last_mentions
from jitgrad.graph.symbolic import is_ragged
from jitgrad.trace import windows
from jitgrad.trace.array import Array, as_array, check, check_range, converted, lift
from jitgrad.trace.functions.creation import full, offsets, positions
from jitgrad.trace.functions.indexing import Selection, key_along_axis, selection, take
from jitgrad.trace.functions.shapes import array, integers, moveaxis, ravel
from jitgrad.trace.functions.ufuncs import common_dtype, where
from jitgrad.trace.inputs import is_array
from jitgrad.trace.mutation import holds, require_castable, viewable, write
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak
from jitgrad.trace.scope import current


def _fitted(value: Any, shape: Shape, dtype: np.dtype) -> Array:
    """The value as NumPy stores it in a selection of this shape."""
    x = converted(value, dtype)
    extra = max(len(x.shape) - len(shape), 0)
    if any(n != 1 for n in x.shape[:extra]) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1])):
        raise error(ValueError, f"cannot store a value of shape {x.shape} in a selection of shape {shape}")
    return Array(build.broadcast(build.reshape(x, x.shape[extra:]), shape))


def _store(chosen: Selection, op: str, values: Node) -> None:
    """Puts or adds values, which have the shape that `Selection.flattened` picks."""
    old, index, _ = chosen.flattened()
    at = build.index_along(index.node, old.shape, chosen.start)
    changed = build.apply(op, old.node, at, values, axis=chosen.start)
    together = range(chosen.start, chosen.start + len(chosen.indices))
    new, picked = moveaxis(Array(changed).reshape(chosen.moved.shape), together, list(chosen.indices)).node, index.size
    del old, index  # a write is hindered by other views

    def in_one_step(base: Node, views: list[Node]) -> Node | None:
        """So that the write costs what it picks, and not the view that it picks from."""
        is_plain = list(together) == list(chosen.indices) and all(x.op == "reshape" for x in views)
        if is_plain or base.size < SMALLEST or is_ragged(values.size) or 4 * values.size > new.size:
            return None
        shape = build.common_shape(*[x.shape for x in chosen.indices.values()])
        indices = {axis: build.reshape(build.broadcast(x.node, shape), (picked,)) for axis, x in chosen.indices.items()}
        if (places := windows.picked(base, views, indices, chosen.start)) is None:
            return None
        flat = [build.reshape(x, (x.size,)) for x in (base, places, values)]
        return build.reshape(build.apply(op, *flat, axis=0), base.shape)

    write(chosen.view, new, in_one_step)


def _operands(chosen: Selection, value: Any, dtype: np.dtype) -> tuple[Node, Node, Node]:
    """The flattened selection, its places, and a value for each."""
    x, index, shape = chosen.flattened()
    values = _fitted(value, shape, dtype).reshape(*x.shape[: chosen.start], index.size, *x.shape[chosen.start + 1 :])
    return x.node, index.node, values.node


def _last_values(index: Node, values: Node, axis: int) -> Node:
    """Every mention of a place gets the value of the last, so their order is free. Only that one has a gradient."""
    last = last_mentions(index)
    is_last = build.index_along(build.elementwise("equal", last, build.iota(index.size)), values.shape, axis)
    others = build.marker("stop_gradient", build.take(values, last, axis))
    return build.elementwise("where", is_last, values, others)


def _totals(old: Node, index: Node, values: Node, axis: int) -> Node:
    """What each mentioned place holds once all the values are added, for a dtype that kernels cannot add into."""
    places, last = (build.index_along(x, values.shape, axis) for x in (index, last_mentions(index)))
    sums = build.scatter(
        build.cast(build.gather(old, places, axis), build.INDEX), last, build.cast(values, build.INDEX), axis
    )
    return build.cast(build.gather(sums, last, axis), old.dtype)


def _assign_under_mask(x: Array, key: Any, value: Any) -> bool:
    """Stores a value that is the same for each element that one mask picks, as then their number does not matter."""
    parts = list(key) if isinstance(key, tuple) else [key]
    masks = [i for i, part in enumerate(parts) if is_array(part) and getattr(part, "dtype", None) == build.BOOL]
    others = [part for i, part in enumerate(parts) if i not in masks]
    if len(masks) != 1 or not all(part is Ellipsis or isinstance(part, slice) for part in others):
        return False
    mask, before, after = as_array(parts[masks[0]]), parts[: masks[0]], parts[masks[0] + 1 :]
    target = selection(x, (*before, *[slice(None)] * mask.ndim, *after)).view
    start = x.ndim - mask.ndim - len(after) if Ellipsis in before else len(before)
    end = start + mask.ndim
    if target.shape[start:end] != mask.shape:
        raise error(IndexError, f"a mask of shape {mask.shape} does not fit axis {start} of shape {x.shape}")
    given, trailing = converted(value, x.dtype).shape, target.shape[end:]
    if len(given) > len(trailing) and given[-len(trailing) - 1] != 1:
        return False
    values = _fitted(value, (*target.shape[:start], 1, *trailing), x.dtype)
    values = values.reshape((*target.shape[:start], *[1] * mask.ndim, *trailing))
    write(target, where(array(mask).reshape(mask.shape + (1,) * len(trailing)), values, target).node)
    return True


@implements(operator.setitem)
def setitem(a: Any, key: Any, value: Any) -> None:
    x = viewable(a)
    if _assign_under_mask(x, key, value):
        return
    chosen = selection(x, key)
    if not chosen.indices:
        if not holds(chosen.view, value):
            write(chosen.view, _fitted(value, chosen.view.shape, x.dtype).node)
        return
    _, index, values = _operands(chosen, value, x.dtype)
    if index.size:
        arrays = [
            part
            for part in (key if isinstance(key, tuple) else [key])
            if is_array(part) or isinstance(part, list | tuple)
        ]
        is_distinct = index.size == 1 or (len(arrays) == 1 and getattr(arrays[0], "dtype", None) == build.BOOL)
        _store(chosen, "put", values if is_distinct else _last_values(index, values, chosen.start))


def _accumulate_at(subtract: bool, a: Any, indices: Any, b: Any) -> None:
    x = viewable(a)
    dtype = common_dtype(x, b)
    require_castable(Array(lift(b, dtype)), x)
    chosen, amount = selection(x, indices), -array(b, dtype) if subtract else b
    if chosen.indices:
        old, index, values = _operands(chosen, amount, dtype)
        if x.dtype.kind in "fc" or x.dtype == build.INDEX:
            _store(chosen, "scatter", build.cast(values, x.dtype))
        elif index.size:
            _store(chosen, "put", _totals(old, index, values, chosen.start))
    else:
        write(chosen.view, lift(chosen.view + _fitted(amount, chosen.view.shape, dtype), x.dtype))


FUNCTIONS[np.add.at] = lambda a, indices, b: _accumulate_at(False, a, indices, b)
FUNCTIONS[np.subtract.at] = lambda a, indices, b: _accumulate_at(True, a, indices, b)


@implements(np.copyto)
def copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    x = viewable(dst)
    require_castable(array(src, common_dtype(x, src) if is_weak(src) else None), x)
    value = _fitted(src, x.shape, x.dtype)
    write(x, lift(value if where is True else np.where(_fitted(where, x.shape, build.BOOL), value, x)))


def _cycled(values: Any, length: int, dtype: np.dtype) -> Array:
    return take(array(values, dtype), positions(length), mode="wrap")


@implements(np.put)
def put(a: Any, ind: Any, v: Any) -> None:
    flat, index = array(ravel(a)), array(ravel(ind))
    flat[index] = _cycled(v, index.size, a.dtype)
    a[...] = flat.reshape(a.shape)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    a[...] = where(array(mask, bool).reshape(a.shape), _cycled(values, a.size, a.dtype).reshape(a.shape), a)


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    chosen = array(mask, bool).reshape(arr.shape)
    if not np.size(vals):
        return check(chosen.any(), array(0), ValueError, "place has {} values to insert")
    arr[...] = where(chosen, take(array(vals, arr.dtype), chosen.cumsum().reshape(arr.shape) - 1, mode="wrap"), arr)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    arr[key_along_axis(as_array(arr), indices, axis)] = values


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise error(TraceError, f"fill_diagonal takes a matrix, not shape {a.shape}: write a[i, i, i] = v")
    a[...] = where(offsets(*a.shape) == 0, _cycled(val, a.shape[1], a.dtype), a)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    """`minlength` is the length, and a value beyond it is an error."""
    index, length = as_array(x), integers(minlength)[0]
    if index.ndim != 1 or index.dtype.kind == "f":
        raise error(TypeError, f"bincount takes a vector of integers, not {index.dtype} of shape {index.shape}")
    index = array(index, build.INDEX)
    if not length:
        if not current().eager:
            raise error(TraceError, "bincount has a shape that depends on data: fix its length with minlength=n")
        length = int(index.max()) + 1 if index.size else 0
    check_range(index, 0, length, ValueError, "bincount of length {1} has no bin {0}", length)
    amounts = full(index.shape, 1) if weights is None else array(weights, np.float64)
    if amounts.shape != index.shape:
        raise error(ValueError, f"weights of shape {amounts.shape} do not match values of shape {index.shape}")
    return Array(build.scatter(lift(full(length, 0, amounts.dtype)), index.node, amounts.node, 0))

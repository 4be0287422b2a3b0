"""Plain arrays that hold traced values.

`y = np.zeros(n)` stays a plain array. When `y[i] = t` stores a traced value, its memory gets a shadow: a traced
array that takes the write. From then on the hooks give, for `y` and for every plain view of that memory, the same
view of the shadow.
"""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.trace.array import Array, lift, shadowing
from jitgrad.trace.mutation import memory_of
from jitgrad.trace.operand import implements
from jitgrad.trace.scope import Scope, active, current


def base_of(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def _layout(array: np.ndarray) -> tuple[Any, ...]:
    return _address(array), array.shape, [stride for stride, length in zip(array.strides, array.shape) if length > 1]


def _by_axes(whole: Any, plain: np.ndarray, view: np.ndarray) -> Any:
    """The view of `whole` that takes each axis of `view` from one of its own."""
    starts = np.unravel_index((_address(view) - _address(plain)) // plain.itemsize, plain.shape)
    key, order = [slice(int(start), int(start) + 1) for start in starts], []
    for length, stride in zip(view.shape, view.strides):
        if length > 1:
            axis = next(i for i, own in enumerate(plain.strides) if own <= abs(stride) and plain.shape[i] > 1)
            start, step = int(starts[axis]), stride // plain.strides[axis]
            key[axis] = slice(start, stop if (stop := start + step * length) >= 0 else None, step)
            order.append(axis)
    return whole[(*key, ...)].transpose(order + [i for i in range(plain.ndim) if i not in order]).reshape(view.shape)


def _by_run(whole: Any, plain: np.ndarray, view: np.ndarray) -> Any:
    """The view of `whole` that is a reshaped run of evenly spaced elements, with its axes in any order."""
    order = sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis]))
    step = min(view.strides, key=abs, default=plain.itemsize) // plain.itemsize
    run = whole.reshape(-1)[(_address(view) - _address(plain)) // plain.itemsize :: step][: view.size]
    return run.reshape([view.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


class Shadow:
    """A plain array's memory, and the traced array that stands for it."""

    def __init__(self, base: np.ndarray) -> None:
        self.base = base
        self.plain = base if base.flags.c_contiguous else base.T
        self.whole = Array(lift(self.plain))
        self.memory = memory_of(self.whole)
        self.memory.in_c_order, scope = True, current()
        while scope.parent and id(base) not in scope.made and scope.site is not None:
            scope = scope.parent
        self.whole.scope, self.memory.born = scope, scope.start
        if id(base) in scope.trace.links:
            scope.trace.links[id(self.memory)] = scope.trace.links[id(base)]

    @property
    def has_changed(self) -> bool:
        """Until it has, the plain array is still right, and NumPy can go on computing with that."""
        return self.memory.node is not self.memory.first or not self.whole.scope.open

    def view(self, array: np.ndarray) -> Array:
        self.whole._read()
        if _layout(array) == _layout(self.plain) and array.dtype == self.plain.dtype:
            return self.whole
        for way in (_by_axes, _by_run) if array.dtype == self.plain.dtype and self.plain.flags.c_contiguous else ():
            try:
                fits = _layout(way(self.plain, self.plain, array)) == _layout(array)
            except (ValueError, StopIteration):
                continue
            if fits:
                return way(self.whole, self.plain, array)
        raise error(TraceError, "this view of an array that holds traced values cannot be followed: take a .copy()")


def shadow_of(array: np.ndarray) -> Shadow:
    shadows, base = current().trace.shadows, base_of(array)
    if id(base) not in shadows:
        shadows[id(base)] = Shadow(base)
    return shadows[id(base)]


def promoted(array: np.ndarray) -> Array:
    """A traced view of the same memory as a plain array."""
    return shadow_of(array).view(array) if array.size else Array(lift(array))


@implements(shadowing)
def present(x: Any) -> Any:
    """What stands for a value now: for a plain array that holds traced values, its shadow."""
    if type(x) is np.ndarray and (scope := active.scope) and scope.trace.shadows and x.size:
        shadow = scope.trace.shadows.get(id(base_of(x)))
        return shadow.view(x) if shadow and shadow.has_changed else x
    return x


def writable(array: np.ndarray, is_traced: bool) -> Any:
    """What is to take a write to a plain array. A write that may have to be undone goes to a shadow too."""
    scope: Scope | None = active.scope
    if scope is None or not array.flags.writeable:
        return array
    key = id(base_of(array))
    is_outer = scope.site is not None and key not in scope.made
    return promoted(array) if is_traced or is_outer or key in scope.trace.shadows or key in scope.trace.links else array

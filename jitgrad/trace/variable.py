"""Variables: mutable state that compiled code reads and writes in place."""

from typing import Any, Protocol

import numpy as np

from jitgrad.errors import error, user_line
from jitgrad.graph import build
from jitgrad.graph.node import Node, Shape, describe
from jitgrad.limits import allocating
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.inputs import clean_array, host_array
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import Scope, active, current

ALIGNMENT = 64
_HOLDERS = {"f": "fc", "c": "c"}  # the kinds of dtype that can hold each


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that no vector access straddles two."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


class DeviceCopy(Protocol):
    def download(self, host: np.ndarray) -> None: ...


class Storage:
    """A Variable's memory. It never moves, as programs hold its address; a device may hold a newer value."""

    def __init__(self, value: np.ndarray) -> None:
        with allocating("this Variable", value.nbytes):
            self.host = aligned_empty(value.shape, value.dtype)
        self.host[...] = value
        self.device: DeviceCopy | None = None
        self.on_device = np.zeros(1, np.int64)  # an array, so that native code can test it

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.read(),)

    def read(self) -> np.ndarray:
        if self.device and self.on_device[0]:
            self.device.download(self.host)
        return self.host.copy()

    def write(self, value: np.ndarray) -> None:
        self.host[...] = value
        self.on_device[0] = False

    def bring_home(self) -> None:
        if self.on_device[0]:
            self.write(self.read())


class Variable(Operand):
    """Mutable state with identity: a parameter, a statistic, an optimizer's slot.

    It takes part in NumPy code as an array does. Compiled code finds the Variables that it uses while tracing, and
    reads and writes them in Python's program order. The initial value is copied.
    """

    superseded = False  # whether a Module has put one of another dtype in its place

    def __init__(self, value: Any, trainable: bool = True) -> None:
        self._storage = Storage(clean_array(value))
        self.trainable = trainable
        self.superseded = False  # guards check an object's own attribute faster than one of its class
        if active.scope:
            active.scope.trace.created.append(user_line())

    @property
    def shape(self) -> Shape:
        return self._storage.host.shape

    @property
    def dtype(self) -> np.dtype:
        return self._storage.host.dtype

    @property
    def requires_grad(self) -> bool:
        """PyTorch's name for `trainable`."""
        return self.trainable

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.trainable = bool(value)

    def requires_grad_(self, requires_grad: bool = True) -> "Variable":
        """Sets `trainable`, and returns the Variable."""
        self.requires_grad = requires_grad
        return self

    def numpy(self) -> np.ndarray:
        """A copy of the value. Inside `grad`, where it would lose the gradient, it is an error."""
        taping = active.scope is not None and active.scope.trace.arrays is not None
        return self._concrete(".numpy()", "use the Variable itself", exact=not taping)

    def assign(self, value: Any) -> "Variable":
        """Replaces the value, keeping the shape and dtype. No gradient flows through an assignment."""
        scope = active.scope
        if type(value) is int and self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            if not limits.min <= value <= limits.max:
                raise error(OverflowError, f"cannot assign {value} to a Variable of {self.dtype}")
        value = as_array(value) if scope else host_array(value)
        if value.shape not in (self.shape, ()) or self.dtype.kind not in _HOLDERS.get(value.dtype.kind, "biufc"):
            given, held = describe(value.shape, value.dtype), describe(self.shape, self.dtype)
            raise error(ValueError, f"cannot assign {given} to a Variable of {held}")
        if scope is None:
            self._storage.write(value)
            return self
        node = build.marker("stop_gradient", build.broadcast(lift(value, self.dtype), self.shape))
        if active.nans:
            active.nans.check(scope, [node], self)
        scope.state[self] = scope.writes[self] = node
        scope.trace.variables[node] = self
        scope.trace.effects += 1
        if scope.eager:
            self._storage.write(Array(node)._value())
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Even a shallow copy has memory of its own, as programs take distinct Variables not to overlap."""
        return {**vars(self), "_storage": Storage(self._concrete("A copy", "use .copy() for the value", exact=False))}

    def __repr__(self) -> str:
        return f"Variable({self._storage.read()!r})"

    def _read(self, scope: Scope | None = None) -> Node:
        scope = scope or current()
        outer = scope.parent and self._read(scope.parent)
        if self not in scope.state:
            if self not in scope.entries or scope.eager:
                scope.entries[self] = build.marker("stop_gradient", outer) if outer else scope.trace.initial(self)
                scope.trace.variables[scope.entries[self]] = self
            scope.state[self] = scope.entries[self]
        node = scope.state[self]
        for reads in scope.watchers:  # each differentiation sees its own node, so that nested ones stay apart
            if (self, node) not in reads:
                scope.trace.effects += 1
                # The gradient of every value that it takes in a body goes to the one that it has outside.
                reads[self, node] = build.marker("surrogate", node, outer) if outer else build.marker("identity", node)
            node, outer = reads[self, node], None
        return node

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        return as_array(self)._concrete(use, advice, exact) if active.scope else self._storage.read()

    def _replaced(self, value: Any) -> "Variable":
        return self.assign(value)

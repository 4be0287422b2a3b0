"""Variables: mutable state that compiled code reads and writes in place."""

import dis
import itertools
import sys
from types import FrameType
from typing import Any

import numpy as np

from jitgrad.errors import error, user_line
from jitgrad.graph import build
from jitgrad.graph.evaluate import computed
from jitgrad.graph.node import Node, Shape, describe
from jitgrad.graph.rows import sparse_sum
from jitgrad.trace import patches
from jitgrad.trace.array import as_array, lift
from jitgrad.trace.inputs import clean_array, host_array
from jitgrad.trace.operand import Operand, plain_value, replacing
from jitgrad.trace.scope import Scope, active, current, replayed
from jitgrad.trace.storage import SMALLEST_LENT, Storage
from jitgrad.trace.storage import aligned_empty as aligned_empty

_HOLDERS = {"f": "fc", "c": "c"}  # the kinds of dtype that can hold each


def _is_augmented(frame: FrameType) -> bool:
    """Whether a subscript is the read of `v[i] += x`, for which Python first copies `v` and `i` on its stack."""
    code = frame.f_code.co_code
    steps = (i for i in range(frame.f_lasti, -1, -2) if code[i] != dis.opmap["CACHE"])
    before = next(itertools.islice(steps, 1, None), 0)
    return code[before] == dis.opmap["COPY"] and code[before + 1] > 1


def _plain(nest: Any) -> Any:
    return replacing(nest, Operand, plain_value)


class Variable(Operand):
    """Mutable state with identity: a parameter, a statistic, an optimizer's slot.

    It takes part in NumPy code as an array does. Compiled code finds the Variables that it uses while tracing, and
    reads and writes them in Python's program order. The initial value is copied.
    """

    superseded = False  # whether a Module has put one of another dtype in its place
    sparse = False  # whether eager code hands out its gradient as rows, however small it is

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

    def _assignable(self, value: Any) -> Any:
        """The value as an array, or an error if `assign` cannot take it."""
        if value.__class__ is int and self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            if not limits.min <= value <= limits.max:
                raise error(OverflowError, f"cannot assign {value} to a Variable of {self.dtype}")
        value = as_array(value) if active.scope else host_array(value)
        if value.shape not in (self.shape, ()) or self.dtype.kind not in _HOLDERS.get(value.dtype.kind, "biufc"):
            given, held = describe(value.shape, value.dtype), describe(self.shape, self.dtype)
            raise error(ValueError, f"cannot assign {given} to a Variable of {held}")
        return value

    def assign(self, value: Any) -> "Variable":
        """Replaces the value, keeping the shape and dtype. No gradient flows through an assignment."""
        scope, value = active.scope, self._assignable(value)
        if scope is None:
            self._storage.write(value)
            return self
        node = build.broadcast(lift(value, self.dtype), self.shape)
        if self.size >= SMALLEST_LENT and computed(node).op in ("add", "subtract"):
            node = replayed(sparse_sum, computed(node)) or node
        node = build.marker("stop_gradient", node)
        if active.nans:
            active.nans.check(scope, [node], self)
        scope.state[self] = scope.writes[self] = node
        scope.trace.variables[node] = self
        scope.trace.effects += 1
        if scope.eager:
            patches.store(node, self._storage, scope.trace)
        return self

    def __getitem__(self, key: Any) -> Any:
        """Outside a trace a slice is a read-only copy, as a write to it would be lost."""
        if active.scope:
            return super().__getitem__(key)
        host = self._storage.readable()
        if not isinstance(part := host[_plain(key)], np.ndarray) or part.base is not host.base:
            return part
        part = part.copy()
        part.flags.writeable = _is_augmented(sys._getframe(1))
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        if active.scope:
            return super().__setitem__(key, value)
        self._storage.update(self.shape, *_plain((key, value)))

    def _took_rows(self, ufunc: np.ufunc, other: Any) -> bool:
        """Outside a trace, a `SparseGradient` changes only its rows."""
        if rows := not active.scope and hasattr(type(other), "_rows_for") and other._rows_for(self):
            self._storage.update(self.shape, *rows, store=ufunc.at)
        return bool(rows)

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return self if self._took_rows(np.add, other) else super().__iadd__(other)

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        return self if self._took_rows(np.subtract, other) else super().__isub__(other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if active.scope or method != "at" or inputs[0] is not self:
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        return self._storage.update(self.shape, *_plain(inputs[1:]), store=ufunc.at)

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

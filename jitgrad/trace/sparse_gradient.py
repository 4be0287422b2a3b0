"""The gradient of a table, as eager code hands it out: the rows that were looked up, and their values."""

from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node, Shape
from jitgrad.graph.rows import Rows, few_rows, support
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import eager_trace
from jitgrad.trace.functions.indexing import along
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active, replayed
from jitgrad.trace.variable import Variable

SMALLEST = 1 << 20  # elements of a table that has not asked for it


def _parts(node: Node) -> list[Node]:
    found = support(node)
    assert found
    return [(rows := Rows(found)).index, rows.held(node)]


def _scattered(shape: Shape, axis: int, index: Array, values: Array) -> Node:
    places = build.index_along(lift(index), shape, axis)
    return build.scatter(build.constant(0, values.dtype, shape), places, lift(values), axis)


class SparseGradient(Operand):
    """Takes part in NumPy code as the whole array does, while an optimizer visits only its rows."""

    def __init__(self, shape: Shape, axis: int, index: np.ndarray, values: np.ndarray) -> None:
        self._shape, self._axis, self._values = shape, axis, values
        self._index: np.ndarray | None = index  # None once a write has made it whole

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

    def numpy(self) -> np.ndarray:
        """A copy of the whole array."""
        if self._index is None:
            return self._values.copy()
        whole = np.zeros(self.shape, self.dtype)
        np.add.at(whole, along(self._axis, self._index), self._values)
        return whole

    def __repr__(self) -> str:
        return f"SparseGradient({self.numpy()!r})"

    def _scaled(self, ufunc: np.ufunc, number: Any) -> "SparseGradient | None":
        if active.scope or self._index is None or not isinstance(number, int | float | np.number):
            return None
        return SparseGradient(self.shape, self._axis, self._index, ufunc(self._values, number))

    def __mul__(self, other: Any) -> Any:
        return super().__mul__(other) if (found := self._scaled(np.multiply, other)) is None else found

    def __rmul__(self, other: Any) -> Any:
        return super().__rmul__(other) if (found := self._scaled(np.multiply, other)) is None else found

    def __truediv__(self, other: Any) -> Any:
        return super().__truediv__(other) if (found := self._scaled(np.divide, other)) is None else found

    def __neg__(self) -> Any:
        return self * -1

    def _rows_for(self, variable: Variable) -> tuple[Any, np.ndarray] | None:
        """The key and the values by which it changes a Variable of its own type."""
        fits = self._index is not None and (self.shape, self.dtype) == (variable.shape, variable.dtype)
        return (along(self._axis, self._index), self._values) if fits else None

    def _read(self) -> Node:
        if self._index is None:
            return lift(self._values)
        return replayed(_scattered, self.shape, self._axis, Array(lift(self._index)), Array(lift(self._values)))

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        return self.numpy()

    def _replaced(self, value: Any) -> Any:
        if active.scope:
            return value
        self._index, self._values = None, np.array(value, self.dtype).reshape(self.shape)
        return self


def handed_out(gradient: Any, source: Any) -> Any:
    """What stands for a gradient as it leaves eager code."""
    if not isinstance(source, Variable) or not (source.sparse or source.size >= SMALLEST):
        return gradient
    found = (support if source.sparse else few_rows)(node := lift(gradient))
    if not found or found.shape != source.shape:
        return gradient
    index, values = eager_trace().evaluate(replayed(_parts, node), keep=False)
    return SparseGradient(found.shape, found.axis, np.array(index), np.array(values))

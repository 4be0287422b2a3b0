"""Updates that visit only the rows of a table that were looked up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.rows import Rows, few_rows, support
from jitgrad.trace.array import Array, lift
from jitgrad.trace.variable import Variable


class Part:
    """The part of a variable and its slots that a step visits. This one is all of them."""

    def __init__(self, gradient: Any) -> None:
        self.gradient = gradient

    def read(self, variable: Variable) -> Any:
        return variable

    def write(self, variable: Variable, values: Any) -> None:
        variable.assign(values)


class _LookedUp(Part):
    """A row that was looked up twice is visited twice, with the same result."""

    def __init__(self, gradient: Any, rows: Rows) -> None:
        super().__init__(Array(rows.repeated(rows.held(lift(gradient)))))
        self._rows = rows

    def read(self, variable: Variable) -> Any:
        return Array(self._rows.taken(lift(variable)))

    def write(self, variable: Variable, values: Any) -> None:
        variable.assign(Array(self._rows.updated("put", lift(variable), lift(values, variable.dtype))))


class _Nonzero(Part):
    def write(self, variable: Variable, values: Any) -> None:
        is_used = (self.gradient != 0).any(tuple(range(1, variable.ndim)), keepdims=True)
        variable.assign(np.where(is_used, values, variable))


def looked_up(gradient: Any) -> Part:
    """The rows that were looked up. Of a gradient that does not show them, the rows that are not all zero."""
    found = support(lift(gradient)) if gradient.size > 1 else None
    return _LookedUp(gradient, Rows(found)) if found else _Nonzero(gradient)


def quickest(gradient: Any) -> Part:
    """For a rule under which a gradient of zero changes nothing."""
    return _LookedUp(gradient, Rows(found)) if (found := few_rows(lift(gradient))) else Part(gradient)


def mapped(function: Callable[[Any], Any], gradient: Any) -> Any:
    """Applies an elementwise function that keeps zeros. The result still shows the rows that were looked up."""
    if not (found := support(node := lift(gradient))):
        return function(gradient)
    rows = Rows(found)
    values = function(Array(rows.held(node)))
    return Array(rows.updated("scatter", build.zeros(node), lift(values)))

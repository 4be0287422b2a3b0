"""Whether two prepared graphs compute the same.

A trace for a batch of one leaves out the views and sums that change nothing there, so it is not node for node the
general trace with 1 put in. Here a value is only its elements in C order, whatever axes of length one it has, and a
chain of views is the strides that it comes to. Equal graphs may be told apart, but others never pass for equal.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.export.block import digest
from jitgrad.export.sizes import are_same
from jitgrad.graph.body import Body
from jitgrad.graph.evaluate import applied
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.sizes import Size, Strides, c_strides
from jitgrad.graph.symbolic import Symbolic

_MOST_FOLDED = 1 << 16  # elements of a constant that is compared by value, however it was made


class _Layout(NamedTuple):
    memory: Node
    offset: Size
    strides: Strides


def _plain(x: Any) -> Hashable:
    """Equal expressions are one object, and to compare others would set conditions."""
    if isinstance(x, tuple | list):
        return tuple(map(_plain, x))
    return (Symbolic, id(x)) if type(x) is Symbolic else x


def _has_symbols(x: Any) -> bool:
    return any(map(_has_symbols, x)) if isinstance(x, tuple | list) else type(x) is Symbolic


def _runs(shape: Iterable[Size], strides: Iterable[Size]) -> list[tuple[Size, Size]]:
    """The lengths and strides of a view, with each run of evenly spaced axes as one."""
    runs: list[tuple[Size, Size]] = []
    for length, stride in zip(shape, strides):
        if runs and are_same(runs[-1][1], stride * length):
            runs[-1] = runs[-1][0] * length, stride
        elif not are_same(length, 1):
            runs.append((length, stride))
    return runs


def _around(x: Node, axis: int) -> tuple[Size, ...]:
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


class _Numbering:
    """Gives one number to the values that are known to be equal."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def _number(self, *parts: Any) -> int:
        return self._numbers.setdefault(_plain(parts), len(self._numbers))

    def of(self, arguments: Sequence[Node], results: Sequence[Node], checks: Sequence[Node]) -> Hashable:
        numbers = {x: self._number("argument", i, x.dtype.str) for i, x in enumerate(arguments)}
        layouts, values = dict[Node, _Layout](), dict[Node, Any]()
        for x in ancestors([*results, *checks], lambda x: x not in numbers):
            if (value := _folded(x, values)) is not None:
                values[x] = value
            if x.primitive.view:
                layouts[x] = _layout(x, layouts)
            if value is not None or x.op == "captured":
                numbers[x] = self._number(x.dtype.str, digest(x.attributes["source"].array if value is None else value))
            elif x in layouts:
                numbers[x] = self._view(x, layouts[x], numbers[layouts[x].memory])
            else:
                numbers[x] = self._number(x.op, x.dtype.str, [numbers[y] for y in x.inputs], self._details(x))
        may_fail = {numbers[x] for x in checks if x.op != "check" or values.get(x.inputs[0], True)}
        return _plain([(numbers[x], x.shape) for x in results]), tuple(sorted(may_fail))

    def _view(self, x: Node, layout: _Layout, memory: int) -> int:
        runs = _runs(x.shape, layout.strides)
        is_whole = _plain((layout.offset, runs)) == _plain((0, _runs([layout.memory.size], [1])))
        return memory if is_whole else self._number("view", memory, layout.offset, runs)

    def _details(self, x: Node) -> Any:
        attributes = x.attributes
        if x.primitive.elementwise or x.op == "check":
            return ()
        if x.op == "variable":
            return id(attributes["variable"])
        if x.op == "matmul":
            return [y.shape[-2:] for y in x.inputs]
        if x.primitive.indexed or x.op == "concatenate":
            return [_around(y, attributes["axis"]) for y in x.inputs]
        if x.primitive.reduction:
            return [pair for pair in zip(x.inputs[0].shape, x.shape) if not are_same(pair[0], 1)]
        parts = [self.of(y.parameters, y.results, y.checks) if type(y) is Body else y for y in attributes.values()]
        return [y.shape for y in x.inputs], list(attributes), parts


def _is_real_table(x: Node) -> bool:
    """A complex one stays in its own dtype, under a node for its parts."""
    return x.op == "captured" and x.attributes["source"].array.shape == x.shape


def _folded(x: Node, values: dict[Node, Any]) -> Any:
    is_known = all(y in values for y in x.inputs) if x.inputs else x.primitive.generated or _is_real_table(x)
    if not is_known or x.primitive.several or x.op == "check" or _has_symbols([x.shape, *x.attributes.values()]):
        return None
    with np.errstate(all="ignore"):
        return applied(x, *[values[y] for y in x.inputs]) if x.size <= _MOST_FOLDED else None


def _layout(view: Node, layouts: dict[Node, _Layout]) -> _Layout:
    (x,) = view.inputs
    for layout in (layouts.get(x), _Layout(x, 0, c_strides(x.shape))):
        if layout and (found := view.primitive.restride(layout.strides, x.shape, **view.attributes)):
            return _Layout(layout.memory, layout.offset + found[0], found[1])
    raise AssertionError("an array in C order takes any view")


def are_equal(a: Graph, b: Graph) -> bool:
    """Their sizes must be expressions of the same symbols."""
    numbering = _Numbering()
    return numbering.of(a.arguments, a.results, a.checks) == numbering.of(b.arguments, b.results, b.checks)

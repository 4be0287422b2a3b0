"""Lengths that depend on data, such as those of `x[x > 0]` and of `A[i, :j]` in a loop.

Such a length is a ragged symbol: an expression with a node for its value, and a bound. NumPy's functions are traced on
ragged shapes as on any other, and `graph.padding` turns the result into work on arrays of the bounds' shapes.

Code that compares a ragged length is told what holds for a long one, and the program checks that. If a check fails, or
Python needs the length itself, the function is traced again with the length that it has in the call at hand.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitgrad.errors import user_line
from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors, building
from jitgrad.graph.padding import is_ragged_node
from jitgrad.graph.primitive import Batched
from jitgrad.graph.sizes import LARGEST, Size, Span
from jitgrad.graph.symbolic import Symbolic, Symbols, hint, is_ragged, minimum
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, assume, assume_outside, give_up, is_fixed, is_plain, value_outside
from jitgrad.trace.integers import Interval, bounded, difference, interval
from jitgrad.trace.layouts import Layouts
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import current

_LONG = 1_000_003  # what a length is taken to be
_SHORTEST_SURVEYED, _MOST_SURVEYED = 128, 1 << 24  # the length of an axis, and the steps of a loop

# These treat lengths 0 and 1 apart only to save work, or to broadcast, which then fails and is traced again.
_BUILDING = ("graph.", "trace.formulas", "trace.mutation", "trace.windows")
_SHAPING = (*_BUILDING, *(f"trace.{x}" for x in ("array", "rows", "stable")))
_SHAPING += tuple(
    f"trace.functions.{x}" for x in ["assignment", "indexing", "ordering", "products", "reductions", "shapes", "ufuncs"]
)

_ON_ARRAYS: dict[Any, Callable[..., Any]] = {
    min: np.minimum,
    max: np.maximum,
    **{
        x: x for x in (operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.neg, pow)
    },
    **{x: operator.methodcaller("astype", x) for x in (float, np.float32, np.float64, np.int32, np.int64)},
}


class _Datum(NamedTuple):
    """What a ragged symbol stands for. A position has no bound."""

    node: Node
    bound: Size | None
    site: Site


class Ragged:
    """The ragged symbols of one trace."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols, self._data = symbols, dict[Any, _Datum]()  # by the number of the atom
        self.padding, symbols.ragged = Layouts(self), self
        self.sites: list[Site] = []

    def symbol(self, node: Node, bound: Size | None) -> Any:
        """Equal lengths get one symbol, so that the arrays which have them can meet."""
        for number, known in self._data.items():
            if bound is not None and known.bound is not None and difference(node, known.node) == 0:
                if known.bound is not bound and not (bound <= known.bound or interval(node).high <= known.bound):
                    assume(lift(Array(node) > known.bound), known.site)
                return self._symbols.atoms[number]
        within = (-LARGEST, LARGEST) if bound is None else (0, bound if type(bound) is int else LARGEST)
        atom = self._symbols.datum(_LONG + 2 * len(self._data), within)
        self._data[atom.number] = _Datum(node, bound, user_line())
        self.sites.append(user_line())
        return atom

    def site(self, size: Any) -> Site:
        if size.number in self._data:
            return self._data[size.number].site
        parts = size.arguments or [self._symbols.atoms[i] for monomial in size.terms for i in monomial]
        return self.site(next(filter(is_ragged, parts)))

    def give_up(self, size: Any) -> NoReturn:
        give_up(
            self.site(size), "this needs a length that depends on data: keep the shape, as np.where(mask, x, 0) does"
        )

    def _traced(self, size: Any) -> Any:
        if not is_ragged(size):
            return size
        if size.number in self._data:
            return Array(self._data[size.number].node)
        if size.function is None:
            products = (
                [factor] * (factor != 1) + [self._symbols.atoms[i] for i in x] for x, factor in size.terms.items()
            )
            return functools.reduce(
                operator.add, (functools.reduce(operator.mul, map(self._traced, x or [1])) for x in products)
            )
        function = size.function if isinstance(size.function, np.ufunc) else _ON_ARRAYS.get(size.function)
        return function(*map(self._traced, size.arguments)) if function else self.give_up(size)

    def node(self, size: Any) -> Node:
        return lift(current().trace.call(self._traced, (size,), {}))

    def bound(self, size: Any) -> Size:
        if not is_ragged(size):
            return size
        if size.function is None and size.number not in self._data:
            atoms, terms = self._symbols.atoms, size.terms.items()
            if all(factor > 0 or not any(is_ragged(atoms[i]) for i in x) for x, factor in terms):
                return sum(factor * math.prod(self.bound(atoms[i]) for i in x) for x, factor in terms)
        elif size.function is operator.floordiv and not is_ragged(size.arguments[1]):
            return self.bound(size.arguments[0]) // size.arguments[1]
        elif size.number in self._data and (bound := self._data[size.number].bound) is not None:
            return bound
        self.give_up(size)

    def compared(self, size: Any, is_equality: bool) -> bool:
        """Whether an expression is zero, or else whether it is at least zero."""
        answer, frame = not is_equality and hint(size) >= 0, sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") == Symbolic.__module__:
            frame = frame.f_back
        module = str(frame.f_globals.get("__name__")).removeprefix("jitgrad.")
        is_about_few = abs(size.terms.get((), 0)) <= 2 and len(size.terms.keys() - {()}) == 1
        if not (module.startswith(_SHAPING) if is_equality else is_about_few and module.startswith(_BUILDING)):
            value = Array(self.node(size))
            assume(lift(value == 0 if is_equality else value < 0 if answer else value >= 0), self.site(size))
        return answer


def can_be_ragged(*values: Any) -> bool:
    """Whether a length that follows from these values is to have a symbol here."""
    if any(map(is_ragged, values)):
        return True
    traced = [x for x in values if isinstance(x, Operand)] if current().trace.guess else []
    return not all(is_fixed(lift(x)) for x in traced) and not is_plain(user_line())


def _symbol(value: Any, bound: Size | None) -> Size:
    if not isinstance(value, Operand):
        return value
    trace = current().trace
    trace.symbols = trace.symbols or Symbols((), ())
    if trace.ragged is None:
        trace.ragged = Ragged(trace.symbols)
        building.make = trace.ragged.padding
    return trace.ragged.symbol(lift(value, build.INDEX), bound)


def length(count: Array, most: Size) -> Size:
    """A traced integer, which is from 0 to `most`, as the length of an axis."""
    if not can_be_ragged(count):
        return operator.index(count)
    bound = minimum(current().trace.ragged.bound(most) if is_ragged(most) else most, interval(count.node).high)
    return _symbol(count, bound) if bound else 0


def traced(size: Any) -> Any:
    """A ragged size as a traced Python int, which is how the user's code sees it. Anything else stays as it is."""
    if not is_ragged(size):
        return tuple(map(traced, size)) if type(size) is tuple and any(map(is_ragged, size)) else size
    node = build.apply("reshape", current().trace.ragged.node(size), shape=())
    node.memo[traced] = size
    return Array(node, weak=True)


def size_of(x: Any) -> Any:
    """Undoes `traced`."""
    return x.node.memo.get(traced, x) if type(x) is Array else x


def padded(x: Array) -> Array:
    return Array(current().trace.ragged.padding.padded(x.node)) if is_ragged_node(x.node) else x


def _range(x: Any) -> Interval:
    return interval(lift(x)) if isinstance(x, Operand) else Interval(x, x)


def _clipped(bound: Any, room: Any, first: int, is_end: bool) -> Any:
    """A slice's bound, counted from the front. It is at least `first`, and the far end is at most `room` more."""
    known, whole = _range(bound), _range(room)
    if known.magnitude > LARGEST:  # nothing is known of it, and the usual case keeps slices of two arrays alike
        assume(lift((bound < 0) | (bound > room + first)), user_line())
        return bound
    if known.low < 0:
        bound = np.maximum(room - (-bound) if known.high < 0 else np.where(bound < 0, bound + room, bound), first)
    is_inside = not is_end or known.high < 0 or known.high <= whole.low + first
    return bound if is_inside else np.minimum(bound, room + first)


def _at_every_step(count: Node) -> Node | None:
    """A vector of the values of a scalar that follows from a loop's position, and from what the loop leaves alone."""
    nodes = ancestors([count])
    positions = [x for x in nodes if x.op == "parameter"]
    if len(positions) != 1 or bounded not in positions[0].memo:
        return None
    low, high = interval(positions[0])
    if type(high) is not int or high - low > _MOST_SURVEYED:
        return None
    found = {positions[0]: build.elementwise("add", build.iota(high - low + 1), build.constant(low, build.INDEX))}
    for x in nodes:
        if any(y in found for y in x.inputs):
            if x.size != 1 or not (x.primitive.elementwise or x.primitive.view or x.op == "gather"):
                return None
            batched = x.primitive.batch(x, high - low + 1, [Batched(found.get(y, y), y in found) for y in x.inputs])
            if not isinstance(batched, Node):
                return None
            found[x] = batched
    return found[count]


def _surveyed(count: Array, most: Size) -> Size:
    """A tighter bound for slices that are short at every step of this call, as the rows of a sparse matrix are.

    The bound decides the order of a sum's terms. So the trace holds only for the calls that would get the same bound.
    """
    node = lift(count)
    is_long = type(most) is int and min(most, interval(node).high) >= _SHORTEST_SURVEYED
    is_export = current().trace.layers is not None  # which has one trace for all calls
    if is_export or not is_long or not (counts := _at_every_step(node)) or (values := value_outside(counts)) is None:
        return most
    longest, bound = np.maximum(Array(counts).max(), 1), 1 << max(int(values.max()), 1).bit_length()
    widest = 1 << (int(min(most, interval(node).high)).bit_length() - 3)  # that saves enough
    assume_outside(lift(longest < widest if bound > widest else (longest >= bound) | (longest < bound // 2)))
    return most if bound > widest else bound


def span(part: slice, axis_length: Size) -> Span:
    """What a slice takes, if its bounds are traced or its axis is ragged."""
    step = range(0)[:: part.step].step
    if part.start is part.stop is None and step == 1:
        return Span(0, axis_length)
    room: Any = Array(current().trace.ragged.node(axis_length)) if is_ragged(axis_length) else axis_length
    first = -(step < 0)
    given = [Array(lift(x, build.INDEX)) if isinstance(x, Operand) else x for x in (part.start, part.stop)]
    for x in (part.start, part.stop):
        if isinstance(x, Operand) and (x.shape or x.dtype.kind not in "iu"):
            raise TypeError("slice indices must be integers or None")
    defaults = (0, room) if step > 0 else (room - 1, -1)
    start, stop = (
        default if x is None else _clipped(x, room, first, is_end)
        for x, default, is_end in zip(given, defaults, (step < 0, step > 0))
    )
    count = stop if type(start) is int and not start and step > 0 else stop - start if step > 0 else start - stop
    is_natural = count is stop or _range(count).low >= 0
    count = count if is_natural else np.maximum(count, 0)
    count = count if abs(step) == 1 else (count + (abs(step) - 1)) // abs(step)
    most = (axis_length + abs(step) - 1) // abs(step) if abs(step) > 1 else axis_length
    return Span(_symbol(start, None), length(count, _surveyed(count, most)) if type(count) is Array else count, step)

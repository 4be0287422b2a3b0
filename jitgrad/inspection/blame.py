"""Evaluates a graph in NumPy, and keeps for each element that is not finite where it stopped being so.

Blame moves as values do: `where` passes on only that of the branch that it selects, and a sum that of its terms. It
ends where an op gives a finite result by design, as `exp(-inf)` and `maximum(-inf, x)` do. So what is still blamed
among the results has really harmed them, and the insides of a stable function need no exemption.

A blame is a kind plus the number of one element of one cause. Where several meet, the least is kept.
"""

import bisect
import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgrad.errors import Line
from jitgrad.graph.body import Body
from jitgrad.graph.evaluate import applied
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.origin import FORWARD, origin_of
from jitgrad.graph.primitive import Output
from jitgrad.graph.primitives.stacks import new_heap
from jitgrad.graph.primitives.updates import positions
from jitgrad.graph.sizes import Shape, Size, slices
from jitgrad.trace.variable import Variable

_KIND = 1 << 56
# HELD came in from outside and has only been moved, and GIVEN has been computed with. MADE is an op's own doing. MASK
# is an infinity that was put there on purpose. SWALLOWED is finite, but only as `x / inf` is.
HELD, GIVEN, MADE, MASK, SWALLOWED, CLEAN = range(0, 6 * _KIND, _KIND)

Blames = np.ndarray | np.int64 | int  # one for each element, or one for all
Outputs = Sequence[Output]


class Value(NamedTuple):
    """An array, with the blame of each element if any has one."""

    array: np.ndarray
    blame: np.ndarray | None = None

    @property
    def blames(self) -> np.ndarray:
        return np.broadcast_to(np.int64(CLEAN), self.array.shape) if self.blame is None else self.blame

    def at(self, index: int) -> "Value":
        return Value(self.array[index, ...], None if self.blame is None else self.blame[index, ...])


class Cause(NamedTuple):
    """The elements at which one evaluation of a node, or a leaf, is the first not to be finite."""

    first: int  # the number of the first of them
    node: Node
    shape: Shape
    places: np.ndarray  # flat indices
    values: np.ndarray
    operands: list[np.ndarray]  # at those places, for an elementwise op
    loops: tuple[tuple[str, int, Line | None], ...]  # each one that encloses it, with the step


def _least(blames: Iterable[Blames]) -> Blames:
    return functools.reduce(np.minimum, blames)


def _where(condition: np.ndarray, blame: Blames) -> np.ndarray:
    return np.where(condition, blame, CLEAN)


def _is_kind(blame: Blames, kind: int) -> np.ndarray:
    return np.logical_and(kind <= blame, blame < kind + _KIND)


def _inherited(node: Node, inputs: Sequence[Value], y: np.ndarray) -> Blames:
    """The least blame among the elements that each element of `y` was computed from."""
    op, options, blames = node.op, node.attributes, [x.blames for x in inputs]
    if node.primitive.extreme:
        blames = [_where((x.array == y) | np.isnan(x.array), x.blames) for x in inputs]
    if op == "where":
        return np.minimum(np.where(inputs[0].array, *blames[1:]), _where(np.isnan(y), blames[0]))
    if node.primitive.elementwise:
        return _least(blames)
    if node.primitive.reduction:
        return np.min(blames[0], options["axes"], keepdims=True, initial=CLEAN)
    if node.primitive.product:
        return _least(np.min(x, axis, keepdims=True, initial=CLEAN) for x, axis in zip(blames, (-1, -2)))
    if op in ("gather", "put"):
        blames[1] = inputs[1].array
    elif op == "scatter":
        result = blames[0].copy()
        np.minimum.at(result, positions(y.shape, inputs[1].array, options["axis"]), blames[2])
        return result
    elif op == "place" and options["add"]:
        blames[1], options = np.minimum(blames[0][slices(options["window"])], blames[1]), {**options, "add": False}
    elif not node.primitive.moves:  # a NaN goes everywhere, while an infinity may be in a mask
        nan = _least(np.min(_where(np.isnan(x.array), x.blames), initial=CLEAN) for x in inputs)
        return nan if nan < CLEAN else _least(np.min(x, initial=CLEAN) for x in blames)
    return node.primitive.evaluate(*blames, **options)


def _swallows(node: Node) -> bool:
    """Whether this is the user's own call of a function that turns an overflow into a finite, and suspect, number."""
    origin = origin_of(node.line)
    return node.primitive.saturates and (origin.op, origin.phase, origin.layer) == (node.op, FORWARD, None)


class Search:
    """One evaluation, and the causes that it has found."""

    def __init__(self, values: Mapping[Node, Any] = MappingProxyType({})) -> None:
        self.values = values  # those that eager code has already
        self.undo: dict[Variable, np.ndarray] = {}  # and what it would give back to the Variables that it has assigned
        self.known: dict[Node, Any] = {}  # a Value, or a list of them
        self._causes: list[Cause] = []
        self._count = 0
        self._loops: list[tuple[str, int, Line | None]] = []

    def cause(self, blame: int) -> tuple[Cause, int]:
        """The cause, and which of its elements is meant."""
        number = blame % _KIND
        cause = self._causes[bisect.bisect(self._causes, number, key=lambda x: x.first) - 1]
        return cause, number - cause.first

    def _numbers(self, node: Node, y: np.ndarray, fresh: np.ndarray, operands: Sequence[Value] = ()) -> np.ndarray:
        """Records a cause, and numbers its elements."""
        picked = [x.array[fresh] for x in operands]
        cause = Cause(self._count, node, y.shape, np.flatnonzero(fresh), y[fresh], picked, tuple(self._loops))
        self._causes.append(cause)
        self._count += len(cause.places)
        return np.arange(cause.first, self._count)

    def leaf(self, node: Node, array: ArrayLike) -> Value:
        """A value from outside, which is blamed for whatever in it is not finite."""
        y = np.asarray(array, node.dtype)
        if y.dtype.kind not in "fc" or not (bad := ~np.isfinite(y)).any():
            return Value(y)
        mask = np.isinf(y[bad]) if node.op == "constant" else y[bad] == -np.inf
        blame = np.full(y.shape, CLEAN)
        blame[bad] = self._numbers(node, y, bad) + np.where(mask, MASK, HELD)
        return Value(y, blame)

    def _judged(self, node: Node, inputs: Sequence[Value], y: np.ndarray) -> Value:
        if node.op == "not_equal" and inputs[0].blame is not None:  # `where(x != x, nan, y)` only passes a NaN on
            return Value(y, _where(np.isnan(inputs[0].array), inputs[0].blame))
        if y.dtype.kind not in "fc":
            return Value(y)
        bad, blamed = ~np.isfinite(y), any(x.blame is not None for x in inputs)
        if not (blamed or bad.any()):
            return Value(y)
        blame = np.array(np.broadcast_to(_inherited(node, inputs, y) if blamed else CLEAN, y.shape), np.int64)
        if not (node.primitive.moves or node.op == "where") or node.attributes.get("add"):
            blame[_is_kind(blame, HELD)] += GIVEN - HELD
            if _swallows(node):
                blame[~bad & _is_kind(blame, MADE)] += SWALLOWED - MADE
            blame[~bad & (blame < SWALLOWED)] = CLEAN
            infinities = [z for z in (-np.inf, np.inf) if any((x.array == z).any() for x in inputs)]
            still_mask = _is_kind(blame, MASK) & np.isin(y, infinities)
            if (fresh := bad & (blame >= MASK) & ~still_mask).any():
                blame[fresh] = MADE + self._numbers(node, y, fresh, inputs if node.primitive.elementwise else ())
        return Value(y, blame if (blame < CLEAN).any() else None)

    def _called(self, result: Value, arguments: Sequence[Value]) -> Value:
        """A stable function that is given -inf may give it back by way of `log(0)`, which is no fault of its own."""
        if result.blame is None or not arguments:
            return result
        given = _least(np.min(_where(x.array == -np.inf, x.blames), initial=CLEAN) for x in arguments)
        own = (result.array == -np.inf) & _is_kind(result.blame, MADE) & _is_kind(given, MASK)
        own &= result.blame > MADE + max(int(np.max(x.blames % _KIND, initial=0)) for x in arguments)
        return Value(result.array, np.where(own, given, result.blame))

    def _value(self, node: Node, inputs: list[Any]) -> Any:
        op, options = node.op, node.attributes
        if node.primitive.control:
            return getattr(self, f"_{op}")(node, inputs, **options)
        if node.primitive.marker or op == "barrier":
            return self._called(inputs[0], inputs[1:])
        if op in ("item", "bundle"):
            return inputs[0][options["index"]] if op == "item" else inputs
        if node in self.values:
            y = self.values[node]
        elif op == "variable":
            y = options["variable"]._storage.read()
        else:
            y = applied(node, *[x.array for x in inputs])
        if node.primitive.routine:
            return [self._judged(node, inputs, np.asarray(x, dtype)) for x, (_, dtype) in zip(y, options["outputs"])]
        return self._judged(node, inputs, np.asarray(y)) if inputs else self.leaf(node, y)

    def evaluate(self, roots: Sequence[Node], keep: bool) -> list[Any]:
        """Unless they are to be kept for later roots, values are dropped after their last use."""
        known = self.known
        nodes = ancestors(roots, lambda node: node not in known)
        uses = collections.Counter([*roots, *(x for node in nodes for x in node.inputs)])
        with np.errstate(all="ignore"):
            for node in nodes:
                known[node] = self._value(node, [known[x] for x in node.inputs])
                for x in () if keep else node.inputs:
                    uses[x] -= 1
                    if not uses[x]:
                        del known[x]
        return [known[x] for x in roots]

    def _run(self, body: Body, inputs: Sequence[Value]) -> list[Value]:
        known: dict[Node, Any] = dict(zip(body.parameters, inputs))
        for node in body.nodes:
            if node not in known:
                known[node] = self._value(node, [known[x] for x in node.inputs])
        return [known[x] for x in body.results]

    def _step(self, loop: Node, step: int, body: Body, inputs: Sequence[Value]) -> list[Value]:
        self._loops.append(("scan" if loop.op == "scan" else "while_loop", step, loop.line))
        try:
            return self._run(body, inputs)
        finally:
            self._loops.pop()

    def _cond(self, node: Node, inputs: list[Value], outputs: Outputs, if_true: Body, if_false: Body) -> list[Value]:
        return self._run(if_true if inputs[0].array else if_false, inputs[1:])

    def _adjoint(self, node: Node, inputs: list[Value], outputs: Outputs, body: Body) -> list[Value]:
        with new_heap():
            return self._run(body, inputs)

    def _while(self, node: Node, inputs: list[Value], outputs: Outputs, test: Body, body: Body) -> list[Value]:
        carry, others, step = inputs[: len(outputs)], inputs[len(outputs) :], 0
        while self._run(test, carry + others)[0].array:
            carry, step = self._step(node, step, body, carry + others), step + 1
        return carry

    def _scan(
        self,
        node: Node,
        inputs: list[Value],
        outputs: Outputs,
        body: Body,
        carries: int,
        slices: int,
        length: Size,
        reverse: bool,
    ) -> list[Value]:
        carry, sliced, others = inputs[:carries], inputs[carries : carries + slices], inputs[carries + slices :]
        stacked = [Value(np.empty(*output)) for output in outputs[carries:]]
        for i in range(length)[:: -1 if reverse else 1]:
            results = self._step(node, i, body, [*carry, *(x.at(i) for x in sliced), *others])
            carry = results[:carries]
            for j, y in enumerate(results[carries:]):
                stacked[j].array[i] = y.array
                if y.blame is not None:
                    blame = stacked[j].blames.copy() if stacked[j].blame is None else stacked[j].blames
                    blame[i], stacked[j] = y.blame, Value(stacked[j].array, blame)
        return carry + stacked

    def fault(self, value: Value, variable: Variable | None = None) -> int:
        """The blame that makes a result, or a new value of `variable`, worth reporting; or else CLEAN."""
        if value.blame is None or value.array.dtype.kind not in "fc":
            return CLEAN
        blame = value.blame
        own = (x for x in self._causes if variable is not None and x.node.attributes.get("variable") is variable)
        for cause in own:  # what a Variable only keeps is nothing new
            blame = _where((blame < HELD + cause.first) | (blame >= HELD + cause.first + len(cause.places)), blame)
        # An array may be a mask still. A scalar such as a loss is not, unless the code itself names the infinity.
        if blame.shape or variable is not None or (blame < CLEAN and self.cause(int(blame))[0].node.op == "constant"):
            blame = _where(~_is_kind(blame, MASK), blame)
        return int(np.min(blame, initial=CLEAN))

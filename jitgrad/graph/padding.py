"""Ragged nodes, whose lengths depend on data, as nodes of fixed shapes.

A ragged length has a bound. The padded form of a ragged node has each length at its bound, and holds anything beyond
the true lengths. Ragged nodes never enter a graph: a node of a fixed shape that would read one is made from padded
forms, with the padding masked wherever it could reach a result. So no pass, transform or backend knows of them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from jitgrad.errors import Line
from jitgrad.graph import build
from jitgrad.graph.elementwise import neutral
from jitgrad.graph.node import Node, ancestors, building, new_node
from jitgrad.graph.primitives.markers import Call
from jitgrad.graph.sizes import Shape, Size, Span, c_strides
from jitgrad.graph.symbolic import is_ragged

STEPWISE = "stepwise"  # in the memo of a node that stands for a view: that view


class Lengths(Protocol):
    """What a trace knows of its ragged sizes."""

    def node(self, size: Any) -> Node:
        """The value of an expression."""

    def bound(self, size: Size) -> Size: ...

    def give_up(self, size: Any) -> NoReturn: ...


def _ragged_in(x: Any) -> Any:
    """The first ragged expression in a shape or in attributes, or None."""
    if isinstance(x, tuple):
        return next((found for y in x if (found := _ragged_in(y)) is not None), None)
    return x if is_ragged(x) else None


def is_ragged_node(x: Node) -> bool:
    return _ragged_in((x.shape, x.attributes.get("outputs"))) is not None


def along(line: Node, axis: int, shape: Shape) -> Node:
    """A vector on one axis of a shape, repeated over the others."""
    return build.broadcast(build.reshape(line, (*line.shape, *[1] * (len(shape) - axis - 1))), shape)


def _all_of(masks: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(build.elementwise, "bitwise_and"), masks)


class Padding:
    """Is `building.make` in a trace that has ragged sizes."""

    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths

    def __call__(
        self,
        op: str,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: np.dtype,
        attributes: Mapping[str, Any],
        line: Line | None,
    ) -> Node:
        node = new_node(op, inputs, shape, dtype, attributes, line)
        given = tuple([(x.shape, x.attributes.get("outputs")) for x in inputs])
        if (size := _ragged_in((shape, given, *attributes.values()))) is None:
            return node
        if self._rule(node) is None:
            self._lengths.give_up(size)
        if is_ragged_node(node):
            return node
        result = self.padded(node)
        if node.primitive.view or node.op == "gather":
            result = build.apply("reshape", result, shape=shape)
            result.memo[STEPWISE] = node
        return result

    def padded(self, node: Node) -> Node:
        """The padded form of a node that this has made."""
        line = building.line
        try:
            for x in ancestors([node], lambda x: (x is node or is_ragged_node(x)) and not self._is_known(x)):
                rule, building.line = self._rule(x), x.line
                assert rule
                x.memo[self] = rule(x, *[y.memo.get(self, y) for y in x.inputs])
        finally:
            building.line = line
        return node.memo.get(self, node)

    def _is_known(self, x: Node) -> bool:
        return self in x.memo

    def valid(self, shape: Shape, axes: Iterable[int]) -> Node | None:
        """Which elements of a padded form lie within the true lengths of some axes."""
        bounds = self._bounds(shape)
        lines = ((i, self._compute("less", build.iota(bounds[i]), shape[i])) for i in axes if is_ragged(shape[i]))
        masks = [along(line, i, bounds) for i, line in lines]
        return _all_of(masks) if masks else None

    def _rule(self, node: Node) -> Callable[..., Node] | None:
        primitive = node.primitive
        if isinstance(primitive, Call) and primitive.derivative and not primitive.pointwise:
            return self._call
        if primitive.elementwise or isinstance(primitive, Call) or node.op in _UNCHANGED:
            return self._same
        if primitive.routine and node.op not in ("cumulate", "argsort"):
            is_batch = node.op != "host" and all(_ragged_in(x.shape[-2:]) is None for x in node.inputs)
            return self._same if is_batch else None
        return self._reduction if primitive.reduction else getattr(self, f"_of_{node.op}", None)

    def _bounds(self, shape: Shape) -> Shape:
        return tuple(map(self._lengths.bound, shape))

    def _number(self, size: Any) -> Node:
        return size if type(size) is Node else build.constant(size, build.INDEX)

    def _compute(self, op: str, a: Any, b: Any) -> Node:
        return build.elementwise(op, self._number(a), self._number(b))

    def _filled(self, x: Node, padded: Node, axes: Iterable[int], value: Any) -> Node:
        valid = self.valid(x.shape, axes)
        return build.elementwise("where", valid, padded, build.constant(value, x.dtype)) if valid else padded

    def _same(self, node: Node, *inputs: Node) -> Node:
        attributes = dict(node.attributes)
        if "shape" in attributes:
            attributes["shape"] = self._bounds(node.shape)
        if "outputs" in attributes:
            attributes["outputs"] = tuple([(self._bounds(shape), dtype) for shape, dtype in attributes["outputs"]])
        return Node(node.op, inputs, self._bounds(node.shape), node.dtype, attributes, node.line)

    _of_cumulate = _same
    _of_gather: Callable[..., Node] = _same

    def _call(self, node: Node, result: Node, *inputs: Node) -> Node:
        """Its own gradient rule would mix in the padding, unless that lies along axes which it keeps apart."""
        name = getattr(node.primitive, "along", "")
        axes = np.atleast_1d(node.attributes[name]).tolist() if name and node.attributes[name] is not None else None
        is_apart = axes is not None and not any(is_ragged(node.inputs[1].shape[i]) for i in axes)
        return self._same(node, result, *inputs) if is_apart else result

    def _of_rewritten(self, node: Node, *inputs: Node) -> Node:
        return inputs[0]

    def _of_constant(self, node: Node) -> Node:
        return build.cast(self._lengths.node(node.attributes["value"]), node.dtype)

    def _of_iota(self, node: Node) -> Node:
        return build.iota(self._lengths.bound(node.size))

    def _reduction(self, node: Node, x: Node) -> Node:
        axes = node.attributes["axes"]
        return build.reduce(node.op, self._filled(node.inputs[0], x, axes, neutral(node.op, node.dtype)), axes)

    def _of_matmul(self, node: Node, a: Node, b: Node) -> Node:
        rank = len(node.shape)
        return build.matmul(*(self._filled(x, y, [rank - i], 0) for x, y, i in zip(node.inputs, (a, b), (1, 2))))

    def _of_argsort(self, node: Node, x: Node) -> Node:
        """The sort is stable, so padding that sorts last stays last."""
        last = np.nan if x.dtype.kind in "fc" else np.iinfo(x.dtype).max
        return self._same(node, self._filled(node.inputs[0], x, [len(x.shape) - 1], last))

    def _of_reshape(self, node: Node, x: Node) -> Node:
        old, new, bounds = node.inputs[0].shape, node.shape, self._bounds(node.shape)
        before, after = ([math.prod(y[:i]) for i, n in enumerate(y) if is_ragged(n)] for y in (old, new))
        if before == after and x.size == math.prod(bounds):  # padding lies at the same places in both
            return build.reshape(x, bounds)
        terms = (
            along(self._compute("multiply", build.iota(n), step), i, bounds)
            for i, (n, step) in enumerate(zip(bounds, c_strides(new)))
        )
        rest, place = functools.reduce(functools.partial(build.elementwise, "add"), terms), self._number(0)
        for length, step in reversed(list(zip(old, c_strides(x.shape)))):
            divisor = self._compute("maximum", length, 1)
            place = self._compute("add", place, self._compute("multiply", self._compute("fmod", rest, divisor), step))
            rest = self._compute("quotient", rest, divisor)
        return build.reshape(build.gather(build.reshape(x, (x.size,)), build.reshape(place, (place.size,)), 0), bounds)

    def _fixed(self, span: Span, room: Size) -> Span | None:
        """The span at its bound, if that has a fixed place in an axis."""
        padded = span._replace(length=self._lengths.bound(span.length))
        return None if is_ragged(span.start) or is_ragged(span.step) or not 0 <= padded.last < room else padded

    def _of_slice(self, node: Node, x: Node) -> Node:
        spans = node.attributes["window"]
        fixed = [self._fixed(span, room) for span, room in zip(spans, x.shape)]
        x = build.slice_of(x, [span or Span(0, room) for span, room in zip(fixed, x.shape)])
        for axis, span in enumerate(spans):
            if not fixed[axis]:
                steps = self._compute("multiply", build.iota(self._lengths.bound(span.length)), span.step)
                x = build.take(x, self._compute("add", steps, span.start), axis)
        return x

    def _placed(self, base: Node, piece: Node, spans: Sequence[Span], add: bool) -> Node:
        """Along an axis where the piece has no fixed place, each element of the base looks for its own in the piece."""
        fixed = [self._fixed(span, room) for span, room in zip(spans, base.shape)]
        window = [span or Span(0, room) for span, room in zip(fixed, base.shape)]
        old, masks = build.slice_of(base, window), []
        for axis, span in enumerate(spans):
            places, tests = build.iota(old.shape[axis]), []
            if not fixed[axis]:
                offsets = self._compute("subtract", places, span.start)
                places = self._compute("quotient", offsets, span.step) if span.step != 1 else offsets
                piece = build.take(piece, places, axis)
                tests += [self._compute("greater_equal", places, 0)]
                if span.step != 1:
                    tests += [self._compute("equal", self._compute("multiply", places, span.step), offsets)]
            tests += [self._compute("less", places, span.length)] * (not fixed[axis] or is_ragged(span.length))
            masks += [along(test, axis, old.shape) for test in tests]
        new = build.elementwise("add", old, piece) if add else piece
        if masks:
            new = build.elementwise("where", _all_of(masks), new, old)
        return build.place(base, new, window)

    def _of_place(self, node: Node, base: Node, piece: Node) -> Node:
        return self._placed(base, piece, node.attributes["window"], node.attributes["add"])

    def _of_concatenate(self, node: Node, *pieces: Node) -> Node:
        axis, start, bounds = node.attributes["axis"], 0, self._bounds(node.shape)
        if not any(is_ragged(x.shape[axis]) for x in node.inputs[:-1]):
            return build.concatenate(pieces, axis)
        result = build.constant(0, node.dtype, bounds)
        for x, piece in zip(node.inputs, pieces):
            spans = [Span(start, x.shape[axis]) if i == axis else Span(0, n) for i, n in enumerate(bounds)]
            result = self._placed(result, piece, spans, add=False) if piece.size else result
            start += x.shape[axis]
        return result

    def _of_scatter(self, node: Node, base: Node, index: Node, values: Node) -> Node:
        axis = node.attributes["axis"]
        return build.scatter(base, index, self._filled(node.inputs[2], values, [axis], 0), axis)

    def _of_put(self, node: Node, base: Node, index: Node, values: Node) -> Node:
        """The padding repeats the first write. If there is none, it writes back what is there."""
        axis = node.attributes["axis"]
        if valid := self.valid(node.inputs[1].shape, [axis]):
            first_index, first = (build.slice_of(x, build.along(x.shape, axis, Span(0, 1))) for x in (index, values))
            is_any = self._compute("greater", node.inputs[1].shape[axis], 0)
            first = build.elementwise("where", is_any, first, build.gather(base, first_index, axis))
            is_own = build.elementwise(
                "bitwise_or", valid, along(self._compute("equal", build.iota(index.shape[axis]), 0), axis, index.shape)
            )
            index = build.elementwise("where", valid, index, first_index)
            repeated = build.elementwise("where", is_own, first, build.marker("stop_gradient", first))
            values = build.elementwise("where", valid, values, repeated)
        return build.put(base, index, values, axis)


# With padded inputs, these give the padded result.
_UNCHANGED = frozenset({"broadcast", "transpose", "item", "stop_gradient", "surrogate"})

"""Makes ONNX nodes of a prepared graph.

Nothing here compares sizes, other than by `are_same`, so the nodes are right at every size at which the graph is.

ONNX has no assertion. A check is a `Gather` that goes out of range if it fails, named with the message, which a runtime
shows in its error. Otherwise it gives zero, and loops and results are made to depend on the sum of those zeros.
That sum is state, which passes through every loop and branch that changes it. So are the heaps of `primitives.stacks`.
"""

import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import Line, TraceError, error
from jitgrad.export import sizes
from jitgrad.export.block import Block, declared, type_of
from jitgrad.export.preparation import prepared
from jitgrad.export.sizes import are_same
from jitgrad.graph.body import Body, bodies_of, sections
from jitgrad.graph.build import BOOL, INDEX
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.patterns import constant_value
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.graph.sizes import Shape, Size, Span, Window
from jitgrad.graph.symbolic import Symbolic, has_symbols, hint
from jitgrad.lower.rewrite import count_uses
from jitgrad.lower.simplify import unbroadcast
from jitgrad.trace.array import lift

_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sqrt", "exp", "log", "tanh", "sin", "cos", "floor", "ceil", "where")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "absolute": "Abs", "power": "Pow"},
    **{"maximum": "Max", "minimum": "Min", "rint": "Round", "fmod": "Mod", "equal": "Equal", "not_equal": "Equal"},
    **{"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"},
    **{"bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor", "invert": "BitwiseNot"},
}
_ON_BOOLS = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor", "BitwiseNot": "Not", "Equal": "Equal"}
_ON_BOOLS |= {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}
_SIGNED = frozenset({"Abs", "Max", "Min", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_ON_SIZES = {min: "Min", max: "Max"}
# The shape and dtype of each part of the state. A heap is a sequence of arrays, and so has no shape.
_STATE = {"checks": ((), INDEX), "floats": (None, np.dtype(float)), "integers": (None, INDEX)}
_REFUSALS = {
    "host": "ONNX cannot call back into Python, as {function} does",
    "lapack": "ONNX has no operator for this function of LAPACK's",
}

NameOf = Callable[[object, str], str]  # the user's name for a Variable or an array, or else a default


def _is_one(size: Size) -> bool:
    return are_same(size, 1)


def _is_whole(span: Span, length: Size) -> bool:
    return all(map(are_same, span, (0, length, 1)))


def _aligned(x: Node, rank: int) -> Shape:
    return (1,) * (rank - len(x.shape)) + x.shape


def _is_transposed(x: Node) -> bool:
    return x.op == "transpose" and len(x.shape) == 2


def _is_narrow(x: Node) -> bool:
    """Whether float64 holds any sum of these integers."""
    return min(y.dtype.itemsize for y in (x, *x.inputs * (x.op == "copy"))) < 4


def _as_real(array: np.ndarray, node: Node) -> np.ndarray:
    """A complex array has its parts on a last axis."""
    return np.asarray(PRIMITIVES["interleave"].evaluate(array) if array.dtype.kind == "c" else array, node.dtype)


def _heap_of(dtype: np.dtype) -> str:
    return "floats" if dtype.kind == "f" else "integers"


def _changed_by(node: Node) -> set[str]:
    """The parts of the state that a node may change."""
    if node.op in ("check", "push"):
        return {"checks" if node.op == "check" else _heap_of(node.inputs[1].dtype)}
    inside = {key for body in bodies_of(node).values() for x in body.nodes for key in _changed_by(x)}
    return inside & {"checks"} if node.op == "adjoint" else inside


def _may_be_minus_zero(x: Node) -> bool:
    value = constant_value(x)
    return value is None or bool(value == 0 and np.signbit(value))


class Translation:
    """The values of one block. `axes` has those of the symbols, and `state` those of the state so far."""

    def __init__(self, block: Block, axes: Sequence[str], name_of: NameOf, state: Mapping[str, str]) -> None:
        self.block, self._axes, self._name_of, self._state = block, axes, name_of, dict(state)
        self._values: dict[Node, Any] = {}
        self._uses = count_uses((), ())

    def _inner(self) -> "Translation":
        return Translation(Block(self.block.names, self.block), self._axes, self._name_of, self._state)

    def _present(self, keys: Sequence[str]) -> list[str]:
        return [self._state.get(key) or self._integers(0) for key in keys]

    def _after(self, keys: Sequence[str], values: Sequence[str]) -> list[str]:
        """Takes some of the state from the first values, and returns the others."""
        self._state.update(zip(keys, values))
        return list(values[len(keys) :])

    def run(self, graph: Graph | Body, inputs: Sequence[str]) -> list[str]:
        """The values of the results."""
        self._values.update(zip(graph.arguments if isinstance(graph, Graph) else graph.parameters, inputs, strict=True))
        nodes = ancestors([*graph.results, *graph.checks], lambda x: x not in self._values)
        self._uses += count_uses(graph.results, nodes)
        for node in nodes:
            self._values[node] = self._translated(node)
        return [self._values[x] for x in graph.results]

    def computed(self, x: Any) -> str:
        """The value of a traced array that follows from sizes alone."""
        return self.run(prepared(Graph([], [lift(x)], {}, [])), [])[0]

    def require(self, failed: str, message: str, line: Line | None = None) -> None:
        place = f" (at {os.path.basename(line.file)}:{line.number})" if line else ""
        index = self.block.cast(failed, BOOL, INDEX)
        zero = self.block("Gather", np.zeros(1, INDEX), index, name=message + place)
        self._state["checks"] = self.block("Add", self._state["checks"], zero) if "checks" in self._state else zero

    def after_checks(self, x: str) -> str:
        if "checks" not in self._state:
            return x
        return self.block("Reshape", x, self.block("Add", self.block("Shape", x), self._state["checks"]), allowzero=1)

    def branches(self, condition: str, sides: Sequence[Callable[["Translation"], list[str]]], like: Any) -> list[str]:
        """An `If`. Each side fills a block, with results of the shapes and dtypes in `like`."""
        inner = [self._inner() for _ in sides]
        results = [side(x) for side, x in zip(sides, inner)]
        keys = [key for key in _STATE if any(x._state.get(key) != self._state.get(key) for x in inner)]
        like = [*map(_STATE.get, keys), *like]
        then, otherwise = (x.block.subgraph([], [*x._present(keys), *ys], like) for x, ys in zip(inner, results))
        return self._after(
            keys, self.block.several("If", len(like), condition, then_branch=then, else_branch=otherwise)
        )

    def _translated(self, node: Node) -> Any:
        op, primitive, inputs = node.op, node.primitive, [self._values[x] for x in node.inputs]
        if op in _ELEMENTWISE or op == "copy":
            return self._elementwise(node)
        if primitive.reduction:
            return self._reduction(node, *inputs)
        if method := getattr(self, f"_of_{op}", None):
            return method(node, *inputs, **node.attributes)
        message = _REFUSALS.get(op, "ONNX has no operator for `{op}`").format(op=op, **node.attributes)
        raise error(TraceError, message, node.line)

    def _integers(self, values: Any) -> str:
        """A size, or a vector of them."""
        if type(values) is Symbolic:
            return self.block.once(id(values), lambda: self._expression(values))
        if not isinstance(values, tuple | list) or not has_symbols(values):
            return self.block.names.initializer(np.array(values, INDEX))

        def piece(x: Size) -> str:
            if type(x) is not Symbolic:
                return self._integers([x])
            return self.block.once((id(x),), lambda: self.block("Unsqueeze", self._integers(x), self._integers([0])))

        pieces = tuple(map(piece, values))
        return self.block.once(pieces, lambda: self.block("Concat", *pieces, axis=0)) if pieces[1:] else pieces[0]

    def _expression(self, x: Symbolic) -> str:
        op = self.block
        if x.number is None:
            assert x.terms
            terms = ([n] * (n != 1 or not y) + [x.symbols.atoms[i] for i in y] for y, n in x.terms.items())
            products = (functools.reduce(functools.partial(op, "Mul"), map(self._integers, y)) for y in terms)
            return functools.reduce(functools.partial(op, "Add"), products)
        if x.function is None:
            return self._axes[x.number]
        if x.function not in (operator.floordiv, *_ON_SIZES) or any(type(hint(y)) is not int for y in x.arguments):
            return self.computed(sizes.applied(x))
        a, b = map(self._integers, x.arguments)
        return (
            op(_ON_SIZES[x.function], a, b) if x.function in _ON_SIZES else op("Div", op("Sub", a, op("Mod", a, b)), b)
        )

    def _expanded(self, x: str, parts: Sequence[Shape], shape: Shape) -> str:
        """`x` has the shape that the parts broadcast to."""
        held = (any(are_same(n, y[-i]) for y in parts if i <= len(y)) for i, n in enumerate(reversed(shape), 1))
        return x if all(held) else self.block("Expand", x, self._integers(shape))

    def _choice(self, inputs: Sequence[Node]) -> str:
        """A `where` of floats. ONNX Runtime keeps the sign of a zero only on the second side."""
        (condition, a, b), op = (self._values[x] for x in inputs), self.block
        if not _may_be_minus_zero(inputs[1]):
            return op("Where", condition, a, b)
        opposite, one = op("Xor", condition, True), inputs[1].dtype.type(1)  # it would optimise a `Not` away
        if not _may_be_minus_zero(inputs[2]):
            return op("Where", opposite, b, a)
        return op("Mul", op("Where", opposite, one, a), op("Where", condition, one, b))

    def _elementwise(self, node: Node) -> str:
        """Integers are widened to those that every runtime has each operator for."""
        small = list(map(unbroadcast, node.inputs))
        values, dtype, op = [self._values[x] for x in small], node.inputs[-1].dtype, self.block
        kind = _ELEMENTWISE.get(node.op, "")
        if not kind:
            y = op.cast(values[0], dtype, node.dtype)
        elif node.op == "not_equal" and dtype.kind == "f" and values[0] == values[1]:
            y = op("IsNaN", values[0])
        elif node.op == "where" and dtype.kind == "f":
            y = self._choice(small)
        elif node.op == "add" and (product := self._with_bias(node, small)):
            y = product
        else:
            is_kept = dtype.kind == "f" or dtype == np.int32 or (dtype == np.uint64 and kind in _SIGNED)
            wide = dtype if is_kept or (kind in _ON_BOOLS if dtype == BOOL else "Bitwise" in kind) else INDEX
            first = int(kind == "Where")
            values[first:] = [op.cast(x, dtype, wide) for x in values[first:]]
            y = op(_ON_BOOLS[kind] if wide == BOOL else kind, *values, **{"fmod": 1} if kind == "Mod" else {})
            y = op("Not", y) if node.op == "not_equal" else y
            y = y if kind.startswith(("Equal", "Less", "Greater")) else op.cast(y, wide, dtype)
        return self._expanded(y, [x.shape for x in small], node.shape)

    def _reduction(self, node: Node, x: str) -> str:
        """Runtimes pass over NaN in an extreme, and sum integers as floats."""
        op, kind, axes = self.block, f"Reduce{node.op.title()}", node.attributes["axes"]
        if node.dtype.kind == "f":
            y, zero = op(kind, x, self._integers(axes)), node.dtype.type(0)
            return (
                op("Add", y, op("Min", op("ReduceL1", x, self._integers(axes)), zero)) if node.primitive.extreme else y
            )
        wide = np.dtype(np.int32) if node.dtype == BOOL else INDEX
        x, sign = op.cast(x, node.dtype, wide), np.iinfo(INDEX).min
        if node.dtype == np.uint64 and node.primitive.extreme:
            y = op("BitwiseXor", op(kind, op("BitwiseXor", x, sign), self._integers(axes)), sign)
        elif node.op == "sum" and not _is_narrow(node.inputs[0]):
            y = x
            for axis in axes:
                y = op("Slice", op("CumSum", y, INDEX.type(axis), reverse=1), *([n] for n in (0, 1, axis)))
        else:
            y = op(kind, x, self._integers(axes))
        return op.cast(y, wide, node.dtype)

    def _gemm(self, node: Node, *bias: str) -> str:
        sides = [self._values[x.inputs[0] if _is_transposed(x) else x] for x in node.inputs]
        flags = {name: 1 for name, x in zip(("transA", "transB"), node.inputs) if _is_transposed(x)}
        return self.block("Gemm", *sides, *bias, **flags)

    def _with_bias(self, node: Node, small: Sequence[Node]) -> str | None:
        for product, bias in zip(node.inputs, reversed(small)):
            if product.op == "matmul" and len(node.shape) == 2 and self._uses[product] == 1:
                return self._gemm(product, self._values[bias])
        return None

    def _of_matmul(self, node: Node, *inputs: str) -> str:
        if len(node.shape) == 2:
            return self._gemm(node)
        small = [y if all(map(are_same, (y := unbroadcast(x)).shape[-2:], x.shape[-2:])) else x for x in node.inputs]
        small = [y if len(y.shape) > 1 else x for x, y in zip(node.inputs, small)]
        product = self.block("MatMul", *(self._values[x] for x in small))
        return self._expanded(product, [(*x.shape[:-2], *node.shape[-2:]) for x in small], node.shape)

    def _of_constant(self, node: Node, value: Any) -> str:
        return self.block.names.initializer(value)

    def _of_size(self, node: Node, value: Size) -> str:
        return self._integers(value)

    def _of_iota(self, node: Node, length: Size) -> str:
        return self.block("Range", *map(self._integers, (0, length, 1)))

    def _of_variable(self, node: Node, variable: Any) -> str:
        name = self._name_of(variable, "variable")
        return self.block.names.initializer(_as_real(variable._storage.readable(), node), name, key=id(variable))

    def _of_captured(self, node: Node, source: Any) -> str:
        return self.block.names.initializer(_as_real(source.array, node), self._name_of(source.array, "table"))

    def _of_barrier(self, node: Node, x: str, **attributes: Any) -> str:
        return x

    def _of_item(self, node: Node, values: Sequence[str], index: int) -> str:
        return values[index]

    def _of_operator(self, node: Node, *inputs: str, outputs: Any, kind: str, given: Any, options: Any) -> list[str]:
        rest = iter(inputs)
        return self.block.several(kind, len(outputs), *(next(rest) if x else "" for x in given), **dict(options))

    def _of_check(self, node: Node, failed: str, value: str, failure: Any) -> None:
        shown = [str(x) if type(x) is not Symbolic else "..." for x in failure.sizes]
        self.require(failed, failure.message.format("...", *shown), failure.line)

    def _of_broadcast(self, node: Node, x: str, shape: Shape) -> str:
        return self.block("Expand", x, self._integers(shape))

    def _of_reshape(self, node: Node, x: str, shape: Shape) -> str:
        """A constant shape needs no work at run time. In it, 0 keeps a length and -1 takes what is left."""
        source = (*node.inputs[0].shape, *[None] * len(shape))
        lengths = [0 if type(n) is Symbolic and n is old else n for n, old in zip(shape, source)]
        if sum(type(n) is Symbolic for n in lengths) == 1:
            lengths = [-1 if type(n) is Symbolic else n for n in lengths]
        return self.block("Reshape", x, self._integers(lengths))

    def _of_transpose(self, node: Node, x: str, axes: tuple[int, ...]) -> str:
        return self.block("Transpose", x, perm=axes)

    def _of_concatenate(self, node: Node, *pieces: str, axis: int) -> str:
        return self.block("Concat", *pieces, axis=axis)

    def _sliced(self, x: str, shape: Shape, window: Sequence[Span]) -> str:
        """Backward, an end is counted from the far side, since -1 would be the last element."""
        cuts = [
            (y.start, y.last + 1 if hint(y.step) > 0 else y.last - 1 - length, axis, y.step)
            for axis, (y, length) in enumerate(zip(window, shape))
            if not _is_whole(y, length)
        ]
        return self.block("Slice", x, *map(self._integers, zip(*cuts))) if cuts else x

    def _of_slice(self, node: Node, x: str, window: Window) -> str:
        return self._sliced(x, node.inputs[0].shape, window)

    def _of_place(self, node: Node, base: str, piece: str, window: Window, add: bool) -> str:
        op, shape, fill = self.block, node.shape, constant_value(node.inputs[0])
        if fill is not None and not (add and fill) and all(_is_one(x.step) for x in window) and node.dtype.kind == "f":
            pads = [x.start for x in window] + [length - x.start - x.length for x, length in zip(window, shape)]
            return op("Pad", piece, self._integers(pads), fill) if shape else piece
        if add:
            old, wide = self._sliced(base, shape, window), node.dtype if node.dtype.kind == "f" else INDEX
            piece = op.cast(op("Add", *(op.cast(x, node.dtype, wide) for x in (old, piece))), wide, node.dtype)
        for axis, span in reversed(list(enumerate(window))):  # the piece grows to the whole, an axis at a time
            if _is_whole(span, shape[axis]):
                continue
            outer = self._sliced(base, shape, window[:axis])
            if _is_one(span.step):
                ends = (0, span.start), (span.start + span.length, shape[axis])
                sides = [
                    [] if are_same(*x) else [op("Slice", outer, *(self._integers([n]) for n in (*x, axis)))]
                    for x in ends
                ]
                piece = op("Concat", *sides[0], piece, *sides[1], axis=axis)
            else:
                places = op("Range", *map(self._integers, (span.start, span.last + span.step, span.step)))
                places = op("Reshape", places, self._integers([-1, *[1] * (len(shape) - axis - 1)]))
                piece = op("ScatterElements", outer, op("Expand", places, op("Shape", piece)), piece, axis=axis)
        return piece

    def _places(self, node: Node) -> tuple[str, Shape]:
        """The index of an indexed node, clipped and not yet broadcast, and its shape."""
        index, last = unbroadcast(node.inputs[1]), node.inputs[0].shape[node.attributes["axis"]] - 1
        wide = self.block.cast(self._values[index], index.dtype, INDEX)
        return self.block("Clip", wide, self._integers(0), self._integers(last)), index.shape

    def _all_places(self, node: Node) -> str:
        places, shape = self._places(node)
        return self._expanded(places, [shape], node.inputs[1].shape)

    def _of_gather(self, node: Node, x: str, index: str, axis: int) -> str:
        line = [n if i == axis else 1 for i, n in enumerate(node.shape)]
        if all(map(are_same, _aligned(unbroadcast(node.inputs[1]), len(line)), line)):
            places = self.block("Reshape", self._places(node)[0], self._integers([-1]))
            return self.block("Gather", x, places, axis=axis)
        return self.block("GatherElements", x, self._all_places(node), axis=axis)

    def _of_scatter(self, node: Node, base: str, index: str, values: str, axis: int) -> str:
        return self.block("ScatterElements", base, self._all_places(node), values, axis=axis, reduction="add")

    def _of_put(self, node: Node, base: str, index: str, values: str, axis: int) -> str:
        return self.block("ScatterElements", base, self._all_places(node), values, axis=axis)

    def _of_cond(self, node: Node, condition: str, *inputs: str, outputs: Any, if_true: Body, if_false: Body) -> Any:
        sides = [functools.partial(Translation.run, graph=x, inputs=inputs) for x in (if_true, if_false)]
        return self.branches(condition, sides, outputs)

    def _loop(self, node: Node, count: str, goes_on: str, step: Callable[..., tuple[str, list[str]]]) -> list[str]:
        """`step(inner, number, carries)` fills the body. It returns whether to go on, and the body's results."""
        body, carries, _ = sections(node)
        keys = sorted(_changed_by(node))
        first = [*self._present(keys), *(self._values[x] for x in node.inputs[:carries])]
        like = [*(_STATE[key] for key in keys), *((x.shape, x.dtype) for x in body.results)]
        if "checks" in self._state:  # a loop may never end for the values that a check keeps from it
            goes_on = self.block("And", goes_on, self.block("Equal", self._state["checks"], self._integers(0)))
        inputs = [declared(self.block.names.new("carry"), *x) for x in (((), INDEX), ((), BOOL), *like[: len(first)])]
        inner, (number, _, *names) = self._inner(), (x.name for x in inputs)
        again, results = step(inner, number, inner._after(keys, names))
        graph = inner.block.subgraph(inputs, [again, *inner._present(keys), *results], [((), BOOL), *like])
        return self._after(keys, self.block.several("Loop", len(like), count, goes_on, *first, body=graph))

    def _of_scan(
        self, node: Node, *inputs: str, body: Body, carries: int, slices: int, length: Size, reverse: bool, outputs: Any
    ) -> list[str]:
        true, last = self.block.names.initializer(True), self._integers(length - 1)

        def step(inner: Translation, number: str, carry: list[str]) -> tuple[str, list[str]]:
            place = inner.block("Sub", last, number) if reverse else number
            rows = [inner.block("Gather", x, place) for x in inputs[carries : carries + slices]]
            return true, inner.run(body, [*carry, *rows, *inputs[carries + slices :]])

        results = self._loop(node, self._integers(length), true, step)
        if reverse:
            results[carries:] = [self._sliced(x, (length,), [Span(length - 1, length, -1)]) for x in results[carries:]]
        return results

    def _of_while(self, node: Node, *inputs: str, outputs: Any, test: Body, body: Body) -> list[str]:
        others = inputs[len(outputs) :]

        def step(inner: Translation, number: str, carry: list[str]) -> tuple[str, list[str]]:
            following = inner.run(body, [*carry, *others])
            return inner._inlined(test, [*following, *others])[0], following

        return self._loop(node, "", self._inlined(test, inputs)[0], step)

    def _inlined(self, body: Body, inputs: Sequence[str], **heaps: str) -> list[str]:
        """Its values are kept apart, since a test shares its parameters with the loop's body."""
        other = Translation(self.block, self._axes, self._name_of, self._state | heaps)
        results = other.run(body, inputs)
        self._state |= {key: x for key, x in other._state.items() if key not in heaps}
        return results

    def _of_adjoint(self, node: Node, *inputs: str, outputs: Any, body: Body) -> list[str]:
        heaps = {key: self.block("SequenceEmpty", dtype=type_of(_STATE[key][1])) for key in ("floats", "integers")}
        return self._inlined(body, inputs, **heaps)

    def _of_push(self, node: Node, stack: str, value: str, outputs: Any) -> list[str]:
        """A record is the stack below it, and then the value's elements."""
        if node.inputs[0].shape:
            raise error(TraceError, "ONNX cannot keep the steps of a `while` loop's gradient under vmap", node.line)
        op, key = self.block, _heap_of(node.inputs[1].dtype)
        parts = [op("Reshape", op.cast(self._values[x], x.dtype, _STATE[key][1]), [-1]) for x in node.inputs]
        top = op("SequenceLength", self._state[key])
        self._state[key] = op("SequenceInsert", self._state[key], op("Concat", *parts, axis=0))
        return [top]

    def _of_pop(self, node: Node, stack: str, outputs: Any) -> list[str]:
        op, key = self.block, _heap_of(outputs[1][1])
        record = op("SequenceAt", self._state[key], stack)
        parts = op("Gather", record, INDEX.type(0)), op("Slice", record, [1], [np.iinfo(INDEX).max])
        return [
            op.cast(op("Reshape", x, self._integers(shape), allowzero=1), _STATE[key][1], dtype)
            for x, (shape, dtype) in zip(parts, outputs)
        ]

"""Replaces each complex node by one for its real part and one for its imaginary part.

The parts are arrays of their own, so kernels work on whole vectors of each. Memory that the caller sees keeps NumPy's
layout: it is a real array with a last axis of length two, and its parts are views of that.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.body import Body, bodies_of, carry_count
from jitgrad.graph.buffers import lineage
from jitgrad.graph.evaluate import needed
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.graph.patterns import table
from jitgrad.graph.pieces import from_piece
from jitgrad.graph.primitive import Output, named
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.primitives.routines import HostFunction
from jitgrad.graph.sizes import Span
from jitgrad.lower.complex.arithmetic import Parts, function_of, matrix_product, multiplied, multiplied_and_added
from jitgrad.lower.hosting import meaning_on_host
from jitgrad.lower.in_place import SMALLEST
from jitgrad.lower.products import suited_product
from jitgrad.lower.program import Program
from jitgrad.lower.rewrite import rewrite
from jitgrad.lower.small_products import written_out
from jitgrad.lower.tuning import Tuning
from jitgrad.trace.scope import setting

_BY_PARTS = frozenset({"add", "subtract", "negative", "where", "copy", "sum", "scatter"})  # besides those that move


def _fused_product(node: Node) -> Node | None:
    """A product that is not worth a matmul is written out before it is split, so that its parts share one kernel."""
    if not (_is_complex(node) and all(x.size for x in node.inputs)):
        return None
    is_thin = 1 in (*node.inputs[0].shape[-2:], node.shape[-1])
    return written_out(node) or (suited_product(Tuning(streams=1), node) if is_thin else None)


def _conjugated_later(view: Node) -> Node | None:
    """After its views, a conjugate is a sign in the kernel that reads it."""
    (x,) = view.inputs
    return build.conjugate(view.with_inputs(x.inputs)) if x.op == "conjugate" else None


_PRODUCTS = table(
    (("matmul",), _fused_product),
    (named("view"), _conjugated_later),
    (("slice",), from_piece),
)


def _is_complex(x: Any) -> bool:
    return bool(x.dtype.kind == "c")


def _has_complex(nodes: Iterable[Node]) -> bool:
    return any(
        x.dtype.kind == "c" or (x.primitive.control and any(_has_complex(y.nodes) for y in bodies_of(x).values()))
        for x in nodes
    )


def _paired(shape: Any, dtype: np.dtype) -> Output:
    """The type of the memory that holds an array."""
    return ((*shape, 2), build.real_dtype(dtype)) if dtype.kind == "c" else (shape, dtype)


def _split_types(outputs: Iterable[Output]) -> tuple[Output, ...]:
    return tuple((shape, build.real_dtype(x)) for shape, x in outputs for _ in range(1 + (x.kind == "c")))


def _on_host(function: HostFunction, types: Sequence[Output]) -> HostFunction:
    """The function, for real views of its complex inputs and outputs, which have these types."""

    def run(*arrays: np.ndarray) -> None:
        function.run(*[x.view(dtype)[..., 0] if dtype.kind == "c" else x for x, (_, dtype) in zip(arrays, types)])

    return function._replace(run=run, outputs=tuple(itertools.starmap(_paired, function.outputs)))


class _Splitter:
    def __init__(self) -> None:
        self._parts: dict[Node, Parts] = {}
        self._items: dict[Node, list[Parts]] = {}  # of the nodes with several values
        self._memory: dict[tuple[Node, ...], Node] = {}  # the interleaved array that two parts are views of
        self._bodies: dict[Body, Body] = {}

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self._parts:
                building.line = node.line
                self._parts[node] = self._split(node)

    def prepared(self, graph: Graph) -> Graph:
        """The graph without markers and small products, with all its nodes split."""
        graph = rewrite(graph, _PRODUCTS)
        self.add([*graph.arguments, *ancestors(graph.roots)])
        return graph

    def parts(self, x: Node) -> Parts:
        return self._parts[x]

    def flat(self, nodes: Iterable[Node]) -> list[Node]:
        return [part for x in nodes for part in self.parts(x)]

    def interleaved(self, x: Node) -> Node:
        parts = tuple(self.parts(x))
        if len(parts) == 1 or parts in self._memory:
            return self._memory.get(parts, parts[0])
        building.line = x.line
        return build.concatenate([build.reshape(part, (*x.shape, 1)) for part in parts], len(x.shape))

    def _views(self, pairs: Node) -> Parts:
        shape = pairs.shape[:-1]
        columns = (build.slice_of(pairs, build.along(pairs.shape, len(shape), Span(i, 1))) for i in range(2))
        parts = tuple(build.reshape(x, shape) for x in columns)
        self._memory[parts] = pairs
        return parts

    def _leaf(self, node: Node) -> Parts:
        if not _is_complex(node):
            return [node]
        dtype, attributes = build.real_dtype(node.dtype), node.attributes
        if node.op == "constant":
            return build.constant(attributes["value"].real, dtype), build.constant(attributes["value"].imag, dtype)
        if node.op == "parameter":
            return [Node(node.op, (), node.shape, dtype) for _ in range(2)]
        if isinstance(table := attributes.get("source"), Table):
            parts = table.array.real.copy(), table.array.imag.copy()
            return [Node(node.op, (), node.shape, dtype, {"source": Table(x)}) for x in parts]
        return self._views(Node(node.op, (), *_paired(node.shape, node.dtype), attributes))

    def _body(self, body: Body) -> Body:
        if body not in self._bodies:
            graph = self.prepared(Graph(list(body.parameters), list(body.results), {}, list(body.checks)))
            base = body.extends and self._body(body.extends)
            parameters, results, checks = map(self.flat, (graph.arguments, graph.results, graph.checks))
            self._bodies[body] = Body(parameters, results, checks, base)
        return self._bodies[body]

    def _control(self, node: Node) -> Node:
        """Each complex input, carry and output becomes two."""
        attributes = {**node.attributes, **{name: self._body(x) for name, x in bodies_of(node).items()}}
        attributes["outputs"], carries = _split_types(attributes["outputs"]), carry_count(node)
        if "slices" in attributes:
            attributes["carries"] = len(self.flat(node.inputs[:carries]))
            attributes["slices"] = len(self.flat(node.inputs[carries : carries + attributes["slices"]]))
        building.line = node.line
        return build.apply(node.op, *self.flat(node.inputs), **attributes)

    def _running_product(self, x: Node) -> Parts:
        carry, factor = (build.parameter(x, (*x.shape[:-2], x.shape[-1])) for _ in range(2))
        product, rows = build.elementwise("multiply", carry, factor), build.move_axis(x, len(x.shape) - 2, 0)
        inputs = build.constant(1, x.dtype, carry.shape), rows
        loop = Body([carry, factor], [product, product]).scanned(inputs, 1, 1, rows.shape[0], False)
        return self._made_of(build.move_axis(build.items(loop)[1], 0, len(x.shape) - 2))

    def _product(self, x: Node, axes: Sequence[int]) -> Parts:
        """Multiplies one half of each axis by the other, until one element is left."""
        for axis in axes:
            while (length := x.shape[axis]) != 1:
                if length % 2 or not length:
                    ones = build.constant(1, x.dtype, (*x.shape[:axis], 1 + (not length), *x.shape[axis + 1 :]))
                    x = build.concatenate([x, ones], axis)
                half = x.shape[axis] // 2
                halves = [build.slice_of(x, build.along(x.shape, axis, Span(start, half))) for start in (0, half)]
                x = build.elementwise("multiply", *halves)
        return self._made_of(x)

    def _made_of(self, x: Node) -> Parts:
        """The parts of a complex node that this pass has made."""
        self.add(needed([x], self._parts)[0])
        return self.parts(x)

    def _several(self, node: Node) -> Parts:
        outputs, op, attributes = node.attributes["outputs"], node.op, dict(node.attributes)
        if node.primitive.control:
            values = iter(build.items(made := self._control(node)))
            self._items[node] = [list(itertools.islice(values, 1 + (x.kind == "c"))) for _, x in outputs]
            return [made]
        types = [*build.outputs_like(node.inputs), *outputs]
        if op == "cumulate" and _is_complex(x := node.inputs[0]):
            attributes["outputs"] = _split_types(outputs)[:1]
            sums = (build.items(build.apply(op, part, **attributes))[0] for part in self.parts(x))
            self._items[node] = [list(sums) if attributes["op"] == "add" else self._running_product(x)]
            return []
        inputs = list(map(self.interleaved, node.inputs))
        attributes["outputs"] = tuple(itertools.starmap(_paired, outputs))
        if op == "host":
            if any(dtype.kind == "c" for _, dtype in types):
                attributes["function"] = _on_host(attributes["function"], types[1:])
        elif op not in ("push", "pop") and any(dtype.kind == "c" for _, dtype in types):
            op, inputs = "host", [build.constant(True, build.BOOL), *inputs]
            attributes = {"outputs": attributes["outputs"], "function": _on_host(meaning_on_host(node), types)}
        made = Node(op, tuple(inputs), node.shape, node.dtype, attributes, node.line)
        pairs = zip(build.items(made), outputs)
        self._items[node] = [self._views(x) if dtype.kind == "c" else [x] for x, (_, dtype) in pairs]
        return [made]

    def _in_pairs(self, node: Node, pairs: Node) -> Node:
        """A reshape or an update of a Variable's own memory, so that the update can be made in place."""
        if node.op == "reshape":
            return build.reshape(pairs, (*node.shape, 2))
        values, attributes = self.interleaved(node.inputs[-1]), node.attributes
        if node.op == "place":
            return build.place(pairs, values, (*attributes["window"], Span(0, 2)), attributes["add"])
        index = masks.compact(self.parts(node.inputs[1])[0])
        index = build.broadcast(build.reshape(index, (*index.shape, 1)), values.shape)
        return build.apply(node.op, pairs, index, values, **attributes)

    def _split(self, node: Node) -> Parts:
        op, primitive = node.op, node.primitive
        if primitive.several:
            return self._several(node)
        if op == "item":
            return self._items[node.inputs[0]][node.attributes["index"]]
        if not node.inputs:
            return self._leaf(node)
        operands = list(map(self.parts, node.inputs))
        if op in ("real", "imag"):
            return [operands[0][op == "imag"]]
        if op in ("interleave", "deinterleave"):
            return [self.interleaved(node.inputs[0])] if op == "interleave" else self._views(operands[0][0])
        if op == "complex":
            return self.flat(node.inputs)
        if op == "conjugate":
            return operands[0][0], build.elementwise("negative", operands[0][1])
        if all(len(parts) == 1 for parts in operands):
            return [node.with_inputs(tuple([parts[0] for parts in operands]))]
        if (op == "reshape" or primitive.update) and (pairs := self._memory.get(tuple(operands[0]))):
            origin = lineage(pairs).origin
            if origin.op == "variable" and origin.size >= SMALLEST:
                return self._views(self._in_pairs(node, pairs))
        if primitive.moves or op in _BY_PARTS:
            sides = ([parts[i] for parts in operands] for i in (0, -1))
            return [Node(op, tuple(x), node.shape, build.real_dtype(node.dtype), node.attributes) for x in sides]
        if op == "prod":
            return self._product(node.inputs[0], node.attributes["axes"])
        if op in ("multiply", "multiply_add"):
            return (multiplied if op == "multiply" else multiplied_and_added)(*operands)
        return matrix_product(*operands) if primitive.product else function_of(node, operands)


def in_real_numbers(graph: Graph) -> Graph:
    """The same graph, with no complex node."""
    if not _has_complex([*graph.arguments, *needed(graph.roots, ())[0]]):
        return graph
    splitter = _Splitter()
    with setting(building, recorder=None, line=None):
        graph = splitter.prepared(graph)
        arguments, results = (list(map(splitter.interleaved, x)) for x in (graph.arguments, graph.results))
        writes = {variable: splitter.interleaved(x) for variable, x in graph.writes.items()}
    return Graph(arguments, results, writes, splitter.flat(graph.checks))


def mark_complex(program: Program, graph: Graph) -> None:
    """Tells the program of a graph which of its buffers are complex arrays to the caller."""
    for buffer, node in zip(program.buffers, [*graph.arguments, *graph.results]):
        buffer.is_complex = _is_complex(node)
    for buffer in (*program.of_kind("variable"), *program.of_kind("captured")):
        buffer.is_complex = _is_complex(buffer.origin)

"""Finds which elements of a linear function's result can depend on which of its argument.

Each element that depends on any gets a *label*: 1 to n are those of the argument, and 0 stands for none. A primitive
that moves elements moves their labels. Where elements meet, the result gets a new label, with an edge to each of
theirs. The labels and edges are themselves computed by a graph, so a loop costs what one run of it does. The pattern is
then what each label of the result reaches along the edges.

An index is used only if it is *known*, that is, the same at every point. Any other may pick any element of its axis.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jitgrad.backends.cpu import sparsity
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, enclosed, sections
from jitgrad.graph.buffers import updated_input
from jitgrad.graph.evaluate import Plan
from jitgrad.graph.node import Node, ancestors, building, next_number
from jitgrad.graph.primitives.leaves import Table
from jitgrad.graph.sizes import Axes, Shape
from jitgrad.trace.array import carries_gradient
from jitgrad.trace.assumptions import is_fixed, pinned, value_of
from jitgrad.trace.evaluation import Evaluation
from jitgrad.trace.scope import current, setting

_LONG_LOOPS = 1e8  # operations, which take NumPy longer than they take to compile
_NOTHING = build.constant(0, build.INDEX)


class _Facts:
    """What the analysis has for one value. Each is a node, or None."""

    def __init__(self, labels: Node | None = None, value: Node | None = None, matrix: Node | None = None) -> None:
        self.labels = labels
        self.value = value  # if it is known
        self.matrix = matrix  # a node of the trace with the same floats, if they come from plain arrays


def _or_nothing(labels: Node | None, shape: Shape) -> Node:
    return labels or build.broadcast(_NOTHING, shape)


def _picked(x: Node, index: np.ndarray, axis: int) -> Node:
    axis %= len(x.shape)
    shape = (len(index), *[1] * (len(x.shape) - axis - 1))
    table = Node("captured", (), shape, build.INDEX, {"source": Table(index.astype(np.int64).reshape(shape))})
    return build.gather(x, build.broadcast(table, (*x.shape[:axis], len(index), *x.shape[axis + 1 :])), axis)


def _column(x: Node) -> Node:
    return build.reshape(x, (*x.shape, 1))


def _value(node: Node) -> np.ndarray:
    """That of a known node. A compiled trace then holds only for calls that have the same."""
    trace: Any = current().trace
    if trace.eager:
        return np.asarray(trace.evaluate([node])[0])
    leaves = [x for x in ancestors([node]) if not (x.inputs or x.primitive.generated)]
    never_changes = all(isinstance(x.attributes.get("source"), Table) for x in leaves)
    return np.asarray((value_of if never_changes else pinned)(node, may_vary=True))


def _nonzeros(matrix: Node | None) -> tuple[np.ndarray, ...] | None:
    """Those of a plain matrix that is mostly zeros."""
    if matrix is None or len(matrix.shape) != 2:
        return None
    seen: Any = _value(matrix) if current().trace.eager else value_of(matrix, may_vary=False)
    if 2 * np.count_nonzero(seen) > seen.size:
        return None
    return np.nonzero(seen if current().trace.eager else _value(build.cast(matrix, build.BOOL)))


class _Labelling:
    """The labels and edges of a function, or of one step of a loop. New labels count up from the node `first`."""

    def __init__(self, first: Node, keeps: bool = False) -> None:
        self._first, self.count = first, 0
        self._keeps = keeps  # whether a write may not happen, so that what it overwrites still counts
        self._edges: list[tuple[Node, Node]] = []

    def _reserved(self, count: int) -> Node:
        self.count += count
        return build.elementwise("add", self._first, build.constant(self.count - count, build.INDEX))

    def new(self, shape: Shape, *sources: Node | None) -> Node:
        """New labels, with edges to some others."""
        size = math.prod(shape)
        labels = build.reshape(build.elementwise("add", build.iota(size), self._reserved(size)), shape)
        self._link(labels, *sources)
        return labels

    def _link(self, labels: Node, *sources: Node | None) -> None:
        for x in filter(None, sources):
            shape = build.common_shape(labels.shape, x.shape)
            a, b = (build.reshape(build.broadcast(y, shape), (math.prod(shape),)) for y in (labels, x))
            self._edges.append((a, b))

    def edges(self) -> list[Node]:
        """Where each starts, and where each ends."""
        pairs = self._edges or [(build.broadcast(_NOTHING, (1,)),) * 2]
        return [build.concatenate(ends, 0) for ends in zip(*pairs)]

    def _union(self, shape: Shape, *parts: Node | None) -> Node | None:
        distinct = list(dict.fromkeys(filter(None, parts)))
        if len(distinct) > 1:
            return self.new(shape, *distinct)
        return build.broadcast(distinct[0], shape) if distinct else None

    def _along(self, labels: Node | None, axes: Axes) -> Node | None:
        """One label for each line."""
        if labels is None:
            return None
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(labels.shape))
        return labels if shape == labels.shape else self.new(shape, labels)

    def _update(self, node: Node, inputs: Sequence[_Facts]) -> Node | None:
        """It makes labels only for the part that is written."""
        base, piece = _or_nothing(inputs[0].labels, node.shape), _or_nothing(inputs[-1].labels, node.inputs[-1].shape)
        adds = self._keeps or not node.primitive.moves or node.attributes.get("add")
        if not node.primitive.indexed:
            window = node.attributes["window"]
            return build.place(
                base, self.new(piece.shape, piece, build.slice_of(base, window)) if adds else piece, window
            )
        index, axis = inputs[1].value, node.attributes["axis"]
        if index is None:
            return self._union(node.shape, inputs[0].labels, self._along(inputs[-1].labels, (axis,)))
        if not adds:
            return build.put(base, index, piece, axis)
        old = build.gather(base, index, axis)
        result = build.put(base, index, new := self.new(piece.shape), axis)
        if piece.shape[axis] > 1:  # places may repeat, and then one label stays for all of them
            new = build.gather(result, build.marker("barrier", index, token=object()), axis)
        self._link(new, old, piece)
        return result

    def _product(self, node: Node, a: _Facts, b: _Facts) -> Node | None:
        rank, parts = len(node.shape), []
        for side, (moving, other) in enumerate(((a, b), (b, a))):
            axis = rank - 1 - side
            if moving.labels and (entries := _nonzeros(other.matrix)):
                parts.append(labels := self.new(node.shape))
                self._link(_picked(labels, entries[1 - side], axis), _picked(moving.labels, entries[side], axis))
            elif lines := self._along(moving.labels, (axis,)):
                parts.append(lines)
        return self._union(node.shape, *parts)

    def _single(self, node: Node, inputs: Sequence[_Facts]) -> Node | None:
        primitive, labels = node.primitive, [x.labels for x in inputs]
        every = [_or_nothing(x, y.shape) for x, y in zip(labels, node.inputs)]
        if primitive.update:
            return self._update(node, inputs)
        if primitive.indexed:
            if inputs[1].value is None:
                return self._union(node.shape, self._along(labels[0], (node.attributes["axis"],)))
            return Node(node.op, (every[0], inputs[1].value), node.shape, build.INDEX, node.attributes)
        if primitive.moves:
            return Node(node.op, tuple(every), node.shape, build.INDEX, node.attributes)
        if primitive.reduction:
            return self._along(labels[0], node.attributes["axes"])
        if primitive.product:
            return self._product(node, *inputs)
        if node.op == "where" and inputs[0].value:
            return build.elementwise("where", inputs[0].value, *every[1:])
        if primitive.elementwise:
            return self._union(node.shape, *labels)
        return self._mixed([(node.shape, node.dtype)], labels, ())[0]

    def _mixed(self, outputs: Sequence[Any], labels: Sequence[Node | None], batch: Shape) -> list[Node]:
        """Each element depends on all of the same item of a batch."""
        shared = self.new(batch)

        def spread(shape: Shape) -> Node:
            return build.broadcast(build.reshape(shared, batch + (1,) * (len(shape) - len(batch))), shape)

        for x in filter(None, labels):
            self._link(spread(x.shape), x)
        return [spread(shape) for shape, _ in outputs]

    def _routine(self, node: Node, labels: Sequence[Node | None]) -> Sequence[Node | None]:
        outputs, terms = node.attributes["outputs"], node.attributes.get("terms")
        if terms:  # a sparse product, whose values are a vector that meets every column
            is_sampled, result = len(outputs[0][0]) < len(node.inputs[1].shape), self.new(outputs[0][0])
            arrays = [result, labels[0]][:: -1 if is_sampled else 1]
            operands = zip(
                (arrays[0], arrays[1] and _column(arrays[1]), labels[1]), (terms.rows, terms.places, terms.columns)
            )
            picks = [x and _picked(x, index, -2) for x, index in operands]
            target: Any = picks.pop(is_sampled)
            self._link(target, *picks)
            return [result]
        if node.op == "cumulate":
            return [self._union(outputs[0][0], self._along(labels[0], (len(outputs[0][0]) - 2,)))]
        batches = {shape[:-2] for shape in (*(x.shape for x in labels if x), *(shape for shape, _ in outputs))}
        return self._mixed(outputs, labels, min(batches) if len(batches) == 1 and node.op != "host" else ())

    def _branch(self, node: Node, inputs: list[_Facts]) -> list[_Facts]:
        """Either side may run. Both write to the same buffers in turn, and so cost only what they write."""
        outputs = node.attributes["outputs"]
        with setting(self, _keeps=True):
            first, chained = self.results(node.attributes["if_true"], inputs[1:]), dict[int, int]()
            for j, x in enumerate(first):
                if x.labels and (update := updated_input(node, j)) and chained.setdefault(update[0], j) == j:
                    inputs[update[0]] = _Facts(build.reshape(x.labels, node.inputs[update[0]].shape))
            second = self.results(node.attributes["if_false"], inputs[1:])
        return [
            _Facts(self._union(shape, None if j in chained.values() else a.labels, b.labels))
            for j, ((shape, _), a, b) in enumerate(zip(outputs, first, second))
        ]

    def _while(self, node: Node, inputs: list[_Facts]) -> list[_Facts]:
        """Each carry has one set of labels for all the steps, whose edges go round in a circle."""
        body, count, _ = sections(node)
        carries = [_Facts(self.new(x.shape, y.labels)) for x, y in zip(node.inputs[:count], inputs)]
        for carry, result in zip(carries, self.results(body, [*carries, *inputs[count:]])):
            assert carry.labels
            self._link(carry.labels, result.labels)
        return carries

    def _scan(self, node: Node, inputs: list[_Facts]) -> list[_Facts]:
        """A scan of labels and of known values, which stacks the edges of each step."""
        (body, carries, rest), length = sections(node), node.attributes["length"]
        places = [(i, name) for i in range(rest) for name in ("labels", "value") if getattr(inputs[i], name)]
        while True:
            start, first = next_number(), build.parameter(_NOTHING)
            step, given = _Labelling(first, self._keeps), [*(_Facts() for _ in range(rest)), *inputs[rest:]]
            for i, name in places:
                setattr(
                    given[i],
                    name,
                    build.parameter(body.parameters[i] if name == "value" else first, body.parameters[i].shape),
                )
            results = step.results(body, given)
            lost = {(i, "value") for i in range(carries) if not results[i].value}
            gained = {(i, "labels") for i in range(carries) if results[i].labels}
            if (settled := sorted({*places, *gained} - lost)) == places:
                break
            places = settled

        def outer(facts: _Facts, i: int, name: str) -> Node:
            return _or_nothing(getattr(facts, name), node.inputs[i].shape)

        carried = [x for x in places if x[0] < carries]
        stacked = [
            (j, name) for j in range(carries, len(results)) for name in ("labels", "value") if getattr(results[j], name)
        ]
        roots = [build.elementwise("add", first, build.constant(step.count, build.INDEX))]
        roots += [
            *(outer(results[i], i, name) for i, name in carried),
            *(getattr(results[j], name) for j, name in stacked),
        ]
        parameters = [first, *(getattr(given[i], name) for i, name in places)]
        (closed,), others = enclosed(
            parameters, [([*roots, *step.edges()], ())], lambda x: x.number >= start and bool(x.inputs), {}
        )
        operands = [self._reserved(length * step.count), *(outer(inputs[i], i, name) for i, name in places), *others]
        _, *outputs, starts, ends = build.items(
            closed.scanned(operands, 1 + len(carried), len(places) - len(carried), length, node.attributes["reverse"])
        )
        self._link(starts, ends)
        found = [_Facts() for _ in results]
        for (j, name), y in zip(carried + stacked, outputs):
            setattr(found[j], name, y)
        return found

    def facts(self, node: Node, inputs: list[Any]) -> Any:
        """Those of a node, from those of its inputs. For a node with several values, a list."""
        primitive = node.primitive
        if node.op == "item":
            return inputs[0][node.attributes["index"]]
        if primitive.marker or node.op == "bundle":
            return inputs if primitive.several else inputs[0]
        if primitive.control:
            rule = {"scan": self._scan, "while": self._while, "cond": self._branch}.get(node.op)
            return rule(node, inputs) if rule else self.results(node.attributes["body"], inputs)
        labels = [x.labels for x in inputs]
        if primitive.several:
            return list(
                map(_Facts, self._routine(node, labels) if any(labels) else [None] * len(node.attributes["outputs"]))
            )
        if any(labels):
            return _Facts(self._single(node, inputs) if node.size else None)
        if all(x.value for x in inputs):
            return _Facts(value=node.with_inputs(tuple(x.value for x in inputs)))
        return _Facts(matrix=node.with_inputs((inputs[0].matrix,)) if primitive.view and inputs[0].matrix else None)

    def results(self, body: Body, inputs: Sequence[_Facts]) -> list[_Facts]:
        found: dict[Node, Any] = dict(zip(body.parameters, inputs, strict=True))
        for node in ancestors(body.results, lambda x: x not in found):
            found[node] = self.facts(node, [found[x] for x in node.inputs])
        return [found[x] for x in body.results]


def _given(node: Node) -> _Facts:
    """For a value that the point has no part in. Integers that are arguments are taken to stay as they are."""
    scope = current()
    if not (scope.trace.eager or is_fixed(node) or (node.dtype.kind in "iu" and not scope.parent)):
        return _Facts()
    if node.dtype.kind in "fc":  # a zero that is being differentiated is not sure to stay zero
        return _Facts(matrix=None if carries_gradient(node) else node)
    return _Facts(value=node)


def _evaluated(roots: Nodes, start: int) -> Sequence[np.ndarray]:
    """The nodes before `start` are the trace's own."""
    own = ancestors(roots, lambda x: x.number >= start)
    given = {x: _value(x) for x in dict.fromkeys(y for x in own for y in x.inputs) if x.number < start}
    given |= {x: x.attributes["source"].array for x in own if x.op == "captured"}
    if sum(x.primitive.cost(x) for x in own if x.primitive.control) > _LONG_LOOPS and (
        run := Evaluation.compiler(list(given), roots)
    ):
        return run(*given.values())
    plan = Plan(roots, given)
    return plan.run(*map(given.__getitem__, plan.inputs))


def pattern_of(result: Node | None, size: int, seed: Node, point: Node) -> Any:
    """A CSR array with a row for each element of a result, which is linear in `seed`. It holds for any `point`."""
    if result is None or not (size and seed.size):
        return sparse.csr_array((size, seed.size), dtype=bool)
    nodes, start = ancestors([result]), next_number()
    with setting(building, recorder=None), np.errstate(all="ignore"):
        labelling = _Labelling(build.constant(1, build.INDEX))
        found: dict[Node, Any] = {point: _Facts(), seed: _Facts(labelling.new(seed.shape))}
        for node in nodes:
            if node.op == "parameter":
                found.setdefault(node, _Facts())
            elif node not in found and any(x in found for x in node.inputs):
                found[node] = labelling.facts(node, [found.get(x) or _given(x) for x in node.inputs])
        labels = _or_nothing(found[result].labels if result in found else None, result.shape)
        roots, starts, ends = _evaluated([labels, *labelling.edges()], start)
    is_real = ends != 0
    graph = sparse.csr_array((is_real[is_real], (starts[is_real], ends[is_real])), (labelling.count + 1,) * 2)
    columns, row_starts = sparsity.reached(graph, seed.size, np.ravel(roots))
    return sparse.csr_array((np.ones(len(columns), bool), columns, row_starts), (size, seed.size)).sorted_indices()

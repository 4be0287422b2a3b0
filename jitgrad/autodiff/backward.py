"""The backward pass: visits the nodes between the sources and the results, last first, and applies their rules.

A gradient is a value and a mask. Outside its mask it is zero because nothing there was selected, and it stays zero
whatever it is multiplied by. Any other zero gets no such help: `0 * inf` is NaN, as the derivative is then unknown.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build, masks
from jitgrad.graph.body import Body, Nodes, substituted
from jitgrad.graph.buffers import summed
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node, Shape, ancestors, building, new_node
from jitgrad.graph.origin import BACKWARD, in_phase
from jitgrad.graph.pieces import direct_read
from jitgrad.graph.primitive import PRIMITIVES, Output, Primitive, Risk
from jitgrad.graph.primitives.complex import ON_CUTS
from jitgrad.graph.symbolic import has_symbols
from jitgrad.trace.array import Array, lift
from jitgrad.trace.scope import Scope, Trace, active, current, entered, now, replayed, setting

Parts = Sequence[Node | None]  # None stands for zeros


class Gradient(NamedTuple):
    value: Node
    mask: Mask = None
    zeroed: bool = True  # whether the value is zero outside the mask already, and not just anything

    @staticmethod
    def of(node: Node) -> "Gradient":
        """A rule or a seed gives its mask by having the form `where(mask, value, 0)`."""
        value, mask = masks.selection(node) if node.size else (node, None)
        return Gradient(value, mask, mask is None or node.op == "masked")

    def plain(self) -> Node:
        return self.value if self.zeroed else masks.applied(self.mask, self.value)

    def with_mask(self) -> Node:
        """The form that `of` reads."""
        return build.marker("masked", self.value, self.mask) if self.mask and self.zeroed else self.plain()


class _Totals:
    """The sum of the gradients so far, by node; or by node and index, for one value of several.

    Their masks are joined only at the end, which for many small windows is far cheaper.
    """

    def __init__(self) -> None:
        self._sums: dict[Hashable, Gradient] = {}
        self._masks: dict[Hashable, list[Mask]] = {}

    def add(self, key: Hashable, b: Gradient) -> None:
        if (a := self._sums.get(key)) is None:
            self._sums[key] = b
        elif a.mask is b.mask and key not in self._masks:
            self._sums[key] = Gradient(summed(a.value, b.value), a.mask, a.zeroed and b.zeroed)
        else:
            self._sums[key] = Gradient(summed(a.plain(), b.plain()))
            self._masks.setdefault(key, [a.mask]).append(b.mask)

    def pop(self, key: Hashable) -> Gradient | None:
        total = self._sums.pop(key, None)
        if total is None or not (total.mask or key in self._masks):
            return total
        return Gradient(total.value, masks.union(self._masks.pop(key, [total.mask])), total.zeroed)


def is_differentiable(node: Node) -> bool:
    primitive = node.primitive
    if node.dtype.kind not in "fc" and not primitive.several:
        return False
    return bool(primitive.derivative or primitive.transpose) or node.op == "item"


def _detours(results: Nodes, sources: Nodes) -> set[Node]:
    """The stable rewrites that went around a source. There the gradient follows the formula as it was written."""
    inner = {x for x in sources if x.inputs and x.op not in ("identity", "transient")}
    if not inner:
        return inner
    direct, seen, pending, found = set[Node](), set[Node](), [(x, True) for x in results], set[Node]()
    for node, is_direct in pending:
        if node not in (direct if is_direct else seen):
            (direct if is_direct else seen).add(node)
            pending += [(x, is_direct and node.op != "bundle") for x in node.inputs]
            pending += [(x, False) for body in node.attributes.values() if isinstance(body, Body) for x in body.results]
            if node.op == "rewritten" and not inner.isdisjoint(node.attributes["around"]):
                found.add(node)
                pending.append((node.attributes["written"], is_direct))
    for node in found:
        if node not in direct or node.inputs[0] is not node.attributes["stable"]:  # a copy has other nodes under it
            message = "a stable rewrite inside a loop, a vmap or a checkpoint went around a source"
            advice = "write p = tape.watch(p) before it is used, or take it as the argument of jg.grad"
            raise error(TraceError, f"{message}: {advice}\n  made at {node.line}")
    return found


def _paths(results: Nodes, risks: dict[Node, Risk], oldest: int) -> dict[Node, tuple[Node, ...]]:
    """The nodes that a source can move, in order, with their operands. Each gains the greatest Risk behind it."""
    detours, oldest = _detours(results, list(risks)), max(oldest, min(x.number for x in risks))
    operands: dict[Node, tuple[Node, ...]] = {}
    pending = list(results)
    for node in pending:
        if node not in operands and node.number >= oldest and is_differentiable(node):
            operands[node] = (node.attributes["written"],) if node in detours else node.primitive.operands(node)
            pending += operands[node]
    steps = {}
    for node in sorted(operands, key=attrgetter("number")):
        if behind := [risks[x] for x in operands[node] if x in risks]:
            risks[node], steps[node] = (
                max(node.primitive.risk(node), risks.get(node, Risk.NONE), *behind),
                operands[node],
            )
    return steps


def _given(primitive: Primitive, nodes: Iterable[Node]) -> list[Array]:
    """Results or inputs, as a rule takes them."""
    return list(map(Array, map(build.conjugate, nodes) if primitive.holomorphic else nodes))


class _Template(NamedTuple):
    """An elementwise rule, traced once for all the nodes of the same shapes and dtypes."""

    parameters: Nodes
    literals: dict[Node, Node]  # which every copy shares
    nodes: Nodes
    parts: Sequence[Gradient | None]

    def resized(self, old: Shape, new: Shape) -> "_Template | None":
        found: dict[Any, Any] = {None: None}
        for x in (*self.parameters, *self.literals, *self.nodes):
            is_whole, attributes = x.shape == old, {"shape": new} if x.op == "broadcast" else x.attributes
            if is_whole and (x.primitive.elementwise or x.primitive.marker or x.op in ("parameter", "broadcast")):
                found[x] = new_node(x.op, tuple([found[y] for y in x.inputs]), new, x.dtype, attributes, None)
            elif x.size == 1 and all(found[y] is y for y in x.inputs):
                found[x] = x
            else:
                return None
        parameters, literals, nodes = ([found[x] for x in each] for each in self[:3])
        parts = [x and Gradient(found[x.value], found[x.mask], x.zeroed) for x in self.parts]
        return _Template(parameters, {x: x for x in literals}, nodes, parts)


@functools.lru_cache(maxsize=4096)
def _template(
    op: str, options: tuple[tuple[str, Hashable], ...], outputs: tuple[Output, ...], wanted: Sequence[Risk]
) -> _Template:
    """Tracing a rule is slow, so one that is elementwise throughout is traced for a short array, and then resized."""
    shape = outputs[0][0]
    if not has_symbols(shape) and max(shape, default=0) > 2 and all(x == shape for x, _ in outputs):
        short = tuple([min(length, 2) for length in shape])
        rule = _template(op, options, tuple([(short, dtype) for _, dtype in outputs]), wanted)
        if resized := rule.resized(short, shape):
            return resized
    primitive = PRIMITIVES[op]
    derivative = (outputs[0][1].kind == "c" and ON_CUTS.get(op)) or primitive.derivative
    assert derivative
    with entered(Scope(Trace())), setting(building, recorder=None):
        parameters = [Node("parameter", (), *output) for output in (outputs[0], *outputs)]
        arrays = Array(parameters[0]), *_given(primitive, parameters[1:])
        results = zip(derivative(*arrays, **dict(options)), wanted, strict=True)
        values = [None if not needed else y() if callable(y) else y for y, needed in results]
        parts = [None if y is None else Gradient.of(lift(y, x.dtype)) for y, x in zip(values, parameters[2:])]
    nodes = ancestors(
        [x for part in parts if part for x in (part.value, part.mask) if x], lambda x: x.op != "parameter"
    )
    literals = {x: x for x in nodes if build.viewed(x).primitive.generated}
    return _Template(parameters, literals, [x for x in nodes if x not in literals], parts)


def _elementwise_step(node: Node, dy: Gradient, operands: Nodes, risks: Sequence[Risk]) -> list[Gradient | None]:
    """What lies outside the mask is never looked at, so it need not be zeroed on the way."""
    options = tuple(node.attributes.items()) if node.attributes else ()
    rule = _template(node.op, options, build.outputs_like((node, *operands)), risks)
    found = substituted(rule.nodes, rule.literals | dict(zip(rule.parameters, (dy.value, node, *operands))))
    parts: list[Gradient | None] = []
    for part, mask in zip(rule.parts, node.primitive.mask(node, dy.mask, risks)):
        if part is None or (part.value is rule.parameters[0] and not part.mask):
            parts.append(part and dy)
        else:
            mask = masks.both(mask, masks.compact(found[part.mask])) if part.mask else mask
            parts.append(Gradient(found[part.value], mask, mask is None))
    return parts


def _screened(x: Node, mask: Mask) -> Node:
    """Dropped data may hold NaN, which must not reach the other side of a product. A Variable is not data."""
    if mask is None or build.underlying(x).op == "variable":
        return x
    return build.marker("screened", kept := masks.applied(mask, x), mask, x, kept)


def _step(node: Node, dy: Gradient, operands: Nodes, risks: Sequence[Risk]) -> Sequence[Gradient | None]:
    primitive = node.primitive
    if primitive.elementwise or primitive.pointwise:
        return _elementwise_step(node, dy, operands, risks)
    selected: Sequence[Mask] = [None] * len(operands)
    if max(risks) > Risk.LINEAR or (dy.mask and primitive.risk(node) > Risk.LINEAR):
        start = now()
        pairs = zip(operands, primitive.mask(node, dy.mask, risks))
        selected = [masks.folded(mask, start) if x.size else None for x, mask in pairs]
    if primitive.transpose:
        if primitive.product and any(selected):
            node = node.with_inputs(tuple(map(_screened, operands, selected)))
        return [part and Gradient(part, mask) for part, mask in zip(primitive.transpose(node, dy.plain()), selected)]
    assert primitive.derivative
    parts = primitive.derivative(Array(dy.plain()), *_given(primitive, (node, *operands)), **node.attributes)
    found = [
        None if part is None else Gradient.of(lift(part, x.dtype)) for part, x in zip(parts, operands, strict=True)
    ]
    joint = [part and masks.both(mask, part.mask) for part, mask in zip(found, selected)]
    return [part and Gradient(part.value, mask, mask is None) for part, mask in zip(found, joint)]


def _step_of_several(
    node: Node, dys: Sequence[Gradient | None], operands: Nodes, risks: Sequence[Risk], totals: _Totals
) -> list[Gradient | None]:
    primitive = node.primitive
    assert primitive.derivative
    seeds = [dy and Array(dy.plain() if primitive.routine else dy.with_mask()) for dy in dys]
    options = {name: value for name, value in node.attributes.items() if name != "outputs"}
    taken = {i: total for i in primitive.absorbed(node) if risks[i] and (total := totals.pop(operands[i]))}
    if taken:
        options["totals"] = {i: total.with_mask() for i, total in taken.items()}
    parts = primitive.derivative(
        seeds, _given(primitive, build.items(node)), *_given(primitive, operands), wanted=risks, **options
    )
    pairs = enumerate(zip(parts, operands, strict=True))
    return [taken.get(i) if part is None else Gradient.of(lift(part, x.dtype)) for i, (part, x) in pairs]


def _past_assembly(read: Node, dy: Gradient, risks: dict[Node, Risk]) -> tuple[Node, Gradient | None]:
    """The piece that a `direct_read` takes, and its gradient."""
    if read.size == 1:
        dy = Gradient(build.reshape(dy.value, read.shape), dy.mask and build.reshape(dy.mask, read.shape), dy.zeroed)
    if read in risks or read.op != "slice" or read.inputs[0] not in risks:
        return read, dy
    return read.inputs[0], _step(read, dy, read.inputs, [risks[read.inputs[0]]])[0]


def _backward(results: Nodes, seeds: Nodes, sources: Nodes, given: Sequence[Risk], oldest: int) -> Parts:
    risks = dict(zip(sources, given))
    steps = _paths(results, risks, oldest)
    totals, wanted, reached, none = _Totals(), {*sources}, dict[Node, Gradient](), Risk.NONE
    for result, seed in zip(results, seeds):
        totals.add(result, Gradient.of(seed))
    # A gradient may go around the arrays that an element has passed through, unless one of those is a source.
    may_skip, has_skipped = not any(x.primitive.moves or x.number < oldest for x in sources), False
    has_phases = active.nans or not current().trace.eager  # which only listings and the search for NaN show
    # An override belongs to the forward ops that ran under it.
    with (
        setting(active, overrides=None, as_written=True),
        setting(building, line=building.line),
        np.errstate(all="ignore"),
    ):
        for node, operands in reversed(steps.items()):
            building.line = (in_phase(BACKWARD, node.line, node.op) if has_phases else node.line) or building.line
            behind = tuple([risks.get(x, none) for x in operands])
            parts: Sequence[Gradient | None] = ()
            if node.primitive.several:
                dys = [totals.pop((node, i)) for i in range(len(node.attributes["outputs"]))]
                parts = _step_of_several(node, dys, operands, behind, totals) if any(dys) else ()
            elif dy := totals.pop(node):
                if node in wanted:
                    reached[node] = dy
                if node.op == "item":
                    totals.add((operands[0], node.attributes["index"]), dy)
                elif node.op == "slice" and may_skip and (read := direct_read(node)):
                    piece, part = _past_assembly(read, dy, risks)
                    operands, parts, behind, has_skipped = (piece,), [part], (risks.get(piece, none),), True
                else:
                    parts = _step(node, dy, operands, behind)
            for x, part, risk in zip(operands, parts, behind):
                if part and risk:
                    totals.add(x, part)
        reached |= {x: dy for x in wanted.difference(reached) if (dy := totals.pop(x))}
        if has_skipped:  # a source whose elements were never read is still joined to the results
            joined = wanted.difference(reached).intersection(x for operands in steps.values() for x in operands)
            reached |= {x: Gradient(build.zeros(x), masks.uniform(False, len(x.shape))) for x in joined}
        return [
            (dy := reached.get(x)) and (dy.with_mask() if risk > Risk.LINEAR else dy.plain())
            for x, risk in zip(sources, given)
        ]


def pullback(results: Parts, seeds: Parts, sources: Nodes, risks: Sequence[Risk] = (), oldest: int = 0) -> Parts:
    """The gradient of the total of `sum(result * seed)` for each source, or None where no path joins them.

    A source with `risks` behind it gets its gradient with the mask. Nodes numbered below `oldest` count as constants.
    """
    pairs = [(y, seed) for y, seed in zip(results, seeds, strict=True) if y and seed and y.dtype.kind in "fc"]
    if not (pairs and sources):
        return [None] * len(sources)
    current().trace.repeats_callbacks = True
    risks = [max(risk, Risk.LINEAR) for risk in risks] or [Risk.LINEAR] * len(sources)
    return replayed(_backward, *zip(*pairs), sources, risks, oldest)

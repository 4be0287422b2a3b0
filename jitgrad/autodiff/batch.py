"""Rewrites a graph for one example into the graph for a batch, by each primitive's batching rule.

A value that differs between examples gains a first axis. One that does not is computed once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import Gradient, pullback
from jitgrad.errors import TraceError, error
from jitgrad.graph import build, masks
from jitgrad.graph.body import Body, Nodes, substituted
from jitgrad.graph.node import Node, ancestors, building
from jitgrad.graph.primitive import Batched, Risk, Rule, spread
from jitgrad.graph.primitives.markers import over_batch
from jitgrad.graph.sizes import Size
from jitgrad.trace import bodies, stream
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.scope import replayed, setting

Values = Sequence[Batched]

_FEWEST_SHARED = 2048  # multiplications, below which a product fuses with its neighbours and a branch costs more


def _rule_of_call(op: str, options: Any, dys: Any, ys: Any, *operands: Array, wanted: Sequence[Risk]) -> Any:
    sources = [x.node for x in operands]
    call = Node(op, (ys[0].node, *sources), ys[0].shape, ys[0].dtype, options)
    moving = {x: risk for x, risk in zip(sources, wanted) if risk}
    parts = dict(zip(moving, pullback([call], [dys[0].node], list(moving), list(moving.values()))))
    return [(part := parts.get(x)) and Array(part) for x in sources]


def _batched_rule(
    rule: Rule, size: Size, flags: Sequence[bool], dys: Any, ys: Any, *arrays: Array, wanted: Sequence[Risk]
) -> list[Array | None]:
    """Masks go in and come out as values of their own, so that each example keeps what it has not selected out."""
    seeds, count = {j: Gradient.of(dy.node) for j, dy in enumerate(dys) if dy is not None}, len(ys)
    varying = {j: x.mask for j, x in seeds.items() if x.mask and x.mask.shape[0] != 1}
    # A mask that the examples share is read from outside, and so stays static if it is.
    shared = {j: x.mask and build.reshape(x.mask, x.mask.shape[1:]) for j, x in seeds.items() if j not in varying}
    parts: dict[int, Gradient] = {}

    def one(nodes: Nodes) -> Nodes:
        given, rest = list(map(Array, nodes[: count + len(arrays)])), iter(nodes[count + len(arrays) :])
        selected = shared | {j: next(rest) for j in varying}
        own = {j: Array(Gradient(next(rest), selected[j]).with_mask()) for j in seeds}
        returned = rule(list(map(own.get, range(count))), given[:count], *given[count:], wanted=wanted)
        for i, part in enumerate(returned):
            if wanted[i] and part is not None:
                parts[i] = Gradient.of(lift(part, arrays[i].dtype))
        return [y for x in parts.values() for y in (x.plain(), x.mask) if y]

    values = [Batched(x.node, flag) for x, flag in zip([*ys, *arrays], [*[True] * count, *flags])]
    values += map(Batched, [*varying.values(), *(x.plain() for x in seeds.values())])
    results, found = iter(mapped(one, values, size)), dict[int, Array]()
    for i, part in parts.items():
        value = Array(spread(next(results), size))
        mask = part.mask and spread(next(results), size)
        if not flags[i]:
            value, mask = value.sum(0), mask and lift(Array(mask).any(0))
        found[i] = Array(Gradient(value.node, mask and masks.compact(mask)).with_mask())
    return list(map(found.get, range(len(arrays))))


def _with_batched_rule(node: Node, size: Size, inputs: Values) -> Values:
    """For a call or a bundle: its results, with the batched form of its gradient rule."""
    count = len(node.inputs) - len(node.primitive.operands(node))
    rule = node.attributes["rule"] if node.primitive.several else partial(_rule_of_call, node.op, node.attributes)
    rule = partial(_batched_rule, rule, size, [x.varies for x in inputs[count:]])
    results = [spread(x, size) for x in inputs[:count]]
    return list(map(Batched, build.items(build.bundle(results, *(x.node for x in inputs[count:]), rule=rule))))


def _shared_product(node: Node, size: Size, found: dict[Node, Any]) -> Node | None:
    """A product with a matrix that differs between examples only by its mask, as each row of a Jacobian has.

    If the matrix is finite the mask changes nothing, and one product serves the whole batch.
    """
    for side, x in enumerate(node.inputs):
        if (marker := build.viewed(x)).op == "screened" and size * marker.size >= _FEWEST_SHARED:
            given = *marker.inputs[1:3], node.inputs[1 - side]
            if found[given[0]].varies and not found[given[1]].varies:
                break
    else:
        return None
    mask, matrix, other = parameters = list(map(build.parameter, given))

    def product(operand: Node) -> Nodes:
        views = ancestors([x], lambda y: y.primitive.view)
        inputs = substituted(views, {marker: operand})[x], other
        body = Body(parameters, [node.with_inputs(inputs[::-1] if side else inputs)])
        return [spread(batched(body, [found[y] for y in given], size)[0], size)]

    finite = lift(np.isfinite(Array(found[given[1]].node)).all())
    return bodies.cond(finite, lambda: product(matrix), lambda: product(masks.applied(mask, matrix)))[0]


def batched(body: Body, inputs: Values, size: Size, checked: Node | None = None) -> list[Batched]:
    """The body's results for a batch. Its checks join the scope, for the examples that are `checked` or else all."""
    found: dict[Node, Any] = dict(zip(body.parameters, inputs, strict=True))
    checks = {*body.checks}
    with setting(building, line=building.line):
        for node in (x for x in body.nodes if x.op != "parameter"):
            building.line, operands = node.line or building.line, [found[x] for x in node.inputs]
            if node.op == "item":
                found[node] = operands[0][node.attributes["index"]]
                continue
            if checked and node.op == "check":
                operands[0] = Batched(build.elementwise("bitwise_and", spread(operands[0], size), checked))
            if varies := any(x.varies for x in operands):
                shared = _shared_product(node, size, found) if node.primitive.product else None
                result = shared or node.primitive.batch(node, size, operands)
                result = _with_batched_rule(node, size, operands) if result is None else result
            else:
                result = Node(node.op, tuple(x.node for x in operands), node.shape, node.dtype, node.attributes)
            if isinstance(result, Node):
                if node in checks:
                    require(result)
                result = [Batched(y, varies) for y in (build.items(result) if result.primitive.several else [result])]
            found[node] = result if node.primitive.several else result[0]
    return [found[y] for y in body.results]


def _mapped(shape: bodies.Outline, inputs: Values, size: Size) -> list[Batched]:
    (body,), others = shape.closed()
    return batched(body, [*inputs, *(Batched(x, False) for x in others)], size)


def mapped(function: Callable[[Nodes], Nodes], inputs: Values, size: Size) -> list[Batched]:
    """Traces `function` for one example, and gives its results for the batch."""
    parameters = [build.parameter(x.node, x.node.shape[1:] if x.varies else None) for x in inputs]
    trace = bodies.traced(lambda: function(parameters))
    shape = bodies.outline(parameters, {}, (trace, [*trace.results, *trace.writes.values()]))
    results = replayed(_mapped, shape, inputs, size)
    written = results[len(trace.results) :]
    log = trace.scope.trace.callbacks
    for i, (variable, node) in enumerate(trace.writes.items()):
        counts = variable is stream.COUNTER or (log and variable is log.count)
        if written[i].varies and counts:  # it goes on from the example that counted the most
            written[i] = Batched(build.elementwise("maximum", over_batch("max", written[i].node), lift(variable)))
        elif written[i].varies:
            advice = "return the values, and assign their mean outside"
            raise error(TraceError, f"under vmap a Variable would get a value for each example: {advice}", node.line)
    bodies.assign(trace.writes, [x.node for x in written])
    return results[: len(trace.results)]

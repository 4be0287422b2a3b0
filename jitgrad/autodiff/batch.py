"""Rewrites a graph for one example into the graph for a batch, by each primitive's batching rule.

A value that differs between examples gains a first axis. One that does not is computed once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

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


def _single(primitive: Any, options: Any, dys: Any, ys: Any, *operands: Array, wanted: Sequence[Risk]) -> Any:
    given = [ys[0], *operands]
    return primitive.derivative(dys[0], *(map(np.conj, given) if primitive.holomorphic else given), **options)


def _batched_rule(
    rule: Rule, size: Size, flags: Sequence[bool], dys: Any, ys: Any, *arrays: Array, wanted: Sequence[Risk]
) -> list[Array | None]:
    seeded, count = [j for j, dy in enumerate(dys) if dy is not None], len(ys)
    reached: list[int] = []

    def one(nodes: Nodes) -> Nodes:
        given = [Array(x) for x in nodes]
        seeds, inputs = dict(zip(seeded, given[count + len(arrays) :])), given[count : count + len(arrays)]
        parts = rule(list(map(seeds.get, range(count))), given[:count], *inputs, wanted=wanted)
        reached.extend(i for i, part in enumerate(parts) if wanted[i] and part is not None)
        return [lift(parts[i], inputs[i].dtype) for i in reached]

    values = [Batched(x.node, flag) for x, flag in zip([*ys, *arrays], [*[True] * count, *flags])]
    parts = [Array(spread(x, size)) for x in mapped(one, values + [Batched(dys[j].node) for j in seeded], size)]
    found = {i: part if flags[i] else part.sum(0) for i, part in zip(reached, parts)}
    return list(map(found.get, range(len(arrays))))


def _with_batched_rule(node: Node, size: Size, inputs: Values) -> Values:
    """For a call or a bundle: its results, with the batched form of its gradient rule."""
    count = len(node.inputs) - len(node.primitive.operands(node))
    rule = node.attributes["rule"] if node.primitive.several else partial(_single, node.primitive, node.attributes)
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

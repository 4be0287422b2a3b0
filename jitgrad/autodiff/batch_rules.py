"""Rewrites a graph for one example into the graph for a batch, with a rule for each primitive.

A value that differs between examples gains a first axis. One that does not is computed once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.autodiff.rules import ELEMENTWISE_RULES, RULES
from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.body import Body, parameter
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS
from jitgrad.graph.node import Node
from jitgrad.trace import bodies, stream
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.bodies import Nodes
from jitgrad.trace.scope import current


class Value(NamedTuple):
    node: Node
    batched: bool = True

    def spread(self, size: int) -> Node:
        """The node with a batch axis, whether it needs one or not."""
        return self.node if self.batched else build.broadcast(self.node, (size, *self.node.shape))


Values = Sequence[Value]


def moved(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(len(x.shape)) if axis != source]
    return build.transpose(x, (*axes[:destination], source, *axes[destination:]))


def _aligned(x: Node, rank: int) -> Node:
    """Axes of length one after the batch axis, so that `x` broadcasts against a batch of that rank."""
    return build.reshape(x, (x.shape[0], *[1] * (rank - len(x.shape)), *x.shape[1:]))


def _joined(x: Node, axis: int) -> Node:
    size, *shape = x.shape
    return build.reshape(moved(x, 0, axis), (*shape[:axis], size * shape[axis], *shape[axis + 1 :]))


def _folded(x: Node, axis: int, apply: Callable[[Node], Node]) -> Node:
    """Applies an op that treats the places along `axis` separately, with the batch joined to that axis."""
    size, *shape = x.shape
    y = apply(_joined(x, axis))
    return moved(build.reshape(y, (*y.shape[:axis], size, shape[axis], *y.shape[axis + 1 :])), axis, 0)


def _swapped(x: Node) -> Node:
    return moved(x, len(x.shape) - 1, len(x.shape) - 2)


def _matmul(node: Node, size: int, a: Value, b: Value) -> Node:
    rows = len(node.shape) - 2
    if not b.batched:
        return _folded(a.node, rows, lambda x: build.matmul(x, b.node))
    if not a.batched:
        return _swapped(_folded(_swapped(b.node), rows, lambda x: build.matmul(x, _swapped(a.node))))
    if a.node.shape[-1] == 1:  # outer and inner products fuse with their neighbours
        return build.elementwise("multiply", a.node, b.node)
    if node.shape[-2:] == (1, 1):
        return build.reduce("sum", build.elementwise("multiply", a.node, _swapped(b.node)), (rows + 2,))
    return build.matmul(a.node, b.node)


def _gather(node: Node, size: int, x: Value, index: Value) -> Node:
    axis = node.attributes["axis"]
    if not x.batched:
        return _folded(index.node, axis, lambda places: build.gather(x.node, places, axis))
    return build.gather(x.node, index.spread(size), axis + 1)


def _check(node: Node, size: int, failed: Value, value: Value) -> Node:
    """Fails if any example does, and reports the value of one that does."""
    lowest = build.constant(np.iinfo(build.INDEX).min, build.INDEX)
    values = build.elementwise("where", failed.spread(size), value.node, lowest)
    return build.check(_any(failed.spread(size)), _scalar("max", values), node.attributes["failure"])


def _scalar(reduction: str, x: Node) -> Node:
    return build.reshape(build.reduce(reduction, x, (0,)), ())


def _any(flags: Node) -> Node:
    return _scalar("max", flags)


# How each attribute of a primitive changes when its inputs and its result gain a first axis.
_ATTRIBUTES: dict[str, Callable[[Any, int], Any]] = {
    "shape": lambda shape, size: (size, *shape),
    "window": lambda window, size: (range(size), *window),
    "axis": lambda axis, size: axis + 1,
    "axes": lambda axes, size: tuple(axis + 1 for axis in axes),
    "outputs": lambda outputs, size: tuple(((size, *shape), dtype) for shape, dtype in outputs),
}


def _widened(node: Node, size: int, *inputs: Value) -> Node:
    """The same primitive, over one more axis."""
    attributes = {name: _ATTRIBUTES[name](x, size) if name in _ATTRIBUTES else x for name, x in node.attributes.items()}
    shape = () if node.op in build.SEVERAL else (size, *node.shape)
    return Node(node.op, tuple(x.spread(size) for x in inputs), shape, node.dtype, attributes, node.line)


def _call(node: Node, size: int, *inputs: Value) -> Node:
    name, options = node.attributes["name"], node.attributes["options"]
    if name not in RULES:
        return build.marker("stop_gradient", inputs[0].spread(size))
    if name in ELEMENTWISE_RULES and not options and all(x.shape == node.shape for x in node.inputs):
        return _widened(node, size, *inputs)
    if name == "lu_solve" and size and not inputs[1].batched:  # the shared matrix's gradient is then one product
        y, a, b, factors, order = (x.node for x in inputs)
        axis = len(node.shape) - 1
        operands = a, _joined(b, axis), factors, order
        return _folded(y, axis, lambda x: build.marker("call", x, *operands, **node.attributes))

    def rule(dys: Any, ys: Any, *operands: Array, wanted: Sequence[bool]) -> Any:
        return RULES[name](dys[0], ys[0], *operands, **options)

    return _marked(rule, size, inputs[:1], inputs[1:])[0].node


def _marked(rule: Callable[..., Any], size: int, results: Values, operands: Values, **attributes: Any) -> Values:
    """A marker whose gradient rule is the batched form of `rule`."""
    count, flags = len(results), [x.batched for x in operands]

    def batched_rule(dys: Any, ys: Any, *arrays: Array, wanted: Sequence[bool]) -> tuple[Array | None, ...]:
        seeded = [j for j, dy in enumerate(dys) if dy is not None]
        reached: list[int] = []

        def one(nodes: Nodes) -> Nodes:
            given = [Array(x) for x in nodes]
            seeds = dict(zip(seeded, given[count + len(arrays) :]))
            inputs = given[count : count + len(arrays)]
            parts = rule(list(map(seeds.get, range(count))), given[:count], *inputs, wanted=wanted)
            reached.extend(i for i, part in enumerate(parts) if wanted[i] and part is not None)
            return [lift(parts[i], inputs[i].dtype) for i in reached]

        values = [Value(x.node, flag) for x, flag in zip([*ys, *arrays], [True] * count + flags)]
        parts = [Array(x.spread(size)) for x in mapped(one, values + [Value(dys[j].node) for j in seeded], size)]
        found = {i: part if flags[i] else part.sum(0) for i, part in zip(reached, parts)}
        return tuple(map(found.get, range(len(arrays))))

    attributes["rule"] = batched_rule
    node = build.bundle([x.spread(size) for x in results], *(x.node for x in operands), **attributes)
    return list(map(Value, build.items(node)))


def _bundle(node: Node, size: int, *inputs: Value) -> Values:
    attributes = dict(node.attributes)
    count = len(attributes.pop("outputs"))
    return _marked(attributes.pop("rule"), size, inputs[:count], inputs[count:], **attributes)


def _values(nodes: Nodes, flags: Sequence[bool]) -> list[Value]:
    return list(map(Value, nodes, flags))


def _nodes(values: Values, flags: Sequence[bool], size: int) -> list[Node]:
    return [x.spread(size) if flag else x.node for x, flag in zip(values, flags)]


def _varying(body: Body, flags: Sequence[bool], carries: int = 0) -> list[bool]:
    """Which results differ between examples, after any number of steps. A nested loop counts as a whole."""
    found = {x for x, flag in zip(body.parameters, flags) if flag}
    while True:
        for node in body.nodes:
            if any(x in found for x in node.inputs):
                found.add(node)
        fed = {x for x, y in zip(body.parameters[:carries], body.results) if y in found}
        if fed <= found:
            return [x in found for x in (*body.parameters[:carries], *body.results[carries:])]
        found |= fed


def _scan(node: Node, size: int, *inputs: Value) -> Values:
    body, carries, slices, length, reverse = map(node.attributes.__getitem__, _SCAN_ATTRIBUTES)
    sliced, others = inputs[carries : carries + slices], inputs[carries + slices :]
    flags = _varying(body, [x.batched for x in inputs], carries)

    def step(carry: Nodes, xs: Nodes) -> Nodes:
        given = [*_values(carry, flags), *_values(xs, [x.batched for x in sliced]), *others]
        return _nodes(applied(body, given, size), flags, size)

    xs = [moved(x.node, 0, 1) if x.batched else x.node for x in sliced]
    # The body already stacks the carries that its gradient needs.
    outputs = _values(bodies.scan(step, _nodes(inputs[:carries], flags, size), xs, length, reverse, kept=0), flags)
    return outputs[:carries] + [Value(moved(y.node, 0, 1)) if y.batched else y for y in outputs[carries:]]


_SCAN_ATTRIBUTES = "body", "carries", "slices", "length", "reverse"


def _chosen(flags: Node, a: Node, b: Node) -> Node:
    return build.elementwise("where", _aligned(flags, len(a.shape)), a, b)


def _only(active: Node, body: Body, inputs: Values, size: int) -> list[Node]:
    """Applies a body for some examples, at least one.

    The others stand in with the inputs of the first of those, so they cannot fail a check, loop for ever, or put NaN
    into a gradient.
    """
    first = build.reduce("min", _chosen(active, build.iota(size), build.constant(size, build.INDEX)), (0,))

    def safe(x: Node) -> Value:
        index = build.broadcast(_aligned(first, len(x.shape)), (1, *x.shape[1:]))
        return Value(_chosen(active, x, build.gather(build.marker("stop_gradient", x), index, 0)))

    return [y.spread(size) for y in applied(body, [safe(x.node) if x.batched else x for x in inputs], size)]


def _cond(node: Node, size: int, condition: Value, *inputs: Value) -> Values:
    if_true, if_false = node.attributes["if_true"], node.attributes["if_false"]
    if not condition.batched:
        given = [x.batched for x in inputs]
        flags = [a or b for a, b in zip(_varying(if_true, given), _varying(if_false, given))]
        branches = [lambda body=body: _nodes(applied(body, inputs, size), flags, size) for body in (if_true, if_false)]
        return _values(bodies.cond(condition.node, *branches), flags)
    unused = [Value(build.zeros(y), False).spread(size) for y in if_true.results]
    if not size:
        return list(map(Value, unused))

    def side(active: Node, body: Body) -> Nodes:
        return bodies.cond(_any(active), lambda: _only(active, body, inputs, size), lambda: unused)

    sides = side(condition.node, if_true), side(build.elementwise("invert", condition.node), if_false)
    return [Value(_chosen(condition.node, a, b)) for a, b in zip(*sides)]


def _while(node: Node, size: int, *inputs: Value) -> Values:
    test, body = node.attributes["test"], node.attributes["body"]
    carries = len(body.results)
    others = inputs[carries:]
    flags = _varying(body, [x.batched for x in inputs], carries)
    (ragged,) = _varying(test, flags + [x.batched for x in others])
    flags = [flag or ragged for flag in flags]
    init = _nodes(inputs[:carries], flags, size)

    def holds(carry: Nodes) -> Node:
        return _nodes(applied(test, [*_values(carry, flags), *others], size), [ragged], size)[0]

    def together(carry: Nodes) -> Nodes:
        return _nodes(applied(body, [*_values(carry, flags), *others], size), flags, size)

    def apart(state: Nodes) -> Nodes:
        """An example that has finished keeps its carry while the others go on."""
        active, *carry = state
        results = _only(active, body, [*_values(carry, flags), *others], size)
        carry = [_chosen(active, y, x) for y, x in zip(results, carry)]
        return [holds(carry), *carry]

    if not ragged:
        return _values(bodies.while_loop(holds, together, init), flags)
    return _values(
        bodies.while_loop(lambda state: _any(state[0]), apart, [holds(init), *init])[1:] if size else init, flags
    )


def _routine(node: Node, size: int, *inputs: Value) -> Values:
    """A routine takes no empty array. A shared triangle solves for all the examples at once, so it is not copied."""
    if node.attributes["name"] == "triangular_solve" and size and not inputs[0].batched:
        a, b = (x.node for x in inputs)
        right = dict(node.attributes["options"])["right"]

        def solved(sides: Node) -> Node:
            attributes = {**node.attributes, "outputs": ((sides.shape, sides.dtype),)}
            return build.items(Node(node.op, (a, sides), (), node.dtype, attributes, node.line))[0]

        return [Value(_folded(b, len(a.shape) - (2 if right else 1), solved))]
    return [Value(y if size else build.zeros(y)) for y in build.items(_widened(node, size, *inputs))]


_WIDENED = {*ELEMENTWISE, *REDUCTIONS, "identity", "stop_gradient", "barrier", "reshape", "slice", "place"}

BATCH_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_WIDENED | {"concatenate", "scatter", "slide"}, _widened),
    "broadcast": lambda node, size, x: build.broadcast(_aligned(x.node, len(node.shape) + 1), (size, *node.shape)),
    "transpose": lambda node, size, x: build.transpose(x.node, (0, *(axis + 1 for axis in node.attributes["axes"]))),
    "routine": _routine,
    "matmul": _matmul,
    "gather": _gather,
    "check": _check,
    "call": _call,
    "bundle": _bundle,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}


def applied(body: Body, inputs: Values, size: int) -> list[Value]:
    """The body's results for a batch. Its checks join the scope."""
    found: dict[Node, Any] = dict(zip(body.parameters, inputs, strict=True))
    scope, checks = current(), {*body.checks}
    outer_line = scope.blamed
    try:
        for node in body.nodes:
            if node in found:
                continue
            scope.blamed, operands = node.line, [found[x] for x in node.inputs]
            if node.op == "item":
                found[node] = operands[0][node.attributes["index"]]
                continue
            batched = any(x.batched for x in operands)
            if batched:
                result = BATCH_RULES[node.op](node, size, *operands)
            else:
                result = Node(node.op, tuple(x.node for x in operands), node.shape, node.dtype, node.attributes)
            if not isinstance(result, Node):
                found[node] = result
                continue
            if node in checks:
                require(result)
            several = result.op in build.SEVERAL
            values = [Value(Array(y).node, batched) for y in (build.items(result) if several else [result])]
            found[node] = values if several else values[0]
    finally:
        scope.blamed = outer_line
    return [found[y] for y in body.results]


def mapped(function: Callable[[Nodes], Nodes], inputs: Values, size: int) -> list[Value]:
    """Traces `function` for one example, and gives its results for the batch."""
    parameters = [parameter(x.node, x.node.shape[1:] if x.batched else None) for x in inputs]
    trace = bodies.traced(lambda: function(parameters))
    (body,), others = bodies.closed(parameters, {}, (trace, [*trace.results, *trace.writes.values()]), hoist=False)
    results = applied(body, [*inputs, *(Value(x, False) for x in others)], size)
    written = results[len(trace.results) :]
    for i, (variable, node) in enumerate(trace.writes.items()):
        if written[i].batched and variable is stream.COUNTER:  # it goes on from the example that drew the most
            written[i] = Value(build.elementwise("maximum", _scalar("max", written[i].node), lift(variable)), False)
        elif written[i].batched:
            advice = "return the values, and assign their mean outside"
            raise error(TraceError, f"under vmap a Variable would get a value for each example: {advice}", node.line)
    bodies.assign(trace.writes, [x.node for x in written])
    return results[: len(trace.results)]

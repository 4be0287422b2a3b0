"""Loops and branches under `vmap`, where each example may take its own branch or number of steps."""

from collections.abc import Sequence

from jitgrad.autodiff.batch import Values, batched
from jitgrad.autodiff.loops.reverse import adjoint
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, spread
from jitgrad.graph.primitives.markers import drops_masks, over_batch
from jitgrad.graph.primitives.views import aligned
from jitgrad.graph.sizes import Size
from jitgrad.trace import bodies

_MOST_UNGUARDED = 2000  # elements that a side computes for each example. To skip it is then not worth a kernel's edge


def _values(nodes: Nodes, flags: Sequence[bool]) -> list[Batched]:
    return list(map(Batched, nodes, flags))


def _spread(values: Values, flags: Sequence[bool], size: Size) -> list[Node]:
    return [spread(x, size) if flag else x.node for x, flag in zip(values, flags)]


def _varying(body: Body, flags: Sequence[bool], carries: int = 0) -> list[bool]:
    """Which results differ between examples, after any number of steps. A nested loop counts as a whole."""
    found = {x for x, flag in zip(body.parameters, flags) if flag}
    while True:
        found.update(x for x in body.nodes if not found.isdisjoint(x.inputs))
        fed = {x for x, y in zip(body.parameters[:carries], body.results) if y in found}
        if fed <= found:
            return [x in found for x in (*body.parameters[:carries], *body.results[carries:])]
        found |= fed


def _chosen(flags: Node, a: Node, b: Node) -> Node:
    return build.elementwise("where", aligned(flags, len(a.shape)), a, b)


def _only(chosen: Node, body: Body, inputs: Values, size: Size) -> list[Node]:
    """Applies a body for some examples, at least one.

    The others stand in with the inputs of the first of those, so they cannot fail a check, loop for ever, or put NaN
    into a gradient.
    """
    first = build.reduce("min", _chosen(chosen, build.iota(size), build.constant(size, build.INDEX)), (0,))

    def safe(x: Node) -> Batched:
        index = build.broadcast(aligned(first, len(x.shape)), (1, *x.shape[1:]))
        return Batched(_chosen(chosen, x, build.gather(build.marker("stop_gradient", x), index, 0)))

    return [spread(y, size) for y in batched(body, [safe(x.node) if x.varies else x for x in inputs], size)]


def batched_scan(node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
    body, carries, slices, length, reverse = list(node.attributes.values())[1:]
    sliced, others = inputs[carries : carries + slices], inputs[carries + slices :]
    flags = _varying(body, [x.varies for x in inputs], carries)

    def step(carry: Nodes, xs: Nodes) -> Nodes:
        given = [*_values(carry, flags), *_values(xs, [x.varies for x in sliced]), *others]
        return _spread(batched(body, given, size), flags, size)

    xs = [build.move_axis(x.node, 0, 1) if x.varies else x.node for x in sliced]
    # The body already stacks the carries that its gradient needs.
    outputs = _values(bodies.scan(step, _spread(inputs[:carries], flags, size), xs, length, reverse, kept=0), flags)
    return outputs[:carries] + [Batched(build.move_axis(y.node, 0, 1)) if y.varies else y for y in outputs[carries:]]


def _may_always_run(body: Body) -> bool:
    """Whether a side is short, and harmless for the examples that do not take it. Masks keep those out of gradients."""
    work = [x for x in body.nodes if x.inputs and not x.primitive.view]
    if any(x.primitive.several or x.primitive.routine or x.primitive.external or drops_masks(x) for x in body.nodes):
        return False
    return bool(
        sum([x.size * x.inputs[0].shape[-1] if x.primitive.product else max(x.size, x.inputs[-1].size) for x in work])
        <= _MOST_UNGUARDED
    )


def batched_cond(node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
    condition, *inputs = inputs
    if_true, if_false = node.attributes["if_true"], node.attributes["if_false"]
    if not condition.varies:
        given = [x.varies for x in inputs]
        flags = [a or b for a, b in zip(_varying(if_true, given), _varying(if_false, given))]
        branches = [lambda x=x: _spread(batched(x, inputs, size), flags, size) for x in (if_true, if_false)]
        return _values(bodies.cond(condition.node, *branches), flags)
    unused = [spread(Batched(build.zeros(y), False), size) for y in if_true.results]
    if not size:
        return list(map(Batched, unused))

    def side(chosen: Node, body: Body) -> Nodes:
        if _may_always_run(body):
            return [spread(y, size) for y in batched(body, inputs, size, chosen)]
        return bodies.cond(over_batch("max", chosen), lambda: _only(chosen, body, inputs, size), lambda: unused)

    sides = side(condition.node, if_true), side(build.elementwise("invert", condition.node), if_false)
    return [Batched(_chosen(condition.node, a, b)) for a, b in zip(*sides)]


def batched_while(node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
    test, body = node.attributes["test"], node.attributes["body"]
    carries = len(body.results)
    others = inputs[carries:]
    flags = _varying(body, [x.varies for x in inputs], carries)
    (ragged,) = _varying(test, flags + [x.varies for x in others])
    flags = [flag or ragged for flag in flags]
    init = _spread(inputs[:carries], flags, size)

    def holds(carry: Nodes) -> Node:
        return _spread(batched(test, [*_values(carry, flags), *others], size), [ragged], size)[0]

    def together(carry: Nodes) -> Nodes:
        return _spread(batched(body, [*_values(carry, flags), *others], size), flags, size)

    def apart(state: Nodes) -> Nodes:
        """An example that has finished keeps its carry while the others go on."""
        going, *carry = state
        results = _only(going, body, [*_values(carry, flags), *others], size)
        carry = [_chosen(going, y, x) for y, x in zip(results, carry)]
        return [holds(carry), *carry]

    if ragged and size:
        return _values(bodies.while_loop(lambda x: over_batch("max", x[0]), apart, [holds(init), *init])[1:], flags)
    return _values(init if ragged else bodies.while_loop(holds, together, init), flags)


def batched_adjoint(node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
    flags: list[bool] = []

    def run() -> Nodes:
        results = batched(node.attributes["body"], inputs, size)
        flags.extend(x.varies for x in results)
        return [x.node for x in results]

    return _values(adjoint(bodies.traced(run)), flags)

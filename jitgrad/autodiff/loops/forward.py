"""A loop with tangents beside its carries, which stores no steps.

It is also how a gradient that keeps its steps on stacks is differentiated again. That gradient is `J(x).T @ c`. With a
seed `v` for it, the gradient for `c` is `J(x) @ v`, and the one for `x` is the plain gradient of `c @ J(x) @ v`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jitgrad.autodiff.backward import Gradient, pullback
from jitgrad.autodiff.linear import pushforward
from jitgrad.autodiff.loops.linear import Given, LinearLoop
from jitgrad.autodiff.loops.replay import Found, moving_inputs, placed
from jitgrad.graph import build
from jitgrad.graph.body import Nodes, copied, sections
from jitgrad.graph.extension import extended_loop
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.trace.array import Array


def _closed(roots: Nodes, own: set[Node], start: int) -> tuple[list[Node], dict[Node, Node]]:
    """Copies of nodes that were made from `start` on, and a parameter for each outer node that they read."""
    made = ancestors(roots, lambda x: x.number >= start and bool(x.inputs or x.primitive.generated))
    read = dict.fromkeys([*roots, *(y for x in made for y in x.inputs)])
    own = own.union(made)
    outer = {x: build.parameter(x) for x in read if x not in own}
    found = copied(roots, dict(outer), start)
    return [found.get(x, x) for x in roots], {y: x for x, y in outer.items()}


def tangents(node: Node, given: Given, outputs: Iterable[int]) -> Given:
    """The tangents of some of a loop's outputs, from those of some inputs."""
    (body, carries, rest), outputs = sections(node), list(outputs)
    moving = moving_inputs(node, given, outputs)
    carried, stacked = [i for i in moving if i < carries], [j for j in outputs if j >= carries]
    if not moving:
        return {}
    parts = {i: Gradient.of(given[i]) for i in moving if i >= rest}
    fixed = {i: Gradient(x.plain(), x.mask).with_mask() for i, x in parts.items()}

    def step(state: Given, rows: Given) -> tuple[Found, Found]:
        now, results = state | rows | fixed, [body.results[j] for j in carried + stacked]
        found = pushforward(results, [body.parameters[i] for i in now], list(now.values()), body.risk)
        return dict(zip(carried, found)), dict(zip(stacked, found[len(carried) :]))

    first, rows = {i: given.get(i) for i in carried}, {i: given[i] for i in moving if carries <= i < rest}
    risky = body.risk > Risk.LINEAR
    loop = LinearLoop(step, first, rows, node.inputs, [i for i in carried if risky and i not in given], (), risky)
    results, checks = loop.trace.results, loop.trace.scope.checks
    own = {*body.parameters, *body.nodes, *loop.first, *loop.sliced}
    roots, outer = _closed([*results, *checks], own, loop.trace.scope.start)
    following, ys, checks = roots[: len(loop.first)], roots[len(loop.first) : len(results)], roots[len(results) :]
    return loop.outputs(*extended_loop(node, loop.first, following, loop.sliced, outer, ys, checks))


def with_own_rule(node: Node, gradients: Given, seeds: Given, totals: Mapping[int, Node]) -> Given:
    """The gradients of a loop's inputs, with a rule that does not look at how they were computed."""
    op, attributes, count = node.op, node.attributes, len(node.inputs)
    moving, seeded, summed = list(gradients), list(seeds), list(totals)

    def rule(vs: Sequence[Array | None], _: Any, *arrays: Array, wanted: Sequence[Risk]) -> Sequence[Array | None]:
        given = {i: v.node for i, v in zip(moving, vs) if v is not None}
        risks = {i: risk for i, risk in enumerate(wanted[:count]) if risk}
        inputs = [build.marker("identity", x.node) if i in risks else x.node for i, x in enumerate(arrays[:count])]
        found = tangents(build.apply(op, *inputs, **attributes), given, seeded)
        changes, weights = [found.get(j) for j in seeded], [x.node for x in arrays[count : count + len(seeded)]]
        parts = dict(zip(risks, pullback(changes, weights, [inputs[i] for i in risks], list(risks.values()))))
        return placed(parts | dict(enumerate([*changes, *map(given.get, summed)], count)), len(arrays))

    parts = list(map(Gradient.of, gradients.values()))
    operands = *node.inputs, *seeds.values(), *totals.values()
    values = build.items(build.bundle([x.plain() for x in parts], *operands, rule=rule, risk=node.primitive.risk(node)))
    return {i: Gradient(value, x.mask).with_mask() for i, value, x in zip(moving, values, parts)}

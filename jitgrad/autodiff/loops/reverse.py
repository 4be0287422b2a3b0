"""The gradient of a loop: another loop, which takes the steps the other way.

Its state is the gradients of the carries and of the fixed inputs. It reads what the forward steps kept: a scan keeps
that in rows, and a `while` loop on stacks.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jitgrad.autodiff.backward import Gradient
from jitgrad.autodiff.loops.forward import with_own_rule
from jitgrad.autodiff.loops.linear import Given, LinearLoop, joined
from jitgrad.autodiff.loops.replay import Found, Replay, is_transient, moving_inputs
from jitgrad.autodiff.loops.segments import gradients_by_segments, outgrows_memory, while_by_segments
from jitgrad.graph import build, masks
from jitgrad.graph.body import Nodes, bodies_of, sections, stride_of
from jitgrad.graph.buffers import is_buffer
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.extension import extended_loop
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.graph.primitives.stacks import empty_stack, pop, push
from jitgrad.trace import bodies
from jitgrad.trace.array import require
from jitgrad.trace.scope import active


def _within(nodes: Nodes, stop: str = "") -> Iterator[str]:
    """The ops of the nodes and of all in their bodies, except in those of the op `stop`."""
    for x in nodes:
        yield x.op
        for body in bodies_of(x).values() if x.primitive.control and x.op != stop else ():
            yield from _within(body.nodes, stop)


def _plus(x: Node, number: int) -> Node:
    return build.elementwise("add", x, build.constant(number, x.dtype))


def _less(a: Node, b: Node) -> Node:
    return build.elementwise("less", a, b)


class _Backward:
    def __init__(self, node: Node, seeds: Given, totals: Mapping[int, Node], wanted: Sequence[Risk]) -> None:
        self.node, self.seeds, self.totals, self.wanted = node, seeds, totals, wanted
        self.body, self.carries, self.rest = body, carries, rest = sections(node)
        self.moving = moving_inputs(node, [i for i, risk in enumerate(wanted) if risk], seeds)
        self.changing = [i for i in range(carries) if body.results[i] is not body.parameters[i]]
        self.varying = [*self.changing, *range(carries, rest)]
        self.buffers = [i for i in self.changing if is_buffer(body.parameters[i], body.results[i])]
        self.buffers += [i for i, x in enumerate(node.inputs) if i not in self.varying and is_transient(x)]
        self.is_inner = any(is_transient(node.inputs[i]) for i in self.buffers)

    def _ends_whole(self, seed: Node) -> bool:
        mask, last = Gradient.of(seed).mask, 0 if self.node.attributes["reverse"] else -1
        return mask is None or (masks.is_static(mask) and bool(evaluate(mask)[last].all()))

    def _doubtful(self, state: Found, worst: Risk) -> list[int]:
        """A last carry that nothing reads is not selected, which matters if the last step may not be finite.

        Nor are the fixed inputs of a `while` loop that takes no step.
        """
        unseeded, results = [i for i, seed in state.items() if seed is None], self.body.results
        if self.node.op == "while":
            return [i for i in unseeded if (worst if i < self.carries else self.wanted[i]) > Risk.LINEAR]
        whole = {results[j]: self._ends_whole(seed) for j, seed in self.seeds.items() if j >= self.carries}
        likely = worst == Risk.SINGULAR or not all(whole.values())
        carried = [i for i in unseeded if i < self.carries and worst > Risk.LINEAR and not whole.get(results[i])]
        return [i for i in carried if likely or not results[i].shape or i in self.buffers]

    def _linear(self) -> LinearLoop:
        body, carries, inputs = self.body, self.carries, self.node.inputs
        worst = max(body.risk, *self.wanted)
        risks = {i: worst if i < carries else self.wanted[i] for i in self.moving}
        carried, sums = [i for i in self.moving if i < carries], [i for i in self.moving if i >= self.rest]
        leaves = [body.parameters[i] if i in self.varying else x for i, x in enumerate(inputs)]

        def step(state: Given, rows: Given) -> tuple[Found, Found]:
            self.replay = Replay(body, leaves, risks, self.buffers)
            found = self.replay.gradients({i: state[i] for i in carried} | rows, {i: state[i] for i in sums})
            return found, {i: x for i, x in found.items() if i not in state}

        first = {i: self.seeds.get(i) for i in carried} | {i: self.totals.get(i) for i in sums}
        rows = {j: seed for j, seed in self.seeds.items() if j >= carries}
        return LinearLoop(step, first, rows, inputs, self._doubtful(first, worst), sums, worst > Risk.LINEAR)

    def _counters(self) -> dict[Node, tuple[Node, Node]]:
        """The carries that count, each with its first value and what each step adds. They need not be kept."""
        body, inputs, found = self.body, self.node.inputs, {}
        fixed = dict(zip(body.parameters[self.rest :], inputs[self.rest :]))
        for x, y, first in zip(body.parameters[: self.carries], body.results, inputs):
            stride, sign = stride_of(x, y) or (y, 0)
            if sign and x.dtype == build.INDEX and (stride.op == "constant" or stride in fixed):
                stride = fixed.get(stride, stride)
                found[x] = first, stride if sign > 0 else build.elementwise("negative", stride)
        return found

    def gradients(self) -> Given:
        self.loop, parameters = self._linear(), self.body.parameters
        trace, self.kept = self.loop.trace, self.replay.residuals(self.loop.trace)
        read = set(
            ancestors(
                [*trace.results, *trace.scope.checks], lambda x: x not in self.kept and x.number >= trace.scope.start
            )
        )
        read = {*trace.results, *(y for x in read for y in x.inputs)}
        # Lowering knows what a plain scan's gradient computes again by the rows that it reads, so that keeps them all.
        self.counters = self._counters() if self.buffers or self.node.op == "while" else {}
        self.kept |= {x: x for i in self.changing if (x := parameters[i]) in read and x not in self.counters}
        if self.node.op == "while":
            return self._while()
        used = {self.body.results[j] for j in self.seeds if j >= self.carries}  # those are stored in any case
        if not (self.is_inner or active.transposing) and outgrows_memory(self.node, set(self.kept.values()) - used):
            return gradients_by_segments(self.node, self.seeds, self.totals, self.wanted)
        return self._scan()

    def _step(self, number: Node | None, found: dict[Node, Node]) -> list[Node]:
        for x, (first, stride) in self.counters.items():
            assert number
            found[x] = build.elementwise("add", first, build.elementwise("multiply", number, stride))
        return self.replay.copy(self.loop.trace, found)

    def _scan(self) -> Given:
        node, loop, carries, rest = self.node, self.loop, self.carries, self.rest
        length, reverse = node.attributes["length"], node.attributes["reverse"]
        history = dict(zip(self.body.results[carries:], build.items(node)[carries:]))
        if missing := [x for x in self.kept.values() if x not in history]:
            history |= zip(missing, extended_loop(node, stacked=missing)[1])
        rows = {x: history[y] for x, y in self.kept.items()}
        rows |= dict(zip(self.body.parameters[carries:rest], node.inputs[carries:rest])) | loop.sliced
        count = len(loop.first)

        def step(state: Nodes, xs: Nodes) -> Nodes:
            number = _plus(state[-1], -1) if self.counters else None
            results = self._step(number, dict(zip(loop.first, state)) | dict(zip(rows, xs)))
            return [*results[:count], *filter(None, [number]), *results[count:]]

        first = [*loop.first.values(), *[build.constant(length, build.INDEX)] * bool(self.counters)]
        kept = sum(i < carries for i in self.moving)
        found = bodies.scan(step, first, list(rows.values()), length, not reverse, kept)
        return loop.outputs(found[:count], found[len(first) :])

    def _segment(self, inputs: Nodes, start: Node, length: Node | None, state: Nodes, is_last: Node) -> list[Node]:
        """Takes the steps from number `start` on, and then takes them back if the loop has ended or `is_last`.

        It gives the number reached, the carries there, and the new state.
        """
        kept = {x: y for x, y in self.kept.items() if x.size}
        first = {build.parameter(x): x for x in (start, *(empty_stack() for _ in kept))}
        taken, *stacks = first
        fixed = {build.parameter(start): build.elementwise("add", start, length)} if length else {}
        following, tests = [_plus(taken, 1), *map(push, stacks, kept.values())], [_less(taken, x) for x in fixed]
        ends, _ = extended_loop(self.node.with_inputs(tuple(inputs)), first, following, fixed=fixed, tests=tests)
        for stop in fixed.values():
            start = build.elementwise(
                "where", build.elementwise("bitwise_or", is_last, _less(ends[0], stop)), start, stop
            )

        def step(state: Nodes) -> Nodes:
            number, popped = _plus(state[0], -1), list(map(pop, state[1:], kept))
            found = {x: build.zeros(x) for x in self.kept} | {x: value for x, (_, value) in zip(kept, popped)}
            results = self._step(number, found | dict(zip(self.loop.first, state[len(ends) :])))
            return [number, *(below for below, _ in popped), *results]

        found = bodies.while_loop(lambda state: _less(start, state[0]), step, [*ends, *state])
        return [ends[0], *build.items(ends[0].inputs[0])[: self.carries], *found[len(ends) :]]

    def _while(self) -> Given:
        state, inputs = list(self.loop.first.values()), self.node.inputs
        if self.is_inner:  # its stacks are kept by the loop around it
            found = self._segment(inputs, build.constant(0, build.INDEX), None, state, build.constant(True, build.BOOL))
            return self.loop.state(found[1 + self.carries :])

        def segment(inputs: Nodes, start: Node, length: Node, state: Nodes, is_last: Node) -> Nodes:
            return adjoint(bodies.traced(lambda: self._segment(inputs, start, length, state, is_last)))

        return self.loop.state(while_by_segments(self.node, list(self.kept.values()), state, segment))


def adjoint(trace: bodies.Traced) -> list[Node]:
    """The results of a trace, from a node that owns its stacks."""
    (body,), inputs = bodies.outline([], {}, (trace, trace.results)).closed()
    node = build.apply("adjoint", *inputs, outputs=build.outputs_like(trace.results), body=body)
    if body.checks:
        require(node)
    return build.items(node)


def _with_heap(backward: _Backward) -> tuple[Given, bool]:
    """The gradients, and whether they use stacks."""
    parts: dict[int, Gradient] = {}

    def run() -> Nodes:
        parts.update({i: Gradient.of(x) for i, x in backward.gradients().items()})
        return [*(x.plain() for x in parts.values()), *(x.mask for x in parts.values() if x.mask)]

    trace = bodies.traced(run)
    made = ancestors(trace.results, lambda x: x.number >= trace.scope.start)
    uses_stacks = backward.node.op == "while" or "push" in _within(made, "adjoint")
    outputs = adjoint(trace) if uses_stacks else trace.results
    for check in () if uses_stacks else trace.scope.checks:
        require(check)
    selected = dict(zip([i for i, x in parts.items() if x.mask], outputs[len(parts) :]))
    return joined(dict(zip(parts, outputs)), selected), uses_stacks


def loop_gradients(node: Node, seeds: Given, totals: Mapping[int, Node], wanted: Sequence[Risk]) -> Given:
    """The gradients of a loop's inputs, by position. They include the `totals`."""
    backward = _Backward(node, seeds, totals, wanted)
    if not backward.moving:
        return {}
    if active.transposing and (node.op == "while" or backward.buffers) and "while" in _within([node]):
        # Forward mode needs only the rule of these gradients.
        unknown = {i: build.constant(np.nan, node.inputs[i].dtype, node.inputs[i].shape) for i in backward.moving}
        return with_own_rule(node, unknown, seeds, totals)
    if backward.is_inner or not (backward.buffers or node.op == "while"):
        return backward.gradients()
    gradients, uses_stacks = _with_heap(backward)
    return with_own_rule(node, gradients, seeds, totals) if uses_stacks else gradients

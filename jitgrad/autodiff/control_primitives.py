"""The records of loops and branches.

Each gradient applies the body again and differentiates that copy, so a loop needs its carries and nothing else. The
lowering decides what is better kept than computed again.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import Gradient, Parts, pullback
from jitgrad.autodiff.batch import Values, batched
from jitgrad.autodiff.linear import WrongMode, filled, pushforward
from jitgrad.errors import error
from jitgrad.graph import build, masks
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node, ancestors, building
from jitgrad.graph.primitive import Batched, Output, Primitive, Risk, primitive, spread
from jitgrad.graph.primitives.markers import over_batch
from jitgrad.graph.primitives.views import aligned
from jitgrad.graph.sizes import Shape, Size
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, passes_gradient
from jitgrad.trace.scope import active

Arrays = Sequence[Array | None]

_USUAL_STEPS = 30  # of a `while` loop, for its cost


def _nodes(arrays: Iterable[Array | None]) -> list[Any]:
    return [None if x is None else x.node for x in arrays]


def _placed(indices: Iterable[int], parts: Iterable[Node | None], count: int) -> Arrays:
    found = {i: Array(part) for i, part in zip(indices, parts, strict=True) if part}
    return tuple(map(found.get, range(count)))


def _moving(body: Body, carries: int, wanted: Sequence[Risk], seeded: Iterable[int]) -> list[int]:
    """The parameters that, over any number of steps, lie on a path from a wanted input to a seeded result."""
    reach = [{*ancestors([y], passes_gradient)} for y in body.results]
    feeds = [{i for i, x in enumerate(body.parameters) if x in found} for found in reach]
    moved = {i for i, flag in enumerate(wanted) if flag}
    needed = {i for j in seeded for i in feeds[j] | ({j} if j < carries else set())}
    for _ in range(carries):
        moved.update([j for j in range(carries) if feeds[j] & moved])
        needed.update(*[feeds[j] for j in range(carries) if j in needed])
    return sorted(moved & needed)


def _again(body: Body, inputs: Nodes, moving: Sequence[int]) -> tuple[list[Node], list[Node]]:
    """The body's results, and the sources that stand for its moving inputs. Its checks have passed already."""
    marked = [build.marker("identity", x) if i in moving else x for i, x in enumerate(inputs)]
    return body.applied(marked)[0], [marked[i] for i in moving]


def _mask_of(part: Node | None, like: Node, shape: Shape | None = None) -> Node:
    """The mask of a gradient that may be absent, or have none."""
    mask = (part and Gradient.of(part).mask) or masks.uniform(part is not None, len(like.shape))
    return build.broadcast(mask, mask.shape if shape is None else shape)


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


class Control(Primitive):
    several = control = True

    def risk(self, node: Node) -> Risk:
        return max(body.risk for body in node.attributes.values() if isinstance(body, Body))

    def cost(self, node: Node) -> float:
        steps = node.attributes.get("length", _USUAL_STEPS if "test" in node.attributes else 1)
        return steps * max(body.cost for body in node.attributes.values() if isinstance(body, Body))


class _Widened(Exception):
    """A mask of a loop's state turns out to vary along more axes, so the step must be traced again."""


class _BackwardScan:
    """A scan the other way. Its state is the gradients of the carries, and the sums of those of the unsliced inputs.

    A gradient in the state that has a mask, from its seed or from the body, has that carried beside it.
    """

    def __init__(self, node: Node, seeds: Parts, ys: Nodes, wanted: Sequence[Risk]) -> None:
        self.body, carries, slices, self.length, self.reverse = list(node.attributes.values())[1:]
        body, inputs, rest = self.body, node.inputs, carries + slices
        self.inputs, self.seeds = inputs, {j: seed for j, seed in enumerate(seeds) if seed}
        self.moving = _moving(body, carries, wanted, self.seeds)
        self.carried = [i for i in self.moving if i < carries]
        self.state = self.carried + [i for i in self.moving if i >= rest]
        self.sliced = [i for i in self.moving if carries <= i < rest]
        self.stacked = {j: Gradient.of(seed) for j, seed in self.seeds.items() if j >= carries}
        worst = max(body.risk, *wanted)
        self.risks = [worst if i < carries else wanted[i] for i in self.moving]
        changing = [i for i in range(carries) if body.results[i] is not body.parameters[i]]
        history = dict(zip(body.results[carries:], ys[carries:]))
        if any(body.parameters[i] not in history for i in changing):  # dropped again unless the gradient reads it

            def forward(carry: Nodes, xs: Nodes) -> Nodes:
                return [*body.applied([*carry, *xs, *inputs[rest:]])[0][:carries], *carry]

            rerun = bodies.scan(forward, inputs[:carries], inputs[carries:rest], self.length, self.reverse, kept=0)
            history = dict(zip(body.parameters, rerun[carries:])) | history
        self.stored = {i: history[body.parameters[i]] for i in changing} | {i: inputs[i] for i in range(carries, rest)}
        self.shapes: dict[int, Shape] = {}  # of the masks in the state
        self.selected: list[int] = []  # the sliced inputs whose masks are stacked
        # A last carry that nothing reads is not selected. That matters if the last step may not be finite.
        ends_whole = [self._ends_whole(x.mask) for x in self.stacked.values()]
        needed = {body.results[j] for j, whole in zip(self.stacked, ends_whole) if whole}
        doubtful = worst == Risk.SINGULAR or (worst > Risk.LINEAR and not all(ends_whole))
        for i in self.carried:
            seed = self.seeds.get(i)
            if Gradient.of(seed).mask if seed else doubtful and body.results[i] not in needed:
                self.shapes[i] = _mask_of(seed, inputs[i]).shape

    def _ends_whole(self, mask: Node | None) -> bool:
        return mask is None or (masks.is_static(mask) and bool(evaluate(mask)[0 if self.reverse else -1].all()))

    def _step(self, state: Nodes, xs: Nodes) -> Nodes:
        totals, kept = dict(zip(self.state, state)), dict(zip(self.shapes, state[len(self.state) :]))
        rows = iter(xs)
        inputs = dict(enumerate(self.inputs)) | dict(zip(self.stored, rows))
        results, sources = _again(self.body, list(inputs.values()), self.moving)
        seeds = [masks.applied(kept.get(i), totals[i]) for i in self.carried]
        seeds += [masks.applied(next(rows) if x.mask else None, next(rows)) for x in self.stacked.values()]
        found = pullback([results[j] for j in (*self.carried, *self.stacked)], seeds, sources, self.risks)
        parts = dict(zip(self.moving, found))
        shapes = dict(self.shapes)
        for i in self.state:
            if (part := parts[i]) and (mask := Gradient.of(part).mask):
                shapes[i] = build.common_shape(mask.shape, shapes.get(i, ()))
        if shapes != self.shapes:
            self.shapes = shapes
            raise _Widened
        values = dict(zip(self.moving, filled(found, sources)))
        selections = {i: _mask_of(parts[i], inputs[i], shape) for i, shape in shapes.items()}
        for i in self.state[len(self.carried) :]:
            values[i] = build.elementwise("add", totals[i], values[i])
            if i in kept:
                selections[i] = build.elementwise("bitwise_or", kept[i], selections[i])
        rows_selected = {i: mask for i in self.sliced if (part := parts[i]) and (mask := Gradient.of(part).mask)}
        self.selected = list(rows_selected)
        return [
            *(values[i] for i in self.state),
            *selections.values(),
            *(values[i] for i in self.sliced),
            *rows_selected.values(),
        ]

    def gradients(self) -> dict[int, Node]:
        xs = list(self.stored.values())
        for x in self.stacked.values():
            xs += [build.broadcast(x.mask, (self.length, *x.mask.shape[1:])), x.value] if x.mask else [x.value]
        first = {i: self.seeds.get(i) if i in self.carried else None for i in self.state}
        while True:
            init = filled(list(first.values()), [self.inputs[i] for i in self.state])
            init += [_mask_of(first[i], self.inputs[i], shape) for i, shape in self.shapes.items()]
            try:
                found = iter(bodies.scan(self._step, init, xs, self.length, not self.reverse, kept=len(self.carried)))
                break
            except _Widened:
                continue
        groups = self.state, self.shapes, self.sliced, self.selected
        totals, state_masks, rows, row_masks = (dict(zip(group, found)) for group in groups)
        return {i: masks.applied((state_masks | row_masks).get(i), x) for i, x in (totals | rows).items()}


@primitive("scan")
class Scan(Control):
    """See `Body.scanned`."""

    def evaluate(
        self,
        *inputs: np.ndarray,
        outputs: Sequence[Output],
        body: Body,
        carries: int,
        slices: int,
        length: Size,
        reverse: bool,
    ) -> list[np.ndarray]:
        carry, sliced, others = list(inputs[:carries]), inputs[carries : carries + slices], inputs[carries + slices :]
        stacked = [np.empty(*output) for output in outputs[carries:]]
        for i in range(length)[:: -1 if reverse else 1]:
            results = body.evaluate(*carry, *[x[i] for x in sliced], *others)
            carry = results[:carries]
            for array, value in zip(stacked, results[carries:]):
                array[i] = value
        return carry + stacked

    def derivative(self, dys: Arrays, ys: Sequence[Array], *arrays: Array, wanted: Sequence[Risk], **_: Any) -> Arrays:
        found = _BackwardScan(ys[0].node.inputs[0], _nodes(dys), _nodes(ys), wanted).gradients()
        return _placed(found, found.values(), len(arrays))

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
        body, carries, slices, length, reverse = list(node.attributes.values())[1:]
        sliced, others = inputs[carries : carries + slices], inputs[carries + slices :]
        flags = _varying(body, [x.varies for x in inputs], carries)

        def step(carry: Nodes, xs: Nodes) -> Nodes:
            given = [*_values(carry, flags), *_values(xs, [x.varies for x in sliced]), *others]
            return _spread(batched(body, given, size), flags, size)

        xs = [build.move_axis(x.node, 0, 1) if x.varies else x.node for x in sliced]
        # The body already stacks the carries that its gradient needs.
        outputs = _values(bodies.scan(step, _spread(inputs[:carries], flags, size), xs, length, reverse, kept=0), flags)
        return outputs[:carries] + [
            Batched(build.move_axis(y.node, 0, 1)) if y.varies else y for y in outputs[carries:]
        ]


@primitive("cond")
class Cond(Control):
    """The first input chooses. Both bodies take all the others, and return the same shapes and dtypes."""

    def evaluate(self, condition: np.ndarray, *inputs: np.ndarray, outputs: Any, if_true: Body, if_false: Body) -> Any:
        return (if_true if condition else if_false).evaluate(*inputs)

    def derivative(self, dys: Arrays, ys: Any, *arrays: Array, wanted: Sequence[Risk], **branches: Body) -> Arrays:
        condition, *inputs = _nodes(arrays)
        moving, reached = [i for i, flag in enumerate(wanted[1:]) if flag], []

        def branch(body: Body) -> Nodes:
            results, sources = _again(body, inputs, moving)
            reached.append(pullback(results, _nodes(dys), sources, [wanted[1 + i] for i in moving]))
            return filled(reached[-1], sources)

        traces = [bodies.traced(partial(branch, body)) for body in branches.values()]
        selecting = []
        for i, *parts in zip(moving, *reached):  # what only the other branch uses is not selected
            if wanted[1 + i] > Risk.LINEAR and any(parts) and any(x is None or Gradient.of(x).mask for x in parts):
                shape = build.common_shape(*(_mask_of(x, inputs[i]).shape for x in parts))
                selecting.append(i)
                for trace, part in zip(traces, parts):
                    trace.results.append(_mask_of(part, inputs[i], shape))
        found = bodies.branched(condition, *traces)
        selected = dict(zip(selecting, found[len(moving) :]))
        parts = [masks.applied(selected.get(i), x) if a or b else None for i, x, a, b in zip(moving, found, *reached)]
        return None, *_placed(moving, parts, len(inputs))

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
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
            return bodies.cond(over_batch("max", chosen), lambda: _only(chosen, body, inputs, size), lambda: unused)

        sides = side(condition.node, if_true), side(build.elementwise("invert", condition.node), if_false)
        return [Batched(_chosen(condition.node, a, b)) for a, b in zip(*sides)]


@primitive("while")
class While(Control):
    """Both bodies take all the inputs. The test returns a bool scalar, and the body new values for the first inputs."""

    def evaluate(self, *inputs: np.ndarray, outputs: Sequence[Output], test: Body, body: Body) -> list[np.ndarray]:
        carry, others = list(inputs[: len(outputs)]), inputs[len(outputs) :]
        while test.evaluate(*carry, *others)[0]:
            carry = body.evaluate(*carry, *others)
        return carry

    def derivative(
        self, dys: Arrays, ys: Any, *arrays: Array, wanted: Sequence[Risk], test: Body, body: Body
    ) -> Arrays:
        """There is no room to store the carries. Forward mode needs only this rule's transpose, which stores none."""
        carries = len(ys)
        seeded = [j for j, dy in enumerate(dys) if dy is not None]
        moving = _moving(body, carries, wanted, seeded)
        if not moving:
            return (None,) * len(arrays)
        if not active.transposing:
            advice = "give it max_steps=, or use forward mode (jg.jvp)"
            raise error(WrongMode, f"reverse mode must store each step of while_loop: {advice}", building.line)
        carried = [i for i in moving if i < carries]

        def transposed(tangents: Arrays, _: Any, *operands: Array, wanted: Sequence[Risk]) -> Arrays:
            inputs = _nodes(operands[len(seeded) :])
            given = dict(zip(moving, _nodes(tangents)))

            def step(carry: Nodes) -> Nodes:
                results, sources = _again(body, [*carry[:carries], *inputs[carries:]], moving)
                now = given | dict(zip(carried, carry[carries:]))
                changes = pushforward([results[i] for i in carried], sources, list(now.values()))
                return [*results, *filled(changes, carry[carries:])]

            init = [*inputs[:carries], *(given[i] or build.zeros(inputs[i]) for i in carried)]
            last = bodies.while_loop(lambda x: test.applied([*x[:carries], *inputs[carries:]])[0][0], step, init)
            found = dict(zip(carried, last[carries:]))
            return _placed(range(len(seeded)), [found.get(j) for j in seeded], len(operands))

        unknown = [build.constant(np.nan, arrays[i].dtype, arrays[i].shape) for i in moving]
        node = build.bundle(unknown, *_nodes(dys[j] for j in seeded), *_nodes(arrays), rule=transposed)
        return _placed(moving, build.items(node), len(arrays))

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Values:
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

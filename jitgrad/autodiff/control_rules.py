"""The gradient rules of loops and branches.

Each applies the body again and differentiates that copy, so a loop needs its carries and nothing else. The lowering
decides what is better kept than computed again.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.linear import Parts, WrongMode, filled, pullback, pushforward, transposing
from jitgrad.autodiff.masks import is_risky, mask_of, masked
from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.node import Node, ancestors
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, passes_gradient
from jitgrad.trace.bodies import Nodes
from jitgrad.trace.scope import current

Gradients = tuple[Array | None, ...]


def _nodes(arrays: Iterable[Any]) -> list[Any]:
    return [None if x is None else x.node for x in arrays]


def _placed(indices: Iterable[int], parts: Parts, count: int) -> Gradients:
    found = {i: Array(part) for i, part in zip(indices, parts, strict=True) if part}
    return tuple(map(found.get, range(count)))


def _moving(body: Body, carries: int, wanted: Sequence[bool], seeded: Iterable[int]) -> list[int]:
    """The parameters that, over any number of steps, lie on a path from a wanted input to a seeded result."""
    reach = [{*ancestors([y], passes_gradient)} for y in body.results]
    feeds = [{i for i, x in enumerate(body.parameters) if x in found} for found in reach]
    moved = {i for i, flag in enumerate(wanted) if flag}
    needed = {i for j in seeded for i in feeds[j] | ({j} if j < carries else set())}
    for _ in range(carries):
        moved.update([j for j in range(carries) if feeds[j] & moved])
        needed.update(*[feeds[j] for j in range(carries) if j in needed])
    return sorted(moved & needed)


def _replayed(body: Body, inputs: Nodes, moving: Sequence[int]) -> tuple[list[Node], list[Node]]:
    """The body's results, and the sources that stand for its moving inputs. Its checks have passed already."""
    marked = [build.marker("identity", x) if i in moving else x for i, x in enumerate(inputs)]
    return body.applied(marked)[0], [marked[i] for i in moving]


@gradient_of("scan")
def _scan(
    dys: Any,
    ys: Any,
    *arrays: Array,
    wanted: Sequence[bool],
    body: Body,
    carries: int,
    slices: int,
    length: int,
    reverse: bool,
) -> Gradients:
    """A scan the other way, which carries the gradients of the carries and sums those of the unsliced inputs."""
    inputs, seeds, rest = _nodes(arrays), _nodes(dys), carries + slices
    seeded = [j for j, seed in enumerate(seeds) if seed]
    moving = _moving(body, carries, wanted, seeded)
    carried, summed = [i for i in moving if i < carries], [i for i in moving if i >= rest]
    sliced = [i for i in moving if carries <= i < rest]
    stacked = [j for j in seeded if j >= carries]
    changing = [i for i in range(carries) if body.results[i] is not body.parameters[i]]
    history = dict(zip(body.results[carries:], _nodes(ys[carries:])))
    if any(body.parameters[i] not in history for i in changing):  # this is dropped again unless the gradient reads it

        def again(carry: Nodes, xs: Nodes) -> Nodes:
            return [*body.applied([*carry, *xs, *inputs[rest:]])[0][:carries], *carry]

        rerun = bodies.scan(again, inputs[:carries], inputs[carries:rest], length, reverse, kept=0)
        history = dict(zip(body.parameters, rerun[carries:])) | history
    stored = {i: history[body.parameters[i]] for i in changing} | {i: inputs[i] for i in range(carries, rest)}
    # The mask of a `where` after the loop goes in with its gradient, and that of one in the body comes out.
    masks = {j: mask for j in stacked if is_risky(body.results[j]) and (mask := mask_of(seeds[j]))}
    selected: dict[int, Node] = {}

    def step(carry: Nodes, xs: Nodes) -> Nodes:
        now = dict(enumerate(inputs)) | dict(zip(stored, xs))
        results, sources = _replayed(body, list(now.values()), moving)
        kept = dict(zip(masks, xs[len(stored) + len(stacked) :]))
        given = [*carry[: len(carried)]]
        given += [masked(kept[j], dy) if j in kept else dy for j, dy in zip(stacked, xs[len(stored) :])]
        found = dict(zip(moving, filled(pullback([results[j] for j in carried + stacked], given, sources), sources)))
        sums = [build.elementwise("add", total, found[i]) for i, total in zip(summed, carry[len(carried) :])]
        selected.update({i: mask for i in sliced if is_risky(inputs[i]) and (mask := mask_of(found[i]))})
        return [*(found[i] for i in carried), *sums, *(found[i] for i in sliced), *selected.values()]

    init = [seeds[i] or build.zeros(inputs[i]) for i in carried] + [build.zeros(inputs[i]) for i in summed]
    xs = [*stored.values(), *(seeds[j] for j in stacked), *masks.values()]
    found = bodies.scan(step, init, xs, length, not reverse, kept=len(carried))
    parts = dict(zip(carried + summed + sliced, found))
    parts |= {i: masked(mask, parts[i]) for i, mask in zip(selected, found[len(parts) :])}
    return _placed(parts, list(parts.values()), len(inputs))


@gradient_of("cond")
def _cond(dys: Any, ys: Any, *arrays: Array, wanted: Sequence[bool], if_true: Body, if_false: Body) -> Gradients:
    condition, *inputs = _nodes(arrays)
    moving = [i for i, flag in enumerate(wanted[1:]) if flag]
    reached = []

    def branch(body: Body) -> Nodes:
        results, sources = _replayed(body, inputs, moving)
        reached.append(pullback(results, _nodes(dys), sources))
        return filled(reached[-1], sources)

    found = bodies.cond(condition, lambda: branch(if_true), lambda: branch(if_false))
    parts: list[Node | None] = []
    for gradient, when_true, when_false in zip(found, *reached):
        if when_true and when_false:
            parts.append(gradient)
        else:  # as with `where`, what only the other branch uses contributes nothing, even if it is not finite
            taken = condition if when_true else build.elementwise("invert", condition)
            parts.append(masked(taken, gradient) if when_true or when_false else None)
    return None, *_placed(moving, parts, len(inputs))


@gradient_of("while")
def _while(dys: Any, ys: Any, *arrays: Array, wanted: Sequence[bool], test: Body, body: Body) -> Gradients:
    """There is no room to store the carries. Forward mode needs only the transpose of this rule, which stores none."""
    carries = len(ys)
    seeded = [j for j, dy in enumerate(dys) if dy is not None]
    moving = _moving(body, carries, wanted, seeded)
    if not moving:
        return (None,) * len(arrays)
    if not transposing.get():
        advice = "give it max_steps=, or use forward mode (jg.jvp)"
        raise error(WrongMode, f"reverse mode must store each step of while_loop: {advice}", current().blamed)
    carried = [i for i in moving if i < carries]

    def transposed(tangents: Any, _: Any, *operands: Array, wanted: Sequence[bool]) -> Gradients:
        inputs = _nodes(operands[len(seeded) :])
        given = dict(zip(moving, _nodes(tangents)))

        def step(carry: Nodes) -> Nodes:
            results, sources = _replayed(body, [*carry[:carries], *inputs[carries:]], moving)
            now = given | dict(zip(carried, carry[carries:]))
            changes = pushforward([results[i] for i in carried], sources, list(now.values()))
            return [*results, *filled(changes, carry[carries:])]

        init = [*inputs[:carries], *(given[i] or build.zeros(inputs[i]) for i in carried)]
        last = bodies.while_loop(lambda carry: test.applied([*carry[:carries], *inputs[carries:]])[0][0], step, init)
        found = dict(zip(carried, last[carries:]))
        return _placed(range(len(seeded)), [found.get(j) for j in seeded], len(operands))

    unknown = [build.constant(np.nan, arrays[i].dtype, arrays[i].shape) for i in moving]
    node = build.bundle(unknown, *_nodes(dys[j] for j in seeded), *_nodes(arrays), rule=transposed)
    return _placed(moving, build.items(node), len(arrays))

"""The gradient of a loop whose history would not fit in memory.

A scan is written again as a loop over segments, each a loop over about the square root of the steps. The gradient of
any loop computes its body again, so that keeps one state for each segment, and the history of one segment at a time.

The steps of a `while` loop are known only as it runs. So it always goes by segments, each as long as memory allows.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from jitgrad import limits
from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.loops.linear import Given
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, sections
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.graph.primitives.stacks import empty_stack, pop, push
from jitgrad.graph.sizes import Size, Span
from jitgrad.graph.symbolic import maximum, minimum, pin
from jitgrad.trace import bodies

_FEWEST_STEPS = 16  # with fewer, segments save little
_MOST_STEPS = 1 << 22  # of a segment, so that the code for a small state is the same whatever memory is free
_RECORD_BYTES = 16  # that a stack may add to each value

Segment = Callable[[Nodes, Node, Node, Nodes, Node], Nodes]


def outgrows_memory(scan: Node, kept: Iterable[Node]) -> bool:
    """Whether these values of every step would take more than half of what is free."""
    length = scan.attributes["length"]
    need = length * sum([x.size * x.dtype.itemsize for x in kept])
    if length < _FEWEST_STEPS or need <= limits.UNCHECKED_BYTES:
        return False
    return bool(need > int(min(limits.free_memory(), 2**62)) // 2)


def _in_segments(scan: Node, inputs: Nodes, stacked: Sequence[int]) -> list[Node]:
    """The last carries, and then those of the other outputs that are numbered."""
    body, carries, rest = sections(scan)
    body = Body(body.parameters, [*body.results[:carries], *(body.results[j] for j in stacked)], ())
    length, reverse = pin(scan.attributes["length"]), scan.attributes["reverse"]
    count, left = divmod(length, steps := math.isqrt(length))

    def loop(state: Nodes, rows: Nodes, length: int) -> Nodes:
        return bodies.scan(lambda x, row: body.applied([*x, *row, *inputs[rest:]])[0], state, rows, length, reverse)

    def part(start: int, length: int) -> list[Node]:
        return [build.slice_of(x, build.along(x.shape, 0, Span(start, length))) for x in inputs[carries:rest]]

    rows = [build.reshape(x, (count, steps, *x.shape[1:])) for x in part(left if reverse else 0, count * steps)]
    found = bodies.scan(lambda state, rows: loop(state, rows, steps), inputs[:carries], rows, count, reverse)
    state, early = found[:carries], [build.reshape(y, (count * steps, *y.shape[2:])) for y in found[carries:]]
    if not left:
        return [*state, *early]
    found = list(loop(state, part(0 if reverse else count * steps, left), left))
    pairs = zip(found[carries:], early) if reverse else zip(early, found[carries:])
    return [*found[:carries], *(build.concatenate(pair, 0) for pair in pairs)]


def gradients_by_segments(scan: Node, seeds: Given, totals: Mapping[int, Node], wanted: Sequence[Risk]) -> Given:
    """As `loop_gradients`."""
    carries = scan.attributes["carries"]
    inputs = [build.marker("identity", x) if risk else x for x, risk in zip(scan.inputs, wanted)]
    stacked, places = [j for j in seeds if j >= carries], [i for i, risk in enumerate(wanted) if risk]
    results = [*_in_segments(scan, inputs, stacked), *(inputs[i] for i in totals)]
    given = [*map(seeds.get, [*range(carries), *stacked]), *totals.values()]
    found = pullback(results, given, [inputs[i] for i in places], [wanted[i] for i in places])
    return {i: part for i, part in zip(places, found) if part}


def _segment_length(kept: Nodes) -> Size:
    """The steps that fill up to a quarter of the free memory. No result depends on it."""
    each = sum([x.size * x.dtype.itemsize + _RECORD_BYTES for x in kept], _RECORD_BYTES)
    room = (1 << int(min(limits.free_memory(), 2**60)).bit_length()) // 8
    return minimum(maximum(room // each, _FEWEST_STEPS), _MOST_STEPS)


def _needed_carries(loop: Node, kept: Nodes) -> list[int]:
    """Those from which the test and the kept values follow, after any number of steps."""
    (body, carries, _), test = sections(loop), loop.attributes["test"]
    needed = {i for i, x in enumerate(test.parameters[:carries]) if x in test.nodes}
    while True:
        read = set(ancestors([*kept, *body.checks, *(body.results[i] for i in needed)]))
        if not (more := {i for i, x in enumerate(body.parameters[:carries]) if x in read} - needed):
            return [i for i in sorted(needed) if body.results[i] is not body.parameters[i] and body.results[i].size]
        needed |= more


def while_by_segments(loop: Node, kept: Nodes, first: Nodes, segment: Segment) -> Nodes:
    """The last state of the gradient of a `while` loop. `segment` is as `_Backward._segment`, on a heap of its own.

    Segments are taken forward, and the carries at the start of each are stacked, until the loop ends within one.
    That one goes back at once, so a short loop repeats nothing. Then the others are taken again, last first.
    """
    saved, carries = _needed_carries(loop, kept), sections(loop)[1]
    length, zero = (build.constant(n, build.INDEX) for n in (_segment_length(kept), 0))
    count = 2 + 2 * len(saved)

    def step(now: Nodes) -> Nodes:
        (start, is_back), values, stacks = now[:2], now[2 : 2 + len(saved)], now[2 + len(saved) : count]
        inputs = [dict(zip(saved, values)).get(i, x) for i, x in enumerate(loop.inputs)]
        reached, *found = segment(inputs, start, length, now[count:], is_back)
        stop, earlier = (build.elementwise(op, start, length) for op in ("add", "subtract"))
        is_back = build.elementwise("bitwise_or", is_back, build.elementwise("less", reached, stop))

        def popped() -> Nodes:
            pairs = list(map(pop, stacks, values))
            return [*(value for _, value in pairs), *(below for below, _ in pairs)]

        following = bodies.cond(
            is_back,
            lambda: bodies.cond(build.cast(start, build.BOOL), popped, lambda: [*values, *stacks]),
            lambda: [*(found[i] for i in saved), *map(push, stacks, values)],
        )
        return [build.elementwise("where", is_back, earlier, stop), is_back, *following, *found[carries:]]

    init = [zero, build.constant(False, build.BOOL), *(loop.inputs[i] for i in saved), *(empty_stack() for _ in saved)]
    return bodies.while_loop(lambda now: build.elementwise("less_equal", zero, now[0]), step, [*init, *first])[count:]

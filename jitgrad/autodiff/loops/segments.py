"""The gradient of a scan whose history would not fit in memory.

The scan is written again as a loop over segments, each a loop over about the square root of the steps. The gradient of
any loop computes its body again, so that keeps one state for each segment, and the history of one segment at a time.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from jitgrad import limits
from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.loops.linear import Given
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, sections
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.graph.sizes import Span
from jitgrad.graph.symbolic import pin
from jitgrad.trace import bodies

_FEWEST_STEPS = 16  # with fewer, segments save little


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

"""Rewrites that reshape the work for parallel hardware.

Every choice here depends on shapes alone, so a result never depends on the number of threads.
"""

import itertools
import math
from functools import partial

from jitgrad.graph import build, masks
from jitgrad.graph.evaluate import computed
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.patterns import table
from jitgrad.graph.primitive import named
from jitgrad.graph.primitives.updates import Concatenate
from jitgrad.graph.rows import looked_up
from jitgrad.graph.sizes import Span
from jitgrad.lower.correlations import as_sums
from jitgrad.lower.primitives import join
from jitgrad.lower.products import suited_product
from jitgrad.lower.rewrite import rewrite
from jitgrad.lower.simplify import trivial_reduction
from jitgrad.lower.tuning import Tuning

_MOST_TILES = 64  # bounds the walk down a chain of updates


def _apart(first: Span, second: Span) -> bool:
    """Whether two spans certainly share no position: they interleave, or one ends before the other starts."""
    lower, upper = sorted(sorted((x.start, x.last)) for x in (first, second))
    return (first.start - second.start) % math.gcd(first.step, second.step) != 0 or lower[1] < upper[0]


def _tiling(node: Node) -> Node | None:
    """Updates that write each element of a constant array once, as the gradient of a split does."""
    updates: list[Node] = []
    base = node
    while base.op == "place" and len(updates) < _MOST_TILES:
        updates.insert(0, base)
        base = base.inputs[0]
    start, windows = build.viewed(base), [x.attributes["window"] for x in updates]
    if start.op != "constant" or sum(x.inputs[1].size for x in updates) != node.size:
        return None
    if not all(any(map(_apart, *pair)) for pair in itertools.combinations(windows, 2)):
        return None
    pieces = [build.elementwise("add", start, x.inputs[1]) if x.attributes["add"] else x.inputs[1] for x in updates]
    return join(node, pieces, windows)


def _union(node: Node) -> Node | None:
    """Kernels do not add bools. A put may repeat a place, if it writes the same there each time."""
    if node.dtype != build.BOOL:
        return None
    (base, index, flags), axis = node.inputs, node.attributes["axis"]
    if masks.compact(flags).shape[axis] > 1:  # those that are false take the place of one that is true
        chosen = build.elementwise("where", flags, index, build.zeros(index))
        index = build.elementwise("where", flags, index, build.reduce("max", chosen, (axis,)))
        flags = build.reduce("max", flags, (axis,))
    return build.put(base, index, build.elementwise("bitwise_or", build.gather(base, index, axis), flags), axis)


def expand(graph: Graph, tuning: Tuning) -> Graph:
    """Gives each product the form that suits its shape, and turns what fills an array piece by piece into a join."""
    rules = table(
        *tuning.rewrites,
        (("reshape",), lambda x: build.reshape(x.inputs[0].inputs[0], x.shape) if x.inputs[0].op == x.op else None),
        (named("product"), partial(suited_product, tuning)),
        (("concatenate",), lambda node: join(node, node.inputs, Concatenate.windows(node))),
        (("scatter",), _union),
        (("scatter",), looked_up),
        (("place",), _tiling),
        (named("reduction"), trivial_reduction),
        (() if tuning.stores_steps else ("correlate",), as_sums),
        (("item",), lambda node: computed(node) if node.inputs[0].op == "bundle" else None),
    )
    return rewrite(graph, rules)

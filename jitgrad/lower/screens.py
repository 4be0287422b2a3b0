"""Spares a narrow layer's gradient the masked copy of its many rows, and the making of that mask.

Rows that the result never selected are screened from the product, as they may hold NaN. They meet only zeros there, so
a product that comes out finite without the screen is the same. A branch makes any other again, with the screen.
"""

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.body import enclosed, substituted
from jitgrad.graph.evaluate import needed
from jitgrad.graph.node import Graph, Node, ancestors, building
from jitgrad.lower.loops.scans import copied_with
from jitgrad.trace.scope import setting

_SMALLEST_COPY = 1 << 18  # elements
_LEAST_SHRINKAGE = 16  # from the copy to the product, which can then no longer fuse with its update
_MOST_PRODUCTS = 256  # for each element of the copy. Beside more, it costs little


def _makes_mask(x: Node) -> bool:
    """From other masks and from indices. A comparison of floats would keep those in memory."""
    is_work = x.primitive.elementwise or x.primitive.moves or x.primitive.update or x.primitive.reduction
    is_wanted = x.dtype == build.BOOL or (x.dtype == build.INDEX and x.primitive.elementwise)
    return is_work and is_wanted and all(y.dtype.kind in "biu" for y in x.inputs)


def _unscreened(node: Node) -> Node | None:
    screens = [x for x in map(build.viewed, node.inputs) if x.op == "screened"]
    if not screens or 1 in node.shape[-2:] or node.dtype.kind != "f":
        return None
    copied, products = sum(x.size for x in screens), node.size * node.inputs[0].shape[-1]
    if copied < _SMALLEST_COPY or copied < _LEAST_SHRINKAGE * node.size or products > _MOST_PRODUCTS * copied:
        return None
    views = ancestors(node.inputs, lambda x: x.primitive.view)
    sides = {x: x.inputs[2] if x in screens else x for x in map(build.viewed, node.inputs)}
    plain = substituted([*views, node], sides)[node]
    is_finite = build.elementwise("less", build.elementwise("absolute", plain), build.constant(np.inf, node.dtype))
    is_finite = build.reshape(build.reduce("min", is_finite, tuple(range(len(node.shape)))), ())
    own = {node, *(x.inputs[0] for x in screens)}

    def is_own(x: Node) -> bool:
        return x in own or x.primitive.view or x.primitive.marker or _makes_mask(x)

    (same, again), inputs = enclosed([], [([plain], []), ([node], [])], is_own, {})
    branch = build.apply("cond", is_finite, *inputs, outputs=build.outputs_like([node]), if_true=same, if_false=again)
    return build.items(branch)[0]


def with_screens_deferred(graph: Graph) -> Graph:
    """The graph must still have its markers."""
    changes = {}
    for node in needed(graph.roots, ())[0]:
        if node.op == "matmul":
            with setting(building, recorder=None, line=node.line):
                if found := _unscreened(node):
                    changes[node] = found
    return graph.map(copied_with(ancestors(graph.roots), changes).__getitem__) if changes else graph

"""Rewrites of formulas that are right on paper, but overflow or lose a derivative when computed as written.

A rewrite happens as its node is made, so before differentiation, and in eager code too.
"""

from collections.abc import Callable

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array
from jitgrad.trace.formulas import exponentials, squares
from jitgrad.trace.formulas.matching import Recipe
from jitgrad.trace.scope import active, as_written

# Each takes a set, to which it adds the nodes that it looks through, and the node's inputs.
REWRITES: dict[str, Callable[..., Recipe | None]] = {
    "log": exponentials.logarithm,
    "log1p": exponentials.logarithm_of_one_plus,
    "divide": exponentials.ratio,
    "sqrt": squares.square_root,
    "multiply": lambda around, a, b: squares.product(around, a, b) or exponentials.product(around, a, b),
}


def stabilised(written: Array) -> Array:
    """A stable form of an array whose node has just been made, or else that array."""
    node = written.node
    if node.op not in REWRITES or node.dtype.kind != "f" or active.as_written:
        return written
    around: set[Node] = set()
    recipe = REWRITES[node.op](around, *node.inputs)
    if recipe is None:
        return written
    with as_written():
        value = build.broadcast(recipe().node, node.shape)
    around.update(*[x.attributes["around"] for x in around if x.op == "rewritten"])
    return Array(build.marker("rewritten", value, written=node, stable=value, around=frozenset(around)))

"""A graph as text, one node a line."""

from collections.abc import Sequence

from jitgrad.graph.build import viewed
from jitgrad.graph.node import Node, ancestors, describe

_SHOWN = ("value", "axes", "axis", "index")


def listing(roots: Sequence[Node]) -> str:
    """The roots and all that they depend on, in the order that they were made. Traces share their constants, so each
    of those comes just before its first use."""
    names: dict[Node, str] = {}
    for node in [*(x for x in ancestors(roots) if not viewed(x).primitive.generated), *roots]:
        for x in ancestors([node], lambda x: x not in names):
            names[x] = f"%{len(names)}"
    lines = []
    for node, name in names.items():
        kind = "several" if node.primitive.several else describe(node.shape, node.dtype)
        details = [f"{key}={node.attributes[key]}" for key in _SHOWN if key in node.attributes]
        lines.append(
            f"{name}: {kind} = {node.op} {', '.join([*map(names.__getitem__, node.inputs), *details])}".strip()
        )
    return "\n".join(lines)

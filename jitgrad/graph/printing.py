"""A graph as text, one node a line."""

from collections.abc import Iterable

from jitgrad.graph.node import Node, ancestors, describe

_SHOWN = ("value", "axes", "axis", "index")


def listing(roots: Iterable[Node]) -> str:
    """The roots and all that they depend on, in the order that they were made."""
    names = {node: f"%{i}" for i, node in enumerate(ancestors(roots))}
    lines = []
    for node, name in names.items():
        kind = "several" if node.primitive.several else describe(node.shape, node.dtype)
        details = [f"{key}={node.attributes[key]}" for key in _SHOWN if key in node.attributes]
        lines.append(
            f"{name}: {kind} = {node.op} {', '.join([*map(names.__getitem__, node.inputs), *details])}".strip()
        )
    return "\n".join(lines)

"""Moves: indexing, reshaping and the like. An elementwise function gives the same before a move as after it."""

from typing import Any

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Steps, fact
from jitgrad.trace.array import Array


def is_move(x: Node) -> bool:
    """Whether each element is one of the first input's."""
    return x.inputs[0].dtype.kind == "f" if x.op == "copy" else x.primitive.view or x.op in ("gather", "rewritten")


def moved(move: Node, x: Node) -> Any:
    """The same move, of another node."""
    x = build.broadcast(x, move.inputs[0].shape)
    return Array(x if move.op == "rewritten" else move.with_inputs((x, *move.inputs[1:])))


@fact
def _under_move(x: Node) -> Steps[Node]:
    return (yield x.inputs[0]) if is_move(x.inputs[0]) else x.inputs[0]


def unmoved(x: Node) -> Node:
    """The node under any moves."""
    return _under_move(x) if is_move(x) else x


def written_as(x: Node) -> Node | None:
    """The formula that a rewrite's marker stands for. A copy of the marker, as `vmap` makes, has other inputs."""
    return x.attributes["written"] if x.op == "rewritten" and x.attributes["stable"] is x.inputs[0] else None

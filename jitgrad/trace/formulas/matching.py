"""Recognising a formula in the nodes that a user's code has made."""

from collections.abc import Callable
from typing import Any

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array

Recipe = Callable[[], Any]  # makes the nodes of a rewrite, once all of its formula has been recognised

_DEEPEST_COMPARISON = 8
MOST_MOVES = 32  # that a formula is followed through, as a loop may make a chain of any length


def is_call(x: Node, name: str) -> bool:
    return x.op == name


def is_move(x: Node) -> bool:
    """Whether each element is one of the first input's, so that an elementwise function can go before or after."""
    if x.op == "copy":
        return x.inputs[0].dtype.kind == "f"
    return x.primitive.view or x.op in ("gather", "rewritten")


def moved(move: Node, x: Any) -> Any:
    """The same move, of another array."""
    node = build.broadcast(x.node, move.inputs[0].shape)
    return Array(node if move.op == "rewritten" else move.with_inputs((node, *move.inputs[1:])))


def unmoved(x: Node, around: set[Node]) -> tuple[Node, Callable[[Any], Any]]:
    """The node under any moves, and a function that makes the same moves of another array."""
    moves: list[Node] = []
    while is_move(x) and len(moves) < MOST_MOVES:
        moves.append(x)
        x = x.inputs[0]
    around.update((x, *moves))

    def move(y: Any) -> Any:
        for step in reversed(moves):
            y = moved(step, y)
        return y

    return x, move


def same(a: Node, b: Node, twins: set[Node], depth: int = _DEEPEST_COMPARISON) -> bool:
    """Whether two nodes come from one expression, as the two of `np.exp(-x) / (1 + np.exp(-x))` do.

    `twins` gains the nodes that are only on one side, since a rewrite may use either for both.
    """
    if a is b:
        return True
    if not depth or (a.op, a.shape, a.dtype) != (b.op, b.shape, b.dtype) or len(a.inputs) != len(b.inputs):
        return False
    if a.op in ("identity", "barrier") or a.primitive.several or not (a.inputs or a.op == "constant"):
        return False  # each source of a gradient is its own
    twins.update((a, b))
    pairs = dict.fromkeys(zip(a.inputs, b.inputs))
    return a.attributes == b.attributes and all(same(x, y, twins, depth - 1) for x, y in pairs)

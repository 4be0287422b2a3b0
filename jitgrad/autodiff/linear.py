"""Products with the Jacobian between nodes, from either side.

Forward mode has no rules of its own. The backward pass is linear in its seeds, so its own backward pass, from the
gradients to the seeds, multiplies by the Jacobian itself. The first pass's values are never needed, so never computed.
"""

from collections.abc import Sequence
from contextvars import ContextVar

from jitgrad.autodiff.backward import backward_from
from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors

Parts = Sequence[Node | None]  # None stands for zeros

# True during a backward pass that is made only to be transposed.
transposing = ContextVar("transposing", default=False)


class WrongMode(TraceError):
    """One of forward and reverse mode cannot pass through this function, though the other may."""


def filled(parts: Parts, likes: Sequence[Node]) -> list[Node]:
    return [part or build.zeros(like) for part, like in zip(parts, likes, strict=True)]


def pullback(results: Parts, seeds: Parts, sources: Sequence[Node]) -> list[Node | None]:
    """The seeds times the Jacobian."""
    pairs = [(y, seed) for y, seed in zip(results, seeds, strict=True) if y and seed and y.dtype.kind == "f"]
    return backward_from(pairs, sources)


def _is_loop_mask(x: Node) -> bool:
    """A scan's gradient returns masks beside its values. They come from a node that has the seeds, but ignore those."""
    return x.op == "item" and x.dtype == build.BOOL and x.inputs[0].op == "scan"


def pushforward(results: Sequence[Node], sources: Sequence[Node], tangents: Parts) -> list[Node | None]:
    """The Jacobian times the tangents."""
    moving = [(x, tangent) for x, tangent in zip(sources, tangents, strict=True) if tangent]
    seeds = [build.marker("identity", build.zeros(y)) for y in results]
    token = transposing.set(True)
    try:
        gradients = pullback(results, seeds, [x for x, _ in moving])
    finally:
        transposing.reset(token)
    found = pullback(gradients, [tangent for _, tangent in moving], seeds)
    reached = ancestors(filter(None, found), lambda x: x.number >= seeds[0].number and not _is_loop_mask(x))
    if not {*seeds}.isdisjoint(reached):
        raise error(WrongMode, "forward mode cannot use a custom gradient that is not linear in dy: use jg.vjp")
    return found

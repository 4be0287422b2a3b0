"""Forward mode, which has no rules of its own.

The backward pass is linear in its seeds, so its own backward pass, from the gradients to the seeds, multiplies by the
Jacobian itself. The first pass's values are never needed, so never computed.
"""

from collections.abc import Sequence
from typing import Any

from jitgrad.autodiff.backward import Parts, is_differentiable, pullback
from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitive import Risk
from jitgrad.trace.scope import active, replayed, setting


class WrongMode(TraceError):
    """Forward mode cannot pass through this function, though reverse mode may."""


def filled(parts: Parts, likes: Sequence[Any]) -> list[Node]:
    return [part or build.zeros(like) for part, like in zip(parts, likes, strict=True)]


def require_linear(gradients: Nodes, seeds: Nodes) -> None:
    """For the rules that users write. A linear one's own gradient has no use for the values of its seeds."""
    found = pullback(gradients, [build.parameter(x) for x in gradients], seeds)
    start, moved = min(x.number for x in seeds), {*seeds}
    for x in ancestors(gradients, lambda x: x.number >= start):
        moved.update([x] if not moved.isdisjoint(x.inputs) else [])
    if not (
        all(map(is_differentiable, moved))
        and {*seeds}.isdisjoint(ancestors(filter(None, found), lambda x: x.number >= start))
    ):
        raise error(WrongMode, "forward mode cannot use a custom gradient that is not linear in dy: use jg.vjp")


def _pushforward(results: Nodes, sources: Nodes, tangents: Nodes, risk: Risk) -> Parts:
    seeds = [build.marker("identity", build.zeros(y)) for y in results]
    with setting(active, transposing=True):
        gradients = pullback(results, seeds, sources)
    return pullback(gradients, tangents, seeds, [risk] * len(seeds))


def pushforward(results: Nodes, sources: Nodes, tangents: Parts, risk: Risk = Risk.LINEAR) -> Parts:
    """The Jacobian times the tangents. With a `risk` ahead of them, the results have their masks."""
    moving = [(x, tangent) for x, tangent in zip(sources, tangents, strict=True) if tangent]
    return replayed(_pushforward, results, [x for x, _ in moving], [tangent for _, tangent in moving], risk)

"""What gradients from outside the registry share: a `bundle` node that carries its own rule.

Loops and `vmap` copy nodes, so the rule of a bundle may use only the node's own operands. Whatever else it needs
is kept as a closed body, with the outer nodes that the body reads as further operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.autodiff.rules import Rule
from jitgrad.errors import Line, error
from jitgrad.graph import build
from jitgrad.graph.body import Body, enclosed
from jitgrad.graph.node import Node, ancestors
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.bodies import Nodes, is_literal
from jitgrad.trace.scope import current


def with_rule(rule: Rule, results: Sequence[Array], operands: Nodes) -> list[Array]:
    """The results, with gradients that go to the operands by `rule` and in no other way."""
    values = build.items(build.bundle([lift(y) for y in results], *operands, rule=rule))
    return [Array(node, weak=y.weak) for node, y in zip(values, results)]


def made_since(
    start: int, roots: Nodes, wanted: Callable[[Node], bool] = lambda node: True
) -> tuple[list[Node], list[Node]]:
    """The nodes under the roots that were computed from node number `start` on, and the others that they read."""
    reads = {node for watcher in current().watchers for node in watcher.values()}

    def is_own(x: Node) -> bool:
        return is_literal(x) or (x.number >= start and bool(x.inputs) and x not in reads)

    own = ancestors(roots, lambda x: is_own(x) and wanted(x))
    read = dict.fromkeys([*(x for node in own for x in node.inputs), *roots])
    return own, [x for x in read if not is_own(x) and wanted(x)]


def closed_since(start: int, parameters: Nodes, results: Nodes, checks: Nodes = ()) -> tuple[Body, list[Node]]:
    """A body for what was computed from node number `start` on, and the outer nodes that follow `parameters`.

    Unlike `bodies.closed`, it copies code that has run in the scope itself, with its assignments and its values.
    """
    roots = [*results, *checks]
    outer: dict[Node, Node] = {}
    found = enclosed(parameters, made_since(start, roots)[0], roots, outer)
    return Body([*parameters, *outer.values()], [found[x] for x in results], [found[x] for x in checks]), list(outer)


def filled(dys: Sequence[Array | None], ys: Sequence[Any]) -> list[Array]:
    """The gradients of some values, with zeros for those that have none."""
    return [Array(build.zeros(y)) if dy is None else dy for dy, y in zip(dys, ys)]


def fitted(given: Any, x: Any, name: str, line: Line, spread: Sequence[int] | None = None) -> Array | None:
    """A user's gradient for `x`, checked. If `x` was broadcast to the shape `spread`, it may have that shape."""
    if given is None or x.dtype.kind != "f":
        return None
    gradient = as_array(given).astype(x.dtype)
    if gradient.shape == x.shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(x.shape)) + x.shape
    if (
        gradient.shape == spread
        and len(padded) == gradient.ndim
        and all(a in (1, b) for a, b in zip(padded, gradient.shape))
    ):
        return gradient.sum(tuple(i for i, length in enumerate(padded) if length == 1)).reshape(x.shape)
    raise error(ValueError, f"{name} returned a gradient of shape {gradient.shape} for an input of {x.shape}", line)

"""What gradients from outside the registry share: a `bundle` node that carries its own rule.

Loops and `vmap` copy nodes, so the rule of a bundle may use only the node's own operands. Whatever else it needs
is kept as a closed body, with the outer nodes that the body reads as further operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.autodiff.linear import require_linear
from jitgrad.errors import Line, error
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, enclosed
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Primitive, Risk, Rule, primitive
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.scope import active, current, replayed


@primitive("bundle")
class Bundle(Primitive):
    """A marker of several values. The inputs are those, and then the operands of the attribute `rule`."""

    several = True

    def operands(self, node: Node) -> tuple[Node, ...]:
        return node.inputs[len(node.attributes["outputs"]) :]

    def derivative(self, *arrays: Any, rule: Rule, risk: Risk = Risk.NONE, **wanted: Any) -> Sequence[Any]:
        return rule(*arrays, **wanted)

    def risk(self, node: Node) -> Risk:
        return node.attributes.get("risk", Risk.NONLINEAR)

    def batch(self, *arguments: Any) -> None:
        return None

    def cost(self, node: Node) -> float:
        return 0


def with_rule(rule: Rule, results: Sequence[Array], operands: Nodes, **attributes: Risk) -> list[Array]:
    """The results, with gradients that go to the operands by `rule` and in no other way."""
    values = build.items(build.bundle([lift(y) for y in results], *operands, rule=rule, **attributes))
    return [Array(node, weak=y.weak) for node, y in zip(values, results)]


def variable_reads() -> list[Node]:
    return [node for watcher in current().watchers for node in watcher.values()]


def made_since(start: int, reads: Nodes) -> Callable[[Node], bool]:
    """Tells the nodes that were computed from number `start` on. The reads of Variables are not among them."""
    outer = set(reads)
    return lambda x: x.number >= start and bool(x.inputs) and x not in outer


def _closed(start: int, reads: Nodes, parameters: Nodes, results: Nodes, checks: Nodes) -> tuple[Body, list[Node]]:
    (body,), outer = enclosed(parameters, [(results, checks)], made_since(start, reads), {})
    return body, outer


def closed_since(start: int, parameters: Nodes, results: Nodes, checks: Nodes = ()) -> tuple[Body, list[Node]]:
    """A body for code that has run in the scope itself, and the outer nodes that follow `parameters`."""
    return replayed(_closed, start, variable_reads(), parameters, results, checks)


def as_users_rule(
    rule: Callable[[list[Array]], Sequence[Array | None]], dys: Sequence[Array | None], ys: Sequence[Array]
) -> Sequence[Array | None]:
    """Applies a rule that the user wrote, which takes zeros for the values that have no gradient."""
    seeds = [build.marker("identity", build.zeros(y) if dy is None else dy.node) for dy, y in zip(dys, ys)]
    parts = rule(list(map(Array, seeds)))
    if active.transposing and (floats := [x for x in seeds if x.dtype.kind in "fc"]):
        require_linear([lift(part) for part in parts if part is not None], floats)
    return parts


def fitted(given: Any, x: Any, name: str, line: Line, spread: Sequence[int] | None = None) -> Array | None:
    """A user's gradient for `x`, checked. If `x` was broadcast to the shape `spread`, it may have that shape."""
    if given is None or x.dtype.kind not in "fc":
        return None
    gradient = (as_array(given) if x.dtype.kind == "c" else as_array(given).real).astype(x.dtype)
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

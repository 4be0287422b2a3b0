"""What `where` did not select contributes nothing, even if its derivative is infinite or NaN.

The rule of `where` zeroes the gradient of the other branch, but the next rule may multiply that zero by infinity.
So a gradient of the form `where(mask, g, 0)` keeps that form through elementwise rules. Zeros from anywhere else get
no such help: `0 * inf` stays NaN, since the true derivative is then unknown.
"""

from jitgrad.graph import build
from jitgrad.graph.node import Node

_DEPTH = 8  # views and sums between a `where` and the elementwise op that fed it


def _selection(gradient: Node) -> tuple[Node, Node] | None:
    if gradient.op == "where":
        condition, a, b = gradient.inputs
        if build.is_constant(b, 0):
            return condition, a
        if build.is_constant(a, 0):
            return build.elementwise("invert", condition), b
    return None


def mask_of(gradient: Node, depth: int = _DEPTH) -> Node | None:
    """A condition that is false only where a `where` has zeroed the gradient."""
    if selection := _selection(gradient):
        return selection[0]
    if not depth or not gradient.size or (gradient.op not in build.VIEWS and gradient.op != "sum"):
        return None
    mask = mask_of(gradient.inputs[0], depth - 1)
    if mask is None or not mask.size:
        return None
    return Node(
        "max" if gradient.op == "sum" else gradient.op, (mask,), gradient.shape, build.BOOL, gradient.attributes
    )


def masked(mask: Node, gradient: Node) -> Node:
    if selection := _selection(gradient):
        mask, gradient = build.elementwise("bitwise_and", mask, selection[0]), selection[1]
    return build.elementwise("where", mask, gradient, build.constant(0, gradient.dtype))


def union(first: Node | None, second: Node | None) -> Node | None:
    """The mask of the sum of two gradients."""
    if first is None or second is None:
        return None
    return first if first is second else build.elementwise("bitwise_or", first, second)

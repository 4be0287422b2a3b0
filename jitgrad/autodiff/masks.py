"""What `where` did not select contributes nothing, even if its derivative is infinite or NaN.

The rule of `where` zeroes the gradient of the other branch, but the next rule may multiply that zero by infinity.
So a gradient of the form `where(mask, g, 0)` keeps that form through elementwise rules. Zeros from anywhere else get
no such help: `0 * inf` stays NaN, since the true derivative is then unknown.

Indexing and a product with bools select too. Their masks cost work, so they are made only in front of a risky op.
"""

from collections.abc import Container

from jitgrad.graph import build
from jitgrad.graph.elementwise import ELEMENTWISE
from jitgrad.graph.node import Node

_DEPTH = 8  # views and sums between a `where` and the elementwise op that fed it
_MOST_SEARCHED = 16
# The derivative may be infinite or NaN at a finite input. Under a gather, so may a product's: its data may have gaps.
_SINGULAR = {"sqrt", "cbrt", "log", "log1p", "divide", "power", "exp", "arcsin", "arccos", "arccosh", "arctanh"}
_PASSING = {*ELEMENTWISE, *build.VIEWS, "gather", "concatenate", "sum", "identity"}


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
    if first.dtype.kind == "f" or second.dtype.kind == "f":
        dtype = first.dtype if first.dtype.kind == "f" else second.dtype
        return build.elementwise("add", build.cast(first, dtype), build.cast(second, dtype))
    return first if first is second else build.elementwise("bitwise_or", first, second)


def is_risky(x: Node, moved: Container[Node] | None = None, products: bool = False) -> bool:
    """Whether a mask on the gradient of `x` would soon reach an op that may turn a zero into NaN."""
    pending = [x]
    for node, _ in zip(pending, range(_MOST_SEARCHED)):
        if moved is None or node in moved:
            plain = node.op in ("divide", "multiply") and build.viewed(node.inputs[1]).op == "constant"
            if not plain and (node.op in _SINGULAR or (products and node.op == "multiply")):
                return True
            if node.op in _PASSING or (node.op == "call" and node.inputs[0] is node.inputs[1]):
                pending += node.inputs
    return False


def picks_from_risky(node: Node, moved: Container[Node]) -> bool:
    return node.op in ("slice", "gather") and is_risky(node.inputs[0], moved, products=node.op == "gather")


def gate_of(node: Node, moved: Container[Node]) -> Node | None:
    """The bools in `x * bools`, if `x` is risky."""
    if node.op == "multiply":
        for x, factor in (node.inputs, node.inputs[::-1]):
            cast = factor if factor in moved else build.viewed(factor)
            if cast.op == "copy" and cast.inputs[0].dtype == build.BOOL and is_risky(x, moved):
                return build.cast(factor, build.BOOL)
    return None


def _is_uniform(mask: Node, axis: int) -> bool:
    if len(mask.shape) < -axis or mask.shape[axis] == 1:
        return True
    if mask.op == "reshape":
        return mask.inputs[0].shape[axis:] == mask.shape[axis:] and _is_uniform(mask.inputs[0], axis)
    if mask.op == "transpose":
        return _is_uniform(mask.inputs[0], mask.attributes["axes"][axis] - len(mask.shape))
    return mask.op in ("broadcast", "invert") and _is_uniform(mask.inputs[0], axis)


def lines_of(mask: Node, axis: int, depth: int = _DEPTH) -> Node | None:
    """A mask of length one on an axis, counted from the end, if this one is known to drop whole lines along it."""
    if mask.size and _is_uniform(mask, axis):
        return build.slice_of(mask, build.along(mask.shape, len(mask.shape) + axis, range(1)))
    if not depth or mask.op not in ("bitwise_and", "bitwise_or"):
        return None
    a, b = (lines_of(x, axis, depth - 1) for x in mask.inputs)
    if a and b:
        return build.elementwise(mask.op, a, b)
    return a or b if mask.op == "bitwise_and" else None

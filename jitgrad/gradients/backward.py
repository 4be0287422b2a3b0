"""The backward pass: visits the nodes between the sources and a result, last first, and applies their rules."""

from collections.abc import Sequence
from typing import Any

from jitgrad.gradients.masks import mask_of, masked, union
from jitgrad.gradients.rules import ELEMENTWISE_RULES, RULES
from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors
from jitgrad.trace.array import Array, lift
from jitgrad.trace.scope import current

_REARRANGING = build.VIEWS | {"concatenate", "sum"}  # their rules are views of the gradient


def _operands(node: Node) -> tuple[Node, ...]:
    """A named call's rule goes straight to its arguments, past its body."""
    return node.inputs[1:] if node.op == "call" else node.inputs


def _name(node: Node) -> str:
    return node.attributes["name"] if node.op in ("call", "routine") else node.op


def _options(node: Node) -> dict[str, Any]:
    if node.op in ("call", "routine"):
        return dict(node.attributes["options"])
    return {name: value for name, value in node.attributes.items() if name != "outputs"}


def _has_gradient(node: Node) -> bool:
    if node.op == "item":
        return node.dtype.kind == "f"
    return (node.dtype.kind == "f" or node.op in build.SEVERAL) and _name(node) in RULES


def _paths(result: Node, sources: Sequence[Node]) -> dict[Node, None]:
    """The nodes through which a source can move the result, in order."""
    starts = set(sources)
    oldest = min((node.number for node in sources), default=result.number + 1)
    moved: dict[Node, None] = {}
    for node in ancestors([result], lambda node: node.number >= oldest):
        if node in starts or (_has_gradient(node) and any(x in moved for x in _operands(node))):
            moved[node] = None
    return moved


def backward(result: Node, seed: Node, sources: Sequence[Node]) -> list[Node | None]:
    """The gradient of `sum(result * seed)` for each source, or None where no path joins them."""
    scope, moved = current(), _paths(result, sources)
    gradients: dict[Node, tuple[Node, Node | None]] = {result: (seed, None)}  # each with its mask
    picked: dict[Node, dict[int, Array]] = {}  # the gradients of the items of a node with several values
    outer_line = scope.blamed
    try:
        for node in reversed(moved):
            operands = _operands(node)
            if (node not in gradients and node not in picked) or not any(x in moved for x in operands):
                continue
            scope.blamed = node.line
            dy, mask = gradients.get(node, (node, None))
            if node.op == "item":
                dys, index = picked.setdefault(operands[0], {}), node.attributes["index"]
                dys[index] = dys[index] + Array(dy) if index in dys else Array(dy)
                continue
            rule, inputs = RULES[_name(node)], map(Array, operands)
            if node in picked:
                ys, wanted = list(map(Array, build.items(node))), tuple(x in moved for x in operands)
                parts = rule(list(map(picked[node].get, range(len(ys)))), ys, *inputs, wanted=wanted, **_options(node))
            else:
                if mask is not None and node.op in _REARRANGING and mask_of(dy) is None:
                    dy = masked(mask, dy)  # the mask of a sum of gradients has to travel inside it
                parts = rule(Array(dy), Array(node), *inputs, **_options(node))
            for x, part in zip(operands, parts, strict=True):
                if x in moved and part is not None:
                    gradient = lift(part, x.dtype)
                    if mask is not None and gradient is not dy and _name(node) in ELEMENTWISE_RULES:
                        gradient = masked(mask, gradient)
                    part_mask = mask if gradient is dy else mask_of(gradient)
                    if x in gradients:
                        earlier, earlier_mask = gradients[x]
                        gradient, part_mask = (
                            build.elementwise("add", earlier, gradient),
                            union(earlier_mask, part_mask),
                        )
                    gradients[x] = Array(gradient).node, part_mask
    finally:
        scope.blamed = outer_line
    return [gradients[x][0] if x in gradients and x in moved else None for x in sources]

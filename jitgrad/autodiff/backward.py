"""The backward pass: visits the nodes between the sources and a result, last first, and applies their rules."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff import plain
from jitgrad.autodiff.masks import gate_of, lines_of, mask_of, masked, picks_from_risky, union
from jitgrad.autodiff.rules import ELEMENTWISE_RULES, RULES, Rule
from jitgrad.graph import build
from jitgrad.graph.evaluate import evaluate, evaluate_all
from jitgrad.graph.node import Node
from jitgrad.graph.origin import BACKWARD, in_phase
from jitgrad.trace.array import Array, lift
from jitgrad.trace.scope import active, current, overriding

Seeds = Sequence[tuple[Node, Node]]  # results, each with its gradient

_REARRANGING = build.VIEWS | {"concatenate", "sum", "item"}  # their rules are views of the gradient
_NAMED = ("call", "routine")
_ALONG_ROWS = ("softmax", "log_softmax", "logsumexp", "prod")
_NORMS = ("standardise", "unit_mean_square")  # too common beside a `where` to pay for a search of each row


def _operands(node: Node) -> tuple[Node, ...]:
    """The rule of a named call or a bundle goes straight to its arguments, past its body."""
    if node.op == "call":
        return node.inputs[1:]
    return node.inputs[len(node.attributes["outputs"]) :] if node.op == "bundle" else node.inputs


def _name(node: Node) -> str:
    return node.attributes["name"] if node.op in _NAMED else node.op


def _rule(node: Node) -> tuple[Rule, dict[str, Any]]:
    """The node's rule, and the options that it takes."""
    if node.op in _NAMED:
        return RULES[node.attributes["name"]], dict(node.attributes["options"])
    if node.op == "bundle":
        return node.attributes["rule"], {}
    if node.op in build.SEVERAL:
        return RULES[node.op], {name: value for name, value in node.attributes.items() if name != "outputs"}
    return RULES[node.op], node.attributes


def _has_gradient(node: Node) -> bool:
    if node.dtype.kind == "f":
        return node.op in RULES or node.op == "item" or _name(node) in RULES
    return node.op == "bundle" or (node.op in build.SEVERAL and _name(node) in RULES)


def _paths(results: Sequence[Node], sources: Sequence[Node], oldest: int) -> tuple[set[Node], list[Node]]:
    """The nodes that a source can move, and in order those of them that have such an operand."""
    moved, steps = set(sources), []
    oldest = max(oldest, min(node.number for node in sources))
    operands: dict[Node, tuple[Node, ...]] = {}
    pending = list(results)
    for node in pending:
        if node not in operands and node.number >= oldest and _has_gradient(node):
            operands[node] = _operands(node)
            pending += operands[node]
    for node in sorted(operands, key=operator.attrgetter("number")):
        if not moved.isdisjoint(operands[node]):
            moved.add(node)
            steps.append(node)
    return moved, steps


class _Totals(dict[Node, tuple[Node, Node | None]]):
    """The gradient of each node so far, with its mask.

    A floating-point mask counts the times that each element was picked: many small slices then add up as cheaply as
    their gradients do.
    """

    def __init__(self) -> None:
        self.chosen: set[Node] = set()  # whose masks are from a `where`, not only from a kink such as that of `relu`

    def add(self, x: Node, gradient: Node, mask: Node | None) -> None:
        if x in self:
            earlier, earlier_mask = self[x]
            gradient, mask = build.elementwise("add", earlier, gradient), union(earlier_mask, mask)
        self[x] = gradient if gradient.line else Array(gradient).node, mask


def backward_from(seeds: Seeds, sources: Sequence[Node], oldest: int = 0, final: bool = False) -> list[Node | None]:
    """The gradient of the total of `sum(result * seed)` for each source, or None where no path joins them.

    Nodes numbered below `oldest` count as constants. A `final` gradient is eager, and need not be differentiable.
    """
    if not sources:
        return []
    moved, steps = _paths([result for result, _ in seeds], sources, oldest)
    scope, totals = current(), _Totals()
    picked: dict[Node, dict[int, Array]] = {}  # the gradients of the items of a node with several values
    outer_line, final = scope.blamed, final and not active.nans  # plain arrays do not say where they came from
    for result, seed in seeds:
        totals.add(result, seed, mask_of(seed))
        totals.chosen.add(result)
    try:
        # An override belongs to the forward ops that ran under it.
        with overriding(None), np.errstate(all="ignore"):
            for node in _left_by_plain_arrays(steps, sources, moved, totals) if final else reversed(steps):
                scope.blamed = in_phase(BACKWARD, node.line, _name(node))
                if node in totals:
                    _step(node, moved, totals, picked)
                elif node in picked:
                    _step_of_several(node, moved, totals, picked.pop(node))
    finally:
        scope.blamed = outer_line
    return [totals[x][0] if x in totals else None for x in sources]


def _left_by_plain_arrays(
    steps: Sequence[Node], sources: Sequence[Node], moved: set[Node], totals: _Totals
) -> Iterator[Node]:
    """Takes the steps, last first, that need no nodes. It yields each other one, with its gradient in `totals`."""
    values: dict[Node, Any] = {}

    def hand_over(node: Node) -> None:
        if node in values:
            value = np.asarray(values.pop(node))
            totals.add(node, Node("data", (), node.shape, node.dtype, {"spare": True}, node.line, value), None)

    kept = set(sources)
    suited = {node for node in steps if plain.suits(node, moved)}
    evaluate_all(plain.needed(suited, moved))
    for node in reversed(steps):
        if node in totals:
            hand_over(node)
            if node in suited and (totals[node][1] is None or (node.op == "matmul" and node not in totals.chosen)):
                values[node] = evaluate(totals.pop(node)[0]).view()  # the node owns it
        if node in suited and node in values:
            dy = values[node] if node in kept else values.pop(node)
            for x, part in zip(node.inputs, plain.parts(dy, node, moved)):
                if x in moved:
                    values[x] = values[x] + part if x in values else part
        else:
            hand_over(node)
            yield node
    for node in sources:
        hand_over(node)


def _step(node: Node, moved: set[Node], totals: _Totals, picked: dict[Node, dict[int, Array]]) -> None:
    dy, mask = totals[node]
    operands = _operands(node)
    if mask is not None and mask.dtype.kind == "f":
        mask = build.cast(mask, build.BOOL)
        dy = masked(mask, dy)
    elif mask is not None and node.op in _REARRANGING and mask_of(dy) is None:
        dy = masked(mask, dy)  # the mask of a sum of gradients has to travel inside it
    if node.op == "item":
        dys, index = picked.setdefault(operands[0], {}), node.attributes["index"]
        dys[index] = dys[index] + Array(dy) if index in dys else Array(dy)
        return
    rule, options = _rule(node)
    chosen = mask is not None and node in totals.chosen
    if chosen or node.op == "where":
        totals.chosen.update(operands)
    if picks_from_risky(node, moved):  # the rule, applied to ones, counts the times that each element was picked
        picks = build.constant(1, node.dtype, node.shape) if mask is None else build.cast(mask, node.dtype)
        gradient, count = (rule(Array(y), Array(node), *map(Array, operands), **options)[0] for y in (dy, picks))
        totals.add(operands[0], gradient.node, count.node)
        totals.chosen.add(operands[0])
        return
    inputs, masks = operands, _operand_masks(node, mask, chosen, moved, totals)
    if node.op == "matmul":  # dropped data may hold NaN, which must not reach the other side's gradient
        masks = [None if lines is None or _is_state(x) else lines for x, lines in zip(operands, masks)]
        inputs = tuple(x if lines is None else masked(lines, x) for x, lines in zip(operands, masks))
    parts = rule(Array(dy), Array(node), *map(Array, inputs), **options)
    for x, part, kept in zip(operands, parts, masks, strict=True):
        if x in moved and part is not None:
            gradient = lift(part, x.dtype)
            if gradient is dy:
                totals.add(x, dy, mask)
            else:
                gradient = gradient if kept is None else masked(kept, gradient)
                totals.add(x, gradient, mask_of(gradient))


def _operand_masks(node: Node, mask: Node | None, chosen: bool, moved: set[Node], totals: _Totals) -> list[Node | None]:
    """The mask that each operand's gradient takes, given that of the node's own."""
    name, operands = _name(node), _operands(node)
    if gate := gate_of(node, moved):
        return [gate if mask is None else build.elementwise("bitwise_and", mask, gate)] * 2
    if mask is not None and chosen:
        options = _rule(node)[1]
        if name == "matmul":
            return [lines_of(mask, -1), lines_of(mask, -2)]  # a dropped row of the left side, or column of the right
        if name in _ALONG_ROWS and mask.size:
            if not lines_of(mask, -1):  # as after dropout, which seldom drops a whole row
                totals.chosen.difference_update(operands)
            return [lift(np.any(Array(mask), options.get("axis", options.get("axes")), keepdims=True))]
        if name in _NORMS and options["axes"] == (len(node.shape) - 1,):
            return [lines_of(mask, -1)]
    return [mask if name in ELEMENTWISE_RULES else None] * len(operands)


def _is_state(x: Node) -> bool:
    return build.underlying(x).op == "variable"


def _step_of_several(node: Node, moved: set[Node], totals: _Totals, dys: dict[int, Array]) -> None:
    operands, ys = _operands(node), list(map(Array, build.items(node)))
    rule, options = _rule(node)
    wanted = tuple(x in moved for x in operands)
    parts = rule(list(map(dys.get, range(len(ys)))), ys, *map(Array, operands), wanted=wanted, **options)
    for x, part in zip(operands, parts, strict=True):
        if x in moved and part is not None:
            gradient = lift(part, x.dtype)
            totals.add(x, gradient, mask_of(gradient))

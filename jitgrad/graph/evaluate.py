"""Runs nodes in NumPy. Eager code runs on this, and constants are folded with it."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.graph.node import Node

Value = Any  # an ndarray, or a list of them for a node with several values

_SMALL = 1024  # elements, which are not worth freeing early


def computed(node: Node) -> Node:
    """The node that computes this one's value, under any markers."""
    while True:
        if node.primitive.marker:
            node = node.inputs[0]
        elif node.op == "item" and node.inputs[0].op == "bundle":
            node = node.inputs[0].inputs[node.attributes["index"]]
        else:
            return node


def needed(roots: Iterable[Node], known: Container[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes to compute for these roots, inputs first, and the known ones that they start from."""
    found, inputs, pending = set(), {}, list(roots)
    for node in map(computed, pending):
        if node in known:
            inputs[node] = node
        elif node not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=operator.attrgetter("number")), list(inputs)


def applied(node: Node, inputs: Sequence[Value]) -> Value:
    value = node.primitive.evaluate(*inputs, **node.attributes)
    return value if node.primitive.several else np.asarray(value, node.dtype)


def _operands(node: Node) -> list[Node]:
    """A ufunc broadcasts by itself, as long as one operand has the whole shape."""
    inputs = list(map(computed, node.inputs))
    broadcasts = isinstance(node.primitive.evaluate, np.ufunc) or node.op == "where"
    if node.primitive.elementwise and broadcasts and any(x.op != "broadcast" for x in inputs):
        return [computed(x.inputs[0]) if x.op == "broadcast" else x for x in inputs]
    return inputs


class Plan:
    """The steps from the values of some nodes to those of others. A large value is freed after its last use."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], checks: Sequence[Node] = ()) -> None:
        slots = {x: i for i, x in enumerate(inputs)}
        nodes, outputs = needed([*checks, *outputs], slots)[0], list(map(computed, outputs))
        slots |= {x: i for i, x in enumerate(nodes, len(inputs))}
        self._blank: list[Value] = [None] * len(nodes)
        self._outputs = [slots[x] for x in outputs]
        self._steps: list[tuple[int, Callable[..., Any], Any, np.dtype | None, list[int]]] = []
        live = {*outputs, *checks}
        for node in reversed(nodes):
            if node.op == "constant":
                self._blank[slots[node] - len(inputs)] = value = applied(node, ())
                value.flags.writeable = False
            elif node in live:
                operands, function = _operands(node), node.primitive.evaluate
                places = [slots[x] for x in operands]
                first = places[0] if places else 0
                fetch = operator.itemgetter(*places if len(places) > 1 else [slice(first, first + len(places))])
                freed = [slots[x] for x in operands if x not in live and (x.size > _SMALL or x.primitive.several)]
                function = partial(function, **node.attributes) if node.attributes else function
                self._steps.append(
                    (slots[node], function, fetch, None if node.primitive.several else node.dtype, freed)
                )
                live.update(operands)
        self._steps.reverse()

    def __call__(self, *inputs: Value) -> list[Value]:
        values, as_array = [*inputs, *self._blank], np.asarray
        for slot, function, fetch, dtype, freed in self._steps:
            value = function(*fetch(values))
            values[slot] = value if dtype is None else as_array(value, dtype)
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in self._outputs]


def evaluate(root: Node) -> np.ndarray:
    """The value of a node whose leaves hold their own."""
    with np.errstate(all="ignore"):
        return Plan((), [root])()[0]

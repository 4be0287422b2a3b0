"""Runs nodes in NumPy. Eager code runs on this, and constants are folded with it."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.graph.node import Node

Value = Any  # an ndarray or a NumPy scalar, or a list of them for a node with several values

_SMALL = 1024  # elements, which are not worth freeing early
# On NumPy's scalars these take a tenth of the time of the functions that they stand for.
_ON_SCALARS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.less: operator.lt,
    np.greater: operator.gt,
    np.equal: operator.eq,
    np.where: lambda condition, a, b: a if condition else b,
}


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


def applied(node: Node, *inputs: Value) -> Value:
    value = node.primitive.evaluate(*inputs, **node.attributes)
    return value if node.primitive.several else np.asarray(value, node.dtype)


def _step(node: Node) -> tuple[Callable[..., Value], Sequence[Node]]:
    """A function for the node, and its arguments. A ufunc broadcasts by itself, if one operand has the whole shape."""
    function, inputs = node.primitive.evaluate, list(map(computed, node.inputs))
    if not (node.primitive.elementwise and (type(function) is np.ufunc or function is np.where)):
        return partial(applied, node), inputs
    if not node.shape:
        return _ON_SCALARS.get(function, function), inputs
    small = [computed(x.inputs[0]) if x.op == "broadcast" else x for x in inputs]
    return function, small if any(map(operator.is_, small, inputs)) else inputs


class Plan:
    """The steps that compute some roots. `nodes` are those that are `needed` for them."""

    def __init__(self, nodes: Sequence[Node], roots: Iterable[Node]) -> None:
        self._constants: dict[Node, Value] = {}
        self._steps: list[tuple[Node, Callable[..., Value], Sequence[Node], Sequence[Node]]] = []
        live = set(map(computed, roots))
        for node in reversed(nodes):
            if node.op == "constant":
                self._constants[node] = node.attributes["value"]
            elif node in live:
                function, inputs = _step(node)
                last = []
                for x in inputs:
                    if x not in live:
                        live.add(x)
                        last += [x] if x.primitive.several or (x.shape and x.size > _SMALL) else ()
                self._steps.append((node, function, inputs, last))
        self._steps.reverse()

    def run(self, values: dict[Node, Value], kept: Container[Node] = ()) -> dict[Node, Value]:
        """Adds to the values of its inputs. A large one is dropped after its last use, unless it is to be kept."""
        values.update(self._constants)
        value_of = values.__getitem__
        for node, function, inputs, last in self._steps:
            values[node] = function(*map(value_of, inputs))
            for x in last:
                if x not in kept:
                    del values[x]
        return values


@np.errstate(all="ignore")
def evaluate(root: Node) -> np.ndarray:
    """The value of a node whose leaves hold their own."""
    return np.asarray(Plan(needed([root], ())[0], [root]).run({})[computed(root)])

"""Eager assignments that change a part of a Variable, at the cost of that part."""

import operator
from typing import Any

import numpy as np

from jitgrad.graph.evaluate import computed
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.updates import positions, shared_line
from jitgrad.graph.sizes import slices
from jitgrad.trace.storage import Loan, Storage


def _updates(node: Node, storage: Storage, values: dict[Node, Any]) -> list[Node] | None:
    """Those that lead from the value in memory to this one, if that is all that it takes."""
    found = []
    while type(value := values.get(node := computed(node))) is not Loan:
        if not (node.primitive.update or node.op == "reshape"):
            return None
        found += [node] * node.primitive.update
        node = node.inputs[0]
    return found[::-1] if value.storage is storage and value.is_current else None


def _add(array: np.ndarray, key: Any, amount: np.ndarray) -> None:
    array[key] += amount


def _key(node: Node, index: np.ndarray) -> Any:
    axis = node.attributes["axis"]
    if (line := shared_line(index, axis)) is None:
        return positions(node.shape, index, axis)
    return (*[slice(None)] * axis, np.minimum(np.maximum(line, 0), node.shape[axis] - 1))


@np.errstate(all="ignore")
def store(node: Node, storage: Storage, trace: Any) -> None:
    """Gives a Storage the value of a node of an eager trace."""
    if (updates := _updates(node, storage, trace.values)) is None:
        storage.write(np.asarray(trace.evaluate([node])[0]))
        if not computed(node).primitive.update:
            return
    else:
        operands = iter(trace.evaluate([y for x in updates for y in x.inputs[1:]]))
        change: Any
        for x in updates:
            if x.primitive.indexed:
                key, change = _key(x, next(operands)), np.add.at if x.op == "scatter" else operator.setitem
            else:
                key, change = slices(x.attributes["window"]), _add if x.attributes["add"] else operator.setitem
            storage.update(x.shape, key, next(operands), store=change)
    trace.values[computed(node)] = storage.lent()

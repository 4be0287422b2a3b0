"""Runs nodes in NumPy. Eager code runs on this, and constants are folded with it."""

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jitgrad.graph.node import Node
from jitgrad.graph.symbolic import pin

Value = Any  # an ndarray or a NumPy scalar, or a list of them for a node with several values
Runner = Callable[..., list[Value]]

_INTERPRETED_RUNS = 3  # of a plan, which is then written out as Python
_SMALL = 1024  # elements, which are not worth freeing early
_number = operator.attrgetter("number")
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
    return sorted(found, key=_number), list(inputs)


def applied(node: Node, *inputs: Value) -> Value:
    return _bound(node)(*inputs)


def _bound(node: Node) -> Callable[..., Value]:
    """The node's value, as a function of its inputs' values."""
    primitive, dtype = node.primitive, node.dtype
    function = partial(primitive.evaluate, **node.attributes)
    return function if primitive.several or primitive.view else lambda *inputs: np.asarray(function(*inputs), dtype)


def _same(x: Value) -> Value:
    return x


def _step(node: Node) -> tuple[Callable[..., Value], Sequence[Node]]:
    """A function for the node, and its arguments. A ufunc broadcasts by itself, if one operand has the whole shape."""
    function, inputs = node.primitive.evaluate, node.inputs
    if node.primitive.elementwise and (type(function) is np.ufunc or function is np.where):
        if not node.shape:
            return _ON_SCALARS.get(function, function), inputs
        small = [x.inputs[0] if x.op == "broadcast" else x for x in inputs]
        return function, small if any(map(operator.is_, small, inputs)) else inputs
    if node.op == "constant":
        return itertools.repeat(pin(node.attributes["value"])).__next__, ()
    return (_bound(node), inputs) if (source := computed(node)) is node else (_same, (source,))


@lru_cache(maxsize=256)
def _code(source: str) -> Any:
    return compile(source, "<jitgrad>", "exec")


class Plan:
    """Computes some nodes from those that are known. `run` takes values for `inputs`, and gives those of `outputs`.

    A large value is freed after its last use. Both lists may change during the first runs.
    """

    def __init__(self, outputs: Iterable[Node], known: Container[Node]) -> None:
        self.outputs, self._runs = list(outputs), 0
        steps, inputs, pending = {}, {}, self.outputs.copy()
        for node in pending:
            if node in known:
                inputs[node] = node
            elif node not in steps:
                steps[node] = step = _step(node)
                pending += step[1]
        self.inputs, self.steps = list(inputs), {x: steps[x] for x in sorted(steps, key=_number)}

    def _last_uses(self) -> dict[Node, list[Node]]:
        """The large values that each step is the last to use."""
        large = {x for x in self.steps if math.prod(x.shape) > _SMALL or x.primitive.several}.difference(self.outputs)
        found: dict[Node, list[Node]] = {}
        for node, (_, inputs) in reversed(self.steps.items()) if large else ():
            if last := large.intersection(inputs):
                found[node] = sorted(last, key=_number)
                large -= last
        return found

    def run(self, *given: Value) -> list[Value]:
        self._runs += 1
        if self._runs > _INTERPRETED_RUNS:
            vars(self)["run"] = self._written_out()
            return self.run(*given)
        values, last = dict(zip(self.inputs, given)), self._last_uses()
        value_of = values.__getitem__
        for node, (function, inputs) in self.steps.items():
            values[node] = function(*map(value_of, inputs))
            if node in last:
                for x in last[node]:
                    del values[x]
        return list(map(value_of, self.outputs))

    def _written_out(self) -> Runner:
        """A function with a line for each step, which takes a fifth of the time of the loop over them."""
        names, last = {x: f"x{i}" for i, x in enumerate([*self.inputs, *self.steps])}, self._last_uses()
        lines = [f"def run({', '.join(f'x{i}' for i in range(len(self.inputs)))}):"]
        space: dict[str, Any] = {"__name__": __name__}
        for node, (function, inputs) in self.steps.items():
            name, arguments = names[node], [names[x] for x in inputs]
            if node.op == "constant":
                space[name] = function()
            elif node.primitive.view and arguments[0] in space and node.size <= _SMALL:
                space[name] = np.broadcast_to(function(space[arguments[0]]), node.shape)  # read-only, as runs share it
            else:
                space[f"f{name}"] = function
                lines.append(f"{name} = f{name}({', '.join(arguments)})")
                lines += [f"del {names[x]}" for x in last.get(node, ())]
        exec(_code("\n ".join([*lines, f"return [{', '.join(names[x] for x in self.outputs)}]"])), space)
        return space.pop("run")


@np.errstate(all="ignore")
def evaluate(root: Node) -> np.ndarray:
    """The value of a node whose leaves hold their own."""
    return np.asarray(Plan([root], ()).run()[0])

"""Graph nodes. Eager and compiled code record the same ones, so there is one autodiff for both."""

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitgrad.errors import Line, error
from jitgrad.graph.primitive import PRIMITIVES, Primitive
from jitgrad.graph.sizes import HoldsSizes, Shape

__all__ = ["Failure", "Graph", "Node", "Shape", "ancestors", "building", "describe", "new_node", "next_number"]

next_number = itertools.count().__next__

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_number = operator.attrgetter("number")


class _Building(threading.local):
    line: Line | None = None  # of the nodes that are made without one
    recorder: Callable[..., "Node"] | None = None  # a trace that makes the nodes itself, in place of `make`

    def __init__(self) -> None:
        self.make: Callable[..., Node] = new_node  # or what looks after ragged shapes


class _Fields:
    __slots__ = ("attributes", "dtype", "inputs", "line", "memo", "number", "op", "primitive", "shape")

    op: str  # the primitive's name
    primitive: Primitive
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    attributes: Mapping[str, Any]
    line: Line | None
    number: int  # nodes are numbered as they are made, which is a topological order
    memo: dict[Any, Any]  # facts that follow from the node alone, kept by whoever works them out


def new_node(
    op: str, inputs: tuple["Node", ...], shape: Shape, dtype: np.dtype, attributes: Mapping[str, Any], line: Line | None
) -> "Node":
    node: Any = _Fields()
    node.op = op
    node.primitive = PRIMITIVES[op]
    node.inputs = inputs
    node.shape = shape
    node.dtype = dtype
    node.attributes = MappingProxyType(attributes) if type(attributes) is dict else attributes
    node.line = line
    node.number = next_number()
    node.memo = {}
    node.__class__ = Node  # several times as quick as setting each field past `Node.__setattr__`
    return node


building = _Building()


class Node(_Fields):
    """One application of a primitive."""

    __slots__ = ()

    def __new__(
        cls,
        op: str,
        inputs: tuple["Node", ...],
        shape: Shape,
        dtype: np.dtype,
        attributes: Mapping[str, Any] = _NOTHING,
        line: Line | None = None,
    ) -> "Node":
        return (building.recorder or building.make)(op, inputs, shape, dtype, attributes, line or building.line)

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"a node is immutable, so its {name} cannot change")

    __delattr__ = __setattr__

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {describe(self.shape, self.dtype)}>"

    def with_inputs(self, inputs: tuple["Node", ...]) -> "Node":
        """A new node, except of a leaf, whose identity is its meaning."""
        return Node(self.op, inputs, self.shape, self.dtype, self.attributes, self.line) if inputs else self


class Failure(NamedTuple):
    """What to raise when a run-time check fails. The message has a `{}` for the offending integer, then each size."""

    kind: type[Exception]
    message: str
    line: Line
    sizes: Shape = ()

    def exception(self, value: int) -> Exception:
        return error(self.kind, self.message.format(value, *self.sizes), self.line)


@dataclass
class Graph(HoldsSizes):
    """A traced function. Checks are roots like the results; `writes` holds each Variable's final value."""

    arguments: list[Node]
    results: list[Node]
    writes: dict[Any, Node]
    checks: list[Node]
    losses: Sequence[Node] = ()  # what was differentiated, which no root need depend on

    @property
    def roots(self) -> list[Node]:
        return [*self.checks, *self.results, *self.writes.values()]

    def map(self, replace: Callable[[Node], Node]) -> "Graph":
        """The graph with each root replaced."""
        writes = {variable: replace(node) for variable, node in self.writes.items()}
        return Graph(self.arguments, list(map(replace, self.results)), writes, list(map(replace, self.checks)))


def describe(shape: Shape, dtype: np.dtype) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def ancestors(roots: Iterable[Node], wanted: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, inputs first. The walk stops at nodes that are not wanted."""
    found = set()
    pending = list(roots)
    for node in pending:
        if node not in found and (wanted is None or wanted(node)):
            found.add(node)
            pending += node.inputs
    return sorted(found, key=_number)

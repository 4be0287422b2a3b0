"""Graph nodes. Eager and compiled code record the same ones, so there is one autodiff for both."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import Line, error

Shape = tuple[int, ...]

_counter = itertools.count()


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One application of a primitive. Nodes are numbered as they are made, which is a topological order."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: np.dtype
    attributes: dict[str, Any] = field(default_factory=dict)
    line: Line | None = None
    value: Any = None  # filled in only by eager evaluation
    number: int = field(default_factory=_counter.__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {describe(self.shape, self.dtype)}>"

    def with_inputs(self, inputs: tuple["Node", ...]) -> "Node":
        """A new node, except of a leaf, whose identity is its meaning."""
        if not inputs:
            return self
        return Node(self.op, inputs, self.shape, self.dtype, self.attributes, self.line)


class Failure(NamedTuple):
    """What to raise when a run-time check fails. The message has one `{}`, for the offending integer."""

    kind: type[Exception]
    message: str
    line: Line

    def exception(self, value: int) -> Exception:
        return error(self.kind, self.message.format(value), self.line)


@dataclass
class Graph:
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


def ancestors(roots: Iterable[Node], wanted: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """The roots and all that they depend on, inputs first. The walk stops at nodes that are not wanted."""
    found = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found and wanted(node):
            found.add(node)
            pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.number)

"""Compiles the evaluations that eager code repeats."""

from typing import Any

import numpy as np

from jitgrad import backends
from jitgrad.compiled.entries import entries
from jitgrad.errors import BackendError
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, substituted
from jitgrad.graph.evaluate import Runner, Value, computed, needed
from jitgrad.graph.node import Graph, Node
from jitgrad.lower import lower
from jitgrad.trace.evaluation import Evaluation
from jitgrad.trace.history import BYTES_A_NODE, history
from jitgrad.trace.scope import entered


def _arrays(node: Node) -> list[Node]:
    """A program takes and gives single arrays, so a node with several values stands for its items."""
    return build.items(node) if node.primitive.several else [node]


def _can_fail(node: Node) -> bool:
    return node.op == "check" or any(isinstance(x, Body) and x.checks for x in node.attributes.values())


def _graph(inputs: Nodes, outputs: Nodes) -> Graph:
    found: dict[Node, Node] = {}
    arguments: list[Node] = []
    for x in inputs:
        own = [Node("argument", (), y.shape, y.dtype) for y in _arrays(x)]
        found[x] = build.bundle(own) if x.primitive.several else own[0]
        arguments += own
    nodes = needed(outputs, found)[0]
    for x in nodes:
        found.update((y, found[computed(y)]) for y in x.inputs)
        substituted([x], found)
    results = [y for x in outputs for y in ([build.zeros(x)] if x.op == "check" else _arrays(found[x]))]
    return Graph(arguments, results, {}, [found[x] for x in nodes if _can_fail(x)])


class _Native:
    """Runs an evaluation on the CPU backend."""

    def __init__(self, inputs: Nodes, outputs: Nodes) -> None:
        self._backend = backend = backends.load("cpu")
        with entered(None):
            self._program, self._workspace = lower(_graph(inputs, outputs), backend.TUNING), backend.Workspace()
        self._counts = [len(x.attributes["outputs"]) if x.primitive.several else None for x in outputs]
        self._is_flat = not any(x.primitive.several for x in (*inputs, *outputs))
        self._bind()
        history.size += self._executable.nbytes // BYTES_A_NODE
        history.longest = max(history.longest, self._executable.nbytes // BYTES_A_NODE)

    def _bind(self) -> None:
        self._version, self._executable = entries.version, self._backend.Executable(self._program, self._workspace)

    def run(self, *values: Value) -> Any:
        if self._version is not entries.version:
            self._bind()
        if self._is_flat:
            return self._executable.run(*map(np.asarray, values))
        arrays = [x for value in values for x in (value if type(value) in (list, tuple) else [value])]
        results = iter(self._executable.run(*map(np.asarray, arrays)))
        return [next(results) if count is None else [next(results) for _ in range(count)] for count in self._counts]


def _native(inputs: Nodes, outputs: Nodes) -> Runner | None:
    try:
        return _Native(inputs, outputs).run
    except (BackendError, ImportError, MemoryError, OSError):  # eager code needs no compiler, and goes on in NumPy
        return None


Evaluation.compiler = _native

"""Stacks, in which the gradient of a `while` loop keeps as many steps as were taken.

A stack is an integer: the place in a heap of its top record, which holds a value and the stack below it. Records never
change, so `push` and `pop` are plain functions. An `adjoint` node owns the heap, and no stack outlives that node.

An array of stacks is a batch, with one value for each along the first axes.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Output
from jitgrad.graph.primitives.routines import Routine


class Heap:
    """The records, for code that runs in NumPy."""

    def __init__(self) -> None:
        self.records: list[tuple[int, np.ndarray]] = []

    def __str__(self) -> str:
        return "steps"

    def clear(self) -> list[np.ndarray]:
        self.records.clear()
        return []

    def push(self, stacks: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        start, shape = len(self.records), np.shape(stacks)
        self.records += zip(np.ravel(stacks).tolist(), np.array(values).reshape(-1, *np.shape(values)[len(shape) :]))
        return [np.arange(start, len(self.records)).reshape(shape)]

    def pop(self, stacks: np.ndarray) -> list[np.ndarray]:
        below, values = map(np.array, zip(*[self.records[i] for i in np.ravel(stacks).tolist()]))
        return [below.reshape(np.shape(stacks)), values.reshape(np.shape(stacks) + values.shape[1:])]


class _Open(threading.local):
    heap: Heap | None = None


_open = _Open()


@contextmanager
def new_heap() -> Iterator[None]:
    """A block in which `push` and `pop` are evaluated on a heap of its own."""
    outer, _open.heap = _open.heap, Heap()
    try:
        yield
    finally:
        _open.heap = outer


class Stack(Routine):
    def evaluate(self, *inputs: np.ndarray, outputs: Sequence[Output], **options: object) -> Sequence[np.ndarray]:
        return getattr(_open.heap, self.name)(*inputs) if np.size(inputs[0]) else [np.zeros(*x) for x in outputs]

    def cost(self, node: Node) -> float:
        return node.inputs[-1].size


Stack("clear")  # which only lowering makes
Stack("push")
Stack("pop")


def empty_stack() -> Node:
    return build.constant(0, build.INDEX)


def push(stack: Node, value: Node) -> Node:
    return build.items(build.routine("push", [stack, value], build.outputs_like([stack])))[0]


def pop(stack: Node, like: Node) -> list[Node]:
    """The stack below, and the value on top."""
    return build.items(build.routine("pop", [stack], build.outputs_like([stack, like])))

"""Views, and changes in place.

Nodes never change, so a write makes a new node for the whole of the memory that NumPy would have changed, and every
array that looks at that memory is given its own view of the new node.
"""

import operator
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.evaluate import PRIMITIVES
from jitgrad.graph.node import Node, ancestors, describe
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.operand import Operand, implements
from jitgrad.trace.scope import now


@dataclass(eq=False)
class _Memory:
    """What an array and its views have in common."""

    node: Node  # all of it, as it is now
    born: int  # a node number, which tells whether it is older than a loop's body
    variable: Any = None  # the Variable that it was read from
    in_c_order: bool | None = None  # whether NumPy is sure to lay it out so; worked out when first needed
    arrays: "weakref.WeakValueDictionary[int, Array]" = field(default_factory=weakref.WeakValueDictionary)

    def __post_init__(self) -> None:
        self.first = self.node  # which decides the layout, whatever is written later


class _Alias(NamedTuple):
    """How an array looks at its memory: by one view node applied to an earlier alias, or else at all of it."""

    memory: _Memory
    earlier: "_Alias | None" = None
    step: Node | None = None

    def steps(self) -> list[Node]:
        steps, alias = [], self
        while alias.earlier and alias.step:
            steps.append(alias.step)
            alias = alias.earlier
        return steps[::-1]


class _Seal(threading.local):
    number = -1  # memory that was born before this node cannot change


_seal = _Seal()


@contextmanager
def sealed() -> Iterator[None]:
    """Refuses writes to arrays made before the block, which is traced once however often it will run."""
    outer, _seal.number = _seal.number, now()
    try:
        yield
    finally:
        _seal.number = outer


def _joined(x: Array, alias: _Alias) -> Array:
    x.aliases = alias
    alias.memory.arrays[id(x)] = x
    return x


def _alias(x: Array) -> _Alias:
    return (x if x.aliases else _joined(x, _Alias(_Memory(x.node, x.node.number)))).aliases


def fresh(node: Node) -> Array:
    """A result that NumPy would give as a copy, although the node may be an old one."""
    result = Array(node)
    return _joined(result, _Alias(_Memory(node, _seal.number))) if node.shape and node.number < _seal.number else result


def laid_out(x: Array, order: str) -> Array:
    """Notes the order that was asked for a new array."""
    if order in ("C", "F") and sum(length > 1 for length in x.shape) > 1:
        _alias(x).memory.in_c_order = order == "C"
    return x


def viewable(x: Any) -> Array:
    """`x` as a traced array whose views belong to whatever `x` belongs to."""
    result = as_array(x)
    if isinstance(x, Operand) and not isinstance(x, Array):
        return _joined(result, _Alias(_Memory(result.node, result.node.number, x)))
    if result is not x and not isinstance(x, list | tuple | int | float):
        result.shared = True
    return result


def view(x: Array, node: Node) -> Array:
    """A result that NumPy would give as a view of `x`.

    The node is made from that of `x` by view primitives, and by gathers of a single position.
    """
    result = Array(node, shared=x.shared)
    if x.shared or not (x.shape or x.aliases):  # what cannot change needs no following
        return result
    alias, steps = _alias(x), []
    while node is not x.node:
        steps.append(node)
        node = node.inputs[0]
    for step in reversed(steps):
        alias = _Alias(alias.memory, alias, step)
    return _joined(result, alias)


def _followed(node: Node, steps: list[Node]) -> list[Node]:
    """The node, and its view after each step."""
    nodes = [node]
    for step in steps:
        nodes.append(step.with_inputs((nodes[-1], *step.inputs[1:])))
    return nodes


def _stored(whole: Node, step: Node, part: Node) -> Node:
    """`whole` after `part` is written over the view that `step` takes of it."""
    if step.op == "slice":
        return build.place(whole, part, step.attributes["window"])
    if step.op == "transpose":
        return build.transpose(part, tuple(np.argsort(step.attributes["axes"]).tolist()))
    if step.op == "gather":
        axis, rank = step.attributes["axis"], len(whole.shape)
        places = build.reshape(build.iota(whole.shape[axis]), (whole.shape[axis], *[1] * (rank - axis - 1)))
        return build.elementwise("where", build.elementwise("equal", places, step.inputs[1]), part, whole)
    if whole.size != part.size:
        raise error(ValueError, "a broadcast array or a sliding window view is read-only: write to a .copy() of it")
    return build.reshape(part, whole.shape)


def _merges_axes(step: Node) -> bool:
    before, after = (set(np.cumprod(x.shape).tolist()) | {1} for x in (step.inputs[0], step))
    return step.op == "reshape" and not before <= after


def _in_c_order(memory: _Memory) -> bool:
    """NumPy's results follow the layout of their operands, so anything made from a rearranged array is in doubt."""
    if memory.in_c_order is None:
        sources = ancestors([memory.first], lambda x: sum(length > 1 for length in x.shape) > 1 and x.op != "matmul")
        memory.in_c_order = not any(x.op in ("transpose", "gather") for x in sources)
    return memory.in_c_order


def _examples(alias: _Alias) -> list[np.ndarray]:
    """Arrays with the strides that NumPy would have before and after each step. Their memory is never touched."""
    examples = [np.empty(alias.memory.node.shape, bool)]
    for step in alias.steps():
        op, options = step.op, step.attributes
        if op == "gather":
            op, options = "slice", {"window": tuple(map(range, step.shape))}
        examples.append(np.asarray(PRIMITIVES[op](examples[-1], **options)))
    return examples


def has_gaps(x: Array) -> bool:
    """Whether NumPy's form of `x` would be a view that is not contiguous."""
    return bool(x.aliases and x.aliases.step) and not _examples(x.aliases)[-1].flags.c_contiguous


def _require_certain(alias: _Alias) -> None:
    """A reshape that merges axes is a view or a copy, as the strides fall."""
    steps = alias.steps()
    if not any(map(_merges_axes, steps)):
        return
    for step, example in zip(steps, _examples(alias)):
        if _merges_axes(step) and not (example.flags.c_contiguous and _in_c_order(alias.memory)):
            message = "NumPy may or may not share this memory with a reshaped array: call .copy() on that one"
            raise error(TraceError, f"{message}\n  made at {step.line}")


def _same_view(a: _Alias, b: _Alias) -> bool:
    first, second = ([(step.op, step.attributes, step.inputs[1:]) for step in alias.steps()] for alias in (a, b))
    return a.memory is b.memory and first == second


def holds(x: Array, value: Any) -> bool:
    """Whether `value` is the same view of the same memory, as it is in the store that ends `y[i] += v`."""
    return isinstance(value, Array) and bool(x.aliases and value.aliases) and _same_view(x.aliases, value.aliases)


def write(x: Array, value: Node) -> None:
    """Overwrites `x` with a value of its shape and dtype, and so changes its base and the other views of that."""
    lift(x)
    if x.shared:
        raise error(TraceError, "an argument or a plain array cannot change in place: start with x = x.copy()")
    alias = _alias(x)
    memory, steps = alias.memory, alias.steps()
    variable, arrays = memory.variable, list(memory.arrays.values())
    if variable is None and memory.born < _seal.number:
        raise error(TraceError, "a loop or branch cannot change an array from outside: carry it, and change a .copy()")
    if variable is not None and lift(variable) is not memory.node:
        raise error(TraceError, "the Variable has changed since this view was taken: write v[i] = x on the Variable")
    if len(arrays) > 1 or variable is not None:
        for array in arrays:
            _require_certain(array.aliases)
    elif steps and not any(step.op in ("broadcast", "slide") for step in steps):  # the rest of it is unseen
        x.node = Array(value).node
        _joined(x, _Alias(_Memory(value, memory.born)))
        return
    for whole, step in reversed(list(zip(_followed(memory.node, steps), steps))):
        value = _stored(whole, step, value)
    memory.node = Array(value).node if variable is None else lift(variable.assign(Array(value)))
    for array in arrays:
        array.node = Array(_followed(memory.node, array.aliases.steps())[-1]).node


def require_castable(value: Any, x: Any, fits: bool = True) -> None:
    """NumPy's rule for what an operation may leave in an existing array."""
    if not fits or not np.can_cast(value.dtype, x.dtype, "same_kind"):
        given, held = describe(value.shape, value.dtype), describe(x.shape, x.dtype)
        raise error(ValueError, f"an in-place operation cannot store {given} in {held}")


@implements(operator.iadd)
def replaced(x: Array, value: Any) -> Any:
    """Stores the result of any in-place operator."""
    if not (x.shape or x.aliases):  # NumPy's scalars are immutable
        return value
    require_castable(value, x, value.shape == x.shape)
    write(x, lift(value, x.dtype))
    return x

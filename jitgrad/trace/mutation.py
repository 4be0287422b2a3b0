"""Views, and changes in place.

Nodes never change, so a write makes a new node for the whole of the memory that NumPy would have changed, and every
array that looks at that memory is given its own view of the new node.
"""

import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors, describe
from jitgrad.graph.padding import is_ragged_node
from jitgrad.graph.patterns import same
from jitgrad.graph.sizes import c_strides
from jitgrad.trace import windows
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.journal import Place
from jitgrad.trace.operand import FUNCTIONS, Operand, implements
from jitgrad.trace.scope import Scope, active, current, setting

OVERLAP = "an argument shares memory with another array that the function uses, and one is written to: pass a .copy()"
UNREACHED = "a write to this array would not reach the one it stands for: write to a .copy() of it"

_LAYOUTS = ("interleave", "deinterleave")
_VIEWS = frozenset({"slice", "reshape", "transpose", "gather", "broadcast", "slide", "real", "imag", *_LAYOUTS})


class Memory:
    """What an array and its views have in common."""

    def __init__(self, node: Node, born: int, variable: Any = None) -> None:
        self.node = node  # all of it, as it is now
        self.first = node  # which decides the layout, whatever is written later
        self.born = born  # a node number, which tells whether it is older than a loop's body
        self.variable = variable  # the Variable that it was read from
        self.in_c_order: bool | None = None  # whether NumPy is sure to lay it out so; worked out when first needed
        self.arrays: dict[int, weakref.ref[Array]] = {}  # by id, so a new array takes the place of a dead one

    def users(self) -> list[Array]:
        found = (reference() for reference in self.arrays.values())
        return [x for x in found if x is not None and x.aliases and x.aliases.memory is self]


class Elements(Place):
    """All of a traced memory, whose value is a node."""

    owner: Memory

    def get(self) -> Node:
        return self.owner.node

    def set(self, value: Node) -> None:
        self.owner.node = value
        for array in self.owner.users():
            array.node = _followed(value, array.aliases.steps())[-1]

    def is_older_than(self, scope: Scope) -> bool:
        return self.owner.born < scope.start


class _Alias(NamedTuple):
    """How an array looks at its memory: by one view node applied to an earlier alias, or else at all of it."""

    memory: Memory
    earlier: "_Alias | None" = None
    step: Node | None = None

    def steps(self) -> list[Node]:
        steps, alias = [], self
        while alias.earlier and alias.step:
            steps.append(alias.step)
            alias = alias.earlier
        return steps[::-1]


def _joined(x: Array, alias: _Alias) -> Array:
    x.aliases = alias
    alias.memory.arrays[id(x)] = weakref.ref(x)
    return x


def _alias(x: Array) -> _Alias:
    return (x if x.aliases else _joined(x, _Alias(Memory(x.node, x.node.number)))).aliases


def memory_of(x: Array) -> Memory:
    return _alias(x).memory


def fresh(node: Node, weak: bool = False) -> Array:
    """A result that NumPy would give as a copy, although the node may be an old one."""
    result = Array(node, weak)
    start = result.scope.start
    return _joined(result, _Alias(Memory(node, start))) if node.shape and node.number < start else result


def laid_out(x: Array, order: str) -> Array:
    """Notes the order that was asked for a new array."""
    if order in ("C", "F") and sum(length > 1 for length in x.shape) > 1:
        _alias(x).memory.in_c_order = order == "C"
    return x


def viewable(x: Any) -> Array:
    """`x` as a traced array whose views belong to whatever `x` belongs to."""
    result = as_array(x)
    if isinstance(x, Operand) and not isinstance(x, Array):
        return _joined(result, _Alias(Memory(result.node, result.node.number, x)))
    if result is not x and not isinstance(x, list | tuple | int | float | complex):
        result.shared = True
    return result


def view(x: Array, node: Node) -> Array:
    """A result that NumPy would give as a view of `x`.

    The node is made from that of `x` by views, parts of complex numbers, and windows at traced positions.
    """
    result = Array(node, shared=x.shared)
    if x.shared or not (x.shape or x.aliases):  # what cannot change needs no following
        return result
    alias, steps = _alias(x), []
    while node is not x.node:
        steps.append(windows.stepwise(node))
        node = steps[-1].inputs[0]
    for step in reversed(steps):
        alias = _Alias(alias.memory, alias, step)
    return _joined(result, alias)


def reshape_in_place(x: Array, shape: Any) -> None:
    """`x.shape = shape`."""
    if x.shared or any(shadow.whole is x for shadow in current().trace.shadows.values()):
        raise error(TraceError, "the shape of this array cannot be set: write x = x.reshape(shape)")
    reshaped = x.reshape(shape)
    x.node = reshaped.node
    _joined(x, _alias(reshaped))


def remaker(result: Array, given: list[Operand], memories: dict[Memory, Any]) -> Callable[[list[Operand]], Array]:
    """A function that makes the result of a call again, from other arrays in place of those that it was given.

    `memories` is shared by the results of one call, which may be views of one new array.
    """
    node, weak, shared, alias = result.node, result.weak, result.shared, result.aliases
    for i, x in enumerate(given):
        if x is result:
            return operator.itemgetter(i)
        memory = x.aliases.memory if type(x) is Array and x.aliases else None
        if alias and (x is alias.memory.variable or memory is alias.memory) and _is_view_of(node, lift(x)):
            return lambda given: view(viewable(given[i]), node)
    if not alias:
        return lambda given: Array(node, weak, shared)
    steps, is_first = alias.steps(), alias.memory not in memories
    model, latest = memories.setdefault(alias.memory, (copy.copy(alias.memory), []))
    model.arrays = {}

    def remake(given: list[Operand]) -> Array:
        if is_first:
            latest[:] = [Memory(model.node, model.born)]
            latest[0].in_c_order = model.in_c_order
        alias = _Alias(latest[0])
        for step in steps:
            alias = _Alias(latest[0], alias, step)
        return _joined(Array(node, weak, shared), alias)

    return remake


def _is_view_of(node: Node, base: Node) -> bool:
    while node.number > base.number and node.inputs:
        node = windows.stepwise(node).inputs[0]
    return node is base


def _followed(node: Node, steps: list[Node]) -> list[Node]:
    """The node, and its view after each step."""
    nodes = [node]
    for step in steps:
        nodes.append(step.with_inputs((nodes[-1], *step.inputs[1:])))
    return [*nodes[:-1], windows.direct(nodes[-1], node.number + 1)]


def _stored(base: Node, step: Node, part: Node) -> Node:
    """`base` after `part` is written over the view that `step` takes of it."""
    if step.op == "slice":
        return build.place(base, part, step.attributes["window"])
    if step.op == "transpose":
        return build.transpose(part, tuple(np.argsort(step.attributes["axes"]).tolist()))
    if step.op == "gather":
        return build.put(base, step.inputs[1], part, step.attributes["axis"])
    if step.op in ("real", "imag"):
        parts = [part if op == step.op else build.elementwise(op, base) for op in ("real", "imag")]
        return build.elementwise("complex", *parts)
    if step.op in _LAYOUTS:
        return step.primitive.transpose(step, part)[0]
    if base.size != part.size:
        raise error(ValueError, "a broadcast array or a sliding window view is read-only: write to a .copy() of it")
    return build.reshape(part, base.shape)


def _written(views: list[Node], value: Node) -> Node:
    """The array below some views, after `value` is written over the last."""
    if views and is_ragged_node(views[-1]) and not is_ragged_node(base := views[0].inputs[0]):
        whole, value = current().trace.ragged.padding.widened(views[-1], value)
        views = views if whole is views[-1] else _steps_from(base, whole) or []
    steps, value = windows.written(views, value)
    for step in reversed(steps):
        value = _stored(step.inputs[0], step, value)
    return value


def _merges_axes(step: Node) -> bool:
    before, after = (list(itertools.accumulate(x.shape, operator.mul, initial=1)) for x in (step.inputs[0], step))
    return step.op == "reshape" and not all(x in after for x in before)


def _in_c_order(memory: Memory) -> bool:
    """NumPy's results follow the layout of their operands, so anything made from a rearranged array is in doubt."""
    if memory.in_c_order is None:
        sources = ancestors(
            [memory.first], lambda x: sum(length > 1 for length in x.shape) > 1 and not x.primitive.product
        )
        memory.in_c_order = not any(x.op in ("transpose", "gather") for x in sources)
    return memory.in_c_order


def _are_contiguous(alias: _Alias) -> list[bool]:
    """Whether NumPy's array would be so, before and after each step."""
    shape = alias.memory.node.shape
    strides, found = c_strides(shape), [True]
    for step in alias.steps():
        if step.op in _LAYOUTS:
            strides = c_strides(step.shape)
        elif step.op in ("real", "imag"):
            strides = tuple(2 * stride for stride in strides)
        elif step.op != "gather" and step.size:
            viewed = step.primitive.restride(strides, shape, **step.attributes)
            strides = viewed[1] if viewed else c_strides(step.shape)
        shape = step.shape
        found.append(not step.size or all(n == 1 or a == b for n, a, b in zip(shape, strides, c_strides(shape))))
    return found


def has_gaps(x: Array) -> bool:
    """Whether NumPy's form of `x` would be a view that is not contiguous."""
    return bool(x.aliases and x.aliases.step) and not _are_contiguous(x.aliases)[-1]


def _require_certain(alias: _Alias) -> None:
    """A reshape that merges axes is a view or a copy, as the strides fall."""
    steps = alias.steps()
    if not any(map(_merges_axes, steps)):
        return
    for step, is_contiguous in zip(steps, _are_contiguous(alias)):
        if _merges_axes(step) and not (is_contiguous and _in_c_order(alias.memory)):
            message = "NumPy may or may not share this memory with a reshaped array: call .copy() on that one"
            raise error(TraceError, f"{message}\n  made at {step.line}")


def _same_view(a: _Alias, b: _Alias) -> bool:
    first, second = ([(step.op, step.attributes) for step in alias.steps()] for alias in (a, b))
    indices = [(x.inputs[1], y.inputs[1]) for x, y in zip(a.steps(), b.steps()) if x.op == y.op == "gather"]
    is_same_read = a.memory.variable is b.memory.variable is not None and a.memory.node is b.memory.node
    return (a.memory is b.memory or is_same_read) and first == second and all(same(x, y) for x, y in indices)


def holds(x: Array, value: Any) -> bool:
    """Whether `value` is the same view of the same memory, as it is in the store that ends `y[i] += v`."""
    return isinstance(value, Array) and bool(x.aliases and value.aliases) and _same_view(x.aliases, value.aliases)


def lent(array: np.ndarray) -> Array:
    """A traced view of a plain array's memory, which `jitgrad.follow` implements."""
    return FUNCTIONS[lent](array)


def _steps_from(base: Node, node: Node) -> list[Node] | None:
    """None if the node is not a view of the base."""
    steps = []
    while node is not base:
        if not node.inputs or (step := windows.stepwise(node)).op not in _VIEWS:
            return None
        steps.append(step)
        node = step.inputs[0]
    return steps[::-1]


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is type(b) is np.ndarray:
        return np.shares_memory(a, b)
    return a is b or (type(a) is type(b) is Array and bool(a.aliases and b.aliases) and memory_of(a) is memory_of(b))


def _adopt(x: Array) -> None:
    """Makes an argument and its views part of the caller's memory, which few functions need them to be."""
    trace = current().trace
    sources = ((a, b, call) for call in trace.origins for a, b in zip(*call) if type(a) is Array and a.shared)
    found = (each for each in sources if _steps_from(each[0].node, x.node) is not None)
    origin: Any
    source, origin, call = next(found, (x, None, ()))
    if type(x) is not Array or type(origin) not in (np.ndarray, Array) or not source.scope.open:
        raise error(TraceError, UNREACHED)
    if type(origin) is np.ndarray and not origin.flags.writeable:
        raise error(ValueError, "assignment destination is read-only")
    node = source.node
    if node.op == "argument":
        root = _Alias(Memory(node, node.number))
        root.memory.in_c_order = None if origin.flags.c_contiguous else False
    else:
        with setting(active, scope=source.scope):
            target = lent(origin) if type(origin) is np.ndarray else origin
            write(target, node)
        root = target.aliases
    if any(a is not source and _overlap(b, origin) for a, b in zip(*call)):
        raise error(TraceError, OVERLAP)
    for array in trace.borrowed or ():
        if array.shared and type(array) is Array and (steps := _steps_from(node, array.node)) is not None:
            for react in trace.links.get(id(array.aliases and array.aliases.memory), ()):
                react()
            array.shared = False
            _joined(array, functools.reduce(lambda alias, step: _Alias(root.memory, alias, step), steps, root))


def write(x: Array, value: Node, shortcut: Callable[[Node, list[Node]], Node | None] | None = None) -> None:
    """Overwrites `x` with a value of its shape and dtype, and so changes its base and the other views of that.

    A `shortcut` may give the base's new value, from its old one and the views that lead to `x`.
    """
    lift(x)
    current().trace.effects += 1
    if x.shared:
        _adopt(x)
    alias = _alias(x)
    memory, steps = alias.memory, alias.steps()
    variable, arrays, scope = memory.variable, memory.users(), current()
    is_outer, is_linked = memory.born < scope.start, id(memory) in scope.trace.links
    while variable is None and scope.parent and memory.born < scope.start:
        if scope.journal is None:
            message = "the body of jg.scan, jg.cond or vmap cannot change an array from outside"
            raise error(TraceError, f"{message}: carry it, and change a .copy()")
        scope = scope.parent
    if variable is not None and lift(variable) is not memory.node:
        raise error(TraceError, "the Variable has changed since this view was taken: write v[i] = x on the Variable")
    if len(arrays) > 1 or variable is not None:
        for array in arrays:
            _require_certain(array.aliases)
    elif steps and not (is_outer or is_linked or any(step.op in ("broadcast", "slide") for step in steps)):
        # The rest of it is unseen.
        x.node = value
        _joined(x, _Alias(Memory(value, memory.born)))
        return
    views = list(map(windows.stepwise, _followed(memory.node, steps)[1:]))
    value = (shortcut and shortcut(memory.node, views)) or _written(views, value)
    if variable is None:
        Elements(memory).write(value)
    else:
        Elements(memory).set(lift(variable.assign(Array(value))))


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

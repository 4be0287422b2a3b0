"""Loops and branches that stay in the graph, so that compile time does not grow with the number of steps."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow import followed, refusing_draws, refusing_effects
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node, describe
from jitgrad.graph.symbolic import index
from jitgrad.interop import like, require_alike
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, as_array, check, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.inputs import flatten, is_number_list, subscripts
from jitgrad.trace.mutation import fresh
from jitgrad.trace.operand import is_weak, python_type
from jitgrad.trace.scope import current

Result = TypeVar("Result")

_HOLDERS: dict[type | None, str] = {bool: "fc", int: "iufc", float: "fc", complex: "c"}  # the kinds of dtype for each


class _Retyped(Exception):
    """A carry that began as a Python number has taken the body's dtype, so the body must be traced again."""


class _Carry:
    """The state of a loop: a nest that keeps its structure, shapes and dtypes from step to step."""

    def __init__(self, name: str, init: Any) -> None:
        self.name = name
        self.leaves, self.structure = flatten(init)

    def settle(self, loop: Callable[[Nodes], Result]) -> Result:
        while True:
            try:
                self._first = [lift(x) for x in self.leaves]
                return loop(self._first)
            except _Retyped as retyped:
                for i, to in retyped.args:  # a dtype, or the one of a type of Python's
                    self.leaves[i] = to * self.leaves[i] if is_weak(to) else Array(lift(self.leaves[i], to))

    def nest(self, nodes: Nodes) -> Any:
        weak = [is_weak(x) and node.dtype.kind in "fc" for x, node in zip(self.leaves, nodes)]
        return self.structure.unflatten([like(x, fresh(node, w)) for x, node, w in zip(self.leaves, nodes, weak)])

    def following(self, nest: Any) -> list[Node]:
        leaves, structure = flatten(nest)
        if structure != self.structure and any(map(is_number_list, self.leaves)):
            with contextlib.suppress(ValueError):  # a list of numbers is one array, and may come back as a list
                leaves, structure = self.structure.flatten_up_to(nest), self.structure
        if structure != self.structure:
            raise error(TypeError, f"the body of {self.name} takes the carry {self.structure} but returns {structure}")
        nodes = []
        retyped: list[tuple[int, np.dtype | complex]] = []
        for i, (first, x, leaf) in enumerate(zip(self.leaves, self._first, leaves)):
            require_alike(first, leaf, f"the carry of {self.name}")
            y, kind = lift(leaf), python_type(first)
            if kind is int and y.dtype.kind == "f":
                retyped.append((i, 1.0))
            elif kind in (int, float) and y.dtype.kind == "c":
                retyped.append((i, 1 + 0j))
            elif kind in (float, complex) and y.dtype.kind == x.dtype.kind and not is_weak(leaf):
                retyped.append((i, y.dtype))
            nodes.append(_adapted(leaf, y, x.dtype))
        if retyped:
            raise _Retyped(*retyped)
        for i, (old, new) in enumerate(zip(self._first, nodes)):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                change = f"from {describe(old.shape, old.dtype)} to {describe(new.shape, new.dtype)}"
                raise error(
                    TypeError, f"the body of {self.name} changes carry{subscripts(structure.paths()[i])} {change}"
                )
        return nodes


def _adapted(leaf: Any, node: Node, dtype: np.dtype) -> Node:
    """The node of a leaf. A Python number takes the dtype of its counterpart, if that can hold it."""
    if dtype.kind not in _HOLDERS.get(python_type(leaf), ""):
        return node
    return build.cast(node, dtype) if isinstance(leaf, Array) and dtype.kind in "fc" else lift(leaf, dtype)


def _condition(value: Any, name: str) -> Node:
    x = as_array(value)
    if x.shape:
        raise error(TypeError, f"{name} must be a scalar, not {describe(x.shape, x.dtype)}: use .any() or np.where")
    return lift(x, build.BOOL)


def _count(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or index(value) < 0:
        raise error(ValueError, f"{name} must be a whole number, zero or more, not {value!r}")
    return index(value)


@scoped
def scan(
    function: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carry, y = function(carry, x)` for each `x` along the first axis of `xs`. Returns `(carry, ys)`.

    Each of these may be a nest. With no `xs`, `length` is the number of steps. With `reverse` the steps run from the
    last `x` to the first, and each `y` is still stacked at the place of its `x`.
    """
    leaves, structure = flatten(xs)
    arrays = [lift(x) for x in leaves]
    lengths = {x.shape[:1] for x in arrays} | (set() if length is None else {(_count(length, "length"),)})
    if len(lengths) != 1 or () in lengths:
        given = f"xs has shapes {[x.shape for x in arrays]} and length is {length}"
        raise error(ValueError, f"scan needs one number of steps, from the first axis of xs or from length: {given}")
    ((steps,),) = lengths
    carry, stacked = _Carry("scan", init), structure

    def step(carries: Nodes, slices: Nodes) -> Nodes:
        nonlocal stacked
        rows = [like(leaf, Array(x, shared=True), 0) for leaf, x in zip(leaves, slices)]
        output = followed(function)(carry.nest(carries), structure.unflatten(rows))
        if not (isinstance(output, tuple | list) and len(output) == 2):
            raise error(TypeError, "the body of scan must return a pair (carry, y): y may be None")
        ys, stacked = flatten(output[1])
        return [*carry.following(output[0]), *map(lift, ys)]

    watched = refusing_draws(refusing_effects(step, "the body of jg.scan"), "at every step")
    outputs = carry.settle(lambda first: bodies.scan(watched, first, arrays, steps, bool(reverse)))
    count = len(carry.leaves)
    return carry.nest(outputs[:count]), stacked.unflatten(map(Array, outputs[count:]))


@scoped
def cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if condition else if_false(*operands)`, for a scalar that is known only at run time.

    Both functions are traced, and must return the same structure, shapes and dtypes. Only the chosen one runs.
    """
    chosen = _condition(condition, "the condition of cond")
    leaves, structure = flatten(operands)
    outputs = []

    def branch(function: Callable[..., Any]) -> bodies.Traced:
        def run() -> Nodes:
            own = [like(x, fresh(lift(x), is_weak(x))) if isinstance(x, Array | np.ndarray) else x for x in leaves]
            outputs.append(flatten(followed(function)(*structure.unflatten(own))))
            return [lift(x) for x in outputs[-1][0]]

        return bodies.traced(refusing_effects(run, "the body of jg.cond"))

    first, second = branch(if_true), branch(if_false)
    (these, shape), (those, other_shape) = outputs
    if shape != other_shape:
        raise error(TypeError, f"the branches of cond return different structures: {shape} and {other_shape}")
    for i, (path, a, b) in enumerate(zip(shape.paths(), these, those)):
        x, y = first.results[i], second.results[i]
        x = first.results[i] = _adapted(a, x, y.dtype)
        y = second.results[i] = _adapted(b, y, x.dtype)
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            both = f"{describe(x.shape, x.dtype)} and {describe(y.shape, y.dtype)}"
            raise error(TypeError, f"the branches of cond return {both} as result{subscripts(path)}")
    results = zip(bodies.branched(chosen, first, second), these, those)
    return shape.unflatten([fresh(x, is_weak(a) and is_weak(b) and x.dtype.kind in "fc") for x, a, b in results])


@scoped
def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int | None = None) -> Any:
    """Runs `carry = body(carry)` while `test(carry)` is true, and returns the last carry, which may be a nest.

    With `max_steps`, a loop that would run for longer raises RuntimeError.
    """
    carry = _Carry("while_loop", init)

    def user(function: Callable[[Any], Any], carries: Nodes) -> Any:
        return refusing_effects(followed(function), "the body of jg.while_loop")(carry.nest(carries))

    def holds(carries: Nodes) -> Node:
        writes = dict(current().writes)
        result = _condition(user(test, carries), "the test of while_loop")
        if current().writes != writes:
            message = "the test of while_loop cannot assign a Variable or draw random numbers, nor make a callback"
            raise error(TraceError, f"{message}: do that in the body")
        return result

    step = refusing_draws(lambda carries: carry.following(user(body, carries)), "at every step")
    if max_steps is None:
        return carry.nest(carry.settle(lambda first: bodies.while_loop(holds, step, first)))

    def guarded(carries: Nodes, slices: Nodes) -> Nodes:
        return bodies.cond(holds(carries), lambda: step(carries), lambda: carries)

    steps = _count(max_steps, "max_steps")
    last = carry.settle(lambda first: bodies.scan(guarded, first, [], steps, False))
    check(Array(holds(last)), as_array(steps), RuntimeError, "while_loop had not finished after max_steps={} steps")
    return carry.nest(last)

"""A function of the user's as a closed body, with the outer nodes that it reads."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.autodiff.backward import Parts, pullback
from jitgrad.autodiff.jacobians import over_basis
from jitgrad.autodiff.linear import filled
from jitgrad.errors import TraceError, error
from jitgrad.follow import followed, refusing_draws, refusing_effects
from jitgrad.follow.calls import callee, used
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.node import Node, describe
from jitgrad.graph.sizes import Shape
from jitgrad.libraries.solving.scratch import without_state
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.functions.complex import from_interleaved, interleaved
from jitgrad.trace.mutation import fresh
from jitgrad.trace.scope import current, replayed, setting

FLOAT = np.dtype(np.float64)  # SciPy's solvers compute in nothing else


class Closure(NamedTuple):
    """The body takes the function's own arguments, and then the operands."""

    body: Body
    operands: list[Node]

    def __call__(self, *arguments: Node) -> list[Node]:
        return applied(self.body, [*arguments, *self.operands])


def applied(body: Body, inputs: Nodes) -> list[Node]:
    results, checks = body.applied(inputs)
    for node in checks:
        require(node)
    return results


def closed(function: Callable[..., Nodes], *shapes: Shape, name: str = "") -> Closure:
    """Traces a function of float64 nodes with these shapes."""
    parameters = [Node("parameter", (), shape, FLOAT) for shape in shapes]
    trace = bodies.traced(lambda: function(*parameters))
    if trace.writes:
        raise error(TraceError, f"the function given to {name} cannot assign a Variable or draw random numbers")
    (body,), operands = replayed(bodies.Outline.closed, bodies.outline(parameters, {}, (trace, trace.results)))
    return Closure(body, operands)


def _in_real_numbers(closure: Closure, shapes: Sequence[Shape]) -> Closure:
    """The same function, with the parts of each complex operand in place of that."""
    if all(x.dtype.kind != "c" for x in closure.operands):
        return closure
    pairs = {x: interleaved(Array(x)) for x in closure.operands if x.dtype.kind == "c"}

    def call(*arguments: Node) -> Nodes:
        operands = [lift(from_interleaved(pairs[x])) if x in pairs else x for x in closure.operands]
        return applied(closure.body, [*arguments, *operands])

    return closed(call, *shapes)


def traced_function(name: str, function: Callable[..., Any], *shapes: Shape) -> Closure:
    """Traces a function that calls the user's, on arrays, and returns a list of them.

    A scalar stands for a Python float. The solver decides how often any callback in it runs.
    """

    def call(begin: Callable[[], None], *nodes: Node) -> Nodes:
        begin()
        arrays = [fresh(x) if x.shape else Array(x, weak=True) for x in nodes]
        return [lift(y, FLOAT) for y in function(*arrays)]

    watched = refusing_draws(refusing_effects(call, f"the function given to {name}"), "at every evaluation")
    with setting(current().trace, in_gradient_rule=True):
        closure = without_state(name, lambda begin: closed(functools.partial(watched, begin), *shapes, name=name))
    return _in_real_numbers(closure, shapes)


def called(function: Callable[..., Any], *args: Any) -> Array:
    """The result of a function of the user's, which may be a list or a number, as an array."""
    return array_of(followed(function)(*args))


def array_of(x: Any) -> Array:
    return Array(lift(x if isinstance(x, Array) else used(callee(np.asarray)(x))))


def floats_of(x: Any) -> Array:
    return Array(lift(array_of(x), FLOAT))


def shaped(y: Any, shape: Shape, name: str) -> Array:
    """A function's result in the shape that the solver needs."""
    if y.size != int(np.prod(shape)):
        wanted = describe(shape, y.dtype)
        raise error(ValueError, f"the function given to {name} returns {describe(y.shape, y.dtype)}, not {wanted}")
    return y.reshape(shape)


def with_sources(inputs: Nodes, places: Iterable[int]) -> tuple[list[Node], list[Node]]:
    """The inputs with a node of its own in each place, which a gradient can be taken for; and those nodes."""
    sources = {i: build.marker("identity", inputs[i]) for i in places}
    return [sources.get(i, x) for i, x in enumerate(inputs)], list(sources.values())


def jacobians(result: Node, sources: Nodes) -> list[Node]:
    """For each source, a matrix with a row for each element of the result."""

    def product(seeds: Parts) -> Nodes:
        return filled(pullback([result], seeds, sources), sources)

    rows = over_basis(product, [result], 0)
    return [build.reshape(block, (result.size, x.size)) for block, x in zip(rows, sources)]

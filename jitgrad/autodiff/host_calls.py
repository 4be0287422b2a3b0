"""Calls of Python from the middle of a program, as nodes. Under `vmap` the examples take turns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import PRIMITIVES, Batched, Output
from jitgrad.graph.primitives.routines import HostFunction
from jitgrad.graph.sizes import Size
from jitgrad.graph.symbolic import pin
from jitgrad.trace import stream
from jitgrad.trace.callback_log import running
from jitgrad.trace.scope import active, entered, setting

Function = Callable[..., Sequence[Any]]


def outside_trace(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function as if nothing were being traced, so that it may start traces of its own."""
    running.depth += 1
    try:
        if active.scope is None and not (active.as_written or active.transposing or stream.lanes.numbers):
            return function(*args)
        with entered(None), setting(active, as_written=False, transposing=False), setting(stream.lanes, numbers=()):
            return function(*args)
    finally:
        running.depth -= 1


def _run(function: Function, empty: Sequence[np.ndarray | None], count: int, *arrays: np.ndarray) -> None:
    """A routine sees no empty array, so those come ready made. Its memory is used again."""
    given = iter(arrays)
    whole = [next(given) if x is None else x for x in empty]
    outputs = whole[count:]
    values = outside_trace(function, [x.shape for x in outputs], *[x.copy() for x in whole[:count]])
    for output, value in zip(outputs, values, strict=True):
        if output.size:
            output[...] = value


def host_call(name: str, function: Function, inputs: Nodes, outputs: Sequence[Output]) -> tuple[Node, list[Node]]:
    """The node that calls `function` on plain arrays, and its results, which have no gradient.

    Unless the node is `require`d, the function may run any number of times, or not at all.
    """
    return shaped_host_call(name, lambda shapes, *arrays: function(*arrays), inputs, outputs)


def shaped_host_call(
    name: str, function: Function, inputs: Nodes, outputs: Sequence[Output]
) -> tuple[Node, list[Node]]:
    """`host_call`, for a function that first takes the shapes of the outputs, with the sizes of the call at hand."""
    types = (*build.outputs_like(inputs), *outputs)
    empty = [np.empty(tuple(map(pin, shape)), dtype) if 0 in shape else None for shape, dtype in types]
    filled = [x is None for x in empty[len(inputs) :]]
    kept = tuple(x for x, is_filled in zip(outputs, filled) if is_filled)
    host = HostFunction(name, functools.partial(_run, function, empty, len(inputs)), kept)
    node = build.routine(
        "host", [build.constant(True, build.BOOL), *(x for x in inputs if x.size)], kept, function=host
    )
    items = iter(build.items(node))
    return node, [next(items) if x else build.constant(0, dtype, shape) for x, (shape, dtype) in zip(filled, outputs)]


def _in_turn(run: Callable[..., None], varies: Sequence[bool], *arrays: np.ndarray) -> None:
    for i in range(len(arrays[varies.index(True)])):
        run(*(x[i, ...] if flag else x for x, flag in zip(arrays, varies)))


def _batched(node: Node, size: Size, inputs: Sequence[Batched]) -> Node | list[Batched]:
    host = node.attributes["function"]
    outputs = tuple(((size, *shape), dtype) for shape, dtype in host.outputs)
    if not size:
        return [Batched(build.constant(0, dtype, shape)) for shape, dtype in outputs]
    varies = [*(x.varies for x in inputs[1:]), *[True] * len(outputs)]
    host = host._replace(run=functools.partial(_in_turn, host.run, varies), outputs=outputs)
    return build.routine("host", [x.node for x in inputs], outputs, function=host)


vars(PRIMITIVES["host"]).update(batch=_batched)

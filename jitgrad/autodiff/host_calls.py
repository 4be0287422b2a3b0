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
from jitgrad.trace import stream
from jitgrad.trace.callback_log import running
from jitgrad.trace.scope import active, entered, setting

Function = Callable[..., Sequence[Any]]


def outside_trace(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function as if nothing were being traced, so that it may start traces of its own."""
    with (
        entered(None),
        setting(active, as_written=False, transposing=False),
        setting(stream.lanes, numbers=()),
        setting(running, depth=running.depth + 1),
    ):
        return function(*args)


def _run(function: Function, inputs: Sequence[Output], filled: Sequence[bool], *arrays: np.ndarray) -> None:
    """A routine sees no empty array, and its memory is used again."""
    given = iter(arrays)
    values = [next(given).copy() if 0 not in shape else np.empty(shape, dtype) for shape, dtype in inputs]
    for value, is_filled in zip(outside_trace(function, *values), filled, strict=True):
        if is_filled:
            next(given)[...] = value


def host_call(name: str, function: Function, inputs: Nodes, outputs: Sequence[Output]) -> tuple[Node, list[Node]]:
    """The node that calls `function` on plain arrays, and its results, which have no gradient.

    Unless the node is `require`d, the function may run any number of times, or not at all.
    """
    filled = [0 not in shape for shape, _ in outputs]
    kept = tuple(x for x, is_filled in zip(outputs, filled) if is_filled)
    host = HostFunction(name, functools.partial(_run, function, build.outputs_like(inputs), filled), kept)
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

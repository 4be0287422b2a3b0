"""Recomputing values in place of storing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.autodiff.backward import backward_from
from jitgrad.autodiff.bundles import closed_since, with_rule
from jitgrad.autodiff.wrapping import transform
from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.evaluate import evaluate_all
from jitgrad.graph.node import Node, ancestors
from jitgrad.trace.array import Array, lift
from jitgrad.trace.inputs import flatten
from jitgrad.trace.scope import active, current, now


def _afresh(x: Node) -> Node:
    """A barrier is a copy, so it goes on activations only: what is computed from state alone may be shared.

    An integer scalar gets one too, so that a random draw is made again and not kept.
    """
    base = build.underlying(x)
    shared = base.op == "variable" if base.shape else base.dtype != build.INDEX
    return build.marker("identity", x if shared else build.barrier(x))


def _keep_only(results: Sequence[Node], start: int) -> None:
    """Eager nodes keep their values. This computes the results, and drops the other values from `start` on."""
    if current().eager:
        evaluate_all(results)
        for node in set(ancestors(results, lambda node: node.number >= start)).difference(results):
            if node.inputs:
                node.value = None


def _recompute(body: Body, dys: Any, ys: Any, *operands: Array, wanted: Sequence[bool]) -> tuple[Array | None, ...]:
    start = now()
    inputs = [Array(_afresh(x.node)).node for x in operands]
    seeds = [(y, dy.node) for y, dy in zip(body.applied(inputs)[0], dys) if dy is not None]
    sources = [x for x, needed in zip(inputs, wanted) if needed]
    found = dict(zip(sources, backward_from(seeds, sources)))
    _keep_only([part for part in found.values() if part is not None], start)
    return tuple(None if part is None else Array(part) for part in map(found.get, inputs))


@transform
def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but its gradient computes its intermediate values again in place of keeping them.

    Only what it reads is kept: its arguments, and any Variables and arrays from outside. Python runs it once, so its
    assignments and other effects are not repeated.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if active.scope is None:
            return function(*args, **kwargs)
        start = now()
        leaves, structure = flatten(function(*args, **kwargs))
        places = [i for i, y in enumerate(leaves) if isinstance(y, Array) and y.dtype.kind == "f"]
        results = [lift(leaves[i]) for i in places]
        body, operands = closed_since(start, [], results)
        _keep_only(results, start)
        ys = [leaves[i] for i in places]
        for i, y in zip(places, with_rule(functools.partial(_recompute, body), ys, operands)):
            leaves[i] = y
        return structure.unflatten(leaves)

    return call

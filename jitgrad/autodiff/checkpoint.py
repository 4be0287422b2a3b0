"""Recomputing values in place of storing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.bundles import closed_since, with_rule
from jitgrad.autodiff.wrapping import transform
from jitgrad.follow import followed
from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.evaluate import computed
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.trace.array import Array, lift
from jitgrad.trace.eager import eager_trace
from jitgrad.trace.inputs import flatten
from jitgrad.trace.scope import active, current, now


def _afresh(x: Node) -> Node:
    """A barrier is a copy, so it goes on activations only: what is computed from state alone may be shared.

    An integer scalar gets one too, so that a random draw is made again and not kept.
    """
    base = build.underlying(x)
    shared = base.op == "variable" if base.shape else base.dtype != build.INDEX
    return build.marker("identity", x if shared else build.marker("barrier", x, token=now()))


def _recompute(body: Body, dys: Any, ys: Any, *operands: Array, wanted: Sequence[Risk]) -> list[Array | None]:
    inputs = [_afresh(x.node) for x in operands]
    risks = {x: risk for x, risk in zip(inputs, wanted) if risk}
    seeds = [None if dy is None else dy.node for dy in dys]
    found = dict(zip(risks, pullback(body.applied(inputs)[0], seeds, list(risks), list(risks.values()))))
    return [Array(part) if part else None for part in map(found.get, inputs)]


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
        leaves, structure = flatten(followed(function)(*args, **kwargs))
        places = [i for i, y in enumerate(leaves) if isinstance(y, Array) and y.dtype.kind in "fc"]
        results = [lift(leaves[i]) for i in places]
        body, operands = closed_since(start, [], results)
        if current().eager:  # which would otherwise keep every value on the way
            trace = eager_trace()
            trace.evaluate(operands)
            trace.values.update(zip(map(computed, results), trace.evaluate(results, keep=False)))
        ys = [leaves[i] for i in places]
        for i, y in zip(places, with_rule(functools.partial(_recompute, body), ys, operands, risk=body.risk)):
            leaves[i] = y
        return structure.unflatten(leaves)

    return call

"""Attention as a pair of routines, with the rules that join them.

What the routines leave out comes from the formulas of `graph.attention`: the gradient of a mask, in a loop over blocks
of queries; and the derivatives of the gradient, for which all the scores are held at once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.bundles import with_rule
from jitgrad.autodiff.control import scan
from jitgrad.graph import attention, build
from jitgrad.graph.attention import QUERY_BLOCK, Operands
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array, lift


def _is_interleaved(x: Node) -> bool:
    """Whether `x` is a view that brings heads in front of time."""
    while x.primitive.marker or x.op in ("slice", "broadcast", "reshape"):
        x = x.inputs[0]
    return x.op == "transpose"


def _routine(name: str, x: Operands, rule: Callable[..., Any], causal: bool, scale: float) -> list[Array]:
    """The routine's outputs, with their axes in the usual order, and with `rule(names, ...)` as their gradient."""
    *batch, queries, features = x.q.shape
    keys, values = x.v.shape[-2:]
    sides = {"out": (queries, values), "dq": (queries, features), "dk": (keys, features), "dv": (keys, values)}
    sides |= {"statistics": (2, queries), "mask": (queries, keys)}
    interleaved = bool(batch) and any(_is_interleaved(y.node) for y in x[:3])
    given = {operand: lift(y) for operand, y in x.given().items()}
    inputs = [build.broadcast(y, (*batch, *sides.get(operand, y.shape[-2:]))) for operand, y in given.items()]
    swaps = {output: interleaved and output != "statistics" for output in attention.OUTPUTS[name]}
    outputs = [
        ((*batch[:-1], sides[y][0], batch[-1], sides[y][1]) if swap else (*batch, *sides[y]), x.q.dtype)
        for y, swap in swaps.items()
    ]
    options: dict[str, Any] = {"operands": tuple(given), "causal": causal, "scale": scale, "interleaved": interleaved}
    stored = map(Array, build.items(build.routine(name, inputs, outputs, **options)))
    results = [y.swapaxes(-3, -2) if swap else y for y, swap in zip(stored, swaps.values())]
    return with_rule(partial(rule, tuple(given), causal, scale), results, list(given.values()))


def _mask_gradient(x: Operands, scale: float) -> Any:
    """It has the mask's own shape, so a bias for each key needs no more than linear memory."""
    queries, shape = x.q.shape[-2], x.mask.shape
    axes = tuple(axis for axis, length in enumerate(shape) if length == 1)

    def share(part: Operands) -> Any:
        return attention.score_gradient(part, attention.weights(part, scale)[0]).sum(axes, keepdims=True)

    def step(total: Any, rows: dict[str, Any]) -> tuple[Any, Any]:
        piece = share(x._replace(**rows))
        return (total + piece, ()) if shape[-2] == 1 else (total, piece)

    if queries <= 2 * QUERY_BLOCK:
        return share(x)
    blocks = (queries - 1) // QUERY_BLOCK
    looped = blocks * QUERY_BLOCK
    stacks = {
        name: np.moveaxis(y.reshape(*y.shape[:-2], blocks, QUERY_BLOCK, y.shape[-1]), -3, 0)
        for name, y in x.queries(slice(looped)).by_query().items()
    }
    last = share(x.queries(slice(looped, None)))
    total, pieces = scan(step, last if shape[-2] == 1 else (), stacks)
    if shape[-2] == 1:
        return total
    return np.concatenate([np.moveaxis(pieces, 0, -3).reshape(*shape[:-2], looped, shape[-1]), last], -2)


def _first_order(
    names: Sequence[str], causal: bool, scale: float, dys: Any, ys: Any, *arrays: Array, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    x = Operands(**dict(zip(names, arrays)), out=ys[0], statistics=ys[1], dout=dys[0])
    found = dict(zip("qkv", _routine("attention_gradient", x, _second_order, causal, scale)))
    if dict(zip(names, wanted)).get("mask"):
        found["mask"] = _mask_gradient(x.ordered(causal), scale)
    return tuple(map(found.get, names))


def _second_order(
    names: Sequence[str], causal: bool, scale: float, dys: Any, ys: Any, *arrays: Array, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """The formulas do not read the output or its statistics, so no gradient goes to those."""
    inputs = {name: Array(build.marker("identity", y.node)) for name, y in zip(names, arrays)}
    results = attention.gradients(Operands(**inputs).ordered(causal), scale)
    sources = {name: inputs[name].node for name, needed in zip(names, wanted) if needed}
    parts = pullback([y.node for y in results], [None if dy is None else dy.node for dy in dys], [*sources.values()])
    return tuple(map({name: Array(part) for name, part in zip(sources, parts) if part}.get, names))


def blockwise(x: Operands, causal: bool, scale: float) -> Array:
    """The output. `q`, `k` and `v` have one batch, the other operands have their rank, and none is empty."""
    return _routine("attention", x, _first_order, causal, scale)[0]

"""What each primitive means, in NumPy. Eager code runs on this, and constants are folded with it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph.body import Body
from jitgrad.graph.build import MARKERS, SEVERAL, Output, Window
from jitgrad.graph.elementwise import ELEMENTWISE, REDUCTIONS, neutral
from jitgrad.graph.node import Failure, Node, Shape, ancestors
from jitgrad.graph.routines import ROUTINES


def reduce(op: str, x: np.ndarray, axes: Shape) -> np.ndarray:
    # NumPy sums pairwise along a contiguous axis only; elsewhere a running float32 sum loses digits.
    dtype = np.float64 if op == "sum" and x.dtype == np.float32 else x.dtype
    combine: Any = ELEMENTWISE[REDUCTIONS[op]].function
    return combine.reduce(x, axes, dtype, keepdims=True, initial=0 if op == "sum" else neutral(op, x.dtype))


def slices(window: Window) -> tuple[slice, ...]:
    return tuple([slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in window])


def _broadcast(x: np.ndarray, shape: Shape) -> np.ndarray:
    """`np.broadcast_to`, whose checks take several times as long as making the view."""
    x = np.asarray(x)
    if not (x.size and x.flags.c_contiguous):
        return np.broadcast_to(x, shape)
    strides = [0] * (len(shape) - x.ndim) + [step * (length > 1) for length, step in zip(x.shape, x.strides)]
    return np.ndarray(shape, x.dtype, x, 0, strides)


def _slide(x: np.ndarray, axis: int, count: int, size: int, stride: int, dilation: int) -> np.ndarray:
    step = x.strides[axis]
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    strides = (*x.strides[:axis], step * stride, step * dilation, *x.strides[axis + 1 :])
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def _place(base: np.ndarray, piece: np.ndarray, window: Window, add: bool) -> np.ndarray:
    result = base.copy()
    result[slices(window)] = base[slices(window)] + piece if add else piece
    return result


def positions(shape: Shape, index: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    places: list[np.ndarray] = list(np.indices(index.shape, sparse=True))
    places[axis] = np.clip(index, 0, shape[axis] - 1)
    return tuple(places)


def _scatter(base: np.ndarray, index: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
    result = base.copy()
    np.add.at(result, positions(base.shape, index, axis), values)
    return result


def _check(failed: np.ndarray, value: np.ndarray, failure: Failure) -> bool:
    if failed:
        raise failure.exception(int(value))
    return False


def _run(body: Body, *inputs: np.ndarray) -> list[np.ndarray]:
    values: dict[Node, Any] = dict(zip(body.parameters, inputs))
    for node in body.nodes:
        if node not in values:
            values[node] = applied(node, [values[x] for x in node.inputs])
    return [values[x] for x in body.results]


def _scan(
    *inputs: np.ndarray, outputs: Sequence[Output], body: Body, carries: int, slices: int, length: int, reverse: bool
) -> list[np.ndarray]:
    carry, sliced, others = list(inputs[:carries]), inputs[carries : carries + slices], inputs[carries + slices :]
    stacked = [np.empty(*output) for output in outputs[carries:]]
    for i in range(length)[:: -1 if reverse else 1]:
        results = _run(body, *carry, *(x[i, ...] for x in sliced), *others)
        carry = results[:carries]
        for array, value in zip(stacked, results[carries:]):
            array[i] = value
    return carry + stacked


def _while(*inputs: np.ndarray, outputs: Sequence[Output], test: Body, body: Body) -> list[np.ndarray]:
    carry, others = list(inputs[: len(outputs)]), inputs[len(outputs) :]
    while _run(test, *carry, *others)[0]:
        carry = _run(body, *carry, *others)
    return carry


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: row.function for name, row in ELEMENTWISE.items()},
    **{name: partial(reduce, name) for name in REDUCTIONS},
    **dict.fromkeys(MARKERS, lambda x, *others, **attributes: x),
    "constant": lambda value: value,
    "iota": lambda length: np.arange(length),
    "broadcast": _broadcast,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "slice": lambda x, window: x[slices(window)],
    "slide": _slide,
    "place": _place,
    "concatenate": lambda *pieces, axis: np.concatenate(pieces, axis),
    "gather": lambda x, index, axis: x[positions(x.shape, index, axis)],
    "scatter": _scatter,
    "matmul": np.matmul,
    "check": _check,
    "barrier": lambda x, token: x,
    "item": lambda values, index: values[index],
    "bundle": lambda *values, **attributes: values,
    "routine": lambda *inputs, outputs, name, options: ROUTINES[name](*inputs, **dict(options)),
    "scan": _scan,
    "while": _while,
    "cond": lambda condition, *inputs, outputs, if_true, if_false: _run(if_true if condition else if_false, *inputs),
}


def applied(node: Node, inputs: list[Any]) -> Any:
    op = node.op
    if op == "parameter":
        raise error(TraceError, "an array was kept after the loop, branch or vmap that made it ended", node.line)
    value = PRIMITIVES[op](*inputs, **node.attributes)
    return value if op in SEVERAL else np.asarray(value, node.dtype)


def evaluate_all(roots: Iterable[Node]) -> None:
    """Gives the nodes their values. Only what they need is computed, and each node only once."""
    roots = [node for node in roots if node.value is None]
    if not roots:
        return
    with np.errstate(all="ignore"):  # a branch that `where` discards may hold anything
        for node in ancestors(roots, lambda node: node.value is None):
            node.value = applied(node, [x.value for x in node.inputs])


def evaluate(root: Node) -> np.ndarray:
    if root.value is None:
        evaluate_all([root])
    return root.value

"""Routines: primitives that work on whole arrays, and so never fuse. This is what each means, in NumPy.

A routine works on its inputs' last axis or two. Any axes before those are a batch, the same for all its inputs and
outputs. No array is empty. A routine never raises: where it can fail it returns an int32 for each matrix, which is
zero on success, and its other outputs for a failed matrix may hold anything.

`lu` and `eigh` take and return transposed matrices, which is how LAPACK and cuSOLVER see C-ordered memory.

`host` is the way back to Python in the middle of a program, and keeps none of these rules.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.attention import attend, attend_backward
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, Output, Primitive
from jitgrad.graph.primitives.updates import with_batch_merged
from jitgrad.graph.sizes import Shape, Size

_SMALL = 32  # the side of a triangle that is not worth halving


def _cumulate(x: np.ndarray, op: str) -> list[np.ndarray]:
    """Running sums or products down columns of floats or int64; `op` is `add` or `multiply`. Floats run in float64."""
    return [getattr(np, op).accumulate(x, -2, np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype)]


def _argsort(x: np.ndarray) -> list[np.ndarray]:
    """The stable order of floats, int32 or int64, with NaN last."""
    return [np.argsort(x, stable=True)]


def _sort(x: np.ndarray) -> list[np.ndarray]:
    """The values in the order of `argsort`. Only zeros and NaNs can tie and yet differ."""
    return [np.sort(x, stable=x.dtype.kind == "f" and not (abs(x) > 0).all())]


def _attempt(function: Callable[[np.ndarray], np.ndarray | tuple], a: np.ndarray) -> tuple:
    """The function's results, and which matrices it refuses. The identity stands in for those."""
    failed = np.zeros(a.shape[:-2], np.int32)
    try:
        return function(a), failed
    except np.linalg.LinAlgError:
        a = a.copy()
    for place in np.ndindex(failed.shape):
        try:
            function(a[place])
        except np.linalg.LinAlgError:
            a[place], failed[place] = np.eye(a.shape[-1]), 1
    return function(a), failed


def _cholesky(a: np.ndarray) -> list[np.ndarray]:
    """The lower factor, from the lower triangle; and the failures. A NaN may pass for a success."""
    return list(_attempt(np.linalg.cholesky, a))


def _eigh(transposed: np.ndarray, vectors: bool) -> list[np.ndarray]:
    """The rising eigenvalues, from the matrix's lower triangle; the failures; and if asked, the vectors as rows."""
    found, failed = _attempt(np.linalg.eigh if vectors else np.linalg.eigvalsh, transposed.mT)
    return [found[0], failed, found[1].mT] if vectors else [found, failed]


def _substitute(a: np.ndarray, x: np.ndarray, unit: bool) -> None:
    """Overwrites `x` with `inv(tril(a)) @ x`."""
    side = a.shape[-1]
    if side > _SMALL:
        half = side // 2
        _substitute(a[..., :half, :half], x[..., :half, :], unit)
        x[..., half:, :] -= np.ascontiguousarray(a[..., half:, :half]) @ np.ascontiguousarray(x[..., :half, :])
        _substitute(a[..., half:, half:], x[..., half:, :], unit)
        return
    for i in range(side):
        row = x[..., i : i + 1, :]
        if i:
            row -= a[..., i : i + 1, :i] @ x[..., :i, :]
        if not unit:
            row /= a[..., i : i + 1, i : i + 1]


def _triangular_solve(
    a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool, unit: bool, right: bool
) -> list[np.ndarray]:
    """`inv(t) @ b`, or `b @ inv(t)` if `right`. `t` is one triangle of `a`, with ones on its diagonal if `unit`, and
    then perhaps transposed."""
    a, b, lower = a.mT if transposed != right else a, b.mT if right else b, lower == (transposed == right)
    step = 1 if lower else -1
    x = b[..., ::step, :].copy()
    _substitute(np.ascontiguousarray(a[..., ::step, ::step]), x, unit)
    return [x[..., ::step, :].mT if right else x[..., ::step, :]]


def _eliminate(a: np.ndarray, order: np.ndarray, sign: np.ndarray, start: int, stop: int) -> None:
    """Factorises a range of columns in place, for a stack of matrices. Halving leaves most of the work to matmuls."""
    if stop - start == 1:
        each, pivot = np.arange(len(a)), start + np.argmax(abs(a[:, start:, start]), 1)
        for rows in (a, order):
            rows[:, start], rows[each, pivot] = rows[each, pivot], rows[:, start].copy()
        sign[pivot != start] *= -1
        divisor = a[:, start, start, None]
        a[:, stop:, start] /= np.where(divisor == 0, 1, divisor)
        return
    middle = (start + stop) // 2
    first, second = slice(start, middle), slice(middle, stop)
    _eliminate(a, order, sign, start, middle)
    _substitute(a[:, first, first], a[:, first, second], unit=True)
    a[:, middle:, second] -= a[:, middle:, first] @ a[:, first, second]
    _eliminate(a, order, sign, middle, stop)


def _lu(transposed: np.ndarray) -> list[np.ndarray]:
    """For `a[order] = l @ u`, where `l` has ones on its diagonal: `l` and `u` in one matrix, transposed; the order; and
    its sign. A singular matrix leaves a zero on the diagonal."""
    shape = transposed.shape
    a = transposed.mT.copy().reshape(-1, *shape[-2:])
    order, sign = np.tile(np.arange(shape[-1]), (len(a), 1)), np.ones(len(a), a.dtype)
    _eliminate(a, order, sign, 0, shape[-1])
    return [a.reshape(shape).mT, order.reshape(shape[:-1]), sign.reshape(shape[:-2])]


class HostFunction(NamedTuple):
    """What a `host` routine calls. It runs only if an output is used, and what it raises ends the program."""

    name: str
    run: Callable[..., None]  # of the inputs after the first, and then the outputs to fill; it must keep none of them
    outputs: tuple[tuple[Shape, np.dtype], ...]
    urgent: bool = False  # whether it runs as soon as its inputs can be had

    def __str__(self) -> str:
        return self.name


def _host(due: np.ndarray, *inputs: np.ndarray, function: HostFunction) -> list[np.ndarray]:
    """Calls the function if the scalar `due` is true. Otherwise the outputs may hold anything."""
    outputs = [np.zeros(*output) for output in function.outputs]
    if due:
        function.run(*(np.asarray(x, order="C") for x in inputs), *outputs)
    return outputs


class Routine(Primitive):
    """Its gradient is written in other routines, so `autodiff` supplies that."""

    several = routine = True
    function: Callable[..., Sequence[np.ndarray]]

    def evaluate(self, *inputs: np.ndarray, outputs: Sequence[Output], **options: Any) -> Sequence[np.ndarray]:
        return self.function(*inputs, **options)

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Sequence[Batched]:
        widened = super().batch(node, size, inputs)
        assert isinstance(widened, Node)
        return [Batched(y if size else build.zeros(y)) for y in build.items(widened)]

    def cost(self, node: Node) -> float:
        """A routine on matrices does about a side's worth of work for each element."""
        return sum(x.size for x in node.inputs) * math.sqrt(max(node.inputs[0].shape[-1:], default=1))


class TriangularSolve(Routine):
    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Sequence[Batched]:
        """A shared triangle solves for all the examples at once, so it is not copied."""
        if inputs[0].varies or not size:
            return super().batch(node, size, inputs)
        a, b = (x.node for x in inputs)

        def solved(sides: Node) -> Node:
            attributes = {**node.attributes, "outputs": build.outputs_like([sides])}
            return build.items(build.apply(self.name, a, sides, **attributes))[0]

        return [Batched(with_batch_merged(b, len(a.shape) - (2 if node.attributes["right"] else 1), solved))]


def _cubes(share: float, a: Shape) -> float:
    """The textbook count for a factorisation is a share of the side cubed."""
    return share * math.prod(a) * a[-1]


def _attention_flops(of_keys: int, of_values: int, q: Shape, k: Shape, v: Shape, *_: Shape, **options: Any) -> float:
    """It makes so many products with the width of the keys, and so many with that of the values."""
    square = min(q[-2], k[-2])
    pairs = q[-2] * k[-2] - (square * k[-2] - square * (square + 1) // 2 if options["causal"] else 0)
    return 2 * math.prod(q[:-2]) * pairs * (of_keys * q[-1] + of_values * v[-1])


Routine("cumulate", function=_cumulate, flops=lambda x, op: math.prod(x))
Routine("argsort", function=_argsort)
Routine("sort", function=_sort)
Routine("cholesky", function=_cholesky, flops=partial(_cubes, 1 / 3))
Routine("lu", function=_lu, flops=partial(_cubes, 2 / 3))
TriangularSolve("triangular_solve", function=_triangular_solve, flops=lambda a, b, **_: math.prod(b) * a[-1])
Routine("eigh", function=_eigh, flops=lambda a, vectors: _cubes(9 if vectors else 4 / 3, a))
Routine("host", function=_host)
Routine("attention", function=attend, strided=True, flops=partial(_attention_flops, 1, 1))
Routine("attention_gradient", function=attend_backward, strided=True, flops=partial(_attention_flops, 3, 2))

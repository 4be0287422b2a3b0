"""Routines: primitives that work on whole arrays, and so never fuse. This is what each means, in NumPy.

A routine works on its inputs' last axis or two. Any axes before those are a batch, the same for all its inputs and
outputs. No array is empty. A routine never raises: where it can fail it returns an int32 for each matrix, which is
zero on success, and its other outputs for a failed matrix may hold anything.

`lu` and `eigh` take and return transposed matrices, which is how LAPACK and cuSOLVER see C-ordered memory.

`lapack` calls any of LAPACK's functions, as its option `call` describes.

`host` is the way back to Python in the middle of a program, and keeps none of these rules.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build, lapack
from jitgrad.graph.attention import attend, attend_backward
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, Output, Primitive
from jitgrad.graph.primitives.updates import with_batch_merged
from jitgrad.graph.sizes import Shape, Size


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


def _triangular_solve(
    a: np.ndarray, b: np.ndarray, lower: bool, transposed: bool, unit: bool, right: bool
) -> list[np.ndarray]:
    """`inv(t) @ b`, or `b @ inv(t)` if `right`. `t` is one triangle of `a`, with ones on its diagonal if `unit`, and
    then perhaps transposed."""
    solve, x = lapack.library().get_blas_funcs("trsm", dtype=a.dtype), np.empty(b.shape, b.dtype)
    for place in np.ndindex(b.shape[:-2]):
        x[place] = solve(1, a[place].T, b[place].T, side=not right, lower=not lower, trans_a=transposed, diag=unit).T
    return [x]


def _lu(transposed: np.ndarray) -> list[np.ndarray]:
    """For `a[order] = l @ u`, where `l` has ones on its diagonal: `l` and `u` in one matrix, transposed; the order; and
    its sign. A singular matrix leaves a zero on the diagonal."""
    factorise = lapack.library().get_lapack_funcs("getrf", dtype=transposed.dtype)
    places = np.arange(transposed.shape[-1])
    factors, swaps = np.empty(transposed.shape, transposed.dtype), np.empty(transposed.shape[:-1], np.int64)
    for place in np.ndindex(transposed.shape[:-2]):
        factors.mT[place], swaps[place], _ = factorise(transposed[place].T)
    swaps = swaps.clip(places, places[-1])  # some builds of LAPACK give any pivot for a column of NaN
    orders = []
    for others in swaps.reshape(-1, len(places)).tolist():
        orders.append(order := places.tolist())
        for i, other in enumerate(others):
            order[i], order[other] = order[other], order[i]
    sign = np.where(swaps == places, 1, -1).prod(-1).astype(transposed.dtype)
    return [factors, np.reshape(orders, swaps.shape), sign]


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
Routine("lapack", function=lapack.run)
Routine("host", function=_host)
Routine("attention", function=attend, strided=True, flops=partial(_attention_flops, 1, 1))
Routine("attention_gradient", function=attend_backward, strided=True, flops=partial(_attention_flops, 3, 2))

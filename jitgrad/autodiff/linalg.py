"""The gradient rules of the routines, and of the calls that use LU factors.

Where NumPy reads one triangle of a matrix, the gradient lies in that triangle, as finite differences would find it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff import determinants  # noqa: F401
from jitgrad.autodiff.rules import gradient_of
from jitgrad.graph import build, masks
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, spread
from jitgrad.graph.primitives.updates import merged, with_batch_merged
from jitgrad.graph.sizes import Size
from jitgrad.trace.array import Array
from jitgrad.trace.functions import linalg
from jitgrad.trace.functions.linalg import below_diagonal, substitute

_LARGEST_WHOLE_FACTOR = 256  # the gradient of a larger Cholesky factor is worked out by halves


@gradient_of("cumulate")
def _cumulate(dys: Any, ys: Any, x: Any, wanted: Any, op: str) -> tuple[Any]:
    if op == "add":
        return (np.cumsum(dys[0][..., ::-1, :], -2)[..., ::-1, :],)
    total, y, x = dys[0].mT, ys[0].mT, x.mT
    # Nothing is divided by a zero: `total[i] += x[i + 1] * total[i + 1]`, from the back, in strides that double.
    factors, stride = x[..., 1:], 1
    while stride < x.shape[-1]:
        total = np.concatenate([total[..., :-stride] + factors * total[..., stride:], total[..., -stride:]], -1)
        factors, stride = factors[..., :-stride] * factors[..., stride:], 2 * stride
    return ((total * np.concatenate([np.ones_like(y[..., :1]), y[..., :-1]], -1)).mT,)


@gradient_of("triangular_solve")
def _triangular_solve(
    dys: Any, ys: Any, a: Any, b: Any, wanted: Any, lower: bool, transposed: bool, unit: bool, right: bool
) -> tuple[Any, Any]:
    db = substitute(a, dys[0], lower=lower, transposed=not transposed, unit=unit, right=right)
    first, second = (ys[0].mT, db.mT) if right else (db, ys[0])
    product = second @ first.mT if transposed else first @ second.mT
    inside = below_diagonal(a.shape[-1]) * (1 if lower else -1) >= int(unit)
    return np.where(inside, -product, 0), db


@gradient_of("complex_substitution", holomorphic=True, takes_complex=True)
def _complex_substitution(dy: Any, y: Any, a: Any, b: Any, **options: bool) -> Sequence[Any]:
    return _triangular_solve([dy], [y], a, b, None, **options)


def _halved_diagonal(x: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    below = below_diagonal(x.shape[-1])
    return np.where(below > 0, x, np.where(below == 0, x / 2, 0))


def _symmetric_gradient(factor: Any, gradient: Any) -> Any:
    """For the gradient of a Cholesky factor, twice that of its symmetric matrix.

    By halves it takes a fifth of the arithmetic, since the triangles' zeros are left out. This runs backward through
    `a = cholesky(A)`, `b = B @ inv(a).T`, `c = cholesky(C - b @ b.T)`.
    """
    side = factor.shape[-1]
    if side <= _LARGEST_WHOLE_FACTOR:
        inner = _halved_diagonal(np.conj(factor).mT @ np.where(below_diagonal(side) >= 0, gradient, 0))
        half = substitute(np.conj(factor), inner, lower=True, transposed=True)
        half = substitute(factor, half, lower=True, right=True)
        return half + np.conj(half).mT
    top, bottom = slice(side // 2), slice(side // 2, None)
    a, b = factor[..., top, top], factor[..., bottom, top]
    dc = _symmetric_gradient(factor[..., bottom, bottom], gradient[..., bottom, bottom])
    db = substitute(a, gradient[..., bottom, top] - dc @ b, lower=True, right=True)
    da = _symmetric_gradient(a, gradient[..., top, top] - np.conj(db).mT @ b)
    return np.concatenate([np.concatenate([da, np.conj(db).mT], -1), np.concatenate([db, dc], -1)], -2)


@gradient_of("cholesky")
def _cholesky(dys: Any, ys: Any, a: Any, wanted: Any) -> tuple[Any]:
    return (_halved_diagonal(_symmetric_gradient(ys[0], dys[0])),)


@gradient_of("complex_cholesky", takes_complex=True)
def _complex_cholesky(dy: Any, y: Any, a: Any, factor: Any) -> tuple[Any, None]:
    return _halved_diagonal(_symmetric_gradient(y, dy)), None


@gradient_of("singular_from", elementwise=True)
def _singular_from(dy: Any, y: Any, x: Any, order: Any) -> tuple[Any, None]:
    return dy * linalg.singular_from(x, order - 1), None


def hermitian_gradient(dvalues: Any, drows: Any, values: Any, rows: Any) -> Any:
    """For a matrix whose eigenvectors are the rows. Either gradient may be None.

    Pairs of equal eigenvalues are left out: whatever uses their vectors has a gradient that is NaN already.
    """
    if drows is None and (selected := masks.selection(dvalues.node)[1]):  # ties among the others then do no harm
        rows = np.where(Array(selected)[..., None], rows, 0)
    weighted: Any = 0 if dvalues is None else dvalues[..., None] * rows
    if drows is not None:
        gaps = values[..., None] - values[..., None, :]
        weighted = weighted + (drows @ np.conj(rows).mT * np.where(gaps == 0, 0, 1 / gaps)) @ rows
    return weighted.mT @ np.conj(rows)


@gradient_of("eigh")
def _eigh(dys: Any, ys: Any, transposed: Any, wanted: Any, vectors: bool) -> tuple[Any]:
    values, _, rows = ys if vectors else linalg.eigen(transposed, vectors=True)
    rows = linalg.undefined_at_ties(rows, values)  # for higher derivatives
    whole = hermitian_gradient(dys[0], dys[2] if vectors else None, values, rows)
    return (_halved_diagonal(whole + whole.mT).mT,)


def _batched_solve(node: Node, size: Size, inputs: Sequence[Batched]) -> Node | None:
    """Right sides that share a matrix become the columns of one, so that the matrix's gradient is one product."""
    y, a, b, factors, order = inputs
    if a.varies:
        return None
    axis = len(node.shape) - 1
    others = a.node, merged(spread(b, size), axis), factors.node, order.node
    return with_batch_merged(spread(y, size), axis, lambda x: build.marker(node.op, x, *others, **node.attributes))


@gradient_of("lu_solve", batch=_batched_solve, holomorphic=True, takes_complex=True)
def _lu_solve(dy: Any, y: Any, a: Any, b: Any, factors: Any, order: Any, transposed: bool) -> tuple[Any, ...]:
    db = linalg.lu_solve(a, dy, factors, order, transposed=not transposed)
    return -(y @ db.mT if transposed else db @ y.mT), db, None, None


@gradient_of("lu_inverse", holomorphic=True, takes_complex=True)
def _lu_inverse(dy: Any, y: Any, a: Any, factors: Any, order: Any) -> tuple[Any, ...]:
    return -(y.mT @ dy @ y.mT), None, None


@gradient_of("lu_log_determinant", holomorphic=True, takes_complex=True)
def _lu_log_determinant(dy: Any, y: Any, a: Any, factors: Any, order: Any) -> tuple[Any, ...]:
    return dy[..., None, None] * linalg.lu_inverse(a, factors, order).mT, None, None

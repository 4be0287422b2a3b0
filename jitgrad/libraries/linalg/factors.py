"""The QR and LU factors of matrices of any shape."""

from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.lapack import INTEGER, Workspace
from jitgrad.libraries.linalg.matrices import (
    adjoint,
    epsilon,
    hermitian,
    identity,
    inverse,
    is_complex,
    real_dtype,
    spoiled,
    with_gradient,
)
from jitgrad.trace.array import Array
from jitgrad.trace.functions.lapack import Made, Overwritten, Updated, lapack, row_order, scratch
from jitgrad.trace.functions.linalg import diagonal, substitute
from jitgrad.trace.stable import constant, surrogate


def _qr_gradient(dys: Any, ys: Any, a: Any) -> list[Any]:
    """For a matrix that is not wide. Dependent columns leave some of `q` to rounding, and it has no derivative."""
    (dq, dr), (q, r) = dys, ys
    inner = (0 if dr is None else r @ adjoint(np.triu(dr))) - (0 if dq is None else adjoint(dq) @ q)
    da = substitute(adjoint(r), q @ hermitian(inner, lower=True) + (0 if dq is None else dq), lower=True, right=True)
    dependent = abs(diagonal(r)) <= abs(r).sum(-2) * (4 * epsilon(a) * a.shape[-2] ** 0.5)
    return [spoiled(da, dependent.any(-1))]


def _complement(q: Any, skipped: Any) -> Any:
    """The other columns of a product of Householder reflections follow from the first. If one is skipped, they jump."""
    k = q.shape[-1]
    moved = q - np.eye(*q.shape[-2:], dtype=real_dtype(q))
    return spoiled(moved @ adjoint(q[..., k:, :] @ inverse(moved[..., :k, :])), skipped)


def qr(a: Any, complete: bool) -> tuple[Any, Any]:
    (m, n), k, work = a.shape[-2:], min(a.shape[-2:]), Workspace(a.dtype)
    packed, scales, _ = lapack("geqrf", m, n, Updated(a), m, Made((k,), a.dtype), work)
    width, batch = m if complete else k, [(0, 0)] * (a.ndim - 2)
    reflections = np.pad(packed[..., :k], [*batch, (0, 0), (0, width - k)])
    whole, _ = lapack("ungqr" if is_complex(a) else "orgqr", m, width, k, Updated(reflections), m, scales, work)
    triangle = np.triu(packed[..., :k, :])
    q, r = with_gradient(_qr_gradient, [whole[..., :k], triangle[..., :k]], a[..., :k])
    if n > k:
        r = np.concatenate([r, surrogate(triangle[..., k:], adjoint(q) @ a[..., k:])], -1)
    if width > k:
        q = np.concatenate([q, surrogate(whole[..., k:], _complement(q, (scales == 0).any(-1)))], -1)
    return q, np.pad(r, [*batch, (0, width - k), (0, 0)])


def column_order(a: Any) -> Any:
    """The order in which a pivoted QR takes the columns."""
    (m, n), free = a.shape[-2:], Updated(Array(build.constant(0, INTEGER, (*a.shape[:-2], a.shape[-1]))))
    reals = [scratch(2 * n, real_dtype(a))] * is_complex(a)
    return lapack("geqp3", m, n, Overwritten(a), m, free, scratch(n, a.dtype), Workspace(a.dtype), *reals)[0] - 1


def _lu_gradient(dys: Any, ys: Any, a: Any) -> list[Any]:
    (dy,), (y,) = dys, ys
    lower, upper = adjoint(np.tril(y, -1) + identity(y)), adjoint(np.triu(y))
    inner = np.tril(lower @ np.tril(dy, -1), -1) + np.triu(np.triu(dy) @ upper)
    return [substitute(upper, substitute(lower, inner, lower=False, unit=True), lower=True, right=True)]


def lu(a: Any) -> tuple[Any, Any, Any]:
    """Both factors of `a[order]` in one matrix, the pivots, and the order."""
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    packed, pivots, _ = lapack("getrf", m, n, Updated(a), m, Made((k,), INTEGER))
    order = row_order(pivots - 1, m)
    ordered = np.take_along_axis(a, order[..., None], -2)
    (square,) = with_gradient(_lu_gradient, [packed[..., :k, :k]], ordered[..., :k, :k])
    if m > k:
        square = np.concatenate([square, substitute(square, ordered[..., k:, :], lower=False, right=True)], -2)
    if n > k:
        square = np.concatenate([square, substitute(square, ordered[..., k:], lower=True, unit=True)], -1)
    return surrogate(constant(packed), square), pivots - 1, order

"""The singular value decomposition, and the polar one."""

from typing import Any

import numpy as np

from jitgrad.graph import masks
from jitgrad.graph.lapack import Workspace
from jitgrad.libraries.linalg.equations import sylvester
from jitgrad.libraries.linalg.matrices import (
    adjoint,
    epsilon,
    finite,
    inverse,
    is_complex,
    narrowed,
    real_dtype,
    reciprocal,
    spoiled,
    widened,
    with_gradient,
)
from jitgrad.libraries.linalg.vectors import phase_keeping_real, turned, untied
from jitgrad.trace.array import Array
from jitgrad.trace.functions.lapack import Made, Overwritten, lapack, scratch
from jitgrad.trace.functions.linalg import needs_vectors, refuse
from jitgrad.trace.stable import surrogate

_UNCONVERGED = "has singular values that did not converge"


def _gesdd(a: Any, job: str, driver: str | None = None) -> tuple[list[Any], Any]:
    """`s`, and unless the job is "N" also `u` and `v`; and the status. As in NumPy, the work is in double precision."""
    x, (m, n), k = widened(a), a.shape[-2:], min(a.shape[-2:])
    wide, tall = (m, n) if job == "A" else (k, k)
    left, right = (scratch(), scratch()) if job == "N" else (Made((m, wide), x.dtype), Made((tall, n), x.dtype))
    reals = [scratch(k * (7 if job == "N" else 5 * k + 2 * max(m, n) + 7), real_dtype(x))] * is_complex(a)
    jobs, integers = ([job], [scratch(8 * k)]) if driver != "gesvd" else ([job, job], [])
    results = Made((k,), real_dtype(x)), left, m, right, tall
    arguments = *jobs, m, n, Overwritten(x), m, *results, Workspace(x.dtype), *reals, *integers
    *found, status = lapack(driver or "gesdd", *arguments, any_signs=not driver)
    return [narrowed(y, a) for y in (*found[:2], *map(adjoint, found[2:]))], status


def factors(a: Any, job: str = "S", driver: str | None = None) -> list[Any]:
    """`s`, `u` and `v`, with no gradient. With no driver, their signs are not the library's."""
    found, status = _gesdd(finite(a), job, driver)
    refuse(status != 0, _UNCONVERGED)
    return found


def _untied(s: Any, columns: Any) -> Any:
    """Whatever the vectors do not span has singular values of zero. At zero, a complex pair may also turn apart."""
    length, count = columns.shape[-2:]
    zeros = max(count - s.shape[-1], int(length > s.shape[-1] or is_complex(columns)))
    return untied(columns, np.pad(s, [(0, 0)] * (s.ndim - 1) + [(0, zeros)]))


def _beyond(s: Any, u: Any, du: Any, inner: Any) -> Any:
    """The gradient from the turning of the vectors out of their span, but for the other side's vectors."""
    k = s.shape[-1]
    outward = du[..., :k] - u[..., :k] @ inner
    if u.shape[-1] > k:
        outward = outward - u[..., k:] @ (adjoint(du[..., k:]) @ u[..., :k])
    return outward * reciprocal(s)[..., None, :]


def _gradient(dys: Any, ys: Any, a: Any) -> list[Any]:
    """Pairs of equal values are left out: whatever uses their vectors has a gradient that is NaN already."""
    (ds, du, dv), s, k = dys, ys[0], min(a.shape[-2:])
    whole_u, whole_v = (_untied(s, x) for x in ys[1:])  # for higher derivatives
    u, v = whole_u[..., :k], whole_v[..., :k]
    if du is None and dv is None:
        if selected := masks.selection(ds.node)[1]:  # ties among the others then do no harm
            u, v = (np.where(Array(selected)[..., None, :], x, 0) for x in (u, v))
        return [u * ds[..., None, :] @ adjoint(v)]
    p, q = (None if dx is None else adjoint(x) @ dx[..., :k] for x, dx in ((u, du), (v, dv)))
    turn_u, turn_v = (0 if x is None else (x - adjoint(x)) / 2 for x in (p, q))
    gaps, sums = s[..., None, :] - s[..., None], s[..., None, :] + s[..., None]
    left = u @ ((turn_u + turn_v) * reciprocal(gaps) + (turn_u - turn_v) * reciprocal(sums))
    if ds is not None:
        left = left + u * ds[..., None, :]
    if du is not None and a.shape[-2] > k:
        left = left + _beyond(s, whole_u, du, p)
    da = left @ adjoint(v)
    return [da + u @ adjoint(_beyond(s, whole_v, dv, q)) if dv is not None and a.shape[-1] > k else da]


def with_vectors(a: Any, found: list[Any]) -> tuple[Any, Any, Any]:
    """The `factors`, with their gradient. Complex vectors turn in phase as they please."""
    s, u, v = with_gradient(_gradient, found, a)
    return s, _untied(s, u), _untied(s, v)


def svd(a: Any, full: bool, driver: str = "gesdd") -> tuple[Any, Any, Any]:
    s, u, v = with_vectors(a, factors(a, "A" if full else "S", driver))
    if is_complex(a):
        phase = phase_keeping_real((v if a.shape[-2] >= a.shape[-1] else u)[..., :1, :])
        u, v = (turned(x, _fitted(phase, x)) for x in (u, v))
    return u, s, adjoint(v)


def _fitted(phase: Any, columns: Any) -> Any:
    """The vectors beyond the singular values have phases that no rule here follows."""
    extra = columns.shape[-1] - phase.shape[-1]
    if not extra:
        return phase
    return np.concatenate([phase, np.full((*phase.shape[:-1], extra), np.nan, phase.dtype)], -1)


def singular_values(a: Any) -> Any:
    if needs_vectors(a):
        return with_vectors(a, factors(a))[0]
    return surrogate(factors(a, "N")[0], with_vectors(a, _gesdd(np.where(np.isfinite(a), a, 0), "S")[0])[0])


def _polar_gradient(dys: Any, ys: Any, a: Any, singular: Any) -> list[Any]:
    (dq,), (q,) = dys, ys
    stretch, inner = adjoint(q) @ a, adjoint(q) @ dq
    turn = sylvester(stretch, stretch, (inner - adjoint(inner)) / 2)
    da = q @ (turn - adjoint(turn))
    return [spoiled(da + (dq - q @ inner) @ inverse(stretch) if a.shape[-2] > a.shape[-1] else da, singular)]


def polar_factor(a: Any) -> Any:
    """The nearest matrix with orthonormal columns or rows. It is smooth at ties, unless the rank falls."""
    s, u, v = factors(a)
    q, singular = u @ adjoint(v), s[..., -1] <= s[..., 0] * (epsilon(a) * max(a.shape[-2:]))
    if a.shape[-2] < a.shape[-1]:
        return adjoint(with_gradient(_polar_gradient, [adjoint(q)], adjoint(a), singular)[0])
    return with_gradient(_polar_gradient, [q], a, singular)[0]

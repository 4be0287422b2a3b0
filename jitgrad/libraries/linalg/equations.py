"""Sylvester's equation, and those of Lyapunov and Riccati, which build on it."""

from typing import Any

import numpy as np

from jitgrad.graph.lapack import INTEGER, Workspace
from jitgrad.libraries.linalg.matrices import adjoint, identity, is_complex, real_dtype, spoiled, with_gradient
from jitgrad.trace.functions.lapack import Made, Updated, lapack, scratch


def schur(a: Any) -> list[Any]:
    """The triangle and the basis. They are NaN if the matrix is not finite, or the iteration fails."""
    n, good = a.shape[-1], np.isfinite(a)
    values, reals = [scratch(n, a.dtype)] * (2 - is_complex(a)), [scratch(n, real_dtype(a))] * is_complex(a)
    outputs = Updated(np.where(good, a, 0)), n, scratch(1, INTEGER), *values, Made((n, n), a.dtype), n
    triangle, basis, status = lapack("gees", "V", "N", scratch(), n, *outputs, Workspace(a.dtype), *reals, scratch())
    return [triangle, spoiled(basis, (status != 0) | ~good.all((-2, -1)))]


def triangular_sylvester(a: Any, b: Any, q: Any, adjoints: tuple[bool, bool] = (False, False)) -> tuple[Any, Any]:
    """The solution, and whether LAPACK had to move eigenvalues apart to find one."""
    (m, n), letters = q.shape[-2:], ["NC"[x] for x in adjoints]
    x, scale, status = lapack("trsyl", *letters, 1, m, n, a, m, b, n, Updated(q), m, Made((), real_dtype(q)))
    return x / scale[..., None, None], status != 0


def _solved(a: Any, b: Any, q: Any, *forms: Any, adjoints: tuple[bool, bool]) -> Any:
    left, u, right, v = forms
    y, singular = triangular_sylvester(left, right, adjoint(u) @ q @ v, adjoints)
    x = spoiled(u @ y @ adjoint(v), singular)
    return with_gradient(_gradient, [x], a, b, q, *forms, adjoints=adjoints)[0]


def _gradient(dys: Any, ys: Any, a: Any, b: Any, q: Any, *forms: Any, adjoints: tuple[bool, bool]) -> list[Any]:
    dq = _solved(a, b, dys[0], *forms, adjoints=(not adjoints[0], not adjoints[1]))
    gradients = -dq @ adjoint(ys[0]), -adjoint(ys[0]) @ dq
    return [*(adjoint(x) if is_adjoint else x for x, is_adjoint in zip(gradients, adjoints)), dq]


def sylvester(a: Any, b: Any, q: Any, adjoints: tuple[bool, bool] = (False, False)) -> Any:
    """Solves `a @ x + x @ b = q`, or with the adjoint of `a` or of `b`. With no single solution, it is NaN."""
    forms = schur(a)
    return _solved(a, b, q, *forms, *(forms if b is a else schur(b)), adjoints=adjoints)


def lyapunov(a: Any, q: Any) -> Any:
    """Solves `a @ x + x @ adjoint(a) = q`."""
    return sylvester(a, a, q, (False, True))


def discrete_lyapunov(a: Any, q: Any, direct: bool) -> Any:
    """Solves `x = a @ x @ adjoint(a) + q`: as one linear system, or through the Cayley transform of `a`."""
    if direct:
        products = a[..., :, None, :, None] * np.conj(a)[..., None, :, None, :]
        system = products.reshape(*a.shape[:-2], *[a.shape[-1] ** 2] * 2)
        return np.linalg.solve(identity(system) - system, q.reshape(*q.shape[:-2], -1, 1)).reshape(q.shape)
    shifted = np.linalg.inv(a + identity(a))
    return lyapunov(shifted @ (a - identity(a)), -2 * shifted @ q @ adjoint(shifted))


def _riccati_gradient(dys: Any, ys: Any, a: Any, b: Any, q: Any, r: Any, s: Any, discrete: bool) -> list[Any]:
    """At the solution the gain is optimal, so its own change drops out. What is left is a Lyapunov equation."""
    (x,), dx = ys, (dys[0] + adjoint(dys[0])) / 2
    reach = adjoint(b) @ x
    weight, pull = (r + reach @ b, reach @ a) if discrete else (r, reach)
    gain = np.linalg.solve(weight, pull + adjoint(s))
    closed = a - b @ gain
    dq = discrete_lyapunov(closed, dx, False) if discrete else lyapunov(closed, -dx)
    da = 2 * (x @ closed if discrete else x) @ dq
    return [da, -da @ adjoint(gain), dq, gain @ dq @ adjoint(gain), -2 * dq @ adjoint(gain)]


def riccati(solution: Any, *operands: Any, discrete: bool) -> Any:
    """The solution for `a`, `b`, `q`, `r` and `s`, with its gradient."""
    return with_gradient(_riccati_gradient, [solution], *operands, discrete=discrete)[0]

"""Products with the pseudo-inverse.

Their derivatives are those at a constant rank, which need no singular vectors on their own, so ties do no harm.
"""

from typing import Any, NamedTuple

import numpy as np

from jitgrad.libraries.linalg import singular
from jitgrad.libraries.linalg.matrices import adjoint, epsilon, identity, with_gradient
from jitgrad.trace.stable import constant


def _applied(a: Any, b: Any, s: Any, u: Any, v: Any, kept: Any, truncates: bool) -> Any:
    x = v @ (np.where(kept, 1 / s, 0)[..., None] * (adjoint(u) @ b))
    return with_gradient(_gradient, [x], a, b, s, u, v, kept, truncates=truncates)[0]


def _gradient(dys: Any, ys: Any, a: Any, b: Any, s: Any, u: Any, v: Any, kept: Any, truncates: bool) -> list[Any]:
    (dx,), (x,), (m, n) = dys, ys, a.shape[-2:]
    db, deficient = _applied(adjoint(a), dx, s, v, u, kept, truncates), ~kept.all(-1)[..., None, None]
    # At full rank one of these is zero, or both are, and their rounding errors would be magnified.
    residual, unseen = (
        np.where(deficient | (m > n), b - a @ x, 0),
        np.where(deficient | (m < n), dx - adjoint(a) @ db, 0),
    )
    lefts = -db, residual, _applied(adjoint(a), x, s, v, u, kept, truncates)
    rights = x, _applied(a, db, s, u, v, kept, truncates), unseen
    da = np.concatenate(lefts, -1) @ adjoint(np.concatenate(rights, -1))
    if truncates:
        s, *vectors = singular.with_vectors(a, [s, u, v])
        da = da + _from_truncation(dx, b, s, kept, *(np.where(deficient, x, constant(x)) for x in vectors))
    return [da, db]


def _from_truncation(dx: Any, b: Any, s: Any, kept: Any, u: Any, v: Any) -> Any:
    """What the values that were cut off add to the gradient. Its own derivative is NaN at ties."""
    large, small = np.maximum(s[..., None], s[..., None, :]), np.minimum(s[..., None], s[..., None, :])
    across = kept[..., None] != kept[..., None, :]
    ratio = np.where(across, small / large, 0)
    weights = np.where(across, ratio / ((large - small) * (large + small)), 0)
    inner = adjoint(v) @ dx @ adjoint(adjoint(u) @ b)
    return u @ (weights * (inner + ratio * adjoint(inner))) @ adjoint(v)


class PseudoInverse(NamedTuple):
    a: Any
    s: Any
    u: Any
    v: Any
    kept: Any  # which singular values are above the cutoff
    truncates: bool  # whether those that are not may be more than rounding errors

    @staticmethod
    def of(a: Any, relative: Any, absolute: Any = 0) -> "PseudoInverse":
        s, u, v = singular.factors(a)
        tolerances = [x[..., None] if np.ndim(x) else x for x in (absolute, relative)]
        kept = s > tolerances[0] + tolerances[1] * s[..., :1]
        plain = all(isinstance(x, int | float | np.generic) for x in (relative, absolute))
        return PseudoInverse(a, s, u, v, kept, not (plain and not absolute and relative <= _rounding(a)))

    def rank(self) -> Any:
        return self.kept.sum(-1)

    def values(self) -> Any:
        return singular.with_vectors(self.a, [self.s, self.u, self.v])[0]

    def times(self, b: Any) -> Any:
        return _applied(self.a, b, *self[1:])

    def matrix(self) -> Any:
        """It starts from the smaller identity."""
        a = self.a
        if a.shape[-2] > a.shape[-1]:
            return adjoint(self._replace(a=adjoint(a), u=self.v, v=self.u).matrix())
        return self.times(np.broadcast_to(identity(a.mT), (*a.shape[:-1], a.shape[-2])).astype(a.dtype))


def _rounding(a: Any) -> float:
    return epsilon(a) * max(*a.shape[-2:], 10)

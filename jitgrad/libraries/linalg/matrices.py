"""Checks of the input, small operations on stacks of matrices, and the way to give results a gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from jitgrad.autodiff.bundles import with_rule
from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.primitive import Risk
from jitgrad.trace.array import lift
from jitgrad.trace.assumptions import pinned
from jitgrad.trace.functions import linalg
from jitgrad.trace.functions.linalg import below_diagonal, inexact, refuse
from jitgrad.trace.functions.ufuncs import broadcast_shape
from jitgrad.trace.scope import current


def is_complex(x: Any) -> bool:
    return bool(x.dtype.kind == "c")


def real_dtype(x: Any) -> np.dtype:
    return build.real_dtype(x.dtype)


def epsilon(x: Any) -> float:
    return float(np.finfo(x.dtype).eps)


def adjoint(a: Any) -> Any:
    return np.conj(a).mT


def identity(a: Any) -> Any:
    """With the side of the rows of `a`, and no batch axes."""
    return (below_diagonal(a.shape[-1]) == 0).astype(real_dtype(a))


def hermitian(a: Any, lower: bool) -> Any:
    """The matrix that one triangle stands for."""
    inside = below_diagonal(a.shape[-1]) * (1 if lower else -1)
    return np.where(inside > 0, a, np.where(inside == 0, a.real, adjoint(a)))


def one_norm(a: Any) -> Any:
    return abs(a).sum(-2).max(-1)


def reciprocal(x: Any) -> Any:
    """It is zero at zero."""
    return np.where(x == 0, 0, 1 / x)


def spoiled(x: Any, bad: Any) -> Any:
    """NaN throughout each matrix that is `bad`. As a product, it reaches forward mode and higher derivatives."""
    return x * np.where(bad, np.nan, 1).astype(real_dtype(x))[..., None, None]


def inverse(a: Any) -> Any:
    """With no check: that of a singular matrix is not finite."""
    return linalg.lu_inverse(a, *linalg.factorised(a)[:2])


def widened(a: Any) -> Any:
    return a.astype(np.result_type(a.dtype, np.float64))


def narrowed(x: Any, like: Any) -> Any:
    """In the precision of `like`."""
    return x.astype(np.result_type(like.dtype, np.complex64) if is_complex(x) else real_dtype(like))


def matrices(name: str, *operands: Any, square: bool = True, kind: type[Exception] = LinAlgError) -> list[Any]:
    """Stacks in one dtype, with the same batch axes."""
    arrays = inexact(*operands)
    for a in arrays:
        if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
            raise error(kind, f"{name} needs {'square ' * square}matrices on the last two axes, not shape {a.shape}")
    batch = broadcast_shape(name, *[a.shape[:-2] for a in arrays])
    return [np.broadcast_to(a, batch + a.shape[-2:]) for a in arrays]


def finite(a: Any) -> Any:
    """Raises for NaN and infinities. A GPU runs on after a failed check, and an iteration on NaN might never end."""
    good = np.isfinite(a)
    refuse(~good.all((-2, -1)), "has NaN or infinite entries")
    return np.where(good, a, 0)


def known(condition: Any) -> bool | None:
    """A condition that decides a dtype or a shape. Inside a loop, a branch or `vmap` it has no one value."""
    if current().eager:
        return bool(condition)
    value = None if current().parent else pinned(lift(condition), may_vary=True)
    return None if value is None else bool(value)


def _padded(rule: Callable[..., Sequence[Any]], dys: Any, ys: Any, *operands: Any, wanted: Sequence[Risk]) -> list[Any]:
    found = [dx if is_complex(x) else dx.real for dx, x in zip(rule(dys, ys, *operands), operands)]
    return found + [None] * (len(operands) - len(found))


def with_gradient(rule: Callable[..., Any], results: Sequence[Any], *operands: Any, **options: Any) -> list[Any]:
    """The results, whose gradient is `rule(dys, ys, *operands, **options)`.

    `dys` has None for a result with no gradient. The rule gives gradients for the first operands. The others are
    factors that it uses again.
    """
    return with_rule(functools.partial(_padded, functools.partial(rule, **options)), results, list(map(lift, operands)))

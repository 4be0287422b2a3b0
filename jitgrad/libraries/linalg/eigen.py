"""Eigenvalues and eigenvectors: of any square matrix, and of a Hermitian one by the driver that SciPy would take."""

from typing import Any

import numpy as np

from jitgrad.autodiff.linalg import hermitian_gradient
from jitgrad.graph.lapack import INTEGER, Workspace
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.libraries.linalg.matrices import (
    adjoint,
    epsilon,
    finite,
    hermitian,
    identity,
    inverse,
    is_complex,
    known,
    narrowed,
    one_norm,
    real_dtype,
    reciprocal,
    spoiled,
    widened,
    with_gradient,
)
from jitgrad.libraries.linalg.vectors import phase_keeping_real, turned, untied
from jitgrad.trace.functions.lapack import Made, Overwritten, Updated, lapack, scratch
from jitgrad.trace.functions.linalg import diagonal, eigen, needs_vectors, refuse
from jitgrad.trace.operand import implements
from jitgrad.trace.stable import constant, surrogate

_UNCONVERGED = "has eigenvalues that did not converge"
_MARGIN = 100  # between an eigenvalue's rounding error and its gap, and the least condition number that counts as ill


def _geev(a: Any, vectors: bool) -> tuple[list[Any], Any]:
    """The parts of the values, or the complex values; then LAPACK's vectors; and the status."""
    x, n = widened(np.where(np.isfinite(a), a, 0)), a.shape[-1]
    values, reals = [Made((n,), x.dtype)] * (2 - is_complex(a)), [scratch(2 * n, real_dtype(x))] * is_complex(a)
    right = Made((n, n), x.dtype) if vectors else scratch()
    arguments = Overwritten(x), n, *values, scratch(), 1, right, n, Workspace(x.dtype), *reals
    *found, status = lapack("geev", "N", "NV"[vectors], n, *arguments)
    return [narrowed(y, a) for y in found], status


def _unpacked(real: Any, imaginary: Any, packed: Any) -> list[Any]:
    """A conjugate pair of vectors shares two columns, which hold the real and the imaginary part of the first."""
    side = imaginary[..., None, :]
    before, after = np.roll(packed, 1, -1), np.roll(packed, -1, -1)
    vectors = complex_of(np.where(side < 0, before, packed), np.where(side > 0, after, np.where(side < 0, -packed, 0)))
    return [complex_of(real, imaginary), vectors]


def _gradient(dys: Any, ys: Any, a: Any) -> list[Any]:
    """It is NaN for a matrix that may be defective: one with an ill-conditioned value within rounding of another."""
    (dw, dv), w = dys, ys[0]
    v = untied(ys[1], w)  # for higher derivatives
    dual, gaps = adjoint(inverse(v)), w[..., None, :] - w[..., None]
    weighted = 0 if dw is None else dual * dw[..., None, :]
    if dv is not None:
        inner = adjoint(v) @ dv
        across = inner - adjoint(v) @ v * diagonal(inner)[..., None, :]  # each vector keeps its length
        weighted = weighted + dual @ (across * reciprocal(np.conj(gaps)))
    condition, nearest = abs(dual).sum(-2) / a.shape[-1] ** 0.5, np.where(identity(a) > 0, np.inf, abs(gaps)).min(-1)
    sound = (condition < _MARGIN) | (nearest > condition * one_norm(a)[..., None] * (_MARGIN * epsilon(a)))
    return [spoiled(weighted @ adjoint(v), ~sound.all(-1))]


def eig(a: Any, vectors: bool, real_if_possible: bool) -> tuple[Any, Any]:
    """The values and the vectors. Those of a real matrix can be real only where `known` can tell that they are."""
    finite(a)
    found, status = _geev(a, vectors or needs_vectors(a))
    refuse(status != 0, _UNCONVERGED)
    whole = found if vectors or needs_vectors(a) else _geev(a, vectors=True)[0]
    if is_complex(a):
        values = found[0]
    elif real_if_possible and known((found[1] == 0).all()):
        values, whole = found[0], whole[::2]
    else:
        values, whole = complex_of(*found[:2]), _unpacked(*whole)
    w, v = with_gradient(_gradient, whole, a)
    v = untied(v, w)
    if is_complex(v):
        largest = np.where(v.imag == 0, abs(v.real), -1).argmax(-2, keepdims=True)
        v = turned(v, phase_keeping_real(np.take_along_axis(v, largest, -2)))
    return surrogate(values, w), v


def _by_driver(a: Any, lower: bool, driver: str, vectors: bool, subset: range | None = None) -> list[Any]:
    """The values, any vectors, and the status. Each driver has its own signs."""
    n, real, name = a.shape[-1], real_dtype(a), ("he" if is_complex(a) else "sy") + driver
    start, works = ("NV"[vectors], "UL"[lower], n), [Workspace(a.dtype), *[Workspace(real)] * is_complex(a)]
    if driver == "evr":
        part, zero = subset or range(n), scratch(1, real)
        chosen = 0.0, 0.0, part.start + 1, part.stop, 0.0, scratch()
        results = Made((n,), real), Made((n, len(part)), a.dtype) if vectors else zero, n, scratch(2 * n)
        arguments = start[0], "AI"[bool(subset)], *start[1:], Overwritten(a), n, *chosen, *results
        values, *rest = lapack(name, *arguments, *works, Workspace(INTEGER))
        return [values[..., : len(part)], *rest]
    others = [*works[1:], Workspace(INTEGER)] if driver == "evd" else [scratch(3 * n, real)] * is_complex(a)
    columns, values, status = lapack(name, *start, Updated(a), n, Made((n,), real), works[0], *others)
    return [values, *[columns] * vectors, status]


def _hermitian_gradient(dys: Any, ys: Any, a: Any) -> list[Any]:
    rows = untied(ys[1], ys[0]).mT  # for higher derivatives
    return [hermitian_gradient(dys[0], None if dys[1] is None else dys[1].mT, ys[0], rows)]


@implements(eigen)
def eigh(a: Any, lower: bool, driver: str, vectors: bool, subset: range | None = None) -> tuple[Any, Any]:
    """The values and the vectors, or a `subset` of them. Its gradient needs them all."""
    a = finite(hermitian(a, lower))
    *found, status = _by_driver(a, lower, "evr" if subset else driver, vectors or needs_vectors(a), subset)
    refuse(status != 0, _UNCONVERGED)
    whole = found if len(found) == 2 and not subset else _by_driver(a, lower, "evd", vectors=True)[:2]
    w, v = with_gradient(_hermitian_gradient, whole, a)
    v = untied(v, w)
    if is_complex(a):
        v = turned(v, phase_keeping_real(v[..., :1, :] if lower else v[..., -1:, :]))
    if subset:
        w, v = (x[..., subset.start : subset.stop] for x in (w, v))
        v = surrogate(found[1], v * constant((np.conj(v) * found[1]).sum(-2, keepdims=True))) if vectors else v
    return surrogate(found[0], w), v

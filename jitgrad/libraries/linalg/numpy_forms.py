"""NumPy's spellings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from jitgrad.errors import TraceError, error
from jitgrad.libraries.linalg import eigen, factors, singular
from jitgrad.libraries.linalg.least_squares import PseudoInverse
from jitgrad.libraries.linalg.matrices import (
    adjoint,
    epsilon,
    hermitian,
    inverse,
    known,
    matrices,
    narrowed,
    widened,
)
from jitgrad.trace.array import as_array
from jitgrad.trace.functions.linalg import inexact
from jitgrad.trace.operand import Function, Operand, implements, replacing

# NumPy's named tuples, which it does not export.
_SVDResult: Any = type(np.linalg.svd(np.eye(0)))
_QRResult: Any = type(np.linalg.qr(np.eye(0)))
_EigResult: Any = type(np.linalg.eig(np.eye(0)))


def on_zeros(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """If the matrix is empty, no value matters, so the library itself can give the result."""
    args, kwargs = replacing((args, kwargs), Operand, lambda x: np.zeros(x.shape, x.dtype))
    return replacing(original(*args, **kwargs), np.ndarray, as_array)


def _implements(original: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(form: Function) -> Function:
        @implements(original)
        @functools.wraps(form)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_empty = 0 in getattr([*args, *kwargs.values()][0], "shape", ())
            return on_zeros(original, args, kwargs) if is_empty else form(*args, **kwargs)

        return form

    return register


def _read(name: str, a: Any, is_hermitian: bool) -> Any:
    (a,) = matrices(name, a, square=is_hermitian)
    return hermitian(a, lower=True) if is_hermitian else a


@_implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    if not compute_uv:
        return singular.singular_values(_read("svd", a, hermitian))
    if not hermitian:
        return _SVDResult(*singular.svd(_read("svd", a, False), full_matrices))
    w, u = np.linalg.eigh(a)
    order = np.argsort(abs(w))[..., ::-1]
    w, u = np.take_along_axis(w, order, -1), np.take_along_axis(u, order[..., None, :], -1)
    return _SVDResult(u, abs(w), adjoint(np.where(w[..., None, :] < 0, -u, u)))


@_implements(np.linalg.svdvals)
def svdvals(x: Any) -> Any:
    return svd(x, compute_uv=False)


@_implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise error(TraceError, f"qr does not support mode={mode!r} on traced arrays: use 'reduced', 'complete' or 'r'")
    q, r = factors.qr(matrices("qr", a, square=False)[0], complete=mode == "complete")
    return r if mode == "r" else _QRResult(q, r)


# From version 2.5, NumPy's results are always complex.
_REAL_IF_POSSIBLE = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


@_implements(np.linalg.eig)
def eig(a: Any) -> Any:
    return _EigResult(*eigen.eig(matrices("eig", a)[0], True, _REAL_IF_POSSIBLE))


@_implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return eigen.eig(matrices("eigvals", a)[0], False, _REAL_IF_POSSIBLE)[0]


@_implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Any:
    a = _read("pinv", a, hermitian)
    if rcond is not None and rtol is not ...:
        raise error(ValueError, "pinv takes rcond or rtol, not both")
    if rcond is None:
        rcond = 1e-15 if rtol is ... else max(a.shape[-2:]) * epsilon(a) if rtol is None else rtol
    return PseudoInverse.of(a, rcond).matrix()


def fitted(name: str, a: Any, b: Any, rcond: Any) -> tuple[Any, Any, Any, Any]:
    """As `lstsq`, for stacks. Where `known` cannot tell whether there are residuals, those that are missing are NaN."""
    a, b = inexact(a, b)
    if a.ndim < 2 or not (a.size and b.ndim) or a.shape[-2] != b.shape[-min(b.ndim, 2)]:
        raise error(LinAlgError, f"{name} cannot fit shape {b.shape} with a matrix of shape {a.shape}")
    x, y = map(widened, matrices(name, a, b[:, None] if b.ndim == 1 else b, square=False))
    pseudo_inverse = PseudoInverse.of(
        x, np.finfo(np.float64).eps / 2 if isinstance(rcond, int | float) and rcond < 0 else rcond
    )
    solution, rank = pseudo_inverse.times(y), pseudo_inverse.rank()
    errors, full = y - x @ solution, rank == a.shape[-1]
    residuals = np.where(full[..., None], (errors * np.conj(errors)).real.sum(-2), np.nan)
    if a.shape[-2] <= a.shape[-1] or known(full.any()) is False:
        residuals = residuals[..., :0]
    solution = solution[..., 0] if b.ndim == 1 else solution
    return narrowed(solution, a), narrowed(residuals, a), rank, narrowed(pseudo_inverse.values(), a)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    a, b = as_array(a), as_array(b)
    if a.ndim != 2 or b.ndim > 2:
        raise error(LinAlgError, f"lstsq cannot fit shape {b.shape} with a matrix of shape {a.shape}")
    x, residuals, rank, s = fitted("lstsq", a, b, np.finfo(np.float64).eps * max(a.shape) if rcond is None else rcond)
    return x, residuals, rank.astype(np.int32), s


@_implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise error(ValueError, "matrix_rank takes tol or rtol, not both")
    if np.ndim(A) < 2:
        return (as_array(A) != 0).any().astype(np.int64)
    (s,) = singular.factors(_read("matrix_rank", A, hermitian), "N")
    if tol is None:
        tol = s[..., 0] * (max(np.shape(A)[-2:]) * epsilon(s) if rtol is None else rtol)
    return (s > as_array(tol)[..., None]).sum(-1)


@_implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    (a,) = matrices("cond", x, square=p not in (None, 2, -2))
    if p in (None, 2, -2):
        s = singular.singular_values(a)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return np.where(np.isnan(ratio), np.inf, ratio)
    inverted = inverse(a)
    good = np.isfinite(inverted).all((-2, -1))
    ratio = np.linalg.matrix_norm(a, ord=p) * np.linalg.matrix_norm(np.where(good[..., None, None], inverted, 0), ord=p)
    return np.where(good, ratio, np.where(np.isnan(a).any((-2, -1)), np.nan, np.inf).astype(ratio.dtype))


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    if ind <= 0:
        raise error(ValueError, f"tensorinv needs a positive ind, not {ind}")
    return np.linalg.inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    a = a if axes is None else np.moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim :]
    if a.size != math.prod(shape) ** 2:
        raise error(LinAlgError, f"tensorsolve cannot make a square matrix of shape {a.shape} for shape {b.shape}")
    return np.linalg.solve(a.reshape(math.prod(shape), -1), b.ravel()).reshape(shape)

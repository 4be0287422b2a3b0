"""SciPy's spellings of solves, inverses and matrix equations."""

import functools
from typing import Any

import numpy as np
import scipy.linalg as scipy

from jitgrad import linalg
from jitgrad.autodiff.host_calls import host_call
from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.libraries.forms import Original
from jitgrad.libraries.linalg import banded, equations
from jitgrad.libraries.linalg.least_squares import PseudoInverse
from jitgrad.libraries.linalg.matrices import adjoint, epsilon, hermitian, identity, matrices
from jitgrad.libraries.linalg.numpy_forms import fitted
from jitgrad.libraries.linalg.scipy_calls import form_of, unsupported
from jitgrad.libraries.linalg.special_matrices import toeplitz
from jitgrad.trace.array import Array, as_array, check_range, lift
from jitgrad.trace.functions.lapack import row_order
from jitgrad.trace.functions.linalg import below_diagonal, inexact, substitute

form_of(scipy.solve_triangular)(linalg.solve_triangular)
form_of(scipy.cho_factor)(linalg.cho_factor)
form_of(scipy.cho_solve)(linalg.cho_solve)


def _with_columns(name: str, a: Any, b: Any) -> list[Any]:
    """Matrices or bands, and right sides as stacks of columns."""
    b = as_array(b)
    a, columns = matrices(name, a, b[:, None] if b.ndim == 1 else b, square=False, kind=ValueError)
    if a.shape[-1] != columns.shape[-2]:
        raise error(ValueError, f"{name} cannot match shape {a.shape} with a right side of shape {b.shape}")
    return [a, columns]


def _shaped_like(x: Any, b: Any) -> Any:
    return x[..., 0] if np.ndim(b) == 1 else x


@form_of(scipy.solve_banded)
def solve_banded(l_and_u: Any, ab: Any, b: Any) -> Any:
    (below, above), (band, columns) = map(int, l_and_u), _with_columns("solve_banded", ab, b)
    if min(below, above) < 0 or below + above + 1 != band.shape[-2]:
        raise error(ValueError, f"a band of {band.shape[-2]} rows cannot have {below} below and {above} above")
    return _shaped_like(banded.solve_banded(band, columns, below, above) if columns.size else columns, b)


@form_of(scipy.solveh_banded)
def solveh_banded(ab: Any, b: Any, lower: bool = False) -> Any:
    band, columns = _with_columns("solveh_banded", ab, b)
    return _shaped_like(banded.solve_positive_banded(band, columns, lower) if columns.size else columns, b)


@form_of(scipy.cholesky_banded)
def cholesky_banded(ab: Any, lower: bool = False) -> Any:
    if (half := inexact(ab)[0]).ndim != 2:
        raise error(ValueError, f"cholesky_banded takes one band, not shape {half.shape}")
    return banded.cholesky(half, lower)


@form_of(scipy.cho_solve_banded, is_empty_trivial=False)
def cho_solve_banded(cb_and_lower: Any, b: Any) -> Any:
    (half, x), lower = _with_columns("cho_solve_banded", cb_and_lower[0], b), cb_and_lower[1]
    (below, above), width = (half, banded.transposed(half, lower))[:: 1 if lower else -1], len(half) - 1
    return _shaped_like(banded.solve_banded(above, banded.solve_banded(below, x, width, 0), 0, width), b)


@form_of(scipy.solve)
def solve(a: Any, b: Any, lower: bool = False, assume_a: str | None = None, transposed: bool = False) -> Any:
    (a,) = matrices("solve", np.atleast_2d(as_array(a)), kind=ValueError)
    b, below = np.atleast_1d(as_array(b)), below_diagonal(a.shape[-1])
    if transposed and a.dtype.kind == "c":
        raise unsupported("solve", "transposed")
    match assume_a:
        case "pos" | "positive definite":
            return linalg.cho_solve(linalg.cho_factor(inexact(a, b)[0], lower), b)
        case "upper triangular" | "lower triangular":
            return linalg.solve_triangular(a, b, int(transposed), assume_a == "lower triangular")
        case "sym" | "symmetric":
            a = np.where(below >= 0 if lower else below <= 0, a, a.mT)
        case "her" | "hermitian":
            a = hermitian(a, lower)
        case "diagonal" | "tridiagonal":
            a = np.where(abs(below) <= (assume_a == "tridiagonal"), a, 0)
        case _ if assume_a not in (None, "gen", "general", "banded"):
            raise error(ValueError, f"{assume_a!r} is not a structure that SciPy knows")
    return np.linalg.solve(a.mT if transposed else a, b)


@form_of(scipy.inv)
def inv(a: Any, assume_a: str | None = None, lower: bool = False) -> Any:
    (a,) = matrices("inv", a, kind=ValueError)
    return np.linalg.inv(a) if assume_a is None else solve(a, identity(a), lower, assume_a)


@form_of(scipy.det)
def det(a: Any) -> Any:
    """In double precision, as SciPy's is."""
    (a,) = matrices("det", a, kind=ValueError)
    return np.linalg.det(a.astype(np.result_type(a.dtype, np.float64)))


@form_of(scipy.lu_solve)
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0) -> Any:
    if trans not in (0, 1, 2):
        raise error(ValueError, f"trans must be 0, 1 or 2, not {trans!r}")
    lu, x = _with_columns("lu_solve", matrices("lu_solve", lu_and_piv[0], kind=ValueError)[0], b)
    pivots, n = as_array(lu_and_piv[1]), lu.shape[-1]
    if pivots.shape[-1:] != (n,):
        raise error(ValueError, f"lu_solve needs {n} pivots, not shape {pivots.shape}")
    if not x.size:
        return _shaped_like(x, b)
    check_range(pivots, 0, n, ValueError, "there is no row {} to be a pivot")
    order = np.broadcast_to(row_order(pivots, n), x.shape[:-1])[..., None]
    if not trans:
        x = substitute(lu, np.take_along_axis(x, order, -2), lower=True, unit=True)
        return _shaped_like(substitute(lu, x, lower=False), b)
    lu = np.conj(lu).mT if trans == 2 else lu.mT
    x = substitute(lu, substitute(lu, x, lower=True), lower=False, unit=True)
    return _shaped_like(np.take_along_axis(x, np.argsort(order, -2), -2), b)


@form_of(scipy.solve_toeplitz)
def solve_toeplitz(c_or_cr: Any, b: Any) -> Any:
    return np.linalg.solve(toeplitz(*c_or_cr) if isinstance(c_or_cr, tuple) else toeplitz(c_or_cr), b)


@form_of(scipy.lstsq, is_empty_trivial=False)
def lstsq(a: Any, b: Any, cond: Any = None, lapack_driver: str | None = None) -> Any:
    if lapack_driver not in (None, "gelsd", "gelss"):
        raise unsupported("lstsq", "lapack_driver")
    x, residuals, rank, s = fitted("lstsq", a, b, epsilon(inexact(a, b)[0]) if cond is None else cond)
    return x, residuals[..., 0] if np.ndim(b) == 1 and residuals.size else residuals, rank, s


@form_of(scipy.pinv)
def pinv(a: Any, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    (a,) = matrices("pinv", a, square=False, kind=ValueError)
    found = PseudoInverse.of(a, max(a.shape[-2:]) * epsilon(a) if rtol is None else rtol, 0 if atol is None else atol)
    return (found.matrix(), found.rank()) if return_rank else found.matrix()


@form_of(scipy.pinvh)
def pinvh(a: Any, atol: Any = None, rtol: Any = None, lower: bool = True, return_rank: bool = False) -> Any:
    return pinv(hermitian(matrices("pinvh", a, kind=ValueError)[0], lower), atol, rtol, return_rank)


@form_of(scipy.solve_sylvester)
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    a, b, q = matrices("solve_sylvester", a, b, q, square=False, kind=ValueError)
    if (a.shape[-2:], b.shape[-2:]) != tuple((n, n) for n in q.shape[-2:]):
        raise error(ValueError, f"solve_sylvester cannot match shapes {a.shape}, {b.shape} and {q.shape}")
    return equations.sylvester(a, b, q) if q.size else q


def _alike(name: str, a: Any, q: Any) -> list[Any]:
    a, q = matrices(name, np.atleast_2d(as_array(a)), np.atleast_2d(as_array(q)), kind=ValueError)
    if a.shape != q.shape:
        raise error(ValueError, f"{name} needs matrices of one shape, not {a.shape} and {q.shape}")
    return [a, q]


@form_of(scipy.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    return equations.lyapunov(*_alike("solve_continuous_lyapunov", a, q))


@form_of(scipy.solve_discrete_lyapunov)
def solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Any:
    a, q = _alike("solve_discrete_lyapunov", a, q)
    if method is not None and method.lower() not in ("direct", "bilinear"):
        raise error(ValueError, f"method must be 'direct' or 'bilinear', not {method!r}")
    return equations.discrete_lyapunov(a, q, a.shape[-1] < 10 if method is None else method.lower() == "direct")


def _riccati(
    original: Original, a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
) -> Any:
    """Only the Hermitian parts of `q` and `r` can change, as SciPy refuses any other."""
    if e is not None:
        back = np.linalg.inv(np.atleast_2d(as_array(e)))
        a, b = (back @ np.atleast_2d(as_array(x)) for x in (a, b))
        return adjoint(back) @ _riccati(original, a, b, q, r, None, s, balanced) @ back
    given = [np.atleast_2d(as_array(x)) for x in (a, b, q, r, *([] if s is None else [s]))]
    given = matrices(original.__name__, *given, square=False, kind=ValueError)

    def solve_each(*stacks: np.ndarray) -> list[np.ndarray]:
        problems = ([x[place] for x in stacks] for place in np.ndindex(stacks[0].shape[:-2]))
        return [np.reshape([original(*x[:4], None, *x[4:], balanced=balanced) for x in problems], stacks[0].shape)]

    nodes = list(map(lift, given))
    solution = Array(host_call(original.__name__, solve_each, nodes, build.outputs_like(nodes[:1]))[1][0])
    given += [np.zeros_like(given[1])] * (s is None)
    return equations.riccati(solution, *given, discrete=original is scipy.solve_discrete_are)


for _original in (scipy.solve_continuous_are, scipy.solve_discrete_are):
    form_of(_original)(functools.partial(_riccati, _original))

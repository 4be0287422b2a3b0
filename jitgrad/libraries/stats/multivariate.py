"""The distributions of vectors and matrices. All is followed but the factorisation of a covariance matrix."""

from typing import Any

import numpy as np
from scipy.stats import _covariance, _multivariate

from jitgrad.autodiff.control import cond
from jitgrad.follow.calls import applied, holds_traced
from jitgrad.libraries.following import array, follow_methods, replaces
from jitgrad.libraries.forms import Original
from jitgrad.libraries.stats.univariate import subclasses
from jitgrad.linalg import solve_triangular
from jitgrad.trace.functions.numbers import raise_if
from jitgrad.trace.stable import constant

_FAMILIES = (
    *("multivariate_normal", "multivariate_t", "dirichlet", "multinomial", "dirichlet_multinomial"),
    *("wishart", "invwishart", "matrix_normal", "vonmises_fisher"),
)
_METHODS = ("__call__", "logpdf", "pdf", "logpmf", "pmf", "entropy", "mean", "var", "cov", "mode")
_NEGLIGIBLE = 1e6 * np.finfo(np.float64).eps  # SciPy takes an eigenvalue for zero below this share of the largest


def _is_singular(matrix: Any) -> Any:
    values = np.linalg.eigvalsh(matrix)
    return values[0] <= _NEGLIGIBLE * values[-1]


def _factors(matrix: Any) -> tuple[Any, Any]:
    """A matrix `U` for which `U @ U.T` is the inverse, and the logarithm of the determinant."""
    lower = np.linalg.cholesky(matrix)
    return solve_triangular(lower, np.eye(len(matrix)), lower=True).T, 2 * np.log(np.diagonal(lower)).sum()


def _definite(psd: Any, matrix: Any) -> None:
    psd.U, psd.log_pdet = _factors(matrix)
    psd.rank, psd.V, psd.eps = len(matrix), np.zeros((len(matrix), 0)), np.inf
    # The traces of the matrix and its inverse bound its condition number, so the eigenvalues are seldom needed.
    is_suspect = np.trace(matrix) * np.square(psd.U).sum() * _NEGLIGIBLE >= 1
    failed = cond(is_suspect, _is_singular, lambda matrix: np.False_, constant(matrix))
    raise_if(failed, np.linalg.LinAlgError, "the matrix is nearly singular, and `allow_singular` is False")


def _semidefinite(psd: Any, matrix: Any) -> None:
    """The null space is filled in to make the matrix definite, and is then projected away."""
    matrix = np.tril(matrix) + np.tril(matrix, -1).T
    values, vectors = np.linalg.eigh(constant(matrix))
    top = abs(values).max()
    raise_if(values[0] < -_NEGLIGIBLE * top, ValueError, "the matrix is not positive semidefinite")
    is_null, filler = values <= _NEGLIGIBLE * top, np.where(top > 0, top, 1)
    psd.V, psd.eps, psd.rank = vectors * is_null, 1e3 * _NEGLIGIBLE * top, len(matrix) - is_null.sum()
    # This basis moves with the null space, as long as the rank stays the same.
    basis = filler * np.linalg.solve(matrix + filler * psd.V @ psd.V.T, psd.V)
    projection = basis @ np.linalg.solve(basis.T @ basis + np.diag(np.where(is_null, 0.0, 1.0)), basis.T)
    whitening, logarithm = _factors(matrix + filler * projection)
    psd.U, psd.log_pdet = whitening - projection @ whitening, logarithm - is_null.sum() * np.log(filler)


@replaces(_multivariate._PSD)
def _factorised(original: type[Any], matrix: Any, allow_singular: bool = True) -> Any:
    """SciPy takes eigenvectors, which have no derivative where variances are equal. Cholesky's factor always has."""
    if not holds_traced(matrix := array(matrix)):
        return applied(original, [matrix], {"allow_singular": allow_singular})
    psd = object.__new__(original)
    psd._M, psd._pinv = matrix, None
    raise_if(~np.isfinite(matrix).all(), ValueError, "array must not contain infs or NaNs")
    (_semidefinite if allow_singular else _definite)(psd, matrix.astype(np.float64))
    return psd


@replaces(_multivariate.get_blas_funcs)
def _triangular_solver(original: Original, name: Any, arrays: Any) -> Any:
    """The inverse Wishart density asks BLAS for one."""
    if name != "trsm":
        return applied(original, [name, arrays], {})
    return lambda alpha, a, b, side, lower: alpha * solve_triangular(array(a), array(b), lower=lower)


@replaces(*subclasses(_multivariate.multi_rv_generic))
def _family(original: Original, *seed: Any) -> Any:
    """Its constructor only formats documentation, and keeps a generator."""
    return original(*seed)


for _name in _FAMILIES:
    for _kind in ("gen", "frozen"):
        follow_methods(getattr(_multivariate, f"{_name}_{_kind}"), _METHODS)
follow_methods(_covariance.Covariance, ("from_diagonal", "from_precision", "from_cholesky", "whiten", "colorize"))

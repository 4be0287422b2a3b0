"""SciPy's spellings of the decompositions."""

from typing import Any

import numpy as np
import scipy.linalg as scipy

from jitgrad.errors import error
from jitgrad.graph.lapack import INTEGER
from jitgrad.libraries.linalg import eigen, factors, singular
from jitgrad.libraries.linalg.matrices import adjoint, epsilon, hermitian, known, matrices, real_dtype
from jitgrad.libraries.linalg.scipy_calls import form_of, unsupported
from jitgrad.trace.array import as_array
from jitgrad.trace.functions.linalg import substitute

# The driver that gives the same signs, once a generalised problem has been reduced to a standard one.
_STANDARD_DRIVERS = {None: "evr", "ev": "ev", "evd": "evd", "evr": "evr", "evx": "ev"}
_GENERAL_DRIVERS = {None: "evd", "gv": "ev", "gvd": "evd", "gvx": "ev"}


def _matrix(name: str, a: Any, square: bool = False) -> Any:
    return matrices(name, a, square=square, kind=ValueError)[0]


@form_of(scipy.norm)
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return np.linalg.norm(as_array(a), ord, axis, keepdims)


@form_of(scipy.cholesky)
def cholesky(a: Any, lower: bool = False) -> Any:
    return np.linalg.cholesky(_matrix("cholesky", np.atleast_2d(as_array(a)), square=True), upper=not lower)


@form_of(scipy.lu_factor)
def lu_factor(a: Any) -> Any:
    return factors.lu(_matrix("lu_factor", a))[:2]


@form_of(scipy.lu)
def lu(a: Any, permute_l: bool = False, p_indices: bool = False) -> Any:
    packed, _, order = factors.lu(a := _matrix("lu", a))
    (m, _), k, back = a.shape[-2:], min(a.shape[-2:]), np.argsort(order)
    lower, upper = np.tril(packed[..., :k], -1) + np.eye(m, k, dtype=real_dtype(a)), np.triu(packed[..., :k, :])
    if permute_l:
        return np.take_along_axis(lower, back[..., None], -2), upper
    return back.astype(INTEGER) if p_indices else (back[..., None] == np.arange(m)).astype(real_dtype(a)), lower, upper


@form_of(scipy.qr)
def qr(a: Any, mode: str = "full", pivoting: bool = False) -> Any:
    if mode not in ("full", "qr", "r", "economic"):
        raise unsupported("qr", "mode")
    a = _matrix("qr", a)
    order = [factors.column_order(a)] if pivoting else []
    q, r = factors.qr(np.take_along_axis(a, order[0][..., None, :], -1) if pivoting else a, mode != "economic")
    return (r, *order) if mode == "r" else (q, r, *order)


@form_of(scipy.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, lapack_driver: str = "gesdd") -> Any:
    if lapack_driver not in ("gesdd", "gesvd"):
        raise error(ValueError, f"lapack_driver must be 'gesdd' or 'gesvd', not {lapack_driver!r}")
    return singular.svd(_matrix("svd", a), full_matrices, lapack_driver) if compute_uv else svdvals(a)


@form_of(scipy.svdvals)
def svdvals(a: Any) -> Any:
    return singular.singular_values(_matrix("svdvals", a))


def _rank(a: Any, s: Any, rcond: Any) -> int:
    if a.ndim > 2:
        raise error(ValueError, f"the rank decides the shape, so this takes one matrix, not shape {a.shape}")
    return int((s > s[0] * (epsilon(s) * max(a.shape) if rcond is None else rcond)).sum())


@form_of(scipy.orth)
def orth(A: Any, rcond: Any = None) -> Any:
    u, s, _ = svd(a := as_array(A), full_matrices=False)
    return u[:, : _rank(a, s, rcond)]


@form_of(scipy.null_space)
def null_space(A: Any, rcond: Any = None, lapack_driver: str = "gesdd") -> Any:
    _, s, vh = svd(a := as_array(A), lapack_driver=lapack_driver)
    return adjoint(vh[_rank(a, s, rcond) :])


@form_of(scipy.polar)
def polar(a: Any, side: str = "right") -> Any:
    if side not in ("right", "left"):
        raise error(ValueError, f"side must be 'right' or 'left', not {side!r}")
    u = singular.polar_factor(a := _matrix("polar", a))
    return u, adjoint(u) @ a if side == "right" else a @ adjoint(u)


@form_of(scipy.orthogonal_procrustes)
def orthogonal_procrustes(A: Any, B: Any) -> Any:
    a, b = matrices("orthogonal_procrustes", A, B, square=False, kind=ValueError)
    if a.shape != b.shape:
        raise error(ValueError, f"orthogonal_procrustes needs matrices of one shape, not {a.shape} and {b.shape}")
    rotation = singular.polar_factor(product := adjoint(a) @ b)
    return rotation, (np.conj(rotation) * product).real.sum((-2, -1))


@form_of(scipy.eig)
def eig(a: Any, right: bool = True) -> Any:
    values, vectors = eigen.eig(a := _matrix("eig", a, square=True), right, real_if_possible=False)
    if not right:
        return values
    return values, vectors.real if a.dtype.kind == "f" and known((values.imag == 0).all()) else vectors


@form_of(scipy.eigvals)
def eigvals(a: Any) -> Any:
    return eig(a, right=False)


def _subset(a: Any, lower: bool, by_index: Any, by_value: Any) -> range | None:
    if by_value is None:
        subset = None if by_index is None else range(int(by_index[0]), int(by_index[1]) + 1)
        if subset is not None and not 0 <= subset.start < subset.stop <= a.shape[-1]:
            raise error(ValueError, f"a matrix of side {a.shape[-1]} has no subset_by_index={by_index}")
        return subset
    if by_index is not None or a.ndim > 2:
        raise error(ValueError, "subset_by_value takes one matrix, and no subset_by_index")
    values = np.linalg.eigvalsh(a)
    return range(*(int((values <= bound).sum()) for bound in by_value))


@form_of(scipy.eigh)
def eigh(
    a: Any,
    b: Any = None,
    lower: bool = True,
    eigvals_only: bool = False,
    type: int = 1,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    drivers = _STANDARD_DRIVERS if b is None else _GENERAL_DRIVERS
    if driver not in drivers or type not in (1, 2, 3):
        raise error(ValueError, f"eigh has no driver {driver!r} or no type {type!r} for this problem")
    a, *metric = matrices("eigh", a, *([] if b is None else [b]), kind=ValueError)
    a = hermitian(a, lower)
    if metric:
        if metric[0].shape != a.shape:
            raise error(ValueError, f"eigh needs matrices of one shape, not {a.shape} and {metric[0].shape}")
        factor = np.linalg.cholesky(metric[0] if lower else adjoint(metric[0]))
        if type == 1:
            a = substitute(factor, adjoint(substitute(factor, a, lower=True)), lower=True)
        else:
            a = adjoint(factor) @ a @ factor
    subset = _subset(a, lower, subset_by_index, subset_by_value)
    if subset is not None and not subset:
        return a[0, :0].real if eigvals_only else (a[0, :0].real, a[:, :0])
    if subset and len(subset) == a.shape[-1]:
        subset, driver = None, driver or ("gvx" if metric else None)
    values, vectors = eigen.eigh(a, lower, drivers[driver], not eigvals_only, subset)
    if metric and not eigvals_only:
        vectors = factor @ vectors if type == 3 else substitute(adjoint(factor), vectors, lower=False)
    return values if eigvals_only else (values, vectors)


@form_of(scipy.eigvalsh)
def eigvalsh(
    a: Any,
    b: Any = None,
    lower: bool = True,
    type: int = 1,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    return eigh(a, b, lower, True, type, subset_by_index, subset_by_value, driver)


@form_of(scipy.eigh_tridiagonal)
def eigh_tridiagonal(d: Any, e: Any, eigvals_only: bool = False, select: str = "a", select_range: Any = None) -> Any:
    d, e = as_array(d), as_array(e)
    if d.ndim != 1 or e.shape != (len(d) - 1,):
        raise error(ValueError, f"a diagonal of shape {d.shape} cannot have one of shape {e.shape} beside it")
    if select not in ("a", "i", "v"):
        raise error(ValueError, f"select must be 'a', 'i' or 'v', not {select!r}")
    by_index, by_value = (select_range if select == x else None for x in "iv")
    return eigh(np.diag(d) + np.diag(e, -1), None, True, eigvals_only, 1, by_index, by_value, "evd")


@form_of(scipy.eigvalsh_tridiagonal)
def eigvalsh_tridiagonal(d: Any, e: Any, select: str = "a", select_range: Any = None) -> Any:
    return eigh_tridiagonal(d, e, True, select, select_range)

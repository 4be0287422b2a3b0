"""The linear algebra that NumPy lacks. For the rest, call `np.linalg` on traced arrays."""

from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import recorded
from jitgrad.trace.functions import linalg

__all__ = ["cho_factor", "cho_solve", "solve_triangular"]


@recorded
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """Solves `a @ x = b`, or with `trans` as 1 or "T" `a.T @ x = b`, as `scipy.linalg.solve_triangular` does.

    Only the upper triangle of `a` is read, or the lower one if `lower`; with `unit_diagonal`, not its diagonal.
    Leading axes broadcast as in `np.linalg.solve`. A zero on the diagonal raises `LinAlgError`. `overwrite_b` and
    `check_finite` change nothing: `b` is never overwritten, and NaN passes through.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise error(ValueError, f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    a = np.conj(as_array(a)) if trans in (2, "C") else a
    return linalg.solve_triangular(a, b, bool(lower), trans not in (0, "N"), bool(unit_diagonal))


def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Any, bool]:
    """The Cholesky factor of `a`, and `lower`, as `scipy.linalg.cho_factor` gives them for `cho_solve`.

    Only the upper triangle of `a` is read, or the lower one if `lower`. The factor's other triangle is zero.
    """
    return np.linalg.cholesky(a, upper=not lower), lower


@recorded
def cho_solve(c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Any:
    """Solves `a @ x = b` from the result of `cho_factor(a)`, as `scipy.linalg.cho_solve` does."""
    (factor, lower), b = c_and_lower, as_array(b)
    x = b[:, None] if b.ndim == 1 else b  # a batch of solved vectors would pass for a matrix
    for transposed in (not lower, lower):
        x = solve_triangular(factor, x, 2 * int(transposed), lower)
    return x[..., 0] if b.ndim == 1 else x

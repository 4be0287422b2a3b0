"""The linear algebra that NumPy lacks. For the rest, call `np.linalg` on traced arrays."""

from typing import Any

from jitgrad.errors import error
from jitgrad.trace import linalg
from jitgrad.trace.array import recorded

__all__ = ["solve_triangular"]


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
    return linalg.solve_triangular(a, b, bool(lower), trans not in (0, "N"), bool(unit_diagonal))

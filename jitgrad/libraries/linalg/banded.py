"""Solves with banded matrices, at a cost that is linear in their side. `band[above + i - j, j]` is `a[i, j]`."""

from typing import Any

import numpy as np

from jitgrad.autodiff.control import scan
from jitgrad.graph.lapack import INTEGER
from jitgrad.libraries.linalg.matrices import with_gradient
from jitgrad.trace.functions.lapack import Made, Updated, lapack
from jitgrad.trace.functions.linalg import refuse


def _shifted(x: Any, count: int, axis: int) -> Any:
    """`x[i + count]` at each place `i` along an axis, or zero."""
    length, widths = x.shape[axis], [(0, 0)] * x.ndim
    widths[axis] = max(-count, 0), max(count, 0)
    window: Any = ..., slice(max(count, 0), max(count, 0) + length), *[slice(None)] * (-1 - axis)
    return np.pad(x, widths)[window]


def _solved(band: Any, b: Any, *factors: Any, kind: str, below: int, above: int, adjoint: bool = False) -> Any:
    (n, count), form = b.shape[-2:], "NC"[adjoint]
    if kind == "gt":
        x, _ = lapack("gttrs", form, n, count, *factors, Updated(b), n)
    elif kind == "gb":
        lu, pivots = factors
        x, _ = lapack("gbtrs", form, n, below, above, count, lu, lu.shape[-2], pivots, Updated(b), n)
    else:
        x, _ = lapack("pbtrs", "L", n, below, count, factors[0], below + 1, Updated(b), n)
    return with_gradient(_gradient, [x], band, b, *factors, kind=kind, below=below, above=above, adjoint=adjoint)[0]


def _gradient(dys: Any, ys: Any, band: Any, b: Any, *factors: Any, adjoint: bool, **form: Any) -> list[Any]:
    db = _solved(band, dys[0], *factors, adjoint=not adjoint, **form)
    rows, columns = (ys[0], db) if adjoint else (db, ys[0])
    diagonals = range(-form["above"], form["below"] + 1)
    return [np.stack([-(_shifted(rows, i, -2) * np.conj(columns)).sum(-1) for i in diagonals], -2), db]


def solve_banded(band: Any, b: Any, below: int, above: int) -> Any:
    n, pivots = band.shape[-1], Made(band.shape[-1:], INTEGER)
    if below == above == 1 and n > 1:
        diagonals = (Updated(x[..., None]) for x in (band[..., 2, :-1], band[..., 1, :], band[..., 0, 1:]))
        *factors, status = lapack("gttrf", n, *diagonals, Made((n, 1), band.dtype), pivots)
    else:
        roomy = np.pad(band, [*[(0, 0)] * (band.ndim - 2), (below, 0), (0, 0)])
        *factors, status = lapack("gbtrf", n, n, below, above, Updated(roomy), 2 * below + above + 1, pivots)
    refuse(status != 0, "is singular")
    return _solved(band, b, *factors, kind="gt" if len(factors) > 2 else "gb", below=below, above=above)


def solve_positive_banded(half: Any, b: Any, lower: bool) -> Any:
    width, side = half.shape[-2] - 1, 1 if lower else -1
    given = [half[..., i if lower else width - i, :] for i in range(width + 1)]  # outward from the diagonal
    mirrored = [np.conj(_shifted(given[i], -side * i, -1)) for i in range(width, 0, -1)]
    band = np.stack([*mirrored, given[0].real, *given[1:]][::side], -2)
    factor, status = lapack("pbtrf", "L", band.shape[-1], width, Updated(band[..., width:, :]), width + 1)
    refuse(status != 0, "is not positive definite")
    return _solved(band, b, factor, kind="pb", below=width, above=width)


def _eliminated(block: Any, row: Any) -> tuple[Any, Any]:
    """The block holds what is left of the next rows and columns, in its lower triangle, but for this last row."""
    block = np.concatenate([np.pad(block, [(0, 0), (0, 1)]), row[None]])
    column = np.concatenate([block[:1, 0].real, block[1:, 0]]) / np.sqrt(block[0, 0].real)
    return block[1:, 1:] - np.outer(column[1:], np.conj(column[1:])), column


def transposed(half: Any, lower: bool) -> Any:
    """The band of the conjugate transpose of a triangular matrix."""
    width = len(half) - 1
    rows = [_shifted(half[i], -i if lower else width - i, -1) for i in range(width, -1, -1)]
    return np.conj(np.stack(rows))


def cholesky(half: Any, lower: bool) -> Any:
    """A loop over the columns. Rows of the identity go before the matrix and after it."""
    width, rows = len(half) - 1, np.conj(transposed(half, True) if lower else half).T
    rows = np.where(np.arange(len(rows))[:, None] + np.arange(width + 1) >= width, rows, 0)
    rows = np.concatenate([rows, np.eye(width + 1, dtype=half.dtype)[[width] * width]])
    factor = scan(_eliminated, np.eye(width, dtype=half.dtype), rows)[1][width:].T
    refuse(~(factor[0].real > 0).all(), "is not positive definite")
    return factor if lower else transposed(factor, True)

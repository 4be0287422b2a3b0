"""Matrices that are made of vectors or of blocks."""

from typing import Any

import numpy as np
import scipy.linalg as scipy

from jitgrad.errors import error
from jitgrad.libraries.forms import expect
from jitgrad.libraries.linalg.scipy_calls import form_of
from jitgrad.trace.array import as_array


def _sliding(values: Any, width: int) -> Any:
    """`values[i + j]` at row `i` and column `j`."""
    return np.lib.stride_tricks.sliding_window_view(values, width, -1).copy()


def _joined(*pieces: Any) -> Any:
    batch = np.broadcast_shapes(*[x.shape[:-1] for x in pieces])
    return np.concatenate([np.broadcast_to(x, batch + x.shape[-1:]) for x in pieces], -1)


def _vector(x: Any) -> Any:
    return np.atleast_1d(as_array(x))


@form_of(scipy.toeplitz)
def toeplitz(c: Any, r: Any = None) -> Any:
    c, r = _vector(c), np.conj(_vector(c)) if r is None else _vector(r)
    return _sliding(_joined(r[..., :0:-1], c), r.shape[-1])[..., ::-1]


@form_of(scipy.circulant)
def circulant(c: Any) -> Any:
    return toeplitz(c, np.roll(_vector(c)[..., ::-1], 1, -1))


@form_of(scipy.hankel)
def hankel(c: Any, r: Any = None) -> Any:
    c = as_array(c).ravel()
    r = np.zeros_like(c) if r is None else as_array(r).ravel()
    return _sliding(_joined(c, r[1:]), len(r))


@form_of(scipy.companion)
def companion(a: Any) -> Any:
    a = _vector(a)
    if (n := a.shape[-1] - 1) < 1:
        raise error(ValueError, "companion needs two coefficients or more")
    expect(a[..., 0] != 0, "companion needs a first coefficient that is not zero")
    first = -a[..., None, 1:] / a[..., None, :1]
    return np.concatenate([first, np.broadcast_to(np.eye(n - 1, n, dtype=first.dtype), (*a.shape[:-1], n - 1, n))], -2)


@form_of(scipy.block_diag, is_empty_trivial=False)
def block_diag(arrs: Any) -> Any:
    blocks = [np.atleast_2d(as_array(x)) for x in arrs]
    batch, width = np.broadcast_shapes(*[x.shape[:-2] for x in blocks]), sum(x.shape[-1] for x in blocks)
    rows, start = [], 0
    for x in blocks:
        widths = [*[(0, 0)] * (len(batch) + 1), (start, width - start - x.shape[-1])]
        rows.append(np.pad(np.broadcast_to(x, batch + x.shape[-2:]), widths))
        start += x.shape[-1]
    return np.concatenate(rows, -2)


@form_of(scipy.khatri_rao)
def khatri_rao(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise error(ValueError, f"khatri_rao needs matrices with as many columns, not shapes {a.shape} and {b.shape}")
    products = a[..., :, None, :] * b[..., None, :, :]
    return products.reshape(*products.shape[:-3], -1, a.shape[-1])


@form_of(scipy.diagsvd)
def diagsvd(s: Any, M: int, N: int) -> Any:
    s = _vector(s)
    if (k := s.shape[-1]) != min(M, N):
        raise error(ValueError, f"diagsvd needs {min(M, N)} values, not {k}")
    square = np.where(np.eye(k, dtype=bool), s[..., None], 0)
    return np.pad(square, [*[(0, 0)] * (s.ndim - 1), (0, M - k), (0, N - k)])

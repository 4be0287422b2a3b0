"""Stands for `np.linalg` on arrays of long doubles or of Decimals, which LAPACK does not take."""

import decimal
import functools
import itertools

import numpy as np


def _batched(function):
    """Applies a function of matrices along the leading axes."""

    @functools.wraps(function)
    def each(*xs):
        if xs[0].ndim == 2:
            return function(*xs)
        results = [each(*row) for row in zip(*xs)]
        return tuple(map(np.stack, zip(*results))) if isinstance(results[0], tuple) else np.stack(results)

    return each


def _eliminated(a):
    """The upper triangular form of a matrix, which may be wide, and the sign of its exchanges of rows."""
    a, sign = a.copy(), 1
    for i in range(len(a) - 1):
        if pivot := np.argmax(abs(a[i:, i])):
            a[[i, i + pivot]], sign = a[[i + pivot, i]], -sign
        if a[i, i]:
            a[i + 1 :] -= np.outer(a[i + 1 :, i] / a[i, i], a[i])
    return a, sign


@_batched
def det(a):
    upper, sign = _eliminated(a)
    return sign * upper.diagonal().prod()


def slogdet(a):
    value = det(a)
    return np.sign(value), abs(value).ln() if a.dtype == object else np.log(abs(value))


@_batched
def solve(a, b):
    upper, x = np.split(_eliminated(np.concatenate([a, b], 1))[0], [len(a)], 1)
    for i in reversed(range(len(a))):
        x[i] = (x[i] - upper[i, i + 1 :] @ x[i + 1 :]) / upper[i, i]
    return x


def inv(a):
    return solve(a, np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape))


@_batched
def cholesky(a):
    factor = np.zeros_like(a)
    for i in range(len(a)):
        column = a[i:, i] - factor[i:, :i] @ factor[i, :i]
        factor[i:, i] = column / np.sqrt(column[0])
    return factor


@_batched
def eigh(a):
    """Refines the eigenvectors of float64 by Jacobi's rotations."""
    a = np.tril(a) + np.tril(a, -1).T
    number = type(a[0, 0])
    eps = np.finfo(a.dtype).eps if a.dtype != object else number(10) ** -decimal.getcontext().prec
    vectors = np.frompyfunc(number, 1, 1)(np.linalg.eigh(a.astype(float))[1]).astype(a.dtype)
    for _ in range(3):  # each doubles the digits to which they are orthogonal
        vectors = (3 * vectors - vectors @ (vectors.T @ vectors)) / 2
    a, small = vectors.T @ a @ vectors, eps * abs(a).max()
    while pairs := [(i, j) for i, j in itertools.combinations(range(len(a)), 2) if abs(a[i, j]) > small]:
        for i, j in pairs:
            gap, off = a[j, j] - a[i, i], 2 * a[i, j]
            tangent = off and off / (gap + np.sqrt(gap * gap + off * off) * (1 if gap >= 0 else -1))
            cosine = 1 / np.sqrt(1 + tangent * tangent)
            for x in (a, a.T, vectors.T):
                x[i], x[j] = cosine * (x[i] - tangent * x[j]), cosine * (x[j] + tangent * x[i])
            a[i, j] = a[j, i] = number(0)
    order = np.argsort(a.diagonal())
    return a.diagonal()[order], vectors[:, order]


def eigvalsh(a):
    return eigh(a)[0]


def norm(x, axis=None):
    return np.sqrt((x * x).sum(axis))

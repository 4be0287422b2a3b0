"""Functions of matrices. None uses eigenvectors, so ties and defective matrices are like any others."""

import math
import operator
from typing import Any

import numpy as np

from jitgrad.autodiff.control import while_loop
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.libraries.linalg.equations import schur, sylvester, triangular_sylvester
from jitgrad.libraries.linalg.matrices import (
    adjoint,
    epsilon,
    identity,
    inverse,
    is_complex,
    known,
    narrowed,
    one_norm,
    real_dtype,
    spoiled,
    widened,
    with_gradient,
)
from jitgrad.trace.functions.linalg import below_diagonal, diagonal, refuse
from jitgrad.trace.stable import constant, surrogate

# By the bytes of a real number: the degree of Taylor's polynomial, the norm up to which it is exact to rounding, and
# the exponent of a norm whose fifth power is safely in range.
_TAYLOR = {4: (12, 1.4, 16), 8: (20, 1.4, 128)}
_ROOTS, _NODES, _LARGEST_CONDITION = 5, 16, 1e40  # the quadrature is exact to rounding on the 32nd root of that


def expm(a: Any) -> Any:
    """Scaling and squaring, on Taylor's polynomial in powers of `a ** 4`.

    The norms of powers choose the scale, as Al-Mohy and Higham advise, since that of `a` may be far too cautious.
    """
    degree, reach, safe = _TAYLOR[real_dtype(a).itemsize]

    def halvings(ratio: Any) -> Any:
        return constant(np.where(np.isfinite(ratio), np.ceil(np.log2(np.maximum(ratio, 1))), 0))[..., None, None]

    early = halvings(one_norm(a) / 2.0**safe)
    first = a * np.exp2(-early)
    second = first @ first
    powers = [identity(a), first, second, second @ first, second @ second]
    fourth = one_norm(powers[4])
    late = halvings(np.maximum(fourth**0.25, one_norm(abs(powers[4]) @ abs(first)) ** 0.2) / reach)
    *powers, step = (x * np.exp2(-i * late) if i else x for i, x in enumerate(powers))
    total = step / math.factorial(degree)
    for start in range(degree - 4, -1, -4):
        total = total + sum(x / math.factorial(start + i) for i, x in reversed(list(enumerate(powers))))
        total = total @ step if start else total

    def square(state: tuple[Any, Any]) -> tuple[Any, Any]:
        left, x = state
        return left - 1, np.where(left > 0, x @ x, x) if a.ndim > 2 else x @ x

    return while_loop(lambda state: (state[0] > 0).any(), square, ((early + late).astype(np.int64), total))[1]


def _complex_schur(a: Any) -> tuple[Any, Any]:
    """A real matrix goes through its real form, so that rounding cannot move an eigenvalue across the branch cut."""
    triangle, basis = schur(a)
    if is_complex(a):
        return triangle, basis
    # Each block [[a, b], [c, a]] has the eigenvector (sqrt|b| sign(b), 1j sqrt|c|).
    below, batch = below_diagonal(a.shape[-1]), [(0, 0)] * (a.ndim - 2)
    b, c = (np.diagonal(triangle, k, -2, -1) for k in (1, -1))
    sines = np.where(c == 0, 0, np.sqrt(abs(c) / (abs(b) + abs(c))))
    cosines = np.where(c == 0, 1, np.sign(b) * np.sqrt(abs(b) / (abs(b) + abs(c))))
    middle = np.pad(cosines, [*batch, (1, 0)], constant_values=1) * np.pad(cosines, [*batch, (0, 1)], constant_values=1)
    beside = np.where(below == 1, np.pad(sines, [*batch, (1, 0)])[..., None], 0)
    turn = complex_of(np.where(below == 0, middle[..., None], 0), beside + beside.mT)
    return np.triu(adjoint(turn) @ triangle @ turn), basis @ turn


def _triangular_root(triangle: Any) -> Any:
    """Blocks along the diagonal double in size. What joins the roots of two solves Sylvester's equation."""
    batch, n = triangle.shape[:-2], operator.index(triangle.shape[-1])
    side, largest = 1 << (n - 1).bit_length(), abs(triangle).max((-2, -1), keepdims=True)
    filling = np.where(np.diag(np.arange(side) >= n), largest, 0)
    padded = np.pad(triangle, [*[(0, 0)] * len(batch), (0, side - n), (0, side - n)]) + filling
    roots = np.sqrt(diagonal(padded) + 0j)[..., None, None]
    while (size := roots.shape[-1]) < side:
        blocks = padded.reshape(*batch, side // size, size, side // size, size)
        corners = np.moveaxis(np.diagonal(blocks, 1, -4, -2)[..., ::2], -1, -3)
        first, second = roots[..., ::2, :, :], roots[..., 1::2, :, :]
        joint, moved = triangular_sylvester(first, second, corners)
        impossible = moved & (abs(joint).max((-2, -1)) > np.sqrt(largest[..., 0] / epsilon(triangle)))
        roots = np.block([[first, spoiled(joint, impossible)], [np.zeros_like(joint), second]])
    return roots[..., 0, :n, :n]


def _root_gradient(dys: Any, ys: Any, a: Any) -> list[Any]:
    return [sylvester(ys[0], ys[0], dys[0], (True, True))]


def sqrtm(a: Any, may_be_complex: bool = True) -> Any:
    """A real matrix with negative eigenvalues has a complex root, where `known` can tell that it has."""
    triangle, basis = _complex_schur(a)
    root, values = basis @ _triangular_root(triangle) @ adjoint(basis), diagonal(triangle)
    if not is_complex(a):
        negative = ((values.imag == 0) & (values.real < 0)).any(-1)
        if (is_real := not may_be_complex or known(~negative.any())) is None:
            refuse(negative, "has a negative eigenvalue: in a loop, a branch or vmap, make it complex first")
        root = root if is_real is False else root.real
    return with_gradient(_root_gradient, [root], a)[0]


def logm(a: Any) -> Any:
    """Square roots bring the matrix near to one, where `log(1 + x)` is the integral of `x / (1 + t x)` up to 1."""
    x, one = widened(a), identity(widened(a))
    norms = constant(one_norm(x)), constant(one_norm(inverse(x)))
    near = (one_norm(x - one) < 0.5)[..., None, None]
    scale = np.where(near, 1, (np.sqrt(norms[0]) / np.sqrt(norms[1]))[..., None, None])
    singular = ~(norms[0] * norms[1] < _LARGEST_CONDITION)
    root = surrogate(np.where(singular[..., None, None], one, x / scale), x / scale)
    for i in range(_ROOTS):
        root = sqrtm(root, may_be_complex=not i)
    change = np.where(near, x, root) - one
    points, weights = np.polynomial.legendre.leggauss(_NODES)
    inverses = inverse(one + (points[:, None, None] + 1) / 2 * change[..., None, :, :])
    integral = change @ (weights[:, None, None] / 2 * inverses).sum(-3)
    return narrowed(spoiled(np.where(near, integral, 2**_ROOTS * integral + np.log(scale) * one), singular), a)

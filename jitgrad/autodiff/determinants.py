"""The derivatives of a determinant.

A determinant is a polynomial, and is as smooth at a singular matrix as at any other. The usual formulas go through
the inverse, and beyond the first derivative they lose all their digits there.
"""

from typing import Any

import numpy as np

from jitgrad.autodiff.control import while_loop
from jitgrad.autodiff.rules import gradient_of
from jitgrad.graph import build
from jitgrad.trace.array import Array
from jitgrad.trace.functions import linalg
from jitgrad.trace.functions.linalg import below_diagonal, diagonal, identity_like
from jitgrad.trace.stable import constant, named


@gradient_of("lu_determinant", holomorphic=True, takes_complex=True)
def _determinant(dy: Any, y: Any, a: Any, factors: Any, order: Any, sign: Any) -> tuple[Any, ...]:
    slope = _small_cofactors(a) if a.shape[-1] <= 3 else cofactors(a, factors, order, sign)
    return dy[..., None, None] * slope, None, None, None


def _small_cofactors(a: Any) -> Any:
    """Written out, so that derivatives of every order are exact."""
    if a.shape[-1] == 3:
        return np.cross(np.roll(a, -1, -2), np.roll(a, 1, -2))
    return np.where(below_diagonal(2) == 0, a, -a)[..., ::-1, ::-1] if a.shape[-1] == 2 else np.ones_like(a)


@named
def cofactors(a: Any, factors: Any, order: Any, sign: Any) -> Any:
    """`det(a) * inv(a).T` stays accurate however near to singular `a` is, so a tiny pivot can stand in for a zero."""
    pivots = abs(diagonal(factors))[..., None]
    least = np.where(pivots == 0, np.inf, pivots).min(-2, keepdims=True)
    tiny = np.finfo(a.dtype).eps * np.minimum(least, 1)
    factors = np.where((below_diagonal(a.shape[-1]) == 0) & (factors == 0), tiny, factors)
    inverse = linalg.lu_inverse(a, factors, order)
    largest = abs(inverse).max((-2, -1))  # the determinant alone may be out of range
    scale = linalg.sign_of(factors, sign) * np.exp(linalg.log_size(factors) + np.log(largest.astype(np.float64)))
    return scale.astype(a.dtype)[..., None, None] * (inverse / largest[..., None, None]).mT


def _diagonalised(a: Any) -> tuple[Any, Any, Any, Any]:
    """`left` and `right` that make `left @ a @ right` diagonal; that diagonal; and the sign `det(left @ right)`.

    Each pivot is the largest entry that remains, so `left` and `right` are well conditioned even if `a` is not. The row
    and column operations on the first block of `[[a, 1], [1, 0]]` leave them in the blocks beside it.
    """
    side, one = a.shape[-1], identity_like(a)
    places: Any = Array(build.iota(2 * side))

    def eliminate(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        k, blocks, sign = state
        sizes = np.where(np.minimum(places[:side, None], places[:side]) >= k, abs(blocks[..., :side, :side]), -1)
        best = sizes.reshape(*a.shape[:-2], side * side).argmax(-1, keepdims=True)
        for axis, other in ((-1, best // side), (-2, best % side)):
            swap = np.where(places == k, other, np.where(places == other, k, places))
            blocks = np.take_along_axis(blocks, np.expand_dims(swap, axis), -3 - axis)
            sign = np.where(other[..., 0] == k, sign, -sign)
        for _ in ("rows", "columns"):
            row, column = blocks[..., k, :][..., None, :], blocks[..., :, k][..., None]
            pivot, below = row[..., k][..., None], ((places > k) & (places < side))[:, None]
            blocks = (blocks - np.where(below & (pivot != 0), column / pivot, 0) * row).mT
            blocks = np.where(below.T & (places[:, None] == k), 0, blocks)
        return k + 1, blocks, sign

    start = places[0], np.block([[a, one], [one, np.zeros_like(a)]]), np.ones_like(a[..., 0, 0])
    _, blocks, sign = while_loop(lambda state: state[0] < side, eliminate, start)
    return blocks[..., :side, side:], blocks[..., side:, :side], diagonal(blocks[..., :side, :side]), sign


@gradient_of("cofactors", holomorphic=True, takes_complex=True)
def _cofactors(dy: Any, y: Any, a: Any, *factorisation: Any) -> tuple[Any, ...]:
    return cofactor_change(dy, a, *_diagonalised(constant(a))), None, None, None


def _without_pairs(combine: np.ufunc, total: Any, x: Any) -> Any:
    return combine(combine(total[..., None, None], x[..., None]), x[..., None, :])


@named
def cofactor_change(direction: Any, a: Any, left: Any, right: Any, pivots: Any, sign: Any) -> Any:
    """The Hessian times a direction. At a diagonal matrix, its entries are the products of all pivots but two."""
    logs = np.log(np.where(pivots == 0, 1, abs(pivots)).astype(np.float64))
    zeros, signs = (pivots == 0).astype(np.int64), np.where(pivots == 0, 1, np.sign(pivots))
    sizes = np.exp(_without_pairs(np.subtract, logs.sum(-1), logs)).astype(a.dtype)
    vanishing = (_without_pairs(np.subtract, zeros.sum(-1), zeros) > 0) | (below_diagonal(a.shape[-1]) == 0)
    products = np.where(vanishing, 0, _without_pairs(np.multiply, sign * signs.prod(-1), np.conj(signs)) * sizes)
    turned = left @ direction @ right
    change = np.where(below_diagonal(a.shape[-1]) == 0, products @ diagonal(turned)[..., None], -products * turned.mT)
    return left.mT @ change @ right.mT


@gradient_of("cofactor_change", holomorphic=True, takes_complex=True)
def _cofactor_change(dy: Any, y: Any, direction: Any, a: Any, *diagonalised: Any) -> tuple[Any, ...]:
    """The third derivative takes the usual formula, and is NaN where that would lose half of its digits."""
    pivots = abs(diagonalised[2])
    safe = (pivots.min(-1) > pivots.max(-1) * float(np.finfo(a.dtype).eps) ** 0.25)[..., None, None]
    regular = np.where(safe, a, a - constant(a) + identity_like(a))  # through which the NaN reaches higher orders
    inverse = np.linalg.inv(regular)
    p, q = inverse @ direction, inverse @ dy
    tr_p, tr_q, tr_pq = (diagonal(x).sum(-1)[..., None, None] for x in (p, q, p @ q))
    third = ((tr_p * tr_q - tr_pq) * identity_like(a) - tr_p * q - tr_q * p + p @ q + q @ p) @ inverse
    scale = np.linalg.det(regular)[..., None, None] * np.where(safe, np.ones_like(a), np.nan)
    return cofactor_change(dy, a, *diagonalised), scale * third.mT, None, None, None, None

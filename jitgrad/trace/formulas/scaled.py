"""Arithmetic on values that are held as `factor * exp(exponent)`, and so cannot overflow.

A product adds exponents, and a sum takes out its largest, so the factor stays in range. The identity holds for any
shift, so the shift is a constant to derivatives of every order.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array
from jitgrad.trace.stable import constant


class Scaled(NamedTuple):
    factor: Any  # None stands for one
    exponent: Any  # None stands for zero


def times(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a * b


def _filled(value: float, like: Node) -> Array:
    return Array(build.constant(value, like.dtype, like.shape))


def _size(x: Scaled) -> Any:
    """About the logarithm of the magnitude."""
    if x.factor is None:
        return x.exponent
    size = np.log(np.maximum(abs(x.factor), float(np.finfo(x.factor.dtype).tiny)))
    return np.where(x.factor == 0, -np.inf, size if x.exponent is None else size + x.exponent)


def _as_shift(top: Any) -> Any:
    """An infinite shift would turn every term into NaN."""
    return constant(np.where(np.isinf(top), 0, top))


def lowered(x: Scaled, shift: Any) -> Any:
    """The exponent less the shift, which took no account of it where the factor is zero."""
    exponent = -shift if x.exponent is None else x.exponent - shift
    if x.factor is None:
        return exponent
    limit = math.log(np.finfo(exponent.dtype).max) - 1
    return np.where((x.factor == 0) & (exponent > limit), limit, exponent)


def over(x: Scaled, shift: Any) -> Any:
    """The value, divided by `exp(shift)`."""
    return times(x.factor, np.exp(lowered(x, shift)))


def hyperbolic(op: str, z: Any) -> Scaled:
    """`cosh`, `sinh` or `expm1`. Near zero their exponentials would cancel, so there they are computed as written."""
    rising = z if op == "expm1" else np.where(z < 0, -z, z)
    far = rising > 1
    if op == "expm1":
        factor = 1 - np.exp(-z)
    else:
        falling = np.exp(-2 * rising)
        factor = 0.5 + 0.5 * falling if op == "cosh" else np.sign(z) * (0.5 - 0.5 * falling)
    return Scaled(np.where(far, factor, getattr(np, op)(np.where(far, 0, z))), np.where(far, rising, 0))


def product(a: Scaled, b: Scaled) -> Scaled:
    exponents = [x for x in (a.exponent, b.exponent) if x is not None]
    return Scaled(times(a.factor, b.factor), sum(exponents[1:], exponents[0]))


def reciprocal(x: Scaled) -> Scaled:
    return Scaled(None if x.factor is None else 1 / x.factor, None if x.exponent is None else -x.exponent)


def _negative(node: Node, x: Scaled) -> Scaled:
    return Scaled(_filled(-1, node) if x.factor is None else -x.factor, x.exponent)


def _add(node: Node, a: Scaled, b: Scaled) -> Scaled:
    shift = _as_shift(np.maximum(_size(a), _size(b)))
    return Scaled(over(a, shift) + over(b, shift), shift)


def _sum(node: Node, x: Scaled) -> Scaled:
    shift = _as_shift(_size(x).max(node.attributes["axes"], keepdims=True))
    return Scaled(over(x, shift).sum(node.attributes["axes"], keepdims=True), shift)


def _prod(node: Node, x: Scaled) -> Scaled:
    """The factors are brought near one first, or else their product could overflow."""
    axes = node.attributes["axes"]
    if x.factor is None:
        return Scaled(None, x.exponent.sum(axes, keepdims=True))
    shift = _as_shift(_size(x))
    return Scaled(over(x, shift).prod(axes, keepdims=True), shift.sum(axes, keepdims=True))


def _in_range(x: Scaled, axis: int) -> tuple[Any, Any]:
    """A side of a matmul, and its shift.

    The other side may have zeros, so that a small term is all that counts. Where none overflows as written, none is
    therefore lowered out of range.
    """
    if x.exponent is None:
        return x.factor, 0
    size = _size(x)
    top, limit = size.max(axis, keepdims=True), math.log(np.finfo(size.dtype).max)
    wanted = top - top.clip(0, 0.4 * limit)
    room = np.where(size < -1.2 * limit, np.inf, size).min(axis, keepdims=True) + 0.8 * limit
    shift = _as_shift(np.where(top < limit, np.minimum(wanted, np.maximum(room, 0)), wanted))
    return over(x, shift), shift


def _matmul(node: Node, a: Scaled, b: Scaled) -> Scaled:
    (left, row), (right, column) = _in_range(a, -1), _in_range(b, -2)
    return Scaled(left @ right, row + column)


def _joined(node: Node, *parts: Scaled) -> Scaled:
    """A choice or a concatenation. A part with no exponent is zero."""
    factors: list[Any] = []
    exponents: list[Any] = []
    for (factor, exponent), x in zip(parts, node.inputs[-len(parts) :]):
        factors.append(None if exponent is None else factor)
        exponents.append(_filled(-np.inf, x) if exponent is None else np.broadcast_to(exponent, x.shape))

    def join(arrays: Sequence[Any]) -> Any:
        if node.op == "where":
            return np.where(Array(node.inputs[0]), *arrays)
        return np.concatenate(arrays, node.attributes["axis"])

    ones = [_filled(1, x.node) if factor is None else factor for factor, x in zip(factors, exponents)]
    return Scaled(join(ones) if any(x is not None for x in factors) else None, join(exponents))


# Each takes the node, and then its inputs as scaled values.
COMBINED: dict[str, Callable[..., Scaled]] = {
    "negative": _negative,
    "add": _add,
    "subtract": lambda node, a, b: _add(node, a, _negative(node, b)),
    "multiply": lambda node, a, b: product(a, b),
    "divide": lambda node, a, b: product(a, reciprocal(b)),
    "sqrt": lambda node, x: Scaled(None if x.factor is None else np.sqrt(x.factor), 0.5 * x.exponent),
    "sum": _sum,
    "prod": _prod,
    "matmul": _matmul,
    "where": _joined,
    "concatenate": _joined,
}

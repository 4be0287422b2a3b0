"""Products of vectors, matrices and tensors."""

import itertools
import math
import operator
import warnings
from typing import Any

import numpy as np

from jitgrad.errors import error, user_line
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions.creation import eye
from jitgrad.trace.functions.shapes import array, axes_of, broadcast_to, moveaxis, ravel, stack
from jitgrad.trace.functions.ufuncs import broadcast_shape, promoted
from jitgrad.trace.mutation import viewable
from jitgrad.trace.operand import FUNCTIONS, implements


def _is_widened_parameter(x: Node) -> bool:
    widened = x.op == "copy" and x.dtype == np.float64 and x.inputs[0].dtype == np.float32
    return widened and build.underlying(x.inputs[0]).op == "variable"


_warned: set[Any] = set()


def _warn_of_widening() -> None:
    line = user_line()
    if line not in _warned:
        _warned.add(line)
        message = "float32 parameters meet float64 data in this matmul, which halves its speed: cast the data"
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)


@implements(np.matmul, np.linalg.matmul)
def matmul(left: Any, right: Any) -> Array:
    a, b = map(Array, promoted(np.matmul, left, right))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise error(ValueError, f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if _is_widened_parameter(a.node) or _is_widened_parameter(b.node):
        _warn_of_widening()
    batch = broadcast_shape("matmul", a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    if a.dtype.kind not in "fc":
        return Array(build.reshape((a[..., None] * b[..., None, :, :]).sum(-2, a.dtype).node, shape))
    a, b = broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:])
    return Array(build.reshape(build.matmul(a.node, b.node), shape))


@implements(np.dot)
def dot(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return matmul(a, b)
    return tensordot(a, b, (-1, -2))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = as_array(a), as_array(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = axes_of(left, a.ndim), axes_of(right, b.ndim)
    if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
        raise error(ValueError, f"cannot sum axes {left} of shape {a.shape} with axes {right} of shape {b.shape}")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    rows, depth, columns = a.shape[: a.ndim - len(left)], math.prod(b.shape[: len(right)]), b.shape[len(right) :]
    return matmul(a.reshape(math.prod(rows), depth), b.reshape(depth, math.prod(columns))).reshape(rows + columns)


@implements(np.inner)
def inner(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Array:
    return matmul(ravel(a).conj(), ravel(b))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1, keepdims: bool = False) -> Array:
    a, b = (moveaxis(as_array(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise error(ValueError, f"vecdot cannot multiply vectors of lengths {a.shape[-1]} and {b.shape[-1]}")
    terms = a.conj() * b
    total = terms.sum(-1, terms.dtype, keepdims=keepdims)
    return moveaxis(total, -1, axis) if keepdims else total


if hasattr(np, "matvec"):  # from NumPy 2.2
    FUNCTIONS[np.matvec] = lambda x1, x2: matmul(x1, as_array(x2)[..., None])[..., 0]
    FUNCTIONS[np.vecmat] = lambda x1, x2: matmul(as_array(x1).conj()[..., None, :], x2)[..., 0, :]


@implements(np.outer, np.linalg.outer)
def outer(a: Any, b: Any) -> Array:
    return ravel(a)[:, None] * ravel(b)


@implements(np.kron)
def kron(a: Any, b: Any) -> Array:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = array(a, ndmin=rank), array(b, ndmin=rank)
    product = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return product.reshape([m * n for m, n in zip(a.shape, b.shape)])


@implements(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = moveaxis(as_array(a), axisa, 0), moveaxis(as_array(b), axisb, 0)
    if not {len(u), len(v)} <= {2, 3}:
        raise error(ValueError, f"cross takes vectors of length 3, or 2 in a plane, not {len(u)} and {len(v)}")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    p, q = ([*x, 0][:3] for x in (u, v))
    return stack([p[i - 2] * q[i - 1] - p[i - 1] * q[i - 2] for i in range(3)], axisc)


FUNCTIONS[np.linalg.cross] = lambda x1, x2, *, axis=-1: cross(x1, x2, axis=axis)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Array:
    """Brackets the chain for the fewest multiplications."""
    factors = list(map(as_array, arrays))
    last = len(factors) - 1
    if last < 1 or any(x.ndim != 2 and (x.ndim != 1 or 0 < i < last) for i, x in enumerate(factors)):
        raise error(ValueError, "multi_dot takes two or more matrices, of which the first and last may be vectors")
    sides = [math.prod(factors[0].shape[:-1]), *(len(x) for x in factors[1:]), math.prod(factors[-1].shape[1:])]
    best = {(i, i + 1): (0, i) for i in range(len(factors))}  # for each span, its cost and where to cut it
    for i, j in sorted(itertools.combinations(range(len(sides)), 2), key=lambda span: span[1] - span[0]):
        cuts = [(best[i, k][0] + best[k, j][0] + sides[i] * sides[k] * sides[j], k) for k in range(i + 1, j)]
        best[i, j] = min(cuts, default=(0, i))

    def product(i: int, j: int) -> Array:
        return factors[i] if j == i + 1 else matmul(product(i, best[i, j][1]), product(best[i, j][1], j))

    return product(0, len(factors))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Array:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise error(np.linalg.LinAlgError, f"matrix_power takes square matrices, not shape {a.shape}")
    if not operator.index(n):
        return array(broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape))
    factor: Any = np.linalg.inv(a) if n < 0 else viewable(a)
    result = factor
    for bit in bin(abs(n))[3:]:
        result = result @ result @ factor if bit == "1" else result @ result
    return result

"""Matrix products."""

import math
import warnings
from typing import Any

import numpy as np

from jitgrad.errors import error, user_line
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.array import Array, lift
from jitgrad.trace.operand import implements
from jitgrad.trace.shapes import array, broadcast_to, moveaxis, ravel
from jitgrad.trace.ufuncs import broadcast_shape, promoted


def _is_widened_parameter(x: Node) -> bool:
    if x.op != "copy" or x.dtype != np.float64 or x.inputs[0].dtype != np.float32:
        return False
    x = x.inputs[0]
    while x.op in build.VIEWS or x.op in build.MARKERS:
        x = x.inputs[0]
    return x.op == "variable"


_warned: set[Any] = set()


def _warn_of_widening() -> None:
    line = user_line()
    if line not in _warned:
        _warned.add(line)
        message = "float32 parameters meet float64 data in this matmul, which halves its speed: cast the data"
        warnings.warn_explicit(message, RuntimeWarning, line.file, line.number)


@implements(np.matmul)
def matmul(left: Any, right: Any) -> Array:
    a, b = map(Array, promoted(np.matmul, left, right))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise error(ValueError, f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if _is_widened_parameter(a.node) or _is_widened_parameter(b.node):
        _warn_of_widening()
    batch = broadcast_shape("matmul", a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    if a.dtype.kind != "f":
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
    b = moveaxis(b, -2, 0)
    product = matmul(a, b.reshape(b.shape[0], math.prod(b.shape[1:])))
    return Array(build.reshape(lift(product), a.shape[:-1] + b.shape[1:]))


@implements(np.outer)
def outer(a: Any, b: Any) -> Array:
    return ravel(a)[:, None] * ravel(b)

"""The largest or smallest elements along an axis."""

from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.nn.arguments import require_size
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import recorded
from jitgrad.trace.functions.shapes import axis_of


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Any
    indices: Any


@recorded
def topk(x: Any, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `values` and `indices` of the `k` largest elements along `axis`, or of the smallest, the most extreme first.

    NaN counts as the largest number, and of equal elements the earlier comes first. The result is always sorted.
    """
    x, k = as_array(x), require_size("k", k)
    if x.dtype.kind == "c":
        raise error(TypeError, f"topk takes real numbers, not {x.dtype}: pass .real, .imag or abs()")
    rows = np.moveaxis(x, axis_of(axis, x.ndim), -1)
    length = rows.shape[-1]
    if k > length:
        raise error(ValueError, f"topk cannot take {k} elements from axis {axis} of shape {x.shape}")
    # A negation would leave NaN last, and wrap integers. The reversed rows keep ties in order.
    order = length - 1 - np.argsort(rows[..., ::-1])[..., ::-1] if largest else np.argsort(rows)
    indices = order[..., :k]
    return TopK(np.moveaxis(np.take_along_axis(rows, indices, -1), -1, axis), np.moveaxis(indices, -1, axis))

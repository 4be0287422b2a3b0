"""The largest or smallest elements along an axis."""

from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.nn.arguments import require_size
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import recorded
from jitgrad.trace.functions.creation import positions
from jitgrad.trace.functions.shapes import axis_of

_BLOCK = 8  # elements, for which their extreme stands in a long row


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Any
    indices: Any


def _least(rows: Any) -> Any:
    """NaN only for a row that has nothing else."""
    if rows.dtype.kind != "f":
        return rows.min(-1)
    return np.where(np.isnan(rows).all(-1), np.nan, np.where(np.isnan(rows), np.inf, rows).min(-1))


def _leading(rows: Any, k: int, largest: bool) -> Any:
    """The places of the `k` most extreme elements of each row."""
    batch, length = rows.shape[:-1], rows.shape[-1]
    if k and length >= 3 * k * _BLOCK:  # they lie in the `k` blocks that have the most extreme, or after the last block
        count = length // _BLOCK
        blocks = rows[..., : count * _BLOCK].reshape(*batch, count, _BLOCK)
        chosen = np.sort(_leading(blocks.max(-1) if largest else _least(blocks), k, largest))
        within = (chosen[..., None] * _BLOCK + np.arange(_BLOCK)).reshape(*batch, k * _BLOCK)
        rest = positions(length)[count * _BLOCK :]
        places = np.concatenate([within, np.broadcast_to(rest, (*batch, *rest.shape))], -1)
        return np.take_along_axis(places, _leading(np.take_along_axis(rows, places, -1), k, largest), -1)
    # A negation would leave NaN last, and wrap integers. The reversed rows keep ties in order.
    return (length - 1 - np.argsort(rows[..., ::-1])[..., ::-1] if largest else np.argsort(rows))[..., :k]


@recorded
def topk(x: Any, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `values` and `indices` of the `k` largest elements along `axis`, or of the smallest, the most extreme first.

    NaN counts as the largest number, and of equal elements the earlier comes first. The result is always sorted.
    """
    x, k = as_array(x), require_size("k", k)
    if x.dtype.kind == "c":
        raise error(TypeError, f"topk takes real numbers, not {x.dtype}: pass .real, .imag or abs()")
    rows = np.moveaxis(x, axis_of(axis, x.ndim), -1)
    if k > rows.shape[-1]:
        raise error(ValueError, f"topk cannot take {k} elements from axis {axis} of shape {x.shape}")
    indices = _leading(rows, k, largest)
    return TopK(np.moveaxis(np.take_along_axis(rows, indices, -1), -1, axis), np.moveaxis(indices, -1, axis))

"""The routines of signal processing, on traced arrays."""

from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.scope import current


def _correlation(x: Any, weights: Any, rank: int) -> Array:
    dtype, first = np.result_type(x.dtype, weights.dtype), x.ndim - rank
    wide = dtype if dtype.kind == "f" else build.INDEX
    shape = (*x.shape[:first], *(n - taps + 1 for n, taps in zip(x.shape[first:], weights.shape[first:])))
    if 0 in shape:
        return Array(build.constant(0, dtype, shape))
    node = build.routine("correlate", [lift(x, wide), lift(weights, wide)], [(shape, wide)], rank=rank)
    return Array(build.cast(build.items(node)[0], dtype))


def correlation(x: Any, weights: Any, rank: int | None = None) -> Any:
    """The product of the weights with each whole window of `x`, on so many of their last axes or on all."""
    x, weights = as_array(x), as_array(weights)
    if weights.dtype.kind == "c":
        return correlation(x, weights.real, rank) + 1j * correlation(x, weights.imag, rank)
    return by_parts(lambda part: current().trace.call(_correlation, (part, weights, rank or x.ndim), {}), x)


def _recurrence(weights: Any, x: Any) -> Array:
    spread = build.broadcast(lift(weights, x.dtype), (*x.shape[:-1], weights.shape[-1]))
    return Array(build.items(build.routine("recurrence", [spread, lift(x)], [(x.shape, x.dtype)]))[0])


def recurrence(weights: Any, x: Any) -> Any:
    """Along rows, each result is `x` less the real weights times the results before it, the latest first."""
    if not weights.size or not x.size:
        return x
    return by_parts(lambda part: current().trace.call(_recurrence, (weights, part), {}), x)

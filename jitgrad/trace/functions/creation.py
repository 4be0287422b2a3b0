"""NumPy's functions that make arrays. jitgrad's own code reaches most of them through `like=`."""

from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.symbolic import has_symbols, index, maximum
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions.shapes import (
    array,
    broadcast_arrays,
    broadcast_to,
    concatenate,
    integers,
    moveaxis,
    new_array,
    ravel,
)
from jitgrad.trace.functions.ufuncs import common_dtype
from jitgrad.trace.mutation import laid_out
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Array:
    if any(length < 0 for length in integers(shape)):
        raise error(ValueError, f"shape {shape} has a negative length")
    return new_array(broadcast_to(array(fill_value, dtype), shape))


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Array:
    return laid_out(full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype), order)


def _filled(value: int, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> Array:
    return full(shape, value, np.float64 if dtype is None else dtype)


def _filled_like(
    value: int, a: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Array:
    return full_like(a, value, dtype, order, shape=shape)


FUNCTIONS[np.zeros] = FUNCTIONS[np.empty] = partial(_filled, 0)
FUNCTIONS[np.zeros_like] = FUNCTIONS[np.empty_like] = partial(_filled_like, 0)
FUNCTIONS[np.ones], FUNCTIONS[np.ones_like] = partial(_filled, 1), partial(_filled_like, 1)


def positions(length: int) -> Array:
    """`np.arange(length)`, which takes no memory."""
    return Array(build.iota(maximum(index(length), 0)))


@implements(np.arange)
def arange(*bounds: Any, dtype: Any = None) -> Array:
    if len(bounds) == 1 and bounds[0].__class__ is int:
        return array(positions(bounds[0]), dtype)
    if has_symbols(bounds) and all(x.__class__ is int for x in bounds):
        start, stop, step = (*bounds, 1)[:3]
        return array(start + positions(-((start - stop) // step)) * step, dtype)
    return array(np.arange(*bounds, dtype=dtype))


def offsets(rows: int, columns: int | None) -> Array:
    """For each element of a matrix, the number of its diagonal."""
    return positions(rows if columns is None else columns) - positions(rows)[:, None]


@implements(np.eye)
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float, order: str = "C", *, device: Any = None) -> Array:
    return array(offsets(N, M) == k, dtype or float)


@implements(np.identity)
def identity(n: int, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@implements(np.tri)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Array:
    return array(offsets(N, M) <= k, dtype or float)


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if index(num) < 0:
        raise error(ValueError, f"the number of samples, {num}, is negative")
    working = common_dtype(start, stop, 1.0)
    first, last = broadcast_arrays(array(start, working), array(stop, working))
    intervals = num - bool(endpoint)
    step = (last - first) / intervals if intervals > 0 else last * np.nan
    counts = array(positions(num), working).reshape(num, *[1] * first.ndim)
    samples = counts * (step if intervals > 0 else 0) + first
    if endpoint and num > 1:
        samples = np.where(counts == intervals, last, samples)
    if dtype is not None and np.dtype(dtype).kind in "iu":
        samples = np.floor(samples)
    samples = array(moveaxis(samples, 0, axis), dtype)
    return (samples, step) if retstep else samples


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10.0, dtype: Any = None
) -> Array:
    if not is_weak(base) and np.ndim(base):
        raise error(ValueError, "logspace takes one base: write base ** np.linspace(start, stop, num)")
    return array(base ** linspace(start, stop, num, endpoint), dtype)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise error(ValueError, f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [x.reshape([x.size if i == axis else 1 for i in range(len(xi))]) for x, axis in zip(map(ravel, xi), axes)]
    grids = lines if sparse else broadcast_arrays(*lines)
    return tuple(map(array, grids) if copy else grids)


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Array:
    x = as_array(x)
    if x.ndim != 1:
        raise error(ValueError, f"vander takes a vector, not shape {x.shape}")
    count = len(x) if N is None else N
    powers = [full((x.size, 1), 1, np.promote_types(x.dtype, int))]
    while len(powers) < count:
        powers.append(powers[-1] * x[:, None])
    return array(concatenate(powers if increasing else powers[::-1], 1)[:, :count])

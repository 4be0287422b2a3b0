"""The arithmetic on stored values: products by terms, with their gradients, and moves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.graph import build
from jitgrad.graph.primitive import Risk
from jitgrad.graph.primitives.sparse import Terms
from jitgrad.graph.sizes import Shape
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.complex import by_parts


def routine(name: str, first: Any, x: Any, shape: Shape, **options: Any) -> Any:
    """The one result of a routine on two arrays of the same dtype."""
    if not (first.size and x.size and math.prod(shape)):
        return Array(build.constant(0, x.dtype, shape))
    return Array(build.items(build.routine(name, [lift(first), lift(x)], [(shape, x.dtype)], **options))[0])


def product(values: Any, x: Any, terms: Terms) -> Any:
    """The sum of the terms, for each column of `x`."""
    if values.dtype.kind == "c":
        return product(values.real, x, terms) + 1j * product(values.imag, x, terms)
    if x.dtype.kind == "c":
        return by_parts(lambda part: product(values, part, terms), x)
    dtype = np.result_type(values.dtype, x.dtype)
    values, x = (Array(lift(y, dtype if dtype.kind == "f" else build.INDEX)) for y in (values, x))
    shape = (*x.shape[:-2], terms.shape[0], x.shape[-1])
    return routine("sparse_product", values, x, shape, terms=terms).astype(dtype)


def sampled(y: Any, x: Any, terms: Terms) -> Any:
    """The gradient of the values, for that of the product."""
    return routine("sampled_product", y, x, (*x.shape[:-2], terms.count), terms=terms)


@gradient_of("sparse_product")
def _sparse_product(dys: Any, ys: Any, values: Any, x: Any, wanted: Sequence[Risk], terms: Terms) -> tuple[Any, Any]:
    return sampled(dys[0], x, terms) if wanted[0] else None, product(values, dys[0], terms.T) if wanted[1] else None


@gradient_of("sampled_product")
def _sampled_product(dys: Any, ys: Any, y: Any, x: Any, wanted: Sequence[Risk], terms: Terms) -> tuple[Any, Any]:
    return product(dys[0], x, terms) if wanted[0] else None, product(dys[0], y, terms.T) if wanted[1] else None


def totals(values: Any, terms: Terms) -> Any:
    """The sums of the values that `patterns.gathering` has described."""
    return product(values.ravel(), Array(build.constant(1, build.BOOL, (1, 1))), terms).ravel()


def taken(values: Any, places: np.ndarray) -> Any:
    """A new array of the values at these flat places, which are in range, or are -1 for a zero."""
    index: Any = places.astype(np.int32 if values.size < 2**31 else np.int64)  # half as much to read
    if np.array_equal(index.ravel(), np.arange(values.size)):
        return values.reshape(index.shape).copy()
    index.flags.writeable = False

    def take(part: Any) -> Any:
        if not (part.size and index.size):
            return Array(build.constant(0, part.dtype, index.shape))
        picked = Array(build.gather(lift(part.ravel()), lift(index.ravel(), build.INDEX), 0))
        picked = picked.reshape(index.shape)
        return np.where(index >= 0, picked, part.dtype.type(0)) if index.min() < 0 else picked

    return by_parts(take, as_array(values))

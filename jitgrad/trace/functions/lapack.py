"""Calls LAPACK on traced stacks of matrices, real or complex, with the arguments in LAPACK's own order."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.lapack import INTEGER, Argument, Call, Given, Scratch, Workspace
from jitgrad.graph.primitive import Output
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.complex import from_interleaved, interleaved


class Overwritten(NamedTuple):
    """An input that the function destroys."""

    array: Any


class Updated(NamedTuple):
    """An input that the function turns into a result."""

    array: Any


class Made(NamedTuple):
    """A result, as it is for one matrix."""

    shape: tuple[int, ...]
    dtype: np.dtype


def scratch(length: int = 1, dtype: np.dtype = INTEGER) -> Scratch:
    return Scratch(operator.index(length) * dtype.itemsize)


def _stored(shape: Sequence[int], dtype: np.dtype) -> Output:
    """LAPACK orders by columns, and keeps the two parts of a complex number side by side."""
    lengths = tuple(map(operator.index, shape[::-1]))
    return ((*lengths, 2), build.real_dtype(dtype)) if dtype.kind == "c" else (lengths, dtype)


def lapack(name: str, *arguments: Any, any_signs: bool = False) -> list[Any]:
    """The results of a function, with no gradient, and then its `info`, which is left out of the arguments.

    The first array is a stack of matrices. It gives the precision, and the batch axes that all arrays have.
    """
    arrays = [x.array if isinstance(x, Overwritten | Updated) else x for x in arguments]
    arrays = [x for x in arrays if isinstance(x, Array)]
    batch, inputs = arrays[0].shape[:-2], iter(range(len(arrays)))
    places: list[Argument] = []
    results: list[Made] = []
    for x in (*arguments, Made((), INTEGER)):
        if isinstance(x, Array):
            places.append(Given(next(inputs)))
        elif isinstance(x, Overwritten):
            nbytes = math.prod(x.array.shape[len(batch) :]) * x.array.dtype.itemsize
            places.append(Scratch(operator.index(nbytes), next(inputs)))
        elif isinstance(x, Updated | Made):
            places.append(Given(len(arrays) + len(results), next(inputs) if isinstance(x, Updated) else None))
            results.append(x if isinstance(x, Made) else Made(x.array.shape[len(batch) :], x.array.dtype))
        else:
            places.append(x if isinstance(x, str | float | Scratch | Workspace) else operator.index(x))
    stored = tuple(_stored(x.shape[len(batch) :], x.dtype) for x in arrays), tuple(_stored(*x) for x in results)
    call = Call(name, arrays[0].dtype, tuple(places), *stored, any_signs)

    def transposed(x: Any) -> Any:
        return x.mT if x.ndim == len(batch) + 2 else x

    nodes = [lift(interleaved(x) if x.dtype.kind == "c" else x) for x in map(transposed, arrays)]
    node = build.routine("lapack", nodes, [(batch + shape, dtype) for shape, dtype in call.outputs], call=call)
    found = zip(map(Array, build.items(node)), results)
    return [transposed(from_interleaved(x) if made.dtype.kind == "c" else x) for x, made in found]


def row_order(pivots: Any, count: int) -> Any:
    """The order of so many rows after each has been swapped with its pivot. Both count from zero."""
    rows = np.broadcast_to(Array(build.iota(count)).astype(np.float64)[:, None], (*pivots.shape[:-1], count, 1))
    swaps = (pivots.clip(0, count - 1) + 1).astype(INTEGER)  # some builds give any pivot for a column of NaN
    return lapack("laswp", 1, Updated(rows), count, 1, pivots.shape[-1], swaps, 1)[0][..., 0].astype(np.int64)

"""The two routines behind every product with a sparse matrix. Each one's gradient is written in both.

Where a matrix has its entries is fixed by the trace, so that is an attribute, and only the stored values are an input.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched
from jitgrad.graph.primitives.routines import Routine
from jitgrad.graph.primitives.updates import with_batch_merged
from jitgrad.graph.sizes import Shape, Size

_CHUNK = 1 << 16  # the elements of NumPy's temporaries


class Groups(NamedTuple):
    """Terms in the order of one of their indices. Those from `starts[i]` to `starts[i + 1]` have the value `i`."""

    starts: np.ndarray
    first: np.ndarray
    second: np.ndarray


class Terms:
    """The sum `y[rows[k]] += values[places[k]] * x[columns[k]]` over k, with `count` values. Any index may repeat."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, places: np.ndarray, shape: Shape, count: int) -> None:
        self.shape, self.count = shape, count
        dtype: Any = np.int32 if max(*shape, count, len(rows)) < 2**31 else np.int64
        for index, length in zip((rows, columns, places), (*shape, count)):
            if index.shape != rows.shape or (index.size and not 0 <= index.min() <= index.max() < length):
                raise ValueError(f"a sparse matrix of shape {shape} has an index out of range")
        # Kernels trust these, so they are copies that nothing else can reach.
        self.rows, self.columns, self.places = (x.astype(dtype) for x in (rows, columns, places))

    def __str__(self) -> str:
        return f"<{len(self.rows):,} in {self.shape[0]:,} x {self.shape[1]:,}>"

    @functools.cached_property
    def T(self) -> "Terms":
        transposed = Terms(self.columns, self.rows, self.places, self.shape[::-1], self.count)
        vars(transposed)["T"] = self
        return transposed

    @functools.cached_property
    def by_rows(self) -> Groups:
        return _grouped(self.rows, self.shape[0], self.places, self.columns)

    @functools.cached_property
    def by_places(self) -> Groups:
        return _grouped(self.places, self.count, self.rows, self.columns)

    @functools.cached_property
    def is_in_order(self) -> bool:
        """Whether the values lie row by row, as those of a CSR matrix do."""
        return np.array_equal(self.by_rows.first, np.arange(self.count))


def _grouped(keys: np.ndarray, count: int, first: np.ndarray, second: np.ndarray) -> Groups:
    order = slice(None) if (keys[:-1] <= keys[1:]).all() else np.argsort(keys, stable=True)
    starts = np.cumulative_sum(np.bincount(keys, minlength=count), dtype=keys.dtype, include_initial=True)
    return Groups(starts, first[order], second[order])


def _sparse_product(values: np.ndarray, x: np.ndarray, terms: Terms) -> list[np.ndarray]:
    """The sum of the terms, for a vector of values and each column of the matrix `x`: floats, or int64."""
    from scipy.sparse import csr_array

    starts, places, columns = terms.by_rows
    dtype = np.float64 if x.dtype == np.float32 and x.shape[-1] == 1 else x.dtype  # as in any long sum
    y = np.empty((*x.shape[:-2], terms.shape[0], x.shape[-1]), x.dtype)
    for i in np.ndindex(x.shape[:-2]):
        ordered = np.asarray(values[i] if terms.is_in_order else values[i][places], dtype)
        y[i] = csr_array((ordered, columns, starts), terms.shape) @ x[i]
    return [y]


def _sampled_product(y: np.ndarray, x: np.ndarray, terms: Terms) -> list[np.ndarray]:
    """For each value, the sum of `y[row] @ x[column]` over its terms: `y @ x.T`, only where a matrix has entries."""
    values, dots = np.empty((*x.shape[:-2], terms.count), x.dtype), np.empty(len(terms.rows))
    step = max(1, _CHUNK // x.shape[-1])
    for i in np.ndindex(x.shape[:-2]):
        for start in range(0, len(dots), step):
            part = slice(start, start + step)
            dots[part] = np.einsum("ij,ij->i", y[i][terms.rows[part]], x[i][terms.columns[part]])
        values[i] = np.bincount(terms.places, dots, terms.count)
    return [values]


def _flops(first: Shape, x: Shape, terms: Terms) -> float:
    return 2 * len(terms.rows) * math.prod(x[:-2]) * x[-1]


class Sparse(Routine):
    def cost(self, node: Node) -> float:
        return _flops((), node.inputs[1].shape, node.attributes["terms"])


class ByColumns(Sparse):
    """It takes a matrix's values, and a dense matrix whose columns it treats separately."""

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Sequence[Batched]:
        """Examples that share the sparse matrix become further columns."""
        values, x = inputs
        if values.varies or not size:
            return super().batch(node, size, inputs)
        ((shape, dtype),) = node.attributes["outputs"]

        def applied(wide: Node) -> Node:
            attributes = {**node.attributes, "outputs": (((*shape[:-1], wide.shape[-1]), dtype),)}
            return build.items(build.apply(self.name, values.node, wide, **attributes))[0]

        return [Batched(with_batch_merged(x.node, len(shape) - 1, applied))]


ByColumns("sparse_product", function=_sparse_product, flops=_flops)
Sparse("sampled_product", function=_sampled_product, flops=_flops)

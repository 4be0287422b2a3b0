"""Where a sparse matrix has its entries. That is never traced, so SciPy itself works it out.

SciPy is given a matrix whose stored values are numbered from 1. The numbers in its result then say where each value
has gone, and a 0 stands for a zero that it has filled in.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from jitgrad.errors import TraceError, error
from jitgrad.graph.primitives.sparse import Terms
from jitgrad.graph.sizes import Shape

FORMATS = ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
KINDS = tuple(getattr(sparse, f"{name}_{sort}") for name in FORMATS for sort in ("array", "matrix"))
LISTED = ("lil", "dok")  # these have no array of values, and are held as COO

remembered = functools.lru_cache(maxsize=16)  # eager code asks the same on every call


def kind_like(kind: type, name: str) -> type:
    """The class of a format: an array's or a matrix's, as `kind` is."""
    if name not in FORMATS:
        raise error(ValueError, f"{name!r} is not a sparse format")
    return getattr(sparse, name + kind.__name__[3:])


def _with_arrays(matrix: Any) -> Any:
    return matrix.tocoo() if matrix.format in LISTED else matrix


def _index_of(matrix: Any) -> tuple[np.ndarray, ...]:
    if matrix.format in ("coo", "dia"):
        return tuple(matrix.coords) if matrix.format == "coo" else (matrix.offsets,)
    return matrix.indices, matrix.indptr


def _frozen(matrix: Any) -> tuple[Any, ...]:
    return matrix.shape, matrix.data.shape, tuple([(x.dtype, x.tobytes()) for x in _index_of(matrix)])


@dataclass(frozen=True, repr=False)
class Pattern:
    """All of a SciPy matrix but its stored values. Equal patterns share a trace."""

    kind: type
    shape: Shape
    data_shape: Shape
    index: tuple[tuple[np.dtype, bytes], ...]

    def __repr__(self) -> str:
        return f"{self.kind.__name__} of shape {self.shape}, with {self.count:,} stored values"

    @property
    def format(self) -> str:
        return self.kind.__name__[:3]

    @property
    def count(self) -> int:
        return math.prod(self.data_shape)

    @property
    def plane(self) -> Shape:
        """The shape, with a vector taken as one row."""
        return (1, *self.shape)[-2:]

    def _holding(self, data: np.ndarray) -> Any:
        index = [np.frombuffer(contents, dtype).copy() for dtype, contents in self.index]
        if self.format in ("coo", *LISTED):
            return kind_like(self.kind, "coo")((data, tuple(index)), self.shape)
        return self.kind((data, *index), self.shape)

    def plain(self, data: np.ndarray) -> Any:
        """A new matrix of SciPy's, around these values."""
        return self._holding(data).asformat(self.format)

    def numbered(self, first: int = 1) -> Any:
        """A new matrix whose values count up."""
        return self.plain(np.arange(first, first + self.count, dtype=float).reshape(self.data_shape))

    def values_of(self, matrix: Any) -> Any:
        """The stored values of a plain matrix that has this pattern, or else None."""
        matrix = _with_arrays(matrix)
        return matrix.data if _frozen(matrix) == (self.shape, self.data_shape, self.index) else None

    @functools.cached_property
    def terms(self) -> Terms:
        entries = self.numbered().tocoo()
        *rows, columns = entries.coords
        return Terms(rows[0] if rows else np.zeros_like(columns), columns, entries.data - 1, self.plane, self.count)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """The position of each term in the flattened matrix."""
        return self.terms.rows.astype(np.int64) * self.shape[-1] + self.terms.columns

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """That of the value at each flat position."""
        return dict(zip(self.keys.tolist(), self.terms.places.tolist()))

    @functools.cached_property
    def has_duplicates(self) -> bool:
        return not np.diff(np.sort(self.keys)).all()


@remembered
def _shared(pattern: Pattern) -> Pattern:
    """The first of equal patterns, which has worked out the most. SciPy's own kernels would trust its indices."""
    if len(pattern.shape) > 2:
        raise error(TraceError, "a sparse array with more than two axes is not supported: reshape it first")
    try:
        if hasattr(matrix := pattern._holding(np.zeros(pattern.data_shape, bool)), "check_format"):
            matrix.check_format(full_check=True)
    except ValueError as failure:
        raise error(ValueError, f"this {pattern.kind.__name__} is corrupt: {failure}") from None
    return pattern


def split(matrix: Any) -> tuple[Pattern, Any]:
    """The pattern and the stored values of one of SciPy's matrices."""
    stored = _with_arrays(matrix)
    return _shared(Pattern(type(matrix), *_frozen(stored))), stored.data


def relabelled(pattern: Pattern, kind: type) -> Pattern:
    """The same for an array as for a matrix."""
    return _shared(replace(pattern, kind=kind))


def laid_out(kind: type, shape: Shape, keys: np.ndarray) -> tuple[Pattern, np.ndarray]:
    """The pattern with an entry at each of these flat positions, which may repeat, and the place of each."""
    unique, inverse = np.unique(keys, return_inverse=True)
    dtype = np.int32 if max(*shape, len(unique)) < 2**31 else np.int64
    coordinates = tuple([x.astype(dtype) for x in np.unravel_index(unique, shape)])
    entries = kind_like(kind, "coo")((np.arange(1.0, len(unique) + 1), coordinates), shape)
    pattern, numbers = split(entries.asformat(kind.__name__[:3]))
    places = np.empty(len(unique) + 1, np.int64)
    places[numbers.ravel().astype(np.int64)] = np.arange(numbers.size)
    return pattern, places[1:][inverse]


def gathering(targets: np.ndarray, length: int, places: np.ndarray, count: int) -> Terms:
    """The terms that add each value in `places` to its target, when they are multiplied by a single 1."""
    return Terms(targets, np.zeros_like(targets), places, (length, 1), count)


@remembered
def summed(kind: type, *patterns: Pattern) -> tuple[Pattern, Terms]:
    """The pattern of a sum of matrices, and the terms that make its values from all of theirs."""
    starts = np.cumsum([0, *(x.count for x in patterns)])
    places = np.concatenate([x.terms.places + start for x, start in zip(patterns, starts)])
    pattern, targets = laid_out(kind, patterns[0].shape, np.concatenate([x.keys for x in patterns]))
    return pattern, gathering(targets, pattern.count, places, int(starts[-1]))


def _matches(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of positions at which the two arrays are equal."""
    order = np.argsort(right, stable=True)
    first, last = np.searchsorted(right[order], left), np.searchsorted(right[order], left, "right")
    i = np.repeat(np.arange(len(left)), last - first)
    return i, order[np.arange(len(i)) + (last - np.cumsum(last - first))[i]]


Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]  # a term of each side, and the flat position of their product


def by_inner_index(a: Pattern, b: Pattern) -> Pairs:
    right = b.terms if len(b.shape) == 2 else b.terms.T
    i, j = _matches(a.terms.columns, right.rows)
    return i, j, a.terms.rows[i].astype(np.int64) * right.shape[1] + right.columns[j]


def by_position(a: Pattern, b: Pattern) -> Pairs:
    i, j = _matches(a.keys, b.keys)
    return i, j, a.keys[i]


def by_blocks(a: Pattern, b: Pattern) -> Pairs:
    i, j = np.indices((len(a.keys), len(b.keys))).reshape(2, -1)
    rows = a.terms.rows[i].astype(np.int64) * b.plane[0] + b.terms.rows[j]
    return i, j, (rows * a.plane[1] + a.terms.columns[i]) * b.plane[1] + b.terms.columns[j]


@remembered
def multiplied(
    pair: Callable[[Pattern, Pattern], Pairs], kind: type, shape: Shape, a: Pattern, b: Pattern
) -> tuple[Pattern, Terms]:
    """The pattern of a product of matrices, and the terms that make its values from those of `a` and of `b`."""
    i, j, keys = pair(a, b)
    pattern, targets = laid_out(kind, shape, keys)
    return pattern, Terms(targets, b.terms.places[j], a.terms.places[i], (pattern.count, b.count), a.count)

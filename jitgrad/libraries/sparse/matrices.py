"""The traced sparse matrix, and its arithmetic. It does as SciPy's class does, or raises."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from jitgrad.errors import TraceError, error
from jitgrad.follow import reads, shadows
from jitgrad.follow.calls import holds_traced
from jitgrad.follow.outside import outside
from jitgrad.graph import build
from jitgrad.graph.sizes import Shape
from jitgrad.interop.matrices import Matrix
from jitgrad.libraries.sparse import patterns
from jitgrad.libraries.sparse.patterns import KINDS, LISTED, kind_like, remembered, split
from jitgrad.libraries.sparse.products import product, taken, totals
from jitgrad.libraries.sparse.storage import Stored, dense, is_scalar
from jitgrad.trace.array import Array, lift
from jitgrad.trace.journal import Attribute
from jitgrad.trace.operand import is_weak
from jitgrad.trace.scope import active

PROMOTED = "_traced"  # under this name, a plain matrix that was assigned traced values holds what stands for it

# The methods that need no trace, and those that change the matrix.
_UNWRAPPED = {"__init__", "__repr__", "__getattr__", "__setattr__", "__setitem__", "__copy__", "__deepcopy__"}
_UNWRAPPED |= {"__imul__", "__itruediv__", "setdiag", "sum_duplicates", "sort_indices", "eliminate_zeros"}


def is_traced(x: Any) -> bool:
    """Whether a matrix, an array or a list of such has a traced value in it."""
    if isinstance(x, list | tuple):
        return any(map(is_traced, x))
    if type(x) in KINDS:
        return PROMOTED in vars(x) or (x.format not in LISTED and holds_traced(x.data))
    return isinstance(x, Traced) or holds_traced(x)


def read_pattern(matrix: Any) -> None:
    """Guards all of an outside matrix but its stored values, which a program reads in place."""
    if (found := outside()) and found.has(matrix):
        found.field(matrix, "__class__", type(matrix))
        if matrix.format in LISTED:
            return reads.walk(matrix)
        parts = {name: found.read(Attribute(matrix, name)) for name in list(vars(matrix))}
        reads.walk([x for name, x in parts.items() if name != "data"])


def traced(matrix: Any) -> "Traced":
    """Any sparse matrix as a traced one. A dense array gives its entries to a COO array."""
    if isinstance(matrix, Traced):
        return matrix
    if not sparse.issparse(matrix):
        if not holds_traced(matrix):
            return traced(sparse.coo_array(matrix))
        values = dense(matrix)
        numbers = np.arange(1.0, values.size + 1).reshape(values.shape)
        return Traced(split(sparse.coo_array(numbers))[0], values.flatten(), is_loose=True)
    if type(matrix) not in KINDS:
        raise error(TraceError, f"{type(matrix).__name__} may differ from SciPy's own classes: convert it to one")
    if PROMOTED in vars(matrix):
        return vars(matrix)[PROMOTED]
    if holds_traced([vars(matrix).get(name) for name in ("indices", "indptr", "coords", "offsets")]):
        raise error(TraceError, "the indices of this sparse matrix were changed in place: build a new one")
    read_pattern(matrix)
    pattern, data = split(matrix)
    data = shadows.present(data)
    return Traced(pattern, data if isinstance(data, Array) else Array(lift(data), shared=True))


@remembered
def _outcome(operate: Callable[..., Any], *operands: tuple[type, Shape]) -> tuple[type, Shape]:
    """The class and shape of a result, as SciPy gives them for matrices of one entry. They must fit."""
    examples = [patterns.laid_out(kind, shape, np.arange(min(1, *shape)))[0].numbered() for kind, shape in operands]
    try:
        result = operate(*examples)
    except ValueError as failure:
        shapes = " and ".join(str(shape) for _, shape in operands)
        raise error(ValueError, f"sparse matrices of shapes {shapes} do not fit: {failure}") from None
    return type(result), result.shape


def paired(pair: Any, kind: type, shape: Shape, a: "Traced", b: "Traced") -> "Traced":
    """The matrix of the sums of products of those entries that `pair` picks."""
    pattern, terms = patterns.multiplied(pair, kind, shape, a._pattern, b._pattern)
    values = product(a._values.ravel(), b._values.reshape(-1, 1), terms)
    return Traced(pattern, values.reshape(pattern.data_shape), pair is not patterns.by_blocks or a._loose or b._loose)


def _multiply(a: Any, b: Any) -> Any:
    return a.multiply(b)


class Traced(Stored):
    """Stands for one of SciPy's sparse matrices or arrays."""

    __array_priority__ = 10.1  # NumPy's operators then defer to these
    __hash__ = object.__hash__

    def trace(self, offset: int = 0) -> Any:
        return self.diagonal(offset).sum()

    def sum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        if out is not None:
            self._refuse("out=")
        terms, wide = self._pattern.terms, np.zeros(0, self.dtype).sum(dtype=dtype).dtype
        if axis is not None:
            axis = np.lib.array_utils.normalize_axis_index(axis, self.ndim)
        if axis is None or self.ndim == 1:
            return taken(self._values, terms.places).sum(dtype=wide)
        ones = Array(build.constant(1, build.BOOL, (self.shape[axis], 1)))
        sums = product(self._values.ravel().astype(wide), ones, terms if axis else terms.T)
        return self._dense(sums.reshape(((-1, 1) if axis else (1, -1)) if self._is_matrix else -1))

    def mean(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        mean = self.sum(axis, None, out) / (math.prod(self.shape) if axis is None else self.shape[axis])
        return mean if dtype is None else mean.astype(dtype)

    def __neg__(self) -> "Traced":
        return self._with(-self._values)

    def __abs__(self) -> "Traced":
        return self._mapped(np.abs)

    def conjugate(self, copy: bool = True) -> "Traced":
        return self._with(np.conjugate(self._values)) if copy or self.dtype.kind == "c" else self

    conj = conjugate

    def power(self, n: Any, dtype: Any = None) -> "Traced":
        if np.ndim(n) or n == 0:
            self._refuse("a power that is zero, or is an array,")
        if n.real < 0:
            self._require_tight("power()")
        return self._mapped(lambda values: values.astype(dtype or values.dtype) ** n)

    def _factor(self, scalar: Any) -> Any:
        """A Python number takes the dtype of the values, as it does in SciPy."""
        return scalar if is_weak(scalar) else dense(scalar)

    def _outcome(self, operate: Callable[..., Any], other: "Traced") -> tuple[type, Shape]:
        return _outcome(operate, (self._kind, self.shape), (other._kind, other.shape))

    def _plus(self, other: "Traced", spelled: Callable[[Any, Any], Any]) -> "Traced":
        pattern, terms = patterns.summed(self._outcome(spelled, other)[0], self._pattern, other._pattern)
        values = totals(np.concatenate([self._values.ravel(), other._values.ravel()]), terms)
        return Traced(pattern, values.reshape(pattern.data_shape), is_loose=True)

    def __add__(self, other: Any) -> Any:
        if sparse.issparse(other):
            return self._plus(traced(other), operator.add)
        if is_scalar(other):
            if holds_traced(other) or other != 0:
                raise error(NotImplementedError, "adding a nonzero scalar to a sparse array is not supported")
            return self.copy()
        return self._dense(self.toarray() + np.broadcast_to(dense(other), self.shape))

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if sparse.issparse(other):
            return self._plus(-traced(other), operator.sub)
        return self + -(other if is_scalar(other) else dense(other))

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _stretched(self, shape: Shape) -> "Traced":
        """Broadcast to a shape."""
        if self.shape == shape:
            return self
        counts = [length if own == 1 else 1 for own, length in zip(self._pattern.plane, (1, *shape)[-2:])]
        ones = traced(np.ones(counts, bool))
        return paired(patterns.by_blocks, kind_like(self._kind, "csr"), shape, self, ones)

    def multiply(self, other: Any) -> Any:
        if is_scalar(other):
            return self._with(self._values * self._factor(other))
        if sparse.issparse(other):
            kind, shape = self._outcome(_multiply, other := traced(other))
            return paired(patterns.by_position, kind, shape, self._stretched(shape), other._stretched(shape))
        other = dense(other)
        shape = np.broadcast_shapes(self.shape, other.shape)
        if other.size == 1 and shape == self.shape:
            return self.multiply(other.reshape(()))
        entries = self._stretched(shape)._converted("coo")
        # Some versions of SciPy keep diagonals as they are.
        name = self._pattern.numbered().multiply(np.ones(other.shape)).format if self.format == "dia" else "coo"
        terms, other = entries._pattern.terms, other.reshape((1, *other.shape)[-2:])
        places = np.ravel_multi_index((terms.rows, terms.columns), other.shape, mode="clip")
        factors = taken(other, places)
        if entries._loose:  # SciPy has no entry for a zero, so an infinite factor makes no NaN of it
            factors = np.where((entries._values == 0) & ~np.isfinite(factors), 0, factors)
        return entries._with(entries._values * factors)._converted(name)

    def __mul__(self, other: Any) -> Any:
        return self.dot(other) if self._is_matrix else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__rmatmul__(other) if self._is_matrix and not is_scalar(other) else self.multiply(other)

    def __truediv__(self, other: Any) -> Any:
        if sparse.issparse(other):
            return self._dense(self.toarray() / traced(other).toarray())
        if is_scalar(other):
            return self._with(self._values / self._factor(other))
        return self.multiply(1 / dense(other))

    def _scaled(self, operate: Callable[[Any, Any], Any], other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        if self.format in LISTED or not active.scope:
            self._require_own()
            self._change(self._with(operate(self._values.copy(), self._factor(other))))
        else:
            operate(self._values, self._factor(other))
        return self

    def __imul__(self, other: Any) -> Any:
        return self._scaled(operator.imul, other)

    def __itruediv__(self, other: Any) -> Any:
        return self._scaled(operator.itruediv, other)

    def __pow__(self, n: Any) -> Any:
        return matrix_power(self, n) if self._is_matrix else self.power(n)

    def dot(self, other: Any) -> Any:
        return self.multiply(other) if is_scalar(other) else self @ other

    def __matmul__(self, other: Any) -> Any:
        if sparse.issparse(other):
            kind, shape = self._outcome(operator.matmul, other := traced(other))
            return paired(patterns.by_inner_index, kind, shape, self, other) if shape else self @ other.toarray()
        x = dense(other)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[-1]:
            raise error(ValueError, f"a sparse matrix of shape {self.shape} cannot multiply an array of {x.shape}")
        y = product(self._values.ravel(), x if x.ndim == 2 else x[:, None], self._pattern.terms)
        y = y.reshape(self.shape[:-1] + x.shape[1:])
        return self._dense(y) if _is_np_matrix(other) else y

    def __rmatmul__(self, other: Any) -> Any:
        if sparse.issparse(other):
            return traced(other) @ self
        y = (self.T @ dense(other).T).T
        return self._dense(y) if _is_np_matrix(other) else y

    def _compared(self, other: Any) -> NoReturn:
        self._refuse("a comparison")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compared

    def __bool__(self) -> NoReturn:
        self._refuse("a truth test")


def _is_np_matrix(x: Any) -> bool:
    return isinstance(x, np.matrix | Matrix)


def matrix_power(A: Any, power: int) -> Any:
    A, power = traced(A), operator.index(power)
    if A.shape != A.shape[::-1] or power < 0:
        raise error(ValueError, "only a square sparse matrix has powers, and none that is negative")
    if power < 2:
        return A.copy() if power else sparse.eye_array(A.shape[0], dtype=A.dtype)
    half = matrix_power(A, power // 2)
    return A @ half @ half if power % 2 else half @ half


def _also_after_a_tape(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """A matrix that has outlived a tape's block has plain values, and SciPy works on those."""

    @functools.wraps(method)
    def call(self: Traced, *args: Any, **kwargs: Any) -> Any:
        if active.scope:
            return method(self, *args, **kwargs)
        args = tuple(x._plain() if isinstance(x, Traced) else x for x in args)
        return getattr(self._plain(), name)(*args, **kwargs)

    return call


for _name, _method in (vars(Stored) | vars(Traced)).items():
    if inspect.isfunction(_method) and _name not in _UNWRAPPED and (_name[0] != "_" or _name[1] == "_"):
        setattr(Traced, _name, _also_after_a_tape(_name, _method))

"""The traced sparse matrix: a pattern and an array of stored values. It does as SciPy's class does, or raises."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from jitgrad.errors import TraceError, error
from jitgrad.follow import reads, shadows
from jitgrad.follow.calls import callee, holds_traced, used
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.outside import outside
from jitgrad.graph import build
from jitgrad.graph.sizes import Shape
from jitgrad.interop import like
from jitgrad.interop.matrices import Matrix
from jitgrad.interop.standin import StandIn
from jitgrad.libraries.sparse import assignment, patterns
from jitgrad.libraries.sparse.patterns import FORMATS, KINDS, LISTED, Pattern, kind_like, remembered, split
from jitgrad.libraries.sparse.products import by_parts, product, taken, totals
from jitgrad.trace.array import Array, as_array, check, lift
from jitgrad.trace.assumptions import pinned
from jitgrad.trace.journal import Attribute
from jitgrad.trace.operand import is_weak
from jitgrad.trace.scope import active

PROMOTED = "_traced"  # under this name, a plain matrix that was assigned traced values holds what stands for it

_INDEX_NAMES = ("indices", "indptr", "coords", "row", "col", "offsets", "blocksize")
_COUNTING = ("nnz", "size", "getnnz", "has_sorted_indices", "has_canonical_format")
_KEEPING_ZERO = {
    *("sin", "tan", "arcsin", "arctan", "sinh", "tanh", "arcsinh", "arctanh", "expm1", "log1p", "sqrt"),
    *("rint", "sign", "deg2rad", "rad2deg", "floor", "ceil", "trunc"),
}


def is_traced(x: Any) -> bool:
    """Whether a matrix, an array or a list of such has a traced value in it."""
    if isinstance(x, list | tuple):
        return any(map(is_traced, x))
    if type(x) in KINDS:
        return PROMOTED in vars(x) or (x.format not in LISTED and holds_traced(x.data))
    return isinstance(x, Traced) or holds_traced(x)


def dense(x: Any) -> Any:
    """Any array-like as a traced array with NumPy's meaning."""
    x = callee(np.asarray)(x) if isinstance(x, list | tuple) else x
    return as_array(x._values() if isinstance(x, StandIn) else x)


def known(x: Any) -> Any:
    """Indices or sizes, with plain values. A compiled trace then holds only for calls that have the same."""
    x = used(x)
    if not holds_traced(x):
        return x
    if type(x) is slice:
        return slice(*map(known, (x.start, x.stop, x.step)))
    if type(x) is tuple:
        return tuple(map(known, x))
    if (value := pinned(lift(x := dense(x)), may_vary=True)) is None:
        value = x._concrete("The pattern of a sparse matrix", "only its values can differ in vmap or scan", exact=False)
    return np.array(value)[()]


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
        return vars(matrix)[PROMOTED]  # type: ignore[no-any-return]
    read_pattern(matrix)
    pattern, data = split(matrix)
    data = shadows.present(data)
    return Traced(pattern, data if isinstance(data, Array) else Array(lift(data), shared=True))


def rearranged(numbered: Any, values: Any, is_loose: bool) -> Any:
    """What SciPy has made of numbered values, with the values themselves in it."""
    if not sparse.issparse(numbered):
        result = taken(values, np.asarray(numbered) - 1)
        return like(numbered, result) if isinstance(numbered, np.matrix) else result
    pattern, numbers = split(numbered)
    return Traced(pattern, taken(values, numbers - 1), is_loose)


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


@remembered
def _transposed(pattern: Pattern) -> tuple[Pattern, np.ndarray | None]:
    """With the place that each value comes from, unless they stay as they lie."""
    result, numbers = split(pattern.numbered().T)
    return result, None if pattern.format in ("csr", "csc", "coo") else numbers - 1


class Traced:
    """Stands for one of SciPy's sparse matrices or arrays.

    SciPy drops the zeros that a sum or a product happens to have. A trace keeps those entries, and is then *loose*.
    """

    __array_priority__ = 10.1  # NumPy's operators then defer to these
    __hash__ = object.__hash__
    _is_borrowed = False  # whether it is a copy of the caller's object, which a new pattern would not reach
    _assigned_in: Any = None  # the scope

    def __init__(self, pattern: Pattern, values: Any, is_loose: bool = False) -> None:
        self._stored, self._loose = (pattern, values), is_loose
        self._assigned: dict[int, Any] = {}  # single entries, by flat position, that are not yet among those stored

    def _settled(self) -> tuple[Pattern, Any]:
        if not self._assigned:
            return self._stored
        stored = assignment.with_singles(*self._stored, self._assigned)
        if active.scope is self._assigned_in:  # the arrays of a loop's body end with it
            self._stored, self._assigned = stored, {}
        return stored

    _pattern = property(lambda self: self._settled()[0])
    _values = property(lambda self: self._settled()[1])
    _kind = property(lambda self: self._stored[0].kind)
    _is_matrix = property(lambda self: issubclass(self._kind, sparse.spmatrix))
    __class__ = _kind  # type: ignore[assignment]  # for `isinstance` and `issparse`
    shape = property(lambda self: self._stored[0].shape)
    ndim = property(lambda self: len(self.shape))
    format = property(lambda self: self._stored[0].format)
    dtype = property(lambda self: self._stored[1].dtype)
    T = property(lambda self: self.transpose())
    real = property(lambda self: self._with(np.real(self._values)))
    imag = property(lambda self: self._with(np.imag(self._values)))

    def __repr__(self) -> str:
        return f"Traced({self._stored[0]})"

    def _refuse(self, use: str) -> NoReturn:
        advice = "work on its .data or its .toarray(), or call SciPy through jg.callback"
        raise error(TraceError, f"{use} is not supported on a traced {self._kind.__name__}: {advice}")

    def _with(self, values: Any) -> "Traced":
        return Traced(self._pattern, values, self._loose)

    def _dense(self, values: Any) -> Any:
        """A dense result, which for a matrix is an `np.matrix`."""
        return like(np.zeros((1, 1)).view(np.matrix), values) if self._is_matrix else values

    def _as(self, kind: type) -> "Traced":
        """A copy with one entry for each position, in order."""
        pattern, terms = patterns.summed(kind, self._pattern)
        values = totals(self._values, terms).reshape(pattern.data_shape)
        return Traced(pattern, values, self._loose or self.format == "dia")

    def _merged(self) -> "Traced":
        return self._as(self._kind) if self._pattern.has_duplicates else self

    def _moved(self, move: Callable[[Any], Any]) -> Any:
        """Applies a function of SciPy's that only moves values."""
        merged = self._merged()
        return rearranged(move(merged._pattern.numbered()), merged._values, self._loose or self.format == "dia")

    # What is stored

    def _require_tight(self, name: str) -> None:
        if self._loose and self.format not in ("dia", "bsr") and self._values.size:
            zeros = np.sum(self._values == 0)
            message = f"SciPy would drop {{}} zeros from this matrix, so its .{name} depends on values: use .toarray()"
            check(zeros > 0, zeros, TraceError, message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (hasattr(self._kind, name) or hasattr(self._pattern.numbered(), name)):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        if name == "data" and self.format not in LISTED:
            self._require_tight(name)
            return self._values
        if name in (*_INDEX_NAMES, *_COUNTING):
            self._require_tight(name)
            value = getattr(self._pattern.numbered(), name)
            for x in value if name == "coords" else [value]:
                if isinstance(x, np.ndarray):
                    x.flags.writeable = False  # a write would not reach the pattern
            return value
        if name in _KEEPING_ZERO:
            return functools.partial(self._mapped, getattr(np, name))
        if name.startswith("to") and name[2:] in FORMATS:
            return functools.partial(self._converted, name[2:])
        if callable(getattr(self._kind, name, None)):  # `hasattr` may ask for it
            return lambda *args, **kwargs: self._refuse(f".{name}()")
        self._refuse(f".{name}")

    def _require_own(self) -> None:
        require_plain("A change to a sparse matrix")
        if self._is_borrowed:
            raise error(TraceError, "this change would not reach the caller's sparse matrix: make it to a .copy()")

    def _change(self, other: "Traced") -> None:
        self._require_own()
        self._stored, self._assigned, self._loose = other._settled(), {}, other._loose

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        elif name != "data" or self.format in LISTED or np.shape(value) != self._pattern.data_shape:
            self._refuse(f"this assignment to .{name}")
        elif value is not self._values:
            self._require_tight(name)
            self._change(Traced(self._pattern, dense(value)))

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = known(key), traced(value).toarray() if sparse.issparse(value) else value
        if is_scalar(value) and (single := assignment.single_key(self.shape, key)) is not None:
            self._require_own()
            self._assigned[single] = Array(lift(value)) if holds_traced(value) else np.asarray(value)[()]
            self._assigned_in, self._loose = active.scope, True
            return
        keys, value = assignment.keys_of(self.shape, key), dense(value)
        new = (
            value.ravel()
            if value.size == keys.size and np.squeeze(keys).ndim < 2
            else np.broadcast_to(value, keys.shape)
        )
        self._change(Traced(*assignment.overwritten(*self._settled(), keys.ravel(), new), is_loose=True))

    def setdiag(self, values: Any, k: int = 0) -> None:
        values, (row, column) = dense(values), (max(-k, 0), max(k, 0))
        steps = np.arange(min(self.shape[0] - row, self.shape[1] - column, *values.shape))
        self[row + steps, column + steps] = values[: len(steps)] if values.ndim else values

    def sum_duplicates(self) -> None:
        if (merged := self._as(self._kind))._pattern != self._pattern:
            self._change(merged)

    def sort_indices(self) -> None:
        if (ordered := self.sorted_indices())._pattern != self._pattern:
            self._change(ordered)

    def sorted_indices(self) -> Any:
        return rearranged(self._pattern.numbered().sorted_indices(), self._values, self._loose)

    def eliminate_zeros(self) -> None:
        self._loose = True

    # Other forms

    def copy(self, memo: Any = None) -> "Traced":
        return self._with(self._values.copy())

    __copy__ = __deepcopy__ = copy

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> "Traced":
        if dtype == self.dtype:
            return self.copy() if copy else self
        cast = self._with(self._values.astype(dtype, casting=casting))
        return cast._merged()

    def _converted(self, name: str, copy: bool = False, **options: Any) -> Any:
        if name == self.format and not options:
            return self.copy() if copy else self
        if options or self.format in ("csr", "csc") or name == "coo":  # SciPy then keeps an order of its own
            return self._moved(lambda x: getattr(x, f"to{name}")(**options))
        return self._as(kind_like(self._kind, name))

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        if format in ("array", "dense"):
            return getattr(self, f"to{format}")()
        return self._converted(kind_like(self._kind, format or self.format).__name__[:3], copy)

    def toarray(self, order: str | None = None) -> Any:
        def spread(values: Any) -> Any:
            zeros = build.constant(0, values.dtype, (math.prod(self.shape),))
            return Array(build.scatter(zeros, lift(self._pattern.keys), lift(values), 0))

        return by_parts(spread, taken(self._values, self._pattern.terms.places)).reshape(self.shape)

    def todense(self, order: str | None = None) -> Any:
        return self._dense(self.toarray())

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        if axes is not None:
            return self._moved(lambda x: x.transpose(axes))
        pattern, places = _transposed(self._pattern)
        result = Traced(pattern, self._values if places is None else taken(self._values, places), self._loose)
        return result.copy() if copy else result

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._moved(lambda x: x.reshape(*known(shape), **options))

    def diagonal(self, k: int = 0) -> Any:
        return self._moved(lambda x: x.diagonal(known(k)))

    def getrow(self, i: int) -> Any:
        return self._moved(lambda x: x.getrow(known(i)))

    def getcol(self, j: int) -> Any:
        return self._moved(lambda x: x.getcol(known(j)))

    def __getitem__(self, key: Any) -> Any:
        key, (pattern, values) = known(key), self._stored
        if (single := assignment.single_key(self.shape, key)) is None or pattern.has_duplicates:
            return self._moved(lambda x: x[key])
        if single in self._assigned:
            return self._assigned[single].astype(self.dtype)
        return values.ravel()[pattern.places[single]] if single in pattern.places else self.dtype.type(0)

    def __iter__(self) -> Iterator[Any]:
        rows = self._converted("csr")
        return (rows[i] for i in range(self.shape[0]))

    # Reductions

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
        return self.sum(axis, dtype, out) / (math.prod(self.shape) if axis is None else self.shape[axis])

    # Arithmetic

    def _mapped(self, function: Callable[[Any], Any]) -> "Traced":
        merged = self._merged()
        return merged._with(function(merged._values))

    def __neg__(self) -> "Traced":
        return self._with(-self._values)

    def __abs__(self) -> "Traced":
        return self._mapped(np.abs)

    def conjugate(self, copy: bool = True) -> "Traced":
        return self._with(np.conjugate(self._values))

    conj = conjugate

    def power(self, n: Any, dtype: Any = None) -> "Traced":
        if np.ndim(n) or n == 0:
            self._refuse("a power that is zero, or is an array,")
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
        return entries._with(entries._values * taken(other, places))._converted(name)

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
        if self.format in LISTED:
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

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compared  # type: ignore[assignment]

    def __bool__(self) -> NoReturn:
        self._refuse("a truth test")


def is_scalar(x: Any) -> bool:
    return isinstance(x, int | float | complex) or getattr(x, "shape", None) == ()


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

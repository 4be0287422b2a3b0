"""What a traced sparse matrix stores, and all that only reads, moves or assigns its entries."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
from scipy import sparse

from jitgrad.errors import TraceError, error
from jitgrad.follow.calls import callee, holds_traced, used
from jitgrad.follow.constructs import require_plain
from jitgrad.graph import build
from jitgrad.graph.sizes import Shape
from jitgrad.interop import like
from jitgrad.interop.standin import StandIn
from jitgrad.libraries.sparse import assignment, patterns
from jitgrad.libraries.sparse.patterns import FORMATS, LISTED, Pattern, kind_like, remembered, split
from jitgrad.libraries.sparse.products import taken, totals
from jitgrad.trace.advice import conversion
from jitgrad.trace.array import Array, as_array, check, lift
from jitgrad.trace.assumptions import pinned
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.scope import active, current

_INDEX_NAMES = ("indices", "indptr", "coords", "row", "col", "offsets", "blocksize")
_COUNTING = ("nnz", "size", "getnnz", "has_sorted_indices", "has_canonical_format")
_KEEPING_ZERO = {
    *("sin", "tan", "arcsin", "arctan", "sinh", "tanh", "arcsinh", "arctanh", "expm1", "log1p", "sqrt"),
    *("rint", "sign", "deg2rad", "rad2deg", "floor", "ceil", "trunc"),
}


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


def is_scalar(x: Any) -> bool:
    return isinstance(x, int | float | complex) or getattr(x, "shape", None) == ()


@remembered
def _transposed(pattern: Pattern) -> tuple[Pattern, np.ndarray | None]:
    """With the place that each value comes from, unless they stay as they lie."""
    result, numbers = split(pattern.numbered().T)
    return result, None if pattern.format in ("csr", "csc", "coo") else numbers - 1


class Stored:
    """A pattern, and a traced array of stored values.

    SciPy drops the zeros that a sum or a product happens to have. A trace keeps those entries, and is then *loose*.
    """

    _is_borrowed = False  # whether it is a copy of the caller's object, which a new pattern would not reach
    _assigned_in: Any = None  # the scope

    def __init__(self, pattern: Pattern, values: Any, is_loose: bool = False) -> None:
        self._stored, self._loose = (pattern, values), is_loose
        self._assigned: dict[int, Any] = {}  # single entries, by flat position, that are not yet among those stored

    @classmethod
    def rearranged(cls, numbered: Any, values: Any, is_loose: bool) -> Any:
        """What SciPy has made of numbered values, with the values themselves in it."""
        if not sparse.issparse(numbered):
            result = taken(values, np.asarray(numbered) - 1)
            return like(numbered, result) if isinstance(numbered, np.matrix) else result
        pattern, numbers = split(numbered)
        return cls(pattern, taken(values, numbers - 1), is_loose)

    def _plain(self) -> Any:
        return self._pattern.plain(np.array(self._values))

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
    __class__ = _kind  # for `isinstance` and `issparse`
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
        if (caller := conversion(use)[0]).startswith(("scipy.sparse.linalg.", "scipy.sparse.csgraph.")):
            use = caller
        raise error(TraceError, f"{use} is not supported on a traced {self._kind.__name__}: {advice}")

    def _with(self, values: Any) -> Self:
        return type(self)(self._pattern, values, self._loose)

    def _dense(self, values: Any) -> Any:
        """A dense result, which for a matrix is an `np.matrix`."""
        return like(np.zeros((1, 1)).view(np.matrix), values) if self._is_matrix else values

    def _as(self, kind: type) -> Self:
        """A copy with one entry for each position, in order."""
        pattern, terms = patterns.summed(kind, self._pattern)
        values = totals(self._values, terms).reshape(pattern.data_shape)
        return type(self)(pattern, values, self._loose or self.format == "dia")

    def _merged(self) -> Self:
        return self._as(self._kind) if self._pattern.has_duplicates else self

    def _moved(self, move: Callable[[Any], Any]) -> Any:
        """Applies a function of SciPy's that only moves values. The result shares them where SciPy's does."""
        merged, is_loose = self._merged(), self._loose or self.format == "dia"
        result = move(numbered := merged._pattern.numbered())
        if result is numbered:
            return self
        has_arrays = sparse.issparse(result) and result.format not in LISTED and self.format not in LISTED
        if (
            has_arrays
            and np.may_share_memory(result.data, numbered.data)
            and np.array_equal(result.data, numbered.data)
        ):
            return type(self)(split(result)[0], merged._values, is_loose)
        return self.rearranged(result, merged._values, is_loose)

    # What is stored

    def _require_tight(self, name: str) -> None:
        if self._loose and self.format not in ("dia", "bsr") and self._values.size:
            zeros = np.sum(self._values == 0)
            message = f"SciPy would drop {{}} zeros from this matrix, so its .{name} depends on values: use .toarray()"
            check(zeros > 0, zeros, TraceError, message)
            self._loose = current().parent is not None  # a side of a branch may not run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (hasattr(self._kind, name) or hasattr(self._pattern.numbered(), name)):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        if not active.scope:
            return getattr(self._plain(), name)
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
        if self._is_borrowed or not active.scope:
            raise error(TraceError, "this change would not reach the caller's sparse matrix: make it to a .copy()")

    def _change(self, other: "Stored") -> None:
        self._require_own()
        self._stored, self._assigned, self._loose = other._settled(), {}, other._loose

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        elif name != "data" or self.format in LISTED or np.shape(value) != self._pattern.data_shape:
            self._refuse(f"this assignment to .{name}")
        elif value is not self._values:
            self._require_tight(name)
            self._change(type(self)(self._pattern, dense(value)))

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = known(key), value.toarray() if sparse.issparse(value) else value
        is_loose = self._loose or self.format in LISTED
        if is_scalar(value) and (single := assignment.single_key(self.shape, key)) is not None:
            self._require_own()
            self._assigned[single] = Array(lift(value)) if holds_traced(value) else np.asarray(value)[()]
            self._assigned_in, self._loose = active.scope, is_loose
            return
        keys, value = assignment.keys_of(self.shape, key), dense(value)
        new = (
            value.ravel()
            if value.size == keys.size and np.squeeze(keys).ndim < 2
            else np.broadcast_to(value, keys.shape)
        )
        self._change(type(self)(*assignment.overwritten(*self._settled(), keys.ravel(), new), is_loose))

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
        return self.rearranged(self._pattern.numbered().sorted_indices(), self._values, self._loose)

    def eliminate_zeros(self) -> None:
        self._loose = True

    def nonzero(self) -> Any:
        type(self)(*self._settled(), is_loose=True)._require_tight("nonzero()")
        return self._pattern.numbered().nonzero()

    def get_shape(self) -> Shape:
        return self._pattern.shape

    # Other forms

    def copy(self, memo: Any = None) -> Self:
        return self._with(self._values.copy())

    __copy__ = __deepcopy__ = copy

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> Self:
        if dtype == self.dtype:
            return self.copy() if copy else self
        cast = self._with(self._values.astype(dtype, casting=casting))
        return cast._merged()

    def _converted(self, name: str, copy: bool | None = None, **options: Any) -> Any:
        if name == self.format and not options:
            return self.copy() if copy else self
        if options or self.format in ("csr", "csc") or name == "coo":  # SciPy then keeps an order of its own
            options |= {} if copy is None else {"copy": copy}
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
        result = type(self)(pattern, self._values if places is None else taken(self._values, places), self._loose)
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

    def _mapped(self, function: Callable[[Any], Any]) -> Self:
        merged = self._merged()
        return merged._with(function(merged._values))

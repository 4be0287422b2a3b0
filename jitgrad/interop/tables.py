"""pandas' Series and DataFrames: their axes have labels, and their reductions skip NaN.

pandas itself looks labels up. Operands whose labels differ are refused, as the aligned result would have an order and
a length that a plain array cannot show.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.interop.arguments import Live
from jitgrad.interop.reductions import REDUCTIONS
from jitgrad.interop.standin import StandIn, is_elementwise, of_ufunc, plain
from jitgrad.trace.advice import name_of
from jitgrad.trace.array import Array, as_array, check
from jitgrad.trace.functions.indexing import MASK_ADVICE
from jitgrad.trace.operand import Operand, dispatch, holds_operand

_AXES = {0: 0, "index": 0, "rows": 0, 1: 1, "columns": 1}
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
# On bools these are logic, and not arithmetic.
_LOGICAL = (np.add, np.subtract, np.negative, np.invert, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
_METHODS = frozenset({"to_numpy", "abs", "copy", "astype", "dot", "transpose", "clip", "round", "isna", "notna"})
_METHODS |= {"fillna", "cumsum", "tolist"}
# NumPy's functions that leave the work to pandas. The others make an array of a table first.
_DELEGATED = frozenset({"sum", "mean", "var", "std", "prod", "max", "min", "amax", "amin", "any", "all", "argmax"})
_DELEGATED |= {"argmin", "cumsum", "cumprod", "clip", "round", "around", "transpose", "squeeze", "take", "repeat"}
_DELEGATED |= {"argsort", "searchsorted", "swapaxes", "moveaxis", "flip", "split", "array_split", "fix", "isposinf"}
_DELEGATED |= {"isneginf", "astype", "ptp", "rollaxis"}
_EXACT_INTEGERS = 2.0**53


def _pandas() -> Any:
    return sys.modules["pandas"]


def _positions(length: int) -> Live:
    return Live.constant(_pandas().RangeIndex(length))


class _Indexer:
    def __init__(self, get: Any) -> None:
        self._get = get

    def __getitem__(self, key: Any) -> Any:
        return self._get(key if isinstance(key, tuple) else (key,))


class Table(StandIn):
    """Stands for a Series or a DataFrame."""

    __slots__ = ("_axes", "_dtypes", "_sources")
    _axes: tuple[Live, ...]
    _dtypes: Live | None  # of a frame's columns, if they may differ from that of the whole
    _sources: frozenset[Live]  # the dtypes of each table that it was computed from
    _CONVERSION = ".to_numpy()"

    @classmethod
    def _of(cls, source: Live, array: Array) -> Self:
        self, rank = cls._new(type(source.read()), array), source.read().ndim
        self._axes = tuple(source.then(operator.attrgetter(name)) for name in ("index", "columns")[:rank])
        dtypes = source.then(lambda x: _pandas().Index(x.dtypes if rank == 2 else [x.dtype], dtype=object))
        self._dtypes, self._sources = dtypes if rank == 2 else None, frozenset({dtypes})
        return self

    def _labelled(self, values: Any, axes: tuple[Live, ...], *others: "Table") -> Any:
        if not axes:
            return values
        kind = _pandas().Series if len(axes) == 1 else _pandas().DataFrame
        if not isinstance(values, Array):
            return kind(values, *(axis.read() for axis in axes))
        result = self._new(kind, values)
        result._axes, result._dtypes, result._sources = axes, None, self._sources.union(*(x._sources for x in others))
        return result

    def _around(self, values: Any) -> Any:
        return self._labelled(values, self._axes)

    _restored = _around

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, Table):
            self._dtypes, self._sources = None, value._sources
        return super()._replaced(value)

    def _slice(self, array: Array, axis: int) -> Array:
        axis %= len(self._axes)
        return self._labelled(array, self._axes[:axis] + self._axes[axis + 1 :])

    def _matches(self, other: Any) -> bool:
        return self.ndim == other.ndim and all(a.equals(b) for a, b in zip(self._axes, other._axes))

    def _require_aligned(self, a: Live, b: Live) -> None:
        if not a.equals(b):
            advice = "line them up before the call with .align or .reindex, or go by position with .to_numpy()"
            raise error(TraceError, f"pandas would align these operands, as their labels differ: {advice}")

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], by_operator: bool) -> Any:
        name = name_of(function)
        if function in (np.matmul, np.linalg.matmul):
            return self._product(*args)
        if is_elementwise(function):
            return self._elementwise(function, args)
        if args and args[0] is self and name in REDUCTIONS and len(args) <= 2:
            axis = args[1] if len(args) > 1 else kwargs.pop("axis", None)
            return self._reduced(name, axis, **({"ddof": 0} if name in ("var", "std") else {}) | kwargs)
        if args and args[0] is self and name in ("clip", "round", "transpose") and not kwargs:
            return self._attribute(name)(*args[1:])
        if name == "cumsum" and self.ndim == 1 and len(args) == 1:
            return self._cumsum(**kwargs)
        is_delegated = name in _DELEGATED and (name == "clip" or not args or isinstance(args[0], Table))
        if is_delegated or of_ufunc(function):
            self._refuse(name)
        return dispatch(function, *plain((args, kwargs)))

    def _elementwise(self, function: Any, args: tuple[Any, ...]) -> Any:
        tables = [x for x in args if isinstance(x, Table)]
        widest = max(tables, key=lambda x: x.ndim)
        for table in tables:  # a Series goes with a frame's columns
            for a, b in zip(table._axes[::-1], widest._axes[::-1]):
                self._require_aligned(a, b)
        values = plain(args)
        is_logical = function in _LOGICAL and all(map(_may_be_bools, args))
        if is_logical and any(x._dtypes and x.dtype.kind != "b" and _has_bools(x._dtypes) for x in tables):
            self._refuse(f"{function.__name__} of a frame that has both bools and numbers")
        result = dispatch(function, values, {})
        first = result[0] if function.nout > 1 else result
        if first.shape != widest.shape:
            shapes = " and ".join(str(np.shape(x)) for x in values)
            raise error(ValueError, f"pandas does not broadcast shapes {shapes}: convert the table with .to_numpy()")
        if first.dtype.kind in "iu":
            if function in (np.floor_divide, np.remainder, np.divmod) and not (type(args[1]) is int and args[1]):
                self._refuse("integer division, which gives floats where it is by zero,")
            if function.__name__.startswith("bitwise") and any(as_array(x).dtype.kind == "b" for x in values):
                self._refuse("a logical operator between bools and integers")
        if function in _COMPARISONS or function in (np.isnan, np.isfinite, np.isinf):
            for table in tables:
                table._require_numpy_dtypes(function.__name__)
        if function.nout > 1:
            return tuple(self._labelled(y, widest._axes, *tables) for y in result)
        return self._labelled(result, widest._axes, *tables)

    def _require_numpy_dtypes(self, use: str) -> None:
        """pd.NA arrives as NaN, which does for arithmetic, but compares as false where pandas gives NA."""
        if not all(isinstance(dtype, np.dtype) for source in self._sources for dtype in source.fixed()):
            self._refuse(f"{use} with a nullable or categorical dtype")

    def _product(self, a: Any, b: Any) -> Any:
        tables = [x for x in (a, b) if isinstance(x, Table)]
        if len(tables) == 2:
            self._require_aligned(a._axes[-1], b._axes[0])
        values = plain(a) @ plain(b)
        if all(x.ndim == 1 for x in tables):
            return values
        if max(np.ndim(plain(x)) for x in (a, b)) > 2:
            self._refuse("a product with more than two axes")
        rows = a._axes[:-1] if isinstance(a, Table) else tuple(map(_positions, np.shape(a)[:-1]))
        columns = b._axes[1:] if isinstance(b, Table) else tuple(map(_positions, np.shape(b)[1:]))
        return self._labelled(values, rows + columns, *tables)

    def _axis(self, axis: Any) -> int:
        if _AXES.get(axis, 2) >= self.ndim:
            raise error(ValueError, f"a {self._kind.__name__} has no axis {axis!r}: convert it with .to_numpy()")
        return _AXES[axis]

    def _reduced(self, name: str, axis: Any = 0, *rest: Any, skipna: bool = True, **options: Any) -> Any:
        if rest or options.keys() - ({"ddof"} if name in ("var", "std") else set()):
            self._refuse(f"{name} with these arguments")
        if axis is None and name in ("sum", "prod", "var", "std") and int(_pandas().__version__.split(".")[0]) < 3:
            axis = 0
        axis = None if axis is None else self._axis(axis)
        values = REDUCTIONS[name](self._values(), axis, skipna, **options)
        return values if axis is None else self._slice(values, axis)

    def _arithmetic(self, name: str, other: Any, axis: Any = "columns", **options: Any) -> Any:
        if options:
            self._refuse(f".{name}() with {', '.join(options)}=")
        if self.ndim == 2 and np.ndim(other) == 1 and self._axis(axis) == 0:
            return _ARITHMETIC[name](self._transpose(), other)._transpose()
        return _ARITHMETIC[name](self, other)

    @staticmethod
    def offers(method: str) -> bool:
        return (method in REDUCTIONS or method in _ARITHMETIC or method in _METHODS) and method != "copy"

    def _attribute(self, name: str) -> Any:
        if name in ("values", "T"):
            return self._values() if name == "values" else self._transpose()
        if name in ("index", "columns")[: self.ndim]:
            return self._axes[name == "columns"].fixed()
        if name in ("iloc", "loc"):
            return _Indexer(self._by_position if name == "iloc" else self._by_label)
        if name in REDUCTIONS:
            return functools.partial(self._reduced, name)
        if name in _ARITHMETIC:
            return functools.partial(self._arithmetic, name)
        if name in _METHODS:
            return functools.partial(self._method, name)
        if not hasattr(self._kind, name) and name in self._axes[-1].fixed():
            return self._item(name)
        return super()._attribute(name)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self, f"_{name}")
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError:
            self._refuse(f".{name}() with these arguments")
        return method(*args, **kwargs)

    def _to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self._values().astype(dtype or self.dtype, copy=copy)

    def _abs(self) -> Any:
        return abs(self)

    def _copy(self, deep: bool = True) -> Any:
        return self.__copy__()

    def _astype(self, dtype: Any) -> Any:
        if np.dtype(dtype).kind in "iu" and self.dtype.kind == "f":
            failed = ~np.isfinite(self._values()).all()
            check(failed, failed, ValueError, "pandas cannot convert NaN or infinity to an integer")
        return self._labelled(self._values().astype(dtype), self._axes)

    def _dot(self, other: Any) -> Any:
        return self @ other

    def _transpose(self) -> Any:
        return self._labelled(self._values().T, self._axes[::-1])

    def _clip(self, lower: Any = None, upper: Any = None) -> Any:
        if not all(x is None or (isinstance(x, int | float) and x == x) for x in (lower, upper)):
            self._refuse("clip to anything but Python numbers")
        if self.dtype.kind == "b":
            self._refuse("clip of bools")
        if lower is not None and upper is not None and lower > upper:
            lower, upper = upper, lower
        return self._labelled(self._values().clip(lower, upper), self._axes)

    def _round(self, decimals: int = 0) -> Any:
        return self._around(self._values().round(decimals)) if self.dtype.kind != "b" else self._copy()

    def _isna(self) -> Any:
        return self._labelled(np.isnan(self._values()), self._axes)

    def _notna(self) -> Any:
        return ~self._isna()

    def _fillna(self, value: Any) -> Any:
        if isinstance(value, dict) or np.ndim(value):
            self._refuse("fillna with more than one value")
        return self._labelled(np.where(np.isnan(self._values()), value, self._values()), self._axes)

    def _cumsum(self, axis: Any = 0) -> Any:
        values, axis = self._values(), self._axis(axis or 0)
        missing = np.isnan(values)
        return self._labelled(np.where(missing, values, np.where(missing, 0, values).cumsum(axis)), self._axes)

    def _tolist(self) -> Any:
        return self._values().tolist()

    def _item(self, key: Any) -> Any:
        if isinstance(key, slice):
            whole = all(x is None or type(x) is int for x in (key.start, key.stop))
            return self._by_position((key,)) if whole else self._by_label((key,))
        return self._by_label((key,) if self.ndim == 1 or _is_mask(key) else (slice(None), key))

    def _items(self) -> Iterator[Any]:
        return iter(self._values() if self.ndim == 1 else self._axes[1].fixed())

    def __contains__(self, label: Any) -> bool:
        return label in self._axes[-1].fixed()

    def _by_label(self, keys: tuple[Any, ...]) -> Any:
        if len(keys) > self.ndim:
            self._refuse("a label with several levels")
        return self._by_position(tuple(map(self._located, self._axes, keys)))

    def _located(self, axis: Live, key: Any) -> Any:
        if isinstance(key, slice) and key == slice(None):
            return key
        if _is_mask(key):
            if isinstance(key, Table | _pandas().Series):
                self._require_aligned(axis, key._axes[0] if isinstance(key, Table) else Live.constant(key.index))
            return key._concrete("The shape of a masked selection", MASK_ADVICE) if isinstance(key, Operand) else key
        if callable(key) or np.ndim(key) > 1 or holds_operand(key):
            self._refuse("selection by a function, a frame or a traced label")
        labels = axis.fixed()
        if isinstance(key, tuple) or labels.nlevels > 1:
            self._refuse("a label with several levels")
        found = _pandas().Series(np.arange(len(labels)), labels).loc[key]
        return found.to_numpy() if found.ndim else int(found)

    def _by_position(self, keys: tuple[Any, ...]) -> Any:
        if len(keys) > self.ndim or any(isinstance(x, Operand) or x is None or x is Ellipsis for x in keys):
            self._refuse("this index")
        values, axes, dtypes = self._values(), list(self._axes), self._dtypes
        for axis, key in reversed(list(enumerate(keys))):
            if isinstance(key, slice) and key == slice(None):
                continue
            key = key if isinstance(key, slice | int | np.integer) else np.array(key)
            values = values[(slice(None),) * axis + (key,)]
            if isinstance(key, int | np.integer):
                del axes[axis]
            else:
                axes[axis] = axes[axis].then(operator.itemgetter(key))
            if axis == 1 and dtypes:
                if len(axes) == 1:
                    values = _as_column(values, dtypes.fixed()[key])
                else:
                    dtypes = dtypes.then(operator.itemgetter(key))
        result = self._labelled(values, tuple(axes))
        if isinstance(result, Table) and len(axes) == 2:
            result._dtypes = dtypes
        return result


def _is_mask(key: Any) -> bool:
    key = np.asarray(key) if isinstance(key, list) else key
    return getattr(key, "ndim", 0) == 1 and key.dtype.kind == "b"


def _may_be_bools(x: Any) -> bool:
    return bool(x._dtypes) if isinstance(x, Table) and x.dtype.kind != "b" else as_array(plain(x)).dtype.kind == "b"


def _has_bools(dtypes: Live) -> bool:
    return any(dtype.kind == "b" for dtype in dtypes.fixed())


def _as_column(values: Any, dtype: Any) -> Any:
    """A frame is traced as one array, in a dtype that all its columns fit."""
    if not isinstance(dtype, np.dtype) and dtype.kind == "b" != values.dtype.kind:
        raise error(TraceError, "a traced frame cannot give a nullable column of bools: convert it with .astype(bool)")
    if not isinstance(dtype, np.dtype) or dtype == values.dtype:
        return values
    if isinstance(values, Array) and dtype.kind in "iu" and dtype.itemsize == 8:
        failed = (abs(values) >= _EXACT_INTEGERS).any()
        check(failed, failed, OverflowError, "this column's integers are too large to share a frame with floats")
    return values.astype(dtype)

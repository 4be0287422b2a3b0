"""pandas' tables, made of traced values or read at a traced position."""

import functools
import numbers
import operator
import sys
import types
import weakref
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow import reads
from jitgrad.follow.calls import applied, callee, follows_kind, follows_special, holds_traced, used
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.operators import BINARY
from jitgrad.follow.outside import outside
from jitgrad.follow.table.type_tests import example
from jitgrad.interop import like, stand_in
from jitgrad.interop.arguments import Live
from jitgrad.interop.tables import Table
from jitgrad.trace.array import Array, check_range, lift
from jitgrad.trace.operand import dispatch
from jitgrad.trace.scope import current


def _model(x: Any) -> Any:
    """A plain value with the same labels, shape and dtypes."""
    if isinstance(x, dict):
        return {key: _model(value) for key, value in x.items()}
    if isinstance(x, Table):
        return x._kind(example(x), *(axis.fixed() for axis in x._axes))
    return type(x)(map(_model, x)) if type(x) in (list, tuple) else example(x)


def _traced_parts(x: Any) -> list[Any]:
    if isinstance(x, dict | list | tuple):
        return [y for part in (x.values() if isinstance(x, dict) else x) for y in _traced_parts(part)]
    return [x] if isinstance(x, Array) else []


def _numbered(x: Any, start: list[int]) -> Any:
    """`x`, with the number of each traced element in its place."""
    if isinstance(x, dict):
        return {key: _numbered(value, start) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_numbered(part, start) for part in x)
    if not isinstance(x, Array):
        return np.multiply(x, np.nan)
    start[0] += x.size
    places = np.arange(start[0] - x.size, start[0], dtype=float).reshape(x.shape)[()]
    return x._kind(places, *(axis.fixed() for axis in x._axes)) if isinstance(x, Table) else places


@follows_kind(type)
def _table(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """pandas itself lays out the numbers of the traced elements, which then say where each value goes."""
    pandas = sys.modules.get("pandas")
    if pandas is None or kind not in (pandas.Series, pandas.DataFrame) or not (args or "data" in kwargs):
        return NotImplemented
    data, options = used(args[0] if args else kwargs["data"]), {k: x for k, x in kwargs.items() if k != "data"}
    if not (parts := _traced_parts(data)):
        return NotImplemented
    model = applied(kind, (_model(data), *args[1:]), options)
    plain = model.to_numpy()
    if plain.dtype.kind not in "biufc":
        return NotImplemented
    places = kind(_numbered(data, [0]), *args[1:], **options | {"dtype": float}).to_numpy()
    if all(not x.shape for x in parts):
        values = dispatch(np.array, (parts, plain.dtype), {})
    else:
        values = np.concatenate([Array(lift(x, plain.dtype)).ravel() for x in parts])
    is_plain = np.isnan(places)
    if np.array_equal(places.ravel(), np.arange(values.size)):
        values = values.reshape(plain.shape)
    else:
        values = np.where(is_plain, plain, values[np.where(is_plain, 0, places).astype(int)])
    return stand_in(Live.constant(model), values)


def _is_position(key: Any) -> bool:
    return type(key) is Array and not key.shape and key.dtype.kind in "iu"


def _at(table: Any, key: Any, by_label: bool) -> Any:
    """The element of a plain Series at a traced position, or NotImplemented."""
    if table.ndim != 1 or not isinstance(table.dtype, np.dtype) or table.dtype.kind not in "biufc":
        return NotImplemented
    if by_label:
        if not table.index.equals(sys.modules["pandas"].RangeIndex(len(table))):
            return NotImplemented
        check_range(key, 0, len(table), KeyError, "{}")
    return Array(lift(table.to_numpy()))[key]


def _settled(key: Any) -> Any:
    return tuple(map(_settled, key)) if type(key) is tuple else key.__index__() if _is_position(key) else key


@follows_special("pandas.Series", "__getitem__")
def _series_item(series: Any, key: Any) -> Any:
    reads.walk([series, key])
    if _is_position(key) and (found := _at(series, key, by_label=True)) is not NotImplemented:
        return found
    return applied(operator.getitem, (series, _settled(key)), {}, deeply=False)


@follows_special("pandas.NDFrameIndexerBase", "__getitem__")
def _indexer_item(indexer: Any, key: Any) -> Any:
    reads.walk([indexer.obj, key])
    table, by_label, row = indexer.obj, indexer.name in ("loc", "at"), key
    if type(key) is tuple and len(key) == table.ndim == 2 and _is_position(key[0]) and type(key[1]) in (str, int):
        table, row = table[key[1]] if by_label else table.iloc[:, key[1]], key[0]
    if _is_position(row) and (found := _at(table, row, by_label)) is not NotImplemented:
        return found
    return applied(operator.getitem, (indexer, _settled(key)), {}, deeply=False)


def _elements(table: Any) -> list[Any]:
    """Those of a plain table that may hold traced numbers."""
    dtypes = table.dtypes if table.ndim == 2 else [table.dtype]
    return table.to_numpy().ravel().tolist() if any(x == np.dtype(object) for x in dtypes) else []


@follows_special("pandas.NDFrame", "traced")
def _traced(table: Any) -> Any:
    """The stand-in for a plain table of numbers, if some are traced."""
    items = _elements(table)
    if not holds_traced(items) or not all(isinstance(x, Array | numbers.Real) for x in items):
        return table
    values = dispatch(np.array, (items,), {}).reshape(table.shape)
    pandas = sys.modules["pandas"]
    model = (pandas.DataFrame if table.ndim == 2 else pandas.Series)(example(values), *table.axes)
    return stand_in(Live.constant(model), Array(values.node, shared=True))


def _as_objects(x: Any) -> Any:
    """A value for pandas to store, with each traced number as an object."""
    if isinstance(x, Table):
        return x._kind(_as_objects(x._values()), *(axis.fixed() for axis in x._axes), dtype=object)
    if isinstance(x, list | tuple):
        x = callee(np.array)(x)
    if not isinstance(x, Array) or not x.shape:
        return x
    items = np.empty(x.size, object)
    for i, item in enumerate(callee(list)(x.ravel())):
        items[i] = item
    return items.reshape(x.shape)


@follows_special("pandas.NDFrame", "__setitem__")
@follows_special("pandas.NDFrameIndexerBase", "__setitem__")
def _store(target: Any, key: Any, value: Any) -> None:
    """A column that takes a traced number holds objects from then on, which pandas moves about as it would floats."""
    require_plain("A write to a pandas table")
    key, value = _settled(key), used(value)
    if not holds_traced(value):
        return applied(operator.setitem, (target, key, value), {}, deeply=False)
    table = target if isinstance(target, sys.modules["pandas"].core.generic.NDFrame) else target.obj
    if (found := outside()) and found.has(table):
        raise error(TraceError, "a pandas table from outside cannot take traced values: write to a .copy() of it")
    current().trace.tables[id(table)] = functools.partial(_settle, weakref.ref(table))
    changed = table.astype(object)
    (changed if table is target else getattr(changed, target.name))[key] = _as_objects(value)
    table._update_inplace(changed.infer_objects())


def _settle(reference: Any) -> None:
    """Gives a table that outlives eager code the values of its traced numbers."""
    if (table := reference()) is not None:
        table._update_inplace(table.map(lambda x: x.numpy()[()] if isinstance(x, Array) else x))


def _applied(method: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    results = []

    def call(*args: Any, **kwargs: Any) -> Any:
        results.append(used(callee(function)(*args, **kwargs)))
        return example(results[-1])

    model = method(call, *args, **kwargs)
    if not holds_traced(results):
        return model
    if model.shape != (len(results),) or any(map(np.ndim, results)):
        raise error(TraceError, f"{method.__name__} can only give one traced number a row: write a loop")
    return stand_in(Live.constant(model), dispatch(np.array, (results, model.dtype), {}))


def called(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A function of pandas', or a method of a plain table, given traced values or a function of the user's."""
    table, name, pandas = getattr(function, "__self__", None), function.__name__, sys.modules["pandas"]
    if name in ("isna", "notna") and len(args) == 1 and holds_traced(args):
        return np.isnan(used(args[0])) != (name == "notna")
    if not isinstance(table, pandas.Series | pandas.DataFrame):
        return NotImplemented
    if name in ("apply", "map") and args and type(args[0]) is types.FunctionType:
        return _applied(function, *args, **kwargs)
    if name == "__setitem__":
        return _store(table, *args)
    if holds_traced(table) and not Table.offers(name):
        return applied(function, args, kwargs)
    if name in ("dot", "fillna") and holds_traced((*args, *kwargs.values())):
        return getattr(like(table, Array(lift(table), shared=True)), name)(*used(args), **used(kwargs))
    return NotImplemented


def _updated(name: str, table: Any, other: Any) -> Any:
    if not holds_traced((table, other)):
        require_plain("A write to a pandas table")
        return applied(getattr(operator, f"__i{name}__"), (table, other), {})
    _store(table.iloc, slice(None), callee(np.asarray)(BINARY[name](table, other)))
    return table


for _name in ("add", "sub", "mul", "truediv", "pow"):
    follows_special("pandas.NDFrame", f"__i{_name}__")(functools.partial(_updated, _name))

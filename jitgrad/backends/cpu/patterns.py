"""Describes the nests of a call and of its output to the native entry, which takes one apart and builds the other.

A nest becomes a row for each container, key and leaf, with the children of each container side by side. Native code
knows only tuples and dicts. Any other container has a row that converts it, by a builtin function wherever one serves.
"""

import collections
import ctypes
import dataclasses
import functools
import operator
import sysconfig
import types
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.backends.interface import BY_VALUE, Dynamic, Made, Output, Place, Static
from jitgrad.graph.node import Shape
from jitgrad.lower.program import Buffer
from jitgrad.trace.inputs import host_array, is_number_list
from jitgrad.trace.nests import CATEGORIES, MAPPING, RECORD, SPARSE, Structure, members

_SET_ITEM, _SET_ATTRIBUTE = (
    ctypes.cast(function, ctypes.c_void_p).value or 0
    for function in (ctypes.pythonapi.PyObject_SetItem, ctypes.pythonapi.PyObject_GenericSetAttr)
)
_FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")


class Tree(NamedTuple):
    """A `blocks.Pattern`, before its objects are addresses and its children are rows."""

    form: int
    kind: type | None = None
    operand: Any = None
    children: Sequence["Tree"] = ()
    number: int = 0
    shape: Shape | int = ()  # or for a result, the address of its lengths
    rank: int = 0
    symbols: Sequence[tuple[int, int]] = ()  # the number of each that has its size here, and the axis


def rows(kept: blocks.Words, roots: Sequence[Tree]) -> tuple[list[blocks.Pattern], list[blocks.Source]]:
    """Breadth first, so that each row comes before its children; and the source of each symbol."""
    trees, patterns, sources = list(roots), list[blocks.Pattern](), dict[int, blocks.Source]()
    for form, kind, operand, children, number, shape, rank, symbols in trees:
        objects = kept.object(kind) if kind else 0, kept.object(operand)
        sources |= {symbol: blocks.Source(len(patterns), axis) for symbol, axis in symbols}
        if form == blocks.ARRAY:
            sizes = rank, shape if isinstance(shape, int) else kept.block(shape)
        else:
            sizes = len(children), len(trees)
        patterns.append(blocks.Pattern(form, *objects, number, *sizes))
        trees += children
    return patterns, [sources[i] for i in range(len(sources))]


def _size(symbol: int) -> Tree:
    return Tree(blocks.STATIC, int, number=blocks.ANY_VALUE, symbols=[(symbol, -1)])


def _static(value: Any) -> Tree:
    return Tree(blocks.STATIC, type(value), value, number=isinstance(value, BY_VALUE))


def _key(key: Any) -> Tree:
    return Tree(blocks.TUPLE, tuple, None, list(map(_key, key))) if type(key) is tuple else _static(key)


def _converted(kind: type | None, convert: Callable[[Any], Any], result: Tree) -> Tree:
    return Tree(blocks.CONVERTED, kind, convert, [result])


def _dict(keys: Sequence[Any], values: Sequence[Tree]) -> Tree:
    plain = Tree(blocks.DICT, dict, None, [x for pair in zip(map(_key, keys), values) for x in pair])
    return _converted(dict, dict.copy, plain) if _FREE_THREADED else plain  # another thread may change the original


def _array(slot: int, shape: Shape, dtype: np.dtype) -> Tree:
    return Tree(blocks.ARRAY, np.ndarray, dtype, (), slot, shape, len(shape))


def _numbers(value: list[Any]) -> np.ndarray | None:
    return host_array(value) if is_number_list(value) else None


def _leaves(parameters: Sequence[Dynamic | Static], places: Sequence[Place]) -> Iterator[Tree]:
    slot, symbols = 0, {tuple(place): i for i, place in enumerate(places)}
    for leaf, parameter in enumerate(parameters):
        if isinstance(parameter, Static):
            yield _size(symbols[leaf, None]) if (leaf, None) in symbols else _static(parameter.value)
            continue
        own = [(symbols[leaf, axis], axis) for axis in range(len(parameter.shape)) if (leaf, axis) in symbols]
        shape = tuple(blocks.ANY_LENGTH if (leaf, axis) in symbols else n for axis, n in enumerate(parameter.shape))
        kind, array = parameter.kind, _array(slot, shape, parameter.dtype)._replace(symbols=own)
        if issubclass(kind, float | np.generic):
            yield Tree(blocks.SCALAR, kind, number=slot)
        else:
            yield array if kind is np.ndarray else _converted(kind, _numbers if kind is list else host_array, array)
        slot += 1


def _record(structure: Structure, fields: Sequence[Tree]) -> Tree:
    kind, names = structure.kind, structure.keys
    if all(x.name in names for x in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())):
        if not kind.__dictoffset__:  # it has slots. The last name makes a tuple even of one field
            values = Tree(blocks.TUPLE, tuple, None, [*fields, _static(kind)])
            return _converted(kind, operator.attrgetter(*names, "__class__"), values)
        if structure.setting:
            return _converted(kind, vars, _dict(names, fields))
    return _converted(kind, members, _dict(names, fields))


def _with_setting(container: Any) -> tuple[Any, Any]:
    if type(container) is collections.deque:
        return container.maxlen, tuple(container)
    return container.default_factory, dict(container)


def _given(structure: Structure, leaves: Iterator[Tree]) -> Tree:
    kind = structure.kind
    if kind is None or kind is types.NoneType:
        return next(leaves) if kind is None else _static(None)
    children = [_given(child, leaves) for child in structure.children]
    if CATEGORIES[kind] is RECORD:
        return _record(structure, children)
    if CATEGORIES[kind] is SPARSE:
        return _converted(kind, structure.setting.values_of, *children)
    if CATEGORIES[kind] is MAPPING:
        plain = _dict(structure.keys, children)
    else:
        plain = Tree(blocks.TUPLE, kind if issubclass(kind, tuple) else tuple, None, children)
    if kind in (collections.deque, collections.defaultdict):
        return _converted(kind, _with_setting, Tree(blocks.TUPLE, tuple, None, [_static(structure.setting), plain]))
    return plain if kind is plain.kind else _converted(kind, tuple if kind is list else dict, plain)


def of_call(structure: Structure, parameters: Sequence[Dynamic | Static], places: Sequence[Place]) -> Sequence[Tree]:
    """What matches the arguments and the keywords of the calls that have this structure and these leaves."""
    return _given(structure, _leaves(parameters, places)).children


def of_arrays(buffers: Sequence[Buffer], symbol_count: int) -> Sequence[Tree]:
    """What matches a tuple of arrays for these buffers and of sizes, and None for keywords.

    An array with no axes may be a scalar. The caller answers for the lengths that are expressions.
    """
    shapes = [tuple(n if type(n) is int else blocks.ANY_LENGTH for n in x.outer[0]) for x in buffers]
    arrays = [_array(x.number, shape, x.outer[1]) for x, shape in zip(buffers, shapes)]
    arrays = [x if x.shape else _converted(None, np.asarray, x) for x in arrays]
    return Tree(blocks.TUPLE, tuple, None, [*arrays, *map(_size, range(symbol_count))]), _static(None)


def of_results(buffers: Sequence[Buffer], shapes: Sequence[int]) -> Tree:
    """What builds a tuple of these results, whose lengths lie at these addresses."""
    return Tree(blocks.TUPLE, children=[_array(x.number, *x.outer)._replace(shape=y) for x, y in zip(buffers, shapes)])


def _returned(structure: Structure, leaves: Iterator[Tree]) -> Tree:
    kind = structure.kind
    if kind is None or kind is types.NoneType:
        return next(leaves) if kind is None else _static(None)
    children = [_returned(child, leaves) for child in structure.children]
    if CATEGORIES[kind] is SPARSE:
        return _converted(None, structure.setting.plain, *children)
    if issubclass(kind, tuple):
        plain = Tree(blocks.TUPLE, children=children)
        convert = functools.partial(tuple.__new__, kind) if hasattr(kind, "_fields") else kind
        return plain if kind is tuple else _converted(None, convert, plain)
    items = [x for pair in zip(map(_static, structure.keys), children) for x in pair]
    if CATEGORIES[kind] is RECORD:
        return Tree(blocks.FILLED, None, functools.partial(kind.__new__, kind), items, _SET_ATTRIBUTE)
    return Tree(blocks.FILLED, None, structure.container([None] * len(children)).copy, items, _SET_ITEM)


def of_output(output: Output, results: Tree) -> Tree:
    """What builds the output around the program's results."""
    arrays = iter(results.children)

    def built(leaf: Static | Made | None) -> Tree:
        if isinstance(leaf, Made):
            return _converted(None, leaf.function, Tree(blocks.TUPLE, children=[*islice(arrays, leaf.result_count)]))
        return _static(leaf.value) if leaf else next(arrays)

    return _returned(output.structure, map(built, output.leaves))

"""Expressions of sizes, and the conditions on them, as traced arrays that a model computes at run time."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.export.operators import size_node
from jitgrad.graph.sizes import LARGEST
from jitgrad.graph.symbolic import Range, Symbolic, Symbols, is_natural
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.operand import FUNCTIONS

_NAMES = "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh floor ceil trunc isfinite"
_ON_ARRAYS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): getattr(np, name) for name in _NAMES.split()},
    **{pow: lambda a, b: a**b, math.pow: np.float_power, min: np.minimum, max: np.maximum, abs: np.abs},
    round: np.round,
}


def are_same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal whatever the symbols stand for. Unlike `==`, it sets no condition."""
    return a is b or (type(a) is not Symbolic and type(b) is not Symbolic and a == b)


def as_traced(x: Any) -> Any:
    """An expression as a traced array. A plain number stays as it is."""
    if type(x) is not Symbolic:
        return x
    return Array(size_node(x), weak=True) if x.terms else applied(x)


def applied(atom: Symbolic) -> Any:
    """An atom's function of its arguments."""
    function, kind = atom.function, type(atom.value)
    arguments = list(map(as_traced, atom.arguments))
    if function is kind:
        result = arguments[0]
    elif function in _ON_ARRAYS or function in FUNCTIONS or getattr(function, "__module__", "") == "_operator":
        if kind is float:
            arguments[0] = as_array(arguments[0]).astype(float)
        result = _ON_ARRAYS.get(function, function)(*arguments)
    else:
        name = getattr(function, "__name__", function)
        raise error(TraceError, f"ONNX cannot compute `{name}` of the length of a free axis")
    return Array(as_array(result).astype(kind).node, weak=kind in (int, float, complex, bool))


def _within(x: Any, ends: Range) -> Iterator[Any]:
    if ends[0] > -LARGEST:
        yield as_traced(x) >= ends[0]
    if ends[1] < LARGEST:
        yield as_traced(x) <= ends[1]


def _conditions(symbols: Symbols) -> Iterator[Any]:
    """Those beyond the ranges of the symbols themselves."""
    for number in sorted(symbols.narrowed)[len(symbols.symbols) :]:
        yield from _within(symbols.atoms[number], symbols.ranges[number])
    for x, test, answer in list(symbols.conditions.values()):
        if x.function is type:  # of a power, which is an int only if its exponent is not negative
            exponent = as_traced(x.arguments[0].arguments[1])
            yield from [exponent >= 0] if x.value is int and isinstance(exponent, Array) else []
        elif test is is_natural or test is operator.not_:
            yield (as_traced(x) >= 0 if test is is_natural else as_traced(x) == 0) == answer
        else:
            yield as_traced(x) == x.value
    for x in symbols.required:  # where Python would raise
        if type(x.value) is float and x.function is not float:
            yield np.isfinite(as_traced(x))


def _joined(a: Sequence[Range], b: Sequence[Range]) -> list[Range] | None:
    """The one box that two make up."""
    apart = [(x, y) for x, y in zip(a, b) if x != y]
    if len(apart) > 1 or any(max(x[0], y[0]) > min(x[1], y[1]) + 1 for x, y in apart):
        return None
    return [(min(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a, b)]


def admitted(classes: Iterable[Symbols]) -> Any:
    """Whether the sizes are in one of some classes."""
    boxes: list[tuple[list[Range], list[Any]]] = []
    for symbols in classes:
        box, others = [symbols.ranges[i] for i in range(len(symbols.symbols))], list(_conditions(symbols))
        while not others and (pair := next(((i, x) for i, x in enumerate(boxes) if _extends(x, box)), None)):
            box = _joined(boxes.pop(pair[0])[0], box) or box
        boxes.append((box, others))
    tests = ([*(y for x in zip(symbols.symbols, box) for y in _within(*x)), *others] for box, others in boxes)
    return functools.reduce(operator.or_, (functools.reduce(operator.and_, x, as_array(True)) for x in tests))


def _extends(known: tuple[list[Range], list[Any]], box: list[Range]) -> bool:
    return not known[1] and _joined(known[0], box) is not None

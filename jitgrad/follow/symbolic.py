"""Opaque calls whose arguments hold sizes known only at run time.

Where such a size would shape a plain array, the array is traced instead. Code that knows nothing of jitgrad gets the
plain number, which binds the trace to it.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import package_of
from jitgrad.follow import shadows
from jitgrad.graph.symbolic import derived
from jitgrad.trace.functions.shapes import integers
from jitgrad.trace.operand import CHANGING, FUNCTIONS, Operand, dispatch, holds_operand
from jitgrad.trace.ragged import size_of
from jitgrad.trace.sized import marked

# Python's own functions reach a number through its methods.
_TAKING_SIZES = frozenset({"builtins", "_operator", "math", "itertools", "_functools", "collections", "jitgrad"})
_ON_NUMBERS: dict[Any, Any] = {np.prod: math.prod, np.sum: sum}
SHAPED = {id(f) for f in (np.zeros, np.ones, np.empty, np.full, np.arange, np.eye)}  # which take lengths first


def with_sizes(args: Sequence[Any]) -> list[Any]:
    """With a ragged length for each traced int that stands for one."""
    return [tuple(map(size_of, x)) if type(x) is tuple else size_of(x) for x in args[:1]] + list(args[1:])


def takes_sizes(function: Any, args: Sequence[Any]) -> bool:
    package = package_of(function if getattr(function, "__module__", None) else type(function))
    return package in _TAKING_SIZES or isinstance(function, np.ufunc) or (package == "numpy" and holds_operand(args))


def _is_data(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype.kind in "biufc"


def _as_sized(array: np.ndarray) -> Any:
    traced = shadows.promoted(array)
    return traced if shadows.present(array) is not array else marked(traced)


def called(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a function of NumPy's on sizes and plain arrays, or NotImplemented."""
    owner: Any = getattr(function, "__self__", None)
    if _is_data(owner) and hasattr(Operand, function.__name__):
        return getattr(_as_sized(owner), function.__name__)(*args, **kwargs)
    if function is operator.getitem:
        return _as_sized(args[0])[args[1]] if _is_data(args[0]) else NotImplemented
    if not str(getattr(function, "__module__", "")).startswith("numpy") or isinstance(function, np.ufunc):
        return NotImplemented
    if function in _ON_NUMBERS and not kwargs and len(args) == 1 and all(x.__class__ is int for x in args[0]):
        return derived(np.int64, _ON_NUMBERS[function](integers(args[0])))
    if function in FUNCTIONS and function not in CHANGING and not holds_operand(args):
        return dispatch(function, tuple(args), {name: x for name, x in kwargs.items() if name != "like"})
    return NotImplemented

"""The step that a schedule is given, which computes as a Python int does.

An int64 would wrap in `1 / 2 ** step`, refuse `10 ** -step`, and make `(step > 3) + (step > 6)` a bool. So arithmetic
is done in float64, and the integer is made only where one is needed, as for an index.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitgrad.errors import error
from jitgrad.follow import followed
from jitgrad.follow.calls import follows_special
from jitgrad.graph.node import Node, Shape
from jitgrad.trace.array import as_array, check, lift
from jitgrad.trace.inputs import flatten
from jitgrad.trace.operand import Operand, replacing
from jitgrad.trace.scope import active

_INTEGER = np.dtype(np.int64)
_GROWING = {np.power, np.left_shift, np.multiply, np.square}
_ARITHMETIC = {np.add, np.subtract, np.floor_divide, np.negative, np.positive, np.absolute, np.sign, *_GROWING}
_CHOOSING = {np.minimum, np.maximum, np.clip, np.where}
_NEEDING_INTEGERS = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.right_shift, np.gcd, np.lcm, np.ldexp}
_INEXACT = "a schedule needs an integer here, but has a fraction or a number above 2**53: compute with floats"


def _kind(x: Any) -> str:
    return x.dtype.kind if hasattr(x, "dtype") else np.result_type(type(x) if np.isscalar(x) else np.asarray(x)).kind


def value_of(x: Any) -> Any:
    """A schedule's result as an ordinary array or number."""
    return x.value if isinstance(x, StepNumber) else x


def _floating(x: Any) -> Any:
    x = value_of(x)
    if x is None or _kind(x) == "f":
        return x
    return x.astype(np.float64) if isinstance(x, Operand) else np.asarray(x, np.float64)


class StepNumber(NDArrayOperatorsMixin, Operand):
    """A number inside a schedule. An integer is held as a float, and a `grown` one may no longer be exact."""

    __hash__ = object.__hash__

    def __init__(self, value: Any, integer: bool = False, grown: bool = False) -> None:
        self.integer, self.grown = integer or _kind(value) in "iu", grown
        self.value = _floating(value) if self.integer else value

    @property
    def shape(self) -> Shape:
        return np.shape(self.value)

    @property
    def dtype(self) -> np.dtype:
        return _INTEGER if self.integer else self.value.dtype

    def exact(self) -> Any:
        """The value in its own dtype."""
        if not self.integer:
            return self.value
        if self.grown:
            inexact = np.any(~(abs(self.value) <= 2.0**53) | (self.value != np.floor(self.value)))
            if active.scope:
                check(as_array(inexact), as_array(0), OverflowError, _INEXACT)
            elif inexact:
                raise error(OverflowError, _INEXACT)
        return self.value.astype(_INTEGER)

    def astype(self, dtype: Any, *options: Any, **others: Any) -> Any:
        return StepNumber((self.value if np.dtype(dtype).kind == "f" else self.exact()).astype(dtype))

    def _read(self) -> Node:
        return lift(self.exact())

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        value = self.exact()
        return value._concrete(use, advice, exact) if isinstance(value, Operand) else np.array(value)

    def __float__(self) -> float:
        return float(self.value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("out", [None])[0], StepNumber):
            del kwargs["out"]  # `step += 1` rebinds the name, as it does for an int
        integers = all(_kind(x) != "f" for x in inputs)
        if method != "__call__" or kwargs or ufunc in _NEEDING_INTEGERS or (ufunc in (np.mod, np.fmod) and integers):
            return _exactly(getattr(ufunc, method), inputs, kwargs)
        if ufunc is np.left_shift:
            return inputs[0] * 2 ** inputs[1]
        return _in_floats(ufunc, (), inputs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in _CHOOSING and len(args) == 3 and not kwargs:
            return _in_floats(function, args[:1], args[1:]) if function is np.where else _in_floats(function, (), args)
        if any(isinstance(x, StepNumber) for x in flatten((args, kwargs))[0]):
            return _exactly(function, args, kwargs)
        return self.value.__array_function__(function, (np.ndarray,), args, kwargs)  # it was given as `like`


@follows_special(StepNumber, "__float__")
def _as_float(number: StepNumber) -> StepNumber:
    return number.astype(np.float64)


def _exactly(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = replacing((args, kwargs), StepNumber, StepNumber.exact)
    result = function(*args, **kwargs)
    return StepNumber(result) if hasattr(result, "dtype") else result


def _in_floats(function: Callable[..., Any], conditions: Any, numbers: Any) -> Any:
    kinds = {_kind(x) for x in numbers if x is not None}
    with np.errstate(over="ignore"):  # `1 / inf` is the right limit
        result = function(*map(value_of, conditions), *map(_floating, numbers))
    if isinstance(result, tuple):
        return tuple(StepNumber(x, "f" not in kinds, grown=True) for x in result)
    if function in _CHOOSING and kinds == {"b"}:
        return StepNumber(result != 0)
    integer = "f" not in kinds and function in _ARITHMETIC | _CHOOSING
    return StepNumber(result, integer, function in _GROWING or any(getattr(x, "grown", False) for x in numbers))


def at_step(schedule: Callable[..., Any], step: Any, *rate: Any) -> Any:
    """`schedule(step, *rate)`, with Python's arithmetic on a step that is an array of integers."""
    if isinstance(step, StepNumber) or not hasattr(step, "dtype"):
        return followed(schedule)(step, *rate)
    return value_of(followed(schedule)(*map(StepNumber, (step, *rate))))

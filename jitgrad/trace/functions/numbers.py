"""Python's operators on weak arrays, which stand for Python's bools, ints and floats.

An int is held as an int64, and Python's never wraps. Where a result could differ from Python's, a check runs with the
program, unless the ranges of the operands rule that out. It raises what Python would, or else OverflowError, which
says that Python has an answer that a traced number cannot give.

Floats that follow from ints alone are checked too. Any other is a quantity that may be differentiated: it divides by
zero and overflows as NumPy's floats do.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.elementwise import COMPARISONS
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.symbolic import derived, integer
from jitgrad.trace.array import Array, check, check_range, lift
from jitgrad.trace.assumptions import may_be_caught
from jitgrad.trace.integers import RULES, Interval, absolute, at_corners, interval
from jitgrad.trace.operand import BY_OPERATOR, dispatch, implements, is_weak, python_type
from jitgrad.trace.rows import grouped
from jitgrad.trace.scope import active, current

# No checked result reaches `LARGEST`. From there, steps of `_SMALL` would take days to wrap, so they need no check.
LARGEST, _SMALL = 2**62, 2**16

_FLOAT = np.dtype(np.float64)
_ANY_FLOAT = Interval(-math.inf, math.inf)
_TOO_LARGE = "a Python int is too large for the 64 bits that hold it here"
_DIVISIONS = (np.divide, np.floor_divide, np.remainder)
_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_MONOTONIC: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: operator.pos,
}
_GROWING: dict[np.ufunc, str] = {ufunc: ufunc.__name__ for ufunc in (np.add, np.subtract, np.multiply, np.power)}
_GROWING[np.left_shift] = "bitwise_left_shift"


def _range(x: Any) -> Interval | None:
    """The range of a number, or None for a float that does not follow from ints."""
    if type(x) is not Array:
        return Interval(x, x) if x == x else _ANY_FLOAT
    return x.node.memo.get(_range) if x.dtype.kind == "f" else interval(lift(x))


def raise_if(failed: Any, kind: type[Exception], message: str) -> None:
    check(failed, Array(build.constant(0, build.INDEX)), kind, message)


def _require_divisor(x: Any) -> None:
    """Any other float gives infinity, as NumPy's does, unless a handler is waiting for the exception."""
    if known.holds(0) if (known := _range(x)) else may_be_caught():
        raise_if(Array(lift(x, _FLOAT)) == 0, ZeroDivisionError, "division by zero")


def _float_power(base: Array, exponent: Array, result: Any, a: Interval, b: Interval, whole: bool) -> Interval | None:
    if a.holds(0) and b.low < 0:
        raise_if((base == 0) & (exponent < 0), ZeroDivisionError, "zero cannot be raised to a negative power")
    if a.low < 0 and not whole:
        raise_if((base < 0) & (np.floor(exponent) < exponent), OverflowError, "the power is a complex number")
    with contextlib.suppress(OverflowError, ZeroDivisionError):
        sizes = at_corners(lambda x, y: float(x) ** y, absolute(a), b)
        if math.isfinite(sizes.high):
            return sizes if a.low >= 0 else Interval(-sizes.high, sizes.high)
    raise_if(np.isinf(result) & np.isfinite(base) & np.isfinite(exponent), OverflowError, "the power is too large")
    return None


def _on_floats(ufunc: np.ufunc, operands: tuple[Any, ...], ranges: list[Any]) -> Array:
    floats = [Array(lift(x, _FLOAT)) for x in operands]
    result = ufunc(*floats[:-1], floats[-1] if type(operands[-1]) is Array else derived(float, operands[-1]))
    last = ranges[-1]
    if ufunc is np.power:
        whole = python_type(operands[1]) is not float or (last.low == last.high and last.low % 1 == 0)
        known = _float_power(floats[0], floats[1], result, ranges[0], last, whole)
    elif not all(derived(math.isfinite, end) for ends in ranges for end in ends):
        known = None
    elif ufunc in _MONOTONIC or (ufunc is np.divide and not last.holds(0)):
        known = at_corners(
            _MONOTONIC.get(ufunc, operator.truediv), *(at_corners(partial(derived, float), x) for x in ranges)
        )
    else:
        known = absolute(last) if ufunc is np.absolute else None
    if result.dtype.kind == "f":
        result.node.memo[_range] = known or _ANY_FLOAT
    return result


def _on_ints(ufunc: np.ufunc, operands: tuple[Any, ...], ranges: list[Any]) -> Any:
    ints = [Array(lift(x, build.INDEX)) for x in operands]
    if ufunc in (np.left_shift, np.right_shift):
        check_range(ints[1], 0, 2**63, ValueError, "negative shift count")
    if ufunc in _GROWING:
        known = RULES[_GROWING[ufunc]](*(interval(x.node) for x in ints))
        counts = ufunc in (np.add, np.subtract) and min(x.magnitude for x in ranges) <= _SMALL
        near_limit = any(x.magnitude >= LARGEST and x.low == x.high for x in ranges)
        if (near_limit or not counts) and not (known and known.magnitude < LARGEST):
            a, b = (Array(lift(x, _FLOAT)) for x in ints)
            estimate = a * np.exp2(b) if ufunc is np.left_shift else ufunc(a, b)
            raise_if(abs(estimate) >= float(LARGEST), OverflowError, _TOO_LARGE)
    if ufunc is np.power and type(operands[1]) is Array:
        if type(operands[0]) is int and operands[0] == -1:
            return 1 - 2 * (ints[1] & 1)
        return np.power(ints[0], np.maximum(ints[1], 0) if ranges[1].low < 0 else ints[1])
    return ufunc(*ints[:-1], ints[-1] if type(operands[-1]) is Array else integer(operands[-1]))


def _gives_float(exponent: Any, known: Interval) -> bool:
    """Whether a power of ints is a float. Its type follows the exponent's sign, which therefore has to be settled."""
    if type(exponent) is not Array:
        return bool(exponent < 0)
    node = lift(exponent, build.INDEX)
    negative = known.low < 0 and (known.high <= 0 or node.op == "negative")
    low, high = (-(2**63), 1) if negative else (0, 2**63)
    check_range(Array(node), low, high, OverflowError, "a power of Python ints changes its type at the exponent {}")
    return negative


def _compares_data(flag: Node) -> bool:
    """Whether a bool comes from floats that do not follow from ints. Those are masks to their author, so ~ negates."""
    bools = ancestors([flag], lambda x: x.dtype == build.BOOL and x.primitive.elementwise)
    compared = [x.inputs for x in bools if x.op in COMPARISONS and x.inputs[0].dtype.kind == "f"]
    return any(_range not in a.memo | b.memo for a, b in compared)


def _exactly(ufunc: np.ufunc, *operands: Any) -> Array:
    types, ranges = set(map(python_type, operands)), [_range(x) or _ANY_FLOAT for x in operands]
    if ufunc in _DIVISIONS:
        _require_divisor(operands[1])
    if float in types or ufunc is np.divide or (ufunc is np.power and _gives_float(operands[1], ranges[1])):
        result = _on_floats(ufunc, operands, ranges)
    elif ufunc.__name__ in COMPARISONS:
        result = ufunc(*(Array(lift(x, build.INDEX)) if type(x) is Array else integer(x) for x in operands))
    elif types == {bool} and (ufunc in _BITWISE or (ufunc is np.invert and _compares_data(lift(operands[0])))):
        result = ufunc(*operands)
    else:
        result = _on_ints(ufunc, operands, ranges)
    return Array(result.node, weak=True)


_EXACT: dict[np.ufunc, Callable[..., Array]] = {}  # one function for each, by which eager code knows the call again


@implements(is_weak)
def operate(ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """What Python's operator for `ufunc` gives, for operands that are all weak."""
    for x in operands:
        if python_type(x) is complex:
            if ufunc in _ORDERINGS:
                raise error(TypeError, "Python's complex numbers have no order: compare their .real or abs()")
            break
        if not active.scope or (type(x) is Array and x.node.dtype.kind == "f" and _range not in x.node.memo):
            break
    else:
        return current().trace.call(_EXACT.setdefault(ufunc, partial(_exactly, ufunc)), operands, {})
    if ufunc in _DIVISIONS and type(operands[1]) is Array and active.scope and operands[1].dtype.kind != "c":
        _require_divisor(operands[1])
    result = dispatch(ufunc, operands, BY_OPERATOR)
    if type(result) is Array:
        result.weak = True
    return result


def to_int(x: Any) -> Array:
    """Python's `int` of a traced scalar, as a weak int."""
    value = Array(lift(x))
    if value.shape:
        raise error(TypeError, f"only a scalar converts to a Python int, not an array of shape {value.shape}")
    if value.dtype.kind == "c":
        raise error(TypeError, "a complex number does not convert to a Python int: take its .real")
    if value.dtype.kind == "f":
        if not ((known := _range(value)) and known.magnitude < LARGEST):
            raise_if(value != value, ValueError, "cannot convert float NaN to integer")
            raise_if(abs(value) >= float(LARGEST), OverflowError, _TOO_LARGE)
    else:
        check_range(value, -LARGEST, LARGEST, OverflowError, _TOO_LARGE)
    return Array(lift(value, build.INDEX), weak=True)


def total(items: Iterable[Any], start: Any = 0) -> Any:
    """Python's `sum`, with one reduction for all the rows of each stacked result."""
    groups = grouped(items)[0]
    result = sum((group.first for group in groups), start)
    for rest in (Array(group.stacked)[1:] for group in groups if group.stacked is not None):
        if python_type(result) is int and interval(rest.node).magnitude * len(rest) >= LARGEST:
            raise_if(abs(rest.astype(_FLOAT)).sum() >= float(LARGEST), OverflowError, _TOO_LARGE)
        part = rest.any(0) if result.dtype == build.BOOL else rest.sum(0, result.dtype)
        result = result + Array(part.node, is_weak(result))
    return result


def _rounded_float(x: Any, digits: int) -> Any:
    """Python rounds the exact value, where NumPy rounds a product that may itself have been rounded to a tie."""
    scale = 10.0 ** abs(digits)
    scaled = x * scale if digits >= 0 else x / scale
    half, head = np.floor(scaled) + 0.5, x.astype(np.float32).astype(_FLOAT)
    excess = (head * scale - half) + (x - head) * scale if digits >= 0 else x - half * scale
    whole = np.where((scaled == half) & (excess != 0), np.floor(half + 0.5 * np.sign(excess)), np.rint(scaled))
    return np.where(abs(scaled) < 2.0**52, whole / scale if digits >= 0 else whole * scale, x)


@implements(round)
def rounded(x: Any, digits: Any = None) -> Any:
    if python_type(x) is complex:
        raise error(TypeError, "a Python complex cannot be rounded: round its parts, or use np.round")
    if digits is None:
        whole = np.rint(x) if x.dtype.kind == "f" else x
        return whole.astype(np.int64) if x.shape else to_int(whole)
    digits = operator.index(digits)
    if python_type(x) is float:
        return Array(_rounded_float(Array(lift(x)), digits).node, weak=True)
    if not is_weak(x):
        return np.round(x, digits)
    if digits >= 0:
        return +x
    unit = 10**-digits
    count, rest = divmod(x, unit)
    return (count + (2 * rest + count % 2 > unit)) * unit

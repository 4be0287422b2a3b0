"""`math`, and the builtins that give Python's numbers. A traced result is weak, so it meets arrays as they do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow.calls import DIRECT, follows, holds_traced, special, used
from jitgrad.follow.operators import BINARY, truth
from jitgrad.follow.table.type_tests import example
from jitgrad.graph import build
from jitgrad.graph.special import ON_ARRAYS
from jitgrad.graph.symbolic import Symbolic, derived, integer
from jitgrad.trace.array import Array, carries_gradient, lift
from jitgrad.trace.functions.numbers import raise_if, to_int
from jitgrad.trace.operand import Operand, python_type
from jitgrad.trace.rows import rows
from jitgrad.trace.scope import ENDED, active, current

_FLOAT = np.dtype(np.float64)
_WIDEST = {"b": build.BOOL, "i": build.INDEX, "u": build.INDEX, "f": _FLOAT, "c": np.dtype(complex)}


def has_value(x: Any) -> bool:
    """Whether Python can have a value as it is, with no gradient lost and no trace tied to it."""
    if not isinstance(x, Operand) or active.scope is None or getattr(x, "scope", None) is ENDED:
        return True
    return active.scope.eager and not carries_gradient(lift(x))


def _number(x: Any, dtype: np.dtype) -> Array:
    return Array(build.reshape(lift(x, dtype), ()), weak=True)


def weak(x: Any, dtype: np.dtype | None = None) -> Any:
    """A traced array of one element as Python's number. Eager code gets an int or a bool itself."""
    dtype = dtype or _WIDEST[x.dtype.kind]
    result = x if x.weak and x.dtype == dtype else current().trace.call(_number, (x, dtype), {})
    return result.item() if dtype.kind not in "fc" and current().eager else result


def require_number(x: Any) -> None:
    if getattr(x, "shape", ()):
        float(example(x))  # NumPy's versions differ on an array of one element


@follows(float)
def _float(original: Any, x: Any = 0.0, /) -> Any:
    if method := special(x, "__float__"):
        return method()
    if has_value(x := used(x)):
        return derived(float, x) if type(x) is Symbolic else NotImplemented
    require_number(x)
    return weak(x, _FLOAT)


@follows(int)
def _int(original: Any, x: Any = 0, /, *args: Any, **kwargs: Any) -> Any:
    if method := special(x, "__int__"):
        return method()
    if type(x) is Symbolic and not (args or kwargs):
        return integer(x)
    if not isinstance(x := used(x), Operand) or args or kwargs or not active.scope or active.scope.eager:
        return NotImplemented
    require_number(x)
    return x if python_type(x) is int else to_int(Array(build.reshape(lift(x), ())))


follows(bool)(lambda original, x=False, /: truth(x))


@follows(abs, round)
def _by_method(original: Any, *args: Any, **kwargs: Any) -> Any:
    if args and (method := special(args[0], f"__{original.__name__}__")):
        return method(*args[1:], *kwargs.values())
    if original is round and len(args) == 1 and not kwargs and type(args[0]) is Array and not args[0].shape:
        return weak(round(args[0]))
    return NotImplemented


@follows(pow, divmod)
def _by_operators(original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs:
        return NotImplemented
    if original is pow:
        return BINARY["pow"](*args)
    return method(args[1]) if (method := special(args[0], "__divmod__")) else NotImplemented


@follows(Operand.item)
def _item(original: Any, x: Operand, *key: Any) -> Any:
    if key:
        key = key[0] if isinstance(key[0], tuple) else key
        x = x[key] if len(key) > 1 else x.ravel()[key]
    if has_value(x) or x.size != 1:
        return original(x) if x.size == 1 else example(x).item()
    return weak(x)


@follows(Operand.tolist)
def _to_list(original: Any, x: Operand) -> Any:
    if has_value(x):
        return NotImplemented
    if not x.shape:
        return weak(x)
    if x.ndim > 1:
        return [_to_list(original, row) for row in x]
    return [weak(y) for y in x] if current().trace.eager else rows(lift(x, _WIDEST[x.dtype.kind]), weak=True)


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (np.floor(x) == x)


def _gamma(x: Any) -> Any:
    return np.where((x < 0) & (np.floor(x) % 2 == 1), -1, 1) * np.exp(ON_ARRAYS["gammaln"](x))


def _remainder(x: Any, y: Any) -> Any:
    rest = np.fmod(x, y)
    is_odd = abs(np.fmod(x, 2 * y)) >= abs(y)
    is_up = (abs(rest) > abs(y) - abs(rest)) | ((abs(rest) == abs(y) - abs(rest)) & is_odd)
    return np.where(is_up, rest - np.copysign(y, rest), rest)


def _outside_power(x: Any, y: Any) -> Any:
    return np.isfinite(x) & np.isfinite(y) & (((x == 0) & (y < 0)) | ((x < 0) & (np.floor(y) != y)))


def _outside_division(x: Any, y: Any) -> Any:
    return (np.isinf(x) & (y == y)) | ((y == 0) & (x == x))


def _is_close(a: Any, b: Any, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    bound = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | (np.isfinite(a) & np.isfinite(b) & (abs(a - b) <= bound))


_RENAMED = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_RENAMED |= {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}
_SAME = "exp exp2 expm1 log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh fabs copysign fmod degrees radians"
_SAME += " isnan isinf isfinite modf frexp nextafter"
DEFINITIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, _RENAMED.get(name, name)) for name in (*_SAME.split(), *_RENAMED)},
    **{"erf": ON_ARRAYS["erf"], "erfc": ON_ARRAYS["erfc"], "gamma": _gamma},
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, ON_ARRAYS["gammaln"](x)),
    "log": np.log,
    "hypot": lambda *sides: functools.reduce(np.hypot, sides[1:], abs(sides[0])),
    "remainder": _remainder,
    "isclose": _is_close,
    "ldexp": lambda x, i: np.ldexp(x, np.clip(i, -(2**20), 2**20).astype(np.int64)),
}
# Where each raises ValueError.
_OUTSIDE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("log", "log2", "log10"), lambda x: x <= 0),
    **dict.fromkeys(("sin", "cos", "tan"), np.isinf),
    **dict.fromkeys(("asin", "acos"), lambda x: abs(x) > 1),
    **dict.fromkeys(("fmod", "remainder"), _outside_division),
    "log1p": lambda x: x <= -1,
    "sqrt": lambda x: x < 0,
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
    "pow": _outside_power,
    "gamma": _is_pole,
    "lgamma": lambda x: _is_pole(x) & np.isfinite(x),
}
_NOT_FLOATS = (math.modf, math.frexp, math.isnan, math.isinf, math.isfinite, math.isclose)  # as their results
_OVERFLOWING = frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "pow", "gamma", "lgamma", "ldexp"})


def _computed(name: str, *operands: Any, **options: Any) -> Any:
    floats = [Array(_number(x, _FLOAT).node) for x in operands]
    if name in _OUTSIDE:
        raise_if(_OUTSIDE[name](*floats), ValueError, "math domain error")
    is_constant_power = name == "pow" and operands[1].__class__ in (int, float)
    result = np.power(floats[0], operands[1]) if is_constant_power else DEFINITIONS[name](*floats, **options)
    if name in _OVERFLOWING:
        overflows = functools.reduce(np.bitwise_and, map(np.isfinite, floats), np.isinf(result))
        raise_if(overflows, OverflowError, "math range error")
    return [_number(x, _WIDEST[x.dtype.kind]) for x in (result if type(result) is tuple else [result])]


@follows(*(getattr(math, name) for name in DEFINITIONS))
def _math(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not DIRECT.issuperset(map(type, args)):
        args = tuple(method() if (method := special(x, "__float__")) else used(x) for x in args)
    if all(map(has_value, (*args, *kwargs.values()))):
        return original(*args, **kwargs) if kwargs or original in _NOT_FLOATS else derived(original, *args)
    if original is math.log and len(args) == 2:
        logarithm, unit = (_math(original, x) for x in args)
        if isinstance(unit, Operand):
            raise_if(unit == 0, ZeroDivisionError, "division by zero")
        return logarithm / unit
    for x in args:
        require_number(x)
    results = tuple(map(weak, current().trace.call(_computed, (original.__name__, *args), kwargs, np.add)))
    return results if len(results) > 1 else results[0]


@follows(math.floor, math.ceil, math.trunc)
def _whole(original: Any, x: Any, /) -> Any:
    if method := special(x, f"__{original.__name__}__"):
        return method()
    if not isinstance(x := used(x), Operand):
        return NotImplemented
    return int(x) if (result := _int(int, x := getattr(np, original.__name__)(x))) is NotImplemented else result


@follows(math.dist)
def _distance(original: Any, p: Any, q: Any, /) -> Any:
    if not holds_traced((p, q)):
        return NotImplemented
    original([0] * len(p), [0] * len(q))
    return _math(math.hypot, *(a - b for a, b in zip(used(p), used(q))))

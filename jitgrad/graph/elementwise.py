"""The elementwise primitives, a row each: the NumPy function, the kernel expression and the derivative.

Operands arrive with one shape and one dtype (a condition apart). A kernel expression uses Python's operators and
functions that each backend supplies, and no literals, which would widen float32. A derivative takes the gradient of
the result, the result and the inputs, and returns one gradient an input; it is plain NumPy code, so it can itself be
traced and differentiated.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jitgrad.graph.special import FOR_SCIPY, ON_ARRAYS, like_numpy
from jitgrad.graph.threefry import threefry

_erf, _erfc, _gammaln, _digamma, _zeta = (ON_ARRAYS[name] for name in ("erf", "erfc", "gammaln", "digamma", "zeta"))


class Elementwise(NamedTuple):
    function: Callable[..., Any]
    expression: str
    derivative: Callable[..., tuple[Any, ...]] | None = None  # None where the result is piecewise constant


def _larger(dy: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    share = np.where(a == b, 0.5 * dy, dy)
    return np.where(a < b, 0, share), np.where(b < a, 0, share)


def _power(dy: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    # The inner choices keep 0 ** 0 and 0 ** b away from 0 * inf.
    by_base = dy * b * a ** np.where((b == 0) & (a == 0), 1, b - 1)

    def by_exponent() -> Any:
        is_flat = (a == 0) & (b > 0)  # where `y * log(a)` is zero. Up to `b == 1` its own slope is infinite
        return np.where(is_flat & (b <= 1), _at_kink(dy.real, a.real), dy * y * np.log(np.where(is_flat, 1, a)))

    return by_base, by_exponent


def _arctan2(dy: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    length = np.hypot(a, b)  # the squares alone may overflow or vanish
    return dy * (b / length / length), -dy * (a / length / length)


@like_numpy
def absorbing_multiply(a: Any, b: Any) -> Any:
    """A product in which zero wins over infinity and NaN."""
    return np.where(a == 0, a, np.where(b == 0, b, a * b))


@like_numpy
def undefined(x: Any) -> Any:
    """NaN. Its transpose, which forward mode takes, lets a direction that moves nothing pass."""
    return x * np.nan


@like_numpy
def undefined_unless_zero(x: Any) -> Any:
    return np.where(x == 0, x, np.nan)


AT_KINKS = {f.__name__: f for f in (absorbing_multiply, undefined, undefined_unless_zero)}


@like_numpy
def zeroed(x: Any) -> Any:
    """Zeros, with the derivatives of `x`. What follows from them folds away once nothing will differentiate it."""
    return np.zeros_like(x)


def _at_kink(dy: Any, zero: Any) -> Any:
    """The gradient at a kink is zero. Its own derivatives are NaN, in each direction that moves the input off zero.

    `expm1` is zero at zero, and none of its derivatives is.
    """
    return absorbing_multiply(np.expm1(zeroed(zero)), undefined(dy))


def _absolute(dy: Any, y: Any, x: Any) -> tuple[Any]:
    return (np.where(x == 0, _at_kink(dy, x), dy * np.sign(x)),)


def _copysign(dy: Any, y: Any, a: Any, b: Any) -> tuple[Any, None]:
    return _absolute(dy * np.sign(y), y, a)[0], None


def _hypot(dy: Any, y: Any, *sides: Any) -> tuple[Any, ...]:
    return tuple(np.where(y == 0, _at_kink(dy, side), dy * (side / y)) for side in sides)


def _erf_slope(x: Any) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-(x * x))


def _trigamma(x: Any) -> Any:
    """The sum that `zeta` takes starts above zero, so the rest is reflected."""
    negative = x <= 0
    total = _zeta(2, np.where(negative, 1 - x, x))
    pole = math.pi / np.sin(math.pi * np.where(negative, x - np.rint(x), 0.5))
    return np.where(negative, pole * pole - total, total)


def _ldexp(x: Any, exponent: Any) -> Any:
    return np.ldexp(x, exponent.astype(np.int32))


def _quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _from_scipy(name: str) -> Elementwise:
    """`libraries.special` puts a marker with the derivative around it."""
    return Elementwise(lambda x: getattr(importlib.import_module("scipy.special"), name)(x), name + "({0})")


_NAN = "({0} - {0}) / ({0} - {0})"

ELEMENTWISE = {
    "add": Elementwise(np.add, "{0} + {1}", lambda dy, y, a, b: (dy, dy)),
    "subtract": Elementwise(np.subtract, "{0} - {1}", lambda dy, y, a, b: (dy, -dy)),
    "multiply": Elementwise(np.multiply, "{0} * {1}", lambda dy, y, a, b: (dy * b, dy * a)),
    "divide": Elementwise(np.divide, "{0} / {1}", lambda dy, y, a, b: (dy / b, -(dy / b) * y)),
    "negative": Elementwise(np.negative, "-{0}", lambda dy, y, x: (-dy,)),
    "absolute": Elementwise(np.absolute, "absolute({0})", _absolute),
    "copysign": Elementwise(np.copysign, "copysign({0}, {1})", _copysign),
    "maximum": Elementwise(np.maximum, "where({0} != {0}, {0}, where({0} > {1}, {0}, {1}))", _larger),
    "minimum": Elementwise(
        np.minimum, "where({0} != {0}, {0}, where({0} < {1}, {0}, {1}))", lambda dy, y, a, b: _larger(dy, y, b, a)
    ),
    "fmod": Elementwise(np.fmod, "fmod({0}, {1})", lambda dy, y, a, b: (dy, -dy * np.rint((a - y) / b))),
    "quotient": Elementwise(_quotient, "quotient({0}, {1})"),  # of integers, rounded toward zero
    "power": Elementwise(np.power, "power({0}, {1})", _power),
    "sqrt": Elementwise(np.sqrt, "sqrt({0})", lambda dy, y, x: (0.5 * dy / y,)),
    "cbrt": Elementwise(np.cbrt, "cbrt({0})", lambda dy, y, x: (dy / (3 * y * y),)),
    "hypot": Elementwise(np.hypot, "hypot({0}, {1})", _hypot),
    "exp2": Elementwise(np.exp2, "exp2({0})", lambda dy, y, x: (dy * y * math.log(2),)),
    "exp": Elementwise(np.exp, "exp({0})", lambda dy, y, x: (dy * y,)),
    "expm1": Elementwise(np.expm1, "expm1({0})", lambda dy, y, x: (dy * np.exp(x),)),
    "log": Elementwise(np.log, "log({0})", lambda dy, y, x: (dy / x,)),
    "log1p": Elementwise(np.log1p, "log1p({0})", lambda dy, y, x: (dy / (1 + x),)),
    "tanh": Elementwise(np.tanh, "tanh({0})", lambda dy, y, x: (dy * (1 - y * y),)),
    "sinh": Elementwise(np.sinh, "sinh({0})", lambda dy, y, x: (dy * np.cosh(x),)),
    "cosh": Elementwise(np.cosh, "cosh({0})", lambda dy, y, x: (dy * np.sinh(x),)),
    "arcsinh": Elementwise(np.arcsinh, "asinh({0})", lambda dy, y, x: (dy / np.hypot(x, 1),)),
    "arccosh": Elementwise(np.arccosh, "acosh({0})", lambda dy, y, x: (dy / np.sqrt(x - 1) / np.sqrt(x + 1),)),
    "arctanh": Elementwise(np.arctanh, "atanh({0})", lambda dy, y, x: (dy / ((1 - x) * (1 + x)),)),
    "sin": Elementwise(np.sin, "sin({0})", lambda dy, y, x: (dy * np.cos(x),)),
    "cos": Elementwise(np.cos, "cos({0})", lambda dy, y, x: (-dy * np.sin(x),)),
    "tan": Elementwise(np.tan, "tan({0})", lambda dy, y, x: (dy * (1 + y * y),)),
    "arcsin": Elementwise(np.arcsin, "asin({0})", lambda dy, y, x: (dy / np.sqrt((1 - x) * (1 + x)),)),
    "arccos": Elementwise(np.arccos, "acos({0})", lambda dy, y, x: (-dy / np.sqrt((1 - x) * (1 + x)),)),
    "arctan": Elementwise(np.arctan, "atan({0})", lambda dy, y, x: (dy / (1 + x * x),)),
    "arctan2": Elementwise(np.arctan2, "atan2({0}, {1})", _arctan2),
    "erf": Elementwise(_erf, "erf({0})", lambda dy, y, x: (dy * _erf_slope(x),)),
    "erfc": Elementwise(_erfc, "erfc({0})", lambda dy, y, x: (-dy * _erf_slope(x),)),
    "mills_ratio": Elementwise(ON_ARRAYS["mills_ratio"], "mills_ratio({0})", lambda dy, y, x: (dy * (x * y - 1),)),
    "gammaln": Elementwise(_gammaln, "gammaln({0})", lambda dy, y, x: (dy * _digamma(x),)),
    "digamma": Elementwise(_digamma, "digamma({0})", lambda dy, y, x: (dy * _trigamma(x),)),
    "zeta": Elementwise(_zeta, "zeta({0}, {1})", lambda dy, y, s, x: (None, -dy * s * _zeta(s + 1, x))),
    **{f.__name__: _from_scipy(f.__name__) for f in FOR_SCIPY},
    "ldexp": Elementwise(_ldexp, "ldexp({0}, {1})", lambda dy, y, x, exponent: (_ldexp(dy, exponent), None)),
    "nextafter": Elementwise(np.nextafter, "nextafter({0}, {1})", lambda dy, y, a, b: (dy, None)),
    "absorbing_multiply": Elementwise(
        absorbing_multiply,
        "where({0} == -{0}, {0}, where({1} == -{1}, {1}, {0} * {1}))",
        lambda dy, y, a, b: (absorbing_multiply(dy, b), absorbing_multiply(dy, a)),
    ),
    "undefined": Elementwise(undefined, _NAN, lambda dy, y, x: (undefined_unless_zero(dy),)),
    "undefined_unless_zero": Elementwise(
        undefined_unless_zero, f"where({{0}} == -{{0}}, {{0}}, {_NAN})", lambda dy, y, x: (undefined(dy),)
    ),
    "floor": Elementwise(np.floor, "floor({0})"),
    "ceil": Elementwise(np.ceil, "ceil({0})"),
    "trunc": Elementwise(np.trunc, "trunc({0})"),
    "rint": Elementwise(np.rint, "rint({0})"),
    "equal": Elementwise(np.equal, "{0} == {1}"),
    "not_equal": Elementwise(np.not_equal, "{0} != {1}"),
    "less": Elementwise(np.less, "{0} < {1}"),
    "less_equal": Elementwise(np.less_equal, "{0} <= {1}"),
    "greater": Elementwise(np.greater, "{0} > {1}"),
    "greater_equal": Elementwise(np.greater_equal, "{0} >= {1}"),
    "bitwise_and": Elementwise(np.bitwise_and, "{0} & {1}"),
    "bitwise_or": Elementwise(np.bitwise_or, "{0} | {1}"),
    "bitwise_xor": Elementwise(np.bitwise_xor, "{0} ^ {1}"),
    "bitwise_left_shift": Elementwise(np.left_shift, "left_shift({0}, {1})"),
    "bitwise_right_shift": Elementwise(np.right_shift, "right_shift({0}, {1})"),
    "gcd": Elementwise(np.gcd, "gcd({0}, {1})"),
    "threefry": Elementwise(threefry, "threefry({0}, {1})"),  # random bits, from a key and a counter
    "invert": Elementwise(np.invert, "~{0}"),
    "where": Elementwise(
        np.where, "where({0}, {1}, {2})", lambda dy, y, c, a, b: (None, np.where(c, dy, 0), np.where(c, 0, dy))
    ),
    # The result takes its node's dtype, so this row is also the cast.
    "copy": Elementwise(np.asarray, "{0}", lambda dy, y, x: (dy.astype(x.dtype),)),
}

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})

# Each reduction, and the elementwise primitive that combines two of its partial results.
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


@functools.cache
def neutral(reduction: str, dtype: np.dtype) -> np.generic:
    """The value that a reduction starts from."""
    if reduction in ("sum", "prod"):
        return dtype.type(reduction == "prod")
    if dtype.kind == "f":
        return dtype.type(np.inf if reduction == "min" else -np.inf)
    if dtype.kind == "b":
        return dtype.type(reduction == "min")
    return dtype.type(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min)

"""The functions that kernel expressions call, each written once for both float widths and any number of lanes.

Rarer functions go to the C library, a lane at a time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.cpu.native.vector import (
    Cell,
    Value,
    alike,
    any_lane,
    builder,
    call,
    cast,
    constant,
    fma,
    llvm_intrinsic,
    llvm_type,
    loop,
    when,
    where,
)

# Each constant in parts, whose first ones are short enough for their products with an integer to be exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_ANGLE = 1e6  # up to which those parts of pi suffice


def _by_width(x: Value, single: Any, double: Any) -> Any:
    return single if x.dtype.itemsize == 4 else double


def _integer(x: Value) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _bits(number: float, like: Value) -> int:
    return int(np.array(number, like.dtype).view(_integer(like)))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _nearest(x: Value, scale: float) -> tuple[Value, Value]:
    """`x * scale` rounded, as a float and as an integer. Adding a large constant leaves the integer in the low bits."""
    large = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, scale, large)
    return shifted - large, shifted.view(_integer(x)) - _bits(large, x)


def _two_to(n: Value, like: Value) -> Value:
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """An integer n and a small p with `exp(x) = (1 + p) * 2**n`."""
    multiple, n = _nearest(x, 1 / math.log(2))
    for part in _LN2[x.dtype.itemsize]:
        x = fma(multiple, -part, x)
    series = [1 / math.factorial(i) for i in range(2, _by_width(x, 8, 14))]
    return n, fma(x * x, _polynomial(x, series), x)


def _at_most(x: Value, limit: float) -> Value:
    return where(x > limit, limit, x)  # NaN passes


def exp(x: Value) -> Value:
    vanishes = x < _by_width(x, -104, -746)  # kept out of the arithmetic, where underflow is slow
    n, p = _exp_parts(where(vanishes, 0, _at_most(x, _by_width(x, 89, 710))))
    half = n >> 1  # two factors reach the subnormals and infinity
    return where(vanishes, 0, (p + 1) * _two_to(half, x) * _two_to(n - half, x))


def expm1(x: Value) -> Value:
    n, p = _exp_parts(where(x < -40, -40, _at_most(x, _by_width(x, 89, 710))))
    half = _two_to(n - 1, x)
    return llvm_intrinsic("copysign", where(n == 0, p, fma(p, half, half - 0.5) * 2), x)


def tanh(x: Value) -> Value:
    n, p = _exp_parts(_at_most(absolute(x), 20) * 2)
    scale = _two_to(n, x)
    grown = fma(p, scale, scale - 1)
    return llvm_intrinsic("copysign", grown / (grown + 2), x)


def log(x: Value) -> Value:
    info = np.finfo(x.dtype)
    subnormal = x < info.tiny
    # x = 2**n * (1 + f), with 1 + f between the square roots of a half and of two.
    bits = where(subnormal, x * 2.0**info.nmant, x).view(_integer(x)) - _bits(math.sqrt(0.5), x)
    n = cast(cast(bits >> info.nmant, np.int32), x.dtype)
    n = where(subnormal, n - info.nmant, n)
    f = ((bits & (2**info.nmant - 1)) + _bits(math.sqrt(0.5), x)).view(x.dtype) - 1
    s = f / (f + 2)  # log(1 + f) = 2 * arctanh(s), and 2 * s = f - s * f
    series = _polynomial(s * s, [2 / (2 * i + 3) for i in range(_by_width(x, 4, 10))])
    high, low = _LN2[x.dtype.itemsize]
    result = fma(n, high, f + fma(s, fma(s * s, series, -f), n * low))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + lost)


def _by_lane(name: str, *operands: Value) -> Value:
    values = alike(*operands)
    x, emit = values[0], builder()
    function = partial(call, name + _by_width(x, "f", ""), llvm_type(x.dtype))
    if x.lanes == 1:
        return Value(function(*(v.ir for v in values)), x.dtype)
    result = Cell(x)
    for lane in loop(constant(0, np.int32), constant(x.lanes, np.int32)):
        scalar = function(*(emit.extract_element(v.ir, lane.ir) for v in values))
        result.set(Value(emit.insert_element(result.get().ir, scalar, lane.ir), x.dtype))
    return result.get()


def _sine(name: str, quarter_turns: int, x: Value) -> Value:
    angle = cast(x, np.float64)
    multiple, n = _nearest(angle, 2 / math.pi)
    for part in _HALF_PI:
        angle = fma(multiple, -part, angle)
    r, n = cast(angle, x.dtype), cast(n, _integer(x)) + quarter_turns
    terms = range(1, _by_width(x, 6, 9))
    sine = fma(r * r * r, _polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in terms]), r)
    cosine = fma(r * r, _polynomial(r * r, [(-1) ** i / math.factorial(2 * i) for i in terms]), 1)
    value = where((n & 1) == 0, sine, cosine)
    value = where((n & 2) == 0, value, -value)
    result = Cell(value if quarter_turns else where(x == 0, x, value))  # a zero keeps its sign
    large = absolute(x) > _LARGEST_ANGLE
    with when(any_lane(large), likely=False):
        result.set(where(large, _by_lane(name, x), result.get()))
    return result.get()


def absolute(x: Value) -> Value:
    return llvm_intrinsic("fabs", x) if x.dtype.kind == "f" else where(x < 0, -x, x)


def _divided(signed: str, unsigned: str, a: Value, b: Value) -> Value:
    """The processor traps on a zero divisor and on the overflow of dividing by -1; both become division by one."""
    traps = (b == 0) | (b == -1) if a.dtype.kind == "i" else b == 0
    a, b = alike(a, where(traps, 1, b))
    return Value(getattr(builder(), signed if a.dtype.kind == "i" else unsigned)(a.ir, b.ir), a.dtype)


def quotient(a: Value, b: Value) -> Value:
    result = where(b == 0, 0, _divided("sdiv", "udiv", a, b))
    return where(b == -1, -a, result) if a.dtype.kind == "i" else result


def fmod(a: Value, b: Value) -> Value:
    return _by_lane("fmod", a, b) if a.dtype.kind == "f" else _divided("srem", "urem", a, b)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (absolute, cast, exp, expm1, fmod, log, log1p, quotient, tanh, where)},
    **{name: partial(llvm_intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: partial(_by_lane, name) for name in ("tan", "sinh", "cosh", "asin", "acos", "atan", "atan2")},
    "power": partial(_by_lane, "pow"),
    "sin": partial(_sine, "sin", 0),
    "cos": partial(_sine, "cos", 1),
}

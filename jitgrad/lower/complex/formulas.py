"""The elementary functions of `x + iy`, as NumPy code from the parts of the operands to those of the result.

They are used for values alone: gradients are taken earlier, on the complex nodes. The sign of a zero chooses the side
of a branch cut, as in NumPy, and nothing overflows on the way to a result that does not. The inverse functions follow
W. Kahan, "Branch cuts for complex elementary functions".
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Pair = tuple[Any, Any]

_FLAT = 20  # beyond this, tanh is one to the last digit of a float64


def _multiply(a: Any, b: Any, c: Any, d: Any) -> Pair:
    return a * c - b * d, a * d + b * c


def _divide(a: Any, b: Any, c: Any, d: Any) -> Pair:
    """Both sides are first divided by the larger part of the divisor."""
    is_level = abs(c) >= abs(d)
    large, small = np.where(is_level, c, d), np.where(is_level, d, c)
    ratio = np.where(large == 0, 0, small / large)
    scale = 1 / np.where(large == 0, 0, large + small * ratio)
    p, q = np.where(is_level, 1, ratio), np.where(is_level, ratio, 1)
    return (a * p + b * q) * scale, (b * p - a * q) * scale


def _scale(x: Any, y: Any) -> Any:
    """A power of two whose square brings `hypot(x, y)` well inside the normal floats."""
    info, size, one = np.finfo(x.dtype), np.maximum(abs(x), abs(y)), x.dtype.type(1)
    return np.where(size > info.max / 4, 0.5, np.where(size < info.tiny * 4, 1 / info.eps, one))


def _sqrt(x: Any, y: Any) -> Pair:
    scale = _scale(x, y)
    a, b = x * (scale * scale), y * (scale * scale)
    large = np.where(np.isinf(y), np.inf, np.sqrt(0.5 * (abs(a) + np.hypot(a, b))) / scale)
    small = np.where(large == 0, 0, np.where(np.isinf(y), np.inf, abs(y) / (2 * large)))
    return np.where(x < 0, small, large), np.copysign(np.where(x < 0, large, small), y)


def _growing(function: Callable[[Any], Any], x: Any, doubling: int = 1) -> Callable[[Any], Any]:
    """What multiplies a sine or a cosine by `exp`, `sinh` or `cosh` of `x`. A large one goes in as two factors."""
    is_large = abs(x) > math.floor(math.log(np.finfo(x.dtype).max))
    first = function(np.where(is_large, 0.5 * x, x))
    second = np.where(is_large, doubling * abs(first), 1)
    return lambda wave: np.where(wave == 0, wave * np.copysign(1, first), first * wave * second)


def _exp(x: Any, y: Any) -> Pair:
    times = _growing(np.exp, x)
    return times(np.cos(y)), times(np.sin(y))


def _expm1(x: Any, y: Any) -> Pair:
    (real, imag), half = _exp(x, y), np.sin(0.5 * y)
    return np.where(x > 1, real - 1, np.expm1(x) * np.cos(y) - 2 * half * half), imag


def _log_size(x: Any, y: Any, excess: Any) -> Any:
    """`log(hypot(x, y))`, given `x * x + y * y - 1` in a form that keeps its digits when it is small."""
    scale = _scale(x, y)
    shift = np.where(scale < 1, math.log(2), np.where(scale > 1, np.log(np.finfo(x.dtype).eps), 0))
    return np.where(abs(excess) < 0.5, 0.5 * np.log1p(excess), np.log(np.hypot(x * scale, y * scale)) + shift)


def _log(x: Any, y: Any) -> Pair:
    large, small = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    return _log_size(x, y, (large - 1) * (large + 1) + small * small), np.arctan2(y, x)


def _log1p(x: Any, y: Any) -> Pair:
    return _log_size(1 + x, y, x * (2 + x) + y * y), np.arctan2(y, 1 + x)


def _power(x: Any, y: Any, u: Any, v: Any) -> Pair:
    real, imag = _exp(*_multiply(u, v, *_log(x, y)))
    is_one, is_zero, at_zero = (u == 0) & (v == 0), (x == 0) & (y == 0), np.where(u > 0, 0, u * np.nan)
    return np.where(is_one, 1, np.where(is_zero, at_zero, real)), np.where(is_one, 0, np.where(is_zero, at_zero, imag))


def _sinh(x: Any, y: Any) -> Pair:
    return _growing(np.sinh, x, 2)(np.cos(y)), _growing(np.cosh, x, 2)(np.sin(y))


def _cosh(x: Any, y: Any) -> Pair:
    return _growing(np.cosh, x, 2)(np.cos(y)), _growing(np.sinh, x, 2)(np.sin(y))


def _tanh(x: Any, y: Any) -> Pair:
    tangent, sine, is_flat = np.tan(y), np.sinh(np.clip(x, -_FLAT, _FLAT)), abs(x) > _FLAT
    secant = 1 + tangent * tangent  # squared
    divisor = 1 / secant + sine * sine
    imag = tangent / secant * np.where(is_flat, 4 * np.exp(-2 * abs(x)), 1 / divisor)
    return np.where(is_flat, np.copysign(1, x), np.sqrt(1 + sine * sine) * sine / divisor), imag


def _turned(function: Callable[[Any, Any], Pair], x: Any, y: Any) -> Pair:
    """`-i * function(i * z)`."""
    real, imag = function(-y, x)
    return imag, -real


def _arcsinh_of_sum(a: Any, b: Any, c: Any, d: Any) -> Any:
    """`arcsinh(a * b + c * d)`. Where that sum overflows, the function is a logarithm."""
    total = a * b + c * d
    result = np.arcsinh(np.where(np.isinf(total), a / 4 * b + c / 4 * d, total))
    return np.where(np.isinf(total), result + np.copysign(math.log(4), total), result)


def _arcsin(x: Any, y: Any) -> Pair:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return np.arctan2(x, a * c - b * d), _arcsinh_of_sum(a, d, -b, c)


def _arccos(x: Any, y: Any) -> Pair:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return np.where(np.isinf(y), np.arctan2(abs(y), x), 2 * np.arctan2(a, c)), _arcsinh_of_sum(b, c, -a, d)


def _arccosh(x: Any, y: Any) -> Pair:
    angle, length = _arccos(x, y)
    return abs(length), np.copysign(angle, y)


def _arctanh(x: Any, y: Any) -> Pair:
    size = abs(x)
    distance = np.hypot(1 - size, y)  # to the pole, near which its square may vanish
    near, far = 0.5 * np.log(np.hypot(1 + size, y)) - 0.5 * np.log(distance), size / distance / distance
    real = np.where(distance < 0.5, near, 0.25 * np.log1p(4 * np.where(np.isinf(distance), 0, far)))
    rise = np.where(np.isinf(y), np.copysign(1, y), y)
    return np.copysign(real, x), 0.5 * np.arctan2(rise, 0.5 * ((1 - size) * (1 + size) - y * y))


FORMULAS: dict[str, Callable[..., Pair]] = {
    "divide": _divide,
    "power": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda x, y: _turned(_sinh, x, y),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": lambda x, y: _turned(_tanh, x, y),
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}

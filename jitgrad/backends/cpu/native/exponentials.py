"""Exponentials, logarithms and powers, and the hyperbolic functions that are made of them.

The tables of coefficients are made as `graph.special` describes.
"""

import math
from collections.abc import Callable

import numpy as np

from jitgrad.backends.native.floats import (
    absolute,
    at_most,
    bits_of,
    by_lane,
    copysign,
    exact_fma,
    integer_type,
    nearest,
    polynomial,
    rarely,
    sqrt,
    two_to,
)
from jitgrad.backends.native.vector import Value, call, cast, constant, fma, llvm_intrinsic, suffix, where
from jitgrad.graph.special import by_width

# In two parts. The first is short enough for its product with an exponent to be exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)  # the float64, and what is left

# (exp(x) - 1 - x) / x**2, on [-0.35, 0.35]
_EXP = {
    4: (0.5, 0.16666573, 0.04166655, 0.008363767, 0.0013926919),
    8: (0.5000000000000001, 0.16666666666666669, 0.04166666666662068, 0.008333333333329796, 0.0013888888918918907,
        0.00019841269864364933, 2.4801518672268355e-05, 2.7557266442353424e-06, 2.7621324269313687e-07,
        2.5101335854788522e-08),
}  # fmt: skip
# (2 * arctanh(s) / s - 2) / s**2 in s**2, on [0, 0.0295]
_ATANH = {
    4: (0.6666667, 0.40000123, 0.28550732, 0.23332913),
    8: (0.666666666666667, 0.3999999999989819, 0.28571428626570206, 0.2222221103781659, 0.18182896183483085,
        0.15331487235865734, 0.14619343453512615),
}  # fmt: skip
# The same, less two thirds and over s**2 again, for float64
_ATANH_REST = (0.4000000000000003, 0.2857142857133739, 0.2222222227161022, 0.18181808164729227,
               0.15385580823628317, 0.1328575731452747, 0.12916088513173332)  # fmt: skip


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """An integer n and a small p with `exp(x) = (1 + p) * 2**n`."""
    multiple, n = nearest(x, 1 / math.log(2))
    for part in _LN2[x.dtype.itemsize]:
        x = fma(multiple, -part, x)
    return n, _small_expm1(x)


def _small_expm1(x: Value) -> Value:
    """The even and the odd terms of the longer series are two chains, which overlap."""
    square, terms = x * x, _EXP[x.dtype.itemsize]
    if x.dtype == np.float32:
        return fma(square, polynomial(x, terms), x)
    return fma(square, fma(polynomial(square, terms[1::2]), x, polynomial(square, terms[::2])), x)


def _scaled(n: Value, p: Value) -> Value:
    half = n >> 1  # two factors reach the subnormals and infinity
    return (p + 1) * two_to(half, p) * two_to(n - half, p)


def scaled_by_instruction(n: Value, p: Value) -> Value:
    """`_scaled`, to the same bits, for a target on which LLVM has an instruction for `ldexp`."""
    n = cast(n, np.int32)
    name = f"llvm.ldexp.{suffix(p.dtype, p.lanes)}.{suffix(n.dtype, n.lanes)}"
    return Value(call(name, p.ir.type, (p + 1).ir, n.ir), p.dtype)


def exp(x: Value, scaled: Callable[[Value, Value], Value] = _scaled) -> Value:
    vanishes = x < by_width(x, -104, -746)  # kept out of the arithmetic, where underflow is slow
    return where(vanishes, 0, scaled(*_exp_parts(where(vanishes, 0, at_most(x, by_width(x, 89, 710))))))


def exp2(x: Value) -> Value:
    vanishes = x < by_width(x, -151, -1076)
    x = where(vanishes, 0, at_most(x, by_width(x, 129, 1025)))
    whole, n = nearest(x, 1)
    return where(vanishes, 0, _scaled(n, _small_expm1((x - whole) * math.log(2))))


def expm1(x: Value) -> Value:
    n, p = _exp_parts(where(x < -40, -40, at_most(x, by_width(x, 89, 710))))
    half = two_to(n - 1, x)
    return copysign(where(n == 0, p, fma(p, half, half - 0.5) * 2), x)


def tanh(x: Value) -> Value:
    n, p = _exp_parts(at_most(absolute(x), 20) * 2)
    scale = two_to(n, x)
    grown = fma(p, scale, scale - 1)
    return copysign(grown / (grown + 2), x)


def _quarter_exp(x: Value, minus: float) -> Value:
    """`(exp(abs(x)) - minus) / 4`, which is finite wherever sinh and cosh are."""
    n, p = _exp_parts(at_most(absolute(x), by_width(x, 89.5, 710.6)))
    scale = two_to(n - 2, x)
    return fma(p, scale, scale - minus / 4)


def sinh(x: Value) -> Value:
    grown = _quarter_exp(x, 1)
    value = copysign(fma(grown, 2, grown / fma(grown, 2, 0.5)), x)
    return where(absolute(x) < np.finfo(x.dtype).eps, x, where(absolute(x) > 40, copysign(grown * 2, x), value))


def cosh(x: Value) -> Value:
    quarter = _quarter_exp(x, 0)
    return fma(quarter, 2, 0.125 / quarter)


def _log_parts(x: Value) -> tuple[Value, Value, Value]:
    """For a normal x, n, f and s with `x = 2**n * (1 + f)` and `log(1 + f) = 2 * arctanh(s)`, so `2 * s = f - s * f`.

    1 + f lies between the square roots of a half and of two.
    """
    digits, lowest = np.finfo(x.dtype).nmant, bits_of(math.sqrt(0.5), x)
    bits = x.view(integer_type(x)) - lowest
    f = ((bits & (2**digits - 1)) + lowest).view(x.dtype) - 1
    return cast(cast(bits >> digits, np.int32), x.dtype), f, f / (f + 2)


def log(x: Value) -> Value:
    info = np.finfo(x.dtype)
    n, f, s = _log_parts(where(x < info.tiny, x * 2.0**info.nmant, x))
    n = where(x < info.tiny, n - info.nmant, n)
    series = polynomial(s * s, _ATANH[x.dtype.itemsize])
    high, low = _LN2[x.dtype.itemsize]
    result = fma(n, high, f + fma(s, fma(s * s, series, -f), n * low))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + lost)


def _log_of_sum(x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where that is `log(2 * x)` for an x so large that the excess may have overflowed."""
    large = x > 2.0**28
    return log1p(where(large, x, excess)) + where(large, math.log(2) - 1 / x, 0)


def asinh(x: Value) -> Value:
    a = absolute(x)
    return copysign(_log_of_sum(a, a + a * a / (1 + sqrt(fma(a, a, 1)))), x)


def acosh(x: Value) -> Value:
    t = where(x < 1, math.nan, x - 1)
    return _log_of_sum(x, t + sqrt(fma(t, t, t + t)))


def atanh(x: Value) -> Value:
    a = absolute(x)
    return copysign(0.5 * log1p((a + a) / (1 - a)), x)


def _product_parts(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product, and exactly what rounding lost."""
    product = a * b
    return product, exact_fma(a, b, -product)


def _long_log(x: Value) -> tuple[Value, Value]:
    """`log(x)` with extra digits, as a sum of two floats. The series' leading terms keep their rounding errors."""
    n, f, s = _log_parts(x)
    square, square_low = _product_parts(s, s)
    cube, cube_low = _product_parts(square, s)
    ln2, ln2_low = _LN2[x.dtype.itemsize]
    high = fma(s, 2, n * ln2)
    low = fma(n, ln2_low, fma(s, 2, n * ln2 - high))
    # What the division left over, times 1 / (1 + s), is how far it moves the logarithm.
    low = fma(exact_fma(-s, f, fma(s, -2, f)), fma(square, 1 - s, 1 - s), low)
    if x.dtype == np.float32:
        return high, fma(cube, polynomial(square, _ATANH[4]), low)
    total = exact_fma(cube, _TWO_THIRDS[0], high)
    low = low + exact_fma(cube, _TWO_THIRDS[0], high - total)
    low = fma(fma(square_low, s, cube_low), _TWO_THIRDS[0], low)
    return total, fma(cube, fma(square, polynomial(square, _ATANH_REST), _TWO_THIRDS[1]), low)


def power(x: Value, y: Value) -> Value:
    """`exp(y * log(x))`. The exponential magnifies the error of its argument, so that is never rounded."""
    a = absolute(x)
    high, low = _long_log(a)
    rough, (ln2, ln2_low) = y * (high + low), _LN2[x.dtype.itemsize]
    multiple, n = nearest(rough, 1 / math.log(2))
    p = _small_expm1(exact_fma(y, high, multiple * -ln2) + fma(y, low, multiple * -ln2_low))
    tiny = np.finfo(x.dtype).tiny

    def exceptional() -> Value:
        """The ends of the range, and the C standard's rules for other bases than finite positive ones."""
        finite = (a > 0) & (a < math.inf)
        limit = where((x != x) | (y != y), math.nan, where((a > 1) == (y > 0), constant(math.inf, x.dtype), 0))
        size = where(finite & (absolute(rough) < by_width(x, 105, 750)), _scaled(n, p), limit)
        whole = llvm_intrinsic("rint", y) == y
        odd = whole & (llvm_intrinsic("rint", y * 0.5) != y * 0.5)
        signed = where(odd, copysign(size, x), where(a == 1, 1, size))
        value = where((y == 0) | (x == 1), 1, where(finite & (x < 0) & ~whole, math.nan, signed))
        return rarely(finite & (a < tiny), lambda: by_lane("pow", x, y), value)

    ordinary = (x >= tiny) & (x < math.inf) & (absolute(rough) < by_width(x, 86, 707))
    return rarely(~ordinary, exceptional, fma(p, two_to(n, x), two_to(n, x)))

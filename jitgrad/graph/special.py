"""The special functions, each written once for NumPy arrays and for the values of a kernel.

The first argument holds the few functions that a definition may call: `NUMPY` here, or a backend's own. Besides NumPy's
names it has `fma`, and `rarely(mask, compute, default)`, a `where` that calls `compute` only if the mask asks for it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.graph import special_tables as tables

_DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)  # a float64, and what is left

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)  # B2, B4, ...
_ASYMPTOTIC = 8  # from here on, those terms of a series in 1 / x suffice

NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("absolute", "copysign", "cos", "exp", "floor", "log", "rint", "sin")},
    where=np.where,
    whole_power=np.power,
    fma=lambda a, b, c: a * b + c,
    rarely=lambda mask, compute, default: np.where(mask, compute(), default) if np.any(mask) else default,
)


def by_width(x: Any, single: Any, double: Any) -> Any:
    return single if x.dtype.itemsize == 4 else double


def polynomial(fma: Callable[..., Any], x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first. A long one runs as two chains in `x * x`, so that the processor overlaps them."""
    if len(coefficients) > 12:
        even, odd = (polynomial(fma, x * x, coefficients[start::2]) for start in (2, 1))
        return fma(fma(even, x, odd), x, coefficients[0])
    return functools.reduce(lambda total, coefficient: fma(total, x, coefficient), reversed(coefficients))


def _bernoulli(x: Any) -> list[tuple[int, float]]:
    """The Bernoulli numbers that the precision needs, each after its index."""
    return [(2 * i, number) for i, number in enumerate(BERNOULLI[: by_width(x, 4, 9)], 1)]


def _split_square(m: Any, x: Any) -> tuple[Any, Any]:
    """`exp(-x * x)` is the second result times `exp(-first)`. Rounding the square would cost hundreds of ulps."""
    grid = by_width(x, 2.0**8, 2.0**20)
    short = m.rint(x * grid) * (1 / grid)
    return short * short, polynomial(m.fma, (short - x) * (short + x), [1 / math.factorial(i) for i in range(5)])


def _scaled_tail(m: Any, x: Any) -> tuple[Any, Any]:
    """`abs(x)`, cut off where `erfc` has become zero, and `erfcx` of that."""
    x, limit = m.absolute(x), by_width(x, 10.5, 28)
    x = m.where(x > limit, limit, x)
    return x, polynomial(m.fma, (x - 3) / (x + 3), tables.ERFC[x.dtype.itemsize]) / m.fma(x, 2, 1)


def _tail(m: Any, x: Any) -> Any:
    """`erfc(abs(x))`."""
    x, scaled = _scaled_tail(m, x)
    square, rest = _split_square(m, x)
    return scaled * rest * m.exp(-square)


def erf(m: Any, x: Any) -> Any:
    far = m.absolute(x) > 1
    near = m.fma(x, polynomial(m.fma, x * x, tables.ERF[x.dtype.itemsize]), x)
    saturated = m.where(m.absolute(x) > 6, 6, x)  # keeps the tail from underflow, which is slow
    return m.rarely(far, lambda: m.copysign(1 - _tail(m, saturated), x), near)


def erfc(m: Any, x: Any) -> Any:
    tail = _tail(m, x)
    return m.where(x < 0, 2 - tail, tail)


def mills_ratio(m: Any, x: Any) -> Any:
    """The normal distribution's tail beyond `x >= 0` over its density at `x`, wherever that density is not zero."""
    return _scaled_tail(m, x * math.sqrt(0.5))[1] * math.sqrt(math.pi / 2)


def erfcx(m: Any, x: Any) -> Any:
    size, scaled = _scaled_tail(m, x)

    def asymptotic() -> Any:
        inverse, odd_factorials = 1 / x, [math.prod(range(1, 2 * n, 2)) for n in range(by_width(x, 5, 8))]
        return polynomial(m.fma, -0.5 * inverse * inverse, odd_factorials) * inverse * (1 / math.sqrt(math.pi))

    def reflection() -> Any:
        square, rest = _split_square(m, size)
        root = m.exp(0.5 * square)
        return root * (2 / rest) * root - scaled

    return m.rarely(x < 0, reflection, m.rarely(x > size, asymptotic, scaled))


def _erfinv_over_x(m: Any, gap: Any) -> Any:
    """As a function of `1 - x * x`, which the callers know to all its digits."""
    w, width = -m.log(gap), gap.dtype.itemsize

    def tail() -> Any:
        t = m.log(w)
        near = polynomial(m.fma, t - 2.75, tables.ERFINV_TAIL[width])
        far = m.rarely(t > 3.75, lambda: polynomial(m.fma, t - 5.25, tables.ERFINV_FAR[width]), near)
        return m.where(gap == 0, math.inf, far * m.sqrt(w))

    return m.rarely(w > 6, tail, polynomial(m.fma, m.fma(w, 1 / 3, -1), tables.ERFINV[width]))


def erfinv(m: Any, x: Any) -> Any:
    return x * _erfinv_over_x(m, (1 - x) * (1 + x))


def ndtri(m: Any, p: Any) -> Any:
    return (p - 0.5) * math.sqrt(8) * _erfinv_over_x(m, 4 * p * (1 - p))


def _scaled_bessel(m: Any, x: Any, order: int) -> Any:
    size, width = m.absolute(x), x.dtype.itemsize
    far, (table, tail) = size > 8, (tables.I1E, tables.I1E_TAIL) if order else (tables.I0E, tables.I0E_TAIL)
    ratio = m.where(far, 8, size) / m.where(far, size, size + 4)
    near = polynomial(m.fma, m.fma(ratio, 3, -1), table[width])
    near = near * ratio if order else m.where(size == 0, 1, near)
    return m.rarely(far, lambda: polynomial(m.fma, m.fma(ratio, 2, -1), tail[width]) / m.sqrt(size), near)


def i0e(m: Any, x: Any) -> Any:
    return _scaled_bessel(m, x, 0)


def i1e(m: Any, x: Any) -> Any:
    return m.copysign(_scaled_bessel(m, x, 1), x)


def gammaln(m: Any, x: Any) -> Any:
    """Small arguments step to 2 + t by `gamma(x + 1) = x * gamma(x)`. Large ones use Stirling's series."""
    reflected = x < -0.5
    y = m.where(reflected, -x, x)
    t, large = y - m.rint(y), y >= _ASYMPTOTIC
    below = m.rint(y) < 2
    steps = m.where(m.rint(y) == 0, m.absolute(m.fma(y, y, y)), m.where(below, y, 1))
    for step in range(1, _ASYMPTOTIC - 1):
        steps = m.where(m.rint(y) >= step + 2, steps * (y - step), steps)
    logarithm = m.log(m.where(large, y, steps))
    stepped = m.fma(t, polynomial(m.fma, t, tables.GAMMALN[x.dtype.itemsize]), m.where(below, -logarithm, logarithm))
    inverse = 1 / m.where(large, y, 1)
    series = polynomial(m.fma, inverse * inverse, [number / (n * (n - 1)) for n, number in _bernoulli(x)])
    stirling = m.fma(y - 0.5, logarithm - 1, m.fma(inverse, series, (math.log(2 * math.pi) - 1) / 2))
    value = m.where(large, stirling, stepped)

    def reflection() -> Any:
        return m.where(t == 0, math.inf, -m.log(m.absolute(y * m.sin(t * math.pi)) * (1 / math.pi)) - value)

    return m.where(m.absolute(x) == math.inf, x, m.rarely(reflected, reflection, value))


def digamma(m: Any, x: Any) -> Any:
    """Small arguments step into [1, 2) by `digamma(x + 1) = digamma(x) + 1 / x`. Large ones use a series in 1 / x."""
    y = m.where(x < 0, 1 - x, x)
    fraction, large = y - m.floor(y), y >= _ASYMPTOTIC
    # The steps are summed as one fraction, so that they share a division with the series.
    top, bottom = m.where(y < 1, -1, y * 0), m.where(y < 1, y, 1)
    for step in range(1, _ASYMPTOTIC - 1):
        taken = y >= step + 1
        top, bottom = m.where(taken, m.fma(top, y - step, bottom), top), m.where(taken, bottom * (y - step), bottom)
    ratio = m.where(large, 1, top) / m.where(large, y, bottom)
    root = float(x.dtype.type(_DIGAMMA_ROOT[0]))
    from_root = (fraction - (root - 1)) - (_DIGAMMA_ROOT[0] - root + _DIGAMMA_ROOT[1])
    stepped = m.fma(from_root, polynomial(m.fma, fraction - 0.5, tables.DIGAMMA[x.dtype.itemsize]), ratio)
    series = polynomial(m.fma, ratio * ratio, [number / n for n, number in _bernoulli(x)])
    value = m.where(large, m.log(y) - ratio * m.fma(ratio, series, 0.5), stepped)

    def reflection() -> Any:
        t = x - m.rint(x)
        return m.where(t == 0, math.nan, value - math.pi * m.cos(t * math.pi) / m.sin(t * math.pi))

    return m.rarely(x < 0, reflection, value)


def zeta(m: Any, s: Any, x: Any) -> Any:
    """Hurwitz's sum of `(x + k) ** -s` over k, for whole s > 1 and x > 0: the first terms, then Euler-Maclaurin."""
    inverse = 1 / (x + (_ASYMPTOTIC + 1))
    series: Any = 0
    for n, number in reversed(_bernoulli(x)):
        series = m.fma((s + (n - 1)) * (s + n) * (inverse * inverse), series, number / math.factorial(n))
    total = m.whole_power(inverse, s - 1) * m.fma(inverse, m.fma(s * inverse, series, 0.5), 1 / (s - 1))
    for k in range(_ASYMPTOTIC, -1, -1):
        total = total + m.whole_power(1 / (x + k), s)
    return total


_ON_ARRAYS_TOO = erf, erfc, mills_ratio, gammaln, digamma, zeta
FOR_SCIPY = erfcx, erfinv, ndtri, i0e, i1e  # only SciPy's functions lead to these, so on arrays they are SciPy's
DEFINITIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (*_ON_ARRAYS_TOO, *FOR_SCIPY)}


def like_numpy(definition: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """The function on arrays. As NumPy's own do, it hands a call that meets a traced array to that array."""

    @functools.wraps(definition)
    def function(*operands: Any) -> Any:
        for x in operands:
            if hasattr(x, "__array_function__") and not isinstance(x, np.ndarray):
                return x.__array_function__(function, (type(x),), operands, {})
        with np.errstate(all="ignore"):
            return definition(*first, *operands)

    return function


ON_ARRAYS = {f.__name__: like_numpy(f, NUMPY) for f in _ON_ARRAYS_TOO}

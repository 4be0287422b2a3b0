"""The special functions, each written once for NumPy arrays and for the values of a kernel.

The first argument holds the few functions that a definition may call: `NUMPY` here, or a backend's own. Besides NumPy's
names it has `fma`, and `rarely(mask, compute, default)`, a `where` that calls `compute` only if the mask asks for it.

A table of coefficients has the constant term first, for each width of float. It interpolates the function that its
comment names at the interval's Chebyshev points, in 50 digits (`mpmath.chebyfit`), with the fewest terms whose error is
below the float's rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

# erf(x) / x - 1 in x**2, on [0, 1]
_ERF = {
    4: (0.12837917, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-05),
    8: (0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777, 0.0052239776071164225,
        -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
        -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10),
}  # fmt: skip
# (1 + 2 * x) * exp(x**2) * erfc(x) in (x - 3) / (x + 3), on [-1, 0.56] and [-1, 0.81], beyond which erfc is zero
_ERFC = {
    4: (1.253008, -0.13562115, -0.04756233, 0.12964676, -0.11927166, 0.068292916, -0.023796154, 0.002575852,
        0.0020040749, -0.00078472536, -0.00027233514),
    8: (1.2530080582697296, -0.1356211061245807, -0.04756229435344601, 0.12964515870270693, -0.11927366341554653,
        0.06830802734575751, -0.0237705149138926, 0.0025293917890060616, 0.0018886903087594607, -0.0007798320443850716,
        -0.0001051594729330308, 0.000125098185791977, 4.948092861953475e-06, -2.0096744462661272e-05,
        -7.274871705654969e-07, 3.464237127857368e-06, 3.4890113634653304e-07, -6.05314482836576e-07,
        -1.3110966615768804e-07, 9.208593454487262e-08, 3.296891515823686e-08, -8.569093851929107e-09,
        -4.239427932041743e-09),
}  # fmt: skip
# gammaln(2 + t) / t, on [-0.5, 0.5]
_GAMMALN = {
    4: (0.42278433, 0.32246703, -0.06735326, 0.02058124, -0.0073664216, 0.0028819656, -0.0013125624, 0.0005631592),
    8: (0.42278433509846713, 0.3224670334241132, -0.06735230105319563, 0.02058080842778338, -0.007385551028935545,
        0.002890510330865901, -0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723,
        9.945761692157133e-05, -4.4923727564247656e-05, 2.050601970174762e-05, -9.45628851510172e-06,
        4.3828545383846665e-06, -1.9743106888421067e-06, 9.242852225162277e-07, -5.811277768921246e-07,
        2.7475390051909663e-07),
}  # fmt: skip
# digamma(1.5 + t) / (1.5 + t - root), on [-0.5, 0.5]
_DIGAMMA = {
    4: (0.9510559, -0.42362744, 0.24053845, -0.14840224, 0.09511622, -0.06200707, 0.03936942, -0.026048882, 0.023909071,
        -0.015906317),
    8: (0.951055876031833, -0.4236274212814605, 0.2405424842407742, -0.14840492305390884, 0.09498872445494122,
        -0.061922133273064534, 0.04076083381242074, -0.02697579675613825, 0.0179072524394512, -0.011908218001568644,
        0.007926944646403797, -0.005279964873257405, 0.003519006401502276, -0.002345267632540769, 0.0015566317474486838,
        -0.0010376374098418604, 0.0007233266279287554, -0.0004821990530566789, 0.0002272331660987376,
        -0.00015148586836773365, 0.00025968482126430747, -0.00017312261802727394),
}  # fmt: skip
_DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)  # a float64, and what is left

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)  # B2, B4, ...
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
    return [(2 * i, number) for i, number in enumerate(_BERNOULLI[: by_width(x, 4, 9)], 1)]


def _tail(m: Any, x: Any) -> Any:
    """`erfc(abs(x))`."""
    x, limit = m.absolute(x), by_width(x, 10.5, 28)
    x = m.where(x > limit, limit, x)
    # Rounding x * x would cost hundreds of ulps, so the square is split into an exact part and a small rest.
    grid = by_width(x, 2.0**8, 2.0**20)
    short = m.rint(x * grid) * (1 / grid)
    rest = polynomial(m.fma, (short - x) * (short + x), [1 / math.factorial(i) for i in range(5)])
    scaled = polynomial(m.fma, (x - 3) / (x + 3), _ERFC[x.dtype.itemsize]) / m.fma(x, 2, 1)
    return scaled * rest * m.exp(-(short * short))


def erf(m: Any, x: Any) -> Any:
    far = m.absolute(x) > 1
    near = m.fma(x, polynomial(m.fma, x * x, _ERF[x.dtype.itemsize]), x)
    saturated = m.where(m.absolute(x) > 6, 6, x)  # keeps the tail from underflow, which is slow
    return m.rarely(far, lambda: m.copysign(1 - _tail(m, saturated), x), near)


def erfc(m: Any, x: Any) -> Any:
    tail = _tail(m, x)
    return m.where(x < 0, 2 - tail, tail)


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
    stepped = m.fma(t, polynomial(m.fma, t, _GAMMALN[x.dtype.itemsize]), m.where(below, -logarithm, logarithm))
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
    stepped = m.fma(from_root, polynomial(m.fma, fraction - 0.5, _DIGAMMA[x.dtype.itemsize]), ratio)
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


DEFINITIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (erf, erfc, gammaln, digamma, zeta)}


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


ON_ARRAYS = {name: like_numpy(definition, NUMPY) for name, definition in DEFINITIONS.items()}

"""Bessel functions, with their scaled and spherical forms, and Airy's. Their slopes are recurrences in the order."""

import math
from typing import Any

import numpy as np

from jitgrad.graph import parameters
from jitgrad.graph.elementwise import absorbing_multiply, zeroed
from jitgrad.graph.special import NUMPY, polynomial
from jitgrad.libraries.special.sums import derivative
from jitgrad.libraries.special.table import Form, external, external_results, in_double, vectorised, with_slopes


def _sign(x: Any) -> Any:
    """The slope of the `abs(x)` in a scale. As for `abs` itself, it is zero at zero, where its own slope is NaN."""
    return np.where(x == 0, absorbing_multiply(np.expm1(zeroed(x)), np.nan), np.sign(x))


def _ive_by_order(y: Any, v: Any, x: Any) -> Any:
    """A negative order is reflected (DLMF 10.27.2). For the others NaN ends the work on that at once."""
    reflected = v < -0.75
    direct = derivative(parameters.ive_derivative, (1, 0))(np.where(reflected, -v, v), x)
    w = np.where(reflected, -v, np.nan)
    second_kind = np.cos(np.pi * w) * kve(w, x) + np.sin(np.pi * w) / np.pi * _kve_by_order(y, w, x)
    return np.where(reflected, -direct - 2 * np.exp(-2 * x) * second_kind, np.where((x == 0) & (v > 0), 0, direct))


def _kve_by_order(y: Any, v: Any, x: Any) -> Any:
    return derivative(parameters.kve_derivative, (1, 0))(v, x)


def _decay(function: Form, y: Any, v: Any, x: Any) -> Any:
    """Minus the slope of `kv`, whose two terms then have one sign."""
    order = np.where(v < 0, -v, v)
    return function(order - 1, x) + order / x * y


def _cylinder(name: str) -> Form:
    form: Form = external(name, None, lambda y, v, x: 0.5 * (form(v - 1, x) - form(v + 1, x)))
    return form


jv, yv = _cylinder("jv"), _cylinder("yv")
_cylinder("jve")
_cylinder("yve")
iv: Form = external(
    "iv", lambda y, v, x: _ive_by_order(y, v, x) * np.exp(x), lambda y, v, x: 0.5 * (iv(v - 1, x) + iv(v + 1, x))
)
ive: Form = external("ive", _ive_by_order, lambda y, v, x: 0.5 * (ive(v - 1, x) + ive(v + 1, x)) - _sign(x) * y)
kv: Form = external("kv", lambda y, v, x: _kve_by_order(y, v, x) * np.exp(-x), lambda y, v, x: -_decay(kv, y, v, x))
kve: Form = external("kve", _kve_by_order, lambda y, v, x: y - _decay(kve, y, v, x))
yn: Form = external("yn", None, lambda y, n, x: 0.5 * (yn(n - 1, x) - yn(n + 1, x)), parameters="nd")
kn: Form = external("kn", None, lambda y, n, x: -0.5 * (kn(n - 1, x) + kn(n + 1, x)), parameters="nd")


def _over_x(y: Any, x: Any, sign: int, scale: Any = 1) -> Any:
    """`j1(x) / x`, or with a positive sign `i1(x) / x`. Near zero the quotient's derivatives would cancel."""
    series = [0.5 / (math.factorial(n) * math.factorial(n + 1)) for n in range(9)]
    return np.where(abs(x) < 1, scale * polynomial(NUMPY.fma, (0.25 * sign) * x * x, series), y / x)


j0 = external("j0", lambda y, x: -j1(x))
j1: Form = external("j1", lambda y, x: j0(x) - _over_x(y, x, -1))
y0 = external("y0", lambda y, x: -y1(x))
y1: Form = external("y1", lambda y, x: y0(x) - y / x)
i0 = with_slopes("i0", lambda x: i0e(x) * np.exp(abs(x)), lambda y, x: i1(x))
i1: Form = with_slopes("i1", lambda x: i1e(x) * np.exp(abs(x)), lambda y, x: i0(x) - _over_x(y, x, 1))
k0 = external("k0", lambda y, x: -k1(x))
k1: Form = external("k1", lambda y, x: -k0(x) - y / x)
k0e = external("k0e", lambda y, x: y - k1e(x))
k1e: Form = external("k1e", lambda y, x: y - k0e(x) - y / x)


def _tail_slope(order: int, x: Any) -> Any:
    """Of `ive(order, x)` for a large `x`, where the recurrence cancels (DLMF 10.40.1)."""
    terms = np.cumprod([1, *(((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 12))])
    size = np.where(abs(x) > 40, abs(x), 40)
    series = polynomial(NUMPY.fma, 1 / size, [-(k + 0.5) * float(term) for k, term in enumerate(terms)])
    return series / size / np.sqrt(2 * math.pi * size)


def _i0e_slope(y: Any, x: Any) -> Any:
    return np.where(abs(x) > 40, np.sign(x) * _tail_slope(0, x), i1e(x) - _sign(x) * y)


def _i1e_slope(y: Any, x: Any) -> Any:
    return np.where(abs(x) > 40, _tail_slope(1, x), i0e(x) - _over_x(y, x, 1, np.exp(-abs(x))) - _sign(x) * y)


i0e: Form = vectorised("i0e", _i0e_slope)
i1e: Form = vectorised("i1e", _i1e_slope)


def _spherical(name: str, below: int, above: int) -> tuple[Form, Form]:
    """The function for `x >= 0`, and its slope, whose two terms have these signs (DLMF 10.51.2 and 10.51.5)."""

    def slope(n: Any, x: Any) -> Any:
        lower = np.where(n == 0, 0, below * n * function(np.maximum(n - 1, 0), x))
        return np.where(n < 0, np.nan, (lower + above * (n + 1) * function(n + 1, x)) / (2 * n + 1))

    function = external(f"_spherical_{name}", None, lambda y, n, x: slope(n, x), parameters="nd")
    return function, slope


_SPHERICAL = {"jn": _spherical("jn", 1, -1), "yn": _spherical("yn", 1, -1)}
_SPHERICAL |= {"in": _spherical("in", 1, 1), "kn": _spherical("kn", -1, -1)}


def spherical(name: str, n: Any, x: Any, is_slope: bool) -> Any:
    """A negative argument is reflected (DLMF 10.47.v)."""

    def reflected(n: Any, x: Any) -> Any:
        size, parity = np.where(x < 0, -x, x), 1 - 2 * (n % 2)
        value = _SPHERICAL[name][is_slope](n, size)
        mirrored = value * (-parity if name in ("yn", "kn") else parity)
        if name == "kn":
            mirrored = mirrored - np.pi * _SPHERICAL["in"][is_slope](n, size)
        return np.where(x < 0, -mirrored if is_slope else mirrored, value)

    return in_double(lambda x: reflected(np.trunc(n), x))(x)


airy: Form = external_results(
    "airy",
    [lambda y, x: airy(x)[1]],
    [lambda y, x: x * airy(x)[0]],
    [lambda y, x: airy(x)[3]],
    [lambda y, x: x * airy(x)[2]],
)


def _rate(x: Any) -> Any:
    return np.where(x > 0, np.sqrt(x), 0)


airye: Form = external_results(
    "airye",
    [lambda y, x: airye(x)[1] + _rate(x) * y],
    [lambda y, x: x * airye(x)[0] + _rate(x) * y],
    [lambda y, x: airye(x)[3] - _rate(x) * y],
    [lambda y, x: x * airye(x)[2] - _rate(x) * y],
)

"""Exponential, trigonometric and elliptic integrals."""

import math
from typing import Any

import numpy as np

from jitgrad.graph.parameters import elliprj_derivative
from jitgrad.libraries.special.elementary import exprel
from jitgrad.libraries.special.sums import slope_in
from jitgrad.libraries.special.table import Form, external, external_results
from jitgrad.trace import stable

external("exp1", lambda y, x: -np.exp(-x) / x)
external("expi", lambda y, x: np.exp(x) / x)
expn: Form = external(
    "expn", None, lambda y, n, x: -np.where(n < 1, y + y / x, expn(np.maximum(n - 1, 0), x)), parameters="nd"
)
external_results("sici", [lambda y, x: np.sinc(x / math.pi)], [lambda y, x: np.cos(x) / x])
external_results("shichi", [lambda y, x: 0.5 * (exprel(x) + exprel(-x))], [lambda y, x: np.cosh(x) / x])
external("spence", lambda y, x: -1 / exprel(np.log(x)))

_THIRD_KIND = [slope_in(elliprj_derivative, *(int(i == j) for j in range(4))) for i in range(4)]
external("elliprj", *_THIRD_KIND)
elliprd = external(
    "elliprd",
    lambda r, x, y, z: _THIRD_KIND[0](r, x, y, z, z),
    lambda r, x, y, z: _THIRD_KIND[1](r, x, y, z, z),
    lambda r, x, y, z: 3 * _THIRD_KIND[2](r, x, y, z, z),
)
elliprf = external(
    "elliprf",
    lambda r, x, y, z: elliprd(y, z, x) / -6,
    lambda r, x, y, z: elliprd(z, x, y) / -6,
    lambda r, x, y, z: elliprd(x, y, z) / -6,
)
external("elliprc", lambda r, x, y: elliprd(y, y, x) / -6, lambda r, x, y: elliprd(x, y, y) / -3)


def _second_kind_by_first(x: Any, y: Any, z: Any) -> Any:
    return (y * elliprd(z, x, y) + z * elliprd(x, y, z)) / 12


external(
    "elliprg",
    lambda r, x, y, z: _second_kind_by_first(x, y, z),
    lambda r, x, y, z: _second_kind_by_first(y, z, x),
    lambda r, x, y, z: _second_kind_by_first(z, x, y),
)


def _agm_by_first(mean: Any, a: Any, b: Any) -> Any:
    """The mean is `pi / (2 * elliprf(0, a * a, b * b))`."""
    ratio = (b / a) ** 2
    return mean / a * elliprd(0, ratio, 1) / (3 * elliprf(0, ratio, 1))


external("agm", _agm_by_first, lambda mean, a, b: _agm_by_first(mean, b, a))

# Legendre's integrals have closed forms for their slopes in m, but those cancel near zero. Carlson's do not.
external("ellipk", lambda y, m: elliprd(0, 1, 1 - m) / 6)
external("ellipkm1", lambda y, p: elliprd(0, 1, p) / -6)
external("ellipe", lambda y, m: elliprd(0, 1 - m, 1) / -6)


def _delta(phi: Any, m: Any) -> Any:
    return np.sqrt(np.cos(phi) ** 2 + (1 - m) * np.sin(phi) ** 2)


def _by_parameter(phi: Any, m: Any, is_first_kind: bool) -> Any:
    """Each half turn adds twice the complete integral."""

    def carlson(x: Any, square: Any) -> Any:
        return elliprd(x, 1, square) / 6 if is_first_kind else elliprd(x, square, 1) / -6

    turns = np.rint(phi / math.pi)
    rest = phi - turns * math.pi
    # At a quarter turn the rounded `rest` may lie just past it, where the cosine has the wrong sign.
    rest = stable.surrogate(np.clip(rest, -0.5 * math.pi, 0.5 * math.pi), rest)
    complete = np.where(turns == 0, 0, 2 * turns * carlson(0, 1 - m))
    return np.sin(rest) ** 3 * carlson(np.cos(rest) ** 2, _delta(rest, m) ** 2) + complete


external("ellipkinc", lambda y, phi, m: 1 / _delta(phi, m), lambda y, phi, m: _by_parameter(phi, m, True))
external("ellipeinc", lambda y, phi, m: _delta(phi, m), lambda y, phi, m: _by_parameter(phi, m, False))


def _jacobi_slope(result: int, by_m: bool, u: Any, m: Any) -> Any:
    """The amplitude inverts `ellipkinc`, and the other three are functions of it."""
    sn, cn, dn, amplitude = ellipj(u, m)
    slope = (-dn * _by_parameter(amplitude, m, True) if by_m else dn) * (cn, -sn, -m * sn * cn / dn, 1)[result]
    return slope - 0.5 * sn * sn / dn if by_m and result == 2 else slope


ellipj = external_results(
    "ellipj",
    *([lambda y, u, m, i=i, by_m=by_m: _jacobi_slope(i, by_m, u, m) for by_m in (False, True)] for i in range(4)),
)

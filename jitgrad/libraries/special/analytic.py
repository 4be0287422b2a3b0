"""Functions of a complex argument, and the Voigt profile, which is the real part of one."""

import math
from typing import Any

import numpy as np
from scipy import special

from jitgrad.graph.primitives.complex import complex_of
from jitgrad.graph.special import BERNOULLI, NUMPY, polynomial
from jitgrad.libraries.special.error import FAR, series_slope
from jitgrad.libraries.special.table import Form, analytic, external, formula
from jitgrad.trace import stable

_ROOT_PI = math.sqrt(math.pi)


def _wofz_slope(w: Any, z: Any) -> Any:
    """Far out in the upper half plane the two terms of the differential equation cancel."""
    return np.where((abs(z) > FAR) & (z.imag >= 0), 1j / _ROOT_PI * series_slope(z, 1), 2j / _ROOT_PI - 2 * z * w)


wofz = analytic("wofz", _wofz_slope)
analytic("erfcx", lambda y, z: 1j * _wofz_slope(y, 1j * z))
analytic("erf", lambda y, z: 2 / _ROOT_PI * np.exp(-z * z))
analytic("erfc", lambda y, z: -2 / _ROOT_PI * np.exp(-z * z))
analytic("erfi", lambda y, z: 2 / _ROOT_PI * np.exp(z * z))
analytic("dawsn", lambda y, z: 1 - 2 * z * y)
analytic("ndtr", lambda y, z: np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))
analytic("exp1", lambda y, z: -np.exp(-z) / z)
analytic("expi", lambda y, z: np.exp(z) / z)
analytic("expm1", lambda y, z: np.exp(z))
analytic("log1p", lambda y, z: 1 / (1 + z))
analytic("spence", lambda y, z: np.where(z == 1, -1 + 0.5 * (z - 1), np.log(z) / (1 - z)))
analytic("wrightomega", lambda y, z: y / (1 + y))
lambertw = analytic("_lambertw", lambda w, z, *_: np.exp(-w) / (1 + w), None, None, parameters="Dnd")


def _trigamma(y: Any, z: Any) -> Any:
    reflected = z.real < 0
    x = np.where(reflected, 1 - z, z)
    inverse = 1 / (x + 9)
    tail = inverse * (1 + inverse * (0.5 + inverse * polynomial(NUMPY.fma, inverse * inverse, BERNOULLI)))
    total = sum((1 / (x + k) ** 2 for k in range(8, -1, -1)), tail)
    turn = np.exp(2j * math.pi * np.where(z.imag < 0, -z, z))  # the sine itself would overflow
    return np.where(reflected, -4 * math.pi**2 * turn / (1 - turn) ** 2 - total, total)


analytic("psi", _trigamma)
analytic("loggamma", lambda y, z: special.psi(z))
analytic("gamma", lambda y, z: y * special.psi(z))
analytic("rgamma", lambda y, z: -y * special.psi(z))


def _bessel(name: str, below: float, above: float, own: complex = 0) -> None:
    def slope(y: Any, v: Any, z: Any) -> Any:
        recurrence = below * row(v - 1, z) + above * row(v + 1, z)
        return recurrence + own * y if own else recurrence

    row = analytic(name, None, slope)


for _name in ("jv", "yv", "hankel1", "hankel2"):
    _bessel(_name, 0.5, -0.5)
_bessel("hankel1e", 0.5, -0.5, -1j)
_bessel("hankel2e", 0.5, -0.5, 1j)
_bessel("iv", 0.5, 0.5)
_bessel("kv", -0.5, -0.5)
_bessel("kve", -0.5, -0.5, 1)
_hyp1f1: Form = analytic("hyp1f1", None, None, lambda y, a, b, z: a / b * _hyp1f1(a + 1, b + 1, z))
_hyp2f1: Form = analytic("hyp2f1", None, None, None, lambda y, a, b, c, z: a * b / c * _hyp2f1(a + 1, b + 1, c + 1, z))

_voigt_value = external("voigt_profile", None, None, None)


def _voigt_profile(x: Any, sigma: Any, gamma: Any) -> Any:
    """The derivatives come from `wofz`, and in the wings from its asymptotic series, which holds at `sigma = 0` too."""
    z = complex_of(x, gamma)
    central = wofz(z / (math.sqrt(2) * sigma)).real / (math.sqrt(2 * math.pi) * sigma)
    odd_factorials = [float(math.prod(range(1, 2 * n, 2))) for n in range(14)]
    wings = (polynomial(NUMPY.fma, (sigma / z) ** 2, odd_factorials) / z).imag / -math.pi
    is_far = (abs(z) > FAR * math.sqrt(2) * abs(sigma)) & ((gamma > 0) | (sigma == 0))
    return stable.surrogate(_voigt_value(x, sigma, gamma), np.where(is_far, wings, central))


formula("voigt_profile", _voigt_profile)

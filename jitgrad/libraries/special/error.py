"""The error function and its relatives."""

import math
from typing import Any

import numpy as np

from jitgrad.graph.special import ON_ARRAYS
from jitgrad.libraries.special.table import external, external_results

erf, erfc = ON_ARRAYS["erf"], ON_ARRAYS["erfc"]

_ROOT_PI = math.sqrt(math.pi)
_FAR = 12  # from here on, the terms of `_series_slope` reach the last digit


def _series_slope(x: Any, sign: int) -> Any:
    """The slope of the asymptotic series `1 / x + sign / (2 * x**3) + 3 / (4 * x**5) + ...`."""
    inverse, series = 1 / np.where(abs(x) > _FAR, x, _FAR) ** 2, 1
    for odd in range(29, 1, -2):
        series = 1 + (0.5 * sign * odd) * inverse * series
    return -inverse * series


def _erfcx_slope(y: Any, x: Any) -> Any:
    """The two terms of the differential equation cancel in the tail, as they do for `dawsn`."""
    return np.where(x > _FAR, _series_slope(x, -1) / _ROOT_PI, 2 * (x * y - 1 / _ROOT_PI))


erfcx = external("erfcx", _erfcx_slope)
dawsn = external("dawsn", lambda y, x: np.where(abs(x) > _FAR, 0.5 * _series_slope(x, 1), 1 - 2 * x * y))
external("erfi", lambda y, x: 2 / _ROOT_PI * np.exp(x * x))
external("erfinv", lambda y, x: 0.5 * _ROOT_PI * np.exp(y * y))
external("erfcinv", lambda y, x: -0.5 * _ROOT_PI * np.exp(y * y))
ndtri = external("ndtri", lambda y, p: math.sqrt(2 * math.pi) * np.exp(0.5 * y * y))
external("ndtri_exp", lambda y, x: math.sqrt(0.5 * math.pi) * erfcx(-math.sqrt(0.5) * y))
external(
    "owens_t",
    lambda y, h, a: np.exp(-0.5 * h * h) * erf(math.sqrt(0.5) * a * h) / -math.sqrt(8 * math.pi),
    lambda y, h, a: np.exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a)),
)
external_results("fresnel", [lambda y, x: np.sin(0.5 * math.pi * x * x)], [lambda y, x: np.cos(0.5 * math.pi * x * x)])

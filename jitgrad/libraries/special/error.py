"""The error function and its relatives."""

import math
from typing import Any

import numpy as np

from jitgrad.graph.special import ON_ARRAYS
from jitgrad.libraries.special.table import external, external_results, formula, vectorised

erf, erfc = ON_ARRAYS["erf"], ON_ARRAYS["erfc"]

_ROOT_PI = math.sqrt(math.pi)
FAR = 12  # from here on, the terms of `series_slope` reach the last digit


def series_slope(x: Any, sign: int) -> Any:
    """The slope of the asymptotic series `1 / x + sign / (2 * x**3) + 3 / (4 * x**5) + ...`."""
    inverse, series = 1 / np.where(abs(x) > 1, x, 1) ** 2, 1
    for odd in range(29, 1, -2):
        series = 1 + (0.5 * sign * odd) * inverse * series
    return -inverse * series


def _erfcx_slope(y: Any, x: Any) -> Any:
    """The two terms of the differential equation cancel in the tail, as they do for `dawsn`."""
    far = x > (4 if x.dtype == np.float32 else FAR)
    return np.where(far, series_slope(x, -1) / _ROOT_PI, 2 * (x * y - 1 / _ROOT_PI))


def _ndtr(x: Any) -> Any:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _log_ndtr(x: Any) -> Any:
    """Before the lower tail underflows, its asymptotic series takes over."""
    edge = -6 if x.dtype == np.float32 else -20
    far, near = np.where(x < edge, x, edge), np.where(x < edge, edge, x)
    inverse, series = 1 / (far * far), 1
    for odd in range(19, 0, -2):
        series = 1 - odd * inverse * series
    tail = -0.5 * far * far - np.log(far / series * -math.sqrt(2 * math.pi))
    smaller = _ndtr(np.where(x > 0, -near, near))
    return np.where(x < edge, tail, np.where(x > 0, np.log1p(-smaller), np.log(smaller)))


formula("erf", erf, single=True)
formula("erfc", erfc, single=True)
formula("ndtr", _ndtr, single=True)
formula("log_ndtr", _log_ndtr, single=True)
erfcx = vectorised("erfcx", _erfcx_slope)
dawsn = external("dawsn", lambda y, x: np.where(abs(x) > FAR, 0.5 * series_slope(x, 1), 1 - 2 * x * y))
external("erfi", lambda y, x: 2 / _ROOT_PI * np.exp(x * x))
vectorised("erfinv", lambda y, x: 0.5 * _ROOT_PI * np.exp(y * y))
external("erfcinv", lambda y, x: -0.5 * _ROOT_PI * np.exp(y * y))
ndtri = vectorised("ndtri", lambda y, p: math.sqrt(2 * math.pi) * np.exp(0.5 * y * y))
external("ndtri_exp", lambda y, x: math.sqrt(0.5 * math.pi) * erfcx(-math.sqrt(0.5) * y))
external(
    "owens_t",
    lambda y, h, a: np.exp(-0.5 * h * h) * erf(math.sqrt(0.5) * a * h) / -math.sqrt(8 * math.pi),
    lambda y, h, a: np.exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a)),
)
external_results("fresnel", [lambda y, x: np.sin(0.5 * math.pi * x * x)], [lambda y, x: np.cos(0.5 * math.pi * x * x)])

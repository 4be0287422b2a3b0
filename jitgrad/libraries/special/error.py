"""The error function and its relatives."""

import math
from typing import Any

import numpy as np

from jitgrad.graph.special import ON_ARRAYS
from jitgrad.libraries.special.table import external, external_results, formula, vectorised, with_slopes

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


def _scaled_tail(x: Any) -> tuple[Any, Any]:
    """The smaller tail of the normal distribution is the product of these."""
    return 0.5 * erfcx(np.where(x > 0, x, -x) * math.sqrt(0.5)), np.exp(-0.5 * x * x)


def _log_ndtr(x: Any) -> Any:
    """One `log1p` serves both signs. What it loses of a small `scaled` is nothing beside the square."""
    scaled, decay = _scaled_tail(x)
    excess = np.where(x > 0, -scaled * decay, np.maximum(scaled - 1, np.finfo(x.dtype).eps - 1))
    return np.log1p(excess) - np.where(x > 0, 0, 0.5 * x * x)


def _log_ndtr_slope(y: Any, x: Any) -> Any:
    scaled, decay = _scaled_tail(x)
    return np.where(x > 0, decay, 1) / (math.sqrt(2 * math.pi) * np.where(x > 0, 1 - scaled * decay, scaled))


formula("erf", erf, single=True)
formula("erfc", erfc, single=True)
formula("ndtr", _ndtr, single=True)
with_slopes("log_ndtr", _log_ndtr, _log_ndtr_slope, single=True)
erfcx = vectorised("erfcx", _erfcx_slope)
external("dawsn", lambda y, x: np.where(abs(x) > FAR, 0.5 * series_slope(x, 1), 1 - 2 * x * y))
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

"""Formulas of SciPy's that give the right value and would give a wrong derivative, or that cannot be traced.

A formula that tests `c == 0`, or takes `abs(x)` of a smooth function's argument, has lost the slope at just that point,
which is where a fit is apt to start. Such a method keeps its value, and takes its derivatives from a smooth form.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.special import _ufuncs
from scipy.stats import _continuous_distns

from jitgrad.follow.calls import holds_traced
from jitgrad.graph.elementwise import undefined
from jitgrad.libraries.following import array, as_written, callee, replaces
from jitgrad.libraries.forms import Original
from jitgrad.libraries.stats.masks import broadcast
from jitgrad.libraries.stats.univariate import call, traced
from jitgrad.trace.stable import surrogate

_NEAR_ZERO, _TERMS = 0.02, 12  # of a series


def _with_slopes_of(distribution: Any, only: Callable[..., Any] | None = None, **forms: Callable[..., Any]) -> None:
    """Each form stands for the private method of its name, `only` where that test holds, and up to a constant."""

    def both(original: Original, self: Any, *arguments: Any) -> Any:
        value = array(as_written(original)(self, *arguments))
        if not holds_traced(arguments):
            return value
        arguments = tuple(map(traced, arguments))
        smooth = forms[original.__name__[1:]](*arguments)
        smooth = np.where(only(*arguments), smooth, value) if only else smooth
        return surrogate(*broadcast(traced(value), smooth))

    replaces(*(vars(type(distribution)).get(f"_{name}") for name in forms))(both)


def _log_ratio(x: Any, c: Any) -> Any:
    """`log1p(c * x) / c`, which is `x` where `c` is zero."""
    product, series = c * x, 0.0
    for n in range(_TERMS, 0, -1):
        series = 1 / n - product * series
    return np.where(abs(product) < _NEAR_ZERO, x * series, np.log1p(product) / c)


def _exp_ratio(x: Any, c: Any) -> Any:
    """Its inverse, `expm1(c * x) / c`."""
    product, series = c * x, 1.0
    for n in range(_TERMS, 1, -1):
        series = 1 + product * series / n
    return np.where(abs(product) < _NEAR_ZERO, x * series, np.expm1(product) / c)


def _kappa_logcdf(x: Any, h: Any, k: Any) -> Any:
    return _log_ratio(-np.exp(_log_ratio(-x, k)), h)


def _extreme_logpdf(x: Any, c: Any) -> Any:
    exponent = _log_ratio(-x, c)
    return (1 - c) * exponent - np.exp(exponent)


def _one_sided_logistic(x: Any, c: Any) -> Any:
    return np.log(c) + c * special.log_expit(x) + special.log_expit(-x)


def _from_centre(distribution: Any, sign: int) -> Callable[..., Any]:
    """The integral of a symmetric density from zero to a point close by, by Gauss's rule."""
    return lambda x, shape: sign * x * call(distribution, "_pdf", x / np.sqrt(3), shape)


def _near_normal(original: Original, self: Any, x: Any, skew: Any) -> Any:
    """SciPy takes `pearson3` to be normal where its skew is tiny, so there the slope in the skew is not known."""
    value = array(as_written(original)(self, x, skew))
    if not holds_traced(skew):
        return value
    return surrogate(traced(value), value + np.where(abs(skew) < 1.6e-5, undefined(skew), 0))


_with_slopes_of(stats.cauchy, logpdf=lambda x: -2 * np.log(np.hypot(1, x)))
_with_slopes_of(stats.logistic, logpdf=lambda x: _one_sided_logistic(x, 1))
_with_slopes_of(stats.genlogistic, logpdf=_one_sided_logistic)
_with_slopes_of(
    stats.skewnorm,
    pdf=lambda x, a: np.sqrt(2 / np.pi) * np.exp(-0.5 * x * x) * special.ndtr(a * x),
    logpdf=lambda x, a: special.log_ndtr(a * x) - 0.5 * x * x,
)
_with_slopes_of(
    stats.genpareto,
    logpdf=lambda x, c: -(c + 1) * _log_ratio(x, c),
    cdf=lambda x, c: -np.exp(-_log_ratio(x, c)),
    sf=lambda x, c: np.exp(-_log_ratio(x, c)),
    logsf=lambda x, c: -_log_ratio(x, c),
    ppf=lambda q, c: _exp_ratio(-np.log1p(-q), c),
    isf=lambda q, c: _exp_ratio(-np.log(q), c),
)
_with_slopes_of(
    stats.genextreme,
    loglogcdf=lambda x, c: _log_ratio(-x, c),
    logpdf=_extreme_logpdf,
    ppf=lambda q, c: -_exp_ratio(np.log(-np.log(q)), c),
    isf=lambda q, c: -_exp_ratio(np.log(-np.log1p(-q)), c),
)
_with_slopes_of(
    stats.kappa4,
    logpdf=lambda x, h, k: (1 - k) * _log_ratio(-x, k) + (1 - h) * _kappa_logcdf(x, h, k),
    logcdf=_kappa_logcdf,
    ppf=lambda q, h, k: -_exp_ratio(np.log(-_exp_ratio(np.log(q), h)), k),
)
for _symmetric in (stats.dweibull, stats.gennorm):
    _with_slopes_of(_symmetric, lambda x, c: x == 0, cdf=_from_centre(_symmetric, 1), sf=_from_centre(_symmetric, -1))
_with_slopes_of(
    stats.ncx2,
    lambda x, df, nc: nc == 0,
    pdf=_ufuncs._ncx2_pdf,
    logpdf=lambda *given: np.log(_ufuncs._ncx2_pdf(*given)),
    cdf=special.chndtr,
    sf=_ufuncs._ncx2_sf,
)
# These have `i0e`, which has a kink at zero.
_with_slopes_of(
    stats.rice, lambda x, b: b == 0, pdf=lambda x, b: x * np.exp(-0.5 * (x * x + b * b)) * special.i0(x * b)
)
_with_slopes_of(
    stats.vonmises,
    lambda x, kappa: kappa == 0,
    pdf=lambda x, kappa: np.exp(kappa * np.cos(x)) / (2 * np.pi * special.i0(kappa)),
    logpdf=lambda x, kappa: kappa * np.cos(x) - np.log(special.i0(kappa)),
)
replaces(*(vars(type(stats.pearson3)).get(x) for x in ("_logpdf", "_cdf", "_sf", "_ppf")))(_near_normal)


@replaces(_continuous_distns._log_sum)
def _log_sum(original: Original, log_p: Any, log_q: Any) -> Any:
    """SciPy stacks the two for `logsumexp`, which would not fuse."""
    return np.logaddexp(*broadcast(log_p, log_q))


@replaces(_continuous_distns._log_gauss_mass)
def _log_normal_mass(original: Original, a: Any, b: Any) -> Any:
    """SciPy subtracts by way of complex logarithms. An interval in the right tail is reflected to the left."""
    a, b = broadcast(a, b)
    low, high = np.where(a > 0, -b, a), np.where(a > 0, -a, b)
    whole = special.log_ndtr(high)
    in_tail = whole + np.log(-np.expm1(special.log_ndtr(low) - whole))
    return np.where(high <= 0, in_tail, np.log1p(-special.ndtr(low) - special.ndtr(-high)))


@replaces(type(stats.truncnorm)._logcdf, type(stats.truncnorm)._logsf)
def _truncated_tail(original: Original, self: Any, x: Any, a: Any, b: Any) -> Any:
    """SciPy's two methods call each other until no element is left."""
    lower, upper, whole = (callee(_continuous_distns._log_gauss_mass)(*ends) for ends in ((a, x), (x, b), (a, b)))
    own, other = (lower - whole, upper - whole)[:: 1 if original.__name__ == "_logcdf" else -1]
    return np.where(own > -0.1, np.log1p(-np.exp(other)), own)


@replaces(type(stats.truncnorm)._isf)
def _truncated_upper_quantile(original: Original, self: Any, q: Any, a: Any, b: Any) -> Any:
    """By reflection, as SciPy's formula subtracts in the same way, and loses the far tail."""
    return -array(callee(self._ppf)(q, -b, -a))

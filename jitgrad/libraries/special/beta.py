"""The beta function, its incomplete forms, and the distributions that are made of those."""

from typing import Any

import numpy as np

from jitgrad.libraries.special.gamma import digamma
from jitgrad.libraries.special.inverses import inverted, negated, of_quantile
from jitgrad.libraries.special.shapes import beta_density, betainc_by_shapes, log_beta, log_rising
from jitgrad.libraries.special.table import external, with_slopes

_ASYMPTOTIC = 200


def digamma_step(a: Any, b: Any) -> Any:
    """`digamma(a + b) - digamma(a)`, which keeps its digits where `a` is far larger than `b`."""
    large = (a > _ASYMPTOTIC) & (a + b > _ASYMPTOTIC)
    p, q = 1 / a, 1 / (a + b)
    series = np.log1p(b * p) + b * p * q * (0.5 + (p + q) * (1 / 12 - (p * p + q * q) / 120))
    return np.where(large, series, digamma(a + b) - digamma(a))


def _betaln(a: Any, b: Any) -> Any:
    """Two poles of the gamma function may cancel, and then the integers have a reflection."""
    low, high = np.minimum(a, b), np.maximum(a, b)
    is_finite = (low + high <= 0) & (low == np.floor(low)) & (high == np.floor(high)) & (high > 0)
    value = log_beta(np.where(is_finite, 1 - low - high, low), high)
    is_pole = (low <= 0) & (low == np.floor(low)) & ~is_finite & (low > -np.inf)
    return np.where(is_pole, np.inf, np.where(np.isfinite(low) & (high == np.inf), -low * high, value))


betaln = with_slopes("betaln", _betaln, lambda y, a, b: -digamma_step(a, b), lambda y, a, b: -digamma_step(b, a))
beta = external("beta", lambda y, a, b: -y * digamma_step(a, b), lambda y, a, b: -y * digamma_step(b, a))

_LOWER = [
    lambda p, a, b, x: betainc_by_shapes(1, 0)(a, b, x, 1 - x),
    lambda p, a, b, x: betainc_by_shapes(0, 1)(a, b, x, 1 - x),
    lambda p, a, b, x: beta_density(a, b, x, 1 - x),
]


betainc = external("betainc", *_LOWER)
betaincc = external("betaincc", *negated(_LOWER))
external("betaincinv", *of_quantile(_LOWER, 1))
external("betainccinv", *of_quantile(negated(_LOWER), 1))
external("btdtria", *inverted(_LOWER, "p12"))
external("btdtrib", *inverted(_LOWER, "0p2"))


def _log_student_density(df: Any, t: Any) -> Any:
    return log_rising(0.5 * df, 0.5) - 0.5 * np.log(np.pi * df) - 0.5 * (df + 1) * np.log1p(t * t / df)


def _student_by_t(p: Any, df: Any, t: Any) -> Any:
    normal = -0.5 * (t * t + np.log(2 * np.pi))
    return np.exp(np.where(df == np.inf, normal, _log_student_density(df, t)))


def _student_by_df(p: Any, df: Any, t: Any) -> Any:
    """The upper tail is half of `betainc(df / 2, 1 / 2, df / (df + t * t))`, which has a kink where `t` is zero."""
    total, density = df + t * t, _student_by_t(p, df, t)
    by_shape = betainc_by_shapes(1, 0)(0.5 * df, 0.5, df / total, t * t / total)
    off_centre = -0.25 * np.sign(t) * by_shape - 0.5 * t / df * density
    central = 0.5 * t * density * (digamma_step(0.5 * df, 0.5) - 1 / df)
    return np.where(np.isinf(total), 0, np.where(abs(t) < 1e-8, central, off_centre))


_STUDENT = [_student_by_df, _student_by_t]
external("stdtr", *_STUDENT)
external("stdtrit", *inverted(_STUDENT))
external("stdtridf", *inverted(_STUDENT, "p1"))


def _as_beta(dfn: Any, dfd: Any, x: Any) -> tuple[Any, ...]:
    total = dfn * x + dfd
    return 0.5 * dfn, 0.5 * dfd, dfn * x / total, dfd / total


def _fisher_by_x(p: Any, dfn: Any, dfd: Any, x: Any) -> Any:
    a, b, u, v = _as_beta(dfn, dfd, x)
    return np.where(x == np.inf, 0, beta_density(a, b, u, v) * v * v * (dfn / dfd))


def _fisher_by_df(dfn: Any, dfd: Any, x: Any, orders: tuple[int, int], share: Any) -> Any:
    slope = 0.5 * betainc_by_shapes(*orders)(*_as_beta(dfn, dfd, x)) + share * x * _fisher_by_x(None, dfn, dfd, x)
    return np.where((x == 0) | (x == np.inf), 0, slope)


_FISHER = [
    lambda p, dfn, dfd, x: _fisher_by_df(dfn, dfd, x, (1, 0), 1 / dfn),
    lambda p, dfn, dfd, x: _fisher_by_df(dfn, dfd, x, (0, 1), -1 / dfd),
    _fisher_by_x,
]
external("fdtr", *_FISHER)
external("fdtrc", *negated(_FISHER))
external("fdtri", *of_quantile(_FISHER, np.inf))
external("fdtridfd", *inverted(_FISHER, "0p2"))


def _binomial_by_p(y: Any, k: Any, n: Any, p: Any) -> Any:
    k = np.floor(k)
    return np.where(k == n, 0, -beta_density(k + 1, n - k, p, 1 - p))


_BINOMIAL = [lambda *_: 0, lambda *_: 0, _binomial_by_p]
external("bdtr", *_BINOMIAL, parameters="dnd")
external("bdtrc", *negated(_BINOMIAL), parameters="dnd")
external("bdtri", *inverted(_BINOMIAL), parameters="dnd")

_NEGATIVE_BINOMIAL = [
    lambda *_: 0,
    lambda *_: 0,
    lambda y, k, n, p: beta_density(np.trunc(n), np.trunc(k) + 1, p, 1 - p),
]
external("nbdtr", *_NEGATIVE_BINOMIAL, parameters="nnd")
external("nbdtrc", *negated(_NEGATIVE_BINOMIAL), parameters="nnd")
external("nbdtri", *inverted(_NEGATIVE_BINOMIAL), parameters="nnd")

"""The gamma function, its incomplete forms, and the distributions that are made of those."""

from typing import Any

import numpy as np

from jitgrad.graph.special import ON_ARRAYS
from jitgrad.libraries.special.inverses import inverted, negated, of_quantile
from jitgrad.libraries.special.shapes import gamma_density, gammainc_by_shape
from jitgrad.libraries.special.table import external, formula

gammaln, digamma = ON_ARRAYS["gammaln"], ON_ARRAYS["digamma"]


def _rgamma_slope(y: Any, x: Any) -> Any:
    """`digamma` has poles where `rgamma` has zeros, so there it is the slope of `gamma(1 - x) * sin(pi * x) / pi`."""
    whole = np.rint(x)
    angle, sign = np.pi * (x - whole), 1 - 2 * (whole % 2)
    reflected = sign * gamma(1 - x) * (np.cos(angle) - digamma(1 - x) * np.sin(angle) / np.pi)
    return np.where(x < 0.5, reflected, np.where(x == np.inf, 0, -y * digamma(x)))


gamma = external("gamma", lambda y, x: y * digamma(x))
external("rgamma", _rgamma_slope)
external("gammasgn", lambda y, x: 0)
formula("gammaln", gammaln, single=True)
formula("psi", digamma, single=True)
formula("loggamma", lambda x: np.where(x < 0, np.nan, gammaln(x)), single=True)

_LOWER = [lambda p, a, x: gammainc_by_shape()(a, x), lambda p, a, x: gamma_density(a, x)]


external("gammainc", *_LOWER)
external("gammaincc", *negated(_LOWER))
external("gammaincinv", *of_quantile(_LOWER, np.inf))
external("gammainccinv", *of_quantile(negated(_LOWER), np.inf))

_CHI_SQUARE = [lambda p, v, x, slope=slope: 0.5 * slope(p, 0.5 * v, 0.5 * x) for slope in _LOWER]
external("chdtr", *_CHI_SQUARE)
external("chdtrc", *negated(_CHI_SQUARE))
external("chdtri", *of_quantile(negated(_CHI_SQUARE), np.inf))
external("chdtriv", *inverted(_CHI_SQUARE, "p1"))

_WITH_RATE = [
    lambda p, a, b, x: np.where(x == np.inf, 0, x * gamma_density(b, a * x)),
    lambda p, a, b, x: gammainc_by_shape()(b, a * x),
    lambda p, a, b, x: a * gamma_density(b, a * x),
]
external("gdtr", *_WITH_RATE)
external("gdtrc", *negated(_WITH_RATE))
external("gdtria", *inverted(_WITH_RATE, "p12"))
external("gdtrib", *inverted(_WITH_RATE, "0p2"))
external("gdtrix", *inverted(_WITH_RATE))

_POISSON = [lambda p, k, m: 0, lambda p, k, m: -gamma_density(np.floor(k) + 1, m)]
external("pdtr", *_POISSON)
external("pdtrc", *negated(_POISSON))
external("pdtri", *inverted(_POISSON), parameters="nd")
external("pdtrik", *inverted([lambda p, k, m, slope=slope: -slope(p, k + 1, m) for slope in _LOWER], "p1"))

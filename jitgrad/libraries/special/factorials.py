"""Ratios of gamma functions, which are smooth at many of its poles, and the zeta functions."""

import math
from typing import Any

import numpy as np

from jitgrad.graph.elementwise import absorbing_multiply
from jitgrad.graph.special import BERNOULLI, NUMPY, ON_ARRAYS, polynomial
from jitgrad.libraries.special.beta import digamma_step
from jitgrad.libraries.special.gamma import digamma, gammaln
from jitgrad.libraries.special.table import Form, external, formula
from jitgrad.trace import stable


def _parity(whole: Any) -> Any:
    return 1 - 2 * (whole % 2)


def _rgamma(x: Any) -> tuple[Any, Any]:
    """`rgamma(x)` as the first result times the exponential of the second. Both are smooth at its zeros."""
    whole, reflected = np.rint(x), x < 0.5
    logarithm = gammaln(np.where(reflected, 1 - x, x))
    sine = _parity(whole) * np.sin(math.pi * (x - whole)) / math.pi
    return np.where(reflected, sine, 1), np.where(reflected, logarithm, -logarithm)


def _except_where(name: str, row: Form, is_irregular: Form, smooth: Form) -> Form:
    """A row whose derivatives come from another formula in some places. Its value stays SciPy's."""

    def definition(*operands: Any) -> Any:
        value = row(*operands)
        return stable.surrogate(value, np.where(is_irregular(*operands), smooth(*operands), value))

    return formula(name, definition)


def _poch(a: Any, m: Any) -> Any:
    """Where both gamma functions are reflected, their sines cancel but for the fraction of `m`."""
    (below, log_below), (above, log_above) = _rgamma(a), _rgamma(a + m)
    turn, angle = math.pi * (m - np.rint(m)), math.pi * (a - np.rint(a))
    cotangent = np.where(angle == 0, np.inf, 1 / np.tan(angle))
    sines = _parity(np.rint(m)) / (np.cos(turn) + absorbing_multiply(np.sin(turn), cotangent))
    return np.where((a + m < 0.5) & (turn == 0), sines, below / above) * np.exp(log_below - log_above)


def _binom(n: Any, k: Any) -> Any:
    (first, log_first), (second, log_second), (top, log_top) = map(_rgamma, (k + 1, n - k + 1, n + 1))
    return first * second / top * np.exp(log_first + log_second - log_top)


poch = external("poch", lambda y, a, m: y * digamma_step(a, m), lambda y, a, m: y * digamma(a + m))
poch = _except_where("poch", poch, lambda a, m: a < 0.25, _poch)
binom = external(
    "binom", lambda y, n, k: y * digamma_step(n - k + 1, k), lambda y, n, k: y * digamma_step(k + 1, n - 2 * k)
)
binom = _except_where("binom", binom, lambda n, k: (k < -0.5) | (n - k < -0.5), _binom)


def _hurwitz(s: Any, q: Any) -> Any:
    """The first terms, and then Euler-Maclaurin. Unlike the primitive `zeta`, it has a derivative in `s`."""
    start, series = q + 9, 0
    for i, number in reversed(list(enumerate(BERNOULLI, 1))):
        series = (s + (2 * i - 1)) * (s + 2 * i) / (start * start) * series + number / math.factorial(2 * i)
    tail = start ** (1 - s) * (1 / (s - 1) + (0.5 + s * series / start) / start)
    return sum(((q + k) ** -s for k in range(8, -1, -1)), tail)


def _riemann(s: Any) -> Any:
    """Below zero the sum cancels, so the functional equation stands in (DLMF 25.4.2)."""
    reflected = s < -0.25
    t = np.where(reflected, 1 - s, s)
    value = _hurwitz(t, np.float64(1))
    return (
        np.where(reflected, 2 * np.sin(0.5 * math.pi * s) * np.exp(gammaln(t) - t * math.log(2 * math.pi)), 1) * value
    )


hurwitz: Form = external("_zeta", lambda y, s, q: np.nan, lambda y, s, q: -s * hurwitz(s + 1, q))
hurwitz = _except_where("_zeta", hurwitz, lambda s, q: q > 0, _hurwitz)
_riemann_value, _zetac_value = external("_riemann_zeta", None), external("zetac", None)
riemann = formula("_riemann_zeta", lambda s: stable.surrogate(_riemann_value(s), _riemann(s)))
formula("zetac", lambda s: stable.surrogate(_zetac_value(s), _riemann(s)))


def whole_zeta(s: int, x: Any) -> Any:
    """For a whole `s > 1`, in vectors. The sum over all integers is a polynomial in `cot(pi * x)` (DLMF 5.15.6)."""
    total, cotangent = np.polynomial.Polynomial([0, math.pi]), np.polynomial.Polynomial([0, 1])
    for n in range(1, s):
        total = total.deriv() * (1 + cotangent**2) * (math.pi / n)
    reflected, fraction = x <= 0, x - np.rint(x)
    value = ON_ARRAYS["zeta"](s, np.where(reflected, 1 - x, x))
    around = polynomial(NUMPY.fma, 1 / np.tan(math.pi * np.where(reflected, fraction, 0.25)), total.coef.real.tolist())
    return np.where(reflected, np.where(fraction == 0, np.inf, around - (-1) ** s * value), value)

"""The derivatives of the incomplete gamma and beta functions in their shape arguments, which SciPy lacks.

A tail is a product of powers and gamma functions, times a series or a continued fraction (DLMF 8.7.1, 8.9.2, 8.17.8
and 8.17.22; both fractions are contracted to their even parts). Running those on jets gives a derivative of any order.
The series has only positive terms, and serves to a standard deviation past the mean, where the fraction stops
cancelling. Its length grows as the root of the shape. The first argument is as in `graph.series`.
"""

import math
from collections.abc import Callable
from typing import Any

from jitgrad.graph.jets import Jet, Orders
from jitgrad.graph.series import adds_digits, choose, counted, gammaln_change


def _summed(m: Any, first: Jet, inverse: Jet, step: Callable[[Any, Jet], tuple[Jet, Jet]]) -> Jet:
    """Adds terms until they change no coefficient. `step(n, inverse)` gives the ratio of term `n` to the one before,
    and the next `inverse`. For a continued fraction this is Steed's method."""

    def following(n: Any, total: Jet, term: Jet, inverse: Jet) -> list[Jet]:
        ratio, inverse = step(n, inverse)
        term = term * ratio
        return [total + term, term, inverse]

    return counted(m, following, [first, first, inverse], lambda n, total, term, _: adds_digits(m, term, total))[0]


def gammainc_by_shape(m: Any, orders: Orders, shape: Any, x: Any) -> Any:
    """A derivative of `gammainc(a, x)` in `a`, over `x ** a * exp(-x) / gamma(a)`."""
    (a,) = Jet.variables(orders, m.where((shape > 0) & (x > 0), shape, math.nan))
    lower = x < shape + m.sqrt(shape) + 2

    def step(n: Any, inverse: Jet) -> tuple[Jet, Jet]:
        top = (a - n) * inverse * n
        inverse = choose(m, lower, a + n, top - a + (x + (2 * n + 1))).reciprocal()
        return choose(m, lower, inverse * x, -top * inverse), inverse

    inverse = (-a + (x + 1)).reciprocal()
    total = _summed(m, choose(m, lower, a * 0 + 1, -a * inverse), inverse, step)
    return (total * (a * m.log(x) - gammaln_change(m, a + 1)).growth()).derivative / shape


def betainc_by_shapes(m: Any, orders: Orders, first: Any, second: Any, x: Any, y: Any) -> Any:
    """A derivative of `betainc(a, b, x)` in `a` and `b`, over `x ** a * y ** b / beta(a, b)`, where `y = 1 - x`."""
    a, b = Jet.variables(orders, m.where((first > 0) & (second > 0) & (x > 0) & (y > 0), first, math.nan), second)
    past_mean, spread = second * x - first * y, m.sqrt(first * (second / (first + second)))
    # The series runs in the smaller of x and y, and the fraction, which gives the other tail, in the larger.
    series = m.where(x <= y, past_mean, -past_mean) < spread + 2
    lower = series ^ (x > y)
    p, q, u, v = choose(m, lower, a, b), choose(m, lower, b, a), m.where(lower, x, y), m.where(lower, y, x)
    both, gap = p + q, p * v - q * u + 1

    def step(n: Any, inverse: Jet) -> tuple[Jet, Jet]:
        before = (p + (2 * n - 1)).reciprocal() * u
        share, grown = (q - n) * before * n, both + (n - 1)
        top = choose(m, n == 1, p * 0 + 1, p + (n - 1)) * grown * share * before * inverse
        bottom = (p + n) * (gap + n * (1 + v)) * (p + (2 * n + 1)).reciprocal() + share + n
        inverse = choose(m, series, p + n, bottom + top).reciprocal()
        return choose(m, series, grown * u, -top) * inverse, inverse

    inverse = (p + 1) * gap.reciprocal()
    total = _summed(m, choose(m, series, p * 0 + 1, inverse), inverse, step)
    gammas = gammaln_change(m, both) - gammaln_change(m, a + 1) - gammaln_change(m, b + 1)
    logs = [m.where(near < 0.5, m.log1p(-near), m.log(z)) for z, near in ((x, y), (y, x))]
    found = (total * q * (a * logs[0] + b * logs[1] + gammas).growth()).derivative / first / second
    return m.where(lower, found, -found)

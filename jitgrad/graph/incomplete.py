"""The derivatives of the incomplete gamma and beta functions in their shape arguments, which SciPy lacks.

A tail is a product of powers and gamma functions, times a series or a continued fraction (DLMF 8.7.1, 8.9.2, 8.17.8
and 8.17.22; both fractions are contracted to their even parts). Running those on jets gives a derivative of any order.
The series has only positive terms, and serves to a standard deviation past the mean, where the fraction stops
cancelling.

The first argument is as in `graph.special`, with `iterate(step, state, going)` besides. That replaces the list `state`
by `step(*state)` in each element, for as long as `going(*state)` holds there.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.graph import special
from jitgrad.graph.jets import Jet, Orders

_MOST_TERMS = 1e7  # they grow as the root of the shape, so this reaches to 1e12; the result beyond is NaN
_NEGLIGIBLE = 2.0**-54


def _iterate(step: Callable[..., list[Any]], state: list[Any], going: Callable[..., Any]) -> list[Any]:
    while np.any(active := going(*state)):
        state = [np.where(active, new, old) for new, old in zip(step(*state), state)]
    return state


NUMPY = SimpleNamespace(**vars(special.NUMPY), **special.ON_ARRAYS, sqrt=np.sqrt, log1p=np.log1p, iterate=_iterate)


def _where(m: Any, condition: Any, a: Jet, b: Jet) -> Jet:
    return a.map(lambda x, y: m.where(condition, x, y), b)


def gammaln_change(m: Any, a: Jet) -> Jet:
    """`gammaln(a) - gammaln(a.value)`, for positive values."""
    x = a.value
    higher = [(-1) ** n * math.factorial(n - 1) * m.zeta(x - x + n, x) for n in range(2, sum(a.orders) + 1)]
    return a.change([m.digamma(x), *higher])


def _summed(m: Any, first: Jet, inverse: Jet, step: Callable[[Any, Jet], tuple[Jet, Jet]]) -> Jet:
    """Adds terms until they change no coefficient. `step(n, inverse)` gives the ratio of term `n` to the one before,
    and the next `inverse`. For a continued fraction this is Steed's method."""
    keys = list(first.terms)

    def jets(values: tuple[Any, ...]) -> list[Jet]:
        return [Jet(dict(zip(keys, values[i : i + len(keys)]))) for i in range(0, len(values), len(keys))]

    def following(n: Any, *values: Any) -> list[Any]:
        total, term, inverse = jets(values)
        ratio, inverse = step(n, inverse)
        term = term * ratio
        return [n + 1, *(x for jet in (total + term, term, inverse) for x in jet.terms.values())]

    def going(n: Any, *values: Any) -> Any:
        total, term, _ = jets(values)
        large = term.map(lambda a, b: m.absolute(a) > _NEGLIGIBLE * m.absolute(b), total)
        return functools.reduce(operator.or_, large.terms.values()) & (n < _MOST_TERMS)

    start = [first.value - first.value + 1, *(x for jet in (first, first, inverse) for x in jet.terms.values())]
    n, *values = m.iterate(following, start, going)
    return jets(tuple(values))[0].map(lambda x: m.where(n < _MOST_TERMS, x, math.nan))


def gammainc_by_shape(m: Any, orders: Orders, shape: Any, x: Any) -> Any:
    """A derivative of `gammainc(a, x)` in `a`, over `x ** a * exp(-x) / gamma(a)`."""
    (a,) = Jet.variables(orders, m.where((shape > 0) & (x > 0), shape, math.nan))
    lower = x < shape + m.sqrt(shape) + 2

    def step(n: Any, inverse: Jet) -> tuple[Jet, Jet]:
        top = (a - n) * inverse * n
        inverse = _where(m, lower, a + n, top - a + (x + (2 * n + 1))).reciprocal()
        return _where(m, lower, inverse * x, -top * inverse), inverse

    inverse = (-a + (x + 1)).reciprocal()
    total = _summed(m, _where(m, lower, a * 0 + 1, -a * inverse), inverse, step)
    return (total * (a * m.log(x) - gammaln_change(m, a + 1)).growth()).derivative / shape


def betainc_by_shapes(m: Any, orders: Orders, first: Any, second: Any, x: Any, y: Any) -> Any:
    """A derivative of `betainc(a, b, x)` in `a` and `b`, over `x ** a * y ** b / beta(a, b)`, where `y = 1 - x`."""
    a, b = Jet.variables(orders, m.where((first > 0) & (second > 0) & (x > 0) & (y > 0), first, math.nan), second)
    past_mean, spread = second * x - first * y, m.sqrt(first * (second / (first + second)))
    # The series runs in the smaller of x and y, and the fraction, which gives the other tail, in the larger.
    series = m.where(x <= y, past_mean, -past_mean) < spread + 2
    lower = series ^ (x > y)
    p, q, u, v = _where(m, lower, a, b), _where(m, lower, b, a), m.where(lower, x, y), m.where(lower, y, x)
    both, gap = p + q, p * v - q * u + 1

    def step(n: Any, inverse: Jet) -> tuple[Jet, Jet]:
        before = (p + (2 * n - 1)).reciprocal() * u
        share, grown = (q - n) * before * n, both + (n - 1)
        top = _where(m, n == 1, p * 0 + 1, p + (n - 1)) * grown * share * before * inverse
        bottom = (p + n) * (gap + n * (1 + v)) * (p + (2 * n + 1)).reciprocal() + share + n
        inverse = _where(m, series, p + n, bottom + top).reciprocal()
        return _where(m, series, grown * u, -top) * inverse, inverse

    inverse = (p + 1) * gap.reciprocal()
    total = _summed(m, _where(m, series, p * 0 + 1, inverse), inverse, step)
    gammas = gammaln_change(m, both) - gammaln_change(m, a + 1) - gammaln_change(m, b + 1)
    logs = [m.where(near < 0.5, m.log1p(-near), m.log(z)) for z, near in ((x, y), (y, x))]
    found = (total * q * (a * logs[0] + b * logs[1] + gammas).growth()).derivative / first / second
    return m.where(lower, found, -found)


DEFINITIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (gammainc_by_shape, betainc_by_shapes)}

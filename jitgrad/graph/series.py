"""Sums of as many terms as each element needs, written once for NumPy arrays and for the values of a kernel.

The first argument is as in `graph.special`, with `iterate(step, state, going)` besides. That replaces the list `state`
by `step(*state)` in each element, for as long as `going(*state)` holds there. All of this is for float64.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.graph import special
from jitgrad.graph.jets import Jet

MOST_TERMS = 1e7  # a sum that needs more is NaN
NEGLIGIBLE = 2.0**-54


def _iterate(step: Callable[..., list[Any]], state: list[Any], going: Callable[..., Any]) -> list[Any]:
    while np.any(active := going(*state)):
        state = [np.where(active, new, old) for new, old in zip(step(*state), state)]
    return state


NUMPY = SimpleNamespace(
    **vars(special.NUMPY), **special.ON_ARRAYS, sqrt=np.sqrt, log1p=np.log1p, expm1=np.expm1, iterate=_iterate
)


def choose(m: Any, condition: Any, a: Jet, b: Jet) -> Jet:
    return a.map(lambda x, y: m.where(condition, x, y), b)


def gammaln_change(m: Any, a: Jet) -> Jet:
    """`gammaln(a) - gammaln(a.value)`, for positive values."""
    x = a.value
    higher = [(-1) ** n * math.factorial(n - 1) * m.zeta(x - x + n, x) for n in range(2, sum(a.orders) + 1)]
    return a.change([m.digamma(x), *higher])


def adds_digits(m: Any, term: Jet, total: Jet) -> Any:
    large = term.map(lambda a, b: m.absolute(a) > NEGLIGIBLE * m.absolute(b), total)
    return functools.reduce(operator.or_, large.terms.values())


def counted(m: Any, step: Callable[..., list[Any]], state: list[Any], going: Callable[..., Any]) -> list[Any]:
    """As `iterate`, on jets and values. Both functions first take a count that starts at one."""

    def flat(items: list[Any]) -> list[Any]:
        return [x for item in items for x in (item.terms.values() if isinstance(item, Jet) else [item])]

    def nested(values: Any) -> list[Any]:
        left = iter(values)
        return [item.map(lambda _: next(left)) if isinstance(item, Jet) else next(left) for item in state]

    start = flat(state)
    count, *values = m.iterate(
        lambda n, *values: [n + 1, *flat(step(n, *nested(values)))],
        [start[0] - start[0] + 1, *start],
        lambda n, *values: going(n, *nested(values)) & (n < MOST_TERMS),
    )
    return nested([m.where(count < MOST_TERMS, x, math.nan) for x in values])

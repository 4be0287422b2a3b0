"""Derivatives that SciPy lacks, of any order and in any of a function's arguments, as sums for `graph.series`.

Each takes, after the words, how often to differentiate in each argument, and then the arguments.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.graph.incomplete import betainc_by_shapes, gammainc_by_shape
from jitgrad.graph.jets import Jet, Orders
from jitgrad.graph.series import NEGLIGIBLE, adds_digits, choose, counted, gammaln_change

_MOST_CANCELLED = 1e7  # a sum that is so much smaller than its terms has lost half of its digits, and is NaN
_RESCALED = 500  # bits


def _product(factors: Sequence[Any]) -> Any:
    return functools.reduce(operator.mul, factors)


def _logarithm(m: Any, x: Jet) -> Jet:
    inverse, count = 1 / x.value, sum(x.orders)
    slopes = [(-1) ** n * math.factorial(n) * _product([inverse] * (n + 1)) for n in range(count)]
    return x.change(slopes) + m.log(x.value)


def _hypergeometric(m: Any, above: Sequence[Jet], below: Jet, z: Jet, exponent: Jet) -> Any:
    """The derivative of `exp(exponent)` times the series with these parameters."""
    one = z * 0 + 1
    # A term may be tiny and later ones large, until each parameter has become positive and the terms shrink.
    least = sum((m.where(x.value < 0, -x.value, 0) for x in (*above, below)), one.value + 2)

    def step(n: Any, total: Jet, term: Jet, sizes: Jet, shift: Any, last: Any) -> list[Any]:
        ratio = _product([z * (1 / n), *(a + (n - 1) for a in above), (below + (n - 1)).reciprocal()])
        huge = sizes.value > 2.0**_RESCALED
        scale = m.where(huge, 2.0**-_RESCALED, one.value)
        term = term * ratio * scale
        sizes = sizes * scale + term.map(m.absolute)
        return [total * scale + term, term, sizes, m.where(huge, shift + _RESCALED, shift), m.absolute(ratio.value)]

    def going(n: Any, total: Jet, term: Jet, sizes: Jet, shift: Any, last: Any) -> Any:
        return adds_digits(m, term, sizes) | (((n < least) | (last > 1)) & (total.value - total.value == 0))

    total, _, sizes, shift, _ = counted(m, step, [one, one, one, one.value - 1, one.value], going)
    growth = exponent.growth()
    found = total * growth
    # A coefficient may well be zero, so its error is measured against all of them.
    scale = functools.reduce(operator.add, found.map(m.absolute).terms.values())
    is_lost = sizes.terms[sizes.orders] > _MOST_CANCELLED * scale
    return m.where(is_lost, math.nan, found.derivative * m.exp(exponent.value + shift * math.log(2)))


def hyp0f1_derivative(m: Any, orders: Orders, *operands: Any) -> Any:
    b, z = Jet.variables(orders, *operands)
    return _hypergeometric(m, [], b, z, z * 0)


def hyp1f1_derivative(m: Any, orders: Orders, *operands: Any) -> Any:
    """Kummer's transformation (DLMF 13.2.39) makes the argument positive."""
    a, b, z = Jet.variables(orders, *operands)
    negative = z.value < 0
    return _hypergeometric(
        m, [choose(m, negative, b - a, a)], b, choose(m, negative, -z, z), choose(m, negative, z, z * 0)
    )


def hyp2f1_derivative(m: Any, orders: Orders, *operands: Any) -> Any:
    """Pfaff's transformation (DLMF 15.8.1) takes a negative argument into (0, 1). From one up, the result is NaN."""
    first, second, c, z = Jet.variables(orders, *operands[:3], m.where(operands[3] < 1, operands[3], math.nan))
    negative, ordered = z.value < 0, first.value < second.value
    a, b = choose(m, ordered, second, first), choose(m, ordered, first, second)
    mapped, exponent = z * (z - 1).reciprocal(), -b * _logarithm(m, -z + 1)
    above = [choose(m, negative, c - a, a), b]
    return _hypergeometric(m, above, c, choose(m, negative, mapped, z), choose(m, negative, exponent, z * 0))


def ive_derivative(m: Any, orders: Orders, order: Any, argument: Any) -> Any:
    """For an order above -1 and a positive argument (DLMF 10.39.9)."""
    v, x = Jet.variables(orders, m.where(order > -1, order, math.nan), argument)
    exponent = v * _logarithm(m, x * 0.5) - x - gammaln_change(m, v + 1) - m.gammaln(order + 1)
    return _hypergeometric(m, [], v + 1, x * x * 0.25, exponent)


def kve_derivative(m: Any, orders: Orders, v: Any, x: Any) -> Any:
    """The trapezoid rule for the integral of `exp(x - x * cosh(t)) * cosh(v * t)` over t > 0 (DLMF 10.32.9).

    Its error falls exponentially as the step becomes small beside the width of the peak. The order in `v` is not zero.
    """
    (in_v, in_x), size = orders, m.absolute(v)
    width = 0.5 / m.sqrt(m.sqrt(m.where(x > 0, x * x, math.nan) + v * v) + 9)

    def step(n: Any, total: Any, term: Any) -> list[Any]:
        t = n * width
        rise = m.expm1(t)
        drop, mirrored = -0.5 * rise * (rise / (rise + 1)), m.expm1(-2 * size * t)
        term = _product(
            [m.exp(x * drop + size * t), -mirrored if in_v % 2 else 2 + mirrored, *[t] * in_v, *[drop] * in_x]
        )
        return [total + term, term]

    zero = width - width
    total, _ = counted(
        m, step, [zero, zero + 1], lambda n, total, term: m.absolute(term) > NEGLIGIBLE * m.absolute(total)
    )
    return 0.5 * width * (m.where(v < 0, -total, total) if in_v % 2 else total)


def elliprj_derivative(m: Any, orders: Orders, *operands: Any) -> Any:
    """The trapezoid rule in `log(t)` for Carlson's integral (DLMF 19.16.2), whose derivatives only raise its powers."""
    width, exponents = 0.375, [0.5, 0.5, 0.5, 1]
    powers = [exponent + order for exponent, order in zip(exponents, orders)]
    factor = 1.5 * math.prod(-(exponent + i) for exponent, order in zip(exponents, orders) for i in range(order))
    p = m.where(operands[3] > 0, operands[3], math.nan)
    least, at_zero = p, p - p
    for x, power in zip(operands[:3], powers):
        least, at_zero = m.where((x > 0) & (x < least), x, least), m.where(x == 0, at_zero + power, at_zero)
    start = m.log(least) - 38 / m.where(at_zero < 1, 1 - at_zero, math.nan)

    def step(n: Any, total: Any, term: Any) -> list[Any]:
        t = m.exp(start + n * width)
        sums = [t + x for x in operands]
        term = t / _product([*map(m.sqrt, sums[:3]), sums[3], *(x for x, k in zip(sums, orders) for _ in range(k))])
        return [total + term, term]

    total, _ = counted(m, step, [start - start, start - start + 1], lambda n, total, term: term > NEGLIGIBLE * total)
    return factor * width * m.where(at_zero >= 1, math.inf, total)


_OF_SHAPES = gammainc_by_shape, betainc_by_shapes
_OF_ALL = hyp0f1_derivative, hyp1f1_derivative, hyp2f1_derivative, ive_derivative, kve_derivative, elliprj_derivative
DEFINITIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (*_OF_SHAPES, *_OF_ALL)}

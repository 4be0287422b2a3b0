"""The densities of the gamma and beta distributions, and the derivatives of their integrals in the shape arguments."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.graph import incomplete
from jitgrad.graph.jets import Jet
from jitgrad.graph.series import gammaln_change
from jitgrad.graph.special import ON_ARRAYS
from jitgrad.libraries.special.sums import summed
from jitgrad.libraries.special.table import Form, with_slopes

_TRACED = SimpleNamespace(**ON_ARRAYS)
_STIRLING = 15  # from here on, the six terms of `_stirling_rest` reach the last digit


def _stirling_rest(x: Any) -> Any:
    """`gammaln(x) - (x - 1 / 2) * log(x) + x - log(2 * pi) / 2`, for a large `x`."""
    inverse, series = 1 / x, 0.0
    for coefficient in (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = series * (inverse * inverse) + coefficient
    return series * inverse


def log_rising(a: Any, b: Any) -> Any:
    """`gammaln(a + b) - gammaln(a)`, which keeps its digits where `a` is far larger than `b`."""
    large = (a > _STIRLING) & (a + b > _STIRLING)
    x = np.where(large, a, 2 * _STIRLING)
    stirling = (x - 0.5) * np.log1p(b / x) + b * (np.log(x + b) - 1) + (_stirling_rest(x + b) - _stirling_rest(x))
    return np.where(large, stirling, _TRACED.gammaln(a + b) - _TRACED.gammaln(a))


def log_beta(a: Any, b: Any) -> Any:
    smaller, larger = np.where(a < b, a, b), np.where(a < b, b, a)
    return _TRACED.gammaln(smaller) - log_rising(larger, smaller)


def _logarithm(x: Any) -> Any:
    """Zero at zero, where `_at_zero` takes over."""
    return np.log(np.where(x == 0, 1, x))


def _at_zero(x: Any, exponent: Any) -> Any:
    """A power has the right derivatives at zero, and the exponential of a logarithm does not."""
    return np.where(x == 0, x**exponent, 1)


def gamma_density(a: Any, x: Any) -> Any:
    """Where `a` is large, terms of the size of `a * log(a)` are cancelled on paper."""
    near = (a > _STIRLING) & (x > 0.5 * a)
    excess = (x - a) / a
    centred = (a - 1) * np.log1p(excess) - (x - a) - 0.5 * np.log(2 * np.pi * a) - _stirling_rest(a)
    direct = (a - 1) * _logarithm(x) - x - _TRACED.gammaln(a)
    return np.where(x == np.inf, 0, np.exp(np.where(near, centred, direct)) * _at_zero(x, a - 1))


def _logarithms(x: Any, y: Any) -> list[Any]:
    return [np.where(other < 0.5, np.log1p(-other), _logarithm(z)) for z, other in ((x, y), (y, x))]


def beta_density(a: Any, b: Any, x: Any, y: Any) -> Any:
    """`y` is `1 - x`, which a caller may know more exactly than by subtraction."""
    log_x, log_y = _logarithms(x, y)
    return np.exp((a - 1) * log_x + (b - 1) * log_y - log_beta(a, b)) * _at_zero(x, a - 1) * _at_zero(y, b - 1)


def _times_growth(density: Any, logarithm: Jet, at_edge: Any) -> Any:
    """The derivative of a density, from the jet of its logarithm. At the edge of the support that is infinite."""
    return np.where(at_edge, np.where(density == 0, 0, np.nan), density * logarithm.growth().derivative)


@functools.cache
def gammainc_by_shape(order: int = 1) -> Form:
    """A derivative of `gammainc(a, x)` in `a`, as a function of `a` and `x`."""
    ratio = summed(incomplete.gammainc_by_shape, (order,), 2)

    def value(a: Any, x: Any) -> Any:
        return np.where((x == 0) | (x == np.inf), 0, x * gamma_density(a, x) * ratio(a, x))

    def by_x(result: Any, a: Any, x: Any) -> Any:
        (jet,) = Jet.variables((order,), a)
        logarithm = jet * np.log(x) - gammaln_change(_TRACED, jet)
        return _times_growth(gamma_density(a, x), logarithm, (x == 0) | (x == np.inf))

    return with_slopes(f"gammainc_by_shape_{order}", value, lambda _, a, x: gammainc_by_shape(order + 1)(a, x), by_x)


def beta_slopes(in_a: int = 0, in_b: int = 0) -> list[Form]:
    """Of a derivative of `betainc`, in `a`, `b`, `x` and `y = 1 - x`. The smaller of those takes their slope."""

    def density(a: Any, b: Any, x: Any, y: Any) -> Any:
        if not in_a + in_b:
            return beta_density(a, b, x, y)
        (p, q), (log_x, log_y) = Jet.variables((in_a, in_b), a, b), _logarithms(x, y)
        gammas = gammaln_change(_TRACED, p + q) - gammaln_change(_TRACED, p) - gammaln_change(_TRACED, q)
        at_edge = ((x == 0) & (in_a > 0)) | ((y == 0) & (in_b > 0))
        return _times_growth(beta_density(a, b, x, y), p * log_x + q * log_y + gammas, at_edge)

    return [
        lambda _, *operands: betainc_by_shapes(in_a + 1, in_b)(*operands),
        lambda _, *operands: betainc_by_shapes(in_a, in_b + 1)(*operands),
        lambda _, a, b, x, y: np.where(x > y, 0, density(a, b, x, y)),
        lambda _, a, b, x, y: np.where(x > y, -density(a, b, x, y), 0),
    ]


@functools.cache
def betainc_by_shapes(in_a: int, in_b: int) -> Form:
    """A derivative of `betainc(a, b, x)` in `a` and `b`, as a function of `a`, `b`, `x` and `1 - x`."""
    ratio = summed(incomplete.betainc_by_shapes, (in_a, in_b), 4)

    def value(a: Any, b: Any, x: Any, y: Any) -> Any:
        return np.where((x == 0) | (y == 0), 0, x * y * beta_density(a, b, x, y) * ratio(a, b, x, y))

    return with_slopes(f"betainc_by_shapes_{in_a}_{in_b}", value, *beta_slopes(in_a, in_b))

"""The derivatives of the incomplete functions in their shape arguments, against mpmath's, far into the tails."""

import numpy as np
import pytest
from oracles import assert_same, eagerly, fetched
from scipy import special

import jitgrad as jg

mpmath = pytest.importorskip("mpmath")


def slope(function, i=0):
    return jg.grad(lambda *args: function(*args).sum(), i)


def exact(tail, *at):
    """The first two derivatives in the first argument."""
    with mpmath.workdps(60):
        step, (a, *rest) = mpmath.mpf(1e-15), map(mpmath.mpf, at)
        below, centre, above = (tail(a + k * step, *rest) for k in (-1, 0, 1))
        return float((above - below) / (2 * step)), float((above - 2 * centre + below) / step**2)


def upper_gamma(a, x):
    return -mpmath.gammainc(a, 0, x, regularized=True) if x < a else mpmath.gammainc(a, x, regularized=True)


def lower_beta(a, b, x):
    return mpmath.betainc(a, b, 0, x, True) if x < a / (a + b) else -mpmath.betainc(b, a, 0, 1 - x, True)


@pytest.mark.parametrize(
    ("function", "tail", "points"),
    [
        (
            special.gammaincc,
            upper_gamma,
            [(1e-3, 1e-9), (1e-3, 1.9), (0.5, 600), (1, 4), (3, 1e-40), (3, 6.8), (40, 2), (900, 905), (900, 1500)],
        ),
        pytest.param(
            special.betainc,
            lower_beta,
            [(1e-3, 2, 0.3), (2, 1e-3, 0.9), (1, 1, 0.4), (3, 2, 1e-30), (3, 9, 1 - 1e-9), (400, 0.5, 0.99),
             (0.5, 400, 0.01), (300, 200, 0.59), (300, 200, 0.3), (5, 70, 0.45)],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["gamma", "beta"],
)  # fmt: skip
def test_two_derivatives_in_a_shape(transform, function, tail, points):
    found = transform(lambda *args: (slope(function)(*args), slope(slope(function))(*args)))(*np.array(points).T)
    np.testing.assert_allclose(fetched(found), np.transpose([exact(tail, *point) for point in points]), 1e-10)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (slope(lambda a: special.gammainc(a, np.array([0, np.inf]))), [0.5, 2], [0, 0]),
        (slope(lambda x: special.gammainc(np.array([0.5, 1, 2, 2]), x)), [0, 0, 0, np.inf], [np.inf, 1, 0, 0]),
        (slope(slope(lambda x: special.gammainc(np.array([1, 2, 3]), x))), [0, 0, 0], [-1, 1, 0]),
        (slope(lambda a: special.betainc(a, 2, np.array([0, 1]))), [0.5, 2], [0, 0]),
        (slope(lambda x: special.betainc(1, 3, x)), [0, 1], [3, 0]),
        (slope(slope(lambda x: special.betainc(2, 2, x))), [0, 1], [6, -6]),
        (slope(lambda a: special.gammaincinv(a, np.array([0, 1]))), [2, 2], [0, 0]),
        (slope(lambda a: special.gammainc(a, 1)), [-1, np.nan], [np.nan, np.nan]),
        (slope(lambda df: special.stdtr(df, np.array([-np.inf, 0]))), [3, 3], [0, 0]),
    ],
)
def test_the_ends_of_the_support(function, x, expected):
    assert_same(eagerly(function)(np.array(x, float)), np.array(expected, float))

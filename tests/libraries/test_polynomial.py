import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match
from numpy import polynomial
from oracles import assert_same, eagerly, normal

import jitgrad as jg

X = normal(2, 6) / 2
FAMILIES = {
    "poly": (polynomial.polynomial, polynomial.Polynomial),
    "cheb": (polynomial.chebyshev, polynomial.Chebyshev),
    "leg": (polynomial.legendre, polynomial.Legendre),
    "lag": (polynomial.laguerre, polynomial.Laguerre),
    "herm": (polynomial.hermite, polynomial.Hermite),
    "herme": (polynomial.hermite_e, polynomial.HermiteE),
}
PREFIXES = [pytest.param(x, marks=[pytest.mark.slow] * (x != "cheb")) for x in FAMILIES]


def functions(prefix):
    names = ("val", "der", "int", "vander", "fit", "val2d")
    value, derivative, integral, vander, fit, plane = (getattr(FAMILIES[prefix][0], prefix + name) for name in names)
    return lambda x: (
        (value(x[0], x[1, :3]), derivative(x[0, :3], 2), integral(x[0, :3], k=1, lbnd=0.5)),
        (vander(x[0], 2), fit(x[0], x[1], 2, w=x[0]), plane(x[0], x[1], x[:, :2])),
    )


def methods(prefix):
    kind = FAMILIES[prefix][1]
    outside = kind([1, 2, 3], domain=[0, 2])

    def results(x):
        series = kind(x[1, :3], domain=[0, 2])
        calculus = series.deriv()(x[0]), series.integ().coef, kind.fit(X[0], x[1], 2).convert().coef
        return outside(x[0]), calculus, (2 - series * outside + x[0, 0] * series**2 / 3).coef, (-series + -outside)(0.5)

    return results


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("case", [functions, methods])
def test_values(case, prefix):
    assert_values_match(eagerly, case(prefix), X)


@pytest.mark.slow
@pytest.mark.parametrize("case", [functions, methods])
def test_derivatives(case):
    assert_derivatives_match(eagerly, lambda x: np.tanh(np.hstack([np.ravel(y) for y in case("leg")(x)[1]])), X)


def at_two(kind):
    return lambda c: (kind(c) * kind([1, 1]) + kind(c[:1]).integ(2))(2.0)


@pytest.mark.parametrize(
    "function",
    [
        at_two(polynomial.Polynomial),
        at_two(polynomial.Legendre),
        lambda c: polynomial.chebyshev.chebval(2.0, polynomial.chebyshev.chebmulx(c[:1])),
        lambda c: np.poly1d(c)(2.0) + np.poly1d(c).deriv()(3.0),
        lambda c: (np.poly1d(c) * np.poly1d([1, 1]))(2.0) + (-np.poly1d(c) / 2)(3.0) + (np.poly1d([1, 1]) * c[0])(1.0),
        lambda c: np.polyval(np.polydiv(np.append(c, 0), [1, 1, 2])[1], 2.0),
        lambda c: np.polyval(np.polymul(c, [1, 1]), 2.0),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jg.jit(f, "numpy")], ids=["eager", "numpy"])
def test_coefficients_that_are_zero_have_gradients(function, wrap):
    assert_same(wrap(jg.grad(function))(np.zeros(3)), np.array([function(unit) for unit in np.eye(3)]))

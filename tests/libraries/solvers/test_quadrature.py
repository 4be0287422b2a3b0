"""`quad` and its kin give SciPy's values, and derivatives by Leibniz's rule."""

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from numpy.testing import assert_allclose
from oracles import raises_here
from scipy.integrate import dblquad, fixed_quad, nquad, quad, quad_vec, tplquad

import jitgrad as jg

P = np.array([0.4, 1.3, 2.1])
INTEGRALS = {
    "limits": lambda p: quad(lambda x: np.sin(p[2] * x) / x, p[0], p[1])[0],
    "args": lambda p: quad(lambda x, a, b: x**a * np.exp(-b * x), 0, np.inf, args=(p[1], p[2]))[0],
    "one arg": lambda p: quad(lambda x, a: np.exp(-a * x * x), -np.inf, p[0], args=p[1])[0],
    "traced infinity": lambda p: quad(lambda x: x * np.exp(-p[1] * x), p[0], np.where(p[0] > 0, np.inf, p[1]))[0],
    "singular end": lambda p: quad(lambda x: np.cos(p[1] * x) / np.sqrt(x), 0, 1)[0],
    "weight": lambda p: quad(lambda x: np.exp(-p[1] * x), 0, np.inf, weight="cos", wvar=3.0)[0],
    "points": lambda p: quad(lambda x: p[1] ** 2 if x < 0.5 else x * p[0] ** 3, 0, 1, points=[0.5], epsrel=1e-10)[0],
    "complex": lambda p: abs(quad(lambda x: np.exp(1j * p[2] * x), 0, p[1], complex_func=True)[0]),
    "vector": lambda p: quad_vec(lambda x: np.exp(-p * x), p[0], 2)[0].prod(),
    "nested": lambda p: nquad(lambda y, x, c: x * y + c, [lambda x, c: (0, x * c), (0, p[0])], (p[1],))[0],
    "double": lambda p: dblquad(lambda y, x: (x + p[2] * y) ** 2, 0, p[0], lambda x: -x * p[1], 1)[0],
    "fixed": lambda p: fixed_quad(lambda x, a: np.exp(a * x), p[0], p[1], (p[2],), n=3)[0],
}


@pytest.mark.parametrize("name", INTEGRALS)
def test_values_and_two_orders(interpreted, name):
    assert_allclose(interpreted(INTEGRALS[name])(P), INTEGRALS[name](P), rtol=1e-12)
    assert_two_orders_match(INTEGRALS[name], P, interpreted, step=1e-4)


def test_a_triple_integral():
    volume = jg.jit(lambda a: tplquad(lambda z, y, x: a * x, 0, 1, 0, lambda x: x, 0, lambda x, y: y)[0], "numpy")
    assert_allclose(volume(2.0), 0.25)


def test_forward_mode_under_vmap(interpreted):
    def slope(a):
        return jg.jvp(lambda a: quad(lambda x: np.exp(a * x), 0, 1 / a)[0], (a,), (1.0,))[1]

    assert_allclose(interpreted(jg.vmap(slope))(P), (1 - np.e) / P**2)


def test_natively(backend):
    assert_allclose(jg.jit(jg.grad(lambda a: quad(lambda x: a * x, 0, a)[0]), backend)(2.0), 6)


def test_a_jump_that_moves_is_an_error_and_a_kink_is_not(interpreted):
    def integral(function):
        return lambda a: quad(function, 0, 1, (a,))[0]

    def window(x, a):
        return (np.exp(np.sin(np.cos(np.exp(np.sin(x))))) if x < a else 0.0) if x > 0.1 else 1.0

    kinked = integral(lambda x, a: x - a if x > a else a - x)
    assert_allclose(interpreted(jg.grad(kinked))(0.3), -0.4, rtol=1e-6)
    for function in jg.hessian(kinked), jg.grad(integral(window)), jg.grad(integral(lambda x, a: np.floor(x / a))):
        with pytest.raises(jg.TraceError, match="jumps at a place that moves"):
            interpreted(function)(0.3)


JUMPING = {
    "scan": lambda x, a: jg.scan(lambda total, k: (total + np.where(x > k * a, 1.0, 0), None), 0.0, P)[0],
    "while": lambda x, a: jg.while_loop(lambda n: n * a < x, lambda n: n + 1, 0.0),
    "argmin": lambda x, a: P[np.argmin(abs(x - a * P))],
    "argsort": lambda x, a: P[np.argsort(np.array([x, a]))[0]],
    "sign": lambda x, a: abs(x - a) / (x - a),
    "arctan": lambda x, a: np.arctan(1 / (x - a)),
    "branch cut": lambda x, a: np.log(1j * (x - a) - 1).imag,
}


@pytest.mark.parametrize("name", JUMPING)
def test_a_jump_is_found_however_it_is_written(name):
    with pytest.raises(jg.TraceError, match="jumps at a place that moves"):
        jg.grad(lambda a: quad(JUMPING[name], 0, 1, (a,))[0])(0.3)


def test_a_kink_in_a_loop_is_no_jump(interpreted):
    def ramps(x, a):
        return jg.scan(lambda total, k: (total + np.where(x > k * a, x - k * a, 0), None), 0.0, P)[0]

    assert_allclose(
        interpreted(jg.grad(lambda a: quad(ramps, 0, 1, (a,), limit=200)[0]))(0.3), -P @ (1 - 0.3 * P), rtol=1e-6
    )


def test_a_derivative_whose_integral_diverges_is_nan():
    assert np.isnan(jg.grad(lambda a: quad(lambda x: (x + a) ** -0.5, 0, 1)[0])(0.0))


def test_options_that_are_not_supported_are_named():
    with raises_here(jg.TraceError, "quad with full_output"):
        jg.grad(lambda a: quad(np.sin, 0, a, full_output=1)[0])(1.0)
    with raises_here(jg.TraceError, "quad with a weight and a gradient"):
        jg.grad(lambda a: quad(np.exp, 0, 1, weight="sin", wvar=a)[0])(1.0)


def test_a_callback_may_be_the_integrand(interpreted):
    assert_allclose(interpreted(lambda a: quad(lambda x: jg.callback(np.cos, x, x), 0, a)[0])(1.0), np.sin(1))

import math

import numpy as np
import pytest
from backends.numerics import FLOATS, assert_within_ulps, hard_arguments
from isolation import finish, python
from oracles import assert_matches_numpy, assert_same, eagerly, fetched

import jitgrad as jg

special = pytest.importorskip("scipy.special")

UNARY = ["expit", "log_expit", "logit", "erf", "erfc", "ndtr", "log_ndtr", "gammaln", "digamma"]
EDGES = np.array([0, -0.0, 0.25, 0.5, 1, 2, 8, -0.5, -1, -2, -2.5, np.inf, -np.inf, np.nan])


def every_function(x, y):
    return [getattr(special, name)(x) for name in UNARY], special.xlogy(x, y), special.xlog1py(x, y)


@pytest.mark.parametrize("dtype", FLOATS)
def test_poles_zeros_and_infinities_match_scipy(transform, dtype):
    assert_matches_numpy(transform, every_function, *(x.ravel().astype(dtype) for x in np.meshgrid(EDGES, EDGES)))


@pytest.mark.parametrize("dtypes", [("int8", "int8"), ("int64", "float32"), ("bool", "float64")])
def test_integers_become_float64(dtypes):
    assert_matches_numpy(eagerly, every_function, *(np.arange(4).astype(dtype) for dtype in dtypes))


def test_python_numbers_do_not_widen_float32():
    assert eagerly(lambda x: special.xlogy(2.0, x))(np.ones(2, np.float32)).dtype == np.float32


# The bounds leave room for SciPy's own error in float64.
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "allowed"), [("erf", 4), ("logit", 4), ("gammaln", 16), ("digamma", 8)])
def test_a_function_is_accurate_over_its_whole_range(backend, name, allowed, dtype):
    function, x = getattr(special, name), hard_arguments(dtype)
    x = x[~(x < 0)] if name in ("gammaln", "digamma") else x
    x = x[~((x < np.finfo(dtype).tiny) | (x > np.float64(1e305)))] if name == "gammaln" else x  # where SciPy gives up
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64))
    # In float64, SciPy's gammaln is accurate near its zeros in the absolute sense only.
    floor = 0.25 if (name, dtype) == ("gammaln", np.float64) else 0
    assert_within_ulps(np.asarray(jg.jit(function, backend=backend)(x)), exact, allowed, [x], name, floor)


@pytest.mark.parametrize("dtype", FLOATS)
def test_erfc_keeps_its_digits_down_to_the_subnormals(backend, dtype):
    x = np.random.default_rng(0).uniform(-6, 28, 20_000).astype(dtype)
    exact = np.array([math.erfc(value) for value in x.tolist()])
    assert_within_ulps(np.asarray(jg.jit(special.erfc, backend=backend)(x)), exact, 8, [x], "erfc")


@pytest.mark.parametrize("dtype", FLOATS)
def test_negative_arguments_are_reflected(transform, dtype):
    x = -(np.arange(40)[:, None] + np.array([2**-10, 0.125, 0.5, 0.75])).astype(dtype)
    assert_matches_numpy(transform, lambda x: (special.gammaln(x), special.digamma(x)), x)


def derivatives(function, orders):
    def summed(function):
        return lambda x: function(x).sum()

    found = [function]
    for _ in range(orders):
        found.append(jg.grad(summed(found[-1])))
    return lambda x: [derivative(x) for derivative in found[1:]]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", UNARY)
def test_derivatives_match_finite_differences_to_third_order(transform, name):
    function, step = getattr(special, name), 1e-6
    x = np.array([0.1, 0.25, 0.5, 0.9] if name == "logit" else [-3.4, -0.5, 0.3, 1, 2.5, 8, 30])
    above, below = ([function(at), *derivatives(function, 2)(at)] for at in (x + step, x - step))
    assert_same(transform(derivatives(function, 3))(x), [(a - b) / (2 * step) for a, b in zip(above, below)], 1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_derivatives_of_gammaln_are_the_polygamma_functions(transform, dtype):
    x = np.array([1e-3, 0.3, 1, 2.5, 7.9, 8, 30, 1e4], dtype)
    for order, found in enumerate(fetched(transform(derivatives(special.gammaln, 5))(x))):
        np.testing.assert_allclose(found, special.polygamma(order, x.astype(float)), rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: special.xlogy(0, x), [0, 2], [0, 0]),
        (lambda x: special.xlog1py(0, x), [-1, 2], [0, 0]),
        (lambda x: special.xlogy(x, 2), [0], [np.log(2)]),
        (jg.grad(lambda x: special.xlogy(x[0], x[1])), [0, 2], [0.5, 0.5]),
        (special.logit, [0, 0.5, 1], [np.inf, 4, np.inf]),
        (lambda x: np.log(special.expit(x)), [-300, 300], [1, 0]),
        (special.erf, [-np.inf, 1e30], [0, 0]),
        (lambda x: np.where(x > 0, special.gammaln(x), 0), [0, -1, 1], [0, 0, -np.euler_gamma]),
    ],
)
def test_gradients_at_poles_and_in_the_tails(transform, function, x, expected):
    assert_same(transform(jg.grad(lambda x: function(x).sum()))(np.float32(x)), np.float32(expected))


def test_jitgrad_does_not_import_scipy():
    finish(python("-c", "import sys, jitgrad; assert 'scipy' not in sys.modules"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_log_ndtr_and_its_slope_hold_far_into_the_tail(transform, dtype):
    x = np.array([-1e6, -300, -38, -20.5, -20, -14, -6.25, -6, -1, 0, 3, 9])
    slope = np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))
    found = transform(lambda x: (special.log_ndtr(x), jg.grad(lambda x: special.log_ndtr(x).sum())(x)))(x.astype(dtype))
    np.testing.assert_allclose(fetched(found), (special.log_ndtr(x), slope), 500 * np.finfo(dtype).eps)

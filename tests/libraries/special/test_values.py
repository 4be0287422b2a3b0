"""Poles, infinities and tails, of the functions whose values are not simply SciPy's own."""

import itertools

import numpy as np
import pytest
from backends.numerics import FLOATS, assert_within_ulps, hard_arguments
from oracles import assert_matches_numpy, assert_same, eagerly, raises_here
from scipy import special

import jitgrad as jg

EDGES = 0, 1e-300, 0.5, 1, 2, 30, 1e9, -0.5, -1, -3, np.inf, -np.inf, np.nan
UNARY = "erfcx erfinv ndtri i0e i1e i0 i1 log_ndtr loggamma exprel entr cosm1 cbrt round factorial zeta"
BINARY = "betaln rel_entr kl_div huber pseudo_huber comb perm"
ROUGH = "betaln", "kl_div", "pseudo_huber"  # SciPy's own overflow, or hide a NaN


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_edges(name):
    edges = np.array(EDGES)[[0, *range(2, 10)]] if name in ROUGH else EDGES
    args = np.array(list(itertools.product(edges, repeat=1 + (name in BINARY.split())))).T
    rtol = 1e-11 if name == "cosm1" else 1e-12  # on Windows, SciPy's own cosine of 1e9 is no closer
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(eagerly(getattr(special, name))(*args), getattr(special, name)(*args), rtol, 1e-15)


# The bounds leave room for SciPy's own error in float64.
@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_vector_kernels_are_accurate_over_their_whole_range(dtype):
    names, random = ("erfcx", "erfinv", "ndtri", "i0e", "i1e"), np.random.default_rng(0)
    x = np.concatenate([hard_arguments(dtype), EDGES, random.uniform(-1, 1, 999), 1 - 0.5 ** np.arange(54)]).astype(
        dtype
    )
    x = x[~((x != 0) & (abs(x) < 16 * np.finfo(dtype).tiny))] + 0
    results = jg.jit(lambda x: [getattr(special, name)(x) for name in names], backend="cpu")(x)
    for name, found in zip(names, results):
        kept = ~(x < -2) if (name, dtype) == ("erfcx", np.float64) else slice(None)  # SciPy rounds the square there
        with np.errstate(all="ignore"):
            exact = getattr(special, name)(x[kept].astype(np.float64))
        assert_within_ulps(np.asarray(found)[kept], exact, 16, [x[kept]], name)


def test_betaln_keeps_its_digits_beside_a_large_argument():
    a = np.array([20, 1e3, 1e5, 1e9, 1e200])
    assert eagerly(special.betaln)(np.inf, 2.0) == -np.inf
    assert_same(eagerly(special.betaln)(a, 1.0), -np.log(a), 1e-14)
    np.testing.assert_allclose(jg.grad(lambda a: special.betaln(a, 1.0).sum())(a), -1 / a, 1e-13)


@pytest.mark.parametrize("n", [0, 1, 2, 5, 25])
def test_polygamma_and_zeta_of_a_constant_order(n):
    x = np.array([-7.3, -2, -0.4, 0, 0.3, 2, 40, 1e6])
    found = eagerly(lambda x: (special.polygamma(n, x), special.zeta(n + 2, x)))(x)
    np.testing.assert_allclose(found, (special.polygamma(n, x), special.zeta(n + 2, x)), 1e-12)


def test_multigammaln(transform):
    assert_matches_numpy(transform, lambda a: special.multigammaln(a, 3), np.array([[1.1, 4], [2, 30]]))
    with raises_here(ValueError, "multigammaln needs a > "):
        np.asarray(transform(lambda a: special.multigammaln(a, 3))(np.array([[1.0, 4], [2, 30]])))


def test_options():
    def function(n, x):
        counts = special.comb(n, 2, repetition=True), special.comb(N=7, k=n), special.factorial(n)
        return counts, special.spherical_kn(n, x, derivative=True), special.kvp(n, x, 3), special.assoc_laguerre(x, n)

    assert_matches_numpy(eagerly, function, np.arange(4), np.array([0.3, 1, 2, 5]))
    assert_matches_numpy(eagerly, lambda x: special.legendre(3)(x), np.array([0.3, 1, 2, 5]))
    with raises_here(TypeError, "eval_hermite takes an integer"):
        eagerly(lambda x: special.eval_hermite(2.5, x))(np.ones(2))
    with raises_here(TypeError, "comb with exact=True"):
        eagerly(lambda x: special.comb(x, 2, exact=True))(np.ones(2))


def test_an_exact_count_in_a_loop():
    def function(x):
        return sum(special.comb(40, k, exact=True) * x**k for k in range(41))

    assert_matches_numpy(lambda f: jg.jit(f, backend="numpy"), function, np.float64(0.5))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (special.entr, [0, 1], [np.inf, -1]),
        (lambda y: special.rel_entr(0, y), [0, 2], [0, 0]),
        (special.exprel, [-np.inf, 0, 1e-9], [0, 0.5, 0.5 + 1e-9 / 3]),
        (lambda power: special.boxcox(0, power), [2], [0.25]),
        (lambda x: special.boxcox(x, 1), [0], [1]),
        (lambda a: special.poch(a, 2), [-3, -1, 0], [-5, -1, 1]),
        (lambda n: special.binom(n, 200), [0], [-1 / 200]),
        (lambda x: special.jv(np.arange(3), x), [0, 0, 0], [0, 0.5, 0]),
        (lambda x: special.sici(x)[0] + special.shichi(x)[0], [0], [2]),
        (special.i0e, [0, 1e10], [0, -0.5e-15 / np.sqrt(2 * np.pi) * (1 + 0.375e-10)]),
        (special.erfcx, [1e10], [-1e-20 / np.sqrt(np.pi)]),
        (special.ndtri, [0, 1], [np.inf, np.inf]),
        (lambda x: special.voigt_profile(x, 0, 1), [1], [-0.5 / np.pi]),
        (lambda z: special.hyp2f1(57.22, 0.67, 27.63, z), [0.81], [7820704942.8392105]),
        (lambda a: special.hyp1f1(a, 1, -2000), [0], [-np.log(2000) - np.euler_gamma]),
        (lambda a: special.hyp2f1(a, 1, 1, np.array([0.99, -30])), [0, 0], -np.log([0.01, 31])),
        (lambda v: special.ive(v, np.array([0, 900])), [1, 0.5], [0, -0.5 / 900 / np.sqrt(1800 * np.pi) * 1.000556174]),
    ],
)
def test_slopes_at_special_points(function, x, expected):
    np.testing.assert_allclose(jg.grad(lambda x: function(x).sum())(np.array(x, float)), expected, 1e-8)


def test_a_sum_that_cancels_is_nan():
    assert np.isnan(jg.grad(lambda b: special.hyp0f1(b, -900.0))(1.5))


def test_a_missing_derivative_names_the_order():
    with raises_here(TypeError, "scipy.special.jv is not available in its argument 1, `v`"):
        jg.grad(lambda v: special.jv(v, 2.0))(1.5)

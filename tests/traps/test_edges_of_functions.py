"""NumPy's and SciPy's functions beside NaN, at the ends of their ranges, and on long inputs."""

import tracemalloc

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, eagerly, normal

import jitgrad as jg


def test_interp_beside_nan_and_infinity(transform):
    x = np.array([-1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, np.nan])
    tables = np.array([[4, 5, np.nan, 6], [np.inf, np.inf, 1, -np.inf], [0, np.inf, -np.inf, 2], [0, 0, 1e20, 1]])

    def function(x, tables):
        return [np.interp(x, np.arange(4), table) for table in tables], np.interp(x, [1], tables[0, :1])

    assert_matches_numpy(transform, function, x, tables)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_a_spread_with_no_degree_of_freedom_left_is_nan(transform):
    x = np.array([[1, 2, np.nan], [1, 2, 4], [1, np.nan, np.nan]])
    assert_matches_numpy(transform, lambda x: (np.nanvar(x, 1, ddof=2), np.nanstd(x, 1, ddof=2)), x)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, float])
def test_astype_shares_memory_as_numpy_does(copy, dtype):
    def function(x):
        y = x * 2
        z = np.astype(y, dtype, copy=copy)
        z += 1
        return y

    for transform in (eagerly, eagerly, lambda f: jg.jit(f, "numpy")):  # eager code replays its second call
        assert_matches_numpy(transform, function, np.ones(2))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_slopes_of_xlogy_at_zero(transform, mode):
    special = pytest.importorskip("scipy.special")

    def slopes(p):
        entropy = jg.jacobian(lambda p: -special.xlogy(p, p), mode=mode)
        poisson = jg.jacobian(lambda p: special.xlogy(0, p) + special.xlog1py(0, p - 1), mode=mode)
        return entropy(p), jg.grad(entropy)(p), poisson(p), jg.grad(poisson)(p)

    expected = np.array([np.inf, -1]), np.array([-np.inf, -1]), np.zeros(2), np.zeros(2)
    assert_same(transform(jg.vmap(slopes))(np.array([0.0, 1])), expected)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mode", ["full", "valid"])
def test_a_batch_of_convolutions_has_its_gradients(transform, mode):
    a, v = normal(2, 70), normal(20)

    def loss(a, v):
        return (np.convolve(a, v, mode) ** 2).sum()

    y = [np.convolve(row, v, mode) for row in a]
    spread = [np.pad(2 * row, 19 * (mode == "valid")) for row in y]
    slopes = np.stack([np.correlate(d, v) for d in spread]), np.stack([np.correlate(*pair) for pair in zip(spread, a)])
    found = transform(jg.vmap(jg.value_and_grad(loss, (0, 1)), (0, None)))(a, v)
    assert_same(found, (np.sum(np.square(y), 1), slopes), 1e-11)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jg.jit(f, "numpy")], ids=["eager", "numpy"])
def test_a_long_convolution_does_not_hold_every_window(wrap):
    gradient, a, v = wrap(jg.grad(lambda a, v: (np.convolve(a, v) ** 2).sum(), (0, 1))), normal(6000), normal(5000)
    tracemalloc.start()
    try:
        gradient(a, v)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_logarithm_is_whole_at_a_power_of_its_base_and_not_beside_one(transform, dtype):
    digits = np.finfo(dtype).precision
    for logarithm, base, count in ((np.log2, 2.0, 3 * digits + 3), (np.log10, 10.0, min(digits + 1, 15))):
        whole = np.arange(2, count)[:, None]
        x = (base**whole + [-1, 0, 1]).astype(dtype)
        found = transform(lambda x, f=logarithm: (np.floor(f(x)), np.ceil(f(x))))(x)
        assert_same(found, (dtype(whole - [1, 0, 0]), dtype(whole + np.array([0, 0, 1]))))
    powers = np.arange(-30, 31).astype(dtype)
    np.testing.assert_array_equal(np.asarray(transform(np.log10)(dtype([f"1e{k:.0f}" for k in powers]))), powers)


def test_a_quantile_of_equal_values_is_that_value(transform):
    x, q = normal(50, 1) * np.ones(3), np.linspace(0, 1, 14)
    np.testing.assert_array_equal(np.asarray(transform(lambda x: np.quantile(x, q, 1))(x)), np.tile(x[:, 0], (14, 1)))


def test_a_quantile_has_a_slope_in_its_fraction_at_a_sample():
    slopes = jg.grad(lambda q: np.quantile(np.array([1.0, 2, 4]), q).sum())(np.array([0, 0.5, 1]))
    assert_same(slopes, np.array([2.0, 4, 4]))


def test_a_perfect_correlation_has_all_its_curvature():
    def plainly(x):
        x, y = x - x.mean(), np.array([-1.0, 0, 1])
        return x @ y / np.sqrt(2 * (x @ x))

    x = np.array([1.0, 2, 3])
    assert_same(jg.hessian(lambda x: np.corrcoef(x, [1.0, 2, 3])[0, 1])(x), jg.hessian(plainly)(x))


@pytest.mark.parametrize(
    "derivative",
    [
        lambda: jg.grad(lambda x: x**x)(0.0),
        lambda: jg.grad(np.linalg.norm)(np.float32([1e20, 1]))[0],
        lambda: jg.grad(jg.grad(lambda x: np.cos(np.copysign(x, 1))))(0.0),
    ],
)
def test_a_derivative_that_is_infinite_or_unknown_is_not_zero(derivative):
    assert not np.isfinite(derivative())


@pytest.mark.parametrize("make", [np.zeros_like, lambda x: np.ones((), like=x), lambda x: np.array(x, like=x), np.sin])
def test_a_0d_array_changes_in_place_and_a_scalar_does_not(make):
    def function(x):
        total = alias = make(x[0, ...])
        alias += x[1]
        return total + 0, alias + 0

    assert_matches_numpy(eagerly, function, normal(2))
    assert_matches_numpy(lambda f: jg.jit(f, "numpy"), function, normal(2))


def test_an_element_that_is_picked_very_often_keeps_the_digits_of_its_gradient():
    picks = np.ones(500_000, int)
    gradient = jg.grad(lambda x: (x[picks] * np.float32(0.1)).sum())(np.ones(2, np.float32))
    np.testing.assert_allclose(gradient, [0, 50_000], rtol=1e-6)

"""The distributions of vectors, and summaries of samples."""

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_same, eagerly, finite_differences, normal
from scipy import stats
from scipy.stats import multivariate_normal, multivariate_t

import jitgrad as jg

POINTS, FROZEN = normal(4, 3), multivariate_normal([1.0, 0.0, 2.0], np.eye(3) + 0.3)
GAPS = np.where(np.eye(6, 2, dtype=bool), np.nan, 0)


def on_numpy(function):
    return jg.jit(function, backend="numpy")


def shares(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def covariance(x):
    return x[:3] @ x[:3].T + np.eye(3)


FUNCTIONS = {
    "normal": lambda x: multivariate_normal.logpdf(POINTS, x[3], covariance(x)),
    "normal at one point": lambda x: multivariate_normal.pdf(x[3], cov=covariance(x)),
    "normal with equal variances": lambda x: multivariate_normal.logpdf(POINTS, x[3], x[0, 0] ** 2),
    "normal with a diagonal": lambda x: multivariate_normal(x[3], np.exp(x[0])).pdf(POINTS),
    "normal of one variable": lambda x: multivariate_normal.logpdf(x[0], x[1, 0], 2 + x[1, 1] ** 2),
    "normal frozen outside": lambda x: FROZEN.logpdf(x),
    "normal frozen on plain values": lambda x: multivariate_normal(np.zeros(3), np.eye(3)).logpdf(x),
    "normal that may be singular": lambda x: multivariate_normal.logpdf(x, None, np.eye(3) * np.exp(x[0, 0]), True),
    "singular normal": lambda x: multivariate_normal.logpdf(
        POINTS[:, :2] @ x[:2], cov=x[:2].T @ x[:2], allow_singular=True
    ),
    "normal from a factor": lambda x: multivariate_normal.logpdf(
        POINTS, x[3], stats.Covariance.from_cholesky(np.linalg.cholesky(covariance(x)))
    ),
    "normal from a precision": lambda x: multivariate_normal(cov=stats.Covariance.from_precision(covariance(x))).logpdf(
        x
    ),
    "normal entropy": lambda x: multivariate_normal(x[3], covariance(x)).entropy(),
    "t": lambda x: multivariate_t.logpdf(POINTS, x[3], covariance(x), df=3 + x[0, 0] ** 2),
    "t frozen": lambda x: multivariate_t(x[3], covariance(x), 4).pdf(POINTS),
    "dirichlet": lambda x: stats.dirichlet.logpdf(shares(x).T, np.exp(x[0])),
    "dirichlet frozen": lambda x: (
        stats.dirichlet(np.exp(x[0])).pdf(shares(POINTS[0])[:2]) + stats.dirichlet.mean(np.exp(x[1]))
    ),
    "multinomial": lambda x: stats.multinomial.logpmf([1, 0, 4], 5, shares(x)),
    "multinomial frozen": lambda x: stats.multinomial(5, shares(x[0])).pmf([[1, 0, 4], [1, 1, 1]]),
    "dirichlet multinomial": lambda x: stats.dirichlet_multinomial.logpmf([1, 0, 4], np.exp(x), 5),
    "wishart": lambda x: stats.wishart.logpdf(covariance(x), 5, covariance(x[1:])),
    "inverse wishart": lambda x: stats.invwishart(5, np.eye(3)).logpdf(covariance(x)),
    "zscore": lambda x: stats.zscore(x, 1, ddof=1),
    "skew": lambda x: stats.skew(x, bias=False) + stats.skew(x, None, keepdims=True),
    "kurtosis": lambda x: (
        stats.kurtosis(x, bias=False) + stats.kurtosis(x.reshape(6, 2) + GAPS, None, False, nan_policy="omit")
    ),
    "gmean": lambda x: stats.gmean(np.exp(x), 1, weights=x[0] ** 2) + stats.gmean(x[0] ** 2),
    "entropy": lambda x: stats.entropy(np.exp(x), base=2) + stats.entropy(shares(POINTS[0]), np.exp(x[0])),
    "kernel density": lambda x: stats.gaussian_kde(x.T[:2]).logpdf(POINTS.T[:2]),
    "kernel density of plain data": lambda x: stats.gaussian_kde(POINTS[:, 0], 0.5, shares(POINTS[:, 0]))(x[0]),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients(function):
    x = normal(4, 3, seed=2)
    weights = normal(*np.shape(function(x)), seed=3)

    def loss(x):
        return (function(x) * weights).sum()

    assert_same(on_numpy(function)(x), function(x), 1e-10)
    assert_same(jg.grad(loss)(x), finite_differences(loss, x)[0], 1e-6)


@pytest.mark.parametrize("name", ["normal with equal variances", "singular normal", "t"])
def test_second_order(name):
    assert_two_orders_match(lambda x: FUNCTIONS[name](x).sum(), normal(4, 3, seed=2), eagerly)


@pytest.mark.parametrize("name", ["normal", "t", "dirichlet", "multinomial"])
def test_vmap(name):
    batch = normal(2, 4, 3)
    assert_same(on_numpy(jg.vmap(FUNCTIONS[name]))(batch), np.array([FUNCTIONS[name](x) for x in batch]), 1e-10)


@pytest.mark.slow
def test_compiled_gradient(backend):
    def loss(x):
        return FUNCTIONS["normal"](x).sum()

    assert_same(jg.jit(jg.grad(loss), backend=backend)(POINTS), finite_differences(loss, POINTS)[0], 1e-6)


def test_outside_the_support():
    def function(x):
        singular = multivariate_normal.logpdf([[1.0, 0.0], [1.0, 1.0]], cov=np.diag(x), allow_singular=True)
        return singular, stats.multinomial.logpmf([[1, 1], [3, 0], [2, 0]], 2, [x, x, x + np.array([1, -1])])

    x = np.array([1.0, 0.0])
    assert_same(on_numpy(function)(x), function(x))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: multivariate_normal.logpdf([0, 0], [0, 0], [1, 1 - x]), ValueError),
        (lambda x: multivariate_normal.logpdf([0, 0], [0, 0], [1, 1 - x], allow_singular=True), ValueError),
        (lambda x: multivariate_normal.logpdf([0, 0], [0, 0], [1, np.exp(-15 * x)]), np.linalg.LinAlgError),
        (lambda x: multivariate_t.logpdf([0, 0], [0, 0], df=1 - x), ValueError),
        (lambda x: stats.dirichlet.logpdf([0.5, x], [1, 2]), ValueError),
    ],
)
def test_invalid_parameters_raise_as_in_scipy(function, kind):
    compiled = on_numpy(function)
    assert_same(compiled(np.float64(0.5)), function(0.5), 1e-10)
    for each in (function, compiled):
        with pytest.raises(kind):
            each(np.float64(2.0))

"""The distributions of one variable, against SciPy's values and finite differences of them."""

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_matches_numpy, assert_same, eagerly, finite_differences, normal, raises_here, traces_of
from scipy import special, stats
from scipy.stats._distr_params import distcont, distdiscrete

import jitgrad as jg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPES = {name: shapes for name, shapes in reversed(distcont + distdiscrete) if isinstance(name, str)}
SHAPES["kappa4"] = (0.1, 0.2)
COMMON = [
    *("norm", "lognorm", "expon", "gamma", "invgamma", "beta", "t", "chi2", "f", "cauchy", "halfcauchy", "halfnorm"),
    *("laplace", "logistic", "uniform", "weibull_min", "gumbel_r", "pareto", "truncnorm", "skewnorm", "genextreme"),
    *("genpareto", "invgauss", "triang", "bernoulli", "binom", "poisson", "nbinom", "geom", "betabinom", "hypergeom"),
]
# SciPy computes these in compiled code, or with a special function whose derivative is not available.
WITHOUT_GRADIENT = {
    *("genhyperbolic", "geninvgauss", "irwinhall", "ksone", "kstwo", "kstwobign", "landau"),
    *("levy_stable", "ncf", "nct", "ncx2", "studentized_range", "tukeylambda"),
    *("nchypergeom_fisher", "nchypergeom_wallenius", "poisson_binom", "zipfian"),
}
METHODS = ["logpdf", "pdf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf"]


def on_numpy(function):
    return jg.jit(function, backend="numpy")


def assert_slopes_match(loss, *args):
    found = jg.grad(loss, tuple(range(len(args))))(*args)
    for part, expected in zip(found, finite_differences(loss, *args)):
        np.testing.assert_allclose(part, expected, rtol=2e-5, atol=1e-6)


def assert_method_matches(name, method):
    """Points inside the support, on its edges and outside it. The gradient is that of the finite values."""
    distribution, shapes = getattr(stats, name), SHAPES[name]
    is_discrete = isinstance(distribution, stats.rv_discrete)
    function = getattr(distribution, method.replace("pdf", "pmf") if is_discrete else method)
    free = [i for i, shape in enumerate(distribution._shape_info()) if not shape.integrality]

    def parameters(theta):
        given = [theta[free.index(i)] if i in free else x for i, x in enumerate(shapes)]
        return given if is_discrete else [*given, theta[-2], theta[-1]]

    theta, points = np.array([*(shapes[i] for i in free), 0.25, 2.0]), np.array([0.23, 0.37, 0.83])
    if method in ("ppf", "isf"):
        others, edges = [-1, 2, np.nan], [0, 1]
    else:
        points, (start, end) = distribution.ppf(points, *parameters(theta)), distribution.support(*parameters(theta))
        others, edges = [start - 1, end + 1, -np.inf, np.inf, np.nan], [start, end]

    def values(theta):
        return function(np.r_[points, others, edges], *parameters(theta))

    def loss(theta):
        y = function(np.r_[points, others], *parameters(theta))
        return np.where(np.isfinite(y), y, 0).sum()

    np.testing.assert_allclose(eagerly(values)(theta), values(theta), rtol=1e-9, atol=1e-14)
    assert_slopes_match(loss, theta)


def mostly_slow(names, every):
    return [pytest.param(name, marks=[pytest.mark.slow] * (i % every > 0)) for i, name in enumerate(names)]


@pytest.mark.parametrize("name", COMMON + mostly_slow(sorted(SHAPES.keys() - WITHOUT_GRADIENT - {*COMMON}), 10))
def test_log_density(name):
    assert_method_matches(name, "logpdf")


@pytest.mark.parametrize("name", mostly_slow(sorted(WITHOUT_GRADIENT - {"poisson_binom"}), 100))
def test_a_density_with_no_derivative_has_its_value(name):
    distribution, shapes = getattr(stats, name), np.array(SHAPES[name], float)
    function = getattr(distribution, "pmf" if hasattr(distribution, "pmf") else "pdf")
    x = np.array([0.1, 0.5, 3.0, 18.0])
    assert_same(on_numpy(lambda x, shapes: function(x, *shapes))(x, shapes), function(x, *shapes), 1e-12)
    with raises_here(jg.TraceError, "derivative of .* is not available"):
        jg.grad(lambda x, shapes: function(x, *shapes).sum(), (0, 1))(x, shapes)


def test_at_least_ninety_continuous_densities_are_checked():
    assert len({name for name, _ in distcont} - WITHOUT_GRADIENT) >= 90


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("name", mostly_slow(COMMON, 8))
def test_other_methods(name, method):
    assert_method_matches(name, method)


@pytest.mark.parametrize("name", mostly_slow(["exponnorm", "foldnorm", "cosine", "betaprime", "pearson3", "kappa3"], 5))
def test_quantiles_that_scipy_searches_for_and_formulas_with_masks(name):
    for method in ("logcdf", "sf", "ppf", "isf"):
        assert_method_matches(name, method)


def likelihood(theta):
    x, counts = np.array([0.3, 1.1, 2.5, -1.0]), np.array([0, 2, 5, 1])
    total = stats.t(df=theta[0], scale=theta[1]).logpdf(x).sum() + stats.poisson.logpmf(counts, mu=theta[2]).sum()
    return total + stats.gamma.sf(x, theta[0], 0, theta[1]).sum() + stats.exponnorm.ppf([0.2, 0.9], theta[2]).sum()


@pytest.mark.slow
def test_second_order(transform):
    assert_two_orders_match(likelihood, np.array([3.0, 1.5, 2.0]), transform)


def test_forward_mode_and_vmap():
    thetas = np.array([[3.0, 1.5, 2.0], [1.5, 0.5, 0.7]])
    expected = np.array([finite_differences(likelihood, theta)[0] for theta in thetas])
    assert_same(on_numpy(jg.vmap(jg.grad(likelihood)))(thetas), expected, 1e-6)
    assert_same(jg.grad(lambda x: jg.vmap(likelihood)(x).sum())(thetas), expected, 1e-6)
    assert_same(jg.jvp(likelihood, (thetas[0],), (np.ones(3),))[1], expected[0].sum(), 1e-6)


def test_in_a_loop_and_a_branch():
    data = normal(40)

    def total(rate):
        result = 0.0
        for x in data:
            if rate * x > 0:
                result += stats.gamma(2.0, scale=1 / rate).logpdf(x) + stats.beta.ppf(0.3, rate, 2)
        return result

    value, slope = on_numpy(jg.value_and_grad(total))(np.float64(1.3))
    assert_same((value, slope), (total(1.3), finite_differences(total, 1.3)[0]), 1e-6)


FROZEN = stats.gamma(2.5, scale=2)
SPELLINGS = {
    "frozen outside": lambda x: FROZEN.logpdf(x),
    "frozen inside, plain": lambda x: stats.gamma(2.5, scale=2).cdf(x),
    "frozen inside, traced": lambda x: stats.gamma(a=x[0], loc=-x[1]).logsf(x=[1.0, 2.0]),
    "freeze": lambda x: stats.norm.freeze(x).pdf(0),
    "keywords": lambda x: stats.beta.pdf(x=0.3, b=x, a=2),
    "scalars": lambda x: stats.norm.logpdf(x[0], 1, x[1]),
    "lists": lambda x: stats.t.logpdf([x[0], 1], [3, x[1]], loc=[[0], [x[2]]]),
    "float32": lambda x: stats.gamma.logpdf(x.astype(np.float32), 2),
    "integers and bools": lambda x: stats.bernoulli.logpmf(x > 1, x / 4) + stats.binom.pmf(x.astype(np.uint8), 5, 0.3),
    "shifted counts": lambda x: stats.poisson(x, loc=2).cdf([1, 2.5, 4]) + stats.poisson.pmf([1, 2.5, 4], x),
    "summed counts": lambda x: stats.betabinom.cdf(x.astype(int) + 1, [2, 5, 9], x, 2),
    "unequal trials": lambda x: stats.poisson_binom.pmf([0, 1], x / 3) + stats.poisson_binom(x / 3).sf([1, 7]),
    "empty": lambda x: stats.gamma.logpdf(x[:0], x[0]),
    "invalid parameters": lambda x: [getattr(stats.gamma, m)(0.5, x - 1, 0, [[1], [0], [-1]]) for m in METHODS],
    "invalid counts": lambda x: [getattr(stats.binom, m)(1, [[2], [2.5]], x) for m in ("pmf", "cdf", "sf", "ppf")],
    "plain quantile": lambda x: stats.nct.ppf([0, 0.2, 1], 4, 1, x[0], x[1]),
    "summaries": lambda x: [getattr(stats.gamma(x, 1, x[0]), m)() for m in ("mean", "var", "std", "median", "entropy")],
    "stats": lambda x: stats.beta.stats(x, 2, moments="mvsk"),
    "moment": lambda x: stats.lognorm.moment(2, x, 1),
    "interval and support": lambda x: (stats.t.interval(0.9, x, 1, 2), stats.uniform(x[0], x[1]).support()),
    "nnlf": lambda x: (
        stats.gamma.nnlf([x[0], 0, x[1]], x),
        stats.expon.nnlf(x[1:], x),
        stats.poisson.nnlf([x[0], 0], [1, 2]),
    ),
    "histogram": lambda x: stats.rv_histogram(([1, 2, 1], [0, 1, 2, 3]), density=True).cdf(x),
    "sample": lambda x: [getattr(stats.rv_discrete(values=([0.5, 2], [0.4, 0.6])), m)(x) for m in ("pmf", "cdf")],
}


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("run", [eagerly, on_numpy])
def test_spellings(run, function):
    x = np.array([0.5, 1.25, 2.0])
    assert_same(run(function)(x), function(x), 1e-12)


TAILS = {
    "norm": ((), [-38.0, -1e3, 9.0, 30.0]),
    "gamma": ((3.0,), [1e-30, 200.0, 600.0]),
    "t": ((4.0,), [-1e30, 1e-20, 1e10]),
    "beta": ((2.0, 50.0), [1e-100, 0.999]),
    "truncnorm": ((20.0, np.inf), [20.001, 25.0, 60.0]),
    "cauchy": ((), [-1e200, 1e200]),
    "skewnorm": ((4.0,), [-3.0, 8.0]),
    "poisson": ((50.0,), [0, 400]),
    "binom": ((10**6, 0.3), [290_000, 300_000, 310_000]),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails(name):
    distribution, (shapes, x) = getattr(stats, name), TAILS[name]
    for method in ("logpmf" if hasattr(distribution, "pmf") else "logpdf", *METHODS[2:]):
        points = np.array([1e-200, 1e-20, 1 - 1e-12] if method in ("ppf", "isf") else x, float)
        function = getattr(distribution, method)
        found, expected = eagerly(function)(points, *map(np.float64, shapes)), function(points, *shapes)
        if (name, method) == ("truncnorm", "isf"):  # where SciPy's is wrong
            found, expected = distribution.sf(found, *shapes), points
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-308, err_msg=method)


@pytest.mark.parametrize("method", ["logpdf", "pdf", "logcdf", "sf", "ppf", "isf"])
@pytest.mark.parametrize("name", mostly_slow(["genextreme", "genpareto", "skewnorm", "kappa4"], 2))
def test_a_shape_of_zero_has_a_slope(name, method):
    distribution = getattr(stats, name)

    def loss(shape):
        return getattr(distribution, method)([0.3, 0.6], *[0.2] * (distribution.numargs - 1), shape).sum()

    for shape in (0.0, 1e-7 if name == "kappa4" else 1e-12):  # whose values are noise that close to zero
        assert jg.grad(loss)(shape) == pytest.approx(finite_differences(loss, 0.0, step=1e-4)[0], rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: stats.gennorm.cdf(0, 2, t) + stats.dweibull.sf(0, 1, 3 * t),
        lambda t: stats.ncx2.logpdf(1, 4, t) + stats.ncx2.cdf(1, 4, t) + stats.ncx2.sf(2, 4, t),
        lambda t: stats.vonmises.logpdf(0.5, t) + stats.vonmises.pdf(0.5, t) + stats.rice.logpdf(1, t),
    ],
)
def test_slopes_at_zero_from_above(function):
    assert jg.grad(function)(0.0) == pytest.approx((function(1e-7) - function(0.0)) / 1e-7, rel=1e-5)


def test_a_poisson_regression_holds_where_its_rate_underflows():
    found = jg.value_and_grad(lambda z: stats.poisson.logpmf([0, 1, 2], np.exp(z)).sum())(-800.0)
    assert found == pytest.approx((-2400 - np.log(2), 3))
    assert np.isnan(eagerly(lambda z: special.xlogy(0, np.exp(z)))(np.nan))


def test_a_slope_that_is_not_known_is_nan():
    slopes = jg.grad(lambda skew, loc: stats.pearson3.logpdf(0.5, skew, loc), (0, 1))(0.0, 0.0)
    assert np.isnan(slopes[0]) and slopes[1] == pytest.approx(0.5)


@pytest.mark.parametrize(("name", "shapes"), [("cauchy", ()), ("logistic", ()), ("genlogistic", (3.0,))])
def test_a_smooth_density_has_no_kink_at_its_centre(name, shapes):
    assert_two_orders_match(lambda loc: getattr(stats, name).logpdf(0, *shapes, loc).sum(), np.zeros(1), eagerly)


def test_an_infinite_bound_or_point_leaves_the_gradient_alone():
    def loss(mean, scale):
        edges = stats.norm.ppf([0, 0.5, 1], mean, scale)
        total = stats.norm.pdf(edges, 1, scale).sum() + stats.logistic.cdf(edges, mean).sum()
        return total + stats.truncnorm.logpdf([0.5, 2.0], -mean / scale, (np.inf - mean) / scale, mean, scale).sum()

    assert_slopes_match(loss, 0.7, 1.3)


def test_the_sum_outside_the_support_is_infinite_and_its_gradient_is_that_of_the_rest(transform):
    def loss(theta, x):
        return stats.gamma.logpdf(x, theta[0], scale=theta[1]).sum()

    theta = np.array([2.0, 1.5])
    value, gradient = transform(jg.value_and_grad(loss))(theta, np.array([1.0, -1.0, 2.0]))
    assert value == -np.inf
    assert_same(gradient, finite_differences(lambda theta: loss(theta, [1.0, 2.0]), theta)[0], 1e-7)


def test_a_result_that_is_nan_has_no_plausible_gradient():
    assert np.isnan(jg.grad(lambda scale: stats.expon.logpdf([-1.0, 1.0], scale=scale).sum())(-1.0))
    assert np.isnan(jg.grad(lambda loc: stats.gamma.logpdf([np.nan, 1.0], 2, loc).sum())(0.0))


class Kumaraswamy(stats.rv_continuous):
    def _pdf(self, x, a, b):
        assert x.ndim == 1 and np.all(x <= 1)
        return a[0] * b * x ** (a - 1) * (1 - x**a) ** (b - 1)

    def _cdf(self, x, a, b):
        return 1 - (1 - x**a) ** b


class OnlyCdf(stats.rv_continuous):
    def _cdf(self, x, k):
        return special.expit(x) ** k


class OnlyPdf(stats.rv_continuous):
    def _pdf(self, x, rate):
        return rate**2 * x * np.exp(-rate * x)


class Shifted(type(stats.gamma)):
    def _logpdf(self, x, a):
        return super()._logpdf(x, a + 1)


class Die(stats.rv_discrete):
    def _pmf(self, k, tilt):
        return (np.array([1, 2, 3]) / 6)[k.astype(int)] + tilt * (k - 1)


KUMARASWAMY, ONLY_CDF, ONLY_PDF, SHIFTED, DIE = Kumaraswamy(a=0, b=1), OnlyCdf(), OnlyPdf(a=0), Shifted(a=0), Die(b=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: Kumaraswamy(a=0, b=1).pdf([0.2, 0.7, 1.5], t[0], b=t[1]),
        lambda t: KUMARASWAMY(t[0], t[1], scale=2).ppf([0.2, 0.7]),
        lambda t: ONLY_CDF.logpdf([0.2, 0.7], t[0], t[1]),
        lambda t: ONLY_PDF.logsf([-1, 0.7], t[0], scale=t[1]) + ONLY_PDF.ppf(0.3, t[0]) + ONLY_PDF.entropy(t[1]),
        lambda t: stats.vonmises.cdf([0.3, 4.0], t[0], t[1]),
        lambda t: SHIFTED.logpdf([0.2, 0.7], t[0], scale=t[1]),
        lambda t: DIE.pmf([0, 2, 7], t[0] / 20) + DIE.cdf([-1, 1, 7], t[1] / 20),
    ],
)
def test_a_subclass(function):
    theta = np.array([1.5, 2.5])
    compiled = on_numpy(function)
    traces = traces_of(compiled)
    for given in (theta, theta + 0.25):
        expected = function(given)
        assert_same(compiled(given), expected, 1e-8)
    assert len(traces) == 1
    np.testing.assert_allclose(
        jg.grad(lambda t: function(t).sum())(theta),
        finite_differences(lambda t: function(t).sum(), theta, step=1e-4)[0],
        1e-4,
    )


def test_a_subclass_that_closes_over_a_traced_value():
    def loss(rate):
        class Exponential(stats.rv_continuous):
            def _pdf(self, x):
                return rate * np.exp(-rate * x)

        return Exponential(a=0).logpdf([0.5, 1.0]).sum()

    assert on_numpy(jg.grad(loss))(2.0) == pytest.approx(2 / 2.0 - 1.5)


def test_changes_outside_are_seen():
    data, counts, frozen = np.array([0.5, 1.0]), np.array([1, 2]), stats.gamma(a=np.array([2.0, 3.0]))

    def function(x):
        return stats.norm.logpdf(data, x) + stats.poisson.logpmf(counts, x) + frozen.logpdf(x)

    compiled, x = on_numpy(function), np.float64(1.5)
    traces = traces_of(compiled)
    for change in (lambda: None, lambda: data.fill(3), lambda: counts.fill(4), lambda: frozen.kwds["a"].fill(5)):
        change()
        assert_matches_numpy(lambda _: compiled, function, x)
    frozen.kwds["scale"] = 2.0
    assert_matches_numpy(lambda _: compiled, function, x)
    assert len(traces) == 4  # observations are read where they lie


def test_plain_values_are_left_to_scipy():
    def function(x):
        assert type(stats.norm.logpdf([0.0, 1.0])) is np.ndarray
        return x * stats.studentized_range(3, 10).pdf(2.0) * stats.norm.fit([1.0, 2.0])[0]

    assert_matches_numpy(on_numpy, function, np.ones(2))


def test_what_cannot_be_followed_is_an_error():
    with raises_here(jg.TraceError, "fit"):
        on_numpy(lambda x: stats.norm.fit(x))(np.ones(2))

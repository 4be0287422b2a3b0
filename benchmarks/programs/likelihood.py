"""The log posterior of four regressions on 10,000 customers, with its gradient, written with `scipy.stats`.

Visits are Poisson, spending is gamma, ratings are Student's t, and the logarithm of the time to leave is normal, and
censored for those who have stayed. The data is fixed, and the argument is the 19 parameters.
"""

import numpy as np

OBSERVATIONS, FEATURES = 10_000, 4
TOLERANCE = 1e-9


def _data():
    random = np.random.default_rng(0)
    x = np.column_stack([np.ones(OBSERVATIONS), random.standard_normal((OBSERVATIONS, FEATURES - 1))])
    visits, spending, rating, time = 0.3 * random.standard_normal((4, FEATURES)) @ x.T
    time, end = random.normal(time), random.normal(1, 1, OBSERVATIONS)
    responses = random.poisson(np.exp(visits)), random.gamma(2, np.exp(spending)), rating + random.standard_t(5, len(x))
    return x, *responses, np.minimum(time, end), time < end


def _log_posterior(xp, stats):
    x, visits, spending, rating, time, has_left = _data()

    def log_posterior(theta):
        slopes, (shape, df, spread) = theta[:-3].reshape(4, FEATURES), xp.exp(theta[-3:])
        total = stats.poisson.logpmf(visits, xp.exp(x @ slopes[0])).sum()
        total += stats.gamma.logpdf(spending, shape, scale=xp.exp(x @ slopes[1])).sum()
        total += stats.t.logpdf(rating, df, loc=x @ slopes[2]).sum()
        mean = x @ slopes[3]
        total += xp.where(has_left, stats.norm.logpdf(time, mean, spread), stats.norm.logsf(time, mean, spread)).sum()
        return total + stats.norm.logpdf(theta, 0, 2.5).sum()

    return log_posterior


def inputs():
    return [(theta,) for theta in 0.3 * np.random.default_rng(1).standard_normal((8, 4 * FEATURES + 3))]


def jitgrad():
    from scipy import stats

    import jitgrad as jg

    return jg.jit(jg.value_and_grad(_log_posterior(np, stats)))


def jax():
    import jax
    from jax.scipy import stats

    jax.config.update("jax_enable_x64", True)
    compiled = jax.jit(jax.value_and_grad(_log_posterior(jax.numpy, stats)))
    return lambda theta: tuple(map(np.asarray, compiled(theta)))

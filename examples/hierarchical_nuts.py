"""Samples the hierarchical model of the eight schools with nutpie's NUTS. The model is written with `scipy.stats`.

Each school has an estimate of the effect of coaching, with a standard error (Rubin, 1981). This posterior can also be
had by integrating over one variable, which checks the samples.
"""

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc
from scipy import stats

import jitgrad as jg

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
MEAN_PRIOR, SPREAD_PRIOR = stats.norm(0, 5), stats.halfcauchy(scale=5)


def log_posterior(position):
    mean, log_spread, offsets = position[0], position[1], position[2:]
    spread = np.exp(log_spread)
    prior = MEAN_PRIOR.logpdf(mean) + SPREAD_PRIOR.logpdf(spread) + log_spread + stats.norm.logpdf(offsets).sum()
    return prior + stats.norm(mean + spread * offsets, ERRORS).logpdf(EFFECTS).sum()


def named(position):
    return {"mean": np.array(position[0]), "spread": np.array(np.exp(position[1]))}


def exact_means():
    """Given the spread, the model is normal. Its values here are equally likely under the prior."""
    spreads = SPREAD_PRIOR.ppf((np.arange(2000) + 0.5) / 2000)
    precisions = 1 / (ERRORS**2 + spreads[:, None] ** 2)
    precision = precisions.sum(1) + 1 / MEAN_PRIOR.var()
    means = precisions @ EFFECTS / precision
    weights = np.sqrt(precisions.prod(1) / precision) * np.exp((precision * means**2 - precisions @ EFFECTS**2) / 2)
    return {"mean": np.average(means, weights=weights), "spread": np.average(spreads, weights=weights)}


def main(draws=2000):
    value_and_gradient = jg.jit(jg.value_and_grad(log_posterior))
    model = from_pyfunc(
        ndim=2 + len(EFFECTS),
        make_logp_fn=lambda: value_and_gradient,
        make_expand_fn=lambda *seeds: named,
        expanded_names=["mean", "spread"],
        expanded_dtypes=[np.dtype(float)] * 2,
        expanded_shapes=[(), ()],
    )
    posterior = nutpie.sample(model, draws=draws, chains=4, seed=0, progress_bar=False).posterior
    found = {name: float(posterior[name].mean()) for name in ("mean", "spread")}
    for name, exact in exact_means().items():
        print(f"{name}: {found[name]:.2f} +- {float(posterior[name].std()):.2f}, exactly {exact:.2f} on average")
    return found


if __name__ == "__main__":
    main()

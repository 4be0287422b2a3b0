"""Fits a logistic regression with a random intercept for each group, by maximum likelihood through SciPy.

The intercepts are integrated out by Gauss-Hermite quadrature. The parameters are a dict, which `jg.ravel` turns into
the vector that SciPy wants, and the Hessian at the optimum gives their standard errors.
"""

import numpy as np
from scipy import optimize

import jitgrad as jg
from jitgrad import nn

TRUTH = {"slopes": np.array([1.0, -0.5]), "mean": 0.3, "log_spread": np.log(0.8)}
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
LOG_WEIGHTS = np.log(WEIGHTS / WEIGHTS.sum())


def simulate(groups, size):
    random = np.random.default_rng(0)
    x = random.standard_normal((groups, size, 2))
    intercepts = random.normal(TRUTH["mean"], np.exp(TRUTH["log_spread"]), (groups, 1))
    return x, (random.logistic(size=(groups, size)) < x @ TRUTH["slopes"] + intercepts).astype(float)


def group_log_likelihood(parameters, x, y):
    intercepts = parameters["mean"] + np.exp(parameters["log_spread"]) * NODES
    logits = intercepts[:, None] + x @ parameters["slopes"]
    return nn.logsumexp(np.sum(y * logits - np.logaddexp(0, logits), axis=1) + LOG_WEIGHTS, axis=0)


def main(groups=2000, size=12):
    data = simulate(groups, size)
    start, unravel = jg.ravel({"slopes": np.zeros(2), "mean": 0.0, "log_spread": 0.0})

    def loss(vector, x, y):
        return -jg.vmap(group_log_likelihood, in_axes=(None, 0, 0))(unravel(vector), x, y).sum()

    result = optimize.minimize(jg.jit(jg.value_and_grad(loss)), start, args=data, jac=True, method="L-BFGS-B")
    covariance = np.linalg.inv(jg.hessian(loss)(result.x, *data))
    estimates, errors = unravel(result.x), unravel(np.sqrt(np.diag(covariance)))
    for name, truth in TRUTH.items():
        print(f"{name}: {estimates[name].round(3)} +- {errors[name].round(3)}, truly {np.round(truth, 3)}")
    return estimates, errors


if __name__ == "__main__":
    main()

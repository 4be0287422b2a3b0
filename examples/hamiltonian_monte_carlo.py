"""Samples a Bayesian logistic regression by Hamiltonian Monte Carlo.

The sampler is an ordinary `@njit` function. The gradient comes from `to_numba`, so its loop never enters Python.
"""

import numba
import numpy as np

import jitgrad as jg
from jitgrad import nn

TRUE_WEIGHTS = np.array([1.5, -2.0, 0.5])


def energy(weights, features, signs):
    """Minus the log posterior, under a wide normal prior."""
    return np.sum(weights**2) / 50 - np.sum(nn.log_sigmoid(signs * (features @ weights)))


@numba.njit
def sample(energy_and_gradient, position, features, signs, draws, step_size, leaps):
    np.random.seed(0)
    chain = np.empty((draws, len(position)))
    potential, gradient = energy_and_gradient(position, features, signs)
    for draw in range(draws):
        momentum = np.random.standard_normal(len(position))
        total = potential + np.sum(momentum**2) / 2
        proposal, proposed, slope = position, potential, gradient
        for _ in range(leaps):
            momentum -= step_size / 2 * slope
            proposal = proposal + step_size * momentum
            proposed, slope = energy_and_gradient(proposal, features, signs)
            momentum -= step_size / 2 * slope
        if np.log(np.random.random()) < total - proposed - np.sum(momentum**2) / 2:
            position, potential, gradient = proposal, proposed, slope
        chain[draw] = position
    return chain


def main(points=2000, draws=5000):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((points, len(TRUE_WEIGHTS)))
    signs = np.where(rng.random(points) < nn.sigmoid(features @ TRUE_WEIGHTS), 1.0, -1.0)
    start = np.zeros(len(TRUE_WEIGHTS))
    compiled = jg.jit(jg.value_and_grad(energy)).to_numba(start, features, signs)
    chain = sample(compiled, start, features, signs, draws, 0.8 / np.sqrt(points), 9)[draws // 5 :]
    for true, mean, deviation in zip(TRUE_WEIGHTS, chain.mean(0), chain.std(0)):
        print(f"true {true:5.2f}   posterior {mean:5.2f} +- {deviation:.2f}")
    return chain


if __name__ == "__main__":
    main()

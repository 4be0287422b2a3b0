"""Recovers the rates of a predator-prey model from noisy counts, by differentiating through the solver.

The Runge-Kutta steps are a `jg.scan`, so the compiled program is the same size for any number of them.
"""

import numpy as np
from scipy import optimize

import jitgrad as jg

TRUE_RATES = np.array([1.1, 0.4, 0.1, 0.4])
START = np.array([10.0, 5.0])
DURATION = 12.0


def solve(rates, steps):
    birth, predation, growth, death = rates
    dt = DURATION / steps

    def slope(state):
        prey, predators = state
        return np.stack([prey * (birth - predation * predators), predators * (growth * prey - death)])

    def advance(state, _):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return jg.scan(advance, START, length=steps)[1]


def loss(log_rates, counts):
    return np.mean((np.log(solve(np.exp(log_rates), len(counts))) - np.log(counts)) ** 2)


def main(steps=1000):
    counts = solve(TRUE_RATES, steps) * np.random.default_rng(0).lognormal(0, 0.05, (steps, 2))
    guess = np.log([1.0, 0.3, 0.15, 0.5])
    result = optimize.minimize(jg.jit(jg.value_and_grad(loss)), guess, args=(counts,), jac=True)
    rates = np.exp(result.x)
    print(f"rates {rates.round(3)}, truly {TRUE_RATES}, after {result.nfev} solves")
    return rates


if __name__ == "__main__":
    main()

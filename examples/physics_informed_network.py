"""Solves u''(x) = -pi^2 sin(pi x) with u(0) = u(1) = 0, by training a network on the equation itself.

The loss holds the network's second derivative in x, and the optimizer differentiates that again in the weights.
"""

import numpy as np

import jitgrad as jg
from jitgrad import optim


def main(steps=5000, width=16, points=64):
    random = np.random.default_rng(0)
    slopes, shifts = (jg.Variable(random.standard_normal(width)) for _ in range(2))
    weights, offset = jg.Variable(np.zeros(width)), jg.Variable(0.0)

    def u(x):
        return np.tanh(slopes * (4 * x - 2) + shifts) @ weights + offset

    def loss(xs):
        residuals = jg.vmap(jg.grad(jg.grad(u)))(xs) + np.pi**2 * np.sin(np.pi * xs)
        return np.mean(residuals**2) + 10 * (u(0.0) ** 2 + u(1.0) ** 2)

    optimizer = optim.Adam([slopes, shifts, weights, offset])
    step, xs = optimizer.minimize(loss), np.linspace(0, 1, points)
    for i in range(steps):
        optimizer.lr = 0.02 * (1 - i / steps)
        value = step(xs)
    grid = np.linspace(0, 1, 201)
    error = np.max(abs(jg.vmap(u)(grid) - np.sin(np.pi * grid)))
    print(f"loss {value:.2e}; largest distance from sin(pi x): {error:.2e}")
    return error


if __name__ == "__main__":
    main()

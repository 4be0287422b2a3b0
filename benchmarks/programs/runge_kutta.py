"""GradBench's ode: 100 classical Runge-Kutta steps of a chain of 1,000 values, and a gradient for its rates.

The steps do not reach the last value, so the gradient is that of their sum.
"""

import numpy as np

from benchmarks.programs._peers import jax_with_whole_loops

TOLERANCE = 1e-10
SIZE, STEPS = 1000, 100
STEP = 2 / STEPS


def inputs():
    return [(x,) for x in np.random.default_rng(0).uniform(0.5, 1.5, (4, SIZE))]


def advanced(slope, y):
    first = slope(y)
    second = slope(y + STEP / 2 * first)
    third = slope(y + STEP / 2 * second)
    return y + STEP / 6 * (first + 2 * second + 2 * third + slope(y + STEP * third))


def total(xp, scan, rates):
    def slope(y):
        return xp.concatenate([rates[:1], rates[1:] * y[:-1]])

    return scan(lambda y, _: (advanced(slope, y), None), xp.zeros(SIZE), xp.arange(STEPS))[0].sum()


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.value_and_grad(lambda rates: total(np, jg.scan, rates)))


def jax():
    jax = jax_with_whole_loops()
    compiled = jax.jit(jax.value_and_grad(lambda rates: total(jax.numpy, jax.lax.scan, rates)))
    return lambda rates: tuple(map(np.asarray, compiled(rates)))

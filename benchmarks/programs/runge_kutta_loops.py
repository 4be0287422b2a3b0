"""`runge_kutta`, with Python loops over the steps and over the elements."""

import numpy as np

from benchmarks.programs.runge_kutta import SIZE, STEPS, TOLERANCE, advanced, inputs, jax  # noqa: F401


def total(rates):
    def slope(y):
        change = np.empty(SIZE)
        change[0] = rates[0]
        for i in range(1, SIZE):
            change[i] = rates[i] * y[i - 1]
        return change

    y = np.zeros(SIZE)
    for _ in range(STEPS):
        y = advanced(slope, y)
    return y.sum()


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.value_and_grad(total))

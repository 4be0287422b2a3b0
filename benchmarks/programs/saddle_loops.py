"""`saddle`, with Python's `while` and `if`."""

import numpy as np

from benchmarks.programs.saddle import SMALL, TOLERANCE, compiled, inputs, jax  # noqa: F401


def argmin(cost, mode, x):
    gradient = mode(cost)
    value, slope, rate, streak = cost(x), gradient(x), SMALL, 0
    while np.linalg.norm(slope) > SMALL:
        if streak == 10:
            rate, streak = 2 * rate, 0
            continue
        moved = x - rate * slope
        if np.linalg.norm(moved - x) <= SMALL:
            break
        lower = cost(moved)
        if lower < value:
            x, value, slope, streak = moved, lower, gradient(moved), streak + 1
        else:
            rate, streak = rate / 2, 0
    return x


def jitgrad():
    return compiled(argmin)

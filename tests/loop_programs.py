"""Loops that write by index, as people write them. Each takes `each`, which runs a loop in Python or in the graph."""

import numpy as np

import jitgrad as jg


def in_python(start, stop, body, state, step=1):
    for i in range(start, stop, step):
        state = body(i, state)
    return state


def as_while(start, stop, body, state, step=1):
    def goes_on(carry):
        return carry[0] < stop if step > 0 else carry[0] > stop

    return jg.while_loop(goes_on, lambda carry: (carry[0] + step, body(*carry)), (start, state))[1]


def as_scan(start, stop, body, state, step=1):
    """A bound that is traced still takes a `while` loop."""
    if not (isinstance(start, int) and isinstance(stop, int)):
        return as_while(start, stop, body, state, step)
    length = len(range(start, stop, step))
    return jg.scan(lambda carry, _: ((carry[0] + step, body(*carry)), None), (start, state), length=length)[0][1]


def branch(each, condition, if_true, if_false, state):
    if each is in_python:
        return if_true(state) if condition else if_false(state)
    return jg.cond(condition, if_true, if_false, state)


def garch(each, p, r):
    def step(t, s2):
        s2[t] = p[0] + p[1] * r[t - 1] ** 2 + p[2] * s2[t - 1]
        return s2

    s2 = np.zeros_like(r)
    s2[0] = p[0] + 1
    s2 = each(1, len(r), step, s2)
    return (np.log(s2) + r**2 / s2).sum()


def euler(each, p, observed):
    def step(i, y):
        u, v = y[i][0], y[i][1]
        y[i + 1] = y[i] + 1e-3 * np.stack([p[0] * u - p[1] * u * v, p[2] * u * v - v])
        return y

    y = np.zeros_like(observed)
    y[0] = 1.0
    return ((each(0, len(y) - 1, step, y) - observed) ** 2).sum()


def thomas(each, p, d):
    def eliminate(i, state):
        c, x = state
        pivot = 3 + p[0] + d[i] ** 2 - p[1] * c[i - 1]
        c[i] = p[2] / pivot
        x[i] = (x[i] - p[1] * x[i - 1]) / pivot
        return c, x

    def substitute(i, x):
        x[i] -= c[i] * x[i + 1]
        return x

    c, x = each(1, len(d), eliminate, (np.zeros_like(d), d.copy()))
    return (each(len(d) - 2, -1, substitute, x, -1) ** 2).sum()


def kernel_matrix(each, p, x):
    def fill(i, j, k):
        k[i, j] = p[0] * np.exp(-p[1] * (x[i] - x[j]) ** 2) + p[2]
        return k

    n = len(x)
    k = each(0, n, lambda i, k: each(0, n, lambda j, k: fill(i, j, k), k), np.zeros((n, n), like=x))
    return (k**2).sum()


def gauss_seidel(each, p, b):
    def relax(i, x):
        x[i] = (b[i] + p[0] * x[i - 1] + p[1] * x[i + 1]) / (2 + p[2])
        return x

    return (each(0, 4, lambda _, x: each(1, len(b) - 1, relax, x), np.zeros_like(b)) ** 2).sum()


def warping(each, p, x):
    def cell(i, j, d):
        d[i, j] = (p[0] * x[i] - p[1] * x[j] + p[2]) ** 2 + np.minimum(
            np.minimum(d[i - 1, j], d[i, j - 1]), d[i - 1, j - 1]
        )
        return d

    n = len(x)
    d = np.full((n, n), np.inf, like=x)
    d[0, 0] = 0.0
    return each(1, n, lambda i, d: each(1, n, lambda j, d: cell(i, j, d), d), d)[-1, -1]


def cholesky(each, p, x):
    """Its inner loops are as long as the outer index, and read the array that the outer one fills."""

    def entry(i, j, low):
        given = p[0] * np.exp(-p[1] * (x[i] - x[j]) ** 2)
        rest = each(0, j, lambda k, total: total - low[i, k] * low[j, k], given)
        low[i, j] = branch(each, i == j, lambda s: np.sqrt(s + p[2]), lambda s: s / low[j, j], rest)
        return low

    n = len(x)
    low = each(0, n, lambda i, low: each(0, i + 1, lambda j, low: entry(i, j, low), low), np.zeros((n, n), like=x))
    return np.sin(low).sum()


def guarded(each, p, x):
    """It writes inside a branch, and reads what it has just written."""

    def step(i, y):
        def write(y):
            y[i] = np.sin(p[0] * y[i - 1] + x[i])
            y[i - 1] = y[i] * y[i - 1] * p[1]
            return y

        y = branch(each, x[i] > 0, write, lambda y: y, y)
        y[0] += np.cos(y[i] * p[2])
        return y

    return (each(1, len(x), step, x.copy()) ** 2).sum()


def ragged(each, p, x):
    """An inner loop, whose length depends on data, writes to the outer one's array."""

    def step(i, y):
        def inner(j, y):
            y[i - j] = np.tanh(p[0] * y[i - j - 1] + p[1] * y[i] * x[j]) + p[2]
            return y

        return each(0, (x[i] > 0) * 1 + (x[i] > 1) * 2, inner, y)

    return (each(3, len(x), step, x.copy()) ** 2).sum()


VECTORS = [garch, thomas, gauss_seidel, guarded, ragged]  # whose steps are as many as their elements
SQUARES = [kernel_matrix, warping, cholesky]


def arguments(program, size):
    """For an array of about this size."""
    shape = (size // 2, 2) if program is euler else round(size**0.5) if program in SQUARES else size
    return np.array([0.6, 0.25, 0.4]), np.random.default_rng(0).normal(size=shape)

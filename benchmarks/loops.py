"""Times Python loops that write by index, beside Numba and JAX. Run it with `JITGRAD_NUM_THREADS=1`."""

import time

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax.lax import fori_loop

import jitgrad as jg

STEPS = 20_000


def garch(p, r):
    s2 = np.zeros(len(r))
    s2[0] = 1.0
    for t in range(1, len(r)):
        s2[t] = p[0] + p[1] * r[t - 1] ** 2 + p[2] * s2[t - 1]
    return (np.log(s2) + r**2 / s2).sum()


def euler(p, obs):
    Y = np.zeros(obs.shape)
    Y[0] = 1.0
    for i in range(len(obs) - 1):
        u = Y[i, 0]
        v = Y[i, 1]
        Y[i + 1] = Y[i] + 1e-4 * np.array([p[0] * u - p[1] * u * v, p[2] * u * v - v])
    return ((Y - obs) ** 2).sum()


def thomas(p, d):
    n = len(d)
    c = np.zeros(n)
    x = d.copy()
    for i in range(1, n):
        m = 3 + p[0] + d[i] ** 2 - p[1] * c[i - 1]
        c[i] = p[2] / m
        x[i] = (x[i] - p[1] * x[i - 1]) / m
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return (x**2).sum()


def kernel(p, x):
    n = len(x)
    K = np.zeros((n, n))
    for i in range(n):
        for j in range(n):
            K[i, j] = p[0] * np.exp(-p[1] * (x[i] - x[j]) ** 2) + p[2]
    return (K**2).sum()


def seidel(p, b):
    x = np.zeros(len(b))
    for _ in range(40):
        for i in range(1, len(b) - 1):
            x[i] = (b[i] + p[0] * x[i - 1] + p[1] * x[i + 1]) / (2 + p[2])
    return (x**2).sum()


def dtw(p, x):
    n = len(x)
    D = np.full((n, n), np.inf)
    D[0, 0] = 0.0
    for i in range(1, n):
        for j in range(1, n):
            D[i, j] = (p[0] * x[i] - p[1] * x[j] + p[2]) ** 2 + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    return D[-1, -1]


def garch_in_jax(p, r):
    def step(t, s2):
        return s2.at[t].set(p[0] + p[1] * r[t - 1] ** 2 + p[2] * s2[t - 1])

    s2 = fori_loop(1, len(r), step, jnp.zeros(len(r)).at[0].set(1.0))
    return (jnp.log(s2) + r**2 / s2).sum()


def euler_in_jax(p, obs):
    def step(i, y):
        u, v = y[i, 0], y[i, 1]
        return y.at[i + 1].set(y[i] + 1e-4 * jnp.array([p[0] * u - p[1] * u * v, p[2] * u * v - v]))

    return ((fori_loop(0, len(obs) - 1, step, jnp.zeros(obs.shape).at[0].set(1.0)) - obs) ** 2).sum()


def thomas_in_jax(p, d):
    def eliminate(i, state):
        c, x = state
        m = 3 + p[0] + d[i] ** 2 - p[1] * c[i - 1]
        return c.at[i].set(p[2] / m), x.at[i].set((x[i] - p[1] * x[i - 1]) / m)

    n = len(d)
    c, x = fori_loop(1, n, eliminate, (jnp.zeros(n), d))
    return (fori_loop(0, n - 1, lambda k, x: x.at[n - 2 - k].add(-c[n - 2 - k] * x[n - 1 - k]), x) ** 2).sum()


def double_loop(start, cell, array):
    return fori_loop(
        start, len(array), lambda i, a: fori_loop(start, len(a), lambda j, a: a.at[i, j].set(cell(i, j, a)), a), array
    )


def kernel_in_jax(p, x):
    k = double_loop(0, lambda i, j, _: p[0] * jnp.exp(-p[1] * (x[i] - x[j]) ** 2) + p[2], jnp.zeros((len(x), len(x))))
    return (k**2).sum()


def seidel_in_jax(p, b):
    def relax(i, x):
        return x.at[i].set((b[i] + p[0] * x[i - 1] + p[1] * x[i + 1]) / (2 + p[2]))

    return (fori_loop(0, 40, lambda _, x: fori_loop(1, len(b) - 1, relax, x), jnp.zeros(len(b))) ** 2).sum()


def dtw_in_jax(p, x):
    def cell(i, j, d):
        return (p[0] * x[i] - p[1] * x[j] + p[2]) ** 2 + jnp.minimum(
            jnp.minimum(d[i - 1, j], d[i, j - 1]), d[i - 1, j - 1]
        )

    return double_loop(1, cell, jnp.full((len(x), len(x)), jnp.inf).at[0, 0].set(0.0))[-1, -1]


SIDE = round(STEPS**0.5)
PROGRAMS = {
    "GARCH(1,1)": (garch, garch_in_jax, STEPS),
    "Euler steps on rows": (euler, euler_in_jax, (STEPS, 2)),
    "Thomas solver": (thomas, thomas_in_jax, STEPS),
    "Filling a kernel matrix": (kernel, kernel_in_jax, SIDE),
    "Gauss-Seidel": (seidel, seidel_in_jax, STEPS // 40),
    "Dynamic time warping": (dtw, dtw_in_jax, SIDE),
}


def nanoseconds(function, *args):
    """Of processor time for each step, in the quickest of a few calls."""
    times = []
    for _ in range(5):
        start = time.process_time()
        jax.block_until_ready(function(*args))
        times.append(time.process_time() - start)
    return min(times) / STEPS * 1e9


def main():
    jax.config.update("jax_enable_x64", True)
    print("| Loop | jitgrad | Numba | JAX | jitgrad, with gradient | JAX, with gradient |\n|---|--:|--:|--:|--:|--:|")
    for name, (plain, in_jax, shape) in PROGRAMS.items():
        args = np.array([0.6, 0.25, 0.4]), np.random.default_rng(0).normal(size=shape)
        functions = [
            jg.jit(plain),
            numba.njit(plain),
            jax.jit(in_jax),
            jg.jit(jg.value_and_grad(plain)),
            jax.jit(jax.value_and_grad(in_jax)),
        ]
        for ours, theirs in zip(functions[3](*args), functions[4](*args)):
            np.testing.assert_allclose(ours, theirs, rtol=1e-8)
        print(f"| {name} |", " | ".join(f"{nanoseconds(f, *args):,.0f}" for f in functions), "|")


if __name__ == "__main__":
    main()

"""A wave on a 128 x 128 grid for 200 steps: the misfit at the end and its gradient for the speeds, in float64.

The Laplacian is padded with zeros. `wave_roll`, `wave_slices` and `wave_loops` spell a step in other ways.
"""

import numpy as np

from benchmarks.programs._peers import jax_with_whole_loops

TOLERANCE = 1e-9
SIDE, STEPS = 128, 200


def inputs():
    random = np.random.default_rng(0)
    start, observed = random.normal(size=(2, SIDE, SIDE))
    return [(1 + 0.1 * random.random((SIDE, SIDE)), start, observed) for _ in range(4)]


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def padded(xp, u, before, speeds):
    return 2 * u - before + 0.1 * speeds**2 * xp.pad(laplacian(u), 1)


def jitgrad(advanced=padded):
    import jitgrad as jg

    def misfit(speeds, start, observed):
        u = before = start
        for _ in range(STEPS):
            u, before = advanced(np, u, before, speeds), u
        return np.sum((u - observed) ** 2)

    return jg.jit(jg.value_and_grad(misfit))


def jax(advanced=padded):
    jax = jax_with_whole_loops()

    def misfit(speeds, start, observed):
        def step(state, _):
            return (advanced(jax.numpy, *state, speeds), state[0]), None

        (u, _), _ = jax.lax.scan(step, (start, start), length=STEPS)
        return jax.numpy.sum((u - observed) ** 2)

    compiled = jax.jit(jax.value_and_grad(misfit))
    return lambda *arrays: tuple(map(np.asarray, compiled(*arrays)))

"""`wave` with a border of zeros, whose interior is assigned to. JAX pads it, which is its quicker way."""

from functools import partial

import numpy as np

from benchmarks.programs import wave

TOLERANCE, inputs = wave.TOLERANCE, wave.inputs


def interior(u, before, speeds):
    return 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.1 * speeds[1:-1, 1:-1] ** 2 * wave.laplacian(u)


def assigned(_, u, before, speeds):
    new = np.zeros_like(u)
    new[1:-1, 1:-1] = interior(u, before, speeds)
    return new


jitgrad, jax = partial(wave.jitgrad, assigned), partial(wave.jax, lambda xp, *arrays: xp.pad(interior(*arrays), 1))

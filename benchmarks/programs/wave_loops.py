"""`wave_slices` with a Python loop over the elements. JAX keeps its arrays."""

from functools import partial

import numpy as np

from benchmarks.programs import wave, wave_slices

TOLERANCE, inputs = wave.TOLERANCE, wave.inputs


def by_elements(_, u, before, speeds):
    new = np.zeros_like(u)
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            laplacian = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - 4 * u[i, j]
            new[i, j] = 2 * u[i, j] - before[i, j] + 0.1 * speeds[i, j] ** 2 * laplacian
    return new


jitgrad, jax = partial(wave.jitgrad, by_elements), wave_slices.jax

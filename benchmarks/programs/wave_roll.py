"""`wave` on a torus, with `np.roll`."""

from functools import partial

from benchmarks.programs import wave

TOLERANCE, inputs = wave.TOLERANCE, wave.inputs


def rolled(xp, u, before, speeds):
    laplacian = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
    return 2 * u - before + 0.1 * speeds**2 * laplacian


jitgrad, jax = partial(wave.jitgrad, rolled), partial(wave.jax, rolled)

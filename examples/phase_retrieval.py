"""Recovers the aberration of a lens from two images of a star, one in focus and one out of it.

A camera records only the intensity of the pupil's Fourier transform. The phase of every pixel of the pupil is fitted,
by differentiating through `np.fft`.
"""

import numpy as np
from scipy import optimize

import jitgrad as jg


def amplitudes(phase, pupil, defocus):
    fields = pupil * np.exp(1j * np.stack([phase, phase + defocus]))
    return np.abs(np.fft.fft2(fields, norm="ortho"))


def misfit(phase, pupil, defocus, images):
    return np.sum((amplitudes(phase.reshape(pupil.shape), pupil, defocus) - np.sqrt(images)) ** 2)


def main(side=128):
    y, x = np.mgrid[-2 : 2 : side * 1j, -2 : 2 : side * 1j]
    squared = x**2 + y**2
    pupil, defocus = squared <= 1, 3 * squared
    truth = 0.8 * (x**2 - y**2) + 0.4 * (3 * squared - 2) * x  # astigmatism and coma, in radians
    images = amplitudes(truth, pupil, defocus) ** 2

    objective = jg.jit(jg.value_and_grad(misfit))
    result = optimize.minimize(objective, np.zeros(side**2), (pupil, defocus, images), "L-BFGS-B", jac=True)
    error = np.std((result.x.reshape(side, side) - truth)[pupil])  # no image shows a constant phase
    print(f"{pupil.sum()} phases, off by {error:.1e} of {np.std(truth[pupil]):.2f} radians after {result.nfev} steps")
    return error


if __name__ == "__main__":
    main()

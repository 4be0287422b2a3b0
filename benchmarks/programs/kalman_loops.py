"""`kalman`, with a Python loop, and the inverse and the determinant of the textbooks."""

import numpy as np

from benchmarks.programs.kalman import SENSOR, STATES, TOLERANCE, casadi, inputs, jax  # noqa: F401


def misfit(transition, noises, readings):
    process, measurement = np.diag(np.exp(noises[:STATES])), np.diag(np.exp(noises[STATES:]))
    mean, covariance, total = np.zeros(STATES), np.eye(STATES), 0.0
    for t in range(len(readings)):
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + process
        error = readings[t] - SENSOR @ mean
        spread = SENSOR @ covariance @ SENSOR.T + measurement
        inverse = np.linalg.inv(spread)
        gain = covariance @ SENSOR.T @ inverse
        total += 0.5 * (error @ inverse @ error + np.log(np.linalg.det(spread)))
        mean = mean + gain @ error
        covariance = (np.eye(STATES) - gain @ SENSOR) @ covariance
    return total


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.value_and_grad(misfit, (0, 1)))

"""The likelihood of a Kalman filter with 4 states and 2 observations over 1,000 steps, and its gradient for the
transition matrix and the logarithms of the noises' variances."""

import numpy as np

from benchmarks.programs._peers import casadi_call, jax_with_whole_loops

TOLERANCE = 1e-9
STATES, OBSERVED, STEPS = 4, 2, 1000
SENSOR = np.random.default_rng(0).normal(size=(OBSERVED, STATES))


def inputs():
    random = np.random.default_rng(1)
    transitions = 0.8 * np.eye(STATES) + 0.05 * random.normal(size=(4, STATES, STATES))
    return [(x, random.normal(-1, 0.3, STATES + OBSERVED), random.normal(size=(STEPS, OBSERVED))) for x in transitions]


def misfit(xp, scan, transition, noises, readings):
    process, measurement = xp.diag(xp.exp(noises[:STATES])), xp.diag(xp.exp(noises[STATES:]))

    def step(state, reading):
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + process
        error, seen = reading - SENSOR @ mean, SENSOR @ covariance
        spread = seen @ SENSOR.T + measurement
        gain = xp.linalg.solve(spread, seen).T
        surprise = error @ xp.linalg.solve(spread, error) + xp.linalg.slogdet(spread)[1]
        return (mean + gain @ error, covariance - gain @ seen), surprise

    return scan(step, (xp.zeros(STATES), xp.eye(STATES)), readings)[1].sum() / 2


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.value_and_grad(lambda *arrays: misfit(np, jg.scan, *arrays), (0, 1)))


def jax():
    jax = jax_with_whole_loops()
    compiled = jax.jit(jax.value_and_grad(lambda *arrays: misfit(jax.numpy, jax.lax.scan, *arrays), (0, 1)))
    return lambda *arrays: jax.tree.map(np.asarray, compiled(*arrays))


def casadi():
    """One step is an expression of scalars, and `mapaccum` repeats it."""
    import casadi as ca

    state, reading = ca.SX.sym("state", STATES, 1 + STATES), ca.SX.sym("reading", OBSERVED)
    transition, variances = ca.SX.sym("transition", STATES, STATES), ca.SX.sym("variances", STATES + OBSERVED)
    mean, covariance = transition @ state[:, 0], transition @ state[:, 1:] @ transition.T + ca.diag(variances[:STATES])
    error, seen = reading - ca.DM(SENSOR) @ mean, ca.DM(SENSOR) @ covariance
    spread = seen @ SENSOR.T + ca.diag(variances[STATES:])
    gain = ca.solve(spread, seen).T
    surprise = error.T @ ca.solve(spread, error) + ca.log(ca.det(spread))
    following = ca.horzcat(mean + gain @ error, covariance - gain @ seen)
    step = ca.Function("step", [state, reading, transition, variances], [following, surprise], {"cse": True})

    given = ca.MX.sym("f", STATES, STATES), ca.MX.sym("n", STATES + OBSERVED), ca.MX.sym("y", OBSERVED, STEPS)
    first = np.eye(STATES, 1 + STATES, 1)
    value = ca.sum2(step.mapaccum(STEPS)(first, given[2], given[0].T, ca.exp(given[1]))[1]) / 2
    slopes = ca.reverse([value], list(given[:2]), [[ca.MX(1)]])[0]
    return casadi_call(given, [value, *slopes])

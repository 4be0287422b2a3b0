"""The Jacobian of the tip of an arm for its six angles, at one pose. Each link is a 4 x 4 matrix."""

import numpy as np

from benchmarks.programs._peers import casadi_call, jax_with_whole_loops

TOLERANCE = 1e-12
LINKS = np.random.default_rng(0).uniform(0.2, 1.2, (6, 3)).tolist()  # Denavit and Hartenberg's offset, length, twist


def inputs():
    return [(x,) for x in np.random.default_rng(1).uniform(-3, 3, (8, len(LINKS)))]


def link(cos, sin, offset, length, twist):
    along, across = np.cos(twist), np.sin(twist)
    return [
        [cos, -sin * along, sin * across, length * cos],
        [sin, cos * along, -cos * across, length * sin],
        [0.0, across, along, offset],
        [0.0, 0.0, 0.0, 1.0],
    ]


def tip(xp, matrix, angles):
    pose = np.eye(4)
    for i, shape in enumerate(LINKS):
        pose = pose @ matrix(link(xp.cos(angles[i]), xp.sin(angles[i]), *shape))
    return pose[:3, 3]


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.jacobian(lambda angles: tip(np, np.array, angles)))


def jax():
    jax = jax_with_whole_loops()
    compiled = jax.jit(jax.jacobian(lambda angles: tip(jax.numpy, jax.numpy.array, angles)))
    return lambda angles: np.asarray(compiled(angles))


def casadi():
    import casadi as ca

    angles = ca.SX.sym("angles", len(LINKS))
    return casadi_call([angles], [ca.jacobian(tip(ca, ca.blockcat, angles), angles).T])

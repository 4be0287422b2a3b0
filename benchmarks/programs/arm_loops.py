"""`arm`, with its products written as loops over elements."""

import numpy as np

from benchmarks.programs.arm import LINKS, TOLERANCE, casadi, inputs, jax, link  # noqa: F401


def tip(angles):
    pose = np.eye(4)
    for n in range(len(LINKS)):
        joint, moved = np.array(link(np.cos(angles[n]), np.sin(angles[n]), *LINKS[n])), np.zeros((4, 4))
        for i in range(4):
            for j in range(4):
                for k in range(4):
                    moved[i, j] += pose[i, k] * joint[k, j]
        pose = moved
    return pose[:3, 3]


def jitgrad():
    import jitgrad as jg

    return jg.jit(jg.jacobian(tip))

"""`ba`, with each observation written in loops over coordinates, and with an `if` for a camera that is not turned."""

import math

import numpy as np

from benchmarks.programs.ba import TOLERANCE, drjit, errors_and_blocks, inputs, jax  # noqa: F401


def cross(a, b):
    product = np.zeros(3)
    for i in range(3):
        product[i] = a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]
    return product


def reprojection(camera, point, weight, seen):
    x, square = np.zeros(3), 0.0
    for i in range(3):
        x[i] = point[i] - camera[3 + i]
        square += camera[i] ** 2
    if square != 0:
        angle = math.sqrt(square)
        axis, cos, sin, along = camera[:3] / angle, math.cos(angle), math.sin(angle), 0.0
        for i in range(3):
            along += axis[i] * x[i]
        across = cross(axis, x)
        for i in range(3):
            x[i] = x[i] * cos + across[i] * sin + axis[i] * along * (1 - cos)
    else:
        x += cross(camera, x)
    error, radius = np.zeros(2), (x[0] ** 2 + x[1] ** 2) / x[2] ** 2
    for i in range(2):
        distorted = x[i] / x[2] * (1 + camera[9] * radius + camera[10] * radius**2)
        error[i] = weight * (distorted * camera[6] + camera[7 + i] - seen[i])
    return error


def jitgrad():
    import jitgrad as jg

    return errors_and_blocks(jg, reprojection)

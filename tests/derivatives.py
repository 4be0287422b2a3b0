"""A check of derivatives that is cheap enough for long tables of cases."""

import numpy as np
from oracles import fetched, normal

import jitgrad as jg


def assert_two_orders_match(loss, x, transform, step=1e-6):
    """Along a random direction, the slope agrees with differences of plain NumPy, and the curvature with the slope."""
    direction = normal(*x.shape, seed=1)

    def slope(x):
        return (jg.grad(loss)(x) * direction).sum()

    first, gradient = fetched(transform(jg.value_and_grad(slope))(x))
    for found, function in ((first, loss), ((gradient * direction).sum(), slope)):
        expected = (function(x + step * direction) - function(x - step * direction)) / (2 * step)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

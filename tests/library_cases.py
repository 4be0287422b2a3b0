"""The check of a library's function, given as a function of one array: its values, and two orders of derivatives."""

import numpy as np
import optree
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_same, normal

import jitgrad as jg


def first_or_slow(names):
    """Parameters of which the usual command runs only the first."""
    return [pytest.param(name, marks=[pytest.mark.slow] * bool(i)) for i, name in enumerate(names)]


def assert_values_match(transform, function, *args, tolerance=1e-11):
    with np.errstate(all="ignore"):
        expected = function(*args)
    assert_same(transform(function)(*args), expected, tolerance)


def assert_derivatives_match(transform, function, x):
    """In reverse mode to second order, and in forward mode under `vmap`."""

    def loss(x):
        parts = [y for whole in optree.tree_leaves(function(x)) for y in (np.real(whole), np.imag(whole))]
        return sum((np.sin(np.where(y == y, y, 0)) * normal(*np.shape(y), seed=2)).sum() for y in parts)

    assert_two_orders_match(loss, x, transform)
    points, direction = np.stack([x, 1.001 * x]), normal(*x.shape, seed=3)
    found = transform(jg.vmap(lambda x: jg.jvp(loss, (x,), (direction,))[1]))(points)
    expected = [(loss(y + 1e-6 * direction) - loss(y - 1e-6 * direction)) / 2e-6 for y in points]
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-6)

"""A stable rewrite does no harm. What it gains is in tests/traps/test_gradients.py."""

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg
from jitgrad import nn


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (lambda x, scale: (abs(x) / scale) ** 2, [1e-25, 1e20], [1e-25, 1e20]),
        (lambda x, scale: (np.hypot(x, x) * scale) ** 2, [1e-25, 1e20], [1e25, 1e-20]),
        (lambda x, weight: weight * abs(x) * abs(x), [1e-25, 1e20], [1e30, 1e-30]),
        (lambda w, x: np.log(np.prod(w * np.exp(x))), [40] * 30, [-3] * 30),
        (lambda w, x: w * np.exp(x) / np.exp(-x), [1e-30, 1e30, 0], [50, -50, 50]),
        (lambda w, x: np.exp(-x) / (w * np.exp(x)), [1e-30, 1e30], [60, -60]),
    ],
)
def test_a_result_that_is_finite_as_written_keeps_its_value(function, a, b):
    a, b = np.float32(a), np.float32(b)
    np.testing.assert_allclose(jg.jit(function, "numpy")(a, b), function(a, b), rtol=1e-5)


def test_powers_of_two_stay_exact():
    def function(k):
        return 2.0**k / 2.0 ** (k - 3), (2.0 ** (2 * k) - 1) / (2.0**k - 1), np.floor(np.log2(2.0**-k * 2**21))

    k = np.arange(1.0, 21)
    np.testing.assert_array_equal(jg.jit(function, "numpy")(k), function(k))


def test_a_product_of_many_densities_has_a_logarithm():
    x = normal(2000, dtype="float32")
    found = jg.jit(lambda x: np.log(np.prod(0.4 * np.exp(-0.5 * x * x))), "numpy")(x)
    np.testing.assert_allclose(found, np.sum(np.log(0.4) - 0.5 * x * x), rtol=1e-5)


def filtered(belief, x):
    joint = (belief @ np.full((4, 4), 0.25)) * np.exp(x)
    return joint / joint.sum() + 0 * np.log(joint.sum())


def reweighted(weights, x):
    weights = weights * np.exp(x)
    return weights / weights.sum()


def survived(alive, x):
    alive = alive * nn.sigmoid(x)
    np.log(alive)
    return alive


@pytest.mark.parametrize("step", [filtered, reweighted, survived])
def test_the_later_steps_of_a_python_loop_do_not_rebuild_the_earlier_ones(step):
    made = []

    def function(xs):
        state = np.ones(4)
        for x in xs:
            state = step(state, x)
            made.append(state.node.number)
        return state

    jg.jit(function, "numpy").program(normal(60, 4))
    assert made[-1] - made[-11] < 1000


def test_a_matmul_keeps_a_small_term_that_numpy_keeps(transform):
    z = np.float32([[80, -70], [85, -85], [60, 50], [200, 190], [-200, -190]])
    found = transform(lambda z: np.log(np.exp(z) @ np.eye(2, dtype=np.float32)))(z)
    np.testing.assert_allclose(np.asarray(found), z, rtol=1e-6)

"""A stable rewrite does no harm. What it gains is in tests/traps/test_gradients.py."""

import numpy as np
import pytest
from oracles import eagerly, fetched, normal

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
@pytest.mark.usefixtures("unrolled")
def test_the_later_steps_of_a_python_loop_do_not_rebuild_the_earlier_ones(step):
    made = []

    def function(xs):
        state = np.ones(4)
        for x in xs:
            state = step(state, x)
            made.append(state.node.number)
        return state

    jg.jit(function, "numpy")(normal(60, 4))
    assert made[-1] - made[-11] < 1000


def test_a_matmul_keeps_a_small_term_that_numpy_keeps(transform):
    z = np.float32([[80, -70], [85, -85], [60, 50], [200, 190], [-200, -190]])
    found = transform(lambda z: np.log(np.exp(z) @ np.eye(2, dtype=np.float32)))(z)
    np.testing.assert_allclose(np.asarray(found), z, rtol=1e-6)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda total, x: total + np.exp(x), 1000 + np.log(1501)),
        (lambda total, x: total * np.exp(x), 1000 * 1501),
        (lambda total, x: (total * 1.0)[::-1], 1000),
    ],
)
def test_a_chain_of_any_length_is_rewritten_at_a_steady_cost(step, expected):
    made = []

    def function(x):
        total = np.exp(x)
        for i in range(1500):
            total = step(total, x)
            if i % 100 == 99:
                made.append((result := np.log(total)).node.number)
        return result

    np.testing.assert_allclose(eagerly(function)(np.full(2, 1000.0)), expected)
    assert made[-1] - made[-2] == made[2] - made[1]


def test_a_source_that_no_rewrite_goes_around_keeps_the_stable_gradient(transform):
    def function(z):
        logits = z * np.exp(z[0])
        return jg.gradients(np.log(np.exp(logits) / np.exp(logits).sum())[0], logits)

    np.testing.assert_allclose(np.asarray(transform(function)(np.array([0.0, 1000]))), [1, -1])


def test_each_of_two_equal_values_in_a_formula_has_its_own_gradient(transform):
    def function(x):
        above, below = 2 * x, 2 * x
        return jg.gradients(np.exp(above) / (1 + np.exp(below)), [above, below])

    np.testing.assert_allclose(fetched(transform(function)(0.0)), [0.5, -0.25])


@pytest.mark.parametrize("repeat", [jg.vmap, lambda f: lambda xs: jg.scan(lambda c, x: (c, f(x)), 0.0, xs)[1]])
def test_a_source_that_a_rewrite_in_a_body_goes_around_is_refused(repeat):
    def function(z):
        p = nn.softmax(z)
        return jg.gradients(repeat(lambda i: np.log(p[i]))(np.arange(2)).sum(), p)

    with pytest.raises(jg.TraceError, match="stable rewrite"):
        jg.jit(function, "numpy")(np.zeros(2))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [(lambda e, d, z: np.log(1 / d), -0.5), (lambda e, d, z: e * (1 / d), -0.25), (lambda e, d, z: z / d, 0)],
)
def test_a_value_inside_an_earlier_rewrite_can_be_a_source(formula, expected):
    def function(z):
        e = np.exp(z)
        d = 1 + e
        return jg.gradients(formula(e, d, z), d)

    assert eagerly(function)(0.0) == expected

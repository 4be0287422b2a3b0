import copy

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, normal, raises_here

import jitgrad as jg

PLAIN = normal(3, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.packbits(x > 0), "packbits is not supported"),
        (lambda x: np.gcd.accumulate(x), "gcd.accumulate is not supported"),
    ],
)
@pytest.mark.parametrize("wrap", [jg.grad, lambda f: jg.jit(f, "numpy")], ids=["grad", "jit"])
def test_what_a_graph_cannot_see_is_an_error_with_the_line(wrap, function, message):
    with raises_here(jg.TraceError, message):
        wrap(function)(normal(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda i: i if i[0] > 1 else -i,
        lambda i: int(i[0]),
        lambda i: PLAIN[i],
        lambda i: PLAIN[i[0]],
        lambda i: i[: i[0]],
        lambda i: i.reshape(i[0], -1),
    ],
)
def test_compiled_code_lets_integers_steer_python(function):
    compiled = jg.jit(function, "numpy")
    for i in np.array([[1, 0], [2, 1], [1, 1]]):
        np.testing.assert_array_equal(compiled(i), function(i))


def test_an_error_inside_scipy_names_the_callers_line():
    linalg = pytest.importorskip("scipy.linalg")
    with raises_here(jg.TraceError, "scipy.linalg.ldl would lose the gradient"):
        jg.grad(lambda x: linalg.ldl(x)[0].sum())(PLAIN)


def test_eager_values_without_a_gradient_are_plain_numbers():
    def scaled(x):
        assert f"{x[0]:.1f}" == "2.0"
        return x[x.argmax()] * float(jg.stop_gradient(x).sum() * 2) * PLAIN[x.argmin(), int(x[0])]

    assert_same(jg.grad(scaled)(np.array([2.0, 3.0])), np.array([0, 10 * PLAIN[0, 2]]))


def test_in_place_operators_reach_every_name_of_an_array(transform):
    def update(x):
        y = x + 1
        alias, kept, copied = y, y.flatten(), copy.copy(y)
        y *= x.astype(np.float64)
        y -= y.max()
        copied += 1
        reshaped = (x * 2).reshape(3, 1)
        reshaped += 1
        total = first = x[0]
        total += 1
        return alias, kept, copied, reshaped, total, first

    assert_matches_numpy(transform, update, normal(3, dtype="float32"))


def test_an_in_place_operator_keeps_shape_and_kind(transform):
    def widen(x, other):
        y = x + 1
        y += other

    for other in (np.ones((2, 3), int), 0.5):
        with raises_here(ValueError, "cannot store"):
            transform(widen)(np.arange(3), other)


def test_each_use_of_a_scratch_array_sees_the_values_of_its_time(transform):
    def weighted(x):
        scratch, results = np.zeros((3, 2)), []
        for i in range(3):
            scratch[i] = i + 1
            results += [x * scratch, x.T * scratch.T, x[:, 0] * scratch[:, 0]]
        scratch[:] = -1
        return results

    assert_matches_numpy(transform, weighted, normal(3, 2))


def test_a_long_python_loop_needs_no_recursion():
    def chain(x):
        for _ in range(5000):
            x = x + 1
        return x

    assert jg.value_and_grad(chain)(0.0) == (5000, 1)

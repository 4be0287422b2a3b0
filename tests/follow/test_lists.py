"""Lists and comprehensions in long loops, which roll as loops over arrays do."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitgrad as jg

POINTS = np.array([[0.5, 0.7], [-0.4, 0.2]])


def written_by_index(p, n):
    y = [0] * n
    y[0] = p[1]
    for i in range(1, n):
        y[i] = 0.5 * y[i - 1] + np.sin(p[0] * i)
    return y[n // 2] * y[-1]


def written_in_an_inner_loop(p, n):
    counts = [0.0, 0.0, 0.0]
    for i in range(n // 20):
        for j in range(60):
            counts[(i + j) % 3] += np.cos(p[0] * j) * p[1]
    return counts[0] - 2 * counts[2]


def read_from_the_end(p, n):
    xs = [p[0], p[1]]
    for t in range(2, n):
        xs.append(np.tanh(xs[t - 1] - 0.5 * xs[-2] + p[0]))
    return np.stack(xs).sum()


def saved_now_and_then(p, n):
    x, saved = p, []
    for i in range(n):
        x = x + 0.01 * np.sin(x * p[1])
        if i % 7 == 3:
            saved.append((i, x))
    return np.stack([x for _, x in saved]).sum() + len(saved) * saved[-1][0]


def saved_until_the_end(p, n):
    t, x, xs = 0.0, p, []
    while t < n / 8:
        x = x + 0.01 * np.cos(x + t)
        t += 0.125
        xs.append(x)
    return np.stack(xs).mean() * len(xs)


def saved_until_it_settles(p, n):
    x, xs = p[0], []
    for _ in range(n):
        xs.append(x)
        x = 0.5 * x * np.cos(p[1])
        if abs(x) < 1e-6:
            break
    return np.stack(xs).sum() * len(xs)


def summed_over_a_triangle(p, n):
    return sum(np.cos(p[0] * i - p[1] * j) for i in range(n // 10) for j in range(i) if (i + j) % 3)


def summed_if_positive(p, n):
    return sum([np.sin(p[0] * i) * p[1] for i in range(n) if np.sin(p[0] * i + 0.1) > 0])


def over_a_product(p, n):
    total = 0
    for i, w in itertools.product(range(n), [0.5, 2.0, 3.0]):
        total += w * np.cos(p[0] * i)
    for i, j in np.ndindex(n, 2):
        total += np.sin(p[j] + i)
    for i, j in itertools.combinations(range(n // 10), 2):
        total += np.sin(p[0] * i + j)
    return total


FUNCTIONS = [
    *(written_by_index, written_in_an_inner_loop, read_from_the_end, saved_now_and_then, saved_until_the_end),
    *(saved_until_it_settles, summed_over_a_triangle, summed_if_positive, over_a_product),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_gradients_are_those_of_python(function):
    compiled = jg.jit(jg.value_and_grad(function), "numpy")
    for p in POINTS:
        slopes = [(function(p + h, 600) - function(p - h, 600)) / 2e-7 for h in 1e-7 * np.eye(2)]
        value, gradient = compiled(p, 600)
        assert_allclose(value, function(p, 600), rtol=1e-10)
        assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_program_does_not_grow_with_the_number_of_steps(function):
    compiled = jg.jit(function, "numpy")
    short, long = (len(compiled.program(POINTS[0], n).details().splitlines()) for n in (600, 1200))
    assert long < 1.2 * short


def test_an_inner_loop_rolls_when_only_the_outer_one_has_to_be_unrolled():
    def layered(p, n):
        total = 0.0
        for i in range(12):
            for j in range(n):
                total = np.sin(total + p[: i % 2 + 1].sum() * j)
        return total

    compiled = jg.jit(layered, "numpy")
    short, long = (len(compiled.program(POINTS[0], n).details().splitlines()) for n in (100, 200))
    assert long < 1.2 * short
    assert_allclose(compiled(POINTS[0] / 100, 100), layered(POINTS[0] / 100, 100))


def test_a_traced_value_is_not_none():
    def given(p):
        return p.sum() * (None not in (p[0], 2.0)) + (p == None).sum()  # noqa: E711

    assert_allclose(jg.jit(given, "numpy")(POINTS[0]), given(POINTS[0]))


def test_a_transform_runs_on_an_outside_array_that_its_function_writes():
    times = np.array([0.0, 1.0])

    def loss(p):
        times[times <= 0] = 1e-3
        return (p / times).sum()

    compiled = jg.jit(jg.grad(loss), "numpy")
    for _ in range(2):
        assert_allclose(compiled(POINTS[0]), [1e3, 1])


def test_a_handler_sees_a_python_float_divided_by_zero():
    def inverse(p):
        try:
            return 1 / float(max(p[0], 0))
        except ZeroDivisionError:
            return p[1]

    compiled = jg.jit(inverse, "numpy")
    assert [compiled(p) for p in POINTS] == [2, 0.2]

import sys

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.backends import numpy


def test_a_program_prints_its_buffers_its_instructions_and_the_lines_they_came_from():
    weights = jg.Variable(np.ones((4, 3), np.float32))

    def loss(x, labels):
        return nn.cross_entropy(x @ weights, labels)

    text = str(jg.jit(loss, backend="numpy").program(np.ones((5, 4), np.float32), np.zeros(5, int)))
    for part in ("a0: argument float32[5, 4]", "variable float32[4, 3]", "matmul [5, 3]", "reduce [5] over [3]"):
        assert part in text
    assert "out of range for 3 classes" in text
    assert "return nn.cross_entropy(x @ weights, labels)" in text


def arithmetic(x, count):
    for _ in range(count):
        x = x * 0.999 + 0.001
    return x.sum()


def reads(x, count):
    return sum(x[i] * x[i + 1] for i in range(count))


def shrinking(x, count):
    total = 0
    for _ in range(count):
        x = x[1:]
        total = total + x[0]
    return total


def flipping(x, count):
    for _ in range(count):
        x = x.reshape(2, -1).T[::-1]
    return x.sum()


def formulas(x, count):
    total = 0
    for _ in range(count):
        x = x[::-1]
        total = total + x * x + np.log(x) + np.exp(x) / x
    return total.sum()


def stacking(x, count):
    return np.square(np.stack([x[:2] * (i + 2) for i in range(count)])).sum()


def gathering(x, count):
    x, order = x[:4], np.argsort(x[:4])
    for _ in range(count):
        x = x[order]
    return (x * x).sum()


def calls_made(function, *args):
    """A measure of work that, unlike time, is the same on every run."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("function", [arithmetic, reads, shrinking, flipping, formulas, stacking, gathering])
def test_the_work_of_lowering_a_loop_and_its_gradient_is_linear(function):
    compiled = jg.jit(jg.value_and_grad(function), backend="numpy")
    short, long = (calls_made(compiled.program, np.ones(count + 2), count) for count in (60, 240))
    assert long < 4.4 * short


def test_a_loop_far_deeper_than_the_recursion_limit_compiles(backend):
    value, gradient = jg.jit(jg.value_and_grad(arithmetic), backend=backend)(np.ones(3), 3000)
    np.testing.assert_allclose(float(value), 3)
    np.testing.assert_allclose(np.asarray(gradient), np.full(3, 0.999**3000))


@pytest.mark.usefixtures("unrolled")
def test_the_gradient_of_many_single_reads_touches_each_element_a_few_times():
    x = np.arange(1501.0)
    compiled = jg.jit(jg.grad(reads), backend="numpy")
    assert sum(kernel.size for kernel in compiled.program(x, 1500).instructions) < 10 * x.size
    np.testing.assert_array_equal(compiled(x, 1500), np.r_[x[1:], 0] + np.r_[0, x[:-1]])


@pytest.mark.parametrize("shape", [(2, 3, 20), (3, 2, 4, 5), (120,)])
def test_a_routine_keeps_its_own_shape_when_it_fills_a_reshaped_result(backend, shape, monkeypatch):
    def function(x):
        return [y.reshape(shape) for y in (nn.attention(x, x, x), np.cumsum(x, 1), np.sort(x))]

    if backend == "numpy":
        monkeypatch.setattr(numpy, "TUNING", numpy.TUNING._replace(routines_fill_results=True))
    x = normal(2, 3, 4, 5)
    assert_same(jg.jit(function, backend)(x), function(x))

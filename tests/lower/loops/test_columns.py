"""A loop over the columns of an array works on its transpose."""

import numpy as np
import pytest
from fuzz.judge import tuned
from oracles import assert_same, assert_slopes, normal

import jitgrad as jg
from jitgrad.lower.program import Fused, Jump

STEPS = 70


def filtered(x, w):
    y = np.zeros_like(x)
    for t in range(1, STEPS):
        y[:, t] = np.tanh(w[:, t] * y[:, t - 1] + x[:, t])
    return np.sum(y * w)


def swept(x, w):
    x = x.copy()
    for t in range(STEPS - 2, -1, -1):
        x[..., t] -= 0.3 * np.sin(x[..., t + 1]) * w[..., t]
    return np.sum(x**2)


def with_whole_reads(x, w):
    y = x.copy()
    for t in range(1, STEPS):
        y[:, t] = np.sin(y[:, t - 1]) + 0.1 * y.mean() * w[:, t] + 0.1 * w[t % 8, t]
    return np.sum(y**2)


def checked(function, shape):
    args = normal(*shape), 0.5 * normal(*shape, seed=1)
    with tuned("numpy", "cpu"):
        compiled = jg.jit(jg.value_and_grad(function, (0, 1)), backend="numpy")
        value, gradients = compiled(*args)
        assert_same(value, function(*args), 1e-10)
        assert_slopes(gradients, function, *args)
        return compiled.program(*args).instructions


@pytest.mark.parametrize(
    ("function", "shape"), [(filtered, (33, STEPS)), (filtered, (33, STEPS, 2)), (swept, (5, 8, STEPS))]
)
def test_no_step_walks_down_a_column(function, shape):
    instructions = checked(function, shape)
    ends = [(i, x) for i, x in enumerate(instructions) if isinstance(x, Jump) and x.distance < 0]
    kernels = [y for i, x in ends for y in instructions[i + x.distance : i] if isinstance(y, Fused) and y.size > 1]
    assert kernels and all(max(x.strides) < STEPS for kernel in kernels for x in kernel.operands)


def test_an_array_that_is_also_read_in_other_ways_stays():
    checked(with_whole_reads, (33, STEPS))


def test_a_first_value_that_is_needed_later_is_not_changed():
    def function(x, w):
        first = x * w
        y = first.copy()
        for t in range(1, STEPS):
            y[t] += np.sin(y[t - 1])
        return np.sum(y * first)

    checked(function, (STEPS, 6))

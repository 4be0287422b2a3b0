"""A loop whose history would not fit in memory computes it again."""

from functools import partial

import numpy as np
import pytest
from oracles import assert_same, assert_slopes, normal

import jitgrad as jg
from jitgrad import limits
from jitgrad.autodiff.loops import segments

STEPS = 150


def scanned(w, x, forcing, reverse=False):
    def step(state, row):
        y = np.sin(state[0] * w + row) + 0.01 * state[1]
        return (y, state[1] + 1), (y[:2] ** 2, y[0])

    (last, _), (pairs, _) = jg.scan(step, (x, 0), forcing, reverse=reverse)
    return last @ w + np.sum(pairs * np.arange(STEPS)[:, None])


def backwards(w, x, forcing):
    return scanned(w, x, forcing, reverse=True)


def in_place(w, x, forcing):
    u = x.copy()
    for t in range(STEPS):
        u[1:-1] += 0.1 * np.tanh(w[1:-1] * (u[2:] - u[:-2]))
        u[3] += forcing[t] * w[t]
    return np.sum(np.sqrt(np.where(u > 0, u, 0)))


def nested(w, x, forcing):
    for t in range(STEPS):
        for _ in range(40):
            x = x + 0.01 * np.cos(w * x + forcing[t])
    return x.sum()


def mapped(w, x, forcing):
    return jg.vmap(scanned, (None, 0, None))(w, np.stack([x, -x]), forcing).sum()


@pytest.fixture
def shrink(monkeypatch):
    """Leaves room for two thirds of one loop's states."""

    def apply(x):
        monkeypatch.setattr(limits, "UNCHECKED_BYTES", 0)
        monkeypatch.setenv("JITGRAD_FREE_MEMORY", str(2 * STEPS * x.nbytes // 3))

    return apply


@pytest.mark.parametrize("function", [scanned, backwards, in_place, nested, mapped])
def test_the_gradient_is_the_same_in_little_memory(shrink, monkeypatch, function):
    args, both = (0.5 * normal(600), normal(600, seed=1), normal(STEPS)), jg.value_and_grad(function, (0, 1, 2))
    roomy = jg.jit(both, "numpy")
    expected, arena = roomy(*args), roomy.program(*args).arena_bytes
    shrink(args[0])
    compiled = jg.jit(both, "numpy")
    assert compiled.program(*args).arena_bytes < 0.7 * arena
    monkeypatch.setenv("JITGRAD_FREE_MEMORY", "inf")
    assert_same(compiled(*args), expected, 1e-9)


def test_second_derivatives_go_through_segments(shrink):
    w, x, forcing = 0.5 * normal(600), normal(600, seed=1), normal(STEPS)
    second = jg.grad(lambda w: jg.grad(scanned)(w, x, forcing) @ x)
    expected = second(w)
    shrink(w)
    assert_same(second(w), expected, 1e-8)


def test_a_long_native_loop_runs_where_its_history_would_be_refused(monkeypatch):
    def decay(rates):
        y = np.ones(len(rates))
        for _ in range(2000):
            y = y - 1e-3 * rates * y
        return y.sum()

    monkeypatch.setenv("JITGRAD_FREE_MEMORY", "50e6")
    rates = np.linspace(0, 1, 10_000)
    assert_same(jg.jit(jg.grad(decay), "cpu")(rates), -2 * (1 - 1e-3 * rates) ** 1999, 1e-10)


def until(w, x, end):
    t, i, total, log = 0.0, 0, 0.0, np.zeros(40)
    while t < end:
        log[i] = x[0] * w[1]
        x = np.sin(x * w) + 0.1 * log[i // 2]
        t, i, total = t + 1, i + 1, total + x @ w
    return total + x.sum() + log @ log


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_while_loop_may_end_anywhere_in_a_segment(monkeypatch, backend):
    monkeypatch.setattr(segments, "_MOST_STEPS", 4)
    w, x, gradient = normal(3), normal(3, seed=1), jg.jit(jg.grad(until, (0, 1)), backend)
    for end in map(np.float64, (13, 0, 1, 3, 4, 5, 8, 9)):
        assert_slopes(gradient(w, x, end), partial(until, end=end), w, x)
    assert "pop" in str(gradient.program(w, x, end))


def test_examples_may_take_different_numbers_of_segments(monkeypatch):
    monkeypatch.setattr(segments, "_MOST_STEPS", 4)
    w, x, ends = normal(3), normal(3, seed=1), np.array([9.0, 0, 4, 2, 14])
    found = jg.jit(jg.vmap(jg.grad(until), (None, None, 0)), "numpy")(w, x, ends)
    for row, end in zip(found, ends):
        assert_slopes([row], partial(until, x=x, end=end), w)


def test_a_long_while_loop_runs_where_its_history_would_be_refused(monkeypatch):
    def decay(rates):
        y = np.ones(len(rates))
        while y[-1] > 0.999**1999.5:
            y = y - 1e-3 * rates * y
        return y.sum()

    monkeypatch.setenv("JITGRAD_FREE_MEMORY", "20e6")
    rates = np.linspace(0, 1, 10_000)
    assert_same(jg.jit(jg.grad(decay), "cpu")(rates), -2 * (1 - 1e-3 * rates) ** 1999, 1e-10)

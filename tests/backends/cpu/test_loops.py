"""Counted loops, and the bands of rows that threads take through them."""

import hashlib

import numpy as np
import pytest
from isolation import isolated
from oracles import assert_same, normal
from systems import interrupted_after

import jitgrad as jg
from jitgrad.backends.cpu import blocks
from jitgrad.lower.program import Jump

WIDTH = 64
CELLS = {
    "plain": lambda w, h, x: np.tanh(h @ w + x),
    "normalised": lambda w, h, x: np.tanh(h @ w + x - h.mean(1, keepdims=True)),
    "reads other rows of its input": lambda w, h, x: np.tanh(h @ w + x[::-1]),
    "reads other rows of its carry": lambda w, h, x: np.tanh(h @ w + x - h[::-1]),
    "sums over rows": lambda w, h, x: np.tanh(h @ w + x - h.mean(0)),
    "multiplies rows": lambda w, h, x: np.tanh(h @ (h.T @ x / 50) @ w),
}


def stacked(cell):
    """Two layers, so that one loop reads what another stacks."""

    def loss(w, h, xs):
        for reverse in (False, True):
            last, xs = jg.scan(lambda h, x: (cell(w, h, x),) * 2, h, xs, reverse=reverse)
        return (last * last).sum() + xs[1].sum()

    return jg.value_and_grad(loss, (0, 1, 2))


def arguments(batch, steps=7, width=WIDTH):
    return normal(width, width) / 8, normal(batch, width), normal(steps, batch, width)


def loops_of(function, *args):
    return [x for x in function.program(*args).instructions if isinstance(x, Jump) and x.distance < 0]


@pytest.mark.parametrize("name", CELLS)
def test_bands_give_what_eager_code_does(name):
    function = stacked(CELLS[name])
    compiled = jg.jit(function)
    for batch in (37, 64):
        assert_same(compiled(*arguments(batch)), function(*arguments(batch)), 1e-10)
    mixes = name in ("reads other rows of its carry", "sums over rows", "multiplies rows")
    assert loops_of(compiled, *arguments(64))[0].rows == (1 if mixes else 64)


@pytest.mark.parametrize("width", [5, 21, 40, 75])
def test_weights_of_any_width_are_packed_once_for_a_loop(width):
    function, args = stacked(CELLS["plain"]), arguments(16, 40, width)
    assert_same(jg.jit(function)(*args), function(*args), 1e-9)


def test_what_a_recurrence_stacks_for_its_gradient_is_stored_by_bands():
    assert {x.bands for x in loops_of(jg.jit(stacked(CELLS["plain"])), *arguments(64))} == {4}


def test_a_loop_that_pauses_for_signals_goes_on_where_it_stopped(monkeypatch):
    function = stacked(CELLS["plain"])
    monkeypatch.setattr(blocks, "POLL_CYCLES", 40_000)
    assert_same(jg.jit(function)(*arguments(64, 23)), function(*arguments(64, 23)), 1e-10)


@pytest.mark.parametrize("name", ["plain", "sums over rows"])
def test_many_small_steps_on_one_thread_give_what_eager_code_does(monkeypatch, name):
    function = stacked(CELLS[name])
    monkeypatch.setattr(blocks, "POLL_CYCLES", 10_000)
    assert_same(jg.jit(function)(*arguments(3, 41)), function(*arguments(3, 41)), 1e-9)


def differentiate():
    compiled = jg.jit(stacked(CELLS["plain"]))
    results = [compiled(*arguments(batch, 40))[1] for batch in (37, 64, 600)]
    print(hashlib.sha256(b"".join(x.tobytes() for each in results for x in each)).hexdigest())


def test_results_are_the_same_to_the_bit_on_any_number_of_threads():
    assert len({isolated(differentiate, JITGRAD_NUM_THREADS=count) for count in (1, 3)}) == 1


@pytest.mark.parametrize(("outer", "inner"), [(1, 10**12), (10**12, 200)])
def test_a_long_loop_in_bands_can_be_interrupted_and_changes_nothing(outer, inner):
    w, h, _ = arguments(64)
    state = jg.Variable(h)

    def many_steps(h, _):
        return jg.scan(lambda h, _: (np.tanh(h @ w), None), h, length=inner)

    @jg.jit
    def run():
        state.assign(jg.scan(many_steps, state + 0, length=outer)[0])

    assert loops_of(run)[0].rows == 64
    run.compile()
    with interrupted_after(0.2):
        run()
    assert_same(state.numpy(), h)

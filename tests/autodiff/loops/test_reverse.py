"""Gradients of loops that write by index, or take as many steps as the data say."""

import re
from functools import partial

import numpy as np
import pytest
from loop_programs import SQUARES, VECTORS, arguments, as_scan, as_while, euler, garch, gauss_seidel, in_python, ragged
from oracles import assert_same, finite_differences, normal

import jitgrad as jg
from jitgrad.lower.program import Fused, Jump

PROGRAMS = [*VECTORS, euler, *SQUARES]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("each", [as_scan, as_while])
@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_match_finite_differences_of_the_python_loop(transform, program, each):
    args = arguments(program, 36)
    expected = program(in_python, *args), finite_differences(partial(program, in_python), *args)
    assert_same(transform(jg.value_and_grad(partial(program, each), (0, 1)))(*args), expected, 1e-6)


def elements_touched(function, *args):
    """By one call on the NumPy backend."""
    executable = jg.backends.load("numpy").Executable(jg.jit(function, "numpy").program(*args))
    runs = executable.timed(*args)[:, 1]
    return sum(n * x.size for n, x in zip(runs, executable.program.instructions) if isinstance(x, Fused))


@pytest.mark.parametrize("each", [as_scan, as_while])
@pytest.mark.parametrize("program", [x for x in PROGRAMS if x.__name__ != "cholesky"])
@pytest.mark.slow
def test_the_work_and_the_memory_grow_with_the_steps(program, each):
    gradient = jg.grad(partial(program, each), (0, 1))
    small, large = (elements_touched(gradient, *arguments(program, size)) for size in (100, 400))
    assert large < 5 * small
    assert jg.jit(gradient, "numpy").program(*arguments(program, 40_000)).arena_bytes < 40_000 * 120


@pytest.mark.parametrize(("program", "each"), [(garch, as_while), (gauss_seidel, as_scan), (ragged, as_scan)])
@pytest.mark.parametrize("outer", ["forward", "reverse"])
@pytest.mark.slow
def test_second_derivatives(program, each, outer):
    p, x = arguments(program, 18)
    gradient = jg.jit(jg.grad(lambda p: program(each, p, x + 0 * p[0])), "numpy")
    expected = np.stack([finite_differences(lambda p, i=i: gradient(p)[i], p)[0] for i in range(3)])
    hessian = jg.jacobian(jg.grad(partial(program, each)), mode=outer)
    assert_same(jg.jit(hessian, "numpy")(p, x), expected, 1e-5)


@pytest.mark.parametrize("each", [as_scan, as_while])
@pytest.mark.parametrize("program", [garch, ragged])
def test_forward_mode_agrees_and_keeps_no_stacks(program, each):
    args = arguments(program, 18)
    forward = jg.jit(jg.jacobian(partial(program, each), (0, 1), mode="forward"), "numpy")
    assert_same(forward(*args), finite_differences(partial(program, in_python), *args), 1e-6)
    assert "push" not in str(forward.program(*args))


def root(a):
    return jg.while_loop(lambda x: abs(x * x - a) > 1e-14 * a, lambda x: (x + a / x) / 2, 1.0)


def test_three_derivatives_through_a_while_loop(transform):
    first, a = jg.grad(root), np.float64(7)
    found = transform(lambda a: (first(a), jg.grad(first)(a), jg.grad(jg.grad(first))(a)))(a)
    assert_same(found, (a**-0.5 / 2, -(a**-1.5) / 4, 3 * a**-2.5 / 8), 1e-9)


def test_examples_take_their_own_numbers_of_steps(transform):
    a = np.array([1.5, 400.0, 2e6, 9.0])
    both = transform(lambda a: (jg.vmap(jg.grad(root))(a), jg.grad(lambda a: jg.vmap(root)(a).sum())(a)))
    assert_same(both(a), (0.5 / np.sqrt(a),) * 2, 1e-9)


def test_a_batch_of_gradients_of_nested_loops():
    p, x = arguments(ragged, 18)[0], normal(3, 18)
    expected = np.stack([finite_differences(lambda p, row=row: ragged(in_python, p, row), p)[0] for row in x])
    batched = jg.vmap(jg.grad(partial(ragged, as_scan)), (None, 0))
    assert_same(jg.jit(batched, "numpy")(p, x), expected, 1e-6)


def test_a_loop_that_takes_no_step_leaves_what_it_would_read_unselected(transform):
    def loss(a, steps):
        return as_while(0, steps, lambda _, total: total + np.sqrt(a) * np.log(a), 3 * a)

    assert transform(jg.grad(loss))(np.float64(0), np.int64(0)) == 3


@pytest.mark.parametrize("each", [as_scan, as_while])
def test_a_value_that_a_later_step_replaces_puts_no_nan_into_the_gradient(transform, each):
    def loss(x):
        last, _ = each(0, 3, lambda i, _: (np.sqrt(x[i]), np.log(x[i] - 9)), (np.float64(0), np.float64(0)))
        return last

    assert_same(transform(jg.grad(loss))(np.array([0.0, -1.0, 4.0])), np.array([0, 0, 0.25]))


@pytest.mark.parametrize("each", [as_scan, as_while])
def test_entries_of_a_buffer_that_nothing_reads_put_no_nan_into_the_gradient(transform, each):
    def loss(x):
        def step(i, y):
            y[i] = np.sqrt(x[i])
            return y

        return each(0, len(x), step, np.zeros_like(x))[4:].sum()

    x = np.arange(-3.0, 17.0)
    assert_same(transform(jg.grad(loss))(x), np.r_[np.zeros(4), 0.5 / np.sqrt(x[4:])])


def test_a_step_that_reads_all_of_a_buffer_has_the_right_gradient(transform):
    def loss(each, w):
        def step(i, y):
            y[i] = np.tanh(y @ w)
            return y

        return each(0, len(w), step, np.ones_like(w)).sum()

    w = normal(20) / 4
    assert_same(transform(jg.grad(partial(loss, as_while)))(w), *finite_differences(partial(loss, in_python), w), 1e-6)


def test_an_index_that_runs_off_the_end_fails_before_the_gradient_can_loop_for_ever(transform):
    def loss(x):
        return jg.while_loop(lambda s: x[s[0]] > 0, lambda s: (s[0] + 1, s[1] * x[s[0]]), (0, 1.0))[1]

    with pytest.raises(IndexError, match="index 3"):
        transform(jg.grad(loss))(np.ones(3))


def test_unused_carries_cost_nothing_at_any_depth():
    def loss(spare, x):
        def inner(j, state):
            return state[0] * np.sin(x[j]), *[np.exp(x + state[0])] * spare

        def outer(i, state):
            return as_while(0, i, inner, state)

        return as_scan(0, len(x), outer, (x[0], *[np.zeros_like(x)] * spare))[0]

    plain, padded = (jg.jit(jg.grad(partial(loss, spare)), "numpy").program(normal(5)) for spare in (0, 2))
    assert (len(padded.instructions), padded.arena_bytes) == (len(plain.instructions), plain.arena_bytes)


def test_a_cheap_branch_becomes_a_choice_and_keeps_nan_out_of_the_gradient(backend):
    def loss(x):
        return jg.scan(lambda c, v: (jg.cond(v > 0, lambda: c + np.sqrt(v), lambda: c - v), None), 0.0, x)[0]

    x, compiled = np.array([4.0, -1.0, 0.0]), jg.jit(jg.value_and_grad(loss), backend)
    assert_same(compiled(x), (np.float64(3), np.array([0.25, -1, -1])))
    assert not any(isinstance(y, Jump) and y.condition and y.distance > 0 for y in compiled.program(x).instructions)


@pytest.mark.parametrize("reverse", [False, True])
def test_reading_at_a_counter_is_reading_a_slice(backend, reverse):
    def function(x):
        def step(state, _):
            i, total = state
            return (i - 1 if reverse else i + 1, total * x[i] + x[i - 1]), total

        return jg.scan(step, (len(x) - 1 if reverse else 1, x[0]), length=len(x) - 1, reverse=reverse)[1]

    x, total, expected = normal(9, 2), normal(9, 2)[0], np.zeros((8, 2))
    for i in range(1, 9)[:: -1 if reverse else 1]:
        expected[i - 1], total = total, total * x[i] + x[i - 1]
    assert_same(jg.jit(function, backend)(x), expected)
    details = re.sub("#.*", "", jg.jit(function, "cpu").program(x).details())  # a comment holds this file's path
    assert "gather" not in details and "check" not in details

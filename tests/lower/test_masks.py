"""What the backward pass's masks cost once they are lowered."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.lower.program import Fused, Jump, Matmul, kernel_of

X = np.array([4.0, -1.0, 9.0, -2.0, 16.0])


def ops(program):
    return [step.op for x in program.instructions if isinstance(x, Fused | Matmul) for step in kernel_of(x).steps]


def every_other_root(x, y):
    return np.sqrt(x)[::2].sum() + np.sqrt(y)[::2].sum()


def test_equal_tables_are_one_constant_buffer(backend):
    gradient = jg.jit(jg.grad(every_other_root, (0, 1)), backend=backend)
    assert [x.constant for x in gradient.program(X, X).of_kind("captured")] == [True]
    slopes = np.array([1 / 4, 0, 1 / 6, 0, 1 / 8])
    for scale in (1, 2):
        assert_same(gradient(X, X * scale**2), (slopes, slopes / scale))


def test_a_users_array_is_still_read_on_each_call(backend):
    mask = X > 0
    chosen = jg.jit(lambda x: np.where(mask, x, 0), backend=backend)
    assert_same(chosen(X), np.maximum(X, 0))
    mask[...] = X < 0
    assert_same(chosen(X), np.minimum(X, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x > 0, np.where(x > 0, x, 5), 0),
        lambda x: np.where(x > 0, 1, np.where(x > 0, 5, x)),
        lambda x: np.where((x > 0) & ((x > 0) & np.ones_like(x, bool)), x, 0),
        lambda x: np.where((x > 0) | np.zeros_like(x, bool), x, 0),
    ],
)
def test_a_mask_is_applied_once(function):
    compiled = jg.jit(function, backend="numpy")
    assert [op for op in ops(compiled.program(X)) if op == "where" or "bitwise" in op] == ["where"]
    assert_same(compiled(X), function(X))


@pytest.mark.parametrize("pick", [lambda table, i: table[i], lambda table, i: table[2]], ids=["gather", "slice"])
def test_a_step_adds_only_the_row_that_it_picked_to_a_masked_total(backend, pick):
    def loss(weights, indices):
        table = np.sqrt(weights)
        return jg.scan(lambda h, i: (np.tanh(h + pick(table, i)), None), np.zeros(64), indices)[0].sum()

    weights, indices = abs(normal(100, 64)) / 100, np.array([2, 5, 2])
    weights[7] = -1
    instructions = jg.jit(jg.grad(loss), backend=backend).program(weights, indices).instructions
    loops = [instructions[i + x.distance : i] for i, x in enumerate(instructions) if isinstance(x, Jump)]
    assert all(x.size < weights.size for loop in loops for x in loop if isinstance(x, Fused))
    h, slopes, expected = np.zeros(64), [], np.zeros_like(weights)
    for i in indices:
        h = np.tanh(h + np.sqrt(pick(weights, i)))
        slopes.append(1 - h * h)
    for step, i in enumerate(indices):
        pick(expected, i)[...] += np.prod(slopes[step:], 0) / (2 * np.sqrt(pick(weights, i)))
    assert_same(jg.jit(jg.grad(loss), backend=backend)(weights, indices), expected, 1e-12)


def test_a_mask_that_no_step_changes_is_not_carried(backend):
    def joined(mask, other):
        return jg.scan(lambda m, _: (m | ~other, None), mask, None, length=3)[0]

    compiled = jg.jit(joined, backend=backend)
    assert not any(isinstance(x, Jump) for x in compiled.program(X > 5, X > 0).instructions)
    assert_same(compiled(X > 5, X > 0), (X > 5) | (X <= 0))


def carrying(first, fill, reverse=False):
    def function(w, h):
        def step(state, _):
            mask, h = state
            return (np.ones_like(mask), np.tanh(np.where(mask, h, fill) @ w)), h

        (mask, h), path = jg.scan(step, (np.zeros_like(h[0, 0], bool), first(h)), None, length=4, reverse=reverse)
        return (h, path) if first is np.zeros_like else (h, path, mask)

    return function


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("first", "fill", "choices"), [(np.zeros_like, 1, 2), (np.negative, 0, 2)])
def test_a_flag_for_the_first_step_leaves_the_rows_of_a_loop_independent(backend, first, fill, choices, reverse):
    function, w, h = carrying(first, fill, reverse), normal(6, 6), normal(8, 6)
    program = jg.jit(function, backend="cpu").program(w, h)
    assert {x.rows for x in program.instructions if isinstance(x, Jump)} == {8}
    assert ops(program).count("where") == choices
    assert_same(jg.jit(function, backend=backend)(w, h), function(w, h))

"""A step that changes a small part of a large carry writes only that part."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.lower.program import Fused, Jump

ROWS = 300


def assigned(table, i):
    table[i] = np.sin(table[i - 1]) + i


def column(table, i):
    table.T[:, i] = table[0]


def twice(table, i):
    table[i], table[5 - i] = table[2] * 2, table[i] + 1


def added(table, i):
    np.add.at(table, np.stack([i, i, i + 1]), table[3])


def fixed_window(table, i):
    table[7, 1:] = table[7, :-1] + i


def read_again(table, i):
    table[i] = i
    table[0] = table[2]


def largest_step(program):
    ends = [(i, x) for i, x in enumerate(program.instructions) if isinstance(x, Jump) and x.distance < 0]
    return max(x.size for i, jump in ends for x in program.instructions[i + jump.distance : i] if isinstance(x, Fused))


@pytest.mark.parametrize("change", [assigned, column, twice, added, fixed_window, read_again])
def test_a_change_to_a_carry_does_what_numpy_does(backend, change):
    def step(table, i):
        before = table[2].copy()
        change(table, i)
        return table, before

    table, places = normal(ROWS, 4), np.array([2, -1, 0, 3, 2, 7])
    compiled = jg.jit(lambda table, places: jg.scan(step, table, places), backend)
    expected = table.copy()
    assert_same(compiled(table, places), (expected, np.stack([step(expected, i)[1] for i in places])))
    assert change is column or largest_step(compiled.program(table, places)) < 20


def test_a_while_loop_writes_one_element_a_step(backend):
    def step(state):
        i, values = state
        values[i] = values[i - 1] + i
        return i + 1, values

    compiled = jg.jit(lambda x: jg.while_loop(lambda state: state[0] < len(x), step, (1, x))[1], backend)
    assert_same(compiled(np.zeros(600, int)), np.arange(600).cumsum())
    assert largest_step(compiled.program(np.zeros(600, int))) == 1


def test_the_gradient_of_reading_a_row_adds_only_to_that_row(backend):
    gradient = jg.grad(
        lambda table, places: jg.scan(lambda c, i: (np.sin(c + table[i]), None), table[0], places)[0].sum()
    )
    args, compiled = (normal(ROWS, 4), np.array([2, 9, 2])), jg.jit(gradient, backend)
    assert_same(compiled(*args), gradient(*args))
    assert largest_step(compiled.program(*args)) == 4

"""What nothing uses is dropped from `while` loops and branches, with the work that feeds it."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg

X = normal(5)


def looping(x):
    def step(state):
        count, a, b, c, unused = state
        return count + 1, a + b, b * c, np.sin(c), np.tanh(unused) + np.exp(x)

    return jg.while_loop(lambda state: state[0] < 3, step, (np.int64(0), x, x, x, np.cos(x)))[1]


def branching(x):
    y = np.exp(x)
    return jg.cond(x[0] > 0, lambda: (np.tanh(y), x * 2), lambda: (np.cos(y), np.sin(x)))[1]


@pytest.mark.parametrize("function", [looping, branching])
def test_unused_values_and_what_feeds_them_are_dropped(backend, function):
    compiled = jg.jit(function, backend=backend)
    listed = {line.split()[2] for x in compiled.program(X).instructions for line in x.listing() if " = " in line}
    assert "sin" in listed
    assert listed.isdisjoint({"exp", "tanh", "cos"})
    for x in (X, -X):
        assert_same(compiled(x), function(x))


def checked_in_a_loop(x, i):
    return jg.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + x[s[2]], s[2] + 1), (np.int64(0), x, i))[0]


def checked_in_a_branch(x, i):
    return jg.cond(x[0] == x[0], lambda: (x[i + 1], np.int64(2)), lambda: (x[0], np.int64(0)))[1]


@pytest.mark.parametrize("function", [checked_in_a_loop, checked_in_a_branch])
def test_the_check_of_an_unused_value_stays(backend, function):
    compiled = jg.jit(function, backend=backend)
    assert compiled(X, np.int64(3)) == 2
    with pytest.raises(IndexError):
        np.asarray(compiled(X, np.int64(4)))

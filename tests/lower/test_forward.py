import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, normal

import jitgrad as jg


def recurrence(x):
    y = np.zeros_like(x)
    for i in range(2, len(x)):
        y[i] = np.sin(y[i - 1]) * x[i] + y[i - 2 : i].sum() / 4 + x[i]
    return y


def accumulation(x):
    y = x * 2
    for i in range(1, len(x)):
        y[i] += y[i - 1] / 2
    return y


def filling(x):
    y = np.empty((len(x), 3), like=x)
    for i in range(len(x)):
        y[i, :2] = x[i]
        y[i][2] = y[i, 0] ** 2
    return y


def elements_visited(function, length):
    program = jg.jit(function, "numpy").program(normal(length))
    return sum(instruction.size for instruction in program.instructions)


@pytest.mark.parametrize("loop", [recurrence, accumulation, filling])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jg.grad(lambda x: (f(x) ** 2).sum())], ids=["value", "grad"])
@pytest.mark.usefixtures("unrolled")
def test_a_loop_of_item_assignments_costs_its_length(loop, wrap):
    function = wrap(loop)
    assert_same(jg.jit(function, "numpy")(normal(12)), function(normal(12)), 1e-12)
    assert elements_visited(function, 128) < 2.3 * elements_visited(function, 64)


@pytest.mark.parametrize("seed", range(12))
def test_reads_among_overlapping_writes_match_numpy(seed):
    def scrambled(x):
        random = np.random.default_rng(seed)

        def key():
            return tuple(slice(random.integers(n), None, random.choice([-2, -1, 1, 2, 3])) for n in x.shape)

        y, total = x * 2, 0
        for _ in range(20):
            target, read = y[key()], y[key()]
            total += (read * normal(*read.shape)).sum() / 10
            target[...] = np.sin(target + total) * normal(*target.shape)
        return (y * x).sum() + total

    x = normal(5, 6)
    assert_same(jg.jit(scrambled, "numpy")(x), scrambled(x), 1e-9)
    assert_same(jg.jit(jg.grad(scrambled), "numpy")(x), jg.grad(scrambled)(x), 1e-9)


def test_a_recurrence_runs_on_each_backend(transform):
    assert_matches_numpy(transform, recurrence, normal(9))

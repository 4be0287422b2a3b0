"""Loops and branches once lowered: random nests of them against the same code in Python."""

import numpy as np
import pytest
from oracles import assert_same, normal
from systems import interrupted_after

import jitgrad as jg
from jitgrad.lower.program import Jump


class Python:
    @staticmethod
    def scan(step, carry, xs, reverse):
        ys = [None] * len(xs)
        for i in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[i] = step(carry, xs[i])
        return carry, np.stack(ys)

    @staticmethod
    def cond(condition, yes, no, *operands):
        return (yes if condition else no)(*operands)

    @staticmethod
    def while_loop(test, body, state):
        while test(state):
            state = body(state)
        return state


def random_block(rng, depth):
    """A function of two matrices that returns two more. Its parts also use values from the blocks around them."""
    kind = rng.choice(["scan", "cond", "while", "both"]) if depth else rng.choice(["swap", "mix", "product", "outer"])
    first, second = (random_block(rng, depth - 1) for _ in range(2)) if depth else (None, None)
    flag = bool(rng.integers(2))

    def block(flow, a, b, outer):
        if kind == "scan":

            def step(pair, row):
                pair = first(flow, pair[0] + row, pair[1], a)
                return pair, pair[flag].sum(0)

            (x, y), sums = flow.scan(step, (a, b), np.sin(outer), reverse=flag)
            return second(flow, x, y + sums / 4, b)
        if kind == "cond":
            yes, no = (lambda x, y, part=part: part(flow, x, y, outer * 2) for part in (first, second))
            return flow.cond((a[0, 0] > b[1, 1]) ^ flag, yes, no, a, b)
        if kind == "while":
            trips = (a[0] > 0).sum()
            return flow.while_loop(
                lambda s: s[0] < trips, lambda s: (s[0] + 1, first(flow, *s[1], b)), (trips * 0, (a, b))
            )[1]
        if kind == "both":
            return second(flow, *first(flow, a, b, outer), a)
        leaves = {"swap": lambda: (b, a.T), "mix": lambda: (a - b.mean(0), a), "outer": lambda: (outer, np.cos(a + b))}
        return leaves.get(kind, lambda: (np.tanh(a @ b), b[::-1]))()

    return block


@pytest.mark.parametrize("seed", range(24))
def test_nested_loops_and_branches_do_what_python_does(backend, seed):
    block = random_block(np.random.default_rng(seed), 1 + seed % 3)
    compiled = jg.jit(lambda *args: block(jg, *args), backend)
    for trial in range(2):
        args = normal(3, 3, 3, seed=trial)
        assert_same(compiled(*args), block(Python, *args), tolerance=1e-9)


def test_a_longer_loop_has_the_same_instructions():
    compiled = jg.jit(jg.grad(lambda x, xs: jg.scan(lambda c, y: (np.sin(c) * y, None), x, xs)[0]), "numpy")
    short, long = (compiled.program(1.0, np.ones(length)).instructions for length in (5, 50_000))
    assert [getattr(x, "steps", None) for x in short] == [getattr(x, "steps", None) for x in long]
    assert [x.trips for x in long if isinstance(x, Jump)] == [50_000, 50_000]


def test_an_endless_loop_can_be_interrupted_and_changes_nothing(backend):
    state = jg.Variable(1.0)

    def function(limit):
        state.assign(state + 1)
        return jg.while_loop(lambda x: x < limit, np.cos, np.float64(0))

    compiled = jg.jit(function, backend)
    compiled(0.5)
    with interrupted_after(0.05):
        compiled(2.0)
    assert float(compiled(0.5)) == 1
    assert state.numpy() == 3


def test_no_kernel_both_feeds_a_check_and_reads_a_later_loop_that_can_fail(backend):
    def f(x, i):
        first = x[np.argsort(x.cumsum())[0] + i]
        total, _ = jg.scan(lambda c, j: (c + x[j], None), 0.0, i + np.arange(2))
        return first + total * 2

    assert float(jg.jit(f, backend=backend)(np.arange(1.0, 5), np.int64(1))) == 12


def test_a_check_before_a_loop_that_can_fail_leaves_the_kernels_in_an_order(backend):
    def function(x, i):
        k = np.argsort(x.cumsum())[0] + i
        first = x[k]
        total = jg.scan(lambda total, j: (total + x[j], None), 0.0, i + np.arange(2))[0]
        return first + total * k

    assert float(jg.jit(function, backend)(np.arange(1.0, 5), np.int64(1))) == 7

"""A loop of small instructions is one native function."""

import itertools
from functools import partial

import numba
import numpy as np
import pytest
from loop_programs import arguments, as_scan, as_while, garch
from oracles import assert_same, normal
from scipy.linalg import solve_triangular
from systems import interrupted_after

import jitgrad as jg
from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.regions import regions


def decay(a, steps):
    return as_while(0, steps, lambda _, x: x * a, np.ones_like(a)).sum()


def test_sizes_and_constants_are_not_part_of_the_source():
    def sources(size):
        program = jg.jit(jg.grad(partial(garch, as_scan)), "cpu").program(*arguments(garch, size))
        return list(map(str, regions(program)))

    assert sources(200) == sources(3000) != []


def test_small_arrays_are_unrolled_and_larger_kernels_are_called():
    def step(state, row):
        small, wide = state
        small = small[::-1] * small.sum() / (1 + abs(small).max()) + (np.arange(3, like=small) == wide.argmax())
        return (small / 2, np.sin(wide * row + small[1])), small.astype(np.float32)

    def function(small, wide, rows):
        return jg.scan(step, (small, wide), rows)

    args, compiled = (normal(3), normal(400), normal(6, 400)), jg.jit(function, "cpu")
    assert_same(compiled(*args), jg.jit(function, "numpy")(*args), 1e-6)
    assert regions(compiled.program(*args))[0].called


def test_long_arithmetic_on_small_arrays_is_packed_into_vectors():
    def step(x, row):
        for k in range(1, 7):
            x = np.maximum(x / (k + abs(x)), -0.3) - k * row
        return x, (x * x).sum(1)

    def function(x, rows):
        return jg.scan(step, x, rows)

    args, compiled = (normal(7, 2), normal(5, 7, 2)), jg.jit(function, "cpu")
    assert_same(compiled(*args), jg.jit(function, "numpy")(*args))
    (region,) = regions(compiled.program(*args))
    assert str(region).count(" / ") < 6 * 14 / 2


def mapped(function, *stacks):
    """The results of a function in a loop that calls no kernel."""
    compiled = jg.jit(lambda *stacks: jg.scan(lambda _, rows: (0, function(*rows)), 0, stacks)[1], "cpu")
    (region,) = regions(compiled.program(*stacks))
    assert not region.called
    return compiled(*stacks)


def looped(function, *stacks):
    return tuple(map(np.stack, zip(*map(function, *stacks))))


@pytest.mark.parametrize(("shape", "dtype"), [((4, 4), np.float64), ((2, 3, 3), np.float32), ((1, 1), np.float64)])
def test_small_matrices_are_factorised_and_multiplied_in_place(shape, dtype):
    def function(a, b):
        factor = np.linalg.cholesky(a @ a.mT + np.eye(a.shape[-1], dtype=dtype))
        return np.linalg.solve(a, b), np.linalg.inv(a.mT), np.linalg.det(a), *np.linalg.slogdet(b), factor

    a, b = normal(2, 12, *shape).astype(dtype)
    a[0] = np.eye(shape[-1])[::-1]
    assert_same(mapped(function, a, b), looped(function, a, b), 1e-3 if dtype == np.float32 else 1e-10)


def test_small_triangles_are_solved_every_way():
    def function(a, b):
        ways = itertools.product((False, True), (0, 1), (False, True))
        return tuple(solve_triangular(a, b, trans, lower, unit) for lower, trans, unit in ways)

    a, b = normal(3, 3, 3) + 3 * np.eye(3), normal(3, 3, 2)
    assert_same(mapped(function, a, b), looped(function, a, b))


def test_short_rows_are_sorted_and_summed():
    def function(x):
        return np.sort(x), np.argsort(x, stable=True), np.cumsum(x), np.cumprod(x), x.max()

    x = np.random.default_rng(0).choice([np.nan, -1, 0.5, 2, np.inf], (40, 5))
    assert_same(mapped(function, x), looped(function, x))


@pytest.mark.parametrize(("function", "problem"), [(np.linalg.inv, "singular"), (np.linalg.cholesky, "definite")])
def test_a_bad_matrix_stops_the_loop(function, problem):
    a = np.stack([np.eye(3), np.ones((3, 3)), np.eye(3)])
    with pytest.raises(np.linalg.LinAlgError, match=problem):
        mapped(function, a)


def test_a_run_of_small_instructions_rounds_as_its_kernels_do(monkeypatch):
    def function(a, x):
        for _ in range(2):
            x = np.linalg.solve(a @ a.T, np.concatenate([np.sin(x[1:]), x[:1]])) / np.sqrt(x @ x)
            x = x + np.linalg.cholesky(a.T @ a)[-1]
        return jg.cond(x[0] > 0, lambda: (a @ a)[0] @ x, lambda: x.prod())

    args = normal(3, 3) + 2 * np.eye(3), normal(3)
    compiled = jg.jit(jg.value_and_grad(function, (0, 1)), "cpu")
    found, (region,) = [compiled(args[0], sign * args[1]) for sign in (1, -1)], regions(compiled.program(*args))
    assert len(region.span) == len(compiled.program(*args).instructions)
    monkeypatch.setattr("jitgrad.backends.cpu.regions._SHORTEST_RUN", 10**6)
    compiled = jg.jit(jg.value_and_grad(function, (0, 1)), "cpu")
    np.testing.assert_equal(found, [compiled(args[0], sign * args[1]) for sign in (1, -1)])


def test_a_loop_with_too_much_to_write_out_calls_its_longest_instructions(monkeypatch):
    def function(a, rows):
        return jg.scan(lambda x, row: (a @ x + row[0] * row[1], row.sum()), a, rows)

    monkeypatch.setattr("jitgrad.backends.cpu.regions._MOST_STATEMENTS", 50)
    args, compiled = (normal(6, 6), normal(3, 2)), jg.jit(function, "cpu")
    assert_same(compiled(*args), jg.jit(function, "numpy")(*args))
    assert len(regions(compiled.program(*args))[0].called) == 1


@pytest.mark.parametrize("called", range(1, 5))
def test_a_recurrence_sees_what_a_called_kernel_writes(called, monkeypatch):
    def function(x):
        x = x.copy()
        for i in range(1, len(x)):
            x[i - 1] = np.sin(i)
            x[i] = x[i - 1] + 1
        return x

    monkeypatch.setattr("jitgrad.backends.cpu.regions._called_in", lambda loop: {called})
    x, compiled = normal(200), jg.jit(function, "cpu")
    assert_same(compiled(x), function(x))
    assert regions(compiled.program(x))[0].called


def test_nested_loops_go_on_after_leaving_for_signals():
    def function(x):
        def outer(total, row):
            return as_while(0, blocks.POLL_CYCLES // 10, lambda j, total: total + row * (j & 1), total), total

        return jg.scan(outer, x[0], x)

    x, each = np.arange(1, 9), blocks.POLL_CYCLES // 10 // 2
    assert_same(jg.jit(function, "cpu")(x), (1 + each * x.sum(), 1 + each * (x.cumsum() - x)))


def test_a_loop_that_never_ends_can_be_interrupted():
    compiled = jg.jit(
        lambda x: as_scan(0, 2, lambda _, x: jg.while_loop(lambda x: x > 0, lambda x: x * 1.5, x), x), "cpu"
    )
    assert compiled(-1.0) == -1
    with interrupted_after(0.05):
        compiled(1.0)
    assert compiled(-2.0) == -2


@pytest.mark.parametrize("width", [1, 40])
def test_the_heap_grows_with_the_steps_and_is_used_again(width):
    gradient, a = jg.jit(jg.grad(decay), "cpu"), np.full(width, 1 - 1e-6)
    for steps in (3, 30_000, 0, 500):
        assert_same(gradient(a, np.int64(steps)), steps * a ** (steps - 1), 1e-9)


def test_too_many_steps_are_a_memory_error(monkeypatch):
    gradient, a = jg.jit(jg.grad(decay), "cpu"), np.ones(1)
    assert gradient(a, np.int64(4)) == 4
    monkeypatch.setenv("JITGRAD_FREE_MEMORY", "0")
    with pytest.raises(MemoryError, match="steps of a while loop"):
        gradient(a, np.int64(2**62))
    assert gradient(a, np.int64(5)) == 5


def test_numba_code_can_call_the_gradient_of_a_while_loop():
    gradient = jg.jit(jg.grad(decay), "cpu").to_numba(np.ones(1), np.int64(1))
    assert numba.njit(lambda steps: gradient(np.ones(1), steps))(50_000) == 50_000


def test_a_profile_counts_the_runs_of_each_instruction():
    args = np.ones(1), np.array(7)
    program = jg.jit(decay, "cpu").program(*args)
    found, expected = (jg.backends.load(name).Executable(program).timed(*args)[:, 1] for name in ("cpu", "numpy"))
    assert_same(found, expected)

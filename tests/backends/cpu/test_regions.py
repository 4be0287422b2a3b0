"""A loop of small instructions is one native function."""

from functools import partial

import numba
import numpy as np
import pytest
from loop_programs import arguments, as_scan, as_while, garch
from oracles import assert_same, normal
from systems import interrupted_after

import jitgrad as jg
from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.region_source import RegionSource
from jitgrad.backends.cpu.regions import regions


def decay(a, steps):
    return as_while(0, steps, lambda _, x: x * a, np.ones_like(a)).sum()


def test_sizes_and_constants_are_not_part_of_the_source():
    def sources(size):
        program = jg.jit(jg.grad(partial(garch, as_scan)), "cpu").program(*arguments(garch, size))
        return [str(RegionSource(program, span)) for span in regions(program)]

    assert sources(100) == sources(3000) != []


def test_small_arrays_are_unrolled_and_larger_kernels_are_called():
    def step(state, row):
        small, wide = state
        small = small[::-1] * small.sum() / (1 + abs(small).max()) + (np.arange(3, like=small) == wide.argmax())
        return (small / 2, np.sin(wide * row + small[1])), small.astype(np.float32)

    def function(small, wide, rows):
        return jg.scan(step, (small, wide), rows)

    args, compiled = (normal(3), normal(40), normal(6, 40)), jg.jit(function, "cpu")
    assert_same(compiled(*args), jg.jit(function, "numpy")(*args), 1e-6)
    assert regions(compiled.program(*args))


def test_long_arithmetic_on_small_arrays_is_packed_into_vectors():
    def step(x, row):
        for k in range(1, 7):
            x = np.maximum(x / (k + abs(x)), -0.3) - k * row
        return x, (x * x).sum(1)

    def function(x, rows):
        return jg.scan(step, x, rows)

    args, compiled = (normal(7, 2), normal(5, 7, 2)), jg.jit(function, "cpu")
    assert_same(compiled(*args), jg.jit(function, "numpy")(*args))
    program = compiled.program(*args)
    assert "packed(" in str(RegionSource(program, *regions(program)))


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

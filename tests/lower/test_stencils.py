"""Stencils: no copy for a border or a carry, and the results of NumPy."""

import numpy as np
import pytest
from fuzz.judge import tuned
from oracles import assert_same, assert_slopes, normal

import jitgrad as jg
from jitgrad.lower.program import Fused, Jump

SHAPES = [(531,), (24, 27), (33, 16), (9, 8, 11), (17, 16, 3), (2, 300)]


def random_operator(rng, shape):
    """A function of two arrays of this shape that gives another, from shifted parts of them."""
    kind, axis = rng.integers(8), int(rng.choice([i for i, n in enumerate(shape) if n >= 8]))
    widths = [int(n >= 8 and rng.integers(1 + n // 8 if n < 24 else 3)) for n in shape]
    inner = tuple(slice(w, n - w) for w, n in zip(widths, shape))
    starts = [[int(rng.integers(2 * w + 1)) for w in widths] for _ in range(2)]
    near, far = (tuple(slice(s, s + n - 2 * w) for s, w, n in zip(each, widths, shape)) for each in starts)
    around = [tuple(slice(s, s + n) for s, n in zip(each, shape)) for each in starts]
    mode, shift = rng.choice(["constant", "edge", "wrap", "reflect"]), int(rng.choice([-2, -1, 1, 1, 5]))
    first, second = ((slice(None),) * axis + (i,) for i in rng.choice([0, 1, -1, -2, 4], 2).tolist())
    pairs = [(w, w) for w in widths]

    def operator(a, b):
        if kind == 0:
            return 0.5 * np.pad(a[near] * b[far] - a[far], pairs, constant_values=0.25)
        if kind == 1:
            padded = np.pad(a * b, pairs, str(mode))
            return 0.3 * (padded[around[0]] - padded[around[1]]) + 0.5 * b
        if kind == 2:
            return 0.5 * (np.roll(a, shift, axis) - np.roll(np.sin(b), -shift, axis))
        if kind == 3:
            return 0.5 * (np.roll(np.roll(a, shift, axis), 1, -1) + b)
        new = np.zeros_like(a) if kind == 4 else b.copy()
        if kind == 5:
            new[inner] += 0.2 * np.tanh(a[near] - a[far])
        else:
            new[inner] = 0.4 * (a[near] + a[far] * b[inner])
        if kind == 7:
            new[first] = new[second]
        return new

    return operator


def random_program(seed):
    rng = np.random.default_rng(seed)
    shape, steps, kind = SHAPES[seed % len(SHAPES)], int(rng.choice([1, 2, 3, 7, 8])), rng.integers(6)
    first, second = (random_operator(rng, shape) for _ in range(2))
    reverse, weights = bool(rng.integers(2)), normal(*shape, seed=5)

    def program(u, c, scan=jg.scan):
        def step(state, _):
            u, before, older = state
            new = first(u, c) + 0.3 * older if kind < 2 else second(first(u, before), c)
            following = [(new, u, before), (new, u, u), (new, u, older), (new, second(before, new), u)][kind % 4]
            return following, [u.ravel()[7], u, new, before, new, u.sum()][kind]

        (u, before, _), rows = scan(step, (u, 0.5 * u, c), None, steps, reverse)
        return np.sum(u * weights) + np.sum(before[..., 1:] ** 2) * (kind != 1) + np.sum(np.sin(rows[: steps - 1]))

    return program, [0.5 * normal(*shape, seed=i) for i in range(2)]


def in_python(step, state, _, length, reverse):
    rows = []
    for _ in range(length):
        state, row = step(state, None)
        rows.append(row)
    return state, np.stack(rows[:: -1 if reverse else 1])


def check(seed, backend):
    program, args = random_program(seed)
    value, gradients = jg.jit(jg.value_and_grad(program, (0, 1)), backend=backend)(*args)
    assert_same(value, program(*args, in_python), 1e-10)
    assert_slopes(gradients, lambda *args: program(*args, in_python), *args)


@pytest.mark.parametrize("seed", [*range(24), 56])
def test_random_stencils_as_the_cpu_lowers_them(seed):
    with tuned("numpy", "cpu"):
        check(seed, "numpy")


@pytest.mark.parametrize("seed", [25, 27])
def test_random_stencils_natively(seed):
    check(seed, "cpu")


def padded(u):
    return np.pad(u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1], 1)


def padded_first(u):
    p = np.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


def rolled(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


def assigned(u):
    out = np.zeros_like(u)
    out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    return out


def loops_of(program):
    ends = [(i, x) for i, x in enumerate(program.instructions) if isinstance(x, Jump) and x.distance < 0]
    return [program.instructions[i + x.distance : i] for i, x in ends]


@pytest.mark.parametrize("laplacian", [padded, padded_first, rolled, assigned])
def test_a_step_of_a_wave_is_one_kernel_each_way_and_only_the_field_is_kept(laplacian):
    def misfit(speeds, u):
        before = u
        for _ in range(60):
            u, before = 2 * u - before + 0.1 * speeds**2 * laplacian(u), u
        return np.sum(u**2)

    args = np.ones((32, 32)), normal(32, 32)
    with tuned("numpy", "cpu"):
        gradient = jg.jit(jg.grad(misfit), backend="numpy")
        assert_slopes([gradient(*args)], misfit, *args)
        program = gradient.program(*args)
    forward, backward = loops_of(program)
    assert len(forward) == 1 and len(forward[0].written) == 1 and len(backward) == 1
    assert program.arena_bytes < 80 * args[0].nbytes


def interior(u, k):
    new = u.copy()
    new[1:-1] += 0.1 * k[1:-1] ** 2 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return new


def runge_kutta(u, k):
    def slope(y):
        change = np.empty_like(y)
        change[0] = k[0]
        change[1:] = k[1:] * y[:-1]
        return change

    return u + 0.1 * slope(u + 0.05 * slope(u + 0.05 * slope(u)))


def insulated(u, k):
    def laplacian(p):
        return p[2:] - 2 * p[1:-1] + p[:-2]

    return u + 0.1 * laplacian(np.pad(u, 1, "edge")) - 0.1 * k * u**2


@pytest.mark.parametrize("step", [interior, runge_kutta, insulated])
def test_a_step_sweeps_its_grid_once_each_way(step):
    def total(u, k):
        for _ in range(60):
            u = step(u, k)
        return np.sum(u**2)

    args = 0.1 * normal(600), 0.1 * normal(600, seed=1)
    with tuned("numpy", "cpu"):
        gradient = jg.jit(jg.grad(total, (0, 1)), backend="numpy")
        assert_slopes(gradient(*args), total, *args)
        loops = loops_of(gradient.program(*args))
    assert [sum(x.size > 1 for x in loop) for loop in loops] == [1, 1]


def test_a_costly_value_is_stored_and_not_computed_at_each_shift():
    def smoothed(u):
        return rolled(np.exp(u))

    with tuned("numpy", "cpu"):
        compiled, u = jg.jit(smoothed, backend="numpy"), normal(32, 32)
        assert_same(compiled(u), smoothed(u))
        assert [step.op for x in compiled.program(u).instructions for step in x.steps].count("exp") == 1


def test_masks_that_settle_leave_the_loop_and_still_keep_nan_out():
    def total(c, u):
        before = u
        for _ in range(60):
            new = np.zeros_like(u)
            new[1:-1] = (c * u)[1:-1] - before[1:-1] + 0.1 * (u[2:] + u[:-2])
            u, before = new, u
        return np.sum(u**2)

    c, u = np.ones(600), normal(600)
    c[0] = np.nan
    with tuned("numpy", "cpu"):
        gradient = jg.jit(jg.grad(total, (0, 1)), backend="numpy")
        assert_slopes(gradient(c, u), total, c, u)
        loops = loops_of(gradient.program(c, u))
    assert all(y.dtype != bool for loop in loops for x in loop if isinstance(x, Fused) for y in x.written)


@pytest.mark.parametrize("dtype", [np.float32, np.int16, bool])
def test_borders_in_other_dtypes_and_in_reductions(dtype):
    def function(a):
        return np.roll(a, 1, 1) * np.pad(a[1:, :-1], [(1, 0), (0, 1)]), np.roll(a, -1, 0).max(1)

    a = (4 * normal(19, 37)).astype(np.int16).astype(dtype)
    assert_same(jg.jit(function)(a), function(a))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gradient_of_a_rate_sums_a_stencil(dtype):
    def total(rate, u):
        return np.sum((u + rate * rolled(u)) ** 2)

    u = normal(21, 37)
    found = jg.jit(jg.grad(total), "cpu")(dtype(0.25), u.astype(dtype))
    assert np.isclose(found, np.sum(2 * (u + 0.25 * rolled(u)) * rolled(u)), rtol=100 * np.finfo(dtype).eps)

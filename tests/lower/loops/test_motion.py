"""Work that leaves a scan: the results are those of a Python loop, and a step keeps only what must wait."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.lower.loops import scans
from jitgrad.lower.program import Jump, Matmul

STEPS, BATCH, INPUTS, WIDTH = 5, 8, 4, 6
HALF = WIDTH // 2


def looped(step, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = step(carry, xs[i])
    return carry, np.stack(ys)


def plain(w, h, x, t):
    return np.tanh(x @ w["input"] + h @ w["hidden"] + w["bias"])


def gated(w, h, x, t):
    a, b = np.split(x @ w["input"] + h @ w["hidden"].T + w["bias"], 2, -1)
    return np.concatenate([np.tanh(a) * h[..., HALF:], np.sin(a * b)], -1)


def normalised(w, h, x, t):
    z = plain(w, h, x, t)
    return (z - z.mean(-1, keepdims=True)) * w["bias"]


CELLS = {
    "plain": plain,
    "gated": gated,
    "joined": lambda w, h, x, t: np.tanh(np.concatenate([x, h], -1) @ w["both"]),
    "sliced weights": lambda w, h, x, t: np.maximum(x @ w["both"][:INPUTS] + h @ w["both"][INPUTS:], 0),
    "shared weights": lambda w, h, x, t: h - np.tanh(plain(w, h, x, t) @ w["hidden"]) / 2,
    "counted": lambda w, h, x, t: np.where(t < np.arange(WIDTH, like=h), plain(w, h, x, t) * np.cos(t * 0.5), h),
    "normalised": normalised,
    "mixed rows": lambda w, h, x, t: plain(w, h[::-1] - h.mean(0), x, t),
    "checkpoint": jg.checkpoint(plain),
    "branch": lambda w, h, x, t: jg.cond(t > 2, lambda: plain(w, h, x, t), lambda: h * 2) @ w["hidden"],
    "inner loop": lambda w, h, x, t: jg.scan(lambda h, _: (plain(w, h, x, t), None), h @ w["hidden"], length=2)[0],
}


def arguments(batch=(BATCH,), steps=STEPS):
    shapes = {"input": (INPUTS, WIDTH), "hidden": (WIDTH, WIDTH), "both": (INPUTS + WIDTH, WIDTH), "bias": (WIDTH,)}
    return (
        {name: normal(*shape) / 2 for name, shape in shapes.items()},
        normal(*batch, WIDTH),
        normal(steps, *batch, INPUTS),
    )


def model(cell, scan=jg.scan, reverse=False):
    def loss(w, h, xs):
        def step(carry, x):
            h, t, total = carry
            h = cell(w, h, x, t)
            return (h, t + 2, total + (h * h).sum()), np.sin(h @ w["both"].T)

        (h, t, total), ys = scan(step, (h, np.int64(-1), 1.0), xs, reverse=reverse)
        return (h * t).sum() + total + ys.sum() + sum(x.sum() for x in w.values())

    return loss


def differentiated(loss):
    return jg.value_and_grad(loss, (0, 1, 2))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_has_the_value_and_gradients_of_a_python_loop(backend, name):
    reverse, args = len(name) % 2, arguments()
    expected = differentiated(model(CELLS[name], looped, reverse))(*args)
    assert_same(jg.jit(differentiated(model(CELLS[name], jg.scan, reverse)), backend)(*args), expected, 1e-10)


def second_order(loss):
    return lambda w, h, xs: jg.grad(lambda w: sum((g**2).sum() for g in jg.grad(loss)(w, h, xs).values()))(w)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize(
    "transformed",
    [
        differentiated,
        second_order,
        lambda loss: lambda *args: jg.jvp(loss, args, args),
        lambda loss: lambda w, h, xs: jg.vmap(jg.grad(loss), (None, 0, None))(w, np.stack([h, -h]), xs),
    ],
)
def test_transforms_of_a_compiled_scan_give_what_they_do_eagerly(name, batch, transformed):
    function, args = transformed(model(CELLS[name])), arguments(batch, 3)
    assert_same(jg.jit(function, "numpy")(*args), function(*args), 1e-9)


def last_state(cell):
    def loss(w, h, xs):
        h, _ = jg.scan(lambda h, x: (cell(w, h, x, 0), None), h, xs)
        return h.sum() + sum(x.sum() for x in w.values())

    return jg.jit(jg.grad(loss), "numpy")


def products_by_loop(program):
    ends = [(i, x) for i, x in enumerate(program.instructions) if isinstance(x, Jump) and x.distance < 0]
    return [sum(isinstance(x, Matmul) for x in program.instructions[i + jump.distance : i]) for i, jump in ends]


@pytest.mark.parametrize("name", ["plain", "gated", "joined", "sliced weights", "normalised"])
def test_each_step_of_a_recurrence_and_of_its_gradient_takes_one_product(name):
    assert products_by_loop(last_state(CELLS[name]).program(*arguments())) == [1, 1]


def by_columns(x):
    y = np.zeros((x.shape[1],) * 2)
    for i in range(x.shape[1]):
        y[i] = np.sin(x[:, i] @ x) + np.cos(x.T @ x[:, i] ** 2)
    return np.sum(y * y.T)


def test_products_of_a_matrix_with_its_own_columns_leave_the_loop():
    x, compiled = normal(9, 60), jg.jit(jg.value_and_grad(by_columns), "numpy")
    assert_same(compiled(x), jg.value_and_grad(by_columns)(x), 1e-9)
    program = jg.jit(by_columns).program(x)
    assert not any(products_by_loop(program)) and any(isinstance(y, Matmul) for y in program.instructions)


def bytes_a_step(function):
    short, long = (function.program(*arguments((32,), steps)).arena_bytes for steps in (1000, 2000))
    return (long - short) / 1000


CARRY_BYTES = 32 * WIDTH * 8


def test_a_body_with_no_product_stores_only_its_carry():
    assert bytes_a_step(last_state(lambda w, h, x, t: np.sin(np.exp(h) * w["bias"]))) == CARRY_BYTES


def test_a_checkpointed_body_stores_only_its_carry():
    assert bytes_a_step(last_state(jg.checkpoint(gated))) == CARRY_BYTES


def test_past_the_limit_on_memory_a_loop_stores_only_its_carry(monkeypatch):
    expected = last_state(gated)(*arguments())
    monkeypatch.setattr(scans, "MOST_STACKED", 100)
    assert bytes_a_step(last_state(gated)) == CARRY_BYTES
    assert_same(last_state(gated)(*arguments()), expected, 1e-10)


def embedded(w, h, xs):
    """The body has a check, and gradients that are scattered."""
    return jg.scan(lambda h, i: (np.tanh(h @ w["hidden"] + w["both"][i]),) * 2, h, (xs[..., 0] > 0) * 3)[1]


def dropped(w, h, xs):
    return jg.scan(lambda h, x: (jg.nn.dropout(plain(w, h, x, 0), 0.3),) * 2, h, xs)[1]


def no_carry(w, h, xs):
    return jg.scan(lambda _, x: (None, np.tanh(x @ w["input"]).T[1:].sum(0)), None, xs)[1]


def repeated(w, h, xs):
    """Inputs that are broadcast, and outputs that are fixed, empty or passed through."""
    rows = np.broadcast_to(xs[0], xs.shape), np.broadcast_to(xs[:, :1], xs.shape), xs[..., :0]
    h, ys = jg.scan(lambda h, x: (plain(w, h, x[0] * x[1], 0), (w["bias"], x[1][::-1], x[2], h[0])), h, rows)
    return h + sum(np.sin(y).sum() for y in ys)


def totals(w, h, xs):
    """Of these sums, only the first is left alone by the later steps."""

    def step(carry, x):
        h, free, read, doubled = carry
        new = plain(w, h, x, 0)
        return (new + read[0] / 9, free + h.T @ x - x.sum(0), read + h.T @ new, doubled + doubled + x.T @ h), None

    return sum(np.sin(x).sum() for x in jg.scan(step, (h, w["input"].T, w["hidden"], w["input"]), xs)[0])


@pytest.mark.parametrize("function", [embedded, dropped, no_carry, repeated, totals])
def test_an_unusual_scan_gives_what_it_does_eagerly(backend, function):
    def seeded(run):
        jg.random.seed(0)
        return run(*arguments())

    both = differentiated(
        lambda w, h, xs: np.sin(function(w, h, xs)).sum() + h.sum() * xs.sum() * sum(map(np.sum, w.values()))
    )
    assert_same(seeded(jg.jit(both, backend)), seeded(both), 1e-9)


@pytest.mark.parametrize("residual", [lambda x: x - 1000, lambda x: x + -1000])
def test_a_total_of_small_differences_keeps_its_digits(residual):
    def step(carry, x):
        h, total = carry
        return (np.tanh(h @ h), total + residual(x).sum()), None

    xs = (1000 + normal(1000, 4) / 100).astype(np.float32)
    (_, total), _ = jg.jit(lambda h, xs: jg.scan(step, (h, np.float32(0)), xs), "numpy")(normal(3, 3), xs)
    np.testing.assert_allclose(total, residual(xs.astype(float)).sum(), atol=1e-4)


def test_a_scan_whose_results_are_unused_still_fails_its_checks(backend):
    def function(w, h, places):
        jg.scan(lambda h, i: (h @ w, w[i] @ w), h, places)
        return h

    with pytest.raises(IndexError, match="index 9"):
        np.asarray(jg.jit(function, backend)(normal(3, 3), normal(2, 3), np.array([0, 9])))


def test_a_count_of_very_many_steps_is_not_stored():
    compiled = jg.jit(
        lambda w: jg.scan(lambda c, _: ((c[0] + 1, c[1] @ w * c[0]), None), (0, w), length=10**12)[0], "numpy"
    )
    assert compiled.program(normal(3, 3)).arena_bytes < 10_000


@pytest.mark.parametrize("corner", [1, np.inf])
def test_the_gradient_of_a_product_with_some_columns_leaves_its_loop(corner):
    def loss(left, right):
        table = np.zeros((64, 64))
        for i in range(64):
            table[i:, i] = table[i, i:] = left[:, i] @ right[:, i:]
        return np.sum(table * weights)

    left, right, weights = normal(70, 64), normal(70, 64), normal(64, 64)
    right[3, 1] = corner
    slopes = weights + weights.T - np.diag(np.diag(weights))
    f = jg.jit(jg.grad(loss), "numpy")
    with np.errstate(invalid="ignore"):
        expected = np.stack([right[:, i:] @ slopes[i, i:] for i in range(64)], 1)
        np.testing.assert_allclose(f(left, right), expected, atol=1e-11)
    assert sum(isinstance(x, Matmul) for x in f.program(left, right).instructions) == 1


def test_the_gradient_of_a_sum_of_solves_does_not_solve_again():
    def total(a, b, shifts):
        found = np.zeros_like(b)
        for shift in shifts:
            found += np.linalg.solve(a + shift * np.eye(9), b)
        return found.sum()

    args = normal(9, 9), normal(9, 2), np.linspace(8, 9, 400)
    f = jg.jit(jg.value_and_grad(total, 1), "numpy")
    value, gradient = f(*args)
    np.testing.assert_allclose([value, np.vdot(gradient, args[1])], total(*args))
    assert sum(getattr(x, "name", "") == "lu" for x in f.program(*args).instructions) == 2  # one is the first step's

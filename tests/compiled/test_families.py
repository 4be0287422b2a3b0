"""A size that has had two values needs no further trace, and gives the very bits that a fresh function gives."""

import functools
import math
import threading

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, traces_of

import jitgrad as jg
from jitgrad import nn, optim

TABLE, WEIGHTS = normal(300, 6, seed=1), normal(6, 4, seed=2)
LENGTHS = [20, 26, 37, 90, 23]


def filled(x):
    y = np.zeros(x.shape)
    y[1:] = x[:-1]
    y[0] = len(x)
    return y


def recursion(x):
    total = 0.0
    for i in range(1, 3 * len(x)):
        total = np.tanh(total * 0.9 + x[i % len(x), 0]) + np.sin(total) * x[i // 3, 1] / 3 + np.cos(total) / 7
    return total


PROGRAMS = {
    "statistics": lambda x: x.mean(0) + x.var(0, ddof=1) + np.median(x, 0) + np.cov(x.T)[0],
    "differences": lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + np.sqrt(abs(x[:-1]))),
    "products": lambda x: np.tanh(x @ WEIGHTS).T @ x,
    "square": lambda x: (x @ x.T * np.tril(np.ones((len(x), len(x))))).sum(0),
    "joins": lambda x: np.concatenate([x, x[::-1] * 2, np.roll(x, 1, 0), np.pad(x, ((2, 1), (0, 0)), "reflect")]),
    "reshapes": lambda x: x.reshape(len(x), 2, 3).swapaxes(0, 1).reshape(2, -1).cumsum(1),
    "picks": lambda x: x[np.arange(len(x)), x.argmax(1)] + x[len(x) // 2, 0] + x[-1, 1],
    "plain tables": lambda x: x * TABLE[: len(x)] + np.sin(np.arange(len(x))[:, None] * TABLE[0]),
    "plain numbers": lambda x: x / math.sqrt(len(x)) + np.log(x.size) * x ** min(len(x), 2) + float(len(x)) ** -0.5,
    "grids": lambda x: np.linspace(0, 1, len(x)) * x[: int(len(x) * 1.0), 0],
    "solves": lambda x: np.linalg.solve(x @ x.T + np.eye(len(x)), x[:, 0]),
    "filled": filled,
    "recursion": recursion,
}
TRANSFORMED = {
    "scan": lambda x: jg.scan(lambda total, row: (np.tanh(total + row), total), np.zeros(6), x)[1],
    "vmap": jg.vmap(lambda row: np.sum(np.sin(row @ WEIGHTS))),
    "attention": lambda x: nn.attention(x, x, x, causal=True),
    "images": lambda x: nn.max_pool2d(nn.conv2d(x[None, None], TABLE[None, None, :3, :3], padding=1), (1, 2)),
    "resizing": lambda x: nn.interpolate(nn.avg_pool2d(x[None, None], 3, 1, 1), scale_factor=2, mode="bilinear"),
}


def with_gradient(function):
    def both(x):
        y, pull = jg.vjp(function, x)
        return y, pull(y)

    return both


def assert_identical(found, expected):
    assert [(type(x), np.shape(x)) for x in found] == [(type(x), np.shape(x)) for x in expected]
    assert all(map(np.array_equal, found, expected))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("name", PROGRAMS | TRANSFORMED)
def test_later_sizes_need_no_trace_and_give_what_a_fresh_function_gives(backend, name):
    function = with_gradient((PROGRAMS | TRANSFORMED)[name])
    compiled = jg.jit(function, backend)
    traces = traces_of(compiled)
    found = [compiled(normal(length, 6)) for length in LENGTHS]
    assert len(traces) == 2
    assert len(next(reversed(compiled._traces.values()))[0].programs) <= 3 or name in ("square", "solves")
    assert_identical(found[-1], jg.jit(function, backend)(x := normal(LENGTHS[-1], 6)))
    assert_same(found[-1][0], PROGRAMS[name](x) if name in PROGRAMS else function(x)[0], 1e-9)


def test_axes_of_length_zero_and_one_keep_their_meaning(backend):
    def function(x, y):
        return np.squeeze(x + y), x[1:].sum()

    compiled = jg.jit(function, backend)
    for lengths in [(5, 5), (7, 7), (1, 1), (0, 0), (1, 4), (6, 1), (1, 0), (2, 2), (9, 9)]:
        assert_same(compiled(*(args := list(map(normal, lengths)))), function(*args))
    with raises_here(ValueError, "broadcast"):
        compiled(normal(4), normal(6))


def test_an_int_that_counts_or_indexes_selects_no_trace(backend):
    def function(x, step):
        return x * 0.99**step + TABLE[step] * np.cos(TABLE[1] * step), step + 1, step % 10 == 0

    traces, x = traces_of(compiled := jg.jit(function, backend)), normal(6)
    for step in range(100):
        assert_same(found := compiled(x, step), function(x, step))
        assert type(found[1]) is int
    assert len(traces) <= 4
    with pytest.raises(IndexError, match="300"):
        compiled(x, 300)


@functools.cache
def remembered(n):
    return n * n


@pytest.mark.parametrize(
    "needing",
    [
        lambda n: len([0] * n),
        lambda n: {5: 1.0}.get(n, 2.0),
        lambda n: len(f"{n * 2}"),
        lambda n: math.factorial(n),
        lambda n: [1, 2, 3, 4, 5, 6, 7, 8, 9][n],
        lambda n: 1 if type(n) is int and isinstance(n, int) and n in (5, 6) else 2,
        lambda n: sum(range(n)),
        lambda n: remembered(n),
        lambda n: np.array([n, 2]).sum(),
    ],
)
def test_code_that_needs_a_size_in_python_is_right(needing):
    compiled = jg.jit(lambda x: x * needing(len(x)), "numpy")
    for length in (3, 4, 5, 6, 4, 7):
        assert_same(compiled(x := normal(length)), x * needing(length))


def test_an_expression_that_fails_for_one_size_raises_there_though_it_is_unused():
    def function(x):
        _ = 1 / (len(x) - 5)
        return x

    compiled = jg.jit(function, "numpy")
    compiled(normal(3)), compiled(normal(4))
    with pytest.raises(ZeroDivisionError):
        compiled(normal(5))


def test_sizes_that_are_stored_or_printed_are_those_of_each_call(backend, capsys):
    log = {"seen": 0, "shapes": []}

    def function(x):
        log["seen"] += len(x)
        log["shapes"].append(x.shape)
        print(len(x), len(x) / 2)
        return x + 1

    compiled = jg.jit(function, backend)
    traces = traces_of(compiled)
    for length in (3, 4, 9, 6):
        compiled(normal(length))
    assert log == {"seen": 22, "shapes": [(3,), (4,), (9,), (6,)]} and type(log["shapes"][-1][0]) is int
    assert capsys.readouterr().out.splitlines() == ["3 1.5", "4 2.0", "9 4.5", "6 3.0"]
    assert len(traces) == 2


def test_an_index_is_checked_against_the_size_of_its_own_call_before_any_write(backend):
    total = jg.Variable(0.0)
    compiled = jg.jit(lambda x, i: total.assign(total + x[i].sum()), backend)
    for length in (9, 8, 7):
        compiled(np.ones(length), np.array([6]))
    with pytest.raises(IndexError, match="index 6 is out of bounds for axis 0 with size 5"):
        compiled(np.ones(5), np.array([6]))
    assert total.numpy() == 3


def test_a_cache_is_written_at_a_position_and_read_up_to_it(backend):
    cache, rows = jg.Variable(np.zeros((64, 6))), normal(40, 6)

    def step(row, position):
        cache[position] = row
        return (cache[: position + 1] * row).sum(0)

    traces = traces_of(compiled := jg.jit(step, backend))
    for position, row in enumerate(rows):
        assert_same(compiled(row, position), (rows[: position + 1] * row).sum(0))
    assert len(traces) <= 3


def test_training_does_not_depend_on_the_sizes_that_came_earlier(backend):
    def trained(lengths, fresh_at):
        jg.random.seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))
        optimizer = optim.Adam(model.parameters())
        for i, length in enumerate(lengths):
            if i in fresh_at:
                step = optimizer.minimize(lambda x, y: nn.cross_entropy(model(x), y), backend=backend)
            step(normal(length, 6, dtype=np.float32), np.arange(length) % 3)
        return [x.numpy() for x in model.parameters()]

    lengths = [32, 17, 300, 45, 21]
    assert_identical(trained(lengths, {0}), trained(lengths, {0, 2, 4}))


def test_threads_may_call_with_different_sizes_at_once():
    compiled, wrong = jg.jit(lambda x: x[::-1] + 1), []

    def work(first):
        arrays = (np.arange(float(first + i % 50)) for i in range(1000))
        wrong.extend(x for x in arrays if not np.array_equal(compiled(x), x[::-1] + 1))

    threads = [threading.Thread(target=work, args=(first,)) for first in (2, 500, 60_000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong

"""Python's loops, which are rolled into native ones."""

import collections
import functools
import itertools

import numpy as np
import pytest
from follow.checks import POINTS, assert_as_in_python, collector, name_of
from oracles import traces_of

import jitgrad as jg

DATA = np.random.default_rng(0).normal(size=3000)
STEPS = 100

ROLLED, rolled = collector()
SHARING, sharing = collector()


@rolled
def garch(x, n):
    returns, variance, total = DATA[:n], np.zeros(n), 0
    variance[0] = 1.0
    for t in range(1, n):
        variance[t] = x[0] ** 2 + 0.1 * x[1] ** 2 * returns[t - 1] ** 2 + 0.3 * x[2] ** 2 * variance[t - 1]
        total += np.log(variance[t]) + returns[t] ** 2 / variance[t]
    return total


@rolled
def over_an_array(x, n):
    y = x
    for row in DATA[: 3 * n].reshape(n, 3):
        y = np.tanh(0.5 * y + row * x)
    return y.sum()


@rolled
def enumerated_and_zipped(x, n):
    total = 0.0
    for i, (a, b) in enumerate(zip(DATA[:n], reversed(DATA[:n] * x[0])), 1):
        total += np.sin(a * x[i % 3] + b) / i
    return total


@rolled
def with_branches_and_continue(x, n):
    total, count = 0.0, 0
    for value in DATA[:n]:
        if value < x[0]:
            continue
        count += 1
        total += np.sqrt(value - x[0]) if value < 1 else x[1] * x[2]
    return total / count


@rolled
def with_break_and_else(x, n):
    y = 0.0
    for i in range(n):  # noqa: B007
        y += 0.1 * x[0] + 0.01 * np.sin(y)
        if y > 1:
            break
    else:
        y = y * x[1]
    return y + i * x[2] * (y > 1)


@rolled
def with_a_return(x, n):
    y = x[1]
    for i in range(n):
        y = 0.9 * y + x[0]
        if y > 3:
            return y * i
    return y


@rolled
def newton(x, n):
    y, steps = 1.0, 0
    while abs(y * y - x @ x) > 1e-13 and steps < n:
        y -= (y * y - x @ x) / (2 * y)
        steps += 1
    return y


@rolled
def counting_with_while(x, n):
    y, i = 0.0, 0
    while i < n:
        y = np.sin(y + x[i % 3]) * 0.5 + 0.1 * y
        i += 1
    return y


@rolled
def nested(x, n):
    sums = np.zeros((n, 2))
    for i in range(n):
        for j in range(3):
            if i == j:
                continue
            sums[i, j % 2] += np.exp(-((x[0] * DATA[i] - x[1] * DATA[j]) ** 2))
    return np.sqrt(sums).mean()


@rolled
def appending(x, n):
    states = [x, 0.5 * x]
    for t in range(n):
        states.append(0.5 * states[-1] - 0.2 * np.sin(states[-2]) + DATA[t] * x)
    return (np.array(states) ** 2).sum()


@rolled
def a_comprehension(x, n):
    return sum(np.sin(x[0] * y) for y in DATA[:n]) + np.mean([np.cos(x[1] * i / n) for i in range(n)])


@rolled
def swapping_buffers(x, n):
    u, v = np.zeros(8), np.zeros(8)
    u[2:5] = x
    for _ in range(n):
        v[1:-1] = u[1:-1] + 0.02 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u, v = v, u
    u[0] = 1
    return u @ u + v.sum()


@rolled
def writing_to_what_a_branch_has_chosen(x, n):
    y = np.ones(3)
    for i in range(n):
        if DATA[i] > x[0] + 1:
            y = np.cos(x)
        y += 0.01 * x
    return y @ y


@sharing
def a_name_that_becomes_an_outer_array(x):
    kept, y = x * 2, x * 3
    for i in range(STEPS):
        y += 0.01 * np.sin(x)
        if i == 50:
            y = kept
    return kept @ x


@sharing
def a_write_after_the_loop(x):
    kept, y, total = x * 2, x * 3, 0.0
    for i in range(STEPS):
        total += np.sin(y).sum() / STEPS
        if i == 50:
            y = kept
    y[0] = 0
    return kept @ x + total


@sharing
def a_list_with_two_names(x):
    outer, total = [x[0]], 0.0
    y = [x[1]]
    for i in range(STEPS):
        outer[0] = np.sin(outer[0] + x[2]) / 2
        total += y[0] / STEPS
        y = outer if i else [x[2]]
    return total


@sharing
def appending_one_array_many_times(x):
    y, kept = x * 1, []
    for _ in range(STEPS):
        y += 0.01 * np.sin(y)
        kept.append(y)
    return kept[3].sum() + kept[60].sum()


@sharing
def keeping_a_view(x):
    table, total = np.zeros((STEPS, 3)), 0.0
    last = table[0]
    for i in range(1, STEPS):
        table[i - 1] += x
        total += np.sin(last).sum() / STEPS
        last = table[i]
    return total


@sharing
def appending_one_array_to_two_lists(x):
    y, before, after = x * 1, [], []
    for _ in range(STEPS):
        before.append(y)
        y = np.sin(y) + 0.1 * x
        after.append(y)
    after[40][0] = 0
    return before[41].sum()


@sharing
def appending_a_list_that_changes(x):
    row, rows = [x[0]], []
    for _ in range(STEPS):
        row[0] = np.sin(row[0]) + 0.01 * x[1]
        rows.append(row)
    return rows[5][0]


class Tally:
    count = 0

    def __enter__(self):
        self.count += 1

    def __exit__(self, *failure):
        self.count += 2


@sharing
def changing_objects_by_other_means(x):
    tally, queue, text = Tally(), collections.deque(), bytearray()
    for _ in range(STEPS):
        with tally:
            x = np.sin(x) + 0.1 * x
    for _ in range(STEPS):
        x = np.sin(x) + 0.1 * x
        queue += [1]
    for _ in range(STEPS):
        x = np.sin(x) + 0.1 * x
        text.append(1)
    return x[0] * (tally.count + len(queue) + len(text))


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("f", ROLLED, ids=name_of)
def test_a_rolled_loop_gives_what_python_does(f, backend):
    assert_as_in_python(functools.partial(f, n=STEPS), backend, POINTS[:2])


@pytest.mark.parametrize("f", ROLLED, ids=name_of)
def test_a_program_does_not_grow_with_the_number_of_steps(f):
    compiled = jg.jit(jg.value_and_grad(f), backend="numpy")
    short, long = (len(str(compiled.program(POINTS[0], n)).splitlines()) for n in (300, 600))
    assert long <= short + 5


@pytest.mark.parametrize("f", SHARING, ids=name_of)
def test_arrays_and_lists_stay_shared(f):
    assert_as_in_python(f, points=POINTS[:1], is_one_program=False)


def _counting_in_a_library(x):
    counts = collections.Counter()
    for _ in range(200):
        x = np.sin(x) + 0.1
        counts.update("a")
    return x.sum() * counts["a"]


def _writing_to_the_factors_of_a_product(x):
    y, total = np.tile(x, 5), 0.0
    for a, b in itertools.product(y, y):
        total += a * b
        y[3] += 0.01
    return total


def _telling_the_ints_of_a_list(x):
    total = x[0]
    for number in [1, 2.5] * 100:
        total = 0.99 * total + (x[1] if isinstance(number, int) else x[2])
    return total


@pytest.mark.parametrize(
    "f", [_counting_in_a_library, _writing_to_the_factors_of_a_product, _telling_the_ints_of_a_list]
)
def test_a_long_loop_keeps_pythons_meaning(f):
    assert_as_in_python(f, points=POINTS[:1], is_one_program=False)


def test_the_number_of_steps_may_be_traced():
    def f(x):
        y = x[0]
        for i in range(int(3 * abs(x[1]) + 0.5), 5):
            y = np.sin(y) * i
        return y

    assert_as_in_python(f)


def test_a_variable_of_the_body_outlives_a_while_loop():
    def f(x):
        y = x @ x + 1
        while y > 0.1:
            half = y / 2
            y = np.tanh(half)
        return half

    compiled = jg.jit(f, backend="numpy")
    assert [compiled(x) for x in POINTS] == pytest.approx(list(map(f, POINTS)))
    assert len({id(compiled.program(x)) for x in POINTS}) == 1


def test_a_body_that_needs_its_position_in_python_is_unrolled():
    def f(x):
        terms = {f"term {i}": np.sin(x[0] * i) for i in range(STEPS)}
        total = 0.0
        for i in range(STEPS):
            total += terms[f"term {i}"] * np.cos(x[1] * DATA[: i % 3 + 1].sum())
        return total

    assert_as_in_python(f, points=POINTS[:2])


@pytest.mark.parametrize("transformed", [jg.grad, jg.jacobian, lambda f: jg.jit(jg.grad(f)), jg.checkpoint])
def test_a_transformed_function_may_be_called_in_a_loop_that_data_ends(transformed):
    def cost(x):
        return np.sum(x * x)

    def descend(x):
        while x.max() > 0.01:
            x = x * 0.9 - 0.01 * slope(x)
        return x

    slope, compiled = transformed(cost), jg.jit(descend, "numpy")
    traces = traces_of(compiled)
    for start in 1.0, 2.0, 0.5:
        np.testing.assert_allclose(compiled(np.full(2, start)), descend(np.full(2, start)))
    assert len(traces) == 1

"""Loops of independent steps become array code, and every other loop keeps its meaning."""

import linecache
import math
import random
from unittest import mock

import numpy as np
import pytest
from oracles import assert_same, assert_slopes, normal

import jitgrad as jg
from jitgrad.follow import loops
from jitgrad.follow.independent import steps
from jitgrad.lower.program import Jump

N = 7
ORDER = np.array([3, 0, 3, 6, 1, 2, 2])


def loop_count(function, *args):
    program = jg.jit(function, backend="numpy").program(*args)
    return sum(isinstance(x, Jump) and x.distance < 0 for x in program.instructions)


class Writer:
    """Random nests over small arrays. Few have independent steps, and many come close."""

    def __init__(self, seed):
        self.choose = random.Random(seed).choice
        self.lines = []

    def index(self, names):
        i, j = self.choose(names), self.choose(names)
        unusual = [
            f"{i} - 1",
            f"({i} + 1) % {N}",
            f"{N - 1} - {i}",
            "0",
            f"ORDER[{i}]",
            f"({i} + {j}) // 2",
            f"{i} + 1",
        ]
        return self.choose([i, i, names[-1], names[-1], self.choose(unusual)])

    def element(self, names, arrays):
        array = self.choose(arrays)
        if array.islower():
            return f"{array}[{self.index(names)}]"
        usual = f"{names[0]}, {names[-1]}"
        return f"{array}[{self.choose([usual, usual, f'{self.index(names)}, {self.index(names)}'])}]"

    def value(self, names):
        a, b = self.element(names, "xX"), self.element(names, self.choose(["xX", "xX", "vA"]))
        rows = f"np.sum({self.choose('XXA')}[{self.index(names)}, 1:3])"
        return self.choose(
            [a, f"{a} * {b}", f"np.sin({a}) - {b}", f"{b} * {self.choose(['t', 't', 's', '0.5'])}", rows]
        )

    def block(self, names, depth):
        for _ in range(self.choose([1, 1, 2, 3])):
            kind, pad = self.choose("==++stifff" if depth < 4 else "=+st"), "    " * depth
            if kind == "f" and len(names) < 3:
                name, outer = "ijk"[len(names)], names[-1]
                bounds = [f"{N}", f"1, {N - 1}", f"{outer}", f"{outer} + 1, {N}", f"{N - 1}, {outer}, -1", f"0, {N}, 2"]
                self.lines.append(f"{pad}for {name} in range({self.choose(bounds)}):")
                self.block([*names, name], depth + 1)
            elif kind == "i":
                test = self.choose([f"{self.element(names, 'xX')} > 0", f"{names[0]} != {self.index(names)}"])
                for head in [f"if {test}:", "else:"][: self.choose([1, 2])]:
                    self.lines.append(pad + head)
                    self.block(names, depth + 1)
            else:
                place = self.choose([self.element(names, "vA")] * 5 + [f"A[{self.index(names)}, 2:5]"])
                target = {"=": f"{place} =", "s": "s +=", "t": "t ="}.get(kind, f"{place} {self.choose('+-')}=")
                self.lines.append(f"{pad}{target} {self.value(names)}")


def random_nest(seed):
    writer = Writer(seed)
    writer.block(["i"], 2)
    head = ["def nest(x, X):", "    v, A, s, t = np.cos(x), np.cos(X), 0.0, 0.5"]
    loop = f"    for i in range({writer.choose([N, N - 1, N - 1, f'{N - 2}, 0, -1'])}):"
    tail = "    return s + np.sin(t) + np.sum(np.sin(v + x)) + np.sum(np.sin(A + X))"
    source, name, space = "\n".join([*head, loop, *writer.lines, tail, ""]), f"<nest {seed}>", dict(globals())
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), space)
    return space["nest"], source


def check_nest(seed):
    (nest, source), args = random_nest(seed), (normal(N, seed=seed), normal(N, N, seed=seed))
    compiled = jg.jit(jg.value_and_grad(nest, (0, 1)), backend="numpy")
    with (
        mock.patch.multiple(loops, FEWEST_STEPS=2, FEWEST_OPERATIONS=0),
        mock.patch.object(steps, "_FEWEST_MASKED", 2),
    ):
        try:
            expected = nest(*args)
        except IndexError:
            with pytest.raises(IndexError):
                compiled(*args)
            return
        value, gradients = compiled(*args)
    assert_same(value, expected, 1e-10, source)
    assert_slopes(gradients, nest, *args)


@pytest.mark.parametrize("seed", range(25))
def test_random_nests_keep_their_meaning(seed):
    check_nest(seed)


def stencil(u):
    new = np.zeros_like(u)
    for i in range(1, len(u) - 1):
        for j in range(1, len(u) - 1):
            new[i, j] = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] * u[i, j - 1]
    return np.sum(new**2)


def periodic(u):
    n, total = len(u), 0.0
    for i in range(n):
        for j in range(n):
            total += u[i, j] * (u[(i + 1) % n, j] + u[i, j - 1])
    return total


def pairs(x):
    energy, forces = 0.0, np.zeros((len(x), 3))
    for i in range(len(x)):
        for j in range(i + 1, len(x)):
            d = x[i, :3] - x[j, :3]
            r = math.sqrt(d[0] ** 2 + d[1] ** 2 + d[2] ** 2)
            if r < 2:
                energy += 1 / r
                forces[i] += d / r
                forces[j] -= d / r
    return energy + np.sum(forces**2)


def all_but_itself(x):
    potential = np.zeros(len(x))
    for i in range(len(x)):
        for j in range(len(x)):
            if i != j:
                potential[i] += 1 / math.sqrt((x[i, 0] - x[j, 0]) ** 2 + 0.1 * abs(i - j))
    return np.sum(potential**2)


def product(a):
    c = np.empty_like(a)
    for j in range(len(a)):
        for i in range(len(a)):
            c[i, j] = 0.0
            for k in range(len(a)):
                c[i, j] += np.tanh(a[i, k] * a[k, j])
    return np.sum(c**2)


def flat(a):
    n, a, out = len(a), a.ravel(), np.zeros(a.size)
    for i in range(n):
        for j in range(n):
            if a[i * n + j] > 0:
                out[j * n + i] = np.log1p(a[i * n + j])
            else:
                out[j * n + i] = -a[i * n + j]
    return np.sum(out * a)


def histogram(a):
    totals, count = np.zeros(8), 0
    for row in a:
        for x in row:
            totals[int(abs(x) * 2) % 8] += x
            if x > 1:
                count += 1
    return np.sum(totals**2) * count


def listed(a):
    return np.sum(np.array([np.sum(np.sin(row) * row[::-1] + row[0] * row[1] - row[2] / 3) for row in a]) ** 2)


def upwind(a):
    u, flux = a.ravel().copy(), np.zeros(a.size)
    for i in range(len(u) - 1, 0, -1):
        flux[i - 1] = u[i - 1] ** 2
        u[i] -= 0.1 * (flux[i] - flux[i - 1]) * u[i]
    return np.sum(np.sin(u))


INDEPENDENT = [stencil, periodic, pairs, all_but_itself, product, flat, histogram, listed, upwind]


@pytest.mark.parametrize("function", INDEPENDENT)
def test_independent_steps_leave_no_loop(function):
    a = normal(90, 90)[: 48 if function in (product, pairs) else None, : 48 if function is product else None].copy()
    gradient = jg.value_and_grad(function)
    value, found = jg.jit(gradient, backend="numpy")(a)
    assert_same(value, function(a), 1e-10)
    assert_slopes([found], function, a)
    assert loop_count(gradient, a) == 0


def test_recurrences_run_side_by_side():
    def decays(rates):
        out = np.zeros(len(rates))
        for i in range(len(rates)):
            y = 1.0
            for _ in range(200):
                y = y - 0.01 * np.sin(rates[i] * y)
            out[i] = y
        return np.sum(out**2)

    rates = normal(40)
    assert_slopes([jg.jit(jg.grad(decays), backend="numpy")(rates)], decays, rates)
    assert loop_count(decays, rates) == 2  # for the first item, and for all the others


def test_a_side_that_is_not_taken_fails_no_check_and_puts_no_nan_into_a_gradient(backend):
    def total(x):
        s = 0.0
        for i in range(len(x)):
            if x[i] > 0:
                s += math.sqrt(x[i]) * x[i + 1]
        return s

    x = normal(300)
    x[-1], x[5] = -1, 0
    assert loop_count(total, x) == 0
    expected = np.where(x > 0, 0.5 * np.roll(x, -1), 0) / np.sqrt(np.abs(x) + (x == 0)) + np.roll(x.clip(0) ** 0.5, 1)
    assert_same(jg.jit(jg.grad(total), backend=backend)(x), expected, 1e-12)


def test_a_total_that_gains_and_loses_at_each_step_keeps_its_digits():
    def balance(income, spending):
        total, parts = np.float32(0), np.zeros(2, np.float32)
        for i in range(len(income)):
            total = total + income[i] - spending[i]
            parts[1] += income[i]
            parts[1] -= spending[i]
        return total, parts

    income, spending = (1000 + normal(2, 20_000)).astype(np.float32)
    assert loop_count(balance, income, spending) == 0
    total, parts = jg.jit(balance, backend="numpy")(income, spending)
    np.testing.assert_allclose([total, parts[1]], np.sum(income - spending, dtype=float), atol=1e-2)


def read_back(x):
    a, total = np.cos(x), 0.0
    for i in range(len(x)):
        columns = 1 * (x[i] > 0)
        a[i, columns] = x[i]
        total += np.sum(a[i, columns] ** 2)
    return total


def written_by_some(x):
    a = np.cos(x)
    for i in range(len(x)):
        if x[i, 1] > 0:
            a[i, 1 * (x[i] > 0)] = x[i]
    return np.sum(np.sin(a))


@pytest.mark.parametrize("function", [read_back, written_by_some])
def test_an_index_may_repeat_within_a_step(function):
    x = normal(100, 3)
    assert_slopes([jg.jit(jg.grad(function), backend="numpy")(x)], function, x)


def test_a_gap_in_a_skipped_row_does_not_get_through_its_windows():
    def total(w, rows):
        s = 0.0
        for row in rows:
            if np.isfinite(row).all():
                s += np.sum(np.lib.stride_tricks.sliding_window_view(row * w, 2) ** 2)
        return s

    w, rows = normal(4), normal(100, 4)
    rows[50, 1] = np.nan
    assert_slopes([jg.jit(jg.grad(total), backend="numpy")(w, rows)], lambda w: total(w, rows), w)


def test_the_first_step_that_fails_is_the_one_that_raises():
    def total(x, first, second):
        s = 0.0
        for i in range(len(first)):
            s += x[first[i]] * x[second[i]]
        return s

    x, first, second = normal(10), np.zeros(300, int), np.zeros(300, int)
    compiled = jg.jit(total, backend="numpy")
    assert loop_count(total, x, first, second) == 0
    first[200], second[[100, 150]] = 50, [20, 30]
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        compiled(x, first, second)


def test_steps_that_together_would_take_too_much_memory_stay_a_loop(monkeypatch):
    monkeypatch.setattr(steps, "MOST_ELEMENTS", 1000)
    x = normal(100, 3)
    assert loop_count(all_but_itself, x) == 1
    assert_same(jg.jit(all_but_itself, backend="numpy")(x), all_but_itself(x), 1e-10)


@pytest.mark.parametrize("spelling", ["elements", "rows", "mixed"])
def test_what_is_added_and_taken_away_never_piles_up(spelling):
    def flows(amounts, sources, targets):
        stock = np.zeros((3, 2), np.float32)
        for i in range(len(amounts)):
            stock[targets[i], 0 if spelling == "elements" else ...] += amounts[i]
            stock[sources[i], ... if spelling == "rows" else 0] -= amounts[i] - np.float32(0.25)
        return stock

    places = np.arange(20_000) % 2
    args = np.full(20_000, 4097, np.float32), places, places[::-1].copy()
    np.testing.assert_array_equal(jg.jit(flows, "numpy")(*args), flows(*args))
    assert loop_count(flows, *args) == 0


@pytest.mark.parametrize("total_first", [False, True])
def test_scattered_terms_keep_their_digits_beside_a_total_that_cancels_them(total_first):
    def surplus(weights, labels):
        found = np.zeros(2, weights.dtype)
        for i in range(len(weights)):
            if total_first:
                found -= weights[i] / 2
            found[labels[i]] += weights[i]
            if not total_first:
                found -= weights[i] / 2
        return found

    weights, labels = np.full(100_000, 1.1, np.float32), np.arange(100_000) % 2
    np.testing.assert_allclose(jg.jit(surplus)(weights, labels), 0, atol=0.02)
    assert loop_count(surplus, weights, labels) == 0

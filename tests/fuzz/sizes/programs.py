"""Random programs that are called at many sizes, 0 and 1 among them, and judged against NumPy at each."""

import random
import warnings

import numpy as np
from fuzz.scripts import execute
from oracles import assert_same, normal

import jitgrad as jg

LONGEST = 300
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 70, 129, LONGEST]
# Each makes `y` from `a` and `b`, all of shape (n, m), and the int `k`. Those that choose by data read the argument
# `x`, or sort it, so that a rounding error cannot change the choice.
STEPS = [
    "y = {a} * {b} + np.sin({a}) / (n + 1) - k * 0.01",
    "y = {a} - {b}.sum({axis}, keepdims=True) / max({b}.shape[{axis}], 1)",
    "y = {a} * np.exp({b} - x.max({axis}, keepdims=True))",
    "y = {a} + {b}.cumsum({axis}) / (1 + n + m)",
    "y = {a} @ ({b}.T @ {a}) / (1 + n * m)",
    "y = ({a} @ {b}.T) @ {b} / (1 + n * m)",
    "y = {a} @ TABLE[:m, :m] / (1 + m) + TABLE[:n, :m]",
    "y = np.outer({a} @ {b}.sum(0), {b}.sum(1) @ {a}) / (1 + n * m) ** 2",
    "y = np.roll({a}, k, {axis}) + {b}[::-1]",
    "y = np.concatenate([{a}[k:], {b}[:k]])",
    "y = np.concatenate([{a}[:, ::2], {b}[:, 1::2]], 1)",
    "y = np.diff(np.pad({a}, 1), 2, 0)[:, 1:-1] + {b}",
    "y = np.pad({a}, ((1, 1), (0, 0)), 'edge')[2:] - {b}",
    "y = {a}.T.reshape(n, m) + {b}.ravel()[::-1].reshape(m, n).T",
    "y = np.tile({a}, (2, 1))[::2] + np.repeat({b}, 2, 1)[:, :m]",
    "y = {a} + {b}[k] * {b}[-1, m // 2]",
    "y = {a}[np.arange(n) * 7 % max(n, 1)] * np.linspace(0, 1, m)",
    "y = np.take_along_axis({a}, np.argsort(x, {axis}), {axis}) + np.sort(x, {axis})",
    "y = np.tril({a}, k) + np.eye(n, m) * {b}",
    "y = {a}.copy()\ny[1:-1, 1:] += {b}[2:, :-1] * {b}[:-2, 1:]",
    "y = np.zeros((n, m))\ny[: n // 2] = {a}[n - n // 2 :]\ny[k:, ::3] -= {b}[k:, ::3]",
    "y = {a}.copy()\nnp.add.at(y, np.arange(n) // 3, {b})",
    "y = {a}.copy()\nfor i in range(1, n):\n    y[i] += 0.5 * y[i - 1] * np.cos({b}[i])",
    "y = {a}.copy()\nfor j in range(m):\n    y[:, j] += {b}[:, :j].sum(1) / (j + 1)",
    "y = {a} * 2 if n > m else {b} - k % 3",
    "y = {a}.copy()\ny[x > 0] = np.sin({b}[x > 0]) / (1 + len(x[x > 0]))",
    "y = {a} + {b}[x.sum(1) > 0].sum(0) / (1 + n)",
    "y = {a} * np.sum({b}[np.nonzero(x < -1)] ** 2) / (1 + n * m)",
    "y = np.linalg.solve({a}.T @ {a} + (1 + n) * np.eye(m), {b}.T).T * (1 + n)",
    "y = jg.scan(lambda c, row: (c * 0.5 + row, c * row), {a}.sum(0) / (1 + n), {b})[1]",
    "y = jg.vmap(lambda p, q: p * (p @ q) / (1 + m))({a}, {b})",
]


def source_of(seed):
    draw, names, lines = random.Random(seed), ["x"], ["n, m = x.shape"]
    for i in range(draw.randint(1, 4)):
        step = draw.choice(STEPS).format(a=names[-1], b=draw.choice(names), axis=draw.randrange(2))
        lines += [*step.split("\n"), f"v{i} = np.tanh(y)"]
        names.append(f"v{i}")
    return "\n    ".join(["def main(x, k):", *lines, f"return {names[-1]}"])


def calls_of(seed, longest):
    """Sizes and ints. Some stay fixed throughout, and each size is 0 once and 1 once."""
    draw, lengths = random.Random(seed), [x for x in LENGTHS if x <= longest]
    choices = [lengths, lengths[:-3], range(-2, 6)]
    if (fixed := draw.randrange(5)) < 3:
        choices[fixed] = [draw.choice(choices[fixed][2:])]
    calls = [[draw.choice(x) for x in choices] for _ in range(8)]
    for axis in {0, 1} - {fixed}:
        for size, call in enumerate(draw.sample(calls, 2)):
            call[axis] = size
    return calls


def assert_right(seed, backend, longest=LONGEST):
    """A call raises where NumPy does. Otherwise it has NumPy's value and slope, and the bits of a fresh function."""
    space = {"np": np, "jg": jg, "TABLE": normal(LONGEST, LONGEST)}
    main = execute(source := source_of(seed), space)["main"]

    def both(x, k):
        y, pull = jg.vjp(lambda x: main(x, k), x)
        return y, *pull(np.cos(x))

    compiled, last = jg.jit(both, backend), None
    for n, m, k in (calls := calls_of(seed, longest)):
        x, direction, label = normal(n, m), normal(n, m, seed=1), f"{source}\nat {n, m, k} of {calls}"
        expected, found = (_outcome(function, x, k) for function in (main, compiled))
        if isinstance(expected, Exception) or isinstance(found, Exception):
            assert type(found) is type(expected), f"{label}\n{found!r}, where NumPy gives {expected!r}"
            continue
        assert_same(found[0], expected, 1e-9, label)
        slope = np.vdot(np.cos(x), main(x + 1e-9 * direction, k) - main(x - 1e-9 * direction, k)) / 2e-9
        assert_same(np.vdot(np.asarray(found[1]), direction), slope, 1e-3, label)
        last = x, k, found, label
    if last:
        x, k, found, label = last
        assert all(map(np.array_equal, found, jg.jit(both, backend)(x, k))), label


def _outcome(function, x, k):
    try:
        with warnings.catch_warnings(action="ignore"):  # of the many traces that such small and varied sizes need
            result = function(x, k)
        return tuple(map(np.asarray, result)) if isinstance(result, tuple) else result
    except (IndexError, ValueError) as error:
        return error

"""Indices and slices at traced positions, against NumPy in a Python loop."""

import random

import numpy as np
import pytest
from oracles import assert_same, eagerly, finite_differences, normal

import jitgrad as jg
from jitgrad.graph.node import ancestors
from jitgrad.trace.array import Array, lift
from jitgrad.trace.integers import bounded

SHAPE, STEPS = (8, 9, 10), np.arange(1, 4)
PARTS = ["i", "i - 2", "-i", "2 * i", "1", "-2", ":", ":", "1:-1", "::-2", "None"]
PARTS += [
    "i : i + 3",
    "i - 1 : i",
    "2 * i : 2 * (i + 1)",
    "i + 3 : i : -1",
    "i : 5 + i : 2",
    "-i - 3 : -i",
    "-i : -i - 4 : -2",
]


def looped(step, x, declared=True):
    """Runs `x, y = step(x, i)` for each of `STEPS`, rolled if `x` is traced. Returns the last `x` and every `y`."""
    if not isinstance(x, Array):
        x = x.copy()
        return x, np.stack([np.copy(step(x, i)) for i in STEPS.tolist()])

    def body(x, i):
        return x, step(x, Array(bounded(lift(i), 1, 3) if declared else lift(i), weak=True))

    return jg.scan(body, x, STEPS)


def statements(source):
    """A step that runs some lines, the last of which is its result."""
    *lines, last = source.split("; ")
    names = {"np": np}
    exec("def step(x, i):\n" + "".join(f"    {line}\n" for line in lines) + f"    return np.copy({last})", names)
    return names["step"]


def random_view(rng):
    """Views in a chain, such that no traced slice is cut short."""
    while True:
        source = "x"
        for _ in range(rng.randint(1, 3)):
            source += rng.choice(["", "", "", "", ".T", ".reshape(-1, 2)"])
            source += f"[{', '.join(rng.choices(PARTS, k=rng.randint(1, 3)))}]"
        try:
            views = [eval(source, {"x": np.empty(SHAPE), "i": i}) for i in STEPS.tolist()]
            eagerly(lambda x, source=source: looped(statements(source), x))(np.zeros(SHAPE))
        except (IndexError, ValueError, jg.TraceError, OverflowError):
            continue
        if "i" in source and views[0].size:
            return source


@pytest.mark.parametrize("seed", range(24))
def test_random_views_read_and_write_as_in_numpy(seed):
    rng, x = random.Random(seed), normal(*SHAPE)
    view = random_view(rng)
    sources = [view]
    if "reshape" not in view:  # which may be a copy
        sources += [f"{view} = 2 * {view} + i; {view}", f"{view} *= x[0, i, 0]; x[i]"]
        sources += [f"v = {view}; x += i; v"]
        sources += [f"v = np.atleast_1d({view}); w = x[i]; v -= 1; v[...] = v * v; w"]
    for source in sources:

        def function(x, source=source):
            return looped(statements(source), x, declared=seed % 2)

        for run in [jg.jit(function, backend="numpy"), *[eagerly(function)] * 3]:
            assert_same(run(x), function(x), label=source)


CASES = [
    "x[i, 2, i - 1] = x[i - 1, 2, i] ** 2; x[i][2][3]",
    "x[i][i + 1][0] *= np.sin(x[0][i][i]); x[i, 0, 0]",
    "row = x[i, 3]; row[:] = np.sin(row[::-1]); row[i] = row[0] * row[1]; row",
    "x[:, i, i] *= x[0, 0, i]; x[:, i, 0]",
    "x[i + 1, 1, 1:-1] = np.sin(x[i, 1, 2:]) * x[i, 1, :-2]; x[i + 1, 1]",
    "x[i - 1 : i + 2, i : i + 2, 0] **= 2; x[i : i + 2, 0, i][::-1]",
    "x[0, 0, 2 * i : 2 * (i + 1)] = np.log(x[0, 1, i : i + 2] ** 2); x[0, 0, i : i + 2]",
    "x[i : i + 2, [0, 2], i] = x[i, [1, 3], i : i + 2] ** 2; x[i : i + 2, [0, 0], 1]",
]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("source", CASES)
def test_gradients_pass_through_reads_and_writes(source, transform):
    def loss(x):
        return sum((y * normal(*y.shape)).sum() for y in looped(statements(source), x))

    x = normal(6, 5, 8)
    assert_same(transform(jg.grad(loss))(x), finite_differences(loss, x)[0], 1e-6)


@pytest.mark.parametrize("view", ["x[i][i][i]", "x[i, 1:3, 0]", "x.T[i][0, i : i + 2][::-1]", "x[:, i][i][2:4]"])
def test_a_step_makes_nothing_larger_than_what_it_reads_or_writes(view):
    def step(x, i):
        before = x.node
        exec(f"{view} += 1", {"x": x, "i": i})
        made = ancestors([x.node], lambda y: y is not before)
        assert [y.op for y in made if y.size > 2 and y.op != "reshape"] == ["put"]
        assert [y.op for y in made].count("gather") == 1
        return 0.0

    eagerly(lambda x: looped(step, x))(normal(*SHAPE))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("part", ["i : i + 3", "i - 2 : i", "i : i - 2 : -1", "i : i + 4 : 3", "i + 3 : i : -2"])
def test_a_traced_slice_is_right_or_says_that_python_would_cut_it_short(part, dtype):
    function, x = jg.jit(eval(f"lambda x, i: x[{part}]"), backend="numpy"), np.arange(6.0)
    whole = len(eval(f"range(99)[{part}]", {"i": 50}))
    for i in range(-9, 9):
        expected = eval(f"x[{part}]")
        try:
            assert_same(function(x, np.array(i, dtype)), expected)
        except OverflowError:
            bounds = eval(f"np.s_[{part}]")
            assert len(expected) != whole or (bounds.start < 0) != (bounds.stop < 0)


@pytest.mark.parametrize("part", [":i", "i:", "i : 2 * i", "i - 2 : i", "i : i + 6", "::i"])
def test_a_slice_whose_length_changes_asks_for_the_value(part):
    with pytest.raises(jg.TraceError, match="A Python integer"):
        eagerly(lambda x: looped(statements(f"x[{part}].sum()"), x))(normal(*SHAPE))


def test_a_tape_in_a_body_has_the_gradient_of_a_view():
    def step(x, i):
        with jg.GradientTape() as tape:
            row = tape.watch(x)[i]
            y = row[i] ** 2
        return tape.gradient(y, row)

    x = normal(4, 4)
    assert_same(eagerly(lambda x: looped(step, x))(x)[1], np.diag(2 * np.diag(x))[1:])

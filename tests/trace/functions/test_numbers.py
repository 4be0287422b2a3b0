"""Weak ints and bools against Python's own."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
from oracles import assert_same, eagerly, fetched

import jitgrad as jg
from jitgrad.graph.node import ancestors
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.numbers import to_int
from jitgrad.trace.integers import bounded, interval
from jitgrad.trace.operand import python_type
from jitgrad.trace.scope import current


def weak(x, *ends):
    return Array(bounded(lift(x), *ends) if ends else lift(x), weak=True)


class Seen(NamedTuple):
    types: np.ndarray
    ends: np.ndarray
    checks: np.ndarray
    choices: np.ndarray


def traced(source, *ranges, backend="numpy"):
    """The expression as a compiled function of `i` and `j`, which also returns what its trace was like."""

    def function(*values):
        result = eval(source, {"np": np}, {name: weak(x, *ends) for name, x, ends in zip("ij", values, ranges)})
        types = [python_type(result) is kind for kind in (bool, int, float)]
        ends = interval(lift(result)) if result.dtype.kind in "bi" else (0, 0)
        choices = sum(x.op == "where" for x in ancestors([lift(result)]))
        return result, Seen(*map(np.array, (types, ends, len(current().checks), choices)))

    return jg.jit(function, backend=backend)


def assert_as_python(source, ranges, points, backend="numpy"):
    """Returns the number of points at which the traced form had an answer."""
    function = traced(source, *ranges, backend=backend)
    answers = 0
    for point in points:
        try:
            expected = eval(source, {"np": np}, dict(zip("ij", point)))
        except (ArithmeticError, ValueError, TypeError) as failure:
            expected = failure
        try:
            found, seen = fetched(function(*map(np.array, point)))
        except OverflowError:
            continue
        except (ArithmeticError, ValueError, TypeError) as failure:
            assert isinstance(expected, Exception), (source, point, failure)
            continue
        assert not isinstance(expected, Exception), (source, point)
        kind = (bool, int, float)[seen.types.tolist().index(True)]
        if kind is float:
            assert found == pytest.approx(expected, rel=1e-12), (source, point)
        else:
            assert found.item() == expected, (source, point)
            assert seen.ends[0] <= expected <= seen.ends[1], (source, point)
        assert kind is type(expected) or "**" in source, (source, point)
        answers += 1
    return answers


def expression(rng, depth):
    if not depth:
        return rng.choice(["i", "j", "i", "j", "(i > 1)", "(i + 2)", "(j * 3)", "(i - True)"])
    a, b = expression(rng, depth - 1), rng.choice([expression(rng, depth - 1), str(rng.randint(-3, 7))])
    if rng.random() < 0.2:
        return rng.choice(["(-{})", "(+{})", "(~{})", "abs({})", "round({}, -1)", "({} ** 2)"]).format(a)
    a, b = (a, b) if rng.random() < 0.7 else (b, a)
    return f"(({a}) {rng.choice([*'+-*+-*%&|^<', '//', '>>', '==', '>='])} ({b}))"


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_give_what_python_gives(seed):
    rng = random.Random(seed)
    for _ in range(30):
        ends = [sorted(rng.randint(-6, 9) for _ in "ab") for _ in "ij"]
        points = [*itertools.product(*ends), *([rng.randint(*pair) for pair in ends] for _ in range(6))]
        assert_as_python(expression(rng, rng.randint(1, 3)), [rng.choice([pair, ()]) for pair in ends], points)


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize(
    "source",
    [
        *["i / j", "i * 0.1", "1 / (i * 0.5)", "i % 2.5", "7.5 // i", "(-1) ** abs(i)", "2 ** -abs(i)", "0.5**i"],
        *["abs(i) ** 0.5", "i**-1", "i ** abs(j)", "i << j", "(i > 0) + (j > 0)", "(i > 0) & (j > 0)", "i < 2**70"],
        *["divmod(i, j)[1]", "round(i * 0.5)", "round(i * 0.05, 1)", "round(i * 2.5, -1)", "(i > 0) / 2", "i == 2.0"],
    ],
)
@pytest.mark.parametrize("ends", [(), (-4, 7)])
def test_operators_answer_wherever_python_does(source, ends, backend):
    points = list(itertools.product(range(-4, 8), [-2, 0, 3]))

    def answers(point):
        try:
            return eval(source, dict(zip("ij", point))) is not None
        except (ZeroDivisionError, ValueError):
            return False

    assert assert_as_python(source, [ends, ends], points, backend) == sum(map(answers, points))


@pytest.mark.parametrize(
    ("source", "i", "kind"),
    [
        *[(source, 2**40, OverflowError) for source in ("i * i", "i**2", "3**i", "1 << i", "2.0**i", "round(i * 1e9)")],
        ("i + i", 2**62 - 1, OverflowError),
        ("i + (2**63 - 1)", 1, OverflowError),
        ("2**i", -1, OverflowError),
        ("i**0.5", -1, OverflowError),
        ("np.ones(2, np.int8) + i", 128, OverflowError),
        ("np.ones(2, np.uint8) * i", -1, OverflowError),
        *[(source, 0, ZeroDivisionError) for source in ("1 / i", "1 // i", "1 % i", "i**-1", "1 / (i * 0.1)")],
        ("1 >> i", -1, ValueError),
    ],
)
def test_what_int64_cannot_give_raises(source, i, kind):
    with pytest.raises(kind):
        traced(source, ())(np.array(i))


@pytest.mark.parametrize(
    ("source", "ends"),
    [
        *[(source, ()) for source in ("i + 1", "i - 2", "i + (i > 3)", "i // 2", "10 / (i % 3 + 1)", "-i")],
        *[(source, (0, 60)) for source in ("i * i + 3 * i", "2**i", "1 << i", "(-1) ** i", "1 / (i + 1)", "2**-i")],
        *[(source, (0, 60)) for source in ("1 / (i * 0.1 + 1)", "i**0.5", "0.9**i", "np.ones(2, np.int8) + i")],
        *[(f"np.ones(9, like=i)[{key}]", (0, 8)) for key in ("i", "i - 1", "(i + 5) % 9", "np.minimum(i + 1, 8)")],
    ],
)
def test_needless_checks_are_left_out(source, ends):
    assert not traced(source, ends)(np.array(1))[1].checks


def test_an_index_that_is_never_negative_is_not_wrapped():
    assert not traced("np.ones(9, like=i)[i // 2 + i % 3]", (0, 8))(np.array(1))[1].choices


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint64, np.float32, np.float64])
@pytest.mark.parametrize("value", [3, True])
def test_promotion_is_that_of_python_numbers(dtype, value):
    def function(x, i):
        y = x.copy()
        y[0] = i
        results = [x + i, i * x, x / i, x < 100 * i, -i < x, np.where(x > 1, x, i), np.maximum(x, i), x ** (i + 0), y]
        results += [np.clip(x, 0, i), np.full_like(x, i), np.stack([x[0], i]), x * (i / 2), x * np.add(i, 1)]
        results += [~np.isposinf(i), np.percentile(x.astype(np.float32), i + 0)]
        return [*results, x * np.sum(i), x * np.abs(i), x * np.less(i, 2), x * np.where(i, i, 2), x * np.squeeze(i)]

    x = np.arange(4).astype(dtype)
    assert_same(eagerly(lambda x, i: function(x, weak(i)))(x, np.array(value)), function(x, value))


def test_comparisons_of_python_floats_count_as_bools_do_and_still_negate(transform):
    function = transform(lambda x: ((x > 0) + (x > 1), (x > 0) - (x < 0), ~((x > 0) & (x < 3))))
    assert_same(function(2.0), (2, 1, False))


def test_uses_that_need_the_int_ask_for_it():
    def function(i):
        i = weak(i)
        assert ([0] * i, i in {2, 3}, i == None, pow(i, 3, 5), "ab"[i > 0]) == ([0, 0], True, False, 3, "b")  # noqa: E711

    eagerly(function)(np.array(2))


def test_int_of_a_float(transform):
    function = transform(lambda x: np.float32(1) * to_int(x))
    assert_same(function(np.array(-2.7)), np.float32(-2))
    with pytest.raises(ValueError, match="NaN"):
        function(np.array(np.nan))


def test_eager_code_does_not_replay_what_followed_from_another_range():
    def function(x, n):
        return jg.scan(lambda total, i: (total + x[weak(i, 0, n - 1)], None), 0.0, np.array([0, n - 1]))[0]

    for _ in range(4):
        assert jg.grad(function)(np.ones(3), 3).tolist() == [1, 0, 1]
    with pytest.raises(IndexError):
        jg.grad(function)(np.ones(3), 4)

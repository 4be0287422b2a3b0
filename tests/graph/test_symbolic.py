"""Expressions of sizes give what plain ints give, for every size that their conditions admit."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from jitgrad.graph.resizing import Substitution, are_pinned, evaluator, reopened
from jitgrad.graph.sizes import span_of
from jitgrad.graph.symbolic import Symbols, derived, hint, maximum, minimum

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum, min, max]
TESTS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
GRID = list(itertools.product(range(2, 14), range(-6, 7)))


def symbols_at(*values):
    return Symbols(values, [(2, 1000), (-1000, 1000)][: len(values)])


def computed(seed, *sizes):
    draw, values = random.Random(seed), [*sizes, 1, 2, 3, -4, 6]
    for _ in range(8):
        a, b, c = (values[draw.randrange(len(values))] for _ in range(3))
        function, test, is_choice = draw.choice(ARITHMETIC), draw.choice(TESTS), draw.random() < 0.3
        if is_choice:
            values.append(a if test(b, c) else abs(b))
        else:
            values.append(function(a, b if function not in (operator.floordiv, operator.mod) or b else 5))
    return values


@pytest.mark.parametrize("seed", range(40))
def test_random_arithmetic_is_right_wherever_it_is_admitted(seed):
    symbols = symbols_at(*(at_hand := random.Random(seed).choice(GRID)))
    expressions = computed(seed, *symbols.symbols)
    evaluate = evaluator(symbols, expressions)
    admitted = [sizes for sizes in GRID if evaluate(*sizes)]
    assert at_hand in admitted
    for sizes in admitted:
        assert list(evaluate(*sizes)[:-1]) == Substitution(symbols, sizes)(expressions) == computed(seed, *sizes)
    again, copy = reopened(symbols, admitted[-1])
    evaluate = evaluator(again, copy(expressions))
    assert all(list(evaluate(*sizes)[:-1]) == computed(seed, *sizes) for sizes in admitted)


def test_what_divides_exactly_comes_back_as_it_was_and_sets_no_condition():
    symbols = symbols_at(5, 3)
    n, _ = symbols.symbols
    assert (6 * n * (n + 1)) // (2 * (n + 1)) // 3 is n
    assert evaluator(symbols)(900, -7)


def test_slices_take_what_python_takes():
    for start, stop, step in itertools.product([None, -9, -2, 0, 3, 20], [None, -9, -1, 4, 20], [None, 2, -1, -3]):
        symbols = symbols_at(7)
        evaluate = evaluator(symbols, span_of(slice(start, stop, step), *symbols.symbols))
        for length in filter(evaluate, range(2, 30)):
            first, count, stride, _ = evaluate(length)
            assert range(first, first + count * stride, stride) == range(length)[start:stop:step]


def test_floats_and_numpy_scalars_are_computed_by_python_and_numpy():
    def formula(n):
        return [n**-0.5, derived(math.log, n) / 3, np.sqrt(n), np.float32(0.1) * n, round(n / 3), 0.99**n]

    symbols = symbols_at(5)
    found = evaluator(symbols, formula(*symbols.symbols))(77)[:-1]
    assert [(type(x), x) for x in found] == [(type(x), x) for x in formula(77)]


@pytest.mark.parametrize("use", [range, str, float, hash, np.zeros, lambda n: [0] * n, lambda n: n.bit_length()])
def test_any_other_use_pins_the_size(use):
    symbols = symbols_at(5)
    assert isinstance(n := symbols.symbols[0], int) and not are_pinned(symbols)
    assert np.array_equal(use(n), use(hint(n)))
    assert are_pinned(symbols) and not evaluator(symbols)(6)

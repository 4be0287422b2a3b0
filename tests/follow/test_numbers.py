"""`math` and the builtins on traced numbers give Python's values, types and errors."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitgrad as jg
from jitgrad.graph.node import ancestors

UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh fabs"
UNARY += " erf erfc gamma lgamma degrees radians isnan isinf isfinite modf frexp floor ceil trunc"
BINARY = "atan2 pow hypot copysign fmod remainder isclose log"
VALUES = [-2.5, -1.0, -0.3, 0.0, 0.4, 1.0, 3.0, 1500.0, math.inf, -math.inf, math.nan]


def outcome(function, *args):
    try:
        return np.asarray(function(*args), float)
    except (ValueError, OverflowError, ZeroDivisionError) as failure:
        return type(failure)


@pytest.mark.sampled(every=15)
@pytest.mark.parametrize(("name", "count"), [(x, 1) for x in UNARY.split()] + [(x, 2) for x in BINARY.split()])
def test_math_gives_pythons_value_or_error(transform, name, count):
    function = getattr(math, name)
    traced = transform(lambda *args: function(*args))
    for args in itertools.product(VALUES, repeat=count):
        with np.errstate(all="ignore"):
            found, expected = outcome(traced, *args), outcome(function, *args)
        if isinstance(expected, type) or isinstance(found, type):
            assert found is expected, args
        else:
            assert_allclose(found, expected, rtol=1e-13, err_msg=str(args))


def test_a_domain_error_can_be_caught(transform):
    def loss(x):
        try:
            return math.log(x) * x
        except ValueError:
            return 5 * x

    gradient = transform(jg.grad(loss))
    assert_allclose([gradient(x) for x in (2.0, -2.0, 3.0)], [math.log(2) + 1, 5, math.log(3) + 1])


def test_pythons_numbers_widen_nothing(transform):
    def function(x):
        return [y * x for y in (float(x[0]), math.exp(x[1]), x[0].item(), x.tolist()[1], max(x[0], 1.5), int(x[1]))]

    assert {y.dtype for y in transform(function)(np.array([1, 2], np.float32))} == {np.dtype(np.float32)}


def test_conversions_tie_a_trace_to_no_value():
    def function(x):
        return x[int(x[0])] * round(x[1]) + math.floor(x[2]) + bool(x[1]) + any(v > 3 for v in x) + sorted(x)[1]

    compiled, points = jg.jit(function, "numpy"), [np.array([0.2, 1.7, 3.1]), np.array([2.5, 0.0, -4.2])]
    assert [compiled(x) for x in points] == [function(x) for x in points]
    assert sum(map(len, compiled._traces.values())) == 1


@pytest.mark.parametrize("function", [max, min, lambda x: max(*x), lambda x: min(list(x) * 3), lambda x: sorted(x)[0]])
def test_nan_is_ordered_as_by_python(transform, function):
    traced = transform(lambda x: function(x))
    for x in itertools.permutations([1.0, 2.0, math.nan]):
        assert_array_equal(traced(np.array(x)), function(np.array(x)))


@pytest.mark.parametrize("function", [max, lambda x: max(*x), lambda x: min(list(x) * 4), lambda x: min(x, key=abs)])
def test_the_first_of_a_tie_gets_the_gradient(transform, function):
    assert_array_equal(transform(jg.grad(lambda x: function(x)))(np.ones(3)), [1, 0, 0])


def test_all_stops_short_of_what_would_fail(transform):
    traced = transform(lambda x: all(math.sqrt(v) > 1 for v in x))
    assert not traced(np.array([4.0, 0.5, -1.0]))
    assert traced(np.array([4.0, 2.0, 3.0]))


def test_eager_code_gets_pythons_own_numbers_where_no_gradient_is_lost():
    seen = []

    def loss(x):
        seen.extend([float(jg.stop_gradient(x[0])), int(x[1]), math.floor(x[1]), math.isnan(x[0]), x.argmax().item()])
        return x.sum()

    jg.grad(loss)(np.array([0.5, 2.5]))
    assert [(type(x), x) for x in seen] == [(float, 0.5), (int, 2), (int, 2), (bool, False), (int, 1)]


def test_the_length_of_a_growing_list_keeps_its_loop_rolled():
    def function(x, steps):
        values = [x]
        for _ in range(steps):
            values.append(math.sin(values[len(values) - 1]) + 1 / len(values))
        return sum(values)

    compiled = jg.jit(function, "numpy")
    assert_allclose(compiled(0.3, 400), function(0.3, 400))
    ((trace,),) = compiled._traces.values()
    assert len(ancestors(trace.recording.graph.results)) < 200

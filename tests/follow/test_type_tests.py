"""A question about a traced value's type gets the answer that the plain value gives."""

import functools
import math
import numbers
from collections.abc import Iterable, Sized

import numpy as np
import pytest

import jitgrad as jg


def answers(x):
    kinds = float, int, bool, np.ndarray, np.floating, np.generic, numbers.Real, Iterable, Sized, float | list
    return [
        *(isinstance(x, kind) for kind in kinds),
        *(hasattr(x, name) for name in ("__len__", "__iter__", "shape", "numpy", "dtype")),
        *(test(x) for test in (np.isscalar, np.iterable, np.iscomplexobj, np.isrealobj, callable)),
        getattr(x, "ndim", None),
        np.ndim([x, x]),
        type(x).__name__,
        x.__class__.__name__,
    ]


def shadowed(x):
    y = np.zeros(2)
    y[0] = x[0]
    return y


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x[0],
        lambda x: x[0].astype(np.float32),
        lambda x: x.argmax(),
        lambda x: x[0] > 0,
        lambda x: np.asarray(x[0]),
        lambda x: np.float64(math.exp(x[0])),
        lambda x: float(x[0]) * 2,
        lambda x: int(x[0]),
        lambda x: bool(x[0]),
        lambda x: [x[0]],
        shadowed,
    ],
)
def test_type_tests(make):
    x = np.array([1.5, 2.0])
    expected = str(answers(make(x)))

    def loss(x):
        return x.sum(), str(answers(make(x)))

    assert jg.grad(loss, has_aux=True)(x)[1] == expected
    assert jg.jit(loss, "numpy")(x)[1] == expected


def test_a_variable_is_still_a_variable(transform):
    w = jg.Variable(np.ones(2))
    assert transform(lambda x: x * isinstance(w, jg.Variable) + isinstance(x * w, jg.Variable))(np.ones(2))[0] == 1


def test_a_traced_table_is_a_table():
    pd = pytest.importorskip("pandas")

    def function(s):
        return isinstance(s, pd.Series), isinstance(s, np.ndarray), hasattr(s, "iloc"), type(s * 2) is pd.Series

    assert jg.jit(function, "numpy")(pd.Series([1.0, 2.0])) == (True, False, True, True)


def test_a_class_that_the_function_makes_is_followed(transform):
    def function(x):
        return type("Made", (), {"__call__": lambda self, y: np.array([y, y])})()(x).sum()

    assert transform(jg.grad(function))(1.0) == 2


def test_a_method_is_dispatched_on_the_type_that_numpy_would_have():
    class Scaler:
        @functools.singledispatchmethod
        def scaled(self, x):
            return x

        @scaled.register
        def _(self, x: np.ndarray):
            return 2 * x

    def f(x):
        return Scaler().scaled(x).sum() + Scaler().scaled(x[0])

    for gradient in (jg.grad(f), jg.jit(jg.grad(f), "numpy")):
        np.testing.assert_array_equal(gradient(np.ones(2)), [3, 2])

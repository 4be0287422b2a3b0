"""Numba's functions are followed through their source, and pandas' tables are made of traced values."""

import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import finite_differences, normal, raises_here

import jitgrad as jg
from jitgrad.graph.node import ancestors

X, DATA = np.array([0.3, -1.2, 2.1]), normal(200)


def assert_differentiates(function, oracle=None):
    oracle = oracle or function
    for wrapped in (jg.value_and_grad(function), jg.jit(jg.value_and_grad(function), "numpy")):
        value, gradient = wrapped(X)
        assert_allclose(value, oracle(X), rtol=1e-12)
        assert_allclose(gradient, finite_differences(oracle, X)[0], rtol=1e-6, atol=1e-7)


def assert_rolled(function):
    compiled = jg.jit(function, "numpy")
    compiled(X)
    ((trace,),) = compiled._traces.values()
    assert len(ancestors(trace.recording.graph.results)) < 150


@numba.njit
def decayed(x, data):
    result, level = np.empty(len(data), dtype=numba.float64), 0.0
    for i in numba.prange(len(data)):
        level = level * x[0] + math.sin(numba.float64(data[i]) * x[1])
        result[i] = level
    return result.sum()


def test_a_function_under_njit():
    assert_differentiates(lambda x: decayed(x, DATA))
    assert_rolled(lambda x: decayed(x, DATA))


def test_a_function_under_vectorize():
    def ramp(a, b):
        return a * b if a > 0 else math.exp(b)

    compiled = numba.vectorize(ramp)
    assert_differentiates(
        lambda x: compiled(DATA[:, None], x).sum(), lambda x: np.vectorize(ramp)(DATA[:, None], x).sum()
    )


def test_a_jitclass_that_the_function_makes():
    class Spring:
        def __init__(self, stiffness):
            self.stiffness = stiffness

        @property
        def half(self):
            return self.stiffness / 2

        def energy(self, stretch):
            return self.half * math.pow(stretch, 2)

    compiled = numba.experimental.jitclass([("stiffness", numba.float64)])(Spring)
    assert_differentiates(lambda x: compiled(x[0]).energy(x[1]), lambda x: x[0] / 2 * x[1] ** 2)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize(
    "read",
    [lambda t, i: t.a.iloc[i], lambda t, i: t["a"][i], lambda t, i: t.loc[i, "a"], lambda t, i: t.a.values[i]],
)
def test_a_table_is_read_in_a_rolled_loop(pd, read):
    table = pd.DataFrame({"name": ["u", "v"] * 100, "a": DATA})

    def function(x):
        level = 0.0
        for i in range(len(table)):
            level = level * x[0] + read(table, i)
        return level

    assert_differentiates(function)
    assert_rolled(function)


def test_tables_are_made_of_traced_values(pd):
    def function(x):
        frame = pd.DataFrame({"time": np.arange(3), "y": x * x, "z": [x[0], 1, 2]}, index=[5, 6, 7])
        rows = pd.DataFrame([{"a": x[0], "b": 1.0}, {"b": x[1], "a": 2.0}])
        return (frame["y"] * frame["time"] + frame.z).mean() + rows["b"].std() + pd.Series(x, list("pqr"))["q"]

    assert_differentiates(function)


def test_a_plain_table_calls_back_and_multiplies(pd):
    table = pd.DataFrame(normal(5, 3), columns=list("abc"))

    def function(x):
        each, by_row = table.a.apply(lambda v: math.exp(v * x[0])), table.apply(lambda row: row.b * x[1], axis=1)
        return (each * by_row + table.dot(x)).sum() + pd.isna(x[0])

    assert_differentiates(function)


def test_plain_tables_take_traced_values(pd):
    data = pd.DataFrame({"name": list("uvwxy"), "a": DATA[:5]})

    def function(x):
        frame, series, states = data.copy(), pd.Series(np.ones(5)), pd.DataFrame(columns=["s", "i"], dtype=float)
        frame["fit"] = x[0] * frame["a"] + x[1]
        frame["error"] = np.exp(frame.fit - frame["a"]) ** 2
        frame["level"] = 0.0
        for i in range(1, 5):
            frame.loc[i, "level"] = frame.loc[i - 1, "level"] * x[0] + frame.at[i, "a"]
            series[i] = series.iloc[i - 1] * x[2]
            states.loc[i] = pd.Series({"i": x[0] * i, "s": series[i]}) if i % 2 else [x[1], 1.0]
        frame["a"] *= x[1]
        series += frame["a"]
        lagged = frame["level"].shift(1).fillna(0.0)
        return frame["error"].mean() + np.sum(lagged * series) + states.s.max() + np.asarray(states)[0, 1]

    assert_differentiates(function)


def test_an_outside_table_takes_traced_values_only_in_eager_code(pd):
    table = pd.DataFrame({"a": X})

    def function(x):
        table["b"] = x * 2
        return table.b.sum()

    with raises_here(jg.TraceError, "write to a .copy"):
        jg.jit(function, "numpy")(X)
    assert list(table) == ["a"]
    assert_allclose(jg.grad(function)(X), 2)
    assert table.equals(pd.DataFrame({"a": X, "b": X * 2}))

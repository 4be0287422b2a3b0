"""Loops, branches, checks, names, and what a model cannot do."""

import sys
import textwrap

import numpy as np
import pytest
import scipy.special
from exported import tables_of
from oracles import normal, raises_here

import jitgrad as jg
from jitgrad import nn

ASSIGNMENTS = tables_of("trace/functions/test_assignment.py")


def newton(a):
    assert (a > 0).all(), "a must be positive"
    x = a
    while abs(x * x - a).max() > 1e-12:
        x = (x + a / x) / 2
    return x


def filtered(x):
    level, out = 0.0, np.zeros_like(x)
    for t in range(len(x)):
        if x[t] > level:
            level = x[t]
            level *= 0.99
        else:
            level = 0.9 * level + np.exp(x[t])
        out[t] = level
    return out


def backward(x):
    return jg.scan(lambda total, row: (total * 0.5 + row, total.sum()), np.zeros(2), x, reverse=True)


def test_a_while_loop_runs_after_the_check_that_lets_it_end(export):
    model = export(newton, np.ones(3))
    model.assert_matches(np.array([2.0, 9.0, 0.1, 5.0]))
    with pytest.raises(Exception, match="a must be positive"):
        model(np.array([-2.0, 3.0]))


@pytest.mark.parametrize("function", [filtered, jg.grad(lambda x: np.sin(filtered(x)).sum())])
def test_a_python_loop_with_a_branch_takes_any_length(export, function):
    model = export(function, normal(40))
    for length in (1, 2, 7, 40, 100):
        model.assert_matches(normal(length))


def test_a_scan_runs_backward(export):
    model = export(backward, normal(3, 2))
    for length in (1, 2, 5):
        model.assert_matches(normal(length, 2))


def test_a_check_fails_only_in_the_branch_and_the_step_that_reach_it(export):
    def picked(table, places):
        def step(total, place):
            return jg.cond(place != 99, lambda: total + table[place], lambda: total), None

        return jg.scan(step, 0.0, places)[0]

    model = export(picked, normal(4), np.arange(3), dynamic_axes={"places": {0: "n"}})
    model.assert_matches(normal(4), np.array([3, 99, -1, 0]))
    with pytest.raises(Exception, match=r"out of bounds.*\(at test_translation.py:"):
        model(normal(4), np.array([0, 4]))


@pytest.mark.slow
@pytest.mark.parametrize("source", ASSIGNMENTS["CASES"])
def test_each_write_matches_numpy(export, source):
    names, args = {"np": np}, (normal(3, 4), ASSIGNMENTS["INDEX"])
    exec(f"def write(x, i):\n y = x * 2\n{textwrap.indent(source, ' ')}\n return y", names)
    export(names["write"], *args, dynamic_axes={}).assert_matches(*args)


def test_inputs_and_outputs_are_named_after_their_places(export):
    def function(batch, rate, *rest, mode, x):
        return {"x": x, "parts": (batch["a"][0] * rate, rest[0]), "count": 3, "mode": mode, "none": None}

    model = export(function, {"a": [normal(2)]}, 0.5, normal(2), mode="fast", x=normal(2))
    assert list(model.inputs) == ["batch.a.0", "rate", "args.2", "x"]
    assert list(model.outputs) == ["x_1", "parts.0", "parts.1", "count"]
    assert [x.tolist() for x in model(np.ones(1), 3.0, np.zeros(1), np.ones(1))] == [[1], [3], [0], 3]


def test_a_model_has_the_weights_of_the_moment_once_each(export):
    weight, table = jg.Variable(np.ones((40, 40))), normal(40, 40)
    function = jg.jit(lambda x: x @ weight @ table @ weight.T if len(x) > 1 else x @ table @ weight, backend="numpy")
    function(normal(2, 40))
    weight *= 2
    model = export(function.function, normal(2, 40))
    model.assert_matches(normal(1, 40)), model.assert_matches(normal(3, 40))
    assert sorted(x.name for x in model.graph.initializer if x.dims == [40, 40]) == ["table", "weight"]


def halved(x):
    return jg.while_loop(lambda y: abs(y).max() > 0.1, lambda y: np.sin(y) / 2, x)


def triangular(x):
    def row(i, y):
        return jg.while_loop(
            lambda c: c[0] < i, lambda c: (c[0] + 1, c[1] + np.sin(c[1][c[0]]) * (c[0] % 2 == 0)), (0, y)
        )[1]

    return jg.scan(lambda y, i: (row(i, y), None), x, np.arange(len(x)))[0]


@pytest.mark.parametrize("function", [halved, triangular, jg.grad(lambda x: (halved(x) ** 2).sum())])
def test_the_gradient_of_a_while_loop_keeps_its_steps(export, function):
    model = export(jg.grad(lambda x: np.sin(function(x)).sum()), normal(3))
    for x in (normal(1), 40 * normal(6), normal(4) / 100):
        model.assert_matches(x)


def needs_a_value(x):
    return x * len(str(x[0]))


def scaled_in_place(x):
    x *= 2
    return x


NORM = nn.BatchNorm1d(3, dtype=np.float64)


@pytest.mark.filterwarnings("ignore:the model has no free batch axis")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jg.callback(np.sin, x, x), "call back into Python"),
        (lambda x: NORM(x), r"writes to running_mean: call .eval\(\)"),
        (lambda x: nn.dropout(x, 0.5), "cannot draw from jg.random"),
        (lambda x: print(x) or x, "prints, or changes"),
        (scaled_in_place, "changes an object or an argument"),
        (needs_a_value, "hand a value to Python"),
        (lambda x: np.linalg.eigvalsh(x), "no operator for `eigh`"),
        (lambda x: scipy.special.j0(x), "no operator for `.*j0"),
        (jg.vmap(jg.grad(lambda x: halved(x).sum())), "`while` loop's gradient under vmap"),
        (lambda x: None, "returns no array"),
    ],
)
def test_what_a_model_cannot_do_is_an_error_with_its_line(tmp_path, function, message):
    with raises_here(jg.TraceError, message):
        jg.jit(function).to_onnx(tmp_path / "model.onnx", normal(3, 3))
    assert not list(tmp_path.iterdir())
    assert not np.any(NORM.running_mean)


def test_without_the_library_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with raises_here(ImportError, "`onnx` extra"):
        jg.jit(np.sin).to_onnx(tmp_path / "model.onnx", normal(3))

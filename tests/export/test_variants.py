"""A model is right at each size of its free axes, or else it fails."""

import math

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg

WEIGHTS, TABLE = normal(3, 3), jg.Variable(normal(5001, 1))
SAME_AT_EVERY_SIZE = {
    "product": lambda x: np.tanh(x @ WEIGHTS + 1),
    "mean": lambda x: x - x.mean(0),
    "transposed": lambda x: x.T.reshape(-1),
    "positions": lambda x: x * np.sin(np.arange(len(x)))[:, None],
    "root": lambda x: x[::-1] / math.sqrt(len(x)),
    "part of a table": lambda x: x * TABLE[: len(x)],
    "length": lambda x: (len(x), x.size // 2),
}
DIFFERENT = {
    "a test for one": lambda x: np.clip(x, -100, 100) * 2 if len(x) == 1 else x * 2,
    "a test for few": lambda x: x + 1 if len(x) < 6 else x - 1,
    "a test for one size": lambda x: -x if len(x) in (300, 5001) else x,
    "parity": lambda x: x[::2] if len(x) % 2 else x[1::2],
    "a slice": lambda x: x[:3].sum(0),
    "differences": lambda x: x[1:] - x[:-1],
    "powers": lambda x: x * 2.0 ** (3 - len(x)) * (len(x) ** 0.5 > 2),
}


@pytest.mark.parametrize("example", [1, 3, 4])
@pytest.mark.parametrize("name", SAME_AT_EVERY_SIZE | DIFFERENT)
def test_a_model_is_right_at_every_batch_size(export, name, example):
    model = export((SAME_AT_EVERY_SIZE | DIFFERENT)[name], normal(example, 3))
    for batch in (*range(1, 9), 300, 5001):
        model.assert_matches(200 * normal(batch, 3), tolerance=1e-10)
    assert ("If" in model.operators) == (name in DIFFERENT)


def test_a_size_at_which_the_function_raises_fails_in_the_model(export):
    def pairs(x):
        assert len(x) < 10
        return x.reshape(-1, 2).sum(1)

    model = export(pairs, normal(4))
    model.assert_matches(normal(2)), model.assert_matches(normal(8))
    for batch in (0, 1, 3, 12):
        with pytest.raises(Exception, match=r"pairs was not exported for this batch|Reshape"):
            model(normal(batch))


def test_a_division_by_zero_in_python_fails_in_the_model(export):
    model = export(lambda x: x * (1 / (len(x) - 5)), normal(3))
    model.assert_matches(normal(6))
    with pytest.raises(Exception, match="not exported"):
        model(normal(5))


def test_a_result_that_loses_an_axis_at_one_is_refused_there(export):
    with pytest.warns(RuntimeWarning, match="will fail for batch=1"):
        model = export(lambda x: x.squeeze(), normal(4, 3))
    model.assert_matches(normal(2, 3))
    with pytest.raises(Exception, match="not exported for this batch"):
        model(normal(1, 3))
    with pytest.raises(ValueError, match="numbers of axes for the examples"):
        export(lambda x: x.squeeze(), normal(1, 3))


def test_a_function_of_a_length_that_onnx_lacks_is_named(export):
    with pytest.raises(ValueError, match="ONNX cannot compute `gamma` of the length"):
        export(lambda x: x * math.gamma(len(x)), normal(3), dynamic_axes={"x": {0: "n"}})


def test_inputs_must_agree_on_the_batch(export):
    model = export(lambda a, b: a + b, normal(3), normal(3))
    with pytest.raises(Exception, match="differ in their batch axis"):
        model(normal(4), normal(1))


def test_the_batch_is_the_first_axis_that_can_be_free(export):
    def loss(weights, x, y):
        return np.mean((np.tanh(x @ weights["w"] + weights["b"]) - y) ** 2)

    weights = {"w": normal(5, 3), "b": normal(3)}
    model = export(jg.grad(loss), weights, normal(8, 5), normal(8, 3))
    assert model.inputs == {"weights.w": [5, 3], "weights.b": [3], "x": ["batch", 5], "y": ["batch", 3]}
    assert model.outputs == {"w": [5, 3], "b": [3]}
    for batch in (1, 2, 3, 5, 8, 100):
        model.assert_matches(weights, normal(batch, 5), normal(batch, 3))


def test_a_length_that_python_needs_is_fixed_with_a_warning_at_its_line(export):
    def stacked(x):
        return x * np.array([2.0] * len(x))

    with pytest.warns(RuntimeWarning, match="no free batch axis.*plain number") as caught:
        model = export(stacked, normal(3))
    assert caught[0].lineno == stacked.__code__.co_firstlineno + 1
    assert model.inputs == {"x": [3]}
    with pytest.raises(ValueError, match="plain number"):
        export(stacked, normal(3), dynamic_axes={"x": {0: "n"}})


@pytest.mark.parametrize(
    ("axes", "kind", "message"),
    [
        ({"z": {0: "n"}}, ValueError, r"the inputs are \['x', 'y'\]"),
        ({"x": {2: "n"}}, ValueError, "axis 2 cannot be free"),
        ({"x": [0]}, TypeError, "must name axes as"),
        ({"x": {"n": 0}}, TypeError, "must name axes as"),
        ({"x": {0: "n"}, "y": {0: "n"}}, ValueError, r"different lengths: \[2, 3\]"),
        ({"x": {0: "n", -2: "m"}}, ValueError, "one axis twice"),
        ({"x": {1: "n"}}, ValueError, "takes no other length"),
    ],
)
def test_bad_axes_are_named(export, axes, kind, message):
    with pytest.raises(kind, match=message):
        export(lambda x, y: x @ y, normal(2, 3), normal(3), dynamic_axes=axes)

import gc

import numba
import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, optim


def test_njit_code_gets_what_python_gets():
    def loss(pair, scale, power):
        return scale * np.sum(np.tanh(pair[0] @ pair[1]) ** power)

    a, b = normal(90, 300), normal(300, 70) / 20
    compiled = jg.jit(jg.value_and_grad(loss))
    native, expected = compiled.to_numba((a, b), 0.5, 2), compiled((a, b), 3.0, 2)
    del compiled
    gc.collect()
    assert_same(numba.njit(lambda a, b: native((a, b), 3.0, 2))(np.asfortranarray(a), b), expected)


def test_a_training_loop_runs_in_numba_and_a_bad_label_changes_nothing():
    found, x, labels = [], normal(6, 4), np.arange(6) % 3
    for in_numba in (False, True):
        weights = jg.Variable(normal(4, 3))
        step = optim.Adam([weights], lr=0.1).minimize(lambda x, y, weights=weights: nn.cross_entropy(x @ weights, y))
        step = step.to_numba(x, labels) if in_numba else step

        def train(step, x, labels):
            return [step(x, labels) for _ in range(5)]

        train = numba.njit(train) if in_numba else train
        losses = train(step, x, labels)
        with pytest.raises(IndexError, match=r"label 7 is out of range for 3 classes\n.*test_embedded.py"):
            train(step, x, labels + 5)
        found.append((losses, weights.numpy()))
    assert_same(*found)


def test_parallel_callers_take_turns():
    native = jg.jit(lambda x: (x[::-1] + 1).sum() * x.max()).to_numba(np.zeros(50))

    @numba.njit(parallel=True)
    def many(count):
        found = np.empty(count)
        for i in numba.prange(count):
            found[i] = native(np.full(50, float(i)))
        return found

    assert many(3000).tolist() == [50 * (i + 1) * i for i in range(3000)]


@pytest.mark.parametrize(
    ("x", "power"), [(np.ones(4), 2), (np.ones(3, np.float32), 2), (np.ones((3, 1)), 2), (np.ones(3), 3)]
)
def test_arguments_unlike_the_examples_are_refused(x, power):
    native = jg.jit(lambda x, power: x**power).to_numba(np.ones(3), 2)
    with pytest.raises(ValueError, match=r"must be (float64\[3\]|2), as in the example"):
        native(x, power)


def test_a_number_that_the_examples_dtype_cannot_hold_is_refused():
    native = jg.jit(lambda count: count + 1).to_numba(np.int8(1))
    assert native(5) == 6
    for count in (2.5, 300):
        with pytest.raises(ValueError, match=r"must be int8"):
            native(count)


def test_what_numba_cannot_pass_is_named():
    with pytest.raises(TypeError, match="no dicts"):
        jg.jit(lambda x: x["a"]).to_numba({"a": np.ones(2)})
    with pytest.raises(TypeError, match="not dict"):
        jg.jit(lambda x: {"a": x}).to_numba(np.ones(2))
    with pytest.raises(ValueError, match='needs backend="cpu"'):
        jg.jit(np.negative, "numpy").to_numba(1.0)


def test_a_call_back_into_python_is_refused():
    with pytest.raises(ValueError, match="returns to Python, for a callback"):
        jg.jit(lambda x: jg.callback(np.sin, x, x)).to_numba(np.ones(2))

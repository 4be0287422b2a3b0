"""Eager code has shorter ways than compiled code, forward and backward. They must give the same answers."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn

CASES = [
    lambda x, w: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    lambda x, w: np.mean(nn.relu(x @ w + w[0]) @ w[1] / 3) - w[1][-1] * w[0][0],
    lambda x, w: np.sum(np.sqrt(np.exp(-x)) * np.log1p(x * x) / np.cos(np.tanh(x)) + np.sin(x) * -0.0),
    lambda x, w: np.sum(np.where(x > 0, np.sqrt(x * 2), x) + np.log(1 / (1 + np.exp(-300 * x)))),
    lambda x, w: np.sum(x.sum(0, keepdims=True) * w + np.ones((3, 3), np.float32)) + np.sum(x[5:2]),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("loss", CASES)
def test_eager_gradients_are_those_of_compiled_code(loss, rows, dtype):
    both, args = jg.value_and_grad(loss, (0, 1)), (normal(rows, 3, dtype=dtype), normal(3, 3, dtype=dtype))
    assert_same(both(*args), jg.jit(both, "numpy")(*args), 3000 * np.finfo(dtype).eps)

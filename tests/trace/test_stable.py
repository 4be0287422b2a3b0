import numpy as np
import pytest
from oracles import assert_same

import jitgrad as jg
from jitgrad import nn


@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (lambda z: np.log(nn.softmax(z)), [0, 200], [-200, 0], [1, -1]),
        (lambda z: np.log(nn.softmax(z, axis=0)), [[0], [200]], [[-200], [0]], [[1], [-1]]),
        (lambda x: np.log(nn.sigmoid(x)), -300, -300, 1),
        (lambda x: 1 / (1 + np.exp(-x)), [-100, 0, 100], [0, 0.5, 1], [0, 0.25, 0]),
        (lambda x: (np.exp(x) + 1.0) ** -1, 100, 0, 0),
        (lambda x: np.log(1 / (1 + np.exp(-x))), -300, -300, 1),
        (nn.log_sigmoid, 0, -np.log(2), 0.5),
        (nn.logsumexp, [-np.inf, -np.inf], -np.inf, [0, 0]),
        (nn.logsumexp, [1000, 1000], 1000 + np.log(2), [0.5, 0.5]),
        (lambda x: np.logaddexp(x, 0), [-200, 0, 200], [0, np.log(2), 200], [0, 0.5, 1]),
    ],
)
def test_values_and_gradients_stay_finite_in_float32(transform, function, x, value, gradient):
    found = transform(lambda x: (function(x), jg.grad(lambda x: function(x).sum())(x)))(np.float32(x))
    assert_same(found, (np.float32(value), np.float32(gradient)))


def test_a_rewrite_does_not_hide_an_argument_from_its_gradient(transform):
    found = transform(lambda z: jg.grad(np.log)(nn.sigmoid(z)))(0.0)
    assert_same(found, 2.0)

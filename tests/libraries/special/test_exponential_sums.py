import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, eagerly, finite_differences, normal
from scipy.special import log_softmax, logsumexp, softmax

import jitgrad as jg

HARD = np.array([[0, -40, -50], [1000, 1000, 3], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [-np.inf, 0, 2]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_axes_and_dtypes(axis, dtype):
    def function(x):
        return logsumexp(x, axis), logsumexp(x, axis=axis, keepdims=True), softmax(x, axis), log_softmax(x, axis=axis)

    assert_matches_numpy(eagerly, function, (3 * normal(2, 3, 4)).astype(dtype))


def test_extremes_keep_their_digits(transform):
    found = transform(lambda x: logsumexp(x, 1, return_sign=True))(HARD)
    values = [np.exp(-40) + np.exp(-50), 1000 + np.log(2), -np.inf, np.inf, np.nan, np.logaddexp(0, 2)]
    np.testing.assert_allclose([np.asarray(x) for x in found], [values, [1, 1, 0, 1, np.nan, 1]], 1e-14)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("b", [2.0, [0, 1, 1], [1, -1, 0], [-3, 1, 1]])
def test_weights(b, signed):
    assert_matches_numpy(eagerly, lambda x: logsumexp(x, 1, b, return_sign=signed), HARD[[0, 5]])


def test_lists_scalars_and_complex_numbers():
    assert_matches_numpy(
        eagerly, lambda x: (logsumexp([x, 2 * x], axis=0), logsumexp(x[0]), logsumexp(x * 1j)), normal(3)
    )


def test_a_zero_weight_has_a_gradient(transform):
    def function(a, b):
        return logsumexp(a, b=b, return_sign=True)[0]

    a, b = np.array([3.0, 1, 0]), np.array([0.0, -2, 1])
    assert_same(transform(jg.grad(function, (0, 1)))(a, b), finite_differences(function, a, b), 1e-7)
    assert_same(jg.grad(function)(np.array([np.nan, 900, 0]), np.array([0.0, 0, 2])), np.array([0.0, 0, 1]))


def test_the_hessian():
    p = softmax(x := np.array([1.0, 1, -2]))
    assert_same(jg.hessian(logsumexp)(x), np.diag(p) - np.outer(p, p))

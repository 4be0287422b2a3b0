"""Higher derivatives through `eigh` divide rounding errors by powers of a gap. They are right, or not finite."""

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg

WEIGHTS, DIRECTION = normal(3, 3), normal(3, 3, seed=1)


def by_vectors(a):
    values, vectors = np.linalg.eigh((a + a.T) / 2)
    return ((vectors * values**4) @ vectors.T * WEIGHTS.astype(a.dtype)).sum()


def by_products(a):
    return (np.linalg.matrix_power((a + a.T) / 2, 4) * WEIGHTS).sum()


def derivative(function, order, a):
    def along(t):
        return function(a + t * DIRECTION.astype(a.dtype))

    for _ in range(order):
        along = jg.grad(along)
    return along(np.zeros((), a.dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_derivative_near_a_tie_is_right_or_not_finite(order, dtype):
    found = jg.jit(lambda a: derivative(by_vectors, order, a), "numpy")
    for gap in [0, *10.0 ** np.arange(-15, 1)]:
        a = (0.3 + 0.7 * np.eye(3) + np.diag([gap, 0, 0])).astype(dtype)
        if np.isfinite(value := found(a)) or gap == 1:
            assert value == pytest.approx(derivative(by_products, order, a.astype(float)), 0.02)


def test_the_gradient_outlasts_the_hessian(transform):
    a = 0.3 + 0.7 * np.eye(3) + np.diag([1e-10, 0, 0])
    gradient, hessian = transform(lambda a: (jg.grad(by_vectors)(a), jg.hessian(by_vectors)(a)))(a)
    np.testing.assert_allclose(gradient, jg.grad(by_products)(a), 1e-4)
    assert not np.isfinite(hessian).any()


def test_a_vector_far_from_a_near_tie_keeps_its_hessian():
    def top(a):
        return (np.linalg.eigh((a + a.T) / 2)[1][:, -1] ** 2 * WEIGHTS[0]).sum()

    a = 0.3 + 0.7 * np.eye(3) + np.diag([1e-8, 0, 0])
    expected = (top(a + 1e-4 * DIRECTION) - 2 * top(a) + top(a - 1e-4 * DIRECTION)) / 1e-8
    assert derivative(top, 2, a) == pytest.approx(expected, 1e-5)

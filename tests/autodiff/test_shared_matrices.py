"""Under `vmap`, a matrix that all examples share takes part in one product, and its gaps still stay where they are."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg

MATRIX, POINT = normal(16, 16) / 4, normal(16, seed=1)


def products(function, *args):
    return str(jg.jit(function, "numpy").program(*args)).count("matmul [")


@pytest.mark.parametrize("gap", [0.5, np.nan, np.inf])
@pytest.mark.parametrize("on_left", [True, False])
def test_a_gap_in_a_matrix_reaches_only_its_own_row_of_a_jacobian(transform, on_left, gap):
    matrix = MATRIX.copy()
    matrix[3, 5] = gap
    found = transform(jg.jacobian(lambda x, a: a @ x if on_left else x @ a.T, mode="reverse"))(POINT, matrix)
    assert_same(found, matrix)


def test_a_jacobian_through_a_loop_is_made_of_whole_products(transform):
    def last(x):
        return jg.scan(lambda h, _: (np.tanh(h @ MATRIX), None), x, length=3)[0]

    h, expected = POINT, np.eye(16)
    for _ in range(3):
        h = np.tanh(h @ MATRIX)
        expected = (1 - h * h)[:, None] * MATRIX.T @ expected
    assert_same(transform(jg.jacobian(last))(POINT), expected)
    assert products(jg.jacobian(last), POINT) > products(last, POINT)


def test_such_a_jacobian_has_a_gradient_for_the_matrix(transform):
    def total(a):
        return (jg.jacobian(lambda x: np.tanh(x @ a))(POINT) ** 2).sum()

    def by_hand(a):
        return ((a / np.cosh(POINT @ a) ** 2) ** 2).sum()

    assert_same(transform(jg.grad(total))(MATRIX), jg.grad(by_hand)(MATRIX), 1e-10)


@pytest.mark.parametrize("shape", [(30, 16), (30, 16, 2)])
def test_solves_that_share_a_matrix_have_its_gradient_in_one_product(transform, shape):
    a, sides = MATRIX + 3 * np.eye(16), normal(*shape)
    both = jg.grad(lambda a, b: (jg.vmap(np.linalg.solve, (None, 0))(a, b) ** 2).sum(), (0, 1))
    x = np.linalg.solve(a, sides.reshape(30, 16, -1))
    db = np.linalg.solve(a.T, 2 * x)
    assert_same(transform(both)(a, sides), (-(db @ x.mT).sum(0), db.reshape(shape)), 1e-10)
    assert products(both, a, sides) == 1

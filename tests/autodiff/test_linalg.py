"""The gradients of routines, against finite differences."""

import numpy as np
import pytest
from oracles import assert_same, finite_differences, normal

import jitgrad as jg
from jitgrad.autodiff import linalg
from jitgrad.linalg import solve_triangular

A = normal(2, 3, 3) / 2 + np.diag([2.0, 3, 4])
WITH_ZEROS = np.array([[2.0, 0, 3, -1, 0, 2], [0, 1, 2, 3, -2, 1]])

CASES = {
    "cumsum": (lambda x: np.cumsum(x, 0), WITH_ZEROS),
    "cumprod": (lambda x: np.cumprod(x, 1), WITH_ZEROS),
    "sort": (np.sort, A),
    "solve": (lambda a: np.linalg.solve(a[:, ::-1], a[0, :, :2] ** 2), A),
    "inv": (lambda a: np.linalg.inv(a[:, ::-1]), A),
    "det": (lambda a: np.linalg.det(a[:, ::-1]) / 10, A),
    "slogdet": (lambda a: np.linalg.slogdet(a[:, ::-1]).logabsdet, A),
    "cholesky": (np.linalg.cholesky, A),
    "eigh": (lambda a: np.linalg.eigh(a)[1] ** 2 * np.linalg.eigh(a)[0][..., None], A),
    "eigvalsh": (lambda a: np.linalg.eigvalsh(a, "U"), A),
    "triangular": (lambda a: solve_triangular(a, a[::-1]) + solve_triangular(a, a, "T", True, True), A),
}


def assert_right_to_second_order(transform, function, x):
    weights, direction = normal(*function(x).shape, seed=1), normal(*x.shape, seed=2)

    def loss(x):
        y = function(x)
        return (y * y * weights).sum()

    def slope(x):
        return (jg.grad(loss)(x) * direction).sum()

    found = transform(lambda x: (jg.grad(loss)(x), jg.grad(slope)(x)))(x)
    assert_same(found, finite_differences(loss, x) + finite_differences(slope, x), 1e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_gradients_are_right_to_second_order(transform, name):
    assert_right_to_second_order(transform, *CASES[name])


def test_choleskys_gradient_by_halves_is_the_same(monkeypatch):
    monkeypatch.setattr(linalg, "_LARGEST_WHOLE_FACTOR", 2)
    assert_right_to_second_order(lambda function: function, np.linalg.cholesky, normal(5, 5) / 2 + 3 * np.eye(5))


def test_a_gaussian_likelihood_has_its_closed_form_gradient(transform):
    points, y = normal(300), normal(300, seed=1)
    covariance = np.exp(-((points[:, None] - points) ** 2)) + np.eye(300)

    def loss(covariance, y):
        factor = np.linalg.cholesky((covariance + covariance.T) / 2)
        return (solve_triangular(factor, y, lower=True) ** 2).sum() / 2 + np.log(np.diagonal(factor)).sum()

    inverse = np.linalg.inv(covariance)
    assert_same(transform(jg.grad(loss))(covariance, y), (inverse - np.outer(inverse @ y, inverse @ y)) / 2, 1e-9)


def test_the_determinant_of_a_singular_matrix_has_a_gradient(transform):
    a = np.array([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 1, 2], [0, 3, 4], [0, 5, 7]], np.ones((3, 3)), A[0]])

    def total(a):
        return np.linalg.det(a).sum()

    assert_same(transform(jg.grad(total))(a), finite_differences(total, a)[0], 1e-7)


@pytest.mark.parametrize("shape", [(3, 3), (4, 40, 40), (40, 40), (300, 300)])
def test_a_column_of_zeros_has_its_cofactors_for_a_gradient(transform, shape):
    a = np.linalg.qr(normal(*shape))[0]
    column = np.arange(shape[-1]) == 1
    cofactors = np.linalg.det(a)[..., None, None] * a * column
    assert_same(transform(jg.grad(lambda a: np.linalg.det(a).sum()))(a * ~column), cofactors, 1e-9)


@pytest.mark.parametrize("name", ["cumprod", "sort", "solve", "det", "cholesky", "eigh", "triangular"])
def test_routines_and_their_gradients_run_under_vmap_and_in_loops(backend, name):
    function, x = CASES[name]
    gradient, stack = jg.grad(lambda x: (function(x) ** 2).sum()), np.stack([x, x * 1.5, x + 0.25])

    def both(stack):
        return jg.vmap(gradient)(stack), jg.scan(lambda carry, x: (carry, gradient(x)), 0.0, stack)[1]

    assert_same(jg.jit(both, backend)(stack), (np.stack(list(map(gradient, stack))),) * 2, 1e-9)


def test_equal_eigenvalues_have_a_finite_gradient(transform):
    assert_same(transform(jg.grad(lambda a: (np.linalg.eigh(a)[0] ** 2).sum()))(np.eye(3)), 2 * np.eye(3))

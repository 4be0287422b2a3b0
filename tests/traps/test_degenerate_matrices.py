"""Derivatives at tied eigenvalues and at singular matrices: right, or else not finite."""

import itertools

import numpy as np
import pytest
from oracles import assert_same, fetched, finite_differences, normal

import jitgrad as jg

ROTATION = np.linalg.qr(normal(3, 3))[0]
TIED = [0.3 + 0.7 * np.eye(3), np.eye(3), ROTATION @ np.diag([1.0, 1, 4]) @ ROTATION.T]


def of_matrix(function):
    def entry(a):
        w, v = np.linalg.eigh((a + a.T) / 2)
        return ((v * function(w)) @ v.T)[0, 1]

    return entry


def assert_right_or_not_finite(found, expected, tolerance):
    found = np.asarray(found)
    np.testing.assert_allclose(np.where(np.isfinite(found), found, expected), expected, atol=tolerance)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_function_of_a_matrix_has_no_wrong_gradient_at_a_tie(transform, mode):
    near = [ROTATION @ np.diag([1, 1 + 10.0**-k, 4]) @ ROTATION.T for k in range(4, 17)]
    stack, entry = np.stack([*near, *TIED]), of_matrix(np.log)
    found = fetched(transform(jg.vmap(jg.jacobian(entry, mode=mode)))(stack))
    assert_right_or_not_finite(found, [finite_differences(entry, a)[0] for a in stack], 1e-3)
    assert np.isfinite(found[:7]).all()


def test_eigenvalues_have_no_wrong_hessian_at_a_tie(transform):
    def total(a):
        return ((np.linalg.eigvalsh((a + a.T) / 2) - 1) ** 2).sum()

    expected = jg.hessian(lambda a: (((a + a.T) / 2 - np.eye(3)) ** 2).sum())(np.eye(3))
    found = fetched(transform(jg.vmap(jg.hessian(total)))(np.stack([*TIED, np.diag([1.0, 2, 3])])))
    assert_right_or_not_finite(found, [expected] * 4, 1e-9)
    assert_same(found[-1], expected)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_vector_has_its_gradient_while_other_eigenvalues_tie(transform, mode):
    def entry(a):
        top = np.linalg.eigh(a)[1][:, -1]
        return top[2] * (top[0] + 2 * top[1])

    stack = np.stack([np.diag([1.0, 1, 4]), TIED[0], TIED[2]])
    expected = np.stack([finite_differences(entry, a)[0] for a in stack])
    assert_same(transform(jg.vmap(jg.jacobian(entry, mode=mode)))(stack), expected, 1e-7)
    assert_same(transform(jg.jacobian(entry, mode=mode))(stack[0]), expected[0], 1e-7)
    curvature = finite_differences(lambda a: jg.grad(entry)(a).sum(), stack[2], step=1e-4)[0]
    assert_right_or_not_finite(transform(jg.grad(lambda a: jg.grad(entry)(a).sum()))(stack[2]), curvature, 1e-5)


def exact_derivative(a, *directions):
    """A determinant is linear in each row, so its derivative replaces one row for each direction."""
    total = 0
    for rows in itertools.permutations(range(len(a)), len(directions)):
        b = a.copy()
        for row, direction in zip(rows, directions):
            b[row] = direction[row]
        total += np.linalg.det(b)
    return total


def of_low_rank(side):
    products = [normal(side, rank) @ normal(rank, side, seed=1) for rank in range(side + 1)]
    near = [products[-2] + 10.0**-k * normal(side, side, seed=2) for k in (6, 10, 14)]
    counting = np.arange(1.0, side * side + 1).reshape(side, side)
    return np.stack([*products, *near, counting, np.eye(side, k=1), np.ones((side, side)), -np.eye(side)[::-1]])


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("side", [5, 1, 2, 3])
def test_a_determinant_has_its_hessian_at_any_rank(transform, side):
    stack, (u, v) = of_low_rank(side), normal(2, side, side, seed=3)

    def curvatures(a):
        def slope(a):
            return jg.jvp(np.linalg.det, (a,), (u,))[1]

        return (jg.hvp(np.linalg.det)(a, u) * v).sum(), (jg.grad(slope)(a) * v).sum()

    expected = np.array([exact_derivative(a, u, v) for a in stack], float)
    assert_same(transform(jg.vmap(curvatures))(stack), (expected, expected), 1e-9)


def test_the_whole_hessian_of_a_determinant():
    assert jg.hessian(np.linalg.det)(np.arange(1.0, 10).reshape(3, 3))[0, 0, 1, 1] == 9
    a, units = np.float32(of_low_rank(4)[3]), np.eye(16).reshape(16, 4, 4)
    expected = [[exact_derivative(a.astype(float), u, v) for u in units] for v in units]
    assert_same(jg.hessian(np.linalg.det)(a).reshape(16, 16), np.float32(expected), 1e-4)


def test_a_determinant_has_no_wrong_third_derivative():
    stack, (u, v, w) = of_low_rank(4), normal(3, 4, 4, seed=3)
    third = jg.grad(lambda a: (jg.hvp(np.linalg.det)(a, u) * v).sum())
    found = np.array([(third(a) * w).sum() for a in stack])
    assert_right_or_not_finite(found, [exact_derivative(a, u, v, w) for a in stack], 1e-8)
    assert np.isfinite(found[[4, -1]]).all()


def test_cofactors_are_right_where_the_determinant_is_out_of_range(transform):
    found = transform(jg.grad(np.linalg.det))(np.eye(4, dtype=np.float32) * np.float32(1e-12))
    np.testing.assert_allclose(np.asarray(found), np.eye(4) * 1e-36, rtol=1e-5)


def test_an_eigenvalue_has_its_hessian_while_others_tie():
    def top(a):
        return np.linalg.eigvalsh(a)[-1] ** 2

    for a in (np.diag([1.0, 1, 4]), TIED[0], TIED[2]):
        expected = finite_differences(lambda a: jg.grad(top)(a).sum(), a)[0]
        assert_same(jg.jit(jg.hessian(top), "numpy")(a).sum((0, 1)), expected, 1e-6)
        assert_same(jg.hvp(top)(a, np.ones((3, 3))), expected, 1e-6)

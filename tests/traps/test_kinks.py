"""Derivatives where a norm is zero: the first is zero, and the second is right or else NaN."""

import numpy as np
import pytest
from oracles import assert_same, fetched, finite_differences, normal

import jitgrad as jg

NORMS = {
    "norm": lambda d: np.linalg.norm(d, axis=-1),
    "sum": lambda d: np.sqrt(np.sum(d**2, -1)),
    "terms": lambda d: np.sqrt(sum(d[..., i] * d[..., i] for i in range(2))),
    "weighted": lambda d: (2 * np.mean(d * d * np.ones(2), -1)) ** 0.5,
    "clipped": lambda d: np.sqrt(np.maximum((d**2).sum(-1), 0)),
    "hypot": lambda d: np.hypot(d[..., 0], d[..., 1]),
    "std": lambda d: 2**0.5 * np.std(np.concatenate([d, -d], -1), -1),
    "abs": lambda d: abs(d).sum(-1),
    "order 3": lambda d: np.linalg.norm(d, 3, -1),
    "order 1.5": lambda d: np.linalg.norm(d, 1.5, -1),
}
MODES = [(outer, inner) for outer in ("forward", "reverse") for inner in ("forward", "reverse")]


def matern(r):
    s = 5**0.5 * r
    return (1 + s + s * s / 3) * np.exp(-s)


def hessians(function):
    return lambda x: [jg.jacobian(jg.jacobian(function, mode=inner), mode=outer)(x) for outer, inner in MODES]


@pytest.mark.parametrize("name", NORMS)
def test_a_function_of_a_norm_has_no_wrong_curvature_at_zero(name):
    def function(x):
        return matern(NORMS[name](x)) + np.cos(NORMS[name](x))

    def derivatives(x):
        return [jg.jacobian(function, mode=mode)(x) for mode in ("forward", "reverse")], hessians(function)(x)

    points = np.array([[0.0, 0], [0.3, -0.4]])
    slopes, curvatures = fetched(jg.jit(jg.vmap(derivatives), "numpy")(points))
    expected = np.stack([finite_differences(lambda x, i=i: jg.grad(function)(x)[i], points[1])[0] for i in range(2)])
    assert not np.array(slopes)[:, 0].any()
    for at_zero, elsewhere in curvatures:
        assert np.isnan(at_zero.diagonal()).all()
        assert_same(elsewhere, expected, 1e-7)


def test_no_higher_derivative_at_a_kink_is_finite():
    for function in (lambda x: np.cos(abs(x)), lambda x: np.cos(np.linalg.norm(x[None]))):
        assert np.isnan(jg.grad(jg.grad(jg.grad(jg.grad(function))))(0.0))


@pytest.mark.parametrize("name", ["norm", "terms", "hypot"])
@pytest.mark.parametrize(
    ("outer", "curvature"),
    [(lambda r: np.exp(-r * r), -2), (lambda r: r / 4 * r, 0.5), (lambda r: r**3 + r**2.5 + r**4, 0)],
)
def test_a_smooth_power_of_a_norm_has_its_curvature_at_zero(name, outer, curvature):
    assert_same(hessians(lambda x: outer(NORMS[name](x)))(np.zeros(2)), [curvature * np.eye(2)] * 4)


@pytest.mark.parametrize("name", NORMS)
def test_a_kernel_has_its_hessian_although_its_diagonal_distances_are_zero(name):
    def total(parameters):
        points = (normal(3, 2) + parameters[2] * normal(3, 2, seed=1)) / parameters[:2]
        r = NORMS[name](points[:, None] - points)
        return (matern(r) + np.exp(-r)).sum()

    at = np.array([0.7, 1.3, 0.2])
    expected = np.stack([finite_differences(lambda x, i=i: jg.grad(total)(x)[i], at)[0] for i in range(3)])
    assert_same(hessians(total)(at), [expected] * 4, 1e-6)


def test_a_kink_spoils_only_its_own_part_of_a_hessian(transform):
    found = np.asarray(transform(jg.hessian(lambda x: (abs(x) + x * x).sum()))(np.array([0.0, 2])))
    assert_same(found, np.array([[np.nan, 0], [0, 2]]))


def test_a_kink_that_is_not_selected_spoils_nothing(transform):
    def loss(x):
        huber = np.where(abs(x) < 1, 0.5 * x * x, abs(x) - 0.5)
        return (huber + np.maximum(abs(x) - 1, 0) ** 2).sum() + np.maximum(np.linalg.norm(x[:1]), 1)

    assert_same(transform(jg.hessian(loss))(np.array([0.0, 2])), np.diag([1.0, 2]))


def test_a_root_that_is_zero_through_its_weights_has_no_finite_slope(transform):
    def slopes(x):
        return jg.grad(lambda w: np.sqrt(np.sum(w * x**2)))(0.0), jg.grad(lambda x: np.sqrt(np.sum(x**2 * [1, -1])))(x)

    by_weight, cancelled = fetched(transform(slopes)(np.ones(2)))
    assert not np.isfinite(by_weight) and not np.isfinite(cancelled).all()


def test_every_backend_tells_a_zero_that_moves_from_one_that_does_not(transform):
    def function(x):
        return np.cos(np.linalg.norm(x[:1])) + np.exp(np.linalg.norm(x[1] * np.zeros(2))) * x[1] ** 2

    assert_same(transform(jg.hessian(function))(np.array([0.0, 2])), np.array([[np.nan, 0], [0, 2]]))


def test_the_absolute_value_of_squares_has_their_curvature(transform):
    def loss(x):
        return abs(x[0] * x[0]) + abs(3 * (x[1:] ** 2).sum() / 2) + abs(-2 * (x[0] + 1) ** 2)

    assert_same(transform(jg.hessian(loss))(np.zeros(2)), np.diag([6.0, 3]))


def multiplied_out(a, b):
    return np.sqrt(np.maximum((a**2).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))


def test_the_root_of_a_clipped_value_has_no_wrong_curvature_at_zero():
    points = np.array([[1.0, 2], [0, -1]])
    for found in hessians(lambda x: np.cos(multiplied_out(x[None], points)).sum())(points[0].copy()):
        assert np.isnan(found.diagonal()).all()
    for found in hessians(lambda x: np.cos(np.sqrt(np.maximum(x, 0))).sum())(np.array([0.0, -1])):
        assert_same(found, np.diag([np.nan, 0]))


def test_a_kernel_of_distances_that_are_multiplied_out_has_its_hessian():
    def total(scales, distances):
        points = np.array([[1.0, 2], [0, -1], [3, 0.5]]) / scales
        return matern(distances(points, points)).sum()

    at = np.array([0.5, 4])
    expected = jg.hessian(total)(at, lambda a, b: np.linalg.norm(a[:, None] - b, axis=-1))
    assert_same(hessians(lambda x: total(x, multiplied_out))(at), [expected] * 4, 1e-12)


def test_a_power_of_zero_has_no_wrong_mixed_derivative():
    for steep, flat in zip(*[hessians(lambda v: v[0] ** v[1])(np.array([0.0, b])) for b in (1, 2)]):
        assert not np.isfinite([steep[0, 1], steep[1, 0]]).any()
        assert_same(flat, np.diag([2.0, 0]))


def test_equal_bounds_take_the_whole_gradient_of_clip(transform):
    def loss(x, c):
        return np.clip(x, c, c).sum() + np.clip(x, 1, 1).sum()

    assert_same(transform(jg.grad(loss, (0, 1)))(np.arange(3.0), np.ones(3)), (np.zeros(3), np.ones(3)))


def test_a_product_in_range_has_its_gradient_whatever_its_parts_do():
    x = np.array([[1e-200, 1e200, 1e-200, 1e200], [1e-200, 1e150, 1e-200, 1e150], [2, 0, 3, 4]])
    expected = [[1e200, 1e-200, 1e200, 1e-200], [1e100, 1e-250, 1e100, 1e-250], [0, 24, 0, 0]]
    np.testing.assert_allclose(jg.grad(lambda x: x.prod(1).sum())(x), expected, rtol=1e-14)

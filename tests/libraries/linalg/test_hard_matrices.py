"""Ties, defective matrices, lost rank and wide scales: the answer is right, or it is not finite."""

import numpy as np
import pytest
import scipy.linalg as sl
from oracles import assert_same, eagerly, finite_differences, normal, raises_here

import jitgrad as jg

WEIGHTS, BASIS = normal(3, 3), np.linalg.qr(normal(3, 3, seed=1))[0]
JORDAN = np.array([[2.0, 1, 0], [0, 2, 1], [0, 0, 2]])
TIED = {"identity": np.eye(3), "pair": 0.3 + 0.7 * np.eye(3), "jordan": JORDAN, "turned": BASIS @ JORDAN @ BASIS.T}
SMOOTH = {
    "expm": sl.expm,
    "sqrtm": sl.sqrtm,
    "logm": sl.logm,
    "pinv": np.linalg.pinv,
    "polar": lambda a: sl.polar(a)[0],
    "lstsq": lambda a: np.linalg.lstsq(a, WEIGHTS)[0],
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.slow) if x == "logm" else x for x in SMOOTH])
def test_functions_are_smooth_at_ties_and_at_defective_matrices(name):
    def loss(a):
        return (SMOOTH[name](a).real * WEIGHTS).sum()

    def curvature(a):
        return jg.jvp(jg.grad(loss), (a,), (BASIS,))

    compiled = jg.jit(curvature, "numpy")
    for a in TIED.values():
        gradient, change = compiled(a)
        assert_same(gradient, finite_differences(loss, a, step=1e-5)[0], 1e-6)
        assert_same(change, (compiled(a + 1e-5 * BASIS)[0] - compiled(a - 1e-5 * BASIS)[0]) / 2e-5, 1e-6)


@pytest.mark.parametrize("a", [BASIS, 0.3 + 0.7 * np.eye(3), np.ones((4, 3)), np.zeros((2, 3))])
def test_symmetric_functions_of_singular_values_have_gradients_at_ties(a):
    assert_same(jg.grad(lambda a: (np.linalg.svdvals(a) ** 4).sum())(a), 4 * a @ a.T @ a, 1e-12)
    assert_same(jg.grad(lambda a: (np.linalg.svd(a)[1] ** 2).sum())(a), 2 * a, 1e-12)


def test_tied_singular_vectors_have_no_finite_gradient_and_the_others_have_theirs():
    def loss(a, i):
        return (np.linalg.svd(a)[2][i] ** 2 * WEIGHTS[0]).sum()

    a = 0.3 + 0.7 * np.eye(3)
    first, second = (jg.grad(loss)(a, i) for i in range(2))
    assert_same(first, finite_differences(lambda a: loss(a, 0), a)[0], 1e-7)
    assert not np.isfinite(second).any()


def test_the_null_vector_of_an_exact_fit_has_a_gradient():
    def loss(a):
        return (np.linalg.svd(a)[2][-1] ** 2 * WEIGHTS[0]).sum()

    a = normal(6, 2) @ normal(2, 3)
    assert_same(jg.grad(loss)(a), finite_differences(loss, a)[0], 1e-7)
    assert not np.isfinite(jg.grad(lambda a: np.linalg.svd(a, False)[0][0, -1])(a)).any()


@pytest.mark.parametrize("name", TIED)
def test_eigenvalues_have_gradients_unless_the_matrix_is_defective(name):
    found = jg.grad(lambda a: (np.linalg.eigvals(a) ** 3).sum().real)(a := TIED[name])
    if name in ("identity", "pair"):
        assert_same(found, 3 * (a @ a).T, 1e-12)
    else:
        assert np.isnan(found).all()


def test_gradients_that_do_not_exist_are_not_finite():
    flat = normal(4, 2) @ normal(2, 3)
    for function, a in [
        (lambda a: np.linalg.qr(a)[0], flat),
        (lambda a: sl.polar(a)[0], flat),
        (lambda a: np.linalg.qr(a, "complete")[0][:, 2], np.eye(3, 2)),
        (lambda a: np.linalg.svd(a)[0][:, -1], normal(5, 3)),
        (lambda a: np.linalg.eig(a)[1], np.eye(3)),
        (sl.sqrtm, np.diag([1.0, 0.0])),
        (sl.logm, np.diag([1.0, 0.0])),
    ]:
        assert not np.isfinite(jg.grad(lambda a, function=function: np.sin(function(a)).sum())(a)).all()


@pytest.mark.parametrize("a", [np.ones((4, 3)), np.zeros((4, 3)), np.eye(4, 3) * [1, 1e-20, 2], normal(4, 3)])
def test_lost_rank_gives_what_numpy_gives(a):
    def everything(a, b):
        return (
            np.linalg.lstsq(a, b),
            np.linalg.pinv(a),
            np.linalg.matrix_rank(a),
            sl.pinv(a, return_rank=True)[0],
            np.linalg.matrix_rank(a, 0.5),
        )

    for run in (eagerly, lambda f: jg.jit(f, "numpy")):
        assert_same(run(everything)(a, normal(4)), everything(a, normal(4)), 1e-12)


def test_singular_matrices_have_an_infinite_condition_number():
    def conditions(a):
        return [np.linalg.cond(a, p) for p in (None, 1, "fro")]

    a = np.stack([np.diag([1.0, 0]), np.zeros((2, 2)), np.eye(2)])
    assert_same(eagerly(conditions)(a), conditions(a))


def test_an_ill_conditioned_fit_keeps_its_digits():
    x = np.linspace(0, 1, 40)
    np.testing.assert_allclose(np.polyval(eagerly(np.polyfit)(x, np.exp(x), 13), x), np.exp(x), 1e-13)


def test_dtypes_follow_the_values_from_call_to_call():
    def results(a):
        return np.linalg.eig(a), sl.eig(a), sl.sqrtm(a), sl.logm(a)

    compiled = jg.jit(results, "numpy")
    for a in ([[2.0, 1], [0, 3]], [[1.0, -2], [2, 1]], [[-1.0, 1], [0, 3]]):
        assert_same(compiled(np.array(a)), results(np.array(a)), 1e-12)


def test_under_vmap_no_dtype_or_shape_follows_the_values():
    a = np.stack([np.diag([1.0, 4]), np.diag([1.0, -1])])
    assert_same(jg.vmap(np.linalg.eigvals)(a), np.linalg.eigvals(a) + 0j)
    residuals = jg.vmap(lambda a: np.linalg.lstsq(a, np.arange(3.0))[1])(np.stack([np.eye(3, 2), np.ones((3, 2))]))
    assert_same(residuals, np.array([[4], [np.nan]]))
    with pytest.raises(np.linalg.LinAlgError, match="make it complex first"):
        jg.vmap(sl.sqrtm)(a)


@pytest.mark.parametrize(
    "a",
    [
        1e-12 * WEIGHTS,
        40 * (WEIGHTS - WEIGHTS.T),
        np.array([[1, 1e8], [0, -1]]),
        -1e3 * WEIGHTS @ WEIGHTS.T,
        np.eye(3, k=1),
    ],
)
def test_the_exponential_at_any_scale(a):
    assert_same(eagerly(sl.expm)(a), sl.expm(a), 1e-11)
    direction = normal(*a.shape, seed=2)
    expected = sl.expm_frechet(a, direction)[1]
    np.testing.assert_allclose(jg.jvp(sl.expm, (a,), (direction,))[1], expected, 0, 1e-7 * abs(expected).max())


def test_each_exponential_of_a_stack_has_its_own_scale():
    a = np.stack([1e-3 * WEIGHTS, 30 * WEIGHTS, np.full((3, 3), np.nan)])
    np.testing.assert_allclose(eagerly(sl.expm)(a), [*sl.expm(a[:2]), a[2]], 1e-11)


@pytest.mark.parametrize(
    "a", [np.eye(3) + 1e-11 * WEIGHTS, np.diag([1e-15, 1, 1e15]) + np.eye(3, k=1), 1e-100 * JORDAN]
)
def test_the_logarithm_at_any_scale(a):
    expected = (a - np.eye(3)) if abs(a - np.eye(3)).max() < 1e-9 else sl.logm(a)
    np.testing.assert_allclose(eagerly(sl.logm)(a), expected, 0, 1e-10 * abs(expected).max())


@pytest.mark.parametrize(
    "a", [normal(7, 7), normal(1, 1) ** 2, -JORDAN, np.diag([4.0, 0, 0]), np.ones((3, 3)), 1e-90 * normal(5, 5)]
)
def test_the_principal_square_root(a):
    root = eagerly(sl.sqrtm)(a)
    np.testing.assert_allclose(root @ root, a, 0, 1e-13 * abs(a).max())
    if np.linalg.matrix_rank(a) == len(a):
        np.testing.assert_allclose(root, sl.sqrtm(a), 0, 1e-13 * abs(root).max())


def test_a_matrix_with_no_square_root_gives_nan():
    assert np.isnan(eagerly(sl.sqrtm)(np.eye(2, k=1))).any()


def test_a_complex_determinant_has_its_hessian_at_a_singular_matrix():
    a = normal(4, 3, dtype=complex) @ normal(3, 4, dtype=complex)
    jg.check_grads(np.linalg.det, [a], 2, ["reverse"])


def test_a_long_band_costs_memory_in_proportion():
    def loss(band, b):
        return (sl.solve_banded((2, 1), band, b) ** 2).sum() + sl.solveh_banded(band[:2], b).sum()

    band, b = normal(4, 200_000) / 9 + np.array([[0], [3], [0], [0]]), normal(200_000)
    gradient, step = jg.grad(loss)(band, b), 1e-6 * normal(4, 200_000, seed=1)
    assert (gradient * step).sum() == pytest.approx((loss(band + step, b) - loss(band - step, b)) / 2, 1e-5)


def test_signs_and_subsets_of_scipys_own_driver():
    def results(a):
        return sl.eigh(a), sl.eigh(a, subset_by_value=(-1, 1)), sl.eigvalsh(a, subset_by_value=(50, 60))

    assert_same(eagerly(results)(normal(7, 7)), results(normal(7, 7)), 1e-12)


def test_bases_whose_shape_follows_the_rank():
    def bases(a, b):
        return sl.orth(a @ b), sl.null_space(a @ b) ** 2

    args = normal(4, 2), normal(2, 3)
    assert_same(jg.jit(bases, "numpy")(*args), bases(*args), 1e-12)
    jg.check_grads(bases, args, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_estimate_of_the_error_beside_a_root():
    root, estimate = eagerly(lambda a: sl.sqrtm(a, disp=False))(JORDAN)
    assert_same((root @ root, estimate), (JORDAN, np.float64(0)))


def test_empty_matrices():
    def results(a):
        return np.linalg.svd(a), np.linalg.qr(a), np.linalg.pinv(a), sl.expm(a[:0]), sl.block_diag(a, np.ones((1, 1)))

    assert_same(eagerly(results)(np.zeros((3, 0))), results(np.zeros((3, 0))))


@pytest.mark.parametrize(
    ("function", "a", "kind", "message"),
    [
        (lambda a: np.linalg.svd(a), np.full((2, 2), np.nan), np.linalg.LinAlgError, "NaN or infinite"),
        (lambda a: np.linalg.eigvals(a), np.full((2, 2), np.inf), np.linalg.LinAlgError, "NaN or infinite"),
        (lambda a: np.linalg.eig(a), np.ones((2, 3)), np.linalg.LinAlgError, "square"),
        (lambda a: sl.lu_factor(a), np.full((2, 2), np.nan), ValueError, "infs or NaNs"),
        (lambda a: sl.lu_solve((a, np.array([0, 5])), a), np.eye(2), ValueError, "no row 5"),
        (lambda a: sl.solve_banded((1, 1), a, a[0]), np.zeros((3, 4)), np.linalg.LinAlgError, "singular"),
        (lambda a: sl.solve_banded((2, 1), a, a[0]), np.zeros((3, 4)), ValueError, "3 rows"),
        (lambda a: sl.solveh_banded(a, a[0]), -np.ones((2, 4)), np.linalg.LinAlgError, "positive definite"),
        (lambda a: sl.eig(a, a), np.eye(2), jg.TraceError, "eig does not support this b="),
        (lambda a: sl.eig(a, left=True), np.eye(2), jg.TraceError, "left="),
        (lambda a: np.linalg.qr(a, "raw"), np.eye(2), jg.TraceError, "mode='raw'"),
        (lambda p: np.roots(p), np.arange(3.0), ValueError, "first coefficient"),
    ],
)
def test_bad_input_is_named(function, a, kind, message):
    with raises_here(kind, message):
        jg.jit(function, "numpy")(a)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("shape", [(2, 5), (3, 3), (9, 4), (1, 1)])
def test_small_stacks_of_any_rank_and_scale(shape, backend):
    def results(a):
        return np.linalg.svdvals(a), np.linalg.pinv(a)

    a = normal(12, *shape)
    a[1], a[2], a[3], a[4], a[5] = 0, 1, np.eye(*shape), 1e-170 * a[4], 1e170 * a[5]
    a[6, :, 0] *= 1e-8
    for found, expected in zip(jg.jit(results, backend)(a), results(a)):
        for x, y in zip(np.asarray(found), expected):
            np.testing.assert_allclose(x, y, 0, 1e-7 * abs(y).max())
        np.testing.assert_allclose(found[7:], expected[7:], 0, 1e-13 * abs(expected[7:]).max())


@pytest.mark.slow
def test_inside_a_loop_and_a_branch(backend):
    def orthogonalised(a):
        for _ in range(100):
            q, r = np.linalg.qr(a) if a[0, 0] > 0 else np.linalg.qr(a.T)
            a = q + 0.1 * r
        return (a * WEIGHTS).sum()

    found = jg.jit(jg.value_and_grad(orthogonalised), backend)(WEIGHTS)
    assert_same(found, (orthogonalised(WEIGHTS), finite_differences(orthogonalised, WEIGHTS)[0]), 1e-6)

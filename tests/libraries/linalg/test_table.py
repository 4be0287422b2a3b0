"""Each spelling gives the library's own values, and derivatives that finite differences confirm."""

import itertools

import numpy as np
import optree
import pytest
import scipy.linalg as sl
from oracles import eagerly, normal

import jitgrad as jg

SQUARE, TALL, WIDE = (4, 4), (6, 3), (3, 5)


def definite(a):
    return a @ a.conj().mT + np.eye(a.shape[-2], dtype=a.dtype)


def stable(a):
    return a / 8 - np.eye(a.shape[-1], dtype=a.dtype) / 2


def band(a):
    return a / 4 + np.array([[0], [0], [3]], a.dtype)


def riccati(solve):
    return lambda a, b, q, r: solve(a, b, definite(q), definite(r)), SQUARE, (4, 2), SQUARE, (2, 2)


CASES = {
    "svd": (np.linalg.svd, SQUARE),
    "svd tall": (lambda a: np.linalg.svd(a, full_matrices=False), TALL),
    "svd wide": (lambda a: np.linalg.svd(a, False), WIDE),
    "svd very wide": (lambda a: np.linalg.svd(a, False), (2, 9)),
    "svd null vector": (lambda a: np.linalg.svd(a.real), (3, 4)),
    "svd hermitian": (lambda a: np.linalg.svd(a, hermitian=True), SQUARE),
    "svdvals": (np.linalg.svdvals, WIDE),
    "gesvd": (lambda a: sl.svd(a, False, lapack_driver="gesvd"), TALL),
    "cond": (
        lambda a: [np.linalg.cond(a), np.linalg.cond(a, -2), np.linalg.cond(a, 1), np.linalg.cond(a, "fro")],
        SQUARE,
    ),
    "polar": (sl.polar, TALL),
    "polar left": (lambda a: sl.polar(a, "left"), WIDE),
    "procrustes": (sl.orthogonal_procrustes, TALL, TALL),
    "qr": (np.linalg.qr, TALL),
    "qr wide": (np.linalg.qr, WIDE),
    "qr complete": (lambda a: np.linalg.qr(a, "complete"), TALL),
    "qr pivoted": (lambda a: sl.qr(a, pivoting=True), WIDE),
    "qr r": (lambda a: (np.linalg.qr(a, "r"), sl.qr(a, mode="r")), TALL),
    "pinv": (np.linalg.pinv, TALL),
    "pinv wide": (sl.pinv, WIDE),
    "pinv truncated": (lambda a: np.linalg.pinv(a, 0.6), TALL),
    "pinv deficient": (lambda a, b: sl.pinv(a @ b), (5, 2), (2, 4)),
    "pinvh": (lambda a: sl.pinvh(a, lower=False), SQUARE),
    "lstsq": (np.linalg.lstsq, TALL, (6,)),
    "lstsq wide": (np.linalg.lstsq, WIDE, (3, 2)),
    "lstsq truncated": (lambda a, b: sl.lstsq(a, b, 0.6)[0], TALL, (6, 2)),
    "polyfit": (lambda x, y: np.polyfit(x.real, y.real, 2, cov=True), (7,), (7,)),
    "eig": (lambda a: tuple(x + 0j for x in np.linalg.eig(a)), (5, 5)),
    "eigvals": (sl.eigvals, SQUARE),
    "roots": (lambda p: np.roots(p) + 0j, (5,)),
    "eigh": (np.linalg.eigh, SQUARE),
    "eigh upper": (lambda a: sl.eigh(a, lower=False, driver="evd"), SQUARE),
    "eigh squared": (lambda a: sl.eigh(a)[1] ** 2, SQUARE),  # its signs jump with the last digits of the matrix
    "eigh ev": (lambda a: sl.eigh(a, driver="ev"), SQUARE),
    "eigh subset": (lambda a: sl.eigh(a, subset_by_index=[1, 2]), SQUARE),
    "eigh general": (lambda a, b: sl.eigh(a, definite(b)), SQUARE, SQUARE),
    "eigh type 2": (lambda a, b: sl.eigh(a, definite(b), type=2, lower=False), SQUARE, SQUARE),
    "eigh type 3": (lambda a, b: sl.eigh(a, definite(b), type=3, subset_by_index=(0, 1)), SQUARE, SQUARE),
    "eigvalsh": (
        lambda a, b: (np.linalg.eigvalsh(a), sl.eigvalsh(a, definite(b), subset_by_index=(0, 0))),
        SQUARE,
        SQUARE,
    ),
    "eigh_tridiagonal": (lambda d, e: sl.eigh_tridiagonal(d.real, e.real, False, "i", (0, 1)), (5,), (4,)),
    "lu": (sl.lu, TALL),
    "lu wide": (lambda a: (sl.lu(a, True), sl.lu(a, p_indices=True)), WIDE),
    "lu_solve": (lambda a, b: [sl.lu_solve(sl.lu_factor(a), b, i) for i in range(3)], SQUARE, (4,)),
    "cholesky": (lambda a: (sl.cholesky(definite(a)), np.linalg.cholesky(definite(a))), SQUARE),
    "cho_solve": (lambda a, b: sl.cho_solve(sl.cho_factor(definite(a)), b), SQUARE, (4, 2)),
    "solve": (lambda a, b: (np.linalg.solve(a, b), sl.solve(a, b), sl.inv(a)), SQUARE, (4,)),
    "solve pos": (lambda a, b: sl.solve(definite(a), b, assume_a="pos", lower=True), SQUARE, (4,)),
    "solve sym": (lambda a, b: [sl.solve(a, b, assume_a=x) for x in ("sym", "diagonal", "tridiagonal")], SQUARE, (4,)),
    "solve her": (lambda a, b: sl.solve(a + a.conj().T, b, assume_a="her"), SQUARE, (4,)),
    "solve_triangular": (lambda a, b: [sl.solve_triangular(a, b, x) for x in "NTC"], SQUARE, (4, 2)),
    "det": (lambda a: (np.linalg.det(a), np.linalg.det(a[:3, :3]), np.linalg.slogdet(a), sl.det(a)), SQUARE),
    "tensorsolve": (lambda a, b: (np.linalg.tensorsolve(a, b), np.linalg.tensorinv(a)), (2, 2, 4), (2, 2)),
    "tridiagonal": (lambda a, b: sl.solve_banded((1, 1), a, b), (3, 6), (6,)),
    "solve_banded": (lambda a, b: sl.solve_banded((1, 2), a, b), (4, 6), (6, 2)),
    "solveh_banded": (lambda a, b: sl.solveh_banded(band(a), b), (3, 6), (6,)),
    "solveh_banded lower": (lambda a, b: sl.solveh_banded(band(a)[::-1], b, lower=True), (3, 6), (6, 2)),
    "solve_toeplitz": (lambda c, r, b: sl.solve_toeplitz((c, r), b), (4,), (4,), (4,)),
    "sylvester": (sl.solve_sylvester, SQUARE, (3, 3), (4, 3)),
    "lyapunov": (lambda a, q: sl.solve_continuous_lyapunov(stable(a), q), SQUARE, SQUARE),
    "discrete lyapunov": (lambda a, q: sl.solve_discrete_lyapunov(stable(a), q), SQUARE, SQUARE),
    "bilinear lyapunov": (lambda a, q: sl.solve_discrete_lyapunov(stable(a), q, "bilinear"), SQUARE, SQUARE),
    "continuous riccati": riccati(sl.solve_continuous_are),
    "discrete riccati": riccati(sl.solve_discrete_are),
    "descriptor": (lambda a, e: sl.solve_discrete_are(a, a, a @ a.conj().T, definite(e), e, a / 9), (2, 2), (2, 2)),
    "expm": (sl.expm, SQUARE),
    "sqrtm": (lambda a: sl.sqrtm(-stable(a)) + 0j, SQUARE),
    "logm": (lambda a: sl.logm(-stable(a)) + 0j, SQUARE),
    "power": (lambda a: sl.fractional_matrix_power(-stable(a), 0.3) + 0j, (3, 3)),
    "cosm": (lambda a: (sl.cosm(a), sl.tanhm(a)), (3, 3)),
    "toeplitz": (lambda c, r: (sl.toeplitz(c), sl.toeplitz(c, r), sl.circulant(c), sl.companion(c)), (4,), (3,)),
    "hankel": (lambda c, r: (sl.hankel(c), sl.hankel(c, r), sl.diagsvd(r, 3, 4)), (4,), (3,)),
    "block_diag": (lambda a, b: (sl.block_diag(a, b[0], b), sl.khatri_rao(a, b)), TALL, (2, 3)),
}


def arguments(shapes, dtype, seed=0):
    return [normal(*shape, dtype=dtype, seed=10 * seed + i) for i, shape in enumerate(shapes)]


def flat(function):
    return lambda *args: optree.tree_leaves(function(*args))


def assert_close(found, expected, tolerance):
    for a, b in zip(found, map(np.asarray, expected), strict=True):
        assert np.shape(a) == b.shape and np.asarray(a).dtype.kind == b.dtype.kind
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(initial=1))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("name", CASES)
def test_values_are_the_librarys(name, dtype):
    function, *shapes = CASES[name]
    args = arguments(shapes, dtype)
    assert_close(optree.tree_leaves(eagerly(function)(*args)), flat(function)(*args), 1e-11)


@pytest.mark.parametrize("name", CASES)
def test_single_precision_stays_single(name):
    function, *shapes = CASES[name]
    args = arguments(shapes, np.float32)
    found, expected = optree.tree_leaves(eagerly(function)(*args)), flat(function)(*args)
    assert_close(found, expected, 2e-4)
    assert name in ("det", "polyfit") or all(np.finfo(x.dtype).bits == 32 for x in found if x.dtype.kind != "i")


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, dtype):
    function, *shapes = CASES[name]
    jg.check_grads(flat(function), arguments(shapes, dtype), 1, ["reverse"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "mode"), [(np.float64, "forward"), (np.complex128, "reverse")])
@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(name, dtype, mode):
    function, *shapes = CASES[name]
    jg.check_grads(flat(function), arguments(shapes, dtype), 2, [mode])


@pytest.mark.slow
@pytest.mark.sampled(every=38)
@pytest.mark.parametrize(("name", "dtype"), list(zip(CASES, itertools.cycle([np.float64, np.complex128]))))
def test_compiled_values_and_gradients_under_vmap(name, dtype, backend):
    function, *shapes = CASES[name]

    def loss(*args):
        return sum(np.sin(x.real + 2 * x.imag).sum() for x in optree.tree_leaves(function(*args)))

    examples, every = [arguments(shapes, dtype, seed) for seed in range(2)], tuple(range(len(shapes)))
    expected = [flat(jg.value_and_grad(loss, every))(*args) for args in examples]

    def total(*stacks):
        return (losses := jg.vmap(loss)(*stacks)).sum(), losses

    compiled = jg.jit(jg.value_and_grad(total, every, has_aux=True), backend)
    (_, losses), gradients = compiled(*map(np.stack, zip(*examples)))
    assert_close([losses, *gradients], map(np.stack, zip(*expected)), 1e-9)

"""Linear algebra, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from oracles import assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad.linalg import solve_triangular

# Single and batched, on either side of the sizes at which libraries, and their batched calls, take over.
SHAPES = [(1, 1), (3, 3), (2, 3, 4, 4), (700, 5, 5), (3, 20, 20), (70, 70), (2, 260, 260)]
TOLERANCES = {"float32": 2e-3, "float64": 1e-9}


def regular(shape, dtype=np.float64):
    """Well conditioned, but in need of pivoting."""
    return (np.linalg.qr(normal(*shape))[0] * np.linspace(0.8, 1.2, shape[-1])).astype(dtype)


def definite(shape, dtype=np.float64):
    """Only its lower triangle is that of a positive definite matrix."""
    a = regular(shape)
    return (np.tril(a @ a.mT) + np.triu(normal(*shape), 1)).astype(dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_what_rests_on_lu_matches_numpy(transform, dtype):
    def function(a, b):
        solutions = np.linalg.solve(a, b), np.linalg.solve(a, b[(0,) * (b.ndim - 2)][:, 0])
        return *solutions, np.linalg.inv(a), np.linalg.det(a), np.linalg.slogdet(a)

    for shape in SHAPES:
        args = regular(shape, dtype), normal(*shape[:-1], 2, dtype=dtype)
        assert_same(transform(function)(*args), function(*args), TOLERANCES[dtype], str(shape))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_symmetric_factors_read_one_triangle_and_match_numpy(transform, dtype):
    def function(a):
        values, vectors = np.linalg.eigh(a)
        rebuilt = vectors * values[..., None, :] @ vectors.mT  # which is blind to each vector's sign
        factors = np.linalg.cholesky(a), np.linalg.cholesky(a.mT, upper=True)
        return *factors, values, rebuilt, np.linalg.eigvalsh(a.mT, "U")

    for shape in SHAPES:
        a = definite(shape, dtype)
        assert_same(transform(function)(a), function(a), TOLERANCES[dtype], str(shape))


@pytest.mark.parametrize(("shape", "columns"), [((4, 4), 3), ((3, 4, 4), 1), ((40, 40), 1), ((2, 40, 40), 3)])
def test_triangular_solves_read_only_their_triangle(transform, shape, columns):
    a, b, eye = normal(*shape) / 8 + 2 * np.eye(shape[-1]), normal(*shape[:-1], columns), np.eye(shape[-1])
    cases = list(itertools.product([0, "T"], [False, True], [False, True]))
    expected = []
    for trans, lower, unit in cases:
        triangle = np.tril(a) if lower else np.triu(a)
        triangle = np.where(eye * unit, 1, triangle)
        expected.append(np.linalg.solve(triangle.mT if trans else triangle, b))
    assert_same(transform(lambda a, b: [solve_triangular(a, b, *case) for case in cases])(a, b), expected, 1e-10)


def test_a_triangular_solve_takes_plain_arrays_as_scipy_does():
    scipy = pytest.importorskip("scipy.linalg")
    a, b = [[2, 1], [7, 4]], [1, 2]
    for options in ({}, {"lower": True, "trans": "C"}, {"unit_diagonal": True, "check_finite": False}):
        assert_same(solve_triangular(a, b, **options), scipy.solve_triangular(a, b, **options))


def test_batches_broadcast_and_dtypes_promote(transform):
    def function(a, b, integers):
        pairs = [(a[0, 0], b), (a, b), (a, b[0]), (a.astype(np.float32), integers)]
        return [np.linalg.solve(*pair) for pair in pairs], np.linalg.det(integers)

    args = regular((2, 1, 3, 3)), normal(4, 3, 2), np.array([[2, 0, 1], [1, 3, 0], [0, 1, 4]], np.int8)
    assert_same(transform(function)(*args), function(*args), 1e-6)


@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3)])
def test_empty_input_gives_numpys_result(transform, shape):
    def function(a):
        names = "inv", "det", "slogdet", "cholesky", "eigh", "eigvalsh"
        return [getattr(np.linalg, name)(a) for name in names], np.linalg.solve(a, a)

    assert_same(transform(function)(np.zeros(shape)), function(np.zeros(shape)))


@pytest.mark.parametrize("side", [3, 20])
def test_a_singular_matrix_has_a_zero_determinant(transform, side):
    a = regular((4, side, side))
    a[0, :, 0], a[1, 1], a[2] = 0, 0, 0

    def function(a):
        return np.linalg.det(a), np.linalg.slogdet(a), np.linalg.det(a[0])

    assert_same(transform(function)(a), function(a), 1e-10)


@pytest.mark.parametrize("rows", [slice(None), 0, -1])
@pytest.mark.parametrize("side", [3, 20])
def test_nan_passes_through_lu(transform, side, rows):
    a = regular((2, side, side))
    a[1, rows, 1] = np.nan
    inverse, single = fetched(transform(lambda a: (np.linalg.inv(a), np.linalg.det(a[1])))(a))
    assert np.isfinite(inverse[0]).all() and np.isnan(inverse[1]).any() and np.isnan(single)


@pytest.mark.parametrize("shape", [(3, 3), (3, 20, 20)])
@pytest.mark.parametrize(
    ("function", "entry", "problem"),
    [
        (np.linalg.cholesky, -1, "is not positive definite"),
        (np.linalg.cholesky, np.nan, "is not positive definite"),
        (np.linalg.inv, 0, "is singular"),
        (lambda a: np.linalg.solve(a, a), 0, "is singular"),
        (lambda a: solve_triangular(a, a), 0, "is singular"),
        (np.linalg.eigvalsh, np.inf, "has NaN or infinite entries"),
    ],
)
def test_a_bad_matrix_raises_and_leaves_state_alone(backend, shape, function, entry, problem):
    total, good = jg.Variable(np.zeros(())), np.broadcast_to(np.eye(shape[-1]), shape).copy()

    @jg.jit(backend=backend)
    def step(a):
        total.assign(total + 1)
        return function(a)

    bad = good.copy()
    bad.reshape(-1)[-1] = entry
    with raises_here(LinAlgError, f"{'matrix 2 of the stack' if len(shape) > 2 else 'the matrix'} {problem}"):
        fetched(step(bad))
    assert total.numpy() == 0
    fetched(step(good))
    assert total.numpy() == 1


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda a: np.linalg.inv(a[:2]), LinAlgError, r"square matrices.*\(2, 3\)"),
        (lambda a: np.linalg.cholesky(a[0]), LinAlgError, r"square matrices.*\(3,\)"),
        (lambda a: np.linalg.solve(a, a[:2]), ValueError, r"\(3, 3\).*\(2, 3\)"),
        (lambda a: np.linalg.eigh(a, "X"), ValueError, "UPLO"),
        (lambda a: solve_triangular(a, a, trans="X"), ValueError, "trans"),
    ],
)
def test_bad_arguments_are_named(function, kind, message):
    with raises_here(kind, message):
        jg.jit(function, "numpy")(normal(3, 3))


def test_one_factorisation_serves_every_use_of_a_matrix():
    def loss(a, b):
        return b @ np.linalg.solve(a, b) + np.linalg.slogdet(a).logabsdet

    program = jg.jit(jg.grad(loss), "numpy").program(regular((3, 3)), normal(3))
    assert [getattr(x, "name", "") for x in program.instructions].count("lu") == 1

"""`sparse_jacobian` and `sparse_hessian`, against dense derivatives and finite differences."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from oracles import normal, raises_here, traces_of
from scipy import optimize
from scipy.sparse.linalg import spsolve

import jitgrad as jg
from jitgrad.libraries.sparse import compression

N = 60
SECOND = sp.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(N, N), format="csr")
DENSE_SECOND, PICKS, BLOCKS = SECOND.toarray(), np.arange(N) * 7 % N, normal(N // 3, 3, 3) + 4 * np.eye(3)


def banded(x):
    padded = np.pad(x, 1)
    return (3 - 2 * x) * x - np.sin(padded[:-2]) - 2 * padded[2:] + 1


def written(x):
    r = np.zeros(len(x))
    for i in range(1, len(x) - 1):
        r[i] = x[i - 1] * x[i] - np.sin(x[i + 1])
    return r


def branching(x):
    r = np.zeros(N)
    for i in range(1, N):
        if x[i] > 0:
            r[i] = x[i] * x[i - 1]
        else:
            r[i - 1] += np.sin(x[i])
    return r


def appended(x):
    r, total = [], 0.0
    for i in range(N - 1):
        r.append(x[i] * x[i + 1])
        total += np.sin(x[i])
    return np.array([*r, total])


def nested(x):
    u, r = x.reshape(6, 10), np.zeros((6, 10))
    for i in range(1, 6):
        for j in range(1, 10):
            r[i, j] = u[i, j] * u[i - 1, j] + np.tanh(u[i, j - 1]) ** 2 / (2 + np.cos(u[i, j]))
    return r


def iterated(x):
    u = 1 + x * x
    while np.abs(u * u - 1 - x * x).max() > 1e-13:
        u = (u + (1 + x * x) / u) / 2
    return u


def accumulated(x):
    r = np.zeros(N // 2)
    np.add.at(r, PICKS // 2, x**3)
    return r


@jg.custom_gradient
def one_way(x):
    return np.sin(x), lambda dy: np.clip(dy, -2, 2) * np.cos(x)


# Each with the most entries, and the most products, that it may take.
CASES = {
    "banded": (banded, 3 * N - 2, 3),
    "dense row": (lambda x: np.append(banded(x), (x * x).sum()), 4 * N - 2, 4),
    "dense column": (lambda x: x[1:] * x[0], 2 * N - 2, 2),
    "both": (lambda x: np.append(x[1:] * x[0], np.sin(x).sum()), 3 * N - 2, 3),
    "wide": (lambda x: np.sin(x).reshape(3, -1).sum(1), N, 1),
    "dense": (lambda x: np.sin(x - x.mean()), N * N, N),
    "sparse matrix": (lambda x: SECOND @ np.sin(x), 3 * N - 2, 3),
    "traced matrix": (lambda x: (sp.diags_array(x) @ SECOND) @ x, 3 * N - 2, 3),
    "matrix of zeros": (lambda x: DENSE_SECOND @ np.sin(x) + x @ DENSE_SECOND, 3 * N - 2, 3),
    "picked": (lambda x: x[PICKS] * x, 2 * N, 3),
    "accumulated": (accumulated, N, 2),
    "windows": (lambda x: np.convolve(x * x, [1.0, 2, 3], "valid"), 3 * N, 3),
    "selected": (lambda x: np.where(x > 0, x * x, np.roll(x, 1)), 2 * N, 2),
    "sorted": (lambda x: np.sort(x.reshape(-1, 4)) ** 2, 4 * N, 4),
    "cumulated": (lambda x: np.cumsum(x.reshape(4, -1) ** 2, 0), 4 * N, 4),
    "solved": (lambda x: np.linalg.solve(BLOCKS * (9 + x.reshape(-1, 3, 1)), x.reshape(-1, 3, 1)), 3 * N, 3),
    "checkpoint": (jg.checkpoint(banded), 3 * N - 2, 3),
    "reverse only": (lambda x: one_way(x[1:] * x[:-1]), 2 * N, 2),
    "written": (written, 3 * N, 3),
    "branching": (branching, 3 * N, 3),
    "appended": (appended, 3 * N, 3),
    "nested": (nested, 3 * N, 4),
    "iterated": (iterated, N, 1),
    "constant": (lambda x: np.ones(3), 0, 0),
}


@pytest.fixture
def products(monkeypatch):
    """The number of products that each side takes."""
    counts, compressed = [], compression._Side.compressed
    monkeypatch.setattr(
        compression._Side, "compressed", lambda side, x: counts.append(x.max(initial=-1) + 1) or compressed(side, x)
    )
    return counts


def differences(function, x):
    steps = 1e-6 * np.eye(len(x))
    return np.transpose([np.ravel(function(x + step) - function(x - step)) / 2e-6 for step in steps])


@pytest.mark.parametrize("name", CASES)
def test_a_jacobian_is_right_everywhere_and_cheap(name, products):
    function, most_entries, most_products = CASES[name]
    jacobian = jg.sparse_jacobian(function, backend="numpy")
    traces = traces_of(jacobian)
    for x in normal(2, N):
        found = jacobian(x)
        assert type(found) is sp.csr_array
        assert_allclose(found.toarray(), differences(function, x), atol=1e-6)
    assert found.nnz <= most_entries and sum(products) <= most_products and len(traces) == 1


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("banded", 5),
        ("dense column", 2),
        ("picked", 5),
        ("sparse matrix", 5),
        ("written", 5),
        ("branching", 5),
        ("iterated", N),
    ],
)
def test_a_hessian_is_right_and_cheap(name, most, products):
    def loss(x):
        return np.sin(CASES[name][0](x)).sum()

    found = jg.sparse_hessian(loss, backend="numpy")(x := normal(N)).toarray()
    gradient, step = jg.jit(jg.grad(loss), backend="numpy"), 1e-6 * normal(N, seed=1)
    assert_allclose(found @ step, (gradient(x + step) - gradient(x - step)) / 2, atol=1e-11)
    assert sum(products) <= most


@pytest.mark.parametrize("seed", range(10))
def test_a_hessian_with_any_pattern_is_recovered(seed):
    i, j = np.random.default_rng(seed).integers(0, N, (2, 15 * seed + 5))
    i[: 4 * seed] = 0

    def loss(x):
        return np.sum(x[i] * x[j] * normal(len(i)))

    found = jg.sparse_hessian(loss, backend="numpy")(x := normal(N))
    assert_allclose(found.toarray(), jg.hessian(loss)(x), atol=1e-12)
    assert (found != found.T).nnz == 0


def test_a_hessian_through_stop_gradient_is_not_taken_to_be_symmetric():
    def loss(x):
        return np.sum(x[1:] ** 2 * x[:-1] + x[1:] * jg.stop_gradient(x[1:] * x[:-1]) * x[0] * jg.stop_gradient(x[:-1]))

    assert_allclose(jg.sparse_hessian(loss, backend="numpy")(x := normal(N)).toarray(), jg.hessian(loss)(x))


def test_an_infinite_derivative_stays_in_its_own_entry():
    found = jg.sparse_jacobian(lambda x: np.sqrt(x[1:]) + x[:-1], backend="numpy")(np.array([1.0, 0, 1]))
    assert_allclose(found.toarray(), [[1, np.inf, 0], [0, 1, 0.5]])


def test_indices_and_zeros_that_change_give_a_new_pattern():
    matrix, x = np.eye(N), normal(N)

    def function(x, picks, scale=1.0):
        return scale * x[picks] ** 2 + matrix @ x

    jacobian = jg.sparse_jacobian(function, backend="numpy")
    for picks, row in (PICKS, 0), (PICKS[::-1], 0), (PICKS, 5):
        matrix[row, 0] = 3
        found = jacobian(x, picks, scale=2.0)
        assert_allclose(found.toarray(), differences(lambda x, picks=picks: function(x, picks, 2.0), x), atol=1e-6)
        assert found.nnz <= 2 * N + 1


def test_a_sparse_jacobian_is_used_inside_other_traces(transform):
    def newton(x):
        return x - spsolve(jg.sparse_jacobian(banded)(x), banded(x))

    x = -np.ones(N)
    assert_allclose(transform(newton)(x), x - np.linalg.solve(differences(banded, x), banded(x)), atol=1e-7)


def test_the_zeros_of_a_differentiated_matrix_have_gradients(transform):
    def loss(matrix):
        return jg.sparse_jacobian(lambda x: matrix @ x)(np.ones(3)).sum()

    assert_allclose(transform(jg.grad(loss))(np.eye(3)), np.ones((3, 3)))


def rosenbrock(x, weight):
    return np.sum(weight * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_scipys_solvers_take_them():
    jacobian = pickle.loads(pickle.dumps(jg.sparse_jacobian(banded, backend="numpy")))
    assert optimize.least_squares(banded, -np.ones(N), jac=jacobian).cost < 1e-12
    hessian = jg.sparse_hessian(rosenbrock, backend="numpy")
    options = {"args": (5.0,), "jac": jg.grad(rosenbrock), "hess": hessian, "method": "trust-constr"}
    assert_allclose(optimize.minimize(rosenbrock, np.zeros(8), **options).x, 1, atol=1e-4)


def test_results_share_no_memory(backend):
    jacobian, x = jg.sparse_jacobian(banded, backend=backend), normal(N)
    for _ in range(3):
        assert_allclose((found := jacobian(x)).toarray(), differences(banded, x), atol=1e-6)
        found.data[:], found.indices[:] = 0, 0


@pytest.mark.slow
@pytest.mark.parametrize("function", [banded, written])
def test_a_hundred_thousand_unknowns_take_three_products(function, products):
    x, direction = normal(2, 100_000)
    found = jg.sparse_jacobian(function)(x)
    assert_allclose(
        found @ direction, (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6, atol=1e-6
    )
    assert products == [3]


def test_other_arguments_and_results_are_refused():
    with raises_here(TypeError, "one array"):
        jg.sparse_jacobian(lambda p: p["w"])({"w": normal(3)})
    with raises_here(TypeError, "scalar"):
        jg.sparse_hessian(banded)(normal(3))


def test_scipy_is_not_imported_before_it_is_needed():
    code = "import sys, jitgrad; jitgrad.sparse_jacobian(abs); sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

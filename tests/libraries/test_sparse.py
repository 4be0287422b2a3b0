"""SciPy's sparse matrices on traced values, against SciPy itself on plain ones."""

import numpy as np
import pytest
import scipy.sparse as sp
from derivatives import assert_two_orders_match
from numpy.testing import assert_allclose, assert_array_equal
from oracles import assert_same, finite_differences, normal, raises_here, traces_of
from scipy.sparse import linalg

import jitgrad as jg

pytestmark = pytest.mark.filterwarnings(
    "ignore::PendingDeprecationWarning", "ignore::scipy.sparse.SparseEfficiencyWarning"
)

KINDS = [
    getattr(sp, f"{x}_{y}") for x in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok") for y in ("array", "matrix")
]
ROWS, COLUMNS = np.array([3, 0, 1, 2, 0, 3, 1, 0, 2]), np.array([3, 0, 1, 2, 2, 0, 3, 2, 1])  # (0, 2) comes twice
V = normal(9) + 3 * (ROWS == COLUMNS)
DENSE = sp.coo_array((V, (ROWS, COLUMNS))).toarray()
OTHER, X = sp.csc_array(np.triu(normal(4, 4), -1)), normal(4, 3)


def on_numpy(function):
    return jg.jit(function, backend="numpy")


def assert_alike(found, expected):
    assert type(found) is type(expected) or not (sp.issparse(found) or sp.issparse(expected))
    found, expected = (x.toarray() if sp.issparse(x) else np.asarray(x) for x in (found, expected))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_allclose(found, expected, rtol=1e-5 if found.dtype == np.float32 else 1e-11, atol=1e-12)


def total(y):
    y = y.toarray() if sp.issparse(y) else np.asarray(y)
    return (np.sin(y) * normal(*y.shape)).sum()


def assert_follows(function, v=V):
    """The result has SciPy's class and values, and the gradient is that of finite differences."""
    assert_alike(on_numpy(function)(v), function(v))
    (expected,) = finite_differences(lambda v: total(function(v)), v)
    assert_allclose(jg.grad(lambda v: total(function(v)))(v), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_is_captured_passed_built_and_returned(kind):
    matrix = kind(DENSE)

    def products(x, a):
        return [
            a @ x,
            x.T @ a,
            a.T @ x[:, 0],
            a.dot(x),
            a * x[:, 0],
            x[:, 0] * a,
            a * x[0, 0],
            a @ a,
            a - x[0, 0] * a.T,
        ]

    for found in on_numpy(products)(X, matrix), on_numpy(lambda x: products(x, matrix))(X):
        for pair in zip(found, products(X, matrix), strict=True):
            assert_alike(*pair)
    assert_follows(lambda v: kind(sp.coo_array((v, (ROWS, COLUMNS)))))
    gradient = jg.grad(lambda a: (a @ X).sum())(matrix)
    assert_alike(gradient.multiply(DENSE != 0).toarray(), X.sum(1) * (DENSE != 0))
    assert type(gradient) is kind


CASES = [
    lambda a: a + OTHER,
    lambda a: OTHER - a,
    lambda a: a + DENSE,
    lambda a: (DENSE - a) * DENSE,
    lambda a: sum([a, a.T]),
    lambda a: -a / a.sum(),
    lambda a: a @ OTHER @ a.T,
    lambda a: a * OTHER,
    lambda a: a**2,
    lambda a: a.power(3) + abs(a) + a.tanh(),
    lambda a: a.multiply(OTHER[[1]]),
    lambda a: a.multiply(a.sum(1).reshape(4, 1)),
    lambda a: a / np.arange(1.0, 5),
    lambda a: a.sum(0) * a.sum(-1),
    lambda a: a.mean(1) + a.mean() + a.trace(),
    lambda a: a.diagonal(2),
    lambda a: a.todense() * a.todense(),
    lambda a: a[1:, ::2],
    lambda a: a[[2, 0, 2]][:, np.array([True, False, True, True])],
    lambda a: a[[0, 1, 1], [2, 0, 3]],
    lambda a: a[0, 2] + a[1, 0] + a[-1, -1],
    lambda a: a[0] @ X,
    lambda a: a.reshape(2, 8),
    lambda a: a.data * a.indices + a.nnz,
    lambda a: a.tocsc().data + a.T.tocoo().data * a.tocoo().row,
    lambda a: a.tobsr(blocksize=(2, 2)) @ X,
    lambda a: type(a)((a.data**2, a.indices, a.indptr), shape=a.shape),
    lambda a: sp.csc_matrix(a.toarray() + 1),
    lambda a: sp.bmat([[a, None], [OTHER, a.T]], format="csc"),
    lambda a: sp.hstack([a, OTHER, a @ X]),
    lambda a: sp.vstack((a, a)),
    lambda a: sp.block_diag([a, X]),
    lambda a: sp.triu(a, 1) + sp.tril(a, format="csc"),
    lambda a: sp.kron(sp.eye(2), a) + sp.kron(a, X[:2, :2]),
    lambda a: sp.kron(a, X),
    lambda a: sp.kronsum(a, OTHER),
    lambda a: sp.diags(a.diagonal()),
    lambda a: sp.diags([a.data[:3], a.data[:4], np.ones(3)], [-1, 0, 1], format="csr"),
    lambda a: sp.diags_array([1.0, a[0, 0], 1], offsets=[-1, 0, 1], shape=(4, 5)).T,
    lambda a: sp.spdiags(a.toarray()[:2], [0, 1], 4, 4) @ X,
    lambda a: sp.dia_array((a.toarray()[:2], [0, -2]), shape=(4, 4)).sum(0),
    lambda a: linalg.spsolve(a, X),
    lambda a: linalg.spsolve(OTHER, a.diagonal()),
    lambda a: linalg.spsolve(a.tocsc(), OTHER),
    lambda a: linalg.splu(a.tocsc()).solve(X, "T"),
    lambda a: linalg.factorized(a.tocsc())(a.diagonal()),
    lambda a: linalg.factorized(OTHER)(a.diagonal()) + linalg.splu(OTHER).solve(a.diagonal(), trans="T"),
    lambda a: linalg.spsolve_triangular(sp.tril(a, format="csr"), X),
    lambda a: linalg.cg(a @ a.T, X[:, 0], rtol=1e-14)[0] + linalg.gmres(a, X[:, 0], rtol=1e-14)[0],
    lambda a: linalg.norm(a) + linalg.norm(a, 1) + linalg.norm(a, axis=0),
    lambda a: abs(linalg.spsolve(a + 1j * OTHER, a @ (X + 1j))) + abs((1j * a).toarray() @ X),
]


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_an_operation_does_as_scipy_does(case, kind):
    assert_follows(lambda v: case(kind((v, (ROWS, COLUMNS)), shape=(4, 4))))


@pytest.mark.parametrize("kind", [sp.lil_matrix, sp.dok_array, sp.csr_array])
def test_a_matrix_is_filled_by_assignment(kind):
    def assembled(v):
        a = alias = kind((12, 12))
        a[0, 5] = 2.0
        for i in range(11):
            a[i, i] += v[i % 9]
            a[i + 1, i + 1] += v[i % 9] ** 2
            a[i, i + 1] = -v[0]
        a[3, :] = 0
        a[4:6, [0, 7]] = v[:4].reshape(2, 2)
        a.setdiag(v[:3], -2)
        a *= v[1]
        return alias.tocsr()

    assert_follows(assembled)


def test_a_matrix_is_assembled_from_lists():
    def assembled(v):
        rows, columns, values = [], [], []
        for i in range(40):
            rows += [i, i + 1]
            columns += [i, i]
            values += [v[i % 9], np.sin(v[0] * i)]
        return sp.coo_matrix((values, (rows, columns))).tocsc()

    assert_follows(assembled)


def test_the_values_of_a_plain_matrix_are_replaced():
    def replaced(v):
        a, b, c = OTHER.copy(), OTHER.copy(), OTHER.copy()
        a.data = a.data * v[0]
        b.data[:9] = v
        c *= v[1]
        return a.T @ b + c[:, ::-1] + b.multiply(DENSE)

    assert_follows(replaced)


def test_a_matrix_that_outlives_eager_code_is_scipys_again():
    a = sp.lil_array((2, 2))

    def loss(x):
        a[0, 1] = x * x
        return a.sum()

    assert [jg.grad(loss)(x) for x in (3.0, 4.0)] == [6, 8]
    assert type(a) is sp.lil_array and a[0, 1] == 16
    with raises_here(jg.TraceError, "from outside"):
        on_numpy(loss)(3.0)


def test_a_stored_matrix_has_each_calls_values(transform):
    kept = {}

    def keep(v):
        kept["matrix"] = sp.diags_array(v)

    f = transform(keep)
    for v in V, 2 * V:
        f(v)
        assert_alike(kept["matrix"], sp.diags_array(v))


def test_a_matrix_can_be_used_after_a_tapes_block():
    v = jg.Variable(V)
    with jg.GradientTape() as tape:
        a = sp.csr_array((v, (ROWS, COLUMNS)))
        loss = (a @ X).sum()
    assert_allclose(tape.gradient(loss, v), X.sum(1)[COLUMNS])
    assert_allclose((a + a.T).toarray(), DENSE + DENSE.T)


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_change_to_a_matrix_is_seen(backend, is_passed):
    a, x = sp.csr_array(DENSE), X[:, 0].copy()
    f = jg.jit((lambda x, a: a @ x) if is_passed else (lambda x, _: a @ x / a.shape[0] * 4), backend=backend)
    traces = traces_of(f)
    changes = [lambda: None, lambda: a.data.put(1, 7.0), lambda: a.indices.put(1, 3), lambda: a.__setitem__((2, 0), 5)]
    for count, change in zip((1, 1, 2, 3), changes):
        change()
        for _ in range(2):
            assert_allclose(f(x, a if is_passed else None), a @ x)
        assert len(traces) == count


def test_indices_may_be_arguments(transform):
    f = transform(lambda v, i, j: sp.coo_array((v, (i, j)), shape=(4, 4)) @ X[:, 0])
    for i, j in (ROWS, COLUMNS), (COLUMNS, ROWS):
        assert_allclose(f(V, i, j), sp.coo_array((V, (i, j))) @ X[:, 0])


def test_an_argument_that_is_changed_or_used_in_another_way_is_still_right(backend):
    a = sp.csr_array(DENSE)
    assert_allclose(jg.jit(lambda x, a: x * a.max(), backend=backend)(X, a), X * DENSE.max())

    def halve(a):
        a.data *= 0.5
        return a

    f = jg.jit(halve, backend=backend)
    assert_allclose(f(a).toarray() + f(a).toarray(), DENSE * 0.75)
    assert_allclose(a.toarray(), DENSE / 4)


@pytest.mark.parametrize(("name", "value"), [("indices", 4), ("indices", -1), ("indptr", 10**6)])
def test_corrupt_indices_are_an_error(transform, name, value):
    a, x = sp.csr_array(DENSE), X[:, 0].copy()
    f = transform(lambda x: a @ x)
    f(x)
    getattr(a, name)[1] = value
    with raises_here(ValueError, "corrupt"):
        f(x)


def test_what_is_not_supported_is_an_error():
    def built(v):
        return sp.csr_array((v, (ROWS, COLUMNS)))

    for use, message in [
        (lambda a: a.max(), r"\.max\(\)"),
        (lambda a: a > 0, "comparison"),
        (lambda a: linalg.spilu(a.tocsc()), "scipy.sparse.linalg.spilu is not supported"),
        (lambda a: (a - a).nnz, "would drop 8 zeros"),
        (lambda a: linalg.cg(a, X[:, 0], M=OTHER), "M="),
    ]:
        with raises_here(jg.TraceError, message):
            on_numpy(lambda v, use=use: use(built(v)))(V)
    with pytest.raises(jg.TraceError, match="cannot be batched"):
        jg.vmap(built)(np.stack([V, V]))


def solved(v):
    a = sp.coo_array((v, (ROWS, COLUMNS)))
    return np.sin(a @ linalg.spsolve(a.tocsc(), X * v[0]) ** 2).sum()


def test_second_derivatives_and_batches():
    assert_two_orders_match(solved, V, on_numpy)
    batch = V + normal(3, 9) / 9
    assert_allclose(on_numpy(jg.vmap(jg.grad(solved)))(batch), [finite_differences(solved, v)[0] for v in batch], 1e-4)
    assert_allclose(jg.jacobian(solved, mode="forward")(V), jg.grad(solved)(V))
    assert_allclose(jg.vmap(lambda x: OTHER @ x)(X.T), (OTHER @ X).T)


def test_the_gradient_of_a_solve_uses_the_same_factors(monkeypatch):
    calls, splu = [], linalg.splu
    monkeypatch.setattr(linalg, "splu", lambda *args, **options: calls.append(1) or splu(*args, **options))
    on_numpy(jg.value_and_grad(solved))(V + 0.125)
    assert len(calls) == 1


def test_products_and_solves_run_in_a_loop_and_a_branch(backend):
    def stepped(v):
        a, u = sp.csc_array((v, (ROWS, COLUMNS))), X[:, 0]
        for _ in range(100):
            u = linalg.spsolve(a, u) + 1 if u[0] > 0.5 else np.tanh(a @ u) + 1
        return u.sum()

    f = jg.jit(jg.value_and_grad(stepped), backend=backend)
    assert_allclose(f(V)[1], finite_differences(stepped, V)[0], rtol=1e-5, atol=1e-7)
    assert str(f.program(V)).count("sparse_product") < 30


@pytest.mark.parametrize(("dtype", "width"), [("f8", 1), ("f4", 1), ("f4", 3), ("f4", 150), ("i4", 2)])
def test_the_kernels_give_the_same_on_any_number_of_threads(dtype, width):
    a = (9 * sp.random_array((900, 700), density=0.1 / width**0.5, rng=0, format="csr")).astype(dtype)
    x, dy = (9 * normal(700, width)).astype(dtype), normal(900, width, dtype="f4").astype(dtype)
    f = jg.jit(lambda a, x: [a @ x] if dtype == "i4" else [a @ x, *jg.vjp(lambda a, x: a @ x, a, x)[1](dy)])
    results, threads = [], jg.get_num_threads()
    try:
        for count in (1, 3):
            jg.set_num_threads(count)
            results.append([y.toarray() if sp.issparse(y) else y for y in f(a, x)])
    finally:
        jg.set_num_threads(threads)
    for one, several, expected in zip(*results, [a @ x, (dy @ x.T) * (a.toarray() != 0), a.T @ dy]):
        assert_array_equal(one, several)
        assert_allclose(one, expected, atol=1e-5 * abs(expected).max())


def test_a_zero_that_scipy_drops_is_not_divided(transform):
    x = np.array([[1.0, 0], [2, 4]])
    assert_array_equal(transform(lambda x: (sp.csr_array(x) / x).toarray())(x), x != 0)
    with pytest.raises(jg.TraceError, match="would drop 1 zeros"):
        np.asarray(transform(lambda x: sp.csr_array(x).power(-1).toarray())(x))


def test_a_result_shares_values_where_scipys_does():
    def scaled(values):
        a = sp.csr_array((values.copy(), [1, 0, 2], [0, 1, 3]))
        for other, factor in (a.conj(copy=False), 2), (a.tocoo(copy=False), 3), (a.reshape(2, 3), 5), (a.tocsc(), 7):
            other *= factor
        return a.toarray(), a.mean(0, dtype=np.float32)

    assert_same(jg.jit(scaled, "numpy")(V[:3]), scaled(V[:3]))

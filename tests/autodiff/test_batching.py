import numpy as np
import optree
import pytest
from oracles import assert_same, eagerly, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn


def stacked(function, in_axes):
    """What `vmap` means, as a Python loop."""

    def run(*args):
        size = next(x.shape[axis] for x, axis in zip(args, in_axes) if axis is not None)
        rows = [[x if axis is None else np.take(x, i, axis) for x, axis in zip(args, in_axes)] for i in range(size)]
        return optree.tree_map(lambda *ys: np.stack(ys), *(function(*row) for row in rows))

    return run


def written(a, b):
    c = a.copy()
    c[1:, ::2] = b[:2, :2] ** 2
    np.add.at(c, (b[0] > 0).astype(int), a)
    return c


@jg.custom_gradient
def product(a, b):
    return a * b.sum(0), lambda dy: (dy * b.sum(0), np.broadcast_to((dy * a).sum(0), b.shape))


def halved(a, b, max_steps=12):
    return jg.while_loop(lambda c: abs(c).sum() > 2, lambda c: c * 0.5 + 0.01 * b, a, max_steps)


CASES = {
    "elementwise": lambda a, b: np.where(a > b, np.sin(a) * b[0], a.astype(np.float32) * 0 + b.sum()),
    "reductions": lambda a, b: a.max(0) * b.min(1) + (a + b).prod(-1) + (a * b).var(),
    "views": lambda a, b: np.concatenate([a.T[::-1], b[1:] ** 2, np.broadcast_to(a[0, 0], (1, 3))]).reshape(2, -1),
    "products": lambda a, b: (a @ b, a[0] @ b[1], a[:, :1] @ b[:1], np.stack([a, a * a]) @ b, a @ b[0]),
    "indexing": lambda a, b: (a[:, np.argmax(b, 0)] ** 2, np.take_along_axis(b, (a > 0).astype(int), 0)),
    "assignment": written,
    "named calls": lambda a, b: (nn.softmax(a, 0) * nn.sigmoid(b), nn.cross_entropy(a, b.argmax(1)), nn.logsumexp(b)),
    "routines": lambda a, b: (np.linalg.solve(a, b), np.linalg.cholesky(a @ a.T + np.eye(3)), np.sort(b).cumsum(0)),
    "markers": lambda a, b: (product(a, b), jg.checkpoint(lambda a, b: np.tanh(a @ b))(a, b)),
    "scan": lambda a, b: jg.scan(lambda c, x: ((np.sin(c[1] + x), c[0] * b[0]), c[0]), (b[1], np.ones(3)), a),
    "cond": lambda a, b: jg.cond(a[0, 0] > 0, lambda: np.sqrt(a[0, 0] * b * b), lambda: np.log(-a[0, 0]) + b),
    "while": halved,
}


def arguments(in_axes):
    shapes = {None: (3, 3), 0: (4, 3, 3), 1: (3, 4, 3), -1: (3, 3, 4)}
    return [normal(*shapes[axis], seed=i) for i, axis in enumerate(in_axes)]


def total(function):
    return lambda *args: sum(np.sin(y).sum() for y in optree.tree_leaves(function(*args)))


@pytest.mark.parametrize("in_axes", [(0, -1), (1, None), (None, 0)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_vmap_agrees_with_a_loop_inside_and_outside_gradients(name, in_axes):
    function, args = CASES[name], arguments(in_axes)
    gradient = jg.grad(total(function), (0, 1))
    assert_same(jg.vmap(function, in_axes)(*args), stacked(eagerly(function), in_axes)(*args), 1e-10)
    assert_same(jg.vmap(gradient, in_axes)(*args), stacked(gradient, in_axes)(*args), 1e-9)
    found, expected = (jg.grad(total(batch(function, in_axes)), (0, 1))(*args) for batch in (jg.vmap, stacked))
    assert_same(found, expected, 1e-9)


@pytest.mark.parametrize("name", ["products", "indexing", "scan", "cond", "while"])
def test_compiled_vmap_agrees_with_eager(backend, name):
    batched, args = jg.vmap(jg.value_and_grad(total(CASES[name])), (0, None)), arguments((0, None))
    assert_same(jg.jit(batched, backend=backend)(*args), batched(*args), 1e-10)


@pytest.mark.parametrize("name", ["named calls", "markers", "cond"])
def test_nested_vmap_has_second_derivatives(name):
    jg.check_grads(jg.vmap(jg.vmap(CASES[name], (0, None)), (None, 0)), [x[:2] for x in arguments((0, 0))])


@pytest.mark.parametrize("name", CASES)
def test_an_empty_batch_gives_empty_results(name):
    results = jg.vmap(CASES[name], (0, None))(np.zeros((0, 3, 3)), normal(3, 3))
    assert any(len(y) == 0 for y in optree.tree_leaves(results))


def test_axes_may_be_nests_and_results_may_be_shared():
    x, w = normal(2, 3), normal(2)

    def function(p, flag, *, scale):
        return {"y": p["x"] * p["w"] * scale, "w": p["w"] * flag, "one": 1.0}

    batched = jg.vmap(function, ({"x": 1, "w": None}, None), {"y": -1, "w": None, "one": 0})
    expected = {"y": x * w[:, None] * x[0], "w": w * 2, "one": np.ones(3)}
    assert_same(batched({"x": x, "w": w}, 2, scale=x[0]), expected)


def test_each_example_leaves_a_while_loop_in_its_own_time(transform):
    def collatz(n):
        def step(c):
            return jg.cond(c[0] % 2 == 0, lambda: c[0] // 2, lambda: 3 * c[0] + 1), c[1] + 1

        return jg.while_loop(lambda c: c[0] != 1, step, (n, 0))[1]

    def guarded(n):  # from zero, the loop would never end
        return jg.cond(n > 0, collatz, lambda n: -1, n)

    assert_same(transform(jg.vmap(guarded))(np.array([0, 1, 6, 27])), np.array([-1, 0, 8, 111]))


def test_a_check_fails_only_for_an_example_that_reaches_it(transform):
    lookup = transform(jg.vmap(lambda table, i: jg.cond(i < 3, lambda: table[i], lambda: 0.0), (None, 0)))
    assert_same(lookup(np.arange(3.0), np.array([7, 2, 1])), np.array([0.0, 2, 1]))
    with pytest.raises(IndexError, match="index -5"):
        fetched(lookup(np.arange(3.0), np.array([7, -5, 1])))


def test_per_example_gradients_of_variables_take_one_program_for_any_batch(transform):
    w, calls = jg.Variable(normal(3, 2)), jg.Variable(0)

    def loss(w, x, label):
        calls.assign(calls + 1)
        return nn.cross_entropy(x @ w, label)

    each = jg.vmap(jg.grad(loss), (None, 0, 0))
    x, labels = normal(5, 3), np.array([0, 1, 1, 0, 1])
    found = fetched(transform(lambda x, labels: each(w, x, labels))(x, labels))
    assert calls.numpy() == 1
    assert_same(found, np.stack([jg.grad(loss)(w, *row) for row in zip(x, labels)]))
    programs = [jg.jit(each, backend="numpy").program(w, np.ones((n, 3)), np.ones(n, int)) for n in (5, 50)]
    assert len({str(program).count("\n") for program in programs}) == 1


@pytest.mark.parametrize(
    "solve",
    [np.linalg.solve, jg.linalg.solve_triangular, lambda a, b: jg.linalg.solve_triangular(a, b, trans=1, lower=True)],
)
def test_examples_share_the_matrix_of_a_solve(solve, transform):
    each = jg.vmap(solve, (None, 0))
    a, b = normal(2, 3, 3) + 4 * np.eye(3), normal(5, 2, 3, 4)
    assert_same(transform(each)(a, b), stacked(solve, (None, 0))(a, b))
    jg.check_grads(each, (a, b), order=2)
    square = np.eye(100)
    gradient = jg.jit(jg.grad(lambda a, b: each(a, b).sum()), backend="numpy")
    assert gradient.program(square, square).arena_bytes < 10 * square.nbytes


V = jg.Variable(0.0)


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (ValueError, r"lengths are \[2, 3\]", lambda: jg.vmap(np.add)(np.ones(2), np.ones(3))),
        (ValueError, r"lengths are \[\]", lambda: jg.vmap(np.sin, None)(np.ones(2))),
        (ValueError, "axis 0 of an array with 0 axes", lambda: jg.vmap(np.sin)(1.0)),
        (ValueError, "does not fit", lambda: jg.vmap(np.sin, (0, 0))(np.ones(2))),
        (TypeError, "in_axes must be", lambda: jg.vmap(np.sin, "rows")(np.ones(2))),
        (ValueError, "out_axes is None", lambda: jg.vmap(np.sin, out_axes=None)(np.ones(2))),
        (jg.TraceError, "a value for each example", lambda: jg.vmap(lambda x: V.assign(x))(np.ones(2))),
    ],
)
def test_misuse_is_an_error_that_names_the_line(kind, message, call):
    with raises_here(kind, message):
        call()

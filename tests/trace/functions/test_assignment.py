"""Writes in place against NumPy. Each case is the source of statements that change `y`, a new array."""

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_matches_numpy, assert_same, eagerly, fetched, normal, raises_here

import jitgrad as jg

CASES = [
    "y[1] = x[0]; y[0, -1] = 5; y[:, ::-2] = x[:, :1] ** 2; y[None, 2, 1:] = [[1, 2, 3]]; y[3:] = 1",
    "y[...] = y[::-1]; y[1:] = y[:-1]; y[0, :2] = [x[1, 1], 2]",
    "y += x; y[1] *= y[0]; y[:, 0] -= 1; y[0, 0] += x[1, 1]; y[1][2] = 4; y.T[3] *= x[:, 0]",
    "y[i] = x[:1] * x[0, :, None]; y[:, [3, 3, 0]] = x[:, :3]; y[[]] = 1",
    "y[i, i + 1] = x[1]; y[i[0]] = x[2]; y[1:, i[:, None]] *= 2; y[i] += 1; y[0, i] = 3",
    "y[np.arange(200) % 3, np.arange(200) % 4] = x[0, 0] * np.arange(200)",
    "y[x > 0] = 0; y[x[:, 0] < 0] = x[1]; y[..., x[0] > 0] = x[:, :1]; y[1:, x[1] > 0] = x[0, 0]",
    "y[np.eye(3, 4, dtype=bool)] = x[0, :3]; y[[True, False, True]] += x[:2]; y[1, np.arange(4) > 1] = 2",
    "np.add.at(y, i, x[0]); np.add.at(y, (i, i), x[1]); np.subtract.at(y[1:], (..., i), 2); np.add.at(y, 0, x[2])",
    "a = y[1:]; b = y.T; c = a[:, ::2]; c *= x[0, 0]; b[0] = 1; y[2] += 1; y = np.concatenate([y, a, b.T])",
    "f = y.reshape(-1); f[::5] = x[0, :3]; y[0] *= x[1]; y = f + y.ravel()",
    "d = np.diagonal(y); e = y[0, 0]; z = y[1, 1, ...]; z += x[0, 0]; y[0] = 2; y = d * e * z",
    "c = y.copy(); g = y[i]; t = y.T.ravel(); t[0] = 9; t = t.copy(); g += 1; c[0] = 0; y += c + t[:4] + g[0]",
    "a, b = np.split(y, 2, 1); a *= b; np.expand_dims(y, 0)[0, 0] = 1; np.einsum('ij->ji', y)[0] += x[0, :3]",
    "y = np.zeros((4, 4), x.dtype, like=x)\nfor k in range(3): y[k + 1] = y[k] * x[k] + x[k]",
    "r = y[i[0]]; r *= x[0]; y[i[1]][i[3]] = 5; y[:, i[0]] += x[:, 0]; y[2, 0] = 1; y += r + y[i[1], i[0]]",
    "y = x.T.copy(); f = y.reshape(-1); f[::5] = x[0, :3]; y[0] *= 2; y = f + y.ravel()",
    "y.T[1] = x[:, 0]; f = y.reshape(-1); f[::5] = x[0, :3]",
    "for row in y: row *= row.sum()",
    "np.fill_diagonal(y, x[0]); np.put(y, [1, 11], x[2, :1]); np.put_along_axis(y, i[:3, None], x[:, :1], 1)",
    "np.copyto(y, x[0], where=x > 0); np.multiply(y, x, out=y); y[0].fill(2); y[1].sort()",
]
INDEX = np.array([2, 0, 2, -2])


def function_of(source):
    def run(x, i):
        names = {"np": np, "x": x, "i": i, "y": x * 2}
        exec(source, names)
        return names["y"]

    return run


@pytest.mark.parametrize("source", CASES)
def test_writes_match_numpy(transform, source):
    assert_matches_numpy(transform, function_of(source), normal(3, 4), INDEX)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_writes_match_numpy_in_other_dtypes(dtype):
    for source in CASES:
        assert_matches_numpy(eagerly, function_of(source), (normal(3, 4) * 3).astype(dtype), INDEX)


def loss_of(source):
    return lambda x: np.sin(function_of(source)(x, np.asarray(INDEX, like=x)) / 10).sum()


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("source", CASES)
def test_writes_have_gradients_to_second_order(transform, source):
    assert_two_orders_match(loss_of(source), normal(3, 4), transform)


@pytest.mark.parametrize("source", ["y[x <= 0] = 0", "y[0] = 1; y[1:2] = 0", "y[[0, 1]] = 0"])
def test_what_is_overwritten_has_no_gradient(transform, source):
    loss = function_of(f"y = np.sqrt(x); {source}; y = y.sum()")
    assert_same(transform(jg.grad(loss))(np.array([-1.0, 0, 4]), INDEX), np.array([0, 0, 0.25]))


def beside_a_doubtful_reshape(x):
    y = x.T * 2
    flat = y.reshape(-1)
    y[0] = 1
    return flat


def through_a_reshape_in_fortran_order(x):
    y = x.copy("F")
    y.reshape(-1)[0] = 1
    return y


def from_inside_a_loop(x):
    y = x * 2
    jg.scan(lambda carry, row: (carry, y.fill(0)), 0.0, x)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (beside_a_doubtful_reshape, jg.TraceError, "may or may not share"),
        (through_a_reshape_in_fortran_order, jg.TraceError, "may or may not share"),
        (from_inside_a_loop, jg.TraceError, "from outside"),
        (lambda x: np.broadcast_to(x[0] * 2, (2, 4)).fill(0), ValueError, "read-only"),
        (lambda x: (x * 2).__setitem__(0, x), ValueError, r"\(3, 4\) in a selection of shape \(4,\)"),
        (lambda x: (x * 2).__setitem__(x[0] > 0, 1), IndexError, "mask"),
        (lambda x: (x * 2).__setitem__([0, 3], 1), IndexError, "index 3 is out of bounds"),
        (lambda x: np.add.at(x.astype(int), [0], 0.5), ValueError, "cannot store"),
        (lambda x: np.multiply.at(x * 2, [0], 2), jg.TraceError, "multiply.at is not supported"),
    ],
)
@pytest.mark.parametrize("wrap", [jg.grad, lambda f: jg.jit(f, "numpy")], ids=["grad", "jit"])
def test_a_write_that_cannot_have_numpys_meaning_is_an_error(wrap, function, kind, message):
    with raises_here(kind, message):
        fetched(wrap(function)(normal(3, 4)))


def test_a_loops_body_changes_a_copy_of_its_carry(transform):
    def step(carry, i):
        carry = carry.copy()
        carry[i] = carry[i - 1] * 2 + 1
        return carry, None

    assert_same(transform(lambda x: jg.scan(step, x, np.arange(1, 4))[0])(np.ones(4)), np.array([1.0, 3, 7, 15]))


def test_a_tape_records_writes_and_its_arrays_refuse_them_afterwards():
    with jg.GradientTape() as tape:
        x = tape.watch(np.arange(3.0))
        y = x * x
        y[0] = x[2]
        y[1:] *= 2
        loss = y.sum()
    assert_same(tape.gradient(loss, x), np.array([0.0, 4, 9]))
    with raises_here(jg.TraceError, "finished tape"):
        y[0] = 1


def change(v, i):
    v[0] = v[1] * 2
    v[i, 1] = 5
    v[2, 2] += 1
    v[v < 0] = 0
    np.add.at(v, i, 1)


def test_a_variable_takes_writes_inside_and_outside_a_trace(transform):
    expected, variable = normal(3, 4), jg.Variable(normal(3, 4))
    for run in (change, transform(change)):
        change(expected, INDEX)
        run(variable, INDEX)
        assert_same(variable.numpy(), expected)


def test_a_traced_view_of_a_variable_writes_through_until_the_variable_changes(transform):
    variable = jg.Variable(np.ones((2, 2)))

    def scale():
        variable[0] *= 3
        variable.T[1] += 1

    def stale():
        row = variable[0]
        variable.assign(variable + 1)
        row += 1

    transform(scale)()
    assert variable.tolist() == [[3, 4], [1, 2]]
    with raises_here(jg.TraceError, "has changed"):
        transform(stale)()

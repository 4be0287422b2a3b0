"""Uses of `backend="cuda"` on small shapes, which run both on a GPU and under the simulator."""

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, optim

X, LABELS = normal(7, 20, dtype=np.float32), np.arange(7) % 5


def classifier():
    parameters = [jg.Variable(normal(*shape, dtype=np.float32) / 4) for shape in [(20, 17), (17,), (17, 5), (5,)]]

    def loss(x, labels):
        first, shift, second, bias = parameters
        return nn.cross_entropy(nn.relu(nn.batch_norm(x @ first, bias=shift)) @ second + bias, labels)

    return parameters, loss


def values(variables):
    return [variable.numpy() for variable in variables]


def training_follows_the_reference():
    found = []
    for backend in ("numpy", "cuda"):
        parameters, loss = classifier()
        step = optim.Adam(parameters, lr=0.01).minimize(loss, backend=backend)
        found.append(([step(X, LABELS) for _ in range(3)], values(parameters)))
    assert_same(*found, tolerance=1e-4)


def a_model_moves_between_the_gpu_and_the_cpu():
    found = []
    for backend in ("numpy", "cuda"):
        weights = jg.Variable(normal(3))
        optimizer = optim.SGD([weights], lr=0.1, momentum=0.5)

        def loss(weights=weights):
            return (weights**2).sum()

        there, here, evaluate = optimizer.minimize(loss, backend=backend), optimizer.minimize(loss), jg.jit(loss)
        seen = [function() for function in (evaluate, there, evaluate, there, here, there, evaluate)]
        optimizer.lr = 0.3
        weights.assign(weights + 1)
        found.append([*seen, there(), weights.numpy()])
    assert_same(*found)


def a_bad_label_raises_at_the_next_read_and_changes_nothing():
    weights = jg.Variable(normal(5))
    step = optim.SGD([weights], lr=0.1).minimize(lambda y: nn.cross_entropy(weights[None], y), backend="cuda")
    good = step(np.array([1]))
    before = weights.numpy()
    bad = step(np.array([9]))
    for _ in range(2):
        with pytest.raises(IndexError, match=r"label 9 is out of range for 5 classes\n.*scenarios\.py"):
            float(bad)
    with pytest.raises(IndexError, match="label 9"):
        jg.jit(np.negative, "cuda")(bad)
    assert_same(weights.numpy(), before)
    assert float(step(np.array([1]))) < float(good)


def rows_columns_and_indices_match_numpy():
    def function(x, wide, index):
        gradient = jg.grad(lambda x: (x[index] ** 2).sum())(x)
        return gradient, x.max(0), np.argmax(wide, 1), nn.softmax(wide), np.concatenate([x[::-1, 1:], x[:, :1] > 0], 1)

    args = normal(9, 3), normal(2, 70), np.array([0, 4, 4, -1])
    assert_same(jg.jit(function, "cuda")(*args), jg.jit(function, "numpy")(*args))


def repeated_indices_are_summed():
    def function(table, index, values, columns):
        by_row = jg.grad(lambda x: (np.take_along_axis(x, columns, 1) ** 2).sum())(table)
        return jg.grad(lambda x: (x[index] * values).sum())(table), by_row, np.bincount(index, minlength=4)

    index = np.random.default_rng(0).choice(4, 75, p=[0.1, 0.8, 0, 0.1])
    args = normal(4, 3), index, normal(75, 3), index[:20].reshape(4, 5) % 3
    assert_same(jg.jit(function, "cuda")(*args), jg.jit(function, "numpy")(*args), tolerance=1e-12)


def random_draws_match_numpy():
    def function(x):
        return jg.value_and_grad(lambda x: nn.dropout(x, 0.3).sum())(x), jg.random.integers(-5, 1 << 40, 9)

    found = []
    for backend in ("numpy", "cuda"):
        jg.random.seed(5)
        compiled = jg.jit(function, backend)
        found.append([compiled(normal(3, 7)), compiled(normal(3, 7)), jg.random.uniform()])
    assert_same(*found, tolerance=1e-12)


def products_match_numpy():
    a, b = normal(2, 70, 5), normal(2, 3, 70)
    assert_same(jg.jit(lambda a, b: a.mT @ b.mT + 1, "cuda")(a, b), a.mT @ b.mT + 1, tolerance=1e-12)


def a_convolution_matches_numpy():
    x, w = normal(1, 3, 5, 4), normal(2, 3, 3, 2)
    assert_same(jg.jit(lambda x, w: nn.conv2d(x, w, None), "cuda")(x, w), nn.conv2d(x, w, None), tolerance=1e-12)


def loops_and_branches_match_numpy():
    def function(x, xs):
        x, history = jg.scan(lambda x, row: (x[::-1] + row, x.sum()), x, xs)
        x = jg.while_loop(lambda x: abs(x).max() < 9, lambda x: 2 * x, x)
        return history, *(jg.cond(sign * x[0] > 0, np.exp, np.negative, x) for sign in (1, -1))

    args = normal(3), normal(2, 3)
    assert_same(jg.jit(function, "cuda")(*args), jg.jit(function, "numpy")(*args))


def the_gradient_of_a_while_loop_that_writes_by_index_matches_numpy():
    def step(state):
        i, y = state
        y[i] = np.sqrt(y[i - 1] ** 2 + y[i] ** 2)
        return i + 1, y

    gradient = jg.grad(lambda x: jg.while_loop(lambda state: state[0] < 3, step, (1, x * x))[1][2:].sum())
    assert_same(jg.jit(gradient, "cuda")(normal(16)), jg.jit(gradient, "numpy")(normal(16)))


def results_read_like_arrays_and_go_back_in():
    double = jg.jit(lambda x, scale: (x * scale, x.sum()), "cuda")
    first, total = double(np.arange(3.0), 2.0)
    second, _ = double(first, 3.0)
    assert (first.shape, first.dtype, len(first), f"{total:.1f}", total + 1) == ((3,), np.float64, 3, "3.0", 4)
    assert first.tolist() == [0, 2, 4]
    total += total
    assert total == 6
    for write in (lambda: np.add.at(first, 0, 1), lambda: np.negative(first, out=first)):
        with pytest.raises(TypeError, match="cannot write to an array on the GPU"):
            write()
    assert_same(second, np.array([0.0, 6, 12]))
    assert_same(jg.jit(lambda x: x + 1)(second), np.array([1.0, 7, 13]))


def attention_sorts_and_scans_match_numpy():
    def function(q, k, v):
        gradients = jg.grad(lambda *x: (nn.attention(*x, causal=True) ** 2).sum(), (0, 1, 2))(q, k, v)
        return gradients, np.sort(q.ravel()), np.argsort(k.ravel()), v.cumsum(1)

    args = [normal(1, 35, 3, seed=seed) for seed in range(3)]
    assert_same(jg.jit(function, "cuda")(*args), jg.jit(function, "numpy")(*args), tolerance=1e-10)


def a_static_mask_is_sent_once():
    gradient = jg.jit(jg.grad(lambda x: np.sqrt(x)[::2].sum()), "cuda")
    x = np.array([4.0, -1.0, 16.0])
    assert_same(gradient(x), np.array([1 / 4, 0, 1 / 8]))
    (table,) = gradient.program(x).of_kind("captured")
    table.origin[...] = False  # which a later call would see, if it sent the table again
    assert_same(gradient(4 * x), np.array([1 / 8, 0, 1 / 16]))


def effects_happen_on_every_call():
    state, log = {"t": 0, "h": np.zeros(3), "scale": 1.0}, []

    def step(x):
        state["t"] += 1
        state["h"] = state["h"] + x * state["t"] * state["scale"]
        log.append(state["h"].sum())
        return x

    compiled = jg.jit(step, "cuda")
    for state["scale"] in (1.0, 1.0, 1.0, 2.0):
        compiled(np.ones(3))
    assert (state["t"], log, type(state["h"])) == (4, [3, 9, 18, 42], np.ndarray)


def sizes_change_and_depend_on_data():
    def function(x, position):
        return jg.grad(lambda x: np.sum(x[x > 0] ** 2) + np.sum(x[:position] @ x.T))(x), x[x[:, 0] > 0]

    compiled, reference = (jg.jit(function, backend) for backend in ("cuda", "numpy"))
    for length, position in [(3, 2), (5, 3), (4, 4), (1, 1), (0, 0)]:
        assert_same(compiled(x := normal(length, 3), position), reference(x, position), 1e-10)


def only_the_rows_that_were_read_are_updated():
    found = []
    for backend in ("numpy", "cuda"):
        table = jg.Variable(normal(50, 3))
        step = optim.SGD([table], lr=0.1).minimize(lambda i, table=table: np.sum(table[i] ** 2), backend=backend)
        found.append(([step(np.array(rows)) for rows in ([4, 7, 4], [1, 2], [7, 7, 7, 49])], table.numpy()))
    assert_same(*found, 1e-10)


SCENARIOS = [
    sizes_change_and_depend_on_data,
    only_the_rows_that_were_read_are_updated,
    effects_happen_on_every_call,
    training_follows_the_reference,
    a_model_moves_between_the_gpu_and_the_cpu,
    a_bad_label_raises_at_the_next_read_and_changes_nothing,
    rows_columns_and_indices_match_numpy,
    repeated_indices_are_summed,
    random_draws_match_numpy,
    products_match_numpy,
    a_convolution_matches_numpy,
    loops_and_branches_match_numpy,
    the_gradient_of_a_while_loop_that_writes_by_index_matches_numpy,
    results_read_like_arrays_and_go_back_in,
    a_static_mask_is_sent_once,
]

# The simulator has quicker tests of the rest.
ON_A_GPU = [*SCENARIOS, attention_sorts_and_scans_match_numpy]

if __name__ == "__main__":  # for compute-sanitizer
    for scenario in ON_A_GPU:
        scenario()

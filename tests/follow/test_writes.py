"""A write to an argument or to an outside array reaches it, and no code reads a plain array that has gone stale."""

import statistics
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import BACKENDS
from numpy.testing import assert_allclose, assert_array_equal
from oracles import finite_differences, normal, raises_here

import jitgrad as jg
from jitgrad import nn


@pytest.fixture(params=["eager", *BACKENDS])
def wrap(request):
    """What runs a transformed function: nothing, or `jit`."""
    return (lambda f: f) if request.param == "eager" else partial(jg.jit, backend=request.param)


def normalised(x):
    tail = x[1:]
    x /= np.linalg.norm(x)
    x[0] = 2.0
    return (tail * tail[::-1]).sum() * x[0]


def smoothed(x):
    for i in range(1, len(x)):
        x[i] += 0.5 * x[i - 1]
    return x[-1] * x[1]


def clipped(x):
    if x[0] > x[1]:
        x[:2] = x[1]
    return (x * x).sum()


@pytest.mark.parametrize("function", [normalised, smoothed, clipped])
def test_the_argument_that_is_differentiated_changes(wrap, function):
    both = wrap(jg.value_and_grad(function))
    for seed in range(3):
        x = normal(120, seed=seed)
        expected, gradient = x.copy(), finite_differences(lambda x: function(x.copy()), x)[0]
        found = both(x)
        assert_allclose(found[0], function(expected))
        assert_allclose(found[1], gradient, atol=1e-7)
        assert_allclose(x, expected)


def test_second_derivatives_go_through_a_write_to_the_argument(wrap):
    x = normal(3)
    assert_allclose(wrap(jg.hessian(normalised))(x.copy()), jg.hessian(lambda x: normalised(x.copy()))(x), atol=1e-12)


def test_another_argument_takes_a_result(wrap):
    def loss(x, out):
        out[:, 0] = x * x
        out[0] += 1
        return out.sum()

    gradient, whole = wrap(jg.grad(loss)), np.zeros((2, 6))
    for out in (np.zeros((2, 3)), np.zeros((2, 3), order="F"), whole[:, ::2]):
        assert_allclose(gradient(np.array([2.0, 3.0]), out), [4, 6])
        assert_allclose(out, [[5, 1, 1], [9, 0, 0]])
    assert not whole[:, 1::2].any()


def test_an_outside_array_is_state(wrap):
    def model():
        state = SimpleNamespace(level=np.ones(3), calls=np.zeros(1, int), work=np.zeros((2, 3), order="F"))

        def loss(x):
            state.calls += 1
            state.work[:] = 0
            state.work[1] = x * state.level
            state.level[1:] = np.tanh(state.work[1, :2]) * state.calls[0]
            return state.level.sum()

        return state, loss

    (state, loss), (expected, plain) = model(), model()
    both = wrap(jg.value_and_grad(loss))
    for seed in range(4):
        assert_allclose(both(normal(3, seed=seed))[0], plain(normal(3, seed=seed)))
        for name in vars(state):
            assert_allclose(getattr(state, name), getattr(expected, name))
        state.level[0] = expected.level[0] = seed
    assert sum(map(len, getattr(both, "_traces", {}).values())) <= 1


@pytest.mark.filterwarnings("ignore:the function changes")
def test_buffers_that_change_places_stay_the_same_objects(backend):
    first, second = np.ones(2), np.zeros(2)
    state = SimpleNamespace(old=first, new=second)

    def step(x):
        state.new[:] = state.old * x
        state.old, state.new = state.new, state.old

    compiled = jg.jit(step, backend)
    for _ in range(3):
        compiled(2.0)
    assert state.old is second
    assert_array_equal([first, second], [[4, 4], [8, 8]])


def test_outside_records_take_traced_fields(wrap):
    records = np.array([(1.0, 2), (3.0, 4)], [("mass", float), ("count", np.int64)])

    def loss(x):
        records["mass"] *= x
        return records["mass"].sum()

    gradient = wrap(jg.grad(loss))
    assert [gradient(2.0), gradient(2.0)] == [4, 8]
    assert records.tolist() == [(4.0, 2), (12.0, 4)]


def test_a_trace_that_starts_again_writes_once(backend):
    calls = np.zeros(1)

    def function(x):
        calls[0] += 1
        return (x if x[0] > 0 else x[:1]).sum()

    compiled = jg.jit(function, backend)
    assert [compiled(np.array([sign, 2.0])) for sign in (1.0, -1.0, 1.0)] == [3, -1, 3]
    assert calls[0] == 3


def test_a_failed_check_leaves_arrays_as_they_were(backend):
    state = np.zeros(2)

    def function(x):
        state[:] = x
        x *= 2
        if x[0] < 0:
            raise ValueError("negative")

    compiled, x = jg.jit(function, backend), np.array([-1.0, 1.0])
    compiled(np.ones(2))
    with pytest.raises(ValueError, match="negative"):
        compiled(x)
    assert_array_equal([state, x], [[1, 1], [-1, 1]])


def test_a_read_only_argument_refuses(wrap):
    gradient, x = wrap(jg.grad(normalised)), normal(3)
    gradient(x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gradient(x)


def test_arguments_that_overlap_are_refused(wrap):
    def loss(x, y):
        x[1] = 0
        return (x * y).sum()

    gradient, whole = wrap(jg.grad(loss, (0, 1))), np.ones(6)
    gradient(whole[:3], whole[3:])
    with pytest.raises(jg.TraceError, match="shares memory"):
        gradient(whole[:3], whole[1:4])


def test_an_argument_that_is_also_an_outside_array(backend):
    state = np.ones(2)

    def function(x):
        state[0] = 5
        return x.sum()

    compiled = jg.jit(function, backend)
    assert compiled(np.ones(2)) == 2
    with pytest.raises(jg.TraceError, match="shares memory"):
        compiled(state)


def test_a_list_that_stands_for_an_array_refuses(wrap):
    with pytest.raises(jg.TraceError, match="would not reach"):
        wrap(jg.grad(normalised))([1.0, 2.0])


def test_a_body_reads_an_outside_array_and_cannot_write_to_it(wrap):
    table = normal(4)
    loss = wrap(jg.grad(lambda x: jg.vmap(lambda y: table[y.argmax()] * y.sum())(x).sum() * table[x.argmax()]))
    assert_allclose(loss(np.eye(2)), np.outer(table[:2], [1, 1]) * table[0])
    with raises_here(jg.TraceError, "from outside"):
        wrap(jg.vmap(table.fill))(np.ones(2))


def test_results_have_their_values(wrap):
    def loss(x):
        y = np.zeros(2)
        y[0] = x * x
        return x, {"y": y, "views": (y[:1], [y])}

    found = wrap(jg.grad(loss, has_aux=True))(3.0)[1]
    assert_array_equal([found["y"][0], found["views"][0][0], found["views"][1][0][0]], 9)


def test_a_module_keeps_values_in_a_plain_array_under_a_tape():
    class Buffered(nn.Module):
        def __init__(self):
            self.w, self.last = jg.Variable(np.ones(2)), np.zeros(2)

        def forward(self, x):
            self.last[:] = self.w * x
            return self.last

    model = Buffered()
    with jg.GradientTape() as tape:
        loss = model(3.0).sum() + model.last[0]
    assert_array_equal([tape.gradient(loss, model.w), model.last], [[6, 3], [3, 3]])


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: partial(statistics.fmean, memoryview(y)),
        lambda y: pytest.importorskip("pandas").Series(y, copy=False).sum,
        lambda y: eval("lambda: y.sum()", {"y": y}),
        lambda y: partial(eval("lambda box: box.y.sum()"), SimpleNamespace(y=y)),
    ],
)
def test_code_with_no_hooks_never_reads_stale_values(wrap, keep):
    def loss(x):
        y = np.zeros(2)
        read = keep(y)
        y[0] = x
        return read() * x

    with raises_here(jg.TraceError, "cannot see the traced values"):
        wrap(jg.grad(loss))(1.0)


def test_a_write_by_code_with_no_hooks_is_seen(wrap):
    fill = eval("lambda y: y.fill(7)")

    def loss(x):
        y = np.ones(2)
        first = y[x.argmax()]
        fill(y)
        return (first + y[x.argmax()]) * x.sum()

    assert_array_equal(wrap(jg.grad(loss))(np.ones(2)), 8)


@pytest.mark.parametrize("length", [4, 100_000])
def test_each_call_that_writes_to_an_argument_is_checked_anew(backend, length):
    def bump(x, options):
        x[1] += options["by"][0]

    compiled, x, by = jg.jit(bump, backend), np.zeros(length), {"by": np.ones(length)}
    awkward = [np.zeros(2 * length)[::2], np.zeros(length, ">f8"), np.zeros(length, np.dtype(float, copy=True))]
    for target in [x, x, x, *awkward, x]:
        compiled(target, by)
    assert [target[1] for target in (x, *awkward)] == [4, 1, 1, 1]
    with pytest.raises(jg.TraceError, match="shares memory"):
        compiled(x, {"by": x[:]})
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(x, by)
    assert x[1] == 4

"""Eager code replays what it has recorded, and compiles what it repeats. Neither may change an answer."""

import asyncio
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import backends, nn
from jitgrad.graph import node
from jitgrad.trace import evaluation, history

CASES = [
    lambda x, w: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    lambda x, w: np.mean(nn.relu(x @ w + w[0]) @ w[1] / 3) - w[1][-1] * w[0][0],
    lambda x, w: np.sum(np.sqrt(np.exp(-x)) * np.log1p(x * x) / np.cos(np.tanh(x)) + np.sin(x) * -0.0),
    lambda x, w: np.sum(np.where(x > 0, np.sqrt(x * 2), x) + np.log(1 / (1 + np.exp(-300 * x)))),
    lambda x, w: np.sum(x.sum(0, keepdims=True) * w + np.ones((3, 3), np.float32)) + np.sum(x[5:2]),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("loss", CASES)
def test_eager_gradients_are_those_of_compiled_code(loss, rows, dtype):
    both, args = jg.value_and_grad(loss, (0, 1)), (normal(rows, 3, dtype=dtype), normal(3, 3, dtype=dtype))
    assert_same(both(*args), jg.jit(both, "numpy")(*args), 3000 * np.finfo(dtype).eps)


def written_in_place(x, t):
    y = x * t
    y[0] = t
    y[1:] += np.sin(y[:-1])
    return (y.T @ y).sum()


@jg.custom_gradient
def scaled_back(x, *, by):
    return x, lambda dy: dy * by


def overridden(x, t):
    with jg.gradient_override_map({"sign": straight}):
        return (np.sign(x * t) * x).sum()


def straight(dy, y, x):
    return (dy,)


WEIGHT = jg.Variable(normal(3, 3))
PROGRAMS = {
    "floats": lambda x, t: (np.tanh(x * t + 0.5) / (t + 3) - np.float64(t) * x).sum() ** t,
    "plain arrays": lambda x, t: (x[np.argsort(np.cos([t, 2 * t, 5 * t]))] * np.full(3, t)).sum(),
    "a layer and a Variable": lambda x, t: nn.cross_entropy(nn.relu(x * t @ WEIGHT.T), np.arange(3) * int(3 * t) % 3),
    "writes": written_in_place,
    "a loop": lambda x, t: jg.scan(lambda c, row: (np.sin(c * row + t), None), x[0], x)[0].sum(),
    "a branch": lambda x, t: jg.cond(x[0, 0] > 0, lambda: x * t, lambda: x @ x).sum(),
    "vmap": lambda x, t: jg.vmap(lambda row: np.linalg.norm(row * t))(x).sum(),
    "a hessian": lambda x, t: jg.hessian(lambda row: np.sin(row * t).prod())(x[0]).sum(),
    "a checkpoint": lambda x, t: jg.checkpoint(lambda y: np.tanh(y @ y * t))(x).sum(),
    "a solve": lambda x, t: np.linalg.solve(x + 9 * t * np.eye(3), x[0]).sum(),
    "a custom gradient": lambda x, t: np.sin(scaled_back(np.exp(x)[1:], by=t)).sum(),
    "an override": overridden,
}


def by_tape(loss):
    def both(x, t):
        with jg.GradientTape() as tape:
            x = tape.watch(x)
            y = loss(x, t)
        return y.numpy()[()], tape.gradient(y, x)

    return both


@pytest.fixture
def patient(monkeypatch):
    """A history with a fork at its root, which waits as it does outside the tests."""
    monkeypatch.setattr(history, "VISITS_A_FORK", 1)
    history.history.__init__()
    jg.grad(np.sin)(1.0)


def assert_every_call_is_right(differentiate, loss, calls=6):
    for call in range(calls):
        x, t = abs(normal(3, 3, seed=call)) * np.array([(-1) ** call, 1, 1]), 0.3 + call / 7
        WEIGHT.assign(normal(3, 3, seed=call + 9))
        expected = jg.jit(lambda x, t=t: jg.value_and_grad(loss)(x, t), "numpy")(x)
        assert_same(differentiate(x, t), expected, 1e-12)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("way", [jg.value_and_grad, by_tape])
def test_each_call_has_its_own_values(way, name, patient):
    assert_every_call_is_right(way(PROGRAMS[name]), PROGRAMS[name], calls=9)


@pytest.mark.parametrize("name", ["a layer and a Variable", "a loop", "a solve", "a custom gradient"])
@pytest.mark.parametrize("way", [jg.value_and_grad, by_tape])
def test_code_that_is_repeated_runs_natively(monkeypatch, way, name):
    compiled, compiler = [], evaluation.Evaluation.compiler
    monkeypatch.setattr(
        evaluation.Evaluation, "compiler", lambda *graph: compiled.append(compiler(*graph)) or compiled[-1]
    )
    monkeypatch.setattr(history.history, "root", history.Position())
    for limit in ("HOT", "HOT_A_NODE"):
        monkeypatch.setattr(evaluation, limit, 1)
    assert_every_call_is_right(way(PROGRAMS[name]), PROGRAMS[name])
    assert compiled and all(compiled)


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"floats"}))
def test_a_call_that_repeats_its_steps_makes_no_nodes(name, patient):
    gradient, x = jg.grad(PROGRAMS[name]), normal(3, 3)
    for call in range(8):
        start = node.next_number()
        gradient(x + call / 1000, 0.31 + call / 1000)
    assert node.next_number() - start < 30


def test_steps_are_still_replayed_once_python_has_specialised_their_code(patient):
    def loss(x):
        y = x * 3
        y[1:] += np.sin(y[:-1])
        return (y.T @ y).sum()

    for call in range(30):
        start = node.next_number()
        jg.grad(loss)(np.ones((3, 3)))
        assert call < 5 or node.next_number() - start < 5


def test_python_takes_its_own_way_on_every_call():
    def loss(x):
        for _ in range(5):
            x = x * x if x < 1 else x / 3
        return x

    for x in np.random.default_rng(0).uniform(0.5, 20, 40).tolist():
        assert jg.grad(loss)(x) == pytest.approx((loss(x + 1e-7) - loss(x - 1e-7)) / 2e-7, 1e-5)


def test_a_view_that_is_replayed_still_shares_its_memory():
    def loss(x):
        y = x * 2
        row, turned = y[0], y.T
        row *= 3
        return (turned * np.arange(2.0)[:, None]).sum()

    for _ in range(4):
        assert_same(jg.grad(loss)(np.ones((2, 2))), np.array([[0.0, 6], [0, 2]]))


@pytest.mark.parametrize("calls", [0, 1, 3])
def test_a_check_fails_at_its_line_whether_or_not_it_is_replayed(calls, patient):
    def loss(x, index):
        x[np.asarray(index, like=x)]
        return x.sum()

    for _ in range(calls):
        jg.grad(loss)(np.ones(3), np.array([2]))
    with raises_here(IndexError, "index 7 is out of bounds"):
        jg.grad(loss)(np.ones(3), np.array([7]))


def test_the_same_steps_from_another_line_name_that_line():
    def first(x, index):
        return x[index].sum()

    def second(x, index):
        return x[index].sum()

    for loss in [first, second] * 3:
        jg.grad(loss)(np.ones(3), np.array([2]))
        with pytest.raises(IndexError, match=f":{loss.__code__.co_firstlineno + 1}:"):
            jg.grad(loss)(np.ones(3), np.array([7]))


def test_a_loop_that_starts_from_other_floats_makes_no_nodes():
    for call in range(6):
        start, first = node.next_number(), 0.31 + call / 100
        last = jg.scan(lambda y, _: (y * 1.1, None), first, length=3)[0]
        slope = jg.jvp(np.sin, (0.0,), (first,))[1]
        assert (last, slope) == pytest.approx((first * 1.1**3, first))
    assert node.next_number() - start < 5


def test_a_plain_array_in_a_nest_is_replayed_with_the_traced_values_that_it_holds():
    def loss(x):
        held = np.zeros(2)
        held[0] = x
        return jg.grad(lambda nest: (nest["held"] ** 3).sum())({"held": held})["held"].sum()

    for x in (1.1, 2.2, 3.3):
        assert jg.value_and_grad(loss)(x) == pytest.approx((3 * x * x, 6 * x))


def test_a_result_is_the_callers_own():
    gradient = jg.grad(lambda x, y: (x + y).sum() + jg.cond(True, lambda: x, lambda: y).sum(), (0, 1))
    for _ in range(3):
        first, second = gradient(np.ones(2), np.ones(2))
        assert_same((first, second), (np.full(2, 2.0), np.ones(2)))
        first[:], second[:] = 7, 8


def test_tapes_that_take_turns_on_the_same_steps_keep_their_own_values():
    def recorded(value):
        with jg.GradientTape() as tape:
            x = tape.watch(np.full(2, value))
            y = np.sin(np.exp(x)).sum()
        return tape, y, x

    for value, (tape, y, x) in enumerate([recorded(float(value)) for value in range(4)]):
        assert_same(tape.gradient(y, x), np.full(2, np.cos(np.exp(value)) * np.exp(value)))


def test_the_history_holds_no_variable_or_array_of_the_users():
    weight, data = jg.Variable(np.ones((200, 200))), np.ones((200, 200))
    for _ in range(3):
        jg.grad(lambda weight, data: scaled_back(weight.T @ data, by=data).sum())(weight, data)
    references = weakref.ref(weight), weakref.ref(data)
    del weight, data
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "SPARE_NODES", 500)
    history.history.__init__()
    for length in range(1, 400):
        jg.grad(lambda x: np.sin(x).sum())(np.ones(length))
        assert history.history.size < 1000


def test_shapes_and_branches_that_never_repeat_are_seldom_recorded(patient):
    def loss(x, choices):
        for choice in choices:
            x = np.sin(x) if choice else np.cos(x)
        return x.sum()

    for length in range(1, 50):
        jg.grad(loss)(np.ones(length), [True] * 40)
    assert history.history.size < 100
    for choices in np.random.default_rng(0).random((200, 40)) < 0.5:
        jg.grad(loss)(np.ones(50), choices)
    assert history.history.size < 50 * history.history.longest
    assert history.history.size < history.SPARE_NODES / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, a, b: np.exp(a * x) / (1 + np.exp(b * x)),
        lambda x, a, b: np.exp(x / a) / (1 + np.exp(x / b)),
        lambda x, a, b: np.cos(np.sqrt(a * x * x + b * x * x)),
    ],
)
def test_rewrites_take_floats_as_they_do_in_compiled_code(formula, dtype):
    for a, b in [(0.3, 0.3), (0.7, 0.7), (0.3, 0.7), (0.9, -0.7), (0.9, 0.9)]:
        for x in map(dtype, (0, 0.4, 5000)):
            both = jg.value_and_grad(jg.grad(lambda x, a=a, b=b: formula(x, a, b)))
            assert_same(both(x), jg.jit(both, "numpy")(x), 1e-3)


def repeated(monkeypatch):
    monkeypatch.setattr(history.history, "root", history.Position())
    for limit in ("HOT", "HOT_A_NODE"):
        monkeypatch.setattr(evaluation, limit, 1)
    gradient, x = jg.grad(lambda x: np.sin(x).sum()), normal(3)

    def call():
        for _ in range(5):
            assert_same(gradient(x), np.cos(x))

    return call


def test_native_code_is_planned_again_for_another_number_of_threads(monkeypatch):
    cpu, call, threads, limits = backends.load("cpu"), repeated(monkeypatch), jg.get_num_threads(), []
    make = cpu.Executable
    monkeypatch.setattr(cpu, "Executable", lambda *args: limits.append(jg.get_num_threads()) or make(*args))
    call()
    try:
        jg.set_num_threads(threads + 1)
        call()
    finally:
        jg.set_num_threads(threads)
    assert limits == [threads, threads + 1]


@pytest.mark.parametrize("failure", [ImportError, OSError, jg.BackendError])
def test_repeated_code_stays_in_numpy_if_nothing_can_be_compiled(monkeypatch, failure):
    monkeypatch.setattr(backends, "load", load := mock.Mock(side_effect=failure))
    repeated(monkeypatch)()
    load.assert_called_once()


@pytest.mark.parametrize("given", [np.ones(2, np.float16), np.ma.ones(2)])
def test_a_refusal_of_an_input_that_is_caught_is_raised_at_the_end(given):
    def loss(x):
        try:
            return np.concatenate([x, np.asarray(given, like=x)]).sum()
        except TypeError:
            return x.sum()

    with pytest.raises(jg.TraceError):
        jg.grad(loss)(np.ones(2))


def test_a_pullback_that_is_called_again_and_again_does_not_grow(patient):
    pull = jg.vjp(np.sin, np.zeros(3))[1]
    sizes = [(pull(np.full(3, float(i)))[0][0], history.history.size) for i in range(5)]
    assert sizes[2:] == [(i, sizes[1][1]) for i in range(2, 5)]


def test_tasks_that_await_inside_their_tapes_get_a_worded_error():
    async def task():
        with jg.GradientTape() as tape:
            x = tape.watch(2.0)
            await asyncio.sleep(0)
            y = x * x
        return tape.gradient(y, x)

    async def both():
        return await asyncio.gather(task(), task(), return_exceptions=True)

    first, second = asyncio.run(both())
    assert first == 4
    assert isinstance(second, jg.TraceError) and "await" in str(second)
    assert jg.grad(np.square)(3.0) == 6


def test_the_values_of_a_gradient_are_freed_with_no_garbage_collection():
    seen = []

    def loss(x):
        seen.append(weakref.ref(x.scope.trace))
        return np.sin(x).sum()

    gc.disable()
    try:
        jg.grad(loss)(np.ones(3))
        assert seen[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(2, 3), (5, 1, 2), (7,), (1, 4), (3, 0)])
def test_a_rule_that_is_traced_for_one_shape_serves_the_others(shape):
    x = normal(*shape)
    found = jg.grad(lambda x: (np.maximum(x, 0.5) ** 1.5 + abs(x) + nn.sigmoid(x) + np.where(x[:1] > 0, x, 0)).sum())(x)
    expected = 1.5 * np.maximum(x, 0.5) ** 0.5 * (x > 0.5) + np.sign(x) + 0.25 / np.cosh(x / 2) ** 2 + (x[:1] > 0)
    assert_same(found, expected)

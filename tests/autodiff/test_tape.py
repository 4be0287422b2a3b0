import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from oracles import assert_same, finite_differences, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim


def test_a_tape_follows_python_control_flow_and_its_arrays_outlive_it():
    with jg.GradientTape() as tape:
        x = y = tape.watch(np.array([3.0, 4.0]))
        while y.sum() < 100:
            y = y * x
        total = y.sum()
        assert (str(x), repr(x), f"{total:.1f}", total.numpy()) == ("[3. 4.]", "array([3., 4.])", "337.0", 337)
    assert (float(total), total.item(), y.tolist(), str(total)) == (337, 337, [81, 256], "337.0")
    assert pickle.loads(pickle.dumps(y)).sum() == 337
    gradient = tape.gradient(total, x)
    assert type(gradient) is np.ndarray
    x -= gradient
    assert_same((x, np.asarray(y), y[0] + 1, copy.deepcopy(y)), (np.array([-105.0, -252]), y.numpy(), 82.0, y.numpy()))


def test_a_conversion_in_the_block_that_would_lose_the_gradient_is_an_error():
    with raises_here(jg.TraceError, "would lose the gradient"), jg.GradientTape() as tape:
        pickle.dumps(tape.watch(2.0))


def test_variables_are_watched_by_themselves():
    weights, unused, x, labels = jg.Variable(normal(3, 4)), jg.Variable(np.ones(2)), normal(5, 3), np.arange(5) % 4
    with jg.GradientTape() as tape:
        loss = nn.cross_entropy(x @ weights, labels)
    (expected,) = finite_differences(lambda w: nn.cross_entropy(x @ w, labels), weights.numpy())
    weights.assign(0)
    assert_same(tape.gradient(loss, {"w": weights, "u": unused}), {"w": expected, "u": np.zeros(2)}, 1e-7)


def nested(x):
    with jg.GradientTape() as outer:
        x = outer.watch(x)
        earlier = x * x
        with jg.GradientTape() as inner:
            inner.watch(x)
            y = earlier * x**3
        first = inner.gradient(y, x)
    return first, outer.gradient(first, x)


def persistent(x):
    with jg.GradientTape(persistent=True) as tape:
        x = tape.watch(x)
        square = x * x
        cube, row = square * x, x * np.arange(3)
        slope = tape.gradient(cube, x)
    return tape.gradient(cube, [x, square]), tape.gradient(slope, x), tape.gradient(row, x, np.ones(3))


@pytest.mark.parametrize(("function", "expected"), [(nested, (48.0, 96.0)), (persistent, ([12.0, 2.0], 12.0, 3.0))])
def test_tapes_nest_and_persist_alone_and_inside_other_recordings(transform, function, expected):
    assert_same(function(2.0), expected)
    assert_same(transform(function)(2.0), expected)


def test_two_tapes_share_a_block_and_a_tape_records_several():
    a, b = jg.Variable(2.0), jg.Variable(3.0)
    with jg.GradientTape() as first, jg.GradientTape() as second:
        y = a * b
    assert second.gradient(y, b) == 2
    with first:
        y = y * a
    assert first.gradient(y, a) == 12


def test_a_compiled_step_may_use_a_tape(backend):
    w = jg.Variable(np.ones(2))
    optimizer = optim.SGD([w], lr=0.25)

    def step(x):
        with jg.GradientTape() as tape:
            loss = ((w - x) ** 2).sum()
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])

    for run in (step, jg.jit(step, backend)):
        run(np.array([5.0, 9.0]))
    assert_same(w.numpy(), np.array([4.0, 7.0]))


def test_an_array_from_an_earlier_tape_is_a_constant(transform):
    v = jg.Variable(3.0)
    with jg.GradientTape():
        state = v * v
    with jg.GradientTape() as tape:
        y = state * v
    assert tape.gradient(y, v) == 9
    assert_same(transform(lambda x: x * state)(state), 81.0)


@pytest.mark.parametrize("persistent", [False, True])
def test_kept_losses_and_carried_state_hold_no_graph(persistent):
    w, state, losses, sizes = jg.Variable(normal(10_000)), np.zeros(10_000), [], []
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            with jg.GradientTape(persistent) as tape:
                state = np.tanh(state * w + 1)
                losses.append(state.sum())
            tape.gradient(losses[-1], w)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sizes[-1] - sizes[2] < 80_000


def test_misuse_is_an_error_with_the_line():
    plain, v = np.ones(2), jg.Variable(np.ones(2))
    tape = jg.GradientTape()
    with raises_here(RuntimeError, "recorded nothing"):
        tape.gradient(1.0, v)
    with tape:
        tape.watch(plain)
        row = v * plain
        y = row.sum()
        with raises_here(TypeError, "dtype int64"):
            tape.watch(np.arange(2))
        with raises_here(RuntimeError, "already recording"):
            tape.__enter__()
    for kind, message, call in [
        (ValueError, r"never watched source\[1\] \(float64\[2\]\)", lambda: tape.gradient(y, [v, plain])),
        (ValueError, "did not record the target", lambda: tape.gradient(y * 2, v)),
        (TypeError, r"scalar, not float64\[2\]", lambda: tape.gradient(row, v)),
        (ValueError, "output_gradients", lambda: tape.gradient(row, v, np.ones(3))),
        (TypeError, "dtype int64", lambda: tape.gradient(y, jg.Variable(1))),
        (RuntimeError, "inside the tape's", lambda: tape.watch(plain)),
        (jg.TraceError, "another recording", lambda: jg.grad(lambda x: tape.gradient(y, v).sum())(1.0)),
    ]:
        with raises_here(kind, message):
            call()
    tape.gradient(y, v)
    with raises_here(RuntimeError, "persistent=True"):
        tape.gradient(y, v)


def test_a_traced_argument_must_be_watched_too(transform):
    def slope(x):
        with jg.GradientTape() as tape:
            y = x * x
        return tape.gradient(y, x)

    with raises_here(ValueError, "never watched"):
        transform(slope)(1.0)


def test_an_error_in_the_block_ends_the_recording():
    v = jg.Variable(1.0)
    with pytest.raises(KeyError), jg.GradientTape():
        raise KeyError(v * 2)
    assert type(v * 2) is np.float64


def test_gradients_reach_arguments_intermediates_and_variables(transform):
    v = jg.Variable(5.0)

    def function(x, unused):
        hidden = x * v
        y = hidden * hidden * x
        first = jg.gradients(y, {"x": x, "hidden": hidden, "v": v, "unused": unused})
        return first, jg.gradients(first["x"], v)

    assert_same(transform(function)(2.0, 1.0), ({"x": 300.0, "hidden": 40.0, "v": 80.0, "unused": 0.0}, 120.0))


def test_gradients_refuse_what_is_not_in_the_graph(transform):
    with raises_here(ValueError, "is not traced"):
        transform(lambda x: jg.gradients(x, np.ones(2)))(1.0)
    with raises_here(jg.TraceError, "inside a traced function"):
        jg.gradients(1.0, 1.0)


def test_the_parameters_of_a_module_can_be_the_sources(transform):
    layer = nn.Linear(2, 1)

    def gradients(x):
        with jg.GradientTape() as tape:
            y = layer(x).sum()
        return tape.gradient(y, layer.parameters())

    assert_same(transform(gradients)(np.float32([3, 4])), [np.float32([[3, 4]]), np.float32([1])])

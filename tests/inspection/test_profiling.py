import re

import numpy as np
import pytest
from isolation import simulated
from oracles import normal

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.inspection import profiling


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(profiling, "SECONDS", 0)


def only(profile, kind):
    (timing,) = (x for x in profile if x.instruction.startswith(kind))
    return timing


def test_operations_and_bytes_are_those_of_the_formulas(backend):
    def layer(x, w, b):
        return np.exp(x @ w + b)

    profile = jg.jit(layer, backend).profile(normal(6, 5), normal(5, 4), normal(4))
    timing = only(profile, "matmul")
    assert (timing.runs, timing.flops, timing.bytes) == (1, 2 * 6 * 5 * 4 + 2 * 24, 8 * (30 + 20 + 4 + 24))
    assert timing.gflops_per_second == pytest.approx(timing.flops / timing.seconds / 1e9)
    assert timing.gigabytes_per_second == pytest.approx(timing.bytes / timing.seconds / 1e9)
    assert profile.seconds == sum(x.seconds for x in profile) > 0
    assert timing.lines[0] == (__file__, layer.__code__.co_firstlineno + 1)
    assert all(part in str(profile) for part in ("GFLOP/s", "GB/s", "matmul [6, 4] over 5", "return np.exp(x @ w + b)"))


def test_routines_and_gathers_are_counted_by_what_they_touch():
    def mixed(q, table, rows):
        return nn.attention(q, q, q, causal=True), table[rows]

    profile = jg.jit(mixed, "numpy").profile(normal(2, 3, 8, 4), normal(1000, 5), np.arange(2))
    assert only(profile, "attention").flops == 2 * 6 * 36 * 8
    assert max(x.bytes for x in profile if "attention" not in x.computes) == 8 * (10 + 10 + 2)


def looping(x, limit):
    def inner(y, _):
        return np.sin(y), None

    def outer(y, i):
        return jg.cond(i < 2, lambda: jg.scan(inner, y, length=3)[0], lambda: np.cos(y)), None

    y = jg.scan(outer, x, np.arange(7))[0]
    y = jg.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, np.tanh(c[1])), (0, y))[1]
    return jg.cond(limit < 0, np.exp, np.positive, y)


def count_loops(backend):
    profile = jg.jit(looping, backend).profile(normal(4), np.int64(4))
    maps = [x for x in profile if x.instruction.startswith("map")]
    runs = {op: [x.runs for x in maps if re.search(rf"\b{op}\b", x.computes)] for op in ("sin", "cos", "tanh", "exp")}
    assert runs == {"sin": [6], "cos": [5], "tanh": [4], "exp": [0]}
    assert all(x.seconds > 0 for x in profile if x.runs and x.flops)
    assert profile.slowest(2)[0].seconds == max(x.seconds for x in profile)


def test_each_instruction_counts_as_often_as_loops_and_branches_run_it(backend):
    count_loops(backend)


def simulate():
    profiling.SECONDS, profiling.FEWEST_CALLS = 0, 1
    count_loops("cuda")
    state = jg.Variable(np.ones(2))
    step = jg.jit(lambda x: state.assign(np.log(state + x)), "cuda")
    result = step(1.0)
    step.profile(1.0)
    with jg.debug_nans():
        step(result)
        with pytest.raises(FloatingPointError, match="log made NaN"):
            step(-9.0)
    np.testing.assert_allclose(state.numpy(), np.log(2 * np.log(2)))


def test_profiles_and_the_search_for_nan_run_under_the_cuda_simulator():
    simulated(simulate)


@pytest.mark.parametrize(("rows", "steps"), [(64, 20), (2, 5000)])
def test_a_loop_that_threads_take_in_bands_is_counted_by_instruction(backend, rows, steps):
    def recur(h, w):
        return jg.scan(lambda h, _: (nn.softmax(h @ w), None), h, length=steps)[0]

    profile = jg.jit(recur, backend).profile(normal(rows, 64), normal(64, 64))
    assert only(profile, "matmul").flops == steps * 2 * rows * 64 * 64
    assert all(x.runs == steps and x.seconds > 0 for x in (only(profile, "matmul"), only(profile, "reduce")))


def test_a_profile_changes_no_variable_and_no_random_number(backend):
    def train(profiled):
        jg.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5))
        optimizer, x = optim.Adam(model), np.ones((4, 3), np.float32)
        step = optimizer.minimize(lambda x: model(x).sum(), backend=backend)
        for _ in range(2):
            if profiled:
                step.profile(x)
            step(x)
        return model.state_dict(), optimizer.state_dict(), jg.random.state_dict()

    np.testing.assert_equal(train(True), train(False))


def test_every_timed_call_starts_from_the_same_state_and_a_failure_is_raised(backend):
    place = jg.Variable(0)

    def take(x):
        place.assign(place + 1)
        return x[place]

    function = jg.jit(take, backend)
    function.profile(normal(2))
    function(normal(2))
    with pytest.raises(IndexError):
        function.profile(normal(2))
    assert place.numpy() == 1
